"""Reading a server's status port."""

import http.client
import re
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from support.servers import wait_until

_local_tokens = {}


class Answer(NamedTuple):
    status: int
    text: str
    headers: http.client.HTTPMessage


def status_password(server):
    """The local token, from the file that the log names."""
    named = re.search(r"the password in (\S+)\)", server.log)
    return named and Path(named[1]).read_text().strip()


def status_port(server):
    logged = wait_until(lambda: re.search(r"status page at \S+:(\d+)/", server.log), what="the status port")
    _local_tokens[int(logged[1])] = status_password(server)
    return int(logged[1])


def get(port, path, token=None, tls=None, host="127.0.0.1", **headers):
    """`tls` is an `ssl.SSLContext`. `token` defaults to the local one, if `status_port` has seen it."""
    token = _local_tokens.get(port) if token is None else token
    kind = http.client.HTTPSConnection if tls else http.client.HTTPConnection
    connection = kind(host, port, timeout=30, **{"context": tls} if tls else {})
    try:
        connection.request(
            "GET", path, headers=headers | ({"Authorization": f"Bearer {token}"} if token else {})
        )
        response = connection.getresponse()
        return Answer(response.status, response.read().decode(), response.headers)
    finally:
        connection.close()


def metrics(port, **options):
    """By name without `batchserver_`, and then the labels' values: `found["samples_total", "train"]`."""
    found = {}
    for family in text_string_to_metric_families(get(port, "/metrics", **options).text):
        for sample in family.samples:
            name = sample.name.removeprefix("batchserver_")
            found[(name, *sample.labels.values()) if sample.labels else name] = sample.value
    return found
