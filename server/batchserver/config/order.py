"""The keys of a dataset's `order`."""

from typing import Any, Literal

from pydantic import Field, model_validator

from batchserver.core.settings import Settings


class OrderSettings(Settings):
    type: Literal["shuffle", "block"] = "shuffle"
    run: int = Field(default=8, ge=1, le=65536)
    same_bucket_per_step: bool = False
    weights: str | None = Field(default=None, min_length=1)
    """The field that holds each record's weight."""
    balance: str | None = Field(default=None, min_length=1)
    """The field that holds each record's class."""
    repeats: int = Field(default=1, ge=1, le=65536)
    # These two are not part of the signature, which has a digest of what the sampler yields instead.
    sampler: str | None = Field(default=None, min_length=1, exclude=True)
    """`module:function` that returns a torch sampler, a batch sampler, or a `DataLoader` that has one."""
    kwargs: dict[str, Any] = Field(default={}, repr=False, exclude=True)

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
