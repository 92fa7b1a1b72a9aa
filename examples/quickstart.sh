#!/usr/bin/env bash
# Installs batchserver into .venv, starts a server, trains examples/train.py on its batches, and stops it.
# Arguments go to the trainer. PYTHON names an interpreter that has batchserver already, and skips the install.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if [[ -z ${PYTHON:-} ]]; then
    [[ -x $root/.venv/bin/pip ]] || python3 -m venv "$root/.venv"
    PYTHON=$root/.venv/bin/python
    (cd "$root" && "$PYTHON" -m pip install --editable ".[server]")
fi

log=$(mktemp)
stop() {
    for job in $(jobs -p); do
        kill "$job" 2>/dev/null || true
    done
    wait 2>/dev/null
    rm -f "$log"
}
trap stop EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM

"$PYTHON" -m batchserver --config imagenet_pyramid.yaml --port 0 > >(tee -i "$log") 2>&1 &
server=$!
until [[ $(<"$log") =~ serving\ on\ ([^ ]+)\  ]]; do
    if ! kill -0 "$server" 2>/dev/null; then
        echo "quickstart: the server did not start" >&2
        exit 1
    fi
    sleep 0.2
done

# In the background, because bash holds signals back until a foreground command ends.
"$PYTHON" "$root/examples/train.py" --server "${BASH_REMATCH[1]}" "$@" &
wait $!
