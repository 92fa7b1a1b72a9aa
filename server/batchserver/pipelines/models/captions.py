"""Caption dropout and tokenisation, for every pipeline whose samples have a `caption`."""

import os
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import Field

from batchproto.values import AttrDict
from batchserver.core.draws import Visit
from batchserver.core.errors import BatchServerError, ConfigError
from batchserver.pipelines.base import Pipeline
from batchserver.pipelines.models.folders import ModelFolder, import_models_extra

MAX_TOKENS = 1 << 20


class Tokenizer(ModelFolder):
    role = "tokenizer"
    settings_files = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json")
    content_files = (("tokenizer.json", "vocab.*", "merges.txt", "*.model"),)

    max_length: int | None = Field(default=None, gt=0, le=MAX_TOKENS)
    """Longer captions are cut. By default, the tokenizer's own limit."""
    padding: Literal["max_length", "longest"] = "max_length"

    @cached_property
    def _loaded(self) -> Any:
        # Workers are the parallelism; the library would start a thread per core in each.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        folder = self.folder
        transformers = import_models_extra("transformers")
        with self.loading():
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if self.max_length is None and tokenizer.model_max_length > MAX_TOKENS:
            raise ConfigError(f"tokenizer {self.path} has no length limit of its own; set its max_length")
        if tokenizer.pad_token is None:
            raise ConfigError(f"tokenizer {self.path} cannot pad; set its pad_token and save it again")
        return tokenizer

    def encode(self, captions: list[str]) -> AttrDict:
        """int64 `[captions, tokens]` under `input_ids`, `attention_mask` and any other model input."""
        encoded = self._loaded(captions, padding=self.padding, truncation=True, max_length=self.max_length)
        return AttrDict({name: np.array(rows, np.int64) for name, rows in encoded.items()})


class Captioned(Pipeline):
    caption_dropout: float = Field(default=0, ge=0, le=1)
    """The chance, at each visit, that the caption is the empty string."""
    tokenizers: dict[str, Tokenizer] = Field(default={})
    """Each adds its output to the batch, under its name here."""

    def open(self) -> None:
        super().open()
        for tokenizer in self.tokenizers.values():
            tokenizer.encode([""])

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        if self.tokenizers:
            identity["tokenizers"] = {name: entry.identity() for name, entry in self.tokenizers.items()}
        return identity

    def refuse_caption_keys(self, reason: str) -> None:
        """For the settings under which a pipeline has no captions."""
        if self.caption_dropout or self.tokenizers:
            raise ValueError(f"caption_dropout and tokenizers need captions, but {reason}; remove them")

    def caption_entries(self, caption: str, visit: Visit) -> dict[str, Any]:
        """Dropout is drawn here and applied in `collate`, so that a `map` cannot undo it by accident."""
        dropped = self.caption_dropout > 0 and visit.draws("caption_dropout").chance(self.caption_dropout)
        return {"caption": caption, "drop_caption": dropped}

    def add_captions(self, batch: dict[str, Any], key: str, samples: list[dict[str, Any]]) -> None:
        """Add the captions under `key`, and their tokens. Call it last, so that a clash of names is seen."""
        batch[key] = captions = ["" if s.get("drop_caption") else s["caption"] for s in samples]
        for caption in captions:
            if not isinstance(caption, str):
                raise BatchServerError(f"a caption is {caption!r:.40}; make `map` return a string there")
        for name, tokenizer in self.tokenizers.items():
            if name in batch:
                raise ConfigError(f"tokenizers.{name}: the batch already has that key; choose another name")
            batch[name] = tokenizer.encode(captions)
