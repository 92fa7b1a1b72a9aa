#!/bin/bash
# Submits a training job with servers that start before it and stop with it.
#
#   submit.sh RUN CONFIG [--servers=N] [--option=value ...] [dotted.key=value ...] -- [OPTION ...] SCRIPT [ARGUMENT ...]
#
# RUN is a folder that all nodes share. It takes the credentials, the servers' addresses and their logs.
# Options before `--` go to sbatch for the servers, and everything after it goes to sbatch for the training job.
# That job finds the servers at $BATCHSERVER_SERVERS. Without `--`, servers are added to RUN's current job.
set -euo pipefail

here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")

fail() {
    echo "submit.sh: $1" >&2
    exit 1
}

submit() {
    local answer
    answer=$(sbatch --parsable --export=ALL "$@") || return
    echo "${answer%;*}"
}

is_queued() {
    local jobs
    jobs=$(squeue --me --all --noheader --format=%F) || fail "cannot read the queue"
    grep --quiet --line-regexp --fixed-strings "$1" <<< "$jobs"
}

if (($# < 2)) || [[ $1 == -* || $2 == -* ]]; then
    sed -n '2,8s/^# \?//p' "$0" >&2
    exit 2
fi
run=$(realpath --canonicalize-missing "$1")
serving=(--config "$2")
options=(--nodes=1 --ntasks=1 --cpus-per-task=16 --time=2-00:00:00 --output="${run//%/%%}/%x-%j.log")
memory=(--mem=32G)
count=4
shift 2
while (($#)) && [[ $1 != -- ]]; do
    case $1 in
        --servers=*) count=${1#*=} ;;
        --mem=* | --mem-per-cpu=*) memory=("$1") ;;
        --*) options+=("$1") ;;
        [!-]*=*) serving+=("$1") ;;
        *) fail "'$1' is neither --option=value nor dotted.key=value; the training script comes after --" ;;
    esac
    shift
done
options+=("${memory[@]}")
[[ $count =~ ^[1-9][0-9]{0,3}$ ]] || fail "--servers must be from 1 to 9999, not '$count'"
(($# != 1)) || fail "give the training script after --"
[[ $run != *,* ]] || fail "RUN cannot contain a comma, which separates the addresses that a loader is given"
command -v batchserver > /dev/null || fail "batchserver is not on PATH; activate the environment that has it"

mkdir -p "$run/servers"
export BATCHSERVER_CREDENTIALS=${BATCHSERVER_CREDENTIALS:-$run/credentials} BATCHSERVER_SERVERS=dir:$run/servers
batchserver credentials "$BATCHSERVER_CREDENTIALS" > /dev/null

# A failure or an interruption from here on leaves nothing in the queue.
submitted=()
trap '((${#submitted[@]} == 0)) || scancel "${submitted[@]}"' EXIT

training=$(cat "$run/job" 2> /dev/null || echo none)
if (($# == 0)); then
    is_queued "$training" || fail "$run has no training job to add servers to; give one after --"
else
    ! is_queued "$training" || fail "job $training is using $run; give another folder, or omit -- to add servers"
    # The last job's servers may have another config.
    scancel --me --name="batchserver-$training"
    training=$(submit --hold --kill-on-invalid-dep=yes "${@:2}")
    submitted+=("$training")
    echo "$training" > "$run/job"
fi

# This job builds the index, so no GPU waits for that. If it fails, the jobs that depend on it are cancelled.
check=$(submit "${options[@]}" --job-name="batchserver-check-$training" /dev/stdin "${serving[@]}" \
    <<< $'#!/bin/bash\nexec batchserver check "$@"')
submitted+=("$check")

servers=()
for ((i = 0; i < count; i++)); do
    server=$(submit "${options[@]}" --job-name="batchserver-$training" --dependency="afterok:$check" \
        --kill-on-invalid-dep=yes "$here/server.sbatch" "$training" "${options[@]}" -- "${serving[@]}")
    servers+=("$server")
    submitted+=("$server")
done

if (($#)); then
    # The job keeps the dependencies that it was given, which squeue prints with their states in brackets.
    own=$(squeue --noheader --jobs="$training" --format=%E | sed 's/([a-z]*)//g')
    scontrol update JobId="$training" Dependency="${own:+$own,}afterok:$check,after:${servers[0]}"
    scontrol release "$training"
fi
submitted=()
echo "training job: $training"
echo "server jobs: ${servers[*]}"
echo "They start once job $check has checked the config. Its log and the servers' are in $run."
