"""The keys of a dataset's `order`."""

from typing import Any, Literal

from pydantic import Field, model_validator

from batchserver.core.settings import Settings


class OrderSettings(Settings):
    type: Literal["shuffle", "block"] = "shuffle"
    """`shuffle` or `block`. `order: block` is short for `order: {type: block}`."""
    run: int = Field(default=8, ge=1, le=65536)
    """The number of adjacent records that the block order keeps together."""
    same_bucket_per_step: bool = False
    """Gives all ranks the same bucket in each step. The number of ranks then cannot change at a resume."""
    weights: str | None = Field(default=None, min_length=1)
    """The field that holds each record's weight."""
    balance: str | None = Field(default=None, min_length=1)
    """The field that holds each record's class. All classes become equally likely."""
    repeats: int = Field(default=1, ge=1, le=65536)
    """How many times in a row each record comes, for repeated augmentation.

    Position `p` has the record that position `p // repeats` would otherwise have. In a mixture this applies
    to the mixture's stream, so its sources still go through whole passes.
    """
    # These two are not part of the signature, which has a digest of what the sampler yields instead.
    sampler: str | None = Field(default=None, min_length=1, exclude=True)
    """A `module:function` that returns a PyTorch sampler, batch sampler or `DataLoader`."""
    kwargs: dict[str, Any] = Field(default={}, repr=False, exclude=True)
    """The arguments of that function."""

    @model_validator(mode="after")
    def _check_combination(self) -> "OrderSettings":
        if "run" in self.model_fields_set and self.type != "block":
            raise ValueError("`run` applies only to the block order; add type: block")
        if self.weights and self.balance:
            raise ValueError("`weights` and `balance` both decide how often a record comes; keep one")
        if self.kwargs and not self.sampler:
            raise ValueError("`kwargs` are the arguments of `sampler`; add it, or remove them")
        return self

    @property
    def weighted_by(self) -> str | None:
        """The field from which the records' weights come."""
        return self.weights or self.balance

    @property
    def key_that_needs_shuffling(self) -> str | None:
        """The first key in use under which a pass does not have every record once."""
        used = {"weights": self.weights, "balance": self.balance, "repeats": self.repeats > 1}
        return next((key for key, value in used.items() if value), None)
