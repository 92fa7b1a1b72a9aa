import shutil

import pytest

from batchserver.core.errors import ConfigError
from batchserver.core.records import Needs
from batchserver.index import Index
from batchserver.sources.folders.caption_folder import CaptionFolder
from batchserver.sources.folders.image_folder import ImageFolder
from batchserver.sources.tables.datalist import DataList
from batchserver.sources.tables.jsonl import JsonLines
from support.images import write_image_folder
from support.indexing import Asking, write_lines

ANY = Asking(Needs())
SOURCES = {
    "image_folder": lambda root, **keys: ImageFolder(root=str(root), **keys),
    "caption_folder": lambda root, **keys: CaptionFolder(root=str(root / "a"), **keys),
    "datalist": lambda root, **keys: DataList(root=str(root), list_file=str(root.parent / "list"), **keys),
    "jsonl": lambda root, **keys: JsonLines(path=str(root / "lines"), **keys),
}


@pytest.fixture
def root(tmp_path):
    root = write_image_folder(tmp_path / "data", ["a"], 3, 16)
    write_lines(root / "lines", [{}])
    (tmp_path / "list").write_text("".join(f"a/{number:04}.jpg 0\n" for number in range(3)))
    return root


@pytest.fixture
def index(tmp_path):
    return Index(str(tmp_path / "index"))


@pytest.mark.parametrize("kind", SOURCES)
def test_a_kept_snapshot_outlasts_a_lost_file_but_not_an_empty_mount(index, root, kind):
    pin = index.ensure(SOURCES[kind](root), ANY).fingerprint
    (root / "a/0000.jpg").unlink()
    kept = [SOURCES[kind](root, snapshot=snapshot) for snapshot in (pin, "stored")]
    assert [index.ensure(source, ANY).fingerprint for source in kept] == [pin, pin]
    shutil.rmtree(root)
    (root / "a").mkdir(parents=True)
    for source in kept:
        with pytest.raises(ConfigError, match=f"files are not there, such as {root}/.*mount them"):
            index.ensure(source, ANY)


def test_a_list_with_the_wrong_root_is_an_error(index, root):
    with pytest.raises(ConfigError, match=r"such as .*/a/a/0000\.jpg"):
        index.ensure(DataList(root=str(root / "a"), list_file=str(root.parent / "list")), ANY)


def test_verify_looks_for_each_listed_file(index, root):
    source = SOURCES["datalist"](root, exclude="gone/0.jpg")
    with open(source.list_file, "a") as file:
        file.writelines(f"gone/{number}.jpg 0\n" for number in range(1500))
    index.ensure(source, ANY)
    *named, rest = index.verify(source, ANY)
    assert named == [f"{root}/gone/{number}.jpg: is missing" for number in range(1, 101)]
    assert rest == "1399 more files are missing"


def test_an_index_is_not_written_among_the_classes(root):
    with pytest.raises(ConfigError, match="would count as data"):
        Index(str(root / ".index")).ensure(ImageFolder(root=str(root)), ANY)
    assert not (root / ".index").exists()
