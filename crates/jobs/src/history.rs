//! What the plugin has printed during one run of a job.

use crate::cause::Cause;
use crate::remark::Remark;
use step::history::first_cause;

/// A history has the findings and the other lines of one run, each in the order of the output.
#[derive(Debug, Default)]
pub struct History {
    pub findings: Vec<Cause>,
    pub remarks: Vec<Remark>,
}

impl History {
    pub fn first_cause(&self) -> Option<&Cause> {
        let first = self.first_cause_as_the_plugin_chooses();
        if first.is_some_and(Cause::has_happened) {
            return first;
        }
        // What only warns can end a step too, if that was asked for.
        let fatal = self.findings.iter().find(|finding| finding.was_fatal);
        fatal.or(first)
    }

    fn first_cause_as_the_plugin_chooses(&self) -> Option<&Cause> {
        let mut known = Vec::new();
        let mut entries = Vec::new();
        for (place, finding) in self.findings.iter().enumerate() {
            if let Some(entry) = finding.entry(place) {
                known.push(finding);
                entries.push(entry);
            }
        }
        Some(known[first_cause(&entries)?])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use protocol::finding::Id;

    #[test]
    fn a_finding_with_an_unknown_id_does_not_take_the_place_of_the_first_cause() {
        let kill = Cause {
            id: Some(Id::OomKill),
            ..Cause::plain("killed", None)
        };
        let history = History {
            findings: vec![Cause::plain("from a newer release", None), kill],
            remarks: Vec::new(),
        };
        assert_eq!(history.first_cause().unwrap().message, "killed");
    }
}
