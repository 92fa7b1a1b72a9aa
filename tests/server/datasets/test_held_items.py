"""A torch `Dataset` that holds its items in memory, under code that changes them."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import torch

from batchserver import LocalLoader
from support.toys import config_of

Pair = namedtuple("Pair", "x y")


@dataclass
class Box:
    x: Any


def held():
    rows = torch.ones(4, 2)
    return [UserDict(n=1, pair=Pair(row, [np.ones(2)]), box=Box({"n": 1})) for row in rows]


def double(sample, metadata=None, rng=None):
    sample["n"] *= 2
    sample["pair"].x.mul_(2)
    sample["pair"].y[0] *= 2
    sample["box"].x["n"] *= 2
    return torch.tensor([sample["n"], sample["pair"].x[0], sample["pair"].y[0][0], sample["box"].x["n"]])


def collate(samples):
    return torch.stack([double(sample) for sample in samples])


@pytest.mark.parametrize("key, function", [("map", "double"), ("collate_fn", "collate")])
def test_changing_an_item_does_not_reach_later_visits(key, function):
    pipeline = {"type": "torch_dataset", "factory": f"{__name__}:held", key: f"{__name__}:{function}"}
    loader = LocalLoader(config_of({"pipeline": pipeline}), batch_size=4)
    assert [batch.tolist() for _ in range(2) for batch in loader] == [[[2] * 4] * 4] * 2
