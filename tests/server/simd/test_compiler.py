"""Compiled code: the same bytes from any CPU, and its cache on disk."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import batchserver
from support.images import jpeg_bytes

BATCH = """
import hashlib, numpy, sys
from batchserver.imaging import Picture
from batchserver.core.draws import BatchScope, Visit
from batchserver.pipelines.papers.pyramid.flow import PyramidFlow
from batchserver.core.records import Record

digest, record = hashlib.sha256(), Record("a", {"image": sys.stdin.buffer.read(), "cls": b"0"})
for fidelity in ("exact", "fast"):
    made = PyramidFlow(resolution=64, fidelity=fidelity)
    samples = [made.sample(made.prepare(record), Visit(0, 0, position)) for position in range(8)]
    batch = made.collate(samples, BatchScope(0, 0, 0, 8))
    digest.update(batch["pixel_values"].tobytes() + batch["target_values"].tobytes())
pixels = numpy.random.default_rng(0).integers(0, 256, (50, 90, 3), "uint8")
picture = Picture.of(pixels).with_settings(exact=False, max_pixels=10**6)
digest.update(picture.resized(70, 64, "bilinear").pixels())
print(digest.hexdigest())
"""
ONE_KERNEL = """
from batchserver.relay import EXTRA
from batchserver.simd.compiler import kernel, reads

@kernel((reads("uint8", 1),))
def total(values):
    return values[0] + values[1] + EXTRA

import numpy
print("total", total(numpy.uint8([1, 2])))
"""


def run(*arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    done = subprocess.run(
        [sys.executable, *arguments],
        input=jpeg_bytes(200, 150),
        env={**inherited, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    return (done.stdout + done.stderr).decode()


def test_a_cpu_without_simd_extensions_gives_the_same_bytes():
    assert run("-c", BATCH, NUMBA_CPU_NAME="generic") == run("-c", BATCH)


@pytest.mark.skipif(sys.platform != "linux", reason="moves the user's cache folder by XDG_CACHE_HOME")
def test_the_cache_of_a_read_only_installation(tmp_path):
    package = tmp_path / "batchserver"
    shutil.copytree(Path(batchserver.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    script, home = package / "one_kernel.py", tmp_path / "cache"
    script.write_text(ONE_KERNEL)
    (package / "relay.py").write_text("from batchserver.constants import EXTRA")
    (package / "constants.py").write_text("EXTRA = 0")
    (package / "__pycache__").touch()  # a file in the folder's place stops root too

    def start(cache=home):
        return run(
            "-m", "batchserver.one_kernel", PYTHONPATH=tmp_path, XDG_CACHE_HOME=cache, NUMBA_DEBUG_CACHE=1
        )

    assert f"data saved to '{home}" in start()
    assert "data loaded" in start()

    (stored,) = home.rglob("*.nbc")
    stored.write_bytes(stored.read_bytes()[:100])
    assert "data saved" in start()

    (package / "constants.py").write_text("EXTRA = 100")
    assert "total 103" in start()

    assert "set NUMBA_CACHE_DIR to a writable folder" in start(cache=script)
