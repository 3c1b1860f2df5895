//! Takes apart the command line that has submitted an array.
//!
//! Slurm has dropped its quotes, so `-J "my job"` and `-J my job` look the same. A line is used only if
//! it can be read in one way.

use crate::record::Record;
use checks::workload::sbatch::value_of;
use protocol::memory::Per;

/// These are the short options that may be replaced, or whose value may have spaces.
const SHORT_FORMS: [(&str, &str); 9] = [
    ("-a", "--array"),
    ("-t", "--time"),
    ("-x", "--exclude"),
    ("-J", "--job-name"),
    ("-o", "--output"),
    ("-e", "--error"),
    ("-i", "--input"),
    ("-D", "--chdir"),
    ("-C", "--constraint"),
];
/// The value of one of these may go on in words that look like options.
const FREE_TEXTS: [&str; 7] = [
    "--job-name",
    "--comment",
    "--export",
    "--extra",
    "--bb",
    "--wckey",
    "--input",
];

/// These take no value, so another short option may follow them in the same word.
const SHORT_FLAGS: [&str; 7] = ["-H", "-Q", "-O", "-s", "-v", "-W", "-k"];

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
        let is_for_memory = |name: &str| Per::from_option(name).is_some();
        let mut new_names = self.words.iter().map(|word| before_value(word));
        name == "--array"
            || new_names.any(|new| new == name || is_for_memory(new) && is_for_memory(name))
    }

    /// The limit on tasks that run at once stays, and so do the nodes that were excluded before.
    pub fn inherit_from(&mut self, job: &Record) {
        let old = job.sbatch_options();
        if let Some((_, most)) =
            value_of(&old, "--array", Some("-a")).and_then(|list| list.split_once('%'))
        {
            self.most_at_once = format!("%{most}");
        }
        let exclude = self
            .words
            .iter_mut()
            .find(|word| before_value(word) == "--exclude");
        if let (Some(exclude), Some(old_nodes)) = (exclude, value_of(&old, "--exclude", Some("-x")))
        {
            *exclude += &format!(",{old_nodes}");
        }
    }
}

/// One of sbatch's options, with its value if that is a word of its own.
struct TypedOption<'a> {
    name: &'a str,
    words: &'a [&'a str],
}

/// Returns the words after `sbatch`, without those that `new` replaces. Returns `None` if they are in any doubt.
pub fn other_arguments(job: &Record, new: &NewOptions) -> Option<Vec<String>> {
    let words: Vec<&str> = job.submit_line.split(' ').collect();
    let (program, arguments) = words.split_first()?;
    if !program.ends_with("sbatch") {
        return None;
    }
    let end_of_options = arguments
        .iter()
        .position(|word| job.is_its_script(word) || before_value(word) == "--wrap")?;
    let (options, work) = arguments.split_at(end_of_options);
    let options = typed_options(options)?;
    let has_its_array = options.iter().any(|option| option.name == "--array");
    // The script may limit how many tasks run at once, and a new --array would lose that.
    if !has_its_array && job.script_text.is_none() {
        return None;
    }

    let mut kept = Vec::new();
    for (place, option) in options.iter().enumerate() {
        let is_last = place + 1 == options.len();
        // With --chdir, the directory from which a relative script was submitted is not known.
        if option.name == "--chdir" || !(is_last || ends_where_it_seems_to(option, job)) {
            return None;
        }
        if !new.replaces(option.name) {
            kept.extend(option.words.iter().map(|word| word.to_string()));
        }
    }
    kept.extend(script_and_arguments(work)?);
    Some(kept)
}

/// Returns `None` if a word is neither an option nor the one value of an option.
fn typed_options<'a>(mut words: &'a [&'a str]) -> Option<Vec<TypedOption<'a>>> {
    let mut options = Vec::new();
    while let [first, rest @ ..] = words {
        if !first.starts_with('-') || words.contains(&"") || may_hide_an_option(first) {
            return None;
        }
        let has_its_value = first.contains('=') || (!first.starts_with("--") && first.len() > 2);
        let value_follows =
            !has_its_value && rest.first().is_some_and(|next| !next.starts_with('-'));
        let (own, others) = words.split_at(if value_follows { 2 } else { 1 });
        options.push(TypedOption {
            name: long_name(first),
            words: own,
        });
        words = others;
    }
    Some(options)
}

/// sbatch takes `--arr` for `--array`, and `-Ha1` for `-H -a1`.
fn may_hide_an_option(word: &str) -> bool {
    if !word.starts_with("--") {
        return SHORT_FLAGS
            .iter()
            .any(|flag| word.starts_with(flag) && word != *flag);
    }
    let name = before_value(word);
    let mut that_matter: Vec<&str> = SHORT_FORMS.iter().map(|(_, long)| *long).collect();
    that_matter.extend(FREE_TEXTS);
    that_matter.extend(Per::ALL.map(Per::option));
    that_matter.extend(["--wrap", "--oom-requeue"]);
    !that_matter.contains(&name) && that_matter.iter().any(|whole| whole.starts_with(name))
}

impl TypedOption<'_> {
    fn value(&self) -> &str {
        match self.words {
            [_, value] => value,
            [long] if long.starts_with("--") => long.split_once('=').unwrap_or_default().1,
            [short] => short.get(2..).unwrap_or_default(),
            _ => "",
        }
    }
}

fn ends_where_it_seems_to(option: &TypedOption, job: &Record) -> bool {
    let value = option.value();
    match option.name {
        "--job-name" => value == job.name,
        "--output" => job.output.stdout.ends_with(value),
        "--error" => job.output.stderr.ends_with(value),
        "--export" => ["ALL", "NONE", "NIL"].contains(&value),
        name => !FREE_TEXTS.contains(&name),
    }
}

fn script_and_arguments(words: &[&str]) -> Option<Vec<String>> {
    let line = words.join(" ");
    if let Some(rest) = line.strip_prefix("--wrap") {
        // Options of sbatch may follow the wrapped command, and then it is not known where that ends.
        if rest.contains(" -") {
            return None;
        }
        return Some(vec![format!("--wrap={}", rest.get(1..)?)]);
    }
    // Two arguments of the script may have been one with a space in it.
    if words.len() > 2 || words.contains(&"") {
        return None;
    }
    Some(words.iter().map(|word| word.to_string()).collect())
}

fn long_name(word: &str) -> &str {
    let short = SHORT_FORMS
        .iter()
        .find(|(short, _)| word.starts_with(short));
    short.map_or(before_value(word), |(_, long)| long)
}

fn before_value(option: &str) -> &str {
    option.split('=').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn again(line: &str, name: &str) -> Option<String> {
        let job = Record {
            submit_line: format!("sbatch {line}"),
            script: "/w/t.sh".into(),
            work_dir: "/w".into(),
            name: name.into(),
            ..Record::default()
        };
        let new = NewOptions::new(vec!["--mem=200M".into()]);
        other_arguments(&job, &new).map(|words| words.join("|"))
    }

    #[test]
    fn a_line_that_can_be_read_in_one_way_keeps_all_but_what_is_replaced() {
        for (line, kept) in [
            (
                "-a 1-9 --mem-per-cpu 1G --mem-bind=local ./t.sh",
                "--mem-bind=local|./t.sh",
            ),
            ("-J fit -a1-9 --requeue t.sh A", "-J|fit|--requeue|t.sh|A"),
            ("--array=1-9 --export=A=1 /w/t.sh", "--export=A=1|/w/t.sh"),
            ("-a 1-9 --wrap echo  a b", "--wrap=echo  a b"),
        ] {
            assert_eq!(again(line, "fit").as_deref(), Some(kept), "{line}");
        }
    }

    #[test]
    fn a_line_that_may_have_had_quotes_is_not_used() {
        for (line, name) in [
            ("-a 1-9 -J my job t.sh", "my job"),
            ("-J a -b -a 1-9 t.sh", "a -b"),
            ("-a 1-9 t.sh sample A", "t.sh"),
            ("-a 1-9 t.sh ", "t.sh"),
            ("-a 1-9 --wrap ./run -t 8", "wrap"),
            ("-a 1-9 --export=FLAGS=-x -v t.sh", "t.sh"),
            ("--arr=1-9 -a 1 t.sh", "t.sh"),
            ("-a 1 -Ha1-9 t.sh", "t.sh"),
            ("-a 1-9 -o a -b.out t.sh", "t.sh"),
            ("-a 1-9 --export=A=--keep=ALL -v t.sh", "t.sh"),
            ("-a 1-9 -D /w t.sh", "t.sh"),
            ("-a 1-9 other.sh", "t.sh"),
            ("-a 1-9", "sbatch"),
            ("t.sh", "t.sh"),
        ] {
            assert_eq!(again(line, name), None, "{line}");
        }
    }
}
