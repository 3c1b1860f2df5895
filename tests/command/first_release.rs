//! Sites keep logs and scripts from the first release, and both must go on working.

use crate::tree::{Tree, preflight};
use serde_json::Value;

/// Keys may be added.
fn assert_keeps(now: &Value, then: &Value, path: &str) {
    match then.as_object() {
        Some(then) => then
            .iter()
            .for_each(|(key, then)| assert_keeps(&now[key], then, &format!("{path}/{key}"))),
        None => assert_eq!(now, then, "at {path}"),
    }
}

#[test]
fn its_log_gives_the_same_totals() {
    let tree = Tree::empty();
    tree.file("log", include_str!("samples/first-release.log"));
    let now = preflight(&format!("log --format json {}/log", tree.root()))
        .succeeds()
        .json();
    assert_keeps(
        &now,
        &serde_json::from_str(include_str!("samples/log.json")).unwrap(),
        "",
    );
}

#[test]
fn its_ids_and_flags_are_still_accepted() {
    let tree = Tree::node();
    for line in include_str!("samples/first-release.names").lines() {
        match line.split_once(' ').unwrap() {
            ("explain", id) => {
                preflight(line).succeeds().says(id);
                tree.check("", &format!("--skip {id}")).succeeds();
            }
            // A known flag gives the help, or asks for its value. Either way nothing runs.
            _ => {
                let run = preflight(&format!("{line} --help"));
                run.expect(
                    run.code == 0 || run.text.contains("a value is required"),
                    "a known flag",
                );
            }
        }
    }
    preflight("check --no-such-flag --help")
        .exits(2)
        .never_says("a value is required");
}
