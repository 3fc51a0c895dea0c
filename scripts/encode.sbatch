#!/usr/bin/env bash
# One job over several nodes:
#     sbatch scripts/encode.sbatch 'data/{00000..09999}.tar' --out latents --recipe sdxl
# Independent one-node jobs, which a busy cluster starts sooner:
#     sbatch --nodes=1 --array=0-15 scripts/encode.sbatch 'data/{00000..09999}.tar' --out latents
# A requeued or resubmitted job goes on where the last one stopped, on any number of nodes.

#SBATCH --job-name=wdsprep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=96
#SBATCH --time=04:00:00
#SBATCH --requeue

set -euo pipefail

if [[ -n "${SLURM_ARRAY_TASK_ID:-}" ]]; then
    set -- "$@" --part "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"
fi
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc_per_node="${NPROC:-gpu}" \
    --rdzv_backend=c10d --rdzv_id="$SLURM_JOB_ID" --rdzv_endpoint="$head:$((20000 + SLURM_JOB_ID % 10000))" \
    -m wdsprep.encode "$@"
