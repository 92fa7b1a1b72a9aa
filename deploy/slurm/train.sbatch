#!/bin/bash
# The example trainer, with one rank for each GPU. From the repository's root:
#
#   deploy/slurm/submit.sh RUN imagenet_pyramid.yaml -- deploy/slurm/train.sbatch [arguments of examples/train.py]
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
# Without this, many clusters reserve all of a node's memory, so the job cannot start beside a server.
#SBATCH --mem=64G
#SBATCH --time=2-00:00:00
#SBATCH --requeue
set -euo pipefail

: "${BATCHSERVER_SERVERS:?submit this with submit.sh}"
# This script runs on the job's first node, as rank 0 does. Slurm's name for a node may be unknown to DNS.
MASTER_ADDR=$(hostname)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
# In Slurm 22.05 to 23.02, srun does not inherit --cpus-per-task, and would give each rank one core.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 bash -c \
    'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID exec python "$@"' rank \
    examples/train.py --server "$BATCHSERVER_SERVERS" "$@"
