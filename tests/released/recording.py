"""The half of record.py that runs on the release's code, in an empty working directory."""

import json
import re
import sys
from pathlib import Path

from released import processes
from released.cases import CASES, HERE, config_of, copy_inputs, index_keys
from released.descriptions import describe

# A list with no list or mapping in it, as `json.dumps` spreads it over lines.
_FLAT_LIST = re.compile(r"\[\n(?:.*[^\[{\n]\n)+? *\]")


def write_pin(path, commit, content):
    text = json.dumps({"commit": commit, **content}, indent=1, allow_nan=False)
    text = _FLAT_LIST.sub(lambda match: json.dumps(json.loads(match[0])), text)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x") as file:
        print(text, file=file)
    print("recorded", path.relative_to(HERE))


def record_cases(commit, tree):
    paths = {name: HERE / "expected" / f"{name}.json" for name in CASES}
    missing = [case for case in CASES.values() if not paths[case.name].exists()]
    if not missing:
        return
    with processes.serving(tree, config_of(missing, "served-index"), Path.cwd()) as address:
        for case in missing:
            index_dir = Path("indexes", case.name)
            with case.local_loader(index_dir) as loader:
                steps = case.pinned_steps(loader)
            assert steps, f"{case.name} gives no batch"
            pin = {
                "index_keys": index_keys(index_dir),
                "description": describe(address, case),
                "steps": steps,
            }
            write_pin(paths[case.name], commit, pin)


def main(commit, tree):
    processes.require_code_from(tree)
    copy_inputs(Path.cwd())
    record_cases(commit, tree)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
