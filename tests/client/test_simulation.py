"""The network policy through seeded faults. `python -m benchmarks.simulation SEED` replays a history."""

import pytest

from batchclient.network.policy import attempts
from support.simulation.histories import History

SEEDS_PER_TEST = 50


def violations(seeds):
    return [(seed, violation) for seed in seeds for violation in History(seed).run().violations]


@pytest.mark.parametrize("first", range(0, 300, SEEDS_PER_TEST))
def test_every_batch_comes_with_bounded_stalls_and_waste(first):
    assert violations(range(first, first + SEEDS_PER_TEST)) == []


def test_rare_histories_that_strain_the_budget_and_the_room_for_batches():
    assert violations([2368, 2723, 6210, 6411, 8150, 9252, 9474, 9593]) == []


def test_a_seed_replays():
    outcome = History(7).run()
    assert outcome.faults and outcome.batches
    assert History(7).run() == outcome


@pytest.mark.parametrize(
    ("owner", "name", "broken", "found"),
    [
        (attempts, "reason_to_resend", lambda *arguments: None, "a stall"),
        (attempts.Attempts, "_candidates", lambda *arguments: [], "an error although"),
        (attempts, "reason_to_resend", lambda *arguments: attempts.Purpose.RESCUE, "requests wasted"),
    ],
    ids=["no hedges", "one server's word is final", "all are doubled"],
)
def test_a_broken_policy_is_found_out(monkeypatch, owner, name, broken, found):
    monkeypatch.setattr(owner, name, broken)
    assert any(found in violation for seed in range(300) for _, violation in violations([seed]))
