"""The keys that every source has: `fields`, `portion` and `portion_by`."""

import json
from fractions import Fraction

import pytest
import xxhash

from batchproto import batch_pb2 as pb
from batchserver.config.files import load_config
from batchserver.core.errors import ConfigError
from batchserver.core.records import IMAGE_FIELDS, Needs
from batchserver.datasets import index_dataset, open_dataset
from batchserver.index import Index
from batchserver.sources.folders.image_folder import ImageFolder
from batchserver.sources.tables.jsonl import JsonLines
from support.indexing import Asking, BySize, names, png, served, warnings, write_files, write_lines
from support.shards import tar_source, write_shard

ANYTHING = Asking(Needs())


def share(key):
    return Fraction(xxhash.xxh3_64_intdigest(key.encode()), 2**64)


def test_fields_renames_for_the_index_and_for_reading(tmp_path):
    both = {"input.png": png(8, 4), "png": png(2, 2), "prompt": b"wanted", "txt": b"other"}
    samples = [("a", both), ("b", {"png": png(2, 2), "prompt": b"x"}), ("c", {"input.png": b"", "txt": b"x"})]
    source = tar_source(
        write_shard(tmp_path / "0.tar", samples), fields={"image": "input.png", "txt": "prompt"}
    )
    selector = BySize(Needs((("png", *IMAGE_FIELDS), "txt"), image_size=True))
    snapshot, [record] = served(source, selector, tmp_path / "index")
    assert record.fields == {"image": png(8, 4), "txt": b"wanted"}
    assert snapshot.buckets == [(8, 4)]
    assert sorted(names for _, names in snapshot.left_out.values()) == [["0.tar/b"], ["0.tar/c"]]


def test_a_renamed_json_is_what_where_and_map_see(tmp_path):
    samples = [(str(n), {"meta": b'{"n": %d}' % n, "json": b'{"n": 9}'}) for n in range(3)]
    source = tar_source(write_shard(tmp_path / "0.tar", samples), fields={"json": "meta"}, where="n == 1")
    _, [record] = served(source, Asking(Needs(json=True)), tmp_path / "index")
    assert record.metadata == {"key": "1", "json": {"n": 1}}


def test_fields_that_do_nothing_are_refused(tmp_path):
    write_shard(tmp_path / "0.tar", [("a", {"prompt": b"x"})])
    write_shard(tmp_path / "1.tar", [("b", {"other": b"x"})])
    shard = tmp_path / "*.tar"
    selector = Asking(Needs(optional=("txt",)))
    for fields, error in [({"prompt": "txt"}, '{"txt": "prompt"}'), ({"txt": "promt"}, "the field 'promt'")]:
        with pytest.raises(ConfigError, match=error):
            served(tar_source(shard, fields=fields), selector, tmp_path / "index")
    assert not warnings(served(tar_source(shard, fields={"txt": "prompt"}), selector, tmp_path / "index")[0])


def test_servers_with_other_fields_have_other_signatures(tmp_path):
    shard = write_shard(tmp_path / "0.tar", [("a", {"png": png(32, 32), "a": b"1", "b": b"2"})])
    described = []
    for stored in "ab":
        source = {"type": "webdataset", "shards": str(shard), "fields": {"cls": stored}}
        document = {"datasets": {"train": {"source": source, "pipeline": {"type": "class_conditional"}}}}
        config = load_config(document).dataset("train")
        dataset = open_dataset(config, index_dataset(config, Index(str(tmp_path / "index"))))
        described.append(dataset.describe(pb.DescribeRequest(batch_size=1, world_size=1)))
    assert described[0].sources[0].fingerprint == described[1].sources[0].fingerprint
    assert described[0].signature != described[1].signature


def test_portions_go_by_the_hash_of_the_name_and_hold_as_data_grows(tmp_path):
    index = Index(str(tmp_path / "index"))
    files = [f"cat/{n}.png" for n in range(60)]

    def source(portion):
        return ImageFolder.parse({"root": str(tmp_path / "data"), "portion": portion}, "source")

    write_files(tmp_path / "data", dict.fromkeys(files[:30], b"x"))
    earlier = index.ensure(source([0.8, 1]), ANYTHING)
    write_files(tmp_path / "data", dict.fromkeys(files[30:], b"x"))
    train = index.ensure(source([0, 0.8]), ANYTHING)
    validation = index.ensure(source([0.8, 1]), ANYTHING)
    assert set(names(train)) == {name for name in files if share(name) < 0.8}
    assert set(names(validation)) == set(files) - set(names(train)) > set(names(earlier))
    assert not warnings(validation)

    assert index.find(source([0.8, 1]), ANYTHING, earlier.fingerprint)
    assert index.find(source([0.7, 1]), ANYTHING, earlier.fingerprint) is None


@pytest.mark.parametrize("portion_by", ["patient", "who.id", "json.who.id"])
def test_portion_by_keeps_groups_together(tmp_path, portion_by):
    samples = [
        (str(n), {"patient": f"{n % 10}\n".encode(), "json": json.dumps({"who": {"id": n % 10}}).encode()})
        for n in range(40)
    ]
    shard = write_shard(tmp_path / "0.tar", [*samples, ("none", {"txt": b"x"})])
    snapshot, _ = served(
        tar_source(shard, portion=[0, 0.5], portion_by=portion_by), ANYTHING, tmp_path / "index"
    )
    assert names(snapshot) == [f"0.tar/{n}" for n in range(40) if share(str(n % 10)) < 0.5]
    assert snapshot.left_out[f"it has no {portion_by} for `portion_by`"] == (1, ["0.tar/none"])


def test_a_portion_by_row_keeps_the_index_that_had_no_portion_by(tmp_path):
    keys = {"path": write_lines(tmp_path / "a.jsonl", [{"id": n} for n in range(9)]), "portion": [0, 0.5]}
    pin = served(JsonLines.parse(keys, ""), ANYTHING, tmp_path / "index")[0].fingerprint
    for more in ({}, {"snapshot": pin}):
        by_row = JsonLines.parse(keys | {"portion_by": "__row__"} | more, "")
        assert served(by_row, ANYTHING, tmp_path / "index")[0].fingerprint == pin


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"portion": 0.98}, "a start and an end"),
        ({"portion": [0, 98]}, "must rise"),
        ({"portion": [0.5, 0.5]}, "must rise"),
        ({"portion_by": "id"}, "needs a `portion`"),
        ({"fields": ["txt"]}, "as in {txt: prompt}"),
    ],
)
def test_wrong_keys_are_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        tar_source("a.tar", **keys)
