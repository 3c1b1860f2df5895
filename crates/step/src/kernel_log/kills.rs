//! The kernel's own account of a kill, which has the figures of the very moment.
//!
//! The log is node-wide and quotes process names, so a record counts only if it is the kernel's,
//! has exactly the expected shape, and can be tied to this step.

use super::record::unescape;
use crate::prelude::*;
use alloc::collections::VecDeque;

/// More kills than this are only counted.
const MOST_KILLS: usize = 8;
const MOST_HOLDERS: usize = 3;
const KILL_HEADINGS: [&str; 3] = [
    "Memory cgroup out of memory",
    "Out of memory",
    "Out of memory (oom_kill_allocating_task)",
];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub anon: u64,
    /// Includes `shmem`.
    pub file: u64,
    pub shmem: u64,
    pub kernel: u64,
    pub sockets: u64,
    /// The part of `file` that processes have mapped.
    pub mapped: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Holder {
    pub pid: i32,
    pub name: String,
    pub bytes: u64,
}

impl Usage {
    pub fn total(&self) -> u64 {
        self.anon
            .saturating_add(self.file)
            .saturating_add(self.kernel)
            .saturating_add(self.sockets)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Constraint {
    Cgroup(String),
    Node,
    /// The NUMA nodes that a process is bound to ran out.
    Numa,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kill {
    pub pid: i32,
    pub name: String,
    /// `None` until the kernel's last line about it has arrived.
    pub held: Option<u64>,
    /// The rest is missing when the kernel has rate-limited its dump.
    pub cgroup: Option<String>,
    pub constraint: Option<Constraint>,
    pub usage: Option<Usage>,
    /// Largest first.
    pub holders: Vec<Holder>,
    /// The name of the thread that asked for the memory.
    pub asker: Option<String>,
}

pub fn is_within(cgroup: &str, ancestor: &str) -> bool {
    cgroup
        .strip_prefix(ancestor.trim_end_matches('/'))
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

#[derive(Default)]
struct Dump {
    cgroup: String,
    usage: Usage,
    /// The sum of the parts, for kernels before 5.18, which give no total.
    kernel_parts: u64,
    has_figures: bool,
    is_open: bool,
    holders: Vec<Holder>,
    asker: Option<String>,
    /// The names in the heading of its table of tasks.
    columns: String,
}

pub struct Parser {
    step_cgroup: String,
    page_size: u64,
    task_pids: Vec<i32>,
    dump: Dump,
    pub kills: VecDeque<Kill>,
}

impl Parser {
    pub fn new(step_cgroup: &str, task_pids: Vec<i32>, page_size: u64) -> Self {
        let dump = Dump {
            cgroup: String::with_capacity(512),
            ..Dump::default()
        };
        Self {
            step_cgroup: step_cgroup.into(),
            page_size,
            task_pids,
            dump,
            kills: VecDeque::with_capacity(MOST_KILLS),
        }
    }

    pub fn feed(&mut self, text: &str) {
        if let Some(rest) = text.strip_prefix("Memory cgroup stats for ") {
            self.open_dump(rest);
        } else if let Some(rest) = text.strip_prefix("oom-kill:constraint=CONSTRAINT_") {
            self.victim_chosen(rest);
            (self.dump.has_figures, self.dump.asker) = (false, None);
        } else if let Some((name, _)) = text.split_once(" invoked oom-killer: gfp_mask=") {
            self.dump.asker = Some(unescape(name)).filter(|name| name.len() < 16);
        } else if let Some(row) = text
            .strip_prefix('[')
            .filter(|_| self.dump.has_figures && !self.dump.is_open)
        {
            self.add_task(row);
        } else if let Some((heading, rest)) = text.split_once(": Killed process ") {
            self.killed(heading, rest);
        } else if self.dump.is_open {
            self.add_figures(text);
        }
    }

    fn open_dump(&mut self, rest: &str) {
        // The figures follow in the same record if nothing came between, and else in their own.
        let (cgroup, figures) = rest.rsplit_once(':').unwrap_or((rest, ""));
        self.dump.holders.clear();
        self.dump.cgroup.clear();
        self.dump.cgroup.push_str(cgroup);
        (
            self.dump.usage,
            self.dump.kernel_parts,
            self.dump.has_figures,
            self.dump.is_open,
        ) = (Usage::default(), 0, false, true);
        self.add_figures(figures);
    }

    /// Older kernels write all figures as one record, with escaped newlines; newer ones a record each.
    fn add_figures(&mut self, text: &str) {
        if text.starts_with("Tasks state") {
            self.dump.is_open = false;
        }
        let pairs = || {
            let lines = text.split("\\x0a").filter(|line| !line.is_empty());
            lines.map(|line| {
                line.split_once(' ')
                    .and_then(|(key, value)| Some((key, value.parse::<u64>().ok()?)))
            })
        };
        // The kernel cuts a long record short, so its last figure may be incomplete.
        let mut pairs_seen = pairs();
        let is_figures = if text.len() > 512 {
            pairs_seen.by_ref().take(16).all(|pair| pair.is_some())
        } else {
            pairs_seen.all(|pair| pair.is_some())
        };
        if !is_figures {
            return;
        }
        for (key, value) in pairs().flatten() {
            let Dump {
                usage,
                kernel_parts,
                has_figures,
                ..
            } = &mut self.dump;
            match key {
                "anon" => (usage.anon, *has_figures) = (value, true),
                "file" => usage.file = value,
                "shmem" => usage.shmem = value,
                "sock" => usage.sockets = value,
                "file_mapped" => usage.mapped = value,
                "kernel" => usage.kernel = value,
                "kernel_stack" | "pagetables" | "percpu" | "slab" => {
                    *kernel_parts = kernel_parts.saturating_add(value)
                }
                _ => {}
            }
        }
    }

    /// A row of the table of tasks, or its heading. The columns differ between kernels, and the name is the last.
    fn add_task(&mut self, row: &str) -> Option<()> {
        let (pid, rest) = row.split_once(']')?;
        if pid.trim() == "pid" {
            self.dump.columns = rest.into();
        }
        let (pid, mut values, mut pages) =
            (pid.trim().parse().ok()?, rest.split_whitespace(), 0u64);
        for column in self
            .dump
            .columns
            .split_whitespace()
            .take_while(|column| *column != "name")
        {
            let value = values.next()?.parse::<i64>().ok()?.unsigned_abs();
            match column {
                "rss" => pages = value,
                "rss_file" => pages = pages.saturating_sub(value),
                _ => {}
            }
        }
        let bytes = pages.saturating_mul(self.page_size);
        let place = Some(
            self.dump
                .holders
                .partition_point(|other| other.bytes >= bytes),
        )
        .filter(|place| *place < MOST_HOLDERS)?;
        self.dump.holders.insert(
            place,
            Holder {
                pid,
                name: unescape(&values.collect::<Vec<_>>().join(" ")),
                bytes,
            },
        );
        self.dump.holders.truncate(MOST_HOLDERS);
        Some(())
    }

    fn victim_chosen(&mut self, rest: &str) -> Option<()> {
        // Users can name cgroups of their own, so a second field of a name is somebody's forgery.
        let (before, after) = rest
            .split_once(",task_memcg=")
            .filter(|(_, after)| !after.contains(",task_memcg=/"))?;
        let (cgroup, after) = after.split_once(",task=")?;
        let (name, numbers) = after.rsplit_once(",pid=")?;
        let pid = numbers.split_once(",uid=")?.0.parse().ok()?;
        if !is_within(cgroup, &self.step_cgroup) {
            return None;
        }
        let constraint = match before.split_once(",oom_memcg=") {
            Some((_, limited)) if is_within(cgroup, limited) => Constraint::Cgroup(limited.into()),
            None if before.starts_with("NONE,") && before.ends_with(",global_oom") => {
                Constraint::Node
            }
            None if before.ends_with(",global_oom") => Constraint::Numa,
            _ => return None,
        };
        let has_figures = self.dump.has_figures
            && matches!(&constraint, Constraint::Cgroup(limited) if *limited == self.dump.cgroup);
        let kernel = if self.dump.usage.kernel > 0 {
            self.dump.usage.kernel
        } else {
            self.dump.kernel_parts
        };
        let usage = has_figures.then_some(Usage {
            kernel,
            ..self.dump.usage
        });
        self.keep(Kill {
            pid,
            name: unescape(name),
            held: None,
            cgroup: Some(cgroup.into()),
            constraint: Some(constraint),
            usage,
            holders: if has_figures {
                self.dump.holders.clone()
            } else {
                Vec::new()
            },
            asker: self.dump.asker.clone().filter(|_| has_figures),
        });
        Some(())
    }

    /// This line names no cgroup, so it counts only for a pid that we already know.
    fn killed(&mut self, heading: &str, rest: &str) -> Option<()> {
        let (pid, rest) = rest
            .split_once(" (")
            .filter(|_| KILL_HEADINGS.contains(&heading))?;
        let (pid, (name, figures)) = (pid.parse().ok()?, rest.rsplit_once(") total-vm:")?);
        let kib = |key: &str| {
            figures
                .split_once(key)?
                .1
                .split_once("kB")?
                .0
                .parse::<u64>()
                .ok()
        };
        // Mapped files are shared with others, and dropped without a kill.
        let held = kib("anon-rss:")?
            .saturating_add(kib("shmem-rss:").unwrap_or(0))
            .saturating_mul(1024);
        match self.kills.iter_mut().find(|kill| kill.pid == pid) {
            Some(kill) => kill.held = kill.held.or(Some(held)),
            None if self.task_pids.contains(&pid) => self.keep(Kill {
                pid,
                name: unescape(name),
                held: Some(held),
                ..Kill::default()
            }),
            None => {}
        }
        Some(())
    }

    fn keep(&mut self, kill: Kill) {
        if self.kills.len() < MOST_KILLS {
            self.kills.push_back(kill);
        }
    }

    /// The oldest. Its last line may still be to come, and must not make it a new kill.
    pub fn take(&mut self) -> Option<Kill> {
        self.kills
            .pop_front()
            .inspect(|kill| self.forget_task(kill.pid))
    }

    /// Records were overwritten before they were read.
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
        for record in records
            .iter()
            .map(|text| format!("{priority},1,2,-;{text}\n"))
        {
            super::super::record::text(record.as_bytes())
                .iter()
                .for_each(|text| parser.feed(text));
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
            let (asked, opened) = (
                "small invoked oom-killer: gfp_mask=0x1",
                "Memory cgroup stats for /s/job_1:",
            );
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
