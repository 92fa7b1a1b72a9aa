"""Defines and validates the keys of a config.

The `...Settings` classes mirror the file. `parse_config` turns them into a `Config`, in which each `type` has
become a source or a pipeline. Nothing here reads any data.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, SecretStr, ValidationInfo, field_validator

from batchproto.startup import rare_collections
from batchserver.config.held_out import check_disjoint_portions, check_portion_key
from batchserver.config.order import OrderSettings
from batchserver.core.errors import ConfigError
from batchserver.core.files import cache_home
from batchserver.core.packing import Packing
from batchserver.core.settings import Settings, Size, import_object, suggest
from batchserver.pipelines import PIPELINE_TYPES
from batchserver.pipelines.base import Pipeline
from batchserver.pipelines.hooks import check_packing
from batchserver.sources import SOURCE_TYPES
from batchserver.sources.base import Source
from batchserver.storage import StorageOptions

T = TypeVar("T", Source, Pipeline)
MAX_MIXTURE_SOURCES = 256
MAX_WORKERS = 1024
EVALUATION_NAMES = ("val", "valid", "validation", "test", "eval")
# Weights are sent as integers, so that every machine computes the same order of sources.
_WEIGHT_SCALE = 10**9
_NAME = re.compile(r"\w[\w-]{0,99}", re.ASCII)
# What to suggest if one of a dataset's sections is given a single value.
_MAPPING_EXAMPLES = {
    **dict.fromkeys(("source", "pipeline"), "{type: NAME}, with that type's keys beside it"),
    "cache": "{size: 8GB}, or null for no cache",
    "packing": "{tokens: 32768, patch_size: 16}",
}

Auto = BeforeValidator(lambda value: None if str(value).lower() == "auto" else value)
Port = Annotated[int, Field(ge=0, le=65535)]


class TlsSettings(Settings):
    cert: str
    """The PEM file of your own certificate, in place of the one in `BATCHSERVER_CREDENTIALS`."""
    key: str
    """The PEM file of its unencrypted key."""
    client_ca: str | None = None
    """The PEM file of an authority that must have signed each client's certificate."""


class ServerSettings(Settings):
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Port = 50051
    """The port for batches. 0 picks a free one."""
    workers: Annotated[Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None, Auto] = None
    """By default, one process for each core that affinity and the cgroup allow. Always one outside Linux."""
    memory: Annotated[Size | None, Auto] = None
    """The limit on the memory of requests in progress, over all workers."""
    index_dir: str = Field(default_factory=lambda: str(cache_home() / "index"), min_length=1)
    """A folder or URL for indexes. By default, `~/.cache/batchserver/index`."""
    index_storage_options: dict[str, Any] = Field(default={}, repr=False)
    """The `storage_options` of that URL."""
    token: SecretStr | None = None
    """The token that clients must give."""
    token_file: str | None = None
    """A file that holds the token."""
    tls: TlsSettings | None = None
    """Your own certificates."""
    insecure: bool = False
    """Allows serving without TLS. Unless a token is set, anyone who can connect may read the data."""
    generated_images: bool = False
    """Whether a server beyond loopback may serve generated images, for a source whose `root` is empty."""
    status_port: Port | None = None
    """The port for the status page, probes and metrics. 0 picks a free one."""
    log_format: Literal["text", "json"] = "text"
    """With `json`, each line is an object with `time`, `level`, `pid`, `logger` and `message`."""
    register_dir: str | None = Field(default=None, alias="register")
    """A shared folder in which to list this server."""
    advertise: str | None = None
    """The host or `HOST:PORT` to list there. By default, a server on `0.0.0.0` lists its host name."""
    drain_seconds: float = Field(default=20, ge=0)
    """How long requests in progress get after SIGTERM or SIGHUP."""
    stuck_seconds: float = Field(default=120, ge=1)
    """How long a worker or a scan may make no progress before it is ended."""


class CacheSettings(Settings):
    size: Size
    """The most that the cache may hold."""
    dir: str | None = None
    """A folder on a local disk. Without it, the cache is in memory.

    On Linux a cache in memory is used in place, so `top` counts its pages in every worker.
    """


class DatasetSettings(Settings):
    source: dict[str, Any] | None = Field(default=None, repr=False)
    """A [source](sources.md) or a [mixture](orders.md#mixtures)."""
    pipeline: dict[str, Any] = Field(repr=False)
    """A [recipe](recipes.md), [a paper's pipeline](pipelines.md) or [your own](../guides/own-code.md)."""
    order: OrderSettings = OrderSettings()
    """The [order](orders.md) of the records. By default, a full shuffle."""
    packing: Packing | None = None
    """Fills each batch to [a budget of tokens](packs.md)."""
    evaluation: bool | None = None
    """Marks [a validation set](orders.md#evaluation). By default, true if the dataset is named `val`,
    `valid`, `validation`, `test` or `eval`."""
    shuffle: bool | None = None
    """The default for the loader's argument. If unset, true except in evaluation."""
    drop_last: bool | None = None
    """The default for the loader's argument. If unset, true except in evaluation or with `pad`."""
    pad: bool | None = None
    """The default for the loader's argument. If unset, true only in training with `samples_per_epoch`."""
    samples_per_epoch: int | None = Field(default=None, ge=1, le=1 << 60)
    """A [fixed length](orders.md#epochs-of-a-fixed-length) for epochs."""
    on_error: Literal["substitute", "raise"] = "substitute"
    """With `raise`, a [bad record](guarantees.md#bad-records) is an error."""
    deny: frozenset[str] = frozenset()
    """Names of records to [substitute without reading them](../guides/data-changes.md#a-record-must-go)."""
    cache: CacheSettings | None = None
    """See [the cache](#the-cache)."""
    prepared: Annotated[str | None, BeforeValidator(lambda value: value or None)] = None
    """The folder or URL of a [prepared copy](../guides/prepare.md), which is served instead of the source."""
    prepared_storage_options: StorageOptions = Field(default_factory=dict)
    """The `storage_options` of that URL. By default, those of a source in the same bucket."""

    @field_validator("order", mode="before")
    @classmethod
    def _order_by_name(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    @field_validator(*_MAPPING_EXAMPLES, mode="before")
    @classmethod
    def _require_mapping(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, str | int):
            raise ValueError(f"must be a mapping; write {_MAPPING_EXAMPLES[str(info.field_name)]}")
        return value

    @field_validator("deny", mode="before")
    @classmethod
    def _allow_single_name(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int) else value


class _MixtureMember(Settings):
    weight: float = Field(ge=0, le=10**9)
    """The source's share of the turns, relative to the other weights."""
    source: dict[str, Any]
    """Any source other than a mixture."""


class _Mixture(Settings):
    sources: dict[str, _MixtureMember] = Field(min_length=1, max_length=MAX_MIXTURE_SOURCES)
    """Up to 256 sources, by name."""
    order_version: int = Field(default=2, ge=1, le=2)
    """Version 2 shuffles the turns, so that every rank sees every source. Version 1 takes them in a fixed
    cycle.

    Version 2 shuffles blocks of 64 turns within windows of 4,096, and the turns within each block. With `k`
    sources, each one's count is within `ceil(log2 k)` of its share in each block, and from the start to the
    end of any window. In version 1 that holds for any stretch, but with buckets or packs a rank may get all
    its batches from one source. A cursor keeps the version with which its run began, until the weights or the
    sources change.
    """


class _Document(Settings):
    server: ServerSettings = Field(default_factory=ServerSettings)
    """How to [serve](#server)."""
    datasets: dict[str, DatasetSettings] = Field(min_length=1)
    """The [datasets](#a-dataset), by the names that loaders ask for."""

    @field_validator("server", mode="before")
    @classmethod
    def _allow_empty_section(cls, value: Any) -> Any:
        """YAML reads a section as null if all its keys are commented out."""
        return {} if value is None else value


@dataclass(frozen=True)
class WeightedSource:
    name: str
    """The source's name in its mixture, or "" if the dataset is not a mixture."""
    source: Source
    weight: int = 0


@dataclass(frozen=True)
class DatasetConfig:
    name: str
    settings: DatasetSettings
    pipeline_type: str
    pipeline: Pipeline
    sources: tuple[WeightedSource, ...]
    """Empty if the pipeline needs no source. A mixture's sources are sorted by name."""
    peers: dict[str, "DatasetConfig"] = field(default_factory=dict, repr=False, compare=False)
    """All datasets of the config, including this one, for the checks that compare them."""

    @property
    def is_mixture(self) -> bool:
        return any(configured.name for configured in self.sources)

    @property
    def shuffles_turns(self) -> bool:
        """Whether a new run uses version 2 of the mixture's order."""
        return self.is_mixture and _mixture(self.settings.source or {}, "").order_version == 2

    def label_of(self, configured: WeightedSource) -> str:
        """Return the name that messages use for one of the dataset's sources."""
        return f"{self.name}:{configured.name}" if self.is_mixture else self.name

    def defaults(self) -> dict[str, bool]:
        """Return the values of `shuffle`, `drop_last` and `pad` for a loader that does not set them."""
        settings = self.settings
        is_training = not self.pipeline.evaluation
        shuffle = is_training if settings.shuffle is None else settings.shuffle
        pad = settings.pad
        if pad is None:
            # With `samples_per_epoch`, epochs are cut from an endless stream, so the last step can be full.
            pad = is_training and bool(settings.samples_per_epoch) and not settings.drop_last
        drop_last = (is_training and not pad) if settings.drop_last is None else settings.drop_last
        return {"shuffle": shuffle, "drop_last": drop_last, "pad": pad}


@dataclass(frozen=True)
class Config:
    server: ServerSettings
    datasets: dict[str, DatasetConfig]
    document: Mapping[str, Any]
    """The document that was parsed. Worker processes parse it again. It may contain secrets."""

    def __repr__(self) -> str:
        return f"Config(datasets={list(self.datasets)})"

    def dataset(self, name: str) -> DatasetConfig:
        if name not in self.datasets:
            raise ConfigError(f"there is no dataset {name!r}; {suggest(name, self.datasets)}")
        return self.datasets[name]


@rare_collections()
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
    pipeline = _create(keys, PIPELINE_TYPES, Pipeline, f"{where}.pipeline")
    sources = _sources(settings.source, f"{where}.source")
    if settings.drop_last and settings.pad:
        raise ConfigError(f"{where}: drop_last and pad exclude each other; keep one")
    config = DatasetConfig(name, settings, keys["type"], pipeline, sources)
    if conflict := _evaluation_conflict(config):
        hint = f". The name {name} makes it an evaluation dataset; to train on it, set `evaluation: false`"
        raise ConfigError(conflict + hint if is_evaluation_by_name else conflict)
    _check_order(config)
    for key, source in _sources_by_key([config]).items():
        check_portion_key(source, key)
    if settings.packing:
        _check_packing(settings.packing, config)
    return config


def _evaluation_conflict(config: DatasetConfig) -> str | None:
    """Describe the first setting that does not suit a dataset which must serve each record exactly once."""
    where = f"datasets.{config.name}"
    settings = config.settings
    is_evaluation = config.pipeline.evaluation
    if settings.deny and (is_evaluation or settings.on_error == "raise"):
        return f"{where}.deny: this dataset never substitutes; use source.exclude instead"
    if is_evaluation and (settings.shuffle or settings.drop_last):
        key = "shuffle" if settings.shuffle else "drop_last"
        return f"{where}: an evaluation dataset is unshuffled and keeps its last batch; remove `{key}`"
    if is_evaluation and (order_key := settings.order.key_that_needs_shuffling):
        return f"{where}: an evaluation dataset serves each record once; remove order.{order_key}"
    if is_evaluation and config.is_mixture:
        return (
            f"{where}: a mixture never ends, so it cannot be used for evaluation; make each source a dataset"
        )
    return None


def _check_order(config: DatasetConfig) -> None:
    where = f"datasets.{config.name}.order"
    order = config.settings.order
    if (key := order.key_that_needs_shuffling) and config.settings.shuffle is False:
        raise ConfigError(f"{where}.{key}: it needs a shuffled order; remove it, or remove `shuffle: false`")
    if order.weighted_by and not config.sources:
        raise ConfigError(
            f"{where}.{key}: it reads a field of the source's records, and this dataset has no source; "
            "for a torch_dataset, use a WeightedRandomSampler"
        )


def _sources_by_key(datasets: Iterable[DatasetConfig]) -> dict[str, Source]:
    return {
        f"datasets.{dataset.name}.source" + (f".sources.{each.name}.source" if each.name else ""): each.source
        for dataset in datasets
        for each in dataset.sources
    }


def _check_packing(packing: Packing, config: DatasetConfig) -> None:
    """Run the checks of `packing` that do not need the index."""
    where = f"datasets.{config.name}.packing"
    if config.settings.order.same_bucket_per_step:
        raise ConfigError(f"{where}: packs cost the same in any bucket; remove order.same_bucket_per_step")
    try:
        check_packing(config.pipeline, packing)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None


def _mixture(keys: dict[str, Any], where: str) -> _Mixture:
    return _Mixture.parse({key: value for key, value in keys.items() if key != "type"}, where)


def _sources(keys: dict[str, Any] | None, where: str) -> tuple[WeightedSource, ...]:
    if keys is None or keys == {"type": "none"}:
        return ()
    if keys.get("type") != "mixture":
        return (WeightedSource("", _create(keys, SOURCE_TYPES, Source, where)),)
    mixture = _mixture(keys, where)
    sources = []
    for name, member in sorted(mixture.sources.items()):
        _check_name(name, f"{where}.sources")
        if member.source.get("type") == "mixture":
            raise ConfigError(f"{where}.sources.{name}: mixtures do not nest; list its sources here")
        source = _create(member.source, SOURCE_TYPES, Source, f"{where}.sources.{name}.source")
        weight = round(member.weight * _WEIGHT_SCALE)
        if member.weight > 0:
            weight = max(weight, 1)
        sources.append(WeightedSource(name, source, weight))
    if not any(source.weight for source in sources):
        raise ConfigError(f"{where}.sources: every weight is 0; give one a positive weight")
    return tuple(sources)


def _create(keys: Mapping[str, Any], types: Mapping[str, str], base: type[T], where: str) -> T:
    """Create the source or pipeline that `keys` describe. A pipeline's type may also be `module:Class`."""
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
