"""The element types that can be sent. NumPy has no bfloat16, so its bits are stored as uint16."""

import re

import numpy as np

NUMERIC = frozenset(
    {"bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
"""A stand-in dtype that holds the bits of bfloat16 values. Such an array arrives as a bfloat16 tensor."""
_STRINGS = re.compile(r"(<U|\|S)[1-9]\d{0,7}")
_BLOCK = 1 << 15


def storage_dtype(name: str) -> np.dtype | None:
    """Return the NumPy dtype that stores the named element type, or None if it cannot be sent."""
    if name in NUMERIC or _STRINGS.fullmatch(name):
        return np.dtype("uint16" if name == "bfloat16" else name)
    return None


def narrow(values: np.ndarray, name: str) -> np.ndarray:
    """Round a contiguous float32 array to nearest even, as `float16` or as the bits of `bfloat16`."""
    out = np.empty(values.shape, storage_dtype(name))
    if name == "float16":
        with np.errstate(over="ignore"):
            np.copyto(out, values, casting="same_kind")
        return out
    source = values.reshape(-1)
    target = out.reshape(-1)
    scratch = np.empty(_BLOCK, np.uint32)
    # Work in blocks, so that the data stays in the CPU's cache between the passes.
    for start in range(0, len(source), _BLOCK):
        block = source[start : start + _BLOCK]
        bits = block.view(np.uint32)
        rounded = scratch[: len(block)]
        # Adding 0x7FFF, and 1 more if the upper half is odd, carries into that half when it must round up.
        np.right_shift(bits, 16, out=rounded)
        rounded &= 1
        rounded += bits
        rounded += 0x7FFF
        rounded >>= 16
        if np.isnan(block.max()):
            rounded[np.isnan(block)] = 0x7FC0
        np.copyto(target[start : start + _BLOCK], rounded, casting="unsafe")
    return out


def widen(values: np.ndarray) -> np.ndarray:
    """Undo `narrow`: convert floats, or the uint16 bits of `bfloat16`, to float32."""
    if values.dtype != np.uint16:
        return values.astype(np.float32, copy=False)
    bits = values.astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)
