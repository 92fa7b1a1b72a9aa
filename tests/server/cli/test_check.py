import io
import json
import os
import shutil

import av
import numpy as np
import pytest
from PIL import Image

from batchserver import LocalLoader
from batchserver.cli import main
from batchserver.cli.check.duplicates import Copies, DuplicateFinder
from batchserver.config.files import load_config
from support.footage import clips_config, lay_out
from support.indexing import png, write_files
from support.servers import write_config
from support.toys import config_of, numbers
from support.videos import video_bytes

SIZES = [(40, 30), (41, 35), (42, 60), (50, 61), (90, 62)]


def write_image(path, size, mode="RGB", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(size).integers(0, 256, (size[1], size[0], len(mode)), np.uint8)
    Image.fromarray(noise).save(path, **options)


def images_dataset(root, **keys):
    pipeline = {"type": "pyramid_flow", "resolution": 32, "num_stages": 2}
    return {"source": {"type": "image_folder", "root": root}, "pipeline": pipeline, **keys}


@pytest.fixture
def check(tmp_path, capfd, monkeypatch):
    """Gives the exit status, the JSON, and the report as text."""
    monkeypatch.setattr("logging.basicConfig", lambda **options: None)

    def check(config, *words):
        status = main(["check", "--config", str(write_config(config, tmp_path)), "--json", *words])
        output, text = capfd.readouterr()
        return status, json.loads(output), text

    return check


def test_the_report_on_every_record(check, tmp_path):
    train, held_out = tmp_path / "train", tmp_path / "val"
    for number, size in enumerate(SIZES):
        write_image(train / f"cat/{number}.jpg", size)
    exif = Image.Exif()
    exif[0x0112] = 6
    write_image(train / "dog/turned.jpg", (44, 33), exif=exif)
    write_image(train / "dog/clear.png", (45, 34), "RGBA")
    shutil.copy(train / "cat/0.jpg", train / "dog/copy.jpg")
    (train / "dog/page.jpg").write_text("<html>")
    (train / "dog/notes.txt").write_text("no image")
    (held_out / "cat").mkdir(parents=True)
    shutil.copy(train / "cat/1.jpg", held_out / "cat/leak.jpg")
    datasets = {
        "train": images_dataset(train, cache={"size": "1MB"}),
        "validation": images_dataset(held_out),
    }

    status, document, text = check({"datasets": datasets}, "--all", "--batch-size", "4")
    report = document["datasets"]["train"]
    assert status == 1 and not document["passed"] and report["records"] == 9
    assert [failure["names"] for failure in report["bad_records"]["first"]] == [["dog/page.jpg"]]
    assert [each["names"] for each in report["left_out"]] == [["dog/notes.txt"]]
    assert report["spreads"]["width"] == {"min": 40, "p5": 40, "median": 42, "p95": 90, "max": 90}
    assert report["labels"] == {"0": 5, "1": 4} and report["modes"] == {"RGB": 7, "RGBA": 1}
    assert report["images"] == {"turned": 1, "with_alpha": 1, "not_srgb": 0}
    assert [(each["dataset"], each["originals_in"], each["pairs"]) for each in document["duplicates"]] == [
        ("train", "train", [["dog/copy.jpg", "cat/0.jpg"]]),
        ("validation", "train", [["cat/leak.jpg", "cat/1.jpg"]]),
    ]
    for line in ("bad: dog/page.jpg: ", "1 of 9 records are bad", "has 4 (dog)", "1 turned by EXIF"):
        assert line in text


def test_strict_fails_on_a_warning_and_only_then(check):
    warning = config_of({"pipeline": {"type": "support.odd_pipelines:WarningAboutData"}})
    assert check(warning)[0] == 0
    status, _, text = check(warning, "--strict")
    assert status == 1 and "warning: odd items: 3" in text
    status, document, text = check(config_of(numbers(5)), "--strict")
    assert status == 0 and document["passed"] and "warning" not in text
    assert check(config_of(numbers(5, bad=[1])), "--strict")[0] == 1


@pytest.mark.parametrize(("longer_from", "bad_batches"), [(99, 0), (6, 1), (8, 1)])
def test_records_that_cannot_share_a_batch_show_even_if_they_are_no_neighbours(
    check, longer_from, bad_batches
):
    pipeline = {"type": "support.odd_pipelines:Misbucketed", "longer_from": longer_from}
    config = config_of({"pipeline": pipeline, "shuffle": False})
    status, document, _ = check(config, "--all", "--batch-size", "4")
    assert status == bad_batches == min(1, document["datasets"]["train"]["bad_batches"]["count"])


def test_a_record_that_kills_or_hangs_its_worker_is_named_and_the_rest_are_checked(check):
    config = config_of(numbers(67, exits=[65], hangs=[66], raises=[3], bad=[64], deny=["5"]))
    config["server"] = {"stuck_seconds": 3}
    status, document, _ = check(config, "--all", "--workers", "2")
    report = document["datasets"]["train"]
    reasons = {failure["names"][0]: failure["reason"][:25] for failure in report["bad_records"]["first"]}
    assert status == 1 and list(reasons) == ["3", "64", "65", "66"]
    assert reasons["65"].startswith("its worker exited") and reasons["66"].startswith("its worker hung")


def test_copies_between_two_training_datasets_are_no_warning():
    config = load_config({"datasets": {name: numbers(1) for name in ("test", "small", "large")}})
    finder = DuplicateFinder()
    odd_name = os.fsdecode(b"\xff")
    for dataset in config.datasets.values():
        finder.add(dataset, [(b"shared", odd_name), (dataset.name.encode(), "own")])
    pairs = [(odd_name, odd_name)]
    assert finder.copies() == [Copies("test", "large", 1, pairs), Copies("test", "small", 1, pairs)]


def test_strict_passes_on_stray_files_and_fails_on_a_loss_that_is_not_accepted(check, tmp_path):
    files = {f"{number}.txt": f"caption {number}" for number in range(20)}
    root = write_files(tmp_path / "data", files | {"README.md": "Captions", ".DS_Store": ""})
    source = {"type": "folder", "root": root}
    dataset = {"source": source, "pipeline": {"type": "recipe", "batch": {"captions": {"text": "txt"}}}}
    status, _, text = check(config_of(dataset), "--strict")
    assert status == 0 and "left out" not in text
    write_files(root, {"uncaptioned.png": png(4)})
    status, _, text = check(config_of(dataset), "--strict")
    assert status == 1 and "lost because it has no txt field" in text
    source["max_lost_share"] = 0.05
    assert check(config_of(dataset), "--strict")[0] == 0


def test_videos_are_decoded_whole(check, tmp_path):
    sound = video_bytes(24)
    with av.open(io.BytesIO(sound)) as container:
        late = list(container.demux())[20]
    damaged = sound[: late.pos] + b"\xff" * late.size + sound[late.pos + late.size :]
    files = {"a.mp4": sound, "copy.mp4": sound, "damaged.mp4": damaged, "short.mp4": video_bytes(8)}
    config = clips_config(lay_out("tar", tmp_path / "data", files), tmp_path / "index")
    assert check(config, "--batch-size", "4")[0] == 0
    status, report, text = check(config, "--all", "--workers", "1", "--batch-size", "4")
    found = report["datasets"]["train"]
    assert status == 1 and [bad["names"] for bad in found["bad_records"]["first"]] == [["all.tar/damaged"]]
    assert "frames of a video: 8 to 24" in text and "same bytes" in text and "all.tar/copy" in text


def test_buckets_too_small_for_the_batch(check, tmp_path, caplog):
    """Four records, each alone in its bucket, make one batch: four copies of one of them."""
    sizes = [[16, 16], [16, 32], [32, 16], [16, 64]]
    for number, size in enumerate(sizes):
        write_image(tmp_path / f"data/{number}.png", tuple(size[::-1]))
    batch = {"x": {"image": "image", "steps": ["fill_bucket"]}}
    pipeline = {"type": "recipe", "buckets": {"sizes": sizes}, "batch": batch}
    source = {"type": "folder", "root": str(tmp_path / "data")}
    config = {"datasets": {"train": {"source": source, "pipeline": pipeline}}}
    _, report, text = check(config, "--batch-size", "4")
    [notice] = report["datasets"]["train"]["notices"]
    assert "misses 3 of them (75%) and repeats others in 3 of its 4 places" in notice
    assert "`packing`" in notice and notice in text
    assert check(config, "--batch-size", "1")[1]["datasets"]["train"]["notices"] == []
    with LocalLoader(config, batch_size=4) as loader:
        next(iter(loader))
        assert len(set(loader.last_batch.names)) == 1
    assert notice not in caplog.text
