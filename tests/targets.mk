# The demo, the tests and the benchmark. docs/architecture.md says what each covers.
.PHONY: tools lint unit check demo test test-all test-v1 test-packages test-wheels test-torch test-apptainer test-snakemake test-three test-arm tools-extras simulate soak fuzz bench

CLUSTER := tests/lab/cluster.sh
# usage: $(call two_clusters,RELEASE) COMMAND
two_clusters = $(CLUSTER) $1 $(CLUSTER) $1
SUITE := $(CARGO) test --locked --test cluster -- --test-threads=2 --nocapture
ORACLES := $(CARGO) test --locked --test oracles -- --nocapture
# What differs between Slurm's releases, and between the kernels and MPIs that come with them.
# These run on the very build that we ship, so they inject no fault.
BY_RELEASE := oom_kill_step:: oom_report::the_victim oom_report::files_in_shm memlock::the_predicted \
	options::sbatch options::help gate::one_bad_node mpi::bootstrap containers::slurms_own \
	requeue::under_the_sites endings::one_line oom_requeue::a_script oom_requeue::the_options \
	usage::the_need why::the_default_names kernel::
# Debian's newest Slurm has no PMIx, and its UCX no verbs.
ON_THE_NEWEST := oom_kill_step::a_sibling oom_report::the_victim oom_report::in_a_jobs_own memlock::the_predicted \
	gate::one_bad_node oom_requeue::a_script oom_requeue::the_output faults::without_slurms why::failures why::the_default_names cgroups::many_tasks

tools:
	@tests/lab/tools.sh

# The plugin's hooks need Slurm's headers and libclang. Without them the rest is still checked.
HAS_SLURM := $(wildcard $(SLURM_INCLUDE)/slurm/spank.h)
# usage: $(call skipped,WHAT)
skipped = @echo 'SKIPPED: $1. `make tools` installs what is missing.' >&2; [ -z "$$CI" ]

lint:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --test cluster --test oracles -- -D warnings
ifneq ($(HAS_SLURM),)
	SLURM_INCLUDE=$(SLURM_INCLUDE) $(CARGO) clippy --locked --workspace --all-targets --all-features -- -D warnings
	SLURM_INCLUDE=$(SLURM_INCLUDE) $(CARGO) clippy --locked --lib --no-default-features --features plugin -- -D warnings
else
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(call skipped,the lints of src/spank)
endif
ifneq ($(shell command -v shellcheck),)
	shellcheck .ci/run $(wildcard packaging/*.sh benches/*.sh tests/*.sh tests/*/*.sh  tests/lab/programs/*.sh)
else
	$(call skipped,shellcheck)
endif

unit:
	$(CARGO) test --locked --workspace

check: lint unit

demo: tools
	@$(CLUSTER) 24.11 tests/lab/demo.sh

test: tools
	$(MAKE) check
	$(ORACLES) nccl::
	$(call two_clusters,24.11) $(SUITE)
	PREFLIGHT_LAB_PROFILE=release $(call two_clusters,22.05) $(SUITE) $(BY_RELEASE)
	tests/plugin-file.sh build/lab-22.05/spank_preflight.so
	$(CLUSTER) 26.05 $(SUITE) $(ON_THE_NEWEST)

test-all: tools check test-v1 test-packages test-wheels test-torch test-apptainer test-snakemake test-three test-arm
	for release in 22.05 24.11 26.05; do $(call two_clusters,$$release) $(SUITE) || exit; done

test-v1: tools
	PREFLIGHT_LAB_CGROUP=v1 $(CLUSTER) 22.05 $(SUITE) --ignored cgroup_v1::

test-packages: tools-extras
	@tests/lab/tools.sh rpm git
	tests/install.sh
	for release in 22.05 24.11 26.05; do \
		PREFLIGHT_LAB_BARE=1 $(CLUSTER) $$release $(SUITE) --ignored packages:: || exit; done

tools-extras: tools
	@command -v micromamba >/dev/null || { echo 'tools: put micromamba on PATH. It installs what Debian lacks' >&2; exit 1; }

test-wheels: tools-extras
	$(ORACLES)

test-torch: tools-extras
	$(CLUSTER) torch $(SUITE) --ignored torch::

test-apptainer: tools-extras
	$(CLUSTER) torch $(SUITE) --ignored apptainer

test-snakemake: tools
	$(CLUSTER) 24.11 $(SUITE) --ignored accounting::

test-three: tools
	PREFLIGHT_LAB_NODES=3 $(CLUSTER) 24.11 $(SUITE) --ignored three_nodes::

test-arm:
	@tests/lab/tools.sh qemu-user-static gcc-aarch64-linux-gnu libc6-dev-arm64-cross
	tests/arm.sh

simulate:
	SEEDS=100000 $(CARGO) test --locked --profile lab --test simulation

soak: tools
	$(CLUSTER) 24.11 $(SUITE) --ignored soak::

FUZZ_SECONDS ?= 180
fuzz:
	@tests/lab/tools.sh g++
	tests/fuzz.sh $(FUZZ_SECONDS)

bench: tools
	benches/run.sh $(PEER)
