//! The keys and values of one of our log lines.

use std::collections::BTreeMap;

pub type Fields = BTreeMap<String, String>;

/// A field that the line lacks shows as `?`.
pub fn field<'a>(fields: &'a Fields, key: &str) -> &'a str {
    fields.get(key).map_or("?", String::as_str)
}

/// Returns the ids of a line's findings, with commas between them. A refusal may have several.
pub fn finding_ids(fields: &Fields) -> &str {
    match fields.get("ids") {
        Some(ids) => ids,
        None => field(fields, "id"),
    }
}
