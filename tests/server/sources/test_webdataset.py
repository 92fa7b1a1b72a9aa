"""Tar shards are read as the `webdataset` library reads them, and damage is reported."""

import gzip
import io
import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
import webdataset
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from batchserver.core.errors import BadRecord, ConfigError, SourceChanged
from batchserver.core.records import Needs
from batchserver.formats.archives.tar import members
from batchserver.formats.junk import JUNK
from batchserver.index import Index
from batchserver.sources.base import IndexEntry
from support.images import encoded, jpeg_bytes, photo
from support.indexing import Asking, BySize, all_entries, read_all
from support.shards import keys_and_fields, numbered_samples, tar_source, write_members, write_shard

FORMATS = {"pax": tarfile.PAX_FORMAT, "gnu": tarfile.GNU_FORMAT, "ustar": tarfile.USTAR_FORMAT}
BOTH = Needs(("bin", "txt"))
NAMES = st.builds(
    "{}{}{}.{}".format,
    st.sampled_from(["", "./", "v1.2/", "é." * 40 + "/", "d" * 150 + "/e/"]),
    st.sampled_from(["a", "b c"]),
    st.sampled_from(["", "_" * 94, "é" * 48]),
    st.text("xX.", max_size=3),
)


def library_samples(path):
    with open(path, "rb") as file:
        files = webdataset.tariterators.tar_file_expander([{"url": str(path), "stream": file}])
        return [
            (sample["__key__"], {name: data for name, data in sample.items() if not name.startswith("__")})
            for sample in webdataset.tariterators.group_by_keys(files)
        ]


def scanned(path, needs=None):
    """The samples of one shard with all their fields, and what its scan reported."""
    source, reports = tar_source(path), []
    (part,) = source.parts({})
    found = list(source.scan(part, needs or Needs(), lambda *report: reports.append(report)))
    entries = [IndexEntry(part, 0, one.name, json.loads(json.dumps(one.locator))) for one in found]
    fields = {field for one in found for field, *_ in one.locator[1:]}
    return keys_and_fields(source.read(entries, Needs(optional=tuple(fields)))), reports


def special(name, kind, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".tar.bz2", ".tar.xz"])
def test_keys_and_fields_are_the_librarys(tmp_path, format, suffix):
    deep = "folder.v1.2/" * 11
    names = ["BZh9.txt", "a/b.token.npy", "a/b.JPG", "./c.Jpeg", "./c.cls", f"{deep}d.jpg", f"{deep}d.txt"]
    names += ["größe/猫 1.png", "__meta__/e.json", "__all.json__", "f/__g__/h.txt", "i.", "/abs/j.txt"]
    names += ["k" * 96 + ".txt"] + ["l" * 300 + ".txt"] * (format != tarfile.USTAR_FORMAT)
    sizes = [0, 1, 511, 512, 513, 300_000] * 3
    files = [(name, (name.encode() * size)[:size]) for name, size in zip(names, sizes, strict=False)]
    path = write_members(
        tmp_path / f"shard{suffix}", [*files[:2], special("a", tarfile.DIRTYPE), *files[2:]], format
    )
    samples, reports = scanned(path)
    assert samples == library_samples(path)
    assert [sorted(fields) for _, fields in samples[1:3]] == [["jpg", "token.npy"], ["cls", "jpeg"]]
    assert not reports


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(
            NAMES,
            st.integers(0, 1100),
        ),
        min_size=1,
        max_size=8,
        unique_by=lambda file: file[0].lower(),
    ),
    st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]),
)
def test_any_names_are_read_as_the_library_does(tmp_path_factory, files, format):
    # The library needs the members of a key side by side.
    files = sorted(files, key=lambda file: webdataset.tariterators.base_plus_ext(file[0])[0])
    contents = [(name, bytes([number]) * size) for number, (name, size) in enumerate(files)]
    path = write_members(tmp_path_factory.mktemp("any") / "shard.tar", contents, format)
    assert scanned(path)[0] == library_samples(path)


@pytest.mark.parametrize("format", ["gnu", "oldgnu", "posix", "ustar", "v7"])
def test_shards_made_by_gnu_tar(tmp_path, format):
    if not shutil.which("tar") or b"GNU" not in subprocess.check_output(["tar", "--version"]):
        pytest.skip("needs GNU tar")
    folder = tmp_path / "in" / ("short" if format == "v7" else "l" * 70 + "/" + "m" * 70)
    folder.mkdir(parents=True)
    for key, fields in numbered_samples(3):
        for field, data in fields.items():
            (folder / f"{key}.{field}").write_bytes(data)
    subprocess.run(
        ["tar", f"--format={format}", "--sort=name", "-cf", "s.tar", "in"], cwd=tmp_path, check=True
    )
    samples, reports = scanned(tmp_path / "s.tar")
    assert samples == library_samples(tmp_path / "s.tar")
    assert (len(samples), reports) == (3, [])


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_member_over_8_gib_is_stepped_over(tmp_path, format):
    huge = tarfile.TarInfo("huge.bin")
    huge.size = 9 << 30
    rest = write_shard(tmp_path / "rest.tar", numbered_samples(2)).read_bytes()
    with (tmp_path / "s.tar").open("wb") as file:
        file.write(tarfile.TarInfo.create_pax_global_header({"comment": "x"}) + huge.tobuf(format))
        file.seek(huge.size, os.SEEK_CUR)  # a hole, which takes no room
        file.write(rest)
    assert scanned(tmp_path / "s.tar", Needs(optional=("bin",))) == (
        numbered_samples(2),
        [("member is over 1 GiB (skipped)", "s.tar/huge.bin")],
    )


def test_the_layout_of_img2dataset(tmp_path):
    """Its writer is the library's `TarWriter`."""
    keys = {"00000": ["000000007", "000000002", "000000011"], "00001": ["000010004"]}
    for shard, its_keys in keys.items():
        with webdataset.TarWriter(str(tmp_path / f"{shard}.tar")) as writer:
            for key in its_keys:
                number = int(key) % 100
                sample = {"__key__": key, "jpg": jpeg_bytes(40 + number, 30), "json": {"score": number}}
                writer.write(sample if number == 11 else {**sample, "txt": "" if number == 2 else " a cat\n"})
        (tmp_path / f"{shard}.parquet").write_bytes(b"PAR1")
        (tmp_path / f"{shard}_stats.json").write_text("{}")
    expected = [sample for shard in keys for sample in library_samples(tmp_path / f"{shard}.tar")]
    snapshot, records = read_all(tar_source(tmp_path), tmp_path / "index", "jpg", "txt", "json")
    assert keys_and_fields(records) == expected
    assert records[3].name == "00001.tar/000010004"
    assert not snapshot.left_out

    selector = BySize(Needs(("jpg", "txt"), image_size=True))
    chosen = Index(str(tmp_path / "index")).ensure(tar_source(tmp_path, where="score > 2"), selector)
    assert chosen.buckets == [(44, 30), (47, 30)]
    assert chosen.left_out["it has no txt field"] == (1, ["00000.tar/000000011"])
    assert sum(count for count, _ in chosen.left_out.values()) == 2


def test_the_manuals_filter_fits_what_img2dataset_writes(tmp_path):
    page = (Path(__file__).parents[3] / "docs/reference/shards.md").read_text()
    example = page.partition("## Shards from img2dataset")[2].split("```")[1].removeprefix("yaml")
    where = yaml.safe_load(example)["datasets"]["train"]["source"]["where"]
    with webdataset.TarWriter(str(tmp_path / "00000.tar")) as writer:
        for key, side in [("000000000", 1024), ("000000001", 100)]:
            sizes = {"width": 256, "height": 256, "original_width": side, "original_height": side}
            exif = json.dumps({"Image Make": "Leica Camera"})
            meta = {"key": key, "status": "success", "error_message": None, "exif": exif, **sizes}
            writer.write({"__key__": key, "jpg": b"", "json": json.dumps(meta, indent=4)})
    _, records = read_all(tar_source(tmp_path, where=where), tmp_path / "index", "jpg")
    assert [record.metadata["key"] for record in records] == ["000000000"]


@pytest.mark.parametrize("suffix", [".tar", ".tgz"])
def test_image_sizes_come_from_headers_of_any_length(tmp_path, suffix):
    samples = [
        ("a", {"jpg": encoded(photo(31, 20), "JPEG", icc_profile=bytes(200_000))}),
        ("b", {"png": encoded(photo(32, 20), "PNG")}),
        ("c", {"webp": encoded(photo(333, 200), "WEBP", quality=100)}),
        ("d", {"jpg.gz": gzip.compress(jpeg_bytes(34, 20))}),
        ("e", {"jpg": b"<html>"}),
        ("f", {"jpg": jpeg_bytes(34, 20)[:100]}),
    ]
    source = tar_source(write_shard(tmp_path / f"s{suffix}", samples))
    snapshot = Index(str(tmp_path / "index")).ensure(source, BySize(Needs(image_size=True)))
    assert snapshot.buckets == [(31, 20), (32, 20), (34, 20), (333, 200)]
    assert snapshot.left_out == {"its image size cannot be read": (2, [f"s{suffix}/e", f"s{suffix}/f"])}


def test_gz_fields_are_gunzipped(tmp_path):
    samples = [("a", {"txt.gz": gzip.compress(b"a cat")}), ("b", {"txt.gz": gzip.compress(b"a dog")[:-9]})]
    _, (good, bad) = read_all(tar_source(write_shard(tmp_path / "s.tar", samples)), tmp_path / "index", "txt")
    assert good.fields == {"txt": b"a cat"}
    assert isinstance(bad, BadRecord)
    assert "txt.gz field cannot be gunzipped" in str(bad)


def test_oddities_are_reported_by_file_and_member(tmp_path):
    files = [("a.txt", b"first"), ("a.TXT", b"second"), ("README", b""), ("in/._b.txt", b"")]
    files += [special("link.txt", tarfile.SYMTYPE, "t" * 200), ("b.json", b"{"), ("a.txt", b"again")]
    samples, reports = scanned(
        write_members(tmp_path / "s.tar", files, tarfile.GNU_FORMAT), Needs(optional=("txt",), json=True)
    )
    assert samples == [("a", {"txt": b"first"}), ("b", {"json": b"{"}), ("a", {"txt": b"again"})]
    assert reports == [
        ("field is repeated in its sample (the first is kept)", "s.tar/a.TXT"),
        ("member's name has no dot or starts with one (skipped)", "s.tar/README"),
        (JUNK, "s.tar/in/._b.txt"),
        ("member is a link, a device or a sparse file (skipped)", "s.tar/link.txt"),
        ("key appears again in its shard (both samples are kept)", "s.tar/a.txt"),
        ("json field is not valid JSON (ignored)", "s.tar/b.json"),
    ]


def test_a_shard_cut_anywhere_is_reported_and_gives_only_whole_members(tmp_path):
    samples = numbered_samples(3, size=600)
    path = write_shard(tmp_path / "s.tar", samples)
    data = path.read_bytes()
    with tarfile.open(path) as tar:
        places = {one.name: range(one.offset_data, one.offset_data + one.size) for one in tar}
    edges = {
        edge + step for place in places.values() for edge in (place.start, place.stop) for step in (-1, 0)
    }
    for length in sorted({*range(0, places["000002.txt"].stop + 512, 256), *edges}):
        path.write_bytes(data[:length])
        read, ((reason, culprit),) = scanned(path)
        cut = [name for name, place in places.items() if length in place]
        whole = [name for name, place in places.items() if place.stop <= length]
        kept = {f"{key}.{field}": data for key, fields in read for field, data in fields.items()}
        assert sorted(kept) == [name for name in whole if not cut or name[:6] != cut[0][:6]]
        assert all(content == data[places[name].start : places[name].stop] for name, content in kept.items())
        if cut or whole:
            assert reason == "shard is truncated"
            assert culprit == (f"s.tar/{cut[0]}" if cut else f"s.tar, after {whole[-1]}")


def test_a_damaged_header_is_not_taken_for_the_end(tmp_path):
    path = write_shard(tmp_path / "s.tar", numbered_samples(3), tarfile.GNU_FORMAT)
    data = path.read_bytes()
    path.write_bytes(data.replace(b"000001.bin", b"000009.bin"))
    assert scanned(path) == (numbered_samples(1), [("shard has a damaged header", "s.tar, after 000000.txt")])
    path.write_bytes(data + b"<html>")
    assert scanned(path)[1] == [("shard goes on after its end marker", "s.tar, after 000002.txt")]


@pytest.mark.parametrize("suffix", [".tar", ".tgz"])
def test_concatenated_archives_are_read_whole(tmp_path, suffix):
    archives = [numbered_samples(2), numbered_samples(2, first=1, size=10), [], numbered_samples(1, first=5)]
    path = tmp_path / f"s{suffix}"
    path.write_bytes(b"".join([write_shard(path, samples).read_bytes() for samples in archives]))
    assert scanned(path)[0] == [sample for samples in archives for sample in samples]


def test_any_image_format_is_offered_as_the_image(tmp_path):
    path = write_shard(tmp_path / "s.tar", [("a", {"tiff": b"t"}), ("b", {"gif": b"g", "jpg": b"j"})])
    _, records = read_all(tar_source(path), tmp_path / "index", "image")
    assert [record.fields for record in records] == [{"image": b"t"}, {}]


def test_a_cut_compressed_shard_keeps_its_start(tmp_path):
    path = write_shard(tmp_path / "s.tgz", numbered_samples(20))
    path.write_bytes(path.read_bytes()[:35_000])
    samples, reports = scanned(path)
    assert samples == numbered_samples(10)
    assert reports == [("shard is truncated", "s.tgz/000010.bin")]


def test_files_that_are_no_shards_are_counted(tmp_path):
    (tmp_path / "empty.tar").write_bytes(b"")
    (tmp_path / "page.tar").write_bytes(b"<html>Not found</html>" * 100)
    with pytest.raises(ConfigError, match=r"2 because file is empty or not a tar.*empty\.tar"):
        read_all(tar_source(tmp_path), tmp_path / "index", "txt")
    write_shard(tmp_path / "good.tar", numbered_samples(1))
    snapshot, _ = read_all(tar_source(tmp_path), tmp_path / "index", "txt")
    assert (len(snapshot), list(snapshot.left_out.values())) == (1, [(2, ["empty.tar", "page.tar"])])


@pytest.mark.parametrize("name", ["s.tar", "s.tgz"])
def test_a_shard_replaced_after_indexing_is_reported(tmp_path, name):
    path = write_shard(tmp_path / name, numbered_samples(4))
    original, source = path.read_bytes(), tar_source(path, spool_dir=str(tmp_path / "spool"))
    entries = all_entries(Index(str(tmp_path / "index")).ensure(source, Asking(BOTH)))
    indexed_times = (int(entries[0].part.stamp),) * 2

    write_shard(path, numbered_samples(9))
    with pytest.raises(SourceChanged, match=f"{path} has .* bytes, not the {len(original)}"):
        source.read(entries, BOTH)
    shorter = write_shard(path, numbered_samples(3, first=100)).read_bytes()
    path.write_bytes(shorter.ljust(len(original), b"\0"))
    with pytest.raises(SourceChanged, match=f"{path} has changed since the server started"):
        source.read(entries, BOTH)
    if name.endswith(".tar"):
        os.utime(path, ns=indexed_times)
        with pytest.raises(SourceChanged, match=f"{path} has changed: 000000.bin is not as it was indexed"):
            source.read(entries, BOTH)
    path.unlink()
    with pytest.raises(SourceChanged, match=f"{path} is missing"):
        source.read(entries, BOTH)
    path.write_bytes(original)
    os.utime(path, ns=indexed_times)
    assert keys_and_fields(source.read(entries, BOTH)) == numbered_samples(4)


@settings(max_examples=30)
@given(numbers=st.lists(st.integers(0, 59), max_size=40), fields=st.sampled_from([("bin", "txt"), ("txt",)]))
def test_any_choice_of_records_comes_back_in_its_order(three_shards, numbers, fields):
    source, snapshot = three_shards
    samples = numbered_samples(60)
    expected = [(samples[n][0], {field: samples[n][1][field] for field in fields}) for n in numbers]
    assert keys_and_fields(source.read(snapshot.entries(numbers), Needs(fields))) == expected


@pytest.fixture(scope="module")
def three_shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    paths = [
        write_shard(folder / name, numbered_samples(20, 20 * number))
        for number, name in enumerate(["a/0.tar", "a/1.tar.gz", "b/0.tar"])
    ]
    source = tar_source(paths)
    return source, Index(str(folder / "index")).ensure(source, Asking(BOTH))


def test_a_scan_reads_headers_and_no_data(tmp_path):
    class Counting(io.BytesIO):
        taken = 0

        def read(self, size):
            data = super().read(size)
            self.taken += len(data)
            return data

    file = Counting(write_shard(tmp_path / "s.tar", numbered_samples(10, size=100_000)).read_bytes())
    assert len(list(members(file))) == 20
    assert file.taken < 20 * 1540 + tarfile.RECORDSIZE
