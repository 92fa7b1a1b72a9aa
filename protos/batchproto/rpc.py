"""Names, limits and small helpers of the protocol that batch.proto cannot express."""

import xxhash

VERSION = "0.3.0"
"""The release, as in pyproject.toml. A client and a server must have the same one."""

SERVICE = "batchproto.v1.BatchService"
DESCRIBE = f"/{SERVICE}/Describe"
GET_BATCH = f"/{SERVICE}/GetBatch"

CHECKSUM_KEY = "batchserver-checksum"
VERSION_KEY = "batchserver-version"
STARTED_KEY = "batchserver-started"
REFUSED_KEY = "batchserver-refused"

DEFAULT_PORT = 50051
REGISTRATION_SUFFIX = ".server"

MAX_REQUEST_BYTES = 64 << 10
MAX_BATCH_SIZE = 65_536
MAX_WORLD_SIZE = 1 << 20


def checksum(message: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(message)


def version_conflict(client: str | None, server: str | None) -> str:
    """Return why these releases cannot work together, or "". Releases up to 0.2.0 send no version."""
    if client == server:
        return ""
    unstated = "0.2.0 or earlier"
    return (
        f"the trainer has batchserver {client or unstated:.40} and the server has {server or unstated:.40}; "
        "install the same release on both, and resume from a checkpoint"
    )


def text_bytes(text: str) -> bytes:
    """Encode text as UTF-8, allowing the lone surrogates of file names that are not valid UTF-8."""
    return text.encode(errors="surrogatepass")


def bytes_text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
