//! Who held the memory, and the remedy where doubling is the wrong one. The advice is followed.

use crate::lab::{Lab, N1, has_accounting};

#[test]
fn the_report_says_who_held_the_memory_and_what_followed() {
    let lab = Lab::take();
    let beside = |steady: &str, other: &str| {
        format!(
            "HOLD=99 {steady} & until [ $(ps -o rss= -C steady || echo 0) -gt 60000 ]; do sleep 0.2; done; {other}; pkill steady; true"
        )
    };
    let two_steps = beside(
        "srun -n1 --overlap /lab/hog 62 steady",
        "srun -n1 --overlap /lab/hog 160",
    );
    let sockets = "import socket
server, held = socket.create_server(('127.0.0.1', 0)), []
for _ in range(30):
    held += [socket.create_connection(server.getsockname()), server.accept()]; held[-2].setblocking(False); held[-2].send(bytes(3 << 20))
held += [b'x' * (1 << 20) for _ in range(99)]";
    let runs = lab.all(&[
        (
            "-w n1 --mem=100M",
            &beside("/lab/hog 65 steady", "/lab/hog 60 grower"),
        ),
        ("-w n2 -n2 --mem=200M", &two_steps),
        (
            "-w n1 --mem=64M",
            "python3 -S -c 'bytearray(99 << 20)' secret",
        ),
        ("-w n1 --mem=64M", "SHARED=1 /lab/hog 99"),
        ("-w n1 --mem=100M", &format!("python3 -S -c \"{sockets}\"")),
    ]);
    runs[0]
        .says("killed: steady")
        .says("largest processes: steady (pid")
        .says("it was grower that asked")
        .says("results may be incomplete");
    runs[1].says("other steps of the job hold");
    runs[2]
        .says("python3 -S -c bytearray(99 << 20) secret")
        .never_says("incomplete");
    runs[3]
        .says("shared memory that processes have mapped")
        .never_says("are removed");
    runs[4].says("MiB socket buffers");
    for alone in &runs[2..] {
        alone
            .never_says("other steps")
            .never_says("slurmstepd (pid");
    }
    lab.log("n1").never_says("secret");
    let followed = lab.all(&[
        (
            &format!("-w n2 -n2 {}", runs[1].between("(first try: ", ")")),
            &two_steps,
        ),
        (
            &format!("-w n1 {}", runs[4].between("(first try: ", ")")),
            &format!("python3 -S -c \"{sockets}\""),
        ),
    ]);
    for run in followed {
        run.says("COMPLETED").is_left_alone();
    }
}

#[test]
fn a_script_on_two_nodes_is_told_to_take_one() {
    let lab = Lab::take();
    let pool = "/lab/hog 150";
    let run = lab.sbatch("-N2 -n2 --mem-per-cpu=100M", pool);
    run.says("only this node's share").never_says("first try");
    // With `watch=off` too, where no inspection sees that mpirun has ranks elsewhere.
    let mpirun = "mpirun.openmpi -n 2 --map-by node sh -c '[ $OMPI_COMM_WORLD_RANK = 0 ] && exec /lab/hog 150; sleep 999'";
    for settings in ["watch=off", ""] {
        lab.site_settings(settings);
        lab.sbatch("-N2 -n2 --mem-per-cpu=100M", mpirun)
            .says("(first try: --mem-per-cpu=200M)");
    }
    let nodes = format!(
        "-n2 --mem-per-cpu=100M {}",
        run.between("one node with ", ",")
    );
    lab.all(&[(&nodes, pool)])[0]
        .says("hog survived")
        .is_left_alone();
}

#[test]
fn an_argument_that_fills_the_limit_is_named_and_given_room() {
    let lab = Lab::take();
    // It stands in for a JVM, which needs 30 MiB beside its heap.
    let java = "mkdir /tmp/alice.bin; printf '#!/bin/sh\\nsize=${1#-Xmx}; exec /lab/hog $((${size%%M} + 30)) java\\n' > /tmp/alice.bin/java; chmod +x /tmp/alice.bin/java";
    lab.admin(N1, java);
    let java = "/tmp/alice.bin/java -Xmx400M";
    let sort = |size: &str| {
        format!("yes $(printf %0999d 0) | head -n 100000 | sort -T /var/tmp -S {size} > /dev/null")
    };
    let runs = lab.all(&[
        ("-w n1 --mem=100M", java),
        ("-w n2 --mem=64M", &sort("${SLURM_MEM_PER_NODE}M")),
        (
            "-w n2 --mem=40M --oom-requeue=1G",
            "dd if=/dev/zero of=/dev/null count=1 bs=${SLURM_MEM_PER_NODE}M",
        ),
    ]);
    runs[0].says("its argument `-Xmx400M` leaves no room");
    runs[2]
        .says("was not requeued: the size in the program's argument has grown")
        .says(" 80M 1");
    let fixed_size = runs[1].between("keep `-S ", "`");
    let advice = |place: usize| format!("-w n1 {}", runs[place].between("(first try: ", ")"));
    for run in lab.all(&[(&advice(0), java), (&advice(1), &sort(fixed_size))]) {
        run.says("COMPLETED").is_left_alone();
    }
}

#[test]
fn the_advice_knows_the_sites_default_and_its_caps() {
    let lab = Lab::take();
    lab.reconfigure(
        "printf 'PartitionName=%s\\n' 'default64 Nodes=n2 DefMemPerCPU=64' 'most100 Nodes=n2 MaxMemPerNode=100' \
            'each64 Nodes=n2 MaxMemPerCPU=64' >> slurm.conf",
    );
    let jobs = [
        "-p default64",
        "-p most100 --mem=64M",
        "-p each64 --mem-per-cpu=64M",
    ];
    let hog = "/lab/hog 80";
    // A report waits only briefly for slurmctld. So the jobs take turns, and none runs on slurmctld's node.
    let runs = [
        (jobs[0], hog),
        (jobs[1], hog),
        (jobs[2], hog),
        ("-p most100 --mem=100M", "/lab/hog 120"),
    ]
    .map(|job| lab.all(&[job]).remove(0));
    runs[0].says("limit: 64 MiB, the site's default");
    runs[1]
        .says("limit: 64 MiB, the job's --mem;")
        .says("(first try: --mem=100M)");
    runs[3]
        .says("its partition, QOS or association allows no more")
        .never_says("first try");
    let advised = [0, 1, 2].map(|place| {
        format!(
            "{} {}",
            jobs[place],
            runs[place].between("(first try: ", ")")
        )
    });
    for run in lab.all(&advised.each_ref().map(|options| (options.as_str(), hog))) {
        run.says("COMPLETED").is_left_alone();
    }
}

#[test]
fn a_copied_ulimit_is_told_before_the_program_meets_it() {
    let lab = Lab::take();
    let python = "python3 -S -c 'bytearray(1100 << 20)'";
    let copied = |options: &str| {
        lab.run(&format!(
            "ulimit -Sv 1000000; MALLOC_ARENA_MAX=1 srun --mem=2G {options} {python}"
        ))
    };
    let run = copied("");
    run.says_once("WARN address-space-low").says("MemoryError");
    copied(run.between("fix: add ", " to srun")).is_left_alone();
    // A limit that the script has set is named only by `why`, and only after an allocation has failed.
    let own_limit = "ulimit -v 1000000; export MALLOC_ARENA_MAX=1";
    lab.sbatch(
        "-w n1 --mem=2G",
        &format!("{own_limit}; /lab/hog 1; srun /lab/hog 1"),
    )
    .is_left_alone();
    let job = lab.sbatch(
        "-w n1 --mem=2G",
        &format!("echo job $SLURM_JOB_ID.; {own_limit}; {python}"),
    );
    job.says("MemoryError").never_says("preflight:");
    lab.run(&format!("slurm-preflight why {}", job.between("job ", ".")))
        .says("cause: address-space-low")
        .says("`ulimit -v 1000000`");
    lab.sbatch("-w n1 --exclusive --mem=2G", python)
        .succeeds()
        .is_left_alone();
    // Clock -8 is the one that `ulimit -t` goes by. It counts timer ticks, of which a guest on a busy host loses many.
    let spin = |options: &str| {
        lab.run(&format!("ulimit -St 2; srun -t 5 {options} python3 -S -c 'import time\nwhile time.clock_gettime(-8) < 3: pass'"))
    };
    let run = spin("");
    run.says_once("WARN cpu-time-low")
        .says("CPU time limit exceeded");
    spin(run.between("fix: add ", " to srun")).is_left_alone();
    lab.run("ulimit -St 20; srun -t 5 hostname; ulimit -St 600; srun -t 5 /lab/hog 1")
        .is_left_alone();
}

#[test]
fn a_data_set_in_shm_gets_no_advice_that_cannot_help() {
    let lab = Lab::take();
    let script = "fallocate -l 900M /dev/shm/alice; srun python3 -S -c 1; code=$?; rm /dev/shm/alice; exit $code";
    lab.sbatch("-w n1 --mem=1500M --preflight", script)
        .succeeds()
        .is_left_alone();
    lab.sbatch("-w n1 --mem=980M --preflight", script)
        .succeeds()
        .says("WARN memory-headroom")
        .says("fix: ask for more memory, since those files count too")
        .never_says("remount");
    lab.small_shm(N1, "size=1400M");
    lab.sbatch("-w n1 --mem=1500M --preflight", script)
        .succeeds()
        .says("remount,size=4G")
        .never_says("remove");
}

#[test]
fn the_line_for_an_array_runs_its_failed_tasks_again_with_enough_memory() {
    let lab = Lab::take();
    let script = "printf '#!/bin/sh\\n#SBATCH -w n1 --mem=64M -o alice.%%A_%%a\\n/lab/hog $((SLURM_ARRAY_TASK_ID * 36))\\n' > alice.sh";
    let finish = "await '! squeue -h | grep -q .'; slurm-preflight why $job";
    let why = lab.run(&format!(
        "cd /tmp; {script}; job=$(sbatch --parsable -a 1-3 alice.sh); {finish}"
    ));
    why.says("2 tasks (2-3): oom-kill");
    let advice = why.text.lines().last().unwrap();
    // Only sacct knows the whole command. Without it, `why` gives the options to add.
    let again = if has_accounting() {
        advice.replace("sbatch", "sbatch --parsable")
    } else {
        format!("sbatch --parsable {advice} alice.sh")
    };
    lab.run(&format!("cd /tmp; job=$({again}); {finish}"))
        .says("2 tasks, and 0 ended badly");
}
