#!/usr/bin/env bash
# What the release build of the plugin needs and exports.
# usage: plugin-file.sh PLUGIN
set -euo pipefail
trap 'echo "plugin-file.sh: this does not hold: $BASH_COMMAND" >&2' ERR

plugin=$1
# Each step on each node loads this file, so it should not grow unnoticed.
[ "$(stat -c %s "$plugin")" -lt $((1200 << 10)) ]
[ "$(nm -D --undefined-only "$plugin" | grep -cE ' (dlopen|getaddrinfo)@')" = 0 ]
[ "$(readelf -d "$plugin" | grep NEEDED | grep -cvE 'libc\.so|libgcc_s|ld-linux')" = 0 ]
[ "$(nm -D --defined-only "$plugin" | grep -cvE ' (slurm_spank_|plugin_)')" = 0 ]
[ "$(grep -c PREFLIGHT_FAULT "$plugin")" = 0 ]
