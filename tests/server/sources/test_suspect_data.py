"""Junk and notes, which a scan passes over."""

import pytest

from batchserver.core.records import Needs
from batchserver.formats.junk import is_junk
from batchserver.index import Index
from batchserver.sources.folders.caption_folder import CaptionFolder
from batchserver.sources.folders.image_folder import ImageFolder
from batchserver.sources.tables.datalist import DataList
from support.images import jpeg_bytes
from support.indexing import Asking, all_entries, labels, names, write_files

IMAGE = jpeg_bytes(16, 16)
LABELLED = Asking(Needs(("image", "cls")))
CAPTIONED = Asking(Needs(("image", "txt")))
PIXELS_ONLY = Asking(Needs(("image",)))
JUNK = (".ipynb_checkpoints/1.jpg", "cat/.ipynb_checkpoints/1.jpg", "dog/._1.jpg", "__MACOSX/cat/._1.jpg")


@pytest.fixture
def index(tmp_path):
    return Index(str(tmp_path / "index"))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def images(*files):
    return dict.fromkeys(files, IMAGE)


def test_junk_is_known_by_a_whole_name_at_any_depth():
    assert all(map(is_junk, [*JUNK, "a/Thumbs.db", "a/@eaDir/1.jpg/s.jpg", "./.DS_Store", ".Trash-1000"]))
    assert not any(
        map(is_junk, [".hidden.png", "a._1.jpg", "my.git/1.jpg", "../1.jpg", ".", "/u/.cache/1.jpg"])
    )


def test_junk_changes_nothing_in_an_image_folder(index, root):
    source = ImageFolder(root=str(write_files(root, images("cat/1.jpg", "dog/1.jpg"))))
    clean = index.ensure(source, LABELLED)
    write_files(root, images(*JUNK))
    snapshot = index.ensure(source, LABELLED)
    assert labels(source, snapshot) == {"cat/1.jpg": 0, "dog/1.jpg": 1}
    assert (snapshot.fingerprint, snapshot.warnings) == (clean.fingerprint, [])
    assert [count for count, _ in snapshot.left_out.values()] == [4]


def test_junk_in_a_list_is_left_out_but_takes_its_id(index, root):
    write_files(
        root, {"list": "dog\\._1.jpg 1\n./cat/.ipynb_checkpoints/1.jpg 0\ndog/1.jpg 1", "dog/1.jpg": IMAGE}
    )
    source = DataList(root=str(root), list_file=str(root / "list"), exclude="dog/._1.jpg")
    snapshot = index.ensure(source, LABELLED)
    [record] = source.read(all_entries(snapshot), LABELLED.needs())
    assert (record.name, record.metadata["id"], snapshot.warnings) == ("dog/1.jpg", 2, [])


def test_junk_and_notes_in_a_caption_folder_raise_no_warning(index, root):
    files = {"a.txt": "cat", "._a.txt": "\0", "README.txt": "", "a.json": "{}", "a.npz": "PK"}
    write_files(root, files | images("a.jpg", "._a.jpg", ".ipynb_checkpoints/a.jpg"))
    snapshot = index.ensure(CaptionFolder(root=str(root)), CAPTIONED)
    assert (names(snapshot), snapshot.warnings, snapshot.corrections) == (["a.jpg"], [], [])


def test_a_caption_loses_the_line_ends_that_close_it(index, root):
    write_files(root, {"a.txt": " one\r\ntwo \r\n\r\n", "a.jpg": IMAGE})
    source = CaptionFolder(root=str(root))
    snapshot = index.ensure(source, CAPTIONED)
    [record] = source.read(all_entries(snapshot), CAPTIONED.needs())
    assert (record.fields["txt"], snapshot.corrections) == (b" one\ntwo ", ["caption line ends"])
    assert index.ensure(source, PIXELS_ONLY).corrections == []
