import re
import runpy
import sys

import torch

from batchclient import RemoteLoader
from support.torchrun import EXAMPLES, run_ranks

TRAIN = EXAMPLES / "train_packs.py"


def steps_in(log):
    """The position, samples, tokens and loss of each of the first rank's packs in epoch 0."""
    lines = re.findall(r"epoch 0  pack (\d+)  (\d+) samples  (\d+) tokens  loss (\S+)", log)
    return [tuple(map(float, line)) for line in lines]


def test_two_ranks_are_resumed_by_one_at_the_next_pack(server, tmp_path, monkeypatch, capsys):
    words = [str(TRAIN), "--server", server, "--checkpoint", str(tmp_path), "--steps"]
    before = steps_in(run_ranks(2, *words, 2, imports=["train_packs", "torch._dynamo"]))
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [*words, "7"])
    with torch.random.fork_rng(devices=[]):
        runpy.run_path(str(TRAIN), run_name="__main__")
    after = steps_in(capsys.readouterr().out)

    with RemoteLoader(server, "packs", batch_size=1, seed=42) as loader:
        batches = list(loader)
    expected = [(place, len(batch["grids"]), len(batch["patches"])) for place, batch in enumerate(batches)]
    assert [step[:3] for step in before + after] == [expected[place] for place in (0, 2, 4, 5, 6, 7, 8)]
    assert after[-1][3] < before[0][3]
    assert {frames for batch in batches for frames, _, _ in batch["grids"].tolist()} == {1, 2, 3}
