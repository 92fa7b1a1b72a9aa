#!/usr/bin/env bash
# Runs deploy/ on real Docker, Slurm and Kubernetes, inside the sandbox of sandbox.sh. Arguments go to pytest:
#
#   tests/engines/run.sh -k slurm
#
# Run tests/install.sh first. The checks are in files named check_*.py, which the usual test run does not collect.
#
#   ENGINES_CACHE    the folder for downloads, about 2.5 GB (default: ~/.cache/batchserver-engines)
#   ENGINES_STATE    a folder that keeps Docker's layers and the logs between runs (default: a temporary one)
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
export ENGINES_CACHE=${ENGINES_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/batchserver-engines}

skip() {
    echo "skipped: $1"
    exit 0
}

[[ $(uname -sm) == "Linux x86_64" ]] || skip "the sandbox needs Linux on x86-64"
((EUID == 0)) || skip "the sandbox needs root, to make namespaces and mounts"
for tool in findmnt flock micromamba mmdebstrap nsenter python3 setpriv unshare; do
    command -v "$tool" > /dev/null || skip "$tool is not installed"
done
nsenter --help | grep -q -e --wdns || skip "the sandbox needs util-linux 2.38 or later"
grep -qw overlay /proc/filesystems || skip "the kernel has no overlay file system"
[[ -w /sys/fs/cgroup/memory/cgroup.procs ]] || skip "the sandbox needs writable cgroups of version 1"
refusal=$(unshare --net --mount --pid --uts --ipc --cgroup --fork true 2>&1) || skip "$refusal"

mkdir -p "$ENGINES_CACHE"
flock "$ENGINES_CACHE" tests/engines/download.sh "$ENGINES_CACHE"
exec .venv/bin/python -m pytest -o testpaths=tests/engines -o 'python_files=check_*.py' --confcutdir tests/engines \
    --timeout 0 --verbose --durations 0 "$@"
