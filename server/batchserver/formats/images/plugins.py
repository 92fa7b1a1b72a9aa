"""The image formats that need a plugin for Pillow: HEIF (as in an iPhone's .heic) and JPEG XL.

The plugins are in the extra `photos`, because they contain code under the GPL. Files are recognised here
without them, so a source has the same records whatever is installed. Opening such a file without its plugin
raises `ConfigError`, and never makes a record bad.
"""

import importlib
import importlib.util
from types import ModuleType
from typing import NamedTuple

from batchserver.core.errors import ConfigError

HEAD_BYTES = 64
"""`plugin_for` needs this much of a file."""
JPEG_XL_CODESTREAM = b"\xff\x0a"
JPEG_XL_CONTAINER = b"\0\0\0\x0cJXL \r\n\x87\n"

_HEVC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs")
_GENERAL_BRANDS = (b"mif1", b"msf1")


class Plugin(NamedTuple):
    format: str
    package: str
    module: str
    extensions: tuple[str, ...]

    @property
    def is_installed(self) -> bool:
        try:
            return importlib.util.find_spec(self.module) is not None
        except ImportError:
            return False

    @property
    def advice(self) -> str:
        return (
            f"{self.format} images need {self.package}; install it with `pip install 'batchserver[photos]'`"
        )

    def load(self) -> ModuleType:
        try:
            return importlib.import_module(self.module)
        except ImportError as error:
            raise ConfigError(f"{self.advice} ({error})") from error


HEIF = Plugin("HEIC", "pillow-heif", "pillow_heif", (".heic", ".heif", ".hif"))
JPEG_XL = Plugin("JPEG XL", "pillow-jxl-plugin", "pillow_jxl", (".jxl",))
PLUGINS = (HEIF, JPEG_XL)
PLUGIN_EXTENSIONS = (*HEIF.extensions, *JPEG_XL.extensions)


def plugin_for(head: bytes) -> Plugin | None:
    """Return the plugin that a file with these first bytes needs, if any."""
    if head.startswith((JPEG_XL_CODESTREAM, JPEG_XL_CONTAINER)):
        return JPEG_XL
    if head[4:8] != b"ftyp":
        return None
    brand, others = head[8:12], head[16 : min(int.from_bytes(head[:4], "big"), HEAD_BYTES)]
    # AVIF uses the same container, and Pillow reads it by itself.
    is_avif = b"avif" in others or b"avis" in others
    return HEIF if brand in _HEVC_BRANDS or (brand in _GENERAL_BRANDS and not is_avif) else None
