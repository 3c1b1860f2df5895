# shellcheck shell=bash
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }
