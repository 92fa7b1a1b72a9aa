"""`batchserver credentials DIR` writes the certificates and the token for servers beyond loopback.

The names of the files are those of a Kubernetes TLS Secret. The authority's key is discarded after it has
signed the one certificate, so whoever has only a trainer's files cannot pose as a server.
"""

import argparse
import contextlib
import os
import secrets
import shlex
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from batchproto.tokens import CA_FILE, CERT_FILE, KEY_FILE, SERVER_NAME, TOKEN_FILE
from batchserver.core.errors import ConfigError
from batchserver.core.files import make_private_folder, open_private, write_atomically

_FILES = (CA_FILE, CERT_FILE, KEY_FILE, TOKEN_FILE)
_VALID_FOR = timedelta(days=3650)
# A trainer's clock may be behind this machine's.
_VALID_BEFORE = timedelta(days=1)
# How long to wait for another run of this command that has begun to write the same folder.
_OTHER_WRITER_SECONDS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="complete credentials in it are left as they are")


def run(arguments: argparse.Namespace) -> None:
    folder = Path(os.path.expanduser(arguments.folder)).absolute()
    try:
        is_new = not any(os.path.lexists(folder / name) for name in _FILES) and _write(folder)
        if not is_new:
            _require_complete(folder)
    except OSError as error:
        raise ConfigError(
            f"cannot keep credentials in {folder}: {error.strerror}; give a folder that this user may write"
        ) from None
    print(f"Wrote credentials to {folder}." if is_new else f"{folder} already holds credentials.")
    print(f"Servers need {CERT_FILE}, {KEY_FILE} and {TOKEN_FILE}. Trainers need {CA_FILE} and {TOKEN_FILE}.")
    print(f"On both, run: export BATCHSERVER_CREDENTIALS={shlex.quote(str(folder))}")


def _write(folder: Path) -> bool:
    """Write all the files or none. Returns False if another process has created the first one before us."""
    files = _new_credentials()
    make_private_folder(folder)
    try:
        os.close(open_private(folder / CA_FILE, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    try:
        for name, content in files.items():
            write_atomically(folder / name, [content], durable=True)
    except BaseException:
        for name in reversed(files):
            with contextlib.suppress(OSError):
                (folder / name).unlink()
        raise
    return True


def _require_complete(folder: Path) -> None:
    deadline = time.monotonic() + _OTHER_WRITER_SECONDS
    while missing := [name for name in _FILES if not _has_content(folder / name)]:
        if time.monotonic() > deadline:
            raise ConfigError(
                f"{folder} holds incomplete credentials, without {', '.join(missing)}; nothing was "
                "overwritten. Restore what is missing, delete the rest, or give another folder"
            )
        time.sleep(0.1)


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _new_credentials() -> dict[str, bytes]:
    ca_key = ec.generate_private_key(ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1())
    ca_name = f"{SERVER_NAME} authority {secrets.token_hex(4)}"
    now = datetime.now(timezone.utc)

    def certificate(
        name: str, public_key: ec.EllipticCurvePublicKey, *extensions: x509.ExtensionType
    ) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=_common_name(ca_name),
            subject_name=_common_name(name),
            public_key=public_key,
            serial_number=x509.random_serial_number(),
            not_valid_before=now - _VALID_BEFORE,
            not_valid_after=now + _VALID_FOR,
        )
        # Strict verifiers, such as that of Python 3.13, require these identifiers and the authority's usage.
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(public_key),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
        )
        for extension in (*extensions, *identifiers):
            is_critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, is_critical)
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(Encoding.PEM)

    signs_certificates = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    return {
        CA_FILE: certificate(
            ca_name, ca_key.public_key(), x509.BasicConstraints(ca=True, path_length=0), signs_certificates
        ),
        CERT_FILE: certificate(
            SERVER_NAME,
            key.public_key(),
            x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]),
            x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]),
        ),
        KEY_FILE: key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        TOKEN_FILE: f"{secrets.token_hex(32)}\n".encode(),
    }


def _common_name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
