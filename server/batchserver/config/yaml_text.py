"""YAML as configs use it, with mistakes reported in one line."""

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
    """Refuses repeated keys, and reads numbers as JSON does: `000123` is a record's key, `1e-3` a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is repeated", problem_mark=key.start_mark
                    )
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
        # Only the place, not the line itself, which may hold a secret.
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
        return "inside { } or [ ], put quotes round a value with ${...}"
    if "'\\t'" in problem:
        return "indent with spaces"
    return "correct the YAML"
