"""The names and limits of batch.proto that are not in its messages."""

import xxhash

SERVICE = "batchproto.v1.BatchService"
DESCRIBE = f"/{SERVICE}/Describe"
GET_BATCH = f"/{SERVICE}/GetBatch"

CHECKSUM_KEY = "batchserver-checksum"
STARTED_KEY = "batchserver-started"
REFUSED_KEY = "batchserver-refused"

MAX_REQUEST_BYTES = 64 << 10
MAX_BATCH_SIZE = 65_536


def checksum(message: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(message)


def text_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def bytes_text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
