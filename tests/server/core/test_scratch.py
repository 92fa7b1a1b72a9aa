"""Temporary files that spill to disk."""

import resource
import tempfile

import pytest

from batchserver.core.errors import ConfigError
from batchserver.core.files import ScratchFile

PIECE = bytes(range(256)) * 4096


def test_a_folder_without_room_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with ScratchFile() as file:
        for _ in range(9):
            file.write(PIECE)
        file.seek(8 * len(PIECE))
        assert file.read() == PIECE
        resource.setrlimit(resource.RLIMIT_FSIZE, (9 * len(PIECE), limits[1]))
        try:
            file.write(b"buffered")
            with pytest.raises(ConfigError, match=f"temporary file in {tmp_path}: .*TMPDIR"):
                file.seek(0)
            with pytest.raises(ConfigError, match=f"temporary file in {tmp_path}: .*TMPDIR"):
                file.write(PIECE)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
