"""Partition, tails and elastic resume, through the loader that both transports share."""

import itertools
import json
import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from batchclient import CursorMismatch, LoaderError
from batchproto.stream.checkpoint import Checkpoint
from batchproto.stream.history import past_step
from batchproto.stream.schedule import Layout, Place
from batchserver import LocalLoader
from support.toys import config_of, indices, lines_source, numbers, visits

lengths, worlds, batch_sizes = st.integers(1, 70), st.integers(1, 4), st.integers(1, 6)
TAILS = {"drop": {"drop_last": True}, "keep": {"drop_last": False}, "pad": {"pad": True}}


def world(dataset, size, batch_size, state=None, seed=5, **options):
    config = config_of(dataset)
    ranks = [
        LocalLoader(config, batch_size=batch_size, rank=rank, world_size=size, seed=seed, **options)
        for rank in range(size)
    ]
    for loader in ranks if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return ranks


def in_step_order(ranks, steps=None):
    by_rank = [list(itertools.islice(loader, steps)) for loader in ranks]
    return [batch for step in itertools.zip_longest(*by_rank) for batch in step if batch is not None]


def whole_epoch(dataset, epoch=0):
    (loader,) = world(dataset, 1, 1000, drop_last=False)
    loader.set_epoch(epoch)
    return visits(loader)


def common_state(ranks):
    states = [loader.state_dict() for loader in ranks]
    assert all(state == states[0] for state in states)
    return states[0]


@given(lengths, worlds, batch_sizes, st.sampled_from(list(TAILS)))
def test_ranks_partition_the_epoch(length, size, batch_size, tail):
    stride = size * batch_size
    assume(tail != "drop" or length >= stride)
    order = whole_epoch(numbers(length))
    assert sorted(index for index, _ in order) == list(range(length))
    ranks = world(numbers(length), size, batch_size, **TAILS[tail])
    by_rank = [[(batch, loader.last_batch) for batch in loader] for loader in ranks]
    assert [len(loader) for loader in ranks] == list(map(len, by_rank))
    steps = [pair for step in itertools.zip_longest(*by_rank) for pair in step if pair]
    flags = [flag for _, info in steps for flag in info.is_real]
    real = list(itertools.compress(visits(batch for batch, _ in steps), flags))
    assert real == (order[: length // stride * stride] if tail == "drop" else order)
    assert ranks[0].num_samples == len(flags)
    if tail != "keep":
        assert len(set(map(len, by_rank))) == 1 and {info.size for _, info in steps} == {batch_size}
    state = common_state(ranks)
    assert (state["epoch"], state["position"]) == (0, length)


@given(st.integers(1, 200), st.integers(2, 9), st.integers(2, 9))
def test_a_kept_tail_is_split_evenly(length, size, batch_size):
    """NumPy's `array_split` is the reference."""
    stride = size * batch_size
    steps = math.ceil(length / stride)
    shared_steps = 2 if steps > 1 and 0 < length % stride < size else 1
    start = (steps - shared_steps) * stride
    expected = [run.tolist() for run in np.array_split(np.arange(start, length), shared_steps * size)]

    layout = Layout(length, size, batch_size, "split", stride)
    places = [layout.after(Place(), step) for step in range(steps - shared_steps, steps)]
    runs = [layout.run(place, rank) for place in places for rank in range(size)]
    assert [list(range(offset, offset + count)) for offset, count in runs] == expected
    assert layout.has_equal_steps(Place()) == (length >= size)
    assert all(layout.after(place, 1) == layout.after(Place(), place.step + 1) for place in places)


@pytest.mark.parametrize(
    ("length", "sizes"),
    [(30, [[8, 2], [8, 2], [8, 2]]), (26, [[5, 4], [5, 4], [4, 4]]), (5, [[2], [2], [1]])],
)
def test_validation_gives_every_rank_equally_many_steps(length, sizes, caplog):
    ranks = world(numbers(length, evaluation=True), 3, 8)
    assert [[len(batch["index"]) for batch in loader] for loader in ranks] == sizes
    assert indices(in_step_order(ranks)) == list(range(length))
    assert not caplog.text


def test_a_stored_cursor_whose_ranks_had_unequal_steps_goes_on_with_equal_ones():
    first = world(numbers(19), 2, 4, drop_last=False)
    seen = visits(in_step_order(first, 1))
    state = json.loads(json.dumps(common_state(first)).replace('"split"', '"keep"'))
    ranks = world(numbers(19), 2, 4, state, drop_last=False)
    assert [len(loader) for loader in ranks] == [3, 3]
    assert seen + visits(in_step_order(ranks)) == whole_epoch(numbers(19))
    assert past_step(Checkpoint.from_dict(state).history, 2, 0).layout.run(Place(position=16), 0) == (16, 3)


@pytest.mark.parametrize(
    ("keys", "options", "warns"),
    [({}, {}, True), ({"pad": False}, {}, False), ({}, {"pad": False}, False), ({}, {"pad": True}, False)],
)
def test_ranks_that_must_differ_are_told_of_pad_at_the_start(tmp_path, caplog, keys, options, warns):
    source = lines_source(tmp_path / "a.jsonl", range(9))
    next(iter(world(numbers(source=source, bucketed=True, evaluation=True, **keys), 2, 3, **options)[0]))
    assert ("pad=True" in caplog.text) == warns


@given(lengths, st.lists(st.tuples(worlds, batch_sizes, st.integers(0, 4)), max_size=4), worlds, batch_sizes)
def test_any_chain_of_elastic_resumes_continues_the_same_order(length, legs, size, batch_size):
    seen, state = [], None
    for leg, (leg_size, leg_batch, steps) in enumerate([*legs, (size, batch_size, None)]):
        assume(steps is None or len(seen) + steps * leg_size * leg_batch <= length)
        ranks = world(numbers(length), leg_size, leg_batch, state, seed=99 if leg else 5, drop_last=False)
        for loader in ranks:
            loader.set_epoch(2)
        seen += visits(in_step_order(ranks, steps))
        state = common_state(ranks)
    assert seen == whole_epoch(numbers(length), epoch=2)


def test_the_dropped_tail_is_worked_out_anew():
    first = world(numbers(50), 1, 4)
    seen = visits(in_step_order(first, 3))
    seen += visits(in_step_order(world(numbers(50), 3, 3, common_state(first))))
    assert seen == whole_epoch(numbers(50))[: 12 + 36]


@pytest.mark.parametrize(("length", "size"), [(21, 2), (21, 4), (3, 4)])
def test_evaluation_gives_each_sample_once_and_the_same_in_every_epoch(length, size):
    ranks = world(numbers(length, evaluation=True), size, 1 if length == 3 else 4)
    first = visits(in_step_order(ranks))
    assert [index for index, _ in first] == list(range(length))
    in_step_order(ranks, 1)
    assert visits(in_step_order(ranks)) == first
    for loader in ranks:
        loader.set_epoch(3)
    assert visits(in_step_order(ranks)) == first


def test_too_few_samples_for_a_step_is_an_error():
    with pytest.raises(LoaderError, match="7 samples, too few for one step of 4 ranks x batch size 2"):
        len(world(numbers(7), 4, 2)[0])


def test_seed_epoch_and_shuffle_each_change_the_result():
    def first_batch(epoch=0, **options):
        (loader,) = world(numbers(100), 1, 20, **options)
        loader.sampler.set_epoch(epoch)
        return tuple(indices([next(iter(loader))]))

    assert len({first_batch(), first_batch(seed=6), first_batch(epoch=1), first_batch(seed=4, epoch=1)}) == 4
    assert first_batch(shuffle=False) == tuple(range(20))


@pytest.mark.parametrize("tail", ["drop", "pad"])
def test_every_layout_of_a_global_batch_takes_the_same_optimiser_steps(tail):
    def optimiser_steps(size, accumulations):
        ranks = world(numbers(59), size, 2, endless=True, global_batch_size=16, **TAILS[tail])
        return [visits(in_step_order(ranks, accumulations)) for _ in range(9)]

    steps = optimiser_steps(4, 2)
    assert steps == optimiser_steps(2, 4)
    assert steps[3 if tail == "drop" else 4] == whole_epoch(numbers(59), epoch=1)[:16]


def test_a_resume_inside_an_optimiser_step_completes_it():
    options = {"endless": True, "global_batch_size": 16}
    unbroken = visits(in_step_order(world(numbers(59), 4, 2, **options), 12))
    first = world(numbers(59), 4, 2, **options)
    seen = visits(in_step_order(first, 3))
    assert (
        seen + visits(in_step_order(world(numbers(59), 2, 2, common_state(first), **options), 18)) == unbroken
    )


def test_impossible_step_settings_are_errors():
    with pytest.raises(LoaderError, match="global_batch_size 10 is not a multiple of 2 ranks"):
        len(world(numbers(50), 2, 2, global_batch_size=10)[0])
    with pytest.raises(TypeError, match="endless"):
        len(world(numbers(50), 2, 2, endless=True)[0])
    with pytest.raises(LoaderError, match="drift"):
        next(iter(world(numbers(50), 2, 2, endless=True, drop_last=False)[0]))


@given(st.integers(0, 40), st.integers(0, 7))
def test_skipping_equals_taking(steps, before):
    (taking,), (skipping,) = (world(numbers(23), 1, 4, endless=True) for _ in range(2))
    expected = visits(itertools.islice(taking, before + steps, before + steps + 3))
    batches = iter(skipping)
    list(itertools.islice(batches, before))
    skipping.skip(steps)
    assert visits(itertools.islice(batches, 3)) == expected
    assert skipping.state_dict() == taking.state_dict()


def test_a_count_of_consumed_samples_converts_to_a_cursor():
    unbroken = visits(in_step_order(world(numbers(23), 2, 2, endless=True), 16))
    ranks = world(numbers(23), 2, 2, endless=True)
    for loader in ranks:
        loader.load_consumed_samples(48)
    assert visits(in_step_order(ranks, 4)) == unbroken[48:]
    assert ranks[0].last_batch.step == 15


def test_samples_per_epoch_cuts_an_endless_run_of_permutations():
    (loader,) = world(numbers(10, samples_per_epoch=7), 1, 3)
    run = indices(in_step_order(world(numbers(10), 1, 10, endless=True), 3))
    assert (loader.num_batches, loader.num_samples) == (3, 9)
    assert [indices(loader) for _ in range(3)] == [run[0:9], run[7:16], run[14:23]]


def test_resuming_at_the_end_of_a_billion_samples_reads_no_earlier_record(tmp_path):
    dataset = numbers(10**9, journal=tmp_path / "journal")
    state = {**world(dataset, 1, 4)[0].state_dict(), "position": 9 * 10**8}
    (loader,) = world(dataset, 1, 4, state)
    next(iter(loader))
    assert loader.last_batch.positions == [9 * 10**8 + i for i in range(4)]
    assert len((tmp_path / "journal").read_text().splitlines()) == 4


@pytest.mark.parametrize("order", ["shuffle", "block", {"same_bucket_per_step": True}])
def test_bucketed_batches_resume_and_partition(tmp_path, order):
    dataset = numbers(source=lines_source(tmp_path / "a.jsonl", range(61)), bucketed=True, order=order)
    unbroken = in_step_order(world(dataset, 2, 4))
    buckets = [{index % 3 for index in indices([batch])} for batch in unbroken]
    assert len(unbroken) == 14 and all(len(bucket) == 1 for bucket in buckets)
    first = world(dataset, 2, 4)
    seen = visits(in_step_order(first, 2))
    state = common_state(first)
    assert seen + visits(in_step_order(world(dataset, 2, 4, state))) == visits(unbroken)
    with pytest.raises(CursorMismatch, match=r"buckets_of=4.*buckets_of=3"):
        world(dataset, 2, 3, state)
    if isinstance(order, dict):
        assert buckets[::2] == buckets[1::2]
        with pytest.raises(CursorMismatch, match="same_bucket_on_ranks=2"):
            world(dataset, 1, 4, state)
    else:
        assert visits(in_step_order(world(dataset, 1, 4, state)))[:40] == visits(unbroken)[16:]


def test_buckets_cap_the_batch_size_and_say_so(tmp_path, caplog):
    (loader,) = world(numbers(source=lines_source(tmp_path / "a.jsonl", range(5)), bucketed=True), 1, 8)
    assert [len(batch["index"]) for batch in loader] == [5] and loader.batch_size == 5
    assert "5 records, so the batch size is 5, not 8" in caplog.text


def test_bucketed_evaluation_gives_each_record_once(tmp_path):
    dataset = numbers(source=lines_source(tmp_path / "a.jsonl", range(23)), bucketed=True, evaluation=True)
    assert sorted(indices(in_step_order(world(dataset, 3, 3)))) == list(range(23))
