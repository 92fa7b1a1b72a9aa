"""The guarantees of every source, for Parquet and Arrow, and their errors."""

import datetime
import json
import subprocess
import sys

import pyarrow as pa
import pytest

from batchserver import LocalLoader
from batchserver.core.errors import BadRecord, ConfigError, ReadError, SourceChanged
from batchserver.core.records import IMAGE_FIELDS, Needs
from batchserver.index import Index
from batchserver.sources.columnar.source import Arrow, Parquet
from batchserver.sources.files.splits import split_of
from batchserver.storage.local import LocalStore
from support.changing import overwrite_unseen
from support.columnar import images, png, write_arrow, write_parquet
from support.indexing import Asking, BySize, all_entries, names, read_all

CAPTIONED = Asking(Needs((IMAGE_FIELDS, "txt")))


def rows(first, count):
    numbers = range(first, first + count)
    return {
        "image": images([png(number, (24, 16) if number % 2 else (16, 24)) for number in numbers]),
        "text": [f"row {number}" for number in numbers],
        "label": list(numbers),
    }


class Format:
    def __init__(self, name):
        self.source = Arrow if name == "arrow" else Parquet
        self.name = name

    def write(self, stem, table):
        path = stem.with_suffix(self.source.suffix)
        if self.name == "arrow":
            return write_arrow(path, table, 5)
        return write_parquet(path, table, self.name, row_group_size=5)


@pytest.fixture(params=["4.6", "before 4.1", "arrow"])
def form(request):
    return Format(request.param)


@pytest.fixture
def index(tmp_path):
    return Index(str(tmp_path / "index"))


def test_filters_and_buckets(form, tmp_path, index):
    path = form.write(tmp_path / "a", rows(0, 12))
    source = form.source(files=path, where="label >= 3", exclude=f"{path.name}:4")
    snapshot = index.ensure(source, BySize(Needs(("image",), image_size=True)))
    assert snapshot.buckets == [(16, 24), (24, 16)]
    assert [int(name.partition(":")[2]) for name in names(snapshot)] == [6, 8, 10, 3, 5, 7, 9, 11]

    # `map` wants the json field, and `check` any other, of a snapshot that was made without them.
    [record] = source.read(snapshot.entries([3]), Needs(("txt",), optional=("absent",), json=True))
    assert record.fields == {"txt": b"row 3"}
    assert record.metadata == {"key": f"{path.name}:3", "json": {"text": "row 3", "label": 3}}


def test_shares_and_older_snapshots(form, tmp_path, index):
    for split, first in (("train", 0), ("test", 20)):
        form.write(tmp_path / "set" / f"{split}-00001-of-00003", rows(first, 6))
    train = form.source(files=tmp_path / "set", split="train")
    old = index.ensure(train, CAPTIONED)
    form.write(tmp_path / "set" / "train-00000-of-00003", rows(6, 6))
    for share in range(2):
        index.build_share(train, CAPTIONED, share, 2)
    assert len(index.ensure(train, CAPTIONED)) == 12

    found = index.find(train, CAPTIONED, old.fingerprint)
    captions = [record.fields["txt"] for record in train.read(all_entries(found), CAPTIONED.needs())]
    assert captions == [b"row %d" % number for number in range(6)]
    assert index.find(form.source(files=tmp_path / "set", split="test"), CAPTIONED, old.fingerprint) is None
    assert len(index.ensure(form.source(files=tmp_path / "set", split="train+test"), CAPTIONED)) == 18


def test_a_mixture_with_a_cache_and_a_bad_image_resumes_on_more_ranks(tmp_path):
    table = rows(0, 12)
    table["image"] = images([b"no image" if number == 5 else png(number) for number in range(12)])
    write_parquet(tmp_path / "a.parquet", table, "4.1 to 4.5")
    write_arrow(
        tmp_path / "b.arrow", {"photo": rows(100, 12)["image"], "label": [0] * 12, "n": range(100, 112)}
    )
    sources = {
        "a": {"type": "parquet", "files": str(tmp_path / "a.parquet")},
        "b": {"type": "arrow", "files": str(tmp_path / "b.arrow"), "fields": {"cls": "n"}},
    }
    batch = {
        "pixels": {"image": "image", "steps": [{"center_crop": {"size": 8}}]},
        "labels": {"integer": "cls"},
    }
    mixture = {"type": "mixture", "sources": {name: {"weight": 1, "source": sources[name]} for name in "ab"}}
    dataset = {"source": mixture, "pipeline": {"type": "recipe", "batch": batch}, "cache": {"size": "8MB"}}
    config = {"server": {"index_dir": str(tmp_path / "index")}, "datasets": {"train": dataset}}

    def loader(**options):
        return LocalLoader(config, seed=3, max_bad_share=1, **options)

    def labels(batch):
        assert (batch["pixels"][:, 0, 0, 0] * 255).round().tolist() == batch["labels"].tolist()
        return batch["labels"].tolist()

    with loader(batch_size=4) as whole:
        batches = iter(whole)
        next(batches)
        state = whole.state_dict()
        rest = [labels(batch) for batch in batches]
        # The sources have equal turns in every 64, which is more than two epochs here.
        again = {label for _ in range(4) for batch in whole for label in labels(batch)}
    assert again == {*range(12), *range(100, 112)} - {5}
    for rank in range(2):
        with loader(batch_size=2, rank=rank, world_size=2) as resumed:
            resumed.load_state_dict(state)
            assert [labels(batch) for batch in resumed] == [step[2 * rank : 2 * rank + 2] for step in rest]


def test_portion_by_a_column_keeps_groups_together(form, tmp_path, index):
    path = form.write(
        tmp_path / "a", {**rows(0, 40), "user": [f"user {number % 10}" for number in range(40)]}
    )
    users = []
    for portion in ([0, 0.5], [0.5, 1]):
        snapshot = index.ensure(form.source(files=path, portion=portion, portion_by="user"), CAPTIONED)
        users.append({int(name.partition(":")[2]) % 10 for name in names(snapshot)})
        assert len(snapshot) == 4 * len(users[-1])
    assert sorted([*users[0], *users[1]]) == list(range(10))


def test_a_shuffled_read_costs_the_rows_own_bytes_and_never_loads_pyarrow(tmp_path, index, monkeypatch):
    contents = [bytes([number]) * 50_000 for number in range(100)]
    path = write_parquet(tmp_path / "a.parquet", {**rows(0, 100), "image": images(contents)})
    lengths = []
    read = LocalStore.read

    def counting_read(store, spans):
        lengths.extend(span.length for span in spans if span.name == "a.parquet")
        return read(store, spans)

    monkeypatch.setattr(LocalStore, "read", counting_read)
    source = Parquet(files=path)
    snapshot = index.ensure(source, CAPTIONED)
    # Footers and spot checks take 64 KiB each, however large the file is.
    assert sum(length for length in lengths if length != 64 << 10) < 0.02 * path.stat().st_size
    lengths.clear()
    source.read(snapshot.entries([70, 3, 41]), CAPTIONED.needs())
    assert lengths == [50_004] * 3

    script = f"""
import sys
from batchserver.core.records import Needs
from batchserver.index import Index
from batchserver.sources.columnar.source import Parquet
entries = Index({str(tmp_path / "index")!r}).load({snapshot.fingerprint!r}).entries([7])
[record] = Parquet(files={str(path)!r}).read(entries, Needs(("image", "txt")))
print(record.fields["txt"], "pyarrow" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "b'row 7' False\n"


def test_null_images_are_counted_by_name(form, tmp_path, index):
    column = pa.array([{"bytes": png(0)}, None, {"bytes": None, "path": "/x.png"}], images([]).type)
    path = form.write(tmp_path / "a", {"image": column, "caption": ["a", "b", "c"]})
    snapshot = index.ensure(form.source(files=path), CAPTIONED)
    assert names(snapshot) == [f"{path.name}:0"]
    assert list(snapshot.left_out.values()) == [(2, [f"{path.name}:1", f"{path.name}:2"])]


def test_odd_small_columns(form, tmp_path):
    table = {
        "taken": pa.array([datetime.datetime(2020, 1, 2, 3, 4, 5)], pa.timestamp("ns")),
        "hash": pa.array([b"\xff\x00"], pa.binary(2)),
        "kind": pa.array(["photo"]).dictionary_encode(),
        "camera.make": [{"name": "x", "safe": True}],
        "label": [-1],
    }
    source = form.source(files=form.write(tmp_path / "a", table))
    _, [record] = read_all(source, tmp_path / "index", "json", "hash", "kind", "cls", "camera.make")
    assert json.loads(record.fields.pop("json")) == {
        "taken": "2020-01-02 03:04:05.000000000",
        "hash": "/wA=",
        "kind": "photo",
        "camera.make": {"name": "x", "safe": True},
        "label": -1,
    }
    assert record.fields == {
        "hash": b"\xff\x00",
        "kind": b"photo",
        "camera.make": b'{"name":"x","safe":true}',
    }


def with_classes(*classes):
    features = {"label": {"_type": "ClassLabel", "names": classes}}
    return pa.table(rows(0, 1), metadata={"huggingface": json.dumps({"info": {"features": features}})})


URLS = {"URL": ["https://example.com/a.jpg"], "TEXT": ["a"]}
REFUSALS = {
    "urls": ([URLS], {}, "the column 'URL' holds text.*img2dataset"),
    "named urls": ([{**rows(0, 1), "link": ["x"]}], {"fields": {"image": "link"}}, "'link' holds text"),
    "two images": ([{"a": [png(0)], "b": [png(1)], "text": ["a"]}], {}, "any of the columns 'a', 'b'"),
    "a list of images": ([{"all": [[png(0)]], "text": ["a"]}], {}, "The columns are 'all.0', 'text'"),
    "no caption": ([{"image": [png(0)], "prompt": ["a"]}], {}, "no column gives the txt field.*'prompt'"),
    "a typo": ([rows(0, 1)], {"fields": {"txt": "promt"}}, "`fields` names the column 'promt', but.*'text'"),
    "other columns": (
        [rows(0, 1), {**rows(0, 1), "x": [1]}],
        {"where": "x > 0"},
        "0.parquet and .*1.parquet.*column 'x'",
    ),
    "other classes": (
        [with_classes("a", "b"), with_classes("b", "a")],
        {"where": "label > 0"},
        "different class names",
    ),
    "no splits": ([rows(0, 1)], {"split": "train"}, "no file is named after a split"),
    "the hub": ([], {"files": "https://huggingface.co/datasets/a/b"}, "write hf://"),
    "no files": ([], {}, r"^files: .*\*\*/\*.parquet matches no file"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals_name_the_fix(tmp_path, index, case):
    tables, keys, message = REFUSALS[case]
    for number, table in enumerate(tables):
        write_parquet(tmp_path / "set" / f"{number}.parquet", table)
    with pytest.raises(ConfigError, match=message):
        index.ensure(Parquet(**{"files": tmp_path / "set", **keys}), CAPTIONED)


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("data/train-00000-of-00005.parquet", "train"),
        ("data/test_hard-00000-of-00001-0a1b2c3d4e5f6071.parquet", "test_hard"),
        ("default/partial-validation/0000.parquet", "validation"),
        ("data/extra-00000-of-00001.parquet", "extra"),
        ("test/shard-00000-of-00002.parquet", "test"),
        ("train-2023-00000-of-00002.parquet", "train"),
        ("my_set-train.arrow", "train"),
        ("extra/data-00000-of-00002.arrow", "extra"),
        ("latest/contest_0.parquet", None),
        ("00001.parquet", None),
    ],
)
def test_splits_go_by_names(name, split):
    assert split_of(name, f"/home/dev/test/{name}") == split


def test_a_file_that_changes_under_its_snapshot(tmp_path, index):
    path = write_parquet(tmp_path / "plain.parquet", rows(0, 4))
    source = Parquet(files=path)
    entries = all_entries(index.ensure(source, CAPTIONED))
    data = path.read_bytes()
    overwrite_unseen(path, data[1:] + b" ")
    with pytest.raises(SourceChanged, match=r"plain\.parquet, row group 0 has changed"):
        source.read(entries, CAPTIONED.needs())
    path.write_bytes(data[:-1])
    with pytest.raises(SourceChanged, match="when it was indexed"):
        source.read(entries, CAPTIONED.needs())
    with pytest.raises(ConfigError, match=r"plain\.parquet cannot be read.*fetch or write the file again"):
        index.ensure(source, CAPTIONED)


def test_a_damaged_page_spoils_its_own_rows_alone(tmp_path, index):
    path = write_parquet(
        tmp_path / "a.parquet", rows(0, 4), "4.1 to 4.5", row_group_size=2, write_page_checksum=True
    )
    source = Parquet(files=path)
    entries = all_entries(index.ensure(source, CAPTIONED))
    overwrite_unseen(path, path.read_bytes().replace(b"PNG", b"png", 1))
    records = source.read(entries, CAPTIONED.needs())
    assert [isinstance(record, BadRecord) for record in records] == [True, True, False, False]
    assert str(records[0]) == f"{path}, row group 0 cannot be read: a page fails its checksum"


def test_failing_storage_is_not_taken_for_damage(form, tmp_path, index, monkeypatch):
    source = form.source(files=form.write(tmp_path / "a", rows(0, 4)), spool_dir=str(tmp_path / "spool"))
    entries = all_entries(index.ensure(source, CAPTIONED))

    def fail(store, spans):
        raise ReadError("the mount is gone")

    monkeypatch.setattr(LocalStore, "read", fail)
    with pytest.raises(ReadError, match="the mount is gone"):
        source.read(entries, Needs(("cls",)))
