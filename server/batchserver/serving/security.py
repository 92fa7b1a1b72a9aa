"""Decides who may connect: the token, the certificates, and the checks for listening beyond loopback."""

import hmac
import os
import secrets
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from batchproto.tokens import CERT_FILE, KEY_FILE, credentials_file, read_token
from batchserver.config.schema import Config, ServerSettings, TlsSettings
from batchserver.core.errors import ConfigError
from batchserver.serving.ports import is_loopback

_MAKE_CREDENTIALS = (
    "run `batchserver credentials DIR`, and set BATCHSERVER_CREDENTIALS=DIR for servers and trainers"
)


@dataclass(frozen=True)
class Security:
    """The supervisor reads the secrets once, so a replaced worker has the same ones as the others."""

    token: str | None = field(default=None, repr=False)
    is_token_local: bool = False
    """Whether the server has made the token itself, for its own user. See `batchproto.tokens`."""
    tls: TlsSettings | None = None
    pem: dict[str, bytes] = field(default_factory=dict, repr=False)
    """The contents of the files that `tls` names, by key."""

    @classmethod
    def checked(cls, settings: ServerSettings, address: str) -> "Security":
        """Read the secrets. Raises if listening on `address` would expose the data or the token."""
        configured = settings.token.get_secret_value() if settings.token else None
        try:
            tls = settings.tls or _tls_from_environment()
        except ValueError as error:
            raise ConfigError(str(error)) from None
        try:
            token = read_token(configured, settings.token_file)
        except ValueError as error:
            raise ConfigError(f"server.token: {error}") from None
        # gRPC does not say what is wrong with a certificate, so Python's `ssl` loads it first.
        cls(tls=tls).ssl_context()
        pem = {key: _path(path).read_bytes() for key, path in tls or () if path}
        if settings.insecure:
            return cls(token, False, tls, pem)
        admits_anyone = not (token or "client_ca" in pem)
        if not is_loopback(address) and (admits_anyone or not tls):
            raise ConfigError(_exposure(settings.host, admits_anyone, has_tls=bool(tls)))
        return cls(secrets.token_hex(32) if admits_anyone else token, admits_anyone, tls, pem)

    def refusal(self, token: str) -> str | None:
        """Return why a client with this token is refused, and the fix, or None if it is accepted."""
        if self.token is None or hmac.compare_digest(token.encode(errors="replace"), self.token.encode()):
            return None
        problem = "the token is wrong" if token else "the server needs a token"
        if self.is_token_local:
            return (
                f"{problem}. It serves only the user who started it, whose loaders find its token if they "
                "are given no other. For another user, through a tunnel or into a container, set the same "
                "BATCHSERVER_TOKEN for the server and the client"
            )
        return (
            f"{problem}; give the client the same BATCHSERVER_CREDENTIALS or BATCHSERVER_TOKEN as the server"
        )

    def ssl_context(self) -> ssl.SSLContext | None:
        if self.tls is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        files = f"cert {self.tls.cert} with key {self.tls.key}"
        try:
            context.load_cert_chain(_path(self.tls.cert), _path(self.tls.key), password=b"")
            if self.tls.client_ca:
                files = f"client_ca {self.tls.client_ca}"
                context.load_verify_locations(_path(self.tls.client_ca))
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            reason = getattr(error, "reason", None) or error.strerror
            raise ConfigError(
                f"server.tls: cannot load {files} ({reason}); give PEM files, with a matching plain key"
            ) from None
        return context

    def grpc_credentials(self) -> grpc.ServerCredentials | None:
        if self.tls is None:
            return None
        pair = (self.pem["key"], self.pem["cert"])
        authority = self.pem.get("client_ca")
        return grpc.ssl_server_credentials([pair], authority, require_client_auth=authority is not None)


def _tls_from_environment() -> TlsSettings | None:
    cert, key = credentials_file(CERT_FILE), credentials_file(KEY_FILE)
    return TlsSettings(cert=cert, key=key) if cert and key else None


def _exposure(host: str, admits_anyone: bool, has_tls: bool) -> str:
    if admits_anyone:
        problem = "anyone on the network could read the data"
    else:
        problem = "the token and the data would cross the network in the clear"
    fix = "set BATCHSERVER_TOKEN or server.tls.client_ca" if has_tls else _MAKE_CREDENTIALS
    return f"on {host}, {problem}; {fix}, or pass --insecure on a network that you trust"


def check_generated_images(config: Config, address: str) -> None:
    """Refuse to serve generated sample images beyond loopback, unless the config allows it.

    Otherwise, servers that lack an environment variable would feed them to a job in place of the real data.
    """
    if is_loopback(address) or config.server.generated_images:
        return
    for dataset in config.datasets.values():
        if any(configured.source.notice() for configured in dataset.sources):
            raise ConfigError(
                f"datasets.{dataset.name}.source.root is empty; set IMAGENET_ROOT (or `root`) to the data. "
                f"To serve generated sample images beyond loopback, set `server.generated_images=true`"
            )


def _path(name: str) -> Path:
    return Path(os.path.expanduser(name))
