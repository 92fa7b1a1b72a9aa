"""The rules that keep an overloaded fleet from being asked for still more."""

from batchclient.network.fleet import Connection, Endpoint
from batchclient.network.pacing import Pacing
from batchproto import batch_pb2 as pb


def window_after(latency, queue, step):
    pacing = Pacing(None, 1 << 30)
    for _ in range(200):
        pacing.arrived(pb.Header(compute_seconds=0.1, queue_seconds=queue), 1000, latency)
        pacing.taken(step, workers=4, had_to_wait=True)
    return pacing.window


def test_the_window_covers_the_latency_but_does_not_grow_into_a_queue():
    assert 8 <= window_after(latency=0.8, queue=0, step=0.1) <= 16
    assert window_after(latency=0.8, queue=0, step=0) > 4 * 8
    assert window_after(latency=0.8, queue=0.4, step=0) <= 4 * 3


def test_one_batch_in_twenty_may_be_doubled_when_all_are_late():
    pacing, hedges = Pacing(None, 1 << 30), 0
    for _ in range(1000):
        if pacing.may_hedge:
            pacing.hedged()
            hedges += 1
        pacing.arrived(pb.Header(), 1000, 1.0)
    assert 49 <= hedges <= 51


def test_a_worker_that_holds_two_requests_seldom_has_to_refuse_a_third():
    connection, refusals = Connection(Endpoint("a:1", "a"), channel=None), 0
    for _ in range(800):
        while connection.in_flight + 1 <= connection.room:
            connection.in_flight += 1
            if connection.in_flight > 2:
                connection.was_full(0)
                connection.in_flight -= 1
                refusals += 1
        assert connection.in_flight == 2
        connection.in_flight -= 1
        connection.delivered()
    assert 0 < refusals <= 101
