"""Videos that are stored as folders of numbered images, for the `frame_folders` key of the `folder` source.

`FrameTree` lists each such folder as one video file, so `clips/a/0001.png` and its successors become the file
`clips/a.frame_folder`. Stems, captions, classes and pairs then work as they do for `clips/a.mp4`. Reading
that file gives the container of `formats/videos/frame_sequence.py`, and fetches only the frames that are
asked for.

Its `FileRef` is the folder's name, the container's size, the frame rate, and the `FileRef` of each frame. A
snapshot therefore keeps its frames if others are added.
"""

import posixpath
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import BinaryIO

from pydantic import Field

from batchserver.core.digests import digest_of
from batchserver.core.errors import BadRecord
from batchserver.core.ranged import RangedBytes
from batchserver.core.records import ScanReporter, ignore_report
from batchserver.core.settings import Settings
from batchserver.formats.videos.frame_sequence import header_of
from batchserver.sources.files.reader import FileRef
from batchserver.sources.files.sidecars import FRAME_FOLDER, SIDECAR, is_caption
from batchserver.sources.files.walking import printable
from batchserver.sources.folders.stems import IMAGE_FORMATS, split_extension
from batchserver.sources.folders.trees.base import EVERY_BRANCH, BranchSurvey, Tree

_LAST_NUMBER = re.compile(r"(?P<before>.*?)(?P<number>[0-9]{1,30})(?P<after>[^0-9]*)", re.DOTALL)


class FrameFolders(Settings):
    fps: float = Field(ge=0.001, le=1000)
    """The frame rate of those videos."""


def frame_sequences(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the frames of each video in the order of their numbers, by the video's stem.

    The frames of a video are the images in one folder whose names differ only in their last number. The stem
    is the folder's path, unless the folder has several videos, as in `a/left_1.png` and `a/right_1.png`.
    """
    by_folder: dict[str, dict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    images = [name for name in names if "/" in name and split_extension(name)[1] in IMAGE_FORMATS]
    for name in sorted(images, key=lambda name: (IMAGE_FORMATS.index(split_extension(name)[1]), name)):
        folder, _, stem = split_extension(name)[0].rpartition("/")
        if match := _LAST_NUMBER.fullmatch(stem):
            pattern = f"{match['before']}#{match['after']}"
            by_folder[folder][pattern].setdefault(int(match["number"]), name)
    sequences = {}
    for folder, patterns in by_folder.items():
        videos = {pattern: frames for pattern, frames in patterns.items() if len(frames) > 1}
        for pattern, frames in (videos or patterns if len(patterns) == 1 else videos).items():
            stem = f"{folder}/{pattern}" if len(videos) > 1 else folder
            sequences[stem] = [frames[number] for number in sorted(frames)]
    return sequences


def with_frame_folders(
    files: Mapping[str, FileRef], fps: float, report: ScanReporter = ignore_report
) -> dict[str, FileRef]:
    """Replace the frames among `files` by their videos.

    A video's folder holds no other record. If it has a single caption file, that is the video's caption.
    """
    sequences = frame_sequences(files)
    frames = {name for names in sequences.values() for name in names}
    listed = {}
    beside_frames = defaultdict(list)
    for name in files.keys() - frames:
        if posixpath.dirname(name) in sequences:
            beside_frames[posixpath.dirname(name)].append(name)
        else:
            listed[name] = files[name]
    for stem, names in sorted(sequences.items()):
        refs = [list(files[name]) for name in names]
        listed[stem + FRAME_FOLDER] = [stem, header_of(fps, [ref[1] for ref in refs])[1][-1], fps, refs]
        captions = list(filter(is_caption, beside_frames[stem]))
        for name in sorted(beside_frames[stem]):
            if [name] == captions and f"{stem}.txt" not in listed:
                listed[f"{stem}.txt"] = files[name]
            else:
                report(SIDECAR, printable(name))
    return listed


def stored_files(file: FileRef) -> Sequence[FileRef]:
    """Return the frames of a folder of frames, or else the file itself."""
    return file[-1] if _is_frame_folder(file) else [file]


def _is_frame_folder(file: FileRef) -> bool:
    return isinstance(file[-1], list)


class FrameTree(Tree):
    """It has a single branch, because a folder and the caption beside it would be in different ones."""

    def __init__(self, tree: Tree, fps: float) -> None:
        super().__init__(tree.store)
        self._tree = tree
        self._fps = fps

    def survey(self, known: Mapping[str, BranchSurvey]) -> dict[str, BranchSurvey]:
        return {EVERY_BRANCH: BranchSurvey(True, 1, {}, digest_of(self._tree.survey({})))}

    def _listed(self, branch: str, report: ScanReporter) -> Iterable[tuple[str, FileRef]]:
        files = self._tree.files(EVERY_BRANCH, report, too_large=lambda name, size: None)
        return with_frame_folders(files, self._fps, report).items()

    def contains(self, file: FileRef) -> bool:
        return self._tree.contains(stored_files(file)[0])

    def name_in_store(self, file: FileRef) -> str:
        return self._tree.name_in_store(file)

    def open(self, file: FileRef) -> BinaryIO:
        return self._video(file).open() if _is_frame_folder(file) else self._tree.open(file)

    def read(self, files: Sequence[FileRef]) -> Sequence[bytes | BadRecord]:
        others = iter(self._tree.read([file for file in files if not _is_frame_folder(file)]))
        return [self._video(file).open().read() if _is_frame_folder(file) else next(others) for file in files]

    def read_ranged(self, files: Sequence[FileRef]) -> Sequence[RangedBytes | bytes | BadRecord]:
        others = iter(self._tree.read_ranged([file for file in files if not _is_frame_folder(file)]))
        return [self._video(file) if _is_frame_folder(file) else next(others) for file in files]

    def _video(self, file: FileRef) -> RangedBytes:
        _, size, fps, frames = file
        header, offsets = header_of(fps, [frame[1] for frame in frames])
        latest: dict[int, bytes] = {}  # Consecutive ranges usually meet inside a frame.

        def fetch(start: int, end: int) -> bytes:
            numbers = range(bisect_right(offsets, start) - 1, bisect_left(offsets, end))
            unread = [number for number in numbers if number not in latest]
            images = dict(latest)
            for number, data in zip(unread, self._tree.read([frames[each] for each in unread]), strict=True):
                # A damaged member of a zip becomes zeros, and so spoils only the clips that show it.
                images[number] = data if isinstance(data, bytes) else bytes(frames[number][1])
            latest.clear()
            latest[numbers[-1]] = images[numbers[-1]]
            base = offsets[numbers[0]]
            return b"".join(images[number] for number in numbers)[start - base : end - base]

        return RangedBytes(size, header, fetch, is_remote=self.store.local_path("") is None)
