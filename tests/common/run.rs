//! What a command printed and how it ended, with assertions that read like sentences.

#![allow(dead_code, reason = "each test program uses a part")]

use std::process::Command;

#[must_use = "say what is expected of it"]
pub struct Run {
    pub command: String,
    pub code: i32,
    pub stdout: String,
    /// Standard output, and then standard error.
    pub text: String,
}

impl Run {
    pub fn of(command: &mut Command, shown: &str) -> Self {
        let output = command
            .output()
            .unwrap_or_else(|error| panic!("cannot run {shown}: {error}"));
        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        let text = format!("{stdout}{}", String::from_utf8_lossy(&output.stderr));
        Self {
            command: shown.into(),
            code: output.status.code().unwrap_or(-1),
            stdout,
            text,
        }
    }

    #[track_caller]
    pub fn expect(&self, holds: bool, what: &str) -> &Self {
        assert!(
            holds,
            "expected {what}\n$ {}\n{}[exit {}]",
            self.command, self.text, self.code
        );
        self
    }

    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        self.expect(self.code == code, &format!("exit code {code}"))
    }

    #[track_caller]
    pub fn succeeds(&self) -> &Self {
        self.exits(0)
    }

    /// By itself, and not by the test's own time limit.
    #[track_caller]
    pub fn fails(&self) -> &Self {
        self.expect(![0, 124].contains(&self.code), "a failure")
    }

    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        self.expect(self.text.contains(text), &format!("'{text}'"))
    }

    #[track_caller]
    pub fn says_times(&self, times: usize, text: &str) -> &Self {
        self.expect(
            self.text.matches(text).count() == times,
            &format!("'{text}' {times} times"),
        )
    }

    #[track_caller]
    pub fn says_once(&self, text: &str) -> &Self {
        self.says_times(1, text)
    }

    #[track_caller]
    pub fn never_says(&self, text: &str) -> &Self {
        self.says_times(0, text)
    }

    /// It ran, and we had nothing to say.
    #[track_caller]
    pub fn is_left_alone(&self) -> &Self {
        self.succeeds().never_says("preflight:")
    }

    #[track_caller]
    pub fn is_refused(&self, id: &str) -> &Self {
        self.exits(78)
            .says(&format!("FAIL {id}"))
            .says("was not started")
    }

    /// What stands between the first `before` and the next `after`.
    #[track_caller]
    pub fn between(&self, before: &str, after: &str) -> &str {
        let rest = self.says(before).text.split_once(before).unwrap().1;
        rest.split(after).next().unwrap()
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        let parsed = serde_json::from_str(&self.stdout);
        self.expect(parsed.is_ok(), "JSON");
        parsed.unwrap()
    }
}
