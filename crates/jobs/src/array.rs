//! One summary for the tasks of an array, and the command that runs the failed ones again.

use crate::explanation::Explanation;
use crate::from_state::MORE_TIME;
use crate::job_history::Cause;
use crate::job_id::Tasks;
use crate::record::Record;
use protocol::finding::Id;
use protocol::finding::text::{count, printable, ranges};
use protocol::memory::MemoryRequest;
use protocol::policy::parse_time;
use std::collections::BTreeMap;

const MOST_GROUPS: usize = 5;
const LONGEST_LIST: usize = 60;
/// Slurm's own limit on the size of an array.
const MOST_TASKS: usize = 4_000_001;
/// Slurm takes a list of up to 4,096 characters, and a task needs up to 8.
const MOST_RANGES_IN_A_LIST: usize = 250;

/// Tasks with the same cause.
struct Group<'a> {
    tasks: Vec<u64>,
    /// Of those that need more memory, the one that needs most.
    example: &'a Explanation,
}

/// The ones of `job` that are wanted. A record stands for many if they have never started.
pub fn tasks_of(job: &Record, wanted: Option<&Tasks>) -> Vec<u64> {
    let tasks = job.array().and_then(|(_, tasks)| Tasks::parse(tasks));
    let all = tasks.iter().flat_map(Tasks::iter).take(MOST_TASKS);
    all.filter(|task| wanted.is_none_or(|wanted| wanted.contains(*task)))
        .map(u64::from)
        .collect()
}

/// The options in a fix, as in `--mem=200M`, if they are the job's own. With the size.
fn more_memory(cause: &Cause) -> Option<(u64, &str)> {
    let fix = cause
        .fix
        .as_ref()
        .filter(|fix| !fix.contains("for the step ("))?;
    let options = fix.split_once("(first try: ")?.1.split_once(')')?.0;
    Some((
        MemoryRequest::among(&[options.split(' ').next()?.into()])?.bytes,
        options,
    ))
}

fn memory_of(task: &Explanation) -> Option<(u64, &str)> {
    task.cause.as_ref().and_then(more_memory)
}

pub fn summary(array: &str, parts: &[(&Record, Explanation)], wanted: Option<&Tasks>) -> String {
    let (mut states, mut groups) = (
        BTreeMap::<&str, usize>::new(),
        BTreeMap::<String, Group>::new(),
    );
    for (job, task) in parts {
        let numbers = tasks_of(job, wanted);
        *states.entry(&task.state).or_default() += numbers.len();
        let Some(cause) = &task.cause else { continue };
        let key = cause.id.map_or(cause.message.clone(), |id| id.to_string());
        let group = groups.entry(key).or_insert(Group {
            tasks: Vec::new(),
            example: task,
        });
        group.tasks.extend(numbers);
        if memory_of(task) > memory_of(group.example) {
            group.example = task;
        }
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| std::cmp::Reverse(group.tasks.len()));
    let (all, bad) = (
        states.values().sum::<usize>(),
        groups.iter().map(|group| group.tasks.len()).sum::<usize>(),
    );
    let states: Vec<_> = states
        .iter()
        .map(|(state, tasks)| format!("{tasks} {state}"))
        .collect();
    let mut lines = vec![format!(
        "array {array} has {}, and {bad} ended badly: {}",
        count(all, "task"),
        states.join(", ")
    )];
    for Group { tasks, example } in groups.iter_mut().take(MOST_GROUPS) {
        let Some(cause) = &example.cause else {
            continue;
        };
        tasks.sort_unstable();
        let mut list = ranges(tasks, 0);
        if let Some(cut) = list
            .match_indices(',')
            .map(|(at, _)| at)
            .find(|at| *at > LONGEST_LIST)
        {
            list.replace_range(cut.., ",...");
        }
        let what = cause.id.map_or(cause.message.clone(), |id| {
            format!("{id}, as in {}: {}", example.job, cause.message)
        });
        lines.push(format!("  {} ({list}): {what}", count(tasks.len(), "task")));
        lines.extend(cause.fix.iter().map(|fix| format!("    fix: {fix}")));
    }
    let others = groups
        .iter()
        .skip(MOST_GROUPS)
        .map(|group| group.tasks.len())
        .sum::<usize>();
    lines.extend((others > 0).then(|| format!("  {} had other causes", count(others, "task"))));
    lines.extend(groups.first().map(|group| {
        format!(
            "  for the details of one task, run `slurm-preflight why {}`",
            group.example.job
        )
    }));
    let mut text: String = lines.iter().map(|line| printable(line) + "\n").collect();
    if let Some(Rerun { command, lacks }) = rerun(parts, wanted) {
        let rest = if lacks.is_empty() {
            String::new()
        } else {
            format!(", add {} to this", lacks.join(" and "))
        };
        text += &format!("To run them again{rest}:\n{command}\n");
    }
    text
}

pub struct Rerun {
    pub command: String,
    /// What the user has to add.
    lacks: Vec<&'static str>,
}

pub fn rerun(parts: &[(&Record, Explanation)], wanted: Option<&Tasks>) -> Option<Rerun> {
    // A task that has gone on after a fault has failed too, since its results may be incomplete.
    let failed = || {
        parts
            .iter()
            .filter(|(_, task)| task.ended_badly && !["RUNNING", "PENDING"].contains(&&*task.state))
    };
    let (job, _) = failed().next()?;
    let mut tasks: Vec<_> = failed()
        .flat_map(|(job, _)| tasks_of(job, wanted))
        .collect();
    tasks.sort_unstable();
    let mut options = vec!["--array=".to_owned()];
    let memory = failed()
        .filter_map(|(_, task)| memory_of(task))
        .max()
        .map(|(_, options)| options);
    options.extend(
        memory
            .into_iter()
            .flat_map(|options| options.split(' '))
            .map(String::from),
    );
    let mut fixes = failed().filter_map(|(_, task)| task.cause.as_ref()?.fix.as_ref());
    let mut lacks = Vec::new();
    if fixes.any(|fix| fix.contains(" for the step")) {
        lacks.push("more memory for the srun in the script");
    } else if memory.is_none() && failed().any(|(_, task)| task.state == "OUT_OF_MEMORY") {
        lacks.push("the fix above for their memory");
    }
    let needs_time = |task: &Explanation| {
        task.cause
            .as_ref()
            .is_some_and(|cause| cause.fix.as_deref() == Some(MORE_TIME))
    };
    let limit = failed()
        .filter(|(_, task)| needs_time(task))
        .filter_map(|(job, _)| parse_time(&job.time_limit).ok())
        .max();
    options.extend(limit.map(|limit| format!("--time={}", 2 * limit.as_secs().div_ceil(60))));
    let bad_nodes = failed()
        .filter_map(|(_, task)| task.cause.as_ref())
        .filter(|cause| {
            cause.id != Some(Id::OomKill)
                && cause
                    .fix
                    .as_ref()
                    .is_some_and(|fix| fix.contains("again with --exclude="))
        });
    let bad_nodes: std::collections::BTreeSet<_> =
        bad_nodes.map(|cause| cause.nodes.as_str()).collect();
    options.extend(
        (!bad_nodes.is_empty())
            .then(|| format!("--exclude={}", Vec::from_iter(bad_nodes).join(","))),
    );
    let rest = first_arguments(job, &mut options);
    lacks.extend(rest.is_none().then_some("your other sbatch options"));
    let script = if job.script.is_empty() {
        "SCRIPT"
    } else {
        &job.script
    };
    let at_once = options.remove(0).replace("--array=", "");
    let words: Vec<_> = options
        .into_iter()
        .chain(rest.unwrap_or(vec![script.into()]))
        .map(|word| quote(&word))
        .collect();
    let here = std::env::current_dir().is_ok_and(|dir| dir.as_os_str() == &*job.work_dir);
    let go = if here {
        String::new()
    } else {
        format!("cd {} && ", quote(&job.work_dir))
    };
    let list = ranges(&tasks, 0);
    let list: Vec<_> = list.split(',').collect();
    let sbatch = |part: &[&str]| {
        format!(
            "sbatch {} {}",
            quote(&format!("--array={}{at_once}", part.join(","))),
            words.join(" ")
        )
    };
    let commands: Vec<_> = list.chunks(MOST_RANGES_IN_A_LIST).map(sbatch).collect();
    Some(Rerun {
        command: go + &commands.join(" && "),
        lacks,
    })
}

/// The words after `sbatch`, without those that `options` replace. Slurm has dropped their quotes.
fn first_arguments(job: &Record, options: &mut [String]) -> Option<Vec<String>> {
    let (line, wrapped) = job
        .submit_line
        .split_once(" --wrap")
        .map_or((&*job.submit_line, None), |(line, script)| {
            (line, script.get(1..))
        });
    let is_an_array_option = |word: &str| word.starts_with("-a") || word.starts_with("--array");
    // Then sbatch's options go on after the wrapped command, and it is not known where that ends.
    if wrapped.is_some() && !line.split(' ').any(is_an_array_option) {
        return None;
    }
    let (mut words, mut kept) = (
        line.split(' ').filter(|word| !word.is_empty()),
        Vec::<String>::new(),
    );
    words.next().filter(|command| command.ends_with("sbatch"))?;
    while let Some(word) = words.next() {
        let may_be_a_value = kept
            .last()
            .is_some_and(|last| last.starts_with('-') && !last.contains('='));
        if !word.starts_with('-')
            && (!may_be_a_value
                || job.script.ends_with(word.trim_start_matches('.')) && word.contains('.'))
        {
            // The script, whose own arguments follow.
            kept.extend([word].into_iter().chain(words).map(String::from));
            break;
        }
        let long = match word.get(..2) {
            Some("-a") => "--array",
            Some("-t") => "--time",
            _ => word.split('=').next().unwrap_or_default(),
        };
        let Some(new) = options
            .iter_mut()
            .find(|option| option.split('=').next() == Some(long))
        else {
            kept.push(word.to_owned());
            continue;
        };
        let value = if word == long || word.len() == 2 {
            words.next()?
        } else {
            word
        };
        // The limit on tasks that run at once stays, and so do the nodes that were excluded before.
        match (long, value.split_once('%')) {
            ("--array", Some((_, most))) => *new += &format!("%{most}"),
            ("--exclude", _) => {
                *new += &format!(",{}", value.rsplit('=').next().unwrap_or_default())
            }
            _ => {}
        }
    }
    kept.extend(wrapped.map(|script| format!("--wrap={script}")));
    Some(kept)
}

/// So that it can be pasted into a shell, whatever the job's owner has put into it.
fn quote(word: &str) -> String {
    if word
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-_=,./%:+@".contains(&byte))
        && !word.is_empty()
    {
        return word.into();
    }
    match word
        .chars()
        .any(|c| printable(c.encode_utf8(&mut [0; 4])).len() != c.len_utf8())
    {
        true => format!("$'{}'", word.as_bytes().escape_ascii()),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
