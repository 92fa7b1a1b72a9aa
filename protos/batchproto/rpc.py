"""The names and limits that both sides know, beyond the messages of batch.proto."""

import xxhash

SERVICE = "batchproto.v1.BatchService"
DESCRIBE = f"/{SERVICE}/Describe"
GET_BATCH = f"/{SERVICE}/GetBatch"

CHECKSUM_KEY = "batchserver-checksum"
STARTED_KEY = "batchserver-started"
REFUSED_KEY = "batchserver-refused"

DEFAULT_PORT = 50051
REGISTRATION_SUFFIX = ".server"

MAX_REQUEST_BYTES = 64 << 10
MAX_BATCH_SIZE = 65_536
MAX_WORLD_SIZE = 1 << 20


def checksum(message: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(message)


def text_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def bytes_text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
