"""Decides when a dataset has more bad records than `max_bad_share` allows.

The share among the samples so far is not enough evidence. Bad records come in clusters, such as a damaged
shard or a bucket whose only record fills a whole batch, and a share just under the limit sometimes exceeds it
by chance. So the limit counts as exceeded only if one of these conditions holds too:

- The distinct bad records found so far are already more than that share of the whole dataset.
- The order is shuffled, and the batches have been so bad for so long that chance cannot explain it.
"""

import math

import xxhash

from batchproto import batch_pb2 as pb
from batchproto.rpc import text_bytes

# The share is computed over at least this many samples, so that a few bad records never stop a tiny run.
_MIN_SAMPLES = 500
# This many distinct bad records are enough evidence for any dataset. It limits the memory for counting them.
_MAX_DISTINCT_RECORDS = 1_000_000
# By Chernoff's bound, a dataset within the limit looks this bad with a probability below 1e-9.
_MIN_EVIDENCE = math.log(1e9)


class BadShareLimit:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._distinct: set[bytes] = set()
        self._batches = 0
        self._sum_of_shares = 0.0

    def add(self, bad_names: list[str], samples: int) -> None:
        """Count a batch of `samples` good records, for which these bad records were also read."""
        self._batches += 1
        if bad_names:
            self._sum_of_shares += len(bad_names) / (len(bad_names) + samples)
            if len(self._distinct) < _MAX_DISTINCT_RECORDS:
                self._distinct.update(xxhash.xxh64_digest(text_bytes(name)) for name in bad_names)

    def is_exceeded(self, description: pb.Description, bad_so_far: int, samples_so_far: int) -> bool:
        if bad_so_far <= self.limit * max(samples_so_far, _MIN_SAMPLES):
            return False
        records = sum(source.records for source in description.sources if source.weight or not source.name)
        if len(self._distinct) > self.limit * records:
            return True
        share = self._sum_of_shares / self._batches
        if share <= self.limit:
            return False
        if len(self._distinct) >= _MAX_DISTINCT_RECORDS:
            return True
        # In the block order, neighbouring batches are correlated, so each run counts as one observation.
        observations = min(self._batches, samples_so_far // description.run)
        return description.order.shuffle and observations * _divergence(share, self.limit) > _MIN_EVIDENCE


def _divergence(observed: float, expected: float) -> float:
    """The Kullback-Leibler divergence of two Bernoulli distributions. Both shares are within (0, 1)."""
    return observed * math.log(observed / expected) + (1 - observed) * math.log(
        (1 - observed) / (1 - expected)
    )
