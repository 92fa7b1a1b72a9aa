"""Indexes and decodes sound videos and images with less and less memory to spare.

Run as a script, it prints a line for each attempt: `same`, `different`, or the error.
"""

import hashlib
import io
import os
import resource
from functools import partial

import psutil
from PIL import Image

from batchserver import Clip
from batchserver.formats.videos.probing import probe_video
from batchserver.imaging import profiles
from batchserver.imaging.decode import Decoding, EncodedImage
from support.image_files import DISPLAY_P3
from support.images import encoded
from support.videos import video_bytes

KINDS = [{}, {"container": "mpegts"}, {"container": "webm"}, {"codec": "libx265"}, {"codec": "mpeg4"}]


def indexed(data):
    return probe_video(io.BytesIO(data))


def decoded(data, probe):
    return hashlib.md5(Clip.open(io.BytesIO(data), probe).pixels()).digest()


def image_digest(data):
    profiles._analyses.clear()  # Or LittleCMS would run only before the limit is set.
    return hashlib.md5(EncodedImage(data, Decoding(to_srgb=True)).decode()[0].tobytes()).digest()


def print_outcome(attempt, expected, spare_bytes):
    if child := os.fork():
        if status := os.waitpid(child, 0)[1]:
            print(f"status {status}", flush=True)
        return
    limit = psutil.Process().memory_info().vms + spare_bytes
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    try:
        outcome = b"same\n" if attempt() == expected else b"different\n"
    except MemoryError:
        outcome = b"MemoryError\n"
    except Exception as error:
        outcome = f"{error!r}\n".encode()
    os.write(1, outcome)
    os._exit(0)


if __name__ == "__main__":
    # Images come first, before the videos leave freed memory behind.
    for format in ("WEBP", "AVIF", "PNG"):
        data = encoded(Image.new("RGB", (1200, 900), "teal"), format, icc_profile=DISPLAY_P3)
        attempt = partial(image_digest, data)
        expected = attempt()
        for spare_bytes in (0, 100_000, 500_000, *range(2_000_000, 16_000_000, 4_000_000), 64_000_000):
            print_outcome(attempt, expected, spare_bytes)
    for keywords in KINDS:
        data = video_bytes(2, 640, 480, **keywords)
        for attempt in (partial(indexed, data), partial(decoded, data, indexed(data))):
            expected = attempt()
            for spare_bytes in range(0, 4_000_000, 500_000):
                print_outcome(attempt, expected, spare_bytes)
