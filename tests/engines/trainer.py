"""A trainer for the checks, which prints a digest of each batch. It needs only batchserver and torch.

    trainer.py SERVERS STEPS     takes STEPS batches
    trainer.py SERVERS FILE      takes five batches a second until FILE exists

It prints `records N`, then `step NUMBER DIGEST` for each batch. If SERVERS ends in .yaml, a `LocalLoader`
builds the batches from that config, which gives the digests of a run that nothing can disturb.
"""

import hashlib
import os
import sys
import time

import torch

from batchclient import RemoteLoader


def digest(batch: dict) -> str:
    total = hashlib.sha256()
    for name, value in sorted(batch.items()):
        total.update(name.encode())
        total.update(value.numpy().tobytes() if isinstance(value, torch.Tensor) else repr(value).encode())
    return total.hexdigest()[:16]


def main(servers: str, end: str) -> None:
    options = {"batch_size": 4, "seed": 7, "endless": True, "rank": 0, "world_size": 1}
    if servers.endswith(".yaml"):
        from batchserver import LocalLoader

        loader = LocalLoader(servers, **options)
    else:
        # With little prefetched, a few more steps show that a server still answers.
        loader = RemoteLoader(servers, prefetch=4, timeout=600, **options)
    with loader:
        print("records", loader.num_samples, flush=True)
        for step, batch in enumerate(loader, 1):
            print("step", step, digest(batch), flush=True)
            if str(step) == end or os.path.exists(end):
                return
            time.sleep(0 if end.isdigit() else 0.2)


if __name__ == "__main__":
    main(*sys.argv[1:])
