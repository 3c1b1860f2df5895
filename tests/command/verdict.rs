//! Assertions on the findings in `--format json`, which do not depend on their wording.

use crate::run::Run;
use crate::tree::Tree;
use serde_json::Value;

impl Tree {
    /// For a step on two nodes.
    pub fn judge(&self, variables: &str, arguments: &str) -> Run {
        self.judge_on(2, variables, arguments)
    }

    pub fn judge_on(&self, nodes: u32, variables: &str, arguments: &str) -> Run {
        self.check_on(
            nodes,
            &format!("PATH=/usr/bin {variables}"),
            &format!("--format json {arguments}"),
        )
    }
}

/// `FAIL memlock-low owner=job`.
fn headline(finding: &Value) -> String {
    let [level, id, owner] = ["level", "id", "owner"].map(|key| finding[key].as_str().unwrap());
    format!("{} {id} owner={owner}", level.to_uppercase())
}

impl Run {
    /// Every FAIL, WARN and UNKNOWN.
    #[track_caller]
    pub fn problems(&self) -> Vec<Value> {
        let mut findings = self.json()["findings"].as_array().unwrap().clone();
        findings.retain(|finding| finding["level"] != "ok" && finding["level"] != "skip");
        findings
    }

    /// Whether a problem's headline starts with one of `starts`, which `|` separates.
    #[track_caller]
    pub fn has(&self, starts: &str) -> bool {
        self.problems()
            .iter()
            .map(headline)
            .any(|line| starts.split('|').any(|start| line.starts_with(start)))
    }

    #[track_caller]
    pub fn finds(&self, starts: &str) -> &Self {
        self.expect(self.has(starts), starts)
    }

    #[track_caller]
    pub fn never_finds(&self, starts: &str) -> &Self {
        self.expect(!self.has(starts), &format!("no {starts}"))
    }

    /// At most a WARN.
    #[track_caller]
    pub fn passes(&self) -> &Self {
        self.never_finds("FAIL").succeeds()
    }

    #[track_caller]
    pub fn is_clean(&self) -> &Self {
        self.never_finds("FAIL|WARN").succeeds()
    }
}
