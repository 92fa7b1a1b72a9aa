"""CPU per sample of HEAD against an earlier commit: `python -m benchmarks.against_commit --images DIR`.

Each side is built into a wheel, and serves its own presets to its own client. The two take turns.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import venv
from contextlib import ExitStack
from pathlib import Path

from benchmarks.compare.data import find_jpegs, lay_out
from benchmarks.compare.job import Job
from benchmarks.measuring import stop_tree, tree_cpu_seconds

ROOT = Path(__file__).parents[1]
RELEASE = "e1a0d6f"
BATCH_SIZE = 32
# Batches in a turn, for each preset.
TURNS = {"imagenet_pyramid.yaml": 25, "sdxl.yaml": 25, "pretokenized.yaml": 300}
# Takes as many batches as each line of its input says, lets the prefetching end, and says how many came.
TRAINER = f"""
import sys, time
from batchclient import RemoteLoader
loader = RemoteLoader(sys.argv[1], batch_size={BATCH_SIZE}, endless=True)
batches = iter(loader)
def arrived():
    return sum(server["batches"] for server in loader.stats().get("servers", {{}}).values())
for line in sys.stdin:
    before = arrived()
    for _ in range(int(line)):
        next(batches)
    count = 0
    while count < (count := arrived()):
        time.sleep(0.5)
    print(count - before, flush=True)
"""


def install(commit: str, folder: Path) -> Path:
    """A virtual environment with that commit's wheel, and this environment's other packages."""
    source = folder / "source"
    source.mkdir(parents=True)
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True).stdout
    subprocess.run(["tar", "x"], cwd=source, input=archive, check=True)
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel"]
    subprocess.run(build, cwd=source, check=True, capture_output=True)
    venv.create(folder / "env", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder / "env")}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
    (wheel,) = (source / "dist").glob("*.whl")
    python = folder / "env/bin/python"
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet"]
    subprocess.run([*uv, "--python", python, "--no-deps", wheel], check=True)
    return folder


class Side:
    def __init__(
        self, folder: Path, preset: str, overrides: list[str], env: dict[str, str], stack: ExitStack
    ) -> None:
        self._folder = folder
        self._options = {"cwd": folder, "env": env, "text": True, "stdout": subprocess.PIPE}
        command = ["env/bin/batchserver", "--config", preset, "--port", "0", "--workers", "2", *overrides]
        self._server = subprocess.Popen([*command, f"server.index_dir={folder}/index"], **self._options)
        stack.callback(stop_tree, self._server)
        announced = (re.search(r"serving on (\S+)", line) for line in self._server.stdout)
        self._address = next(filter(None, announced))[1]
        command = ["env/bin/python", "-c", TRAINER, self._address]
        self._trainer = subprocess.Popen(command, stdin=subprocess.PIPE, **self._options)
        stack.callback(stop_tree, self._trainer)

    def feed_the_example(self) -> str:
        command = ["env/bin/python", "source/examples/train.py", "--server", self._address, "--steps", "10"]
        return subprocess.run(command, check=True, **self._options).stdout.splitlines()[-1]

    def turn(self, batches: int) -> list[float]:
        """Milliseconds of CPU per sample, in the server and in the trainer."""
        pids = [self._server.pid, self._trainer.pid]
        before = list(map(tree_cpu_seconds, pids))
        print(batches, file=self._trainer.stdin, flush=True)
        samples = BATCH_SIZE * int(self._trainer.stdout.readline())
        return [
            1000 * (tree_cpu_seconds(pid) - earlier) / samples
            for pid, earlier in zip(pids, before, strict=True)
        ]


def compare(preset: str, sides: dict[str, Side], rounds: int) -> None:
    costs: dict[str, list[list[float]]] = {name: [] for name in sides}
    for side in sides.values():
        side.turn(2 * TURNS[preset])
    for number in range(rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            costs[name].append(sides[name].turn(TURNS[preset]))
    for name, turns in costs.items():
        server, trainer = map(statistics.median, zip(*turns, strict=True))
        print(f"{preset}, {name}: {server:.3f} ms a sample in the server, {trainer:.3f} in the trainer")
    ratios = [sum(new) / sum(old) for old, new in zip(*costs.values(), strict=True)]
    print(f"{preset}: {statistics.median(ratios):.2f} times the CPU ({min(ratios):.2f} to {max(ratios):.2f})")


def write_data(images: Path, data: Path) -> dict[str, str]:
    """Returns the variables that the presets read."""
    lay_out(find_jpegs(images), data)
    rng = random.Random(0)
    lines = ({"class_id": n % 1000, "tokens": rng.choices(range(4096), k=256)} for n in range(5000))
    (data / "tokens.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return {
        "IMAGENET_ROOT": str(Job("", data).original(0).parents[1]),
        "TRAIN_SHARDS": str(data / "shards"),
        "VALIDATION_SHARDS": str(data / "shards"),
        "TOKENS_FILE": str(data / "tokens.jsonl"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="a folder of JPEG photographs")
    parser.add_argument("--commit", default=RELEASE, help="to compare HEAD with (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--only", nargs="+", choices=TURNS, default=list(TURNS), metavar="PRESET")
    parser.add_argument("--overrides", nargs="+", default=[], metavar="KEY=VALUE", help="for HEAD alone")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="batchserver-commits-") as name:
        env = {**os.environ, **write_data(arguments.images, Path(name, "data")), "OMP_NUM_THREADS": "1"}
        env.pop("PYTHONPATH", None)
        commits = {"before": arguments.commit, "now": "HEAD"}
        folders = {side: install(commit, Path(name, side)) for side, commit in commits.items()}
        overrides = {"before": [], "now": arguments.overrides}
        for preset in arguments.only:
            with ExitStack() as stack:
                sides = {
                    side: Side(folder, preset, overrides[side], env, stack)
                    for side, folder in folders.items()
                }
                if preset == "imagenet_pyramid.yaml":
                    print("the example trainer:", sides["now"].feed_the_example())
                compare(preset, sides, arguments.rounds)


if __name__ == "__main__":
    main()
