//! What the fuzzer and the property tests run.

/// A parser, and what must hold for it on any input. It panics if that does not.
pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    /// A valid input to start from.
    pub seed: fn() -> Vec<u8>,
}

pub fn assert_is_text(text: &str) {
    assert!(
        !text.chars().any(|c| c.is_control() && c != '\n'),
        "a control character in {text:?}"
    );
}
