"""What a contender is asked to do."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CORES = 2
BATCH_SIZE = 32
SIDE = 256
PYRAMID_RESIZE = 288  # the pyramid crops from 1.125 times its resolution
CROP_SIDE = 224  # of the random resized crop
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
STORED_SIDES = {"stored-512": 512, "stored-256": 256}
"""The workloads whose images are shrunk beforehand, each with the limit on their longer side."""
JPEG_QUALITY = 90
CLIP_FRAMES = 49
CLIP_SIZE = (480, 832)


@dataclass(frozen=True)
class Job:
    workload: str
    data: Path
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def batch_size(self) -> int:
        return 1 if self.workload == "video" else BATCH_SIZE

    @property
    def folder(self) -> Path:
        """The images, in one sub-folder for each class."""
        return self.data / (self.workload if self.workload in STORED_SIDES else "images")

    @property
    def shards(self) -> list[str]:
        """The same images in tar files, with the fields `jpg`, `cls` and `txt`."""
        return sorted(str(path) for path in (self.data / "shards").glob("*.tar"))

    @property
    def single_tar(self) -> Path:
        """The images alone, in the order of `files`."""
        return self.data / "images.tar"

    @property
    def parquet(self) -> Path:
        """A Hugging Face dataset with the columns `image` and `label`."""
        return self.data / "parquet"

    @property
    def videos(self) -> Path:
        """Copies of one video."""
        return self.data / "videos"

    @property
    def reference_clip(self) -> Path:
        return self.data / "clip.npy"

    def original(self, label: int) -> Path:
        """All the files of a class are copies of this one."""
        suffix = ".bmp" if self.workload in STORED_SIDES else ".jpg"
        return self.folder / f"{label:06d}" / f"{label:06d}{suffix}"

    def files(self) -> list[tuple[str, int]]:
        """The path and the label of every image."""
        classes = sorted(self.folder.iterdir())
        return [(str(path), label) for label, each in enumerate(classes) for path in sorted(each.iterdir())]
