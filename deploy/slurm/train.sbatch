#!/bin/bash
# The example trainer, one rank for each GPU, fed by the servers that have registered in the run's folder.
#
#   sbatch deploy/slurm/train.sbatch RUN_FOLDER [arguments of examples/train.py]
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=2-00:00:00
#SBATCH --requeue
set -euo pipefail

run=${1:?give the folder that the servers were given}
shift
export BATCHSERVER_TOKEN_FILE=$run/token

# This script runs on the job's first node, as rank 0 does.
export MASTER_ADDR=$SLURMD_NODENAME MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
# In Slurm 22.05 to 23.02, srun does not inherit --cpus-per-task, and would give each rank one core.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 bash -c \
    'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID exec python "$@"' rank \
    examples/train.py --server "dir:$run/servers" --checkpoint "$run/checkpoints" "$@"
