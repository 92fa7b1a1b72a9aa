"""Planning a run of samples and rendering it into the batch must show in nothing but the speed."""

import os
from contextlib import closing, contextmanager

import numpy as np
import pytest
from PIL import Image

from batchproto import batch_pb2 as pb
from batchserver.cli.options import open_catalog
from batchserver.config.files import load_config
from batchserver.core.outgoing import outgoing_from
from batchserver.datasets.batches import building
from batchserver.imaging.decode import EncodedImage
from batchserver.local import as_trained
from support.images import encoded, jpeg_bytes, photo
from support.observing import Recorder
from support.pipeline_checks import same
from support.toys import config_of

FLIP = "random_horizontal_flip"
CROP = {"random_resized_crop": 48}
STEPS = {
    "resized crop": [CROP, FLIP],
    "crop": [{"resize": 60}, {"random_crop": [40, 33]}, FLIP],
    "crop of images that are too small": [{"random_crop": 100}, FLIP],
    "flip first": [{"resize": [50, 50]}, FLIP, CROP],
    "colours after": [CROP, FLIP, FLIP, {"color_jitter": {"hue": 0.1, "p": 0.5}}, {"random_crop": 32}],
    "floats": [CROP, {"normalize": {"mean": 0.5, "std": 0.5}}, "random_erasing"],
}


def recipe(steps, extra=None, **keys):
    batch = {"image": {"image": "image", "steps": steps, **keys}, "label": {"integer": "cls"}}
    return {"type": "recipe", "batch": {**batch, **(extra or {})}}


@contextmanager
def opened(root, files, pipeline, **keys):
    (root / "data" / "a").mkdir(parents=True, exist_ok=True)
    for number, content in enumerate(files):
        (root / "data" / "a" / f"{number:03}.jpg").write_bytes(content)
    source = {"type": "image_folder", "root": str(root / "data")}
    config = load_config(config_of({"source": source, "pipeline": pipeline, **keys}))
    with closing(open_catalog(config, ["train"], cached=True)) as catalog:
        yield catalog.find("train")


def fetch(dataset, size, offset=0, epoch=0):
    order = pb.OrderChoice(shuffle=False, batch_size=size, world_size=1)
    return dataset.fetch(pb.Address(order=order, seed=5, epoch=epoch, offset=offset, size=size))


def images(dataset, fetched):
    return as_trained(dataset.build(fetched))[0]["image"].numpy().copy()


def odd_files():
    files = [jpeg_bytes(90 + 7 * seed, 170 - 5 * seed, seed) for seed in range(12)]
    turned = Image.Exif()
    turned[0x0112] = 6
    files[1] = encoded(photo(148, 140), "JPEG", exif=turned)
    files[3] = files[3][:-200]
    files[4] = b"no image"
    files[6] = encoded(photo(140, 140)[..., 0], "JPEG", progressive=True)
    files[7] = jpeg_bytes(400, 3)
    files[8] = encoded(Image.new("RGBA", (140, 140), (9, 8, 7, 6)), "PNG")
    return files


@pytest.mark.parametrize("keys", [{}, {"views": 2, "channels_last": True}], ids=["plain", "views"])
@pytest.mark.parametrize("steps", STEPS.values(), ids=STEPS)
def test_a_batch_of_arrays_equals_single_samples_on_canvases(tmp_path, steps, keys):
    # An entry that reports the image's geometry makes each step run on the sample's own canvas.
    watched = recipe(steps, {"offset": {"crop_offset": "image"}}, **keys)
    with opened(tmp_path, odd_files(), watched) as dataset:
        expected = np.concatenate([images(dataset, fetch(dataset, 1, offset)) for offset in range(12)])
    with opened(tmp_path, odd_files(), recipe(steps, **keys), cache={"size": "20MB"}) as dataset:
        for _ in ("misses", "hits"):
            built = dataset.build(fetch(dataset, 12))
            assert {b"a/003.jpg", b"a/004.jpg"} <= {each.name for each in built.header.substitutions}
            assert same(as_trained(built)[0]["image"].numpy(), expected)


@pytest.mark.parametrize("channels_last", [False, True])
def test_pictures_are_rendered_in_the_memory_that_is_sent(tmp_path, channels_last):
    memory = np.zeros(8 * 48 * 48 * 3, np.uint8)
    pipeline = recipe([CROP, FLIP], dtype="uint8", channels_last=channels_last)
    with opened(tmp_path, [jpeg_bytes(80, 60, seed) for seed in range(8)], pipeline) as dataset:
        expected = images(dataset, fetch(dataset, 8))
        with outgoing_from(lambda size, is_pixels: memory):
            batch = dataset.build(fetch(dataset, 8)).batch
    assert np.shares_memory(batch["image"], memory) and memory.tobytes() == expected.tobytes()


def test_a_crash_while_rendering_would_name_its_record(tmp_path, monkeypatch):
    files = [jpeg_bytes(24, 24, seed) for seed in range(40)]
    observer = Recorder()
    named = []
    decode_box = EncodedImage.decode_box

    def watched(image, *box):
        named.append(observer.events[-1] == f"computing a/{files.index(image._data):03}.jpg")
        return decode_box(image, *box)

    monkeypatch.setattr(EncodedImage, "decode_box", watched)
    with opened(tmp_path, files, recipe([CROP])) as dataset:
        dataset.build(fetch(dataset, 40), observer)
    assert named == [True] * 40


@pytest.mark.parametrize(("run_pixels", "length"), [(24 * 24 * 5, 5), (1 << 30, 32)])
def test_a_run_is_rendered_before_more_records_are_prepared(tmp_path, monkeypatch, run_pixels, length):
    monkeypatch.setattr(building, "RUN_PIXELS", run_pixels)
    observer = Recorder()
    with opened(tmp_path, [jpeg_bytes(24, 24, seed) for seed in range(40)], recipe([CROP])) as dataset:
        dataset.build(fetch(dataset, 40), observer)
    assert observer.events.index("computing a/000.jpg", 1) == length


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def emptied(path):
    os.truncate(path, 0)


def scribbled(path):
    with path.open("r+b") as file:
        for offset in range(path.stat().st_size // 2, path.stat().st_size, 5000):
            file.seek(offset)
            file.write(b"scribble")


@pytest.mark.parametrize("damage", [cut_short, emptied, scribbled])
@pytest.mark.parametrize("steps", [[CROP, FLIP], [CROP, "rand_augment"]], ids=["lazy", "read by a step"])
def test_damage_between_loading_and_rendering_changes_no_batch(tmp_path, damage, steps):
    files = [jpeg_bytes(300, 300, seed) for seed in range(6)]
    cache = {"size": "20MB", "dir": str(tmp_path / "cache")}
    with opened(tmp_path, files, recipe(steps), cache=cache) as dataset:
        expected = images(dataset, fetch(dataset, 6))
        fetch(dataset, 6)  # The first hit shows whether the file system can say what is in memory.
        fetched = fetch(dataset, 6)
        assert all(record.content.cached_bytes < 2000 for record in fetched.records)
        damage(*(tmp_path / "cache").glob("*.cache"))
        built = dataset.build(fetched)
        assert built.header.cache_hits < 6 and not built.header.substitutions
        assert same(as_trained(built)[0]["image"].numpy(), expected)


def test_a_cache_in_memory_cannot_be_cut_short_and_is_verified(tmp_path):
    files = [jpeg_bytes(300, 300, seed) for seed in range(6)]
    with opened(tmp_path, files, recipe([CROP]), cache={"size": "2MB"}) as dataset:
        expected = images(dataset, fetch(dataset, 6))
        fetched = fetch(dataset, 6)
        file = dataset.cache.file
        if not isinstance(file.readable, np.ndarray):
            pytest.skip("this system cannot seal a file")
        with pytest.raises(PermissionError):
            os.ftruncate(file._fd, 0)
        os.pwrite(file._fd, bytes(800_000), 1_000_000)
        assert same(images(dataset, fetched), expected)
        assert dataset.build(fetch(dataset, 6)).header.cache_hits >= 3
