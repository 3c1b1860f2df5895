#!/bin/sh
# Prints our version, the Slurm release of the headers, and the first number after that release.
# usage: version.sh SLURM_INCLUDE
set -eu
number=$(sed -n 's/^#define SLURM_VERSION_NUMBER *//p' "$1/slurm/slurm_version.h")
year=$((number >> 16)) month=$((number >> 8 & 255))
own=$(sed -n 's/^version = "\(.*\)"/\1/p' "$(dirname "$0")/../Cargo.toml")
printf '%s %d.%02d %d.%02d\n' "$own" $year $month $year $((month + 1))
