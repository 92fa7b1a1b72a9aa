#!/usr/bin/env bash
# Installs the newest Python and packages into a temporary environment, and runs a smoke test on them.
# Some releases, such as PyAV 19, exist only for Pythons newer than that of .venv. Run tests/run.sh first, for uv.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source tests/smoke.sh

python=$scratch/environment/bin/python
create_environment "$scratch/environment"
install_project "$python" --upgrade-package numpy
smoke_test "$python"
