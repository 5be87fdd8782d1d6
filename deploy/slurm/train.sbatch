#!/bin/bash
#SBATCH --job-name=my-model
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=512G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Fit the sizes above to your nodes. A node's one task is torchrun, so its eight ranks share the task's CPUs and the
# node's memory. Without --open-mode, a requeued job would erase the log, and the alert in it.
set -euo pipefail

# Unless this is set, torchrun gives each rank one thread.
export OMP_NUM_THREADS=$((SLURM_CPUS_PER_TASK / SLURM_GPUS_ON_NODE))

# A collector outside the job, such as the systemd one, outlives it and so can tell of its death.
export GRADVITALS_ENDPOINT=tcp://collector.example.com:5557
GRADVITALS_TOKEN=$(cat ~/.config/gradvitals/token)
export GRADVITALS_TOKEN
# A requeued job keeps its id, and so goes on as the same run.
export GRADVITALS_RUN="$SLURM_JOB_NAME-$SLURM_JOB_ID"

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# In Slurm 22.05 and 23.02, srun does not inherit --cpus-per-task. It does inherit an --export=NONE from sbatch.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL \
  torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=gpu \
  --rdzv-backend=c10d --rdzv-endpoint="$first_node:29500" --rdzv-id="$SLURM_JOB_ID" train.py
