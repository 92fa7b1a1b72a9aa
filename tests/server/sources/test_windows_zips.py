"""Zips as Windows writes them: with names in a code page, or in Deflate64."""

import random
import struct
import zipfile
import zlib

import inflate64
import pytest

from batchserver.cli.init.layouts import recognise
from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import Needs
from batchserver.sources.folders.folder import Folder
from support.indexing import Asking, names, png, served

LABELLED = Asking(Needs(("image", "cls")))


def write_raw_zip(path, members):
    """`members` has the bytes of each name, the extra field, the content, and its Deflate64 form or None."""
    body = directory = b""
    for name, extra, content, packed in members:
        method, stored = (0, content) if packed is None else (9, packed)
        sizes = (zlib.crc32(content), len(stored), len(content), len(name), len(extra))
        common = struct.pack("<3HI3I2H", 21, 0, method, 0x210000, *sizes)
        directory += b"PK\1\2\x15\0" + common + struct.pack("<10xI", len(body)) + name + extra
        body += b"PK\3\4" + common + name + extra + stored
    end = struct.pack("<4x2H2I2x", len(members), len(members), len(directory), len(body))
    path.write_bytes(body + directory + b"PK\5\6" + end)
    assert len(zipfile.ZipFile(path).infolist()) == len(members)
    return str(path)


def with_names(path, encoding, names):
    return write_raw_zip(path, [(name.encode(encoding), b"", png(1), None) for name in names])


@pytest.mark.parametrize(
    ("encoding", "classes"),
    [
        ("cp932", "ソファ ソース 猫"),
        ("gbk", "汽车 飞机 鸟"),
        ("cp950", "功夫 許多 貓"),
        ("cp949", "강아지 고양이"),
        ("cp866", "кошки собаки"),
        ("cp437", "Käse Äpfel"),
        ("cp850", "Smørrebrød maçã"),
    ],
)
@pytest.mark.parametrize("separator", ["/", "\\"])
def test_init_finds_the_code_page(tmp_path, encoding, classes, separator):
    root = with_names(tmp_path / "a.zip", encoding, [f"{name}{separator}0.png" for name in classes.split()])
    keys = recognise([str(root)]).source
    assert (keys.pop("type"), keys["zip_encoding"]) == ("folder", encoding)
    _, records = served(Folder.parse(keys, "source"), LABELLED, tmp_path / "index")
    expected = {f"{name}/0": b"%d" % label for label, name in enumerate(classes.split())}
    assert {record.name: record.fields["cls"] for record in records} == expected


def test_only_garbled_folders_need_the_key(tmp_path):
    def names_in(encoding, paths, **keys):
        root = with_names(tmp_path / f"{encoding}{len(paths)}.zip", encoding, paths)
        return names(served(Folder(root=root, **keys), LABELLED, tmp_path / "index")[0])

    assert names_in("cp437", ["Käse/a.png"]) == ["Käse/a"]
    assert names_in("cp866", ["a/кот.png"]) == ["a/" + "кот".encode("cp866").decode("cp437")]
    assert names_in("utf-8", ["猫/a.png"], zip_encoding="gbk") == ["猫/a"]
    with pytest.raises(ConfigError, match=r"'a/ソファ.png'.*`zip_encoding: cp932`.*`zip_encoding: cp437`"):
        names_in("cp932", ["a/ソファ.png"])
    assert names_in("cp932", ["a/ソファ.png"], zip_encoding="437") == ["a/â/âtâ@"]
    with pytest.raises(ConfigError, match="which is not ascii"):
        names_in("cp932", ["猫/a.png"], zip_encoding="ascii")
    with pytest.raises(ConfigError, match="code page"):
        Folder.parse({"root": "a.zip", "zip_encoding": "utf-16"}, "source")


def test_the_unicode_path_field_counts_unless_it_is_outdated(tmp_path):
    def field(name, of):
        content = struct.pack("<BI", 1, zlib.crc32(of)) + name.encode()
        return b"\xfe\xca\0\0" + struct.pack("<2H", 0x7075, len(content)) + content

    legacy = "ソ/a.png".encode("cp932")
    members = [
        (legacy, field("ソ/a.png", legacy)),
        (b"_/b.png", field("猫/b.png", b"_/b.png")),
        (b"new/c.png", field("old/c.png", b"old/c.png")),
    ]
    root = write_raw_zip(tmp_path / "a.zip", [(*member, png(1), None) for member in members])
    assert names(served(Folder(root=root), LABELLED, tmp_path / "index")[0]) == ["new/c", "ソ/a", "猫/b"]


def test_deflate64(tmp_path):
    content = random.Random(0).randbytes(40_000) * 2  # Plain Deflate cannot refer back this far.
    deflater = inflate64.Deflater()
    packed = deflater.deflate(content) + deflater.flush()
    members = [
        (b"a.png", b"", content, packed),
        (b"b.png", b"", content, b"\xff" + packed[1:]),
        (b"c.png", b"", content, packed[:-5000]),
        (b"d.png", b"", content[:10], packed),
    ]
    source = Folder(root=write_raw_zip(tmp_path / "a.zip", members))
    _, [good, *others] = served(source, Asking(Needs(("image",))), tmp_path / "index")
    assert good.fields["image"] == content
    assert [type(record) for record in others] == [BadRecord] * 3
