#!/bin/bash
# One server for each task of the array. Submit it again to add servers, and scancel any of them at any time.
#
#   sbatch deploy/slurm/servers.sbatch RUN_FOLDER --config train.yaml [dotted.key=value ...]
#
#SBATCH --job-name=batchserver
#SBATCH --array=1-4
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=32G
#SBATCH --time=2-00:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@60
set -euo pipefail

run=${1:?give a folder that all nodes share, with the token in a file named token}
shift
export BATCHSERVER_TOKEN_FILE=$run/token

# Free ports, so that servers can share a node. With exec, Slurm's SIGTERM reaches the server, which drains.
exec batchserver --host 0.0.0.0 --port 0 --workers "${SLURM_CPUS_PER_TASK:-auto}" --register "$run/servers" \
    server.status_port=0 "$@"
