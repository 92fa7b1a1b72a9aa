"""Reads the bearer token, in the same way for servers and clients. Error messages never contain the token."""

import codecs
import os
from pathlib import Path

MAX_TOKEN_LENGTH = 4096


def read_token(token: str | None, path: str | None) -> str | None:
    """Return the token, or None if none is configured.

    It is the first of these that is set: `token`, the file at `path`, `BATCHSERVER_TOKEN`, and the file at
    `BATCHSERVER_TOKEN_FILE`.
    """
    if not token and not path:
        token = os.environ.get("BATCHSERVER_TOKEN")
        path = os.environ.get("BATCHSERVER_TOKEN_FILE")
    where = "the token"
    if not token:
        if not path:
            return None
        where = f"the token in {path}"
        try:
            with Path(os.path.expanduser(path)).open("rb") as file:
                data = file.read(4 * MAX_TOKEN_LENGTH)
        except OSError as error:
            raise ValueError(f"cannot read {where}: {error.strerror}") from None
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        token = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    token = token.strip()
    if not (0 < len(token) <= MAX_TOKEN_LENGTH and token.isascii() and token.isprintable()):
        raise ValueError(
            f"{where} must be one line of 1 to {MAX_TOKEN_LENGTH} ASCII characters; "
            "make one with `openssl rand -hex 32`"
        )
    return token
