import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchclient import LoaderError, RemoteLoader
from batchproto import batch_pb2 as pb
from batchproto import rpc
from support.ailing import pipeline
from support.calls import channel_to, is_healthy
from support.images import write_image_folder
from support.servers import Server, is_gone, run_command, running_server, wait_until, write_config
from support.toys import config_of, digests, indices, numbers


def epoch(server, dataset="train", **options):
    with RemoteLoader(server.address, dataset, **{"batch_size": 4, **options}) as loader:
        return list(loader)


def test_the_port_is_live_before_it_is_ready_and_clients_wait_while_the_start_advances(tmp_path):
    registry = tmp_path / "servers"
    state = tmp_path / "state"
    state.write_text("work")
    config = config_of(pipeline("Starting", state_file=state))
    server = Server(config, tmp_path, arguments=["--register", registry])
    try:
        server.address = wait_until(lambda: list(registry.glob("*.server")))[0].read_text().strip()
        assert is_healthy(server.address, "liveness") and not is_healthy(server.address)
        with ThreadPoolExecutor(1) as pool:
            batches = pool.submit(epoch, server, timeout=5)
            time.sleep(6)
            assert "serving on" not in server.log
            state.write_text("done")
            assert len(batches.result()) == 2
        assert is_healthy(server.wait_until_ready().address) and server.log.count("serving on") == 1
    finally:
        server.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_supervisor(tmp_path, number):
    with running_server(config_of(numbers(8)), tmp_path, workers=2) as server:
        workers = server.workers()
        server.signal_all(number) if number == signal.SIGINT else os.kill(server.process.pid, number)
        assert server.process.wait(60) == (0 if number == signal.SIGINT else -number)
        wait_until(lambda: all(map(is_gone, workers)))
        assert len(workers) == 2 and "Traceback" not in server.log


def test_sigterm_lets_a_request_in_progress_finish(tmp_path):
    config = config_of(numbers(8, payload=1_000_000, batch_seconds=1.5))
    with running_server(config, tmp_path) as server, channel_to(server.address) as channel:
        request = pb.BatchRequest(dataset="train", address={"size": 8})
        call = channel.unary_stream(rpc.GET_BATCH)(request.SerializeToString())
        call.initial_metadata()
        server.process.terminate()
        assert sum(map(len, call)) > 8_000_000 and server.process.wait(60) == 0


def test_a_second_server_cannot_share_the_port(tmp_path):
    config = config_of(numbers(8))
    with running_server(config, tmp_path) as server, socket.create_server(("127.0.0.1", 0)) as plain:
        for port in (server.port, plain.getsockname()[1]):
            result = run_command("--config", write_config(config, tmp_path), "--port", port)
            assert result.returncode == 1
            assert result.stderr.count("\n") == 1 and f":{port} is in use" in result.stderr


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("datasets.train.source.root=missing", "missing"),
        ("datasets.train.source.root=.", "no class folders"),
        ("datasets.train.pipeline.resoluton=64", "did you mean 'resolution'"),
        ("datasets.train.source=null", "add a `source`"),
    ],
)
def test_a_server_that_cannot_serve_says_why_in_one_line(tmp_path, override, message):
    result = run_command(
        "--config", "imagenet_pyramid.yaml", "--port", 0, "--workers", 1, override, cwd=tmp_path
    )
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and message in result.stderr


def test_the_preset_without_data_warns_on_both_sides(tmp_path, caplog):
    source = {"type": "image_folder", "root": "${IMAGENET_ROOT:-}"}
    config = config_of({"source": source, "pipeline": {"type": "pyramid_flow"}})
    with running_server(config, tmp_path, env={"IMAGENET_ROOT": ""}) as server:
        with RemoteLoader(server.address, batch_size=4) as loader:
            next(iter(loader))
        assert "NOT YOUR DATA" in server.log and "NOT YOUR DATA" in caplog.text
        assert "libtorch" not in str([each.path for each in server.workers()[0].memory_maps()])


def test_damaged_images_get_the_same_substitutes_everywhere_and_are_logged_once(tmp_path):
    root = write_image_folder(tmp_path / "images", 3, 8)
    whole = (root / "class_000/0001.jpg").read_bytes()
    for name, data in {"0001": whole[:900], "0002": b"<html>404</html>", "0003": b""}.items():
        (root / f"class_000/{name}.jpg").write_bytes(data)
    config = config_of(
        {"source": {"type": "image_folder", "root": root}, "pipeline": {"type": "tokenizer_images"}}
    )
    with running_server(config, tmp_path, workers=2) as first, running_server(config, tmp_path) as second:
        runs = [
            [(batch["__key__"], batch["image"].sum()) for batch in epoch(s)] for s in (first, first, second)
        ]
        assert runs[0] == runs[1] == runs[2]
        wait_until(lambda: all(f"class_000/000{n}.jpg" in first.log for n in (1, 2, 3)))
        time.sleep(1.5)
        assert [first.log.count(f"class_000/000{n}.jpg") for n in (1, 2, 3)] == [1, 1, 1]


@pytest.mark.parametrize("fault", ["exits", "hangs"])
def test_a_record_that_kills_its_worker_is_named_and_others_carry_on(tmp_path, fault):
    datasets = {"train": numbers(40, **{fault: [5]}), "denied": numbers(40, **{fault: [5]}, deny=[5])}
    config = {"server": {"stuck_seconds": 1.5 if fault == "hangs" else 100}, "datasets": datasets}
    with running_server(config, tmp_path) as server, ThreadPoolExecutor(1) as pool:
        expected = epoch(server, "denied")
        poisoned = pool.submit(epoch, server, shuffle=False, prefetch=1)
        while not poisoned.done():
            assert digests(epoch(server, "denied")) == digests(expected)
        with pytest.raises(
            LoaderError, match=r"record 5 has killed or hung 3 workers.*datasets\.train\.deny"
        ):
            poisoned.result()
        assert server.log.count("on record '5' of train") == 3 and 5 not in indices(expected)


def test_a_frozen_worker_is_replaced(tmp_path):
    with running_server({"server": {"stuck_seconds": 1.5}, **config_of(numbers(8))}, tmp_path) as server:
        (worker,) = server.workers()
        worker.suspend()
        assert len(epoch(server)) == 2 and is_gone(worker) and "was stuck" in server.log
