//! What the looks find in a running step, and the healthy twins in which they find nothing.

use crate::lab::{
    BOTH, LIBRARIES, Lab, N1, N2, OVER_ANY, OVER_RXE, STOP, has_pmix, has_ucx_verbs, has_wchan,
    open_mpi_excludes_ucx, open_mpi_runs_alone,
};
use crate::launches::install;

/// The checks before the start cannot see through this, since the command is in a file that it reads.
pub fn opaque(lab: &Lab, command: &str) -> String {
    let file = install(lab, "command", command);
    format!("sh -c 'eval \"$(cat {file})\"'")
}

pub fn logged(id: &str) -> String {
    format!("grep -q 'id={id} .*when=run' /var/log/slurm/slurmd.log")
}

#[test]
fn singletons_behind_a_script_are_told_once_and_logged_on_each_node() {
    let lab = Lab::take();
    let script = opaque(&lab, &format!("/lab/ping-mpich {STOP}"));
    let run = lab.watch(
        BOTH,
        &format!("{OVER_RXE} srun -N2 --mpi=none --preflight {script}"),
    );
    // Each task says so, and so does the finding, in any order.
    run.succeeds()
        .says_times(3, "rank 0 of 1")
        .says_once("FAIL mpi-bootstrap on n[1-2]");
    if has_ucx_verbs() {
        run.says_once("preflight: FAIL");
    }
    run.says("use srun --mpi=pmi2").never_says("ending step");
    for node in BOTH {
        lab.log(node).says_once("id=mpi-bootstrap").says("when=run");
    }
}

#[test]
fn a_separate_program_on_each_node_is_a_farm_and_no_fault() {
    let lab = Lab::take();
    let script = opaque(
        &lab,
        &format!(
            "mkdir /tmp/alice.$SLURM_PROCID; cd /tmp/alice.$SLURM_PROCID; /lab/ping-mpich {STOP}"
        ),
    );
    let srun = "srun -N2 --mpi=none --preflight-end=mpi-bootstrap";
    lab.watch(BOTH, &format!("UCX_TLS=self,sm {srun} {script}"))
        .succeeds()
        .says_times(2, "rank 0 of 1")
        .never_says("mpi-bootstrap");
    for node in BOTH {
        lab.log(node).never_says("mpi-bootstrap");
    }
}

#[test]
fn a_farm_hears_nothing_before_its_start_or_after_it_whoever_starts_it() {
    let lab = Lab::take();
    lab.site_settings("default=strict gpu:gate=0");
    let task = |rank: &str| {
        format!(
            "sh -c 'mkdir /tmp/alice.{rank}; cd /tmp/alice.{rank}; exec /lab/ping-mpich {STOP}'"
        )
    };
    let srun = |options: &str| {
        format!(
            "UCX_TLS=self,sm srun {options} --mpi=none {}",
            task("$$.$SLURM_PROCID")
        )
    };
    lab.watch(
        N1,
        &format!(
            "{} & {}; wait",
            srun("-w n1 -n2 -O --mem=300M"),
            srun("-p gpu -N2 --mem=300M")
        ),
    )
    .is_left_alone()
    .says_times(4, "rank 0 of 1");
    let rank = install(
        &lab,
        "rank",
        &format!(
            "mkdir /tmp/alice.$PMI_RANK; cd /tmp/alice.$PMI_RANK; exec /lab/ping-openmpi {STOP}"
        ),
    );
    if open_mpi_runs_alone() {
        lab.watch(
            BOTH,
            &lab.batch("-N2", &format!("mpiexec.mpich -n 2 -ppn 1 sh {rank}")),
        )
        .never_says("mpi-bootstrap");
    }
}

#[test]
fn singletons_behind_a_late_import_end_the_step_if_that_is_asked() {
    if !open_mpi_runs_alone() {
        return;
    }
    let lab = Lab::take();
    let late = "python3 -c 'import time; __import__(\"mpi\" + \"4py.MPI\"); time.sleep(999)'";
    lab.run(&format!(
        "PREFLIGHT_FAULT=fast srun -N2 --mpi=none --preflight-end=mpi-bootstrap {late}"
    ))
    .fails()
    .says_once("FAIL mpi-bootstrap")
    .says_once("preflight: ending step");
    lab.log("n2").says_once("event=ended");
}

#[test]
fn python_that_picks_its_own_work_is_a_farm_before_its_start_and_after_it() {
    if !open_mpi_runs_alone() {
        return;
    }
    let lab = Lab::take();
    let source = format!(
        "import os, time\nfrom mpi4py import MPI\nos.chdir('/')\nprint('case', os.environ['SLURM_PROCID'])\n\
        open('{STOP}.ready', 'w')\nwhile not os.path.exists('{STOP}'): time.sleep(0.2)"
    );
    install(&lab, "farm.py", &source);
    let srun = "srun -N2 --mpi=none --preflight --preflight-end=mpi-bootstrap";
    lab.watch(
        BOTH,
        &format!("cd /tmp; {srun} python3 -m mpi4py alice.farm.py"),
    )
    .is_left_alone()
    .says("case 0")
    .says("case 1");
}

#[test]
fn singletons_from_another_mpis_mpiexec_are_told_once() {
    if !open_mpi_runs_alone() {
        return;
    }
    let lab = Lab::take();
    let script = opaque(
        &lab,
        &format!("mpiexec.mpich -n 2 -ppn 1 /lab/ping-openmpi {STOP}"),
    );
    lab.watch(BOTH, &lab.batch("-N2", &script))
        .says("singletons will be started")
        .says_once("WARN mpi-bootstrap")
        .says("cannot talk to the mpirun or mpiexec that started it");
}

#[test]
fn mpi_on_rdma_is_left_alone_and_the_report_agrees_with_the_packet_counter() {
    if !has_ucx_verbs() {
        return;
    }
    let lab = Lab::take();
    let script = opaque(&lab, &format!("/lab/ping-mpich {STOP}"));
    let (run, packets) = lab.watch_counting(
        &format!("{OVER_ANY} srun -N2 --mpi=pmi2 --preflight=report {script}"),
        None,
    );
    run.succeeds()
        .never_says("FAIL")
        .never_says("WARN")
        .says_once("OK rdma on n[1-2]: RDMA carried the step's traffic");
    let told: u64 = run
        .between("traffic: at least ", " packets")
        .parse()
        .unwrap();
    run.expect(
        told > 100 && told <= packets + packets / 4,
        &format!("no more than the {packets} packets counted"),
    );
    if crate::lab::has_old_kernel() {
        run.never_says("peaked");
    } else {
        run.says_once("the step's memory peaked at")
            .says("of a limit of 600 MiB");
    }
    lab.log("n1").never_says("when=run");
}

#[test]
fn a_missing_provider_is_the_cause_of_the_tcp_that_was_seen() {
    if !has_ucx_verbs() {
        return;
    }
    let lab = Lab::take();
    let hidden = format!("--tmpfs {LIBRARIES}/libibverbs --tmpfs /etc/libibverbs.d");
    let script = opaque(
        &lab,
        &format!("bwrap --dev-bind / / {hidden} /lab/ping-mpich {STOP}"),
    );
    let srun = format!(
        "{OVER_ANY} srun -N2 --mpi=pmi2 --preflight=report --preflight-require=rdma {script}"
    );
    let (run, packets) = lab.watch_counting(&srun, Some(&logged("tcp-fallback")));
    run.succeeds()
        .says_once("FAIL rdma-provider")
        .says_once("FAIL tcp-fallback")
        .says("cause: rdma-provider: ");
    run.says_once("TCP carried the step's traffic")
        .expect(packets == 0, "no packet on the RDMA device");
    lab.log("n2").says("id=tcp-fallback").says("owner=image");
}

#[test]
fn debians_open_mpi_under_mpirun_is_told_once_that_it_uses_tcp() {
    if !open_mpi_excludes_ucx() {
        return;
    }
    let lab = Lab::take();
    let script = opaque(
        &lab,
        &format!("mpirun.openmpi -n 2 --map-by node /lab/ping-openmpi {STOP}"),
    );
    let (run, packets) =
        lab.watch_counting(&lab.batch("-N2", &script), Some(&logged("tcp-fallback")));
    run.says("rank 1 of 2")
        .says_once("WARN tcp-fallback")
        .says(" MiB so far");
    run.says("cause: mpi-transport: pml=^ucx (in /etc/openmpi/openmpi-mca-params.conf)");
    run.expect(packets == 0, "no packet on the RDMA device");
}

#[test]
fn a_wrappers_own_limit_and_variable_get_the_usual_findings() {
    let lab = Lab::take();
    let wrong = "export UCX_TLS=tcp,self,sm UCX_NET_DEVICES=eth1";
    let script = opaque(&lab, &format!("{wrong}; /lab/ping-mpich {STOP}"));
    lab.watch(BOTH, &format!("srun -N2 --mpi=pmi2 {script}"))
        .says_once("WARN ucx-env")
        .says("makes UCX use TCP");
    if !has_ucx_verbs() {
        return;
    }
    let script = opaque(&lab, &format!("ulimit -l 16384; /lab/ping-mpich {STOP}"));
    lab.watch(BOTH, &format!("{OVER_RXE} srun -N2 --mpi=pmi2 {script}"))
        .says_once("memlock-low")
        .says("tasks may lock 16 MiB")
        .says("lowered the limit after the step had started");
}

#[test]
fn a_step_whose_probe_has_failed_is_judged_by_an_inspection() {
    let lab = Lab::take();
    crate::command::stand_in(&lab, "probe", "exit 1");
    let srun = format!("{OVER_RXE} srun -N1 -n2 -w n1 --mpi=none /lab/ping-mpich {STOP}");
    lab.watch(N1, &srun).says_once("FAIL mpi-bootstrap");
    lab.log("n1").says("id=probe-failed").says("when=run");
}

#[test]
fn a_link_that_flaps_is_told_with_its_time_although_the_rank_dies_of_it() {
    if !has_ucx_verbs() {
        return;
    }
    let lab = Lab::take();
    lab.add_port(BOTH, 1, "up");
    // The second port falls too, and the step does not use it.
    let srun = format!(
        "UCX_NET_DEVICES=rxe0:1 {OVER_RXE} srun -N2 --mpi=pmi2 --preflight-end=rdma /lab/ping-mpich {STOP}"
    );
    let flap = "ip link set d1 down; ip link set eth1 down; ip link set eth1 up";
    let run = lab.watch_then(N2, &srun, flap);
    run.fails()
        .says_once("rdma-link-lost on n2: rxe0:1, which this step uses, went down ")
        .says("between ")
        .never_says("rxe1");
    lab.log("n2").says("port=rxe0:1").says("owner=node");
}

#[test]
fn a_link_that_stays_down_is_told_while_the_step_runs() {
    let lab = Lab::take();
    lab.add_port(N2, 1, "up");
    // Slurm does not need this link.
    let server =
        format!("sh -c '[ $SLURM_PROCID = 0 ] && exec sleep 999; /lab/hold rxe1 {STOP}.ready'");
    lab.watch_then(
        N2,
        &format!("srun -N2 --preflight-end=rdma-link-lost {server}"),
        "ip link set d1 down",
    )
    .fails()
    .says_once("FAIL rdma-link-lost on n2: rxe1:1, which this step uses, went down between ");
    lab.log("n2").says("when=run");
}

#[test]
fn a_step_on_a_fabric_without_counters_is_never_stalled() {
    let lab = Lab::take();
    lab.change(
        BOTH,
        "mknod -m 666 /dev/cxi0 c 1 3; mknod -m 666 /dev/hfi1_0 c 1 3",
        "rm /dev/cxi0 /dev/hfi1_0",
    );
    // The last stands for a static MPI, whose libraries cannot be seen.
    lab.run(
        "for device in cxi0 hfi1_0 infiniband/uverbs0; do
            PREFLIGHT_FAULT=fast srun -Q --mem=100M --preflight-stall=10s --preflight-end=step \
                sh -c \"exec 9< /dev/$device; sleep 16; echo finished\" &
        done; wait",
    )
    .says_times(3, "finished")
    .is_left_alone();
}

#[test]
fn a_stall_on_two_nodes_ends_the_step_even_where_the_checks_are_off_or_only_logged() {
    let lab = Lab::take();
    lab.site_settings("default=log stall=10s end=step require=ping");
    // A ping that could not be sent would say so.
    lab.hide(BOTH, "/etc/libibverbs.d");
    lab.run("srun -N2 true").is_left_alone();
    for options in [
        "",
        "--preflight=off --preflight-stall=10s --preflight-end=step",
    ] {
        lab.run(&format!(
            "PREFLIGHT_FAULT=fast srun -N2 {options} sleep 999"
        ))
        .fails()
        .says_once("WARN step-stalled on n[1-2]")
        .says_once("ending step");
    }
}

#[test]
fn an_srun_that_waits_for_its_parents_cpus_is_a_stall_and_the_advice_mends_it() {
    let lab = Lab::take();
    let outer =
        "PREFLIGHT_FAULT=fast srun -w n1 --preflight-stall=10s --preflight-end=step-stalled";
    lab.run(&format!("{outer} srun echo inner"))
        .fails()
        .says_once("WARN step-stalled")
        .says("--overlap")
        .never_says("\ninner");
    lab.run(&format!("{outer} srun --overlap echo inner"))
        .is_left_alone()
        .says("inner");
}

#[test]
fn suspended_time_is_no_stall() {
    let lab = Lab::take();
    let looks = "$(grep -c inspection.has.answered /var/log/slurm/slurmd.log)";
    let suspend = format!(
        "job=$(squeue -h -o %i); scontrol suspend $job; before={looks}; await '[ {looks} -ge $((before + 12)) ]'
        grep -c step-stalled /var/log/slurm/slurmd.log > /tmp/alice.stalls; scontrol resume $job"
    );
    let srun = format!(
        "srun -w n1 --preflight-stall=10s --preflight-end=step sh -c 'touch {STOP}.ready; exec sleep 999'"
    );
    lab.watch_then(N1, &srun, &suspend)
        .fails()
        .says_once("WARN step-stalled on n1");
    assert_eq!(lab.run("cat /tmp/alice.stalls").text, "0\n");
}

#[test]
fn a_stall_is_found_near_the_memory_limit_and_work_on_names_alone_is_none() {
    let lab = Lab::take();
    let srun = "PREFLIGHT_FAULT=fast srun --preflight-stall=10s --preflight-end=step-stalled";
    let holds = "python3 -S -c 'import time; held = b\"x\" * (175 << 20); time.sleep(999)'";
    let looks_up = "python3 -S -c 'import os, time
end = time.time() + 25
while time.time() < end: os.path.exists(\"/usr/lib/x86_64-linux-gnu/none\")'";
    lab.run(&format!(
        "{srun} -w n1 --mem=200M {holds} & {srun} -w n2 {looks_up} && echo finished; wait"
    ))
    .says_once("WARN step-stalled on n1")
    .says("finished");
}

#[test]
fn a_rank_that_polls_with_short_sleeps_is_stalled_too() {
    let lab = Lab::take();
    let options = "--preflight-stall=10s --preflight-end=step-stalled";
    let in_finalize =
        format!("{options} --mpi=pmix -w n1 -N1 -n2 /lab/ping-openmpi {STOP} finalize");
    let in_python =
        format!("{options} -w n2 python3 -S -c 'import time\nwhile True: time.sleep(0.001)'");
    if has_pmix() && has_wchan() {
        lab.run(&format!(
            "export PREFLIGHT_FAULT=fast; srun {in_finalize} & srun {in_python}; wait"
        ))
        .says("rank 1 of 2")
        .says_once("WARN step-stalled on n1")
        .says_once("WARN step-stalled on n2");
    }
}

#[test]
fn a_node_on_which_nothing_has_run_is_named() {
    let lab = Lab::take();
    let waits = format!("touch {STOP}.ready; until [ -e {STOP} ]; do sleep 1; done");
    let after_12_inspections =
        "[ $(grep -c 'batch: an inspection has answered' /var/log/slurm/slurmd.log) -ge 12 ]";
    let job = |first: &str| {
        lab.watch_until(
            N1,
            &lab.batch("-N2", &format!("{first}; {waits}")),
            after_12_inspections,
        )
    };
    job("srun -N1 -n1 -w n1 true")
        .says_once("WARN launch-shape")
        .says("has run nothing on n2");
    lab.admin(N1, ": > /var/log/slurm/slurmd.log");
    job("srun -N1 -n1 -w n2 true").is_left_alone();
}

#[test]
fn ranks_that_spin_are_stalled_but_a_step_in_which_one_node_works_is_not() {
    let lab = Lab::take();
    let srun = "PREFLIGHT_FAULT=fast srun -N2 --mpi=pmi2 --preflight-stall=10s --preflight-end=step-stalled";
    if has_ucx_verbs() {
        lab.run(&format!("{OVER_RXE} {srun} /lab/ping-mpich {STOP} hang"))
            .fails()
            .says("rank 1 of 2")
            .says_once("WARN step-stalled on n[1-2]")
            .says_once("ending step");
    }
    lab.admin(BOTH, ": > /var/log/slurm/slurmd.log");
    let one_writes = format!(
        "sh -c '[ $SLURM_PROCID = 1 ] && exec tail -f /dev/null --pid $$ -s 999; touch {STOP}.ready; until [ -e {STOP} ]; do echo; sleep 1; done; scancel $SLURM_JOB_ID'"
    );
    let after_16_inspections =
        "[ $(grep -c 'an inspection has answered' /var/log/slurm/slurmd.log) -ge 16 ]";
    lab.watch_until(N1, &format!("{srun} {one_writes}"), after_16_inspections)
        .never_says("preflight:");
    lab.log("n2").never_says("step-stalled");
}

#[test]
fn under_open_mpis_mpirun_the_ranks_on_its_own_node_count_as_progress() {
    let lab = Lab::take();
    // srun cannot see the traffic of mpirun's node, so it judges only ranks that talk to each other.
    let rank = format!(
        "touch {STOP}.ready; [ $OMPI_COMM_WORLD_RANK = 1 ] || {{ until [ -e {STOP} ]; do echo; sleep 1; done; echo last words; }} & exec /lab/ping-openmpi {STOP}.never hang"
    );
    let script = format!(
        "mpirun.openmpi -n 2 --map-by node sh {}",
        install(&lab, "rank", &rank)
    );
    let job = lab.batch(
        "-N2 --preflight-stall=10s --preflight-end=step-stalled",
        &script,
    );
    // Rank 1 falls still only once MPI has started, so the looks count from then.
    let after_16_inspections = format!(
        "looks=$(grep -c 'an inspection has answered' /var/log/slurm/slurmd.log)
        [ -e {STOP}.never.ready ] && [ $((looks - ${{start:=$looks}})) -ge 16 ]"
    );
    lab.watch_until(N2, &job, &after_16_inspections)
        .says("last words")
        .says_once("WARN step-stalled on n2");
}

#[test]
fn healthy_programs_of_every_kind_hear_nothing() {
    let lab = Lab::take();
    let copies = install(&lab, "copy.py", COPIES_OVER_TCP);
    let singles = format!(
        "/lab/ping-openmpi {STOP} & {OVER_RXE} /lab/ping-mpich {STOP} & /lab/ping-openmpi {STOP} & wait"
    );
    let job = format!("srun -N2 python3 {copies} & srun -N2 -O --overlap --mem=0 true; {singles}");
    let has_copied = "[ -e /tmp/alice.copied ]";
    lab.watch_until(
        N1,
        &lab.batch("-N2 --mem=1G", &opaque(&lab, &job)),
        has_copied,
    )
    .is_left_alone()
    .says_times(3, "rank 0 of 1\n");
    if has_pmix() {
        // As beside NCCL, MPI only starts the ranks.
        let script = opaque(&lab, &format!("/lab/ping-openmpi {STOP} idle"));
        lab.watch(BOTH, &format!("srun -N2 --mpi=pmix --preflight {script}"))
            .is_left_alone()
            .says("rank 1 of 2");
    }
}

/// With MPI's library loaded but not started, as Debian's torch has it.
const COPIES_OVER_TCP: &str = r#"import ctypes, os, socket, time
ctypes.CDLL("libmpi.so.40")
if os.environ["SLURM_PROCID"] == "0":
    peer = socket.create_server(("", 7777)).accept()[0]
    peer.sendall(bytes(20 << 20))
    open("/tmp/alice.copied", "w")
    while not os.path.exists("/tmp/alice.stop"): time.sleep(0.2)
else:
    while (peer := socket.socket()).connect_ex(("n1", 7777)): time.sleep(0.2)
    while peer.recv(1 << 20): pass"#;

#[test]
fn tcp_is_no_finding_on_a_cluster_without_rdma() {
    let lab = Lab::take();
    lab.change(
        BOTH,
        "rdma link delete rxe0",
        "rdma link add rxe0 type rxe netdev eth1; udevadm settle",
    );
    let script = opaque(&lab, &format!("/lab/ping-mpich {STOP}"));
    let has_sent_10_mib = "ss -tin dst n1 or dst n2 | grep -qE 'bytes_acked:[0-9]{8}'";
    lab.watch_until(
        BOTH,
        &format!("UCX_NET_DEVICES=eth1 srun -N2 --mpi=pmi2 {script}"),
        has_sent_10_mib,
    )
    .is_left_alone();
}
