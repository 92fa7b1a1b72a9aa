"""A server knows when it is ill, says so, and mends what it can."""

import json
import os
import resource
import shutil
import signal
import time

import grpc
import psutil
import pytest

from support.ailing import files_dataset, pipeline
from support.calls import BatchCall, channel_to, describe, is_healthy
from support.servers import Server, is_gone, running_server, wait_until
from support.status import get, status_port
from support.toys import config_of, numbers

Code = grpc.StatusCode
pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="looks at processes as only Linux can")


def turn_into_fifo(path):
    """Whoever opens it to read waits for a writer."""
    path.unlink()
    os.mkfifo(path)


def test_a_read_that_never_returns_restarts_the_worker_and_is_named(tmp_path):
    config = {"server": {"stuck_seconds": 1}, **config_of(files_dataset(tmp_path / "data", [b"x"] * 8))}
    with running_server(config, tmp_path) as server, channel_to(server.address) as channel:
        turn_into_fifo(tmp_path / "data/a/2.jpg")
        wait_until(lambda: BatchCall(channel).code() == Code.ABORTED, 200)
        refused = BatchCall(channel)
        assert refused.code() == Code.ABORTED
        assert "record a/2.jpg has killed or hung 3 workers" in refused.call.details()
        assert server.log.count("reading record 'a/2.jpg' of train") == 3
        assert BatchCall(channel, offset=4).code() == Code.OK


def test_a_waiting_read_holds_neither_the_turn_nor_a_cancelled_request(tmp_path):
    # Record 0 is bad, and the read of the only other one never returns.
    slow = files_dataset(tmp_path / "slow", [b"", b"x"])
    config = {"datasets": {"slow": slow, "train": numbers(8)}}
    with running_server(config, tmp_path) as server, channel_to(server.address) as channel:
        turn_into_fifo(tmp_path / "slow/a/1.jpg")
        waiting = BatchCall(channel, "slow", size=1, client="unlucky")
        wait_until(lambda: "found an empty file" in server.log)
        assert BatchCall(channel, client="bystander").header().worker.load == 1
        waiting.call.cancel()
        wait_until(lambda: describe(channel).worker.load == 0)
        assert "stuck" not in server.log


def test_readiness_follows_the_index_and_the_data(tmp_path):
    root = tmp_path / "data"
    config = {"server": {"status_port": 0}, **config_of(files_dataset(root, [b"x"] * 8))}
    with running_server(config, tmp_path) as server, channel_to(server.address) as channel:
        port = status_port(server)
        shutil.rmtree(tmp_path / "index")
        # Until the index is back, the refusal is one that clients retry.
        wait_until(lambda: BatchCall(channel).code() != Code.UNAVAILABLE)
        assert BatchCall(channel).code() == Code.OK
        wait_until(lambda: "has been written again" in server.log and is_healthy(server.address))

        root.rename(tmp_path / "unmounted")
        root.mkdir()
        assert BatchCall(channel).code() == Code.ABORTED
        wait_until(lambda: not is_healthy(server.address))
        assert is_healthy(server.address, "liveness") and get(port, "/readyz").status == 503
        assert "not ready: train: the source's files are not there" in server.log
        assert json.loads(get(port, "/status.json").text)["phase"] == "impaired"

        (tmp_path / "unmounted").rename(root)
        wait_until(lambda: is_healthy(server.address))
        assert get(port, "/readyz").status == 200

        (root / "a/0.jpg").unlink()
        assert BatchCall(channel).code() == Code.ABORTED
        time.sleep(2.5)
        assert is_healthy(server.address), "one lost file is no lost mount"


def test_a_replacement_is_live_with_true_progress_and_is_killed_if_it_hangs(tmp_path):
    state = tmp_path / "state"
    state.write_text("done")
    config = {"server": {"stuck_seconds": 5}, **config_of(pipeline("Starting", state_file=state))}
    with running_server(config, tmp_path) as server, channel_to(server.address) as channel:
        state.write_text("work")
        (worker,) = server.workers()
        worker.kill()
        wait_until(lambda: is_gone(worker) and "starting another" in server.log)
        assert is_healthy(server.address, "liveness") and not is_healthy(server.address)
        seen = set()
        wait_until(lambda: seen.add(describe(channel).starting.activity) or len(seen) > 3)
        assert describe(channel).starting.task == "opening the pipelines" and "stuck" not in server.log
        wait_until(lambda: "workers are loading the pipelines" in server.log)

        state.write_text("hang")
        wait_until(lambda: "(server.stuck_seconds) opening the pipelines" in server.log)
        # The next attempt imports and loads all over again, which brings a client no nearer to its batch.
        state.write_text("work")
        progress = describe(channel).starting
        time.sleep(3)
        assert describe(channel).starting == progress
        state.write_text("done")
        wait_until(lambda: is_healthy(server.address))


def test_an_index_that_stops_advancing_shows_no_progress_and_is_reported(tmp_path):
    dataset = {**files_dataset(tmp_path / "data", [b"x"]), **pipeline("Choosing", gate=tmp_path / "gate")}
    config = {"server": {"stuck_seconds": 1}, **config_of(dataset)}
    server = Server(config, tmp_path, arguments=["--register", tmp_path / "servers"])
    try:
        wait_until(lambda: "listing the sources has stopped advancing" in server.log, 200)
        (entry,) = (tmp_path / "servers").glob("*.server")
        with channel_to(entry.read_text().strip()) as channel:
            progress = describe(channel).starting
            time.sleep(1)
            assert describe(channel).starting == progress and progress.task == "listing the sources"
        (tmp_path / "gate").touch()
        wait_until(lambda: is_healthy(server.wait_until_ready().address))
    finally:
        server.kill()


def test_a_workers_children_never_hold_the_port_and_end_with_it(tmp_path):
    with running_server(config_of(pipeline("Parent")), tmp_path) as server:
        for victim in ("worker", "supervisor"):
            wait_until(lambda: is_healthy(server.address))
            (worker,) = server.workers()
            children = worker.children()
            assert len(children) == 2 and worker.net_connections("tcp")
            assert not any(child.net_connections("tcp") for child in children)
            os.kill(worker.pid if victim == "worker" else server.process.pid, signal.SIGKILL)
            wait_until(lambda ended=[worker, *children]: all(map(is_gone, ended)))


def test_the_file_limit_is_raised_and_a_hang_up_drains(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        config = config_of(numbers(8, batch_seconds=1))
        server = Server(config, tmp_path, arguments=["--register", tmp_path / "servers"])
    finally:
        signal.signal(signal.SIGHUP, handler)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    try:
        with channel_to(server.wait_until_ready().address) as channel:
            assert server.workers()[0].rlimit(psutil.RLIMIT_NOFILE) == (hard, hard)
            batch = BatchCall(channel)
            batch.call.initial_metadata()
            server.signal_all(signal.SIGHUP)
            assert batch.code() == Code.OK and server.process.wait(60) == 0
        assert "stopping on SIGHUP" in server.log and not list((tmp_path / "servers").iterdir())
    finally:
        server.kill()


def test_a_record_that_gets_the_whole_server_killed_is_named_and_then_refused(tmp_path):
    journal = tmp_path / "journal"
    config = config_of(numbers(8, hangs=[0], journal=journal))
    cache = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    for deaths in range(3):
        journal.unlink(missing_ok=True)
        with running_server(config, tmp_path, env=cache) as server, channel_to(server.address) as channel:
            assert server.log.count("was killed (out of memory?) with a worker on record '0'") == min(
                deaths, 1
            )
            batch = BatchCall(channel)
            wait_until(journal.exists)
    with running_server(config, tmp_path, env=cache) as server, channel_to(server.address) as channel:
        batch = BatchCall(channel)
        assert batch.code() == Code.ABORTED and "record 0 has killed or hung 3" in batch.call.details()
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert not list((tmp_path / "cache/batchserver/crashes").iterdir())
