"""Keeps a server's requests within `server.memory`.

`limits` divides the setting among the workers, refuses batches that can never fit, and decides how much to
reserve for the others. `admission` makes a request wait until its reservation fits. `oversize` runs a request
that exceeds a worker's share alone in the whole server.
"""
