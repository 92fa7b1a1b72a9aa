"""Text entries.

At each visit a caption is chosen, and then passed to the recipe's `map`, if there is one. After that its tags
are dropped and shuffled, it may be dropped whole, and the entries that follow take the result. Each random
choice has its own draws. Tokenising waits for the batch, so `map` sees text.
"""

from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from batchserver.core.draws import Visit
from batchserver.core.errors import BadRecord, BatchServerError, ConfigError
from batchserver.core.records import Needs, Record
from batchserver.core.text import CAPTION_TOO_LARGE, MAX_CAPTION_BYTES, unix_newlines
from batchserver.pipelines.base import ExpectedValue
from batchserver.pipelines.captions import Probability, listed_captions, read_caption, without_blanks
from batchserver.pipelines.models.tokenizers import Tokenizer
from batchserver.pipelines.recipe.entry import FieldNames, Preparing, Sampling
from batchserver.pipelines.recipe.values import ValueEntry, names_in

if TYPE_CHECKING:
    from batchserver.pipelines.recipe.pipeline import Recipe

_KEYS_OF_A_FOLLOWER = {"text", "follows", "tokenizer", "mask", "pad_value"}


class TextEntry(ValueEntry):
    kind: ClassVar[str] = "text"

    text: FieldNames | None
    """None gives every record the `default`."""
    default: str | None = None
    choose: Literal["list", "lines", "first_line", "whole"] | None = None
    """`list`, like None, takes one item of a list. `lines` and `first_line` also split other text into lines.

    `whole` serves the stored text even if it is a list.
    """
    shuffle_tags: bool = False
    tag_dropout: Probability = 0
    keep_tags: int = Field(default=0, ge=0)
    """This many tags at the start are neither dropped nor moved."""
    dropout: Probability = 0
    follows: str | None = None
    """The entry whose finished text this one takes, for another tokenizer."""
    tokenizer: Tokenizer | None = None
    """With it, the batch holds int64 `input_ids` in place of the strings."""
    mask: str | None = Field(default=None, min_length=1)
    """The batch's key for the tokenizer's `attention_mask`."""
    pad_value: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    """In place of the tokenizer's own padding token."""

    @field_validator("tokenizer", mode="before")
    @classmethod
    def _unset_variable(cls, tokenizer: Any) -> Any:
        return None if tokenizer == "" else tokenizer

    @model_validator(mode="after")
    def _check(self) -> "TextEntry":
        for key in ("mask", "pad_value"):
            if getattr(self, key) is not None and not self.tokenizer:
                raise ValueError(f"{key} is for tokens; add a `tokenizer`, or remove it")
        if self.text is None and not self.follows and (self.default is None or self.key):
            raise ValueError("`text: null` reads no field; give it a `default`, and no `key`")
        if self.keep_tags and not self._changes_tags:
            raise ValueError("keep_tags has no effect without shuffle_tags or tag_dropout; remove it")
        if self.follows and (others := sorted(self.model_fields_set - _KEYS_OF_A_FOLLOWER)):
            raise ValueError(f"it takes the text of {self.follows} as it is; move `{others[0]}` there")
        return self

    @cached_property
    def fields(self) -> tuple[str, ...]:
        return self.text or ()

    @property
    def leader(self) -> str | None:
        return self.follows

    @property
    def _changes_tags(self) -> bool:
        return self.shuffle_tags or self.tag_dropout > 0

    @property
    def has_work_after_map(self) -> bool:
        return bool(self.follows or self.dropout or self._changes_tags)

    def check(self, recipe: "Recipe") -> None:
        if self.mask == self.name:
            raise ValueError("mask is the entry's own name; choose another, such as attention_mask")
        if self.follows:
            leader = recipe.batch.get(self.follows)
            if not isinstance(leader, TextEntry) or leader.follows or leader.text != self.text:
                raise ValueError("follows must name a text entry of the same field that follows none")

    def open(self) -> None:
        if self.tokenizer:
            self.tokenizer.open()
            uses_mask = self.mask or self.pad_value is not None
            if uses_mask and "attention_mask" not in self.tokenizer.encode([""]):
                raise ConfigError(f"batch.{self.name}: its tokenizer has no mask; remove mask and pad_value")

    def needs(self) -> Needs:
        return Needs() if self.follows else super().needs()

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        if self.tokenizer:
            identity["tokenizer"] = self.tokenizer.identity()
        return identity

    def expected_values(self, recipe: "Recipe") -> list[ExpectedValue]:
        if self.follows or not self.fields:
            return []
        if recipe.map or self.dropout == 1:
            # The stored captions may all be missing then, but a name other than `txt` may still be mistyped.
            return [] if self.fields == ("txt",) and not self.key else super().expected_values(recipe)
        fix = (
            f"correct batch.{self.name}, or name the field that holds the captions in the source's `fields`; "
            "to train without captions, remove the entry or give it `dropout: 1`"
        )
        what = f"a caption in the {' or '.join(self.fields)} field"
        has_caption = partial(self._has_caption, recipe)
        caption = ExpectedValue(Needs(optional=self.fields), has_caption, what, lambda _: fix)
        return [*super().expected_values(recipe), caption]

    def _has_caption(self, recipe: "Recipe", record: Record) -> bool:
        return any(self.prepare(Preparing(recipe, record)))

    def _name_fix(self, example: Record) -> str:
        fix = super()._name_fix(example)
        if self.key and (field := self.field_of(example)):
            return f"{fix}. For example, {example.name} has {names_in(self.parsed(example, field))}"
        return f"{fix}. To give every record the default, write `text: null`"

    def prepare(self, preparing: Preparing) -> list[str]:
        """The captions to choose among."""
        if self.follows:
            return []
        stored = self._stored(preparing)
        if stored is None:
            assert self.default is not None
            return [self.default]
        return without_blanks(stored if isinstance(stored, list) else self._choices(stored))

    def _stored(self, preparing: Preparing) -> str | list[str] | None:
        field = self.field_of(preparing.record)
        if field is None:
            return None
        if self.key is None:
            return read_caption(preparing.record, field)
        value = self.json_value(preparing, field)
        if value is None:
            return None
        items = [item for item in value if item is not None] if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise BadRecord(f"its {self.key} is {value!r:.40}, not text")
        if sum(len(item.encode(errors="replace")) for item in items) > MAX_CAPTION_BYTES:
            raise BadRecord(CAPTION_TOO_LARGE)
        if isinstance(value, str):
            return value
        if self.choose == "whole":
            raise BadRecord(f"its {self.key} is a list; remove `choose: whole` to take one of its items")
        return items

    def _choices(self, stored: str) -> list[str]:
        if self.choose != "whole" and (items := listed_captions(stored)) is not None:
            return items
        if self.choose in ("lines", "first_line"):
            lines = unix_newlines(stored).strip().split("\n")
            return lines if self.choose == "lines" else lines[:1]
        return [stored]

    def sample(self, prepared: list[str], sampling: Sampling) -> str:
        recipe = sampling.recipe
        if self.follows:
            # Draws depend on their key alone, so the leader gives the same text again.
            return recipe.batch[self.follows].sample(sampling.prepared[self.follows], sampling)
        caption = prepared[0]
        # A cache that release 0.2.0 filled may hold a list as one caption.
        if caption.startswith("[") and len(prepared) == 1 and caption != self.default:
            prepared = without_blanks(self._choices(caption))
            caption = prepared[0]
        if recipe.evaluation:
            return caption
        if len(prepared) > 1:
            caption = prepared[self.draws(sampling.visit, "choose").below(len(prepared))]
        return caption if recipe.map else self.augmented(caption, sampling.visit)

    def augmented(self, caption: Any, visit: Visit) -> Any:
        """The caption after dropout and the changes to its tags. `map` may have replaced it."""
        if not self.dropout and not self._changes_tags:
            return caption
        self._require_text(caption)
        if self.dropout and self.draws(visit, "dropout").chance(self.dropout):
            return ""
        return self._with_drawn_tags(caption, visit) if self._changes_tags else caption

    def _require_text(self, value: Any) -> None:
        if not isinstance(value, str):
            raise BatchServerError(f"{self.name} is {value!r:.40}; make `map` return a string there")

    def _with_drawn_tags(self, caption: str, visit: Visit) -> str:
        tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
        kept = tags[: self.keep_tags]
        others = tags[self.keep_tags :]
        if self.tag_dropout:
            draws = self.draws(visit, "tag_dropout")
            others = [tag for tag in others if not draws.chance(self.tag_dropout)]
        if self.shuffle_tags:
            others = self.draws(visit, "shuffle_tags").shuffled(others)
        return ", ".join(kept + others)

    def keys(self) -> tuple[str, ...]:
        return (self.name, self.mask) if self.mask else (self.name,)

    def collate(self, values: list[Any]) -> dict[str, Any]:
        if self.tokenizer is None:
            return {self.name: values}
        for value in values:
            self._require_text(value)
        encoded = self.tokenizer.encode(values)
        batch = {self.name: encoded["input_ids"]}
        if self.pad_value is not None:
            batch[self.name][encoded["attention_mask"] == 0] = self.pad_value
        if self.mask:
            batch[self.mask] = encoded["attention_mask"]
        return batch
