import io
import os
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

from batchserver.core.errors import ConfigError, SourceChanged
from batchserver.core.records import Needs
from batchserver.formats.images.headers import probe_image
from batchserver.index import Index
from batchserver.sources.files import walking as folders
from batchserver.sources.folders.image_folder import ImageFolder
from support.images import encoded, jpeg_bytes, photo, write_image_folder
from support.indexing import Asking, BySize, names, read_all

IMAGES = Asking(Needs(("image", "cls")))


def put(root, *files):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(name))
    return ImageFolder(root=str(root), captions_from="names")


def test_order_and_labels_are_torchvisions(tmp_path):
    from torchvision.datasets import ImageFolder as Reference

    root = tmp_path / "data"
    put(tmp_path / "elsewhere", "x.png")
    source = put(
        root,
        *(
            "b/10.jpg",
            "b/9.JPEG",
            "b/Z.webp",
            "b/é.bmp",
            "b/.hidden.png",
            "b/notes.txt",
            "B/1.tif",
            "loose.jpg",
        ),
        *("a/z.jpg", "a/s/1.ppm", "a/s/t/1.pgm", "a/s-1/1.tiff", "a/s 1/1.jpg", "a/s0/1.jpg", "a-b/1.jpg"),
    )
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (root / "a/link").symlink_to(tmp_path / "elsewhere")
    (root / "b/link.jpg").symlink_to(root / "a/z.jpg")
    (root / "b/empty.jpg").touch()
    (root / "aa").mkdir()
    reference = Reference(root, allow_empty=True)

    snapshot, records = read_all(source, tmp_path / "index", "image", "cls", "txt")

    assert [(str(root / r.name), int(r.fields["cls"])) for r in records] == reference.samples
    for record, (path, label) in zip(records, reference.samples, strict=True):
        assert record.fields["image"] == (root / path).read_bytes()
        assert record.fields["txt"].decode() == reference.classes[label]
        assert record.metadata == {"key": record.name}
    assert sorted(snapshot.left_out.values()) == [(1, ["aa"]), (1, ["b/notes.txt"]), (1, ["loose.jpg"])]


def test_loops_broken_links_pipes_and_huge_files_are_counted(tmp_path):
    source = put(tmp_path / "data", "a/s/1.jpg", "a/huge.jpg")
    folder = tmp_path / "data/a"
    (folder / "s/up").symlink_to(folder)
    (folder / "top").symlink_to(folder.parent)
    (folder / "gone.jpg").symlink_to("nowhere")
    (folder / "self.jpg").symlink_to("self.jpg")
    os.mkfifo(folder / "pipe.jpg")
    os.truncate(folder / "huge.jpg", 2**30 + 1)
    snapshot, records = read_all(source, tmp_path / "index", "cls")
    assert [(r.name, r.fields) for r in records] == [("a/s/1.jpg", {"cls": b"0"})]
    assert {reason: sorted(culprits) for reason, (_, culprits) in snapshot.left_out.items()} == {
        "it is a link back to a folder above it": ["a/s/up", "a/top"],
        "it is a broken link": ["a/gone.jpg", "a/self.jpg"],
        "it is not a regular file": ["a/pipe.jpg"],
        "it is over 1 GiB": ["a/huge.jpg"],
    }


def test_a_name_that_is_not_utf8_is_read_and_can_be_sent(tmp_path):
    _, [record] = read_all(put(tmp_path / "data", "a/caf\udce9.jpg"), tmp_path / "index", "image")
    assert (record.name, record.fields["image"]) == ("a/caf\\xe9.jpg", b"a/caf\xe9.jpg")


def test_a_restart_on_a_large_folder_lists_only_the_root_and_looks_at_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr("batchserver.index.presence.MAX_FILES_CHECKED_AT_STARTUP", 2)
    source, index = (
        put(tmp_path / "data", "a/1.jpg", "a/s/t/1.jpg", "b/1.jpg"),
        Index(str(tmp_path / "index")),
    )
    index.ensure(source, IMAGES)
    calls = []
    for function in (os.stat, os.scandir):

        def watched(path, *, function=function, **options):
            calls.append((function.__name__, str(path)))
            return function(path, **options)

        monkeypatch.setattr(os, function.__name__, watched)
    index.ensure(source, IMAGES)
    assert [path for name, path in calls if name == "scandir"] == [source.root]
    assert not [path for _, path in calls if path.endswith(".jpg")]


def test_changes_at_any_depth_are_noticed_even_with_restored_times(tmp_path):
    root, index = tmp_path / "data", Index(str(tmp_path / "index"))
    source = put(root, "b/s/t/1.jpg")
    index.ensure(source, IMAGES)
    before = (root / "b/s/t").stat()
    put(root, "b/s/t/2.jpg")
    os.utime(root / "b/s/t", ns=(before.st_atime_ns, before.st_mtime_ns))
    second = index.ensure(source, IMAGES)
    assert names(second) == ["b/s/t/1.jpg", "b/s/t/2.jpg"]

    (root / "a").mkdir()
    third = index.ensure(source, IMAGES)
    assert source.read(third.entries([0]), IMAGES.needs())[0].fields["cls"] == b"1"
    assert third.fingerprint != second.fingerprint


def test_a_coarse_clock_is_waited_out(tmp_path, monkeypatch):
    status = os.stat_result((0,) * 10, {"st_mtime_ns": 100 * 10**9, "st_ctime_ns": 100 * 10**9})
    pauses = []
    with monkeypatch.context() as patch:
        patch.setattr(folders.time, "time_ns", lambda: int(100.5e9))
        patch.setattr(folders.time, "sleep", pauses.append)
        patch.setattr(folders.os, "stat", lambda path: status)
        folders.settled_times("folder")
    assert pauses == [1.5]


def test_an_image_overwritten_in_place_is_refused_until_the_next_start(tmp_path):
    source, index = put(tmp_path / "data", "a/1.jpg"), Index(str(tmp_path / "index"))
    old = index.ensure(source, IMAGES)
    (tmp_path / "data/a/1.jpg").write_bytes(b"new")
    with pytest.raises(SourceChanged, match=r"a/1\.jpg has 3 bytes.*--force"):
        source.read(old.entries([0]), IMAGES.needs())
    assert index.verify(source, IMAGES) == ["a/1.jpg: has changed"]

    new = index.ensure(source, IMAGES)
    assert source.read(new.entries([0]), IMAGES.needs())[0].fields["image"] == b"new"
    assert index.load(old.fingerprint).entries([0])[0].locator == len("a/1.jpg")


def test_buckets_by_size_leave_out_what_has_none(tmp_path):
    root = write_image_folder(tmp_path / "data", ["a"], 2, (32, 16))
    (root / "a/tall.jpg").write_bytes(jpeg_bytes(16, 32))
    (root / "a/page.jpg").write_text("<html>")
    selector = BySize(Needs(("image",), image_size=True))
    snapshot = Index(str(tmp_path / "index")).ensure(ImageFolder(root=str(root)), selector)
    assert (snapshot.buckets, snapshot.bucket_sizes) == ([(16, 32), (32, 16)], [1, 2])
    assert snapshot.left_out == {"its image size cannot be read": (1, ["a/page.jpg"])}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TGA"])
def test_headers_give_the_size_whatever_pillows_limit(format, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(photo(30, 20), format, exif=exif)
    if format != "WEBP":  # its plugin applies the limit itself
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    turned = format in ("JPEG", "PNG", "WEBP")
    assert probe_image(io.BytesIO(data)) == {"width": 30, "height": 20, "turned": turned}
    assert probe_image(io.BytesIO(data[:9])) is None


def test_a_root_that_is_omitted_missing_or_empty_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match=r"source\.root: is required"):
        ImageFolder.parse({}, "source")
    with pytest.raises(ConfigError, match="datalist"):
        ImageFolder.parse({"root": "s3://bucket/images"}, "source")
    root = tmp_path / "data"
    for message, folder in (
        ("there is no folder", root),
        ("no class folders", root / "a"),
        ("no records", root),
    ):
        with pytest.raises(ConfigError, match=message):
            read_all(ImageFolder(root=str(root)), tmp_path / "index")
        folder.mkdir(exist_ok=True)


def test_sample_images_are_announced_repeatable_and_learnable(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source = pickle.loads(pickle.dumps(ImageFolder(root="")))
    assert "IMAGENET_ROOT" in source.notice()
    assert ImageFolder(root="/data").notice() is None
    _, records = read_all(source, tmp_path / "index", "image", "cls")
    shutil.rmtree(tmp_path / "cache")
    assert read_all(ImageFolder(root=None), tmp_path / "index", "image", "cls")[1] == records

    images = [Image.open(io.BytesIO(record.fields["image"])) for record in records]
    assert len({image.size for image in images}) > 200
    colours = np.array([image.getpixel((image.width // 2, image.height // 2)) for image in images])
    centres = colours.reshape(8, 32, 3).mean(axis=1)
    nearest = np.linalg.norm(colours[:, None] - centres, axis=2).argmin(axis=1)
    assert (nearest == [int(record.fields["cls"]) for record in records]).mean() > 0.95
