"""The service as a client written from batch.proto alone would see it."""

import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import xxhash
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from batchclient import LoaderError, RemoteLoader
from batchclient.network.segments import Segment
from batchproto import batch_pb2 as pb
from batchproto import segments
from batchserver import LocalLoader
from support.calls import channel_to
from support.servers import running_server, wait_until
from support.toys import digests, numbers

Code = grpc.StatusCode


@pytest.fixture(scope="module")
def outage(tmp_path_factory):
    return tmp_path_factory.mktemp("outage") / "outage"


@pytest.fixture(scope="module")
def config(outage):
    datasets = {"train": numbers(100_000), "heavy": numbers(1000, payload=100_000, outage_file=outage)}
    datasets["uneven"] = {"pipeline": {"type": "support.toys:Uneven"}, "shuffle": False}
    return {"server": {"memory": "3MB"}, "datasets": datasets}


@pytest.fixture(scope="module")
def server(config, tmp_path_factory):
    with running_server(config, tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def channel(server):
    with channel_to(server.address) as channel:
        yield channel


def request(dataset="train", **address):
    return pb.BatchRequest(dataset=dataset, address={"offset": 5, "size": 3, **address}).SerializeToString()


def get_batch(channel, raw, **options):
    method = channel.unary_stream(
        "/batchproto.v1.BatchService/GetBatch", response_deserializer=pb.Chunk.FromString
    )
    return b"".join(chunk.data for chunk in method(raw, timeout=60, **options))


def test_the_stream_is_as_the_contract_says(channel):
    data = get_batch(channel, request())
    length, checksum = struct.unpack_from("<IQ", data)
    head, buffers = data[12 : 12 + length], data[12 + length : -8]
    assert checksum == xxhash.xxh3_64_intdigest(request() + head)
    assert struct.unpack("<Q", data[-8:]) == (xxhash.xxh3_64_intdigest(data[:-8]),)
    header = pb.Header.FromString(head)
    assert sum(header.buffer_sizes) == len(buffers) and list(header.names) == [b"5", b"6", b"7"]
    assert np.frombuffer(buffers[: header.buffer_sizes[0]], "<i8").tolist() == [5, 6, 7]


def test_reflection_gives_the_contract(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {"batchproto.v1.BatchService", "grpc.health.v1.Health"} <= set(database.get_services())
    assert database.FindFileContainingSymbol("batchproto.v1.BatchService").name == "batchproto/batch.proto"


@pytest.mark.parametrize(
    ("raw", "code", "message"),
    [
        (b"\xff\xff\xff", Code.INVALID_ARGUMENT, "not a valid batchproto.v1.BatchRequest"),
        (request("x" * 70_000), Code.INVALID_ARGUMENT, "may have 65,536 bytes"),
        (request("x" * 7_000_000), Code.RESOURCE_EXHAUSTED, "larger than max"),
        (request("x" * 60_000), Code.NOT_FOUND, "choose from: heavy, train"),
        (request(size=0), Code.INVALID_ARGUMENT, "from 1 to 65,536"),
        (request(size=2**32 - 1), Code.INVALID_ARGUMENT, "from 1 to 65,536"),
        (request(offset=2**64 - 1), Code.INVALID_ARGUMENT, "offset"),
        (request(blend={"shares": [{"weight": 1}]}), Code.INVALID_ARGUMENT, "mixture"),
        (
            request() + pb.BatchRequest(signature="x").SerializeToString(),
            Code.FAILED_PRECONDITION,
            "other data",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_and_the_server_carries_on(channel, raw, code, message):
    with pytest.raises(grpc.RpcError) as error:
        get_batch(channel, raw)
    assert (error.value.code(), message in error.value.details()) == (code, True), error.value.details()
    assert get_batch(channel, request())


def test_a_request_that_fails_its_checksum_is_not_served(channel):
    with pytest.raises(grpc.RpcError) as error:
        get_batch(channel, request(), metadata=[("batchserver-checksum", "0" * 16)])
    assert error.value.code() == Code.DATA_LOSS


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has segments")
def test_a_server_on_a_port_never_writes_to_a_segment(channel):
    segment = Segment(widens=True)
    data = get_batch(channel, request("heavy"), metadata=[(segments.KEY, segment.offer.to_text())])
    assert len(data) > 300_000
    assert os.stat(segment.offer.path).st_size == 0


def test_a_batch_that_can_never_fit_is_an_error(server):
    loader = RemoteLoader(server.address, "heavy", batch_size=500)
    with loader, pytest.raises(LoaderError, match=r"batch of 500 needs about 5\d MB.*server\.memory"):
        next(iter(loader))


def test_outsize_records_do_not_shut_out_later_batches(server):
    with RemoteLoader(server.address, "uneven", batch_size=8, prefetch=1) as loader:
        assert [len(batch["blob"][0]) for batch in loader] == [1_000_000] + [1000] * 7


def test_every_worker_hashes_strings_alike(server):
    program = [sys.executable, "-c", "print(hash('a string'))"]
    expected = int(subprocess.check_output(program, env={**os.environ, "PYTHONHASHSEED": "0"}))
    with RemoteLoader(server.address, "uneven", batch_size=1) as loader:
        loader.skip(9)
        assert next(iter(loader))["hash"].item() == expected


def test_many_clients_share_a_server_that_holds_two_batches(server, config):
    def epoch(kind, source, rank):
        with kind(source, "heavy", batch_size=8, rank=rank, world_size=12, prefetch=6) as loader:
            return digests(loader)

    with ThreadPoolExecutor(12) as pool:
        remote = list(pool.map(lambda rank: epoch(RemoteLoader, server.address, rank), range(12)))
    assert remote == [epoch(LocalLoader, config, rank) for rank in range(12)]


def test_a_storage_outage_is_retried_and_then_reported(server, config, outage):
    expected = digests([next(iter(LocalLoader(config, "heavy", batch_size=2)))])
    outage.touch()
    loader = RemoteLoader(server.address, "heavy", batch_size=2, timeout=2)
    with loader, pytest.raises(TimeoutError, match="the disk is away"):
        next(iter(loader))
    loader = RemoteLoader(server.address, "heavy", batch_size=2)
    with loader, ThreadPoolExecutor(1) as pool:
        batch = pool.submit(lambda: next(iter(loader)))
        wait_until(lambda: loader.stats().get("retries"))
        outage.unlink()
        assert digests([batch.result()]) == expected and loader.stats()["bad_records"] == 0
