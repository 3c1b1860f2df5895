#!/usr/bin/env bash
# Measures what needs real cgroups: the reaction to a kill, and the watcher's cost. Run by benches/run.sh.
set -euo pipefail

on() { ssh -F "$PREFLIGHT_LAB/ssh" "root@$1" "${@:2}"; }
median() { sort -n | awk '{ values[NR] = $1 } END { print values[int((NR + 1) / 2)] }'; }
line=/etc/slurm/plugstack.conf.d/zz-preflight.conf
plugin() {
  for node in n1 n2; do
    if [ "$1" = on ]; then on $node -n "[ -e $line ] || mv $line.off $line"; else on $node -n "[ ! -e $line ] || mv $line $line.off"; fi
  done
}

# Prints the median ratio of a command's time with the plugin to its time without. The two take turns.
launch_ratio() {
  on n1 bash -s "${ROUNDS:-21}" "$line" <<GUEST | median
cd /tmp
milliseconds() {
  start=\$(date +%s%N); runuser -u alice -- sh -c '$1' >/dev/null </dev/null; echo \$(((\$(date +%s%N) - start) / 1000000))
  while pgrep -f 'slurmstepd: .[0-9]' >/dev/null; do sleep 0.1; done
}
for _ in \$(seq \$((2 * \$1))); do
  ours=\$(milliseconds); mv \$2 \$2.off; bare=\$(milliseconds); mv \$2.off \$2
  awk "BEGIN { printf \"%.3f\n\", \$ours / \$bare }"
done
GUEST
}
echo "the default mode, srun with 1 task: $(launch_ratio 'srun -w n1 true') times"
echo "the default mode, srun with 32 tasks: $(launch_ratio 'srun -w n1 -O -n32 true') times"
on n1 -n 'runuser -u alice -- mkfifo /tmp/has-run'
echo "the default mode, from sbatch to the script's first command: $(launch_ratio 'sbatch -w n1 -o /dev/null --wrap "echo > has-run"; cat has-run') times"

# Both moments come from the kernel's log, so from one clock.
reaction() {
  on n1 bash -s "$1" <<'GUEST'
cd /tmp; dmesg -C
runuser -u alice -- srun -N2 --mem="$1" --oom-kill-step \
  sh -c '[ $SLURM_PROCID = 1 ] && exec sleep infinity; sleep 1; exec /lab/hog 1000' &>/dev/null </dev/null
echo step-ended > /dev/kmsg
dmesg | tr -d '[]' | awk '/Killed process/ && !killed { killed = $1 } /step-ended/ { print ($1 - killed) * 1000 }'
GUEST
}
for size in 32M 256M; do
  for _ in $(seq "${ROUNDS:-21}"); do
    for state in on off; do
      plugin $state
      reaction $size >> "$PREFLIGHT_LAB/$size-$state"
    done
  done
  ours=$(median < "$PREFLIGHT_LAB/$size-on") slurms=$(median < "$PREFLIGHT_LAB/$size-off")
  awk "BEGIN { printf \"from a kill at $size to the step's end: %d ms, and %d ms bare: %.2f times\n\", $ours, $slurms, $ours / $slurms }"
done

# Prints the peak memory in KiB and the page faults of a job with one step.
# usage: job_costs TASKS MODE COMMAND...
job_costs() {
  on n1 bash -s "$@" <<'GUEST'
cd /tmp
job=$(runuser -u alice -- salloc --no-shell -w n1 --mem=500M 2>&1 </dev/null | sed -n 's/.*Granted job allocation //p')
cgroup=$(echo /sys/fs/cgroup/system.slice/*slurmstepd.scope)/job_$job
# Slurm cannot remove the job's cgroup while this is in it.
mkdir -p "$cgroup/keep"
runuser -u alice -- env SLURM_PREFLIGHT="$2" srun --jobid="$job" -O -n"$1" "${@:3}" </dev/null
echo $(($(cat "$cgroup/memory.peak") / 1024)) "$(sed -n 's/^pgfault //p' "$cgroup/memory.stat")"
scancel "$job"
rmdir "$cgroup/keep"
GUEST
}
system_calls() {
  on n1 bash -s "$1" <<'GUEST'
cd /tmp
strace -f -qq -o calls -p "$(pgrep -xo slurmd)" &
until grep -q '^TracerPid:.[1-9]' "/proc/$(pgrep -xo slurmd)/status"; do sleep 0.2; done
runuser -u alice -- env SLURM_PREFLIGHT=strict srun -w n1 -O -n"$1" /bin/true </dev/null
until ! pgrep -f 'slurmstepd: .[0-9]' >/dev/null; do sleep 0.2; done
kill $!; wait; grep -vcE 'resumed>|^[0-9]+ +(---|\+\+\+)' calls
GUEST
}
for tasks in 1 32; do
  for _ in $(seq 9); do
    for state in on off; do
      plugin $state
      job_costs $tasks strict /bin/true >> "$PREFLIGHT_LAB/costs-$tasks-$state"
    done
  done
  for state in off on; do
    plugin $state
    cost() { cut -d ' ' -f "$1" "$PREFLIGHT_LAB/costs-$tasks-$state" | median; }
    echo "a job of $tasks tasks, plugin $state: peak $(cost 1) KiB, $(cost 2) page faults, $(system_calls $tasks) system calls on the node"
  done
done

# With or without the plugin, this peak differs by up to 18 MiB from one launch to the next, which hides what we add
# to a median. The highest peak is steady, and it is the one that a job's limit has to fit.
highest() { sort -n | tail -n 1; }
for _ in $(seq "${ROUNDS:-21}"); do
  for state in on off; do
    plugin $state
    job_costs 32 warn sleep 3 | cut -d ' ' -f 1 >> "$PREFLIGHT_LAB/alive-$state"
  done
done
echo "added to the peak of 32 tasks that stay alive, by default: $(($(highest < "$PREFLIGHT_LAB/alive-on") - $(highest < "$PREFLIGHT_LAB/alive-off"))) KiB"

plugin on
launch() { on n1 -n "cd /tmp; start=\$(date +%s%N); runuser -u alice -- srun -N2 --preflight --preflight-require=$1 true &>/dev/null; echo \$(((\$(date +%s%N) - start) / 1000000))"; }
for _ in $(seq "${ROUNDS:-21}"); do
  for need in rdma ping; do launch $need >> "$PREFLIGHT_LAB/$need"; done
done
on n2 -n 'tc qdisc add dev eth1 ingress; tc filter add dev eth1 ingress protocol ip u32 match ip dport 4791 0xffff action drop'
dead=$(for _ in 1 2 3 4 5; do launch ping; done | median)
on n2 -n 'tc qdisc delete dev eth1 ingress'
echo "a launch on two nodes: $(median < "$PREFLIGHT_LAB/rdma") ms, with a ping $(median < "$PREFLIGHT_LAB/ping") ms, and on a dead path $dead ms"

# usage: beside TASK <<< SCRIPT     (the script finds slurmstepd's /proc folder in $stepd)
beside() {
  on n1 bash <<GUEST
cd /tmp; rm -f started
runuser -u alice -- salloc -w n1 --mem=200M srun --mem=40M sh -c 'touch started; $1' &>/dev/null </dev/null &
until [ -e started ]; do sleep 0.2; done
sleep 2
stepd=/proc/\$(pgrep -nf 'slurmstepd: .[0-9]')
watcher=\$(grep -lx preflight \$stepd/task/*/comm | sed 's,/comm,,')
$(cat)
scancel -u alice; wait
GUEST
}
for state in off on; do
  plugin $state
  beside 'sleep infinity' <<'GUEST' > "$PREFLIGHT_LAB/memory-$state"
awk '/^(VmRSS|RssAnon)/ { printf "%d ", $2 } END { print "" }' $stepd/status
GUEST
done
cat "$PREFLIGHT_LAB"/memory-{off,on} | xargs |
  awk '{ printf "added to slurmstepd: %d KiB resident, of which %d KiB are not shared\n", $3 - $1, $4 - $2 }'
# The cgroup that slurmstepd and the inspections share, with MPICH's large library to judge.
beside 'UCX_TLS=self,sm exec /lab/ping-mpich /tmp/never idle' <<'GUEST'
cgroup=/sys/fs/cgroup$(sed -n 's/^0:://p' $stepd/cgroup)
sleep 25; echo "memory of slurmstepd with its inspections: peak $(($(cat $cgroup/memory.peak) / 1024)) KiB, now $(($(cat $cgroup/memory.current) / 1024)) KiB"
GUEST
for node in n1 n2; do on $node -n "sed -i '/^optional/s/$/ watch=off/' $line"; done
beside 'sleep infinity' <<'GUEST'
read -r _ _ before < $watcher/schedstat; sleep 20; read -r _ _ after < $watcher/schedstat
echo "the idle watcher, with watch=off: $((after - before)) wake-ups in 20 s"
GUEST
beside 'truncate -s 1T /var/tmp/churn; cat /var/tmp/churn' <<'GUEST'
sleep 5
read -r time _ runs < $watcher/schedstat; sleep 20; read -r time_after _ runs_after < $watcher/schedstat
awk "BEGIN { printf \"the watcher beside churning file cache: %.2f%% of a core, %d wake-ups in 20 s\n\", ($time_after - $time) / 2e8, $runs_after - $runs }"
GUEST
# With watch=off, the watcher does nothing else. Its pause between samples grows from 1 s to 5 s in the first five minutes.
for node in n1 n2; do on $node -n "sed -i '/^optional/s/$/ usage=log/' $line"; done
beside 'sleep infinity' <<'GUEST'
cost() {
  read -r time _ runs < $watcher/schedstat; sleep 60; read -r time_after _ runs_after < $watcher/schedstat
  awk "BEGIN { printf \"usage=log, $1: %.3f%% of a core (target 0.05%%), %d wake-ups in 60 s\n\", ($time_after - $time) / 6e8, $runs_after - $runs }"
}
cost "in a step's first minute"; sleep 240; cost "after five minutes"
GUEST
