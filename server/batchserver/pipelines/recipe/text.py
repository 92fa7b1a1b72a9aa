"""Text entries. At each visit, in this order: a caption is chosen, its tags are dropped and shuffled, and it
may be dropped whole. Each of these has draws of its own. Tokenising waits for the batch, so `map` sees text.
"""

import json
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from batchserver.core.doubts import note_doubt
from batchserver.core.draws import Visit
from batchserver.core.errors import BadRecord, BatchServerError, ConfigError
from batchserver.core.records import Needs
from batchserver.core.text import unix_newlines
from batchserver.pipelines.captions import Probability, note_empty_caption
from batchserver.pipelines.fields import read_text
from batchserver.pipelines.models.tokenizers import Tokenizer
from batchserver.pipelines.recipe.entry import FieldNames, Preparing, Sampling
from batchserver.pipelines.recipe.values import ValueEntry

if TYPE_CHECKING:
    from batchserver.pipelines.recipe.pipeline import Recipe

_KEYS_OF_A_FOLLOWER = {"text", "follows", "tokenizer", "mask", "pad_value"}


class TextEntry(ValueEntry):
    kind: ClassVar[str] = "text"

    text: FieldNames
    default: str | None = None
    choose: Literal["list", "lines"] | None = None
    """Take one of a JSON list's items, or one of the lines. Text that is no list is the only choice."""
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
        if self.keep_tags and not self._changes_tags:
            raise ValueError("keep_tags has no effect without shuffle_tags or tag_dropout; remove it")
        if self.follows and (others := sorted(self.model_fields_set - _KEYS_OF_A_FOLLOWER)):
            raise ValueError(f"it takes the text of {self.follows} as it is; move `{others[0]}` there")
        return self

    @property
    def leader(self) -> str | None:
        return self.follows

    @property
    def _changes_tags(self) -> bool:
        return self.shuffle_tags or self.tag_dropout > 0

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

    def prepare(self, preparing: Preparing) -> list[str]:
        """The captions to choose among."""
        if self.follows:
            return []
        stored = self._stored(preparing)
        if stored is None:
            assert self.default is not None
            return [self.default]
        captions = [caption.strip() for caption in self._choices(stored) if caption.strip()]
        # Whoever gives a default knows that captions are lacking, and a `map` may write them.
        if not captions and self.default is None and preparing.recipe.map is None:
            note_empty_caption()
        return captions or [""]

    def _stored(self, preparing: Preparing) -> str | list[str] | None:
        field = self.field_of(preparing.record)
        if field is None:
            return None
        if self.key is None:
            return read_text(preparing.record, field)
        value = self.json_value(preparing, field)
        if _is_list_of_text(value) and self.choose != "list":
            raise BadRecord(f"its {self.key} is a list; set `choose: list` to take one of its items")
        if value is None or isinstance(value, str) or _is_list_of_text(value):
            return value
        raise BadRecord(f"its {self.key} is {value!r:.40}, not text")

    def _choices(self, stored: str | list[str]) -> list[str]:
        if isinstance(stored, list):
            return stored
        items = _json_list(stored)
        if items is not None and self.choose == "list":
            return items
        if items:
            note_doubt(
                "captions that are lists, and are served with their brackets and quotes",
                "give the text entry `choose: list`",
            )
        return unix_newlines(stored).split("\n") if self.choose == "lines" else [stored]

    def sample(self, prepared: list[str], sampling: Sampling) -> str:
        if self.follows:
            # Draws depend on their key alone, so the leader gives the same text again.
            return sampling.recipe.batch[self.follows].sample(sampling.prepared[self.follows], sampling)
        caption = prepared[0]
        if sampling.recipe.evaluation:
            return caption
        visit = sampling.visit
        if self.dropout and self.draws(visit, "dropout").chance(self.dropout):
            return ""
        if len(prepared) > 1:
            caption = prepared[self.draws(visit, "choose").below(len(prepared))]
        return self._with_drawn_tags(caption, visit) if self._changes_tags else caption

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
            if not isinstance(value, str):
                raise BatchServerError(f"{self.name} is {value!r:.40}; make `map` return a string there")
        encoded = self.tokenizer.encode(values)
        batch = {self.name: encoded["input_ids"]}
        if self.pad_value is not None:
            batch[self.name][encoded["attention_mask"] == 0] = self.pad_value
        if self.mask:
            batch[self.mask] = encoded["attention_mask"]
        return batch


def _is_list_of_text(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _json_list(text: str) -> list[str] | None:
    """A column of lists arrives as JSON. A caption such as "[sketch] a cat" is not one."""
    if not text.lstrip().startswith("["):
        return None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    items = [item for item in value if item is not None]
    return items if _is_list_of_text(items) else None
