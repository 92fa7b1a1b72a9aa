"""With `frame_folders`, a folder of numbered images is a video."""

import io

import numpy as np
import pytest
from PIL import Image

from batchserver import LocalLoader
from batchserver.sources.folders.frames import frame_sequences
from support.footage import clips_config, shown
from support.indexing import write_files, write_zip
from support.videos import numbered_frame


def encoded(image, kind="PNG"):
    file = io.BytesIO()
    image.save(file, kind)
    return file.getvalue()


def frames(pattern, numbers, kind="PNG"):
    return {pattern.format(n): encoded(Image.fromarray(numbered_frame(n, 64, 48)), kind) for n in numbers}


def source_at(root, **keys):
    return {"type": "folder", "root": str(root), "frame_folders": {"fps": 8}, **keys}


def epoch(config):
    with LocalLoader(config, batch_size=1, shuffle=False) as loader:
        return list(loader)


@pytest.mark.parametrize("is_zip", [False, True])
def test_frames_come_in_the_order_of_their_numbers(tmp_path, is_zip):
    # A BMP frame is large enough for a read to end inside it.
    files = frames("a/{}.bmp", range(6, 18), "BMP") | {"a.txt": "beside", "a/cover.png": b""}
    files |= frames("deep/b.1/frame_{:04}.jpg", range(1, 9), "JPEG") | {"deep/b.1/caption.txt": "inside"}
    root = write_zip(tmp_path / "d.zip", files) if is_zip else write_files(tmp_path / "d", files)
    batches = epoch(clips_config(source_at(root), tmp_path / "index", frames=[4, 6], fps=4))
    assert {batch["txt"][0]: shown(batch["clips"])[0] for batch in batches} == {
        "beside": [6, 8, 10, 12, 14, 16],
        "inside": [1, 3, 5, 7],
    }


def test_a_paired_folder_of_palette_masks_keeps_its_labels(tmp_path):
    files = frames("images/a/{}.png", range(4)) | {"images/a.txt": "a"}
    for number in range(4):
        mask = Image.fromarray(np.full((48, 64), number + 1, np.uint8))
        mask.putpalette(bytes(range(100, 130)))
        files[f"masks/a/{number}.png"] = encoded(mask)
    root = write_files(tmp_path / "d", files)
    masks = {"masks": {"video": "mask", "follows": "clips", "palette": "indices", "channels": 1}}
    source = source_at(root / "images", paired={"mask": str(root / "masks")})
    [batch] = epoch(clips_config(source, tmp_path / "index", entries=masks))
    assert batch["masks"].reshape(4, -1).unique(dim=1).tolist() == [[1], [2], [3], [4]]


def test_the_cache_notices_a_replaced_frame(tmp_path):
    root = write_files(tmp_path / "d", frames("a/{}.bmp", range(4), "BMP") | {"a.txt": "a"})
    config = clips_config(
        source_at(root), tmp_path / "index", {"cache": {"size": "8MB", "dir": str(tmp_path / "c")}}
    )
    assert shown(epoch(config)[0]["clips"]) == [[0, 1, 2, 3]]
    write_files(root, frames("a/2.bmp", [9], "BMP"))
    assert shown(epoch(config)[0]["clips"]) == [[0, 1, 9, 3]]


def test_several_sequences_in_a_folder_are_separate_videos():
    names = ["a/left_2.png", "a/left_10.png", "a/right_1.png", "a/right_2.png", "1.png", "2.png"]
    assert frame_sequences(names) == {"a/left_#": names[:2], "a/right_#": names[2:4]}
