"""Indexes that the first release's own code built, of data that it misread and of data that it did not."""

import io
import json
import subprocess
import sys
import tarfile

import pytest

from batchserver.core.records import Needs
from batchserver.core.settings import import_object
from batchserver.index import Index
from batchserver.sources import SOURCE_TYPES
from released import processes
from support.images import jpeg_bytes
from support.indexing import Asking, all_entries, labels, write_files

IMAGE = jpeg_bytes(16, 16)
FIELDS = ("image", "cls", "txt")
CLEAN = {"cat/1.jpg": IMAGE, "dog/1.jpg": IMAGE}
LIST = {"type": "datalist", "list_file": "list", "names_file": "names"}
SHARD = {"type": "webdataset", "shards": "s.tar"}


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
    "junk_file": ({"type": "image_folder"}, CLEAN | {"dog/._1.jpg": "\0"}),
    "listed_junk": (LIST, {"list": "1.jpg 0\n._1.jpg 0", "names": "0: 'a'", "1.jpg": IMAGE, "._1.jpg": ""}),
    "unsorted_tar": (SHARD, {"s.tar": tar_of("a.txt", "b.txt", "a.cls", "b.cls")}),
    "junk_member": (SHARD, {"s.tar": tar_of("a.txt", ".ipynb_checkpoints/a.txt")}),
    "growing": ({"type": "image_folder"}, CLEAN | {"dog/._1.jpg": "\0", "__MACOSX/1.jpg": ""}),
    "captions": (
        {"type": "caption_folder"},
        {"a.jpg": IMAGE, "a.txt": "a\n"},
    ),
}

BUILD = """
import json, sys
from batchserver import Needs, Pipeline
from batchserver.index import Index
from batchserver.settings import import_object
from batchserver.sources import SOURCE_TYPES

class Fields(Pipeline):
    def needs(self):
        return Needs(optional=("image", "cls", "txt"))

fingerprints = {}
for name, (index_dir, keys) in json.load(sys.stdin).items():
    source = import_object(SOURCE_TYPES[keys.pop("type")])(**keys)
    fingerprints[name] = Index(index_dir).ensure(source, Fields()).fingerprint
print(json.dumps(fingerprints))
"""


class Case:
    def __init__(self, folder, name):
        keys, files = CASES[name]
        self.root = write_files(folder / name / "data", files)
        self.index_dir = folder / name / "index"
        self.index = Index(str(self.index_dir))
        self.selector = Asking(Needs(optional=FIELDS))
        paths = {key: str(self.root / value) for key, value in keys.items() if key != "type"}
        self.keys = {**keys, **paths}
        if "shards" not in keys:
            self.keys["root"] = str(self.root)
        self.fingerprint = None
        """What the release gave."""

    def source(self, **more):
        keys = {**self.keys, **more}
        return import_object(SOURCE_TYPES[keys.pop("type")])(**keys)

    def ensure(self, **keys):
        return self.index.ensure(self.source(**keys), self.selector)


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


def test_data_that_was_read_rightly_keeps_its_fingerprint(cases):
    snapshot = cases["clean"].ensure(captions_from="names")
    assert (snapshot.fingerprint, snapshot.warnings) == (cases["clean"].fingerprint, [])
    assert not snapshot.has_older_rules


@pytest.mark.parametrize("name", ["junk_class", "junk_file", "listed_junk", "unsorted_tar", "junk_member"])
def test_misread_data_is_scanned_again_unless_the_config_names_the_old_snapshot(cases, name):
    case = cases[name]
    assert case.ensure(snapshot="stored").fingerprint == case.fingerprint
    assert case.ensure().fingerprint != case.fingerprint
    pinned = case.ensure(snapshot=case.fingerprint)
    assert (pinned.fingerprint, pinned.warnings) == (case.fingerprint, [])


def test_a_cursors_snapshot_keeps_its_labels_after_a_new_scan(cases):
    case = cases["growing"]
    source = case.source()
    assert labels(source, case.ensure()) == {"cat/1.jpg": 0, "dog/1.jpg": 1}

    old = case.index.find(source, case.selector, case.fingerprint)
    assert labels(source, old) == {"__MACOSX/1.jpg": 0, "cat/1.jpg": 1, "dog/._1.jpg": 2, "dog/1.jpg": 2}
    assert old.classes == {"__MACOSX": 0, "cat": 1, "dog": 2}


def test_an_old_snapshot_gets_the_corrections_of_a_new_one(cases):
    case = cases["captions"]
    old = case.ensure(snapshot="stored")
    assert old.corrections == case.ensure().corrections == ["caption line ends"]
    assert case.source().read(all_entries(old), Needs(("txt",)))[0].fields == {"txt": b"a"}
