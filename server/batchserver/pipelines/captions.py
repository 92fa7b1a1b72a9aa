"""Caption dropout and tokenisation: the component of every pipeline whose samples have a `caption`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from batchserver.core.doubts import note_doubt
from batchserver.core.draws import Visit
from batchserver.core.errors import BatchServerError, ConfigError
from batchserver.pipelines.models.tokenizers import Tokenizer

Probability = Annotated[float, Field(ge=0, le=1)]


def note_empty_caption() -> None:
    note_doubt(
        "records whose caption is empty",
        "write their captions, supply them with `map`, or leave them out with `source.exclude`",
    )


@dataclass(frozen=True)
class Captions:
    dropout: float
    """The chance, at each visit, that the caption is the empty string."""
    tokenizers: Mapping[str, Tokenizer]
    """Each adds its output to the batch, under its name here."""
    map: str | None
    """The pipeline's `map`, which may write the captions itself."""

    def open(self) -> None:
        for tokenizer in self.tokenizers.values():
            tokenizer.open()

    def tokenizer_identities(self) -> dict[str, Any] | None:
        return {name: tokenizer.identity() for name, tokenizer in self.tokenizers.items()} or None

    def require_unused(self, reason: str) -> None:
        """For the settings under which a pipeline has no captions."""
        if self.dropout or self.tokenizers:
            raise ValueError(f"caption_dropout and tokenizers need captions, but {reason}; remove them")

    def note_if_empty(self, caption: str) -> None:
        if self.map is None and not caption.strip():
            note_empty_caption()

    def entries(self, caption: str, visit: Visit) -> dict[str, Any]:
        """A sample's entries. Dropout is only drawn here, so that a `map` cannot undo it by accident."""
        dropped = self.dropout > 0 and visit.draws("caption_dropout").chance(self.dropout)
        return {"caption": caption, "drop_caption": dropped}

    def add_to(self, batch: dict[str, Any], key: str, samples: list[dict[str, Any]]) -> None:
        """Add the captions under `key`, and their tokens. Call it last, so that a clash of names is seen."""
        captions = ["" if sample.get("drop_caption") else sample["caption"] for sample in samples]
        for caption in captions:
            if not isinstance(caption, str):
                raise BatchServerError(f"a caption is {caption!r:.40}; make `map` return a string there")
        batch[key] = captions
        for name, tokenizer in self.tokenizers.items():
            if name in batch:
                raise ConfigError(f"tokenizers.{name}: the batch already has that key; choose another name")
            batch[name] = tokenizer.encode(captions)
