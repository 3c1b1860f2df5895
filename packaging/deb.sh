#!/usr/bin/env bash
# Packs what `make` built into dist/, and prints the package's path.
# usage: deb.sh BUILT_DIR SLURM_INCLUDE
set -euo pipefail
umask 022

cd "$(dirname "$0")/.."
versions=$(packaging/version.sh "$2")
read -r own release next <<<"$versions"
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
chmod 755 "$stage"

make --silent install OUT="$1" DESTDIR="$stage" PREFIX=/usr
gzip -9n "$stage"/usr/share/man/man?/*
mv "$stage"/usr/share/zsh/{site-functions,vendor-completions}
mv "$stage"/usr/share/doc/slurm-preflight/{LICENSE,copyright}

glibc=$(readelf -V "$1/spank_preflight.so" | grep -o 'GLIBC_2[0-9.]*' | sort -V | tail -n 1)
# Debian's package that every Slurm daemon and command depends on, or SchedMD's.
slurm() { echo "slurm-wlm-basic-plugins ($1) | slurm-smd ($1)"; }
mkdir "$stage/DEBIAN"
cat > "$stage/DEBIAN/control" <<CONTROL
Package: slurm-preflight
Version: $own+slurm$release
Architecture: $(dpkg --print-architecture)
Maintainer: ${DEBFULLNAME:-Local build} <${DEBEMAIL:-root@localhost}>
Section: admin
Priority: optional
Installed-Size: $(du -sk "$stage" | cut -f1)
Depends: libc6 (>= ${glibc#GLIBC_}), libgcc-s1, $(slurm ">= $release~"), $(slurm "<< $next~")
Description: finds faults in Slurm jobs early, and explains why a job died
 A SPANK plugin for Slurm $release, and a command that runs the same checks
 anywhere. Installing enables nothing: see spank_preflight(8).
CONTROL
mkdir -p dist
package=dist/slurm-preflight_$own+slurm${release}_$(dpkg --print-architecture).deb
dpkg-deb --root-owner-group -Zxz --build "$stage" "$package" >/dev/null
echo "$package"
