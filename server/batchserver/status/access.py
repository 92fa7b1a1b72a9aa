"""The RPCs' trust rule, in HTTP's terms."""

import base64
import ipaddress
import ssl
from http import HTTPStatus
from typing import Protocol
from urllib.parse import urlsplit

from batchserver.config.schema import ServerSettings


class Credentials(Protocol):
    """The secrets that guard the RPCs."""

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
        # Any web site can point a name of its own at 127.0.0.1, and then read the page as its own.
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
    """A browser asks for a user and a password; the user is ignored. Tokens stay out of URLs and cookies."""
    scheme, _, value = authorization.strip().partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).decode().partition(":")[2].strip()
        except ValueError:
            return ""
    return value.strip() if scheme.lower() == "bearer" else ""
