"""Temporary data that may be too large for memory."""

import contextlib
import os
import tempfile

from batchserver.core.errors import ConfigError

_IN_MEMORY_BYTES = 8 << 20


class ScratchFile(tempfile.SpooledTemporaryFile[bytes]):
    """A file that stays in memory while it is small, and then moves to the temporary folder.

    If that folder is full or cannot be written, `write` and `seek` raise a `ConfigError` that names it.
    """

    def __init__(self) -> None:
        super().__init__(_IN_MEMORY_BYTES)

    def write(self, data: bytes) -> int:  # type: ignore[override]
        try:
            return super().write(data)
        except OSError as error:
            raise _unusable_folder(error) from None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return super().seek(offset, whence)  # This writes what is still buffered.
        except OSError as error:
            raise _unusable_folder(error) from None

    def close(self) -> None:
        # Closing also writes buffered data, which is no longer needed.
        with contextlib.suppress(OSError):
            super().close()

    def __exit__(self, *exception: object) -> None:
        self.close()


def _unusable_folder(error: OSError) -> ConfigError:
    folder = tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")
    return ConfigError(
        f"cannot write a temporary file in {folder}: {error.strerror or error}; "
        "free some space there, or set the environment variable TMPDIR to a larger folder"
    )
