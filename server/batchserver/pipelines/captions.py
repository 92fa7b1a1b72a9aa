"""Reading captions from records, and `CaptionPipeline`, which has the config keys for captions."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from batchserver.core.draws import Visit
from batchserver.core.errors import BadRecord, BatchServerError, ConfigError
from batchserver.core.records import Needs, Record
from batchserver.core.text import decode_caption
from batchserver.pipelines.base import Pipeline, StandIns
from batchserver.pipelines.hooks import ExpectedValue, PipelineHooks
from batchserver.pipelines.models.tokenizers import Tokenizer

Probability = Annotated[float, Field(ge=0, le=1)]

_ESCAPE = r"""\\(?:[\\'"nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})"""
_STRING = "|".join(rf"{quote}[^{quote}\\\r\n]*(?:{_ESCAPE}[^{quote}\\\r\n]*)*{quote}" for quote in "'\"")
# One item of a Python list or a NumPy array, with its separator. NumPy writes no commas.
_PRINTED_ITEM = re.compile(rf"\s*(?:({_STRING})|np\.str_\(({_STRING})\)|None|nan|<NA>)(?:\s*,|\s|\Z)\s*")


def read_caption(record: Record, field: str = "txt") -> str:
    try:
        return decode_caption(record.first(field))
    except ValueError as error:
        raise BadRecord(f"its {field} field: {error}") from None


def listed_captions(text: str) -> list[str] | None:
    """Parse text that holds a list of captions. Return None for other text, such as "[sketch] a cat".

    A table's list column arrives as JSON. In a CSV file, pandas writes a list, tuple or array as Python
    prints it, so those forms are recognized too.
    """
    if "[" not in text and "(" not in text:
        return None
    text = text.strip()
    if text.startswith("(") and text.endswith(")"):
        items = _printed_items(text[1:-1])
        return items if items and (len(items) > 1 or text.endswith(",)")) else None
    if not text.startswith("[") or not text.endswith("]"):
        return None
    try:
        items = [item for item in json.loads(text) if item is not None]
    except (ValueError, RecursionError):
        return _printed_items(text[1:-1])
    return items if all(isinstance(item, str) for item in items) else None


def _printed_items(text: str) -> list[str] | None:
    items = []
    position = 0
    while position < len(text):
        match = _PRINTED_ITEM.match(text, position)
        if match is None:
            return None
        if literal := match[1] or match[2]:
            items.append(ast.literal_eval(literal) if "\\" in literal else literal[1:-1])
        position = match.end()
    return items


def without_blanks(captions: Sequence[str]) -> list[str]:
    """Trim the captions and drop the blank ones. If all are blank, return just the empty string."""
    return [trimmed for caption in captions if (trimmed := caption.strip())] or [""]


def caption_choices(stored: str, from_lists: bool) -> list[str]:
    """Return the items of a text that is a list, if `from_lists` is set, or else the text itself."""
    items = listed_captions(stored) if from_lists else None
    return [stored] if items is None else without_blanks(items)


@dataclass(frozen=True)
class Captions:
    """Chooses, drops and tokenizes the captions of a `CaptionPipeline`."""

    dropout: float
    """The probability, at each visit, that the caption is replaced by the empty string."""
    tokenizers: Mapping[str, Tokenizer]
    """Each tokenizer's output is added to the batch under the tokenizer's name."""
    chooses_from_lists: bool
    evaluation: bool

    def require_unused(self, reason: str) -> None:
        """Raise ValueError if a caption key is set. `reason` says why the pipeline has no captions."""
        if self.dropout or self.tokenizers:
            raise ValueError(f"caption_dropout and tokenizers need captions, but {reason}; remove them")

    def choose(self, stored: str, visit: Visit) -> str:
        """Return a random item if the text is a list (in evaluation, the first), or else the text."""
        choices = caption_choices(stored, self.chooses_from_lists)
        if self.evaluation or len(choices) == 1:
            return choices[0]
        return choices[visit.draws("caption_choice").below(len(choices))]

    def entries(self, caption: str, visit: Visit) -> dict[str, Any]:
        """Return a sample's caption items. Dropout is drawn here, but `add_to` applies it, after `map`."""
        dropped = self.dropout > 0 and visit.draws("caption_dropout").chance(self.dropout)
        return {"caption": self.choose(caption, visit), "drop_caption": dropped}

    def add_to(self, batch: dict[str, Any], key: str, samples: list[dict[str, Any]]) -> None:
        """Add the captions under `key`, and their tokens. Call this last, so it can detect name clashes."""
        captions = ["" if sample.get("drop_caption") else sample["caption"] for sample in samples]
        for caption in captions:
            if not isinstance(caption, str):
                raise BatchServerError(f"a caption is {caption!r:.40}; make `map` return a string there")
        batch[key] = captions
        for name, tokenizer in self.tokenizers.items():
            if name in batch:
                raise ConfigError(f"tokenizers.{name}: the batch already has that key; choose another name")
            batch[name] = tokenizer.encode(captions)


class CaptionPipeline(PipelineHooks, Pipeline):
    """A pipeline whose samples have a `caption`. List it before `ImagePipeline` in a class's bases."""

    choose: Literal["list", "whole"] = "list"
    """`list` takes one item of a caption that is a list. `whole` serves the list's text."""
    caption_dropout: Probability = 0
    """The probability that a caption is replaced by the empty string, even in evaluation."""
    tokenizers: dict[str, Tokenizer] = Field(default={})
    """Tokenizers by name. Each adds `batch[name].input_ids` and `.attention_mask`."""

    compared_by: ClassVar[StandIns] = {
        "tokenizers": lambda self: {name: each.identity() for name, each in self.tokenizers.items()} or None
    }

    @cached_property
    def _captions(self) -> Captions:
        return Captions(self.caption_dropout, self.tokenizers, self.choose == "list", self.evaluation)

    def open(self) -> None:
        super().open()
        for tokenizer in self.tokenizers.values():
            tokenizer.open()

    def expected_values(self) -> list[ExpectedValue]:
        fields = tuple(field for field in ("txt", "recap_txt") if field in self.needs().asked())
        if not fields or self.map or self.caption_dropout == 1:
            return []
        fix = (
            "name the field that holds the captions in the source's `fields`, as in {txt: prompt}, "
            "or set the pipeline's `caption_dropout: 1` to train without captions"
        )
        return [
            ExpectedValue(Needs(optional=fields), partial(_has_caption, fields), "a caption", lambda _: fix)
        ]

    def apply_map(self, function: Callable[[Any], Any], sample: Any, visit: Visit) -> Any:
        is_dropped = isinstance(sample, dict) and sample.get("drop_caption")
        mapped = function(sample)
        if is_dropped and isinstance(mapped, dict) and "caption" in mapped:
            mapped.setdefault("drop_caption", True)  # The function may have built a new dict.
        return mapped


def _has_caption(fields: Sequence[str], record: Record) -> bool:
    texts = [read_caption(record, field) for field in fields if record.has(field)]
    if any(caption.strip() for text in texts for caption in caption_choices(text, from_lists=True)):
        return True
    # A record without these fields is in the index only if it needs no caption, like a line of tokens.
    return not texts
