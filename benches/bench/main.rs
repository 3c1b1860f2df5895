//! The measurements that need a fine clock. `benches/run.sh` runs them.

#[path = "../../tests/command/pythons.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod pythons;
#[path = "../../tests/common/run.rs"]
mod run;
#[path = "../../tests/command/tree.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod tree;

mod arrays;
mod inspections;

use harness::gate;
use nix::sys::resource::{UsageWho, getrusage};
use std::fs;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use tree::Tree;

fn main() {
    let words: Vec<_> = std::env::args().skip(1).collect();
    if std::env::args()
        .next()
        .is_some_and(|name| name.ends_with("sacct"))
    {
        return arrays::answer_as_sacct(&words);
    }
    match &words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["check", command, empty, peer @ ..] => check(command, empty, peer.first().copied()),
        ["python", command] => python(command),
        ["launch", rounds, stack, line, empty, peer @ ..] => launch(
            rounds.parse().unwrap(),
            stack,
            line,
            empty,
            peer.first().copied(),
        ),
        ["inspections", command] => inspections::measure(command),
        ["why", command] => why(command),
        ["arrays", command] => arrays::measure(command),
        ["log", command] => log(command),
        ["gate"] => [1_000, 10_000].into_iter().for_each(through_the_gate),
        ["account"] => account(10_000),
        ["srun"] => gate::serve(usize::MAX / 2, |invitation| {
            println!("{invitation}");
            std::io::stdin().read_line(&mut String::new()).unwrap();
        }),
        _ => eprintln!("run `make bench`"),
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median of the ratios within each round, and an interval that holds the true median 19 times in 20.
fn paired_ratio(times: &[f64], bare: &[f64]) -> String {
    let mut ratios: Vec<_> = times
        .iter()
        .zip(bare)
        .map(|(time, bare)| time / bare)
        .collect();
    ratios.sort_by(f64::total_cmp);
    // The number of ratios below the true median is binomial.
    let (middle, spread) = (
        ratios.len() / 2,
        (0.98 * (ratios.len() as f64).sqrt()).ceil() as usize,
    );
    let (low, high) = (
        ratios[middle.saturating_sub(spread)],
        ratios[(middle + spread).min(ratios.len() - 1)],
    );
    format!("{:.3} ({low:.3} to {high:.3})", ratios[middle])
}

/// Each one's median in milliseconds.
fn race<const N: usize>(rounds: usize, rivals: [&dyn Fn() -> Command; N]) -> [f64; N] {
    times_of(rounds, rivals).map(median)
}

/// Runs the rivals in turn, each round starting with another.
fn times_of<const N: usize>(rounds: usize, rivals: [&dyn Fn() -> Command; N]) -> [Vec<f64>; N] {
    let mut times = [const { Vec::new() }; N];
    for index in (0..rounds).flat_map(|round| (0..N).map(move |turn| (round + turn) % N)) {
        let mut command = rivals[index]();
        command.stdin(Stdio::null()).stdout(Stdio::null());
        let start = Instant::now();
        let status = command.status().unwrap();
        times[index].push(start.elapsed().as_secs_f64() * 1e3);
        // A check has done all its work also when it finds a fault.
        let has_run =
            status.success() || status.code() == Some(78) && command.get_program() != "srun";
        assert!(
            has_run || command.get_program() == "bash",
            "{command:?}: {status}"
        );
    }
    times
}

fn command(words: &[&str]) -> Command {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]);
    command
}

/// A node with `ports` RDMA ports and half as many GPUs, and an MPI program with `libraries` libraries.
fn large_node(ports: u32, libraries: u32) -> Tree {
    let tree = Tree::with_infiniband(ports);
    (0..ports / 2).for_each(|gpu| _ = tree.device(&format!("dev/nvidia{gpu}")));
    tree.device("dev/nvidiactl").device("dev/nvidia-uvm");
    let mut links = String::new();
    for number in 1..libraries {
        tree.compile(&format!("opt/lib/libpart{number}.so"), "", "");
        links += &format!(" @/opt/lib/libpart{number}.so");
    }
    let mpi = r#"MPI_Init() {} MPIR_Dup_fn() {} const char *marks[] = {"MPICH Version:", "ch4:ofi", "4.2.0"};"#;
    tree.compile("opt/lib/libmpi.so.12", mpi, "");
    tree.compile(
        "app",
        "int MPI_Init(); main() { MPI_Init(); }",
        &format!("-Wl,-rpath,/opt/lib @/opt/lib/libmpi.so.12{links}"),
    );
    tree
}

fn check(ours: &str, empty: &str, peer: Option<&str>) {
    let [nothing, here] = race(500, [&|| command(&[empty]), &|| command(&[ours, "check"])]);
    println!("check on this machine: {here:.2} ms; an empty program: {nothing:.2} ms");
    if let Some(peer) = peer {
        let (script, check) = (|| command(&["bash", peer]), || command(&[ours, "check"]));
        let in_blocks = (0..20).map(|_| (race(3, [&script])[0], race(20, [&check])[0]));
        let (scripts, checks) = in_blocks.unzip();
        // The script writes 192 MiB, which leaves whatever runs next with cold caches.
        for (how, [script, check]) in [
            ("in blocks", [median(scripts), median(checks)]),
            ("run by run", race(40, [&script, &check])),
        ] {
            println!(
                "check against the script, {how}: {check:.2} and {script:.0} ms: {:.0} times faster",
                script / check
            );
        }
    }
    let trees = [large_node(16, 50), large_node(160, 50), large_node(16, 500)];
    let on = |tree: &Tree| {
        command(&[
            ours,
            "check",
            "--nodes=2",
            "--root",
            tree.root(),
            "--",
            "/app",
        ])
    };
    run::Run::of(&mut on(&trees[0]), "check")
        .is_healthy()
        .says("MPICH")
        .says("16 ");
    let [nothing, large, devices, libraries] = race(
        200,
        [
            &|| command(&[empty]),
            &|| on(&trees[0]),
            &|| on(&trees[1]),
            &|| on(&trees[2]),
        ],
    );
    println!(
        "check with 16 ports, 8 GPUs and 50 libraries: {:.2} ms more than an empty program",
        large - nothing
    );
    println!(
        "  ten times the devices: {:.1} times that",
        (devices - nothing) / (large - nothing)
    );
    println!(
        "  ten times the libraries: {:.1} times that",
        (libraries - nothing) / (large - nothing)
    );
}

/// The paths are this machine's own, since `--root` follows links by hand.
fn python(ours: &str) {
    let tree = Tree::empty();
    let prefix = format!("{}/venv", tree.root());
    tree.interpreter("usr")
        .torch_wheel("venv")
        .link("venv/bin/python", tree.path("usr/bin/python3"));
    tree.file(
        "venv/pyvenv.cfg",
        format!("home = {}/usr/bin\nversion = 3.12.3\n", tree.root()),
    );
    for number in 0..5000 {
        tree.file(
            &format!("{}/package{number}/__init__.py", pythons::site("venv")),
            "",
        );
    }
    // More files and imports than are ever followed.
    let imports: String = (0..100)
        .map(|number| format!("import part{number}\n"))
        .collect();
    let text = format!(
        "{}{imports}{}",
        pythons::TRAIN,
        "loss = model(batch, 'a string')  # a comment\n".repeat(500)
    );
    (0..30).for_each(|number| _ = tree.file(&format!("job/part{number}.py"), &text));
    let (python, script) = (
        format!("{prefix}/bin/python"),
        format!("{}/job/part0.py", tree.root()),
    );
    let check = |front: &[&str], program: &[&str]| {
        let mut check = command(&[front, &[ours, "check", "--nodes=2", "--"], program].concat());
        check.env("SLURM_GPUS_ON_NODE", "8");
        check
    };
    let traced = run::Run::of(
        &mut check(&["strace", "-f", "-y"], &[&python, &script]),
        "strace",
    );
    let is_on_the_files = |line: &&str| line.contains(tree.root()) && !line.contains("write(");
    let calls = traced
        .says("nvidia/nccl/lib/libnccl.so.2")
        .text
        .lines()
        .filter(is_on_the_files)
        .count();
    let [plain, torch] = race(
        200,
        [&|| check(&[], &["true"]), &|| {
            check(&[], &[&python, &script])
        }],
    );
    println!(
        "check of Python with torch: {torch:.2} ms, against {plain:.2} ms for `true`; {calls} calls on its files"
    );
}

/// The output is sparse between its two ends, so it costs no disk and is read as if it were cached.
fn why(ours: &str) {
    let (tree, report) = (
        Tree::empty(),
        include_str!("../../tests/command/samples/outputs/hang-after-a-kill.out"),
    );
    let output = format!("{}/slurm-106.out", tree.root());
    fs::File::create(&output)
        .unwrap()
        .write_all_at(report.as_bytes(), 10 << 30)
        .unwrap();
    let ask = || {
        let mut why = command(&[ours, "why", "106", "--output", &output]);
        why.env("PATH", "");
        why
    };
    run::Run::of(&mut ask(), "why").says("cause: oom-kill");
    let [time] = race(5, [&ask]);
    let peak = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap().max_rss() as f64 / 1024.0;
    println!("why with an output of 10 GiB: {time:.0} ms, {peak:.1} MiB");
}

/// Each event is the measurement of another job, which takes most memory.
fn log(ours: &str) {
    let tree = Tree::empty();
    let path = format!("{}/slurmd.log", tree.root());
    for events in [100_000, 1_000_000] {
        let mut file = BufWriter::new(fs::File::create(&path).unwrap());
        for event in 0..events {
            // The ids are out of order, as they are in the logs of many nodes.
            let job = event * 7919_u64 % events;
            writeln!(
                file,
                "[2026-03-01T12:00:00.000] [{job}.batch] preflight: event=usage level=ok id=memory-headroom job={job} \
                 step=batch uid={} owner=job node=n{} needed=43458560 bound=exact limit=1073741824 seconds=3600 \
                 succeeded=1 option=--mem next=71303168 when=end msg=\"memory: job {job} needed 41.4 MiB of its 1 GiB\"",
                job % 2000,
                job % 10_000
            )
            .unwrap();
        }
        file.flush().unwrap();
        let start = Instant::now();
        run::Run::of(
            &mut command(&[ours, "log", "--since", "2026-03-01", &path]),
            "log",
        )
        .says("most unused memory");
        let seconds = start.elapsed().as_secs_f64();
        let peak = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap().max_rss() as f64 / 1024.0;
        println!("log with {events} events: {seconds:.1} s, {peak:.1} MiB");
    }
}

/// Slurm reads `stack` at each launch, so the plugin can come and go between two of them.
/// `empty` is the line of a plugin that does nothing.
fn launch(rounds: usize, stack: &str, line: &str, empty: &str, peer: Option<&str>) {
    for (tasks, rounds) in [
        ("-n1", rounds),
        ("-n32", rounds / 2),
        ("-n256", rounds / 40),
    ] {
        let srun = |plugins: &str, options: &[&str]| {
            fs::write(stack, plugins).unwrap();
            command(
                &[
                    &["srun", "--quiet", "--overcommit", tasks],
                    options,
                    &["true"],
                ]
                .concat(),
            )
        };
        let (strict, disabled) = (["--preflight=strict"], format!("{line} disable=1"));
        let [bare, others @ ..] = times_of(
            rounds,
            [
                &|| srun("", &[]),
                &|| srun("", &[]),
                &|| srun(empty, &[]),
                &|| srun(&disabled, &strict),
                &|| srun(line, &strict),
            ],
        );
        let [twin, empty, disabled, strict] = others.map(|times| paired_ratio(&times, &bare));
        let bare = median(bare);
        println!(
            "srun {tasks} true: {bare:.1} ms bare. Times that, in {rounds} rounds:\n  bare again {twin}\n  \
             an empty plugin {empty}\n  disable=1 {disabled}\n  strict {strict}"
        );
        if let Some(peer) = peer.filter(|_| tasks != "-n256") {
            let [bare, script] = race(
                9,
                [&|| srun("", &[]), &|| srun("", &["--task-prolog", peer])],
            );
            println!(
                "  with the script as a task prolog: {script:.0} ms: {:.1} times",
                script / bare
            );
        }
    }
}

fn peak_mib(pid: u32) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status
        .split_once("VmHWM:")
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap()
        .parse::<f64>()
        .unwrap()
        / 1024.0
}

fn account(nodes: u32) {
    let rounds: Vec<_> = (0..5).map(|_| gate::account_of_kills(nodes)).collect();
    let (lines, time) = (
        rounds[0].0.lines().count(),
        median(
            rounds
                .iter()
                .map(|(_, time)| time.as_secs_f64() * 1e3)
                .collect(),
        ),
    );
    println!(
        "the account of OOM kills on {nodes} nodes: {lines} lines, {time:.0} ms, {:.1} MiB",
        peak_mib(std::process::id())
    );
}

/// The gate runs in a process of its own, so that its memory can be told from the nodes'.
/// `talk` gets the invitation and a way to connect a node, and returns the time that counts.
fn with_srun(what: &str, nodes: u32, talk: impl Fn(&str, &dyn Fn(u32) -> TcpStream) -> Duration) {
    let rounds = (0..5).map(|_| {
        let mut srun = Command::new(std::env::current_exe().unwrap());
        let mut srun = srun
            .arg("srun")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let invitation = BufReader::new(srun.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        let port = invitation
            .split(':')
            .next()
            .unwrap()
            .parse::<u16>()
            .unwrap();
        // Several addresses, so that the search for a free local port does not count.
        let connect = |node: u32| {
            TcpStream::connect((Ipv4Addr::new(127, 0, 0, 1 + (node % 200) as u8), port)).unwrap()
        };
        let time = talk(&invitation, &connect).as_secs_f64() * 1e3;
        let peak = peak_mib(srun.id());
        srun.wait().unwrap();
        (time, peak)
    });
    let (times, peaks) = rounds.unzip();
    println!(
        "{what} with {nodes} nodes: {:.0} ms, {:.1} MiB",
        median(times),
        median(peaks)
    );
}

fn send_each<'a>(
    frames: impl Iterator<Item = &'a Vec<u8>>,
    connect: &dyn Fn(u32) -> TcpStream,
) -> Vec<TcpStream> {
    let send = |(frame, node): (&Vec<u8>, u32)| {
        let mut stream = connect(node);
        stream.write_all(frame).unwrap();
        stream
    };
    frames.zip(0..).map(send).collect()
}

fn through_the_gate(nodes: u32) {
    with_srun("gate", nodes, |invitation, connect| {
        let frames: Vec<_> = (0..nodes)
            .map(|node| gate::frame(invitation, node, nodes))
            .collect();
        let start = Instant::now();
        for mut stream in &send_each(frames.iter(), connect) {
            let mut reply = Vec::new();
            stream.read_to_end(&mut reply).unwrap();
            assert!(gate::is_unanimous_refusal(invitation, &reply));
        }
        start.elapsed()
    });
    with_srun("pairing for a ping", nodes, |invitation, connect| {
        let frames: Vec<_> = (0..nodes)
            .map(|node| gate::ping_frames(invitation, node, nodes))
            .collect();
        let start = Instant::now();
        let streams = send_each(frames.iter().map(|frames| &frames[0]), connect);
        let failures = || {
            streams
                .iter()
                .filter(|stream| gate::is_ping_failure(invitation, stream))
                .count()
        };
        for round in [1, 2] {
            assert_eq!(failures(), 0);
            streams
                .iter()
                .zip(&frames)
                .for_each(|(mut stream, frames)| stream.write_all(&frames[round]).unwrap());
        }
        assert_eq!(failures(), 1);
        start.elapsed()
    });
}
