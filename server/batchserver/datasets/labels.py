"""Class labels that disagree: between sources that one model sees, or between two snapshots of a source."""

import json
from collections.abc import Iterable, Iterator, Mapping

from batchproto.doubts import MAX_NAMES, Doubt

Labels = Mapping[str, int]
"""Each class's label, by the class's name."""

_MAX_CLASSES_IN_A_LINE = 2000


def label_doubts(own: Mapping[str, Labels], others: Mapping[str, Labels]) -> Iterator[Doubt]:
    """`own` has the sources of one dataset, and `others` those of the config's other datasets.

    Each source is compared with the first one that disagrees with it, so that the doubts stay few.
    """
    earlier: dict[str, Labels] = {}
    for name, labels in own.items():
        for other, other_labels in {**earlier, **others}.items():
            fix = f"give {name} and {other} the same `classes`"
            if moved := _moved(labels, other_labels):
                yield _doubt(f"classes with another label in {other} than in {name}", fix, moved)
                break
            # Two datasets may be of unrelated classes, but a mixture feeds one model.
            if other in earlier and (shared := _sharing_a_label(labels, other_labels)):
                yield _doubt(f"classes of {name} whose label means another class in {other}", fix, shared)
                break
        earlier[name] = labels


def relabelling(source: str, then: Labels, now: Labels) -> str:
    """What would change for a job that moved from the first snapshot to the second. Empty if nothing."""
    moved = _moved(then, now)
    if not moved:
        return ""
    changes = ", ".join(f"{name!r} from {then[name]} to {now[name]}" for name in moved[:MAX_NAMES])
    problem = f"in {source}, the labels of {len(moved):,} of the classes would change, such as {changes}"
    added = [name for name in now if name not in then]
    if max(then.values()) + len(added) >= _MAX_CLASSES_IN_A_LINE:
        return (
            f"{problem}; set its `classes` to a file that lists the old classes in order, then the new ones"
        )
    by_label = {label: name for name, label in then.items()}
    kept = [by_label.get(label, f"unused {label}") for label in range(max(by_label) + 1)]
    # As JSON, so that YAML takes `010` and `no` for text.
    line = json.dumps(kept + added, ensure_ascii=False)
    return f"{problem}; to keep them, add this line to that source and restart the servers: classes: {line}"


def _moved(first: Labels, second: Labels) -> list[str]:
    return [name for name, label in first.items() if second.get(name, label) != label]


def _sharing_a_label(first: Labels, second: Labels) -> list[str]:
    taken = set(second.values())
    return [name for name, label in first.items() if label in taken and name not in second]


def _doubt(what: str, fix: str, classes: Iterable[str]) -> Doubt:
    names = tuple(classes)
    return Doubt(what, fix, len(names), names[:MAX_NAMES])
