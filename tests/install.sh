#!/usr/bin/env bash
# Installs the committed tree from a clone, in each documented way but the deb, which the guests test.
set -euo pipefail
trap 'echo "install.sh: line $LINENO failed: $BASH_COMMAND" >&2' ERR

checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# Only so that the dependencies are not compiled three times.
export CARGO_TARGET_DIR=$checkout/target
git clone -q "file://$checkout" "$work/clone"
cd "$work/clone"
read -r own release next < <(packaging/version.sh /usr/include)

echo "install.sh: make install, for a Slurm under /opt"
mkdir -p "$work"/opt/{bin,include,etc}
cp -r /usr/include/slurm "$work/opt/include"
install /bin/true "$work/opt/bin/srun"
PATH=$work/opt/bin:$PATH make > "$work/make.log"
grep -q "SLURM_INCLUDE=$work/opt/include" "$work/make.log"
make --silent install PREFIX="$work/prefix"
touch "$work/opt/etc/slurm.conf"
cp "$work/prefix/share/slurm-preflight/zz-preflight.conf" "$work/opt/etc/plugstack.conf"
diagnosis=$("$work/prefix/bin/slurm-preflight" doctor --slurm-conf "$work/opt/etc/slurm.conf" || true)
grep -q "$work/prefix/lib/slurm/spank_preflight.so was built for" <<<"$diagnosis"
make --silent uninstall PREFIX="$work/prefix"
[ -z "$(find "$work/prefix" -type f)" ]

echo "install.sh: what the plugin needs and exports"
plugin=build/spank_preflight.so
# This only catches further growth: the target in docs/performance.md is lower.
[ "$(stat -c %s $plugin)" -lt $((5 << 19)) ]
[ "$(readelf -d $plugin | grep NEEDED | grep -cvE 'libc\.so|libgcc_s|ld-linux')" = 0 ]
[ "$(nm -D --defined-only $plugin | grep -cvE ' (slurm_spank_|plugin_)')" = 0 ]
[ "$(grep -c PREFLIGHT_FAULT $plugin)" = 0 ]

echo "install.sh: the rpm"
make --silent rpm
package=$(echo dist/slurm-preflight-"$own"-1.slurm"$release"*."$(uname -m)".rpm)
rpm -qp --requires "$package" | grep -Fx "(slurm >= $release with slurm < $next)"
[ -z "$(rpm -qp --scripts "$package")" ]
files=$(rpm -qpl "$package")
for file in bin/slurm-preflight slurm/spank_preflight.so zz-preflight.conf man1/slurm-preflight.1 \
  man8/spank_preflight.8 completions/slurm-preflight _slurm-preflight slurm-preflight.fish; do
  grep -q "^/usr/.*/\?$file" <<<"$files"
done
[ "$(grep -cv '^/usr/' <<<"$files")" = 0 ]

echo "install.sh: cargo install, out of reach of Slurm's headers and libclang"
SLURM_INCLUDE=/absent LIBCLANG_PATH=/absent cargo install --quiet --locked --git "file://$checkout" \
  --root "$work/cargo" slurm-preflight
"$work/cargo/bin/slurm-preflight" explain memlock-low | grep -c ibv_reg_mr >/dev/null
echo "install.sh: ok"
