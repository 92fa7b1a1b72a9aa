"""Decides who may read the status port, by the same token and certificates that guard the RPCs."""

import base64
import ipaddress
import ssl
from http import HTTPStatus
from typing import Protocol
from urllib.parse import urlsplit

from batchserver.config.schema import ServerSettings


class Credentials(Protocol):
    """The part of `serving.security.Security` that is needed here. `status` may not import `serving`."""

    @property
    def token(self) -> str | None: ...

    def accepts(self, token: str) -> bool: ...

    def ssl_context(self) -> ssl.SSLContext | None: ...


class Access:
    def __init__(self, credentials: Credentials, settings: ServerSettings) -> None:
        self._credentials = credentials
        self._own_name = settings.host.lower()
        self._needs_certificate = bool(settings.tls and settings.tls.client_ca)
        self._trusts_loopback = not (credentials.token or settings.tls or settings.insecure)

    def refusal(self, host: str, authorization: str, has_certificate: bool) -> tuple[HTTPStatus, str] | None:
        if self._needs_certificate and not has_certificate:
            return HTTPStatus.FORBIDDEN, "the server needs a client certificate signed by its client_ca"
        if not self._credentials.accepts(_token_in(authorization)):
            return HTTPStatus.UNAUTHORIZED, "give the server's token as the password, or as a bearer token"
        # This prevents DNS rebinding, where a web site points its own name at 127.0.0.1 to read the page.
        if self._trusts_loopback and not self._is_local_name(host):
            return (
                HTTPStatus.MISDIRECTED_REQUEST,
                "use localhost or an IP address, or give the server a token",
            )
        return None

    def _is_local_name(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in ("localhost", self._own_name) or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


def _token_in(authorization: str) -> str:
    """Return a bearer token, or the password of basic authentication, whose user name is ignored.

    Browsers use basic authentication, which keeps the token out of URLs and cookies.
    """
    scheme, _, value = authorization.strip().partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).decode().partition(":")[2].strip()
        except ValueError:
            return ""
    return value.strip() if scheme.lower() == "bearer" else ""
