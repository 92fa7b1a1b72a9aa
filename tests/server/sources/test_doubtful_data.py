"""Junk, captions and metadata files: what a scan passes over, and what it says about that."""

import pytest

from batchserver.core.records import Needs
from batchserver.formats.junk import is_junk
from batchserver.index import Index
from batchserver.sources.folders.caption_folder import CaptionFolder
from batchserver.sources.folders.image_folder import ImageFolder
from batchserver.sources.tables.datalist import DataList
from batchserver.sources.tables.jsonl import JsonLines
from support.images import jpeg_bytes
from support.indexing import LINES, Asking, all_entries, doubts, labels, names, write_files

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


def culprits(snapshot):
    """The names of each doubt, by its first two words."""
    return {" ".join(doubt.what.split()[:2]): doubt.names for doubt in snapshot.doubts}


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
    assert (snapshot.fingerprint, snapshot.doubts) == (clean.fingerprint, [])
    assert [count for count, _ in snapshot.left_out.values()] == [4]


def test_junk_in_a_list_is_left_out_but_takes_its_id(index, root):
    write_files(
        root, {"list": "dog\\._1.jpg 1\n./cat/.ipynb_checkpoints/1.jpg 0\ndog/1.jpg 1", "dog/1.jpg": IMAGE}
    )
    source = DataList(root=str(root), list_file=str(root / "list"), exclude="dog/._1.jpg")
    snapshot = index.ensure(source, LABELLED)
    [record] = source.read(all_entries(snapshot), LABELLED.needs())
    assert (record.name, record.metadata["id"], snapshot.doubts) == ("dog/1.jpg", 2, [])


def test_junk_and_notes_in_a_caption_folder_raise_no_doubt(index, root):
    files = {"a.txt": "cat", "._a.txt": "\0", "README.txt": "", "a.json": "{}", "a.npz": "PK"}
    write_files(root, files | images("a.jpg", "._a.jpg", ".ipynb_checkpoints/a.jpg"))
    snapshot = index.ensure(CaptionFolder(root=str(root)), CAPTIONED)
    assert (names(snapshot), snapshot.doubts, snapshot.corrections) == (["a.jpg"], [], [])


def test_unused_and_missing_captions_are_doubted_at_every_start(index, root, tmp_path):
    files = {"a.txt": "a", "b.caption": "b", "c.jpg.txt": "c", "d.json": "{}"}
    write_files(root, files | images("a.jpg", "a.png", "b.jpg", "c.jpg", "d.jpg", "more/e.jpg"))
    source = CaptionFolder(root=str(root))
    built = index.ensure(source, CAPTIONED)
    assert culprits(built) == {
        "caption files": ("b.caption", "c.jpg.txt", "d.json"),
        "images captioned": ("b.jpg", "c.jpg", "d.jpg"),
        "images that": ("a.jpg", "a.png"),
        "sub-folders whose": ("more",),
    }
    later = Index(str(tmp_path / "index"))
    for snapshot in ("auto", "stored", built.fingerprint):
        assert (
            later.ensure(CaptionFolder(root=str(root), snapshot=snapshot), CAPTIONED).doubts == built.doubts
        )
    assert later.find(source, CAPTIONED, built.fingerprint).doubts == built.doubts
    assert later.reopen(built.reference).doubts == built.doubts
    assert list(culprits(index.ensure(source, PIXELS_ONLY))) == ["sub-folders whose"]


def test_a_caption_loses_the_line_ends_that_close_it(index, root):
    write_files(root, {"a.txt": " one\r\ntwo \r\n\r\n", "a.jpg": IMAGE})
    source = CaptionFolder(root=str(root))
    snapshot = index.ensure(source, CAPTIONED)
    [record] = source.read(all_entries(snapshot), CAPTIONED.needs())
    assert (record.fields["txt"], snapshot.corrections) == (b" one\ntwo ", ["caption line ends"])
    assert index.ensure(source, PIXELS_ONLY).corrections == []


@pytest.mark.parametrize("table", ["metadata.jsonl", "metadata.csv", "captions.json"])
def test_a_metadata_file_is_doubted_with_a_fix_that_exists(index, root, table):
    write_files(root, {f"train/{table}": "{}", **images("train/0001.jpg")})
    for source in (CaptionFolder(root=str(root / "train")), ImageFolder(root=str(root))):
        [doubt] = index.ensure(source, CAPTIONED).doubts
        assert doubt.what.startswith("metadata files") and doubt.names[0].endswith(table)
        assert "`table`" in doubt.fix
        assert not index.ensure(source, PIXELS_ONLY).doubts


def test_captions_in_an_image_folder_are_doubted_only_if_the_pipeline_wants_captions(index, root):
    source = ImageFolder(root=str(write_files(root, {"cat/1.txt": "a cat", "cat/1.jpg": IMAGE})))
    assert culprits(index.ensure(source, CAPTIONED)) == {"caption files": ("cat/1.txt",)}
    assert not index.ensure(source, LABELLED).doubts


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["train/cat/1.jpg", "val/cat/1.jpg"], {"classes that": ("train", "val")}),
        ([".cache/1.jpg", "cat/1.jpg"], {"hidden folders": (".cache",)}),
        (["train/1.jpg", "bus/1.jpg"], {}),
    ],
)
def test_folders_that_may_be_no_classes_are_doubted(index, root, files, expected):
    source = ImageFolder(root=str(write_files(root, images(*files))))
    assert culprits(index.ensure(source, LABELLED)) == expected


def test_a_large_share_left_out_is_doubted(index, root):
    source = ImageFolder(root=str(write_files(root, images("a/0.heic", *(f"a/{n}.jpg" for n in range(9))))))
    assert not index.ensure(source, LABELLED).doubts
    write_files(root, images("a/1.heic", "a/2.heic"))
    expected = "(25% of the source), most often because it has no image extension: 3, such as 'a/0.heic'"
    assert expected in doubts(index.ensure(source, LABELLED))


@pytest.mark.parametrize(
    ("line", "keys", "reason"),
    [
        ("{broken", {}, "it is not valid JSON"),
        ('{"n": 1, "keep": false}', {}, "the pipeline's filter refuses it"),
        ("{}", {"where": "n > 0"}, "its json has no n"),
        ('{"n": 0}', {"where": "n > 0"}, None),
        ("{}", {"exclude": ["2", "3"]}, None),
    ],
)
def test_only_what_was_asked_for_by_name_may_leave_out_most_in_silence(index, root, line, keys, reason):
    write_files(root, {"lines": f'{{"n": 1}}\n{line}\n{line}\n'})
    snapshot = index.ensure(JsonLines(path=str(root / "lines"), **keys), LINES)
    expected = [f"samples left out (67% of the source), most often because {reason}"] if reason else []
    assert [doubt.what for doubt in snapshot.doubts] == expected
