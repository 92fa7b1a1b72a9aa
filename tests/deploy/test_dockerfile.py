"""What can be known of the image without building it. tests/engines builds and runs it."""

import json
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.deploy import DEPLOY, dockerfile_stages
from support.torchrun import ROOT

STAGES = dockerfile_stages()
_, PROJECT, FINAL = STAGES


def copies(stage):
    return [rest.split() for word, rest in stage if word == "COPY" and "--from" not in rest]


def locked(name):
    text = (DEPLOY / "locks" / f"{name}.txt").read_text()
    return dict(re.findall(r"^(\S+)==(\S+)", text, re.MULTILINE))


def test_it_runs_as_a_numbered_user():
    assert dict(FINAL)["USER"] == "10001:10001"
    assert json.loads(dict(FINAL)["ENTRYPOINT"]) == ["batchserver"]


@pytest.mark.parametrize("extra", ["server", "hub", "models", "photos", "video"])
def test_the_lock_files_meet_the_requirements_without_torch(extra):
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    versions = locked("server") | locked(extra)
    assert "torch" not in versions
    for requirement in map(Requirement, project["dependencies"] + project["optional-dependencies"][extra]):
        name = canonicalize_name(requirement.name)
        if name not in ("torch", "batchserver"):
            fits = name in versions and versions[name] in requirement.specifier
            assert fits, f"{requirement} is not locked; run deploy/locks/refresh.sh"


def test_the_context_holds_what_is_copied_and_nothing_else():
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    copied = {source for stage in STAGES for *sources, _ in copies(stage) for source in sources}
    assert rules[0] == "*" and {rule[1:] for rule in rules if rule[0] == "!"} == copied
    assert all(list(ROOT.glob(source)) for source in copied)


def test_the_copied_files_make_a_whole_wheel(tmp_path):
    pytest.importorskip("hatchling")
    for *sources, target in copies(PROJECT):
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
