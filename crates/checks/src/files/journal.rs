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

pub type Answers = BTreeMap<String, Value>;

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
    let Some(journal) = journal
        .as_deref()
        .filter(|journal| !journal.state().is_answering)
    else {
        return look();
    };
    let question = format!("error {}", path.display());
    let reading = journal.recall(&question).map_or_else(look, Err);
    match &reading {
        Ok(found) => journal.copy(path, entry(found)),
        Err(error) if error.is_absent() => {}
        Err(error) => journal.keep(&question, error),
    }
    reading
}

pub fn answer<T: Serialize + DeserializeOwned>(
    journal: &Option<Arc<Journal>>,
    question: impl FnOnce() -> String,
    ask: impl FnOnce() -> T,
) -> T {
    let Some(journal) = journal
        .as_deref()
        .filter(|journal| !journal.state().is_answering)
    else {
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
        state.failure.map_or(Ok(state.answers), Err)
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
            Ok(value) => _ = self.state().answers.insert(question.into(), value),
            Err(error) => self.state().failure = Some(format!("{question}: {error}")),
        }
    }

    fn copy(&self, path: &Path, entry: Entry<'_>) {
        let is_kernels = KERNEL_TREES.iter().any(|tree| path.starts_with(tree))
            && !path.components().any(|part| part == Component::ParentDir);
        if let (Some(dir), Ok(relative), true) = (&self.copy_to, path.strip_prefix("/"), is_kernels)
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
            let new = names
                .iter()
                .map(|name| copy.join(name))
                .filter(|path| !is_in_dev && !path.exists());
            new.into_iter().try_for_each(fs::create_dir)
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
