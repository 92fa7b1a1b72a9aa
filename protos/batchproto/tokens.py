"""Finds tokens and certificates, in the same way for servers and clients. No error message contains a token.

A server on loopback that was given no token makes a *local token*, and writes it into a file that only its
user can read. The token is new at each start and belongs to one address. So if another user takes over the
port after the server has ended, or listens on another loopback address, the token that a loader sends there
opens nothing. For the same reason a loader reads the file before it connects, and never again for that
connection.
"""

import codecs
import contextlib
import ipaddress
import os
import re
import socket
import stat
from collections.abc import Iterable
from pathlib import Path

MAX_TOKEN_LENGTH = 4096

# The files that `batchserver credentials` writes, and the name in its certificate.
CA_FILE = "ca.crt"
CERT_FILE = "tls.crt"
KEY_FILE = "tls.key"
TOKEN_FILE = "token"
SERVER_NAME = "batchserver"


def credentials_file(name: str) -> str | None:
    """Return the path of a file in the folder that `BATCHSERVER_CREDENTIALS` names, if that is set."""
    folder = os.environ.get("BATCHSERVER_CREDENTIALS")
    if not folder:
        return None
    path = os.path.abspath(os.path.join(os.path.expanduser(folder), name))
    try:
        with open(path, "rb"):
            return path
    except OSError as error:
        raise ValueError(
            f"BATCHSERVER_CREDENTIALS: cannot read {path}: {error.strerror}; set it to a folder that "
            "`batchserver credentials DIR` has written, and that this user may read"
        ) from None


def read_token(token: str | None, path: str | None) -> str | None:
    """Return the token, or None if none is configured.

    It is the first of these that is set: `token`, the file at `path`, `BATCHSERVER_TOKEN`, the file at
    `BATCHSERVER_TOKEN_FILE`, and the token in the folder `BATCHSERVER_CREDENTIALS`.
    """
    if not token and not path:
        token = os.environ.get("BATCHSERVER_TOKEN")
        path = os.environ.get("BATCHSERVER_TOKEN_FILE")
    where = "the token"
    if not token:
        path = path or credentials_file(TOKEN_FILE)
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


def local_token_folders() -> list[Path]:
    """Return the folders for local tokens. A server takes the first that it can use.

    `XDG_RUNTIME_DIR` is not among them, because it is deleted when the user logs out. `/tmp` comes before
    `TMPDIR`, which schedulers set differently for each job.
    """
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    own = f"batchserver-tokens-{os.geteuid()}"
    folders = [Path(state, "batchserver/tokens"), Path("/tmp", own), Path(os.environ.get("TMPDIR", ""), own)]
    return [folder for folder in dict.fromkeys(folders) if folder.is_absolute()]


def is_private_folder(folder: Path) -> bool:
    """Return whether only this user can use the folder. In `/tmp`, anyone may have created it."""
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def local_token_name(address: str) -> str | None:
    """Return the name of the local token's file for `IP:PORT`, or None if that is beyond loopback.

    The name includes the machine's, because several machines may share one home folder.
    """
    host, _, port = address.rpartition(":")
    ip = ipaddress.ip_address(host.strip("[]").partition("%")[0])
    ip = getattr(ip, "ipv4_mapped", None) or ip
    if ip.is_unspecified:
        # A connection to 0.0.0.0 or :: goes to loopback.
        ip = ipaddress.ip_address("127.0.0.1" if ip.version == 4 else "::1")
    return re.sub(r"[^\w.-]", "_", f"{socket.gethostname()}-{ip}-{port}") if ip.is_loopback else None


def read_local_token(name: str, folders: Iterable[Path]) -> str | None:
    """Return the local token of this name. If a killed server has left another, the newest one counts."""
    found = []
    for folder in folders:
        with contextlib.suppress(OSError, ValueError):
            if is_private_folder(folder):
                found.append(((folder / name).stat().st_mtime, read_token(None, str(folder / name))))
    return max(found)[1] if found else None
