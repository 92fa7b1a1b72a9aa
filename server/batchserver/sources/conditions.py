"""Parses and tests the conditions of the `where` key, such as `camera.make not in [Canon, Nikon]`."""

import json
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

MAX_CONDITION_CHARS = 1_000_000

_SHAPE = re.compile(
    r"""
    \s* (?P<path> "[^"]+" | '[^']+' | [^\s=!<>"'()]+ )
    (?: \s* (?P<symbol> == | != | <= | >= | < | > ) | \s+ (?P<membership> not\s+in | in ) \b )
    (?P<operand> .* )
    """,
    re.DOTALL | re.VERBOSE,
)
# A value is in double quotes with JSON's escapes, in single quotes without escapes, or a bare word.
_VALUE = re.compile(r"""\s*(?:("(?:[^"\\]|\\.)*")|'([^']*)'|([^\s,\[\]()"'=!<>&|]+))\s*""")
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ABSENT = object()
_FAILS = "it fails "


@dataclass(frozen=True)
class Condition:
    """A parsed condition. `path`, `comparison` and `values` are part of the keys of stored indexes."""

    text: str
    """The condition as it appears in messages."""
    path: str
    comparison: str
    values: tuple[Any, ...]

    def objection(self, document: Any) -> str | None:
        """Return why the document fails, or None. A missing or wrongly typed value fails even `!=`."""
        found = look_up(document, self.path, _ABSENT)
        if found is _ABSENT:
            return f"its json has no {self.path}"
        ordering = _ORDERINGS.get(self.comparison)
        if found is None:
            if ordering:
                return f"its json has null for {self.path}"
        elif not self._can_test(found):
            return f"its json has {_kind(found)} for {self.path}, which `{self.text}` cannot test"
        if ordering:
            passes = ordering(found, self.values[0])
        else:
            passes = (found in self.values) == (self.comparison in ("==", "in"))
        return None if passes else f"{_FAILS}`{self.text}`"

    def _can_test(self, found: Any) -> bool:
        """Whether `found` has the type of one of the values. Anything can be compared with null."""
        return self.values == (None,) or any(_kind(value) == _kind(found) for value in self.values)


def is_failed_condition(reason: str) -> bool:
    """Whether `reason` says that a value failed a condition, as opposed to being missing or untestable."""
    return reason.startswith(_FAILS)


def _kind(value: Any) -> str:
    if isinstance(value, (int, float)):
        return "a number or boolean"
    if isinstance(value, str):
        return "text"
    return "null" if value is None else "a list or object"


def look_up(document: Any, path: str, absent: Any = None) -> Any:
    """Return the value at a dotted path, or `absent` if there is none."""
    if isinstance(document, dict) and path in document:  # Flattened tables have dots in their keys.
        return document[path]
    step, dot, rest = path.partition(".")
    if isinstance(document, dict) and step in document:
        inner = document[step]
    elif isinstance(document, list) and step.isdecimal() and int(step) < len(document):
        inner = document[int(step)]
    else:
        return absent
    return look_up(inner, rest, absent) if dot else inner


def parse_condition(text: str) -> Condition:
    """Raises ValueError with a message that says how to correct the condition."""
    if len(text) > MAX_CONDITION_CHARS:
        raise ValueError(f"a condition may have {MAX_CONDITION_CHARS:,} characters; use exclude_file")
    shape = _SHAPE.fullmatch(text)
    if not shape:
        raise ValueError(
            f"cannot read {text!r:.80}; write a field, one of == != < <= > >= in, not in, and a value, "
            "as in `aesthetic >= 5.5`"
        )
    comparison = shape["symbol"] or " ".join(shape["membership"].split())
    operand = shape["operand"].strip()
    if shape["membership"]:
        if operand[:1] + operand[-1:] not in ("[]", "()"):
            raise ValueError(f"{text!r:.80} needs a list, as in `language {comparison} [en, de]`")
        operand = operand[1:-1].strip().removesuffix(",")
    values = _parse_values(operand)
    if values is None or (shape["symbol"] and len(values) > 1):
        raise ValueError(
            f"cannot read the value in {text!r:.80}; quote text that has spaces, write decimals with a "
            "point, and give each condition its own list item"
        )
    if comparison in _ORDERINGS and (values[0] is None or isinstance(values[0], bool)):
        raise ValueError(f"{text!r:.80} orders by {operand}; use == or !=")
    shown = text.strip() if len(text) <= 100 else f"{text[:97]}..."
    return Condition(shown, shape["path"].strip("\"'"), comparison, tuple(values))


def _parse_values(text: str) -> list[Any] | None:
    """Parse values that are separated by commas. Return None if the text has any other form."""
    values: list[Any] = []
    position = 0
    while match := _VALUE.match(text, position):
        values.append(_value(*match.groups()))
        if match.end() == len(text):
            return values
        if text[match.end()] != ",":
            break
        position = match.end() + 1
    return None


def _value(double_quoted: str | None, single_quoted: str | None, word: str | None) -> Any:
    if double_quoted is not None:
        return json.loads(double_quoted)
    if word is None:
        return single_quoted
    if _NUMBER.fullmatch(word):
        return int(word) if word.lstrip("+-").isdigit() else float(word)
    return _WORDS.get(word.lower(), word)
