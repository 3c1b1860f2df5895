//! An interpreter's name says nothing of what it runs, so a report shows its arguments too.

const NAMES: [&str; 8] = [
    "python", "java", "R", "perl", "ruby", "node", "julia", "MATLAB",
];

pub fn is_an_interpreter(name: &str) -> bool {
    let without_version = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    NAMES.contains(&without_version)
}
