#!/usr/bin/env bash
# Packs Snakemake and its Slurm executor for the guests' Python, unless that is cached, and prints the archive.
# usage: snakemake.sh     (from within cluster.sh)
set -euo pipefail

wanted=('snakemake==9.*' 'snakemake-executor-plugin-slurm==2.*')
archive=$PREFLIGHT_LAB_IMAGE/snakemake-$(echo "${wanted[*]}" | sha256sum | cut -c1-12).tar
if [ ! -e "$archive" ]; then
  # shellcheck source=tests/lab/as-root.sh
  . "$(dirname "$0")/as-root.sh"
  root=$PREFLIGHT_LAB_IMAGE/root work=$(mktemp -d)
  trap 'as_root rm -rf "$work" "$root/opt/snakemake"' EXIT
  # It has no wheel, and is plain Python.
  python3 -m pip wheel --quiet --wheel-dir "$work/wheels" connection_pool >&2
  python3 -m pip install --quiet --no-compile --target "$work/snakemake" --find-links "$work/wheels" --only-binary :all: \
    --python-version "$(as_root chroot "$root" python3 -c 'import platform; print(platform.python_version())')" \
    --platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 "${wanted[@]}" >&2
  rm -rf "$work"/snakemake/{pandas/tests,numpy/*/tests,pulp/solverdir/cbc/{osx,win}}
  as_root cp -r "$work/snakemake" "$root/opt/"
  # Compiling under emulation would take minutes.
  as_root chroot "$root" python3 -m compileall -qq /opt/snakemake || true
  tar -c -f "$archive.new" -C "$root/opt" snakemake
  mv "$archive.new" "$archive"
fi
echo "$archive"
