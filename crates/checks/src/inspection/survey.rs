//! One whole look: new programs are judged, and what goes on is compared with the last look's notes.

use super::census::{Census, Code, Process, command_line, socket_inodes};
use super::hidden_work::HiddenWork;
use super::peers::Peers;
use super::ports::{Opened, Ports};
use super::program::{self, Judged, Talker};
use super::progress::{Activity, Progress};
use super::singletons::{self, Judgement};
use super::sockets::{self, Connection};
use super::tcp_meter::TcpMeter;
use super::traffic;
use super::{disks, idle, launchers};
use crate::workload::{Launch, Stack, command};
use protocol::finding::{Audience, Finding, Id, Level};
use protocol::inspection::{Answer, Request, Suspicion};
use protocol::policy::{Mode, Options, Policy, Site, Skips};
use serde::{Deserialize, Serialize};
use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::time::SystemTime;

/// Reading a process's mappings is the costly part. The largest programs come first, and the rest next time.
const MOST_NEW_PROGRAMS: usize = 6;
/// For a lone rank whose copies may still start. In a task farm they never do.
const MOST_RETRIES: u32 = 4;
const MOST_PROGRAMS: usize = 32;
/// Of a program's processes, this many have their sockets counted.
const MOST_SAMPLED: usize = 16;

#[derive(Debug, Serialize, Deserialize)]
struct Known {
    code: Code,
    /// The process that was judged for all with this code.
    pid: u32,
    since: u64,
    talker: Option<Talker>,
    gloo_store_port: Option<u16>,
    may_start_gloo: bool,
    has_a_device: bool,
    open_ports: BTreeSet<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Notes {
    last_inspection: Option<u64>,
    programs: Vec<Known>,
    ports: Ports,
    peers: Peers,
    progress: Progress,
    tcp_meter: TcpMeter,
    /// A "no" is not kept, since a port may be down for a moment.
    rdma_has_worked: bool,
    /// Once it has been told, or RDMA is known not to work.
    is_done_with_tcp: bool,
    most_tcp_bytes: u64,
    retries: u32,
    /// The one whose options the other nodes have heard of.
    launcher: Option<u32>,
    has_talked: bool,
    has_seen_srun: bool,
    has_seen_a_remote_shell: bool,
}

struct Survey<'a> {
    request: &'a Request,
    now: u64,
    census: Census,
    connections: OnceCell<Option<Vec<Connection>>>,
    findings: Vec<Finding>,
    suspicions: Vec<Suspicion>,
}

pub fn inspect(request: &Request) -> Answer {
    let mut notes: Notes = serde_json::from_str(&request.notes).unwrap_or_default();
    let now = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs();
    let then = notes.last_inspection.replace(now).unwrap_or(now);
    if request.after_failure {
        let mut findings = notes.ports.update(&BTreeSet::new(), (then, now));
        findings.extend(disks::full(request.directories));
        findings.retain(|finding| !request.skips.contains(finding.id));
        return Answer {
            findings,
            ..Answer::default()
        };
    }
    let census = Census::of(&request.cgroup);
    let mut survey = Survey {
        request,
        now,
        census,
        connections: OnceCell::new(),
        findings: Vec::new(),
        suspicions: Vec::new(),
    };
    let runs_srun = survey.census.has_one_named(&["srun"]);
    let has_a_waiting_srun = survey.set_launchers_aside(&mut notes);
    if !request.only_progress {
        survey.judge_new_programs(&mut notes);
    }
    let fabric_has_moved = survey.follow_ports(&mut notes, then);
    if !request.only_progress {
        survey.follow_tcp(&mut notes);
        survey.find_idle_nodes(&mut notes);
    }
    let activity = || {
        let tcp = match request.watches_for_stall {
            true => sockets::bytes_of_each(survey.connections()?),
            false => notes.tcp_meter.bytes(now, || survey.connections())?,
        };
        let talkers: Vec<_> = notes
            .programs
            .iter()
            .filter(|known| known.talker.is_some())
            .map(|known| known.code)
            .collect();
        let is_measured =
            !request.watches_for_stall || survey.is_all_traffic_counted(&notes.programs);
        is_measured.then(|| Activity {
            tcp,
            gloo_bytes: survey.gloo_bytes(&notes.programs),
            hidden: HiddenWork::of(&survey.census, &request.cgroup, &talkers),
        })
    };
    notes.progress.update(
        &survey.census,
        now.saturating_sub(then),
        fabric_has_moved,
        activity,
    );
    survey
        .findings
        .retain(|finding| !request.skips.contains(finding.id));
    survey
        .suspicions
        .retain(|suspicion| !request.skips.contains(suspicion.finding.id));
    Answer {
        findings: survey.findings,
        suspicions: survey.suspicions,
        carried: (request.wants_carrier && notes.has_talked)
            .then(|| traffic::carrier(&notes.ports, notes.most_tcp_bytes)),
        is_coupled: notes.programs.iter().any(|known| {
            known
                .talker
                .as_ref()
                .is_some_and(|talker| talker.spans_nodes)
        }),
        runs_srun,
        has_a_waiting_srun,
        commands: if request.only_progress {
            Vec::new()
        } else {
            commands_of(&survey.census)
        },
        still_seconds: notes.progress.still_seconds,
        notes: serde_json::to_string(&notes).unwrap_or_default(),
    }
}

/// These are for the report of a kill, when the process is gone.
fn commands_of(census: &Census) -> Vec<(i32, String)> {
    const MOST_READ: usize = 16;
    const MOST_KEPT: usize = 8;
    let mut names = BTreeSet::new();
    let mut wanted: Vec<&Process> = census.processes.iter().collect();
    // Each of an interpreter's processes may run something else. Of other programs, one process is enough.
    wanted
        .retain(|process| command::is_an_interpreter(&process.name) || names.insert(&process.name));
    let command = |process: &Process| {
        let words = command_line(process.pid)?;
        Some((process.pid as i32, command::for_a_report(&words)?))
    };
    wanted
        .into_iter()
        .take(MOST_READ)
        .filter_map(command)
        .take(MOST_KEPT)
        .collect()
}

impl Survey<'_> {
    /// All findings are wanted, as under `report`, but on evidence alone.
    fn judge(&self, pid: u32, skips: Skips) -> Option<Judged> {
        let site = Site {
            default: Mode::Report,
            needs: self.request.needs.clone(),
            skips,
            ..Site::default()
        };
        let policy = Policy {
            reads_everything: false,
            needs_note: None,
            ..Policy::resolve(&site, &Options::default())
        };
        program::judge(pid, Some(self.request), &policy)
            .inspect_err(|error| log::debug!("skipped: {error}"))
            .ok()
    }

    fn connections(&self) -> Option<&[Connection]> {
        let read = || {
            sockets::of_cgroups(&self.census.cgroup_ids)
                .inspect_err(|error| log::debug!("no sockets: {error}"))
                .ok()
        };
        self.connections.get_or_init(read).as_deref()
    }

    fn judge_new_programs(&mut self, notes: &mut Notes) {
        let processes = &self.census.processes;
        notes.programs.retain(|known| {
            processes
                .iter()
                .any(|process| (process.pid, process.code) == (known.pid, known.code))
                && !(known.may_start_gloo && self.request.watches_for_stall)
        });
        let mut new: Vec<_> = processes
            .iter()
            .map(|process| (process.code, process.pid))
            .collect();
        new.retain(|(code, _)| !notes.programs.iter().any(|known| known.code == *code));
        new.sort_by_key(|(code, _)| std::cmp::Reverse(*code));
        new.dedup_by_key(|(code, _)| *code);
        new.truncate(MOST_NEW_PROGRAMS.min(MOST_PROGRAMS.saturating_sub(notes.programs.len())));
        for (code, pid) in new {
            let Judged {
                mut findings,
                mut talker,
                launch,
                gloo_store_port,
                may_start_gloo,
            } = self
                .judge(pid, self.request.skips.clone())
                .unwrap_or_default();
            findings.retain(|finding| {
                finding.level >= Level::Warn && finding.audience != Audience::ReportOnly
            });
            if findings
                .iter()
                .any(|finding| finding.id == Id::MpiBootstrap)
            {
                talker
                    .iter_mut()
                    .filter(|talker| talker.stack == Stack::Mpi)
                    .for_each(|alone| alone.spans_nodes = false);
            }
            let is_settled = self.count_singletons(pid, &launch, &mut findings);
            self.findings.extend(findings);
            notes.retries += u32::from(!is_settled);
            if is_settled || notes.retries > MOST_RETRIES {
                let open_ports = BTreeSet::new();
                notes.programs.push(Known {
                    code,
                    pid,
                    since: self.now,
                    talker,
                    gloo_store_port,
                    may_start_gloo,
                    has_a_device: false,
                    open_ports,
                });
            }
        }
    }

    /// Whether that is settled.
    fn count_singletons(&mut self, pid: u32, launch: &Launch, findings: &mut Vec<Finding>) -> bool {
        let Some(at) = findings
            .iter()
            .position(|finding| finding.id == Id::MpiBootstrap)
        else {
            return true;
        };
        match singletons::judge(&self.census, pid, launch, findings.remove(at)) {
            Judgement::Fault(finding) => findings.push(finding),
            Judgement::Suspected(suspicion) => self.suspicions.push(suspicion),
            Judgement::Farm => {}
            Judgement::TooEarly => return false,
        }
        true
    }

    /// Leaves out the processes that only wait, and keep themselves busy meanwhile. Returns whether one is an srun.
    fn set_launchers_aside(&mut self, notes: &mut Notes) -> bool {
        let launchers = launchers::find(&self.census);
        if let Some(first) = launchers
            .first()
            .filter(|first| notes.launcher.replace(first.pid) != Some(first.pid))
        {
            self.suspicions
                .extend(first.suspicions(self.request).unwrap_or_default());
        }
        let has_workers = |pid: &u32| {
            self.census
                .processes
                .iter()
                .any(|process| process.parent == *pid)
        };
        let mut aside: Vec<_> = launchers
            .iter()
            .map(|launcher| launcher.pid)
            .filter(has_workers)
            .collect();
        if !self.request.watches_for_stall {
            self.census
                .processes
                .retain(|process| !aside.contains(&process.pid));
            return false;
        }
        let theirs = socket_inodes(aside.iter().copied());
        let sruns: Vec<_> = self
            .census
            .processes
            .iter()
            .filter(|process| process.name == "srun")
            .map(|process| process.pid)
            .collect();
        let of_sruns = socket_inodes(sruns.iter().copied());
        // A step's nodes connect to its srun. A batch script's srun waits for other steps, which are watched.
        let is_unconnected = self.connections().is_some_and(|all| {
            !all.iter()
                .any(|connection| of_sruns.contains(&connection.inode))
        });
        let sruns_wait = !sruns.is_empty() && is_unconnected && !self.request.is_shell;
        aside.extend(sruns.into_iter().filter(|_| sruns_wait));
        self.census
            .processes
            .retain(|process| !aside.contains(&process.pid));
        self.connections
            .get_mut()
            .into_iter()
            .flatten()
            .for_each(|all| all.retain(|connection| !theirs.contains(&connection.inode)));
        sruns_wait
    }

    /// Gloo sends no keep-alives, so each of its bytes is progress. Only the store's port is left out.
    fn gloo_bytes(&self, programs: &[Known]) -> u64 {
        let of_program = |known: &Known| {
            let (store, its) = (known.gloo_store_port?, self.connections_of(known.code));
            let its = its.iter().filter(|connection| {
                ![connection.ends.own.port(), connection.ends.peer.port()].contains(&store)
            });
            Some(its.map(|connection| connection.bytes).sum::<u64>())
        };
        programs
            .iter()
            .filter(|_| self.request.watches_for_stall)
            .filter_map(of_program)
            .sum()
    }

    /// MPI and NCCL open the node's ports even if they will not use them.
    fn may_leave_the_node(&self, talker: &Talker) -> bool {
        match talker.stack {
            _ if talker.spans_nodes => true,
            Stack::Mpi => false,
            Stack::Nccl => self.request.job_nodes.contains([',', '[']),
            _ => true,
        }
    }

    /// Whether the fabric has moved anything, or may have.
    fn follow_ports(&mut self, notes: &mut Notes, then: u64) -> bool {
        let (mut open, mut cannot_tell) = (BTreeSet::new(), false);
        // Without any talker the last answer stands, since a lost link may be what ended it.
        let talkers = notes
            .programs
            .iter()
            .filter_map(|known| known.talker.as_ref());
        if let Some(spans_nodes) = talkers.map(|talker| talker.spans_nodes).max() {
            notes.ports.are_needed = spans_nodes;
        }
        for known in &mut notes.programs {
            let Some(talker) = known
                .talker
                .as_ref()
                .filter(|talker| self.may_leave_the_node(talker))
            else {
                continue;
            };
            notes.has_talked |= talker.spans_nodes;
            if !known.has_a_device {
                let Opened {
                    mut ports,
                    has_a_device,
                    ..
                } = Opened::by(known.pid);
                ports.retain(|port| talker.ports.is_empty() || talker.ports.contains(port));
                (known.has_a_device, known.open_ports) = (has_a_device, ports);
            }
            if !talker.is_bound_for_tcp {
                cannot_tell |= known.has_a_device && known.open_ports.is_empty();
                open.extend(known.open_ports.iter().cloned());
            }
        }
        self.findings
            .extend(notes.ports.update(&open, (then, self.now)));
        notes.ports.have_moved || cannot_tell
    }

    /// Not if a process has a device open whose counters we do not follow, as a static MPI has.
    fn is_all_traffic_counted(&self, programs: &[Known]) -> bool {
        let mut one_of_each = self.census.processes.iter().collect::<Vec<_>>();
        one_of_each.sort_by_key(|process| process.code);
        one_of_each.dedup_by_key(|process| process.code);
        one_of_each.into_iter().all(|process| {
            let opened = Opened::by(process.pid);
            let is_followed = programs
                .iter()
                .any(|known| known.code == process.code && known.talker.is_some());
            !opened.has_an_uncounted_device && (is_followed || !opened.has_a_device)
        })
    }

    fn follow_tcp(&mut self, notes: &mut Notes) {
        for known in &notes.programs {
            let Some(talker) = known.talker.as_ref().filter(|talker| talker.spans_nodes) else {
                continue;
            };
            let is_suspect = matches!(talker.stack, Stack::Mpi | Stack::Nccl)
                && (talker.is_bound_for_tcp || !known.has_a_device)
                && !talker.has_other_tcp
                && !notes.is_done_with_tcp
                && (self.request.nodes > 1 || self.request.job_nodes.contains([',', '[']))
                && (notes.rdma_has_worked || traffic::rdma_works(&self.request.needs));
            notes.rdma_has_worked |= is_suspect;
            if !is_suspect && !self.request.wants_carrier {
                continue;
            }
            let seconds = self.now.saturating_sub(known.since);
            let in_all = self
                .connections()
                .into_iter()
                .flatten()
                .map(|connection| connection.bytes)
                .sum();
            if !traffic::is_real(in_all, seconds) && !self.request.wants_carrier {
                continue;
            }
            let bytes = self.tcp_bytes_with_other_nodes(known.code, &mut notes.peers);
            notes.most_tcp_bytes = notes.most_tcp_bytes.max(bytes);
            if is_suspect && traffic::is_real(bytes, seconds) {
                notes.is_done_with_tcp = true;
                if traffic::rdma_works(&self.request.needs) {
                    let causes = self
                        .judge(known.pid, Skips::default())
                        .unwrap_or_default()
                        .findings;
                    self.findings.push(traffic::fallback(
                        talker,
                        bytes,
                        &causes,
                        &self.request.needs,
                    ));
                }
            }
        }
    }

    fn connections_of(&self, code: Code) -> Vec<Connection> {
        let sample = self
            .census
            .processes
            .iter()
            .filter(|process| process.code == code)
            .take(MOST_SAMPLED);
        let inodes = socket_inodes(sample.map(|process| process.pid));
        self.connections()
            .into_iter()
            .flatten()
            .filter(|connection| inodes.contains(&connection.inode))
            .cloned()
            .collect()
    }

    fn tcp_bytes_with_other_nodes(&self, code: Code, peers: &mut Peers) -> u64 {
        let mut its = self.connections_of(code);
        peers.keep_the_jobs(&mut its, self.request);
        its.iter().map(|connection| connection.bytes).sum()
    }

    fn find_idle_nodes(&mut self, notes: &mut Notes) {
        notes.has_seen_srun |= self.census.has_one_named(&["srun"]);
        notes.has_seen_a_remote_shell |= self.census.has_one_named(&idle::REMOTE_SHELLS);
        let Some(used) = self.request.used_nodes else {
            return;
        };
        // An srun in a container may not have been able to tell of its step.
        if notes.has_seen_a_remote_shell || notes.has_seen_srun && used.everywhere == 0 {
            return;
        }
        // Workers that were started in some other way talk to this node.
        let mut connections = self.connections().unwrap_or_default().to_vec();
        connections.retain(|_| used.elsewhere() == 0);
        notes.peers.keep_the_jobs(&mut connections, self.request);
        if connections.is_empty() {
            self.findings.extend(idle::nodes(self.request, used));
        }
    }
}
