"""Decides whether folders of numbered images are videos.

Class folders often number their images too, so numbers alone are not enough. Something else must speak of
each folder as a whole: a caption, a row of a table, or a parent with a name such as `frames`.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Collection
from itertools import pairwise

from batchserver.sources.files.sidecars import PICTURE_EXTENSIONS, is_caption
from batchserver.sources.folders.class_names import split_word
from batchserver.sources.folders.frames import frame_sequences
from batchserver.sources.folders.pairs import CONDITION, MAIN_FOLDERS
from batchserver.sources.folders.stems import split_extension

_PARENT = re.compile(r"(.*[_-])?((raw)?frames|videos?|clips|sequences)", re.IGNORECASE)
_LAST_NUMBER = re.compile("([0-9]{1,30})[^0-9]*$")


def possible_videos(names: Collection[str]) -> list[str]:
    """Return the folders that could be videos, if they hold nearly all images and those have no captions."""
    sequences = {
        stem: frames
        for stem, frames in frame_sequences(names).items()
        if len(frames) > 1 and not _names_a_collection(posixpath.basename(stem))
    }
    frames = [name for each in sequences.values() for name in each]
    pictures = sum(name.lower().endswith(PICTURE_EXTENSIONS) for name in names)
    captioned = {split_extension(name)[0] for name in names if is_caption(name)}
    have_captions = 2 * sum(split_extension(name)[0] in captioned for name in frames) > len(frames)
    are_regular = 2 * sum(map(_has_even_steps, sequences.values())) > len(sequences)
    return sorted(sequences) if 4 * len(frames) > 3 * pictures and are_regular and not have_captions else []


def are_described_as_videos(location: str, folders: list[str], names: Collection[str]) -> bool:
    """Return whether most folders have a caption of their own, or lie in a folder with a name for videos."""
    sidecars = [name for name in names if is_caption(name) or name.lower().endswith(".json")]
    stems = {posixpath.basename(split_extension(name)[0]) for name in sidecars}
    captions_inside = Counter(posixpath.dirname(name) for name in filter(is_caption, sidecars))

    def is_video(folder: str) -> bool:
        *parents, name = f"{posixpath.basename(location)}/{folder}".split("/")
        return name in stems or captions_inside[folder] == 1 or any(map(_PARENT.fullmatch, parents))

    return 2 * sum(map(is_video, folders)) > len(folders)


def _names_a_collection(folder: str) -> bool:
    """Return whether the name is like `images`, `masks` or `train2017`. `train_0042` may be a video."""
    is_split = split_word(folder) is not None and not re.search("[_-][0-9]+$", folder)
    return is_split or bool(MAIN_FOLDERS.fullmatch(folder) or CONDITION.fullmatch(folder))


def _has_even_steps(frames: list[str]) -> bool:
    numbers = [int(match[1]) for name in frames if (match := _LAST_NUMBER.search(split_extension(name)[0]))]
    [(_, count)] = Counter(after - before for before, after in pairwise(numbers)).most_common(1)
    return 2 * count >= len(numbers)
