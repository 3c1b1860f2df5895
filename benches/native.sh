#!/usr/bin/env bash
# Times launches on a Slurm that is not emulated: the 22.05 image's, in namespaces of its own.
# Its daemons run as an ordinary user and see no cgroup file system, so they can change nothing here.
# usage: [LAUNCHES=N] native.sh OUT_DIR [PEER]
set -euo pipefail

if [ "$1" != --inside ]; then
  cd "$(dirname "$0")/.."
  PREFLIGHT_LAB_IMAGE=$(tests/lab/image.sh 22.05)
  PREFLIGHT_LAB_IMAGE=$PREFLIGHT_LAB_IMAGE PREFLIGHT_LAB_RELEASE=22.05 PREFLIGHT_LAB_PROFILE=release tests/lab/deploy.sh build
  plugin=build/lab-22.05/spank_preflight.so
  echo "the plugin: $(($(stat -c %s $plugin) / 1024)) KiB"
  sudo=()
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  exec "${sudo[@]}" env LAUNCHES="${LAUNCHES:-}" unshare --mount --net --uts --ipc --pid --fork --kill-child \
    "$0" --inside "$PREFLIGHT_LAB_IMAGE/root" "$1/bench" $plugin "${@:2}"
fi

root=$2
hostname n1
ip link set lo up
ip link add eth0 type veth peer name eth1
ip address add 10.77.0.1/24 dev eth0
ip link set eth0 up
ip link set eth1 up
mount -t proc proc "$root/proc"
mount -t sysfs -o ro sysfs "$root/sys"
mount --rbind /dev "$root/dev"
for dir in sys/fs/cgroup dev/shm tmp; do mount -t tmpfs -o mode=1777 empty "$root/$dir"; done
install "$3" "$root/tmp/bench"
install "$4" "$root/tmp/spank_preflight.so"
install "${4%/*}/slurm-preflight" "$root/tmp/slurm-preflight"
cc -shared -fPIC -O2 -isystem "$root/usr/include" -o "$root/tmp/empty.so" -x c - <<'PLUGIN'
#include <slurm/slurm_version.h>
const char plugin_name[] = "empty", plugin_type[] = "spank";
const unsigned plugin_version = SLURM_VERSION_NUMBER;
int slurm_spank_init(void) { return 0; }
PLUGIN
if [ -n "${5:-}" ]; then
  install "$5" "$root/tmp/peer"
  # A task prolog that fails would fail the task.
  printf '#!/bin/sh\nbash /tmp/peer >/dev/null 2>&1\nexit 0\n' | install /dev/stdin "$root/tmp/prolog"
fi

chroot --userspec=alice "$root" env -i PATH=/usr/sbin:/usr/bin HOME=/tmp ROUNDS="${LAUNCHES:-1200}" bash -eu <<'SLURM'
mkdir -m 755 /tmp/slurm
cd /tmp/slurm
export SLURM_CONF=$PWD/slurm.conf
echo CgroupPlugin=cgroup/v1 > cgroup.conf
cat > slurm.conf <<CONF
ClusterName=bench
SlurmctldHost=n1
SlurmUser=alice
SlurmdUser=alice
AuthInfo=socket=$PWD/munge.socket
StateSaveLocation=$PWD
SlurmdSpoolDir=$PWD
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdLogFile=$PWD/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=n1 CPUs=64
PartitionName=main Nodes=n1 Default=YES
CONF
mungekey --keyfile=munge.key
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" --pid-file="$PWD/munge.pid" \
  --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld
slurmd
until [ "$(sinfo -h -o %t)" = idle ]; do
  [ $SECONDS -lt 60 ] || { tail ./*.log; exit 1; }
  sleep 0.2
done
# There is no cgroup to read here, which strict would say at every launch.
line='optional /tmp/spank_preflight.so skip=cgroup command=/tmp/slurm-preflight'
# A probe that cannot start would look fast.
echo "$line" > plugstack.conf
srun --preflight=report true </dev/null 2>&1 | grep -c 'OK shm' >/dev/null
/tmp/bench launch "$ROUNDS" plugstack.conf "$line" 'required /tmp/empty.so' $(ls /tmp/prolog 2>/dev/null)
SLURM
