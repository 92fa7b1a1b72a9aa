"""One numbering of classes for a config, and labels that a pipeline cannot serve."""

import json
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchclient import LoaderError
from batchserver import BatchServerError, LocalLoader
from batchserver.config.files import load_config
from batchserver.datasets import Catalog, index_dataset
from batchserver.datasets.opening import open_index
from support.indexing import png, write_files, write_zip
from support.preparing import prepare

IMAGE = {"image": "image", "steps": [{"center_crop": 2}]}
ANIMALS = ("cat", "dog", "fox")


def recipe(batch_steps=(), **label_keys):
    batch = {"x": IMAGE, "y": {"integer": "cls", **label_keys}}
    return {"type": "recipe", "batch": batch, "batch_steps": list(batch_steps)}


def files_of(classes):
    return {f"{name}/a.png": png(2) for name in classes}


def image_folder(root, classes):
    return {"type": "image_folder", "root": str(write_files(root, files_of(classes)))}


def folder(root, classes):
    return image_folder(root, classes) | {"type": "folder"}


def zipped(root, classes):
    return {"type": "folder", "root": str(write_zip(root.with_suffix(".zip"), files_of(classes)))}


def datalist(root, classes):
    rows = "".join(f"{name}/a.png {label}\n" for label, name in enumerate(classes))
    names = "".join(f"{label}: '{name}'\n" for label, name in enumerate(classes))
    write_files(root, files_of(classes) | {"list": rows, "names": names})
    return {"type": "datalist", "root": str(root), "list_file": f"{root}/list", "names_file": f"{root}/names"}


def parquet(root, classes, labels=None, column="label"):
    """With the features that `datasets` writes."""
    labels = labels or list(range(len(classes)))
    table = pa.table({"image": [{"bytes": png(2), "path": None}] * len(labels), column: labels})
    label = (
        {"_type": "ClassLabel", "names": list(classes)} if classes else {"_type": "Value", "dtype": "int64"}
    )
    features = {"info": {"features": {"image": {"_type": "Image"}, column: label}}}
    file = root.with_suffix(".parquet")
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), file)
    return {"type": "parquet", "files": str(file)}


def mixture(**sources):
    return {"type": "mixture", "sources": {n: {"weight": 1, "source": s} for n, s in sources.items()}}


@pytest.fixture
def config(tmp_path):
    def config(pipeline=None, keys=(), **sources):
        shared = {"pipeline": pipeline or recipe(), **dict(keys)}
        datasets = {name: {"source": source, **shared} for name, source in sources.items()}
        return {"server": {"index_dir": str(tmp_path / "index")}, "datasets": datasets}

    return config


def labels(config, dataset="train", **options):
    with LocalLoader(config, dataset, batch_size=1, shuffle=False, **options) as loader:
        return [int(batch["y"]) for batch in loader]


def start(config, dataset="train"):
    config = load_config(config)
    index = open_index(config.server)
    return Catalog(config, index, {dataset: index_dataset(config.dataset(dataset), index)})


def offered_classes(config, message, dataset="train"):
    """The `classes:` lines of a refusal at startup."""
    with pytest.raises(BatchServerError, match=message) as refusal:
        start(config, dataset)
    return [json.loads(names) for names in re.findall(r"classes: (\[.*?\])", str(refusal.value))]


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        (image_folder, folder),
        (folder, zipped),
        (zipped, datalist),
        (datalist, parquet),
        (parquet, image_folder),
    ],
)
def test_a_held_out_dataset_takes_the_labels_of_training(config, tmp_path, training, held_out):
    both = config(train=training(tmp_path / "a", ANIMALS), val=held_out(tmp_path / "b", ["cat", "fox"]))
    assert labels(both, "val") == [0, 2]


def test_workers_and_a_warm_cache_follow_the_numbering(config, tmp_path):
    val = image_folder(tmp_path / "b", ["cat", "fox"])
    cached = {"cache": {"size": "1MB", "dir": str(tmp_path / "cache")}}
    assert labels(config(keys=cached, val=val), "val") == [0, 1]
    both = config(keys=cached, train=folder(tmp_path / "a", ANIMALS), val=val)
    assert labels(both, "val", workers=1) == [0, 2]


def test_written_classes_keep_the_old_labels_and_signature(config, tmp_path):
    train, val = folder(tmp_path / "a", ANIMALS), folder(tmp_path / "b", ["cat", "fox"])
    written = config(train=train, val=val | {"classes": ["cat", "fox"]})
    assert labels(written, "val") == [0, 1]
    alone, kept, renumbered = (
        start(each, "val").find("val") for each in (config(val=val), written, config(train=train, val=val))
    )
    assert alone.signature == kept.signature != renumbered.signature
    assert alone.fingerprints == renumbered.fingerprints


def test_a_held_out_table_must_agree_with_training_or_say_that_it_does_not(config, tmp_path):
    def table(root, classes):
        rows = "file_name,label\n" + "".join(f"{name}/a.png,{name}\n" for name in classes)
        write_files(root, files_of(classes) | {"rows.csv": rows})
        return {"type": "table", "files": f"{root}/rows.csv", "classes": list(classes)}

    train, val = table(tmp_path / "a", ANIMALS), table(tmp_path / "b", ["cat", "fox"])
    lines = offered_classes(config(train=train, val=val), "'fox' is 1 in val and 2 in train", "val")
    served = [labels(config(train=train, val=val | {"classes": line}), "val") for line in lines]
    assert served == [[0, 2], [0, 1]]


def test_a_class_column_of_another_name_must_agree(config, tmp_path):
    train = parquet(tmp_path / "a", ANIMALS, column="kind")
    val = parquet(tmp_path / "b", ["cat", "fox"], column="kind")
    by_column = recipe(integer="kind")
    assert labels(config(by_column, train=train, val=train), "val") == [0, 1, 2]
    for sources in ({"train": train, "val": val}, {"train": mixture(a=train, b=val)}):
        with pytest.raises(BatchServerError, match=re.escape('`fields: {"cls": "kind"}`')):
            start(config(by_column, **sources), list(sources)[-1])
    line = {"fields": {"cls": "kind"}}
    assert labels(config(train=train | line, val=val | line), "val") == [0, 2]


def test_a_class_column_is_compared_with_a_prepared_copy_whose_source_is_gone(config, tmp_path):
    def with_prepared_train(val):
        both = config(recipe(integer="kind"), train=train, val=val)
        both["datasets"]["train"]["prepared"] = str(tmp_path / "copy")
        return both

    train, same = (parquet(tmp_path / name, ANIMALS, column="kind") for name in "ab")
    other = parquet(tmp_path / "c", ["cat", "fox"], column="kind")
    prepare(with_prepared_train(same), tmp_path)
    (tmp_path / "a.parquet").unlink()
    assert labels(with_prepared_train(same), "val") == [0, 1, 2]
    with pytest.raises(BatchServerError, match="'fox' is 1 in val and 2 in train"):
        start(with_prepared_train(other), "val")


def test_a_held_out_folder_of_unlabelled_images_is_not_one_class(config, tmp_path):
    train, val = folder(tmp_path / "a", ANIMALS), folder(tmp_path / "b", ["images"])
    [line] = offered_classes(config(train=train, val=val), "every label would be 0", "val")
    assert labels(config(train=train, val=val | {"classes": line}), "val") == [0]


def test_an_older_snapshot_of_a_held_out_dataset_keeps_the_numbering(config, tmp_path):
    both = config(train=folder(tmp_path / "a", ANIMALS), val=folder(tmp_path / "b", ["cat", "fox"]))
    before = start(both, "val").find("val")
    folder(tmp_path / "b", ["dog"])
    assert start(both, "val").on_snapshots("val", before.fingerprints).signature == before.signature


def test_a_class_that_training_has_no_record_of_keeps_its_label(config, tmp_path):
    train = zipped(tmp_path / "a", ANIMALS) | {"exclude": "dog/a"}
    assert labels(config(train=train, val=folder(tmp_path / "b", ["dog", "fox"])), "val") == [1, 2]


def test_unrelated_datasets_and_bare_numbers_keep_their_labels(config, tmp_path):
    train = image_folder(tmp_path / "a", ["1", "2", "3"])
    assert labels(config(train=train, val=folder(tmp_path / "b", ["bus", "car"])), "val") == [0, 1]
    assert labels(config(train=train, val=parquet(tmp_path / "c", [], [1, 2])), "val") == [1, 2]


def test_a_partial_overlap_is_refused(config, tmp_path):
    train, val = folder(tmp_path / "a", ["cat", "fox"]), folder(tmp_path / "b", ["ant", "fox"])
    joined, own = offered_classes(config(train=train, val=val), "also has 'ant'", "val")
    assert labels(config(train=train, val=val | {"classes": joined}), "val") == [2, 1]
    assert labels(config(train=train, val=val | {"classes": own}), "val") == [0, 1]


def test_a_training_set_that_cannot_be_listed_is_refused(config, tmp_path):
    train, val = folder(tmp_path / "a", ANIMALS), folder(tmp_path / "b", ["cat", "fox"])
    shutil.rmtree(tmp_path / "a")
    assert offered_classes(config(train=train, val=val), "cannot be listed", "val") == [["cat", "fox"]]
    assert labels(config(train=train | {"classes": ANIMALS}, val=val), "val") == [0, 2]


def test_a_second_training_dataset_must_say_which_labels_it_has(config, tmp_path):
    both = config(train=folder(tmp_path / "a", ANIMALS), more=folder(tmp_path / "b", ["cat", "fox"]))
    assert labels(both) == [0, 1, 2]
    assert offered_classes(both, "'fox' is 1 in more", "more") == [list(ANIMALS), ["cat", "fox"]]


@pytest.mark.parametrize("source", [image_folder, parquet])
def test_the_sources_of_a_mixture_must_agree(config, tmp_path, source):
    a, b = source(tmp_path / "a", ["cat"]), source(tmp_path / "b", ["dog"])
    [union] = offered_classes(config(train=mixture(a=a, b=b)), "0 is 'cat' in train:a and 'dog' in train:b")
    fixed = mixture(a=a | {"classes": union}, b=b | {"classes": union})
    assert sorted(labels(config(train=fixed))) == [0, 1]
    assert labels(config(train=fixed, val=folder(tmp_path / "c", ["dog"])), "val") == [1]
    start(config({"type": "recipe", "batch": {"x": IMAGE}}, train=mixture(a=a, b=b)))


@pytest.mark.parametrize(
    ("names", "by_number"),
    [
        (["0", "1", "3"], ["0", "1", "unused 2", "3"]),
        (["class_1", "class_10", "class_2"], ["class_1", "class_2", "class_10"]),
        (["0", "1", "2"], None),
        (["001", "002", "010"], None),
        (["n01440764", "n01443537"], None),
        (["10", "2", "cat"], None),
    ],
)
def test_numbered_folders_are_refused_if_their_labels_would_surprise(config, tmp_path, names, by_number):
    train = config(train=folder(tmp_path / "a", names))
    if by_number:
        assert offered_classes(train, "are numbered") == [by_number, names]
    else:
        assert labels(train) == list(range(len(names)))


def test_numbered_held_out_folders_follow_training(config, tmp_path):
    train, val = image_folder(tmp_path / "a", map(str, range(11))), folder(tmp_path / "b", ["2", "10"])
    by_number, _ = offered_classes(config(train=train, val=val), "folders of train are numbered", "val")
    assert labels(config(train=train | {"classes": by_number}, val=val), "val") == [10, 2]


@pytest.mark.parametrize("source", [image_folder, folder, zipped])
@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train/cat", "val/cat"], "holds the splits train, val"),
        (["train2017", "val2017"], "look like the splits"),
        (["data/images/cat", "data/images/dog"], "the folders in 'data/images'"),
    ],
)
def test_folders_that_are_not_classes_are_refused(config, tmp_path, source, folders, message):
    train = source(tmp_path / "a", folders)
    [classes] = offered_classes(config(train=train), message)
    start(config(train=train | {"classes": classes}))


@pytest.mark.parametrize("source", [image_folder, folder, zipped, datalist])
def test_a_typo_in_classes_is_refused_but_a_choice_of_classes_is_not(config, tmp_path, source):
    train = source(tmp_path / "a", ANIMALS)
    [meant] = offered_classes(config(train=train | {"classes": ["cat", "dgo", "fox"]}), "names 'dgo'")
    assert labels(config(train=train | {"classes": meant})) == [0, 2]
    assert labels(config(train=train | {"classes": ["cat"]})) == [0]


def table(root, labels):
    write_files(
        root, {"a.png": png(2), "t.csv": "file_name,label\n" + "".join(f"a.png,{n}\n" for n in labels)}
    )
    return {"type": "table", "files": f"{root}/t.csv"}


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (recipe(one_hot=2), "y.one_hot allows only 0 to 1. Set it to 3"),
        (recipe([{"random_choice": [{"mix_up": {"num_classes": 2}}]}]), "mix_up.num_classes allows only"),
        ({"type": "class_conditional", "negative_label": 2}, "`negative_label`.* Set it to 3"),
    ],
)
def test_labels_out_of_range_are_refused_at_startup(config, tmp_path, pipeline, message):
    sources = [source(tmp_path / "a", ANIMALS) for source in (image_folder, zipped, datalist, parquet)]
    for source in (*sources, table(tmp_path / "b", [0, 2]), parquet(tmp_path / "c", [], [0, 2])):
        with pytest.raises(BatchServerError, match=f"has the label 2, but .*{message}"):
            start(config(pipeline, train=source))


def test_a_class_without_records_may_lie_out_of_range(config, tmp_path):
    start(config(recipe(one_hot=2), train=parquet(tmp_path / "a", ANIMALS, [0, 1])))


def test_a_negative_label_is_served_only_on_request(config, tmp_path):
    train = table(tmp_path / "a", [0, -1])
    for pipeline in (recipe(), {"type": "pyramid_flow"}):
        with pytest.raises(BatchServerError, match="has the label -1"):
            start(config(pipeline, train=train))
    assert labels(config(recipe(default=-1), train=train)) == [0, -1]


@pytest.mark.parametrize("label", ["-1", "2"])
def test_a_label_that_the_index_does_not_hold_fails_its_request(config, tmp_path, label):
    root = write_files(tmp_path / "a", {"a.png": png(2), "a.cls": "0", "b.png": png(2), "b.cls": label})
    train = config(recipe(one_hot=2), train={"type": "folder", "root": str(root)})
    with LocalLoader(train, batch_size=2) as loader, pytest.raises(LoaderError, match=f"b: .* label {label}"):
        list(loader)
