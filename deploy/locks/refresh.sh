#!/bin/bash
# Writes the image's lock files from pyproject.toml. It needs uv.
#
#   deploy/locks/refresh.sh              changes only the versions that no longer fit
#   deploy/locks/refresh.sh --upgrade    takes the newest versions
#
# Each extra's file lists only what it adds to server.txt. torch is left out, since its build depends on the hardware.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

extras=(hub models photos video)
together=$(mktemp)
trap 'rm -f "$together"' EXIT

# The versions suit Python 3.11 and later.
compile() {
    uv pip compile --quiet --no-header --no-annotate --python-version 3.11 --python-platform linux \
        --excludes <(echo torch) "$@" > /dev/null
}

# Resolving all extras at once makes their files agree, so that any of them can be combined.
grep --no-filename --only-matching '^[^ ]*==[^ ]*' ./*.txt | sort --unique > "$together" || true
compile ../../pyproject.toml "${extras[@]/#/--extra=}" --output-file "$together" "$@"

compile ../../pyproject.toml --extra server --constraints "$together" --generate-hashes --output-file server.txt
mapfile -t in_server < <(grep --only-matching '^[^ =]\+' server.txt)
for extra in "${extras[@]}"; do
    compile ../../pyproject.toml --extra "$extra" --constraints "$together" --generate-hashes \
        "${in_server[@]/#/--no-emit-package=}" --output-file "$extra.txt"
    sed -i '/^#/d; /^$/d' "$extra.txt"
done
echo hatchling | compile - --generate-hashes --output-file build.txt "$@"
