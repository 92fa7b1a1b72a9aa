"""What the network policy achieves in particular fleets. They are simulated, so the clock plays no part."""

import random

import pytest

from batchclient import LoaderError, LoaderTimeout
from batchclient.network.policy.agreement import Agreement
from batchproto import batch_pb2 as pb
from support.simulation.ranks import Barrier, Rank
from support.simulation.servers import FAULTS, Data, Server, Socket
from support.simulation.world import Link, World


@pytest.fixture
def world():
    return World(seed=0)


def servers(world, *seconds, data=None, **options):
    data = data or Data()
    return [Server(world, data, compute_seconds=each, **options) for each in seconds]


def growth(world, seconds, count):
    before = count()
    world.run_until(world.now + seconds)
    return count() - before


def rate(world, ranks, warm_up=10, seconds=20):
    world.run_until(world.now + warm_up)
    return growth(world, seconds, lambda: sum(rank.steps for rank in ranks)) / seconds


def batches_from(rank, server):
    return rank.policy.fleet.servers[server.address].batches


@pytest.mark.parametrize("slowdown", [4, 10, 100])
def test_a_slow_server_adds_its_share(world, slowdown):
    servers(world, 0.2, 0.2, 0.2 * slowdown)
    assert rate(world, [Rank(world)], warm_up=20, seconds=40) > 0.95 * (10 + 5 / slowdown)


def test_a_worker_that_was_suspended_with_the_trainer_keeps_its_share(world):
    first, _ = servers(world, 0.2, 0.2)
    rank = Rank(world)
    world.run_until(10)
    # The worker's clock counts ten minutes of suspension, and the trainer's leaves them out.
    first.workers[0].computing.header.compute_seconds += 600
    assert rate(world, [rank], warm_up=1, seconds=10) > 0.95 * 10


def test_slow_first_batches_do_not_multiply_the_requests_in_flight(world):
    fleet = servers(world, 2, 2)
    rank = Rank(world)
    world.run_until(1)
    for server in fleet:
        server.compute_seconds = 0.1
    world.run_until(6)
    assert 40 < rank.steps < 128 and rank.policy.pacing.concurrency <= 12


@pytest.mark.parametrize("fault", FAULTS)
def test_one_good_server_of_five_is_enough_and_the_others_are_taken_back(world, fault):
    good, *others = servers(world, *[0.2] * 5)
    rank = Rank(world, step_seconds=0.3)
    world.run_until(3)
    for server in others:
        server.set_fault(fault)
    world.run_until(15)
    assert growth(world, 60, lambda: rank.policy.attempts.retries) < 0.1 * 60 / 0.3
    assert rank.error is None and rank.steps > 0.9 * 75 / 0.3

    rank.step_seconds = 0
    for server in others:
        server.set_fault(None)
    assert rate(world, [rank], warm_up=35, seconds=5) > 4.5 * good.batches_per_second


@pytest.mark.parametrize("fault", ["dead", "frozen", "refusing", "unavailable"])
def test_the_last_good_server_of_two_hundred_is_found(world, fault):
    *others, _ = servers(world, *[0.2] * 200)
    rank = Rank(world, step_seconds=0.5)
    world.run_until(3)
    for server in others:
        server.set_fault(fault)
    assert rate(world, [rank], warm_up=17, seconds=5) > 1.5


def test_a_server_gets_work_soon_after_another_job_has_left_it(world):
    (busy,) = servers(world, 0.1)
    other_job = [Rank(world) for _ in range(10)]
    world.run_until(5)
    servers(world, 0.1)
    rank = Rank(world, step_seconds=0.2)
    for other in other_job:
        other.listed = [busy.address]
    world.run_until(15)
    for other in other_job:
        other.step_seconds = 1000
    rank.step_seconds = 0
    world.run_until(25)
    assert growth(world, 3, lambda: batches_from(rank, busy)) > 20


@pytest.mark.parametrize(("ranks", "bytes_per_second"), [(1, 3e6), (8, 25e6)])
def test_a_thin_link_carries_each_batch_once(world, ranks, bytes_per_second):
    link = Link(bytes_per_second)
    servers(world, 0.1, 0.1, 0.1, workers=2, data=Data(batch_bytes=16 << 20))
    trainers = [Rank(world, link=link) for _ in range(ranks)]
    world.run_until(300)
    delivered = sum(rank.delivered for rank in trainers)
    assert not any(rank.error for rank in trainers)
    assert delivered > 0.8 * 300 * bytes_per_second / (16 << 20)
    assert sum(rank.wasted for rank in trainers) < 0.05 * delivered


def test_batches_cross_a_link_on_which_one_chunk_takes_seconds(world):
    bytes_per_second = 300_000
    servers(world, 0.1, 0.1, workers=2, data=Data(batch_bytes=4 << 20))
    rank = Rank(world, link=Link(bytes_per_second), timeout=300)
    world.run_until(1500)
    assert rank.error is None
    assert rank.delivered > 0.6 * 1500 * bytes_per_second / (4 << 20)


def test_the_window_covers_a_slow_record_in_fifty(world):
    rng = random.Random(0)
    slow = {step: 2 * sum(rng.random() < 0.02 for _ in range(8)) for step in range(3000)}
    servers(world, 0.08, 0.08, workers=4, data=Data(slow_batches=slow))
    rank = Rank(world, step_seconds=0.1)
    world.run_until(20)
    assert growth(world, 200, lambda: rank.waited) < 0.03 * 200


@pytest.mark.parametrize("options", [{"read_seconds": 0.8}, {"link": Link(delay=0.3)}], ids=["reads", "far"])
def test_latency_is_covered(world, options):
    servers(world, 0.2, workers=4, **options)
    assert rate(world, [Rank(world)], warm_up=20, seconds=10) > 0.95 * 20


def test_a_slow_trainer_has_a_small_window_and_few_connections(world):
    servers(world, *[0.1] * 50, workers=8)
    rank = Rank(world, step_seconds=0.5)
    world.run_until(60)
    assert rank.policy.pacing.window <= 4
    assert len(rank.policy.fleet.connections) == 3


def test_ranks_in_step_keep_a_fleet_busy(world):
    servers(world, 0.4, 0.4, workers=8)
    barrier = Barrier(world, 8)
    assert rate(world, [Rank(world, barrier=barrier) for _ in range(8)], seconds=30) > 0.94 * 16 / 0.4


def test_an_overloaded_fleet_is_shared_evenly_and_not_asked_for_more(world):
    servers(world, 0.1, workers=2, room=8)
    ranks = [Rank(world) for _ in range(32)]
    assert rate(world, ranks, seconds=40) > 0.97 * 20
    steps = [rank.steps for rank in ranks]
    assert min(steps) > max(steps) / 2
    assert sum(rank.wasted for rank in ranks) < 0.15 * sum(steps)
    assert sum(rank.sent for rank in ranks) < 1.5 * sum(steps)


def test_an_error_is_final_once_every_server_has_given_it(world):
    fleet = servers(world, *[0.1] * 30, data=Data(bad_offset=5))
    rank = Rank(world)
    world.run_until(10)
    assert rank.steps == 5 and type(rank.error) is LoaderError
    assert "record 7 is bad" in str(rank.error)
    assert all(rank.policy.fleet.servers[server.address].last_failure for server in fleet)


def test_a_refusal_is_not_final_while_another_server_restarts(world):
    refusing, restarting = servers(world, 0.1, 0.1)
    rank = Rank(world)
    world.run_until(3)
    refusing.set_fault("refusing")
    restarting.set_fault("dead")
    world.at(100, restarting.set_fault, None)
    assert rate(world, [rank], warm_up=105) > 9


@pytest.mark.parametrize("seed", range(5))
def test_servers_that_lose_their_data_in_turn_are_no_error(seed):
    world = World(seed)
    first, second = servers(world, 0.1, 0.1)
    rank = Rank(world)
    world.at(3, first.set_fault, "refusing")
    world.at(3, second.set_fault, "starting")
    world.at(10, first.set_fault, None)
    world.at(10, second.set_fault, "refusing")
    assert rate(world, [rank], warm_up=15, seconds=5) > 9


def test_a_start_that_never_advances_times_out(world):
    (server,) = servers(world, 0.1)
    server.set_fault("starting")
    rank = Rank(world, timeout=10)
    world.run_until(9)
    assert rank.error is None
    world.run_until(12)
    assert isinstance(rank.error, LoaderTimeout) and "indexing" in str(rank.error)


def test_a_server_that_crashes_in_every_start_times_out(world):
    (server,) = servers(world, 0.1)
    for second in range(0, 40, 6):
        world.at(second, server.set_fault, "starting")
        world.at(second + 5, server.set_fault, "dead")
    rank = Rank(world, timeout=20)
    world.run_until(25)
    assert isinstance(rank.error, LoaderTimeout)


def test_a_worker_that_is_out_of_reach_is_not_dialled_in_a_loop(world):
    (server,) = servers(world, 0.1, workers=2)
    dials = []
    server.connect = lambda rank: dials.append(rank) or Socket(rank, server.workers[0])
    Rank(world)
    world.run_until(20)
    assert len(dials) < 50


def test_suspect_servers_are_tried_when_the_trusted_one_stays_full(world):
    trusted, *others = servers(world, *[0.1] * 4)
    rank = Rank(world, timeout=20)
    for server in others:
        world.at(3, server.set_fault, "unavailable")
        world.at(18, server.set_fault, None)
    world.at(18, trusted.set_fault, "full")
    assert rate(world, [rank], warm_up=45) > 9


@pytest.mark.parametrize(("old_length", "is_adopted"), [(3, False), (1, True)])
def test_only_a_longer_deny_list_is_taken_up(old_length, is_adopted):
    old = pb.Description(signature="old", identity_json='{"deny": "a"}', denied=old_length)
    new = pb.Description(signature="new", identity_json='{"deny": "b"}', denied=2)
    agreement = Agreement(pb.DescribeRequest(), known=old)
    assert agreement.adopt_longer_deny(new) == is_adopted
    assert bool(agreement.objection(new)) != is_adopted


def test_a_start_that_advances_is_waited_for(world):
    (server,) = servers(world, 0.1)
    server.set_fault("starting")
    rank = Rank(world, timeout=10)
    for second in range(5, 100, 5):
        world.at(second, setattr, server, "activity", second)
    world.at(100, server.set_fault, None)
    world.run_until(103)
    assert rank.error is None and rank.steps


@pytest.mark.parametrize("is_mended", [True, False])
def test_servers_that_disagree_on_their_data_at_the_start_are_waited_for(world, is_mended):
    ours, other = servers(world, 0.1, 0.1)
    other.set_fault("foreign")
    rank = Rank(world, timeout=30)
    if is_mended:
        world.at(20, other.set_fault, None)
    world.run_until(19)
    assert rank.error is None and not rank.sent
    world.run_until(32)
    if is_mended:
        assert rank.error is None and rank.steps
    else:
        assert ours.address in str(rank.error) and other.address in str(rank.error)
