import pytest

from batchserver.core.errors import ConfigError, SourceChanged
from batchserver.core.records import Needs
from batchserver.sources.folders.caption_folder import CaptionFolder
from support.images import jpeg_bytes
from support.indexing import all_entries, read_all

IMAGE = jpeg_bytes(16, 16)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def captions(root, files, **settings):
    for name, data in files.items():
        (root / name).write_bytes(data)
    snapshot, records = read_all(
        CaptionFolder(root=str(root), **settings), root.parent / "index", "image", "txt"
    )
    assert all(record.fields["image"] == IMAGE for record in records)
    return snapshot, {record.metadata["filename"]: record.fields["txt"].decode() for record in records}


def test_captions_come_from_stems_in_sorted_order(root):
    expected = {
        "001 - cat.jpg": "- cat",
        "001-cat.jpg": "cat",
        "01_cat.png": "_cat",
        "12 cat": "cat",
        "a.b 2.dat": "a.b 2",
    }
    _, texts = captions(root, dict.fromkeys(reversed(expected), IMAGE), captions_from="names")
    assert list(texts.items()) == list(expected.items())


def test_each_kind_of_caption_file_is_read(root):
    files = {"a.caption": b"a", "b.jpg.txt": b"b", "c.txt": b"c", "c.caption": b"unused"}
    _, texts = captions(root, files | dict.fromkeys(("a.jpg", "b.jpg", "c.jpg"), IMAGE))
    assert texts == {"a.jpg": "a", "b.jpg": "b", "c.jpg": "c"}


def test_the_word_regex_applies_to_stems_only(root):
    files = {"1-red_cat.jpg": IMAGE, "b.jpg": IMAGE, "b.txt": b"as_it is"}
    plain, _ = captions(root, files, captions_from="names")
    snapshot, texts = captions(root, {}, word_regex="[a-z]+", word_join=", ")
    assert texts == {"1-red_cat.jpg": "red, cat", "b.jpg": "as_it is"}
    assert snapshot.fingerprint != plain.fingerprint
    with pytest.raises(ConfigError, match="not a regular expression"):
        CaptionFolder.parse({"root": "a", "word_regex": "("}, "source")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_caption_is_whole_in_any_unicode_encoding(root, encoding):
    files = {"a.jpg": IMAGE, "a.TXT": " a café,\r\nat night\r".encode(encoding), "b.jpg": IMAGE, "b.txt": b""}
    assert captions(root, files)[1] == {"a.jpg": " a café,\nat night", "b.jpg": ""}


def test_all_that_is_not_used_is_counted(root):
    (root / "more").mkdir()
    (root / "more/d.jpg").write_bytes(IMAGE)
    files = {"a.jpg": IMAGE, "page.jpg": b"<html>", "orphan.txt": b"x", "b.jpg": IMAGE, "b.txt": b"caf\xe9!"}
    snapshot, texts = captions(
        root, {**files, "c.jpg": IMAGE, "c.txt": b"x" * (2**20 + 1)}, captions_from="names"
    )
    assert texts == {"a.jpg": "a"}
    culprits = sorted(name.partition(":")[0] for _, [name] in snapshot.left_out.values())
    assert culprits == ["b.txt", "c.txt", "more", "more/d.jpg", "orphan.txt", "page.jpg"]


def test_an_edit_of_the_same_size_is_refused_by_the_old_snapshot_and_found_by_a_restart(root):
    old, _ = captions(root, {"a.jpg": IMAGE, "a.txt": b"cat"})
    new, texts = captions(root, {"a.txt": b"dog"})
    assert texts == {"a.jpg": "dog"}
    assert new.fingerprint != old.fingerprint
    with pytest.raises(SourceChanged, match=r"a\.txt was edited"):
        CaptionFolder(root=str(root)).read(all_entries(old), Needs(("txt",)))


def test_a_folder_without_images_is_an_error(root):
    with pytest.raises(ConfigError, match="holds no images"):
        captions(root, {"a.txt": b"cat"})


def test_masks_beside_the_images_are_refused_until_the_config_accepts_them(root):
    files = dict.fromkeys(("a.jpg", "a_mask.png", "b.jpg", "b_mask.png"), IMAGE)
    with pytest.raises(ConfigError, match=r"a_mask\.png.*paired"):
        captions(root, files, captions_from="names")
    assert len(captions(root, files, captions_from="names", paired={})[1]) == 4
