#!/usr/bin/env bash
# Builds the guest image for one Slurm release, unless it is cached, and prints its folder.
# usage: image.sh 22.05|24.11|26.05|torch
set -euo pipefail

release=${1:?usage: image.sh 22.05|24.11|26.05|torch}
here=$(cd "$(dirname "$0")" && pwd)
cache=${PREFLIGHT_LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/slurm-preflight}

# One cluster has a kernel that is older than RHEL 9's. old-kernel.sh installs it, and needs only this package.
for_the_kernel=linux-image-amd64
[ "$release" != 22.05 ] || for_the_kernel=initramfs-tools

packages=(
  systemd-sysv udev dbus kmod iproute2 procps openssh-server "$for_the_kernel" nftables strace
  slurmctld slurmd slurm-client libslurm-dev munge
  rdma-core ibverbs-utils ibverbs-providers libibverbs-dev
  gcc libc6-dev python3 bubblewrap crun
  openmpi-bin libopenmpi-dev mpich libmpich-dev libpmix-dev
)
case $release in
  22.05) suite=bookworm ;;
  24.11) suite=trixie packages+=(slurmdbd mariadb-server) ;;
  26.05) suite=forky ;;
  torch) suite=trixie packages+=(python3-torch python3-venv) ;;
  *) echo "image.sh: no image for '$release'; choose 22.05, 24.11, 26.05 or torch" >&2; exit 2 ;;
esac

# shellcheck source=tests/lab/as-root.sh
. "$here/as-root.sh"
digest() { sha256sum | cut -c1-12; }

# Raise the number when build_image or old-kernel.sh changes what ends up in the image.
image=$cache/$release-$(echo "1 $suite ${packages[*]}" | digest)

build_image() {
  echo "lab: building the $release image from Debian $suite in $image (a few minutes, as root)" >&2
  as_root rm -rf "$image"
  mkdir -p "$image"
  ssh-keygen -q -t ed25519 -N '' -C lab -f "$image/key"
  local root=$image/root options=()
  # mmdebstrap does not inherit the host's apt settings.
  while read -r setting; do options+=("--aptopt=$setting"); done \
    < <(apt-config dump | grep -E '^Acquire::(Check-Valid-Until|https?::Proxy) ' || true)
  [ "$release" != 22.05 ] ||
    options+=("--customize-hook=chroot \"\$1\" sh -c \"\$(cat '$here/old-kernel.sh')\" sh '${PREFLIGHT_LAB_OLD_MIRROR:-}'")
  as_root mmdebstrap --variant=apt --include="${packages[*]}" "${options[@]}" \
    --dpkgopt='force-unsafe-io' --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' "$suite" "$root" 2>&1 |
    tee "$image/build.log" | { grep --line-buffered -E '^[IEW]: ' >&2 || true; }

  as_root chroot "$root" sh -eu <<SETUP >> "$image/build.log" 2>&1 || { tail "$image/build.log" >&2; exit 1; }
useradd --create-home --uid 1000 --shell /bin/bash alice
for home in /root /home/alice; do
  mkdir -p \$home/.ssh
  echo '$(cat "$image/key.pub")' > \$home/.ssh/authorized_keys
done
chown -R alice: /home/alice
rm -f /etc/hostname
printf '127.0.0.1 localhost\n10.77.0.1 n1\n10.77.0.2 n2\n' > /etc/hosts
printf '[Match]\nName=eth0\n[Network]\nAddress=10.0.2.15/24\nLinkLocalAddressing=no\n' \
  > /etc/systemd/network/eth0.network
printf 'UsePAM no\nPasswordAuthentication no\nMaxSessions 64\n' > /etc/ssh/sshd_config.d/lab.conf
usermod -p '*' alice
systemctl enable systemd-networkd
systemctl disable slurmd slurmctld
[ $release != 24.11 ] || systemctl disable slurmdbd mariadb
systemctl mask systemd-networkd-wait-online apt-daily.timer apt-daily-upgrade.timer \
  dpkg-db-backup.timer fstrim.timer e2scrub_all.timer e2scrub_reap getty@tty1 ldconfig
SETUP
  as_root cp "$root"/boot/vmlinuz-* "$image/kernel"
  as_root cp "$root"/boot/initrd.img-* "$image/initrd"
  as_root chown "$(id -u)" "$image"/{kernel,initrd}
  [ "$release" = torch ] || make_disk
  touch "$image/complete"
}

make_disk() {
  as_root rm -rf "$image/disk" "$image"/booted-*
  as_root mke2fs -q -t ext4 -d "$image/root" "$image/disk" 8G >&2
  as_root chown "$(id -u)" "$image/disk"
}

# Compiled in the image's root on the host, which is far faster than under emulation.
build_programs() {
  local stamp
  stamp=$image/programs-$(cat "$here"/programs/* | digest)
  [ ! -e "$stamp" ] || return 0
  echo "lab: compiling the test programs for $release (as root)" >&2
  as_root rm -rf "$image/root/lab" "$image"/programs-*
  as_root cp -r "$here/programs" "$image/root/lab"
  as_root chroot "$image/root" sh -c 'cd /lab && sh build.sh' >&2
  touch "$stamp"
}

# Leaves the package in /tmp/fetch of the image's root, both packed and unpacked.
fetch() {
  echo "lab: fetching Debian's $1 for $release (as root)" >&2
  as_root chroot "$image/root" sh -eus "$1" >&2 <<'FETCH'
rm -rf /tmp/fetch; mkdir -p /tmp/fetch/lists/partial; cd /tmp/fetch
for action in update "download $1"; do
  apt-get -qq -o Dir::State::Lists=/tmp/fetch/lists -o Dir::Cache=/tmp/fetch -o APT::Sandbox::User=root $action
done
dpkg-deb -x "$1"_*.deb tree
FETCH
}

# Only unpacked, and copied into the guests at each start, so that it needs no new disk and no new boot.
fetch_mpi4py() {
  [ ! -e "$image/mpi4py/complete" ] || return 0
  fetch python3-mpi4py
  mkdir -p "$image/mpi4py"
  cp -r "$image/root/tmp/fetch/tree/usr/lib/python3/dist-packages" "$image/mpi4py/"
  as_root rm -rf "$image/root/tmp/fetch"
  touch "$image/mpi4py/complete"
}

# The tests of the failure mail install it themselves.
fetch_sudo() {
  [ ! -e "$image/sudo.deb" ] || return 0
  fetch sudo
  cp "$image"/root/tmp/fetch/sudo_*.deb "$image/sudo.part"
  as_root rm -rf "$image/root/tmp/fetch"
  mv "$image/sudo.part" "$image/sudo.deb"
}

# Too large to copy in at each start, so a change here makes a new disk.
add_extras() {
  local stamp
  stamp=$image/extras-$(cat "$here/extras.sh" "$here/programs/ping.c" | digest)
  [ ! -e "$stamp" ] || return 0
  rm -f "$image"/extras-*
  "$here/extras.sh" "$image/root" >&2
  make_disk
  touch "$stamp"
}

mkdir -p "$cache"
exec 9>"$cache/$release.lock"
flock 9
[ -e "$image/complete" ] || build_image
build_programs
fetch_mpi4py
fetch_sudo
[ "$release" != torch ] || add_extras
echo "$image"
