"""Gives each peer a virtual environment, and every contender a network with only loopback in it."""

import functools
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

REQUIREMENTS = Path(__file__).parent / "requirements"
LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


class NotRun(Exception):
    """Why a contender has no figures."""


def interpreter(name: str | None, home: Path) -> Path:
    """The Python of a peer's environment, which is made or brought up to date first. None means ours."""
    if name is None:
        return Path(sys.executable)
    folder, requirements = home / name, REQUIREMENTS / f"{name}.txt"
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    wanted = f"# on top of {sys.prefix}\n{requirements.read_text()}"
    if stamp.is_file() and stamp.read_text() == wanted:
        return python
    print(f"Installing {name} in {folder}", flush=True)
    venv.create(folder, symlinks=True)
    # Our packages come after the peer's own: every trainer has the same torch, stored once.
    packages = sysconfig.get_path("purelib", vars={"base": str(folder)})
    Path(packages, "project.pth").write_text(sysconfig.get_path("purelib") + "\n")
    command = [str(python), "-m", "pip", "install", "--quiet", "--requirement", str(requirements)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise NotRun(f"pip could not install {requirements.name}: {last_line}")
    stamp.write_text(wanted)
    return python


@functools.cache
def can_isolate() -> bool:
    try:
        return subprocess.run([*LOOPBACK_ONLY, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False
