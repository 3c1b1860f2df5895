//! What `check --save` keeps of a node, and `check --root` gives back.
//!
//! The kernel's files are copied into a tree. What no copy can tell, such as the result of a system call
//! or what a user's program links, is kept as an answer. No file is copied on the way to an answer.

use super::reading::Reading;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fs, io};

const KERNEL_TREES: [&str; 3] = ["/sys", "/proc", "/dev"];

/// The answers of a saved tree, each under its question.
pub type Answers = BTreeMap<String, Value>;

/// Records what is read of a node, and replays what was recorded before.
#[derive(Debug, Default)]
pub struct Journal {
    saved: Answers,
    copy_to: Option<PathBuf>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    answers: Answers,
    is_answering: bool,
    failure: Option<String>,
}

/// What stands for a path in the copy.
pub enum Entry<'a> {
    Directory(&'a [String]),
    Text(&'a str),
    /// A plain file stands for a device node.
    Present,
    Link(&'a Path),
}

/// Every look at a path passes through here.
pub fn pass<T>(
    journal: &Option<Arc<Journal>>,
    path: &Path,
    look: impl FnOnce() -> Reading<T>,
    entry: impl FnOnce(&T) -> Entry<'_>,
) -> Reading<T> {
    let Some(journal) = recording(journal) else {
        return look();
    };
    let question = format!("error {}", path.display());
    let reading = match journal.recall(&question) {
        Some(saved_error) => Err(saved_error),
        None => look(),
    };
    match &reading {
        Ok(found) => journal.copy(path, entry(found)),
        Err(error) if error.is_absent() => {}
        Err(error) => journal.keep(&question, error),
    }
    reading
}

/// Gives the saved answer to a question, or else asks. Either way the answer is kept.
pub fn answer<T: Serialize + DeserializeOwned>(
    journal: &Option<Arc<Journal>>,
    question: impl FnOnce() -> String,
    ask: impl FnOnce() -> T,
) -> T {
    let Some(journal) = recording(journal) else {
        return ask();
    };
    let question = question();
    let answer = journal.recall(&question).unwrap_or_else(|| {
        journal.state().is_answering = true;
        let answer = ask();
        journal.state().is_answering = false;
        answer
    });
    journal.keep(&question, &answer);
    answer
}

/// The journal, unless an answer is being worked out, during which nothing is recorded.
fn recording(journal: &Option<Arc<Journal>>) -> Option<&Journal> {
    let journal = journal.as_deref()?;
    if journal.state().is_answering {
        return None;
    }
    Some(journal)
}

impl Journal {
    pub fn new(saved: Answers, copy_to: Option<PathBuf>) -> Self {
        Self {
            saved,
            copy_to,
            state: Mutex::default(),
        }
    }

    /// The answers so far, or why the copy is not whole.
    pub fn finish(&self) -> Result<Answers, String> {
        let state = std::mem::take(&mut *self.state());
        match state.failure {
            Some(failure) => Err(failure),
            None => Ok(state.answers),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn recall<T: DeserializeOwned>(&self, question: &str) -> Option<T> {
        let saved = T::deserialize(self.saved.get(question)?);
        saved
            .inspect_err(|error| log::debug!("the saved answer '{question}' is damaged: {error}"))
            .ok()
    }

    fn keep(&self, question: &str, answer: &impl Serialize) {
        match serde_json::to_value(answer) {
            Ok(value) => {
                self.state().answers.insert(question.into(), value);
            }
            Err(error) => self.state().failure = Some(format!("{question}: {error}")),
        }
    }

    fn copy(&self, path: &Path, entry: Entry<'_>) {
        let is_kernels = KERNEL_TREES.iter().any(|tree| path.starts_with(tree))
            && !path.components().any(|part| part == Component::ParentDir);
        if is_kernels
            && let Some(dir) = &self.copy_to
            && let Ok(relative) = path.strip_prefix("/")
            && let Err(error) = write(&dir.join(relative), entry, path.starts_with("/dev"))
        {
            self.state().failure = Some(format!("{}: {error}", path.display()));
        }
    }
}

fn write(copy: &Path, entry: Entry<'_>, is_in_dev: bool) -> io::Result<()> {
    fs::create_dir_all(copy.parent().unwrap_or(copy))?;
    let is_there = copy.symlink_metadata().is_ok();
    match entry {
        Entry::Directory(names) => {
            fs::create_dir_all(copy)?;
            // What matters in /dev is looked at by its name, and the rest may be a user's.
            if is_in_dev {
                return Ok(());
            }
            for name in names {
                let path = copy.join(name);
                if !path.exists() {
                    fs::create_dir(path)?;
                }
            }
            Ok(())
        }
        Entry::Text(text) => fs::write(copy, text),
        Entry::Present | Entry::Link(_) if is_there => Ok(()),
        Entry::Present => fs::write(copy, ""),
        // Only the name is ever used, and a link that leads nowhere is safe to mail and to unpack.
        Entry::Link(target) => {
            std::os::unix::fs::symlink(target.file_name().unwrap_or("none".as_ref()), copy)
        }
    }
}
