"""`init` pairs samples with what is stored apart from them, and names what it leaves unused."""

import io
import json
import os

import numpy as np
import pytest
import torch
from PIL import Image

from batchserver import LocalLoader
from batchserver.config.files import load_config
from support.indexing import png, write_files, write_zip
from support.shards import write_shard
from support.videos import video_bytes

IMAGE = png(16)
VIDEO = video_bytes(10, rate=16)
ROWS = '{"file_name": "a.png", "text": "one", "score": 1}\n{"file_name": "b.png", "text": "two"}\n'
TWO = {"a.png": IMAGE, "b.png": IMAGE}


def grey(level):
    file = io.BytesIO()
    Image.new("L", (16, 16), level).save(file, "PNG")
    return file.getvalue()


def frames(*folders):
    return {f"{folder}/{number:03}.png": IMAGE for folder in folders for number in range(5)}


def coco(*captions):
    images = [{"id": number, "file_name": f"{number}.jpg"} for number in range(3)]
    rows = [{"id": 50 + at, "image_id": at // 2, "caption": text} for at, text in enumerate(captions)]
    return json.dumps({"info": {}, "images": images, "annotations": rows})


@pytest.fixture
def init(command, tmp_path):
    """Write the files, run `init`, and return what it said. A dict among the files is a zip."""

    def init(files, *paths):
        (tmp_path / "data").mkdir()
        for name, content in files.items():
            if isinstance(content, dict):
                write_zip(tmp_path / "data" / name, content)
            else:
                write_files(tmp_path / "data", {name: content})
        words = [f"{tmp_path}/data/{path}" for path in paths or [""]]
        status, said = command("init", *words, "--output", tmp_path / "config.yaml")
        assert status == 0, said
        return said

    return init


def epoch(tmp_path, batch_size=1):
    """Return the batches, by the name of the first record in each."""
    overrides = [f"server.index_dir={tmp_path}/index"]
    with LocalLoader(tmp_path / "config.yaml", batch_size=batch_size, overrides=overrides) as loader:
        return dict((loader.last_batch.names[0], batch) for batch in loader)  # noqa: C402


COCO = {f"{split}2017/{number}.jpg": IMAGE for split in ("train", "val") for number in range(3)} | {
    "annotations/captions_train2017.json": coco("one", "one", "two"),
    "annotations/captions_val2017.json": coco("other", "other", "other"),
    "annotations/instances_train2017.json": coco(),
}
LISTS = {"videos.txt": "videos/b.mp4\r\nvideos/a.mp4\r\n", "prompts.txt": "two\r\none\r\n"}
# The files, the path given to `init`, and the records that have the captions "one" and "two".
CAPTIONED = {
    "beside a zip": ({"d.zip": TWO, "metadata.jsonl": ROWS, "preview.png": IMAGE}, "", "a b"),
    "beside the named zip": ({"d.zip": TWO, "metadata.jsonl": ROWS}, "d.zip", "a b"),
    "inside a zip": (
        {"d.zip": {f"d/{n}": v for n, v in (TWO | {"metadata.jsonl": ROWS}).items()}},
        "",
        "a b",
    ),
    "some rows, another column": (
        {"d.zip": TWO | {"c.png": IMAGE}, "rows.csv": "Image;Prompt\na.png;one\nb.png;two\n"},
        "",
        "a b",
    ),
    "COCO": (COCO, "", "0 1"),
    "COCO's file": (COCO, "annotations/captions_train2017.json", "0 1"),
    "lists": (LISTS | {f"videos/{stem}.mp4": VIDEO for stem in "abc"} | {"images/a.png": IMAGE}, "", "a b"),
    "frames": (frames("a", "b") | {"a.txt": "one", "b.txt": "two"}, "", "a b"),
    "frames and a table": (
        frames("x/a", "x/b") | {"metadata.csv": "file_name,text\nx/a,one\nx/b,two"},
        "",
        "a b",
    ),
    "frames and a folder of captions": (
        frames("frames/a", "frames/b") | {"captions/a.txt": "one", "captions/b.txt": "two"},
        "",
        "a b",
    ),
}


@pytest.mark.parametrize("layout", CAPTIONED)
def test_each_sample_gets_its_caption(init, tmp_path, layout):
    files, path, names = CAPTIONED[layout]
    init(files, path)
    batches = epoch(tmp_path)
    assert {name: batch["captions"] for name, batch in batches.items()} == dict(
        zip(names.split(), (["one"], ["two"]), strict=True)
    )
    is_video = layout.startswith(("frames", "lists"))
    assert {batch["pixel_values"].ndim for batch in batches.values()} == {5 if is_video else 4}


def test_numbered_images_in_class_folders_stay_images(init, tmp_path):
    said = init(frames("cat", "dog"))
    assert "10 samples in 2 class folders" in said and "--preset wan" in said


def test_a_table_of_ids_gives_labels(init, tmp_path):
    files = {f"{split}/{number:03}.jpg": IMAGE for split in ("train", "test") for number in range(3)}
    init(files | {"labels.csv": "id,breed\n0,pug\n1,akita\n2,pug\n"})
    assert {name: batch[1].item() for name, batch in epoch(tmp_path).items()} == {
        "000": 1,
        "001": 0,
        "002": 1,
    }


@pytest.mark.parametrize(
    ("columns", "times"),
    [("start,end", "1,1.6"), ("start_ms,end_ms", "1000,1600"), ("start_time,end_time", "1000,1600")],
)
def test_other_names_for_a_time_range(init, tmp_path, columns, times):
    said = init({"v.mp4": video_bytes(32, rate=16), "t.csv": f"path,{columns},text\nv.mp4,{times},x\n"})
    assert "does not use" not in said and epoch(tmp_path)["v.mp4"]["pixel_values"].shape[2] == 9


def test_cityscapes(init, tmp_path):
    files = {}
    for split, town, label in (("train", "bonn", 7), ("train", "ulm", 8), ("val", "kiel", 9)):
        stem = f"{split}/{town}/{town}_000000_000019"
        files[f"leftImg8bit/{stem}_leftImg8bit.png"] = IMAGE
        for kind in ("color", "instanceIds", "labelIds"):
            files[f"gtFine/{stem}_gtFine_{kind}.png"] = grey(label if kind == "labelIds" else 0)
    init(files)
    assert {name[:3]: batch["masks"].max().item() for name, batch in epoch(tmp_path).items()} == {
        "bon": 7,
        "ulm": 8,
    }


def test_an_image_and_its_mask_with_different_endings(init, tmp_path):
    init({"1_sat.jpg": IMAGE, "1_mask.png": grey(1), "2_sat.jpg": IMAGE, "2_mask.png": grey(2)})
    assert {name: batch["masks"].max().item() for name, batch in epoch(tmp_path).items()} == {
        "1_sat": 1,
        "2_sat": 2,
    }


def test_each_tensor_of_a_file_is_an_entry(init, tmp_path):
    files = {}
    for length in (2, 3):
        file = io.BytesIO()
        torch.save(
            {"latents": torch.zeros(4, 2), "text": {"states": torch.ones(length, 5)}, "name": "x"}, file
        )
        files[f"{length}.pth"] = file.getvalue()
    assert "not arrays in every sample: 'name'" in init(files)
    [batch] = epoch(tmp_path, batch_size=2).values()
    assert batch["latents"].shape == (2, 4, 2) and batch["text_states"].shape == (2, 3, 5)
    assert np.sort(batch["text_states_padding_mask"].sum(1)).tolist() == [2, 3]


@pytest.mark.parametrize("paths", [["{0..1}.tar"], ["[01].tar"], ["0.tar", "1.tar"]])
def test_a_pattern(init, tmp_path, paths):
    shard = write_shard(tmp_path / "shard.tar", [("a", {"png": IMAGE, "depth.npy": b""})]).read_bytes()
    said = init({f"{number}.tar": shard for number in range(3)}, *paths)
    assert sorted(epoch(tmp_path)) == ["0.tar/a", "1.tar/a"] and "each sample 'depth.npy'." in said


def test_a_class_whose_name_is_not_utf_8(init, tmp_path):
    latin = os.fsdecode(b"caf\xe9")
    init({f"{latin}/a.png": IMAGE, "dog/a.png": IMAGE})
    assert sorted(batch[1].item() for batch in epoch(tmp_path).values()) == [0, 1]
    assert load_config(tmp_path / "config.yaml").dataset("train").sources[0].source.classes[1] == "dog"


def test_live_photos_are_images(init):
    said = init({"IMG_1.JPG": IMAGE, "IMG_1.MOV": VIDEO, "IMG_2.JPG": IMAGE})
    assert "dit.yaml" in said and "does not use IMG_1.MOV." in said


UNUSED = {
    "nothing": (TWO | {"a.txt": "a", "b.txt": "b", ".DS_Store": b""}, []),
    "sidecars": (TWO | {"a.xml": "", "notes.md": ""}, ["a.xml, notes.md."]),
    "a table": (TWO | {"c.png": IMAGE, "metadata.jsonl": ROWS}, ["the columns 'score'.", "c.png."]),
    "a zip": (
        {"d.zip": TWO | {"x.bin": b""}, "metadata.jsonl": ROWS},
        ["the columns 'score'.", "d.zip/x.bin."],
    ),
    "many": (
        {
            f"{split}/a{n}x.{kind}": IMAGE
            for split in ("train", "val")
            for n in range(9)
            for kind in ("png", "xml")
        },
        [
            "9 .xml files such as train/a0x.xml; 9 .png files such as val/a0x.png; "
            "9 .xml files such as val/a0x.xml."
        ],
    ),
}


@pytest.mark.parametrize("layout", UNUSED)
def test_it_names_what_it_does_not_use(init, layout):
    files, expected = UNUSED[layout]
    lines = init(files).splitlines()
    start = "The config does not use "
    assert [line.removeprefix(start) for line in lines if line.startswith(start)] == expected
