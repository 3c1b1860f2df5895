//! `--preflight-usage`, on programs of known size.

use crate::lab::{Lab, N1, N2, Run, has_old_kernel};

#[track_caller]
fn assert_needed(run: &Run, mib: f64) {
    assert_needed_between(run, mib, mib);
}

/// Within 10% or 16 MiB.
#[track_caller]
fn assert_needed_between(run: &Run, least: f64, most: f64) {
    let said: f64 = run
        .says_once("memory: ")
        .between(" needed ", " MiB")
        .rsplit(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    let nearest = said.clamp(least, most);
    run.expect(
        (said - nearest).abs() <= (nearest / 10.0).max(16.0),
        &format!("a need of {least} to {most} MiB"),
    );
}

#[test]
fn the_need_counts_spikes_shared_memory_and_the_fullest_node_and_no_cache() {
    let lab = Lab::take();
    let cases = [
        ("-w n1", "/lab/hog 200", 200.0),
        (
            "-w n2",
            "HOLD=999 /lab/hog 60 & until [ $(ps -o rss= -p $!) -gt 61000 ]; do sleep 0.2; done; SHARED=1 HOLD=3 /lab/hog 60; kill $!",
            120.0,
        ),
        (
            "-w n1",
            "fallocate -l 90M /dev/shm/alice; /lab/hog 50; rm /dev/shm/alice",
            140.0,
        ),
        (
            "-w n2",
            "truncate -s 700M /var/tmp/alice; cat /var/tmp/alice >/dev/null & /lab/hog 100; wait; rm /var/tmp/alice",
            100.0,
        ),
        (
            "-N2",
            "srun sh -c '/lab/hog $((20 + SLURM_PROCID * 130))'; srun true",
            150.0,
        ),
        (
            "-w n1",
            "truncate -s 700M /var/tmp/alice; cat /var/tmp/alice >/dev/null; rm /var/tmp/alice; /lab/hog 100",
            100.0,
        ),
    ];
    let options = cases.map(|(nodes, ..)| format!("{nodes} --mem=500M --preflight-usage"));
    let runs = lab.all(
        &options
            .iter()
            .zip(cases)
            .map(|(options, (_, script, _))| (&**options, script))
            .collect::<Vec<_>>(),
    );
    if has_old_kernel() {
        // Only the largest process is sure to be seen. The rest counts if a sample comes at the right moment.
        let largest_processes = [200.0, 60.0, 50.0, 100.0, 150.0, 100.0];
        for ((run, (.., mib)), least) in runs.iter().zip(cases).zip(largest_processes) {
            assert_needed_between(run.says("needed at least"), least, mib);
        }
    } else {
        for (run, (.., mib)) in runs.iter().zip(cases) {
            assert_needed(run, mib);
        }
        runs[0].never_says(" at ");
    }
    runs[3].says("at least");
    runs[4].says("on n2");
    let advice = [0, 4].map(|place| {
        format!(
            "{} {}",
            cases[place].0,
            runs[place].between("ask for ", "\n")
        )
    });
    for run in lab.all(&[(&advice[0], cases[0].1), (&advice[1], cases[4].1)]) {
        run.says("COMPLETED").is_left_alone();
    }
}

#[test]
fn the_need_of_a_spike_beside_a_file_in_memory_gives_a_size_that_works() {
    let lab = Lab::take();
    let script = "fallocate -l 90M /dev/shm/alice.$SLURM_JOB_ID; /lab/hog 100";
    let measured = lab.all(&[("-w n1 --mem=600M --preflight-usage", script)]);
    let advice = format!("-w n1 {}", measured[0].between("ask for ", "\n"));
    lab.all(&[(&advice, script)])[0]
        .says("COMPLETED")
        .is_left_alone();
}

#[test]
fn a_site_can_ask_for_it_and_why_and_the_log_show_it() {
    let lab = Lab::take();
    lab.site_settings("usage=1");
    let run = lab.run("srun -N2 -c2 --mem-per-cpu=200M /lab/hog 100");
    assert_needed(run.says("ask for --mem-per-cpu="), 100.0);
    let job = lab.sbatch("-w n1 --mem=200M", "/lab/hog 50");
    lab.run(&format!(
        "await '! squeue -h | grep -q .'; slurm-preflight why {}",
        job.between("memory: job ", " ")
    ))
    .says("note: memory: job");
    lab.log("n1").says_times(2, "event=usage").says(" needed=");
    lab.admin(
        N1,
        "slurm-preflight log /var/log/slurm/slurmd.log | (! grep memory-headroom)",
    );
}

#[test]
fn a_site_can_measure_every_job_and_tell_only_those_who_ask() {
    let lab = Lab::take();
    lab.site_settings("usage=log");
    lab.sbatch("-w n1 --mem=200M", "srun /lab/hog 50")
        .is_left_alone();
    lab.log("n1")
        .says_times(2, "event=usage")
        .says_times(2, " seconds=")
        .says_times(2, " succeeded=1")
        .never_says("not measured");
    let log = "slurm-preflight log --since 1h --format json /var/log/slurm/slurmd.log";
    let memory = &lab.as_root("n1", log).json()["memory"]["1000"];
    assert_eq!(memory["jobs"], 1);
    assert_eq!(memory["mean_requested"], 200 << 20);
    lab.sbatch("-w n1 --mem=200M", "srun --preflight-usage true")
        .says_once("memory: step");
}

#[test]
fn a_job_that_did_not_succeed_is_told_what_it_used_and_no_size() {
    let lab = Lab::take();
    let options = "--mem=400M --preflight-usage";
    let runs = lab.all(&[
        (options, "/lab/hog 50; exit 1"),
        (options, "srun sh -c '/lab/hog 50; exit 1'; true"),
        (
            options,
            "trap 'exit 0' TERM; /lab/hog 50; scancel $SLURM_JOB_ID; sleep 999 & wait",
        ),
    ]);
    for run in runs {
        run.says_once("memory: job")
            .says(" used ")
            .never_says("ask for");
    }
}

#[test]
fn the_next_size_is_one_that_works() {
    let lab = Lab::take();
    lab.change(
        N2,
        "head -c 100M /dev/urandom > /var/tmp/cached; sync",
        "rm /var/tmp/cached",
    );
    let maps_a_file = "/lab/pages 200000 /var/tmp/cached";
    // As Java does, it is killed at one limit, and then needs less than that under a larger one.
    let adapts = "/lab/hog $((SLURM_MEM_PER_NODE == 100 ? 150 : 70))";
    let runs = lab.all(&[
        ("-w n1 --mem=128M --preflight-usage", "/lab/hog 100"),
        ("-w n1 --mem=100M --oom-requeue=1G", adapts),
        ("-w n2 --mem=500M --preflight-usage", maps_a_file),
    ]);
    runs[0].says("its request is about right");
    runs[1].says("next time, ask for --mem=200M");
    // The file must fit when this job is the one that reads it.
    lab.admin(N2, "echo 1 > /proc/sys/vm/drop_caches");
    let own_events =
        "cat /sys/fs/cgroup$(sed 's,^0::,,; s,/step_.*,,' /proc/self/cgroup)/memory.events";
    let followed = lab.all(&[
        ("-w n1 --mem=200M", adapts),
        (
            &format!("-w n2 {}", runs[2].between("ask for ", "\n")),
            &format!("{maps_a_file}; {own_events}"),
        ),
    ]);
    followed[0].says("COMPLETED").is_left_alone();
    followed[1].says("\nmax 0\n").is_left_alone();
}

#[test]
fn work_on_another_node_that_was_not_measured_gives_only_a_lower_bound() {
    let lab = Lab::take();
    let options = "-N2 --mem=400M --preflight-usage";
    let hog =
        "sh -c '/lab/hog $((SLURM_PROCID * 120 + 1)); touch /tmp/alice.$SLURM_JOB_ID; sleep $0'";
    let runs = lab.all(&[
        (
            options,
            &format!("srun true; srun {hog} 999 & until [ -e /tmp/alice.$SLURM_JOB_ID ]; do sleep 0.2; done"),
        ),
        (options, &format!("srun --preflight=off {hog} 0")),
    ]);
    for run in runs {
        let line = run.between("memory: job", "\n");
        run.expect(
            line.contains("at least") && !line.contains("ask for"),
            "a lower bound, and no size",
        );
    }
}

#[test]
fn an_srun_that_alone_asks_for_it_gets_its_line_in_a_job_of_several_nodes() {
    let lab = Lab::take();
    let run = lab.sbatch("-N2", "srun --preflight-usage /lab/hog 20; srun true");
    run.says_once("memory: step ");
}
