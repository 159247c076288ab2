#!/usr/bin/env bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
set -euo pipefail

# A new secret for each attempt, which srun passes to every rank.
LOCKSTEP_TOKEN=$(head -c 32 /dev/urandom | base64)
export LOCKSTEP_TOKEN

# All nodes must see the checkpoint folder. With the replica count fixed, any number of nodes gives the same weights.
srun lockstep train --tcp --replicas 8 --checkpoint run "$@"
