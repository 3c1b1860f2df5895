//! What the report of a kill says, against what the test really did.

use crate::lab::{Lab, N1, N2, Run, STOP, has_old_kernel, release};

fn mebibytes(run: &Run, before: &str) -> f64 {
    run.between(before, " MiB")
        .rsplit(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn the_victim_its_rank_the_limit_and_the_largest_rank_are_right() {
    let lab = Lab::take();
    let run = lab.run("srun -N2 -n4 --mem=64M --oom-kill-step sh -c '[ $SLURM_PROCID = 3 ] && /lab/hog 100; sleep infinity'");
    let pid = run.between("hog pid ", "\n");
    run.fails()
        .says_once("FAIL oom-kill on n2")
        .says(&format!("killed: hog (pid {pid}), a child of rank 3"));
    run.says("limit: 64 MiB, the job's --mem");
    if has_old_kernel() {
        run.never_says("at their peak");
    } else {
        run.says("at their peak: 3 (");
    }
    run.expect(
        (50.0..=64.0).contains(&mebibytes(&run, "holding")),
        "the victim to hold nearly all",
    );

    lab.log("n2")
        .says_once("event=oom")
        .says(&format!("kills=1 comm=hog pid={pid} rank=3"))
        .says("limit=67108864");
    let job = run.between("in step ", ".");
    lab.as_root("n2", &format!("slurm-preflight log --job {job} </dev/null"))
        .says(&format!("comm hog, pid {pid}, rank 3"));
}

#[test]
fn a_killed_pool_worker_is_reported_while_the_step_hangs() {
    let lab = Lab::take();
    let pool = r#"python3 -c "
import multiprocessing as mp
def work(size): return len(b'x' * size)
mp.get_context('fork').Pool(1).map(work, [200 << 20])""#;
    let run = lab.run(&format!("srun --mem-per-cpu=100M {pool} 2>/tmp/alice.err & await 'grep -qs \"keeps running\" /tmp/alice.err'; cat /tmp/alice.err; squeue -h -o %T; scancel --me; wait"));
    run.says("killed: python3")
        .says("a child of rank 0")
        .says("keeps running and may hang")
        .says("RUNNING")
        .says("(first try: --mem-per-cpu=200M)");
}

#[test]
fn files_in_shm_are_named_as_the_cause() {
    let lab = Lab::take();
    let run = lab
        .run("salloc -Q --mem=200M srun --mem=64M dd if=/dev/zero of=/dev/shm/secret-name bs=1M count=200");
    run.says_once("FAIL oom-kill")
        .says("files in /dev/shm count against")
        .never_says("secret-name");
    let files: f64 = run
        .between("in use: ", " MiB files in /dev/shm")
        .rsplit(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    run.expect(
        (55.0..=64.0).contains(&files),
        "the files to fill the limit",
    );
}

#[test]
fn an_earlier_steps_files_are_counted_against_the_jobs_limit() {
    let lab = Lab::take();
    let job = lab.sbatch(
        "--mem=200M",
        "srun fallocate -l 150M /dev/shm/secret-name; srun /lab/hog 100",
    );
    job.says("limit: 200 MiB, the job's --mem")
        .says("150 MiB come from earlier")
        .never_says("node ran out")
        .never_says("secret-name");
}

#[test]
fn many_tasks_that_fill_the_jobs_limit_are_never_blamed_on_the_node() {
    let lab = Lab::take();
    let script = "fallocate -l 97M /dev/shm/alice; timeout 60 srun -O -n16 true; rm /dev/shm/alice";
    lab.sbatch("-w n1 --mem=100M", script)
        .says("limit: 100 MiB, the job's")
        .never_says("node ran out")
        .never_says("--exclude");
    lab.log("n1").never_says("owner=node");
}

#[test]
fn a_limit_that_was_lowered_is_the_jobs_own() {
    let lab = Lab::take();
    // This is what Slurm 26.05 does for --mem-update.
    let lower =
        "echo 50M | tee /sys/fs/cgroup/system.slice/*slurmstepd.scope/*/step_0/../memory.max";
    let task =
        format!("touch {STOP}.ready; until [ -e {STOP} ]; do sleep 0.2; done; exec /lab/hog 100");
    lab.watch_then(
        N1,
        &format!("srun -w n1 --mem=200M sh -c '{task}'"),
        &format!("{lower}; touch {STOP}"),
    )
    .says("limit: 50 MiB, the job's own limit, which was lowered")
    .never_says("admins");
}

#[test]
fn a_storm_gives_one_report_and_a_total() {
    let lab = Lab::take();
    let run = lab.run(
        "srun -w n1 --mem=30M sh -c 'for i in $(seq 200); do /lab/hog 40; done >/dev/null 2>&1'",
    );
    run.says("200 OOM kills in step").says_once("killed: ");
    let totals = lab
        .as_root(
            "n1",
            "gzip < /var/log/slurm/slurmd.log | slurm-preflight log --format json",
        )
        .json();
    assert_eq!(totals["users"]["1000"]["oom_kills"], 200);
}

#[test]
fn two_jobs_that_are_killed_at_once_each_hear_only_of_their_own() {
    let lab = Lab::take();
    let task = "sh -c 'touch /tmp/alice.$0; until [ -e /tmp/alice.one -a -e /tmp/alice.two ]; do :; done; exec /lab/hog 100 $0'";
    let _ = lab.run(&format!("srun -w n1 --mem=40M {task} one &>/tmp/alice.1 & srun -w n1 --mem=50M {task} two &>/tmp/alice.2; wait"));
    lab.run("cat /tmp/alice.1")
        .says_once("killed: one")
        .says("limit: 40 MiB")
        .never_says("killed: two");
    lab.run("cat /tmp/alice.2")
        .says_once("killed: two")
        .says("limit: 50 MiB")
        .never_says("killed: one");
}

#[test]
fn a_batch_scripts_child_is_reported_and_its_name_stays_text() {
    let lab = Lab::take();
    let job = lab.sbatch(
        "-w n1 --mem=64M",
        r#"/lab/hog 100 "$(printf 'a\n\033[2J%%s uid=0')"; echo goes-on"#,
    );
    job.says(r"killed: a\n\u{1b}[2J%s uid=0 (pid")
        .says("a child of the batch shell")
        .says("goes-on")
        .never_says("\x1b");
    lab.log("n1").says(r#"comm="a\\n\\u{1b}[2J%s uid=0""#);
}

#[test]
fn without_the_kernel_log_the_counters_say_less() {
    let lab = Lab::take();
    let run = lab.run("PREFLIGHT_FAULT=no-kmsg srun --mem=64M /lab/hog 100");
    run.says_once("FAIL oom-kill")
        .says("the kernel's log does not say which")
        .says("limit: 64 MiB");
}

#[test]
fn a_limit_above_the_job_and_a_full_node_are_not_the_jobs_fault() {
    let lab = Lab::take();
    let file = "/sys/fs/cgroup/system.slice/*slurmstepd.scope/memory.max";
    lab.change(
        N1,
        &format!("echo 150M | tee {file}"),
        &format!("echo max | tee {file}"),
    );
    lab.run("srun -w n1 /lab/hog 300")
        .says("killed: hog")
        .says("the site has set")
        .never_says("ask for more");
    lab.mend();
    // Huge pages take the node's memory away in a moment.
    let pages = "/proc/sys/vm/nr_hugepages";
    lab.change(
        N1,
        &format!("echo 1100 > {pages}"),
        &format!("echo 0 > {pages}"),
    );
    lab.run("srun -w n1 --mem=2G choom -n 1000 /lab/hog 1900")
        .says("killed: hog")
        .says("the node ran out");
    lab.log("n1").says("owner=site").says("owner=node");
}

#[test]
fn shared_memory_that_an_earlier_job_has_left_is_named_and_the_node_avoided() {
    let lab = Lab::take();
    // Advice 23 fills the pages quickly, but only from Linux 5.14.
    let leave_a_segment = "import ctypes; libc = ctypes.CDLL(None); libc.shmat.restype = ctypes.c_void_p; size = 1700 << 20
address = libc.shmat(libc.shmget(0, size, 0o1600), None, 0)
if libc.madvise(ctypes.c_void_p(address), size, 23) != 0: ctypes.memset(address, 1, size)";
    lab.change(N2, "true", "ipcrm --all=shm");
    lab.run(&format!(
        "srun -w n2 --mem=2G python3 -S -c '{leave_a_segment}'"
    ))
    .succeeds();
    let step = "--mem=1500M choom -n 1000 /lab/hog 1200";
    let run = lab.run(&format!("srun -w n2 {step}"));
    run.says("the node ran out")
        .says("shared memory or tmpfs files that are not this job's hold 1.7 GiB");
    lab.run(&format!("srun {} {step}", run.between("again with ", ",")))
        .is_left_alone();
}

#[test]
fn a_stall_at_memory_high_is_reported_and_file_cache_is_not() {
    let lab = Lab::take();
    lab.reconfigure("echo AllowedRAMSpace=300 >> cgroup.conf");
    lab.run("srun --mem=40M dd if=/dev/zero of=/var/tmp/alice bs=1M count=150 conv=fsync status=none; rm /var/tmp/alice").is_left_alone();
    // scancel would take most of a minute, since the kernel slows slurmstepd along with the job.
    let run = lab.run(
        "srun -w n1 --mem=40M sh -c 'echo $$ > /tmp/alice.pid; exec /lab/hog 100' 2>/tmp/alice.err &
        await 'grep -qs fix: /tmp/alice.err'; kill -KILL $(cat /tmp/alice.pid); wait; cat /tmp/alice.err",
    );
    run.says_once("WARN memory-throttled")
        .says("above 40 MiB (memory.high)");
    lab.run("PREFLIGHT_FAULT=no-psi srun -w n1 true")
        .is_left_alone();
    lab.log("n1").says("the watch for memory-throttled is off");
}

#[test]
fn the_report_reaches_a_terminal() {
    let lab = Lab::take();
    lab.in_terminal("srun --pty --mem=32M /lab/hog 64", "")
        .says_once("FAIL oom-kill")
        .says("killed: hog");
}

#[test]
fn a_skipped_kill_is_not_told_but_is_logged_and_ends_the_step() {
    let lab = Lab::take();
    let tasks = crate::oom_kill_step::KILL_AFTER_AN_EXIT;
    lab.run(&format!(
        "srun -N2 -n4 --mem=64M --oom-kill-step --preflight-skip=oom {tasks}"
    ))
    .fails()
    .never_says("preflight:");
    lab.log("n1").says_once("event=oom").says("action=end-step");
    let hog = |id: &str| lab.run(&format!("srun --mem=32M --preflight-skip={id} /lab/hog 64"));
    hog("oom-kill").fails().never_says("preflight:");
    hog("memory-throttled").fails().says_once("FAIL oom-kill");
}

#[test]
fn in_a_jobs_own_namespaces_the_victim_is_named_too() {
    let lab = Lab::take();
    let tmpfs = "printf 'AutoBasePath=true\\nBasePath=/var/tmp/jobs\\n' > job_container.conf";
    let linux = "echo 'defaults: {auto_base_path: true, base_path: /var/tmp/jobs, clone_ns_flags: [CLONE_NEWPID, CLONE_NEWUSER]}' > namespace.yaml";
    let plugins = match &*release() {
        "26.05" => vec![
            ("NamespaceType=namespace/tmpfs", tmpfs),
            ("NamespaceType=namespace/linux", linux),
        ],
        _ => vec![("JobContainerType=job_container/tmpfs", tmpfs)],
    };
    for (plugin, settings) in plugins {
        // The extern step does not know its partition.
        lab.site_settings("disable=1 main:disable=0");
        lab.reconfigure(&format!(
            "{settings}; printf '%s\\n' PrologFlags=Contain {plugin} >> slurm.conf"
        ));
        lab.run("srun -w n1 --mem=64M --preflight sh -c '/lab/hog 100; true'")
            .says_once("killed: hog")
            .says("rank 0");
        lab.run("srun -N2 --preflight true").is_left_alone();
        lab.admin(
            N1,
            "await '! squeue -h | grep -q . && ! pgrep -f [.]extern'; ! ls /run/slurm-preflight/*.kmsg",
        );
        lab.mend();
        lab.mend();
    }
}
