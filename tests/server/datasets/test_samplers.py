"""Torch samplers as orders."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from batchclient import CursorMismatch, LoaderError, RemoteLoader
from batchserver import LocalLoader
from batchserver.config.schema import parse_config
from batchserver.core.draws import Draws
from batchserver.core.errors import ConfigError
from batchserver.datasets import open_dataset
from batchserver.pipelines.samplers import SamplerRunner, sampling_of
from batchserver.pipelines.torch_state import repeatable
from support.ranks import assert_resumes, ranks_of, take
from support.samplers import COUNT, make
from support.servers import running_server, wait_until
from support.toys import config_of, indices, lines_source, numbers, visits


def sampled(kind, keys=(), **kwargs):
    keys = dict(keys)
    order = {"sampler": "support.samplers:make", "kwargs": {"kind": kind, **kwargs}}
    return numbers(COUNT, **keys) | {"order": order | keys.get("order", {})}


def local(dataset, batch_size=4, **options):
    return LocalLoader(config_of(dataset), batch_size=batch_size, **options)


def stream(loaders, steps):
    return [index for index, _ in take(loaders, steps)]


@pytest.mark.parametrize("kind", ["weighted", "subset", "distributed", "generators", "repeated"])
def test_a_run_resumes_on_another_world_size(kind):
    assert_resumes(sampled(kind), (2, 3), (3, 4), positions=108, stop=12)


@pytest.mark.parametrize("kind", ["batches", "sharded batches"])
def test_a_batch_sampler_resumes_on_another_world_size(kind):
    assert_resumes(sampled(kind), (2, 1), (3, 1), positions=54, stop=6)


@pytest.mark.parametrize("kind", ["weighted", "subset", "generators"])
def test_the_order_depends_on_the_seed_and_epoch_and_leaves_the_global_generators_alone(kind):
    states = torch.get_rng_state(), random.getstate()
    loader = local(sampled(kind))
    epochs = [indices(loader), indices(loader), indices(local(sampled(kind), seed=1))]
    assert len(set(map(tuple, epochs))) == 3
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]


@pytest.mark.parametrize("kind", ["weighted", "subset"])
def test_the_shortcut_for_torchs_samplers_gives_what_they_yield(kind):
    sampler, draws = make(kind), Draws("key")
    got = SamplerRunner(sampling_of(sampler)).run(("key",), 0, 0, 1000).indices
    with repeatable(draws):
        sampler.generator = torch.Generator().manual_seed(draws.bits())
        assert got.tolist() == list(sampler)


@pytest.mark.parametrize("built_for", [1, 5])
def test_a_sampler_with_ranks_is_run_for_each_and_interleaved(built_for):
    loaders = ranks_of(sampled("repeated", replicas=built_for, rank=built_for - 1), 5, 3)
    for epoch in range(2):
        samplers = [make("repeated", 5, rank) for rank in range(5)]
        for sampler in samplers:
            sampler.set_epoch(epoch)
        assert stream(loaders, 3) == [index for turn in zip(*samplers, strict=True) for index in turn]


def test_the_cursor_keeps_the_number_of_replicas_without_a_new_key():
    first = ranks_of(sampled("repeated", replicas=5), 5, 1)
    take(first, 1)
    state = first[0].state_dict()
    assert state.keys() == local(numbers(COUNT)).state_dict().keys()
    resumed = ranks_of(sampled("repeated", replicas=2), 2, 5, state)
    assert take(resumed, 2) == take(first, 4)
    assert take(ranks_of(sampled("repeated"), 1, 5, resumed[0].state_dict()), 7) == take(first, 7)


def test_a_sampler_that_cannot_be_built_for_the_cursors_replicas_is_refused():
    first = ranks_of(sampled("forgetful", replicas=2), 2, 2)
    assert stream(first, 1)[:2] == [next(iter(make("forgetful", 2, rank))) for rank in range(2)]
    with pytest.raises(CursorMismatch, match="build it with num_replicas=2"):
        ranks_of(sampled("forgetful", replicas=3), 3, 2, first[0].state_dict())


@pytest.mark.parametrize("kind", ["padded", "strided"])
def test_a_sampler_that_shards_gives_each_record_once(kind):
    assert sorted(indices(local(sampled(kind, replicas=5, rank=2), 1))) == list(range(COUNT))


def test_ranks_that_draw_on_their_own_get_their_own_seeds():
    got = indices(local(sampled("independent", replicas=2)))
    assert got[::2] != got[1::2]


def test_a_batch_samplers_batch_is_one_position():
    loader = local(sampled("batches"), 1)
    batches = [(batch, loader.last_batch.positions) for batch in loader]
    assert [positions for _, positions in batches] == [[step] * (1 + step % 3) for step in range(24)]
    assert sorted(indices(batch for batch, _ in batches)) == list(range(COUNT))
    with pytest.raises(LoaderError, match="batch_size=1"):
        len(local(sampled("batches")))


def test_a_length_that_changes_fails_and_samples_per_epoch_cuts_epochs_from_the_runs():
    loader = local(sampled("growing"), 2)
    assert indices(loader) == [0, 1, 2, 3]
    with pytest.raises(LoaderError, match=r"5 indices in epoch 1.*samples_per_epoch"):
        indices(loader)
    cut = sampled("growing", {"samples_per_epoch": 6})
    assert stream([local(cut, 2)], 11) == [*range(4), *range(5), *range(6), *range(7)]
    assert_resumes(cut, (1, 2), (2, 3), positions=30, stop=12)


def test_an_endless_sampler_needs_samples_per_epoch():
    with pytest.raises(ConfigError, match="samples_per_epoch"):
        len(local(sampled("endless")))
    assert len(indices(local(sampled("endless", {"samples_per_epoch": 8})))) == 8


@pytest.mark.parametrize("kind", ["counting", "counting batches"])
def test_a_sampler_that_counts_its_own_epochs_gives_what_it_gives_in_a_script(kind):
    in_script = make("counting", value="epoch")
    epochs = [list(in_script) for _ in range(4)]
    loader = local(sampled(kind, value="epoch"), 1)
    assert [indices(loader) for _ in epochs] == epochs
    runner = SamplerRunner(sampling_of(make(kind, value="epoch")))
    assert runner.run(("key",), 3, 0, 1000).indices.tolist() == epochs[3]


def test_samplers_that_disagree_have_other_signatures_and_cursors():
    def signature(dataset):
        return open_dataset(parse_config(config_of(dataset)).dataset("train"), []).signature

    weights = [1.0] * COUNT
    same, other = sampled("weighted", value=weights), sampled("weighted", value=[1.0001, *weights[1:]])
    assert signature(same) == signature(sampled("weighted", rank=3, value=weights)) != signature(other)
    with pytest.raises(CursorMismatch, match="sampler/1"):
        local(other).load_state_dict(local(same).state_dict())


def test_a_bad_record_is_replaced_from_the_samplers_own_records():
    counts = Counter(stream([local(sampled("subset", {"bad": [0, 2, 4, 6]}), max_bad_share=1)], 30))
    assert counts.keys() == set(range(8, COUNT, 2))


def test_an_evaluation_dataset_follows_its_sampler():
    loader = local(sampled("subset", {"evaluation": True}, value=[3, 5, 7, 9, 11]))
    assert indices(loader) == indices(loader)
    assert sorted(indices(loader)) == [3, 5, 7, 9, 11]


def test_a_data_loader_gives_its_tail_policy():
    assert sorted(indices(local(sampled("loader", value=COUNT)))) == list(range(9))


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (sampled("unseeded"), "other indices each time"),
        (sampled("counting", value="offset"), "carries its `offset` from one epoch to the next"),
        (sampled("given", value=[1, COUNT]), f"yields {COUNT}, and the dataset has {COUNT}"),
        (sampled("given", value=[0.5]), "integer indices"),
        (sampled("given", value=[]), "no indices"),
        (sampled("given", value=None), "is not a sampler"),
        (sampled("loader", value=COUNT + 1), "49 items and this one has 48"),
        (sampled("subset", {"order": {"repeats": 2}}), "remove order.repeats"),
        (sampled("subset", {"order": {"type": "block"}}), "block order"),
    ],
)
def test_refusals(dataset, message):
    with pytest.raises(ConfigError, match=message):
        len(local(dataset))


def test_with_a_source_an_index_is_a_records_number(tmp_path):
    order = sampled("given", value=[5, 0, 5, 2])["order"]
    source = lines_source(tmp_path / "lines.jsonl", np.arange(100, 110).tolist())
    assert indices(local(numbers(source=source, order=order))) == [105, 100, 105, 102]
    with pytest.raises(ConfigError, match="buckets"):
        len(local(numbers(source=source, order=order, bucketed=True)))


def test_a_servers_workers_share_one_run_and_give_the_local_stream(tmp_path):
    journal, temporary = tmp_path / "journal", tmp_path / "temporary"
    temporary.mkdir()
    datasets = {"train": sampled("journalled", value=str(journal)), "ranked": sampled("repeated")}
    with running_server({"datasets": datasets}, tmp_path, 2, env={"TMPDIR": str(temporary)}) as server:
        with RemoteLoader(server.address, batch_size=2, seed=7) as loader:
            loader.set_epoch(20)
            got = visits(loader)
        runs = [line.split()[0] for line in journal.read_text().splitlines()]
        assert runs.count("20") == 1

        ranks = ranks_of(sampled("repeated", replicas=2), 2, 2)
        take(ranks, 1)
        with RemoteLoader(server.address, "ranked", batch_size=4) as loader:
            loader.load_state_dict(ranks[0].state_dict())
            assert take([loader], 15) == take(ranks, 15)

        assert list(temporary.glob("batchserver-array-*"))
        server.process.terminate()
        wait_until(lambda: server.process.poll() is not None)
        assert not list(temporary.glob("batchserver-array-*"))
    expected = local(datasets["train"], 2, seed=7)
    expected.set_epoch(20)
    assert got == visits(expected)
