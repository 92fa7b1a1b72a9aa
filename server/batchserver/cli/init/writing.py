"""Formats the config as commented YAML, laid out like the presets.

Paths and class names come from the user's data, and may contain any character. They are quoted in values and
escaped in comments, so they are never read as YAML syntax or as environment variables.
"""

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from batchserver.cli.init.presets import Variable
from batchserver.config.yaml_text import parse_yaml
from batchserver.telemetry.logs import printable

_WIDTH = 110
_PLAIN = re.compile(r"[A-Za-z_/][\w/.-]*", re.ASCII)


def config_text(
    comments: Sequence[str], source: dict[str, Any], pipeline: dict[str, Any], **other_keys: Any
) -> str:
    lines = [f"# {line}" for comment in comments for line in _comment_lines(comment)]
    lines += ["datasets:", "  train:"]
    if source:
        lines += ["    source:", *_block(source, 6)]
        lines.append("      # portion: [0, 0.98]  # leaves the rest for a validation dataset with [0.98, 1]")
    if source.get("type") in ("parquet", "arrow", "jsonl"):
        lines.append("      # portion_by: id  # with portion: a column that identifies each row")
    lines += ["    pipeline:", *_block(pipeline, 6), *_block(other_keys, 4)]
    return "\n".join([*lines, ""])


def _comment_lines(comment: str) -> list[str]:
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in printable(comment))
    return textwrap.wrap(text, _WIDTH - 2, break_long_words=False, break_on_hyphens=False)


def _block(mapping: dict[str, Any], indent: int) -> Iterator[str]:
    """Yield a mapping in block style. A value stays on its key's line unless it is long or holds steps."""
    margin = " " * indent
    for key, value in mapping.items():
        start = f"{margin}{_quoted(key)}:"
        line = f"{start} {_flow(value)}"
        is_long = len(line) > _WIDTH
        if isinstance(value, dict) and (is_long or key == "batch" or "steps" in value):
            yield start
            yield from _block(value, indent + 2)
        elif isinstance(value, list) and (is_long or key == "steps"):
            yield start
            for item in value:
                is_step = isinstance(item, dict)
                yield f"{margin}  - {_flow(item)[1:-1] if is_step else _flow(item)}"
        else:
            yield line


def _flow(value: Any) -> str:
    """Format a value on one line, in YAML's flow style."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_quoted(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if isinstance(value, Variable):
        return f'"${{{value.name}}}"'
    if isinstance(value, str):
        return _quoted(value.replace("${", "$${"))  # Otherwise it would name an environment variable.
    return "null" if value is None else str(value).lower()


def _quoted(text: str) -> str:
    if _PLAIN.fullmatch(text) and parse_yaml(text, "init") == text:  # Words such as `no` need quotes.
        return text
    return yaml.dump(text, default_style='"', allow_unicode=True, width=math.inf).rstrip("\n")
