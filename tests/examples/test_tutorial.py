"""Follows docs/tutorial.md, and then runs the guides that use its server."""

import contextlib
import importlib.util
import io
import re
import runpy
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from batchserver import cli
from support.servers import COMMAND
from support.torchrun import ROOT, Job, run_ranks

DOCS = ROOT / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


def write_script(page, folder, address="127.0.0.1:50051"):
    (text,) = blocks(page, "python")
    script = folder / re.match(r"# (\S+)\n", text)[1]
    script.write_text(text.replace("127.0.0.1:50051", address))
    return script


def run_script(name, *words):
    """Run a script in this process, which has imported torch already, and return the lines that it prints."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        patch.setattr(sys, "argv", [name, *words])
        runpy.run_path(str(ROOT / name if name.startswith("examples/") else name), run_name="__main__")
    return output.getvalue().splitlines()


def start_server(words, stack):
    """Start a server on a free port. Return the address that its command names, and the real one."""
    at = words.index("--port") + 1
    job = stack.enter_context(Job(*COMMAND, *words[:at], 0, *words[at + 1 :]))
    job.wait_for(lambda: re.search(r"serving on \S+ ", job.log))
    return f"127.0.0.1:{words[at]}", re.search(r"serving on (\S+) ", job.log)[1]


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tutorial")
    write_script("tutorial.md", folder)
    addresses, runs = {}, []
    with contextlib.ExitStack() as servers:
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            for line in "".join(blocks("tutorial.md", "sh")).splitlines():
                program, *words = shlex.split(re.sub(r"127\.0\.0\.1:\d+", lambda it: addresses[it[0]], line))
                if program == "python":
                    runs.append(run_script(*words))
                elif program == "rm":
                    Path(*words).unlink()
                elif "--port" in words:
                    addresses.update([start_server(words, servers)])
                else:
                    assert program == "batchserver" and cli.main(words) == 0
        yield SimpleNamespace(folder=folder, runs=runs[1:], address=addresses["127.0.0.1:50051"])


def test_init_writes_the_config_that_is_shown(tutorial):
    written = (tutorial.folder / "config.yaml").read_text().replace(f"{tutorial.folder}/", "")
    assert yaml.safe_load(written) == yaml.safe_load(blocks("tutorial.md", "yaml")[0])
    assert (tutorial.folder / "sheet.png").read_bytes().startswith(b"\x89PNG")


def test_the_resumed_run_has_the_losses_of_the_uninterrupted_one(tutorial):
    whole, first_half, second_half = tutorial.runs
    assert len(whole) == 4 and (first_half, second_half) == (whole[:2], whole[2:])
    assert float(whole[-1].split()[-1]) < float(whole[0].split()[-1])


def test_the_processes_of_one_model_get_the_same_batches(tutorial):
    script = write_script("guides/tensor-parallelism.md", tutorial.folder, tutorial.address)
    log = run_ranks(4, script, imports=["batchclient.remote", "torch.distributed.fsdp", "torch._dynamo"])
    names = [set(each.split(", ")) for _, each in sorted(re.findall(r"process (\d) ended on \[(.*?)\]", log))]
    assert names[0] == names[1] and names[2] == names[3]
    assert len(names[0] | names[2]) == 8


def test_jax_trains_on_two_devices(tutorial):
    if not importlib.util.find_spec("jax"):
        pytest.skip("JAX is not installed")
    script = write_script("guides/jax.md", tutorial.folder, tutorial.address)
    with Job(sys.executable, script, env={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}) as job:
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", job.finish())]
    assert len(losses) == 3 and losses[-1] < 0.6  # Guessing between two classes gives ln 2, or 0.69.
