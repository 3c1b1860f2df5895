//! One row of `doctor`'s answer.

use crate::finding::Level;
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    pub topic: &'static str,
    pub level: Level,
    pub message: String,
    pub fix: Option<String>,
}

impl Diagnosis {
    pub fn new(topic: &'static str, level: Level, message: impl ToString) -> Self {
        Self { topic, level, message: message.to_string(), fix: None }
    }

    pub fn with_fix(mut self, fix: impl Into<String>) -> Self {
        self.fix = Some(fix.into());
        self
    }
}
