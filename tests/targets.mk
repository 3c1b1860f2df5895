# The demo, the tests and the benchmark. docs/architecture.md says what each covers.
.PHONY: tools lint unit demo test test-slow test-all test-v1 test-packages test-torch test-apptainer test-accounting test-three test-arm tools-extras soak fuzz bench

CLUSTER := tests/lab/cluster.sh
SUITE := $(CARGO) test --locked --test cluster -- --test-threads=1 --nocapture
# What differs between Slurm's releases, and between the kernels and MPIs that come with them.
BY_RELEASE := oom_kill_step:: oom_report::the_victim oom_report::files_in_shm memlock::the_predicted \
	options::sbatch options::help gate::one_bad_node mpi::bootstrap containers::slurms_own \
	requeue::under_the_sites endings::one_line
# Left out of `make test`, to keep it under 25 minutes. Each feature keeps its main tests there.
SLOW := running::a_node_on_which running::under_open_mpis running::tcp_is_no_finding running::suspended_time \
	running::debians_open_mpi running::a_wrappers_own running::a_missing_provider launches::the_daemons_of_mpirun \
	looks::a_look_that_fails looks::a_look_that_is_stuck endings::a_death_on_another endings::steady_growth \
	endings::at_the_time_limit requeue::queued_jobs gate::the_others_wait gate::nodes_that_refuse \
	oom_report::a_limit_above binds::the_hybrid_model_brings faults::a_step_that_waits

tools:
	@tests/lab/tools.sh

lint: tools
	$(CARGO) fmt --check
	$(CARGO) clippy --locked --all-targets -- -D warnings
	$(CARGO) clippy --locked --lib --no-default-features --features plugin -- -D warnings
	$(CARGO) clippy --locked --all-targets --all-features -- -D warnings
	shellcheck .ci/run $(wildcard packaging/*.sh benches/*.sh tests/*.sh tests/lab/*.sh tests/lab/programs/*.sh)

unit: tools
	$(CARGO) test --locked

demo: tools
	@$(CLUSTER) 24.11 tests/lab/demo.sh

test: lint unit
	$(CLUSTER) 24.11 $(SUITE) $(addprefix --skip ,$(SLOW))
	$(CLUSTER) 22.05 $(SUITE) $(BY_RELEASE)
	@echo 'The $(words $(SLOW)) slow cluster tests were SKIPPED. `make test-slow` runs them.'

test-slow: tools
	$(CLUSTER) 24.11 $(SUITE) $(SLOW)

test-all: lint unit test-v1 test-packages test-torch test-apptainer test-accounting test-three test-arm
	for release in 22.05 24.11 26.05; do $(CLUSTER) $$release $(SUITE) || exit; done

test-v1: tools
	PREFLIGHT_LAB_CGROUP=v1 $(CLUSTER) 22.05 $(SUITE) --ignored cgroup_v1::

test-packages:
	@tests/lab/tools.sh rpm git
	tests/install.sh
	for release in 22.05 24.11 26.05; do \
		PREFLIGHT_LAB_BARE=1 $(CLUSTER) $$release $(SUITE) --ignored packages:: || exit; done

tools-extras:
	@tests/lab/tools.sh python3-pip
	@command -v micromamba >/dev/null || { echo 'tools: put micromamba on PATH. It installs Apptainer, which Debian 13 lacks' >&2; exit 1; }

test-torch: tools-extras
	$(CLUSTER) torch $(SUITE) --ignored torch::

test-apptainer: tools-extras
	$(CLUSTER) torch $(SUITE) --ignored apptainer

test-accounting: tools
	$(CLUSTER) accounting $(SUITE) --ignored accounting::

test-three: tools
	PREFLIGHT_LAB_NODES=3 $(CLUSTER) 24.11 $(SUITE) --ignored three_nodes::

test-arm:
	@tests/lab/tools.sh qemu-user-static gcc-aarch64-linux-gnu libc6-dev-arm64-cross
	tests/arm.sh

soak: tools
	$(CLUSTER) 24.11 $(SUITE) --ignored soak::

FUZZ_SECONDS ?= 180
fuzz:
	@tests/lab/tools.sh g++
	tests/fuzz.sh $(FUZZ_SECONDS)

bench: tools
	benches/run.sh $(PEER)
