#!/usr/bin/env bash
# Fuzzes each target of src/harness with libFuzzer, on stable Rust. An input that breaks one lands in fuzz/artifacts.
# usage: fuzz.sh SECONDS [TARGET...]
set -euo pipefail

seconds=${1:?usage: fuzz.sh SECONDS [TARGET...]}
shift
cd "$(dirname "$0")/../fuzz"
host=$(rustc --print host-tuple)
flags="--cfg fuzzing -Cpasses=sancov-module"
for option in level=4 inline-8bit-counters pc-table trace-compares; do
  flags+=" -Cllvm-args=-sanitizer-coverage-$option"
done
# With --target, the flags stay away from build scripts.
RUSTFLAGS=$flags cargo build --release --target "$host" --target-dir target
fuzzer=target/$host/release/fuzz

TMPDIR=$(mktemp -d -p /dev/shm)
export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT
mkdir -p artifacts
"$fuzzer"
[ $# != 0 ] || set -- corpus/*
code=0
for target in "${@##*/}"; do
  log=artifacts/$target.log
  if PREFLIGHT_FUZZ=$target "$fuzzer" -max_total_time="$seconds" -timeout=20 -max_len=65536 \
    -artifact_prefix="artifacts/$target-" "corpus/$target" 2>"$log"; then
    echo "$target: $(tail -n 1 "$log")"
  else
    echo "$target: FAILED, see fuzz/$log"
    code=1
  fi
done
exit $code
