//! Node names in Slurm's short form: `gpu[01-16,19]`.

use crate::finding::text::ranges;
use std::collections::BTreeMap;

const MOST_NAMES: usize = 1 << 16;
const LONGEST_NAME: usize = 255;
const MOST_PADDED_DIGITS: usize = 16;

/// The numbers that follow one prefix, by their count of digits, since `n9` and `n09` are different nodes.
type ByWidth = BTreeMap<usize, Vec<u64>>;
/// A name that does not end in a number has this width.
const NO_NUMBER: usize = 0;

/// Numbers that are all printed with at least `width` digits.
struct Padded {
    width: usize,
    numbers: Vec<u64>,
}

/// Returns the short form of `names`, in order and without repeats.
pub fn compress<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut by_prefix = BTreeMap::new();
    for name in names {
        add_name(&mut by_prefix, name);
    }
    let mut lists = Vec::new();
    for (prefix, mut by_width) in by_prefix {
        if by_width.remove(&NO_NUMBER).is_some() {
            lists.push(prefix.to_owned());
        }
        let numbers = compress_numbers(by_width);
        if numbers.contains([',', '-']) {
            lists.push(format!("{prefix}[{numbers}]"));
        } else if !numbers.is_empty() {
            lists.push(format!("{prefix}{numbers}"));
        }
    }
    lists.join(",")
}

fn add_name<'a>(by_prefix: &mut BTreeMap<&'a str, ByWidth>, name: &'a str) {
    let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let digits = &name[prefix.len()..];
    let Ok(number) = digits.parse() else {
        let by_width = by_prefix.entry(name).or_default();
        by_width.entry(NO_NUMBER).or_default();
        return;
    };
    let by_width = by_prefix.entry(prefix).or_default();
    by_width.entry(digits.len()).or_default().push(number);
}

/// Returns what stands between the brackets, as in `01-16,19`.
fn compress_numbers(by_width: ByWidth) -> String {
    let mut groups: Vec<Padded> = Vec::new();
    for (width, mut numbers) in by_width {
        numbers.sort_unstable();
        numbers.dedup();
        let has_leading_zeros = numbers[0].to_string().len() < width;
        // Longer numbers without zeros in front continue the shorter ones, as in `9-11`.
        if !has_leading_zeros && let Some(shorter) = groups.last_mut() {
            shorter.numbers.extend(numbers);
        } else {
            groups.push(Padded { width, numbers });
        }
    }
    let texts: Vec<String> = groups
        .iter()
        .map(|group| ranges(&group.numbers, group.width))
        .collect();
    texts.join(",")
}

/// Returns the names in a list such as `r[1-2]n[01-04],login`, or `None` if it is malformed or far too long.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let mut names = Vec::new();
    // The stems are the names of the present item of the list, as far as that has been read.
    let mut stems = vec![String::new()];
    let mut rest = list.trim();
    loop {
        let (plain, after) = rest.split_at(length_of_plain_text(rest));
        if stems[0].len() + plain.len() > LONGEST_NAME {
            return None;
        }
        for stem in &mut stems {
            stem.push_str(plain);
        }
        if let Some(bracketed) = after.strip_prefix('[') {
            let (inside, after) = bracketed.split_once(']')?;
            let room = MOST_NAMES.saturating_sub(names.len()) / stems.len();
            stems = with_each_ending(&stems, &numbers_in(inside, room)?);
            rest = after;
        } else {
            names.extend(stems.into_iter().filter(|name| !name.is_empty()));
            let Some(after) = after.strip_prefix(',') else {
                return Some(names);
            };
            stems = vec![String::new()];
            rest = after;
        }
    }
}

/// Plain text ends at the next comma or bracket.
fn length_of_plain_text(text: &str) -> usize {
    text.find([',', '[']).unwrap_or(text.len())
}

fn with_each_ending(stems: &[String], endings: &[String]) -> Vec<String> {
    let mut joined = Vec::new();
    for stem in stems {
        for ending in endings {
            joined.push(format!("{stem}{ending}"));
        }
    }
    joined
}

/// Returns the numbers of `01-03,19` with their zeros, unless there are more than `most`.
fn numbers_in(ranges: &str, most: usize) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = first.len().min(MOST_PADDED_DIGITS);
        let from: usize = first.parse().ok()?;
        let to: usize = last.parse().ok()?;
        let room = most.checked_sub(numbers.len())?;
        if to.checked_sub(from)? >= room {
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

    #[test]
    fn a_long_name_is_refused_before_it_is_copied() {
        let prefix = "n".repeat(super::LONGEST_NAME + 1);
        assert_eq!(super::expand(&prefix), None);
        assert_eq!(super::expand(&format!("{prefix}[1-2]")), None);
    }
}
