"""Animated GIF, PNG and WebP files are clips, in whichever field they come."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from batchclient import LoaderError
from batchserver import BadRecord, Clip, LocalLoader, cli
from support.servers import write_config
from support.shards import write_shard
from support.toys import config_of
from support.videos import numbered_frame, numbers, video_bytes

FORMATS = {"gif": "GIF", "png": "PNG", "webp": "WEBP"}


def animation(extension, frames=12, duration=50, change=lambda pixels: pixels):
    first, *others = (Image.fromarray(change(numbered_frame(number, 64, 48))) for number in range(frames))
    file = io.BytesIO()
    first.save(
        file, FORMATS[extension], save_all=True, append_images=others, duration=duration, lossless=True
    )
    return file.getvalue()


def dataset(source, **keys):
    entry = {"video": ["video", "image"], "frames": [1, 5], "fps": 10, "steps": [{"resize": [48, 64]}]}
    entry |= {"dtype": "uint8", "channels_last": True, **keys}
    return config_of({"source": source, "pipeline": {"type": "recipe", "batch": {"x": entry}}})


def served(config, **options):
    with LocalLoader(config, batch_size=1, **options) as loader:
        return sorted(numbers(batch["x"][0]) for batch in loader)


@pytest.mark.parametrize("extension", FORMATS)
def test_frames_and_times_are_pillows(extension):
    data = animation(extension, 5, [40, 200, 70, 100, 30])
    video = Clip.open(io.BytesIO(data))
    assert video.times.tolist() == pytest.approx([0, 0.04, 0.24, 0.31, 0.41])
    assert video.duration == pytest.approx(0.44)
    image = Image.open(io.BytesIO(data))
    for number in range(5):
        image.seek(number)
        assert np.array_equal(video.cut(1, start=number).pixels()[0], image.convert("RGB"))


@pytest.mark.parametrize("extension", FORMATS)
def test_transparent_pixels_show_the_background(extension):
    def left_clear(pixels):
        return np.dstack([pixels, np.broadcast_to((np.arange(64) >= 8).astype(np.uint8) * 255, (48, 64))])

    pixels = Clip.open(io.BytesIO(animation(extension, 3, change=left_clear)), background=(0, 9, 0)).pixels()
    assert (pixels[:, :, :8] == (0, 9, 0)).all() and (pixels[:, :, 8:] != (0, 9, 0)).any(axis=3).all()


@pytest.mark.parametrize("extension", FORMATS)
def test_a_truncated_animation_is_not_served_as_a_still(extension, tmp_path):
    data = animation(extension)
    with pytest.raises(BadRecord, match="truncated"):
        Clip.open(io.BytesIO(data[: len(data) // 2]))
    for name, content in {"whole": data, "cut": data[: len(data) // 2]}.items():
        (tmp_path / f"{name}.{extension}").write_bytes(content)
    assert served(dataset({"type": "folder", "root": str(tmp_path), "max_lost_share": 0.5})) == [
        [0, 2, 4, 6, 8]
    ]


def in_a_folder(root, files):
    root.mkdir()
    for name, data in files.items():
        (root / name).write_bytes(data)
    return {"type": "folder", "root": str(root)}


def in_a_tar(root, files):
    samples = [(name.partition(".")[0], {name.partition(".")[2]: data}) for name, data in files.items()]
    return {"type": "webdataset", "shards": str(write_shard(root.with_suffix(".tar"), samples))}


def in_a_table(root, files):
    in_a_folder(root, files)
    (root / "metadata.csv").write_text("\n".join(["file_name", *files]))
    return {"type": "table", "files": str(root / "metadata.csv")}


def in_parquet(column):
    def write(root, files):
        pq.write_table(pa.table({column: list(files.values())}), root.with_suffix(".parquet"))
        return {"type": "parquet", "files": str(root.with_suffix(".parquet"))}

    return write


@pytest.mark.parametrize(
    "write", [in_a_folder, in_a_tar, in_a_table, in_parquet("image"), in_parquet("video")]
)
def test_animations_are_clips_and_stills_are_not(write, tmp_path, caplog):
    files = {f"moving{place}.{extension}": animation(extension) for place, extension in enumerate(FORMATS)}
    files |= {f"still{place}.{extension}": animation(extension, 1) for place, extension in enumerate(FORMATS)}
    files["misnamed.jpg"] = animation("gif")
    assert served(dataset(write(tmp_path / "data", files))) == [[0]] * 3 + [[0, 2, 4, 6, 8]] * 4
    assert not caplog.text


def test_an_entry_that_names_only_the_image_field(tmp_path):
    source = in_a_folder(tmp_path / "data", {"a.webp": animation("webp")})
    assert served(dataset(source, video="image", frames=3), workers=1) == [[0, 2, 4]]


def test_a_listed_image_that_is_missing_does_not_fail_the_scan(tmp_path):
    in_a_folder(tmp_path / "data", {"a.png": animation("png")})
    (tmp_path / "list.txt").write_text("a.png 0\ngone.png 0\n")
    source = {"type": "datalist", "root": str(tmp_path / "data"), "list_file": str(tmp_path / "list.txt")}
    with LocalLoader(dataset(source | {"max_lost_share": 0.5}), batch_size=1) as loader:
        assert len(loader) >= 1


def test_what_is_too_short_is_counted_and_is_no_still(tmp_path, capsys):
    files = {
        "a.gif": animation("gif", 3),
        "b.mp4": video_bytes(3),
        "c.mp4": video_bytes(1),
        "d.mp4": video_bytes(),
    }
    source = in_a_folder(tmp_path / "data", files)
    assert served(dataset(source)) == [[0], [0, 2, 4, 7, 9]]
    assert served(dataset(source, frames=1)) == [[0]] * 4
    config = write_config(dataset(source), tmp_path)
    assert cli.main(["check", "--config", str(config), "--batch-size", "1", "--all", "--strict"]) == 0
    assert "2 x its video is too short for 5 frames at 10 fps (a, b)" in capsys.readouterr().out


def test_a_mask_keeps_its_levels_under_transparency_and_must_be_grey(tmp_path):
    def clear_labels(pixels):
        return np.dstack([pixels[:, :, :1] // 32] * 3 + [np.zeros_like(pixels[:, :, :1])])

    keys = {"palette": "indices", "channels": 1}
    source = in_a_folder(tmp_path / "grey", {"a.png": animation("png", change=clear_labels)})
    with LocalLoader(dataset(source, **keys), batch_size=1) as loader:
        (batch,) = loader
    assert np.array_equal(batch["x"][0, 1], numbered_frame(2, 64, 48)[:, :, :1] // 32)
    with pytest.raises(LoaderError, match="x is a video in colour"):
        served(dataset(in_a_folder(tmp_path / "coloured", {"a.gif": animation("gif")}), **keys))
