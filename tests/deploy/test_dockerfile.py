"""What can be known of the image without building it."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from support.deploy import dockerfile_stages
from support.torchrun import ROOT

BUILD, FINAL = dockerfile_stages()


def copies(stage):
    return [rest.split() for word, rest in stage if word == "COPY" and "--from" not in rest]


def test_it_runs_as_a_numbered_user_with_the_cpu_build_of_torch():
    assert dict(FINAL)["USER"] == "10001:10001"
    assert json.loads(dict(FINAL)["ENTRYPOINT"]) == ["batchserver"]
    installs = [rest for word, rest in BUILD if word == "RUN" and "pip install" in rest]
    assert installs[0].endswith("/whl/cpu torch") and len(installs) == 2
    assert ("COPY", "--from=build /opt/venv /opt/venv") in FINAL


def test_the_context_holds_what_is_copied_and_nothing_else():
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    copied = {source for *sources, _ in copies(BUILD) + copies(FINAL) for source in sources}
    assert rules[0] == "*" and {rule[1:] for rule in rules if rule[0] == "!"} == copied
    assert all((ROOT / source).exists() for source in copied)


def test_the_copied_files_make_a_whole_wheel(tmp_path):
    pytest.importorskip("hatchling")
    for *sources, target in copies(BUILD):
        for source in sources:
            if (ROOT / source).is_dir():
                shutil.copytree(
                    ROOT / source, tmp_path / target, ignore=shutil.ignore_patterns("__pycache__")
                )
            else:
                shutil.copy(ROOT / source, tmp_path / target)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as files:
        assert set(files.namelist()) >= {
            "batchclient/__init__.py",
            "batchproto/batch_pb2.py",
            "batchserver/config/presets/imagenet_pyramid.yaml",
            "batchserver/status/page/page.js",
        }
