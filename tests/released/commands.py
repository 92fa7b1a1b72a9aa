"""Runs several `batchserver` commands in one child process, which imports torch only once."""

import contextlib
import io
import json
import runpy
import sys

from released import processes


def outputs_of(tree, commands, folder):
    """What each command prints, when the code in `tree` runs it in `folder`. All must succeed."""
    commands = [[str(word) for word in command] for command in commands]
    return processes.run_module(tree, "released.commands", commands, folder)


def _output_of(command):
    sys.argv = ["batchserver", *command]
    output = io.StringIO()
    try:
        with contextlib.redirect_stdout(output):
            runpy.run_module("batchserver", run_name="__main__")
    except SystemExit as ending:
        assert not ending.code, f"{command} exited with {ending.code}"
    return output.getvalue()


if __name__ == "__main__":
    print(json.dumps([_output_of(command) for command in processes.request_from_parent()]))
