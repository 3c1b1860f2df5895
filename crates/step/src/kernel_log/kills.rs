//! The kernel's own account of a kill, which has the figures of the very moment.
//!
//! The log is node-wide and quotes process names, so a record counts only if it is the kernel's,
//! has exactly the expected shape, and can be tied to this step.

use super::dump::Dump;
pub use super::dump::{Holder, Usage};
use super::record::unescape;
use crate::prelude::*;
use alloc::collections::VecDeque;
use protocol::finding::KIB;

/// More kills than this are only counted.
const MOST_KILLS: usize = 8;
/// The kernel cuts a thread's name to this many bytes.
const LONGEST_NAME: usize = 15;
const KILL_HEADINGS: [&str; 3] = [
    "Memory cgroup out of memory",
    "Out of memory",
    "Out of memory (oom_kill_allocating_task)",
];

/// What has run out of memory.
#[derive(Clone, Debug, PartialEq)]
pub enum Constraint {
    Cgroup(String),
    Node,
    /// The NUMA nodes that a process is bound to ran out.
    Numa,
}

/// What the kernel has logged of one kill in this step.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kill {
    pub pid: i32,
    pub name: String,
    /// The victim's memory. It is `None` until the kernel's last line about the kill has arrived.
    pub held: Option<u64>,
    /// This field and those after it are missing when the kernel has rate-limited its dump.
    pub cgroup: Option<String>,
    pub constraint: Option<Constraint>,
    pub usage: Option<Usage>,
    /// The largest come first.
    pub holders: Vec<Holder>,
    /// The name of the thread that asked for the memory.
    pub asker: Option<String>,
}

/// Says whether `cgroup` is `ancestor` itself, or lies below it.
pub fn is_within(cgroup: &str, ancestor: &str) -> bool {
    let Some(rest) = cgroup.strip_prefix(ancestor.trim_end_matches('/')) else {
        return false;
    };
    rest.is_empty() || rest.starts_with('/')
}

/// The line in which the kernel names the victim that it has chosen.
struct Chosen<'a> {
    pid: i32,
    name: &'a str,
    cgroup: &'a str,
    constraint: Constraint,
}

impl<'a> Chosen<'a> {
    fn parse(fields: &'a str) -> Option<Self> {
        let (about_the_limit, about_the_victim) = fields.split_once(",task_memcg=")?;
        // Users can name cgroups of their own, so a second field of a name is somebody's forgery.
        if about_the_victim.contains(",task_memcg=/") {
            return None;
        }
        let (cgroup, rest) = about_the_victim.split_once(",task=")?;
        let (name, numbers) = rest.rsplit_once(",pid=")?;
        let (pid, _) = numbers.split_once(",uid=")?;
        Some(Self {
            pid: pid.parse().ok()?,
            name,
            cgroup,
            constraint: parse_constraint(about_the_limit, cgroup)?,
        })
    }
}

fn parse_constraint(fields: &str, victims_cgroup: &str) -> Option<Constraint> {
    if let Some((_, limited)) = fields.split_once(",oom_memcg=") {
        if !is_within(victims_cgroup, limited) {
            return None;
        }
        return Some(Constraint::Cgroup(limited.into()));
    }
    if !fields.ends_with(",global_oom") {
        return None;
    }
    if fields.starts_with("NONE,") {
        return Some(Constraint::Node);
    }
    Some(Constraint::Numa)
}

/// The kernel's last line about a kill.
struct Killed<'a> {
    pid: i32,
    name: &'a str,
    held: u64,
}

impl<'a> Killed<'a> {
    fn parse(heading: &str, rest: &'a str) -> Option<Self> {
        if !KILL_HEADINGS.contains(&heading) {
            return None;
        }
        let (pid, rest) = rest.split_once(" (")?;
        let (name, figures) = rest.rsplit_once(") total-vm:")?;
        // Mapped files do not count, since they are shared with others, and dropped without a kill.
        let anon = kib_after("anon-rss:", figures)?;
        let shmem = kib_after("shmem-rss:", figures).unwrap_or(0);
        Some(Self {
            pid: pid.parse().ok()?,
            name,
            held: anon.saturating_add(shmem).saturating_mul(KIB),
        })
    }
}

fn kib_after(key: &str, figures: &str) -> Option<u64> {
    let (_, rest) = figures.split_once(key)?;
    let (number, _) = rest.split_once("kB")?;
    number.parse().ok()
}

/// The parser puts the kills of one step together from the records of the kernel's log.
pub struct Parser {
    step_cgroup: String,
    page_size: u64,
    task_pids: Vec<i32>,
    dump: Dump,
    pub kills: VecDeque<Kill>,
}

impl Parser {
    pub fn new(step_cgroup: &str, task_pids: Vec<i32>, page_size: u64) -> Self {
        Self {
            step_cgroup: step_cgroup.into(),
            page_size,
            task_pids,
            dump: Dump::new(),
            kills: VecDeque::with_capacity(MOST_KILLS),
        }
    }

    /// Reads the text of the next record.
    pub fn feed(&mut self, text: &str) {
        if let Some(heading) = text.strip_prefix("Memory cgroup stats for ") {
            self.dump.open(heading);
        } else if let Some(fields) = text.strip_prefix("oom-kill:constraint=CONSTRAINT_") {
            if let Some(chosen) = Chosen::parse(fields) {
                self.note_chosen(chosen);
            }
            self.dump.has_figures = false;
            self.dump.asker = None;
        } else if let Some((name, _)) = text.split_once(" invoked oom-killer: gfp_mask=") {
            self.note_asker(unescape(name));
        } else if self.dump.expects_tasks()
            && let Some(row) = text.strip_prefix('[')
        {
            self.dump.add_row(row, self.page_size);
        } else if let Some((heading, rest)) = text.split_once(": Killed process ") {
            if let Some(killed) = Killed::parse(heading, rest) {
                self.note_killed(killed);
            }
        } else if self.dump.is_open {
            self.dump.add_figures(text);
        }
    }

    fn note_asker(&mut self, name: String) {
        if name.len() <= LONGEST_NAME {
            self.dump.asker = Some(name);
        } else {
            self.dump.asker = None;
        }
    }

    fn note_chosen(&mut self, chosen: Chosen) {
        if !is_within(chosen.cgroup, &self.step_cgroup) {
            return;
        }
        let dump_is_about_it = match &chosen.constraint {
            Constraint::Cgroup(limited) => *limited == self.dump.cgroup,
            Constraint::Node | Constraint::Numa => false,
        };
        let mut kill = Kill {
            pid: chosen.pid,
            name: unescape(chosen.name),
            cgroup: Some(chosen.cgroup.into()),
            constraint: Some(chosen.constraint),
            ..Kill::default()
        };
        if self.dump.has_figures && dump_is_about_it {
            kill.usage = Some(self.dump.usage());
            kill.holders = self.dump.holders.clone();
            kill.asker = self.dump.asker.clone();
        }
        self.keep(kill);
    }

    /// This line names no cgroup, so it counts only for a pid that we already know.
    fn note_killed(&mut self, killed: Killed) {
        if let Some(kill) = self.kills.iter_mut().find(|kill| kill.pid == killed.pid) {
            kill.held.get_or_insert(killed.held);
            return;
        }
        if self.task_pids.contains(&killed.pid) {
            self.keep(Kill {
                pid: killed.pid,
                name: unescape(killed.name),
                held: Some(killed.held),
                ..Kill::default()
            });
        }
    }

    fn keep(&mut self, kill: Kill) {
        if self.kills.len() < MOST_KILLS {
            self.kills.push_back(kill);
        }
    }

    /// Removes the oldest kill, and returns it.
    pub fn take(&mut self) -> Option<Kill> {
        let kill = self.kills.pop_front()?;
        // Its last line may still be to come, and must not make it a new kill.
        self.forget_task(kill.pid);
        Some(kill)
    }

    /// Tells the parser that records were overwritten before they were read.
    pub fn note_gap(&mut self) {
        self.dump.has_figures = false;
    }

    /// A task's pid may be given to a stranger once the task has been reaped.
    pub fn forget_task(&mut self, pid: i32) {
        self.task_pids.retain(|task| *task != pid);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: &str = "/s/job_1/step_0/user";
    const CHOSEN: &str = "oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=task_0,mems_allowed=0,oom_memcg=/s/job_1,task_memcg=/s/job_1/step_0/user/task_0,task=hog,pid=77,uid=1000";
    const KILLED: &str = "Memory cgroup out of memory: Killed process 77 (hog) total-vm:9000kB, anon-rss:100kB, file-rss:7kB, shmem-rss:28kB, UID:1000 pgtables:1kB oom_score_adj:0";

    fn kills(priority: u32, records: &[&str]) -> Vec<Kill> {
        let mut parser = Parser::new(STEP, vec![50], 4096);
        for text in records {
            let record = format!("{priority},1,2,-;{text}\n");
            if let Some(text) = crate::kernel_log::record::text(record.as_bytes()) {
                parser.feed(text);
            }
        }
        parser.kills.into()
    }

    #[test]
    fn both_formats_of_the_dump_give_the_same_figures() {
        let heading = "Memory cgroup stats for /s/job_1:";
        let one_record = kills(
            6,
            &[
                heading,
                r"anon 10\x0afile 20\x0akernel 3\x0ashmem 15\x0a",
                CHOSEN,
                KILLED,
            ],
        );
        assert_eq!(
            one_record,
            kills(
                6,
                &[
                    heading, "anon 10", "file 20", "kernel 3", "shmem 15", CHOSEN, KILLED
                ]
            )
        );
        assert_eq!(
            one_record[0].usage,
            Some(Usage {
                anon: 10,
                file: 20,
                shmem: 15,
                kernel: 3,
                ..Usage::default()
            })
        );
        assert_eq!(
            (one_record[0].pid, one_record[0].held),
            (77, Some(128 * 1024))
        );
    }

    #[test]
    fn the_table_of_tasks_gives_the_largest_in_old_and_new_kernels() {
        for (columns, rest, pages) in [("", "", 9), (" rss_anon rss_file rss_shmem", " 7 2 0", 7)] {
            let heading = format!(
                "[  pid  ]   uid  tgid total_vm      rss{columns} pgtables_bytes swapents oom_score_adj name"
            );
            let rows = [
                format!("[      5]  0  5  99  3{rest} 1 0 -1000 small"),
                format!("[     77] 1 77 99  9{rest} 1 0 0 Web Content"),
            ];
            let asked = "small invoked oom-killer: gfp_mask=0x1";
            let opened = "Memory cgroup stats for /s/job_1:";
            let kill = &kills(
                6,
                &[
                    asked,
                    opened,
                    "anon 1",
                    "Tasks state (pages):",
                    &heading,
                    &rows[0],
                    &rows[1],
                    CHOSEN,
                ],
            )[0];
            assert_eq!(
                kill.holders[0],
                Holder {
                    pid: 77,
                    name: "Web Content".into(),
                    bytes: pages * 4096
                }
            );
            assert_eq!(
                (kill.holders.len(), kill.asker.as_deref()),
                (2, Some("small"))
            );
        }
    }

    #[test]
    fn another_jobs_kill_is_not_ours_even_if_its_name_starts_alike() {
        assert_eq!(kills(6, &[&CHOSEN.replace("job_1", "job_12"), KILLED]), []);
        assert_eq!(
            kills(6, &[&CHOSEN.replace("/user/", "/user2/"), KILLED]),
            []
        );
        assert_eq!(
            kills(
                6,
                &["Memory cgroup stats for /s/job_12:", "anon 10", CHOSEN]
            )[0]
            .usage,
            None
        );
    }

    #[test]
    fn a_numa_binding_is_told_from_a_full_node() {
        for (name, constraint) in [
            ("NONE", Constraint::Node),
            ("MEMORY_POLICY", Constraint::Numa),
            ("CPUSET", Constraint::Numa),
        ] {
            let chosen = CHOSEN
                .replace("MEMCG", name)
                .replace("oom_memcg=/s/job_1", "global_oom");
            assert_eq!(kills(6, &[&chosen])[0].constraint, Some(constraint));
        }
    }

    #[test]
    fn a_record_that_a_process_wrote_is_ignored() {
        assert_eq!(kills(14, &[CHOSEN, KILLED]), []);
    }

    #[test]
    fn names_cannot_forge_fields() {
        let named = kills(6, &[&CHOSEN.replace("task=hog", r"task=a,pid=1\x0a\x1b%s")]);
        assert_eq!((named[0].pid, &*named[0].name), (77, "a,pid=1\n\x1b%s"));
        let forged = CHOSEN.replace(
            "oom_memcg=/s/job_1",
            &format!("oom_memcg=/,task_memcg={STEP}/task_0,task=x"),
        );
        assert_eq!(kills(6, &[&forged]), []);
        let crash = kills(
            6,
            &[
                "Memory cgroup stats for /s/job_1:",
                "anon 10",
                r"anon 99\x0a[5]: segfault at 0",
                CHOSEN,
            ],
        );
        assert_eq!(crash[0].usage.unwrap().anon, 10);
    }

    #[test]
    fn without_the_dump_only_a_tasks_own_pid_ties_a_kill_to_the_step() {
        assert_eq!(kills(3, &[KILLED]), []);
        let twice = KILLED.replace("77", "50");
        assert_eq!(kills(3, &[&twice, &twice]).len(), 1);
    }
}
