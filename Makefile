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
BUILT := $(or $(CARGO_TARGET_DIR),target)/$(PROFILE)
PLUGIN := $(LIBDIR)/slurm/spank_preflight.so
# SYSROOT links against another system's libc, for a guest that is older than the host.
LINK_IN := $(if $(SYSROOT),-C link-arg=--sysroot=$(SYSROOT) -L $(SYSROOT)/usr/lib/x86_64-linux-gnu)
CLUSTER_TESTS := $(CARGO) test --locked --test cluster --

.PHONY: all plugin command install uninstall deb rpm clean
.PHONY: tools lint unit test test-all test-torch test-packages soak fuzz bench demo
.NOTPARALLEL:

all: plugin command

# nodelete: a thread that is stuck in a call to Slurm must not lose its code to dlclose.
plugin:
	SLURM_INCLUDE=$(abspath $(SLURM_INCLUDE)) $(CARGO) rustc --locked --profile $(PROFILE) --lib --crate-type cdylib \
		--no-default-features --features plugin,$(FEATURES) -- -C link-arg=-Wl,-z,nodelete $(LINK_IN)
	install -D -m 644 $(BUILT)/libslurm_preflight.so $(OUT)/spank_preflight.so

command:
	$(CARGO) rustc --locked --profile $(PROFILE) --bin slurm-preflight -- \
		-C target-feature=+crt-static -C relocation-model=static
	install -D $(BUILT)/slurm-preflight $(OUT)/slurm-preflight
