import itertools
import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchclient import CursorMismatch
from batchserver import LocalLoader
from support.toys import config_of, indices, lines_source, numbers, visits

IDS = {"a": range(0, 17), "b": range(100, 109), "c": range(200, 231)}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    return {name: lines_source(folder / f"{name}.jsonl", ids) for name, ids in IDS.items()}


def mixture(sources, weights, order_version=2, **keys):
    entries = {name: {"weight": weight, "source": sources[name]} for name, weight in weights.items()}
    return numbers(source={"type": "mixture", "sources": entries, "order_version": order_version}, **keys)


def run(dataset, size, batch_size, steps, state=None, **options):
    """The samples of all ranks in stream order, and the cursor after them."""
    options = {"batch_size": batch_size, "world_size": size, "endless": True, **options}
    ranks = [LocalLoader(config_of(dataset), rank=rank, **options) for rank in range(size)]
    for loader in ranks if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    by_rank = [list(itertools.islice(loader, steps)) for loader in ranks]
    assert all(loader.state_dict() == ranks[0].state_dict() for loader in ranks)
    return indices(batch for step in zip(*by_rank, strict=True) for batch in step), ranks[0].state_dict()


def of(name, stream):
    return [index for index in stream if index in IDS[name]]


def test_in_version_1_counts_follow_the_weights_and_sources_run_through_permutations(sources):
    stream, _ = run(mixture(sources, {"a": 0.5, "b": 0.3, "c": 0.2}, order_version=1), 2, 4, 40)
    for start, stop in itertools.combinations(range(0, 321, 7), 2):
        for name, weight in zip("abc", (0.5, 0.3, 0.2), strict=True):
            assert abs(len(of(name, stream[start:stop])) - weight * (stop - start)) <= 2
    passes = [of("b", stream)[start : start + 9] for start in range(0, 90, 9)]
    assert all(sorted(each) == list(IDS["b"]) for each in passes) and passes[0] != passes[1]


weightings = st.dictionaries(st.sampled_from("bc"), st.integers(0, 5)).flatmap(
    lambda others: st.integers(not any(others.values()), 5).map(lambda weight: {"a": weight, **others})
)


@settings(max_examples=30)
@given(st.lists(st.tuples(weightings, st.integers(1, 3), st.integers(1, 3), st.integers(0, 12)), max_size=5))
def test_through_any_reweighting_each_source_continues_its_own_order(sources, legs):
    stream, state = [], None
    for weights, size, batch_size, steps in legs:
        part, state = run(mixture(sources, weights), size, batch_size, steps, state)
        assert all(weights.get(name) or not of(name, part) for name in IDS)
        stream += part
    for name in IDS:
        alone, _ = run(mixture(sources, {name: 1}), 1, 1, len(of(name, stream)))
        assert of(name, stream) == alone


def test_an_elastic_resume_continues_the_same_stream(sources):
    dataset = mixture(sources, {"a": 2, "b": 1, "c": 1})
    first, state = run(dataset, 3, 2, 11)
    assert first + run(dataset, 1, 5, 20, state)[0] == run(dataset, 1, 1, 166)[0]


def test_a_single_source_continues_its_order_in_a_mixture(sources):
    alone, _ = run(numbers(source=sources["a"]), 1, 1, 60)
    first, state = run(numbers(source=sources["a"]), 1, 1, 25)
    second, state = run(mixture(sources, {"a": 1, "c": 1}), 2, 2, 5, state)
    third, _ = run(mixture(sources, {"a": 1, "c": 1}), 1, 2, 22, state)
    assert of("a", first + second + third) == alone[:57]


def test_set_epoch_alone_finds_the_epoch_of_an_unbroken_run(sources):
    unbroken, fresh = (LocalLoader(config_of(mixture(sources, {"a": 1, "b": 2})), batch_size=4) for _ in "12")
    epochs = [visits(unbroken) for _ in range(3)]
    for epoch in (2, 0, 1):
        fresh.set_epoch(epoch)
        assert visits(fresh) == epochs[epoch]
    assert {name.split(":")[0] for _ in fresh for name in fresh.last_batch.names} == {"a", "b"}


def test_a_bucketed_mixture_takes_turns_by_batch(sources):
    stream, state = run(mixture(sources, {"a": 1, "c": 3}, bucketed=True), 2, 2, 32)
    batches = [stream[start : start + 2] for start in range(0, 128, 2)]
    assert all(left % 3 == right % 3 and left // 100 == right // 100 for left, right in batches)
    assert Counter(batch[0] // 100 for batch in batches) == {0: 16, 2: 48}
    more, _ = run(mixture(sources, {"a": 1}, bucketed=True), 1, 2, 6, state)
    assert of("a", stream) + more == run(mixture(sources, {"a": 1}, bucketed=True), 1, 2, 22)[0]


def test_a_changed_or_renamed_source_is_a_mismatch(sources, tmp_path):
    first, state = run(mixture(sources, {"a": 1, "b": 1}, order_version=1), 1, 2, 4)
    grown = mixture(
        {**sources, "b": lines_source(tmp_path / "b.jsonl", range(100, 110))}, {"a": 1, "b": 1}, 1
    )
    with pytest.raises(CursorMismatch, match="source 'b' has other records"):
        run(grown, 1, 2, 1, state)
    with pytest.raises(CursorMismatch, match="'b' has been renamed 'z'"):
        run(mixture({**sources, "z": sources["b"]}, {"a": 1, "z": 1}), 1, 2, 1, state)
    second, _ = run(grown, 1, 2, 10, state, on_mismatch="next_epoch")
    assert of("a", first + second) == run(mixture(sources, {"a": 1}), 1, 1, 14)[0]
    assert sorted(index for index in second if index >= 100) == list(range(100, 110))


@pytest.mark.parametrize(("bucketed", "batch_size"), [(True, 2), (False, 1)])
def test_every_rank_sees_every_source(sources, bucketed, batch_size):
    stream, _ = run(mixture(sources, {"a": 1, "c": 1}, bucketed=bucketed), 4, batch_size, 16)
    for rank in range(4):
        assert {index // 100 for index in stream[rank * batch_size :: 4 * batch_size]} == {0, 2}


def test_a_cursor_keeps_version_1_until_its_weights_change(sources):
    weights = {"a": 1, "c": 1}
    first, state = run(mixture(sources, weights, order_version=1), 1, 1, 7)
    second, state = run(mixture(sources, weights), 2, 2, 5, state)
    third, state = run(mixture(sources, weights), 1, 1, 9, state)
    assert first + second + third == run(mixture(sources, weights, order_version=1), 1, 1, 36)[0]

    fourth, state = run(mixture(sources, {"a": 2, "c": 2}), 1, 1, 64, state)
    assert state["order"] == "shuffle/1 mixture/2"
    assert [index // 100 for index in fourth] != [0, 2] * 32
    assert of("a", first + second + third + fourth) == run(mixture(sources, {"a": 1}), 1, 1, 50)[0]
