//! The `LD_LIBRARY_PATH` that an image sets for itself.

use checks::files::{Root, optional};
use std::collections::HashMap;

const NAME: &str = "LD_LIBRARY_PATH";
const APPTAINER_DIR: &str = "/.singularity.d/env";
/// These come from Docker's `ENV`, from `%environment`, and from `%post`. The other files there are Apptainer's own.
const APPTAINER_FILES: [&str; 4] = [
    "10-docker.sh",
    "10-docker2singularity.sh",
    "90-environment.sh",
    "91-environment.sh",
];
/// enroot keeps Docker's `ENV` in this file.
const ENROOT_FILE: &str = "/etc/environment";
const LONGEST_VALUE: usize = 16 << 10;
const MOST_VARIABLES: usize = 1024;

/// A value is `None` if only a shell could tell it.
type Variables = HashMap<String, Option<String>>;

/// `Err` names the file that sets it, or may set it, in a way that only a shell could follow.
pub fn library_path(image: &Root) -> Result<Option<String>, String> {
    let files = if image.exists(APPTAINER_DIR) {
        Vec::from(APPTAINER_FILES.map(|name| format!("{APPTAINER_DIR}/{name}")))
    } else {
        vec![ENROOT_FILE.to_owned()]
    };
    let mut variables = Variables::new();
    for file in files {
        let script = optional(image.read(&file)).map_err(|_| file.clone())?;
        follow(&script.unwrap_or_default(), &mut variables).ok_or(file)?;
    }
    let value = variables.remove(NAME).flatten().unwrap_or_default();
    let dirs: Vec<_> = value.split(':').filter(|dir| !dir.is_empty()).collect();
    if dirs.is_empty() {
        return Ok(None);
    }
    Ok(Some(dirs.join(":")))
}

/// What a line of a script does, as far as we can tell without a shell.
enum Statement<'a> {
    Assignment {
        name: &'a str,
        text: &'a str,
    },
    /// The line exports variables, and changes none.
    Export,
    Other,
}

fn statement(line: &str) -> Statement<'_> {
    let rest = line.strip_prefix("export ").unwrap_or(line).trim_start();
    if let Some((name, text)) = rest.split_once('=')
        && is_name(name)
    {
        return Statement::Assignment { name, text };
    }
    if line.starts_with("export ") && rest.split(' ').all(is_name) {
        return Statement::Export;
    }
    Statement::Other
}

/// Applies the script's assignments. Returns `None` if a line that we cannot follow may change the library path.
fn follow(script: &str, variables: &mut Variables) -> Option<()> {
    // After a line that we do not understand, such as an `if`, the next ones may not run.
    let mut may_not_run = false;
    for line in script.lines().map(str::trim) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let line = line.split(" #").next().unwrap_or(line).trim_end();
        match statement(line) {
            Statement::Export => {}
            Statement::Assignment { name, text } if variables.len() < MOST_VARIABLES => {
                let value = if may_not_run {
                    None
                } else {
                    expand(text, variables)
                };
                if value.is_none() && may_change_library_path(line) {
                    return None;
                }
                variables.insert(name.into(), value);
            }
            Statement::Assignment { .. } | Statement::Other => {
                if may_change_library_path(line) {
                    return None;
                }
                may_not_run = true;
            }
        }
    }
    Some(())
}

fn may_change_library_path(line: &str) -> bool {
    let runs_other_code = line
        .split([' ', '\t', ';'])
        .any(|word| [".", "source", "eval", "module"].contains(&word));
    line.contains(NAME) || runs_other_code
}

fn is_name(word: &str) -> bool {
    word.chars().all(is_in_name)
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// Expands `$A`, `${A}` and `${A:-text}`, in one word.
fn expand(text: &str, variables: &Variables) -> Option<String> {
    let has_shell_syntax = text.contains(|c: char| c.is_whitespace() || "`\\();&|<>~".contains(c));
    let may_quote_a_dollar = text.contains('\'') && text.contains('$');
    if has_shell_syntax || may_quote_a_dollar {
        return None;
    }
    // These idioms only avoid an empty part of the path, and such parts are dropped anyway.
    let text = text
        .replace(['"', '\''], "")
        .replace("${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}", ":$LD_LIBRARY_PATH")
        .replace(
            "${LD_LIBRARY_PATH:+:${LD_LIBRARY_PATH}}",
            ":$LD_LIBRARY_PATH",
        );
    let mut pieces = text.split('$');
    let mut value = pieces.next()?.to_owned();
    for piece in pieces {
        let (reference, rest) = match piece.strip_prefix('{') {
            Some(braced) => braced.split_once('}')?,
            None => piece.split_at(piece.find(|c| !is_in_name(c)).unwrap_or(piece.len())),
        };
        value += look_up(reference, variables)?;
        value += rest;
        if value.len() > LONGEST_VALUE {
            return None;
        }
    }
    Some(value)
}

/// Returns the value of `A` or `A:-text`, if it can be known.
fn look_up<'a>(reference: &'a str, variables: &'a Variables) -> Option<&'a str> {
    let (name, default) = match reference.split_once(":-") {
        Some((name, default)) => (name, Some(default)),
        None => (reference, None),
    };
    let value = match variables.get(name) {
        Some(value) => value.as_deref()?,
        // Runtimes do not pass in the host's library path, but they do pass in its other variables.
        None if name == NAME => "",
        None => return default,
    };
    if value.is_empty() {
        return Some(default.unwrap_or(""));
    }
    Some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path_after(script: &str) -> Option<String> {
        let mut variables = Variables::new();
        follow(script, &mut variables)?;
        variables.remove(NAME)?
    }

    #[test]
    fn the_usual_ways_to_prepend_are_followed_and_a_source_is_not() {
        for rest in [
            ":$LD_LIBRARY_PATH # ours",
            "${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}",
        ] {
            let script = format!("export LD_LIBRARY_PATH=/a\nexport LD_LIBRARY_PATH=/b{rest}");
            assert_eq!(path_after(&script).as_deref(), Some("/b:/a"));
        }
        assert_eq!(
            path_after("LD_LIBRARY_PATH=/a\nexport X=1; . /opt/env.sh"),
            None
        );
    }
}
