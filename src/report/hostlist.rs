//! Node names in Slurm's short form: `gpu[01-16,19]`.

use crate::finding::text::ranges;
use std::collections::BTreeMap;

pub fn compress<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    // By prefix and number of digits, since `n9` and `n09` are different nodes.
    let mut groups = BTreeMap::<&str, BTreeMap<usize, Vec<u64>>>::new();
    for name in names {
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        match name[prefix.len()..].parse() {
            Ok(number) => {
                groups.entry(prefix).or_default().entry(name.len() - prefix.len()).or_default().push(number)
            }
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
        let inside =
            runs.iter().map(|(width, numbers)| ranges(numbers, *width)).collect::<Vec<_>>().join(",");
        match &*inside {
            "" => {}
            several if several.contains([',', '-']) => lists.push(format!("{prefix}[{several}]")),
            one => lists.push(format!("{prefix}{one}")),
        }
    }
    lists.join(",")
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
        }
    }
}
