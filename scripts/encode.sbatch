#!/usr/bin/env bash
# One job over several nodes:
#     sbatch scripts/encode.sbatch 'data/{00000..09999}.tar' --out latents --recipe sdxl
# An array of one-node jobs, which a busy cluster starts sooner:
#     sbatch --nodes=1 --array=1-16 scripts/encode.sbatch 'data/{00000..09999}.tar' --out latents
# Only the tasks of that array that have failed:
#     WHOLE_ARRAY=1-16 sbatch --nodes=1 --array=3,7 scripts/encode.sbatch 'data/{00000..09999}.tar' --out latents
# A requeued or resubmitted job goes on where the last one stopped, on any number of nodes.
# It starts one process for each GPU. To start another number on each node, set NPROC.

#SBATCH --job-name=wdsprep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=96
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail

refuse() {
    echo "error: $*" >&2
    exit 2
}

# An array's first index is part 0, whatever that index is.
if [[ -n "${SLURM_ARRAY_TASK_ID:-}" ]]; then
    first=$SLURM_ARRAY_TASK_MIN
    last=$SLURM_ARRAY_TASK_MAX
    if [[ -n "${WHOLE_ARRAY:-}" ]]; then
        [[ $WHOLE_ARRAY =~ ^([0-9]+)-([0-9]+)(%[0-9]+)?$ ]] ||
            refuse "WHOLE_ARRAY is $WHOLE_ARRAY; set it to the range of the whole array, such as 1-16"
        first=$((10#${BASH_REMATCH[1]}))
        last=$((10#${BASH_REMATCH[2]}))
        ((first <= SLURM_ARRAY_TASK_ID && SLURM_ARRAY_TASK_ID <= last)) ||
            refuse "task $SLURM_ARRAY_TASK_ID is not in WHOLE_ARRAY=$WHOLE_ARRAY; correct that, or --array"
    elif ((SLURM_ARRAY_TASK_COUNT != last - first + 1)); then
        refuse "this array's indices have gaps, so the number of parts is unknown." \
            "To run some tasks of an array again, name its whole range, as in: WHOLE_ARRAY=1-16 sbatch --array=3,7 ..."
    fi
    set -- "$@" --part "$((SLURM_ARRAY_TASK_ID - first))/$((last - first + 1))"
fi

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
port=$((20000 + SLURM_JOB_ID % 10000))

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc_per_node="${NPROC:-gpu}" \
    --rdzv_backend=c10d --rdzv_id="$SLURM_JOB_ID" --rdzv_endpoint="$head:$port" \
    -m wdsprep.encode "$@"
