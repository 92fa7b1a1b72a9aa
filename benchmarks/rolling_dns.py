"""Three servers behind a DNS name, replaced one by one under a trainer: `python -m benchmarks.rolling_dns`.

Each server has a network namespace of its own, and dnsmasq answers for the name. All of it happens inside one
more namespace, so nothing on this machine changes or is reached. Needs root, `ip`, `unshare` and `dnsmasq`.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice, takewhile
from pathlib import Path

from batchclient import RemoteLoader
from tests.support.servers import Server, wait_until
from tests.support.toys import config_of, digests, numbers

NAME = "pool.test"
PORT = 50051
CONFIG = config_of(numbers(10**6, payload=100_000))


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


class Cluster:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder = folder
        self._stack = stack
        self.servers: dict[str, Server] = {}
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        (folder / "hosts").touch()
        run(f"mount --bind {folder}/resolv.conf /etc/resolv.conf")
        run("mount -t tmpfs none /run")
        run("ip link set lo up")
        options = "--no-daemon --no-resolv --no-hosts --conf-file=/dev/null --local=/test/ --bind-interfaces"
        self._dns = subprocess.Popen(
            ["dnsmasq", *options.split(), "--listen-address=127.0.0.1", f"--addn-hosts={folder}/hosts"],
            stderr=subprocess.DEVNULL,
        )
        stack.callback(self._dns.kill)

    def add(self, number: int) -> Server:
        node = f"node{number}"
        host = f"10.77.{number}.2"
        run(f"ip netns add {node}")
        run(f"ip link add {node} type veth peer name eth0 netns {node}")
        run(f"ip address add 10.77.{number}.1/24 dev {node}")
        run(f"ip link set {node} up")
        run(f"ip -netns {node} address add {host}/24 dev eth0")
        run(f"ip -netns {node} link set eth0 up")
        arguments = ["--host", host, "--insecure"]
        prefix = ["ip", "netns", "exec", node]
        server = Server(CONFIG, self._folder, port=PORT, arguments=arguments, prefix=prefix)
        self._stack.callback(server.kill)
        self.servers[host] = server.wait_until_ready()
        self._publish()
        return server

    def remove(self, number: int) -> None:
        """As when a node loses power: the link goes first, so no connection is closed."""
        run(f"ip link delete node{number}")
        self.servers.pop(f"10.77.{number}.2").kill()
        self._publish()

    def _publish(self) -> None:
        (self._folder / "hosts").write_text("".join(f"{host} {NAME}\n" for host in self.servers))
        self._dns.send_signal(signal.SIGHUP)


def replace_all(cluster: Cluster) -> None:
    for number in range(3):
        cluster.add(number)
    is_over = threading.Event()
    seen: list[str] = []
    delays = []
    loader = RemoteLoader(f"{NAME}:{PORT}", batch_size=4, endless=True, insecure=True)
    with loader, ThreadPoolExecutor(1) as pool:

        def train() -> None:
            for batch in takewhile(lambda _: not is_over.is_set(), loader):
                seen.extend(digests([batch]))
                time.sleep(0.05)

        training = pool.submit(train)
        try:
            wait_until(lambda: seen, what="the first batch")
            for number in range(3):
                cluster.remove(number)
                address = cluster.add(number + 3).address
                listed_at = time.monotonic()
                wait_until(lambda a=address: loader.stats()["servers"].get(a, {}).get("batches"))
                delays.append(time.monotonic() - listed_at)
        finally:
            is_over.set()
        training.result()
    with RemoteLoader(address, batch_size=4, endless=True, insecure=True) as undisturbed:
        assert seen == digests(islice(undisturbed, len(seen)))
    print(f"{len(seen)} batches equal the undisturbed ones; a new server had work within {max(delays):.1f} s")


def main() -> None:
    if sys.argv[1:] != ["--inside"]:
        command = ["unshare", "--net", "--mount", sys.executable, "-m", "benchmarks.rolling_dns", "--inside"]
        os.execvp(command[0], command)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="batchserver-dns-") as folder, ExitStack() as stack:
        replace_all(Cluster(Path(folder), stack))


if __name__ == "__main__":
    main()
