"""Shards as plain `tar cf` writes them: members in any order, with junk among them."""

import gzip
import json
import random
import shutil
import subprocess
import tarfile

import pytest
from PIL import Image

from batchserver.core.records import Needs
from batchserver.index import Index
from support.images import encoded, jpeg_bytes, photo
from support.indexing import Asking, BySize, all_entries
from support.shards import keys_and_fields, numbered_samples, tar_source, write_members, write_shard

BOTH = Needs(("bin", "txt"))


def shuffled_members(samples):
    members = [(f"{key}.{field}", data) for key, fields in samples for field, data in fields.items()]
    random.Random(0).shuffle(members)
    return members


def served(shards, folder, needs=BOTH, **keys):
    source = tar_source(shards, spool_dir=str(folder / "spool"), **keys)
    snapshot = Index(str(folder / "index")).ensure(source, Asking(needs))
    return snapshot, keys_and_fields(source.read(all_entries(snapshot), needs))


@pytest.mark.parametrize("name", ["s.tar", "s.tar.gz"])
def test_each_sample_has_its_own_fields_and_stands_where_its_first_member_does(tmp_path, name):
    samples = dict(numbered_samples(60))
    members = shuffled_members(samples.items())
    path = write_members(tmp_path / name, members)
    snapshot, records = served(path, tmp_path)
    assert records == [(key, samples[key]) for key in dict.fromkeys(name[:6] for name, _ in members)]
    assert snapshot.left_out == {}


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
def test_a_folder_packed_by_tar(tmp_path):
    (tmp_path / "in").mkdir()
    for name, data in shuffled_members(numbered_samples(50)):
        (tmp_path / "in" / name).write_bytes(data)
    subprocess.run(["tar", "cf", "s.tar", "-C", "in", "."], cwd=tmp_path, check=True)
    _, records = served(tmp_path / "s.tar", tmp_path)
    assert sorted(records) == [(f"./{key}", fields) for key, fields in numbered_samples(50)]


def test_the_shared_example(shared, tmp_path):
    path = shared / "odd-data/unsorted.tar"
    with tarfile.open(path) as tar:
        expected = [
            (f"{n:03}", {field: tar.extractfile(f"{n:03}.{field}").read() for field in ("jpg", "txt")})
            for n in range(20)
        ]
    assert sorted(served(path, tmp_path, Needs(("jpg", "txt")))[1]) == expected


def test_filters_and_buckets_see_the_joined_sample(tmp_path):
    samples = [
        (str(n), {"jpg": jpeg_bytes(30 + n, 20), "json.gz": gzip.compress(json.dumps({"n": n}).encode())})
        for n in range(8)
    ]
    source = tar_source(write_members(tmp_path / "s.tar", shuffled_members(samples)), where="n >= 5")
    snapshot = Index(str(tmp_path / "index")).ensure(source, BySize(Needs(("jpg",), image_size=True)))
    assert snapshot.buckets == [(35, 20), (36, 20), (37, 20)]
    assert [entry.name for entry in all_entries(snapshot)] == ["s.tar/5", "s.tar/6", "s.tar/7"]


def test_optional_fields_and_the_json_of_a_map_are_joined_too(tmp_path):
    members = [("a.bin", b"a"), ("b.bin", b"b"), ("a.txt", b"of a"), ("b.json", b"[1]")]
    source = tar_source(write_members(tmp_path / "s.tar", members))
    snapshot = Index(str(tmp_path / "index")).ensure(source, Asking(Needs(("bin",), ("txt",))))
    a, b = source.read(all_entries(snapshot), Needs(("bin",), ("txt",), json=True))
    assert (a.fields, b.metadata["json"]) == ({"bin": b"a", "txt": b"of a"}, [1])


@pytest.mark.parametrize(
    ("needs", "fingerprint"),
    [
        (
            Needs(("bin",)),
            "a9ed765498bf324b5c287fce29855f62",
        ),  # from the first release, which read this rightly
        (BOTH, "005b9c11d8508e2a5f7e80d47ee5f14a"),
    ],
)
def test_fingerprints_are_frozen(tmp_path, needs, fingerprint):
    members = [("b.txt", b"of b"), ("a.bin", b"a"), ("b.bin", b"b"), ("a.txt", b"of a")]
    snapshot, _ = served(write_members(tmp_path / "s.tar", members, tarfile.GNU_FORMAT), tmp_path, needs)
    assert snapshot.fingerprint == fingerprint


def test_members_of_a_reused_key_are_never_paired_by_guess(tmp_path):
    members = [("a.bin", b"1"), ("b.bin", b"b"), ("a.bin", b"2"), ("b.txt", b"of b"), ("a.txt", b"of 1")]
    path = write_members(tmp_path / "s.tar", members)
    assert served(path, tmp_path)[1] == [("b", {"bin": b"b", "txt": b"of b"})]


def test_a_sample_with_a_cut_member_is_left_out_whole(tmp_path):
    members = [("a.bin", b"a"), ("b.bin", b"b"), ("a.txt", b"x" * 20_000)]
    path = write_members(tmp_path / "s.tar", members)
    path.write_bytes(path.read_bytes()[:15_000])
    assert served(path, tmp_path, Needs(("bin",), ("txt",)))[1] == [("b", {"bin": b"b"})]


def test_junk_is_no_data(tmp_path):
    junk = [
        "._a.bin",
        ".ipynb_checkpoints/a-checkpoint.bin",
        "__MACOSX/._a.bin",
        "x/@eaDir/a.bin",
        "Thumbs.db",
    ]
    members = [("a.bin", b"a"), *((name, b"junk") for name in junk), ("README", b""), ("b.bin", b"b")]
    write_members(tmp_path / "in/s.tar", members)
    write_shard(tmp_path / "in/$RECYCLE.BIN/old.tar", numbered_samples(1))
    _, records = served(f"{tmp_path}/in/**/*.tar", tmp_path, Needs(("bin",)))
    assert records == [("a", {"bin": b"a"}), ("b", {"bin": b"b"})]


@pytest.mark.parametrize("name", ["s.tar", "s.tgz"])
def test_a_turn_that_follows_the_pixels_of_a_png_is_seen(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(photo(300, 200), "PNG", exif=exif)
    start = data.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(data[start : start + 4], "big")
    exif_last = data[:start] + data[end:-12] + data[start:end] + data[-12:]
    source = tar_source(write_members(tmp_path / name, [("a.png", exif_last), ("b.png", data)]))
    found = source.scan(source.parts({})[0], Needs(("png",), image_size=True), print)
    assert [one.metadata["turned"] for one in found] == [True, True]
