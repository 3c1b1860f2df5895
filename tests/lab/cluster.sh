#!/usr/bin/env bash
# Boots a two-node Slurm cluster in QEMU, runs a command on the host, and ends the guests.
# The command reaches them with: ssh -F "$PREFLIGHT_LAB/ssh" alice@n1
# usage: cluster.sh RELEASE COMMAND...
#   PREFLIGHT_LAB_ACCEL=kvm    where KVM works
#   PREFLIGHT_LAB_CGROUP=v1    boot with cgroup v1 (22.05 only: later systemd cannot)
#   PREFLIGHT_LAB_BARE=1       install nothing of ours
set -euo pipefail

release=${1:?usage: cluster.sh RELEASE COMMAND...}
shift
here=$(cd "$(dirname "$0")" && pwd)
image=$("$here/image.sh" "$release")
lab=$(mktemp -d)
export PREFLIGHT_LAB=$lab PREFLIGHT_LAB_RELEASE=${release/torch/24.11} PREFLIGHT_LAB_IMAGE=$image

guests=()
finish() {
  [ ${#guests[@]} = 0 ] || kill -KILL "${guests[@]}" 2>/dev/null || true
  wait 2>/dev/null
  rm -rf "$lab"
}
trap finish EXIT
trap 'exit 130' INT TERM HUP

is_listening() { [ -n "$(ss -Hltn "sport = :$1")" ]; }
base=$((20000 + RANDOM % 10000))
while is_listening $base || is_listening $((base + 1)) || is_listening $((base + 2)); do base=$((base + 3)); done

cat > "$lab/ssh" <<CONFIG
Host n1
  Port $((base + 1))
Host n2
  Port $((base + 2))
Host *
  HostName 127.0.0.1
  IdentityFile $image/key
  IdentitiesOnly yes
  BatchMode yes
  StrictHostKeyChecking no
  UserKnownHostsFile /dev/null
  KexAlgorithms curve25519-sha256
  LogLevel QUIET
  ControlMaster auto
  ControlPath $lab/%r@%n
  ControlPersist yes
CONFIG

boot() {
  local number=$1 link=$2 machine=(-accel "tcg,thread=multi" -cpu Nehalem) cgroup=
  [ "${PREFLIGHT_LAB_ACCEL:-}" != kvm ] || machine=(-accel kvm -cpu host)
  [ "${PREFLIGHT_LAB_CGROUP:-}" != v1 ] || cgroup=systemd.unified_cgroup_hierarchy=0
  # The parent-death signal ends a guest even if this script is killed outright.
  setpriv --pdeathsig KILL qemu-system-x86_64 -M q35 "${machine[@]}" -smp 2 -m 3072 \
    -nodefaults -display none -serial "file:$lab/n$number.console" \
    -kernel "$image/kernel" -initrd "$image/initrd" \
    -append "root=/dev/vda rw console=ttyS0 quiet loglevel=1 mitigations=off net.ifnames=0 apparmor=0 systemd.hostname=n$number $cgroup" \
    -drive "file=$image/disk,format=raw,if=virtio,snapshot=on" -device virtio-rng-pci \
    -netdev "user,id=host,restrict=on,hostfwd=tcp:127.0.0.1:$((base + number))-:22" \
    -device virtio-net-pci,netdev=host,romfile= \
    -netdev "socket,id=peer,$link=127.0.0.1:$base" \
    -device "virtio-net-pci,netdev=peer,mac=52:54:00:77:00:0$number,romfile=" </dev/null &
  guests+=($!)
}

await() {
  local what=$1 until=$((SECONDS + 600)) noted=$SECONDS
  shift
  until "$@"; do
    if ! kill -0 "${guests[@]}" 2>/dev/null || [ $SECONDS -gt $until ]; then
      echo "lab: gave up waiting for $what" >&2
      tail -n 20 "$lab"/*.console >&2
      exit 1
    fi
    [ $((SECONDS - noted)) -lt 15 ] || { echo "lab: waiting for $what" >&2; noted=$SECONDS; }
    sleep 0.5
  done
}
on() { ssh -F "$lab/ssh" -o ConnectTimeout=10 "root@$1" "${@:2}"; }
nodes_are_idle() { [ "$(on n1 sinfo -h -p main -o %t/%D 2>/dev/null)" = idle/2 ]; }

[ -n "${PREFLIGHT_LAB_BARE:-}" ] || "$here/deploy.sh" build
echo "lab: booting two guests with Slurm $PREFLIGHT_LAB_RELEASE" >&2
boot 1 listen
await "the first guest's network" is_listening $base
boot 2 connect
setups=()
for node in n1 n2; do
  await "$node to boot" on $node true
  tar -c -C "$here/../../slurm-conf" . -C "$here" node.sh |
    on $node 'mkdir /root/conf && tar -x --no-same-owner -C /root/conf && sh /root/conf/node.sh' &
  setups+=($!)
done
for setup in "${setups[@]}"; do wait "$setup"; done
tar -c -C "$image/root" lab | on n1 tar -x -C /
tar -c -C "$image/root" lab | on n2 tar -x -C /
[ -n "${PREFLIGHT_LAB_BARE:-}" ] || "$here/deploy.sh" install
await "Slurm" nodes_are_idle
echo "lab: the cluster is up after $SECONDS s" >&2

"$@"
