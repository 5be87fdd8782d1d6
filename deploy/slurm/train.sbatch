#!/bin/bash
#SBATCH --job-name=my-model
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --requeue
set -euo pipefail

# A collector outside the job, such as the systemd one, outlives it and so can tell of its death.
export GRADVITALS_ENDPOINT=tcp://collector.example.com:5557
GRADVITALS_TOKEN=$(cat ~/.config/gradvitals/token)
export GRADVITALS_TOKEN
# A requeued job keeps its id, and so goes on as the same run.
export GRADVITALS_RUN="$SLURM_JOB_NAME-$SLURM_JOB_ID"

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=gpu \
  --rdzv-backend=c10d --rdzv-endpoint="$first_node:29500" --rdzv-id="$SLURM_JOB_ID" train.py
