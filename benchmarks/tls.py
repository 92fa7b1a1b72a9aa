"""What TLS costs: `python -m benchmarks.tls --images DIR`.

Two servers of one worker differ only in TLS, and take turns to feed a loader over loopback. Each figure is
the median of the turns. CPU times are for one batch, and the loader's covers the receiver and the trainer.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

from batchclient import RemoteLoader, Tls
from batchproto.tokens import CA_FILE, CERT_FILE, KEY_FILE, SERVER_NAME
from benchmarks.measuring import Server, batches_arrived, serving, tree_cpu_seconds

BATCH_SIZE = 32
_WARM_UP_SECONDS = 0.5


class Turn(NamedTuple):
    batches_per_second: float
    server_ms: float
    loader_ms: float


def datasets(images: Path) -> dict[str, Any]:
    steps = [
        {"random_resized_crop": {"size": 224}},
        "random_horizontal_flip",
        {"normalize": {"mean": 0.5, "std": 0.5}},
    ]
    photos = {
        "source": {"type": "image_folder", "root": str(images)},
        "pipeline": {"type": "recipe", "batch": {"images": {"image": "image", "steps": steps}}},
    }
    random_bytes = {
        name: {"pipeline": {"type": "support.toys:Numbers", "count": 100_000, "payload": size // BATCH_SIZE}}
        for name, size in {"17MB": 17_000_000, "66kB": 66_000}.items()
    }
    return {"photos": photos, **random_bytes}


def take_turn(server: Server, tls: Tls | None, dataset: str, seconds: float) -> Turn:
    others = set(psutil.Process().children())
    with RemoteLoader(server.address, dataset, batch_size=BATCH_SIZE, endless=True, tls=tls) as loader:
        batches = iter(loader)
        next(batches)
        (receiver,) = set(psutil.Process().children()) - others

        def totals_after(seconds: float) -> tuple[float, ...]:
            end = time.perf_counter() + seconds
            while time.perf_counter() < end:
                next(batches)
            loader_cpu = time.process_time() + tree_cpu_seconds(receiver.pid)
            return (
                batches_arrived(loader.stats()),
                time.perf_counter(),
                tree_cpu_seconds(server.pid),
                loader_cpu,
            )

        before = totals_after(_WARM_UP_SECONDS)
        count, elapsed, server_cpu, loader_cpu = (
            end - start for start, end in zip(before, totals_after(seconds), strict=True)
        )
    return Turn(count / elapsed, 1e3 * server_cpu / count, 1e3 * loader_cpu / count)


def report(dataset: str, plain: list[Turn], encrypted: list[Turn]) -> None:
    print(f"{dataset}, without and with TLS:")
    for figure in Turn._fields:
        before, after = ([getattr(turn, figure) for turn in turns] for turns in (plain, encrypted))
        ratios = [b / a for a, b in zip(before, after, strict=True)]
        print(
            f"  {figure:18} {median(before):8.2f} {median(after):8.2f}   "
            f"ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="class folders of JPEG photographs")
    parser.add_argument("--repeats", type=int, default=3, help="turns for each side")
    parser.add_argument("--seconds", type=float, default=2, help="the measured length of a turn")
    arguments = parser.parse_args()
    paths = [str(Path(__file__).parents[1] / "tests"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))  # for the server's pipeline
    os.environ.pop("BATCHSERVER_CREDENTIALS", None)
    config = {"datasets": datasets(arguments.images.absolute())}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command = [sys.executable, "-m", "batchserver", "credentials", str(folder)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        files = {"cert": str(folder / CERT_FILE), "key": str(folder / KEY_FILE)}
        tls = Tls(folder / CA_FILE, server_name=SERVER_NAME)
        servers = {
            None: stack.enter_context(serving(config, 1)),
            tls: stack.enter_context(serving({**config, "server": {"tls": files}}, 1)),
        }
        for dataset in config["datasets"]:
            turns: dict[Tls | None, list[Turn]] = {side: [] for side in servers}
            for repeat in range(arguments.repeats):
                for side in reversed(servers) if repeat % 2 else servers:
                    turns[side].append(take_turn(servers[side], side, dataset, arguments.seconds))
            report(dataset, turns[None], turns[tls])


if __name__ == "__main__":
    main()
