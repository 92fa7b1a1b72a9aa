"""The batches that the trainer will want next, in its order."""

import itertools
from collections import deque
from collections.abc import Iterator

from batchclient.network.policy.messages import Ready
from batchclient.network.policy.requests import Request
from batchproto import batch_pb2 as pb


class Window:
    def __init__(self) -> None:
        self.requests: deque[Request] = deque()
        self.announced = 0
        """How many, from the first on, the driver has been told are ready."""
        self.held_bytes = 0
        """Of the batches that have arrived."""
        self.next_sequence = 0
        """That of the batch which the trainer takes next."""
        self._following: Iterator[pb.Address] = iter(())
        self._sequence = itertools.count()

    def start_at(self, address: pb.Address, following: Iterator[pb.Address]) -> None:
        self._following = itertools.chain([address], following)
        self.fill(1)

    def fill(self, size: int) -> None:
        for address in itertools.islice(self._following, max(0, size - len(self.requests))):
            self.requests.append(Request(address, next(self._sequence)))

    def pop(self) -> Request:
        request = self.requests.popleft()
        self.announced = max(0, self.announced - 1)
        self.held_bytes -= request.memory_bytes
        self.next_sequence = request.sequence + 1
        # Requests and attempts refer to each other, and the batch must not wait for the garbage collector.
        request.ready = None
        return request

    def clear(self) -> None:
        while self.requests:
            self.pop()

    def renew(self, position: int) -> None:
        """Forget all that has happened to one request."""
        old = self.requests[position]
        self.held_bytes -= old.memory_bytes
        old.ready = None
        self.requests[position] = Request(old.address, old.sequence)

    def newly_ready(self) -> Iterator[Ready]:
        while self.announced < len(self.requests) and (ready := self.requests[self.announced].ready):
            self.announced += 1
            yield ready
