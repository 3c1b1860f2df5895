//! A cluster of two guests, for one test at a time. Whatever a test breaks is repaired when it ends.

pub use crate::run::Run;
use std::cell::RefCell;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Condvar, LazyLock, Mutex};

pub const BOTH: &[&str] = &["n1", "n2"];
pub const N1: &[&str] = &["n1"];
pub const N2: &[&str] = &["n2"];

/// UCX on Soft-RoCE works only like this.
pub const OVER_RXE: &str =
    "UCX_TLS=ud,self,sm UCX_UD_VERBS_ETH_DGID_CHECK=n UCX_WARN_UNUSED_ENV_VARS=n";
/// The same, for a test in which UCX is to fall back to TCP. The guests reach each other only on eth1.
pub const OVER_ANY: &str = "UCX_TLS=ud,tcp,self UCX_NET_DEVICES=rxe0:1,eth1 UCX_UD_VERBS_ETH_DGID_CHECK=n UCX_LOG_LEVEL=error";

/// A watched program makes `STOP.ready` once it runs, and ends when this file appears.
pub const STOP: &str = "/tmp/alice.stop";
/// Waits for three looks at every step here, of which at least two began after now.
const AWAIT_LOOKS: &str = r#"looks() { grep -c "$1: an inspection has answered" /var/log/slurm/slurmd.log; }
await '[ $(looks) -gt 0 ]'; declare -A before
steps() { pgrep -af "slurmstepd: .[0-9]" | grep -oP "\[\K[0-9]+\.(batch|[0-9]+)" | sort -u; }
for step in $(steps); do before[$step]=$(looks $step); done
for step in "${!before[@]}"; do await "! steps | grep -qx $step || [ \$(looks $step) -ge $((before[$step] + 3)) ]"; done"#;

/// Waits until the steps here are more than twice as old as now. Only then does stillness count as long.
const AWAIT_DOUBLE_AGE: &str = r#"age() { ps -o etimes= -p "$(pgrep -o -f 'slurmstepd: .[0-9]')"; }
await "[ \$(age) -gt $((2 * $(age) + 2)) ]""#;

pub const LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu";
const STACK: &str = "/etc/slurm/plugstack.conf.d";
/// `await CONDITION` is how scripts wait.
const PRELUDE: &str = r#"exec 2>&1; ulimit -c 0; export OMPI_MCA_btl_tcp_if_include=eth1
await() { until eval "$1"; do sleep 0.2; done; }
"#;
const AWAIT_IDLE: &str = r#"while [ $SECONDS -lt 180 ]; do
  states=$(sinfo -h -p main -o %t | sed s/plnd/idle/ | sort -u)
  case $states in idle | *dr*) break ;; esac
  scancel -u alice
done; echo "$states""#;

/// The kernel describes at most ten OOM kills in five seconds, and the next test may need a description.
const AWAIT_FEW_RECENT_KILLS: &str =
    r#"await '[ $(dmesg --since "6 seconds ago" | grep -c "Killed process") -le 2 ]'"#;

pub struct Lab {
    undo: RefCell<Vec<(&'static [&'static str], String)>>,
    cluster: Cluster,
}

/// The folder of one cluster, which is this test's until it is dropped.
struct Cluster(PathBuf);

/// Most tests mostly wait, so `make test` starts two clusters, and runs a test on each.
static FREE_CLUSTERS: LazyLock<Mutex<Vec<PathBuf>>> =
    LazyLock::new(|| Mutex::new(std::env::split_paths(&setting("PREFLIGHT_LABS")).collect()));
static ONE_IS_FREE: Condvar = Condvar::new();

impl Cluster {
    fn take() -> Self {
        let free = FREE_CLUSTERS.lock().unwrap();
        let mut free = ONE_IS_FREE
            .wait_while(free, |free| free.is_empty())
            .unwrap();
        Self(free.pop().unwrap())
    }

    fn ssh(&self, user: &str, node: &str, script: &str, input: Stdio) -> Run {
        let quoted = shlex::try_quote(&format!("{PRELUDE}{script}"))
            .unwrap()
            .into_owned();
        let mut command = Command::new("ssh");
        command
            .arg("-F")
            .arg(self.0.join("ssh"))
            .arg(format!("{user}@{node}"))
            .arg(format!("timeout -k 10 240 bash -c {quoted}"))
            .stdin(input);
        let mut run = Run::of(&mut command, script);
        run.stdout = without_the_wait_for_nodes(&run.stdout);
        run.text = without_lines_of_fields(&without_the_wait_for_nodes(&run.text));
        run
    }
}

/// srun prints these two lines by chance, whenever the job before its own has not quite ended.
fn without_the_wait_for_nodes(text: &str) -> String {
    let is_about_the_wait = |line: &str| {
        line.starts_with("srun: job ")
            && (line.contains(" queued and waiting for resources")
                || line.contains(" has been allocated resources"))
    };
    let lines = text.split_inclusive('\n');
    lines.filter(|line| !is_about_the_wait(line)).collect()
}

/// Tests count what a person reads, so `Run::text` lacks our lines of fields. `Run::stdout` has them.
fn without_lines_of_fields(text: &str) -> String {
    // The log's lines have a message, and those of a comment have no job.
    let has_only_fields = |line: &str| {
        line.contains("preflight: event=") && line.contains(" job=") && !line.contains(" msg=")
    };
    let lines = text.split_inclusive('\n');
    lines.filter(|line| !has_only_fields(line)).collect()
}

impl Drop for Cluster {
    fn drop(&mut self) {
        FREE_CLUSTERS.lock().unwrap().push(self.0.clone());
        ONE_IS_FREE.notify_one();
    }
}

pub fn setting(name: &str) -> String {
    std::env::var(name).expect("these tests need the guests: run `make test`")
}

pub fn release() -> String {
    setting("PREFLIGHT_LAB_RELEASE")
}

/// That is Linux 5.10, which has no `memory.peak` and no `cgroup.kill`.
pub fn has_old_kernel() -> bool {
    release() == "22.05"
}

fn in_image(path: &str) -> String {
    format!("{}/root{path}", setting("PREFLIGHT_LAB_IMAGE"))
}

fn skip_loudly_unless(has: bool, what: &str) -> bool {
    if !has {
        assert!(
            std::env::var_os("CI").is_none(),
            "this release's guests have no {what}"
        );
        eprintln!("SKIPPED, in part or whole: this release's guests have no {what}");
    }
    has
}

/// Debian builds its newest Slurm without PMIx, and its newest UCX without verbs.
fn has_library(file: &str, what: &str) -> bool {
    let mut found = glob::glob(&in_image(&format!("{LIBRARIES}/{file}"))).unwrap();
    skip_loudly_unless(found.next().is_some(), what)
}

/// Debian's newest Open MPI no longer comes with that setting.
pub fn open_mpi_excludes_ucx() -> bool {
    let settings =
        std::fs::read_to_string(in_image("/etc/openmpi/openmpi-mca-params.conf")).unwrap();
    skip_loudly_unless(
        settings.replace(' ', "").contains("\npml=^ucx"),
        "Open MPI that is set to avoid UCX",
    )
}

/// Without its bootstrap, Open MPI 4 aborts instead.
pub fn open_mpi_runs_alone() -> bool {
    skip_loudly_unless(
        release() != "22.05",
        "Open MPI that falls back to a singleton",
    )
}

pub fn has_memory_peak() -> bool {
    skip_loudly_unless(!has_old_kernel(), "memory.peak")
}

pub fn has_wchan() -> bool {
    skip_loudly_unless(!has_old_kernel(), "wchan that names where a process sleeps")
}

pub fn has_accounting() -> bool {
    skip_loudly_unless(
        Path::new(&in_image("/usr/sbin/slurmdbd")).exists(),
        "slurmdbd",
    )
}

pub fn has_pmix() -> bool {
    has_library("slurm-wlm/mpi_pmix*.so", "--mpi=pmix")
}

pub fn has_ucx_verbs() -> bool {
    has_library("ucx/libuct_ib.so.0", "verbs module for UCX")
}

impl Lab {
    pub fn take() -> Self {
        Self {
            undo: RefCell::default(),
            cluster: Cluster::take(),
        }
    }

    /// Returns the file that tells ssh how to reach this cluster.
    pub fn ssh_config(&self) -> PathBuf {
        self.cluster.0.join("ssh")
    }

    /// As an ordinary user, on the login node.
    pub fn run(&self, script: &str) -> Run {
        self.cluster.ssh("alice", "n1", script, Stdio::null())
    }

    pub fn in_terminal(&self, command: &str, typed: &str) -> Run {
        let spawn =
            "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))";
        self.run(&format!(
            "echo '{typed}' | python3 -c '{spawn}' bash -c '{command}'"
        ))
    }

    /// Submits `script`, and waits for its output and its exit code.
    pub fn sbatch(&self, options: &str, script: &str) -> Run {
        self.run(&self.batch(options, script))
    }

    /// Submits each of `jobs` at once, and returns their outputs in the same order, each with its last state.
    pub fn all(&self, jobs: &[(&str, &str)]) -> Vec<Run> {
        let submit = |(place, (options, script)): (usize, &(&str, &str))| {
            let script = shlex::try_quote(script).unwrap();
            format!(
                "sbatch -Q -J job{place} -o /tmp/alice.job{place}.%a {options} --wrap {script}\n"
            )
        };
        let submit: String = jobs.iter().enumerate().map(submit).collect();
        self.run(&format!("set -e; cd /tmp; rm -f alice.job*; {submit}"))
            .succeeds();
        self.await_no_jobs();
        let outputs = |node| {
            self.as_root(
                node,
                "cd /tmp; grep -a '' /dev/null $(ls -tr alice.job*); rm -f alice.job*",
            )
            .text
        };
        let states = self
            .run("squeue -h -t all -S i -O 'Name:0.,State:0 ,MinMemory:0 ,RestartCnt:0'")
            .text;
        let (lines, own) = (outputs("n1") + &outputs("n2"), |place| {
            format!("job{place}.")
        });
        let run = |(place, (options, script)): (usize, &(&str, &str))| {
            let output = lines
                .lines()
                .filter(|line| line.starts_with(&format!("alice.{}", own(place))));
            let state = states
                .lines()
                .filter_map(|line| line.strip_prefix(&own(place)))
                .next_back();
            let text = output
                .filter_map(|line| Some(line.split_once(':')?.1))
                .chain(state)
                .map(|line| format!("{line}\n"));
            Run {
                command: format!("sbatch {options} --wrap '{script}'"),
                code: 0,
                stdout: String::new(),
                text: text.collect(),
            }
        };
        jobs.iter().enumerate().map(run).collect()
    }

    pub fn await_no_jobs(&self) {
        self.run(include_str!("../lab/await-no-jobs.sh")).succeeds();
    }

    /// The commands behind [`Self::sbatch`].
    pub fn batch(&self, options: &str, script: &str) -> String {
        let script = shlex::try_quote(script).unwrap();
        // `sbatch --wait` asks ever more rarely. A step that waits its turn is told at once.
        format!(
            "job=$(sbatch --parsable -o /tmp/alice.out {options} --wrap {script}) || exit
            await '! squeue -h -j $job -o %T | grep -qE \"PENDING|CONFIGURING|RUNNING\"'; cat /tmp/alice.out
            exit $(scontrol show job $job | sed -n 's/.* ExitCode=\\([0-9]*\\):.*/\\1/p')"
        )
    }

    /// Runs `script` with a look every second, until its program on `nodes` has been looked at.
    pub fn watch(&self, nodes: &[&str], script: &str) -> Run {
        self.watch_until(nodes, script, "true")
    }

    /// The same, but `condition` must first hold on each of `nodes`.
    pub fn watch_until(&self, nodes: &[&str], script: &str, condition: &str) -> Run {
        let wait = format!(
            "await {}; {AWAIT_LOOKS}",
            shlex::try_quote(condition).unwrap()
        );
        self.beside(nodes, script, &wait, || {
            self.admin(BOTH, &format!("touch {STOP}"))
        })
    }

    /// After some looks, root runs `action` on `nodes`. The program is left to end by itself.
    pub fn watch_then(&self, nodes: &[&str], script: &str, action: &str) -> Run {
        self.beside(nodes, script, &format!("{AWAIT_LOOKS}\n{action}"), || ())
    }

    /// Runs the job in `script` until it has long been still on `nodes`, and then lets it reach its time limit.
    pub fn time_out_when_still(&self, nodes: &[&str], script: &str) -> Run {
        let wait = format!("{AWAIT_LOOKS}\n{AWAIT_DOUBLE_AGE}\n{AWAIT_LOOKS}");
        // slurmctld looks at the limits every 30 s.
        let time_out = "scontrol update job=$(squeue -h -o %i) EndTime=now+2";
        self.beside(nodes, script, &wait, || self.admin(N1, time_out))
    }

    /// On both nodes. Also tells how many packets n1's RDMA device sent and received meanwhile.
    pub fn watch_counting(&self, script: &str, condition: Option<&str>) -> (Run, u64) {
        let packets = || {
            let counters =
                self.run("cat /sys/class/infiniband/rxe0/ports/1/hw_counters/{sent,rcvd}_pkts");
            counters
                .text
                .lines()
                .map(|line| line.parse::<u64>().unwrap())
                .sum::<u64>()
        };
        let before = packets();
        let run = self.watch_until(BOTH, script, condition.unwrap_or("true"));
        (run, packets() - before)
    }

    pub fn beside(
        &self,
        nodes: &[&str],
        script: &str,
        as_root: &str,
        finally: impl FnOnce(),
    ) -> Run {
        self.admin(BOTH, &format!("rm -f {STOP}*"));
        let as_root = &format!("await '[ -e {STOP}.ready ]'; {as_root}");
        let script = &format!("export PREFLIGHT_FAULT=fast; {script}");
        let cluster = &self.cluster;
        std::thread::scope(|scope| {
            let user = scope.spawn(|| cluster.ssh("alice", "n1", script, Stdio::null()));
            let start = |node: &&str| {
                let node = node.to_string();
                scope.spawn(move || cluster.ssh("root", &node, as_root, Stdio::null()))
            };
            let roots: Vec<_> = nodes.iter().map(start).collect();
            let codes: Vec<_> = roots
                .into_iter()
                .map(|root| root.join().unwrap().code)
                .collect();
            finally();
            let run = user.join().unwrap();
            run.expect(
                codes.iter().all(|code| *code == 0),
                &format!("that this comes to pass: {as_root}"),
            );
            run
        })
    }

    pub fn as_root(&self, node: &str, script: &str) -> Run {
        self.cluster.ssh("root", node, script, Stdio::null())
    }

    #[track_caller]
    pub fn admin(&self, nodes: &[&str], script: &str) {
        let script = &format!("set -e\n{script}");
        let cluster = &self.cluster;
        let runs: Vec<_> = std::thread::scope(|scope| {
            let started: Vec<_> = nodes
                .iter()
                .map(|node| scope.spawn(move || cluster.ssh("root", node, script, Stdio::null())))
                .collect();
            started
                .into_iter()
                .map(|thread| thread.join().unwrap())
                .collect()
        });
        for run in runs {
            run.succeeds();
        }
    }

    pub fn copy(&self, file: &Path, node: &str, to: &str) {
        self.cluster
            .ssh(
                "root",
                node,
                &format!("cat > {to} && chmod 755 {to}"),
                File::open(file).unwrap().into(),
            )
            .succeeds();
    }

    #[track_caller]
    pub fn change(&self, nodes: &'static [&'static str], script: &str, undo: &str) {
        self.undo.borrow_mut().push((nodes, undo.into()));
        self.admin(nodes, script);
    }

    /// Undoes the latest change.
    pub fn mend(&self) {
        let (nodes, script) = self.undo.borrow_mut().pop().unwrap();
        self.admin(nodes, &script);
    }

    /// Edits our plugstack line with sed. Slurm reads it at each launch.
    pub fn edit_line(&self, nodes: &'static [&'static str], edit: &str) {
        let (file, kept) = (
            format!("{STACK}/zz-preflight.conf"),
            format!("/root/kept-{}", self.undo.borrow().len()),
        );
        self.change(
            nodes,
            &format!("cp {file} {kept}; sed -i '{edit}' {file}"),
            &format!("mv {kept} {file}"),
        );
    }

    pub fn site_settings(&self, settings: &str) {
        self.edit_line(BOTH, &format!("/^[or]/s|$| {settings}|"));
    }

    /// Lists the plugin of `tests/lab/programs/spank_enter.c` before ours.
    pub fn add_container_plugin(&self) {
        self.change(
            BOTH,
            &format!("echo required /lab/spank_enter.so > {STACK}/enter.conf"),
            &format!("rm {STACK}/enter.conf"),
        );
    }

    /// Runs `edit` in /etc/slurm, and restarts Slurm.
    pub fn reconfigure(&self, edit: &str) {
        let restart = "[ $HOSTNAME = n2 ] || systemctl restart slurmctld; systemctl restart slurmd";
        let restore = "cd /etc/slurm; rm -f $(ls *.conf | grep -vx slurmdbd.conf); cp /root/conf/{slurm,cgroup,gres,plugstack}.conf .";
        self.change(
            BOTH,
            &format!("cd /etc/slurm; {edit}\n{restart}"),
            &format!("{restore}; {restart}"),
        );
        self.as_root("n1", AWAIT_IDLE).says("idle");
    }

    /// Gives slurmctld a job_submit plugin with these Lua functions, after `edit` has run as in `reconfigure`.
    pub fn job_submit(&self, rules: &str, edit: &str) {
        let write = format!("cat > /etc/slurm/job_submit.lua <<'END'\n{rules}\nEND");
        self.change(N1, &write, "rm /etc/slurm/job_submit.lua");
        self.reconfigure(&format!("echo JobSubmitPlugins=lua >> slurm.conf; {edit}"));
    }

    /// A further Soft-RoCE device, `rxeN`, on a link that leads nowhere.
    pub fn add_port(&self, nodes: &'static [&'static str], number: u32, state: &str) {
        self.change(
            nodes,
            &format!("ip link add d{number} type dummy; ip link set d{number} {state}; rdma link add rxe{number} type rxe netdev d{number}; udevadm settle"),
            &format!("rdma link delete rxe{number}; ip link delete d{number}"),
        );
    }

    /// Lays an empty directory over `dir`.
    pub fn hide(&self, nodes: &'static [&'static str], dir: &str) {
        self.change(
            nodes,
            &format!("mount -t tmpfs hidden {dir}"),
            &format!("umount {dir}"),
        );
    }

    pub fn small_shm(&self, nodes: &'static [&'static str], options: &str) {
        self.change(
            nodes,
            &format!("mount -t tmpfs -o {options} small /dev/shm"),
            "umount -l /dev/shm",
        );
    }

    /// slurmd's log since the test began.
    pub fn log(&self, node: &str) -> Run {
        self.as_root(node, "cat /var/log/slurm/slurmd.log")
    }

    /// Runs an MPI ping-pong, and tells whether its data went over the RDMA device.
    pub fn over_rdma(&self, script: &str) -> (Run, bool) {
        let counter = "$(cat /sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts)";
        let run = self.run(&format!(
            "before={counter}; {script}; code=$?; echo packets=$(({counter} - before)); exit $code"
        ));
        run.says("rank 1 of 2");
        let packets: u32 = run.between("packets=", "\n").parse().unwrap();
        (run, packets >= 32)
    }
}

impl Drop for Lab {
    /// No test may leave a node drained.
    fn drop(&mut self) {
        let states = self.as_root("n1", AWAIT_IDLE);
        let mut undone = Vec::new();
        for (nodes, script) in self.undo.take().into_iter().rev() {
            undone.extend(nodes.iter().map(|node| self.as_root(node, &script)));
        }
        let tidy = format!(
            "{AWAIT_FEW_RECENT_KILLS}; rm -rf /dev/shm/* /tmp/alice*; : > /var/log/slurm/slurmd.log"
        );
        undone.extend(BOTH.iter().map(|node| self.as_root(node, &tidy)));
        if states.text != "idle\n" {
            let _ = self.as_root("n1", "scontrol update nodename=n[1-2] state=resume");
        }
        if !std::thread::panicking() {
            states.expect(states.text == "idle\n", "both nodes to be idle");
            undone.iter().for_each(|run| _ = run.succeeds());
        }
    }
}
