"""Several ranks' loaders in one process, for tests of an order."""

from batchserver import LocalLoader
from support.toys import config_of, visits


def ranks_of(dataset, world_size, batch_size, state=None, **options):
    loaders = [
        LocalLoader(config_of(dataset), batch_size=batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return loaders


def take(loaders, steps):
    """Return the visits of the next steps in the order of their positions, across epochs."""
    taken = []
    while steps:
        for batches in zip(*loaders, strict=True):
            taken += visits(batches)
            if not (steps := steps - 1):
                break
    return taken


def assert_resumes(dataset, before, after, positions, stop):
    """`before` and `after` are a world size and a batch size. The run stops after `stop` positions."""
    expected = take(ranks_of(dataset, *before), positions // (before[0] * before[1]))
    first = ranks_of(dataset, *before)
    got = take(first, stop // (before[0] * before[1]))
    got += take(ranks_of(dataset, *after, first[0].state_dict()), (positions - stop) // (after[0] * after[1]))
    assert got == expected
