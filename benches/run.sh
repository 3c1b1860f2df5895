#!/usr/bin/env bash
# The figures of docs/performance.md. Run it on an idle machine.
# usage: [PARTS="check gate inspections launch guests"] run.sh [PEER]     (a shell checker to compare with)
set -euo pipefail

peer=()
[ -z "${1:-}" ] || peer=("$(realpath "$1")")
cd "$(dirname "$0")/.."
out=build/bench
mkdir -p $out

# Static, so that it also runs in the root of native Slurm.
bench=$(cargo rustc --locked --profile lab --bench bench --message-format=json \
  -- -C target-feature=+crt-static -C relocation-model=static | sed -n 's/.*"executable":"\([^"]*bench-[^"]*\)".*/\1/p')
cp "$bench" $out/bench

for part in ${PARTS:-check gate inspections launch guests}; do
  case $part in
    check)
      make --silent OUT=$out command
      echo 'fn main() {}' | rustc -O -C target-feature=+crt-static -C relocation-model=static -o $out/empty -
      $out/bench check $out/slurm-preflight $out/empty "${peer[@]}"
      tests/lab/tools.sh strace
      $out/bench python $out/slurm-preflight
      $out/bench why $out/slurm-preflight
      $out/bench arrays "$PWD/$out/slurm-preflight"
      $out/bench log $out/slurm-preflight
      ;;
    gate) (ulimit -n 11000 && $out/bench gate && $out/bench account) ;;
    inspections)
      make --silent OUT=$out command
      $out/bench inspections "$PWD/$out/slurm-preflight"
      ;;
    launch) benches/native.sh $out "${peer[@]}" ;;
    guests) PREFLIGHT_LAB_PROFILE=release tests/lab/cluster.sh 24.11 benches/guests.sh ;;
  esac
done
