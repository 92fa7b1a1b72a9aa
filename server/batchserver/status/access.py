"""Decides who may read the status port, by the same token and certificates that guard the RPCs."""

import base64
import ssl
from http import HTTPStatus
from typing import Protocol

from batchserver.config.schema import TlsSettings


class Credentials(Protocol):
    """The part of `serving.security.Security` that is needed here. `status` may not import `serving`."""

    @property
    def token(self) -> str | None: ...

    @property
    def is_token_local(self) -> bool: ...

    @property
    def tls(self) -> TlsSettings | None: ...

    def refusal(self, token: str) -> str | None: ...

    def ssl_context(self) -> ssl.SSLContext | None: ...


def refusal_of(
    credentials: Credentials, authorization: str, has_certificate: bool
) -> tuple[HTTPStatus, str] | None:
    if credentials.tls and credentials.tls.client_ca and not has_certificate:
        return HTTPStatus.FORBIDDEN, "the server needs a client certificate signed by its client_ca"
    if credentials.refusal(_token_in(authorization)) is None:
        return None
    advice = "give the server's token as the password, or as a bearer token"
    if credentials.is_token_local:
        advice += (
            ". The server's log names the token's file, which only its user can read. To let others in, "
            "or to keep the token over restarts, start the server with BATCHSERVER_TOKEN"
        )
    else:
        advice += (
            ". Unless the server was given another, it is the file `token` in its BATCHSERVER_CREDENTIALS"
        )
    return HTTPStatus.UNAUTHORIZED, advice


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
