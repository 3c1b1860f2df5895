//! What must hold on any node, tried on generated ones. The seed is fixed, so a failure repeats.

use crate::parts::{ACTIVE, APP, DISABLED, EMPTY_GID, INIT, MIB_8, POLLING};
use crate::run::Run;
use crate::tree::Tree;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use std::cell::Cell;
use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Program {
    Nccl,
    Ucx,
    OpenMpiOnUcx,
    MpichOnUcx,
    MpichOnLibfabric,
    Python,
    Plain,
}
use Program::*;

const KNOWN: &[Program] = &[Nccl, Ucx, OpenMpiOnUcx, MpichOnUcx, MpichOnLibfabric];
const ANY: &[Program] = &[
    Nccl,
    Ucx,
    OpenMpiOnUcx,
    MpichOnUcx,
    MpichOnLibfabric,
    Python,
    Plain,
];

const NCCL_VARIABLES: &[&str] = &[
    "NCCL_IB_HCA=mlx5_1",
    "NCCL_IB_HCA=mlx4",
    "NCCL_SOCKET_IFNAME=bond0",
    "NCCL_IB_GID_INDEX=3",
    "NCCL_IB_DISABLE=1",
    "NCCL_NET=IB",
    "NCCL_DEBUG=INFO",
];
const UCX_VARIABLES: &[&str] = &[
    "UCX_NET_DEVICES=mlx5_1:1",
    "UCX_NET_DEVICES=mlx4_0:1",
    "UCX_IB_GID_INDEX=3",
    "UCX_TLS=tcp,sm,self",
    "UCX_TLS=rc,sm,self",
];
const OPEN_MPI_VARIABLES: &[&str] = &["OMPI_MCA_pml=ucx", "OMPI_MCA_pml=ob1"];
const LIBFABRIC_VARIABLES: &[&str] = &["FI_PROVIDER=tcp", "FI_PROVIDER=efa"];

impl Program {
    /// The variables of the stacks that it uses, or else those of the others.
    fn variables(self, own: bool) -> Vec<&'static str> {
        let stacks = [
            (NCCL_VARIABLES, matches!(self, Nccl | Python | Plain)),
            (
                UCX_VARIABLES,
                matches!(self, Ucx | OpenMpiOnUcx | MpichOnUcx | Python | Plain),
            ),
            (OPEN_MPI_VARIABLES, self == OpenMpiOnUcx),
            (LIBFABRIC_VARIABLES, self == MpichOnLibfabric),
        ];
        stacks
            .iter()
            .filter(|(_, used)| *used == own)
            .flat_map(|(list, _)| list.iter().copied())
            .collect()
    }
}

#[derive(Clone, Copy, Debug)]
enum Port {
    Active,
    Slow,
    Init,
    Polling,
    Disabled,
    Roce,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    LowMemlock,
    SmallShm,
    NoProvider,
    NoDeviceNodes,
    CpuQuota,
}

#[derive(Clone, Debug)]
struct Job {
    program: Program,
    nodes: u32,
    ports: Vec<Port>,
    faults: Vec<Fault>,
    variables: Vec<&'static str>,
    needs: &'static str,
}

fn jobs(
    programs: &'static [Program],
    needs: &'static [&'static str],
) -> impl Strategy<Value = Job> {
    use {Fault::*, Port::*};
    select(programs).prop_flat_map(move |program| {
        let ports = prop::collection::vec(
            select(&[Active, Active, Active, Slow, Init, Polling, Disabled, Roce][..]),
            0..4,
        );
        let faults = subsequence(
            &[LowMemlock, SmallShm, NoProvider, NoDeviceNodes, CpuQuota][..],
            0..=2,
        );
        (
            select(&[1, 2, 2, 2][..]),
            ports,
            faults,
            subsequence(program.variables(true), 0..=2),
            select(needs),
        )
            .prop_map(move |(nodes, ports, faults, variables, needs)| Job {
                program,
                nodes,
                ports,
                faults,
                variables,
                needs,
            })
    })
}

impl Job {
    fn tree(&self) -> Tree {
        let tree = Tree::node();
        tree.verbs(&["mlx5", "irdma"]);
        for (number, port) in (0..).zip(&self.ports) {
            let (device, one) = (format!("mlx5_{number}"), number..number + 1);
            match port {
                Port::Active => tree.infiniband(one, ACTIVE),
                Port::Slow => tree.adapter(&device, "mlx5_core", "InfiniBand", 100),
                Port::Init => tree.infiniband(one, INIT),
                Port::Polling => tree.infiniband(one, POLLING),
                Port::Disabled => tree.infiniband(one, DISABLED),
                Port::Roce => tree
                    .roce(&device, 200)
                    .port_file(&device, "gids/3", EMPTY_GID),
            };
        }
        for fault in &self.faults {
            match fault {
                Fault::LowMemlock => tree.memlock(MIB_8),
                Fault::SmallShm => tree.shm("64m"),
                Fault::NoProvider => tree.remove("etc/libibverbs.d/mlx5.driver"),
                Fault::NoDeviceNodes => tree
                    .device("dev/infiniband/rdma_cm")
                    .remove("dev/infiniband"),
                Fault::CpuQuota => tree.cgroup("job", &[("cpu.max", "50000 100000")]),
            };
        }
        match self.program {
            Nccl => tree.nccl_app(),
            Ucx => tree.ucx_app(),
            OpenMpiOnUcx => tree.ucx().open_mpi_app(&["libucp.so.0"]),
            MpichOnUcx => tree.ucx().mpich_app("ch4:ucx", &["libucp.so.0"]),
            MpichOnLibfabric => tree.libfabric().mpich_app("ch4:ofi", &["libfabric.so.1"]),
            Python => tree.python().script("bin/app", "#!/usr/bin/python3\n"),
            Plain => tree.executable("bin/app", &[]),
        };
        tree
    }

    fn judge(&self, tree: &Tree, variable: &str, options: &str) -> Run {
        let variables = format!("{} {variable}", self.variables.join(" "));
        tree.judge_on(
            self.nodes,
            &variables,
            &format!("{} {options} {APP}", self.needs),
        )
    }
}

const NEEDS: &[&str] = &[
    "",
    "",
    "--require rdma",
    "--require rate=400",
    "--require ports=2",
];

/// `test` says whether its job had a FAIL: a property that met only one sort of job has shown little.
fn holds<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value) -> bool) {
    let config = Config {
        cases,
        failure_persistence: None,
        max_shrink_iters: 100,
        ..Config::default()
    };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::from_seed(RngAlgorithm::ChaCha, &[7; 32]));
    let failing = Cell::new(0);
    let outcome = runner.run(&strategy, |value| {
        failing.set(failing.get() + u32::from(test(value)));
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));
    assert!(
        (cases / 10..cases * 9 / 10).contains(&failing.get()),
        "{} of {cases} had a FAIL",
        failing.get()
    );
}

/// The id and the level of each problem.
fn problems(run: &Run) -> BTreeSet<(String, String)> {
    let text = |finding: &serde_json::Value, key: &str| finding[key].as_str().unwrap().to_owned();
    run.problems()
        .iter()
        .map(|finding| (text(finding, "id"), text(finding, "level")))
        .collect()
}

#[track_caller]
fn assert_no_new_fail(before: &Run, after: &Run) {
    let has_new = problems(after)
        .difference(&problems(before))
        .any(|(_, level)| level == "fail");
    after.expect(
        !has_new,
        &format!("no FAIL beyond those in {:?}", problems(before)),
    );
}

#[test]
fn a_device_that_the_program_cannot_use_never_creates_a_fail() {
    let devices = select(
        &[
            "iWARP",
            "uncabled Ethernet",
            "uncabled InfiniBand",
            "switch management",
        ][..],
    );
    holds(150, (jobs(KNOWN, &[""]), devices), |(job, device)| {
        let tree = job.tree();
        let before = job.judge(&tree, "", "");
        match device {
            "iWARP" => tree.iwarp("irdma0", "i40e", 10),
            "uncabled Ethernet" => tree.uncabled("mlx5_9", 100),
            "uncabled InfiniBand" => tree.infiniband(9..10, DISABLED),
            _ => tree.switch_port("mlx5_9", "MT_0000001121"),
        };
        assert_no_new_fail(&before, &job.judge(&tree, "", ""));
        before.has("FAIL")
    });
}

#[test]
fn another_stacks_variable_never_creates_a_fail() {
    let cases =
        jobs(KNOWN, NEEDS).prop_flat_map(|job| (select(job.program.variables(false)), Just(job)));
    holds(150, cases, |(variable, job)| {
        let tree = job.tree();
        let before = job.judge(&tree, "", "");
        assert_no_new_fail(&before, &job.judge(&tree, variable, ""));
        before.has("FAIL")
    });
}

#[test]
fn skipping_one_finding_never_removes_or_lowers_another() {
    // Also one that the job may lack: skipping it must not change what is probed.
    let others = select(
        &[
            "rdma-missing",
            "rdma-port-down",
            "rdma-slow",
            "rdma-library",
            "nccl-env",
            "ucx-env",
            "mpi-abi",
            "mpi-transport",
        ][..],
    );
    holds(100, (jobs(ANY, NEEDS), others), |(job, other)| {
        let tree = job.tree();
        let before = job.judge(&tree, "", "");
        let found = problems(&before);
        for skipped in found.iter().map(|(id, _)| id.as_str()).chain([other]) {
            let after = job.judge(&tree, "", &format!("--skip {skipped}"));
            let left = problems(&after);
            after.expect(
                left.iter().all(|(id, _)| id != skipped),
                &format!("no {skipped}"),
            );
            for other @ (id, level) in found.iter().filter(|(id, _)| id != skipped) {
                after.expect(
                    left.contains(other),
                    &format!("{level} {id}, as without the skip"),
                );
            }
        }
        before.has("FAIL")
    });
}

#[test]
fn report_is_a_dry_run_of_strict() {
    let refusable = |run: &Run| {
        let mut found = run.problems();
        found.retain(|finding| match finding["id"].as_str().unwrap() {
            "shm-remove-ipc" | "cgroup-v1" | "rdma-mixed" => finding["level"] == "fail",
            "mpi-bootstrap" => finding["level"] != "unknown",
            _ => true,
        });
        found
    };
    holds(150, jobs(ANY, NEEDS), |job| {
        let tree = job.tree();
        let [report, strict] =
            ["--mode report", "--mode strict"].map(|mode| job.judge(&tree, "", mode));
        assert_eq!(refusable(&report), refusable(&strict));
        strict.has("FAIL")
    });
}
