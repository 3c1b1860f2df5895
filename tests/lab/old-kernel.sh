#!/bin/sh
# Runs in the root of a Debian 12 image while it is built: installs Debian 11's Linux 5.10.
# It asks the image's own mirror, and apt checks the signatures with the image's keys.
# usage: old-kernel.sh [MIRROR]
set -eu

mirror=${1:-$(grep -om1 '[a-z]*://[^ ]*' /etc/apt/sources.list)}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial"
cd "$work"
echo "deb $mirror bullseye main" > sources.list
set -- -o "Dir::Etc::SourceList=$work/sources.list" -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" \
  -o APT::Sandbox::User=root -o Acquire::Retries=3

if ! apt-get "$@" -qq --error-on=any update; then
  echo "E: cannot read Debian 11 from $mirror. If it has moved to Debian's archive, set PREFLIGHT_LAB_OLD_MIRROR to that URL" >&2
  exit 1
fi
kernel=$(apt-cache "$@" depends linux-image-amd64 | grep -om1 'linux-image-5\.10\..*')
apt-get "$@" -qq download "$kernel"
dpkg -i "$kernel"_*.deb
