#!/usr/bin/env bash
#SBATCH --job-name yoke --ntasks-per-node 1 --exclusive --mem 0
# sbatch --nodes N --gpus-per-node G yoke.sbatch MODEL [OPTION...] serves one model on all N nodes.
# The options are those of `yoke serve`. `scancel --batch --signal TERM JOB` lets open requests end.
#   YOKE_CLUSTER=HOST:PORT  the first node's address, if not the one that Slurm knows, at port 50050
set -euo pipefail

if ((SLURM_JOB_NUM_NODES == 1)); then exec yoke serve "$@"; fi

read -r address < <(sinfo --noheader --Node --nodes "$SLURMD_NODENAME" --Format NodeAddr:255)
cluster=${YOKE_CLUSTER:-$address:50050}
members=$((SLURM_JOB_NUM_NODES - 1))
# The key is this job's alone, and travels through pipes, so it is in no file and no command line.
key=$(head -c 32 /dev/urandom | base64)

# Yoke pins its workers itself, and Slurm ends this step when the script ends. Nothing would start a
# lost member again, so that ends the job.
echo "$key" | srun --nodes "$members" --ntasks "$members" --exclude "$SLURMD_NODENAME" --cpu-bind none \
  --kill-on-bad-exit yoke join "$cluster" --cluster-key-file /dev/stdin || scancel "$SLURM_JOB_ID" &
exec yoke serve "$@" --hosts "$SLURM_JOB_NUM_NODES" --cluster "$cluster" --cluster-key-file <(echo "$key")
