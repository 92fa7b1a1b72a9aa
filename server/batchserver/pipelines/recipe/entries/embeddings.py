"""A text entry with a `text_encoder`, which serves embeddings instead of text or tokens.

Usually a visit can only choose one of the record's captions, or drop it. `prepare` then gives the embedding
of each caption. They are lazy, so without a cache only the chosen one is encoded. The empty caption and the
`default` are the same for all records, so the encoder keeps their embeddings.

If tags are shuffled or dropped, or there is a `map`, the text is encoded in `collate` and cannot be stored.
"""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
from pydantic import model_validator

from batchserver.pipelines.models.encoders import Embedded, TextEncoder
from batchserver.pipelines.models.running import computed
from batchserver.pipelines.recipe.entries.text import KEYS_OF_DRAWS, TextEntry
from batchserver.pipelines.recipe.entry import PrepareState, SampleState


class EmbeddingEntry(TextEntry):
    keys_after_prepare: ClassVar[tuple[str, ...]] = KEYS_OF_DRAWS

    text_encoder: TextEncoder
    """A transformers model. The batch then holds embeddings."""

    @model_validator(mode="before")
    @classmethod
    def _give_the_tokenizer_to_the_encoder(cls, written: Any) -> Any:
        if not isinstance(written, Mapping) or not written.get("tokenizer"):
            return written
        others = {key: value for key, value in written.items() if key != "tokenizer"}
        encoder = written["text_encoder"]
        encoder = encoder if isinstance(encoder, Mapping) else {"path": str(encoder)}
        if encoder.get("tokenizer"):
            raise ValueError("it has a `tokenizer`, and another inside `text_encoder`; remove one")
        return {**others, "text_encoder": {**encoder, "tokenizer": written["tokenizer"]}}

    def _check_keys_for_tokens(self) -> None:
        if self.pad_value is not None:
            raise ValueError("pad_value is for tokens, and this entry serves embeddings; remove it")

    def check(self) -> None:
        super().check()
        default = self.chooser.default
        self.text_encoder.add_common([""] if default is None else ["", default])
        if self.mask:
            self.text_encoder.serve_mask()

    def open(self) -> None:
        self.text_encoder.open()

    def identity(self) -> dict[str, Any]:
        encoder = self.text_encoder
        padding = {"attention_mask": encoder.masks_padding, "pads_with_zeros": encoder.pads_with_zeros}
        return {**super().identity(), "text_encoder": {**encoder.identity(), **padding}}

    @cached_property
    def why_not_storable(self) -> str | None:
        """See `Models.require_storable`."""
        fix = "before the text_encoder, so its embeddings cannot be stored; remove one of the two"
        if self.context.has_map:
            return f"the pipeline's `map` may change the text {fix}"
        chooser = self.chooser
        for key in ("shuffle_tags", "tag_dropout"):
            if getattr(chooser, key) and not self.context.evaluation:
                return f"batch.{chooser.name}.{key} changes the text at random {fix}"
        return None

    @cached_property
    def _needs_masks(self) -> bool:
        return bool(self.mask) or self.text_encoder.pads_with_zeros

    def prepare(self, state: PrepareState) -> list[str]:
        captions = super().prepare(state)
        if self.why_not_storable:
            return captions
        encoder = self.text_encoder
        texts = self.chooser.possible_texts(self.chooser.captions(state) if self.follows else captions)
        for index, text in enumerate(texts):
            if not encoder.is_common(text):
                state.clips[f"embedding {index} {self.name}"] = encoder.later(partial(encoder.input_of, text))
                if self._needs_masks:
                    state.clips[f"mask {index} {self.name}"] = encoder.input_of(text)[1].astype(np.uint8)
        return captions

    def sample(self, prepared: list[str], state: SampleState) -> Any:
        """Return an `Embedded`, or else a text that `collate` must encode."""
        text = super().sample(prepared, state)
        if self.why_not_storable or self.text_encoder.is_common(text):
            return text
        index = self.chooser.possible_texts(state.prepared[self.chooser.name]).index(text)
        mask = computed(state.clips[f"mask {index} {self.name}"]) if self._needs_masks else None
        return Embedded(computed(state.clips[f"embedding {index} {self.name}"]), mask)

    def collate(self, values: list[Any]) -> dict[str, Any]:
        encoder = self.text_encoder
        rows = [value if isinstance(value, Embedded) else self._embedded(value) for value in values]
        embeddings = _stack_padded([row.embedding for row in rows])
        batch = {self.name: encoder.as_served(embeddings)}
        if self._needs_masks:
            masks = _stack_padded([np.asarray(row.mask, np.int64) for row in rows])
            if encoder.pads_with_zeros:
                embeddings[masks == 0] = 0
            if self.mask:
                batch[self.mask] = masks
        return batch

    def _embedded(self, text: Any) -> Embedded:
        self._require_text(text)
        return self.text_encoder.embedded(text)


def _stack_padded(rows: list[np.ndarray]) -> np.ndarray:
    """Stack the rows, and end the shorter ones with zeros. Their lengths differ with `padding: longest`."""
    stacked = np.empty((len(rows), max(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
    for target, row in zip(stacked, rows, strict=True):
        target[: len(row)] = row
        target[len(row) :] = 0
    return stacked
