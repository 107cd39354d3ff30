#!/usr/bin/env bash
# Trains under SLURM, and continues after a pre-emption or the time limit. From the repository:
#
#     sbatch --partition=NAME train.sbatch data=folder data.root=PATH model=resnet50
#
# Fit the first four lines to your cluster.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append

# Requeueing sends the ranks SIGTERM, on which they save. The job's number, and so its folder, stay.
requeue() { scontrol requeue "$SLURM_JOB_ID"; }
trap requeue USR1 # the time limit is near
trap : TERM       # stay until the ranks have saved: SLURM kills what a script leaves behind

# One torchrun on each node. The first to exit must not cut another's checkpoint short.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 \
    .venv/bin/torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=auto --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="$(hostname):$((20000 + SLURM_JOB_ID % 10000))" \
    train.py "run_dir=runs/slurm-$SLURM_JOB_ID" "$@" &

# bash runs a trap only between commands or in `wait`, and a trap ends the `wait`.
while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done

# With a grace time, the ranks stop before SLURM requeues the job, which would count as a failure.
if ((status)) && scontrol show job "$SLURM_JOB_ID" | grep -q ' PreemptTime=[0-9]'; then
    requeue
fi
exit "$status"
