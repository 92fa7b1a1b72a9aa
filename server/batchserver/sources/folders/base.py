"""The keys and checks that the sources of folders share."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from batchserver.core.errors import ConfigError
from batchserver.sources.families import TreeSource
from batchserver.sources.folders.class_names import are_splits
from batchserver.sources.labelled import LabelledSource, classes_line, labels_in_order
from batchserver.storage import is_remote


class FolderSource(TreeSource, LabelledSource):
    """The base of `folder` and `image_folder`, in which the folders directly under the root are classes."""

    counts_folders: ClassVar[bool] = True

    paired: dict[str, str] = Field(default_factory=dict)
    """Adds fields whose files are in other folders or zips, as in `{mask: /data/masks}`.

    See `folder/roots.py`. `{}` says that no files are pairs.
    """
    captions_from: Literal["files", "names"] = "files"
    """With `names`, the name of a record's folder serves as its caption.

    `folder` uses the name only for a record without a caption file, and removes the `10_` of `repeats` from
    it.
    """

    @property
    def denies_pairs(self) -> bool:
        """Whether the config says `paired: {}`, so that every image is a sample, whatever its name."""
        return "paired" in self.model_fields_set and not self.paired

    def refuse_splits(self, root: str, folders: Collection[str]) -> None:
        """Raise `ConfigError` if the folders are `train`, `val` and so on, unless `classes` has them."""
        if not are_splits(folders) or not self.written_labels().keys().isdisjoint(folders):
            return
        splits = sorted(folders)
        first = next((name for name in splits if "train" in name.lower()), splits[0])
        raise ConfigError(
            f"{root} holds the splits {', '.join(splits)}; choose one, as in "
            f"`root: {json.dumps(f'{root}/{first}', ensure_ascii=False)}`. "
            f"If they are classes, add {classes_line(labels_in_order(splits))}"
        )


def refuse_index_under(root: str, index_dir: str) -> None:
    if Path(index_dir).resolve().is_relative_to(Path(root).resolve()):
        raise ConfigError(f"index_dir {index_dir} lies in `root`, where it would count as data; move it")


def check_local_root(root: str | None) -> str | None:
    """Validate the `root` of `image_folder` and `caption_folder`. An empty string becomes None."""
    if root and is_remote(root):
        raise ValueError(
            "must be a folder on a file system; in object storage use `folder`, `datalist` or `webdataset`"
        )
    return root or None


def check_no_pairs(paired: dict[str, str] | None) -> dict[str, str] | None:
    """Validate the `paired` of `image_folder` and `caption_folder`, which accept only `{}`."""
    if paired:
        raise ValueError("this source cannot pair files; write `type: folder`")
    return paired
