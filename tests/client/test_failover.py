"""RemoteLoader while servers come, go, freeze and disagree. The stream must stay the same."""

import contextlib
import itertools
import os
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest
from PIL import Image

from batchclient import LoaderError, LoaderTimeout, RemoteLoader
from batchclient.network import driver
from batchserver import LocalLoader
from support.interrupts import at_line, interrupt
from support.ports import free_port
from support.servers import Server, running_server, wait_until
from support.tcp_proxy import Proxy
from support.toys import config_of, digests, indices, lines_source, numbers

CONFIG = config_of(numbers(4000, payload=50_000, batch_seconds=0.005))
OTHER = config_of(numbers(4000, payload=50_001, batch_seconds=0.005))


class Trainer:
    def __init__(self, servers, **options):
        self.loader = RemoteLoader(servers, batch_size=4, endless=True, **options)
        self.seen = []

    def train(self, steps=20):
        self.seen += digests(itertools.islice(self.loader, steps))
        return True

    def stats_of(self, server):
        return self.loader.stats()["servers"].get(server.address, {})

    def batches_from(self, server):
        return self.stats_of(server).get("batches", 0)

    def train_until_served_by(self, server):
        before = self.batches_from(server) if self.seen else 0
        wait_until(
            lambda: self.train(5) and self.batches_from(server) > before, what="the server to get work"
        )


@pytest.fixture
def trainer():
    made = []
    yield lambda *servers, **options: made.append(Trainer(*servers, **options)) or made[-1]
    for each in made:
        each.loader.close()
        local = LocalLoader(config_of(numbers(4000, payload=50_000)), batch_size=4, endless=True)
        assert each.seen == digests(itertools.islice(local, len(each.seen)))


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda config=CONFIG, **options: stack.enter_context(
            running_server(config, tmp_path, **options)
        )


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    servers = [Server(CONFIG, tmp_path_factory.mktemp("pair")) for _ in range(2)]
    try:
        yield [server.wait_until_ready() for server in servers]
    finally:
        for server in servers:
            server.kill()


def test_a_frozen_server_is_worked_around_and_taken_back(pair, trainer):
    run = trainer([server.address for server in pair], timeout=8)
    run.train_until_served_by(pair[0])
    pair[0].signal_all(signal.SIGSTOP)
    try:
        run.train(100)
    finally:
        pair[0].signal_all(signal.SIGCONT)
    assert run.loader.stats()["hedges"] > 0
    run.train_until_served_by(pair[0])


@pytest.mark.parametrize("workers", [(3, 1), (1, 1, 1, 1)], ids=["idle workers", "an idle server"])
def test_a_restarted_server_is_taken_back_although_the_others_suffice(start, trainer, workers):
    servers = [start(workers=count) for count in workers]
    run = trainer([server.address for server in servers], prefetch=1)

    def connections(servers):
        return sum(run.stats_of(server)["connections"] for server in servers)

    wait_until(lambda: run.train(5) and connections(servers) == 3)
    restarted = next(server for server in reversed(servers) if connections([server]))
    others = set(servers) - {restarted}
    for _ in range(2):  # the second time it is the one dialled last, so the last in line
        restarted.kill()
        wait_until(lambda: run.train(5) and connections(others) == 3)
        restarted = start(port=restarted.port)
        run.train_until_served_by(restarted)


def test_a_starting_server_does_not_put_off_the_timeout_of_those_that_serve(start, tmp_path):
    (tmp_path / "outage").touch()
    failing = start(config_of(numbers(8, outage_file=tmp_path / "outage")))
    starting = Server(
        config_of(numbers(8, open_gate=tmp_path / "gate")), tmp_path, port=(port := free_port())
    )
    try:
        with RemoteLoader([failing.address, f"127.0.0.1:{port}"], batch_size=4, timeout=2) as loader:

            def error():
                with pytest.raises(LoaderTimeout) as raised:
                    next(iter(loader))
                return str(raised.value)

            wait_until(lambda: re.search("the disk is away.*opening the pipelines", error()))
    finally:
        starting.kill()


def test_a_timeout_lists_each_server_and_the_loader_can_go_on(pair, trainer):
    run = trainer([server.address for server in pair], timeout=3)
    for server in pair:
        run.train_until_served_by(server)
    for server in pair:
        server.signal_all(signal.SIGSTOP)
    try:
        with pytest.raises(LoaderTimeout) as error:
            while True:
                run.train(1)
    finally:
        for server in pair:
            server.signal_all(signal.SIGCONT)
    assert all(f"{server.address}: it has gone silent" in str(error.value) for server in pair)
    run.train()


@pytest.mark.parametrize("fault", ["cut", "stall", "up", "down"])
def test_the_only_connection_is_cut_stalled_or_corrupted(pair, trainer, fault):
    with Proxy(pair[0].port) as proxy:
        run = trainer(proxy.address, timeout=30)
        run.train(10)

        def is_noticed():
            proxy.corrupt(fault) if fault in ("up", "down") else getattr(proxy, fault)()
            run.train(10)
            stats = run.loader.stats()
            return stats["retries"] + stats["hedges"] > 0

        for _ in range(5):
            is_noticed()
        # A flipped bit in a ping or a window update harms nothing.
        wait_until(is_noticed, what="a fault that takes effect")


def test_a_server_that_has_answered_is_not_suspected_of_wanting_tls(start, trainer):
    server = start()
    with Proxy(server.port) as proxy:
        run = trainer(proxy.address, timeout=3)
        run.train()
        server.kill()
        with pytest.raises(LoaderTimeout, match=r"closed|reset|pipe") as error:
            while True:
                run.train(1)
    assert "TLS" not in str(error.value)


@pytest.mark.usefixtures("in_trainer")
def test_a_name_stands_for_its_addresses_as_they_change(start, trainer, monkeypatch):
    first = start()
    second = start(port=first.port, arguments=["--host", "127.0.0.2"])
    records = ["127.0.0.1"]

    def name_server(name, port, **options):
        if not records:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port)) for address in records]

    monkeypatch.setattr(socket, "getaddrinfo", name_server)
    run = trainer(f"pool.test:{first.port}")
    run.train()
    records.append("127.0.0.2")
    run.train_until_served_by(second)
    records.remove("127.0.0.1")
    wait_until(lambda: run.train(5) and list(run.loader.stats()["servers"]) == [second.address])
    records.clear()
    first.kill()
    run.train(400)


def test_registered_servers_are_found_and_replaced_while_the_trainer_pauses(start, trainer, tmp_path):
    registry = tmp_path / "servers"
    first = start(arguments=["--register", registry])
    (registry / "crashed.server").write_text(f"127.0.0.3:{first.port}\n")
    os.utime(registry / "crashed.server", (1, 1))
    run = trainer(f"dir:{registry}")
    run.train()
    assert list(run.loader.stats()["servers"]) == [first.address]
    second = start(arguments=["--register", registry])
    first.process.terminate()
    assert first.process.wait() == 0 and len(list(registry.iterdir())) == 2
    run.train_until_served_by(second)


@pytest.mark.usefixtures("in_trainer")
def test_servers_that_differ_are_never_mixed(pair, start, trainer, caplog, monkeypatch):
    monkeypatch.setattr("batchclient.network.policy.agreement.AGREEMENT_SECONDS", 30)
    other = start(OTHER)
    with pytest.raises(LoaderError, match=r"different batches: pipeline\.payload is 5000., not 5000."):
        len(RemoteLoader([pair[0].address, other.address], batch_size=4))
    other.kill()
    run = trainer([pair[0].address, other.address])
    run.train()
    other = start(OTHER, port=other.port)
    wait_until(lambda: run.train(5) and "gets no work" in caplog.text)
    assert run.batches_from(other) == 0 and "payload is 50001, not 50000" in caplog.text


def test_a_restart_with_a_new_default_key_is_no_difference_but_with_other_settings_is(start, trainer):
    server = start()
    run = trainer(server.address)
    run.train()
    server.kill()
    same = config_of(numbers(4000, payload=50_000, batch_seconds=0.005, rich=False, cache={"size": "1MB"}))
    server = start(same, port=server.port)
    run.train()
    server.kill()
    start(OTHER, port=server.port)
    with pytest.raises(LoaderError, match="other batches than this run has had"):
        while True:
            run.train(1)


def test_a_longer_deny_list_is_taken_up_and_a_shorter_one_refused_from_then_on(start, tmp_path, caplog):
    source = lines_source(tmp_path / "lines.jsonl", range(8))
    old = start(config_of(numbers(source=source)))
    port = free_port()
    with RemoteLoader([old.address, f"127.0.0.1:{port}"], batch_size=8, endless=True) as loader:
        batches = iter(loader)
        first = indices([next(batches)])
        denied = loader.last_batch.names[first.index(3)]
        new = start(config_of(numbers(source=source, deny=[denied])), port=port)
        wait_until(lambda: 3 not in indices([next(batches)]))
        assert 3 not in indices(itertools.islice(batches, 50))
        wait_until(lambda: next(batches) and "`deny` list is shorter" in caplog.text)
        assert loader.stats()["servers"][new.address]["batches"] > 50


@pytest.mark.usefixtures("in_trainer")
def test_servers_with_one_list_and_other_files_are_told_apart(start, tmp_path, monkeypatch):
    monkeypatch.setattr("batchclient.network.policy.agreement.AGREEMENT_SECONDS", 30)
    (tmp_path / "list.txt").write_text("a.png 0\n")
    addresses = []
    for side in (1, 50):
        (root := tmp_path / str(side)).mkdir()
        Image.new("L", (side, side)).save(root / "a.png")
        source = {"type": "datalist", "root": root, "list_file": tmp_path / "list.txt"}
        dataset = {"source": source, "pipeline": {"type": "support.toys:FromFiles"}}
        addresses.append(start(config_of(dataset)).address)
    with pytest.raises(LoaderError, match="the same names but differ in size"):
        len(RemoteLoader(addresses, batch_size=1, timeout=3))


@pytest.mark.usefixtures("in_trainer")
def test_time_in_which_the_trainer_was_stopped_is_not_held_against_the_servers(pair, trainer, monkeypatch):
    """To a process, having been stopped is a jump of the clock."""
    run = trainer(pair[0].address, timeout=100)
    run.train()
    jumps = []
    monkeypatch.setattr(driver, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + sum(jumps)))
    pair[0].signal_all(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        try:
            training = pool.submit(run.train, 300)
            wait_until(lambda: run.stats_of(pair[0])["connections"] == 0, what="the trainer to wait")
            jumps.append(150)
            # Time enough for a timeout to fire. A right loader passes however long this takes.
            wait([training], timeout=0.5)
        finally:
            pair[0].signal_all(signal.SIGCONT)
        assert training.result()


@pytest.mark.usefixtures("in_trainer")
def test_a_loader_goes_on_after_its_network_thread_has_failed(pair, trainer, monkeypatch):
    def no_thread(*_):
        raise RuntimeError("can't start new thread")

    run = trainer(pair[0].address)
    run.train()
    with monkeypatch.context() as patch, pytest.raises(LoaderError, match="can't start new thread"):
        patch.setattr("batchclient.network.threads.DaemonThreads.start", no_thread)
        for batch in run.loader:
            run.seen += digests([batch])
    run.train()


# A generator that is being closed cannot pass an exception on.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("skips", [False, True], ids=["prefetched", "waited for"])
@pytest.mark.parametrize("has_receiver", [True, False], ids=["in a child", "in the trainer"])
def test_an_interrupt_at_any_line_leaves_the_network_working(pair, skips, has_receiver, request, caplog):
    if not has_receiver:
        request.getfixturevalue("in_trainer")
    with RemoteLoader(pair[0].address, batch_size=1, shuffle=False, endless=True) as loader:
        batches = iter(loader)
        next(batches)
        for line in itertools.count():
            loader.skip(300 * skips)
            with contextlib.suppress(KeyboardInterrupt), at_line(line, interrupt) as reached:
                next(batches)
            position = loader.state_dict()["position"] % 4000
            assert indices([next(batches)]) == [position], f"interrupted at line {line}"
            if not reached:
                break
    assert line > 100 and "starting another" not in caplog.text
