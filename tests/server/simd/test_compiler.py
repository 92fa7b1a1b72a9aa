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

import numpy, os, pathlib
if "UPGRADE_TO" in os.environ:
    pathlib.Path(__file__).with_name("constants.py").write_text(os.environ["UPGRADE_TO"])
print(total(numpy.uint8([1, 2])), "loaded" if total.load().stats.cache_hits else "compiled")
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


@pytest.fixture
def package(tmp_path):
    """A read-only installation with one more kernel, which depends on a constant two imports away."""
    package = tmp_path / "batchserver"
    shutil.copytree(Path(batchserver.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "one_kernel.py").write_text(ONE_KERNEL)
    (package / "relay.py").write_text("from batchserver.constants import EXTRA")
    (package / "constants.py").write_text("EXTRA = 0")
    (package / "simd" / "__pycache__").touch()  # a file in the folder's place stops root too
    return package


def start(package, **environment):
    environment = {"PYTHONPATH": package.parent, "XDG_CACHE_HOME": package.parent / "cache", **environment}
    # Without -B, Python would miss an edit of the same length within the same second.
    return run("-B", "-m", "batchserver.one_kernel", **environment).strip()


def test_stored_code_is_used_unless_it_is_damaged_stale_or_for_another_cpu(package, tmp_path):
    assert start(package) == "3 compiled"
    assert start(package, NUMBA_CACHE_DIR=tmp_path / "empty") == "3 loaded"

    (stored,) = (tmp_path / "cache").rglob("*.kernel")
    damaged = bytearray(stored.read_bytes())
    damaged[500] ^= 1
    stored.write_bytes(damaged)
    assert start(package) == "3 compiled"
    assert start(package, NUMBA_CPU_NAME="generic") == "3 compiled"
    assert start(package) == "3 loaded"

    (package / "constants.py").write_text("EXTRA = 100")
    assert start(package, UPGRADE_TO="EXTRA = 200") == "103 compiled"
    assert start(package) == "203 compiled"


def test_kernels_run_without_a_writable_folder(package):
    output = start(package, XDG_CACHE_HOME=package / "constants.py")
    assert "3 compiled" in output
    assert "set NUMBA_CACHE_DIR to a writable folder" in output


def test_declaring_kernels_does_not_import_numba():
    modules = "batchserver.cli.serve, batchserver.pipelines.recipe.pipeline, batchserver.imaging.resample"
    assert run("-c", f"import sys, {modules}; print('numba' in sys.modules)").strip() == "False"
