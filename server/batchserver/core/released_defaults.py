"""The defaults of release 0.2.0 that have changed since.

Signatures, cache names and index keys leave out each config key that is at its default. They compare with
the defaults of 0.2.0, and not with today's. So a config that relies on a changed default gets a new
signature and a new cache, while one that spells out the old value keeps both.

A key that is newer than 0.2.0, and whose default changes the output, is listed with the value that gives the
output of 0.2.0. Rows are added, and never changed.
"""

import functools
import inspect
from typing import Any

_BY_CLASS: dict[str, dict[str, Any]] = {
    "DatasetSettings": {"evaluation": False},
    "ImagePipeline": {"exif_transpose": False, "background": None, "color_profile": "ignore"},
    "PyramidFlow": {"rotate_stages": False},
    "Sdxl": {"true_original_size": False},
    "BucketedCaptions": {"trim_captions": False, "require_captions": True},
    "ArrayEntry": {"allow_nan": True},
    "VideoEntry": {"as_stored": True},
    "CaptionFolder": {"captions_from": "names"},
    "ImageFolder": {"captions_from": "names"},
    "Recipe": {"exif_transpose": True, "background": (255, 255, 255)},
}
"""By the name of a built-in class. A subclass's row overrides its parent's."""


@functools.cache
def released_defaults(settings_class: type) -> dict[str, Any]:
    """Return the released defaults of a class's keys, except keys that a subclass has declared again."""
    defaults: dict[str, Any] = {}
    for ancestor in reversed(settings_class.__mro__):
        for key in inspect.get_annotations(ancestor):
            defaults.pop(key, None)
        if ancestor.__module__.startswith("batchserver."):
            defaults |= _BY_CLASS.get(ancestor.__name__, {})
    return defaults
