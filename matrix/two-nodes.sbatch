#!/usr/bin/env bash
# Submit from the repository's root. If the nodes have no network, first run, where there is one:
#   SEQCHECK_CACHE=$PWD/seqcheck-cache seqcheck matrix matrix/gpu.toml --build
#SBATCH --job-name=seqcheck
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=02:00:00
#SBATCH --requeue
set -euo pipefail

SEQCHECK_SECRET=$(openssl rand -hex 16)
FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# By address: a node's own name often resolves, on that node, to loopback.
# Without --ntasks, srun takes the job's SLURM_NTASKS, and prints the address once for each.
FIRST_ADDRESS=$(srun --nodes=1 --ntasks=1 --nodelist="$FIRST_NODE" hostname -I | cut -d ' ' -f 1)
export SEQCHECK_SECRET FIRST_ADDRESS SEQCHECK_CACHE=$PWD/seqcheck-cache

# Some releases of Slurm do not pass the number of CPUs on to srun.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c 'seqcheck matrix matrix/gpu.toml --device cuda --resume \
    --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" --rdzv-endpoint "$FIRST_ADDRESS:29400"'
