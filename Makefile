# `make` builds the plugin and the command into build/. `make install` enables nothing.
PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
DATADIR ?= $(PREFIX)/share
# The directory that holds slurm/spank.h: by default, that of the Slurm on PATH.
SLURM_INCLUDE ?= $(firstword $(patsubst %/slurm/spank.h,%,$(realpath \
	$(dir $(realpath $(shell command -v srun)))../include/slurm/spank.h)) /usr/include)

CARGO ?= cargo
OUT := build
PROFILE := release
BUILT := $(or $(CARGO_TARGET_DIR),target)$(CARGO_BUILD_TARGET:%=/%)/$(PROFILE)
# SYSROOT links against another system's libc, for a guest that is older than the host.
LINK_IN := $(if $(SYSROOT),-C link-arg=--sysroot=$(SYSROOT) -L $(SYSROOT)/usr/lib/x86_64-linux-gnu)

PLUGIN := $(LIBDIR)/slurm/spank_preflight.so
OWN_DATA := $(DESTDIR)$(DATADIR)/slurm-preflight
DOCS := $(DESTDIR)$(DATADIR)/doc/slurm-preflight
MAN := $(DESTDIR)$(DATADIR)/man
BASH_COMPLETION := $(DESTDIR)$(DATADIR)/bash-completion/completions/slurm-preflight
ZSH_COMPLETION := $(DESTDIR)$(DATADIR)/zsh/site-functions/_slurm-preflight
FISH_COMPLETION := $(DESTDIR)$(DATADIR)/fish/vendor_completions.d/slurm-preflight.fish

.PHONY: all plugin command install uninstall dist deb rpm clean
.NOTPARALLEL:

all: plugin command

# The plugin mostly waits, so it is built for size alone.
# nodelete: a thread that is stuck in a call to Slurm must not lose its code to dlclose.
plugin:
	CARGO_PROFILE_RELEASE_OPT_LEVEL=z SLURM_INCLUDE=$(abspath $(SLURM_INCLUDE)) \
		$(CARGO) rustc --locked --profile $(PROFILE) --lib --crate-type cdylib \
		--no-default-features --features plugin,$(FEATURES) -- -C link-arg=-Wl,-z,nodelete $(LINK_IN)
	install -D -m 644 $(BUILT)/libslurm_preflight.so $(OUT)/spank_preflight.so

# Static, so that it runs in any container. Only a ping needs the system's libraries, and has a program of its own inside.
command:
	$(CARGO) rustc --locked --profile $(PROFILE) -p preflight-cli --bin preflight-ping -- $(LINK_IN)
	PREFLIGHT_PING_PROGRAM=$(abspath $(BUILT)/preflight-ping) $(CARGO) rustc --locked --profile $(PROFILE) \
		--bin slurm-preflight -- --cfg has_ping_program -C target-feature=+crt-static -C relocation-model=static
	install -D $(BUILT)/slurm-preflight $(OUT)/slurm-preflight
	$(OUT)/slurm-preflight generate $(OUT)/generated

# It builds nothing, since root often has no cargo. `install` unlinks first, so running steps keep their copy.
install:
	@test -e $(OUT)/spank_preflight.so -a -e $(OUT)/slurm-preflight || { echo 'run `make` first' >&2; exit 1; }
	install -D -m 644 $(OUT)/spank_preflight.so $(DESTDIR)$(PLUGIN)
	install -D $(OUT)/slurm-preflight $(DESTDIR)$(BINDIR)/slurm-preflight
	sed 's,/usr/lib/slurm/spank_preflight.so,$(PLUGIN),' slurm-conf/zz-preflight.conf | \
		install -D -m 644 /dev/stdin $(OWN_DATA)/zz-preflight.conf
	install -D -m 644 -t $(MAN)/man1 $(OUT)/generated/*.1
	install -D -m 644 -t $(MAN)/man8 man/spank_preflight.8
	install -D -m 644 -t $(DOCS) README.md CHANGELOG.md SECURITY.md LICENSE
	install -D -m 644 -t $(DOCS)/docs docs/*.md
	install -D -m 644 $(OUT)/generated/slurm-preflight.bash $(BASH_COMPLETION)
	install -D -m 644 $(OUT)/generated/_slurm-preflight $(ZSH_COMPLETION)
	install -D -m 644 $(OUT)/generated/slurm-preflight.fish $(FISH_COMPLETION)
	@test -n "$(DESTDIR)" || echo 'Nothing is enabled yet: `$(BINDIR)/slurm-preflight doctor` tells what is left to do.'

uninstall:
	rm -f $(DESTDIR)$(PLUGIN) $(DESTDIR)$(BINDIR)/slurm-preflight $(MAN)/man1/slurm-preflight*.1 \
		$(MAN)/man8/spank_preflight.8 $(BASH_COMPLETION) $(ZSH_COMPLETION) $(FISH_COMPLETION)
	rm -rf $(OWN_DATA) $(DOCS)
	@echo "Remove the plugin's line from plugstack.conf too, if you added it."

# For sites with no network: the source with its crates, and the command that a user can copy to a login node.
dist: command
	CARGO='$(CARGO)' packaging/source.sh dist
	install $(OUT)/slurm-preflight dist/slurm-preflight

deb: all
	packaging/deb.sh $(OUT) $(SLURM_INCLUDE)

rpm:
	packaging/rpm.sh $(SLURM_INCLUDE)

clean:
	rm -rf build dist target

include tests/targets.mk
