//! Node names in Slurm's short form: `gpu[01-16,19]`.

use crate::finding::text::ranges;
use std::collections::BTreeMap;

const MOST_NAMES: usize = 1 << 16;
const LONGEST_NAME: usize = 255;

pub fn compress<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    // By prefix and number of digits, since `n9` and `n09` are different nodes.
    let mut groups = BTreeMap::<&str, BTreeMap<usize, Vec<u64>>>::new();
    for name in names {
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        match name[prefix.len()..].parse() {
            Ok(number) => groups
                .entry(prefix)
                .or_default()
                .entry(name.len() - prefix.len())
                .or_default()
                .push(number),
            Err(_) => drop(groups.entry(name).or_default().entry(0).or_default()),
        }
    }
    let mut lists = Vec::new();
    for (prefix, mut by_width) in groups {
        lists.extend(by_width.remove(&0).map(|_| prefix.to_owned()));
        let mut runs: Vec<(usize, Vec<u64>)> = Vec::new();
        for (width, mut numbers) in by_width {
            numbers.sort_unstable();
            numbers.dedup();
            let is_padded = numbers[0].to_string().len() < width;
            match runs.last_mut() {
                Some((_, shorter)) if !is_padded => shorter.extend(numbers),
                _ => runs.push((width, numbers)),
            }
        }
        let inside = runs
            .iter()
            .map(|(width, numbers)| ranges(numbers, *width))
            .collect::<Vec<_>>()
            .join(",");
        match &*inside {
            "" => {}
            several if several.contains([',', '-']) => lists.push(format!("{prefix}[{several}]")),
            one => lists.push(format!("{prefix}{one}")),
        }
    }
    lists.join(",")
}

/// The names in a list such as `r[1-2]n[01-04],login`. `None` if it is malformed, or far too long.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let (mut names, mut stems, mut rest) = (Vec::new(), vec![String::new()], list.trim());
    loop {
        let (plain, after) = rest.split_at(rest.find([',', '[']).unwrap_or(rest.len()));
        stems.iter_mut().for_each(|stem| stem.push_str(plain));
        if let Some(bracketed) = after.strip_prefix('[') {
            let (inside, after) = bracketed.split_once(']')?;
            let numbers = numbers_in(inside, MOST_NAMES.saturating_sub(names.len()) / stems.len())?;
            let joined = stems
                .iter()
                .flat_map(|stem| numbers.iter().map(move |end| format!("{stem}{end}")));
            (stems, rest) = (joined.collect(), after);
        } else {
            names.extend(stems.into_iter().filter(|name| !name.is_empty()));
            let Some(after) = after.strip_prefix(',') else {
                return Some(names);
            };
            (stems, rest) = (vec![String::new()], after);
        }
        if stems[0].len() + rest.find([',', '[']).unwrap_or(rest.len()) > LONGEST_NAME {
            return None;
        }
    }
}

/// Of `01-03,19`, with their zeros.
fn numbers_in(ranges: &str, most: usize) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, from, to) = (
            first.len().min(16),
            first.parse::<usize>().ok()?,
            last.parse::<usize>().ok()?,
        );
        if to.checked_sub(from)? >= most.checked_sub(numbers.len())? {
            return None;
        }
        numbers.extend((from..=to).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_are_compressed_as_slurm_does() {
        for (names, list) in [
            ("gpu03 gpu01 gpu02 gpu19 gpu02", "gpu[01-03,19]"),
            ("n9 n10 n11", "n[9-11]"),
            ("n9 n09", "n[9,09]"),
            ("login n1", "login,n1"),
            ("r1n1 r1n2 r2n1", "r1n[1-2],r2n1"),
        ] {
            assert_eq!(super::compress(names.split(' ')), list);
            assert_eq!(
                super::compress(super::expand(list).unwrap().iter().map(String::as_str)),
                list
            );
        }
    }

    #[test]
    fn a_list_may_have_several_brackets_and_a_wrong_one_is_refused() {
        assert_eq!(
            super::expand("r[1-2]n[09-10]x").unwrap(),
            ["r1n09x", "r1n10x", "r2n09x", "r2n10x"]
        );
        for wrong in [
            "n[1",
            "n[2-1]",
            "n[]",
            "n[1-99999999999]",
            "a[1-999]b[1-999]",
        ] {
            assert_eq!(super::expand(wrong), None, "{wrong}");
        }
    }
}
