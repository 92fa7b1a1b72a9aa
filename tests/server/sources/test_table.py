"""The `table` source."""

import json
import os
import pickle
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchserver.core.errors import ConfigError
from batchserver.core.records import IMAGE_FIELDS, Needs
from batchserver.index import Index
from batchserver.sources.tables.table import Table
from support.indexing import (
    Asking,
    BySize,
    all_entries,
    names,
    png,
    served,
    warnings,
    write_files,
    write_lines,
)

CAPTIONED = Asking(Needs((IMAGE_FIELDS, "txt")))
LABELLED = Asking(Needs((IMAGE_FIELDS, "cls")))
IMAGES = {"a.png": png(1), "x/b.png": png(2), "c.png": png(3)}
ROWS = [
    {"file_name": "a.png", "text": 'été, "so";\nhot', "score": 1.5},
    {"file_name": "x/b.png", "text": "007", "score": 2},
    {"file_name": "c.png", "text": "1e3", "score": 3},
]
CLEAN = 'file_name,text,score\na.png,"été, ""so"";\nhot",1.5\nx/b.png,007,2\nc.png,1e3,3\n'
EXPORTS = {
    "clean.csv": CLEAN.encode(),
    "windows.csv": CLEAN.replace("\n", "\r\n").replace("x/b", ".\\x\\b").encode("utf-8-sig"),
    "unicode.txt": CLEAN.replace(",", "\t").replace("été\t", "été,").encode("utf-16"),
    "excel.csv": (
        'sep=;\nMy images;;;\n;;;\nscore; Text;File Name;\n1,5;"été, ""so"";\nhot";a.png;\n;;;\n\n'
        '"2";"007";"x/b.png";\n3;1e3;c.png ;\n;;;\n'
    ).encode(),
    "lines.jsonl": "\n\n".join(map(json.dumps, ROWS)).encode(),
    "lines.json": "\n".join(map(json.dumps, ROWS)).encode(),
    "list.json": json.dumps(ROWS, indent=1).encode(),
    "by-path.json": json.dumps({row["file_name"]: row for row in ROWS}).encode(),
    "list.jsonl": json.dumps(ROWS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode("utf-16"),
}


@pytest.fixture
def data(tmp_path):
    return write_files(tmp_path / "data", IMAGES)


def read(data, text, selector=CAPTIONED, name="t.csv", **keys):
    write_files(data, {name: text})
    return served(table(data / name, **keys), selector, data.parent / "index")


def table(files, **keys):
    return Table.parse({"files": str(files), **keys}, "source")


def values(records, field):
    return {record.name: record.fields.get(field) for record in records}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_reads_as_the_clean_file(data, name):
    selector = Asking(Needs((IMAGE_FIELDS, "txt"), json=True))
    snapshot, records = read(data, EXPORTS[name], selector, name, where="score > 1")
    assert [(record.name, record.fields) for record in records] == [
        (row["file_name"], {"image": IMAGES[row["file_name"]], "txt": row["text"].encode()}) for row in ROWS
    ]
    assert [(record.metadata["json"]["text"], record.metadata["json"]["score"]) for record in records] == [
        (row["text"], row["score"]) for row in ROWS
    ]
    assert not warnings(snapshot)


def test_the_quotes_of_a_script_made_tsv_are_text(data):
    text = 'filepath\ttitle\na.png\t"open\nx/b.png\tNA\nc.png\tclosed"\n'
    captions = values(read(data, text, name="t.tsv")[1], "txt")
    assert captions == {"a.png": b'"open', "x/b.png": b"NA", "c.png": b'closed"'}


LOAD_WITH_DATASETS = """
import json, sys, datasets
for folder in sys.argv[1:]:
    rows = datasets.load_dataset("imagefolder", data_dir=folder, split="train")
    print(json.dumps([
        [row["image"].width, row["mask"].width, row["text"], row["label"]]
        + [[view.width for view in row.get("views", [])]]
        for row in rows
    ]))
"""


def test_it_equals_the_imagefolder_of_datasets(tmp_path):
    rows = [
        {"file_name": name, "mask_file_name": "c.png", "text": f'a, "{name}"', "label": label}
        for label, name in enumerate(["x/b.png", "a.png"])
    ]
    with_lists = [row | {"views_file_names": ["c.png", row["file_name"]]} for row in rows]
    folders = [tmp_path / kind for kind in ("csv", "jsonl", "parquet")]
    for folder in folders:
        for split, count in (("train", 2), ("test", 1)):
            metadata = write_files(folder / split, IMAGES) / f"metadata.{folder.name}"
            if folder.name == "csv":
                pa.Table.from_pylist(rows[:count]).to_pandas().to_csv(metadata, index=False)
            elif folder.name == "jsonl":
                write_lines(metadata, with_lists[:count])
            else:
                pq.write_table(pa.Table.from_pylist(with_lists[:count]), metadata)
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}
    # Without torch, the library loads in a fraction of the time.
    environment = os.environ | offline | {"USE_TORCH": "0"}
    command = [sys.executable, "-c", LOAD_WITH_DATASETS, *folders]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout

    selector = Asking(Needs(("image", "mask", "txt", "cls"), ("views.0", "views.1")))
    for folder, line in zip(folders, printed.splitlines(), strict=True):
        expected = [
            {"image": png(image), "mask": png(mask), "txt": text.encode(), "cls": b"%d" % label}
            | {f"views.{place}": png(width) for place, width in enumerate(views)}
            for image, mask, text, label, views in json.loads(line)
        ]
        _, records = served(table(folder, split="train"), selector, tmp_path / "index")
        assert [record.fields for record in records] == expected
        assert [record.name for record in records] == ["train/x/b.png", "train/a.png"]
        with pytest.raises(ConfigError, match="hold the splits test, train"):
            served(table(folder), selector, tmp_path / "index")


def test_other_trainers_columns(data):
    text = f"Prompt,control_path,image_path\nhello,{data}/c.png,a.png\n"
    _, [record] = read(data, text, Asking(Needs(("image", "control", "txt"))), fields={"txt": "prompt"})
    assert record.name == "a.png"
    assert record.fields == {"image": png(1), "control": png(3), "txt": b"hello"}

    write_files(data, {"v.mp4": b"video"})
    _, records = read(data, "path\nv.mp4\na.png\n", Asking(Needs((("video", "image"),))))
    assert [record.fields for record in records] == [{"video": b"video"}, {"image": png(1)}]

    _, records = read(data, "My list\npicture,text\na.png,garden path\n")
    assert values(records, "txt") == {"a.png": b"garden path"}

    _, records = read(data, "label path\n3.0 a.png\n", LABELLED, "list.txt")
    assert values(records, "cls") == {"a.png": b"3"}


def test_stated_sizes_spare_opening_the_files(data):
    selector = BySize(Needs((IMAGE_FIELDS,), image_size=True))
    snapshot, _ = read(data, "file_name,Width,Height\na.png,640,480.0\nc.png,,\n", selector)
    assert snapshot.buckets == [(3, 3), (640, 480)]


def test_rows_that_cannot_be_served_are_counted_by_name(data):
    rows = [
        "a.png,ok",
        "gone.png,x",
        ",x",
        "c.png,",
        "c.png,one, two",
        "https://example.org/a.png,x",
        "._a.png,x",
    ]
    snapshot, _ = read(data, "\n".join(["file_name,text", *rows]))
    assert names(snapshot) == ["a.png"]
    assert {reason[:22]: culprits for reason, (_, culprits) in snapshot.left_out.items()} == {
        "its file is missing": ["gone.png"],
        "it names no file": ["t.csv:4"],
        "it has no txt field": ["c.png"],
        "it has more cells than": ["t.csv:6"],
        "the column 'file_name'": ["t.csv:7"],
        "it was left by a file ": ["t.csv:8"],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("url,text\nhttps://example.org/a.png,x\n", "'url' holds URLs"),
        ("a.png,a cat\nc.png,a dog\n", "give the table a header"),
        ("file_name,prompt\na.png,x\n", "no column gives the txt field.*'prompt'"),
        ("source,target,text\na.png,c.png,x\n", "could be any of the columns 'source', 'target'"),
        ("file_name,text,text\na.png,x,y\n", "two columns named 'text'"),
        ('file_name,text\na.png,"open\nc.png,x\n', r"t\.csv:2: unexpected end"),
        ("file_name,text\na.png,été\n".encode("latin-1"), "save it as UTF-8"),
    ],
)
def test_tables_that_could_be_misread_are_refused(data, text, message):
    with pytest.raises(ConfigError, match=message):
        read(data, text)


def test_wrong_files_are_refused(data):
    write_files(
        data, {"1.csv": CLEAN, "2.csv": "file_name,prompt\na.png,x\n", "t.parquet": b"x", "t.xlsx": b"x"}
    )
    for files, message in [
        (data / "{1,2}.csv", r"2\.csv: no column gives the txt field"),
        (data / "t.parquet", "cannot be read as Parquet"),
        (data / "t.xlsx", "is not a table"),
        (data / "none.csv", "does not exist"),
        ("https://huggingface.co/datasets/a/b/metadata.csv", "write hf://"),
    ]:
        with pytest.raises(ConfigError, match=message):
            served(table(files), CAPTIONED, data.parent / "index")


def test_named_labels_need_classes(data):
    text = "file_name,label\na.png,dog\nc.png,cat\nx/b.png,ant\n"
    with pytest.raises(ConfigError, match="list the labels' names in `classes`"):
        read(data, text, LABELLED)
    with pytest.raises(ConfigError, match=r"'1\.000', not a whole number"):
        read(data, "file_name;label\na.png;1.000\n", LABELLED)
    snapshot, records = read(data, text, LABELLED, classes=["cat", "dog"])
    assert values(records, "cls") == {"a.png": b"1", "c.png": b"0"}
    assert snapshot.classes == {"cat": 0, "dog": 1}


def test_classes_apply_to_the_column_that_fields_names(data):
    text = "file_name,label,kind\na.png,0,20\nc.png,0,10\nx/b.png,0,30\n"
    _, records = read(data, text, LABELLED, classes=[10, 20], fields={"cls": "kind"})
    assert values(records, "cls") == {"a.png": b"1", "c.png": b"0"}


def test_tables_of_one_name_over_one_root_keep_their_own_snapshots(data):
    write_files(data, {"train/t.csv": "file_name,text\na.png,a\n", "val/t.csv": "file_name,text\nc.png,c\n"})
    index = Index(str(data.parent / "index"))
    sources = [table(data / split / "t.csv", root=str(data)) for split in ("train", "val")]
    fingerprints = [index.ensure(source, CAPTIONED).fingerprint for source in sources]
    for source, own in zip(sources, fingerprints, strict=True):
        assert [each for each in fingerprints if index.find(source, CAPTIONED, each)] == [own]


def test_an_older_snapshot_outlasts_edits_and_belongs_to_its_table(data):
    earlier, records = read(data, CLEAN)
    now, _ = read(data, "file_name,text\nc.png,edited\n")
    other, _ = read(data, CLEAN, name="other.csv")
    source = pickle.loads(pickle.dumps(table(data / "t.csv")))
    index = Index(str(data.parent / "index"))
    assert now.fingerprint != earlier.fingerprint
    assert (
        source.read(all_entries(index.find(source, CAPTIONED, earlier.fingerprint)), CAPTIONED.needs())
        == records
    )
    assert index.find(source, CAPTIONED, other.fingerprint) is None


def test_the_spot_check_tells_apart_files_of_one_size(data):
    first, _ = read(data, CLEAN)
    (data / "a.png").write_bytes(bytes(len(png(1))))
    second, _ = served(table(data / "t.csv"), CAPTIONED, data.parent / "index")
    assert first.fingerprint == second.fingerprint and first.spot_check != second.spot_check


def test_portion_by_a_column(data):
    text = "file_name,text,Patient\n" + "".join(f"a.png,{n},{n % 10}\n" for n in range(40))
    halves = [read(data, text, portion=half, portion_by="patient")[1] for half in ([0, 0.5], [0.5, 1])]
    first, second = ({int(record.fields["txt"]) % 10 for record in half} for half in halves)
    assert first and second and first.isdisjoint(second) and sum(map(len, halves)) == 40
