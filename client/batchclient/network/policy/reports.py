"""Descriptions of the servers' state, for error messages, the log and `loader.stats()`."""

from typing import Any

from batchclient.network.policy.fleet import Fleet
from batchclient.network.policy.state import Server

_MAX_LISTED = 12


def fleet_report(now: float, fleet: Fleet) -> str:
    lines = [f"{target}: {lookup.failure}" for target, lookup in fleet.lookups.items() if lookup.failure]
    # The list is cut short in a large fleet, so servers with failures or connections come first.
    servers = sorted(fleet.servers.values(), key=lambda s: (not s.last_failure, not s.connections, s.address))
    for server in servers[:_MAX_LISTED]:
        lines.append(f"{server.label}: {_server_state(now, server)}")
        lines.extend(server.crashes)
    if len(servers) > _MAX_LISTED:
        lines.append(f"and {len(servers) - _MAX_LISTED} more servers")
    return "; ".join(lines) or "its name is still being looked up"


def refusals_report(fleet: Fleet) -> str:
    refusing = [server for server in fleet.servers.values() if server.refuses_handshakes]
    return "; ".join(f"{server.label}: {server.last_failure}" for server in refusing[:_MAX_LISTED])


def server_stats(now: float, fleet: Fleet) -> dict[str, Any]:
    """Any thread may call this, so it iterates over copies of the policy's collections."""
    return {
        server.address: {
            "connections": sum(connection.is_usable(now) for connection in list(server.connections)),
            "batches": server.batches,
            "last_failure": server.last_failure or None,
        }
        for server in list(fleet.servers.values())
    }


def _server_state(now: float, server: Server) -> str:
    usable = [connection for connection in server.connections if connection.is_usable(now)]
    if received := sum(attempt.received_bytes for connection in usable for attempt in connection.attempts):
        return f"batches are on their way, {received / 1e6:,.0f} MB so far"
    if usable:
        if server.last_failure:
            return f"connected, last failure: {server.last_failure}"
        return "connected"
    if any(c.worker is not None and c.is_silent(now) for c in server.connections):
        return "it has gone silent"
    if progress := server.starting:
        if progress.total:
            return f"{progress.task}, {progress.done:,} of {progress.total:,} parts"
        return progress.task
    if server.last_failure:
        return server.last_failure
    return "it does not answer" if server.connections else "not connected"
