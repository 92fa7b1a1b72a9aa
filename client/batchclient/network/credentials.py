"""The certificates and the token with which a client authenticates."""

import os
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from batchproto.tokens import CA_FILE, SERVER_NAME, credentials_file

T = TypeVar("T")


@dataclass(frozen=True)
class Tls:
    """The paths of PEM files for TLS.

    `ca` holds the authorities to trust; without it, the system's are trusted. `cert` and `key` identify this
    client to servers that require a client certificate.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None
    """The name in the servers' certificates, if it differs from the host name in their address."""

    def __post_init__(self) -> None:
        if bool(self.cert) != bool(self.key):
            raise ValueError("a client certificate needs both `cert` and `key`")


def tls_from_environment() -> Tls | None:
    ca, cert, key, server_name = (
        os.environ.get(f"BATCHSERVER_TLS_{name}") or None for name in ("CA", "CERT", "KEY", "SERVER_NAME")
    )
    if not ca and (ca := credentials_file(CA_FILE)):
        server_name = server_name or SERVER_NAME
    return Tls(ca, cert, key, server_name) if ca or cert or key or server_name else None


def insecure_from_environment() -> bool:
    value = os.environ.get("BATCHSERVER_INSECURE", "")
    if value.lower() in ("1", "true", "yes", "on"):
        return True
    if value.lower() in ("", "0", "false", "no", "off"):
        return False
    raise ValueError(f"BATCHSERVER_INSECURE must be 1 or 0, not {value!r:.40}")


class Certificates(NamedTuple):
    """The contents of the files that a `Tls` names, in the order of `grpc.ssl_channel_credentials`."""

    ca: bytes | None
    key: bytes | None
    cert: bytes | None


def channel_credentials(tls: Tls) -> Certificates:
    def read(name: str) -> bytes | None:
        path = getattr(tls, name)
        try:
            data = Path(os.path.expanduser(path)).read_bytes() if path else None
        except OSError as error:
            raise ValueError(f"cannot read the TLS {name} {path}: {error.strerror}") from None
        if data is not None and b"-----BEGIN" not in data:
            raise ValueError(f"the TLS {name} {path} is not in PEM format; convert it with openssl")
        return data

    return Certificates(read("ca"), read("key"), read("cert"))


class MachineLocal(Generic[T]):
    """A value that reaches copies, and processes started by `multiprocessing`, but no other pickle.

    Trainers often pickle their loaders into checkpoints without noticing, and then publish the checkpoints or
    load them on another machine.
    """

    def __init__(self, value: T | None) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return MachineLocal, (None,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "MachineLocal[T]":
        return self


ForkingPickler.register(MachineLocal, lambda local: (MachineLocal, (local.value,)))
