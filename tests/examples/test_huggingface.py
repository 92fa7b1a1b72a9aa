"""37 samples in batches of 4, on 1, 2 and 3 processes: 3 epochs, in optimiser steps of 3 batches."""

import json
import math
import subprocess
import sys

import pytest

from batchclient import RemoteLoader
from support.torchrun import Job
from support.toys import indices

ACCUMULATION = 3


@pytest.fixture(scope="module")
def results(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("huggingface")
    with Job(sys.executable, "-m", "support.huggingface_ranks", server, folder) as job:
        job.finish()
    return folder


@pytest.fixture(params=[1, 2, 3], ids="{} processes".format)
def ranks(request, results):
    files = [results / str(request.param) / f"{rank}.json" for rank in range(request.param)]
    return [json.loads(file.read_text()) for file in files]


def batches_per_epoch(ranks):
    return math.ceil(37 / (4 * len(ranks)))


def in_order(ranks, library, run):
    """The samples of all ranks, step after step."""
    steps = zip(*(rank[library][run]["batches"] for rank in ranks), strict=True)
    return [sample for step in steps for batch in step for sample in batch]


def order_of(server, epoch):
    with RemoteLoader(server, "numbers", batch_size=37, seed=7) as loader:
        loader.set_epoch(epoch)
        return indices(loader)


def assert_resumed(resumed, unbroken, batches_done):
    assert resumed["batches"] == unbroken["batches"][batches_done:]
    # DDP lays gradients out anew after a run's first step, and a sum of three depends on their order.
    assert resumed["weights"] == pytest.approx(unbroken["weights"], rel=0, abs=1e-12)
    assert resumed["fetched"] == len(resumed["batches"]), "no earlier batch is read"


def test_importing_the_client_imports_neither_library():
    code = "import sys, batchclient; batchclient.huggingface; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"accelerate", "transformers"} & set(modules)


@pytest.mark.parametrize("tail", ["kept", "dropped"])
def test_accelerate_has_the_rates_and_optimiser_steps_of_a_dataloader(ranks, tail):
    for rank in ranks:
        ours = rank["accelerate"][tail]
        theirs = rank["accelerate"][f"DataLoader, {tail}"]
        for key in ("rates", "steps", "lengths"):
            assert ours[key] == theirs[key]
        assert list(map(len, ours["batches"])) == list(map(len, theirs["batches"]))


def test_trainer_has_the_rates_and_optimiser_steps_of_a_dataloader(ranks):
    for rank in ranks:
        ours = rank["trainer"]["unbroken"]
        assert ours["rates"] == rank["trainer"]["DataLoader"]["rates"]
        assert len(ours["rates"]) == 3 * math.ceil(batches_per_epoch(ranks) / ACCUMULATION)


@pytest.mark.parametrize(("library", "run"), [("accelerate", "kept"), ("trainer", "unbroken")])
def test_each_epoch_is_the_loaders_own_order(ranks, server, library, run):
    samples = in_order(ranks, library, run)
    per_epoch = len(samples) // 3
    for epoch in range(3):
        assert samples[epoch * per_epoch :][:37] == order_of(server, epoch)


@pytest.mark.parametrize("skips", [False, True], ids=["load_state alone", "with skip_first_batches"])
@pytest.mark.parametrize(("moment", "steps_into_epoch"), [("epoch end", 0), ("mid-epoch", 1)])
def test_accelerate_resumes_to_an_unbroken_runs_weights(ranks, moment, steps_into_epoch, skips):
    done = batches_per_epoch(ranks) + steps_into_epoch * ACCUMULATION
    for rank in ranks:
        assert_resumed(rank["accelerate"][f"{moment}, {skips=}"], rank["accelerate"]["kept"], done)


@pytest.mark.parametrize(
    ("run", "epochs", "steps"),
    [
        ("epoch end", 1, 0),
        ("mid-epoch", 1, 1),
        ("own getter", 1, 1),
        ("prepare in a plain Trainer", 1, 1),
        ("preempted", 0, 1),
    ],
)
def test_trainer_resumes_to_an_unbroken_runs_weights(ranks, run, epochs, steps):
    done = epochs * batches_per_epoch(ranks) + steps * ACCUMULATION
    for rank in ranks:
        assert_resumed(rank["trainer"][run], rank["trainer"]["unbroken"], done)


def test_a_trainers_checkpoint_holds_a_plain_cursor_under_a_fixed_name(results):
    cursor = json.loads((results / "1/unbroken/checkpoint-5/loader_cursor.json").read_text())
    assert (cursor["step"], cursor["epoch"], cursor["position"]) == (13, 1, 12)


def test_trainer_resumes_an_endless_loader(ranks):
    for rank in ranks:
        assert_resumed(rank["trainer"]["endless, resumed"], rank["trainer"]["endless"], 4 * ACCUMULATION)


def test_trainer_goes_on_from_the_cursor_when_its_own_count_of_epochs_is_off(ranks, server):
    samples = in_order(ranks, "trainer", "other batch size")
    rest = order_of(server, 1)[ACCUMULATION * 4 * len(ranks) :]
    padding = -len(rest) % (2 * len(ranks)) if len(ranks) > 1 else 0
    assert samples[: len(rest)] == rest
    assert samples[len(rest) + padding :][:37] == order_of(server, 2)


@pytest.mark.parametrize("dataset", ["plain", "padded", "bucketed", "packed", "pyramid"])
def test_gather_for_metrics_gives_each_sample_once(ranks, dataset):
    expected = list(range(27 if dataset == "pyramid" else 37))
    for rank in ranks:
        found = rank["accelerate"]["gathered"][dataset]
        assert sorted(found["tensors"]) == expected
        assert found["objects"] == found["tensors"]


@pytest.mark.parametrize("dataset", ["plain", "padded", "not marked", "bucketed", "packed"])
def test_trainer_scores_each_sample_once(ranks, results, dataset):
    # On several ranks, a DataLoader's own loss includes its padding.
    alone = json.loads((results / "1/0.json").read_text())["trainer"]["evaluated"]["DataLoader"]
    for rank in ranks:
        found = rank["trainer"]["evaluated"][dataset]
        assert sorted(found["rows"]) == sorted(found["predicted"]) == list(range(37))
        assert found["loss"] == pytest.approx(alone["loss"])


def test_trainer_predicts_in_the_datasets_order(ranks):
    for rank in ranks:
        assert rank["trainer"]["evaluated"]["plain"]["predicted"] == list(range(37))


def test_right_use_is_not_warned_of(ranks):
    assert [
        warning for rank in ranks for warning in rank["warnings"] if "batchserver warns" not in warning
    ] == []


def test_mistakes_with_trainer_are_named(ranks):
    mistakes = ranks[0]["mistakes"]
    assert "give it its own loader" in mistakes["one loader for both"]
    if len(ranks) == 1:
        assert "use batchclient.huggingface.Trainer" in mistakes["plain Trainer"]
    assert "data_collator would never be called" in mistakes["collator"]
