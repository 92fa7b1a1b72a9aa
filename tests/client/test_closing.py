"""A closed loader holds no socket."""

import psutil

from batchclient import RemoteLoader
from support.servers import running_server, wait_until
from support.toys import config_of, numbers


def test_loaders_that_close_with_calls_under_way_leave_no_connection(tmp_path):
    with running_server(config_of(numbers(400)), tmp_path) as server:
        for _ in range(10):
            with RemoteLoader(server.address, batch_size=4, prefetch=8) as loader:
                next(iter(loader))

        def connections():
            return [
                each
                for each in psutil.Process().net_connections()
                if each.raddr and each.raddr.port == server.port
            ]

        wait_until(lambda: not connections(), 20, "the connections to close")
