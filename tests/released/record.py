"""Record the pins that are missing, by running the code of a commit.

    PYTHONPATH=tests python -m released.record COMMIT

A pin that exists is never written again.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from released import old_defaults, processes


def main():
    parser = argparse.ArgumentParser(description="Record the missing pins with the code of a release.")
    parser.add_argument("commit", help="the release")
    commit = processes.full_name(parser.parse_args().commit)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        tree = processes.export(commit, scratch / "release")
        environment = {
            **processes.environment(tree),
            "XDG_CACHE_HOME": str(scratch / "cache-home"),
            old_defaults.RECORDING: "1",
        }
        command = [sys.executable, "-m", "released.recording", commit, tree]
        return subprocess.run(command, cwd=scratch, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
