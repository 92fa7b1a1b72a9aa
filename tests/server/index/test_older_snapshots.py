"""Snapshots that a live job names after the data has grown, and an index folder that is deleted."""

import shutil
import threading

import pytest

from batchserver.core.errors import ConfigError, SourceChanged
from batchserver.core.records import Needs
from batchserver.core.runtime.activity import activity
from batchserver.index import Index
from batchserver.index.scanning import pool
from batchserver.sources.folders.caption_folder import CaptionFolder
from batchserver.sources.folders.image_folder import ImageFolder
from batchserver.sources.tables.datalist import DataList
from batchserver.sources.tables.jsonl import JsonLines
from support.images import jpeg_bytes
from support.indexing import LINES, Asking, EndlessLines, all_entries, names, write_files
from support.servers import wait_until

IMAGE = jpeg_bytes(16, 16)
ALL = Asking(Needs(optional=("image", "cls", "txt", "json")))


@pytest.fixture
def index(tmp_path):
    return Index(str(tmp_path / "index"))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def image_folder(root, grown=False, **keys):
    write_files(
        root, {"cat/1.jpg": "c", "dog/1.jpg": "d"} | ({"ant/1.jpg": "a", "cat/0.jpg": ""} if grown else {})
    )
    return ImageFolder(root=str(root), **keys)


def caption_folder(root, grown=False, **keys):
    write_files(root, {"b.jpg": IMAGE} | ({"a.jpg": IMAGE, "b.txt": "a late caption"} if grown else {}))
    return CaptionFolder(root=str(root), **keys)


def datalist(root, grown=False, **keys):
    rows, class_names = (
        ("a 0\nb 1\nc 2", "0: 'ant'\n1: 'bee'\n2: 'cat'") if grown else ("b 0\nc 1", "0: 'bee'\n1: 'cat'")
    )
    write_files(root, {"list": rows, "names": class_names, "a": "a", "b": "b", "c": "c"})
    return DataList(root=str(root), list_file=str(root / "list"), names_file=str(root / "names"), **keys)


def jsonl(root, grown=False, **keys):
    files = {"may/a": "[1]\n[2]\n[3]\n", "june/a": "[4]"} if grown else {"may/a": "[1]\n[2]"}
    write_files(root, files)
    return JsonLines(path=[str(root / name) for name in files], **keys)


SOURCES = [image_folder, caption_folder, datalist, jsonl]


def records(source, snapshot):
    return source.read(all_entries(snapshot), ALL.needs())


@pytest.mark.parametrize("make", SOURCES)
def test_an_older_snapshot_keeps_its_records_and_labels_after_the_data_grows(index, root, make):
    source = make(root)
    assert index.stored(source, ALL) is None
    first = index.ensure(source, ALL)
    assert index.stored(source, ALL).classes == first.classes
    expected = records(source, first)

    source = make(root, grown=True)
    assert len(index.ensure(source, ALL)) > len(first)
    found = index.find(source, ALL, first.fingerprint)
    assert (records(source, found), found.classes) == (expected, first.classes)
    assert source.read([], ALL.needs()) == []


def test_classes_do_not_hide_an_older_snapshot(index, root):
    first = index.ensure(image_folder(root), ALL)
    source = image_folder(root, grown=True, classes=["ant", "dog", "cat"])
    assert index.find(source, ALL, first.fingerprint).classes == {"cat": 0, "dog": 1}


def test_a_snapshot_is_not_found_under_other_filters(index, root):
    fingerprint = index.ensure(image_folder(root), ALL).fingerprint
    assert index.find(image_folder(root, exclude="cat/1.jpg"), ALL, fingerprint) is None
    assert index.find(image_folder(root, version="2"), ALL, fingerprint) is None
    assert index.find(image_folder(root), Asking(Needs(("image",))), fingerprint) is None
    for wrong in ("0" * 32, "", "../format", fingerprint.upper()):
        assert index.find(image_folder(root), ALL, wrong) is None


def test_another_sources_snapshot_is_not_found_even_if_its_files_are_there(index, root):
    write_files(root, {"cat/1.jpg": IMAGE, "cat/2.jpg": IMAGE, "train": "cat/1.jpg 0", "val": "cat/2.jpg 0"})
    write_files(root, {"a.jsonl": "[1]", "b.jsonl": "[2]", "other/cat/1.jpg": "x"})
    sources = [
        DataList(root=str(root), list_file=str(root / "train")),
        DataList(root=str(root), list_file=str(root / "val")),
        JsonLines(path=str(root / "a.jsonl")),
        JsonLines(path=str(root / "b.jsonl")),
        ImageFolder(root=str(root), classes=["cat"]),
        ImageFolder(root=str(root / "other")),
        CaptionFolder(root=str(root / "cat")),
    ]
    fingerprints = [index.ensure(source, ALL).fingerprint for source in sources]
    for source, own in zip(sources, fingerprints, strict=True):
        assert [each for each in fingerprints if index.find(source, ALL, each)] == [own]


def test_the_spot_check_tells_apart_one_list_over_different_files(index, root, tmp_path):
    first = index.ensure(datalist(root), ALL)
    # The SHA-256 of [[1,"<SHA-256 of b>"],[1,"<SHA-256 of c>"]]. Servers compare it, so it is frozen.
    assert first.spot_check == "68b69ee25fd51282bb327e7d96e0ebeb"
    assert index.reopen(first.reference).spot_check == first.spot_check

    source = datalist(tmp_path / "elsewhere")
    assert index.ensure(source, ALL).spot_check == first.spot_check
    write_files(tmp_path / "elsewhere", {"c": "x"})
    other = index.ensure(source, ALL)
    assert other.fingerprint == first.fingerprint
    assert other.spot_check not in (first.spot_check, "")

    (tmp_path / "elsewhere/c").unlink()
    assert index.ensure(source, ALL).spot_check == ""


def test_a_deleted_snapshot_is_restored_for_those_who_have_it_open(index, root, tmp_path):
    pin = index.ensure(image_folder(root), ALL).fingerprint
    source = image_folder(root, snapshot=pin)
    snapshot = index.ensure(source, ALL)
    write_files(root, {"ant/1.jpg": "a class that came later"})
    assert snapshot.is_stored()
    # It does not know its source, so it cannot scan a lost table again by itself.
    reopened = index.reopen(snapshot.reference)

    shutil.rmtree(tmp_path / "index")
    assert not snapshot.is_stored()
    with pytest.raises(SourceChanged, match="is missing"):
        names(reopened)
    index.restore(source, ALL, snapshot)
    assert snapshot.is_stored()
    assert names(reopened) == names(index.ensure(source, ALL)) == ["cat/1.jpg", "dog/1.jpg"]

    shutil.rmtree(tmp_path / "index")
    write_files(root, {"dog/2.jpg": "d"})
    with pytest.raises(ConfigError, match="dog no longer gives the same records"):
        index.restore(source, ALL, snapshot)
    assert not snapshot.is_stored()


@pytest.mark.parametrize("processes", [0, 1])
def test_a_scan_shows_activity_within_a_part(index, root, monkeypatch, processes):
    monkeypatch.setattr(pool, "_process_count", lambda scanner, parts: processes)
    write_files(root, {"a": "{}", "a.hold": ""})
    build = threading.Thread(target=index.ensure, args=(EndlessLines(path=str(root / "a")), LINES))
    build.start()
    try:
        seen = set()
        wait_until(lambda: seen.add(activity()) or len(seen) > 5)
    finally:
        (root / "a.hold").unlink()
        build.join()
