"""The arithmetic of a run. It needs no torch and does no I/O, so loaders, commands and the status page share
it.

A batch's address follows from three values and the rank. A `Stream` says what is read, a `Layout` says how an
epoch is cut into steps, and a `Place` says how far the run has come. A "position" is an index into an epoch's
order of samples.

    schedule     `Layout` and `Place`: which positions each step has, and where an epoch ends
    streams      `Stream`: the seed, the order and the records
    mixing       how the sources of a mixture take turns
    addresses    computes a batch's address from a server's description and a step
    history      records the steps that a run has taken, so that any of them can be replayed
    settings     the settings that a cursor keeps, and how they differ from a server's
    checkpoint   the format of a saved cursor
    resuming     fits a saved cursor to the dataset that the servers have now
"""
