//! The `LD_LIBRARY_PATH` that an image sets for itself.

use checks::files::{Root, optional};
use std::collections::HashMap;

const NAME: &str = "LD_LIBRARY_PATH";
const APPTAINER_DIR: &str = "/.singularity.d/env";
/// From Docker's `ENV`, from `%environment`, and from `%post`. The other files there are Apptainer's own.
const APPTAINER_FILES: [&str; 4] = [
    "10-docker.sh",
    "10-docker2singularity.sh",
    "90-environment.sh",
    "91-environment.sh",
];
/// Where enroot keeps Docker's `ENV`.
const ENROOT_FILE: &str = "/etc/environment";
const LONGEST_VALUE: usize = 16 << 10;
const MOST_VARIABLES: usize = 1024;

/// `None` for a value that only a shell could tell.
type Variables = HashMap<String, Option<String>>;

/// `Err` names the file that sets it, or may set it, in a way that only a shell could follow.
pub fn library_path(image: &Root) -> Result<Option<String>, String> {
    let files = match image.exists(APPTAINER_DIR) {
        true => APPTAINER_FILES
            .map(|name| format!("{APPTAINER_DIR}/{name}"))
            .into(),
        false => vec![ENROOT_FILE.to_owned()],
    };
    let mut variables = Variables::new();
    for file in files {
        let script = optional(image.read(&file)).map_err(|_| file.clone())?;
        follow(&script.unwrap_or_default(), &mut variables).ok_or(file)?;
    }
    let value = variables.remove(NAME).flatten().unwrap_or_default();
    let dirs: Vec<_> = value.split(':').filter(|dir| !dir.is_empty()).collect();
    Ok((!dirs.is_empty()).then(|| dirs.join(":")))
}

fn follow(script: &str, variables: &mut Variables) -> Option<()> {
    let mut may_not_run = false;
    for line in script
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
    {
        let line = line.split(" #").next().unwrap_or(line).trim_end();
        let loads = line
            .split([' ', '\t', ';'])
            .any(|word| [".", "source", "eval", "module"].contains(&word));
        let rest = line.strip_prefix("export ").unwrap_or(line).trim_start();
        match rest
            .split_once('=')
            .filter(|(name, _)| name.chars().all(is_in_name))
        {
            Some((name, text)) if variables.len() < MOST_VARIABLES => {
                let value = expand(text, variables).filter(|_| !may_not_run);
                if value.is_none() && (line.contains(NAME) || loads) {
                    return None;
                }
                variables.insert(name.into(), value);
            }
            None if line.starts_with("export ")
                && rest.split(' ').all(|word| word.chars().all(is_in_name)) => {}
            _ => {
                if line.contains(NAME) || loads {
                    return None;
                }
                may_not_run = true;
            }
        }
    }
    Some(())
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// Knows `$A`, `${A}` and `${A:-text}`, in one word.
fn expand(text: &str, variables: &Variables) -> Option<String> {
    if text.contains(|c: char| c.is_whitespace() || "`\\();&|<>~".contains(c))
        || text.contains('\'') && text.contains('$')
    {
        return None;
    }
    // Empty parts of the path are dropped anyway.
    let text = text
        .replace(['"', '\''], "")
        .replace(&format!("${{{NAME}:+:${NAME}}}"), &format!(":${NAME}"));
    let text = text.replace(&format!("${{{NAME}:+:${{{NAME}}}}}"), &format!(":${NAME}"));
    let mut pieces = text.split('$');
    let mut value = pieces.next()?.to_owned();
    for piece in pieces {
        let (reference, rest) = match piece.strip_prefix('{') {
            Some(braced) => braced.split_once('}')?,
            None => piece.split_at(piece.find(|c| !is_in_name(c)).unwrap_or(piece.len())),
        };
        let (name, default) = reference
            .split_once(":-")
            .map_or((reference, None), |(a, b)| (a, Some(b)));
        value += match variables.get(name) {
            Some(known) => known
                .as_deref()
                .map(|own| default.filter(|_| own.is_empty()).unwrap_or(own))?,
            // Runtimes do not pass in the host's library path, but they do pass in its other variables.
            None => default.or((name == NAME).then_some(""))?,
        };
        value += rest;
        if value.len() > LONGEST_VALUE {
            return None;
        }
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
