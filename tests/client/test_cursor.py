"""The table of cursor events in docs/reference/guarantees.md, against a model that follows it."""

import copy
import itertools
import json
import pickle
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from batchclient import CursorMismatch
from batchserver import LocalLoader
from support.toys import config_of, indices, lines_source, numbers, visits

BATCH = 3


class CursorTable(RuleBasedStateMachine):
    @initialize(length=st.integers(3, 10), shuffle=st.booleans(), drop_last=st.booleans())
    def start(self, length, shuffle, drop_last):
        options = {"batch_size": BATCH, "shuffle": shuffle, "drop_last": drop_last}
        self.new_loader = lambda: LocalLoader(config_of(numbers(length)), **options)
        self.loader, self.length, self.shuffle = self.new_loader(), length, shuffle
        self.end = length // BATCH * BATCH if drop_last else length
        self.epoch = self.position = 0
        self.loaded, self.kept = None, False
        self.saved, self.iterators = [], []

    def end_started_iterators(self):
        for iterator in self.iterators:
            iterator["ended"] |= iterator["started"]

    @rule(epoch=st.integers(0, 2))
    def set_epoch(self, epoch):
        self.loader.set_epoch(epoch)
        self.end_started_iterators()
        self.kept = self.loaded is not None and self.loaded[0] == epoch
        self.epoch, self.position = self.loaded if self.kept else (epoch, 0)

    @rule()
    def make_iterator(self):
        self.end_started_iterators()
        self.iterators = [*self.iterators[-1:], {"it": iter(self.loader), "started": False, "ended": False}]

    @rule()
    def save(self):
        self.saved.append((json.dumps(self.loader.state_dict()), self.epoch, self.position))

    @precondition(lambda self: self.saved)
    @rule(data=st.data(), afresh=st.booleans())
    def load(self, data, afresh):
        text, self.epoch, self.position = data.draw(st.sampled_from(self.saved))
        if afresh:
            self.loader, self.iterators = self.new_loader(), []
        self.loader.load_state_dict(json.loads(text))
        self.end_started_iterators()
        self.loaded, self.kept = (self.epoch, self.position), False

    @precondition(lambda self: self.iterators)
    @rule(which=st.sampled_from([-1, -1, -1, 0]), times=st.integers(1, 4))
    def advance(self, which, times):
        for _ in range(times):
            iterator = self.iterators[which]
            if not iterator["started"]:
                self.start_pass()
                iterator["started"] = True
            batch = next(iterator["it"], None)
            if iterator["ended"] or self.position == self.length:
                assert batch is None
                iterator["ended"] = True
                continue
            stop = min(self.position + BATCH, self.length)
            assert self.loader.last_batch.epoch == self.epoch
            assert self.loader.last_batch.positions == list(range(self.position, stop))
            self.position, self.loaded = self.length if stop >= self.end else stop, None

    def start_pass(self):
        self.end_started_iterators()
        finished, kept, self.kept = self.position == self.length, self.kept, False
        if finished and kept:
            return
        if not self.shuffle and (finished or self.loaded is None):
            self.position = 0
        elif finished:
            self.epoch, self.position = self.epoch + 1, 0

    @invariant()
    def the_cursor_is_the_models(self):
        state = self.loader.state_dict()
        assert (state["epoch"], state["position"]) == (self.epoch, self.position)


TestCursorTable = CursorTable.TestCase
TestCursorTable.settings = settings(max_examples=150, stateful_step_count=30)


def loader_of(dataset=None, **options):
    return LocalLoader(config_of(dataset or numbers(12)), **{"batch_size": 4, **options})


@pytest.mark.parametrize("saved_after_the_loop", [False, True])
@pytest.mark.parametrize("epochs", [None, [0, 1], [1]])
def test_a_cursor_saved_at_an_epochs_end_loses_no_epoch(saved_after_the_loop, epochs):
    unbroken, resumed = loader_of(), loader_of()
    list(itertools.islice(unbroken, 4 if saved_after_the_loop else 3))
    resumed.load_state_dict(unbroken.state_dict())
    seen = [] if epochs else visits(resumed)
    for epoch in epochs or ():
        resumed.set_epoch(epoch)
        seen += visits(resumed)
    assert seen == visits(unbroken) and len(seen) == 12


def test_a_rank_that_runs_out_early_goes_on_to_the_next_epoch_with_the_others():
    ranks = [loader_of(numbers(10), rank=rank, world_size=2, drop_last=False) for rank in (0, 1)]
    for loader in ranks:
        list(itertools.islice(loader, len(loader)))
        next(iter(loader))
    assert ranks[0].state_dict() == ranks[1].state_dict()
    assert (ranks[1].last_batch.epoch, ranks[1].last_batch.step) == (1, 2)


def test_the_state_stays_small_over_many_epochs():
    loader = loader_of()
    for epoch in range(50):
        loader.set_epoch(epoch)
        list(loader)
    assert len(json.dumps(loader.state_dict())) < 600


def test_other_records_are_named_and_the_override_goes_on_from_the_next_epoch(tmp_path):
    old = loader_of(numbers(source=lines_source(tmp_path / "a.jsonl", range(12))))
    next(iter(old))
    grown = numbers(source=lines_source(tmp_path / "a.jsonl", range(16)))
    loader = loader_of(grown)
    with pytest.raises(CursorMismatch, match=r"other records \(length 12 .* 16 .*next_epoch"):
        loader.load_state_dict(old.state_dict())
    assert loader.state_dict() == loader_of(grown).state_dict()
    loader.load_state_dict(old.state_dict(), on_mismatch="next_epoch")
    assert sorted(indices(loader)) == list(range(16)) and loader.epoch == 1
    loader_of(grown, on_mismatch="next_epoch").load_state_dict(old.state_dict())


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (numbers(12), {"shuffle": False}, "'shuffle/1' and is now 'sequential/1'"),
        (numbers(12, order="block"), {}, "now 'block/1 run=8'"),
        (numbers(12, samples_per_epoch=8), {}, "had 12 samples and now has 8"),
    ],
)
def test_another_order_is_a_mismatch(dataset, options, message):
    with pytest.raises(CursorMismatch, match=message):
        loader_of(dataset, **options).load_state_dict(loader_of().state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "format 2"),
        ({"position": -1}, "position is -1"),
        ({"epoch": "3"}, "epoch is '3'"),
        ({"history": [[1]]}, "damaged"),
        ({"unit": 0}, "damaged"),
    ],
)
def test_a_damaged_cursor_is_refused(change, message):
    with pytest.raises(CursorMismatch, match=message):
        loader_of().load_state_dict({**loader_of().state_dict(), **change})


@pytest.mark.parametrize("state", [{"_num_yielded": 3}, None, "cursor.json"])
def test_another_loaders_state_is_refused(state):
    with pytest.raises(CursorMismatch, match="not a cursor"):
        loader_of().load_state_dict(state)


def test_a_stored_cursor_of_format_1_resumes_at_the_same_samples():
    """The file was written by the first release, and may never be regenerated."""
    stored = json.loads((Path(__file__).parent / "cursor_format_1.json").read_text())
    loader = loader_of(numbers(100), rank=1, world_size=2)
    loader.load_state_dict(stored["cursor"])
    assert [list(visit) for visit in visits(itertools.islice(loader, 2))] == stored["next_visits_of_rank_1"]


def test_a_pickled_loader_keeps_its_place():
    loader = loader_of()
    next(iter(loader))
    assert visits(pickle.loads(pickle.dumps(loader))) == visits(loader)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("steps", [1, 2, 3, 4, 5, 6, 11])
@pytest.mark.parametrize("when", ["after loading", "after set_epoch", "in the pass"])
def test_skipping_past_an_epochs_end_repeats_nothing(when, steps, shuffle):
    def run(skipped):
        loader, seen = LocalLoader(config_of(numbers(12)), batch_size=3, shuffle=shuffle), []
        if when == "after loading":
            loader.load_state_dict(loader.state_dict())
            loader.skip(skipped)
        for epoch in range(4):
            loader.set_epoch(epoch)
            if when == "after set_epoch" and not epoch:
                loader.skip(skipped)
            for batch in loader:
                assert loader.last_batch.epoch == epoch
                seen.append((loader.last_batch.step, visits([batch])))
                if when == "in the pass" and len(seen) == 2:
                    loader.skip(skipped)
        return seen

    whole, first = run(0), 2 if when == "in the pass" else 0
    assert run(steps) == whole[:first] + whole[first + steps :]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_has_its_own_cursor_and_connection(duplicate):
    loader = LocalLoader(config_of(numbers(12)), batch_size=3)
    batches = iter(loader)
    next(batches)
    with duplicate(loader) as other:
        rest = visits(other)
    assert len(rest) == 9
    assert visits(batches) == rest
