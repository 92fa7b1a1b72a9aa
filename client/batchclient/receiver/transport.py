"""`ChildTransport`, which takes batches from a receiver, and replaces a receiver that dies or hangs.

A receiver counts as hung if it sends nothing for `SILENCE_SECONDS` while the trainer waits. Each replacement
logs a warning, counts in the `retries` of `stats()`, and starts its `servers` afresh. `MAX_LOSSES` failures
during the wait for one batch are a `LoaderError`.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from batchclient.errors import LoaderError, TransportFailed
from batchclient.network.policy.agreement import Agreement
from batchclient.network.policy.pacing import MAX_WINDOW
from batchclient.network.settings import NetworkSettings
from batchclient.receiver.link import Link, ReceiverLost
from batchclient.receiver.messages import Start
from batchclient.receiver.prediction import Prediction
from batchclient.receiver.process import ReceiverProcess
from batchclient.tensors.assembly import Arrival, Assembler
from batchproto import batch_pb2 as pb

logger = logging.getLogger("batchclient")

# The trainer gets an error once this many receivers have been lost while it waited for one batch.
MAX_LOSSES = 5
_NO_TOTALS: dict[str, float] = {"retries": 0, "hedges": 0, "server_cpu_seconds": 0}

T = TypeVar("T")


class ChildTransport:
    """Implements `batchclient.transport.Transport`."""

    def __init__(self, process: ReceiverProcess, settings: NetworkSettings, assembler: Assembler) -> None:
        # The receiver's segments may take all of `prefetch_bytes`, so this process keeps no free buffers.
        assembler.limit_memory(0)
        self._process = process
        self._settings = settings
        self._assembler = assembler
        self._link: Link | None = None
        self._prediction: Prediction | None = None
        self._is_closed = False
        self._lost_totals: Counter[str] = Counter()
        """The totals of `stats()` in the receivers that have been replaced."""
        self._last_stats: dict[str, Any] = {"window": 0, **_NO_TOTALS, "servers": {}}

    def describe(self) -> pb.Description:
        return self._with_receiver(Link.describe)

    def take(self, address: pb.Address, following: Iterator[pb.Address]) -> tuple[Arrival, float]:
        wanted = address.SerializeToString()
        prediction, self._prediction = self._prediction, None
        if prediction is None or not prediction.advance_to(wanted):
            prediction = Prediction(wanted, following)
        # The window grows by at most an eighth at each step, so this stays ahead of it.
        window = self._settings.prefetch or min(2 * (self._link.window if self._link else 0) + 8, MAX_WINDOW)
        prediction.extend_to(window + 1)
        self._prediction = prediction
        arrival, latency = self._with_receiver(lambda link: link.take(wanted, prediction))
        return self._assembler.stage(arrival), latency

    def stats(self) -> dict[str, Any]:
        link = self._link
        fresh = link.stats() if link else None
        self._last_stats = fresh or self._last_stats
        stats = self._last_stats | ({} if fresh else _NO_TOTALS | (link.totals if link else {}))
        return stats | {key: stats[key] + lost for key, lost in self._lost_totals.copy().items()}

    def close(self) -> None:
        self._is_closed = True
        self._drop_link()

    def _with_receiver(self, use: Callable[[Link], T]) -> T:
        losses = 0
        while not self._is_closed:
            try:
                if self._link is None:
                    start = Start(self._settings, self._assembler.encodings, not self._assembler.has_device)
                    self._link = Link(self._process, start, self._assembler)
                return use(self._link)
            except ReceiverLost as lost:
                hung = str(lost)
            except LoaderError:
                raise
            except OSError as error:
                raise TransportFailed(f"the loader cannot receive batches: {error}") from error
            # A daemon thread may still be waiting when the interpreter exits.
            self._is_closed |= self._process.was_ended_at_exit
            if not self._is_closed:
                losses += 1
                self._on_lost(hung, is_final=losses == MAX_LOSSES)
        raise LoaderError("the loader was closed")

    def _on_lost(self, hung: str, is_final: bool) -> None:
        link = self._drop_link()
        ended = self._process.stop()
        if link:
            # The next receiver must serve the same data, with any `deny` list that the run has adopted.
            agreement = Agreement(self._settings.agreement.request, link.description)
            self._settings = replace(self._settings, agreement=agreement)
            self._lost_totals.update(link.totals)
        self._lost_totals["retries"] += 1
        what = f"the loader's receiving process {hung or ended}"
        if is_final:
            raise TransportFailed(
                f"{what}, and has now failed {MAX_LOSSES} times without delivering a batch. Look for its "
                "messages on stderr, and if memory is short, lower `prefetch_bytes`"
            )
        logger.warning("%s; starting another, which fetches its batches again", what)

    def _drop_link(self) -> Link | None:
        link, self._link = self._link, None
        if link:
            link.close()
        return link
