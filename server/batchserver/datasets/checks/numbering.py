"""Makes sure that a class has the same label throughout a config.

Each source numbers its classes on its own, so a split that lacks a class would shift the labels after it.
This module compares the sources whose pipelines read labels, each time that a dataset is indexed:

- A held-out dataset takes the numbering of the training dataset whose classes include its own. Its snapshot
  and fingerprint stay as they are, and its labels are renumbered as records are read.
- The sources of a mixture feed one model, so they must agree with each other.
- Datasets that have no class in common are independent.
- Any other disagreement is refused, and so are folders that are unlikely to be the intended classes.

If a source has a `classes` key, that key decides, and each error prints the `classes` line that resolves it.
Tables are the exception. A table of named labels always needs that key, so writing it shows no intent, and a
held-out table's list is still compared with the training dataset's.

A *held-out* dataset is one with `evaluation` set. A *peer* is any dataset of the same config.
"""

import contextlib
import json
import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations, product

from batchserver.config.schema import DatasetConfig, WeightedSource
from batchserver.core.errors import BatchServerError, ConfigError
from batchserver.datasets.records.labels import Labels, extended, label_fields, moved_classes
from batchserver.index import Snapshot
from batchserver.sources.columnar.source import ColumnarSource
from batchserver.sources.families import restamped
from batchserver.sources.folders.class_names import labels_by_number, look_like_splits
from batchserver.sources.folders.pairs import MAIN_FOLDERS
from batchserver.sources.labelled import NOT_IN_CLASSES, LabelledSource, classes_line, some_of
from batchserver.sources.tables.table import Table

SnapshotOf = Callable[[DatasetConfig, WeightedSource], Snapshot | None]
"""Returns the snapshot of a peer's source, or None if there is none yet and it is not worth a scan."""

_RECORDS_SAMPLED = 64


@dataclass(frozen=True)
class _Classes:
    """The classes of one source, or of all sources of a mixture."""

    owner: str
    """The name of the dataset or source, for messages."""
    source: LabelledSource
    labels: Labels

    @property
    def are_written(self) -> bool:
        """Whether the user wrote the classes in the config."""
        return bool(self.source.classes)

    @property
    def are_numbers(self) -> bool:
        return all(name == str(label) for name, label in self.labels.items())

    @property
    def are_unnamed(self) -> bool:
        """Whether the data stores bare numbers, which say nothing about another source's names."""
        return self.are_numbers and not self.are_written and not self.source.counts_folders

    def has_names_of(self, other: "_Classes") -> bool:
        """Whether both are lists with one `names_file`, which may give two labels the same name."""
        names_file = getattr(self.source, "names_file", None)
        is_shared = names_file and names_file == getattr(other.source, "names_file", None)
        return bool(is_shared) and not self.are_written and not other.are_written


def with_one_numbering(
    config: DatasetConfig, snapshots: Sequence[Snapshot], snapshot_of: SnapshotOf
) -> list[Snapshot]:
    """Return the snapshots, renumbered where necessary. Raises `ConfigError` if the user must decide."""
    numbered = list(snapshots)
    own: list[_Classes] = []
    for number, configured, source in _labelled_sources(config):
        snapshot = numbered[number] = _with_written_classes(source, snapshots[number])
        if not snapshot.classes:
            continue
        classes = _Classes(config.label_of(configured), source, snapshot.classes)
        if config.pipeline.evaluation and (training := _training_classes(config, classes, snapshot_of)):
            numbered[number] = snapshot.renumbered(dict(training.labels))
        else:
            _check_class_folders(classes, snapshot)
            own.append(classes)
    _check_mixture(own)
    _check_other_label_columns(config, snapshots, snapshot_of)
    if not config.pipeline.evaluation:
        _check_earlier_training_datasets(config, own, snapshot_of)
    return numbered


def other_numberings(
    config: DatasetConfig, snapshots: Sequence[Snapshot], snapshot_of: SnapshotOf
) -> list[str]:
    """Name the training datasets that give some class of a held-out dataset another label than it has.

    This is for a prepared copy, whose labels are fixed. A peer whose classes cannot be listed is left out.
    """
    names = []
    for number, configured, source in _labelled_sources(config) if config.pipeline.evaluation else ():
        own = _Classes(config.label_of(configured), source, snapshots[number].classes)
        for peer in _training_peers(config) if own.labels and not own.are_written else ():
            with contextlib.suppress(BatchServerError):
                if (other := _classes_of(peer, own, snapshot_of)) and moved_classes(own.labels, other.labels):
                    names.append(peer.name)
    return names


def _labelled_sources(config: DatasetConfig) -> Iterator[tuple[int, WeightedSource, LabelledSource]]:
    """Yield the sources whose labels the pipeline reads, each with its index in `config.sources`."""
    asked = set(config.pipeline.needs().asked())
    for number, configured in enumerate(config.sources):
        source = configured.source
        if isinstance(source, LabelledSource) and not asked.isdisjoint(label_fields(source)):
            yield number, configured, source


# One source


def _with_written_classes(source: LabelledSource, snapshot: Snapshot) -> Snapshot:
    """Apply the source's `classes` key if its scan has not done so, and check the key for mistakes."""
    written = source.written_labels()
    if written and not source.scan_applies_classes:
        if not snapshot.classes:
            raise ConfigError("`classes` renumbers a column of whole numbers, and these files have none")
        if unlisted := [name for name in snapshot.classes if name not in written]:
            raise ConfigError(
                f"`classes` lacks {some_of(unlisted)}, which the files name. "
                f"Write {classes_line(extended(written, snapshot.classes))}"
            )
        return snapshot.renumbered(written)
    # Folder sources look for mistyped classes themselves, when they list their folders.
    if written and not source.counts_folders and NOT_IN_CLASSES in snapshot.left_out:
        labels = [source.label_of(entry) for entry in snapshot.some_entries()]
        if len(labels) == len(snapshot) and not source.where and "portion" not in source.model_fields_set:
            in_use = set(labels)
            present = {name for name, label in written.items() if label in in_use}
            source.refuse_mistyped_classes(present, snapshot.left_out[NOT_IN_CLASSES][1])
    return snapshot


def _check_class_folders(classes: _Classes, snapshot: Snapshot | None) -> None:
    """Class folders are numbered in text order. Refuse them if the user is unlikely to expect that."""
    labels = classes.labels
    if classes.are_written or not classes.source.counts_folders:
        return
    if by_number := labels_by_number(labels):
        name = moved_classes(labels, by_number)[0]
        raise ConfigError(
            f"the class folders of {classes.owner} are numbered, but in text order {name!r:.60} has the "
            f"label {labels[name]}. To go by their numbers, add to its source {classes_line(by_number)}. "
            f"For text order, as in torchvision, add {classes_line(labels)}"
        )
    if look_like_splits(labels):
        raise ConfigError(
            f"the folders {some_of(list(labels))} of {classes.owner} look like the splits of a dataset. "
            f"Set `root` to one of them. If they are classes, add to its source {classes_line(labels)}"
        )
    if snapshot is not None and (len(labels) == 1 or len(snapshot.manifest.filled_parts()) == 1):
        last = len(snapshot) - 1
        numbers = sorted({last * step // _RECORDS_SAMPLED for step in range(_RECORDS_SAMPLED + 1)})
        folders = {posixpath.dirname(entry.name) for entry in snapshot.entries(numbers)}
        common = posixpath.commonpath(list(folders))
        if len(folders) > 1 and common.partition("/")[0] in labels:
            raise ConfigError(
                f"all records of {classes.owner} have one class, since a class is a folder at the top of "
                f"`root`. If the classes are the folders in {common!r:.200}, add that to the end of `root`. "
                f"If there is only one class, add to the source {classes_line(labels)}"
            )


# Several sources


def _check_mixture(sources: Sequence[_Classes]) -> None:
    named = [classes for classes in sources if not classes.are_unnamed]
    for first, second in combinations(named, 2):
        if problem := _disagreement(first, second):
            union = reduce(extended, (classes.labels for classes in named))
            raise ConfigError(
                f"the sources of a mixture must number their classes alike, but {problem}. "
                f"To each source that has class names, add {classes_line(union)}"
            )


def _disagreement(first: _Classes, second: _Classes) -> str | None:
    """Describe a class that has two labels, or a label that has two classes, if there is one."""
    if first.has_names_of(second):
        return None
    if moved := moved_classes(first.labels, second.labels):
        return _with_two_labels(moved[0], first, second)
    # Two written lists may spell the same classes differently.
    if not (first.are_written and second.are_written):
        names = {label: name for name, label in second.labels.items()}
        for name, label in first.labels.items():
            if names.get(label, name) != name:
                return f"{label} is {name!r:.60} in {first.owner} and {names[label]!r:.60} in {second.owner}"
    return None


def _with_two_labels(name: str, first: _Classes, second: _Classes) -> str:
    return (
        f"{name!r:.60} is {first.labels[name]} in {first.owner} and {second.labels[name]} in {second.owner}"
    )


def _written_labels(
    peer: DatasetConfig, configured: WeightedSource, source: LabelledSource, snapshot_of: SnapshotOf
) -> Labels:
    """A prepared copy knows its classes, and a file that lists them may have been deleted with the source."""
    prepared = snapshot_of(peer, configured) if peer.settings.prepared and source.classes else None
    return source.written_labels() if prepared is None else prepared.classes


def _classes_of(peer: DatasetConfig, own: _Classes, snapshot_of: SnapshotOf) -> _Classes | None:
    """Return a peer's classes, if they can be compared with `own`. It may raise any storage error."""
    found = []
    for _, configured, source in _labelled_sources(peer):
        labels = _written_labels(peer, configured, source, snapshot_of)
        classes = _Classes(peer.label_of(configured), source, labels)
        # Bare numbers can be compared only with a source of the same type whose `classes` renumbers them.
        if own.are_unnamed and not (classes.are_written and type(source) is type(own.source)):
            continue
        if own.has_names_of(classes):
            continue
        if not classes.are_written and (snapshot := snapshot_of(peer, configured)) is not None:
            classes = replace(classes, labels=snapshot.classes)
        if classes.labels:
            found.append(classes)
    if not found:
        return None
    _check_mixture(found)
    if len(found) == 1:
        return found[0]
    named = [classes for classes in found if not classes.are_unnamed] or found
    labels = {name: label for classes in named for name, label in classes.labels.items()}
    return _Classes(peer.name, named[0].source, labels)


def _training_classes(config: DatasetConfig, own: _Classes, snapshot_of: SnapshotOf) -> _Classes | None:
    """Return the classes whose numbering a held-out source takes, or None if it keeps its own."""
    if own.are_written:
        if isinstance(own.source, Table):
            _check_held_out_table(config, own, snapshot_of)
        return None
    related = []
    for peer in _training_peers(config):
        try:
            classes = _classes_of(peer, own, snapshot_of)
        except BatchServerError as error:
            raise ConfigError(
                f"its labels must agree with those of {peer.name}, whose classes cannot be listed: {error}. "
                f"Correct that, or add to the source of {own.owner} all the classes of {peer.name} in order. "
                f"If it lacks none of them, that is {classes_line(own.labels)}"
            ) from None
        if classes and not classes.labels.keys().isdisjoint(own.labels):
            related.append(classes)
        elif classes and len(classes.labels) > 1 and _is_one_folder_of_images(own):
            raise ConfigError(
                f"its only class is the folder {some_of(list(own.labels))}, not a class of {peer.name}, "
                "so every label would be 0. Read its labels with `type: table`, or if it has none, add to "
                f"its source {classes_line(own.labels)}"
            )

    including = [classes for classes in related if own.labels.keys() <= classes.labels.keys()]
    for first, second in combinations(including, 2):
        if moved := [name for name in own.labels if first.labels[name] != second.labels[name]]:
            raise ConfigError(
                f"two datasets have its classes, but {_with_two_labels(moved[0], first, second)}. "
                f"Add to its source, for {first.owner}, {classes_line(first.labels)}, "
                f"or for {second.owner}, {classes_line(second.labels)}"
            )
    for training in including or related:
        _check_class_folders(training, None)
        if including:
            return training
        # Labels that are stored in the data stay correct even if training has no record of some class.
        are_stored = not own.source.counts_folders or (own.are_numbers and training.are_numbers)
        if not are_stored or _disagreement(own, training):
            extra = [name for name in own.labels if name not in training.labels]
            raise ConfigError(
                f"it shares classes with {training.owner}, but also has {some_of(extra)}. To give those the "
                f"next labels, add to its source {classes_line(extended(training.labels, own.labels))}. "
                f"If the two datasets are unrelated, add {classes_line(own.labels)}"
            )
    return None


def _is_one_folder_of_images(own: _Classes) -> bool:
    """Whether the only class is a folder such as Tiny ImageNet's `val/images`, whose labels are in a file."""
    first, *others = own.labels
    return own.source.counts_folders and not others and bool(MAIN_FOLDERS.fullmatch(first))


def _training_peers(config: DatasetConfig) -> list[DatasetConfig]:
    return [peer for peer in config.peers.values() if not peer.pipeline.evaluation]


def _check_held_out_table(config: DatasetConfig, own: _Classes, snapshot_of: SnapshotOf) -> None:
    """Refuse a held-out table whose `classes` disagrees with every related training dataset's.

    The user can keep a different numbering on purpose, by ending the list with the class "unused N".
    """
    marked = {**own.labels, f"unused {len(own.labels)}": len(own.labels)}
    if f"unused {len(own.labels) - 1}" in own.labels:
        return
    written = [
        _Classes(peer.label_of(configured), source, _written_labels(peer, configured, source, snapshot_of))
        for peer in _training_peers(config)
        for _, configured, source in _labelled_sources(peer)
    ]
    related = [each for each in written if not each.labels.keys().isdisjoint(own.labels)]
    if related and all(moved_classes(own.labels, each.labels) for each in related):
        training = related[0]
        raise ConfigError(
            f"{_with_two_labels(moved_classes(own.labels, training.labels)[0], own, training)}. For one "
            f"numbering, write in its source {classes_line(extended(training.labels, own.labels))}. "
            f"To keep its own labels, write {classes_line(marked)}"
        )


def _check_other_label_columns(
    config: DatasetConfig, snapshots: Sequence[Snapshot], snapshot_of: SnapshotOf
) -> None:
    """Only the `cls` field is renumbered, so any other `ClassLabel` column must agree as it is stored."""
    peers = _training_peers(config) if config.pipeline.evaluation else []
    if not peers and len(snapshots) < 2:
        return
    own = [each for pair in zip(config.sources, snapshots, strict=True) for each in _columns(config, *pair)]
    others = [
        column
        for peer in (peers if own else ())
        for configured in peer.sources
        if isinstance(configured.source, ColumnarSource) and (snapshot := snapshot_of(peer, configured))
        for column in _columns(peer, configured, snapshot)
    ]
    for (field, first), (other_field, second) in product(own, own + others):
        if field == other_field and (moved := moved_classes(first.labels, second.labels)):
            line = json.dumps({"cls": first.source.fields.get(field, field)}, ensure_ascii=False)
            raise ConfigError(
                f"in the field {field!r:.60}, {_with_two_labels(moved[0], first, second)}. Only `cls` can be "
                f"renumbered, so make the pipeline read `cls`, and add to both sources `fields: {line}`"
            )


def _columns(
    config: DatasetConfig, configured: WeightedSource, snapshot: Snapshot
) -> Iterator[tuple[str, _Classes]]:
    if isinstance(source := configured.source, ColumnarSource):
        for field, names in label_columns(config, configured, snapshot).items():
            labels = {name: label for label, name in enumerate(names)}
            yield field, _Classes(config.label_of(configured), source, labels)


def label_columns(
    config: DatasetConfig, configured: WeightedSource, snapshot: Snapshot
) -> dict[str, list[str]]:
    """Return the class names of each field except `cls` that is read from a `ClassLabel` column."""
    if copy := snapshot.summary.copy:
        return dict(copy["source"]["label_columns"])
    source = snapshot.local(configured.source)
    if not isinstance(source, ColumnarSource):
        return {}
    schema = source.schema_of(restamped(source, snapshot.manifest.part(0)[0]))
    fields = sorted(set(config.pipeline.needs().asked()) - set(label_fields(source)))
    return {
        field: list(names) for field in fields if (names := schema.classes(source.fields.get(field, field)))
    }


def _check_earlier_training_datasets(
    config: DatasetConfig, sources: Sequence[_Classes], snapshot_of: SnapshotOf
) -> None:
    """Refuse a training dataset whose labels disagree with those of an earlier one in the config.

    It may be a validation set that is not marked as one, or it may be for another model. Only the user knows.
    """
    for peer in config.peers.values():
        if peer.name == config.name:
            return
        for own in sources:
            if own.are_written or peer.pipeline.evaluation:
                continue
            try:
                other = _classes_of(peer, own, snapshot_of)
            except BatchServerError:
                continue  # That dataset's data need not be on this machine.
            if other and (moved := moved_classes(own.labels, other.labels)):
                raise ConfigError(
                    f"{_with_two_labels(moved[0], own, other)}. For one numbering, add to the source of "
                    f"{own.owner} {classes_line(extended(other.labels, own.labels))}. "
                    f"If the two datasets are unrelated, add {classes_line(own.labels)}"
                )
