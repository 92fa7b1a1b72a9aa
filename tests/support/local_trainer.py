"""A rank with workers of its own. It is a script without a guard, so never import it.

It writes what it has seen into the folder that it is given, and then waits to be killed.
"""

import gc
import itertools
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import psutil

from batchclient import LoaderError
from batchserver import LocalLoader, Pipeline
from support.forks import holds_in_a_child, is_refused
from support.servers import wait_until
from support.toys import config_of, digests

folder = Path(sys.argv[1])
rank = os.environ["RANK"]
os.environ["OMP_NUM_THREADS"] = "8"
seen = {}


class InTheScript(Pipeline):
    def length(self):
        return 8


def interrupt_the_start():
    wait_until(lambda: psutil.Process().children())
    # The system may hand a signal to any thread.
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)


def drop_the_loader():
    loader.close()
    gc.collect()
    return True


if rank == "0":
    try:
        len(LocalLoader(config_of({"pipeline": {"type": "__main__:InTheScript"}}), batch_size=1, workers=1))
    except LoaderError as error:
        seen["error"] = str(error)

loader = LocalLoader(folder / "config.yaml", batch_size=4, workers=1)
try:
    threading.Thread(target=interrupt_the_start).start()
    len(loader)
except KeyboardInterrupt:
    # The test holds the workers' start back until it sees this.
    (folder / f"interrupted-{rank}").touch()
batches = iter(loader)
seen["digests"] = digests(itertools.islice(batches, 2))
(worker,) = psutil.Process().children()
seen["forks"] = [
    holds_in_a_child(lambda: is_refused(lambda: next(batches))),
    holds_in_a_child(drop_the_loader),
]
seen["digests"] += digests(batches)
seen["cursor"] = loader.state_dict()
seen["environment"] = {name: worker.environ().get(name) for name in ("RANK", "OMP_NUM_THREADS")}
seen["pids"] = [os.getpid(), worker.pid]
seen["has_own_session"] = os.getsid(worker.pid) == worker.pid
# A fork that outlives the rank must not keep its worker alive.
if (fork := os.fork()) == 0:
    time.sleep(100)
    os._exit(0)
seen["fork"] = fork
(folder / f"{rank}.part").write_text(json.dumps(seen))
(folder / f"{rank}.part").rename(folder / f"{rank}.json")
time.sleep(200)
