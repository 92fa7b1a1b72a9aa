"""Running what deploy/ asks a container to run, as a local process on loopback."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.ports import free_port
from support.torchrun import ROOT, Job

DEPLOY = ROOT / "deploy"
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], str(ROOT / ".tools" / "bin")])


def run_tool(name, *words, env=None, **options):
    """For commands that only read files. They are given no cluster or engine to talk to."""
    if not (tool := shutil.which(name, path=PATH)):
        pytest.skip(f"needs `{name}` on PATH or in .tools/bin")
    env = {"PATH": PATH, "KUBECONFIG": os.devnull, **(env or {})}
    return subprocess.run([tool, *map(str, words)], capture_output=True, text=True, env=env, **options)


def dockerfile_stages():
    """Each stage as a list of `(INSTRUCTION, rest of the line)`."""
    text = re.sub(r"\\\n", " ", (DEPLOY / "Dockerfile").read_text())
    stages = re.split(r"^(?=FROM )", text, flags=re.MULTILINE)[1:]
    return [re.findall(r"^([A-Z]+) (.*)", stage, re.MULTILINE) for stage in stages]


class Container:
    """Folders stand for its mounts, free ports for its ports, and loopback for every interface."""

    def __init__(self, mounts, ports=()):
        self.mounts, self.ports = mounts, {port: free_port() for port in ports}

    def local(self, text):
        text = re.sub(r"\b\d+\b", lambda n: str(self.ports.get(int(n[0]), n[0])), text)
        text = re.sub(r"(?<![^\s=])/[\w-]+", lambda path: str(self.mounts[path[0]]), text)
        return text.replace("0.0.0.0", "127.0.0.1")

    def start(self, words, env, extra=()):
        """`extra` words are passed as they are."""
        env = {name: self.local(value) for name, value in env.items()}
        return Job(*map(self.local, words), *extra, env={**env, "PATH": PATH})
