"""The half of record.py that runs on the release's code, in an empty working directory."""

import json
import re
import shutil
import sys
from pathlib import Path

from released import processes, stored, surface
from released.cases import CASES, HERE, config_of, copy_inputs, index_keys
from released.commands import outputs_of
from released.descriptions import describe
from released.runs import ALL_RUNS

# A list with no list or mapping in it, as `json.dumps` spreads it over lines.
_FLAT_LIST = re.compile(r"\[\n(?:.*[^\[{\n]\n)+? *\]")
_LONGEST_LIST = 500


def _on_one_line(match):
    line = json.dumps(json.loads(match[0]))
    return line if len(line) <= _LONGEST_LIST else match[0]


def write_pin(path, commit, content):
    text = json.dumps({"commit": commit, **content}, indent=1, allow_nan=False)
    text = _FLAT_LIST.sub(_on_one_line, text)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x") as file:
        print(text, file=file)
    print("recorded", path.relative_to(HERE))


def record_cases(commit, tree):
    paths = {name: HERE / "expected" / f"{name}.json" for name in CASES}
    missing = [case for case in CASES.values() if not paths[case.name].exists()]
    if not missing:
        return
    with processes.serving(tree, config_of(missing, "served-index"), Path.cwd()) as server:
        for case in missing:
            index_dir = Path("indexes", case.name)
            with case.local_loader(index_dir) as loader:
                steps = case.pinned_steps(loader)
            assert steps, f"{case.name} gives no batch"
            pin = {
                "index_keys": index_keys(index_dir),
                "description": describe(server.address, case),
                "steps": steps,
            }
            write_pin(paths[case.name], commit, pin)


def record_cursors(commit, tree):
    scratch = Path.cwd()
    for run in ALL_RUNS.values():
        if run.pin_file.exists():
            continue
        with run.trained_loader() as loader:
            cursor = json.loads(json.dumps(loader.state_dict()))
        with run.fresh_loader() as loader:
            loader.load_state_dict(cursor)
            after_resume = run.steps_after_resume(loader)
        if run.replayed_steps:
            outputs_of(tree, run.replay_commands(cursor, scratch), scratch)
        pin = {"cursor": cursor, "after_resume": after_resume, "replayed": run.replayed_batches(scratch)}
        write_pin(run.pin_file, commit, pin)


def record_folders():
    for kind, (names, write) in stored.KINDS.items():
        for name in names:
            target = stored.STORED / kind / name
            if not target.exists():
                # Written here first, so that a failure leaves no half of a pin.
                folder = Path("stored", kind, name)
                write(name, folder)
                shutil.copytree(folder, target)
                print("recorded", target.relative_to(HERE))


def record_surface(commit, tree):
    path = HERE / "surface" / f"{commit[:7]}.json"
    if path.exists():
        return
    with processes.serving(tree, config_of([CASES["text_image"]], "served-index"), Path.cwd()) as server:
        pin = {
            "python": surface.python_surface(),
            "stats": surface.stats_keys(server),
            "flags": surface.flags(tree, Path.cwd()),
            "presets": sorted(preset.name for preset in tree.glob("server/**/presets/*.yaml")),
            "defaults": surface.config_defaults(),
            "wire": surface.wire_surface(),
            "served": surface.served_surface(server),
        }
    write_pin(path, commit, pin)


def main(commit, tree):
    processes.require_code_from(tree)
    copy_inputs(Path.cwd())
    record_cases(commit, tree)
    record_cursors(commit, tree)
    record_folders()
    record_surface(commit, tree)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
