"""The `classes` key, and the labels that a snapshot holds."""

import pytest

from batchserver.core.errors import ConfigError
from batchserver.core.records import Needs
from batchserver.formats.tables.lists import class_list
from batchserver.index import Index
from batchserver.sources.folders.image_folder import ImageFolder
from batchserver.sources.labelled import NOT_IN_CLASSES
from batchserver.sources.tables.datalist import DataList
from support.indexing import Asking, labels, write_files

LABELLED = Asking(Needs(("image", "cls")))


@pytest.fixture
def index(tmp_path):
    return Index(str(tmp_path / "index"))


def folder(root, *class_names, **keys):
    write_files(root, {f"{name}/1.jpg": name for name in class_names})
    return ImageFolder.parse({"root": str(root), **keys}, "source")


def test_classes_give_a_split_that_lacks_one_the_labels_of_the_other(index, tmp_path):
    plain = index.ensure(folder(tmp_path / "val", "cat", "fox"), LABELLED)
    assert plain.classes == {"cat": 0, "fox": 1}

    source = folder(tmp_path / "val", classes=["cat", "dog", "fox"])
    fixed = index.ensure(source, LABELLED)
    assert labels(source, fixed) == {"cat/1.jpg": 0, "fox/1.jpg": 2}
    assert (fixed.classes, fixed.warnings, fixed.left_out) == ({"cat": 0, "dog": 1, "fox": 2}, [], {})
    assert fixed.fingerprint != plain.fingerprint

    folder(tmp_path / "val", "dog")
    assert labels(source, index.ensure(source, LABELLED))["dog/1.jpg"] == 1


def test_classes_that_change_no_label_change_no_fingerprint(index, tmp_path):
    plain = index.ensure(folder(tmp_path / "data", "cat", "dog"), LABELLED)
    fixed = index.ensure(folder(tmp_path / "data", classes=["cat", "dog", "fox"]), LABELLED)
    assert fixed.fingerprint == plain.fingerprint


def test_the_fingerprint_and_the_stored_key_of_classes_are_frozen(index, tmp_path):
    source = folder(tmp_path / "data", "cat", "dog", classes=["dog", "fox", "cat"])
    assert source.location() == {"at": str(tmp_path / "data"), "classes": ["dog", "fox", "cat"]}
    # Worked out as in test_the_fingerprint_is_frozen, with dog as part 0 and cat as part 2.
    assert index.ensure(source, LABELLED).fingerprint == "446ba525b7474db9ac2842780057a64a"


def test_a_new_class_is_left_out_until_it_is_listed(index, tmp_path):
    (tmp_path / "classes.txt").write_text("cat\ndog\n")
    keys = {"classes": str(tmp_path / "classes.txt")}
    source = folder(tmp_path / "data", "ant", "cat", "dog", **keys)
    snapshot = index.ensure(source, LABELLED)
    assert labels(source, snapshot) == {"cat/1.jpg": 0, "dog/1.jpg": 1}
    assert snapshot.left_out == {NOT_IN_CLASSES: (1, ["ant"])}

    (tmp_path / "classes.txt").write_text("cat\ndog\nant\n")
    source = folder(tmp_path / "data", snapshot="stored", **keys)
    snapshot = index.ensure(source, LABELLED)
    assert (labels(source, snapshot), snapshot.warnings) == (
        {"cat/1.jpg": 0, "dog/1.jpg": 1, "ant/1.jpg": 2},
        [],
    )


def test_a_pinned_snapshot_must_agree_with_classes(index, tmp_path):
    pin = index.ensure(folder(tmp_path / "data", "cat", "dog"), LABELLED).fingerprint
    index.ensure(folder(tmp_path / "data", snapshot=pin, classes=["cat", "dog", "ant"]), LABELLED)
    with pytest.raises(ConfigError, match="'cat' has label 0 in the pinned snapshot"):
        index.ensure(folder(tmp_path / "data", snapshot=pin, classes=["dog", "cat"]), LABELLED)


def test_classes_settle_numbered_folders(index, tmp_path):
    source = folder(tmp_path / "data", *map(str, range(11)), classes=list(range(11)))
    snapshot = index.ensure(source, LABELLED)
    assert (labels(source, snapshot), snapshot.warnings) == ({f"{n}/1.jpg": n for n in range(11)}, [])


def datalist(root, rows, names=None, **keys):
    write_files(root, {"list": rows, "names": names or "", "a.jpg": "a", "b.jpg": "b", "c.jpg": "c"})
    return DataList(
        root=str(root), list_file=str(root / "list"), names_file=names and str(root / "names"), **keys
    )


def test_classes_relabel_a_list_by_its_names(index, tmp_path):
    rows = "a.jpg 1\nb.jpg 2\nc.jpg 3"
    names = "1: 'fox'\n2: 'ant'\n3: 'cat'"
    assert index.ensure(datalist(tmp_path, rows, names), LABELLED).classes == {"fox": 1, "ant": 2, "cat": 3}

    source = datalist(tmp_path, rows, names, classes=["cat", "dog", "fox"])
    snapshot = index.ensure(source, LABELLED)
    assert labels(source, snapshot) == {"a.jpg": 2, "c.jpg": 0}
    assert snapshot.left_out == {NOT_IN_CLASSES: (1, ["b.jpg"])}
    assert [entry.locator for entry in snapshot.entries([0, 1])] == [[0, 2, "fox"], [2, 0, "cat"]]

    source = datalist(tmp_path, rows, classes=[1, 2, 3])
    assert labels(source, index.ensure(source, LABELLED)) == {"a.jpg": 0, "b.jpg": 1, "c.jpg": 2}


@pytest.mark.parametrize(
    ("rows", "names", "classes", "message"),
    [
        ("a.jpg 0", "0: 'crane'\n1: 'crane'", ["crane"], "would merge them"),
        ("a.pt 0", None, ["0"], "may hold its own label"),
        ("a.jpg 0", None, ["cat"], "1 because its class is not in `classes`"),
        ("a.jpg 0", None, ["0", "0"], "has '0' 2 times"),
        ("a.jpg 0", None, "cat,dog", "correct `classes`"),
    ],
)
def test_classes_that_cannot_label_a_list_are_refused(index, tmp_path, rows, names, classes, message):
    with pytest.raises(ConfigError, match=message):
        index.ensure(datalist(tmp_path, rows, names, classes=classes), LABELLED)


@pytest.mark.parametrize(
    ("classes", "message"),
    [([False, True], "put quotes"), ([], "must be a list"), ({"a": 0}, "must be a list")],
)
def test_classes_that_yaml_has_misread_are_refused(classes, message):
    with pytest.raises(ConfigError, match=f"source.classes: .*{message}"):
        ImageFolder.parse({"root": "a", "classes": classes}, "source")


@pytest.mark.parametrize(
    "text",
    [
        "fox\nbig, dog\n",
        '# of the zoo\n\n fox \n"big, dog",,\n\n',
        '["fox", "big, dog"]',
        '{"big, dog": 1, "fox": 0}',
        '{"1": "big, dog", "0": "fox"}',
        "{\n0: 'fox',\n 1: 'big, dog'}",
    ],
)
def test_a_file_of_classes(text):
    assert class_list(text.split("\n"), "f") == ["fox", "big, dog"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "is empty"),
        ("cat\n\ndog", "blank line"),
        ("class_name\ncat", "remove that header"),
        ("['cat', 'dog']", "not valid JSON"),
        ('{"cat": 1, "dog": 2}', "from 0, without gaps"),
        ("0: 'cat'\n2: 'dog'", "from 0, without gaps"),
        ('{"0": ["n01", "tench"]}', "write the classes as"),
    ],
)
def test_a_file_whose_labels_are_unclear_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        class_list(text.split("\n"), "f")
