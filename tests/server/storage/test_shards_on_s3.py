"""The requests and bytes that records cost, and what becomes of them when S3 misbehaves."""

import random
import tarfile
import threading

import pytest

from batchserver.core.errors import ReadError, SourceChanged
from batchserver.core.records import Needs
from batchserver.index import Index
from support.indexing import Asking, all_entries
from support.s3 import s3_options
from support.shards import keys_and_fields, numbered_samples, tar_source, write_members, write_shard

BOTH = Needs(("bin", "txt"))
SAMPLES = numbered_samples(240)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for number in range(6):
        write_shard(folder / f"{number}.tar", SAMPLES[40 * number : 40 * number + 40])
    return folder


@pytest.fixture(scope="module")
def url(s3, shards):
    return s3.folder(shards)


def indexed(shards, proxy, folder, **options):
    source = tar_source(
        shards, storage_options=s3_options(proxy.url, **options), spool_dir=str(folder / "spool")
    )
    snapshot = Index(str(folder / "index")).ensure(source, Asking(BOTH))
    proxy.exchanges.clear()
    return source, snapshot


def test_a_restart_costs_one_listing(url, proxy, tmp_path):
    source, snapshot = indexed(f"{url}/{{0..5}}.tar", proxy, tmp_path)
    assert Index(str(tmp_path / "index")).ensure(source, Asking(BOTH)).fingerprint == snapshot.fingerprint
    assert len(proxy.exchanges) == 1


def test_each_run_is_one_request_for_its_own_bytes(url, shards, proxy, tmp_path):
    source, snapshot = indexed(url, proxy, tmp_path)
    starts = [200, 3, 25, 90]
    numbers = [start + step for start in starts for step in range(8)]
    proxy.gate = threading.Barrier(len(starts), timeout=20)
    assert keys_and_fields(source.read(snapshot.entries(numbers), BOTH)) == [SAMPLES[n] for n in numbers]

    spans = []
    for start in starts:
        with tarfile.open(shards / f"{start // 40}.tar") as tar:
            first, last = tar.getmember(f"{start:06}.bin"), tar.getmember(f"{start + 7:06}.txt")
        spans.append(last.offset_data + last.size - first.offset)
    assert sorted(exchange.size for exchange in proxy.exchanges) == sorted(spans)


def test_a_request_bridges_a_small_gap_only(url, proxy, tmp_path):
    source, snapshot = indexed(url, proxy, tmp_path)
    for numbers, requests in [([0, 1, 2, 3, 4, 5, 7, 8], 1), ([0, 2, 4], 3), ([1, 0, 1], 1)]:
        proxy.exchanges.clear()
        assert keys_and_fields(source.read(snapshot.entries(numbers), BOTH)) == [SAMPLES[n] for n in numbers]
        assert len(proxy.exchanges) == requests


def test_several_folders_are_read_together(s3, url, proxy, tmp_path):
    other = s3.folder({"0.tar": s3.get(f"{url}/1.tar")})
    source, snapshot = indexed([f"{url}/0.tar", other], proxy, tmp_path, retry_seconds=0)
    proxy.gate = threading.Barrier(2, timeout=20)
    assert keys_and_fields(source.read(snapshot.entries([41, 1]), BOTH)) == [SAMPLES[41], SAMPLES[1]]


def test_faults_change_neither_the_index_nor_the_records(s3, shards, proxy, tmp_path):
    write_shard(tmp_path / "in/6.tgz", numbered_samples(20, 240))
    for path in shards.iterdir():
        (tmp_path / "in" / path.name).write_bytes(path.read_bytes())
    undisturbed = Index(str(tmp_path / "local")).ensure(tar_source(f"{tmp_path}/in/*"), Asking(BOTH))
    faults = random.Random(0).choices([None, "short", 503, "reset", "stall"], [12, 4, 2, 1, 1], k=1000)
    proxy.faults += faults
    source, snapshot = indexed(f"{s3.folder(tmp_path / 'in')}/*", proxy, tmp_path, read_timeout=0.25)
    assert (snapshot.fingerprint, snapshot.left_out) == (undisturbed.fingerprint, {})
    numbers = range(0, 260, 7)
    assert keys_and_fields(source.read(snapshot.entries(numbers), BOTH)) == numbered_samples(260)[::7]
    assert {"short", 503} <= {exchange.fault for exchange in proxy.exchanges}


@pytest.mark.parametrize("name", ["0.tar", "0.tgz"])
def test_a_lasting_fault_is_never_taken_for_damage(s3, proxy, tmp_path, name):
    url = s3.folder(write_shard(tmp_path / "in" / name, SAMPLES[:10]).parent)
    source, snapshot = indexed(f"{url}/{name}", proxy, tmp_path, retry_seconds=0.1)
    entries, reports = all_entries(snapshot), []
    proxy.lasting_fault = "short"
    with pytest.raises(ReadError, match=f"{url}/{name}"):
        source.read(entries, BOTH)
    with pytest.raises(ReadError, match=f"{url}/{name}"):
        list(source.scan(entries[0].part, BOTH, lambda *report: reports.append(report)))
    assert not reports
    proxy.lasting_fault = None
    assert keys_and_fields(source.read(entries, BOTH)) == SAMPLES[:10]


def test_a_compressed_shard_is_fetched_once(s3, proxy, tmp_path):
    url = s3.folder(write_shard(tmp_path / "in/0.tgz", SAMPLES[:10]).parent)
    source, snapshot = indexed(f"{url}/0.tgz", proxy, tmp_path)
    source.read(snapshot.entries([3]), BOTH)
    proxy.exchanges.clear()
    assert keys_and_fields(source.read(all_entries(snapshot), BOTH)) == SAMPLES[:10]
    assert not proxy.exchanges


def test_a_replaced_object_is_reported(s3, url, proxy, tmp_path):
    original = s3.get(f"{url}/0.tar")
    shard = s3.folder({"0.tar": original}) + "/0.tar"
    source, snapshot = indexed(shard, proxy, tmp_path)
    for data, complaint in [
        (original[:20_480], "has 20480 bytes"),
        (
            s3.get(f"{url}/1.tar").ljust(len(original), b"\0")[: len(original)],
            "has changed since the server started",
        ),
    ]:
        s3.put(shard, data)
        with pytest.raises(SourceChanged, match=f"{shard} {complaint}"):
            source.read(snapshot.entries([30]), BOTH)
    s3.delete(shard)
    with pytest.raises(SourceChanged, match=f"{shard} is missing"):
        source.read(snapshot.entries([30]), BOTH)


@pytest.mark.parametrize("name", ["0.tar", "0.tgz"])
def test_an_unsorted_shard_gives_whole_samples_and_costs_only_their_bytes(s3, proxy, tmp_path, name):
    samples = dict(numbered_samples(40, size=30_000))
    members = [(f"{key}.{field}", data) for key, fields in samples.items() for field, data in fields.items()]
    random.Random(0).shuffle(members)
    url = s3.folder(write_members(tmp_path / "in" / name, members).parent)
    source, snapshot = indexed(f"{url}/{name}", proxy, tmp_path)
    for key, fields in keys_and_fields(source.read(snapshot.entries([0, 9, 30]), BOTH)):
        assert fields == samples[key]
    if name == "0.tar":
        assert sum(exchange.size for exchange in proxy.exchanges) < 3 * 50_000
    assert dict(keys_and_fields(source.read(all_entries(snapshot), BOTH))) == samples
