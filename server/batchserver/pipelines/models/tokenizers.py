"""A Hugging Face tokenizer."""

import os
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import Field

from batchproto.values import AttrDict
from batchserver.core.errors import ConfigError
from batchserver.pipelines.models.folders import ModelFolder, import_models_extra

MAX_TOKENS = 1 << 20


class Tokenizer(ModelFolder):
    role = "tokenizer"
    settings_files = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json")
    content_files = (("tokenizer.json", "vocab.*", "merges.txt", "*.model"),)

    max_length: int | None = Field(default=None, gt=0, le=MAX_TOKENS)
    """Longer captions are truncated to this many tokens. The default is the tokenizer's own limit."""
    padding: Literal["max_length", "longest"] = "max_length"

    @cached_property
    def _loaded(self) -> Any:
        # There is already a worker for each core, and the library would start as many threads in each.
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

    def open(self) -> None:
        self.encode([""])

    def encode(self, captions: list[str]) -> AttrDict:
        """Return `input_ids`, `attention_mask` and any other model inputs as int64 `[captions, tokens]`."""
        encoded = self._loaded(captions, padding=self.padding, truncation=True, max_length=self.max_length)
        return AttrDict({name: np.array(rows, np.int64) for name, rows in encoded.items()})
