"""Finds a Hugging Face model's files, locally or on the Hub.

A model is identified by a digest of its files and not by its path, so servers that keep the same model in
different places have the same signature.
"""

import importlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import xxhash
from pydantic import Field, model_validator

from batchserver.core.errors import ConfigError
from batchserver.core.settings import Settings

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_MODEL_INDEX = "model_index.json"


def import_models_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"tokenizers, VAEs and text encoders need {module} ({error}); install the `models` extra"
        ) from error


def weight_patterns(stem: str) -> tuple[tuple[str, ...], ...]:
    """Return patterns that match whole or sharded weights, but no variant like `model.fp16.safetensors`."""
    return (
        (f"{stem}.safetensors", f"{stem}-*-of-?????.safetensors"),
        (f"*{stem}.bin", f"*{stem}-*-of-?????.bin"),
    )


class ModelFolder(Settings):
    """The config keys that locate a model. A config may give just the path instead of a mapping."""

    role: ClassVar[str]
    """The kind of model, for error messages."""
    settings_files: ClassVar[tuple[str, ...]]
    """Patterns for the configuration files. They are part of the digest if they exist."""
    content_files: ClassVar[tuple[tuple[str, ...], ...]]
    """Groups of patterns for the weights or vocabulary, in order of preference. One group must match."""

    path: str = Field(min_length=1)
    """A folder written by `save_pretrained`, or a name on the Hugging Face Hub."""
    subfolder: str = ""
    """The model's folder within a checkpoint, such as `vae` or `text_encoder_2`."""
    _restored: dict[str, Any] | None = None
    """The traits from a prepared copy. If they are set, the model's files are never read."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_path(cls, values: Any) -> Any:
        return {"path": str(values)} if isinstance(values, str | Path) else values

    @cached_property
    def files(self) -> list[Path]:
        for content in self.content_files:
            patterns = (*self.settings_files, *content)
            folder = self._root(patterns) / self.subfolder
            if _matching(folder, content):
                return _matching(folder, patterns)
        raise ConfigError(
            f"{self.role} {Path(self.path, self.subfolder)} has no {self.content_files[0][0]}; "
            "set its path and subfolder to what save_pretrained wrote"
        )

    @property
    def folder(self) -> str:
        return str(self.files[0].parent)

    @cached_property
    def pipeline_class(self) -> str | None:
        """The class, such as `FluxPipeline`, of the diffusers checkpoint that contains the folder, if any."""
        index = Path(self.folder).absolute().parent / _MODEL_INDEX
        if not index.is_file():
            return None
        with self.loading():
            return str(json.loads(index.read_bytes())["_class_name"])

    @cached_property
    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        with self.loading():
            for path in self.files:
                digest.update(f"{path.name}:{path.stat().st_size}:".encode())
                with path.open("rb") as file:
                    while block := file.read(1 << 20):
                        digest.update(block)
        return digest.hexdigest()

    def identity(self) -> dict[str, Any]:
        return self._restored["identity"] if self._restored else self._identity()

    def _identity(self) -> dict[str, Any]:
        keys = self.model_dump(mode="json", exclude_defaults=True, exclude={"path", "subfolder"})
        return {**keys, "content": self.digest}

    def traits(self) -> dict[str, Any]:
        """Return what `restore` needs to replace the model's files, as JSON-safe values and arrays."""
        return {"keys": self.model_dump(mode="json", exclude_defaults=True), "identity": self.identity()}

    def matches(self, traits: dict[str, Any]) -> bool:
        """Return whether `traits` describe this model. Its files are read only if its keys have changed."""
        if traits["keys"] == self.model_dump(mode="json", exclude_defaults=True):
            return True
        try:
            return self._identity() == traits["identity"]
        except ConfigError:
            return False

    def restore(self, traits: dict[str, Any]) -> None:
        self._restored = traits

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Turn any exception into a one-line `ConfigError`. The libraries raise many different types."""
        try:
            yield
        except ConfigError:
            raise
        except Exception as error:
            reason = " ".join(str(error).split())
            raise ConfigError(
                f"cannot load the {self.role} {Path(self.path, self.subfolder)}: {reason:.300}"
            ) from error

    def _root(self, patterns: tuple[str, ...]) -> Path:
        local = Path(os.path.expanduser(self.path))
        if local.is_dir():
            return local
        if local.exists() or not _HUB_NAME.fullmatch(self.path):
            raise ConfigError(f"{self.role} {self.path} is not a folder; name one that save_pretrained wrote")
        hub = import_models_extra("huggingface_hub")
        wanted = [str(Path(self.subfolder, pattern)) for pattern in patterns]
        try:
            return Path(
                hub.snapshot_download(
                    self.path,
                    allow_patterns=[_MODEL_INDEX, *wanted],
                    ignore_patterns=[str(Path(self.subfolder, "*/*"))],
                )
            )
        except Exception as error:
            raise ConfigError(
                f"{self.role} {self.path} is not a folder, and the Hugging Face Hub did not give it "
                f"({type(error).__name__}); correct the name, or download it and give the folder"
            ) from error


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
