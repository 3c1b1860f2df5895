//! Lists of finding ids and their areas, as people type them.

use super::values::{BadValue, items, normal};
use crate::finding::text::{excerpt, list};
use crate::finding::{Area, Id};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::str::FromStr;

/// A list of ids and areas: to skip, or to end the step for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Skips(BTreeSet<Id>);

impl Skips {
    pub fn contains(&self, id: Id) -> bool {
        self.0.contains(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn extend(&mut self, other: &Self) {
        self.0.extend(&other.0);
    }
}

impl FromStr for Skips {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let mut skips = BTreeSet::new();
        for word in items(text)?.flat_map(str::split_whitespace) {
            let ids = ids_named_by(word)?;
            if ids.iter().any(|id| id.comes_afterwards()) {
                return Err(BadValue::OnlyAfterwards(excerpt(word)));
            }
            skips.extend(ids);
        }
        Ok(Self(skips))
    }
}

/// Returns the id that `word` names, or all ids of the area that it names.
pub fn ids_named_by(word: &str) -> Result<Vec<&'static Id>, BadValue> {
    let name = normal(word)?.replace('_', "-");
    let named: Vec<_> = Id::ALL
        .iter()
        .filter(|id| id.name() == name || id.area().name() == name)
        .collect();
    if named.is_empty() {
        return Err(BadValue::Skip(excerpt(word), choices_instead_of(&name)));
    }
    Ok(named)
}

fn choices_instead_of(name: &str) -> String {
    let similar: Vec<_> = Id::ALL
        .iter()
        .filter(|id| name.starts_with(id.area().name()))
        .collect();
    if similar.is_empty() {
        return format!(
            "the areas are {}, and `slurm-preflight explain` lists the ids",
            list(Id::AREAS.iter().filter(|area| **area != Area::Why))
        );
    }
    format!("did you mean {}?", list(similar))
}
