"""The config that `init` is building, and what it has learned about the data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from batchserver.sources.columns import Kind
from batchserver.sources.folders.class_names import training_split


@dataclass
class Draft:
    description: str
    """The layout in words. It completes the sentence "Found ..."."""
    source: dict[str, Any]
    """The keys of the config's `source` section."""
    kinds: dict[str, Kind] = field(default_factory=dict)
    """What each stored field or column holds."""
    default_fields: dict[str, str] = field(default_factory=dict)
    """The stored field that the source serves as `image`, `video`, `txt` or `cls` without a `fields` key."""
    roles: dict[str, str] = field(default_factory=dict)
    """The stored field for `txt` or `cls`, if the layout settles it."""
    top: str = ""
    """The folder that was inspected."""
    files: list[str] = field(default_factory=list)
    """The full paths of the files in it."""
    tables: list[str] = field(default_factory=list)
    """Those of the files that the source reads as tables or lists."""
    columns: list[str] = field(default_factory=list)
    """The columns of the tables, or the members of a shard's samples."""
    naming_columns: list[str] = field(default_factory=list)
    """The columns that the source itself reads, to name its records."""
    preset: str | None = None
    """The preset to use, if the layout has one of its own."""
    variables: dict[str, Any] = field(default_factory=dict)
    """Values for the preset's environment variables."""
    notes: list[str] = field(default_factory=list)
    """Sentences that tell the user what was assumed."""
    pipeline: dict[str, Any] = field(default_factory=dict)
    """The keys of the config's `pipeline` section."""
    dataset: dict[str, Any] = field(default_factory=dict)
    """The dataset's other keys, such as `packing`."""
    batch_size: int = 32
    """The batch size to show in the example code for the trainer."""

    def choose_split(self, splits: Sequence[str]) -> str:
        """Return the split that is meant for training, and note the choice."""
        chosen = training_split(splits)
        self.notes.append(f"Of the splits {', '.join(splits)}, the config reads {chosen}.")
        return chosen
