"""What `folder` and `image_folder` share: class folders at the top of a root, and the keys about them."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from batchserver.core.errors import ConfigError
from batchserver.core.text import decode_caption, unix_newlines
from batchserver.sources.folders.class_names import are_splits
from batchserver.sources.labelled import LabelledSource, classes_line


class FolderSource(LabelledSource):
    counts_folders: ClassVar[bool] = True

    paired: dict[str, str] = Field(default_factory=dict)
    """For each further field, the folder that has its files under the same stems. See `pairs.ANY_STEM`."""
    captions_from: Literal["files", "names"] = "files"
    """With `names`, the name of a folder is a caption."""

    @property
    def _has_no_pairs(self) -> bool:
        """Whether the config says `paired: {}`, so that every image is a sample, whatever its name."""
        return "paired" in self.model_fields_set and not self.paired

    def _refuse_splits(self, root: str, folders: Collection[str]) -> None:
        if are_splits(folders) and self._fixed_labels.keys().isdisjoint(folders):
            raise splits_error(root, sorted(folders))

    def _refuse_index_under(self, root: str, index_dir: str) -> None:
        if Path(index_dir).resolve().is_relative_to(Path(root).resolve()):
            raise ConfigError(f"index_dir {index_dir} lies in `root`, where it would count as data; move it")


def as_caption(data: bytes) -> bytes:
    """Editors end a file with a line end, which a template would put in the middle of a prompt."""
    try:
        return unix_newlines(decode_caption(data)).rstrip("\n").encode()
    except ValueError:
        return data  # The pipeline says what is wrong with it.


def splits_error(root: str, folders: list[str]) -> ConfigError:
    first = next((name for name in folders if "train" in name.lower()), folders[0])
    as_classes = classes_line({name: label for label, name in enumerate(folders)})
    return ConfigError(
        f"{root} holds the splits {', '.join(folders)}; choose one, as in "
        f"`root: {json.dumps(f'{root}/{first}', ensure_ascii=False)}`. If they are classes, add {as_classes}"
    )
