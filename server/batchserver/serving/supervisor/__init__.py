"""The parent process's side of the server.

`main` runs the event loop. It gets snapshots from the `index_keeper` and passes them to the `pool`, which has
one `worker_process` handle for each worker. `LocalLoader` uses the same pool with an event loop of its own.
"""

from batchserver.serving.supervisor.main import Supervisor

__all__ = ["Supervisor"]
