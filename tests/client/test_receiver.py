"""The child process in which a `RemoteLoader` receives, and the shared memory that it writes."""

import contextlib
import itertools
import os
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

from batchclient import LoaderError, RemoteLoader
from batchclient.tensors.device import Mover
from batchclient.tensors.widening import widen_into
from batchproto.values import Pixels
from batchserver import LocalLoader
from support.servers import is_gone, receivers, running_server, wait_until
from support.toys import digests, numbers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a receiver")

TOKEN = "open-sesame"
CONFIG = {"datasets": {"train": numbers(4000, payload=50_000), "rich": numbers(96, rich=True)}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_server({**CONFIG, "server": {"token": TOKEN}}, tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def connect(server):
    with contextlib.ExitStack() as stack:
        yield lambda dataset="train", **options: stack.enter_context(
            RemoteLoader(server.address, dataset, **{"batch_size": 4, "token": TOKEN, **options})
        )


@pytest.fixture
def receiver():
    earlier = set(receivers())
    return lambda: (set(receivers()) - earlier).pop()


def expected(count, dataset="train", **options):
    return digests(itertools.islice(LocalLoader(CONFIG, dataset, **{"batch_size": 4, **options}), count))


def test_a_receiver_that_dies_or_hangs_is_replaced(connect, receiver, monkeypatch, caplog):
    monkeypatch.setattr("batchclient.receiver.link.SILENCE_SECONDS", 2)
    loader = connect("rich", prefetch=3, batch_size=8)
    batches = iter(loader)
    held = list(itertools.islice(batches, 2))
    first = receiver()
    assert not any("libtorch" in area.path for area in first.memory_maps())
    assert TOKEN not in str([first.cmdline(), first.environ()])
    first.kill()
    held += itertools.islice(batches, 5)
    second = receiver()
    second.suspend()
    held += batches
    assert digests(held) == expected(12, "rich", batch_size=8)
    assert is_gone(second) and loader.stats()["retries"] >= 2
    assert "died of signal 9" in caplog.text and "did not answer" in caplog.text
    last = receiver()
    loader.close()
    assert not last.is_running()


def test_a_receiver_that_keeps_dying_is_an_error_and_the_loader_can_go_on(connect, monkeypatch, tmp_path):
    loader = connect()
    (tmp_path / "python").symlink_to("/bin/false")
    with monkeypatch.context() as patch, pytest.raises(LoaderError, match=r"status 1.*failed 5 times"):
        patch.setattr(sys, "executable", str(tmp_path / "python"))
        len(loader)
    assert digests([next(iter(loader))]) == expected(1)


@pytest.mark.parametrize("method", ["network.driver.Driver._step", "receiver.staging.SegmentStager.receive"])
def test_an_error_in_the_receiver_shows_where_it_began(connect, monkeypatch, tmp_path, method):
    (tmp_path / "faulty.py").write_text(
        "import batchclient\nfrom batchclient.receiver.main import serve\n"
        "def deep_inside(*arguments):\n    raise KeyError('a fault')\n"
        f"batchclient.{method} = deep_inside\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("batchclient.receiver.process._MAIN", "faulty:serve")
    with pytest.raises((LoaderError, KeyError), match="a fault") as error:
        next(iter(connect()))
    assert "in deep_inside" in str(error.value.__cause__)


@pytest.mark.parametrize("program", [None, "/bin/false", "/missing/python"])
def test_a_program_that_embeds_python_receives_in_the_trainer(connect, monkeypatch, program):
    wanted = expected(2)
    monkeypatch.setattr(sys, "executable", program)
    assert digests(itertools.islice(connect(), 2)) == wanted


def test_the_receiver_starts_after_the_trainer_has_changed_its_surroundings(server, tmp_path, monkeypatch):
    wanted = expected(2)
    for name in ("registry", "shadows", "deleted"):
        (tmp_path / name).mkdir()
    (tmp_path / "registry/one.server").write_text(server.address)
    (tmp_path / "shadows/queue.py").write_text("raise ImportError")
    monkeypatch.chdir(tmp_path)
    with RemoteLoader("dir:registry", batch_size=4, token=TOKEN, timeout=20) as loader:
        monkeypatch.setattr(sys, "path", ["", str(tmp_path / "shadows"), *sys.path])
        os.chdir("deleted")
        (tmp_path / "deleted").rmdir()
        assert digests(itertools.islice(loader, 2)) == wanted


def test_the_window_fits_the_receivers_descriptors(connect, monkeypatch, tmp_path):
    wanted = expected(150, batch_size=3)
    (tmp_path / "python").write_text(f'#!/bin/sh\nulimit -n 256\nexec "{sys.executable}" "$@"')
    (tmp_path / "python").chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    loader = connect(prefetch=256, batch_size=3)
    assert digests(list(itertools.islice(loader, 150))) == wanted
    assert loader.stats()["window"] == 64


def test_kept_batches_are_private_across_a_fork_and_hold_few_resources(connect, receiver):
    wanted = expected(200)
    batches = iter(connect(prefetch=2))
    given, changed = itertools.islice(batches, 2)
    wait, wake = os.pipe()
    if (fork := os.fork()) == 0:
        os.read(wait, 1)
        is_intact = digests([given, changed]) == wanted[:2]
        changed["payload"].numpy()[:] = 7
        os._exit(not is_intact)
    del given
    changed["payload"].zero_()
    assert digests(itertools.islice(batches, 20)) == wanted[2:22]
    os.write(wake, b"x")
    assert os.waitpid(fork, 0)[1] == 0 and not changed["payload"].any()
    os.close(wait)
    os.close(wake)

    descriptors = psutil.Process().num_fds()
    kept = list(itertools.islice(batches, 178))
    assert digests(kept) == wanted[22:]
    assert psutil.Process().num_fds() <= descriptors
    assert len(segments_of(receiver())) < 110


def segments_of(process):
    return [area for area in process.memory_maps() if area.path.startswith("/memfd:batchserver-")]


def test_prefetch_bytes_bounds_the_shared_memory(connect, receiver):
    loader = connect(prefetch=64, prefetch_bytes=2_000_000)
    for _ in itertools.islice(loader, 100):
        # Two more batches belong to the trainer, or have not been reported as returned.
        assert sum(area.size for area in segments_of(receiver())) < 2_100_000 + 2 * 210_000
    assert loader.stats()["window"] == 9


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_pixels_are_widened_in_place_to_the_same_bits(connect, dtype):
    options = {"batch_size": 48, "float_dtype": dtype}
    assert digests(connect("rich", **options)) == expected(2, "rich", **options)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("shape", "axis", "channels"),
    [((2, 3, 300, 300), 1, 3), ((2, 2, 3, 64, 64), -3, 3), ((3, 3, 70, 70), 1, 1), ((2, 3, 65, 65), 1, 3)],
)
def test_widening_in_place_equals_torch(dtype, shape, axis, channels):
    data = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    mean, std = (0.485, 0.456, 0.406)[:channels], (0.229, 0.224, 0.225)[:channels]
    floats = torch.from_numpy(data).float() / 255 - torch.tensor(mean).view(-1, 1, 1)
    floats = (floats / torch.tensor(std).view(-1, 1, 1)).to(getattr(torch, dtype))
    buffer = np.empty(floats.nbytes, np.uint8)
    received = buffer[-data.size :].reshape(shape)
    received[:] = data
    widen_into(buffer, Pixels(received, mean, std, axis), dtype)
    assert torch.equal(torch.from_numpy(buffer), floats.flatten().view(torch.uint8))


def test_each_segment_is_pinned_once_in_the_trainers_thread(connect, monkeypatch):
    """The CUDA runtime is a stand-in, and the copy to the device is a clone."""
    pinned, registered, threads = {}, [], set()

    def register(address, size, flags):
        assert address not in pinned
        pinned[address] = size
        registered.append(address)
        threads.add(threading.current_thread())
        return 0

    def copy(mover, tensor):
        is_pinned = any(0 <= tensor.data_ptr() - start < size for start, size in pinned.items())
        assert is_pinned or tensor.nbytes < 1000
        return tensor.clone()

    cuda = mock.MagicMock()
    cuda.cudart().cudaHostRegister = register
    cuda.cudart().cudaHostUnregister = lambda address: pinned.pop(address) and 0
    wanted = expected(40)
    with monkeypatch.context() as patch:
        for name in ("is_available", "cudart", "device", "Stream", "current_stream", "stream"):
            patch.setattr(torch.cuda, name, getattr(cuda, name))
        cuda.device().__exit__.return_value = cuda.stream().__exit__.return_value = False
        patch.setattr(Mover, "_copy", copy)
        patch.setattr(torch.Tensor, "record_stream", lambda *_: None)
        with connect(device="cuda:0", prefetch=2) as loader:
            assert len(loader) and not registered
            assert digests(itertools.islice(loader, 40)) == wanted
    assert 0 < len(registered) < 10 and not pinned
    assert threads == {threading.current_thread()}


def test_the_receiver_survives_ctrl_c_and_ends_with_a_killed_trainer_that_has_forked(server):
    program = f"""
import itertools, os, signal, sys, time, batchclient
signal.signal(signal.SIGINT, signal.default_int_handler)
batches = iter(batchclient.RemoteLoader("{server.address}", batch_size=4, token="{TOKEN}", prefetch=2))
next(batches)
try:
    os.killpg(0, signal.SIGINT)
    time.sleep(60)
except KeyboardInterrupt:
    list(itertools.islice(batches, 10))
if os.fork():
    print("forked", flush=True)
sys.stdin.read()
os._exit(0)
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], start_new_session=True, **pipes) as trainer:
        assert trainer.stdout.readline() == b"forked\n"
        (receiver,) = receivers(trainer.pid)
        trainer.kill()
        wait_until(lambda: is_gone(receiver))
        assert b"starting another" not in trainer.communicate()[1]
