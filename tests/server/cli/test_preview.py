"""`preview` and `replay --sheet`, checked by the pixels and words of their PNG files."""

import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from batchserver import LocalLoader
from support.images import encoded, photo, write_image_folder
from support.pipeline_data import SAMPLES, write_layouts
from support.servers import write_config
from support.shards import write_shard

COLOURS = {f"{i:04}": (20 + 9 * i, 230 - 8 * i, 40 + 60 * (i % 3)) for i in range(24)}
SQUARE = {"resize_smallest_side": 32, "center_crop_h_w": "32, 32"}
PIPELINES = {
    "pyramid_flow": {"resolution": 64},
    "text_image": {"augmentations": SQUARE},
    "sdxl": {"aspect_buckets": {"resolution": 32, "step": 8}},
    "class_conditional": {"image_size": 32},
    "tokenizer_images": {"resize_shorter_edge": 32, "crop_size": 32},
}


@pytest.fixture
def draw(command, tmp_path):
    def draw(*words):
        """The sheet's pixels, its title, and the words of each cell."""
        path = tmp_path / "sheet.png"
        status, output = command(*words, "--sheet" if words[0] == "replay" else "--output", path)
        assert status == 0, output
        with Image.open(path) as sheet:
            cells = [line.split("\t") for line in sheet.text["Description"].split("\n")]
            return np.asarray(sheet), sheet.text["Title"], cells

    return draw


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Each image is one colour."""
    folder = tmp_path_factory.mktemp("colours")
    samples = [
        (
            key,
            {
                "png": encoded(Image.new("RGB", (96, 64), colour), "PNG"),
                "txt": f"é {key}".encode(),
                "cls": b"3",
            },
        )
        for key, colour in COLOURS.items()
    ]
    write_shard(folder / "0.tar", samples)
    source = {"type": "webdataset", "shards": folder / "0.tar"}
    datasets = {
        kind: {"source": source, "pipeline": {"type": kind, **keys}} for kind, keys in PIPELINES.items()
    }
    return write_config({"datasets": datasets}, folder)


def colours_in(pixels):
    """The keys of the colours that fill a picture's worth of the sheet, in reading order."""
    coarse, firsts = pixels[::8, ::8].astype(int), {}
    for key, colour in COLOURS.items():
        places = np.flatnonzero(np.abs(coarse - colour).max(-1) <= 2)
        if len(places) > 400:
            firsts[key] = places[0]
    return sorted(firsts, key=firsts.get)


@pytest.mark.parametrize("dataset", PIPELINES)
def test_both_commands_draw_the_batch_that_a_rank_got(draw, config, dataset, tmp_path):
    with LocalLoader(config, dataset, batch_size=4, seed=7, rank=1, world_size=2, endless=True) as loader:
        list(itertools.islice(loader, 5))
        names = loader.last_batch.names
        (tmp_path / "cursor.json").write_text(json.dumps(loader.state_dict()))
    place = ["--seed", 7, "--batch-size", 4, "--world-size", 2, "--rank", 1, "--epoch", 1, "--step", 1]
    sheets = [
        draw("preview", "--config", config, "--dataset", dataset, *place),
        draw("replay", "--config", config, "--cursor", tmp_path / "cursor.json", "--step", 4, "--rank", 1),
    ]
    for pixels, title, cells in sheets:
        assert [cell[0] for cell in cells] == names and "seed 7" in title
        assert colours_in(pixels) == [name[-4:] for name in names]
        if dataset in ("text_image", "sdxl"):
            assert [cell[1] for cell in cells] == [f"é {name[-4:]}" for name in names]


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    return write_layouts(tmp_path_factory.mktemp("layouts"))


@pytest.mark.parametrize(
    ("preset", "words", "expected"),
    [
        ("bucketed_captions", [], lambda sample: f"{sample.caption}, by *"),
        ("class_conditional", [], lambda sample: f"class {sample.label}"),
        ("precached", [], lambda sample: " ".join(str(-token) for token in sample.tokens[1:])),
        ("pretokenized", ["--batch-size", 48], None),
        ("synthetic", [], None),
        ("class_conditional", ["--dataset", "validation"], None),
    ],
)
def test_presets(draw, layouts, monkeypatch, preset, words, expected):
    for name, value in layouts.items():
        monkeypatch.setenv(name, value)
    _, _, cells = draw("preview", "--config", preset, "--batch-size", 3, *words)
    if preset == "pretokenized":
        text = "\t".join(itertools.chain(*cells, [""]))
        assert all(f": {' '.join(map(str, sample.tokens))}\t" in text for sample in SAMPLES.values())
    else:
        assert len(cells) == 3
    for cell in cells if expected else ():
        assert expected(SAMPLES[cell[0].removesuffix(".jpg")[-4:]]) in "\t".join(cell)


def test_a_users_own_batch_is_split_into_samples(draw, tmp_path):
    pipeline = {"type": "torch_dataset", "factory": "support.user_code:Noisy"}
    config = write_config({"datasets": {"train": {"pipeline": pipeline, "shuffle": False}}}, tmp_path)
    _, _, cells = draw("preview", "--config", config, "--batch-size", 2, "--step", 3)
    for cell, index in zip(cells, (6, 7), strict=True):
        assert any(words.endswith(f": {index}") for words in cell), cell


def test_a_small_folder_with_a_bad_record_and_an_odd_caption(draw, tmp_path):
    (root := tmp_path / "images").mkdir()
    (root / "bad.png").write_bytes(encoded(photo(40, 40), "PNG")[:200])
    (root / "good.png").write_bytes(encoded(Image.new("RGB", (40, 40)), "PNG"))
    for name in ("bad", "good"):
        (root / f"{name}.txt").write_text("猫\x1b[2J\n\u202e" + "long " * 1000)
    source, pipeline = (
        {"type": "caption_folder", "root": root},
        {"type": "text_image", "augmentations": SQUARE},
    )
    config = write_config({"datasets": {"train": {"source": source, "pipeline": pipeline}}}, tmp_path)
    _, _, cells = draw("preview", "--config", config)
    assert len(cells) == 2
    for name, caption, warning in cells:
        assert name == "good.png" and "one of its 2 copies replaces bad.png" in warning
        assert caption.startswith("猫\\x1b[2J \\u202elong") and caption.endswith("…")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--step", 6, "--batch-size", 4], "has 6 steps"),
        (["--rank", 1], "needs a --world-size above 1"),
        (["--dataset", "sdx"], "did you mean 'sdxl'"),
        (["--output", "sheet.jpg"], ".png"),
        (["--output", "nowhere/sheet.png"], "there is no folder"),
    ],
)
def test_a_wrong_command_line_gets_one_line(command, config, tmp_path, words, message):
    status, output = command("preview", "--config", config, "--output", tmp_path / "sheet.png", *words)
    assert status != 0 and output.count("\n") == 1 and message in output
    assert not (tmp_path / "sheet.png").exists()


def test_the_docs_example(draw, tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGENET_ROOT", str(write_image_folder(tmp_path / "images", 2, 8)))
    docs = Path(__file__).resolve().parents[3] / "docs/reference/commands.md"
    words = re.search(r"^batchserver (preview .*--epoch.*) --output", docs.read_text(), re.MULTILINE)[
        1
    ].split()
    _, title, cells = draw(*words)
    assert "epoch 3, step 1" in title and len(cells) == 8
