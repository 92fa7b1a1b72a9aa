import json
import os
import pprint

import pytest
import yaml

from batchserver.core.errors import BadRecord, ConfigError, SourceChanged
from batchserver.core.records import Needs
from batchserver.formats.tables.lists import class_names, listed_files
from batchserver.index import Index
from batchserver.sources.tables.datalist import DataList
from support.images import jpeg_bytes
from support.indexing import BySize, read_all

ROWS = [("n1/a.jpg", 0), ("n1/my cat 2.JPEG", 12), ("n2/a,b é.png", 1)]


def listed(text):
    return list(listed_files(text.split("\n"), "list.txt", lambda reason, culprit: None))


def datalist(folder, text, names=None, files=(), encoding="utf-8"):
    (folder / "list.txt").write_bytes(text.encode(encoding))
    (folder / "names.txt").write_text(names or "")
    for name in files:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(name.encode())
    names_file = names and str(folder / "names.txt")
    return DataList(root=str(folder), list_file=str(folder / "list.txt"), names_file=names_file)


@pytest.mark.parametrize("row", ["{} {}", "{}\t{}", "{},{}", " {} ;  {} ", '"{}","{}",,', "{},{}.0", "{}|{}"])
@pytest.mark.parametrize(
    "header", ["", "path,label\n", "ImageNet train 2012\n\nfile\tclass\n", "# by find\n"]
)
def test_separators_and_headers(row, header):
    assert listed(header + "\n\n".join(row.format(*values) for values in ROWS) + "\n,,\n") == ROWS


def test_paths_need_no_extension():
    assert listed("path label\nabc 1\ndef 2") == [("abc", 1), ("def", 2)]
    assert listed("n1/abc 1\nn1/def.jpg 2") == [("n1/abc", 1), ("n1/def.jpg", 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg\nb.jpg 1", r"list\.txt:1: .*does not end in a label"),
        ("a.jpg 1\n\nb.jpg cat", r"list\.txt:3: .*does not end in a label"),
        ("a.jpg 1.5", "does not end in a label"),
        ("a.jpg,1\nTotal,1", r"list\.txt:2: .*names no file"),
        ("a.jpg 1 2", "more than two columns"),
        ("a.jpg,1,checked", "more than two columns; keep only `path label`"),
        ("label,path\n1,a.jpg", r"list\.txt:2: .*has its label first; write `path label`"),
        ("a.jpg;999\nb.jpg;1.000", r"list\.txt:2: .*may be in thousands"),
        ("a.pt\nb.jpg 1", r"list\.txt:2: .*mixes images and latents"),
        ("a.jpg 1\n" + "a" * 9000, "8192 characters"),
    ],
)
def test_a_line_that_cannot_be_read_is_named(text, message):
    with pytest.raises(ConfigError, match=message):
        listed(text)


def test_class_names():
    text = "{0: 'tench, Tinca tinca',\n  1: \"potter's wheel\",\n\n 2: 'jack-o'-lantern'}"
    assert class_names(text.split("\n"), "f") == {
        0: "tench, Tinca tinca",
        1: "potter's wheel",
        2: "jack-o'-lantern",
    }
    for lines in (["tench"], ["0: 'a', 1: 'b'"], ["0: 'a'", "0: 'b'"]):
        with pytest.raises(ConfigError, match=f"^f:{len(lines)}: "):
            class_names(lines, "f")


NAMES = ["potter's wheel", "café 🐈", 'a "b"', 'it\'s "both"', "AC\\DC", "a, b # c"]


@pytest.mark.parametrize(
    "write",
    [
        lambda names: pprint.pformat(names, width=30),
        lambda names: json.dumps(names, indent=1),
        lambda names: "\n".join(f"{label}: {name!r},  # it's 'fine'" for label, name in names.items()),
        lambda names: (
            "\n".join(
                f"{label}: {yaml.dump(name, default_style=chr(39), allow_unicode=True)}"
                for label, name in names.items()
                if "\\" not in name
            )
            + r"4: 'AC\DC'"
        ),
    ],
    ids=["python", "json", "comments", "yaml"],
)
def test_class_names_mean_what_their_syntax_says(write):
    names = dict(enumerate(NAMES))
    assert class_names(write(names).split("\n"), "f") == names


def test_quoted_paths_and_decimal_labels():
    assert listed(""""a ""b"".jpg",1.000\n'it''s.jpg',2.000""") == [('a "b".jpg', 1), ("it's.jpg", 2)]


def test_records_and_a_fingerprint_that_follows_what_the_lists_say(tmp_path):
    text, files = "n1/a.jpg 1\n\n./n1\\b c.jpg 0\n", ["n1/a.jpg", "n1/b c.jpg"]

    def read(*arguments, **options):
        return read_all(datalist(tmp_path, *arguments, **options), tmp_path / "index", "image", "cls", "txt")

    first, records = read(text, "0: 'cat',\n1: 'dog'", files)
    assert [(record.fields, record.metadata) for record in records] == [
        ({"image": b"n1/a.jpg", "cls": b"1", "txt": b"dog"}, {"key": "n1/a.jpg", "id": 0, "name": "dog"}),
        (
            {"image": b"n1/b c.jpg", "cls": b"0", "txt": b"cat"},
            {"key": "./n1\\b c.jpg", "id": 1, "name": "cat"},
        ),
    ]
    resaved, _ = read("path label\r\n" + text.replace("\n", "\r\n"), "0: 'cat',\n1: 'dog'", encoding="utf-16")
    assert resaved.fingerprint == first.fingerprint
    assert list(resaved.left_out.values()) == [(1, [f"{tmp_path}/list.txt:1"])]
    assert read(text, "0: 'cow',\n1: 'dog'")[0].fingerprint != first.fingerprint
    assert read(text.replace(" 0", " 1"), "0: 'cat',\n1: 'dog'")[0].fingerprint != first.fingerprint
    assert read(text)[1][0].metadata["name"] == "1"
    with pytest.raises(ConfigError, match="no name for label 1"):
        read(text, "0: 'cat'")


def test_latents_need_no_label(tmp_path):
    source = datalist(tmp_path, "a 1.pt\nb.PTH 3", files=["a 1.pt", "b.PTH"])
    _, records = read_all(source, tmp_path / "index", "image", "latent", "cls")
    assert [record.fields for record in records] == [{"latent": b"a 1.pt"}, {"latent": b"b.PTH", "cls": b"3"}]


def test_listed_files_are_looked_at_only_when_they_are_read(tmp_path):
    source = datalist(tmp_path, "a.jpg 0\nhuge.jpg 0\ngone.jpg 1", files=["a.jpg", "huge.jpg"])
    os.truncate(tmp_path / "huge.jpg", 2**30 + 1)
    snapshot, _ = read_all(source, tmp_path / "index", "cls")
    huge, small = source.read(snapshot.entries([1, 0]), Needs(("image",)))
    assert isinstance(huge, BadRecord)
    assert small.fields == {"image": b"a.jpg"}
    with pytest.raises(SourceChanged, match=r"gone\.jpg is missing"):
        source.read(snapshot.entries([2]), Needs(("image",)))


def test_sizes_are_read_when_buckets_need_them(tmp_path):
    for name, size in (("a.jpg", (24, 16)), ("b.jpg", (16, 24))):
        (tmp_path / name).write_bytes(jpeg_bytes(*size))
    selector = BySize(Needs(("image",), image_size=True))
    snapshot = Index(str(tmp_path / "index")).ensure(datalist(tmp_path, "a.jpg 0\nb.jpg 1"), selector)
    assert (snapshot.buckets, snapshot.entries([0])[0].name) == ([(16, 24), (24, 16)], "b.jpg")


def test_an_index_column_or_a_missing_list_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match="keep only `path label`"):
        read_all(datalist(tmp_path, ",path,label\n0,a.jpg,3", files=["a.jpg"]), tmp_path / "index")
    with pytest.raises(ConfigError, match="keep only `path label`, in that order"):
        read_all(datalist(tmp_path, "3 a.pt", files=["a.pt"]), tmp_path / "index")
    with pytest.raises(ConfigError, match="correct `list_file`"):
        read_all(DataList(root=str(tmp_path), list_file=str(tmp_path / "none")), tmp_path / "index")
