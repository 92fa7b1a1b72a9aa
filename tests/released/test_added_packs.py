"""Pins of packs: the planner, the order on top of it, and what a cursor and a signature hold of them.

The values were recorded from the commit that added them. Like the release's, they are never recorded again.
"""

import hashlib
import json

import pytest

from batchserver import LocalLoader, Visit
from batchserver.datasets.packs.planner import count_packs, plan_mixed
from released.cases import INPUTS
from released.old_defaults import spelled_out
from support.toys import config_of, lines_source, packed

HISTOGRAMS = {
    "several plans": ({100 + 7 * n: 1 + n % 3 for n in range(60)}, 2048),
    "evened": ({100 + 7 * n: 1 + n % 3 for n in range(60)}, 9000),
    "several rounds": ({1 + n * n % 1013: 1_000_003 * (1 + n % 5) for n in range(200)}, 32768),
    "largest first": ({60: 10, 460: 10, 290: 20, 320: 10}, 1000),
    "tightest": ({1560: 1400, 1600: 700, 7800: 200, 8000: 100, 14040: 200, 20280: 200, 20800: 100}, 32768),
}
PLANS = {
    "several plans": (5, 19, "a79e72bdf084879a"),
    "evened": (8, 5, "d7a30e359e1cb1e0"),
    "several rounds": (1, 8915388, "46e436402b70ef02"),
    "largest first": (1, 15, "47cad85854475d77"),
    "tightest": (1, 449, "007c5f7ef2a56808"),
}
DATASETS = {
    "stacked": {},
    "mixed": {},
    "blocks": {"order": {"type": "block", "run": 2}},
    "evaluation": {"evaluation": True},
}
PINS = {
    "stacked": (
        "shuffle/1 packs/1 patch_size=8 tokens=60",
        "2a963502731b006d9ed6951ae36d3baa",
        "eb9de7c8203b7373511610f3bf029d74",
        "41e66af9377186d1",
    ),
    "mixed": (
        "shuffle/1 packs/1 mix_shapes=1 patch_size=8 tokens=60",
        "2a963502731b006d9ed6951ae36d3baa",
        "326b125ab898921181b3eca601f5c14c",
        "32c9579332216f97",
    ),
    "blocks": (
        "block/1 run=2 packs/1 mix_shapes=1 patch_size=8 tokens=60",
        "2a963502731b006d9ed6951ae36d3baa",
        "37d98956da6e7f827ec5f9bd99512521",
        "9a6cf7f6d78f609e",
    ),
    "evaluation": (
        "sequential/1 packs/1 mix_shapes=1 patch_size=8 tokens=60",
        "2a963502731b006d9ed6951ae36d3baa",
        "ee701f4c1ba5fe3e4a5cf82a5dd47828",
        "4d4129168cf3903c",
    ),
}


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def test_a_plan_in_full():
    assert plan_mixed({2: 3, 3: 2, 5: 2, 7: 1}, 10)[0] == [
        (((7, 1), (3, 1)), 1),
        (((5, 1), (3, 1), (2, 1)), 1),
        (((5, 1), (2, 2)), 1),
    ]


@pytest.mark.parametrize("name", HISTOGRAMS)
def test_plans(name):
    plans = plan_mixed(*HISTOGRAMS[name])
    assert (len(plans), count_packs(plans[0]), digest(plans)) == PLANS[name]


def test_the_draws_of_a_slot():
    assert [Visit(1, 2, 3, slot=slot).draws("flip").below(10**6) for slot in (0, 1)] == [230512, 731028]


@pytest.mark.parametrize("name", DATASETS)
def test_datasets(name, beside_inputs, tmp_path):
    steps = ["fill_bucket", "random_horizontal_flip", {"patchify": 8}]
    dataset = {
        "source": {"type": "image_folder", "root": f"{INPUTS}/classes"},
        "packing": {"tokens": 60, "patch_size": 8, "mix_shapes": name != "stacked"},
        "pipeline": {
            "type": "recipe",
            "fidelity": "exact",
            "buckets": {"max_pixels": 1024, "step": 8},
            "batch": {"images": {"image": "image", "steps": steps, "dtype": "uint8"}},
        },
        **DATASETS[name],
    }
    config = {"server": {"index_dir": str(tmp_path)}, "datasets": {"train": spelled_out(name, dataset)}}
    with LocalLoader(config, batch_size=1, seed=3) as loader:
        packs = [(loader.last_batch.names, batch["images"].tolist()) for _ in range(2) for batch in loader]
        state = loader.state_dict()
        signature = loader._ready_cursor().plan.description.signature
    assert (state["order"], state["fingerprint"], signature, digest(packs)) == PINS[name]


def test_the_fingerprint_of_a_pipeline_that_counts_its_own_tokens(tmp_path):
    dataset = packed(lines_source(tmp_path / "lines.jsonl", range(9), lambda number: 1 + number))
    with LocalLoader(config_of(dataset), batch_size=1) as loader:
        assert loader.state_dict()["fingerprint"].endswith("+tokens-e7dfc785")
