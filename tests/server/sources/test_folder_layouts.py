"""What `folder` and `image_folder` take for samples: masks, stray files, captions, and their limits."""

import json
import os
import re
import tracemalloc

import pytest
import yaml

from batchserver.core.errors import ConfigError
from batchserver.core.records import Needs
from batchserver.core.text import CAPTION_TOO_LARGE, MAX_CAPTION_BYTES
from batchserver.formats.images.pillow import RASTER_FORMATS
from batchserver.index import Index
from batchserver.index.losses import lost_records
from batchserver.sources.folders.folder import Folder
from batchserver.sources.folders.folder.locators import MAX_JSON_BYTES
from batchserver.sources.folders.image_folder import ImageFolder
from support.indexing import Asking, labels, names, png, served, write_files, write_zip

IMAGES = Asking(Needs(("image",)))
CAPTIONED = Asking(Needs(("image", "txt")))
LABELLED = Asking(Needs(("image", "cls")))

both_sources = pytest.mark.parametrize("kind", [Folder, ImageFolder])


@pytest.fixture
def index(tmp_path):
    return Index(str(tmp_path / "index"))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def source_of(kind, root, files=(), **keys):
    files = files if isinstance(files, dict) else dict.fromkeys(files, png(1))
    return kind.parse({"root": str(write_files(root, files)), **keys}, "source")


def lost(source, snapshot):
    return sorted(name for _, culprits in lost_records(source, snapshot).values() for name in culprits)


def captions(source, tmp_path, selector=CAPTIONED):
    return [record.fields.get("txt") for record in served(source, selector, tmp_path / "index")[1]]


@pytest.mark.parametrize(
    ("kind", "files", "photos"),
    [
        (Folder, ["x.png", "x_mask.png", "y.png", "y.mask.png"], ["x", "y"]),
        (Folder, ["images/x.jpg", "masks/x.png"], ["x"]),
        (Folder, ["x.jpg", "masks/x.png"], ["x"]),
        (Folder, ["all/img/x.jpg", "all/depth/x_depth.png"], ["x"]),
        (ImageFolder, ["images/x.jpg", "masks/x.png"], ["x"]),
        (ImageFolder, ["benign/x.png", "benign/x_mask.png"], ["benign/x"]),
    ],
)
def test_masks_are_refused_with_the_source_that_pairs_them(index, root, kind, files, photos):
    with pytest.raises(ConfigError, match="would be served as images of their own") as refusal:
        index.ensure(source_of(kind, root, files), IMAGES)
    keys = yaml.safe_load(re.search(r"source: (\{.*\}\})", str(refusal.value))[1])
    assert keys.pop("type") == "folder"
    assert names(index.ensure(Folder.parse(keys, "source"), IMAGES)) == photos
    assert len(index.ensure(source_of(kind, root, paired={}), IMAGES)) == len(files)


def test_masks_in_a_zip_are_refused(index, tmp_path):
    archive = write_zip(tmp_path / "a.zip", {"images/x.png": png(1), "masks/x.png": png(1)})
    with pytest.raises(ConfigError, match=r"a\.zip/masks"):
        index.ensure(Folder(root=str(archive)), IMAGES)


@both_sources
@pytest.mark.parametrize(
    "files",
    [
        ["cat/1.png", "dog/1.png"],
        ["mask/1.png", "plain/1.png"],
        ["a/face.png", "a/face_mask.png", "a/hat.png", "a/ski_mask.png", "b/1.png"],
    ],
)
def test_photos_with_names_like_masks_are_served(index, root, kind, files):
    assert len(index.ensure(source_of(kind, root, files), LABELLED)) == len(files)


def test_images_that_share_a_stem(index, root):
    with pytest.raises(ConfigError, match=r"`fields: \{image: tif\}`"):
        index.ensure(source_of(Folder, root, ["x.tif", "x.png"]), IMAGES)
    assert not index.ensure(source_of(Folder, root, fields={"image": "tif"}), IMAGES).left_out
    source = source_of(Folder, root, ["y.png", "z.png"])
    assert lost(source, index.ensure(source, IMAGES)) == ["x.tif"]


def test_a_folder_is_not_paired_with_itself(index, root):
    source = source_of(Folder, root, ["x.png", "x-seg.png"], paired={"mask": f"{root}/."})
    with pytest.raises(ConfigError, match=r"is `root` itself.*/\*-seg"):
        index.ensure(source, Asking(Needs(("image", "mask"))))


@both_sources
def test_stray_files_are_no_loss_but_unread_images_are(index, root, kind):
    strays = ["README.md", "LICENSE", "train.py", "valprep.sh", "all.tar", ".DS_Store", "a/notes.txt"]
    strays += ["a/1_1024x1024_flux.npz", "a/1_te_outputs.npz", "a/1.npz", "a/1.dng", "a/2.png.part", "a/log"]
    hidden = dict.fromkeys([".cache/1.png", "a/.thumbs/1.png", "_temporary/1.png"], png(1))
    files = dict.fromkeys(strays, "text") | hidden | {"a/1.png": png(1), "a/1.txt": "a cat"}
    source = source_of(kind, root, files)
    for selector in (IMAGES, CAPTIONED, LABELLED):
        snapshot = index.ensure(source, selector)
        assert (len(snapshot), lost(source, snapshot), snapshot.warnings) == (1, [], [])
    assert list(labels(source, snapshot).values()) == [0]

    write_files(root, {"a/3.psd": "", "a/4.jpg_large": png(1), "a/5": png(1)})
    assert [name[:3] for name in lost(source, index.ensure(source, IMAGES))] == ["a/3", "a/4", "a/5"]


@both_sources
def test_every_format_that_is_decoded_is_listed(index, root, kind):
    extensions = [{"JPEG2000": "jp2"}.get(name, name) for name in RASTER_FORMATS]
    source = source_of(kind, root, [f"a/{each}.{each}" for each in extensions])
    assert len(index.ensure(source, IMAGES)) == len(extensions)


def test_extensions_choose_the_images(index, root):
    assert len(index.ensure(source_of(ImageFolder, root, ["a/1.png", "a/2.gif"]), IMAGES)) == 2
    source = source_of(ImageFolder, root, extensions=["PNG"])
    snapshot = index.ensure(source, IMAGES)
    assert (names(snapshot), lost(source, snapshot)) == (["a/1.png"], [])


def test_an_image_folder_takes_names_for_captions_only_on_request(tmp_path, root):
    source = source_of(ImageFolder, root, ["batch/1.png", "batch/2.png", "batch/3.png"])
    with pytest.raises(ConfigError, match="`captions_from: names`"):
        captions(source, tmp_path)
    write_files(root, {"batch/1.txt": "a cat\r\n", "batch/2.caption": "a dog".encode("utf-16")})
    assert captions(source, tmp_path) == [b"a cat", b"a dog"]
    assert captions(source, tmp_path, Asking(Needs(("image",), ("txt",)))) == [b"a cat", b"a dog", None]
    (root / "batch/1.txt").write_text("an edited cat")
    assert captions(source, tmp_path)[0] == b"an edited cat"
    assert captions(source_of(ImageFolder, root, captions_from="names"), tmp_path) == [b"batch"] * 3


def test_kohyas_folders(index, tmp_path, root):
    files = dict.fromkeys(
        ["2_sks dog/a.png", "1_x/b.png", "1_x/old/c.png", "rejected/d.png", "e.png"], png(1)
    )
    source = source_of(Folder, root, files | {"1_x/b.txt": "b"}, repeats="kohya", captions_from="names")
    assert captions(source, tmp_path) == [b"b", b"sks dog", b"sks dog"]
    assert lost(source, index.ensure(source, CAPTIONED)) == []


@both_sources
@pytest.mark.parametrize(
    "table", ["label\ncat/1.png,cat\n", "label\ndog/1.png,1\n", "author\ncat/1.png,me\n"]
)
def test_a_table_is_refused_only_if_it_gives_other_labels(index, root, kind, table):
    source = source_of(kind, root, ["cat/1.png", "dog/1.png"])
    write_files(root, {"metadata.csv": f"file_name,{table}"})
    index.ensure(source, LABELLED)
    write_files(root, {"metadata.jsonl": '{"file_name": "cat/1.png", "label": 1}\n'})
    with pytest.raises(ConfigError, match=r"gives 'cat/1\.png' the label '1'.*type: table"):
        index.ensure(source, LABELLED)
    index.ensure(source, IMAGES)


@both_sources
def test_a_huge_caption_is_left_out_unread(index, root, kind):
    source = source_of(kind, root, {"a/1.png": png(1), "a/1.txt": "a", "a/2.png": png(1), "a/2.txt": "b"})
    os.truncate(root / "a/2.txt", MAX_CAPTION_BYTES + 1)
    snapshot = index.ensure(source, CAPTIONED)
    assert (len(snapshot), snapshot.left_out[CAPTION_TOO_LARGE][0]) == (1, 1)
    assert len(index.ensure(source, IMAGES)) == 2


def test_json_sidecars_are_not_all_held_at_once(index, root):
    document = json.dumps({"a": 1, "text": "x" * 100_000})
    files = {
        f"{n}.{kind}": content for n in range(400) for kind, content in (("png", ""), ("json", document))
    }
    source = source_of(Folder, root, files, where="a == 1")
    os.truncate(root / "0.json", MAX_JSON_BYTES + 1)
    tracemalloc.start()
    try:
        snapshot = index.ensure(source, IMAGES)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(snapshot), lost(source, snapshot)) == (399, ["0"])
    assert peak < 200 * len(document)


@pytest.mark.parametrize(
    ("needs", "lost_names"),
    [
        (Needs(("image",)), []),
        (Needs(("image", "txt")), []),
        (Needs(("image",), optional=("video",)), ["clip"]),
        (Needs(("npy",)), ["clip"]),
    ],
)
def test_a_video_among_photos_is_no_loss_if_the_pipeline_reads_only_images(root, index, needs, lost_names):
    source = source_of(Folder, root, {"a.png": png(1), "a.txt": "a", "a.npy": b"1", "clip.mp4": b"video"})
    snapshot = index.ensure(source, Asking(needs))
    assert len(snapshot) == 1
    assert lost(source, snapshot) == lost_names
