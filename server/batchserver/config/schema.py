"""The keys of a config, checked.

The `...Settings` classes mirror the file. `parse_config` turns them into a `Config`, in which each `type` has
become a source or a pipeline. Nothing here reads any data.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, SecretStr, field_validator, model_validator

from batchserver.config.held_out import check_disjoint_portions, check_portion_key
from batchserver.core.errors import ConfigError
from batchserver.core.files import cache_home
from batchserver.core.packing import Packing
from batchserver.core.settings import Settings, Size, import_object, suggest
from batchserver.pipelines import PIPELINE_TYPES
from batchserver.pipelines.base import Pipeline
from batchserver.sources import SOURCE_TYPES
from batchserver.sources.base import Source

T = TypeVar("T", Source, Pipeline)
MAX_MIXTURE_SOURCES = 256
MAX_WORKERS = 1024
EVALUATION_NAMES = ("val", "valid", "validation", "test", "eval")
# Weights travel as integers, so that every machine takes the same turns.
_WEIGHT_SCALE = 10**9
_NAME = re.compile(r"\w[\w-]{0,99}", re.ASCII)

Auto = BeforeValidator(lambda value: None if str(value).lower() == "auto" else value)
Port = Annotated[int, Field(ge=0, le=65535)]


class TlsSettings(Settings):
    cert: str
    key: str
    client_ca: str | None = None


class ServerSettings(Settings):
    host: str = "127.0.0.1"
    port: Port = 50051
    workers: Annotated[Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None, Auto] = None
    memory: Annotated[Size | None, Auto] = None
    index_dir: str = Field(default_factory=lambda: str(cache_home() / "index"), min_length=1)
    index_storage_options: dict[str, Any] = Field(default={}, repr=False)
    token: SecretStr | None = None
    token_file: str | None = None
    tls: TlsSettings | None = None
    insecure: bool = False
    generated_images: bool = False
    """Whether a server beyond loopback may serve generated images, for a source whose `root` is empty."""
    status_port: Port | None = None
    log_format: Literal["text", "json"] = "text"
    register_dir: str | None = Field(default=None, alias="register")
    advertise: str | None = None
    drain_seconds: float = Field(default=20, ge=0)
    stuck_seconds: float = Field(default=120, ge=1)


class OrderSettings(Settings):
    type: Literal["shuffle", "block"] = "shuffle"
    run: int = Field(default=8, ge=1, le=65536)
    same_bucket_per_step: bool = False

    @model_validator(mode="after")
    def _run_needs_blocks(self) -> "OrderSettings":
        if "run" in self.model_fields_set and self.type != "block":
            raise ValueError("run belongs to the block order; add type: block")
        return self


class CacheSettings(Settings):
    size: Size
    dir: str | None = None


class DatasetSettings(Settings):
    source: dict[str, Any] | None = Field(default=None, repr=False)
    pipeline: dict[str, Any] = Field(repr=False)
    order: OrderSettings = OrderSettings()
    packing: Packing | None = None
    evaluation: bool | None = None
    """By default, true if the dataset has one of `EVALUATION_NAMES`."""
    shuffle: bool | None = None
    drop_last: bool | None = None
    pad: bool | None = None
    samples_per_epoch: int | None = Field(default=None, ge=1, le=1 << 60)
    on_error: Literal["substitute", "raise"] = "substitute"
    deny: frozenset[str] = frozenset()
    cache: CacheSettings | None = None

    @field_validator("order", mode="before")
    @classmethod
    def _order_by_name(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    @field_validator("source", "pipeline", mode="before")
    @classmethod
    def _needs_a_type(cls, value: Any) -> Any:
        if isinstance(value, str):
            raise ValueError("must be a mapping; write {type: NAME}, with that type's keys beside it")
        return value

    @field_validator("cache", mode="before")
    @classmethod
    def _needs_a_size(cls, value: Any) -> Any:
        if isinstance(value, str | int):
            raise ValueError("must be a mapping; write {size: 8GB}, or null for no cache")
        return value

    @field_validator("packing", mode="before")
    @classmethod
    def _needs_a_budget(cls, value: Any) -> Any:
        if isinstance(value, str | int):
            raise ValueError("must be a mapping; write {tokens: 32768, patch_size: 16}")
        return value

    @field_validator("deny", mode="before")
    @classmethod
    def _one_name(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int) else value


class _MixtureEntry(Settings):
    weight: float = Field(ge=0, le=10**9)
    source: dict[str, Any]


class _Mixture(Settings):
    sources: dict[str, _MixtureEntry] = Field(min_length=1, max_length=MAX_MIXTURE_SOURCES)
    order_version: int = Field(default=2, ge=1, le=2)
    """Version 1 gives the sources their turns in a fixed cycle, and version 2 shuffles the turns."""


class _Document(Settings):
    server: ServerSettings = Field(default_factory=ServerSettings)
    datasets: dict[str, DatasetSettings] = Field(min_length=1)

    @field_validator("server", mode="before")
    @classmethod
    def _every_key_commented_out(cls, value: Any) -> Any:
        return {} if value is None else value


@dataclass(frozen=True)
class WeightedSource:
    name: str
    """Empty outside a mixture."""
    source: Source
    weight: int = 0


@dataclass(frozen=True)
class DatasetConfig:
    name: str
    settings: DatasetSettings
    pipeline_type: str
    pipeline: Pipeline
    sources: tuple[WeightedSource, ...]
    """Empty if the pipeline needs no source. Those of a mixture are sorted by name."""
    peers: dict[str, "DatasetConfig"] = field(default_factory=dict, repr=False, compare=False)
    """All datasets of the config, including this one, for the checks that compare them."""

    @property
    def is_mixture(self) -> bool:
        return any(configured.name for configured in self.sources)

    @property
    def shuffles_turns(self) -> bool:
        """Whether a new run takes version 2 of the mixture's order."""
        return self.is_mixture and _mixture(self.settings.source or {}, "").order_version == 2

    def label_of(self, configured: WeightedSource) -> str:
        """What messages call one of the dataset's sources."""
        return f"{self.name}:{configured.name}" if self.is_mixture else self.name

    def defaults(self) -> dict[str, bool]:
        """What a loader takes for `shuffle`, `drop_last` and `pad` unless it is told otherwise."""
        settings = self.settings
        is_training = not self.pipeline.evaluation
        shuffle = settings.shuffle
        if shuffle is None:
            shuffle = is_training
        pad = settings.pad
        if pad is None:
            # Such an epoch is cut from an endless stream, so its last step may as well be filled.
            pad = is_training and bool(settings.samples_per_epoch) and not settings.drop_last
        drop_last = settings.drop_last
        if drop_last is None:
            drop_last = is_training and not pad
        return {"shuffle": shuffle, "drop_last": drop_last, "pad": pad}


@dataclass(frozen=True)
class Config:
    server: ServerSettings
    datasets: dict[str, DatasetConfig]
    document: Mapping[str, Any]
    """What this was parsed from, for worker processes. It may hold secrets."""

    def __repr__(self) -> str:
        return f"Config(datasets={list(self.datasets)})"

    def dataset(self, name: str) -> DatasetConfig:
        if name not in self.datasets:
            raise ConfigError(f"there is no dataset {name!r}; {suggest(name, self.datasets)}")
        return self.datasets[name]


def parse_config(document: Mapping[str, Any]) -> Config:
    parsed = _Document.parse(document, "")
    datasets = {name: _dataset(name, settings) for name, settings in parsed.datasets.items()}
    for dataset in datasets.values():
        dataset.peers.update(datasets)
    training = [each for each in datasets.values() if not each.pipeline.evaluation]
    held_out = [
        each for each in datasets.values() if each.pipeline.evaluation and "train" not in each.name.lower()
    ]
    check_disjoint_portions(_sources_by_key(training), _sources_by_key(held_out))
    return Config(parsed.server, datasets, document)


def _dataset(name: str, settings: DatasetSettings) -> DatasetConfig:
    where = f"datasets.{name}"
    _check_name(name, "datasets")
    is_evaluation_by_name = (
        name.lower() in EVALUATION_NAMES
        and settings.evaluation is None
        and "evaluation" not in settings.pipeline
    )
    keys = settings.pipeline
    if settings.evaluation or is_evaluation_by_name:
        keys = {**keys, "evaluation": True}
    pipeline = _typed(keys, PIPELINE_TYPES, Pipeline, f"{where}.pipeline")
    sources = _sources(settings.source, f"{where}.source")
    if settings.drop_last and settings.pad:
        raise ConfigError(f"{where}: drop_last and pad exclude each other; keep one")
    as_training = ""
    if is_evaluation_by_name:
        as_training = (
            f". The name {name} makes it an evaluation dataset; to train on it, set `evaluation: false`"
        )
    if settings.deny and (pipeline.evaluation or settings.on_error == "raise"):
        raise ConfigError(
            f"{where}.deny: this dataset never substitutes; use source.exclude instead{as_training}"
        )
    if pipeline.evaluation and (settings.shuffle or settings.drop_last):
        key = "shuffle" if settings.shuffle else "drop_last"
        raise ConfigError(
            f"{where}: an evaluation dataset is unshuffled and keeps its tail; remove `{key}`{as_training}"
        )
    config = DatasetConfig(name, settings, keys["type"], pipeline, sources)
    if pipeline.evaluation and config.is_mixture:
        raise ConfigError(
            f"{where}: a mixture has no end to evaluate to; make each source a dataset{as_training}"
        )
    for key, source in _sources_by_key([config]).items():
        check_portion_key(source, key)
    if settings.packing:
        _check_packing(settings.packing, config)
    return config


def _sources_by_key(datasets: Iterable[DatasetConfig]) -> dict[str, Source]:
    return {
        f"datasets.{dataset.name}.source" + (f".sources.{each.name}.source" if each.name else ""): each.source
        for dataset in datasets
        for each in dataset.sources
    }


def _check_packing(packing: Packing, config: DatasetConfig) -> None:
    """All that can be refused before the index is built."""
    where = f"datasets.{config.name}.packing"
    if config.settings.order.same_bucket_per_step:
        raise ConfigError(f"{where}: packs cost the same in any bucket; remove order.same_bucket_per_step")
    try:
        config.pipeline.check_packing(packing)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None


def _mixture(keys: dict[str, Any], where: str) -> _Mixture:
    return _Mixture.parse({key: value for key, value in keys.items() if key != "type"}, where)


def _sources(keys: dict[str, Any] | None, where: str) -> tuple[WeightedSource, ...]:
    if keys is None or keys == {"type": "none"}:
        return ()
    if keys.get("type") != "mixture":
        return (WeightedSource("", _typed(keys, SOURCE_TYPES, Source, where)),)
    mixture = _mixture(keys, where)
    sources = []
    for name, entry in sorted(mixture.sources.items()):
        _check_name(name, f"{where}.sources")
        if entry.source.get("type") == "mixture":
            raise ConfigError(f"{where}.sources.{name}: mixtures do not nest; list its sources here")
        source = _typed(entry.source, SOURCE_TYPES, Source, f"{where}.sources.{name}.source")
        weight = round(entry.weight * _WEIGHT_SCALE)
        if entry.weight > 0:
            weight = max(weight, 1)
        sources.append(WeightedSource(name, source, weight))
    if not any(source.weight for source in sources):
        raise ConfigError(f"{where}.sources: every weight is 0; give one a positive weight")
    return tuple(sources)


def _typed(keys: Mapping[str, Any], types: Mapping[str, str], base: type[T], where: str) -> T:
    """The source or pipeline that `keys` describe. A pipeline's type may also be `module:Class`."""
    known = [*types, "mixture"] if base is Source else list(types)
    if "type" not in keys:
        raise ConfigError(f"{where}.type: is required; {suggest('', known)}")
    name = str(keys["type"])
    is_users_class = base is Pipeline and ":" in name
    if name not in types and not is_users_class:
        raise ConfigError(f"{where}.type: unknown type {name!r}; {suggest(name, known)}")
    try:
        kind = import_object(types.get(name, name))
    except ConfigError as error:
        raise ConfigError(f"{where}.type: {error}") from error
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise ConfigError(f"{where}.type: {name} must be a subclass of batchserver.{base.__name__}")
    return kind.parse({key: value for key, value in keys.items() if key != "type"}, where)


def _check_name(name: str, where: str) -> None:
    if not _NAME.fullmatch(name):
        raise ConfigError(f"{where}: rename {name!r}; a name is up to 100 letters, digits, '_' and '-'")
