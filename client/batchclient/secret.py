"""Keeping the token out of checkpoints."""

from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Secret(Generic[T]):
    """A value that reaches copies, and processes started by `multiprocessing`, but no other pickle.

    Trainers pickle their loaders into checkpoints, often unawares, and then publish those.
    """

    def __init__(self, value: T | None) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return Secret, (None,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Secret[T]":
        return self


ForkingPickler.register(Secret, lambda secret: (Secret, (secret.value,)))
