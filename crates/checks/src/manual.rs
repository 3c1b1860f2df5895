//! The long story behind each finding. The manual's page is the one source.

use protocol::finding::Id;

const MANUAL: &str = include_str!("../../../docs/findings.md");

/// Returns the text under the finding's heading.
fn section(id: Id) -> &'static str {
    let after = MANUAL
        .split_once(&format!("\n### {id}\n"))
        .map_or("", |(_, after)| after);
    after.split("\n#").next().unwrap_or_default().trim()
}

/// Returns the finding's whole page, without Markdown's emphasis.
pub fn page(id: Id) -> String {
    format!("{id}: {}\n", section(id).replace("**", ""))
}

/// Returns the first line of the finding's page.
pub fn headline(id: Id) -> &'static str {
    section(id).lines().next().unwrap_or_default()
}

/// Returns the first paragraph of the fix, on one line.
pub fn first_fix(id: Id) -> String {
    let fix = section(id)
        .split_once("**Fix.** ")
        .map_or("", |(_, fix)| fix);
    fix.split("\n\n")
        .next()
        .unwrap_or_default()
        .replace('\n', " ")
}

/// Lists each id with the first line of its page.
pub fn index() -> String {
    let line = |id: &Id| format!("{:8} {id:20} {}\n", id.area(), headline(*id));
    Id::ALL.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_id_has_a_whole_page_and_every_page_an_id() {
        for id in Id::ALL {
            for part in ["**Symptom.**", "**Cause.**", "**Fix.**"] {
                assert!(section(*id).contains(part), "{id} lacks {part}");
            }
        }
        assert_eq!(MANUAL.matches("\n### ").count(), Id::ALL.len());
    }
}
