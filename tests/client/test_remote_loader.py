"""RemoteLoader against one healthy server."""

import gc
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
import tracemalloc

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from batchclient import LoaderError, LoaderTimeout, RemoteLoader
from batchclient.tensors.device import widen_tensor
from batchproto.values import Pixels
from batchserver import LocalLoader
from support.servers import running_server, wait_until
from support.tcp_proxy import Proxy
from support.toys import TABLE, digests, indices, numbers, our_threads, visits


@pytest.fixture(scope="module")
def journal(tmp_path_factory):
    return tmp_path_factory.mktemp("journal") / "journal"


@pytest.fixture(scope="module")
def config(journal):
    datasets = {
        "train": numbers(96, rich=True),
        "logged": numbers(100_000, journal=journal, sample_seconds=0.002),
        "short": numbers(12, batch_seconds=0.01),
        "large": numbers(8, payload=1_500_000),
        "faulty": numbers(20, raises=[13]),
    }
    return {"datasets": datasets}


@pytest.fixture(scope="module")
def server(config, tmp_path_factory):
    with running_server(config, tmp_path_factory.mktemp("server"), workers=3) as server:
        yield server


@pytest.fixture
def connect(server):
    loaders = []

    def connect(dataset="train", address=server.address, **options):
        loaders.append(RemoteLoader(address, dataset, **{"batch_size": 4, **options}))
        return loaders[-1]

    yield connect
    for loader in loaders:
        loader.close()


def journal_length(journal):
    return len(journal.read_text().splitlines()) if journal.exists() else 0


def settled(measure, at_least=0):
    wait_until(lambda: measure() >= at_least, what=f"a count of {at_least}")
    last, now = None, measure()
    while now != last:
        time.sleep(0.4)
        last, now = now, measure()
    return now


@pytest.mark.parametrize("dataset", ["train", "large"])
def test_the_bytes_depend_on_neither_workers_nor_a_restart_nor_the_transport(
    connect, config, tmp_path, dataset
):
    expected = digests(LocalLoader(config, dataset, batch_size=4))
    assert digests(connect(dataset)) == expected and len(connect(dataset)) == len(expected)
    if dataset == "train":
        with running_server(config, tmp_path, workers=1) as single:
            assert digests(connect(address=single.address)) == expected


def test_the_cursor_counts_what_was_handed_over_not_what_was_prefetched(connect):
    def states(loader):
        return [(visits([batch]), loader.state_dict()) for _ in range(2) for batch in loader]

    assert states(connect(prefetch=1)) == states(connect(prefetch=16))


def test_no_stale_batch_follows_a_jump(connect, config):
    remote, local = connect(prefetch=8), LocalLoader(config, batch_size=4)
    state = local.state_dict()
    jumps = [
        lambda loader: loader.set_epoch(5),
        lambda loader: loader.skip(2),
        lambda loader: loader.skip(40),
    ]
    for jump in [*jumps, lambda loader: loader.load_state_dict(state), lambda loader: loader.close()]:
        assert digests(itertools.islice(remote, 3)) == digests(itertools.islice(local, 3))
        jump(remote), jump(local)
    assert digests(remote) == digests(local)


def test_tensors_are_writable_and_never_overwritten(connect, config):
    held = []
    for step, batch in enumerate(connect()):
        assert torch.equal(batch["table"], torch.from_numpy(TABLE.data))
        if step % 2:
            for tensor in batch.values():
                tensor.zero_()
        else:
            held.append({key: tensor.numpy()[...] for key, tensor in batch.items()})
    expected = digests(LocalLoader(config, batch_size=4))[::2]
    assert (
        digests({key: torch.from_numpy(array) for key, array in batch.items()} for batch in held) == expected
    )


def test_a_constant_crosses_once_and_pixels_cross_as_bytes(connect, server):
    with Proxy(server.port) as proxy:
        batches = list(loader := connect(address=proxy.address, prefetch=1))
        per_batch = 4 * (20_000 * 4 + 2 * 3 * 64 * 64)
        doubled = loader.stats()["hedges"] * (per_batch + TABLE.data.nbytes)
        assert 24 * per_batch < proxy.downstream_bytes - TABLE.data.nbytes < 26 * per_batch + doubled
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    assert torch.equal(batches[0]["pixels"], (batches[0]["raw_pixels"].float() / 255 - mean) / std)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_are_the_rounded_wide_ones(connect, dtype):
    wide, narrow = next(iter(connect())), next(iter(connect(float_dtype=dtype)))
    for key in wide:
        expected = wide[key].to(dtype) if key in ("floats", "pixels") else wide[key]
        assert narrow[key].dtype == expected.dtype and torch.equal(narrow[key], expected)


def test_widening_on_a_device_gives_the_same_bits():
    data = torch.arange(256, dtype=torch.uint8).reshape(1, 16, 16, 1).expand(2, 16, 16, 3).contiguous()
    pixels = Pixels(data.numpy(), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), channel_axis=3)
    assert torch.equal(widen_tensor(data, pixels), torch.from_numpy(pixels.widen()))


def test_every_tensor_goes_to_the_device(connect):
    expected = {key: ("meta", t.shape, t.dtype) for key, t in next(iter(connect())).items()}
    for batch in itertools.islice(connect(device="meta"), 5):
        assert {key: (t.device.type, t.shape, t.dtype) for key, t in batch.items()} == expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_batches_equal_cpu_batches(connect):
    batches = list(connect(device="cuda"))
    assert all(tensor.is_cuda for batch in batches for tensor in batch.values())
    assert digests({key: t.cpu() for key, t in batch.items()} for batch in batches) == digests(connect())


def test_prefetch_carries_across_an_epochs_end(connect):
    loader = connect("short", prefetch=3)
    list(loader)
    fetched = settled(lambda: next(iter(loader.stats()["servers"].values()))["batches"], 6)
    loader.set_epoch(1)
    assert fetched == 6 and len(list(loader)) == 3
    assert settled(lambda: next(iter(loader.stats()["servers"].values()))["batches"], 9) == 9


@pytest.mark.parametrize(("options", "window"), [({"prefetch": 5}, 5), ({"prefetch_bytes": 150}, 2)])
def test_a_stalled_trainer_stalls_the_servers_work(connect, journal, options, window):
    before = settled(lambda: journal_length(journal))
    loader = connect("logged", **options)
    list(itertools.islice(loader, 10))
    built = settled(lambda: journal_length(journal), before + 4 * (10 + window)) - before
    assert loader.stats()["window"] == window
    assert built <= 4 * (10 + window + loader.stats()["hedges"])


def test_the_window_grows_for_a_hungry_trainer_and_stats_say_why(connect):
    loader = connect("short", endless=True)
    list(itertools.islice(loader, 60))
    stats = loader.stats()
    assert stats["window"] >= 6 and stats["wait_share"] > 0.5 and stats["limit"] != "trainer"
    assert (stats["batches"], stats["samples"], stats["bytes"]) == (60, 240, 240 * 16)


def test_leaving_the_loop_early_leaks_nothing(connect, journal):
    loader = connect("logged", batch_size=1, prefetch=4)
    list(itertools.islice(loader, 30))
    descriptors, before = psutil.Process().num_fds(), journal_length(journal)
    for epoch in range(500):
        if epoch % 5 == 0:
            loader.set_epoch(epoch)
        next(iter(loader))
    wait_until(lambda: not our_threads(), what="the threads to end")
    assert psutil.Process().num_fds() <= descriptors + 4
    assert journal_length(journal) - before <= 500 + 100 * 4 + loader.stats()["hedges"]


def test_closing_or_forgetting_a_loader_ends_its_threads_and_the_servers_work(server, journal):
    for forget in (False, True):
        before = settled(lambda: journal_length(journal))
        loader = RemoteLoader(server.address, "logged", batch_size=400, prefetch=12)
        next(iter(loader))
        if forget:
            del loader
            gc.collect()
        else:
            loader.close()
        assert not our_threads()
        assert settled(lambda: journal_length(journal)) - before < 400 * 8


@pytest.mark.usefixtures("in_trainer")
def test_closing_frees_the_buffers_without_the_garbage_collector(connect, traceable_buffers):
    loader = connect("large", endless=True)
    gc.disable()
    tracemalloc.start()
    try:
        batches = list(itertools.islice(loader, 5))
        loader.close()
        assert tracemalloc.get_traced_memory()[0] > 5 * 6_000_000
        del batches
        assert tracemalloc.get_traced_memory()[0] < 6_000_000
    finally:
        tracemalloc.stop()
        gc.enable()


def test_ctrl_c_ends_a_waiting_trainer(server):
    program = f"""
import signal, sys, batchclient
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
assert not {{"PIL", "diffusers", "webdataset", "batchserver", "pydantic"}} & sys.modules.keys()
loader = batchclient.RemoteLoader("{server.address}", "logged", batch_size=50_000)
print(len(loader), flush=True)
next(iter(loader))
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=-1, stderr=-1, text=True) as trainer:
        assert trainer.stdout.readline() == "2\n"
        time.sleep(0.3)
        trainer.send_signal(signal.SIGINT)
        assert trainer.communicate(timeout=30)[1].endswith("KeyboardInterrupt\n")


def test_wrapped_in_a_dataloader_it_gives_the_right_stream_or_a_clear_error(connect):
    assert isinstance(connect(), IterableDataset) and not isinstance(connect(), DataLoader)
    assert digests(DataLoader(connect(), batch_size=None)) == digests(connect())
    with pytest.raises(LoaderError, match="each DataLoader worker would give the same batches"):
        next(iter(DataLoader(connect(), batch_size=None, num_workers=1)))


def test_ranks_come_from_the_environment_at_first_use(connect, monkeypatch):
    loader, expected = connect(), indices(connect(rank=2, world_size=3))
    assert len(loader) == 24
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert indices(loader) == expected and len(expected) == 32


@pytest.mark.parametrize(
    ("environment", "options", "message"),
    [
        ({"SLURM_NTASKS": "8"}, {}, "Slurm job has 8 tasks"),
        ({"WORLD_SIZE": "2"}, {}, "RANK is ''"),
        ({}, {"rank": 1}, "pass both"),
        ({}, {"rank": 2, "world_size": 2}, "no rank 2 in a world of 2"),
        ({}, {"dataset": "trian"}, "no dataset 'trian'; did you mean 'train'"),
        ({}, {"expect": {"count": 95}}, "count is 96 on the server, not 95"),
        ({}, {"expect": {"conut": 96}}, "no key 'conut' .did you mean 'count'"),
    ],
)
def test_mistakes_get_one_line(connect, monkeypatch, environment, options, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    loader = connect(**options)
    for _ in range(2):
        with pytest.raises(LoaderError, match=message) as error:
            next(iter(loader))
        assert "\n" not in str(error.value)


def test_expectations_that_hold_pass(connect):
    assert len(connect("faulty", expect={"raises": (13,), "payload": torch.tensor(0), "rich": False})) == 5


@pytest.mark.parametrize(
    "options",
    [
        {"servers": "http://a:1"},
        {"servers": "a:99999"},
        {"servers": " , "},
        {"batch_size": 0},
        {"batch_size": 70_000},
        {"batch_size": 2.0},
        {"prefetch": 0},
        {"timeout": -1},
        {"drop_last": True, "pad": True},
        {"float_dtype": torch.int8},
        {"on_mismatch": "ignore"},
    ],
)
def test_bad_arguments_fail_at_once(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options)).removesuffix("s")):
        RemoteLoader(**{"servers": "127.0.0.1:1", "batch_size": 1, **options})


def test_a_pipelines_exception_arrives_with_its_record_and_traceback(connect):
    loader = connect("faulty", shuffle=False)
    with pytest.raises(LoaderError, match=r"(?s)record 13 raised KeyError.*toys\.py"):
        list(loader)
    assert loader.state_dict()["position"] == 12
    loader.skip(1)
    assert indices(loader) == [16, 17, 18, 19]


def test_an_absent_server_is_named_after_the_timeout(connect, server):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        absent = f"127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(LoaderTimeout, match=f"for 1 s. {absent}: connection refused; start a server"):
            len(connect(address=absent, timeout=1))
        assert len(list(connect(address=f"{absent}, {server.address}"))) == 24


def test_proxy_variables_are_ignored(connect, monkeypatch):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        for name in ("grpc_proxy", "http_proxy", "https_proxy"):
            monkeypatch.setitem(os.environ, name, f"http://127.0.0.1:{ours.getsockname()[1]}")
        assert len(connect(timeout=20)) == 24
