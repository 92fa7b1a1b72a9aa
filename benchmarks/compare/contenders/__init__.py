"""One module for each loader, imported only in the environment that has it.

Each has a context manager, `feed(job)`, that starts what the loader needs and gives an endless iterable
of batches. The trainer calls `iter` on it at each turn, so an iterator goes on from where it was.
"""
