import re
import runpy
import sys

import psutil
import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from support.torchrun import EXAMPLES, run_ranks, torchrun

TRAIN = EXAMPLES / "train.py"
IMPORTS = ["train", "torch._dynamo"]


def saved_state(folder):
    dcp_to_torch_save(folder, folder / "whole.pt")
    return torch.load(folder / "whole.pt")


def listening_hosts(processes):
    sockets = [each for process in processes for each in process.net_connections()]
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def test_two_killed_ranks_resume_to_the_weights_of_an_unbroken_run(server, tmp_path):
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    words = [TRAIN, "--server", server, "--batch-size", 4, "--save-every", 7]
    with torchrun(2, *words, "--checkpoint", broken, "--steps", 10**6) as job:
        job.wait_for((broken / "step-000000014" / ".metadata").exists)
        assert listening_hosts(job.family()) == {"127.0.0.1"}
        job.kill()
    last = max(file.parent for file in broken.glob("*/.metadata"))
    done = int(last.name[-9:])
    cut_short = broken / f"step-{done + 7:09}"
    cut_short.mkdir(exist_ok=True)
    (cut_short / "__0_0.distcp").write_bytes(b"half a file")

    steps = done + 12
    log = run_ranks(2, *words, "--checkpoint", broken, "--steps", steps, imports=IMPORTS)
    assert f"resuming from {last}" in log
    assert not re.search(r"^step 1 ", log, re.MULTILINE)
    run_ranks(2, *words, "--checkpoint", unbroken, "--steps", steps, imports=IMPORTS)

    resumed, expected = (saved_state(folder / f"step-{steps:09}") for folder in (broken, unbroken))
    torch.testing.assert_close(resumed["model"], expected["model"], rtol=0, atol=0)
    assert resumed["loader"] == expected["loader"]
    assert resumed["loader"]["epoch"] == (steps - 1) // 5
    assert not torch.equal(resumed["model"]["patch.weight"], saved_state(last)["model"]["patch.weight"])


def test_four_processes_as_two_data_parallel_ranks(server, run_job):
    ranks, _, _ = run_job("model_parallel", 4, server, ["train"])
    assert ranks[0] == ranks[1] and ranks[2] == ranks[3]
    assert ranks[0]["cursor"] == ranks[2]["cursor"]
    first, second = ({label for batch in rank["train"] for label in batch["labels"]} for rank in ranks[::2])
    assert len(first) == len(second) == 20
    assert not first & second


def test_mistakes_end_in_one_line(server, monkeypatch, capsys):
    def exit_code(*words):
        monkeypatch.setattr(sys, "argv", ["train.py", *words])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(TRAIN), run_name="__main__")
        return stop.value.code

    assert exit_code("--server", "127.0.0.1:port") == 2
    assert "error: invalid server address '127.0.0.1:port'" in capsys.readouterr().err
    assert "lower the batch size" in exit_code("--server", server, "--batch-size", "44")
