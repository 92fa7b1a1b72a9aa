"""A trainer that takes one batch: `python -m benchmarks.commands.trainer LOADER DATA CONFIG`.

It prints the times at which it had imported torch and at which it had the batch, and saves any cursor.
"""

import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch  # noqa: F401 (every trainer imports it)

from benchmarks.commands.plain import BATCH_SIZE, WORKERS, data_loader


def start_server(config: str, stack: ExitStack) -> str:
    options = ["--config", config, "--port", "0", "--workers", str(WORKERS)]
    command = [sys.executable, "-m", "batchserver", *options]
    server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(server.terminate)
    return next(found[1] for line in server.stdout if (found := re.search(r"serving on (\S+)", line)))


def make_loader(kind: str, data: Path, config: str, stack: ExitStack) -> Any:
    if kind == "plain":
        return data_loader(data, WORKERS)
    if kind == "remote":
        from batchclient import RemoteLoader

        return stack.enter_context(RemoteLoader(start_server(config, stack), batch_size=BATCH_SIZE))
    from batchserver import LocalLoader

    if kind == "wrapped":
        return stack.enter_context(LocalLoader(data_loader(data, WORKERS)))
    workers = WORKERS if kind == "workers" else 0
    return stack.enter_context(LocalLoader(config, batch_size=BATCH_SIZE, workers=workers))


def main(kind: str, data: str, config: str) -> None:
    if kind in ("plain", "wrapped"):
        import torchvision  # noqa: F401 (these trainers import it with or without batchserver)
    imported = time.time()
    with ExitStack() as stack:
        loader = make_loader(kind, Path(data), config, stack)
        images, _ = next(iter(loader))
        print(imported, time.time())
        assert images.shape == (BATCH_SIZE, 3, 224, 224)
        if kind == "local":
            Path("cursor.json").write_text(json.dumps(loader.state_dict()))


if __name__ == "__main__":
    main(*sys.argv[1:])
