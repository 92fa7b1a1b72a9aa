"""Decides who may connect: the token, the certificates, and the checks for listening beyond loopback."""

import hmac
import logging
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from batchproto.tokens import read_token
from batchserver.config.schema import Config, ServerSettings, TlsSettings
from batchserver.core.errors import ConfigError
from batchserver.serving.ports import is_loopback

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Security:
    token: str | None = field(repr=False)
    tls: TlsSettings | None

    @classmethod
    def checked(cls, settings: ServerSettings, address: str) -> "Security":
        """Read the secrets. Raises if listening on `address` would expose the data without authentication."""
        configured = settings.token.get_secret_value() if settings.token else None
        try:
            token = read_token(configured, settings.token_file)
        except ValueError as error:
            raise ConfigError(f"server.token: {error}") from None
        security = cls(token, settings.tls)
        # gRPC does not say what is wrong with a certificate, so Python's `ssl` loads it first.
        security.ssl_context()
        if not is_loopback(address):
            checks_certificates = settings.tls and settings.tls.client_ca
            if not (token or checks_certificates or settings.insecure):
                raise ConfigError(
                    f"on {settings.host}, anyone on the network could read the data; set BATCHSERVER_TOKEN "
                    "or server.tls.client_ca, or pass --insecure on a network that you trust"
                )
            if token and not settings.tls:
                logger.warning("the token crosses the network in the clear; set server.tls as well")
        return security

    def accepts(self, token: str) -> bool:
        return self.token is None or hmac.compare_digest(token.encode(errors="replace"), self.token.encode())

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
        pair = (_path(self.tls.key).read_bytes(), _path(self.tls.cert).read_bytes())
        authority = _path(self.tls.client_ca).read_bytes() if self.tls.client_ca else None
        return grpc.ssl_server_credentials([pair], authority, require_client_auth=authority is not None)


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
