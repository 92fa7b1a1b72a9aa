"""Batches from shards and an index that both lie in S3."""

import tarfile

import pytest
import torch

from batchclient import LoaderError, RemoteLoader
from batchserver import LocalLoader
from support.images import jpeg_bytes
from support.s3 import SECRET_KEY, s3_options
from support.servers import running_server
from support.shards import write_shard

SHARDS, PER_SHARD, BATCH_SIZE = 3, 96, 32
PIPELINE = {"type": "text_image", "augmentations": {"resize_smallest_side": 24, "random_crop_h_w": "16, 16"}}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captioned")
    for shard in range(SHARDS):
        numbers = range(shard * PER_SHARD, (shard + 1) * PER_SHARD)
        samples = [
            (f"{n:09}", {"jpg": jpeg_bytes(40, 32, n), "json": b"{}", "txt": b"%d" % n}) for n in numbers
        ]
        write_shard(folder / f"{shard:05}.tar", samples)
    return folder


@pytest.fixture(scope="module")
def url(s3, shards):
    return s3.folder(shards)


def config_of(shards, options, **server):
    source = {"type": "webdataset", "shards": str(shards), "storage_options": options}
    return {
        "server": server,
        "datasets": {"train": {"source": source, "pipeline": PIPELINE, "order": "block"}},
    }


@pytest.fixture(scope="module")
def from_disk(shards):
    with LocalLoader(config_of(shards, {}), batch_size=BATCH_SIZE, seed=7) as loader:
        return list(loader)


def assert_same(batches, expected):
    assert [batch["captions"] for batch in batches] == [batch["captions"] for batch in expected]
    assert all(torch.equal(a["images"], b["images"]) for a, b in zip(batches, expected, strict=True))


def test_the_block_order_fetches_its_own_records_in_few_requests(url, shards, proxy, from_disk):
    with LocalLoader(config_of(url, s3_options(proxy.url)), batch_size=BATCH_SIZE, seed=7) as loader:
        assert len(loader) == SHARDS * PER_SHARD // BATCH_SIZE
        proxy.exchanges.clear()
        batches = list(loader)
    assert_same(batches, from_disk)
    numbers = [int(caption) for batch in batches for caption in batch["captions"]]
    assert sorted(numbers) == list(range(SHARDS * PER_SHARD)) != numbers

    spanned = 0
    for path in shards.iterdir():
        with tarfile.open(path) as tar:
            spanned += max(member.offset_data + member.size for member in tar)
    assert 0 < len(proxy.exchanges) <= len(numbers) // 8 + SHARDS  # a shard's end splits a run
    assert sum(exchange.size for exchange in proxy.exchanges) <= spanned


def test_a_replica_resumes_from_an_index_in_s3(s3, url, proxy, from_disk, tmp_path, monkeypatch):
    options = s3_options(proxy.url, retry_seconds=1, allow_http=True)
    index_url = s3.folder()
    config = config_of(url, options, index_dir=index_url, index_storage_options=options)
    with LocalLoader(config, batch_size=BATCH_SIZE, seed=7) as loader:
        next(iter(loader))
        state = loader.state_dict()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another-machine"))
    proxy.exchanges.clear()
    with running_server(config, tmp_path, workers=1) as server:
        assert {exchange.method for exchange in proxy.exchanges} <= {"GET", "HEAD"}
        assert any(index_url.removeprefix("s3:/") in exchange.path for exchange in proxy.exchanges)
        # No shard is scanned. One caption is read, to see that the dataset has any.
        assert sum(exchange.size for exchange in proxy.exchanges if exchange.path.endswith(".tar")) < 4096

        proxy.faults += ["short", None, 503, None, "reset", None] * 3
        with RemoteLoader(server.address, batch_size=BATCH_SIZE) as loader:
            loader.load_state_dict(state)
            assert_same(list(loader), from_disk[1:])
        assert not proxy.faults

        proxy.lasting_fault = 503
        with (
            RemoteLoader(server.address, batch_size=BATCH_SIZE, timeout=3) as loader,
            pytest.raises(
                LoaderError, match=rf"cannot read {url}/\d+\.tar: the server answered 503"
            ) as raised,
        ):
            next(iter(loader))
        assert SECRET_KEY not in str(raised.value)
