"""Two ranks of batch size 4 on 43 images: an epoch is 5 steps and 40 images, and a run is two epochs."""

import pytest

from batchclient import RemoteLoader
from support.framework_ranks import summary


@pytest.fixture(scope="module")
def lightning(server, run_job):
    return run_job("lightning", 2, server, ["train_lightning", "torch._dynamo"])[0]


@pytest.fixture(scope="module")
def huggingface(server, run_job):
    imports = ["train_accelerate", "train_transformers", "batchclient.huggingface.trainer"]
    return run_job("huggingface", 2, server, imports)[0]


@pytest.fixture(params=["lightning", "accelerate", "transformers"])
def ranks(request):
    if request.param == "lightning":
        return request.getfixturevalue("lightning")
    return [rank[request.param] for rank in request.getfixturevalue("huggingface")]


def labels(batches):
    return [label for batch in batches for label in batch["labels"]]


def test_two_ranks_cover_each_epoch_with_no_second_sharding(ranks, server):
    first, second = (rank["unbroken"]["train"] for rank in ranks)
    assert len(first) == len(second) == 10
    for epoch in (slice(0, 5), slice(5, 10)):
        assert len(set(labels(first[epoch] + second[epoch]))) == 40

    with RemoteLoader(server, batch_size=4, seed=42) as alone:
        expected = [summary(batch) for _ in range(2) for batch in alone]
    assert (first, second) == (expected[0::2], expected[1::2])
    assert ranks[0]["unbroken"]["weights"] == ranks[1]["unbroken"]["weights"]


@pytest.mark.parametrize("step", [2, 5, 7], ids=["first epoch", "last batch of an epoch", "second epoch"])
def test_the_frameworks_own_checkpoint_resumes_exactly(ranks, step):
    for rank in ranks:
        resumed, unbroken = rank[f"from step {step}"], rank["unbroken"]
        assert resumed["train"] == unbroken["train"][step:]
        assert resumed["weights"] == unbroken["weights"]


@pytest.mark.parametrize(("saved_at", "step"), [("epoch end", 5), ("validation", 3)])
def test_lightning_resumes_from_its_other_checkpoints(lightning, saved_at, step):
    for rank in lightning:
        resumed, unbroken = rank[f"from {saved_at}"], rank["unbroken"]
        assert resumed["train"] == unbroken["train"][step:]
        assert resumed["weights"] == unbroken["weights"]


def test_lightning_validates_on_each_sample_once_with_or_without_a_sanity_check(lightning):
    unchecked = [rank["saving at epoch end"]["validation"] for rank in lightning]
    passes = [batches[:4] for batches in unchecked]  # 27 images: the ranks share the last three
    assert sorted(labels(passes[0] + passes[1])) == list(range(27))
    for rank, both_epochs, whole in zip(lightning, unchecked, passes, strict=True):
        assert both_epochs == whole * 2
        assert rank["unbroken"]["validation"] == whole[:2] + whole * 2


def test_limit_val_batches_gives_the_same_samples_each_time(lightning):
    for rank in lightning:
        whole = rank["saving at epoch end"]["validation"]
        assert rank["limited"]["validation"] == whole[:1] + whole[:2] * 2


@pytest.mark.parametrize("run", ["endless", "endless in short epochs"])
def test_lightning_loses_no_batch_by_reading_ahead_of_an_endless_loader(lightning, run):
    for rank in lightning:
        unbroken = rank[run]
        assert unbroken["train"] == rank["unbroken"]["train"][:8]
        for step in (3, 5):
            resumed = rank[f"{run}, from step {step}"]
            assert resumed["train"] == unbroken["train"][step:]
            assert resumed["weights"] == unbroken["weights"]
