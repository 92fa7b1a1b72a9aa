"""The `folder` source: the same records from a folder, a stored zip and a deflated one."""

import json
import random
import struct
import zipfile

import pytest

from batchserver.core.errors import BadRecord, ConfigError, SourceChanged
from batchserver.core.records import IMAGE_FIELDS, Needs, Record
from batchserver.formats.junk import JUNK
from batchserver.index import Index
from batchserver.sources.folders.folder import Folder
from support.indexing import Asking, BySize, all_entries, names, png, served, warnings, write_files, write_zip

IMAGES = Asking(Needs((IMAGE_FIELDS,)))
CAPTIONED = Asking(Needs((IMAGE_FIELDS, "txt")))
LABELLED = Asking(Needs((IMAGE_FIELDS, "cls")))


def folder(root, **keys):
    return Folder.parse({"root": str(root), **keys}, "source")


@pytest.fixture(params=["folder", "stored zip", "deflated zip"])
def write(request, tmp_path):
    """Adds files to the data, and gives its root."""

    def write(files):
        if request.param == "folder":
            return write_files(tmp_path / "data", files)
        compression = zipfile.ZIP_STORED if request.param == "stored zip" else zipfile.ZIP_DEFLATED
        return write_zip(tmp_path / "data.zip", files, compression, "a")

    return write


@pytest.fixture
def index_dir(tmp_path):
    return str(tmp_path / "index")


def values(records, field):
    return {record.name: record.fields.get(field) for record in records}


def test_files_that_share_a_stem_are_one_record(write, index_dir):
    root = write(
        {
            "a.png": png(1),
            "a.txt": "one\r\ntwo\r\n",
            "a.npz": b"array",
            "x/y/v1.2.PNG": png(2),
            "x/y/v1.2.caption": "dots".encode("utf-16"),
            "x/été.png": png(3),
            "x/été.png.txt": "",
            "README.md": "notes",
            "__MACOSX/._a.png": b"fork",
            "x/.ipynb_checkpoints/b.png": png(4),
            ".cache/huggingface/a.png.lock": b"",
        }
    )
    snapshot, records = served(folder(root), Asking(Needs((IMAGE_FIELDS, "txt"), ("npz",))), index_dir)
    assert {record.name: record.fields for record in records} == {
        "a": {"image": png(1), "txt": b"one\ntwo", "npz": b"array"},
        "x/y/v1.2": {"image": png(2), "txt": b"dots"},
        "x/été": {"image": png(3), "txt": b""},
    }
    assert JUNK in snapshot.left_out and not warnings(snapshot)


def test_a_caption_is_never_made_up(write, index_dir):
    files = {"a.png": png(1), "a.txt": "a", "a.caption": "b", "cat.png": png(2), "lost.txt": "c"}
    snapshot, records = served(folder(write(files | {"metadata.csv": "x"})), CAPTIONED, index_dir)
    assert values(records, "txt") == {"a": b"a"}
    assert snapshot.left_out["it has no txt field"] == (1, ["cat"])
    assert snapshot.left_out["it has no image or jpg or png or jpeg or webp field"] == (1, ["lost"])


def test_sizes_json_and_dotted_fields(write, index_dir):
    large = png(9, 5) + random.Random(0).randbytes(50_000)
    files = {
        "a.in.png": large,
        "a.png": png(1),
        "a.json": '{"n": 1}',
        "b.in.png": png(2),
        "b.json": '{"n": 2}',
    }
    source = folder(write(files), fields={"image": "in.png"}, where="n == 1")
    snapshot, [record] = served(source, BySize(Needs((IMAGE_FIELDS,), image_size=True, json=True)), index_dir)
    assert snapshot.buckets == [(9, 5)]
    assert record == Record("a", {"image": large}, {"key": "a", "json": {"n": 1}})


def test_labels_stay_in_an_older_snapshot_and_under_classes(write, index_dir):
    root = write({"dog/deep/a.png": png(1), "cat/b.png": png(2), "annotations/c.xml": "x"})
    earlier, records = served(folder(root), LABELLED, index_dir)
    assert values(records, "cls") == {"cat/b": b"0", "dog/deep/a": b"1"}
    assert earlier.classes == {"cat": 0, "dog": 1}

    write({"ant/c.png": png(3)})
    _, now = served(folder(root), LABELLED, index_dir)
    assert values(now, "cls") == {"ant/c": b"0", "cat/b": b"1", "dog/deep/a": b"2"}
    found = Index(index_dir).find(folder(root), LABELLED, earlier.fingerprint)
    assert folder(root).read(all_entries(found), LABELLED.needs()) == records

    snapshot, fixed = served(folder(root, classes=["dog", "unused 1", "ant"]), LABELLED, index_dir)
    assert values(fixed, "cls") == {"ant/c": b"2", "dog/deep/a": b"0"}
    assert snapshot.left_out["its class is not in `classes`"] == (1, ["cat/b"])


def test_edm_labels(write, index_dir):
    labels = {"labels": [["00000/a.png", 7], ["00001/b.png", 3]]}
    files = {"00000/a.png": png(1), "00000/c.png": png(1), "00001/b.png": png(2)}
    snapshot, records = served(
        folder(write(files | {"dataset.json": json.dumps(labels)})), LABELLED, index_dir
    )
    assert values(records, "cls") == {"00000/a": b"7", "00001/b": b"3"}
    assert snapshot.left_out == {"it has no cls field": (1, ["00000/c"])}


def test_edm_without_labels_has_no_classes(write, index_dir):
    root = write({"00000/a.png": png(1), "00001/b.png": png(2), "dataset.json": '{"labels": null}'})
    with pytest.raises(ConfigError, match="2 because it has no cls field"):
        served(folder(root), LABELLED, index_dir)


def test_repeats_come_on_request(write, index_dir):
    root = write({"3_cat/a.png": png(1), "0_dog/b.png": png(2), "c_1/c.png": png(3)})
    assert names(served(folder(root), IMAGES, index_dir)[0]) == ["0_dog/b", "3_cat/a", "c_1/c"]
    assert names(served(folder(root, repeats=True), IMAGES, index_dir)[0]) == [*["3_cat/a"] * 3, "c_1/c"]


def test_a_paired_folder_adds_a_field(write, index_dir):
    files = {"images/x/a.jpg": png(1), "images/b.jpg": png(2), "masks/x/a.png": png(3), "masks/x/a.txt": "t"}
    root = write(files | {"images/edges/x/a.bmp": png(4)})
    source = folder(root / "images", paired={"mask": f"{root}/masks", "edge": f"{root}/images/edges"})
    snapshot, [record] = served(source, Asking(Needs(("image", "mask", "edge"))), index_dir)
    assert record.fields == {"image": png(1), "mask": png(3), "edge": png(4)}
    assert snapshot.left_out == {"it has no mask field": (1, ["b"])}


def test_paired_files_may_add_to_the_stem(write, index_dir):
    files = {"i/x/a.jpg": png(1), "i/x/a_mask.png": png(2), "e/x/a-edge.png": png(3), "e/x/a.png": png(4)}
    root = write(files)
    source = folder(root / "i", paired={"mask": f"{root}/i/*_mask", "edge": f"{root}/e/*-edge"})
    snapshot, [record] = served(source, Asking(Needs(("image", "mask", "edge"))), index_dir)
    assert record.fields == {"image": png(1), "mask": png(2), "edge": png(3)}
    assert not snapshot.left_out and not snapshot.warnings

    source = folder(root / "i", paired={"mask": f"{root}/i/*_mask", "edge": f"{root}/e"})
    _, [record] = served(source, Asking(Needs(("image", "mask", "edge"))), index_dir)
    assert record.fields["edge"] == png(4)
    with pytest.raises(ConfigError, match="without an extension"):
        folder(root, paired={"mask": f"{root}/*_mask.png"})


def test_splits_must_be_chosen_and_do_not_share_snapshots(write, index_dir):
    root = write({"train/a.png": png(1), "val/b.png": png(2)})
    with pytest.raises(ConfigError, match="holds the splits train, val; choose one"):
        served(folder(root), IMAGES, index_dir)
    validation, _ = served(folder(root, split="val"), IMAGES, index_dir)
    assert names(validation) == ["b"]
    assert Index(index_dir).find(folder(root, split="train"), IMAGES, validation.fingerprint) is None


def test_a_caption_edited_in_place_is_indexed_again(tmp_path, index_dir):
    root = write_files(tmp_path / "data", {"x/a.png": png(1), "x/a.txt": "old", "y/b.png": png(2)})
    earlier, _ = served(folder(root), CAPTIONED, index_dir)
    (root / "x/a.txt").write_text("newer")
    with pytest.raises(SourceChanged, match=r"a\.txt has 5 bytes"):
        folder(root).read(all_entries(earlier), CAPTIONED.needs())
    assert values(served(folder(root), CAPTIONED, index_dir)[1], "txt") == {"x/a": b"newer"}


def test_shares_add_up_and_a_restart_scans_nothing(tmp_path, index_dir, monkeypatch):
    root = write_files(tmp_path / "data", {f"{name}/a.png": png(1) for name in "abc"})
    whole, _ = served(folder(root), LABELLED, tmp_path / "other")
    for share in range(2):
        Index(index_dir).build_share(folder(root), LABELLED, share, 2)
    monkeypatch.setattr(Folder, "scan", None)
    for _ in range(2):
        assert served(folder(root), LABELLED, index_dir)[0].fingerprint == whole.fingerprint


# Zips


def test_zip64_and_stray_paths(tmp_path, index_dir, monkeypatch):
    files = {"../../up.png": png(1), "/abs/a.png": png(2), "win\\b.png": png(3)}
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 10)
        archive = write_zip(tmp_path / "a.zip", files)
    assert b"PK\x06\x06" in archive.read_bytes()
    (tmp_path / "up.png").write_bytes(b"outside")
    _, records = served(folder(archive), IMAGES, index_dir)
    assert values(records, "image") == {"up": png(1), "abs/a": png(2), "win/b": png(3)}


def patched(archive, offset, format, value):
    """Overwrite a value in the first entry of the directory."""
    data = bytearray(archive.read_bytes())
    struct.pack_into(format, data, data.index(b"PK\x01\x02") + offset, value)
    archive.write_bytes(data)
    return archive


def test_zips_that_cannot_be_read_are_refused(tmp_path, index_dir):
    inner = write_zip(tmp_path / "inner.npz", {"x.png": png(1)}).read_bytes()
    cut = write_zip(tmp_path / "cut.zip", {"a.npz": inner, "a.png": png(1)})
    cut.write_bytes(cut.read_bytes()[: len(inner) + 50])
    short = write_zip(tmp_path / "short.zip", {"a.png": png(1)})
    short.write_bytes(short.read_bytes()[:-30])
    for archive, message in [
        (cut, "cut short"),
        (short, "cut short"),
        (patched(write_zip(tmp_path / "e.zip", {"a.png": png(1)}), 8, "<H", 1), "a.png is encrypted"),
        (write_zip(tmp_path / "b.zip", {"a.png": png(1)}, zipfile.ZIP_BZIP2), "neither stored nor deflated"),
        (tmp_path / "none.zip", "there is no file"),
        ("https://huggingface.co/datasets/a/b", "write hf://"),
    ]:
        with pytest.raises(ConfigError, match=message):
            served(folder(archive), IMAGES, index_dir)


def test_inflation_is_bounded(tmp_path, index_dir):
    files = {"a.png": bytes(1 << 20), "b.png": png(1)}
    honest = patched(write_zip(tmp_path / "a.zip", files, zipfile.ZIP_DEFLATED), 24, "<I", 300 << 20)
    snapshot, _ = served(folder(honest), IMAGES, index_dir)
    assert snapshot.left_out == {"it inflates to over 256 MiB; store it uncompressed": (1, ["a.png"])}
    lying = patched(write_zip(tmp_path / "b.zip", files, zipfile.ZIP_DEFLATED), 24, "<I", 100)
    _, [bad, good] = served(folder(lying), IMAGES, index_dir)
    assert isinstance(bad, BadRecord) and good.fields == {"image": png(1)}


def test_a_rewritten_zip_is_never_substituted(tmp_path, index_dir):
    archive = write_zip(tmp_path / "a.zip", {"a.png": b"first"})
    snapshot, _ = served(folder(archive), IMAGES, index_dir)
    write_zip(archive, {"a.png": b"other"})
    with pytest.raises(SourceChanged, match=r"a\.png is not as it was indexed"):
        folder(archive).read(all_entries(snapshot), IMAGES.needs())


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_damage_never_gives_other_bytes(tmp_path, compression):
    files = {"a.png": png(1), "b.png": png(2)}
    whole = write_zip(tmp_path / "a.zip", files, compression).read_bytes()
    outcomes = set()
    for place in range(len(whole)):
        damaged = bytearray(whole)
        damaged[place] ^= random.Random(place).choice([1, 0x20, 0x80, 0xFF])
        (tmp_path / "a.zip").write_bytes(damaged)
        source = folder(tmp_path / "a.zip")
        try:
            [part] = source.parts({})
            found = list(source.scan(part, IMAGES.needs(), lambda reason, culprit: None))
            for record in source.read([each.entry(part) for each in found], IMAGES.needs()):
                outcomes.add(type(record))
                if isinstance(record, Record) and record.fields:
                    assert record.fields["image"] == files.get(f"{record.name}.png", record.fields["image"])
                    assert record.fields["image"] in files.values()
        except (ConfigError, SourceChanged) as error:
            assert "a.zip" in str(error)
            outcomes.add(type(error))
    assert outcomes == {Record, BadRecord, ConfigError, SourceChanged}
