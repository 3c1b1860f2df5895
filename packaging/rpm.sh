#!/usr/bin/env bash
# Builds the rpm and the source rpm from this tree into dist/.
# usage: [SLURM_PACKAGE=NAME] [SLURM_DEVEL=NAME] rpm.sh SLURM_INCLUDE
set -euo pipefail

command -v rpmbuild >/dev/null || { echo "rpmbuild is missing: install rpm-build (Debian: rpm)" >&2; exit 1; }
include=$(realpath "$1")
cd "$(dirname "$0")/.."
# This stops here if Slurm's headers are missing.
packaging/version.sh "$include" >/dev/null
slurm=${SLURM_PACKAGE:-slurm}
top=$(mktemp -d)
trap 'rm -rf "$top"' EXIT

mkdir -p dist
packaging/source.sh "$top/SOURCES" >/dev/null
# --nodeps: the build itself names what it lacks, also where Rust or Slurm came from no rpm.
rpmbuild -ba --quiet --nodeps --define "_topdir $top" --define "slurm_include $include" \
  --define "slurm_package $slurm" --define "slurm_devel ${SLURM_DEVEL:-$slurm-devel}" packaging/slurm-preflight.spec >&2
for package in "$top"/RPMS/*/*.rpm "$top"/SRPMS/*.rpm; do
  mv "$package" dist/
  echo "dist/${package##*/}"
done
