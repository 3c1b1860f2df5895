//! One row of `doctor`'s answer: a finding that has a topic for its id.

use protocol::finding::{Finding, Level, Owner};

pub type Diagnosis = Finding<&'static str>;

pub fn diagnosis(topic: &'static str, level: Level, message: impl ToString) -> Diagnosis {
    Finding::new(topic, level, Owner::Site, message.to_string())
}
