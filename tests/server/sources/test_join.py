"""The `join` key: which row each record gets, and what that does to indexes, caches, copies and cursors."""

import io
import json
import re
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml

from batchclient import CursorMismatch
from batchserver import LocalLoader
from batchserver.config.schema import WeightedSource
from batchserver.core.errors import ConfigError
from batchserver.core.records import Needs
from batchserver.core.settings import import_object
from batchserver.datasets.records.indexed import StoredRecords
from batchserver.index import Index
from batchserver.sources import SOURCE_TYPES
from support.indexing import Asking, all_entries, png, served, write_files, write_lines, write_zip
from support.preparing import prepare, story, with_copy
from support.shards import write_shard

KEYS = [f"{number:04}" for number in range(12)]
TEXT = {"type": "recipe", "batch": {"text": {"text": "txt"}}}
WITH_IMAGES = {
    "type": "recipe",
    "batch": TEXT["batch"] | {"image": {"image": "png", "steps": [{"resize": [8, 8]}]}},
}


def source_of(type, **keys):
    return import_object(SOURCE_TYPES[type]).parse(keys, "source")


def parquet(path, **columns):
    pq.write_table(pa.table(columns), path)
    return str(path)


def shards(folder, keys=KEYS, first=0):
    for number, start in enumerate(range(0, len(keys), 6), first):
        samples = [
            (
                key,
                {
                    "png": png(32, 32 + 32 * (int(key) % 2)),
                    "txt": b"old",
                    "json": b'{"uid": "u%d"}' % int(key),
                },
            )
            for key in keys[start : start + 6]
        ]
        write_shard(folder / f"shards/{number}.tar", samples)
    return {"type": "webdataset", "shards": str(folder / "shards")}


@pytest.fixture
def values(tmp_path):
    """Return a function that gives one field of each of a source's records, by name."""

    def values(source, field="txt"):
        _, records = served(source_of(**source), Asking(Needs((field,))), tmp_path / "index")
        return {record.name: record.fields[field].decode() for record in records}

    return values


@pytest.fixture
def pictures(tmp_path):
    """Return a function that writes images and a table, and gives the source that joins them."""

    def pictures(names, table, file="table.csv", by="id", **keys):
        write_files(tmp_path, {f"images/{name}": png(8) for name in names} | {file: table})
        join = {"files": str(tmp_path / file), "by": by, **keys}
        return {"type": "folder", "root": str(tmp_path / "images"), "join": join}

    return pictures


def config_of(tmp_path, source, pipeline=TEXT, **keys):
    dataset = {"source": source, "pipeline": pipeline, **keys}
    return {"server": {"index_dir": str(tmp_path / "index")}, "datasets": {"train": dataset}}


def epoch(config, state=None, on_mismatch="raise"):
    with LocalLoader(config, batch_size=1) as loader:
        if state:
            loader.load_state_dict(state, on_mismatch)
        return [(loader.last_batch.names[0], batch["text"][0]) for batch in loader]


def cursor(config, steps=2):
    with LocalLoader(config, batch_size=1) as loader:
        list(zip(range(steps), loader, strict=False))
        return loader.state_dict()


def every_source(folder):
    root = write_files(folder / "pets", {"cat/a.png": png(8), "cat/a.txt": "old"})
    write_shard(folder / "0.tar", [("a", {"png": png(8), "txt": b"old"})])
    write_files(folder, {"list.txt": "cat/a.png 0\n", "rows.csv": "file_name,text\ncat/a.png,old\n"})
    rows = parquet(folder / "rows.parquet", image=[png(8)], text=["old"], id=["a"])
    return {
        "folder": {"root": str(root)},
        "image_folder": {"root": str(root)},
        "caption_folder": {"root": str(root / "cat")},
        "webdataset": {"shards": str(folder / "0.tar")},
        "datalist": {"list_file": str(folder / "list.txt"), "root": str(root)},
        "table": {"files": str(folder / "rows.csv"), "root": str(root)},
        "parquet": {"files": rows},
        "jsonl": {"path": write_lines(folder / "lines.jsonl", [{"id": "a"}])},
    }


@pytest.mark.parametrize("kind", sorted(set(SOURCE_TYPES) - {"arrow"}))
def test_every_source_takes_a_join_and_keeps_its_fingerprint(tmp_path, kind):
    keys = every_source(tmp_path)[kind]
    by = {"key": "id"} if kind in ("parquet", "jsonl") else "key"
    join = {"files": parquet(tmp_path / "new.parquet", key=["a"], caption=["new"]), "by": by}
    snapshot, [record] = served(
        source_of(kind, **keys, join=join), Asking(Needs(("txt",))), tmp_path / "index"
    )
    assert record.fields == {"txt": b"new"}
    plain, _ = served(source_of(kind, **keys), Asking(Needs(optional=("txt",))), tmp_path / "index")
    assert snapshot.fingerprint == plain.fingerprint


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("0007.png", "7"),
        ("0007.png", "7.0"),
        ("7.png", "0007"),
        ("cats/a.png", "cats\\a.png"),
        ("cats/a.png", "./cats/A.PNG"),
        ("cats/a.png", "a"),
        ("cats/a.png", "images/cats/a.png"),
        ("v1.2.png", "v1.2"),
        (unicodedata.normalize("NFD", "café.png"), "CAFÉ.png"),
    ],
)
def test_a_name_matches_however_it_is_spelled(pictures, values, name, key):
    assert list(values(pictures([name], f"id,text\n{key},found\n")).values()) == ["found"]


def test_the_nearest_spelling_wins(pictures, values):
    source = pictures(["7.png", "007.png", "a.png", "A.png"], "id,text\n007,w\nA.png,x\n7,y\na.png,z\n")
    assert values(source) == {"007": "w", "A": "x", "7": "y", "a": "z"}


def test_one_row_is_not_given_to_two_names(pictures, values):
    with pytest.raises(ConfigError, match="the row '1' fits both"):
        values(pictures(["cats/1.png", "dogs/1.png"], "id,text\n1,a cat\n"))


def test_a_table_reads_the_same_however_it_is_saved(tmp_path):
    saved = {
        "plain.csv": "key,caption,score\n0001,a cat,0.5\n0002,café,2.5\n",
        "excel.csv": "\ufeffScores;;\r\nScore;Key;Caption\r\n2,5;2;café\r\n;;\r\n0,5;1;a cat\r\n",
        "unicode.txt": "key\tcaption\tscore\r\n1.0\ta cat\t0.5\r\n2.0\tcafé\t2.5\r\n".encode("utf-16"),
        "columns.json": '{"caption":{"0001":"a cat","0002":"café"},"score":{"0001":0.5,"0002":2.5}}',
        "index.csv": ",caption,score\n0001,a cat,0.5\n0002,café,2.5\n",
    }
    write_files(tmp_path, saved)
    parquet(tmp_path / "floats.parquet", key=[1.0, 2.0], caption=["a cat", "café"], score=[0.5, 2.5])
    source = shards(tmp_path, ["0001", "0002"]) | {"where": "score > 1"}
    digests = set()
    for name in [*saved, "floats.parquet"]:
        joined = source_of(**source, join={"files": str(tmp_path / name), "by": "key"})
        snapshot, [record] = served(joined, Asking(Needs(("txt", "json"))), tmp_path / "index")
        assert record.fields["txt"].decode() == "café"
        assert json.loads(record.fields["json"]) == {"uid": "u2", "caption": "café", "score": 2.5}
        digests.add(snapshot.joins[0].digest)
        running = StoredRecords(WeightedSource("", joined), snapshot)
        assert running.read(all_entries(snapshot), Needs(("score",)))[0].fields == {"score": b"2.5"}
    assert len(digests) == 1


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["0,125", "1,375", "2"], ["0.125", "1.375", "2"]),
        (["1,5E-05", "0,5", " 2,5"], ["1.5e-05", "0.5", "2.5"]),
        (["#DIV/0!", "0,5", "2"], ["#DIV/0!", "0.5", "2"]),
        (["1.250,5", "1.200", "0,5"], ["1250.5", "1200", "0.5"]),
        (["1\xa0250,5", "1 200", "3"], ["1250.5", "1200", "3"]),
        (["1,250.5", "1,200", "0.5"], ["1250.5", "1200", "0.5"]),
        (["101,205,307", "101,205", "3"], ["101,205,307", "101,205", "3"]),
        (["1,375", "2", "3"], ["1,375", "2", "3"]),
        (["1,5", "1,5,7", "3"], ["1,5", "1,5,7", "3"]),
        (["1.375", "2.125", "3.001"], ["1.375", "2.125", "3.001"]),
    ],
)
def test_decimal_commas_make_numbers_unless_they_may_mean_something_else(pictures, values, cells, numbers):
    rows = "".join(f"{name};{cell}\n" for name, cell in zip("abc", cells, strict=True))
    source = pictures(["a.png", "b.png", "c.png"], f"id;score\n{rows}")
    assert list(values(source, "score").values()) == numbers


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("id;views\na;950\nb;1.200\n", "1.200 of the column 'views' may separate thousands"),
        ("id,text\na,x\n1.23457E+11,y\n", "table.csv:3, a spreadsheet has rounded the id"),
    ],
)
def test_numbers_that_a_spreadsheet_has_obscured_are_refused(pictures, values, table, message):
    with pytest.raises(ConfigError, match=message):
        values(pictures(["a.png", "123456789012.png"], table, on_missing="skip"), "image")


@pytest.mark.parametrize(("column", "field"), [("Caption", "txt"), ("Answer", "answer"), ("answer", "reply")])
def test_text_that_looks_like_numbers_keeps_its_spelling(tmp_path, pictures, column, field):
    source = pictures(["a.png", "b.png", "c.png"], f"id,{column}\na,2.50\nb,True\nc,1e5\n")
    source["fields"] = {"reply": "answer"} if field == "reply" else {}
    config = config_of(tmp_path, source, {"type": "recipe", "batch": {"text": {"text": field}}})
    assert dict(epoch(config)) == {"a": "2.50", "b": "True", "c": "1e5"}


def test_a_tables_text_keeps_its_commas_too(tmp_path):
    root = write_files(tmp_path / "data", {"a.png": png(8), "rows.csv": 'file_name,tags\na.png,"3,7"\n'})
    source = {"type": "table", "files": str(root / "rows.csv")}
    recipe = {"type": "recipe", "batch": {"text": {"text": "tags"}}}
    assert epoch(config_of(tmp_path, source, recipe)) == [("a.png", "3,7")]


@pytest.mark.parametrize("snapshot", ["auto", "stored"])
def test_recipes_that_share_an_index_read_a_column_as_a_number_and_as_text(tmp_path, snapshot):
    root = write_files(tmp_path / "data", {"a.png": png(8), "rows.csv": 'file_name,tags\na.png,"3,5"\n'})
    source = {"type": "table", "files": str(root / "rows.csv"), "snapshot": snapshot}
    for entry, expected in [("array", 3.5), ("text", "3,5")] * 2:
        recipe = {"type": "recipe", "batch": {"text": {entry: "tags"}}}
        assert epoch(config_of(tmp_path, source, recipe)) == [("a.png", expected)]


def test_a_record_without_a_row_is_refused_skipped_or_kept(tmp_path, values):
    source = shards(tmp_path, KEYS[:3])
    join = {"files": parquet(tmp_path / "new.parquet", key=KEYS[:2], txt=["new", None]), "by": "key"}
    for where in ((), "txt != x"):
        with pytest.raises(ConfigError, match=r"0.tar/0002 has no row.*on_missing: skip.*on_missing: keep"):
            values(source | {"join": join, "where": where})
    assert values(source | {"join": join, "exclude": "0002"}) == {"0.tar/0000": "new"}
    assert values(source | {"join": join | {"on_missing": "skip"}}) == {"0.tar/0000": "new"}
    assert list(values(source | {"join": join | {"on_missing": "keep"}}).values()) == ["new", "old", "old"]


def test_portions_follow_a_joined_column_although_rows_are_missing(tmp_path, values):
    artists = [f"artist {number // 2}" for number in range(10)]
    join = {"files": parquet(tmp_path / "new.parquet", key=KEYS[:10], artist=artists), "by": "key"}
    source = shards(tmp_path) | {"join": join | {"on_missing": "skip"}, "portion_by": "artist"}
    first, second = (values(source | {"portion": each}, "artist") for each in ([0, 0.5], [0.5, 1]))
    assert sorted([*first.values(), *second.values()]) == artists
    assert set(first.values()).isdisjoint(second.values())


def test_skipped_records_are_not_a_loss(tmp_path, caplog):
    join = {"files": parquet(tmp_path / "new.parquet", key=["0003"], txt=["new"]), "by": "key"}
    config = config_of(tmp_path, shards(tmp_path) | {"join": join | {"on_missing": "skip"}}, evaluation=True)
    assert epoch(config) == [("0.tar/0003", "new")]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(("rule", "expected"), [("first", "x"), ("last", "y"), ("list", '["x","y"]')])
def test_several_rows_need_a_rule(pictures, values, rule, expected):
    with pytest.raises(ConfigError, match=r"a has several rows.*on_duplicate: list"):
        values(pictures(["a.png"], "id,text\na,x\na,y\n"))
    assert values(pictures(["a.png"], "id,text\na,x\na,y\n", on_duplicate=rule)) == {"a": expected}


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        ("name,text\na,x\n", {}, "join.by: .* has no column 'id'; its columns are 'name', 'text'"),
        (",text\n0,x\n", {}, "has no column 'id'"),
        ("id,text\na,x\n", {"columns": "txet"}, "join.columns: there is no column 'txet'"),
        ("id,text\nb,x\n", {"on_missing": "keep", "columns": "text"}, "no records left|no record, such as a"),
        ("id,text\na,x,y\n", {}, "table.csv:2 cannot be read"),
        ("id,text,score\na,,1\n", {}, "it has no txt field"),
        ("id,text\n", {}, "the table has no rows"),
        ("id,text,caption\na,x,y\n", {}, r"choose one, as in `fields: \{txt: caption\}`"),
        ("id,text\na,x\n", {"by": {"id": "uid"}}, "must hold a record's 'uid'"),
        ("id,text\na,x\n", {"by": ["id", "text"]}, "must be one column"),
    ],
)
def test_mistakes_are_named(pictures, values, table, keys, message):
    with pytest.raises(ConfigError, match=message):
        values(pictures(["a.png"], table, **keys))


def test_a_table_that_matches_nothing_does_not_silently_keep_the_old_captions(tmp_path, values):
    join = {"files": parquet(tmp_path / "new.parquet", key=["x"], txt=["new"]), "on_missing": "keep"}
    for by in ("key", {"key": "uid"}):
        with pytest.raises(ConfigError, match=r"no record, such as 0.tar/0000, has a row"):
            values(shards(tmp_path) | {"join": join | {"by": by}})


def test_joins_follow_each_other_and_match_other_fields(tmp_path, values):
    artists = parquet(tmp_path / "artists.parquet", id=["u0", "u1"], artist=[7, 7])
    styles = parquet(tmp_path / "styles.parquet", artist=[7], style=["cubist"])
    join = [{"files": artists, "by": {"id": "uid"}}, {"files": styles, "by": {"artist": "artist"}}]
    source = shards(tmp_path, KEYS[:2]) | {"join": join, "fields": {"txt": "style"}}
    assert values(source) == {"0.tar/0000": "cubist", "0.tar/0001": "cubist"}


def test_joined_labels_replace_the_folders(pictures, values):
    names = ["x/a.png", "y/b.png"]
    assert values(pictures(names, "id,label\na,3.0\nb,1.0\n"), "cls") == {"x/a": "3", "y/b": "1"}
    source = pictures(names, "id,label\na,dog\nb,cat\n")
    with pytest.raises(ConfigError, match="list the labels' names in `classes`"):
        values(source, "cls")
    assert values(source | {"classes": ["cat", "dog"]}, "cls") == {"x/a": "1", "y/b": "0"}


def test_latents_keep_their_type_and_shape(tmp_path):
    latents = np.arange(2 * 4 * 32, dtype=np.float32).reshape(2, 4, 32)
    saved = [io.BytesIO(), io.BytesIO()]
    for file, latent in zip(saved, latents, strict=True):
        np.save(file, latent)
    table = parquet(
        tmp_path / "latents.parquet",
        key=KEYS[:2],
        lists=pa.array(latents.tolist(), pa.list_(pa.list_(pa.float32()))),
        tensors=pa.FixedShapeTensorArray.from_numpy_ndarray(latents),
        npy=[file.getvalue() for file in saved],
    )
    batch = {name: {"array": name} for name in ("lists", "tensors", "npy")}
    source = shards(tmp_path, KEYS[:2]) | {"join": {"files": table, "by": "key"}}
    config = config_of(tmp_path, source, {"type": "recipe", "batch": batch}, shuffle=False)
    with LocalLoader(config, batch_size=2) as loader:
        [found] = loader
    for name in batch:
        torch.testing.assert_close(found[name], torch.from_numpy(latents), rtol=0, atol=0)


def test_metadata_beside_or_inside_a_zip(tmp_path, values):
    rows = '{"file_name": "a.png", "text": "a cat"}\n'
    archive = write_zip(tmp_path / "images.zip", {"a.png": png(8), "metadata.jsonl": rows})
    write_files(tmp_path, {"metadata.jsonl": rows})
    for folder in (tmp_path, archive):
        join = {"files": f"{folder}/metadata.jsonl", "by": "file_name"}
        assert values({"type": "folder", "root": str(archive), "join": join}) == {"a": "a cat"}


def test_cocos_captions_become_lists(pictures, values):
    coco = {
        "licenses": [{"id": 1}],
        "images": [{"id": 9, "file_name": "000000000009.png"}, {"id": 25, "file_name": "000000000025.png"}],
        "annotations": [{"id": n, "image_id": i, "caption": f"c{n}"} for n, i in enumerate([25, 9, 25])],
    }
    names = [image["file_name"] for image in coco["images"]]
    source = pictures(names, json.dumps(coco), "captions.json", "file_name", on_duplicate="list")
    assert values(source) == {"000000000009": '["c1"]', "000000000025": '["c0","c2"]'}


def test_parallel_lists_are_paired_by_line(tmp_path, values):
    lists = {"images.txt": "b.png\r\na.png\r\n\r\n", "prompts.txt": '"A dog", he said\na cat'}
    root = write_files(tmp_path / "data", {"a.png": png(8), "b.png": png(8), **lists})
    files = {"file_name": str(root / "images.txt"), "text": str(root / "prompts.txt")}
    source = {"type": "folder", "root": str(root), "join": {"files": files, "by": "file_name"}}
    assert epoch(config_of(tmp_path, source, WITH_IMAGES, shuffle=False)) == [
        ("a", "a cat"),
        ("b", '"A dog", he said'),
    ]
    for prompts in ("one\n", "one\ntwo\nthree\n"):
        write_files(root, {"prompts.txt": prompts})
        with pytest.raises(ConfigError, match=r"prompts.txt does not have one line for each of the 2 lines"):
            values(source)


def test_the_manuals_first_example(tmp_path):
    page = (Path(__file__).parents[3] / "docs/guides/recaption.md").read_text()
    example = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1].replace("/data", str(tmp_path))
    shards(tmp_path, KEYS[:1])
    parquet(tmp_path / "captions.parquet", key=KEYS[:1], caption=["new"])
    config = yaml.safe_load(example) | {"server": {"index_dir": str(tmp_path / "index")}}
    with LocalLoader(config, batch_size=1) as loader:
        assert next(iter(loader))["captions"] == ["new"]


def captions(tmp_path, word, keys=KEYS, scores=None, **join):
    scores = scores or [1 + int(key) % 3 for key in keys]
    table = parquet(tmp_path / "new.parquet", key=keys, txt=[f"{word} {key}" for key in keys], score=scores)
    return {"join": {"files": table, "by": "key", **join}}


def test_new_captions_keep_the_cursor_and_replace_cached_ones(tmp_path):
    pipeline = dict(WITH_IMAGES)
    cache = {"size": "10MB", "dir": str(tmp_path / "cache")}
    source = shards(tmp_path)
    plain = config_of(tmp_path, source, pipeline, cache=cache)
    names, state = [name for name, _ in epoch(plain)], cursor(plain)
    for word in ("first", "other"):
        config = config_of(tmp_path, source | captions(tmp_path, word), pipeline, cache=cache)
        assert epoch(config, state) == [(name, f"{word} {name[-4:]}") for name in names[2:]]
        state = cursor(config)


def test_new_captions_need_no_scan_and_no_new_pin(tmp_path):
    source = shards(tmp_path) | captions(tmp_path, "first")
    pin = Index(str(tmp_path / "pins")).ensure(source_of(**source), Asking(Needs(("txt",)))).fingerprint
    scans = sorted((tmp_path / "pins/scans").rglob("*"))
    for word, snapshot in (("second", "auto"), ("third", pin), ("fourth", "stored")):
        captions(tmp_path, word)
        _, records = served(
            source_of(**source, snapshot=snapshot), Asking(Needs(("txt",))), tmp_path / "pins"
        )
        assert records[0].fields["txt"].decode() == f"{word} 0000"
    assert sorted((tmp_path / "pins/scans").rglob("*")) == scans
    captions(tmp_path, "fewer", KEYS[1:])
    with pytest.raises(ConfigError, match="0000 has no row"):
        served(source_of(**source, snapshot=pin), Asking(Needs(("txt",))), tmp_path / "pins")


@pytest.mark.parametrize(("where", "keys"), [("score > 1", {}), ((), {"order": {"weights": "score"}})])
def test_only_values_that_change_the_selection_or_the_order_lose_the_cursor(tmp_path, where, keys):
    config = config_of(tmp_path, shards(tmp_path) | captions(tmp_path, "a") | {"where": where}, **keys)
    names, state = [name for name, _ in epoch(config)], cursor(config)
    captions(tmp_path, "b")
    assert epoch(config, state) == [(name, f"b {name[-4:]}") for name in names[2:]]
    captions(tmp_path, "b", scores=[3] * 6 + [0] * 6)
    assert {name[:5] for name, _ in epoch(config)} == {"0.tar"}
    for on_mismatch in ("raise", "finish_epoch"):
        with pytest.raises(CursorMismatch):
            epoch(config, state, on_mismatch)


def test_a_cursor_outlives_new_shards_and_their_rows(tmp_path):
    config = config_of(tmp_path, shards(tmp_path) | captions(tmp_path, "a"))
    names, state = [name for name, _ in epoch(config)], cursor(config)
    shards(tmp_path, ["0012"], first=2)
    captions(tmp_path, "b", [*KEYS, "0012"])
    assert epoch(config, state, "finish_epoch") == [(name, f"b {name[-4:]}") for name in names[2:]]


@pytest.mark.parametrize("kind", ["buckets", "packs", "mixture", "weights"])
def test_a_join_serves_what_rewritten_shards_would(tmp_path, kind):
    """This compares batches over a resume on two ranks, with and without a prepared copy."""
    samples = [
        (key, {"png": png(32, 32 + 32 * (n % 2)), "txt": f"a {key}".encode(), "score": b"%d" % (1 + n % 3)})
        for n, key in enumerate(KEYS)
    ]
    for number in range(2):
        write_shard(tmp_path / f"rewritten/{number}.tar", samples[6 * number : 6 * number + 6])
    pipeline = dict(WITH_IMAGES)
    keys = {"order": {"weights": "score"}} if kind == "weights" else {}
    if kind in ("buckets", "packs"):
        pipeline |= {
            "batch": TEXT["batch"] | {"image": {"image": "png", "steps": ["fill_bucket"]}},
            "buckets": {"max_pixels": 2048, "step": 16},
        }
    if kind == "packs":
        keys["packing"] = {"tokens": 16, "patch_size": 16}

    def config(source):
        if kind == "mixture":
            source = {"type": "mixture", "sources": {name: {"weight": 1, "source": source} for name in "xy"}}
        return config_of(tmp_path, source, pipeline, **keys)

    def texts(config):
        return [(names, batch["text"]) for batch, names, _ in story(config, batch_size=1)]

    joined = config(shards(tmp_path) | captions(tmp_path, "a"))
    expected = texts(config({"type": "webdataset", "shards": str(tmp_path / "rewritten")}))
    assert texts(joined) == expected
    prepare(with_copy(joined, tmp_path / "copy"), tmp_path)
    assert texts(with_copy(joined, tmp_path / "copy")) == expected


def test_a_copy_with_old_captions_is_refused_until_it_is_prepared_again(tmp_path):
    pipeline = dict(WITH_IMAGES)
    config = with_copy(
        config_of(tmp_path, shards(tmp_path) | captions(tmp_path, "a"), pipeline), tmp_path / "copy"
    )
    prepare(config, tmp_path)
    names, state = [name for name, _ in epoch(config)], cursor(config)
    captions(tmp_path, "b")
    with pytest.raises(ConfigError, match=r"source.join.0 \(its content\).*batchserver prepare"):
        epoch(config)
    prepare(config, tmp_path)
    (tmp_path / "new.parquet").unlink()
    assert epoch(config, state) == [(name, f"b {name[-4:]}") for name in names[2:]]


def test_damage_to_the_stored_table_is_repaired(tmp_path, values):
    source = shards(tmp_path) | captions(tmp_path, "a")
    expected = values(source)
    snapshot = Index(str(tmp_path / "index")).ensure(source_of(**source), Asking(Needs(("txt",))))
    [stored] = (tmp_path / "index/joins").iterdir()
    intact = stored.read_bytes()
    for at in range(0, len(intact), 41):
        stored.write_bytes(intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :])
        running = StoredRecords(WeightedSource("", source_of(**source)), snapshot)
        records = running.read(all_entries(snapshot), Needs(("txt",)))
        assert {record.name: record.fields["txt"].decode() for record in records} == expected
    stored.write_bytes(intact[:-20])
    assert values(source) == expected
    assert stored.read_bytes() == intact


def test_a_join_of_which_nothing_is_read_is_reported(tmp_path, caplog):
    table = parquet(tmp_path / "new.parquet", key=KEYS, Recaption=["new"] * 12, score=range(12))
    source = shards(tmp_path) | {"join": {"files": table, "by": "key"}}
    for keys, order in [
        ({"fields": {"txt": "Recaption"}}, {}),
        ({"where": "score > 3"}, {}),
        ({}, {"weights": "json.score"}),
    ]:
        epoch(config_of(tmp_path, source | keys, order=order))
    assert "changes nothing" not in caplog.text
    assert {text for _, text in epoch(config_of(tmp_path, source))} == {"old"}
    assert re.search(r"changes nothing.*'Recaption', 'score'.*`fields: \{txt: COLUMN\}`", caplog.text)
    assert "changes nothing" in prepare(with_copy(config_of(tmp_path, source), tmp_path / "copy"), tmp_path)


def test_a_workbook_is_refused_with_the_format_to_export(pictures, values):
    with pytest.raises(ConfigError, match=r't\.xlsx is a workbook; export it as "CSV UTF-8"'):
        values(pictures(["a.png"], b"PK\3\4\xd4", file="t.xlsx"))
