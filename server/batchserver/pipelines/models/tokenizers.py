"""A Hugging Face tokenizer.

transformers imports torch, so a prepared copy holds the tokenizer in the form that the `tokenizers` library
runs alone. A tokenizer that is written in Python has no such form, and the copy holds its files instead.
"""

import base64
import os
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from batchproto.values import AttrDict
from batchserver.core.errors import ConfigError
from batchserver.pipelines.models.folders import ModelFolder, import_models_extra

MAX_TOKENS = 1 << 20
_ENCODING_ATTRIBUTES = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_TEST_CAPTIONS = ["", " A photo,  of\na CAT's 12 caf\u00e9s \u732b. ", "a cat, " * 600]


class Tokenizer(ModelFolder):
    role = "tokenizer"
    settings_files = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json")
    content_files = (("tokenizer.json", "vocab.*", "merges.txt", "*.model"),)

    max_length: int | None = Field(default=None, gt=0, le=MAX_TOKENS)
    """Longer captions are truncated to this many tokens. The default is the tokenizer's own limit."""
    padding: Literal["max_length", "longest"] = "max_length"
    """Pad captions to `max_length`, or to the `longest` in the batch."""

    @cached_property
    def _loaded(self) -> Any:
        if not self._restored:
            return self._load(self.folder)
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self._restored["files"].items():
                Path(folder, Path(name).name).write_bytes(base64.b64decode(content))
            return self._load(folder)

    @cached_property
    def _standalone(self) -> "_Standalone | None":
        stored = self._restored and self._restored.get("standalone")
        return _Standalone(*stored) if stored else None

    def _load(self, folder: str) -> Any:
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
        # There is already a worker for each core, and the library would start as many threads in each.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        encoded = self._standalone.encode(captions) if self._standalone else self._encode(captions)
        return AttrDict({name: np.array(rows, np.int64) for name, rows in encoded.items()})

    def _encode(self, captions: list[str]) -> dict[str, Any]:
        return dict(self._loaded(captions, padding=self.padding, truncation=True, max_length=self.max_length))

    def traits(self) -> dict[str, Any]:
        # Encoding also sets the backend's padding and truncation, which are saved with it.
        expected = self._encode(_TEST_CAPTIONS)
        backend = getattr(self._loaded, "backend_tokenizer", None)
        if backend and expected.keys() <= _ENCODING_ATTRIBUTES.keys():
            standalone = (backend.to_str(), list(expected), backend.encode_special_tokens)
            if _Standalone(*standalone).encode(_TEST_CAPTIONS) == expected:
                return {**super().traits(), "standalone": standalone}
        files = {file.name: base64.b64encode(file.read_bytes()).decode() for file in self.files}
        return {**super().traits(), "files": files}


class _Standalone:
    def __init__(self, description: str, outputs: list[str], encode_special_tokens: bool) -> None:
        self._backend = import_models_extra("tokenizers").Tokenizer.from_str(description)
        self._backend.encode_special_tokens = encode_special_tokens
        self._outputs = outputs

    def encode(self, captions: list[str]) -> dict[str, Any]:
        rows = self._backend.encode_batch(captions)
        return {name: [getattr(row, _ENCODING_ATTRIBUTES[name]) for row in rows] for name in self._outputs}
