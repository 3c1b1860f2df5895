#!/usr/bin/env bash
# Installs pinned releases of real GPU and MPI software, unless they are cached, and prints their folder.
# usage: install.sh nccl-old|nccl-new|torch|intel-mpi|libcuda-VERSION
set -euo pipefail

name=${1:?usage: install.sh NAME}
case $name in
  nccl-old) wanted=(--no-deps nvidia-nccl-cu12==2.21.5) ;;
  nccl-new) wanted=(--no-deps nvidia-nccl-cu13==2.32.7) ;;
  torch) wanted=(torch==2.16.0) ;;
  intel-mpi) wanted=(--no-deps impi-rt==2021.19.3 mpi4py==4.1.2) ;;
  libcuda-*) wanted=("cuda-compat-impl=${name#libcuda-}") ;;
  *) echo "install.sh: nothing is named '$name'" >&2; exit 2 ;;
esac
dir=${PREFLIGHT_LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/slurm-preflight}/$name-$(echo "${wanted[*]}" | sha256sum | cut -c1-12)

mkdir -p "${dir%/*}"
exec 9> "$dir.lock"
flock 9
if [ ! -e "$dir/complete" ]; then
  echo "oracles: installing ${wanted[*]} in $dir" >&2
  rm -rf "$dir"
  if [[ $name = libcuda-* ]]; then
    micromamba create --quiet --yes --override-channels --channel conda-forge --no-deps --prefix "$dir" "${wanted[@]}" >&2
  else
    python3 -m venv --without-pip "$dir"
    python3 -m pip --python "$dir/bin/python" install --quiet --no-cache-dir --no-compile --only-binary :all: "${wanted[@]}" >&2
  fi
  touch "$dir/complete"
fi
echo "$dir"
