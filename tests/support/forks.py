"""Run as a program, this is a trainer that forks as it takes batches."""

import gc
import itertools
import json
import os
import signal
import subprocess
import sys

import psutil

from batchclient import LoaderError, RemoteLoader
from support.servers import environment
from support.toys import digests, threads_in_a_child

GRPC_SETTING = "GRPC_ENABLE_FORK_SUPPORT"


def holds_in_a_child(claim):
    """The child ends as a program does, freeing what it has inherited."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    signal.alarm(60)
    sys.exit(0 if claim() else 1)


def is_refused(function):
    try:
        function()
    except LoaderError as error:
        return "forked" in str(error) and "spawn" in str(error)
    return False


def train(address):
    def connect():
        return RemoteLoader(address, batch_size=4)

    def drop_the_loader():
        loader.close()
        gc.collect()
        return True

    loader = connect()
    claims = {"works before the first use": holds_in_a_child(lambda: len(next(iter(loader))["index"]) == 4)}
    batches, seen, threads = iter(loader), [], []
    for _ in range(6):
        seen += digests(itertools.islice(batches, 3))
        threads.append(threads_in_a_child())
    (receiver,) = psutil.Process().children()

    def rest_of_a_new_loader():
        with connect() as new:
            return digests(new)[18:]

    claims["the parent's pass goes on"] = holds_in_a_child(lambda: digests(batches) == rest_of_a_new_loader())
    claims["the loader can be dropped"] = holds_in_a_child(drop_the_loader)
    claims["the parent keeps its receiver"] = psutil.Process().children() == [receiver]
    seen += digests(batches)
    loader.close()
    claims["it works after close too"] = holds_in_a_child(lambda: len(next(iter(loader))["index"]) == 4)
    claims["gRPC is untouched"] = "grpc" not in sys.modules and GRPC_SETTING not in os.environ
    return {"claims": claims, "threads": threads, "digests": seen}


def check_forking_trainer(python, address, folder):
    env = {name: value for name, value in environment().items() if name != GRPC_SETTING}
    done = subprocess.run(
        [python, "-m", __name__, address], capture_output=True, text=True, timeout=250, env=env, cwd=folder
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["threads"] == [1] * 6
    assert report["claims"] == dict.fromkeys(report["claims"], True), done.stderr
    with RemoteLoader(address, batch_size=4) as undisturbed:
        assert report["digests"] == digests(undisturbed)


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1])))
