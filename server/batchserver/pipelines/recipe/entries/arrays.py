"""The `array` entry, which serves stored arrays such as latents, embeddings and tokens.

The entry reads the array, draws a latent from it if it holds `moments`, shifts and scales the result,
converts it to its dtype, and pads it. Only the latent's draw differs between visits.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from batchserver.core.draws import Visit
from batchserver.core.errors import BadRecord, UnequalShapes
from batchserver.core.records import Needs, Record
from batchserver.formats.arrays import MAX_ARRAY_BYTES, as_array, check_size, parse_arrays, require_finite
from batchserver.pipelines.recipe.arguments import FieldNames, PerChannel
from batchserver.pipelines.recipe.entries.values import SequenceEntry, names_in
from batchserver.pipelines.recipe.entry import Ahead, PrepareState, SampleState
from batchserver.simd.noise import standard_normal

MAX_LENGTH = 1 << 24
# The range to which diffusers' DiagonalGaussianDistribution clamps the log variance.
_LOG_VARIANCE_BOUNDS = (-30, 20)

Length = Annotated[int, Field(ge=1, le=MAX_LENGTH)]
Dtype = Literal["float16", "float32", "float64", "bool", "uint8", "int8", "int16", "int32", "int64"]


def _refuse_bool(length: Any) -> Any:
    if isinstance(length, bool):
        raise ValueError("must be a length, or longest")
    return length


class ArrayEntry(SequenceEntry):
    kind: ClassVar[str] = "array"

    array: FieldNames
    """The field to read."""
    squeeze: bool = False
    """Remove a first axis of length 1."""
    shape: tuple[Length, ...] | None = Field(default=None, max_length=16)
    """The required shape. A record with another shape is bad."""
    default: float | None = None
    """The value that fills a missing array. It needs `shape` and `dtype`."""
    moments: Literal["log_variance", "deviation"] | None = None
    """The first axis holds means and then `log_variance` (diffusers) or `deviation` (EDM). Each visit draws a
    latent, and evaluation takes the mean.
    """
    shift: PerChannel = (0.0,)
    """One number, or one for each channel, to subtract."""
    scale: PerChannel = (1.0,)
    """One number, or one for each channel, to multiply by after the shift."""
    dtype: Dtype | None = None
    """The NumPy type to convert to. By default floats become float32.

    A value that the type cannot hold makes the record bad.
    """
    pad_to: Annotated[Length | Literal["longest"] | None, BeforeValidator(_refuse_bool)] = None
    """Pad the first axis to this length, or to the batch's `longest`. A longer array is a bad record."""
    pad_value: int | float = 0
    """The value to pad with."""
    bucket_by_shape: bool = False
    """Put only arrays of one shape in a batch. Indexing then reads every array."""
    allow_nan: bool = False
    """Serve NaN and infinity. Otherwise they make the record bad."""

    @model_validator(mode="after")
    def _check(self) -> "ArrayEntry":
        for key in ("mask", "pad_value"):
            if key in self.model_fields_set and not self.pad_to:
                raise ValueError(f"{key} is for padding; add `pad_to`, a length or longest")
        if self.pad_to and self.bucket_by_shape:
            raise ValueError("pad_to and bucket_by_shape do the same job; remove one")
        if self.default is not None and (self.shape is None or self.dtype is None):
            raise ValueError("a default fills a whole array, so give its `shape` and `dtype` too")
        if self.default is not None and self.moments:
            raise ValueError("no latent can be drawn from a default; remove it, or `moments`")
        if self.shape and math.prod(self.shape) * np.dtype(self.dtype or "uint8").itemsize > MAX_ARRAY_BYTES:
            raise ValueError(f"shape: an array may take {MAX_ARRAY_BYTES >> 30} GiB")
        if (self._is_rescaled or self.moments) and self.dtype and not self.dtype.startswith("float"):
            raise ValueError(f"moments, shift and scale give floats; remove `dtype: {self.dtype}`")
        for key in ("default", "pad_value"):
            value = getattr(self, key)
            if self.dtype and value is not None and _converted(np.array(value), self.dtype) is None:
                raise ValueError(f"{key}: {self.dtype} cannot hold {value}; change one of them")
        return self

    @property
    def _is_rescaled(self) -> bool:
        return self.shift != (0,) or self.scale != (1,)

    def needs(self) -> Needs:
        needs = super().needs()
        return dataclasses.replace(needs, contents=self.fields) if self.bucket_by_shape else needs

    def selection_identity(self) -> Any:
        if not self.bucket_by_shape:
            return None
        keys = {"array", "key", "squeeze", "shape", "default"}
        return self.model_dump(mode="json", include=keys, exclude_defaults=True)

    def bucket(self, metadata: dict[str, Any]) -> tuple[int, ...]:
        if not self.bucket_by_shape:
            return ()
        shape = self._stored(PrepareState(Record("", metadata["contents"]))).shape
        # A scalar has the empty shape, which would mean that the record has no bucket.
        return shape or (0,)

    def prepare(self, state: PrepareState) -> Any:
        """Return the array, or with `moments` its mean and standard deviation."""
        array = self._stored(state)
        if not self.allow_nan:
            require_finite(array, self.name)
        if self.moments:
            return self._mean_and_deviation(self._as_type(array, "float32"))
        return self._finished(array)

    def sample_all(self, records: list[dict[str, Any]], visits: list[Visit]) -> Ahead | None:
        return None if self.moments else Ahead(self._prepared_in(records), is_finished=True)

    def sample(self, prepared: Any, state: SampleState) -> np.ndarray:
        if not self.moments:
            return prepared
        mean, deviation = prepared
        if self.context.evaluation:
            return self._finished(mean)
        noise = standard_normal(self.draws(state.visit, "latent"), mean.shape)
        return self._finished(mean + deviation * noise)

    def parsed(self, record: Record, field: str) -> Any:
        return parse_arrays(record.fields[field], f"its {field} field")

    def _stored(self, state: PrepareState) -> np.ndarray:
        field = self.field_of(state.record)
        value = None if field is None else self._value_in(field, state)
        if value is None:
            assert self.shape is not None
            return np.full(self.shape, self.default, self.dtype)
        array = as_array(value, f"its {self.key or field}")
        if self.squeeze and array.shape[:1] == (1,):
            array = array[0, ...]
        if self.shape is not None and array.shape != self.shape:
            raise BadRecord(f"{self.name} has the shape {list(array.shape)}, not {list(self.shape)}")
        return array

    def _value_in(self, field: str, state: PrepareState) -> Any:
        value = self.read_value(state, field)
        if self.key:
            return value
        if isinstance(value, Mapping):
            if len(value) != 1:
                raise BadRecord(f"its {field} field holds {names_in(value)}; choose an array with `key`")
            (value,) = value.values()
        if value is None and self.default is None:
            raise BadRecord(f"its {field} field holds no array")
        return value

    def _mean_and_deviation(self, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not moments.ndim or len(moments) % 2:
            raise BadRecord(
                f"{self.name} has the shape {list(moments.shape)}, but moments need an even number of "
                "channels on the first axis; if that is a batch of one, set `squeeze: true`"
            )
        mean, spread = np.split(moments, 2)
        if self.moments == "deviation":
            if (spread < 0).any():
                raise BadRecord(f"{self.name} has negative deviations; try `moments: log_variance`")
            return mean, spread
        # Use float64, because the last bit of a float32 `exp` depends on the CPU.
        log_variance = spread.astype(np.float64).clip(*_LOG_VARIANCE_BOUNDS)
        return mean, np.exp(log_variance / 2).astype(np.float32)

    def _finished(self, array: np.ndarray) -> np.ndarray:
        """Shift, scale and convert the array. Padding may depend on the batch, so `collate` adds it."""
        if self._is_rescaled:
            array = self._as_type(array, "float64" if self.dtype == "float64" else "float32")
            array = np.asarray(
                (array - self._per_channel("shift", array)) * self._per_channel("scale", array)
            )
        usual = "float32" if array.dtype.kind == "f" else array.dtype.name
        array = self._as_type(array, self.dtype or usual)
        if self.pad_to:
            self._check_padding(array)
        return array

    def _per_channel(self, key: str, array: np.ndarray) -> np.ndarray:
        values = np.array(getattr(self, key), array.dtype)
        if len(values) == 1:
            return values[0]
        if array.shape[:1] != values.shape:
            raise BadRecord(f"{self.name} has the shape {list(array.shape)}, but {len(values)} in `{key}`")
        return values.reshape(-1, *[1] * (array.ndim - 1))

    def _as_type(self, array: np.ndarray, dtype: str) -> np.ndarray:
        check_size(array.size * np.dtype(dtype).itemsize, f"as {dtype}, {self.name}")
        converted = _converted(array, dtype)
        if converted is None:
            raise BadRecord(f"{self.name} has values that {dtype} cannot hold; choose another `dtype`")
        return converted

    def _check_padding(self, array: np.ndarray) -> None:
        if not array.ndim:
            raise BadRecord(f"{self.name} is a single number, which cannot be padded")
        if _converted(np.array(self.pad_value), array.dtype.name) is None:
            raise BadRecord(f"{self.name} is {array.dtype}, which cannot hold `pad_value`; set `dtype`")
        if isinstance(self.pad_to, int):
            if len(array) > self.pad_to:
                raise BadRecord(f"{self.name} has the length {len(array)}, but `pad_to` is {self.pad_to}")
            check_size(self.pad_to * math.prod(array.shape[1:]) * array.itemsize, f"padded, {self.name}")

    def collate(self, values: list[Any]) -> dict[str, Any]:
        arrays = [np.asarray(value) for value in values]
        self._require_alike(arrays)
        if not self.pad_to:
            return {self.name: np.stack(arrays)}
        lengths = np.array([len(array) for array in arrays])
        length = lengths.max() if self.pad_to == "longest" else self.pad_to
        padded = np.full((len(arrays), length, *arrays[0].shape[1:]), self.pad_value, arrays[0].dtype)
        for row, array in zip(padded, arrays, strict=True):
            row[: len(array)] = array
        batch = {self.name: padded}
        if self.mask:
            batch[self.mask] = np.arange(length) < lengths[:, None]
        return batch

    def _require_alike(self, arrays: list[np.ndarray]) -> None:
        first = arrays[0]
        axes = slice(1 if self.pad_to else 0, None)
        for index, array in enumerate(arrays):
            if array.shape[axes] != first.shape[axes]:
                fix = "only the first axis is padded" if self.pad_to else "set bucket_by_shape or pad_to"
                problem = f"shapes differ within a batch ({list(first.shape)} and {list(array.shape)}); {fix}"
            elif array.dtype != first.dtype:
                problem = f"types differ within a batch ({first.dtype} and {array.dtype}); set `dtype`"
            else:
                continue
            raise UnequalShapes(f"cannot stack {self.name}: its {problem}", samples=(0, index))


def _converted(array: np.ndarray, dtype: str) -> np.ndarray | None:
    """Convert the array, or return None if a value would change by more than floating-point rounding."""
    if array.dtype == dtype:
        return array
    if array.dtype.hasobject:  # An integer of more than 64 bits.
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(dtype)
    if converted.dtype.kind == "f":
        is_faithful = np.can_cast(array.dtype, dtype) or (np.isinf(converted) == np.isinf(array)).all()
    else:
        is_faithful = (converted == array).all()
    return converted if is_faithful else None
