#!/usr/bin/env bash
# Adds what Debian does not have to the root of the torch image:
#   /opt/apptainer             Apptainer from conda-forge, with a link in /usr/local/bin
#   /lab-images/mpich.sif      /ping-mpich with Debian's MPICH, UCX and libibverbs, and no verbs provider
#   /opt/venvs/{openmpi,mpich} the wheels of mpi4py and of that MPI
# usage: extras.sh ROOT     (from within image.sh)
set -euo pipefail

root=${1:?usage: extras.sh ROOT}
# shellcheck source=tests/lab/as-root.sh
. "$(dirname "$0")/as-root.sh"
work=$(mktemp -d)
trap 'as_root rm -rf "$work" "$root/tmp/extras"' EXIT
in_root() { as_root chroot "$root" "$@"; }
as_root rm -rf "$root"/{opt/apptainer,opt/venvs,lab-images,tmp/extras}
as_root mkdir -p "$root"/{lab-images,tmp/extras}

echo "lab: installing Apptainer from conda-forge"
create() { micromamba create --quiet --yes --override-channels --channel conda-forge "$@" apptainer=1.4; }
# A conda package has its prefix written into its files, so the guests get one copy and this machine another.
create --prefix "$work/guest" --relocate-prefix /opt/apptainer
create --prefix "$work/host"
as_root cp -r "$work/guest" "$root/opt/apptainer"
as_root ln -sf /opt/apptainer/bin/apptainer "$root/usr/local/bin/"
# For squashfuse and fuse-overlayfs. Without them, it would unpack the image at every start.
echo "binary path = \$PATH:/opt/apptainer/bin" | as_root tee -a "$root/opt/apptainer/etc/apptainer/apptainer.conf" >/dev/null

echo "lab: building /lab-images/mpich.sif"
in_root bash -eu <<'TREE'
mkdir -p /tmp/extras/tree/{usr/{bin,sbin,lib,lib64},etc,tmp,var/tmp}; cd /tmp/extras/tree
ln -s usr/{bin,sbin,lib,lib64} .
cp /lab/ping-mpich .
cp --parents /etc/{hosts,passwd,group} .
files=(/usr/bin/{sh,cat,env,true} /usr/lib/x86_64-linux-gnu/ucx/libuct_ib.so.0)
for file in "${files[@]}" $(ldd ping-mpich "${files[@]}" | grep -oP '\s\K/\S+' | sort -u); do
  install -D "$file" ".$file"
done
TREE
as_root env PATH="$work/host/bin:$PATH" APPTAINER_CACHEDIR="$work/cache" \
  "$work/host/bin/apptainer" --silent build "$root/lab-images/mpich.sif" "$root/tmp/extras/tree"

echo "lab: installing the wheels of mpi4py, Open MPI and MPICH"
python3 -m pip download --quiet --dest "$work/wheels" --only-binary :all: \
  --python-version "$(in_root python3 -c 'import platform; print(platform.python_version())')" \
  --platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 --platform manylinux_2_5_x86_64 \
  'mpi4py==4.*' 'openmpi==5.*' 'mpich==5.*'
as_root cp -r "$work/wheels" "$root/tmp/extras/"
for family in openmpi mpich; do
  in_root python3 -m venv "/opt/venvs/$family"
  in_root "/opt/venvs/$family/bin/pip" --isolated install --quiet --no-index --find-links /tmp/extras/wheels mpi4py "$family"
done
