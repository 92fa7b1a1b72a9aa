import gzip

import pytest

from batchserver.core.errors import ConfigError, SourceChanged
from batchserver.core.records import Needs
from batchserver.sources.tables import jsonl
from batchserver.sources.tables.jsonl import JsonLines
from support.indexing import all_entries, read_all, write_lines

LINES = ['{"name": "café \u2028 \x85 😀"}', "", '{"n": [1, 2]}']


def read(folder, data, **needs):
    (folder / "a.jsonl").write_bytes(data)
    return read_all(JsonLines(path=str(folder / "a.jsonl")), folder / "index", "json", **needs)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_are_read_however_they_were_saved(tmp_path, encoding, end):
    mark = "\ufeff" if encoding == "utf-16-be" else ""  # Python writes none for an explicit byte order.
    snapshot, records = read(tmp_path, (mark + end.join(LINES)).encode(encoding), json=True)
    assert [(r.name, r.fields["json"].decode()) for r in records] == [
        ("a.jsonl:1", LINES[0]),
        ("a.jsonl:3", LINES[2]),
    ]
    assert records[1].metadata == {"key": "3", "json": {"n": [1, 2]}}
    assert not snapshot.left_out


def test_utf16_without_a_byte_order_mark_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"a\.jsonl: .*UTF-16 without a byte order mark"):
        read(tmp_path, "\n".join(LINES).encode("utf-16-le"))


def test_bad_lines_are_counted_by_file_and_line(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_LINE_CHARS", 1000)
    lines = [
        b"{}",
        b"header",
        b"5",
        b'["%s"]' % (b"x" * 2500),
        b"[1]",
        b'["\xe9"]',
        b"[" * 400 + b"]" * 400,
        b'{"cu',
    ]
    snapshot, records = read(tmp_path, b"\n".join(lines))
    assert [(r.metadata["key"], r.fields["json"]) for r in records] == [("1", b"{}"), ("5", b"[1]")]
    assert {
        reason: [name.split()[0] for name in names] for reason, (_, names) in snapshot.left_out.items()
    } == {
        "it is not valid JSON": ["a.jsonl:2", "a.jsonl:6", "a.jsonl:7"],
        "the file ends in the middle of a line": ["a.jsonl"],
        "it is not a JSON object or array": ["a.jsonl:3"],
        "it is over 1,000 characters": ["a.jsonl:4"],
    }


def test_files_keep_the_order_given_and_names_from_their_common_folder(tmp_path):
    paths = [write_lines(tmp_path / name, [[name]]) for name in ("set2/a.jsonl", "set1/a.jsonl")]
    _, records = read_all(JsonLines(path=paths), tmp_path / "index", "json")
    assert [(r.name, r.fields["json"]) for r in records] == [
        ("set2/a.jsonl:1", b'["set2/a.jsonl"]'),
        ("set1/a.jsonl:1", b'["set1/a.jsonl"]'),
    ]
    for path, message in ((paths * 2, "twice"), (str(tmp_path / "none"), "there is no file")):
        with pytest.raises(ConfigError, match=message):
            read_all(JsonLines(path=path), tmp_path / "index")


@pytest.mark.parametrize(("edited", "message"), [(b"[2]", "edited at line 1"), (b"{}", "has 2 bytes")])
def test_an_edited_file_is_refused_and_then_indexed_anew(tmp_path, edited, message):
    old, _ = read(tmp_path, b"[1]")
    assert read(tmp_path, edited)[0].fingerprint != old.fingerprint
    with pytest.raises(SourceChanged, match=message):
        JsonLines(path=str(tmp_path / "a.jsonl")).read(all_entries(old), Needs(("json",)))


@pytest.mark.parametrize(
    "text", [b'[\n  {"a": 1},\n  {"a": 2}\n]', b'\n{\n"a": 1}', b'[{"a": 1},\n{"a": 2}]', b'[{"a": 1}, {}]\n']
)
def test_a_single_document_is_refused(tmp_path, text):
    with pytest.raises(ConfigError, match="is one JSON document"):
        read(tmp_path, text)


def test_lines_may_be_arrays_of_objects_and_may_end_in_commas(tmp_path):
    snapshot, records = read(tmp_path, b'[{"a": 1}],\n{"a": 2},\n{"a": 3}')
    assert [record.fields["json"] for record in records] == [b'[{"a": 1}]', b'{"a": 2}', b'{"a": 3}']
    assert not snapshot.left_out


def test_a_compressed_file_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="is compressed"):
        read(tmp_path, gzip.compress(b"{}"))


def test_a_pattern_is_refused_with_the_fix(tmp_path):
    with pytest.raises(ConfigError, match=r"takes no patterns, such as \*\.jsonl; list the files"):
        JsonLines(path=f"{tmp_path}/*.jsonl").parts({})
