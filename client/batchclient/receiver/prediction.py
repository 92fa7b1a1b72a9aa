"""The addresses that the trainer expects to need, as the trainer and the receiver each hold them.

Only the trainer can compute them. It numbers them, and sends them somewhat ahead of the receiver's window.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

from batchproto import batch_pb2 as pb

# Each prediction has its own range of numbers, so that the receiver never continues one with another.
_first_numbers = itertools.count(0, 1 << 48)


class Prediction:
    """The trainer's side. Discard it if one of its methods is interrupted."""

    def __init__(self, address: bytes, following: Iterator[pb.Address]) -> None:
        self.current = next(_first_numbers)
        """The number of the address that the trainer is at."""
        self.is_current_taken = False
        self._addresses = deque([address])
        self._following = following

    def advance_to(self, address: bytes) -> bool:
        """Make `address` the current one. Returns False if it was not predicted."""
        while self._addresses and (self.is_current_taken or self._addresses[0] != address):
            self._addresses.popleft()
            self.current += 1
            self.is_current_taken = False
        return bool(self._addresses)

    def extend_to(self, count: int) -> None:
        for address in itertools.islice(self._following, max(0, count - len(self._addresses))):
            self._addresses.append(address.SerializeToString())

    def numbered_from(self, first: int) -> list[tuple[int, bytes]]:
        numbers = range(max(first, self.current), self.current + len(self._addresses))
        return [(number, self._addresses[number - self.current]) for number in numbers]


class PredictedAddresses:
    """The receiver's side."""

    def __init__(self) -> None:
        self._by_number: dict[int, bytes] = {}

    def update(self, current: int, addresses: Iterable[tuple[int, bytes]]) -> None:
        self._by_number.update(addresses)
        for number in list(itertools.takewhile(current.__gt__, self._by_number)):
            del self._by_number[number]

    def starting_at(self, number: int) -> Iterator[pb.Address]:
        """Return an iterator that continues, even after it has run out, once more addresses have arrived."""
        return _Reader(self._by_number, number)


class _Reader(Iterator[pb.Address]):
    def __init__(self, by_number: dict[int, bytes], number: int) -> None:
        self._by_number = by_number
        self._number = number

    def __next__(self) -> pb.Address:
        address = self._by_number.get(self._number)
        if address is None:
            raise StopIteration
        self._number += 1
        return pb.Address.FromString(address)
