"""The limits of a cache of constants: arrays that many batches share."""

from collections.abc import Callable, Mapping, Sized
from typing import TypeVar

_MAX_CONSTANTS = 64
_MAX_CONSTANT_BYTES = 512 << 20

C = TypeVar("C", bound=Sized)


def with_constant(
    cache: Mapping[bytes, C], digest: bytes, create: Callable[[], C]
) -> tuple[dict[bytes, C], C]:
    """Return a new cache in which this constant is the most recently used, and the constant.

    If two threads race to replace their cache, one constant may be lost, and is then sent again.
    """
    constants = dict(cache)
    constant = constants.pop(digest, None)
    if constant is None:
        constant = create()
    constants[digest] = constant
    while len(constants) > _MAX_CONSTANTS or sum(map(len, constants.values())) > _MAX_CONSTANT_BYTES:
        del constants[next(iter(constants))]
    return constants, constant
