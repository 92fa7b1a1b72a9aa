"""Parses the YAML of a config, and reports a syntax error in one line with its likely fix."""

import re
from collections.abc import Hashable
from typing import Any

import yaml

from batchserver.core.errors import ConfigError

_INTEGER_TAG = "tag:yaml.org,2002:int"
_FLOAT_TAG = "tag:yaml.org,2002:float"
_REPLACED_TAGS = (_INTEGER_TAG, _FLOAT_TAG, "tag:yaml.org,2002:timestamp")
_INTEGER = re.compile(r"[-+]?(0|[1-9]\d*(_\d{3})*)$")
_FLOAT = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d(?=[eE]))([eE][-+]?\d{1,2})?$")


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, and recognises numbers as JSON does.

    PyYAML would read the record key `000123` as an octal number, `1e-3` as text, and `2024-01-01` as a date.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"{key.value!r} is repeated"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in _REPLACED_TAGS]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_INTEGER_TAG, _INTEGER, "-+0123456789")
_Loader.add_implicit_resolver(_FLOAT_TAG, _FLOAT, "-+.0123456789")


def parse_yaml(text: str, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        # Give only the line's number, because its text may contain a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = _likely_fix(str(error.problem), text.splitlines(), line)
        raise ConfigError(f"{where}, line {line}: {error.problem}; {fix}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{where}: not readable as YAML: {str(error).splitlines()[0]}") from None


def _likely_fix(problem: str, lines: list[str], line: int) -> str:
    this_line = "".join(lines[line - 1 : line])
    with_line_above = "".join(lines[max(line - 2, 0) : line])
    if "\xa0" in with_line_above:
        return "replace the no-break space, here or in the line above, with a plain one"
    if "${" in this_line:
        return "inside { } or [ ], put quotes around a value with ${...}"
    if "'\\t'" in problem:
        return "indent with spaces"
    return "correct the YAML"
