"""Finds out whether a connection failed because the client's and the server's TLS settings differ.

A server that wants TLS, or another client certificate, just closes the connection. So does a tunnel whose
server has not started yet, and there the loader must keep waiting. To tell these apart, this module makes TLS
handshakes of its own. They verify nothing, because nothing is sent over them.
"""

import re
import socket
import ssl

from batchclient.network.discovery import parse_host

_HANDSHAKE_SECONDS = 2
_UNTRUSTED = re.compile(r"CERTIFICATE_VERIFY_FAILED|not in peer certificate|Verification Check failed", re.I)
_CLOSED = re.compile(r"closed|reset|pipe|handshake|alert|end of", re.I)

USE_CREDENTIALS = (
    "set BATCHSERVER_CREDENTIALS to the folder that `batchserver credentials` wrote for the server"
)


def tls_mismatch(address: str, uses_tls: bool, details: str) -> str | None:
    """Return the mismatch and its fix, or None if there is none. `details` is the text of gRPC's error."""
    _, never_connected, reason = details.rpartition("last error: ")
    if _UNTRUSTED.search(reason):
        return (
            f"its certificate is not trusted; {USE_CREDENTIALS}, or check the CA and server_name in `tls` "
            f"({reason})"
        )
    if "WRONG_VERSION_NUMBER" in reason:
        return (
            "it does not use TLS, but this client does; start it with the same BATCHSERVER_CREDENTIALS, or "
            "leave out that variable, BATCHSERVER_TLS_* and `tls` here"
        )
    if not _CLOSED.search(reason):
        return None
    if not uses_tls:
        return None if _handshake_error(address) else f"it requires TLS; {USE_CREDENTIALS}, or pass `tls`"
    if never_connected and _requires_certificate(address):
        return (
            "it does not accept this client's certificate; give one that its client_ca has signed, in `tls` "
            "or in BATCHSERVER_TLS_CERT and BATCHSERVER_TLS_KEY"
        )
    return None


def _requires_certificate(address: str) -> bool:
    # Without a required certificate, a client's handshake fails in TLS 1.2, but still completes in TLS 1.3.
    error = _handshake_error(address, ssl.TLSVersion.TLSv1_2)
    return error is not None and "PROTOCOL_VERSION" not in error and not _handshake_error(address)


def _handshake_error(address: str, newest: ssl.TLSVersion = ssl.TLSVersion.MAXIMUM_SUPPORTED) -> str | None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.maximum_version = newest
    context.set_alpn_protocols(["h2"])
    host = parse_host(address)
    try:
        with socket.create_connection((host.name, host.port), _HANDSHAKE_SECONDS) as connection:
            context.wrap_socket(connection).close()
    except OSError as error:
        return repr(error)
    return None
