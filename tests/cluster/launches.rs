//! Programs behind Python, a shell, a batch script or mpirun.

use crate::lab::{
    BOTH, Lab, N1, N2, OVER_RXE, Run, has_pmix, has_ucx_verbs, open_mpi_runs_alone, release,
};
use crate::shm::WORKER;

/// Says its rank, and then which libraries it has loaded.
pub const MPI4PY: &str = r#"from mpi4py import MPI
print(f"rank {MPI.COMM_WORLD.rank} of {MPI.COMM_WORLD.size}", flush=True)
for line in open("/proc/self/maps"):
    if "r-xp" in line and "/" in line: print("mapped", line.split()[-1])"#;

/// The guests share no file system, so each gets a copy. Returns its path.
pub fn install(lab: &Lab, name: &str, text: &str) -> String {
    let path = format!("/tmp/alice.{name}");
    lab.admin(
        BOTH,
        &format!("install /dev/stdin {path} <<'END'\n{text}\nEND"),
    );
    path
}

/// Every library that `check` expects `python` to load for [`MPI4PY`] is mapped in the real process.
#[track_caller]
pub fn assert_predicted_libraries_are_mapped(lab: &Lab, python: &str, script: &str) -> Run {
    let run = lab.run(&format!(
        "export {OVER_RXE}
        slurm-preflight check -v -- {python} {script} 2>&1 | tee /tmp/alice.check | grep ' loads '
        sed -n 's,^.*\\.so[.0-9]* is \\(/.*\\)$,\\1,p' /tmp/alice.check | xargs realpath | sed 's/^/predicted /'
        srun -n1 --mpi=none {python} {script}"
    ));
    let predicted: Vec<_> = run
        .text
        .lines()
        .filter_map(|line| line.strip_prefix("predicted "))
        .collect();
    for part in ["mpi4py/MPI.", "/libmpi."] {
        run.expect(
            predicted.iter().any(|path| path.contains(part)),
            &format!("a prediction of {part}"),
        );
    }
    // These are only what UCX and libibverbs could load, if MPI chose them.
    let is_a_module = |path: &&&str| path.contains("/ucx/") || path.contains("/libibverbs/");
    predicted
        .iter()
        .filter(|path| !is_a_module(path))
        .for_each(|path| _ = run.says(&format!("mapped {path}\n")));
    run
}

#[test]
fn mpi4py_without_its_bootstrap_is_refused() {
    if !has_pmix() {
        return;
    }
    let lab = Lab::take();
    let script = install(&lab, "x.py", MPI4PY);
    let run = lab.run(&format!("srun -N2 --mpi=none python3 {script}"));
    run.says_once("FAIL mpi-bootstrap")
        .says("use srun --mpi=pmix");
    // Its guests have Open MPI 4.
    if release() == "22.05" {
        run.fails()
            .says("would abort in MPI_Init")
            .says("An error occurred in MPI_Init");
    } else {
        run.says_times(2, "\nrank 0 of 1");
    }
    lab.run(&format!("srun -N2 --mpi=none --preflight python3 {script}"))
        .is_refused("mpi-bootstrap");
    lab.run(&format!(
        "srun -N1 -n2 --mpi=pmix --preflight python3 {script}"
    ))
    .is_left_alone()
    .says("rank 1 of 2");
    for idle in [
        "import mpi4py",
        "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI",
    ] {
        lab.run(&format!(
            "srun -N2 --mpi=none --preflight python3 -c '{idle}'"
        ))
        .is_left_alone();
    }
}

#[test]
fn debians_mpi4py_loads_what_was_predicted() {
    if !open_mpi_runs_alone() {
        return;
    }
    let lab = Lab::take();
    let script = install(&lab, "x.py", MPI4PY);
    assert_predicted_libraries_are_mapped(&lab, "python3", &script).says("loads Open MPI");
}

#[test]
fn a_shell_is_refused_only_if_it_can_change_nothing() {
    let lab = Lab::take();
    let srun = |mpi: &str, command: &str| {
        lab.run(&format!(
            "{OVER_RXE} srun -N1 -n2 --mpi={mpi} --preflight {command}"
        ))
    };
    let plain = install(
        &lab,
        "wrapper",
        "#!/bin/sh\nexport RUN=1\nexec timeout 1h \"$@\"",
    );
    for command in [
        "bash -c 'cd /tmp; exec /lab/ping-mpich'",
        &format!("{plain} /lab/ping-mpich"),
    ] {
        srun("none", command)
            .is_refused("mpi-bootstrap")
            .never_says("\nrank 0");
        srun("pmi2", command).is_left_alone().says("rank 1 of 2");
    }
    srun("none", "bash -c '. /dev/null; /lab/ping-mpich | cat'")
        .succeeds()
        .says("WARN mpi-bootstrap")
        .says_times(2, "\nrank 0 of 1");
}

#[test]
fn a_wrapper_that_supplies_the_library_is_left_alone() {
    let lab = Lab::take();
    let library = format!("{}/libmpich.so.12", crate::lab::LIBRARIES);
    lab.change(
        N1,
        &format!("mkdir /opt/module; mv {library}* /opt/module/"),
        &format!(
            "mv /opt/module/* {}; rmdir /opt/module",
            crate::lab::LIBRARIES
        ),
    );
    let module = install(&lab, "module", "export LD_LIBRARY_PATH=/opt/module");
    let srun = |before: &str| {
        lab.run(&format!(
            "{OVER_RXE} srun -w n1 --preflight bash -c '{before}; /lab/ping-mpich'"
        ))
    };
    srun("true").exits(78).says("libmpich.so.12");
    srun(&format!("source {module}"))
        .is_left_alone()
        .says("rank 0 of 1");
    srun("export LD_LIBRARY_PATH=/opt/module")
        .is_left_alone()
        .says("rank 0 of 1");
}

#[test]
fn python_in_a_batch_script_is_told_of_a_small_shm() {
    let lab = Lab::take();
    lab.small_shm(N1, "size=8M");
    lab.sbatch("-w n1", &format!("cd /tmp\n{WORKER}"))
        .fails()
        .says("Bus error")
        .says_once("shm-small on n1");
    lab.sbatch("-w n1", "hostname").is_left_alone();
}

#[test]
fn the_daemons_of_mpirun_are_judged_as_the_jobs_nodes() {
    if !has_ucx_verbs() {
        return;
    }
    let lab = Lab::take();
    let open_mpi = format!(
        "{OVER_RXE} OMPI_MCA_pml=ucx OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any mpirun.openmpi -n 2 /lab/ping-openmpi"
    );
    let mpich = format!("{OVER_RXE} mpiexec.mpich -n 2 /lab/ping-mpich");
    for mpirun in [&open_mpi, &mpich] {
        lab.sbatch("-N2", mpirun)
            .is_left_alone()
            .says("rank 1 of 2");
    }
    lab.change(
        N2,
        "chmod 600 /dev/infiniband/uverbs*",
        "chmod 666 /dev/infiniband/uverbs*",
    );
    for mpirun in [&open_mpi, &mpich] {
        lab.sbatch("-N2 --preflight", mpirun)
            .fails()
            .says("FAIL rdma-denied on n2")
            .never_says("rank 1 of 2");
    }
}

#[test]
fn mpirun_in_a_batch_script_is_told_of_a_low_memlock() {
    let lab = Lab::take();
    lab.sbatch(
        "-N2 --preflight",
        &format!("ulimit -l 8192; {OVER_RXE} mpiexec.mpich -n 2 /lab/ping-mpich"),
    )
    .fails()
    .says("FAIL memlock-low on n[1-2]");
}

#[test]
fn a_full_tmpdir_is_refused() {
    let lab = Lab::take();
    lab.change(
        N1,
        "mkdir -p /mnt/small; mount -t tmpfs -o size=4M,mode=1777 small /mnt/small",
        "umount /mnt/small",
    );
    let srun = |options: &str| {
        lab.run(&format!("TMPDIR=/mnt/small srun -w n1 {options} python3 -S -c 'import os; os.write(os.open(os.getenv(\"TMPDIR\") + \"/own\", 65), b\"x\")'"))
    };
    srun("--preflight").is_left_alone();
    lab.admin(N1, "rm /mnt/small/own; fallocate -l 4M /mnt/small/old");
    srun("")
        .fails()
        .says("WARN disk-full")
        .says("No space left on device");
    srun("--preflight").is_refused("disk-full");
    lab.run("TMPDIR=/mnt/small srun -w n1 hostname")
        .is_left_alone();
}

#[test]
fn a_script_on_a_stalled_file_system_does_not_cost_the_nodes_checks() {
    let lab = Lab::take();
    // The node's own checks must fit into this, even in a slow guest.
    lab.site_settings("deadline=10s");
    lab.change(
        N1,
        "mkdir -p /mnt/dead; /lab/stall /mnt/dead > /root/stall.pid",
        "kill $(cat /root/stall.pid); umount -l /mnt/dead",
    );
    lab.hide(N1, "/dev/infiniband");
    lab.run("srun -w n1 --preflight --preflight-require=rdma python3 /mnt/dead/train.py")
        .is_refused("rdma-missing")
        .says("the node was checked, but not the program");
}

#[test]
fn a_meeting_place_that_cannot_work_is_refused() {
    let lab = Lab::take();
    // These guests have no torch. `make test-torch` shows what the real one does.
    let program = "raise SystemExit; import torch; torch.distributed.init_process_group()";
    let srun = |variable: &str| {
        lab.run(&format!(
            "{variable} srun -N2 --preflight python3 -S -c '{program}'"
        ))
    };
    srun("MASTER_ADDR=localhost")
        .is_refused("rendezvous")
        .says("each node connects to itself");
    srun("MASTER_ADDR='n[1-2]'")
        .is_refused("rendezvous")
        .says("is not a known host name");
    srun("MASTER_ADDR=n1 GLOO_SOCKET_IFNAME=eth1").is_left_alone();
}
