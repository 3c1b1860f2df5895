//! Looks for a `ulimit -v` that the job's own script has set.
//!
//! It is no fault in itself, and is named only after an allocation has failed.

use protocol::finding::text::excerpt;

const COMMAND_SEPARATORS: [char; 7] = [';', '&', '|', '(', ')', '\'', '"'];

/// Returns the last command that gives the address space or the data segment a finite size.
pub fn ulimit_in(script: &str) -> Option<String> {
    let code = script
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'));
    let mut found = None;
    for command in code.flat_map(|line| line.split(COMMAND_SEPARATORS)) {
        let Some(start) = command.find("ulimit ") else {
            continue;
        };
        let words: Vec<&str> = command[start..].split_whitespace().collect();
        match last_memory_limit(&words) {
            Some("unlimited" | "hard") => found = None,
            Some(_) => found = Some(excerpt(&words.join(" "))),
            None => {}
        }
    }
    found
}

/// Returns the value of the last `-v` or `-d` among the words of a `ulimit` command.
fn last_memory_limit<'a>(words: &[&'a str]) -> Option<&'a str> {
    for pair in words.windows(2).rev() {
        if let [option, value] = pair
            && option.starts_with('-')
            && option.ends_with(['v', 'd'])
        {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_finite_limit_on_memory_that_still_holds_is_named() {
        assert_eq!(
            ulimit_in("cd x; ulimit -Sv 4000 && ./a").as_deref(),
            Some("ulimit -Sv 4000")
        );
        for script in [
            "ulimit -s 8192",
            "ulimit -v",
            "# ulimit -v 9",
            "ulimit -v 9\nulimit -v unlimited",
        ] {
            assert_eq!(ulimit_in(script), None, "{script}");
        }
    }
}
