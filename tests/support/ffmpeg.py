"""The `ffmpeg` program, as the reference for what a player shows."""

import functools
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

_TOOLS = Path(__file__).resolve().parents[2] / ".tools" / "bin"


@functools.cache
def _having(feature: str) -> Path | None:
    for folder in (_TOOLS, *os.get_exec_path()):
        program = Path(folder, "ffmpeg")
        if program.is_file():
            listing = subprocess.run([program, "-h", "full"], capture_output=True).stdout
            if feature.encode() in listing:
                return program
    return None


def ffmpeg_rgb(feature: str, path: Path, filters: str, width: int, height: int) -> np.ndarray:
    """uint8 `[T, H, W, 3]` by a build whose help lists `feature`. No one packaged build has all of them."""
    program = _having(feature)
    if not program:
        pytest.skip(f"needs an `ffmpeg` with {feature} on PATH or in .tools/bin")
    command = [program, "-v", "error", "-i", path, "-vf", filters, "-fps_mode", "passthrough"]
    data = subprocess.check_output([*command, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"])
    return np.frombuffer(data, np.uint8).reshape(-1, height, width, 3)
