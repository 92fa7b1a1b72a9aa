"""Explicit SIMD operations, for kernels whose plain loops LLVM would not vectorize.

A function marked `@vector_code` is a code generator: it runs once, while the kernel that calls it is
compiled. It receives a `Memory` for each array argument and a `Value` for each number, and each operation on
them emits LLVM instructions. Its Python loops are therefore unrolled; `Value.times` emits a real loop.

The emitted code is portable, and gives the same results on every little-endian CPU. The multiplications of
int16 lanes and `narrow` use AVX2 instructions where the CPU has them, and equivalent portable code elsewhere.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from batchserver.simd.compiler import deferred

INT8 = ir.IntType(8)
INT16 = ir.IntType(16)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
FLOAT32 = ir.FloatType()
FLOAT64 = ir.DoubleType()


def _cgutils() -> Any:
    """Return Numba's helpers for emitting code. Only a compilation needs them."""
    from numba.core import cgutils

    return cgutils


def _bits(element: Any) -> int:
    return 32 if element == FLOAT32 else element.width


def _operator(for_integers: str, for_floats: str = "") -> Callable[["Value", Any], "Value"]:
    """Create a binary operator for `Value`, from the names of its integer and float instructions in LLVM."""

    def apply(self: "Value", other: Any) -> "Value":
        is_float = self.element in (FLOAT32, FLOAT64)
        instruction = getattr(self.builder, for_floats if is_float else for_integers)
        return self.derive(instruction(self.code, self.like(other).code))

    return apply


class Value:
    """A scalar or a vector in a register. Integers wrap around on overflow, and `>>` shifts in zeros."""

    def __init__(self, builder: Any, code: Any, avx2: bool) -> None:
        self.builder = builder
        self.code = code
        self.avx2 = avx2
        self.lanes: int = getattr(code.type, "count", 0)  # A scalar has 0 lanes.
        self.element = code.type.element if self.lanes else code.type

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    signed_shift = _operator("ashr")

    def derive(self, code: Any) -> "Value":
        """Wrap the result of an instruction."""
        return Value(self.builder, code, self.avx2)

    def like(self, other: "Value | float") -> "Value":
        """Return `other` with as many lanes as this value, by broadcasting it if it is a scalar."""
        if not isinstance(other, Value):
            content = [other] * self.lanes if self.lanes else other
            return self.derive(ir.Constant(self.code.type, content))
        return other if other.lanes == self.lanes else other.repeated(self.lanes)

    def repeated(self, lanes: int) -> "Value":
        """Broadcast this scalar to a vector."""
        single = self.builder.bitcast(self.code, ir.VectorType(self.element, 1))
        return self.derive(single).shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: "Value | None" = None) -> "Value":
        """Select the lanes at the indices in `order`. The lanes of `other` follow this value's."""
        mask = ir.Constant(ir.VectorType(INT32, len(order)), list(order))
        return self.derive(self.builder.shuffle_vector(self.code, (other or self).code, mask))

    def joined(self, other: "Value") -> "Value":
        return self.shuffle(range(2 * self.lanes), other)

    def view(self, element: Any) -> "Value":
        """Reinterpret the same bits as lanes of another type."""
        lanes = self.lanes * _bits(self.element) // _bits(element)
        return self.derive(self.builder.bitcast(self.code, ir.VectorType(element, lanes)))

    def to_float(self) -> "Value":
        """Convert to float32. Bytes are treated as unsigned, and wider integers as signed."""
        if self.element == FLOAT32:
            return self
        return self._convert("uitofp" if self.element == INT8 else "sitofp", FLOAT32)

    def to_double(self) -> "Value":
        """Convert unsigned bytes to float64."""
        return self._convert("uitofp", FLOAT64)

    def to_bytes(self) -> "Value":
        """Round floats towards zero, and clamp them to 0..255. The floats must fit in an int32."""
        return self._convert("fptosi", INT32)._clamp(0, 255)._convert("trunc", INT8)

    def sqrt(self) -> "Value":
        return self._call(f"llvm.sqrt.v{self.lanes}f32", self.code.type)

    def polynomial(self, coefficients: Sequence[float]) -> "Value":
        """Evaluate `coefficients[0] + coefficients[1] * self + ...` by Horner's method."""
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total * self + coefficient
        return total

    def interleave(self, other: "Value") -> tuple["Value", "Value"]:
        """Alternate the lanes of two vectors within each group of 16 bytes, as x86's unpack instructions do.

        The first result uses the low half of each group, and the second uses the high half.
        """
        group = 128 // _bits(self.element)
        low = [
            start + lane + side
            for start in range(0, self.lanes, group)
            for lane in range(group // 2)
            for side in (0, self.lanes)
        ]
        high = [lane + group // 2 for lane in low]
        return self.shuffle(low, other), self.shuffle(high, other)

    def multiply_pairs(self, other: "Value") -> "Value":
        """Multiply two vectors of 16 int16 lanes, and add adjacent products to give 8 int32 lanes."""
        if self.avx2:
            return self._call("llvm.x86.avx2.pmadd.wd", ir.VectorType(INT32, 8), other)
        products = self._convert("sext", INT32) * other._convert("sext", INT32)
        return products.shuffle(range(0, 16, 2)) + products.shuffle(range(1, 16, 2))

    def multiply_rounded(self, other: "Value") -> "Value":
        """Multiply two vectors of 16 int16 lanes, and divide by 2**15. Halves are rounded up."""
        if self.avx2:
            return self._call("llvm.x86.avx2.pmul.hr.sw", self.code.type, other)
        products = self._convert("sext", INT32) * other._convert("sext", INT32)
        return (products + (1 << 14)).signed_shift(15)._convert("trunc", INT16)

    def narrow(self, other: "Value") -> "Value":
        """Pack two 32-byte vectors into one, with saturation: int32 to int16, or int16 to uint8.

        The lanes return to the order that they had before `interleave` widened them.
        """
        if self.element == INT32:
            return self._pack(other, "packssdw", INT16, low=-32768, high=32767)
        return self._pack(other, "packuswb", INT8, low=0, high=255)

    def _pack(self, other: "Value", avx2_name: str, element: Any, low: int, high: int) -> "Value":
        if self.avx2:
            return self._call(f"llvm.x86.avx2.{avx2_name}", ir.VectorType(element, 2 * self.lanes), other)
        both = self.joined(other)._clamp(low, high)
        # AVX2 packs each group of 16 bytes by itself, which exchanges the two middle quarters.
        half = self.lanes // 2
        order = [quarter * half + lane for quarter in (0, 2, 1, 3) for lane in range(half)]
        return both._convert("trunc", element).shuffle(order)

    def _clamp(self, low: int, high: int) -> "Value":
        vector = f"v{self.lanes}i{_bits(self.element)}"
        raised = self._call(f"llvm.smax.{vector}", self.code.type, self.like(low))
        return raised._call(f"llvm.smin.{vector}", self.code.type, self.like(high))

    @contextlib.contextmanager
    def times(self) -> Iterator["Value"]:
        """Emit a loop with this many iterations, and yield its counter. Use a `Variable` for loop state."""
        with _cgutils().for_range(self.builder, self.code) as loop:
            yield self.derive(loop.index)

    @contextlib.contextmanager
    def blocks(self, size: int) -> Iterator["Value"]:
        """Emit a loop over a length of at least `size`, and yield each block's start.

        The last block overlaps the one before it, if the length is not a multiple of `size`.
        """
        last = (self - size).code
        start, step = self.like(0).code, self.like(size).code
        with _cgutils().for_range_slice(self.builder, start, self.code, step) as (index, _):
            yield self.derive(self.builder.select(self.builder.icmp_signed("<", index, last), index, last))

    def _convert(self, instruction: str, element: Any) -> "Value":
        return self.derive(getattr(self.builder, instruction)(self.code, ir.VectorType(element, self.lanes)))

    def _call(self, name: str, result: Any, *others: "Value") -> "Value":
        arguments = [value.code for value in (self, *others)]
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = _cgutils().get_or_insert_function(self.builder.module, signature, name)
        return self.derive(self.builder.call(function, arguments))


def concatenate(values: Sequence[Value]) -> Value:
    """Join 1, 2, 4, ... vectors of one type."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return concatenate(values[:half]).joined(concatenate(values[half:]))


class Variable:
    """A mutable `Value`, which carries state between the iterations of a `Value.times` loop."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        self._slot = _cgutils().alloca_once_value(initial.builder, initial.code)

    @property
    def value(self) -> Value:
        return self._initial.derive(self._initial.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        value.builder.store(value.code, self._slot)


class Memory:
    """An array whose last axis is contiguous. Vectors are accessed along that axis, without bounds checks."""

    def __init__(self, builder: Any, array: Any, avx2: bool) -> None:
        self._builder = builder
        self._data = array.data
        strides = _cgutils().unpack_tuple(builder, array.strides)
        self._strides = [Value(builder, stride, avx2) for stride in strides]
        # Making the last stride a constant lets LLVM fold it into the addresses.
        self._strides[-1] = self._strides[-1].like(_bits(self._data.type.pointee) // 8)

    def load(self, index: Sequence[Value | int], lanes: int) -> Value:
        return self._strides[0].derive(self._builder.load(self._pointer(index, lanes), align=1))

    def store(self, index: Sequence[Value | int], value: Value) -> None:
        self._builder.store(value.code, self._pointer(index, value.lanes), align=1)

    def stream(self, index: Sequence[Value | int], value: Value) -> None:
        """Store one whole, aligned cache line, without first reading it from memory as `store` would."""
        store = self._builder.store(value.code, self._pointer(index, value.lanes), align=64)
        store.set_metadata("nontemporal", self._builder.module.add_metadata([INT32(1)]))

    def _pointer(self, index: Sequence[Value | int], lanes: int) -> Any:
        address = self._builder.bitcast(self._data, INT8.as_pointer())
        for stride, position in zip(self._strides, index, strict=True):
            address = self._builder.gep(address, [(stride * position).code])
        return self._builder.bitcast(address, ir.VectorType(self._data.type.pointee, lanes).as_pointer())


def vector_code(function: Callable[..., None]) -> Any:
    """Make `function` callable from kernels. Its arguments are arrays, int64 and floats."""
    return deferred(lambda: _as_intrinsic(function))


def _as_intrinsic(function: Callable[..., None]) -> Any:
    from numba import types
    from numba.extending import intrinsic

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        _, _, cpu_features = context.codegen().magic_tuple()
        avx2 = "+avx2" in cpu_features.split(",")
        arguments: list[Memory | Value] = []
        for kind, code in zip(signature.args[0], _cgutils().unpack_tuple(builder, packed[0]), strict=True):
            if isinstance(kind, types.Array):
                array = context.make_array(kind)(context, builder, code)
                arguments.append(Memory(builder, array, avx2))
            else:
                arguments.append(Value(builder, code, avx2))
        function(*arguments)
        return context.get_dummy_value()

    def declare(typing_context: Any, *arguments: Any) -> Any:
        return types.none(types.StarArgTuple.from_types(arguments)), generate

    return intrinsic(declare)
