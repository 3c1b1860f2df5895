//! Takes apart the command line that has submitted an array. Slurm has dropped its quotes.

use crate::record::Record;
use protocol::memory::Per;

/// An option such as `-t` has this length.
const SHORT_OPTION_LENGTH: usize = 2;

/// These options, and a new `--array`, take the place of the old ones with the same names.
pub struct NewOptions {
    /// Each word is as in `--time=10`.
    pub words: Vec<String>,
    /// The list of tasks is to end with this, as in `%50`. It is empty if any number may run at once.
    pub most_at_once: String,
}

impl NewOptions {
    pub fn new(words: Vec<String>) -> Self {
        Self {
            words,
            most_at_once: String::new(),
        }
    }

    fn replaces(&self, name: &str) -> bool {
        // sbatch rejects a line that has two of its options for memory.
        let is_for_memory = |name: &str| Per::ALL.iter().any(|per| per.option() == name);
        let mut new_names = self.words.iter().map(|word| before_value(word));
        name == "--array"
            || new_names.any(|new| new == name || is_for_memory(new) && is_for_memory(name))
    }

    /// The limit on tasks that run at once stays, and so do the nodes that were excluded before.
    fn inherit(&mut self, name: &str, old_value: &str) {
        if name == "--array"
            && let Some((_, most)) = old_value.split_once('%')
        {
            self.most_at_once += &format!("%{most}");
        }
        if name == "--exclude"
            && let Some(exclude) = self
                .words
                .iter_mut()
                .find(|word| before_value(word) == name)
        {
            let old_nodes = old_value.rsplit('=').next().unwrap_or_default();
            *exclude += &format!(",{old_nodes}");
        }
    }
}

/// Returns the words after `sbatch`, without those that `new` replaces. `new` gets what it inherits from those.
/// Returns `None` if the line cannot be understood.
pub fn other_arguments(job: &Record, new: &mut NewOptions) -> Option<Vec<String>> {
    let (line, wrapped) = match job.submit_line.split_once(" --wrap") {
        // A space or `=` stands between the option and its command.
        Some((line, rest)) => (line, rest.get(1..)),
        None => (job.submit_line.as_str(), None),
    };
    // Then sbatch's options go on after the wrapped command, and it is not known where that ends.
    if wrapped.is_some() && !line.split(' ').any(is_an_array_option) {
        return None;
    }
    let mut words = line.split(' ').filter(|word| !word.is_empty());
    if !words.next()?.ends_with("sbatch") {
        return None;
    }
    let mut kept: Vec<String> = Vec::new();
    while let Some(word) = words.next() {
        if is_the_script(word, kept.last(), job) {
            // The script's own arguments follow it.
            kept.push(word.into());
            kept.extend(words.map(String::from));
            break;
        }
        let name = long_name(word);
        if !new.replaces(name) {
            kept.push(word.into());
            continue;
        }
        let value_follows = word == name || word.len() == SHORT_OPTION_LENGTH;
        let value = if value_follows { words.next()? } else { word };
        new.inherit(name, value);
    }
    if let Some(command) = wrapped {
        kept.push(format!("--wrap={command}"));
    }
    Some(kept)
}

fn is_an_array_option(word: &str) -> bool {
    word.starts_with("-a") || word.starts_with("--array")
}

fn is_the_script(word: &str, previous: Option<&String>, job: &Record) -> bool {
    if word.starts_with('-') {
        return false;
    }
    let may_be_a_value =
        previous.is_some_and(|option| option.starts_with('-') && !option.contains('='));
    if !may_be_a_value {
        return true;
    }
    word.contains('.') && job.script.ends_with(word.trim_start_matches('.'))
}

fn long_name(word: &str) -> &str {
    match word.get(..SHORT_OPTION_LENGTH) {
        Some("-a") => "--array",
        Some("-t") => "--time",
        _ => before_value(word),
    }
}

fn before_value(option: &str) -> &str {
    option.split('=').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_size_replaces_the_old_one_in_any_of_its_forms() {
        let new = NewOptions::new(vec!["--mem=200M".into()]);
        assert!(new.replaces("--mem-per-cpu") && new.replaces("--mem"));
        assert!(!new.replaces("--mem-bind"));
    }
}
