#!/bin/bash
# One server, for as long as a training job is in the queue. submit.sh submits it.
#
#   server.sbatch TRAINING_JOB [its own options for sbatch] -- [arguments of batchserver]
#
#SBATCH --requeue
set -euo pipefail

POLL_SECONDS=30
HANDOVER_SECONDS=900
MAX_RESTARTS=3

: "${BATCHSERVER_SERVERS:?submit this with submit.sh}"
arguments=("$@")
training=$1
options=()
for word in "${@:2}"; do
    [[ $word != -- ]] || break
    options+=("$word")
done
shift $((${#options[@]} + 2))

# Stops this job when the training job has left the queue, and submits a successor before the time limit.
# A requeue would not do: all servers reach their limits together, and Slurm delays a requeued job for minutes.
watch_queue() {
    local jobs start end has_successor=false
    while true; do
        # A controller that does not answer is no reason to stop.
        if jobs=$(SLURM_TIME_FORMAT=%s squeue --me --all --noheader --format='%F %S %e'); then
            if ! grep --quiet "^$training " <<< "$jobs"; then
                echo "training job $training has ended"
                scancel --me --name="$SLURM_JOB_NAME" --state=PENDING || true
                kill -TERM $$
                return
            fi
            read -r _ start end < <(grep "^$SLURM_JOB_ID " <<< "$jobs") || true
            if ! $has_successor && is_time_to_hand_over "$start" "$end"; then
                sbatch --export=ALL "${options[@]}" --job-name="$SLURM_JOB_NAME" "$0" "${arguments[@]}" &&
                    has_successor=true
            fi
        fi
        sleep $POLL_SECONDS
    done
}

is_time_to_hand_over() {
    [[ $1 =~ ^[0-9]+$ && $2 =~ ^[0-9]+$ ]] || return
    local left=$(($2 - $(date +%s)))
    ((left < HANDOVER_SECONDS && left < ($2 - $1) * 2 / 3))
}

# Slurm signals the server too. A second SIGTERM would end its drain, whereas SIGHUP only starts one.
server='' is_stopping=false
trap 'is_stopping=true; kill -HUP $server 2> /dev/null || true' TERM
watch_queue &
watcher=$!
trap 'kill $watcher 2> /dev/null || true' EXIT

status=0
for ((restarts = 0; restarts <= MAX_RESTARTS; restarts++)); do
    # Free ports let several servers share a node.
    batchserver --host 0.0.0.0 --port 0 --workers "${SLURM_CPUS_PER_TASK:-auto}" \
        --register "${BATCHSERVER_SERVERS#dir:}" server.status_port=0 "$@" &
    server=$!
    ! $is_stopping || kill -HUP $server
    wait $server && status=0 || status=$?
    if $is_stopping; then
        wait $server || true
        exit 0
    fi
    # An error would only happen again. A kill, as for memory, may not.
    ((status > 128)) || break
    echo "the server was killed by signal $((status - 128))"
done
exit $status
