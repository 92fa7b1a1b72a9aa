"""Every spelling of `shards`, on a file system and on S3."""

import os
import pickle

import pytest

from batchserver.core.errors import ConfigError
from support.indexing import read_all
from support.shards import keys_and_fields, numbered_samples, tar_source, write_shard

SHARDS = [f"train/t-{n:03}.tar" for n in range(8, 14)]
SHARDS += ["train/deep/d.tar", "train/z.tar.gz", "val/v 1.TAR", "val/t-008.tar"]
TRAIN = [shard.removeprefix("train/") for shard in SHARDS[:6]]


class Calls:
    def __reduce__(self):
        return os.getcwd, ()


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("tree")
    for number, name in enumerate(SHARDS):
        write_shard(root / name, numbered_samples(1, number))
    for stray in ("train/t-008.parquet", "train/t-008_stats.json", "train/._t-008.tar"):
        (root / stray).write_text("no shard")
    wdinfos = {
        "train/wdinfo.pkl": {"tar_files": ["t-009.tar", "./deep/d.tar"], "total_key_count": 999},
        "lists/0.pkl": {"tar_files": ["train/t-008.tar"]},
        "lists/1.pkl": {"tar_files": ["val/t-008.tar"]},
        "lists/up.pkl": {"tar_files": ["../val/t-008.tar"]},
        "lists/other.pkl": ["t-008.tar"],
        "lists/code.pkl": {"tar_files": Calls()},
    }
    (root / "lists").mkdir()
    for name, value in wdinfos.items():
        (root / name).write_bytes(pickle.dumps(value))
    return root


@pytest.fixture(scope="module", params=["local", "s3"])
def source_of(request, tree):
    """Makes a source, with `@` standing for the tree's path or URL."""
    root, options = str(tree), {}
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        root, options = s3.folder(tree), s3.options

    def make(shards, **keys):
        placed = (
            [one.replace("@", root) for one in shards] if type(shards) is list else shards.replace("@", root)
        )
        keys = {key: value.replace("@", root) for key, value in keys.items()}
        return tar_source(placed, storage_options=options, **keys)

    return make


def names(source):
    return [part.name for part in source.parts({})]


@pytest.mark.parametrize(
    ("shards", "expected"),
    [
        ("@/train/t-{008..013}.tar", TRAIN),
        ("@/train/t-{010..009}.tar", ["t-010.tar", "t-009.tar"]),
        ("@/train/t-{008,013}.tar", ["t-008.tar", "t-013.tar"]),
        ("@/train/t-{008..009}.tar::@/train/t-{010..013}.tar", TRAIN),
        (" @/train/t-013.tar :: @/val/t-008.tar ::", ["train/t-013.tar", "val/t-008.tar"]),
        ("@/{val,train}/t-008.tar", ["val/t-008.tar", "train/t-008.tar"]),
        ("{@/val,@/train}/t-008.tar", ["val/t-008.tar", "train/t-008.tar"]),
        ("@/train/*.tar", TRAIN),
        ("@/train/t-0?[89].tar", TRAIN[:2]),
        ("@/*/t-008.tar", ["train/t-008.tar", "val/t-008.tar"]),
        ("@/train/**/*.tar", ["deep/d.tar", *TRAIN]),
        ("@/train/*.{gz,tar}", ["z.tar.gz", *TRAIN]),
        ("@/train", TRAIN),
        ("@/val/", ["t-008.tar", "v 1.TAR"]),
        ("@/{val,train/deep}", ["val/t-008.tar", "val/v 1.TAR", "train/deep/d.tar"]),
        ("@/val/../train//z.tar.gz", ["z.tar.gz"]),
        (["@/train/deep", "@/train/t-008.tar"], ["deep/d.tar", "t-008.tar"]),
        ("@/train/wdinfo.pkl", ["t-009.tar", "deep/d.tar"]),
        (["@/train/wdinfo.pkl", "@/train/t-008.tar"], ["t-009.tar", "deep/d.tar", "t-008.tar"]),
        ("@/lists/up.pkl", ["t-008.tar"]),
    ],
)
def test_spellings(source_of, shards, expected):
    assert names(source_of(shards)) == expected


@pytest.mark.parametrize(
    "lists", [["@/lists/0.pkl", "@/lists/1.pkl"], "@/lists/{0..1}.pkl", "@/lists/[01].pkl"]
)
def test_wdinfo_files_are_joined_under_local_root_path(source_of, lists):
    assert names(source_of(lists, local_root_path="@")) == ["train/t-008.tar", "val/t-008.tar"]


@pytest.mark.parametrize(
    ("shards", "complaint"),
    [
        ("@/train/t-{008..015}.tar", r"t-014\.tar does not exist \(nor do 1 more of the 8"),
        ("@/train/t-{8..9}.tar", r"t-8\.tar does not exist"),
        ("@/train/t-{008..013.tar", "braces .* do not pair up"),
        ("@/train/*.zip", "matches no file"),
        ("@/lists", r"holds no \.tar file"),
        ("@/nowhere", "nowhere is missing"),
        (["@/train", "@/train/t-008.tar"], r"t-008\.tar is named twice"),
        ("pipe:cat @/train/t-008.tar", "give the file's path or URL"),
        ("", "is empty"),
        ([], "is empty"),
        ("@/lists/none.pkl", r"none\.pkl does not exist"),
        ("@/lists/n*.pkl", r"n\*\.pkl matches no file"),
        ("@/lists/other.pkl", r"other\.pkl is not a wdinfo file"),
        ("@/lists/code.pkl", r"code\.pkl: its pickle holds '\w+\.getcwd'"),
        ("@/lists/0.pkl", r"lists/train/t-008\.tar does not exist.*local_root_path"),
    ],
)
def test_mistakes(source_of, shards, complaint):
    with pytest.raises(ConfigError, match=complaint):
        names(source_of(shards))


def test_the_fingerprint_depends_on_neither_place_nor_spelling(source_of, tree, tmp_path):
    local, _ = read_all(tar_source(f"{tree}/{{train,val}}/t-008.tar"), tmp_path, "bin", "txt")
    snapshot, records = read_all(source_of(["@/train/t-008.tar", "@/val/t-*.tar"]), tmp_path, "bin", "txt")
    assert snapshot.fingerprint == local.fingerprint
    assert keys_and_fields(records) == numbered_samples(1, 0) + numbered_samples(1, 9)


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    write_shard(tmp_path / "[2024] crawl/a[1].tar", numbered_samples(1))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "[2024] crawl"
    for shards in (
        "[2024] crawl",
        "./[2024] crawl/*.tar",
        "~/[2024] crawl/a[1].tar",
        folder,
        folder.as_uri(),
    ):
        assert names(tar_source(shards)) == ["a[1].tar"]


def test_shards_on_a_web_server(web):
    for number in range(6):
        write_shard(web.folder / f"in/{number:02}.tar", numbered_samples(2, 2 * number))
    _, records = read_all(tar_source(f"{web.url}/in/{{00..05}}.tar"), web.folder / "index", "bin", "txt")
    assert keys_and_fields(records) == numbered_samples(12)
    with pytest.raises(ConfigError, match="cannot list a folder; name the files"):
        names(tar_source(f"{web.url}/in/*.tar"))
