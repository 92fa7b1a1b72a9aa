"""Indexes that the first release's own code built, of data that it misread and of data that it did not."""

import io
import json
import shutil
import subprocess
import sys
import tarfile

import pytest
from PIL import Image

from batchserver.core.errors import ReadError
from batchserver.core.records import Needs
from batchserver.core.settings import import_object
from batchserver.index import Index
from batchserver.sources import SOURCE_TYPES
from batchserver.storage.local import LocalStore
from released import processes
from support.images import jpeg_bytes
from support.indexing import Asking, all_entries, doubts, labels, names, write_files

IMAGE = jpeg_bytes(16, 16)
FIELDS = ("image", "cls", "txt")
CLEAN = {"cat/1.jpg": IMAGE, "dog/1.jpg": IMAGE}
LIST = {"type": "datalist", "list_file": "list", "names_file": "names"}
SHARD = {"type": "webdataset", "shards": "s.tar"}


def turned_tiff():
    exif = Image.Exif()
    exif[0x0112] = 6
    file = io.BytesIO()
    Image.new("RGB", (32, 16)).save(file, "TIFF", exif=exif)
    return file.getvalue()


def tar_of(*names):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name in names:
            tar.addfile(tarfile.TarInfo(name))
    return file.getvalue()


# The source's keys, and its files. Each is used by one test alone.
CASES = {
    "clean": (
        {"type": "image_folder"},
        CLEAN | {"lost+found/note": "", "cat/.DS_Store": "", "cat/1.xml": ""},
    ),
    "junk_class": ({"type": "image_folder"}, CLEAN | {".ipynb_checkpoints/1.jpg": IMAGE}),
    "empty_junk_class": ({"type": "image_folder"}, CLEAN | {"__MACOSX/note": ""}),
    "junk_file": ({"type": "image_folder"}, CLEAN | {"dog/._1.jpg": "\0"}),
    "listed_junk": (LIST, {"list": "1.jpg 0\n._1.jpg 0", "names": "0: 'a'", "1.jpg": IMAGE, "._1.jpg": ""}),
    "escaped_name": (LIST, {"list": "1.jpg 0", "names": r"0: 'potter\'s'", "1.jpg": IMAGE}),
    "turned": ({"type": "image_folder"}, CLEAN | {"cat/scan.tif": turned_tiff()}),
    "unsorted_tar": (SHARD, {"s.tar": tar_of("a.txt", "b.txt", "a.cls", "b.cls")}),
    "junk_member": (SHARD, {"s.tar": tar_of("a.txt", ".ipynb_checkpoints/a.txt")}),
    "growing": ({"type": "image_folder"}, CLEAN | {"dog/._1.jpg": "\0", "__MACOSX/1.jpg": ""}),
    "read_only": ({"type": "image_folder"}, CLEAN | {"dog/._1.jpg": "\0"}),
    "numbered": ({"type": "image_folder"}, {"0/1.jpg": IMAGE, "10/1.jpg": IMAGE, "2/1.jpg": IMAGE}),
    "captions": (
        {"type": "caption_folder"},
        {"a.jpg": IMAGE, "a.txt": "a\n", "b.jpg": IMAGE, "b.caption": "b"},
    ),
}

BUILD = """
import json, sys
from batchserver import Needs, Pipeline
from batchserver.index import Index
from batchserver.settings import import_object
from batchserver.sources import SOURCE_TYPES

class Sizes(Pipeline):
    def needs(self):
        return Needs(optional=("image", "cls", "txt"), image_size=self.evaluation)

fingerprints = {}
for name, (index_dir, keys) in json.load(sys.stdin).items():
    source = import_object(SOURCE_TYPES[keys.pop("type")])(**keys)
    fingerprints[name] = Index(index_dir).ensure(source, Sizes(evaluation=name == "turned")).fingerprint
print(json.dumps(fingerprints))
"""


class Case:
    def __init__(self, folder, name):
        keys, files = CASES[name]
        self.root = write_files(folder / name / "data", files)
        self.index_dir = folder / name / "index"
        self.index = Index(str(self.index_dir))
        self.selector = Asking(Needs(optional=FIELDS, image_size=name == "turned"))
        paths = {key: str(self.root / value) for key, value in keys.items() if key != "type"}
        self.keys = {**keys, **paths}
        if "shards" not in keys:
            self.keys["root"] = str(self.root)
        self.fingerprint = None
        """What the release gave."""

    def source(self, **more):
        keys = {**self.keys, **more}
        return import_object(SOURCE_TYPES[keys.pop("type")])(**keys)

    def ensure(self, force=False, **keys):
        return self.index.ensure(self.source(**keys), self.selector, force=force)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    if not processes.has_commit(processes.FIRST_RELEASE):
        pytest.skip("the first release is not in the git history")
    folder = tmp_path_factory.mktemp("corrections")
    release = processes.export(processes.FIRST_RELEASE, folder / "release")
    cases = {name: Case(folder, name) for name in CASES}
    request = {name: (str(case.index_dir), case.keys) for name, case in cases.items()}
    answer = subprocess.check_output(
        [sys.executable, "-c", BUILD],
        input=json.dumps(request),
        text=True,
        env=processes.environment(release),
    )
    for name, fingerprint in json.loads(answer).items():
        cases[name].fingerprint = fingerprint
    return cases


def test_data_that_was_read_rightly_is_not_scanned_and_keeps_its_fingerprint(cases):
    case = cases["clean"]
    shutil.rmtree(case.index_dir / "scans")
    snapshot = case.ensure()
    assert (snapshot.fingerprint, snapshot.doubts) == (case.fingerprint, [])
    assert not (case.index_dir / "scans").exists()
    assert case.ensure(force=True).fingerprint == case.fingerprint


@pytest.mark.parametrize(
    ("name", "culprit"),
    [
        ("junk_class", ".ipynb_checkpoints"),
        ("empty_junk_class", "__MACOSX"),
        ("junk_file", "dog/._1.jpg"),
        ("listed_junk", "._1.jpg"),
        ("escaped_name", "1.jpg"),
        ("turned", "cat/scan.tif"),
        ("unsorted_tar", "s.tar/a.cls"),
        ("junk_member", "s.tar/.ipynb_checkpoints/a"),
    ],
)
def test_misread_data_keeps_its_snapshot_with_a_warning_until_a_forced_scan(cases, name, culprit):
    case = cases[name]
    for snapshot in ("auto", "auto", "stored", case.fingerprint):
        kept = case.ensure(snapshot=snapshot)
        [doubt] = [doubt for doubt in kept.doubts if "`batchserver index --force`" in doubt.fix]
        assert (kept.fingerprint, doubt.names[0]) == (case.fingerprint, culprit)

    corrected = case.ensure(force=True)
    assert corrected.doubts == case.ensure().doubts == []
    assert case.ensure().fingerprint == corrected.fingerprint
    # Without buckets, a size decides nothing.
    assert (corrected.fingerprint == case.fingerprint) == (name == "turned")


def test_a_new_scan_redoes_the_parts_of_older_rules_and_the_old_snapshot_stays(cases):
    case = cases["growing"]
    source = case.source()
    write_files(case.root, {"cat/2.jpg": IMAGE})
    assert labels(source, case.ensure()) == {"cat/1.jpg": 0, "cat/2.jpg": 0, "dog/1.jpg": 1}

    old = case.index.find(source, case.selector, case.fingerprint)
    assert labels(source, old) == {"__MACOSX/1.jpg": 0, "cat/1.jpg": 1, "dog/._1.jpg": 2, "dog/1.jpg": 2}
    assert old.classes == {"__MACOSX": 0, "cat": 1, "dog": 2}
    assert "index --force" in doubts(old)


def test_a_read_only_index_warns_too(cases, monkeypatch):
    def refuse(self, name, pieces):  # permissions would not stop a test that runs as root
        raise ReadError("read-only file system")

    monkeypatch.setattr(LocalStore, "write", refuse)
    case = cases["read_only"]
    snapshot = case.index.reopen(case.ensure().reference)
    assert "dog/._1.jpg" in names(snapshot)
    assert "index --force" in doubts(snapshot)


def test_an_old_snapshot_gets_the_doubts_and_corrections_of_a_new_one(cases):
    for case in (cases["numbered"], cases["captions"]):
        old = case.ensure()
        new = case.ensure(force=True)
        assert old.doubts == new.doubts != []
        assert old.fingerprint == new.fingerprint == case.fingerprint
    assert old.corrections == new.corrections == ["caption line ends"]
    assert case.source().read(all_entries(old), Needs(("txt",)))[0].fields == {"txt": b"a"}
