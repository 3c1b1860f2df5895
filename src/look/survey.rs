//! One whole look: new programs are judged, and what goes on is compared with the last look's notes.

use super::census::{Census, Code, Process, open_files};
use super::peers::Peers;
use super::ports::{Opened, Ports};
use super::program::{self, Judged, Talker};
use super::progress::Progress;
use super::protocol::{Answer, LoneRank, Request};
use super::sockets::{self, Connection};
use super::tcp_meter::TcpMeter;
use super::traffic;
use super::{disks, idle};
use crate::finding::{Audience, Finding, Id, Level};
use crate::policy::{Mode, Options, Policy, Site, Skips};
use crate::workload::{Launch, Stack};
use serde::{Deserialize, Serialize};
use std::cell::OnceCell;
use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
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
    has_a_device: bool,
    open_ports: BTreeSet<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Notes {
    last_look: Option<u64>,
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
    lone_rank: Option<LoneRank>,
}

pub fn look(request: &Request) -> Answer {
    let mut notes: Notes = serde_json::from_str(&request.notes).unwrap_or_default();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let then = notes.last_look.replace(now).unwrap_or(now);
    if request.after_failure {
        let mut findings = notes.ports.update(&BTreeSet::new(), (then, now));
        findings.extend(disks::full(request.directories));
        findings.retain(|finding| !request.skips.contains(finding.id));
        return Answer { findings, ..Answer::default() };
    }
    let census = Census::of(&request.cgroup);
    let mut survey =
        Survey { request, now, census, connections: OnceCell::new(), findings: Vec::new(), lone_rank: None };
    survey.judge_new_programs(&mut notes);
    let fabric_has_moved = survey.follow_ports(&mut notes, then);
    survey.follow_tcp(&mut notes);
    survey.find_idle_nodes(&mut notes);
    let tcp_bytes = || match request.watches_for_stall {
        true => Some(survey.connections()?.iter().map(|connection| connection.bytes).sum()),
        false => notes.tcp_meter.bytes(now, || survey.connections()),
    };
    notes.progress.update(&survey.census, now.saturating_sub(then), fabric_has_moved, tcp_bytes);
    survey.findings.retain(|finding| !request.skips.contains(finding.id));
    Answer {
        findings: survey.findings,
        lone_rank: survey.lone_rank.filter(|lone| !request.skips.contains(lone.finding.id)),
        carried: (request.wants_carrier && notes.has_talked)
            .then(|| traffic::carrier(&notes.ports, notes.most_tcp_bytes)),
        is_coupled: notes
            .programs
            .iter()
            .any(|known| known.talker.as_ref().is_some_and(|talker| talker.spans_nodes)),
        runs_srun: survey.census.has_one_named(&["srun"]),
        still_seconds: notes.progress.still_seconds,
        notes: serde_json::to_string(&notes).unwrap_or_default(),
    }
}

/// The same on every node for the same arguments and directory.
fn work_of(pid: u32) -> u64 {
    let work =
        (fs::read(format!("/proc/{pid}/cmdline")).ok(), fs::read_link(format!("/proc/{pid}/cwd")).ok());
    BuildHasherDefault::<DefaultHasher>::default().hash_one(work)
}

impl Survey<'_> {
    /// All findings are wanted, as under `report`, but on evidence alone.
    fn judge(&self, pid: u32, skips: Skips) -> Option<Judged> {
        let site =
            Site { default: Mode::Report, needs: self.request.needs.clone(), skips, ..Site::default() };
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
            processes.iter().any(|process| (process.pid, process.code) == (known.pid, known.code))
        });
        let mut new: Vec<_> = processes.iter().map(|process| (process.code, process.pid)).collect();
        new.retain(|(code, _)| !notes.programs.iter().any(|known| known.code == *code));
        new.sort_by_key(|(code, _)| std::cmp::Reverse(*code));
        new.dedup_by_key(|(code, _)| *code);
        new.truncate(MOST_NEW_PROGRAMS.min(MOST_PROGRAMS.saturating_sub(notes.programs.len())));
        for (code, pid) in new {
            let Judged { mut findings, talker, launch } =
                self.judge(pid, self.request.skips.clone()).unwrap_or_default();
            findings
                .retain(|finding| finding.level >= Level::Warn && finding.audience != Audience::ReportOnly);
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
                    has_a_device: false,
                    open_ports,
                });
            }
        }
    }

    /// A rank that runs alone is a fault only if others run the same. Whether that is settled.
    fn count_singletons(&mut self, pid: u32, launch: &Launch, findings: &mut Vec<Finding>) -> bool {
        let Some(at) = findings.iter().position(|finding| finding.id == Id::MpiBootstrap) else {
            return true;
        };
        let work = work_of(pid);
        // A forked worker looks just like its parent.
        let is_a_rank = |other: &&Process| work_of(other.pid) == work && work_of(other.parent) != work;
        if self.census.processes.iter().filter(is_a_rank).nth(1).is_some() {
            return true;
        }
        if launch.local_tasks > 1 {
            findings.remove(at);
            return false;
        }
        // mpirun's ranks may be in two steps, where no srun can compare them.
        if !launch.has_own_launcher {
            self.lone_rank = Some(LoneRank { work, finding: findings.remove(at) });
        }
        true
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
        let talkers = notes.programs.iter().filter_map(|known| known.talker.as_ref());
        if let Some(spans_nodes) = talkers.map(|talker| talker.spans_nodes).max() {
            notes.ports.are_needed = spans_nodes;
        }
        for known in &mut notes.programs {
            let Some(talker) = known.talker.as_ref().filter(|talker| self.may_leave_the_node(talker)) else {
                continue;
            };
            notes.has_talked |= talker.spans_nodes;
            if !known.has_a_device {
                let Opened { mut ports, has_a_device } = Opened::by(known.pid);
                ports.retain(|port| talker.ports.is_empty() || talker.ports.contains(port));
                (known.has_a_device, known.open_ports) = (has_a_device, ports);
            }
            if !talker.is_bound_for_tcp {
                cannot_tell |= known.has_a_device && known.open_ports.is_empty();
                open.extend(known.open_ports.iter().cloned());
            }
        }
        self.findings.extend(notes.ports.update(&open, (then, self.now)));
        notes.ports.have_moved || cannot_tell
    }

    fn follow_tcp(&mut self, notes: &mut Notes) {
        for known in &notes.programs {
            let Some(talker) = known.talker.as_ref().filter(|talker| talker.spans_nodes) else { continue };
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
            let in_all = self.connections().into_iter().flatten().map(|connection| connection.bytes).sum();
            if !traffic::is_real(in_all, seconds) && !self.request.wants_carrier {
                continue;
            }
            let bytes = self.tcp_bytes_with_other_nodes(known.code, &mut notes.peers);
            notes.most_tcp_bytes = notes.most_tcp_bytes.max(bytes);
            if is_suspect && traffic::is_real(bytes, seconds) {
                notes.is_done_with_tcp = true;
                if traffic::rdma_works(&self.request.needs) {
                    let causes = self.judge(known.pid, Skips::default()).unwrap_or_default().findings;
                    self.findings.push(traffic::fallback(talker, bytes, &causes, &self.request.needs));
                }
            }
        }
    }

    fn tcp_bytes_with_other_nodes(&self, code: Code, peers: &mut Peers) -> u64 {
        let sample = self.census.processes.iter().filter(|process| process.code == code).take(MOST_SAMPLED);
        let inode = |file: String| file.strip_prefix("socket:[")?.strip_suffix(']')?.parse::<u32>().ok();
        let inodes: HashSet<_> =
            sample.flat_map(|process| open_files(process.pid)).filter_map(inode).collect();
        let all = self.connections().into_iter().flatten();
        let mut its: Vec<_> = all.filter(|connection| inodes.contains(&connection.inode)).cloned().collect();
        peers.keep_the_jobs(&mut its, self.request);
        its.iter().map(|connection| connection.bytes).sum()
    }

    fn find_idle_nodes(&mut self, notes: &mut Notes) {
        notes.has_seen_srun |= self.census.has_one_named(&["srun"]);
        notes.has_seen_a_remote_shell |= self.census.has_one_named(&idle::REMOTE_SHELLS);
        let Some(used) = self.request.used_nodes else { return };
        // An srun of an older release does not tell of its step.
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
