#!/usr/bin/env bash
# Packs this tree and its crates into an archive that builds with no network, and prints the archive's path.
# usage: source.sh OUT_DIR
set -euo pipefail

mkdir -p "$1"
out=$(realpath "$1")
cd "$(dirname "$0")/.."
name=slurm-preflight-$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
tree=$stage/$name

copy_the_source() {
  if [ -e .git ]; then
    git ls-files -z | tar -c --null --files-from -
  else
    tar -c --anchored --exclude={./build,./dist,./target,./fuzz/target,./fuzz/corpus} .
  fi | tar -x -C "$tree"
}

add_the_crates() {
  "${CARGO:-cargo}" vendor --quiet --locked --respect-source-config "$tree/vendor" >/dev/null
  # The crates for Windows are most of the size. On Linux, cargo needs only their manifests.
  for crate in "$tree"/vendor/{windows,winapi}*/; do
    [ -d "$crate" ] || continue
    find "$crate" -mindepth 1 -maxdepth 1 ! -name Cargo.toml ! -name .cargo-checksum.json -exec rm -r {} +
    install -D -m 644 /dev/null "$crate/src/lib.rs"
    sed -i -E 's/"files":\{[^}]*\}/"files":{}/' "$crate/.cargo-checksum.json"
  done
  cat >> "$tree/.cargo/config.toml" <<'CONFIG'

[source.crates-io]
replace-with = "vendored"

[source.vendored]
directory = "vendor"
CONFIG
}

mkdir "$tree"
copy_the_source
# A tree that was unpacked from such an archive has them already.
[ -d "$tree/vendor" ] || add_the_crates
tar -cJ -f "$stage/$name.tar.xz" -C "$stage" --sort=name --owner=0 --group=0 --numeric-owner --mode=go=u,go-w "$name"
install -m 644 "$stage/$name.tar.xz" "$out"
echo "$1/$name.tar.xz"
