"""A Hugging Face tokenizer.

Most tokenizers only wrap a *backend* from the `tokenizers` library. Calling that directly is faster, and
needs neither transformers nor torch, so a prepared copy holds the backend alone. A tokenizer that does some
of its work in Python is called through transformers, and the copy holds its files instead.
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
    def _backend(self) -> "_Backend | None":
        """The backend, if it gives the same results as the whole tokenizer."""
        if stored := self._restored and self._restored.get("standalone"):
            return _Backend.restored(*stored)
        # Encoding also sets the backend's padding and truncation.
        expected = self._encode(_TEST_CAPTIONS)
        wrapped = getattr(self._loaded, "backend_tokenizer", None)
        if not wrapped or _encodes_in_python(self._loaded) or expected.keys() - _ENCODING_ATTRIBUTES.keys():
            return None
        backend = _Backend(wrapped, list(expected))
        return backend if backend.encode(_TEST_CAPTIONS) == expected else None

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
        encoded = self._backend.encode(captions) if self._backend else self._encode(captions)
        return AttrDict({name: np.array(rows, np.int64) for name, rows in encoded.items()})

    def _encode(self, captions: list[str]) -> dict[str, Any]:
        return dict(self._loaded(captions, padding=self.padding, truncation=True, max_length=self.max_length))

    def traits(self) -> dict[str, Any]:
        if self._backend:
            stored = self._backend.stored()
            if _Backend.restored(*stored).encode(_TEST_CAPTIONS) == self._backend.encode(_TEST_CAPTIONS):
                return {**super().traits(), "standalone": stored}
        files = {file.name: base64.b64encode(file.read_bytes()).decode() for file in self.files}
        return {**super().traits(), "files": files}


def _encodes_in_python(tokenizer: Any) -> bool:
    """Return whether a model's own class changes how text is encoded, as Code Llama's does."""
    own = [cls for cls in type(tokenizer).__mro__ if cls.__module__.startswith("transformers.models.")]
    return any(name == "__call__" or name.endswith("encode_plus") for cls in own for name in vars(cls))


class _Backend:
    def __init__(self, tokenizer: Any, outputs: list[str]) -> None:
        self._tokenizer = tokenizer
        self._outputs = outputs

    @classmethod
    def restored(cls, description: str, outputs: list[str], encode_special_tokens: bool) -> "_Backend":
        tokenizer = import_models_extra("tokenizers").Tokenizer.from_str(description)
        tokenizer.encode_special_tokens = encode_special_tokens
        return cls(tokenizer, outputs)

    def stored(self) -> tuple[str, list[str], bool]:
        """Return the arguments of `restored`."""
        return self._tokenizer.to_str(), self._outputs, self._tokenizer.encode_special_tokens

    def encode(self, captions: list[str]) -> dict[str, Any]:
        # The fast method, new in tokenizers 0.20, does not track where each token lies in the text.
        rows = getattr(self._tokenizer, "encode_batch_fast", self._tokenizer.encode_batch)(captions)
        return {name: [getattr(row, _ENCODING_ATTRIBUTES[name]) for row in rows] for name in self._outputs}
