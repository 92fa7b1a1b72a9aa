"""Recognises the secrets in a config, so that they can be kept out of descriptions, messages and pickles."""

import re
from collections.abc import Callable
from typing import Any

HIDDEN = "(hidden)"

_SECRET_KEY = re.compile(
    r"secret|passw|passphrase|(^|[_-])(pass|pwd)$|credential|authorization|token$"
    r"|(access|api|account|private|sas)[_-]?key",
    re.IGNORECASE,
)
# Keys such as `pad_token` are ordinary settings, which a trainer may check with `expect`.
_VOCABULARY_KEY = re.compile(
    r"(.*_)?(bos|eos|pad|unk|sep|cls|mask|null|start|end|class|image|instance|placeholder|initializer)_token"
)
# Matches the user and password before a URL's host, and the signature or token in its query.
_SECRET_IN_URL = re.compile(
    r"(?<=://)[^/@\s]+(?=@)|(?:(?<=signature=)|(?<=token=)|(?<=[?&]sig=))[^&\s]+", re.IGNORECASE
)


def without_secrets(value: Any, stand_in: Callable[[Any], str]) -> Any:
    """Return a copy of a JSON value, with `stand_in(secret)` in place of each secret."""
    if isinstance(value, dict):
        return {
            key: stand_in(item) if is_secret(str(key), item) else without_secrets(item, stand_in)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [without_secrets(item, stand_in) for item in value]
    if isinstance(value, str) and "://" in value:
        return _SECRET_IN_URL.sub(lambda secret: stand_in(secret[0]), value)
    return value


def is_secret(key: str, value: Any) -> bool:
    if value is None or isinstance(value, bool) or _VOCABULARY_KEY.fullmatch(key):
        return False
    if key.endswith("token") and isinstance(value, int | float):
        return False  # This is a size, such as `pixels_per_token`
    return bool(_SECRET_KEY.search(key))
