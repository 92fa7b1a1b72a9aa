"""Gives each peer a virtual environment, and every contender a network with only loopback in it."""

import functools
import os
import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from typing import NamedTuple

REQUIREMENTS = Path(__file__).parent / "requirements"
LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


class NotRun(Exception):
    """Why a contender has no figures."""


class Interpreter(NamedTuple):
    python: Path
    variables: dict[str, str]


def interpreter(name: str | None, home: Path) -> Interpreter:
    """The Python of a peer's environment, which is made or brought up to date first. None means ours.

    `NAME.txt` lists the peer's packages. A peer that is compiled here also has `NAME.conda.txt`, which lists
    its C libraries. Its `NAME.txt` must then be complete, because pip is told to add no dependencies.
    """
    if name is None:
        return Interpreter(Path(sys.executable), {})
    folder, libraries = home / name, home / f"{name}-libraries"
    requirements, conda_requirements = REQUIREMENTS / f"{name}.txt", REQUIREMENTS / f"{name}.conda.txt"
    is_compiled = conda_requirements.is_file()
    # torch would otherwise load the system's C++ library first, which is too old for conda-forge's builds.
    variables = {"LD_PRELOAD": str(libraries / "lib/libstdc++.so.6")} if is_compiled else {}
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    wanted = f"# on top of {sys.prefix}\n{requirements.read_text()}"
    if is_compiled:
        wanted += conda_requirements.read_text()
    if stamp.is_file() and stamp.read_text() == wanted:
        return Interpreter(python, variables)

    print(f"Installing {name} in {folder}", flush=True)
    venv.create(folder, symlinks=True)
    # Our packages come after the peer's own: every trainer has the same torch, stored once.
    packages = sysconfig.get_path("purelib", vars={"base": str(folder)})
    Path(packages, "project.pth").write_text(sysconfig.get_path("purelib") + "\n")
    pip = [str(python), "-m", "pip", "install", "--quiet", "--requirement", str(requirements)]
    if is_compiled:
        place = ["--prefix", str(libraries), "--channel", "conda-forge"]
        _install(["micromamba", "create", "--quiet", "--yes", *place, "--file", str(conda_requirements)])
        # A cached wheel would name the libraries of another folder.
        _install(
            [*pip, "--no-deps", "--no-cache-dir"],
            PKG_CONFIG_PATH=str(libraries / "lib/pkgconfig"),
            LDFLAGS=f"-Wl,-rpath,{libraries / 'lib'}",
        )
    else:
        _install(pip)
    stamp.write_text(wanted)
    return Interpreter(python, variables)


def _install(command: list[str], **variables: str) -> None:
    try:
        done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    except FileNotFoundError:
        raise NotRun(f"installing it needs `{command[0]}`") from None
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise NotRun(f"`{shlex.join(command)}` failed: {last_line}")


@functools.cache
def can_isolate() -> bool:
    try:
        return subprocess.run([*LOOPBACK_ONLY, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False
