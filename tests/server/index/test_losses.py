"""Sources that have lost records or files are refused at startup, and clean ones give no output."""

import logging
import re

import pytest
import yaml

from batchserver import LocalLoader
from batchserver.config.schema import parse_config
from batchserver.core.errors import ConfigError
from batchserver.datasets import index_dataset
from batchserver.index import Index
from support.columnar import write_parquet
from support.indexing import names, png, write_files
from support.shards import write_members, write_shard

IMAGE = {"image": "image", "steps": [{"center_crop": 4}]}
CAPTIONS = {"type": "recipe", "batch": {"captions": {"text": "txt"}}}
PAIRS = {"type": "recipe", "batch": {"images": IMAGE, "captions": {"text": "txt"}}}


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def start(tmp_path, caplog):
    """Indexes a dataset as a server does at its start, and returns the snapshot."""
    caplog.set_level(logging.WARNING)

    def start(source, pipeline=CAPTIONS, name="train", **keys):
        config = parse_config({"datasets": {name: {"source": source, "pipeline": pipeline, **keys}}})
        [snapshot] = index_dataset(config.dataset(name), Index(str(tmp_path / "index")))
        return snapshot

    return start


def printed_lines(error):
    """The config lines that a refusal prints."""
    return [yaml.safe_load(line) for line in re.findall(r"`(\w+: [^`]+)`", str(error.value))]


def shard_of(data, count, uncaptioned):
    samples = [
        (f"{n:03}", {"png": png(4), "json": b'{"n": %d}' % n} | ({} if n in uncaptioned else {"txt": b"a"}))
        for n in range(count)
    ]
    return {"type": "webdataset", "shards": str(write_shard(data / "0.tar", samples))}


def test_training_may_lose_five_percent_and_evaluation_nothing(start, data, caplog):
    source = shard_of(data, 20, {7})
    assert len(start(source, PAIRS)) == 19
    assert "1 x it has no txt field (0.tar/007)" in caplog.text
    with pytest.raises(ConfigError, match="evaluation dataset must be complete"):
        start(source, PAIRS, "validation")
    with pytest.raises(ConfigError, match="at most 5%"):
        start(shard_of(data, 19, {7}), PAIRS)


def test_the_printed_line_accepts_the_loss_in_silence_and_changes_no_index(start, data, caplog, tmp_path):
    source = shard_of(data, 3, {1})
    with pytest.raises(ConfigError) as error:
        start(source, PAIRS)
    stored = sorted((tmp_path / "index").rglob("*"))
    assert names(start(source | printed_lines(error)[-1], PAIRS)) == ["0.tar/000", "0.tar/002"]
    assert not caplog.text and sorted((tmp_path / "index").rglob("*")) == stored
    with pytest.raises(ConfigError, match=r"more than `max_lost_share: 0\.3`"):
        start(source | {"max_lost_share": 0.3}, PAIRS)


def test_a_record_that_the_config_leaves_out_is_no_loss(start, data, caplog):
    source = shard_of(data, 20, {7})
    assert len(start(source | {"where": "n > 15"}, PAIRS, "validation")) == 4
    assert len(start(source | {"exclude": "007"}, PAIRS, "validation")) == 19
    refused = []
    for portion in ([0, 0.5], [0.5, 1]):
        try:
            start(source | {"portion": portion}, PAIRS, "validation")
        except ConfigError:
            refused.append(portion)
    assert len(refused) == 1 and not caplog.text


def test_a_filter_does_not_hide_a_loss(start, data):
    with pytest.raises(ConfigError, match=r"50\.0% of the records are lost"):
        start(shard_of(data, 40, {0}) | {"where": "n < 2"}, PAIRS)


def test_a_missing_file_may_be_excluded(start, data):
    write_files(data, {"a.png": png(4), "t.csv": "file_name,text\na.png,a\ngone.png,b\n"})
    source = {"type": "table", "files": str(data / "t.csv")}
    with pytest.raises(ConfigError, match=r"its file is missing \(gone.png\)"):
        start(source, PAIRS, "test")
    assert names(start(source | {"exclude": "gone.png"}, PAIRS, "test")) == ["a.png"]


def test_stray_files_in_a_shard_are_no_loss(start, data, caplog):
    strays = [(name, b"x") for name in ("README.txt", "LICENSE", "info.json", "pack.py", "._a.png")]
    shard = write_members(data / "0.tar", [*strays, ("a.png", png(4)), ("a.txt", b"a")])
    assert names(start({"type": "webdataset", "shards": str(shard)}, PAIRS, "val")) == ["0.tar/a"]
    assert not caplog.text


DAMAGE = {
    "cut in a member": lambda whole: whole[:1600],
    "cut between members": lambda whole: whole[:2048],
    "an error page": lambda whole: b"<html>403</html>",
    "empty": lambda whole: b"",
    "reserved and never filled": lambda whole: whole[:2048] + bytes(2 << 20),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_one_unreadable_shard_among_many_is_refused(start, data, damage):
    for number in range(25):
        shard = write_shard(data / f"{number}.tar", [("a", {"txt": b"a" * 99}), ("b", {"txt": b"b"})])
    shard.write_bytes(DAMAGE[damage](shard.read_bytes()))
    source = {"type": "webdataset", "shards": str(data)}
    with pytest.raises(ConfigError, match=r"incomplete.*24\.tar") as error:
        start(source)
    assert len(start(source | printed_lines(error)[-1])) >= 48
    assert len(start(source | {"shards": f"{data}/{{0..23}}.tar"})) == 48


def numbered(stem, numbers, total, end=""):
    return [f"{stem}-{number:05}-of-{total:05}{end}" for number in numbers]


def write_set(data, kind, stems, pattern=""):
    for stem in stems:
        if kind == "parquet":
            write_parquet(data / f"{stem}.parquet", {"text": [stem]})
        else:
            write_shard(data / f"{stem}.tar", [("a", {"txt": stem.encode()})])
    return {"type": kind, "files" if kind == "parquet" else "shards": f"{data}{pattern}"}


every_kind = pytest.mark.parametrize("kind", ["parquet", "webdataset"])


@every_kind
@pytest.mark.parametrize(
    ("stems", "pattern", "missing"),
    [
        (numbered("train", [0, 2, 3], 4), "", "train-00001-of-00004"),
        (numbered("train", [0, 2, 3], 4), "/train-*", "train-00001-of-00004"),
        (numbered("train", [0], 2, "-0af3"), "", "train-00001-of-00002-*"),
        (["00000", "00001", "00003"], "", "00002"),
        (["shard-9", "shard-0", "shard-1"], "", "shard-2"),
        (["a/0", "a/1", "a/2", "b/0", "b/2"], "/*/*", "b/1"),
    ],
)
def test_a_gap_in_numbered_files_is_refused(start, data, kind, stems, pattern, missing):
    with pytest.raises(ConfigError, match=rf"numbered set \({re.escape(missing)}\."):
        start(write_set(data, kind, stems, pattern))


@every_kind
@pytest.mark.parametrize(
    ("stems", "pattern"),
    [
        (numbered("train", [0, 2], 4), "/train-0000[02]-*"),
        (numbered("0/train", [0], 2) + numbered("1/train", [1], 2), "/*/*"),
        ([f"part-{number}-of-3" for number in (1, 2, 3)], ""),
        (["disk0/0", "disk1/1", "disk0/2"], "/*/*"),
        (["00098", "00099"], ""),
        (["2019", "2020", "2022"], ""),
        (["2024-01-01", "2024-01-02", "2024-01-05"], ""),
        (["n01440764", "n01443537", "n01484850"], ""),
        (["rows-0", "rows-1000", "rows-2000"], ""),
        (["day=1/part.0", "day=1/part.2"], "/*/*"),
    ],
)
def test_other_numbers_in_file_names_are_no_gap(start, data, kind, stems, pattern, caplog):
    assert len(start(write_set(data, kind, stems, pattern))) == len(stems) and not caplog.text


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("parquet", numbered("train", [0], 1), numbered("train", [0, 1], 2)),
        ("webdataset", numbered("train", [0], 1), numbered("train", [0, 1], 2)),
        ("parquet", numbered("en/train", [0], 1), numbered("fr/train", [0, 1], 2)),
        ("parquet", ["a/test/0"], ["b/test/0", "b/test/1"]),
        ("webdataset", ["train-0"], ["val-0", "val-1"]),
    ],
)
def test_two_sets_are_refused_with_a_line_for_each_answer(start, data, kind, first, second):
    source = write_set(data, kind, first + second)
    with pytest.raises(ConfigError, match="several") as error:
        start(source)
    assert [len(start(source | line)) for line in printed_lines(error)] == [1, 2, 3]


def test_a_table_in_two_formats_is_refused(start, data):
    rows = {
        "metadata.csv": "file_name,text\na.png,a",
        "metadata.jsonl": '{"file_name": "a.png", "text": "a"}',
    }
    with pytest.raises(ConfigError, match="subsets, splits or copies"):
        start({"type": "table", "files": str(write_files(data, {"a.png": png(4), **rows}))})


def test_unfinished_shards_are_skipped(start, data):
    source = write_set(data, "webdataset", ["0", "_temporary/0/1", "v2.incomplete/1", "x"], "/**/*")
    (data / "x.tar").rename(data / "1.tar.part")
    assert names(start(source)) == ["0.tar/a"]


@pytest.mark.parametrize(
    "entry", ["cat/b", "cat/b.png", "b.png", "./cat/b.png", "cat\\b.txt", "{root}/cat/b.png"]
)
def test_exclude_accepts_a_file_name(start, data, entry):
    write_files(
        data,
        {f"cat/{stem}.{end}": png(4) if end == "png" else "x" for stem in "ab" for end in ("png", "txt")},
    )
    assert names(start({"type": "folder", "root": str(data), "exclude": entry.format(root=data)})) == [
        "cat/a"
    ]


@pytest.mark.parametrize("entry", ["001", "001.png", "0.tar/001", "0.tar/001.png"])
def test_exclude_accepts_a_members_name(start, data, entry):
    assert names(start(shard_of(data, 2, ()) | {"exclude": entry})) == ["0.tar/000"]


def test_exclusions_that_miss_are_refused(start, data, tmp_path, caplog):
    source = {
        "type": "folder",
        "root": str(write_files(data, {"007.txt": "a", "x/a.txt": "a", "a.txt": "a"})),
    }
    with pytest.raises(ConfigError, match="exclude: no record is named 'other'"):
        start(source | {"exclude": ["007", "other"]})
    with pytest.raises(ConfigError, match="names several records, such as '/a' and 'x/a'"):
        start(source | {"exclude": "a.txt"})
    assert names(start(source | {"exclude": "/a"})) == ["007", "x/a"]

    listed = source | {"exclude_file": str(tmp_path / "list")}
    for line in ("007,dmca", "7", "007.jpg", "dmca\t007.txt", "X/A", "/mnt/old/x/a.txt"):
        write_files(tmp_path, {"list": line})
        with pytest.raises(ConfigError, match=r"exclude_file: no record is named .*did you mean"):
            start(listed)
    write_files(tmp_path, {"list": "007\nof/another/dataset/a.png\n"})
    assert names(start(listed)) == ["a", "x/a"] and not caplog.text


def test_deny_must_name_a_record_of_this_or_an_earlier_snapshot(start, data):
    source = {"type": "folder", "root": str(write_files(data, {"x/a.txt": "a", "x/b.txt": "b"}))}
    with pytest.raises(ConfigError, match=r"deny: no record is named 'b.txt' \(did you mean 'x/b'\?\)"):
        start(source, deny=["x/a", "b.txt"])
    (data / "x/b.txt").unlink()
    assert names(start(source, deny=["x/b.txt"])) == ["x/a"]


def test_deny_is_not_satisfied_by_a_record_of_another_source(start, data):
    write_files(data, {"flat/b.txt": "b", "nested/x/a.txt": "a", "nested/x/b.txt": "b"})
    start({"type": "folder", "root": str(data / "flat")})
    with pytest.raises(ConfigError, match="did you mean 'x/b'"):
        start({"type": "folder", "root": str(data / "nested")}, deny=["b.txt"])


def test_a_table_file_of_another_size_is_indexed_at_the_next_start(data):
    write_files(data, {"rows.csv": "file_name,text\na.png,a\n", "a.png": "first"})
    source = {"type": "table", "files": str(data / "rows.csv")}
    config = {"server": {"index_dir": str(data.parent / "index")}, "datasets": {"train": {"source": source}}}
    config["datasets"]["train"]["pipeline"] = {"type": "recipe", "batch": {"x": {"text": "image"}}}
    for content in ("first", "the second"):
        (data / "a.png").write_text(content)
        with LocalLoader(config, batch_size=1, workers=0) as loader:
            assert next(iter(loader))["x"] == [content]


def test_deny_accepts_a_file_name(data, tmp_path):
    source = {"type": "folder", "root": str(write_files(data, {"a.txt": "kept", "b.txt": "taken down"}))}
    dataset = {"source": source, "pipeline": CAPTIONS, "deny": ["b.txt"]}
    config = {"server": {"index_dir": str(tmp_path / "index")}, "datasets": {"train": dataset}}
    with LocalLoader(config, batch_size=2, workers=0) as loader:
        assert next(iter(loader))["captions"] == ["kept", "kept"]
