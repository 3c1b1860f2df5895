#!/usr/bin/env bash
# A tour of the plugin on the test cluster. Run it with `make demo`.
set -euo pipefail

say() { printf '\n# %s\n' "$1"; }
# usage: show USER@NODE EXPECTED_EXIT COMMAND
show() {
  local code=0
  echo "$1\$ $3"
  ssh -n -F "$PREFLIGHT_LAB/ssh" "$1" "exec 2>&1; PATH=/lab:\$PATH; $3" || code=$?
  echo "[exit $code]"
  [[ $code =~ ^($2)$ ]] || { echo "demo: that should have ended with $2" >&2; exit 1; }
}
# usage: quietly COMMAND < INPUT     (on both nodes, which share no files)
quietly() {
  local input
  input=$(cat)
  for node in n1 n2; do ssh -F "$PREFLIGHT_LAB/ssh" "alice@$node" "$1" <<<"$input"; done
}

# Slurm makes a requeued job wait for two minutes, which the tour cuts short.
await_jobs() { ssh -F "$PREFLIGHT_LAB/ssh" alice@n1 bash < "$(dirname "$0")/await-no-jobs.sh"; }

say "A job asks for too little memory. It is killed, grows, and completes. Its output has both runs:"
show alice@n1 0 'sbatch -w n1 -o /tmp/job.out --mem=100M --oom-requeue=1G --wrap "hog 150"'
await_jobs
show alice@n1 0 'cat /tmp/job.out; grep -q oom-kill /tmp/job.out && grep -q survived /tmp/job.out'
say "The login shell may lock 8 MiB, and srun copies that to the nodes. A real RDMA program fails:"
show alice@n1 1 'ulimit -l 8192; srun -N2 --preflight=off register 64'
say "The same step is refused before it starts, with the cause:"
show alice@n1 78 'ulimit -l 8192; srun -N2 --preflight=strict register 64'
say "The same step, repaired:"
show alice@n1 0 'ulimit -l 8192; srun -N2 --preflight=strict --preflight-fix register 64'
say "A Python job imports mpi4py, and srun gives it no PMI. It would run as two copies of rank 0:"
quietly 'cat > /tmp/train.py' <<'PYTHON'
import sys, time
from mpi4py import MPI
print("rank", MPI.COMM_WORLD.rank, "of", MPI.COMM_WORLD.size, flush=True)
time.sleep(int(sys.argv[1]))
PYTHON
show alice@n1 78 'srun -N2 --mpi=none --preflight=strict python3 /tmp/train.py 600'
say "A wrapper hides the program from the checks. The fault is found while it runs, and the step is ended:"
quietly 'cat > /tmp/command' <<< 'python3 /tmp/train.py 600'
# shellcheck disable=SC2016 # The tasks expand it.
show alice@n1 '1|137' 'srun -N2 --mpi=none --preflight-end=mpi sh -c '\''eval "$(cat /tmp/command)"'\'
say "Users cannot open the RDMA device of n1. A batch job that lands there is requeued, and runs on n2:"
show root@n1 0 'chmod 600 /dev/infiniband/uverbs0'
show alice@n1 0 'sbatch -o /tmp/job.out --preflight=strict --preflight-require=rdma --preflight-requeue --wrap hostname'
await_jobs
show alice@n2 0 'cat /tmp/job.out'
show root@n1 0 'chmod 666 /dev/infiniband/uverbs0'
say "A child of rank 3 outgrows --mem. The other ranks would wait for ever, so the step is ended:"
# shellcheck disable=SC2016 # The tasks expand it.
show alice@n1 '1|137|253' 'srun -N2 -n4 --mem=64M --oom-kill-step sh -c "[ \$SLURM_PROCID = 3 ] && hog 100; sleep infinity"'
say "A job fails for a reason of its own. why quotes the error:"
show alice@n1 0 'cd /tmp; sbatch --parsable -w n1 --wrap "python3 -c \"import torch\"" > failed'
await_jobs
# shellcheck disable=SC2016 # The guest expands it.
show alice@n1 0 'slurm-preflight why $(cat /tmp/failed)'
say "An array has asked for far too much. usage says what to request:"
# shellcheck disable=SC2016 # The tasks expand it.
show alice@n1 0 'cd /tmp; sbatch --parsable -w n1 -a 1-3 --mem=1G -t 60 --preflight-usage --wrap "hog \$((SLURM_ARRAY_TASK_ID * 30))" > array'
await_jobs
# shellcheck disable=SC2016 # The guest expands it.
show alice@n1 0 'slurm-preflight usage $(cat /tmp/array)'
say "What the admin finds in slurmd's log:"
show root@n2 0 'grep preflight: /var/log/slurm/slurmd.log'
show root@n2 0 'slurm-preflight log /var/log/slurm/slurmd.log'
