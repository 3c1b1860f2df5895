#!/usr/bin/env bash
# Builds the plugin and the command for aarch64, and runs the unit and command tests under qemu-user.
# usage: arm.sh [NAMES OF TESTS]
set -euo pipefail

cd "$(dirname "$0")/.."
target=aarch64-unknown-linux-gnu
work=$PWD/build/arm
libraries=/usr/aarch64-linux-gnu/lib

if [ "${1:-}" != --inside ]; then
  mkdir -p "$work"/{binfmt,lib}
  # Unless rustup has the target, conda-forge supplies a compiler and its standard library.
  if [ ! -d "$(rustc --print target-libdir --target $target)" ]; then
    [ -d "$work/rust" ] ||
      micromamba create -q -y -p "$work/rust" -c conda-forge rust=1.94.0 "rust-std-$target=1.94.0"
    PATH=$work/rust/bin:$PATH
  fi
  exec unshare --user --map-root-user --mount tests/arm.sh --inside "$@"
fi

# In this namespace alone, aarch64 programs start by their path and find their libc. That needs Linux 6.7.
mount -t binfmt_misc none "$work/binfmt"
cat /usr/lib/binfmt.d/qemu-aarch64.conf > "$work/binfmt/register"
ln -sfn $libraries "$work/lib/aarch64-linux-gnu"
ln -sfn $libraries/ld-linux-aarch64.so.1 "$work/lib"
mount -t overlay -o "lowerdir=$work/lib:/usr/lib" none /usr/lib

export CARGO_TARGET_DIR=$work/target CARGO_BUILD_TARGET=$target
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export BINDGEN_EXTRA_CLANG_ARGS=-I/usr/aarch64-linux-gnu/include
# The tests compile the programs that the command then reads.
export PREFLIGHT_TEST_CC=aarch64-linux-gnu-gcc
echo "arm.sh: SKIPPED: the tcp_meter test, since qemu-user has no sock_diag sockets" >&2
cargo test --locked --workspace --no-fail-fast -- --skip inspection::tcp_meter:: "${@:2}"
make --silent OUT="$work"
readelf -h "$work/spank_preflight.so" "$work/slurm-preflight" | grep -c AArch64 | grep -qx 2
echo "arm.sh: ok"
