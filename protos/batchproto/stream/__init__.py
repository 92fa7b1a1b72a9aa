"""The arithmetic of a run. No torch and no I/O, so that client, commands and status page can all use it.

schedule     which positions each step has, and where an epoch ends
streams      what is being read: the seed, the order and the records
mixing       how the sources of a mixture take turns
addresses    from a server's description and a step to the address of a batch
history      the steps that a run has taken, and finding one of them again
settings     the settings that a cursor keeps, and how they differ from a server's
checkpoint   the saved cursor
resuming     fitting a saved cursor to the dataset that the servers have now
"""
