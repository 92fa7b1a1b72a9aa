"""Fills Numba's cache with every kernel. Otherwise, processes that start together each compile them."""

import importlib
from pathlib import Path

import batchserver
from batchserver.simd.compiler import load_kernels

if __name__ == "__main__":
    package = Path(batchserver.__file__).parent
    for file in sorted(package.rglob("*.py")):
        if b"\n@kernel(" in file.read_bytes():
            importlib.import_module(".".join(file.relative_to(package.parent).with_suffix("").parts))
    load_kernels()
