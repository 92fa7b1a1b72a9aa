"""100 images in optimiser steps of 16: an epoch is 6 steps, so a run of 8 passes its end."""

import json
import re
import shutil
import sys

import pytest

from support.torchrun import Job

WORDS = ["<pad>", "<unk>", "a", "red", "green", "blue", "yellow", "triangle", "square", "disc"]


@pytest.fixture(scope="module")
def two_ranks(demo_server, run_job):
    return run_job("diffusers", 2, demo_server, ["train_diffusers"])


def validations(log):
    found = re.findall(r"step (\d+)  validation loss (\S+) over (\d+) samples", log)
    assert {samples for _, _, samples in found} == {"21"}
    return {int(step): float(loss) for step, loss, _ in found}


def test_it_learns_from_bucketed_and_tokenised_batches(two_ranks):
    ranks, log, _ = two_ranks
    losses = validations(log)
    assert losses[8] < losses[4] < losses[0]
    assert "96 samples an epoch; 2 ranks x 2 accumulations" in log

    batches = ranks[0]["train"] + ranks[1]["train"]
    assert {tuple(batch["shape"]) for batch in batches} == {(4, 32, 32, 3), (4, 24, 40, 3), (4, 40, 24, 3)}
    for batch in batches:
        spelled = [" ".join(WORDS[token] for token in tokens if token) for tokens in batch["tokens"]]
        assert spelled == batch["captions"]
    assert any("" in batch["captions"] for batch in batches)
    assert all(all(batch["captions"]) for rank in ranks for batch in rank["validation"])


def test_one_rank_goes_on_where_two_stopped(two_ranks, demo_server, tmp_path):
    ranks, log, folder = two_ranks
    shutil.copytree(folder / "step-000000004", tmp_path / "step-000000004")
    with Job(sys.executable, "-m", "support.framework_ranks", "diffusers", demo_server, tmp_path) as job:
        log_alone = job.finish()

    in_turn = [batch for pair in zip(ranks[0]["train"], ranks[1]["train"], strict=True) for batch in pair]
    assert len(in_turn) == 8 * 4
    assert json.loads((tmp_path / "alone.json").read_text())["train"] == in_turn[4 * 4 :]
    # Gradients are summed in another order, so the weights agree only to rounding.
    expected = {step: validations(log)[step] for step in (4, 8)}
    assert validations(log_alone) == pytest.approx(expected, abs=5e-4)
