//! Whole outputs in every mode, so that no verdict changes unseen. `INSTA_UPDATE=always` records them anew.

use crate::run::Run;
use crate::scenarios::{Launch, SCENARIOS};
use std::fmt::Write;

/// The first launch's report is recorded whole. Later ones count the harmless lines that they repeat from it.
fn without_repeats(report: &str, first: &str) -> String {
    let is_repeat = |line: &&str| {
        ["preflight: OK ", "preflight: SKIP "]
            .iter()
            .any(|level| line.starts_with(level))
            && first.lines().any(|other| other == *line)
    };
    let (repeats, rest): (Vec<_>, Vec<_>) = report.lines().partition(is_repeat);
    let rest: String = rest.iter().map(|line| format!("{line}\n")).collect();
    if repeats.is_empty() {
        rest
    } else {
        format!("{rest}({} lines as in the first report)\n", repeats.len())
    }
}

#[test]
fn every_node_is_judged_as_recorded() {
    let mut first = String::new();
    for scenario in SCENARIOS {
        let (tree, mut text) = (scenario.tree(), String::new());
        for launch @ Launch(nodes, variables, arguments) in scenario.launches {
            writeln!(
                text,
                "$ {}",
                format!("{variables} check --nodes {nodes} {arguments}").trim()
            )
            .unwrap();
            let mut previous: Option<Run> = None;
            for mode in ["warn", "strict", "report"] {
                let run = launch.check(&tree, &format!("--mode {mode}"));
                write!(text, "[{mode}: exit {}]", run.code).unwrap();
                text += &match previous {
                    Some(previous) if previous.text == run.text && !run.text.is_empty() => {
                        " the same\n".into()
                    }
                    _ => format!("\n{}", without_repeats(&run.text, &first)),
                };
                if mode == "report" && first.is_empty() {
                    first = run.text.clone();
                }
                previous = Some(run);
            }
            text.push('\n');
        }
        let run = tree.check("", "--node");
        write!(text, "$ check --node\n[exit {}]\n{}", run.code, run.text).unwrap();
        insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_snapshot!(scenario.name, text.replace(tree.root(), "TREE"));
        });
    }
}
