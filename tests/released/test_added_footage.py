"""Pins of an index that holds videos.

The values were recorded from the commit that added them. Like the release's, they are never recorded again.
"""

import base64
import zlib
from pathlib import Path

from batchserver.core.records import Needs
from batchserver.index import Index
from batchserver.sources.folders.folder import Folder
from support.indexing import BySize, write_files

# Three frames of 16 x 16. Another build of the encoder would write other bytes.
WEBM = (
    "eNqTcr2/eL5TWyOj03cg/tTI4vS5kcOpqaU8NSnXqb2Ryam1kUkiuCGdkQEEmHIFfWeX7PLd3R28ukXUc2Va8JrGhRCeWMi6bCDv"
    "hu/uHiBPKORwevCaJkZpCFcmeDdQsokp/A3EHIZIBloBkKs2aV3f2Mzv5ODb0OuTWJZmZqRnCEQGxuGOqHyXzg6HeAewNpDz962D"
    "us70eiNj8dGOm/O7PvUZl6+e08igtHVOc2leSkcjQ1trWHxYgEVzI6Py4+YWpuoTWQ/aNjQK7GoUAPn5RnHxguQDDeknZrkubnf1"
    "c/Z3cQ1yaUe1tbh4U/KB7mSE+eknFrou7nAJDXIM8fT3c2mfbGBgBUZADaYGYMAg77yt1OHm80aGxa8aGRgaNjAxzGXUEmAQYGB0"
    "52ht7ZjZ0sHEbPBzdqGI5/Jplxj+/Vti/f/B5/+XJXZz39962v8fD2t3bigLr8mt/K+Hs8yu/zrSWv/5f9g02f/xfPM/z2ZXvNx+"
    "0O7D9XPc/3ue3Z//e97Xa8EhxV8aFm9uZNBiCGRiYBVYwyDBYGD/hYcp+dZ+3deiDP9eTX+3KPh862z7Bwuv282s+vo4IDruTLuF"
    "HANIUzCDIRMDJ0JTw6pDbzMP/Hvx8aXr+xVH96/fHqK7oqf31BGz1pZNNx0m1T8AJZCJu/uBWrd3ARPixybGig+NzAA+l/PO"
)
# 4 x 4 pixels. The fingerprint holds its length, which depends on the version of Pillow that writes it.
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAQAAAAECAIAAAAmkwkpAAAAEElEQVR4nGNkYUAAJgaiOAAB0AAMgQdIwQAAAABJRU5ErkJggg=="
PIN = {"fingerprint": "6696a674f1def864a24983ff184a3ee7", "stored_under": "451f8b0f1e3c2c0f5f5fada746ae9bed"}


def test_an_index_of_videos(beside_inputs, tmp_path):
    files = {"a.webm": zlib.decompress(base64.b64decode(WEBM)), "b.png": base64.b64decode(PNG)}
    write_files(Path("added/videos"), files)
    source = Folder.parse({"root": "/proc/self/cwd/added/videos"}, "source")
    needs = Needs((("video", "image"),), image_size=True, ranged=("video",), videos=("video",))
    snapshot = Index(str(tmp_path)).ensure(source, BySize(needs))
    [stored_under] = {file.stem for file in (tmp_path / "latest").iterdir()}
    image, video = snapshot.entries([0, 1])
    assert image.videos is None and video.videos["video"]["frames"] == 3
    assert {"fingerprint": snapshot.fingerprint, "stored_under": stored_under} == PIN
