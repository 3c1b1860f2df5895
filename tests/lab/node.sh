#!/bin/sh
# Runs in a guest after boot: the cluster's network, Soft-RoCE, made-up GPU nodes, and Slurm.
# usage: node.sh NODES
set -eu

# What follows would damage any other machine. cluster.sh names each guest on its kernel's command line.
if ! grep -q 'systemd\.hostname=n[0-9]$' /proc/cmdline; then
  echo "node.sh runs only inside a guest of the test cluster. Use tests/lab/cluster.sh." >&2
  exit 1
fi

number=$(hostname | tr -d n)
ip address add "10.77.0.$number/24" dev eth1
ip link set eth1 up
modprobe dummy numdummies=0
rdma link add rxe0 type rxe netdev eth1

mknod -m 666 /dev/nvidia0 c 195 0
mknod -m 666 /dev/nvidia1 c 195 1
mknod -m 666 /dev/nvidiactl c 195 255
mknod -m 666 /dev/lab-nic c 231 194
mount -o remount,size=4G /dev/shm

# A healthy login shell. Tests lower the limit themselves.
prlimit --pid "$(cat /run/sshd.pid)" --memlock=unlimited
mkdir -p /etc/systemd/logind.conf.d
printf '[Login]\nRemoveIPC=no\n' > /etc/systemd/logind.conf.d/lab.conf

mkdir -p /etc/slurm/plugstack.conf.d
cd /root/conf
sed -i "s/n\[1-2\]/n[1-$1]/" slurm.conf
echo '10.77.0.3 n3' >> /etc/hosts
# Most sites keep accounts, so the main cluster does too. Only its image has slurmdbd.
if command -v slurmdbd >/dev/null; then
  printf '%s\n' AccountingStorageType=accounting_storage/slurmdbd AccountingStorageHost=n1 \
    AccountingStorageEnforce=limits,qos >> slurm.conf
fi
cp slurm.conf cgroup.conf gres.conf plugstack.conf /etc/slurm/
# As before 25.11. Otherwise the kernel now and then kills slurmstepd along with a victim, plugin or not.
echo SLURMSTEPD_OOM_ADJ=-1000 >> /etc/default/slurmd
udevadm settle
if [ "$number" = 1 ]; then
  if command -v slurmdbd >/dev/null; then sh accounting.sh; fi
  systemctl start slurmctld
fi
systemctl start slurmd
