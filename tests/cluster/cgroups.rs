//! What we read of cgroups, against another reader and against what the kernel then does.

use crate::lab::{Lab, N1, Run, STOP, has_memory_peak};
use cgroups_rs::cgroup_builder::CgroupBuilder;
use cgroups_rs::cpu::CpuController;
use cgroups_rs::memory::MemController;
use cgroups_rs::pid::PidController;
use cgroups_rs::{CgroupPid, MaxValue, hierarchies};
use std::process::Command;

const MIB: i64 = 1 << 20;
/// In CPUs. The scheduler is this close after a few seconds.
const TOLERANCE: f64 = 0.06;
/// Three children on one CPU, under a parent that outweighs the rest of the guest.
const TREE: &str = "cd /sys/fs/cgroup; echo +cpu +cpuset +memory > cgroup.subtree_control; mkdir lab; cd lab
    echo 1 > cpuset.cpus; echo 10000 > cpu.weight; echo +cpu +memory > cgroup.subtree_control; mkdir a b c";
const REMOVE_TREE: &str = "cd /sys/fs/cgroup/lab; cat */cgroup.procs | xargs -r kill -KILL; await 'grep -q \"populated 0\" cgroup.events'; rmdir a b c $PWD";
const ENTER: &str =
    "cd /sys/fs/cgroup/lab; inside() { (echo $BASHPID > $1/cgroup.procs; shift; exec \"$@\"); }";

#[test]
fn too_many_threads_for_the_bound_cpus_are_warned_of() {
    let lab = Lab::take();
    lab.run("OMP_NUM_THREADS=10 srun python3 -S -c 'import threading'")
        .succeeds()
        .says("WARN cpu-affinity")
        .says("bound to 1 CPU");
    lab.run("OMP_NUM_THREADS=2 srun -c2 --preflight true")
        .is_left_alone();
}

/// A batch script with no srun, whose program has 20 idle threads and that many busy ones.
fn script_with_threads(lab: &Lab, busy: &str) -> String {
    // Python lets go of its lock while it computes a checksum.
    let program = format!(
        "import _thread, os, time, zlib
data = bytes(64 << 20)
def work():
    while True: zlib.crc32(data)
for _ in range(20): _thread.start_new_thread(time.sleep, (999,))
for _ in range({busy}): _thread.start_new_thread(work, ())
open('{STOP}.ready', 'w')
while not os.path.exists('{STOP}'): time.sleep(0.5)
os._exit(0)"
    );
    lab.batch(
        "-w n1 -c1 --mem=300M",
        &format!("python3 -S -c \"{program}\""),
    )
}

#[test]
fn threads_that_wait_for_their_cpu_are_warned_of_and_idle_ones_are_not() {
    let lab = Lab::take();
    let is_logged = "grep -q id=cpu-affinity /var/log/slurm/slurmd.log";
    let crowded = lab.watch_until(N1, &script_with_threads(&lab, "12"), is_logged);
    crowded
        .succeeds()
        .says_once("WARN cpu-affinity")
        .says("busy threads or workers on 1 CPU");

    lab.admin(N1, ": > /var/log/slurm/slurmd.log");
    let advised = script_with_threads(&lab, crowded.between("or workers to ", "\n"));
    let has_had_time = "[ $(grep -c 'inspection has answered' /var/log/slurm/slurmd.log) -ge 5 ]";
    lab.watch_until(N1, &advised, has_had_time).is_left_alone();
}

#[test]
fn an_ancestors_quota_is_named() {
    let lab = Lab::take();
    let file = "/sys/fs/cgroup/system.slice/*slurmstepd.scope/cpu.max";
    lab.change(
        N1,
        &format!("echo 50000 100000 | tee {file}"),
        &format!("echo max | tee {file}"),
    );
    lab.run("srun -w n1 -c2 --preflight true")
        .succeeds()
        .says("WARN cpu-quota")
        .says("0.5 CPU")
        .says("slurmstepd.scope");
}

/// Keeps the cgroups busy, and compares what `limits` foresees for each with what it gets of `per`.
fn cpu_time_agrees(lab: &Lab, expected: &[(&str, f64)], per: &str) {
    let names: Vec<_> = expected.iter().map(|(name, _)| *name).collect();
    let run = lab.as_root("n1", &format!(
        r#"{ENTER}; names="{}"
        for name in $names; do inside $name sh -c 'while :; do :; done' >/dev/null 2>&1 & await "grep -q . $name/cgroup.procs"; done
        for name in $names; do echo "$name foreseen $(inside $name slurm-preflight limits --format json | grep '"share"')"; done
        used() {{ read -r _ usage < $1/cpu.stat; }}; clock() {{ usage=${{EPOCHREALTIME/./}}; }}
        declare -A start; for name in $names; do used $name; start[$name]=$usage; done; {per}; origin=$usage
        await '{per}; ((usage - origin > 3000000))'; whole=$((usage - origin))
        for name in $names; do used $name; echo "$name got $(((usage - start[$name]) * 1000 / whole))"; done
        cat */cgroup.procs | xargs kill -KILL"#,
        names.join(" ")
    ));
    for (name, share) in expected {
        let foreseen: f64 = run
            .between(&format!("{name} foreseen"), ",")
            .rsplit(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap();
        let got = run
            .between(&format!("{name} got "), "\n")
            .parse::<f64>()
            .unwrap()
            / 1000.0;
        run.expect(
            (foreseen - share).abs() < 0.001 && (got - share).abs() < TOLERANCE,
            &format!("{share} CPU for {name}"),
        );
    }
}

#[test]
fn cpu_shares_agree_with_the_scheduler() {
    let lab = Lab::take();
    lab.change(
        N1,
        &format!("{TREE}; echo 200 > a/cpu.weight; echo 10000 100000 > c/cpu.max"),
        REMOVE_TREE,
    );
    cpu_time_agrees(&lab, &[("a", 0.6), ("b", 0.3), ("c", 0.1)], "used .");
}

#[test]
fn a_quota_of_half_a_cpu_agrees_with_the_scheduler() {
    let lab = Lab::take();
    lab.change(
        N1,
        &format!("{TREE}; echo 50000 100000 > a/cpu.max"),
        REMOVE_TREE,
    );
    cpu_time_agrees(&lab, &[("a", 0.5)], "clock");
}

#[test]
fn fit_reclaim_and_kill_agree_with_the_kernel() {
    let lab = Lab::take();
    let cache = "inside a dd if=/dev/zero of=/var/tmp/cache bs=1M count=30 conv=fsync";
    lab.change(
        N1,
        &format!("{TREE}; echo 64M > a/memory.max; {ENTER}; {cache}"),
        &format!("rm /var/tmp/cache; {REMOVE_TREE}"),
    );
    let allocate = |mib: u32| {
        let foresee = format!("inside a slurm-preflight limits --allocate {mib}");
        lab.as_root(
            "n1",
            &format!("{ENTER}; {foresee}; inside a /lab/hog {mib}; cat a/memory.events"),
        )
    };
    allocate(16)
        .says("would fit")
        .says("hog survived")
        .says("\nmax 0\n");
    allocate(48)
        .says("would force reclaim")
        .says("hog survived")
        .never_says("\nmax 0\n")
        .says("oom_kill 0");
    allocate(80)
        .says("would be OOM-killed")
        .never_says("hog survived")
        .says("oom_kill 1");
}

/// The test program copies itself into the guest, since only there may cgroups be made.
#[test]
fn cgroups_rs_reads_what_we_read() {
    if std::env::var_os("PREFLIGHT_IN_GUEST").is_none() {
        let lab = Lab::take();
        lab.copy(&std::env::current_exe().unwrap(), "n1", "/tmp/alice-tests");
        lab.as_root(
            "n1",
            "PREFLIGHT_IN_GUEST=1 /tmp/alice-tests cgroups_rs_reads",
        )
        .succeeds()
        .says("1 passed");
        return;
    }
    let cgroup = CgroupBuilder::new("peer")
        .memory()
        .memory_hard_limit(300 * MIB)
        .done()
        .cpu()
        .quota(150_000)
        .period(100_000)
        .shares(250)
        .done()
        .pid()
        .maximum_number_of_processes(MaxValue::Value(77))
        .done()
        .build(hierarchies::auto())
        .unwrap();
    cgroup
        .add_task_by_tgid(CgroupPid::from(u64::from(std::process::id())))
        .unwrap();
    let ours = Run::of(
        Command::new("slurm-preflight").args(["limits", "--format=json"]),
        "limits",
    )
    .json();
    let cpu: &CpuController = cgroup.controller_of().unwrap();
    let (memory, pids): (&MemController, &PidController) = (
        cgroup.controller_of().unwrap(),
        cgroup.controller_of().unwrap(),
    );
    assert_eq!(ours["memory"]["limit"], memory.memory_stat().limit_in_bytes);
    assert_eq!(ours["memory"]["levels"][0]["cgroup"], "/peer");
    assert_eq!(
        ours["cpu"]["ceiling"],
        cpu.cfs_quota().unwrap() as f64 / cpu.cfs_period().unwrap() as f64
    );
    assert_eq!(ours["cpu"]["shares"][0]["weight"], cpu.shares().unwrap());
    assert_eq!(
        MaxValue::Value(ours["pids"]["max"].as_i64().unwrap()),
        pids.get_pid_max().unwrap()
    );
    assert_eq!(
        [&ours["memory"]["limit"], &ours["pids"]["max"]],
        [300 * MIB, 77]
    );
}

#[test]
fn many_tasks_that_always_fit_without_the_plugin_fit_with_it_and_hear_nothing() {
    if !has_memory_peak() {
        return;
    }
    let lab = Lab::take();
    lab.reconfigure("sed -i s/^MinRAMSpace=.*/MinRAMSpace=1/ cgroup.conf");
    lab.edit_line(crate::lab::BOTH, "d");
    // Below its highest peak a step lives only by luck, when some tasks end before others have started.
    let peak = "[ $SLURM_PROCID != 31 ] || { own=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); cat ${own%/step_*}/memory.peak; }";
    let peaks = lab.run(&format!(
        "for _ in 1 2 3 4 5; do srun -w n1 -O -n32 --mem=200M sh -c '{peak}'; done"
    ));
    // Slurm's own remarks may stand between the numbers.
    let lines = peaks.text.lines();
    let numbers: Vec<u64> = lines.filter_map(|line| line.parse().ok()).collect();
    peaks.expect(numbers.len() == 5, "a peak from each run");
    let highest = numbers.into_iter().max().unwrap();
    lab.mend();
    // We add some memory of our own, and Slurm takes whole MiB.
    let mib = highest.div_ceil(1 << 20) + 2;
    lab.run(&format!(
        "for _ in 1 2 3; do srun -w n1 -O -n32 --mem={mib}M true || exit; done"
    ))
    .is_left_alone();
}
