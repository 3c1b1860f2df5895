#!/usr/bin/env bash
# Boots a two-node Slurm cluster in QEMU, runs a command on the host, and ends the guests.
# The command reaches them with: ssh -F "$PREFLIGHT_LAB/ssh" alice@n1
# If the command is cluster.sh again, the tests get both clusters, from $PREFLIGHT_LABS.
# usage: cluster.sh RELEASE COMMAND...
#   PREFLIGHT_LAB_ACCEL=kvm    where KVM works
#   PREFLIGHT_LAB_CGROUP=v1    boot with cgroup v1 (22.05 only: later systemd cannot)
#   PREFLIGHT_LAB_NODES=3      add a third guest, n3
#   PREFLIGHT_LAB_BARE=1       install nothing of ours
#   PREFLIGHT_LAB_PROFILE=release   install the release build, which has no fault injection
#   PREFLIGHT_LAB_OLD_MIRROR=URL    where the 22.05 image gets Debian 11's kernel, if the usual mirror has dropped it
set -euo pipefail

arguments=("$@")
release=${1:?usage: cluster.sh RELEASE COMMAND...}
shift
here=$(cd "$(dirname "$0")" && pwd)
image=$("$here/image.sh" "$release")
lab=$(mktemp -d)
[ "$release" != torch ] || release=24.11
export PREFLIGHT_LAB=$lab PREFLIGHT_LAB_RELEASE=$release PREFLIGHT_LAB_IMAGE=$image

export PREFLIGHT_LAB_NODES=${PREFLIGHT_LAB_NODES:-2}
nodes=(n1 n2)
[ "$PREFLIGHT_LAB_NODES" != 3 ] || nodes+=(n3)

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
while [ -n "$(ss -Hltn "sport >= :$base and sport <= :$((base + 4))")" ]; do base=$((base + 5)); done

cat > "$lab/ssh" <<CONFIG
Host n1
  Port $((base + 1))
Host n2
  Port $((base + 2))
Host n3
  Port $((base + 3))
Host *
  HostName 127.0.0.1
  IdentityFile $image/key
  IdentitiesOnly yes
  BatchMode yes
  StrictHostKeyChecking no
  UserKnownHostsFile /dev/null
  KexAlgorithms curve25519-sha256
  LogLevel QUIET
  ServerAliveInterval 30
  ServerAliveCountMax 4
  ControlMaster auto
  ControlPath $lab/%r@%n
  ControlPersist yes
CONFIG

machine=(-accel "tcg,thread=multi" -cpu Nehalem)
[ "${PREFLIGHT_LAB_ACCEL:-}" != kvm ] || machine=(-accel kvm -cpu host)
machine+=(-M q35 -smp 2 -m 3072 -nodefaults -display none -device virtio-rng-pci)
# Without address randomisation, the emulator translates each program once and not at every start.
kernel_line="root=/dev/vda rw console=ttyS0 quiet loglevel=1 mitigations=off norandmaps net.ifnames=0 apparmor=0"
[ "${PREFLIGHT_LAB_CGROUP:-}" != v1 ] || kernel_line+=" systemd.unified_cgroup_hierarchy=0"
# Booting takes minutes under emulation, so the freshly booted guests are saved and resumed.
saved=$image/booted-$({ qemu-system-x86_64 --version; echo "${machine[*]} $kernel_line"; } | sha256sum | cut -c1-12)${nodes[2]:+-three}

# usage: start_guest NUMBER listen|connect save|resume
start_guest() {
  local number=$1 disk=$saved/n$1.qcow2 state=(-monitor "pipe:$lab/n$1.monitor")
  [ "$3" = save ] || { disk+=,snapshot=on state=(-incoming "exec:cat '$saved/n$number.memory'"); }
  local wire=(-netdev "socket,id=peer,$2=127.0.0.1:$((number == 3 ? base + 4 : base))")
  # A socket joins two guests only, so with three the first has a hub.
  [ "$number/${#nodes[@]}" != 1/3 ] || wire=(
    -netdev "hubport,id=peer,hubid=0"
    -netdev "socket,id=to2,listen=127.0.0.1:$base" -netdev "hubport,id=port2,hubid=0,netdev=to2"
    -netdev "socket,id=to3,listen=127.0.0.1:$((base + 4))" -netdev "hubport,id=port3,hubid=0,netdev=to3"
  )
  # The parent-death signal ends a guest even if this script is killed outright.
  setpriv --pdeathsig KILL qemu-system-x86_64 "${machine[@]}" "${state[@]}" \
    -kernel "$image/kernel" -initrd "$image/initrd" -append "$kernel_line systemd.hostname=n$number" \
    -serial "file:$lab/n$number.console" -drive "format=qcow2,if=virtio,file=$disk" \
    -netdev "user,id=host,restrict=on,hostfwd=tcp:127.0.0.1:$((base + number))-:22" \
    -device virtio-net-pci,netdev=host,romfile= \
    "${wire[@]}" \
    -device "virtio-net-pci,netdev=peer,mac=52:54:00:77:00:0$number,romfile=" </dev/null 9>&- &
  guests+=($!)
}

# The emulator's threads now and then race with the kernel as it patches its own code.
boot_again_after_a_panic() {
  grep -qs 'Kernel panic' "$lab"/*.console || return 0
  [ "${PREFLIGHT_LAB_PANICS:-0}" -lt 3 ] || { tail -n 20 "$lab"/*.console >&2; exit 1; }
  echo "lab: a guest's kernel has panicked, so all guests start again" >&2
  finish
  exec 9>&-
  PREFLIGHT_LAB_PANICS=$((${PREFLIGHT_LAB_PANICS:-0} + 1)) exec "$0" "${arguments[@]}"
}

await() {
  local what=$1 until=$((SECONDS + 600)) noted=$SECONDS
  shift
  until "$@"; do
    boot_again_after_a_panic
    if ! kill -0 "${guests[@]}" 2>/dev/null || [ $SECONDS -gt $until ]; then
      echo "lab: gave up waiting for $what" >&2
      tail -n 20 "$lab"/*.console >&2
      exit 1
    fi
    [ $((SECONDS - noted)) -lt 15 ] || { echo "lab: waiting for $what" >&2; noted=$SECONDS; }
    sleep 0.5
  done
}
on() { ssh -F "$lab/ssh" -o ConnectTimeout=10 "root@$1" "${@:2}" 9>&-; }
nodes_are_idle() { [ "$(on n1 sinfo -h -p main -o %t/%D 2>/dev/null)" = "idle/${#nodes[@]}" ]; }
has_ended() { ! kill -0 "$1" 2>/dev/null; }
# usage: watched WHAT COMMAND...     (a command in a guest that has panicked would never end)
watched() {
  "${@:2}" &
  local command=$!
  await "$1" has_ended $command
  wait $command
}

start_guests() {
  start_guest 1 listen "$1"
  await "the first guest's network" is_listening $base
  start_guest 2 connect "$1"
  if [ ${#nodes[@]} = 3 ]; then
    await "the first guest's hub" is_listening $((base + 4))
    start_guest 3 connect "$1"
  fi
  for node in "${nodes[@]}"; do await "$node to answer" on "$node" true; done
}

boot_and_save() {
  echo "lab: booting ${#nodes[@]} guests with Slurm $PREFLIGHT_LAB_RELEASE for the first time (a few minutes)" >&2
  mkdir -p "$saved"
  for node in "${nodes[@]}"; do
    qemu-img create -q -f qcow2 -F raw -b "$image/disk" "$saved/$node.qcow2"
    mkfifo "$lab/$node".monitor.{in,out}
  done
  start_guests save
  for node in "${nodes[@]}"; do
    watched "$node to finish booting" on "$node" 'systemctl is-system-running --wait >/dev/null; modprobe -a rdma_rxe rdma_ucm fuse && sync'
    ssh -F "$lab/ssh" -O exit "root@$node"
    printf '%s\n' "migrate_set_parameter max-bandwidth 10G" "migrate \"exec:cat >'$saved/$node.memory'\"" quit \
      > "$lab/$node.monitor.in"
    cat "$lab/$node.monitor.out" > /dev/null
  done
  wait "${guests[@]}"
  guests=()
  touch "$saved/complete"
}

[ -n "${PREFLIGHT_LAB_BARE:-}" ] || "$here/deploy.sh" build
exec 9> "$saved.lock"
flock 9
[ -e "$saved/complete" ] || boot_and_save
exec 9>&-
echo "lab: starting ${#nodes[@]} guests with Slurm $PREFLIGHT_LAB_RELEASE" >&2
start_guests resume
setups=()
for node in "${nodes[@]}"; do
  tar -c -C "$here/../../slurm-conf" . -C "$here" node.sh accounting.sh |
    on "$node" "date -s @$(date +%s) >/dev/null; mkdir /root/conf; tar -x -m --no-same-owner -C /root/conf && sh /root/conf/node.sh ${#nodes[@]}" &
  setups+=($!)
done
for setup in "${setups[@]}"; do
  await "the guests' setup" has_ended "$setup"
  wait "$setup"
done
for node in "${nodes[@]}"; do
  tar -c -C "$image/root" lab | on "$node" tar -x -C /
  tar -c -C "$image/mpi4py" dist-packages | on "$node" tar -x --no-same-owner -C /usr/lib/python3
done
[ -n "${PREFLIGHT_LAB_BARE:-}" ] || "$here/deploy.sh" install
await "Slurm" nodes_are_idle
echo "lab: the cluster is up after $SECONDS s" >&2

export PREFLIGHT_LABS=$lab${PREFLIGHT_LABS:+:$PREFLIGHT_LABS}
"$@"
