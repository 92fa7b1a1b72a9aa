"""Expands brace patterns such as `train-{000..099}.tar`, as bash and the `webdataset` library do."""

import re
from itertools import accumulate

import bracex

from batchserver.core.errors import ConfigError

MAX_FILES = 5_000_000
MAX_BRACE_DEPTH = 16

# bracex would leave a range unexpanded if its numbers do not fit in 64 bits.
_HUGE_RANGE = re.compile(r"\{-?\d{20,}\.\.|\.\.-?\d{20,}[.}]")


def expand_braces(text: str, key: str = "shards") -> list[str]:
    """Return the names that `text` expands to, in order. Errors start with `key`, the config key."""
    if "{" not in text:
        return [text]
    depths = list(accumulate(1 if brace == "{" else -1 for brace in re.findall("[{}]", text)))
    if max(depths) > MAX_BRACE_DEPTH:
        raise ConfigError(
            f"{key}: the braces of {text!r:.60} are nested more than {MAX_BRACE_DEPTH} deep; "
            "write a list of patterns"
        )
    if min(depths) < 0 or depths[-1]:
        raise ConfigError(f"{key}: the braces of {text!r:.200} do not pair up; write {{000..099}}")
    too_many = ConfigError(f"{key}: {text!r:.200} stands for more than {MAX_FILES:,} files; check its range")
    if _HUGE_RANGE.search(text):
        raise too_many
    # In a path, unlike in a shell, a backslash and a dollar sign are ordinary characters.
    escaped = re.sub(r"[\\$]", r"\\\g<0>", text)
    try:
        # The slash stops bracex from dropping an empty name, as in `{extra,}`.
        return [name[1:] for name in bracex.iexpand(f"/{escaped}", limit=MAX_FILES)]
    except bracex.ExpansionLimitException:
        raise too_many from None
