#!/usr/bin/env bash
# Builds the plugin for the lab's image, and installs it and the command in the running guests.
# usage: deploy.sh build|install|deb|first-deb     (from within cluster.sh)
set -euo pipefail

cd "$(dirname "$0")/../.."
root=$PREFLIGHT_LAB_IMAGE/root
built=build/lab-$PREFLIGHT_LAB_RELEASE

make_for_image() {
  echo "lab: building the plugin for Slurm $PREFLIGHT_LAB_RELEASE" >&2
  # Only Slurm's headers: the image's libc headers do not fit the host's compiler.
  mkdir -p "$built/include"
  ln -sfn "$root/usr/include/slurm" "$built/include/slurm"
  make --no-print-directory --silent SYSROOT="$root" SLURM_INCLUDE="$built/include" "$@"
}

case ${1:-} in
  build)
    [ "${PREFLIGHT_LAB_PROFILE:-}" = release ] || for_tests=(PROFILE=lab FEATURES=fault-injection)
    make_for_image OUT="$built" "${for_tests[@]}" all
    ;;
  deb) make_for_image OUT="$built/release" deb ;;
  first-deb)
    # To upgrade from. It needs the project's history.
    mkdir -p "$built/first"
    git archive 5eda7e1 | tar -x -C "$built/first"
    echo "$built/first/$("$built/first/tests/lab/deploy.sh" deb | tail -n 1)"
    ;;
  install)
    for node in $(seq -f n%g "${PREFLIGHT_LAB_NODES:-2}"); do
      tar -c -C "$built" spank_preflight.so slurm-preflight |
        ssh -F "$PREFLIGHT_LAB/ssh" "root@$node" 'set -e; cd /root; tar -x -m
          install -D -m 644 spank_preflight.so /usr/lib/slurm/spank_preflight.so
          install slurm-preflight /usr/bin/
          # Emulation on a busy machine can miss the usual deadline.
          sed "/^optional/s/$/ deadline=30s/" conf/zz-preflight.conf > /etc/slurm/plugstack.conf.d/zz-preflight.conf'
    done
    ;;
  *) echo "usage: deploy.sh build|install|deb|first-deb" >&2; exit 2 ;;
esac
