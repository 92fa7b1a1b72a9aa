"""`init` gives a config that passes `check`, for every layout."""

import io
import json
import os
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from batchproto import batch_pb2 as pb
from batchserver import LocalLoader
from batchserver.cli.options import open_catalog
from batchserver.config.files import load_config
from batchserver.status.sheets import SHEET_ENCODINGS, cells_of
from support.indexing import png, write_files, write_zip
from support.shards import write_shard
from support.videos import video_bytes

IMAGE = png(16)
EMBEDDED = {"bytes": IMAGE, "path": None}
VIDEO = video_bytes(frames=30)
EMBEDDED_VIDEO = {"bytes": VIDEO, "path": "a.mp4"}
CLIPS = "[2, 3, 17, "


def npy(*shape, dtype="float32"):
    file = io.BytesIO()
    np.save(file, np.ones(shape, dtype))
    return file.getvalue()


def animation():
    file = io.BytesIO()
    first, *others = (Image.new("L", (64, 48), 8 * n) for n in range(24))
    first.save(file, "GIF", save_all=True, append_images=others, duration=60)
    return file.getvalue()


def parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table({name: [value] * 2 for name, value in columns.items()}), file)
    return file.getvalue()


def arrow(**columns):
    table = pa.table({name: [value] * 2 for name, value in columns.items()})
    file = io.BytesIO()
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def images(*names):
    return dict.fromkeys(names, IMAGE)


def videos(*names):
    return dict.fromkeys(names, VIDEO)


def captions(*stems):
    return {f"{stem}.txt": stem for stem in stems}


def edm(*names):
    return {"dataset.json": json.dumps({"labels": [[name, 4] for name in names]})}


# The files, of which a zip or tar is a dict too; then the source's type, its records, and keys of the batch.
LAYOUTS = {
    "flat": (images("a.png", "b.jpg"), "folder", 2, ["images"]),
    "captions": (images("x/a.png", "b.png") | {"x/a.txt": "a", "b.caption": "b"}, "folder", 2, ["captions"]),
    "classes in splits": (images("train/a/0.png", "train/b/0.png", "val/a/0.png"), "folder", 2, ["int64"]),
    "kohya": (
        images("img/3_cat/a.png") | {"img/3_cat/a.txt": "a, b", "model/x.safetensors": b""},
        "folder",
        3,
        ["crop_top_lefts"],
    ),
    "paired": (
        images("images/a.png", "images/b.png", "edges/a.jpg", "edges/b.jpg")
        | {"texts/a.txt": "a", "texts/b.txt": "b"},
        "folder",
        2,
        ["conditioning_pixel_values", "captions"],
    ),
    "dotted": (images("a.png", "a.mask.png", "b.png", "b.mask.png"), "folder", 2, ["conditioning_pixel"]),
    "animations": (dict.fromkeys(("a.gif", "b.gif"), animation()), "folder", 2, [CLIPS]),
    "arrays": ({"a.npy": npy(3), "b.npy": npy(3)}, "folder", 2, ["arrays"]),
    "wrapped zip": ({"d.zip": images("d/a/0.png", "d/b/0.png", "__MACOSX/d/._a")}, "folder", 2, ["int64"]),
    "EDM": (
        {"d.zip": images("00000/a.png", "00000/b.png") | edm("00000/a.png", "00000/b.png")},
        "folder",
        2,
        [],
    ),
    "EDM latents": (
        {"0/a.npy": npy(8, 2, 2), "0/b.npy": npy(8, 2, 2)} | edm("0/a.npy", "0/b.npy"),
        "folder",
        2,
        ["[2, 4, 2, 2]", "[2, 5]"],
    ),
    "imagefolder": (
        images("train/a.png", "test/a.png")
        | {"train/metadata.csv": "file_name,text\na.png,a\na.png,b", "test/metadata.csv": "file_name\na.png"},
        "table",
        2,
        ["captions"],
    ),
    "metadata.parquet": (images("a.png") | {"metadata.parquet": parquet(file_name="a.png")}, "table", 2, []),
    "named labels": (
        images("pics/a.png", "pics/b.png") | {"train.csv": "label;filename\nno;a.png\n010;b.png\n"},
        "table",
        2,
        ["int64"],
    ),
    "ControlNet's JSON": (
        images("s/a.png", "t/a.png")
        | {"prompt.json": '{"source": "s/a.png", "target": "t/a.png", "prompt": "x"}\n' * 2},
        "table",
        2,
        ["conditioning_pixel_values", "captions"],
    ),
    "Parquet": (
        {
            f"data/{split}-00000-of-00001.parquet": parquet(image=EMBEDDED, label=1)
            for split in ("train", "test")
        },
        "parquet",
        2,
        ["int64"],
    ),
    "editing": (
        {"a.parquet": parquet(input_image=EMBEDDED, edited_image=EMBEDDED, edit_prompt="x")},
        "parquet",
        2,
        ["original_pixel_values", "captions"],
    ),
    "Arrow": ({"data-00000-of-00001.arrow": arrow(img=EMBEDDED, prompt="x")}, "arrow", 2, ["captions"]),
    "shards": (
        {f"{name}.tar": {"jpg": IMAGE, "txt": b"x"} for name in ("train-0", "train-1", "val-0")},
        "webdataset",
        4,
        ["captions"],
    ),
    "token shards": ({"0.tar": {"token.npy": npy(4, dtype="int64"), "txt": b"x"}}, "webdataset", 2, []),
    "list": (
        images("pics/a/0.png", "pics/b/0.png") | {"train.txt": "a/0.png 1\nb/0.png 0\n"},
        "datalist",
        2,
        [],
    ),
    "tokens": ({"t.jsonl": '{"class_id": 1, "tokens": [1, 2]}\n' * 2}, "jsonl", 2, []),
    "captioned classes": (
        images("a/0.png", "b/0.png") | captions("a/0", "b/0"),
        "folder",
        2,
        ["captions", "labels"],
    ),
    "captions and labels": (
        images("a.png", "b.png") | {"metadata.csv": "file_name,text,label\na.png,a,cat\nb.png,b,\n"},
        "table",
        2,
        ["captions", "labels"],
    ),
    "labelled shards": (
        {"0.tar": {"jpg": IMAGE, "txt": b"x", "cls": b"3"}},
        "webdataset",
        2,
        ["captions", "labels"],
    ),
    "labels in words": (
        {"a.parquet": parquet(image=EMBEDDED, text="x", label="cat")},
        "parquet",
        2,
        ["captions"],
    ),
    "only labels in words": ({"a.parquet": parquet(image=EMBEDDED, label="cat")}, "parquet", 2, ["images"]),
    "YOLO's boxes": (
        images("images/a.png", "images/b.png") | {"labels/a.txt": "0 .5 .5 .1 .1", "labels/b.txt": ""},
        "folder",
        2,
        ["images"],
    ),
    "videos": (videos("a.mp4", "b.MOV") | captions("a", "b"), "folder", 2, [CLIPS, "captions"]),
    "short videos": (dict.fromkeys(["a.mp4", "b.mp4"], video_bytes(frames=12)), "folder", 2, ["[2, 3, 5, "]),
    "classes of videos": (videos("run/0.mp4", "walk/0.mp4"), "folder", 2, [CLIPS, "labels"]),
    "videos and images": (
        videos("videos/a.mp4") | images(*(f"images/{n}.png" for n in range(9))),
        "folder",
        10,
        [],
    ),
    "control videos": (
        videos("videos/a.mp4", "videos/b.mp4", "pose/a.mp4", "pose/b.mp4"),
        "folder",
        2,
        [CLIPS, "control_pixel_values"],
    ),
    "a table of videos": (
        videos("a.mp4", "b.mp4") | {"t.csv": "video_path,control_path,caption\n" + "a.mp4,b.mp4,x\n" * 2},
        "table",
        2,
        [CLIPS, "control_pixel_values", "captions"],
    ),
    "a table of both": (
        videos("a.mp4") | images("b.png") | {"metadata.csv": "file_name\na.mp4\nb.png\nb.png\n"},
        "table",
        3,
        [],
    ),
    "a list of videos": (
        videos("a.mp4", "b.mp4") | {"train.txt": "a.mp4 1\nb.mp4 0\n"},
        "datalist",
        2,
        [CLIPS, "labels"],
    ),
    "shards of videos": ({"0.tar": {"mp4": VIDEO, "txt": b"x"}}, "webdataset", 2, [CLIPS, "captions"]),
    "shards of both": ({"0.tar": {"jpg": IMAGE}, "1.tar": {"mp4": VIDEO}}, "webdataset", 4, []),
    "Parquet of videos": (
        {"a.parquet": parquet(video_clip=EMBEDDED_VIDEO, text="x")},
        "parquet",
        2,
        [CLIPS, "captions"],
    ),
}


def write(root, files):
    root.mkdir()
    for name, content in files.items():
        if name.endswith(".zip"):
            write_zip(root / name, content)
        elif name.endswith(".tar"):
            write_shard(root / name, [("a", content), ("b", content)])
        else:
            write_files(root, {name: content})
    return root


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_config_passes_check(command, tmp_path, layout):
    files, source_type, count, shown = LAYOUTS[layout]
    config = tmp_path / "config.yaml"
    status, said = command("init", write(tmp_path / "data", files), "--output", config)
    assert status == 0 and said.startswith("Found ") and "RemoteLoader(" in said, said
    assert f"type: {source_type}\n" in config.read_text()

    index_dir = f"server.index_dir={tmp_path / 'index'}"
    status, report = command("check", "--config", config, "--batch-size", 2, index_dir)
    assert status == 0 and f"train: {count} records" in report, report
    assert [text for text in shown if text not in report] == [], report


# The files, then `root` and `paired` from the data's folder.
PAIRS_AND_SPLITS = {
    "an ending": ("images/a masks/a_mask", "/images", {"masks": "/masks/*_mask"}),
    "side by side": ("a a_mask b_1 b_1_mask", "", {"mask": "/*_mask"}),
    "numbered copies": ("a a_1 b b_1", "", {}),
    "splits inside": (
        "images/train/a images/val/b masks/train/a masks/val/b",
        "/images/train",
        {"masks": "/masks/train"},
    ),
    "splits in the names": ("test/b train/a train_masks/a", "/train", {"train_masks": "/train_masks"}),
    "known by the second": ("depth/a rgb/a", "/rgb", {"depth": "/depth"}),
    "few masks": ("images/a images/b images/c masks/a", "/images", {"masks": "/masks"}),
    "splits with a year": ("train2017/a val2017/b", "/train2017", {}),
    "a third split": ("extra/a test/b train/c", "/train", {}),
    "classes like splits": ("bullet_train/a cat/a dog/a test_tube/a", "", {}),
    "classes like masks": ("with_mask/a without_mask/a", "", {}),
}


@pytest.mark.parametrize("layout", PAIRS_AND_SPLITS)
def test_pairs_and_splits_are_no_classes(command, tmp_path, layout):
    stems, root, paired = PAIRS_AND_SPLITS[layout]
    data = write(tmp_path / "data", images(*(f"{stem}.png" for stem in stems.split())))
    command("init", data, "--output", tmp_path / "config.yaml")
    [configured] = load_config(tmp_path / "config.yaml").dataset("train").sources
    assert configured.source.root == f"{data}{root}"
    assert configured.source.paired == {field: f"{data}{folder}" for field, folder in paired.items()}


def test_two_classes_that_may_be_pairs(command, tmp_path):
    _, said = command("init", write(tmp_path / "data", images("low/1.png", "high/1.png")))
    assert "high and low hold files of the same names" in said


@pytest.mark.parametrize(
    ("container", "dtype"), [("folder", "uint8"), ("parquet", "uint8"), ("folder", "uint16")]
)
def test_a_mask_keeps_its_labels(command, tmp_path, container, dtype):
    mask = Image.fromarray(np.tile(np.array([1, 7], dtype), (16, 8)))
    if dtype == "uint8":
        mask.putpalette(bytes(range(24)))
    file = io.BytesIO()
    mask.save(file, "PNG")
    files = {
        "folder": {"a.png": IMAGE, "a_mask.png": file.getvalue()},
        "parquet": {"a.parquet": parquet(label={"bytes": file.getvalue(), "path": None}, photo=EMBEDDED)},
    }
    config = tmp_path / "config.yaml"
    command("init", write(tmp_path / "data", files[container]), "--output", config)
    config.write_text(f"{config.read_text()}\nserver: {{index_dir: {tmp_path / 'index'}}}")
    with LocalLoader(config, batch_size=1) as loader:
        assert next(iter(loader))["masks"].unique().tolist() == [1, 7]


CAT = json.dumps({"negative_prompt": "blur", "text": "a sign", "caption_model": "x", "caption": "a cat"})
JSON_CAPTIONS = {
    "beside an image": {"a.png": IMAGE, "a.json": CAT},
    "beside a video": {"a.mp4": VIDEO, "a.json": CAT},
    "in a shard": {"0.tar": {"png": IMAGE, "json": CAT.encode()}},
    "in a folder of captions": {"images/a.png": IMAGE, "captions/a.json": CAT},
    "in another folder": {"images/a.png": IMAGE, "meta/a.json": CAT},
    "in a nested list": {"a.png": IMAGE, "a.json": json.dumps({"info": {"captions": ["a cat"]}})},
    "after a text file": {"a.png": IMAGE, "a.txt": "a cat", "a.json": json.dumps({"caption": "a dog"})},
}


@pytest.mark.parametrize("layout", JSON_CAPTIONS)
def test_captions_in_json(command, tmp_path, layout):
    config = tmp_path / "config.yaml"
    command("init", write(tmp_path / "data", JSON_CAPTIONS[layout]), "--output", config)
    config.write_text(f"{config.read_text()}\nserver: {{index_dir: {tmp_path / 'index'}}}")
    with closing(open_catalog(load_config(config), ["train"])) as catalog:
        dataset = catalog.find("train")
        built = dataset.build(dataset.fetch_records("", [0]))
        buffers = built.encode(pb.BatchRequest(encodings=SHEET_ENCODINGS))
        [cell] = cells_of(built.header, buffers, dataset.config.pipeline)
    assert cell.caption == "a cat"


@pytest.mark.parametrize("document", ['{"context": "x", "caption": 3}', "{", "[]"])
def test_other_json_is_no_caption(command, tmp_path, document):
    status, said = command("init", write(tmp_path / "data", {"a.png": IMAGE, "a.json": document}))
    assert status == 0 and "dit.yaml" in said


def test_boxes_are_no_captions(command, tmp_path):
    files = images("a.png", "b.png") | {"a.txt": "0 0.5 0.5 0.2 1e-2\r\n12 0.1 0.2 0.1 0.1\r\n", "b.txt": ""}
    _, said = command("init", write(tmp_path / "data", files))
    assert "hold boxes" in said and "text: txt" not in said


def test_the_folders_of_a_camera_are_no_classes(command, tmp_path):
    status, said = command(
        "init", write(tmp_path / "data", images("DCIM/100APPLE/a.png", "DCIM/101APPLE/b.png"))
    )
    assert status == 0 and "classes" not in said and "integer: cls" not in said


def test_the_url_tables_of_img2dataset_are_passed_over_silently(command, tmp_path):
    files = images("00000/0.jpg") | captions("00000/0")
    files |= {"00000.parquet": parquet(url="http://example.invalid/0.jpg"), "00000_stats.json": "{}"}
    status, said = command("init", write(tmp_path / "data", files))
    assert status == 0 and "text: txt" in said and "URLs" not in said


def test_numbered_folders_of_captioned_images_are_no_classes(command, tmp_path):
    _, said = command(
        "init", write(tmp_path / "data", images("00/a.png", "01/b.png") | captions("00/a", "01/b"))
    )
    assert "captions" in said and "labels" not in said


def test_only_the_start_of_a_shard_is_read_however_large_it_is(command, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    shard = write_shard(tmp_path / "data/0.tar", [(str(n), {"jpg": IMAGE}) for n in range(1000)])
    os.truncate(shard, 2 << 30)
    headers_read = []
    monkeypatch.setattr(
        "batchserver.sources.webdataset.scanning.note_activity", lambda: headers_read.append(1)
    )
    status, said = command("init", tmp_path / "data")
    assert status == 0 and "Found tar shards" in said and 0 < len(headers_read) < 200, said


def test_names_stay_text(command, tmp_path):
    classes = ["no", "010", "1e3", "${HOME}", "$${x}", 'a: "b" #c', "new\nline: x", "été\u2028", "- [x]"]
    root = write(tmp_path / "a\nb: ${c} #", images(*(f"{name}/0.png" for name in classes)))
    config = tmp_path / "it's $(x).yaml"
    _, said = command("init", root, "--output", config)
    [configured] = load_config(config).dataset("train").sources
    assert configured.source.root == str(root)
    assert configured.source.classes == tuple(sorted(classes))
    assert "it'\"'\"'s $(x).yaml'" in said


def test_repeats_are_no_duplicates(command, tmp_path):
    config = tmp_path / "config.yaml"
    command("init", write(tmp_path / "data", LAYOUTS["kohya"][0]), "--output", config)
    index_dir = f"server.index_dir={tmp_path / 'index'}"
    status, report = command("check", "--config", config, "--all", "--workers", 1, index_dir)
    assert status == 0 and "3 records" in report and "same bytes" not in report, report


def test_numbered_classes_go_by_their_numbers(command, tmp_path):
    _, said = command("init", write(tmp_path / "data", images("2/a.png", "10/a.png", "1/a.png")))
    assert 'classes: ["1", "2", "10"]' in said


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "recognised no data in"),
        ({"notes.txt": "hello", "a.bin": b"\0"}, "Its files are such as a.bin, notes.txt"),
        ({"t.csv": "url,text\nhttps://example.org/a.png,x\n"}, "holds URLs"),
        ({"t.csv": "file_name\ngone.png\n"}, "'gone.png', are not in its folder"),
        ({"a.mp4": b""}, "found videos, but none of the first can be used"),
    ],
)
def test_it_says_when_it_has_no_config_to_give(command, tmp_path, files, message):
    status, said = command("init", write(tmp_path / "data", files), "--output", tmp_path / "config.yaml")
    assert status == 1 and message in said and not (tmp_path / "config.yaml").exists(), said


def test_it_overwrites_nothing(command, tmp_path):
    root = write(tmp_path / "data", images("a.png"))
    status, said = command("init", root, "--output", root / "a.png")
    assert status == 1 and "already exists" in said and (root / "a.png").read_bytes() == IMAGE


SOME_LACKING = {
    "captions": (images("a.png", "b.png") | captions("a"), 2),
    "cells": (
        images("a.png", "b.png")
        | {"metadata.jsonl": '{"file_name": "a.png", "text": "a"}\n{"file_name": "b.png"}'},
        2,
    ),
    "masks": (images("images/a.png", "images/b.png", "images/c.png", "masks/a.png"), 1),
}


@pytest.mark.parametrize("layout", SOME_LACKING)
def test_samples_without_a_caption_or_a_mask_are_allowed_for(command, tmp_path, layout):
    files, count = SOME_LACKING[layout]
    config = tmp_path / "config.yaml"
    _, said = command("init", write(tmp_path / "data", files), "--output", config)
    assert "samples have no" in said
    status, report = command(
        "check", "--config", config, "--batch-size", 1, f"server.index_dir={tmp_path}/index"
    )
    assert status == 0 and f"train: {count} records" in report, report
