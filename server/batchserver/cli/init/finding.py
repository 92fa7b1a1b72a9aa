"""What a look at the data has shown."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from batchserver.sources.columns import Kind
from batchserver.sources.folders.class_names import training_split

MAX_CLASSES_WRITTEN = 1000


@dataclass
class Finding:
    what: str
    """The layout, as it completes "Found ..."."""
    source: dict[str, Any]
    """The source's keys."""
    kinds: dict[str, Kind] = field(default_factory=dict)
    """The stored fields or columns."""
    usual: dict[str, str] = field(default_factory=dict)
    """Which of them `image`, `video`, `txt` and `cls` stand for without `fields`."""
    preset: str | None = None
    """The preset for this layout, if it has one of its own."""
    variables: dict[str, int] = field(default_factory=dict)
    """Values for that preset's environment variables."""
    assumptions: list[str] = field(default_factory=list)

    def choose_split(self, splits: Sequence[str]) -> str:
        chosen = training_split(splits)
        self.assumptions.append(f"Of the splits {', '.join(splits)}, it reads {chosen}.")
        return chosen
