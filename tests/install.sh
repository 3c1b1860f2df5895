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
tests/plugin-file.sh build/spank_preflight.so

echo "install.sh: make dist"
make --silent dist
dist/slurm-preflight --version | grep -qF "$own"
[[ $(readelf -l dist/slurm-preflight) != *INTERP* ]]
tar -x -f "dist/slurm-preflight-$own.tar.xz" -C "$work"
unpacked=$work/slurm-preflight-$own
cmp Cargo.lock "$unpacked/Cargo.lock"
[ "$(grep -cE '://|"/' "$unpacked/.cargo/config.toml")" = 0 ]

# rpmbuild runs `make` in the archive that it puts into the source rpm, so this one build tests both.
echo "install.sh: the rpm from that archive, with no network and an empty cargo cache"
mkdir "$work/empty"
CARGO_HOME=$work/empty unshare --map-root-user --net make --silent -C "$unpacked" rpm
rpm -qpl "$unpacked"/dist/*.src.rpm | grep -Fx "slurm-preflight-$own.tar.xz"
package=$(echo "$unpacked"/dist/slurm-preflight-"$own"-1.slurm"$release"*."$(uname -m)".rpm)
rpm -qp --requires "$package" | grep -Fx "(slurm >= $release with slurm < $next)"
[ -z "$(rpm -qp --scripts "$package")" ]
files=$(rpm -qpl "$package")
for file in bin/slurm-preflight slurm/spank_preflight.so zz-preflight.conf man1/slurm-preflight.1 \
  man8/spank_preflight.8 completions/slurm-preflight _slurm-preflight slurm-preflight.fish; do
  grep -q "^/usr/.*/\?$file" <<<"$files"
done
[ "$(grep -cv '^/usr/' <<<"$files")" = 0 ]

echo "install.sh: rpm installs, upgrades and removes it, in a root of its own"
in_root() { rpm --root "$work/root" "$@"; }
# usage: stand_in NAME VERSION [SPEC-LINES [FILE]]
stand_in() {
  printf 'Name: %s\nVersion: %s\nRelease: 1\nSummary: x\nLicense: x\nBuildArch: noarch\n%s\n%%description\n%%install\n%s\n%%files\n%s\n' \
    "$1" "$2" "${3:-}" "${4:+install -D /dev/null %{buildroot\}$4}" "${4:-}" > "$work/stand-in.spec"
  rpmbuild -bb --quiet --define "_topdir $work/rpm" "$work/stand-in.spec" >&2
  echo "$work/rpm/RPMS/noarch/$1-$2-1.noarch.rpm"
}
system=$(rpm -qp --requires "$package" | sed -nE 's/^(lib|ld-|rtld).*/Provides: &/p')
in_root -i "$(stand_in slurm "$release.1" "$system")" "$(stand_in slurm-preflight 0.1 '' /usr/bin/of-the-old-one)"
in_root -U "$package"
in_root -V slurm-preflight
[ ! -e "$work/root/usr/bin/of-the-old-one" ]
"$work/root/usr/bin/slurm-preflight" --version | grep -qF "$own"
# Slurm cannot be upgraded without the plugin.
refusal=$(in_root -U "$(stand_in slurm "$next.0" "$system")" 2>&1 || true)
grep -q 'is needed by (installed) slurm-preflight' <<<"$refusal"
in_root -e slurm-preflight
[ -z "$(find "$work/root/usr" -name '*preflight*' ! -type d)" ]

echo "install.sh: glibc 2.28, as in RHEL 8"
micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$work/old" sysroot_linux-64=2.28 libgcc >&2
old=$work/old/x86_64-conda-linux-gnu/sysroot
make --silent plugin OUT="$work/el8" LINK_IN="-C link-arg=--sysroot=$old -C link-arg=-B$old/usr/lib64 -L $old/usr/lib64 -L $work/old/lib"
# Slurm itself does not run there, so the loader has an empty function for each of its symbols.
{
  nm -D --undefined-only "$work/el8/spank_preflight.so" | sed -nE 's/.* U ((slurm|spank)_[a-z0-9_]+)$/void \1(void) {}/p'
  echo '#include <dlfcn.h>
    #include <stdio.h>
    int main(int count, char **words) { return !dlopen(words[1], RTLD_NOW) && puts(dlerror()); }'
} | cc -x c - -o "$work/el8/load" --sysroot="$old" -B"$old/usr/lib64" -L"$old/usr/lib64" -rdynamic -ldl
"$old/lib64/ld-linux-x86-64.so.2" --library-path "$old/lib64:$work/old/lib" "$work/el8/load" "$work/el8/spank_preflight.so"

echo "install.sh: cargo install, out of reach of Slurm's headers and libclang"
SLURM_INCLUDE=/absent LIBCLANG_PATH=/absent cargo install --quiet --locked --git "file://$checkout" \
  --root "$work/cargo" slurm-preflight
"$work/cargo/bin/slurm-preflight" explain memlock-low | grep -c ibv_reg_mr >/dev/null
echo "install.sh: ok"
