#!/usr/bin/env bash
# Installs what a Debian or Ubuntu machine lacks for the demo and the tests, and says so first.
# usage: tools.sh [PACKAGE...]     (further packages)
set -euo pipefail

wanted=(
  gcc libc6-dev libclang-dev libibverbs-dev shellcheck squashfs-tools python3-pip python3-venv
  qemu-system-x86 qemu-utils mmdebstrap debian-archive-keyring e2fsprogs iproute2 openssh-client
  "$@"
)
# A site's own Slurm brings its headers, and the distribution's package would conflict with it.
[ -e /usr/include/slurm/spank.h ] || wanted+=(libslurm-dev)
if ! command -v apt-get >/dev/null; then
  echo "tools: this is not Debian or Ubuntu; make sure that you have: ${wanted[*]}" >&2
  exit 0
fi

missing=()
for package in "${wanted[@]}"; do
  [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
done
[ ${#missing[@]} != 0 ] || exit 0

# shellcheck source=tests/lab/as-root.sh
. "$(dirname "$0")/as-root.sh"
echo "tools: installing with apt, as root: ${missing[*]}" >&2
as_root apt-get -qq update
options=()
if [[ " ${missing[*]} " = *" qemu-system-x86 "* ]]; then
  # A qemu-utils from the backports conflicts with the emulator of the main suite.
  version=$(LC_ALL=C apt-cache policy qemu-system-x86 | sed -n 's/^ *Candidate: //p')
  installed=$(dpkg-query -W -f '${Version}' qemu-utils 2>/dev/null || true)
  if [ -n "$installed" ] && dpkg --compare-versions "$installed" gt "$version"; then
    echo "tools: also replacing qemu-utils $installed with $version, to match the emulator" >&2
    options=(--allow-downgrades "qemu-utils=$version")
  fi
fi
as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends --no-remove \
  "${options[@]}" "${missing[@]}" >/dev/null
