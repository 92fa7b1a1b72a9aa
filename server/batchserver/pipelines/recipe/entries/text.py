"""The `text` entry.

`prepare` lists the record's captions. Each visit then does the following, with separate draws for each:

1. Choose one caption.
2. Pass it to the recipe's `map`, if there is one.
3. Drop the whole caption, or drop and shuffle its tags.
4. Give the result to the entries that follow this one.

Without a `map`, `sample` does all of this. With one, `after_map` does the last two. Tokenization happens in
`collate`, so `map` sees text.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal, cast

from pydantic import Field, field_validator, model_validator

from batchserver.core.draws import Visit
from batchserver.core.errors import BadRecord, BatchServerError, ConfigError
from batchserver.core.records import Needs, Record
from batchserver.core.text import CAPTION_TOO_LARGE, MAX_CAPTION_BYTES, unix_newlines
from batchserver.pipelines.captions import Probability, listed_captions, read_caption, without_blanks
from batchserver.pipelines.hooks import ExpectedValue
from batchserver.pipelines.models.tokenizers import Tokenizer
from batchserver.pipelines.recipe.arguments import FieldNames
from batchserver.pipelines.recipe.entries.values import SequenceEntry, names_in
from batchserver.pipelines.recipe.entry import Ahead, PrepareState, SampleState

KEYS_OF_DRAWS = ("dropout", "shuffle_tags", "tag_dropout", "keep_tags")
_KEYS_OF_A_FOLLOWER = {"text", "follows", "tokenizer", "text_encoder", "mask", "pad_value"}


class TextEntry(SequenceEntry):
    kind: ClassVar[str] = "text"
    keys_after_prepare: ClassVar[tuple[str, ...]] = (*KEYS_OF_DRAWS, "tokenizer", "mask", "pad_value")

    text: FieldNames | None
    """The field to read. With `null`, every record gets the `default`."""
    default: str | None = None
    choose: Literal["list", "lines", "first_line", "whole"] | None = None
    """`list`, the default, takes a random item if the text is a list. `lines` and `first_line` also split
    other text into lines. `whole` serves the text as it is stored.

    Blank items and lines are never chosen.
    """
    shuffle_tags: bool = False
    """Shuffle the caption's comma-separated tags."""
    tag_dropout: Probability = 0
    """The probability of dropping each tag."""
    keep_tags: int = Field(default=0, ge=0)
    """The number of leading tags that are neither moved nor dropped."""
    dropout: Probability = 0
    """The probability of replacing the caption with the empty string."""
    follows: str | None = None
    """Copy the final caption of this other entry, for example to give it to SDXL's second tokenizer.

    If a `map` sets the follower's text itself, the follower keeps that text, and is dropped with its leader.
    """
    tokenizer: Tokenizer | None = None
    """A Hugging Face tokenizer's folder or name. The batch then holds int64 `[B, tokens]`."""
    pad_value: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    """Replaces the tokenizer's padding token."""

    @field_validator("tokenizer", mode="before")
    @classmethod
    def _allow_empty(cls, tokenizer: Any) -> Any:
        """An empty string, as an unset `${VARIABLE}` may give, means no tokenizer."""
        return None if tokenizer == "" else tokenizer

    @model_validator(mode="after")
    def _check(self) -> "TextEntry":
        self._check_keys_for_tokens()
        if self.text is None and not self.follows and (self.default is None or self.key):
            raise ValueError("`text: null` reads no field; give it a `default`, and no `key`")
        if self.keep_tags and not self._changes_tags:
            raise ValueError("keep_tags has no effect without shuffle_tags or tag_dropout; remove it")
        if self.follows and (others := sorted(self.model_fields_set - _KEYS_OF_A_FOLLOWER)):
            raise ValueError(f"it takes the text of {self.follows} as it is; move `{others[0]}` there")
        return self

    def _check_keys_for_tokens(self) -> None:
        for key in ("mask", "pad_value"):
            if getattr(self, key) is not None and not self.tokenizer:
                raise ValueError(f"{key} is for tokens; add a `tokenizer`, or remove it")

    @cached_property
    def chooser(self) -> "TextEntry":
        """The entry that chooses and changes the caption: this one's leader, or else itself."""
        return cast(TextEntry, self.context.entries[self.follows]) if self.follows else self

    @cached_property
    def fields(self) -> tuple[str, ...]:
        return self.text or ()

    @property
    def _changes_tags(self) -> bool:
        return self.shuffle_tags or self.tag_dropout > 0

    @property
    def has_work_after_map(self) -> bool:
        return bool(self.follows or self.dropout or self._changes_tags)

    def check(self) -> None:
        super().check()
        if self.follows:
            leader = self.context.entries.get(self.follows)
            if not isinstance(leader, TextEntry) or leader.follows or leader.text != self.text:
                raise ValueError(
                    "follows must name a text entry that reads the same field and has no `follows`"
                )

    def open(self) -> None:
        if self.tokenizer:
            self.tokenizer.open()
            uses_mask = self.mask or self.pad_value is not None
            if uses_mask and "attention_mask" not in self.tokenizer.encode([""]):
                raise ConfigError(f"batch.{self.name}: its tokenizer has no mask; remove mask and pad_value")

    def needs(self) -> Needs:
        if self.follows:
            return Needs()
        texts = () if self.key else tuple(name for name in self.fields if name != "txt")
        return replace(super().needs(), texts=texts)

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        if self.tokenizer:
            identity["tokenizer"] = self.tokenizer.identity()
        return identity

    def prepare_identity(self) -> dict[str, Any]:
        # If every caption is dropped, none is required, and an encoder stores no embeddings.
        return super().prepare_identity() | ({"dropout": 1} if self.dropout == 1 else {})

    def expected_values(self) -> list[ExpectedValue]:
        if self.follows or not self.fields:
            return []
        if self.context.has_map or self.dropout == 1:
            # The records need no captions then, but a name other than `txt` may still be mistyped.
            return [] if self.fields == ("txt",) and not self.key else super().expected_values()
        fix = (
            f"correct batch.{self.name}, or name the field that holds the captions in the source's `fields`; "
            "to train without captions, remove the entry or give it `dropout: 1`"
        )
        what = f"a caption in the {' or '.join(self.fields)} field"
        caption = ExpectedValue(Needs(optional=self.fields), self._has_caption, what, lambda _: fix)
        return [*super().expected_values(), caption]

    def _has_caption(self, record: Record) -> bool:
        return any(self.captions(PrepareState(record)))

    def _suggest_fix(self, example: Record) -> str:
        fix = super()._suggest_fix(example)
        if self.key and (field := self.field_of(example)):
            return f"{fix}. For example, {example.name} has {names_in(self.parsed(example, field))}"
        return f"{fix}. To give every record the default, write `text: null`"

    def prepare(self, state: PrepareState) -> list[str]:
        return [] if self.follows else self.captions(state)

    def captions(self, state: PrepareState) -> list[str]:
        stored = self._stored(state)
        if stored is None:
            assert self.default is not None
            return [self.default]
        return without_blanks(stored if isinstance(stored, list) else self._choices(stored))

    def _stored(self, state: PrepareState) -> str | list[str] | None:
        field = self.field_of(state.record)
        if field is None:
            return None
        if self.key is None:
            return read_caption(state.record, field)
        value = self.read_value(state, field)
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

    def possible_texts(self, captions: list[str]) -> list[str]:
        """Return the captions that a visit chooses among, given the result of `prepare`."""
        first = captions[0]
        # A cache that release 0.2.0 filled may hold a list as one caption.
        if first.startswith("[") and len(captions) == 1 and first != self.default:
            captions = without_blanks(self._choices(first))
        if self.context.evaluation:
            return captions[:1]
        return [""] if self.dropout == 1 and not self.context.has_map else captions

    def sample_all(self, records: list[dict[str, Any]], visits: list[Visit]) -> Ahead | None:
        """Finish the texts if nothing has to be drawn."""
        chooser = self.chooser
        if type(self).sample is not TextEntry.sample or chooser.dropout or chooser._changes_tags:
            return None
        choices = list(map(chooser.possible_texts, chooser._prepared_in(records)))
        if any(len(texts) != 1 for texts in choices):
            return None
        return Ahead([texts[0] for texts in choices], is_finished=True)

    def sample(self, prepared: list[str], state: SampleState) -> Any:
        # Draws depend only on their key, so a follower that repeats its leader's gets the same text.
        return self.chooser._drawn_text(state.prepared[self.follows] if self.follows else prepared, state)

    def _drawn_text(self, captions: list[str], state: SampleState) -> str:
        texts = self.possible_texts(captions)
        if self.context.evaluation:
            return texts[0]
        caption = texts[self.draws(state.visit, "choose").below(len(texts)) if len(texts) > 1 else 0]
        return caption if self.context.has_map else self._augmented(caption, state.visit)

    def after_map(self, before: Mapping[str, Any], mapped: Mapping[str, Any], visit: Visit) -> Any:
        """Return the entry's final text, given the sample before and after the user's `map`."""
        leader = self.chooser
        caption = mapped.get(self.name, before[self.name])
        # A follower takes its leader's text, unless `map` wrote another for it. It shares the leader's draws.
        if isinstance(caption, str) and caption == before[self.name]:
            caption = mapped.get(leader.name, caption)
        return caption if self.context.evaluation else leader._augmented(caption, visit)

    def _augmented(self, caption: Any, visit: Visit) -> Any:
        """Apply dropout and the changes to tags. After `map`, `caption` may be any object."""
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
