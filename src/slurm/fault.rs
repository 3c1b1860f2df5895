//! Faults on request, for the tests that hold our promises. A release build has none of it.

use super::api::Handle;

#[cfg(feature = "fault-injection")]
static CHOSEN: std::sync::OnceLock<String> = std::sync::OnceLock::new();

/// Reads `PREFLIGHT_FAULT`, a list of `panic:PLACE`, `crash:PLACE`, `fast`, and names of fallbacks to force.
#[cfg(feature = "fault-injection")]
pub fn choose(handle: &Handle) {
    const NAME: &str = "PREFLIGHT_FAULT";
    let _ = CHOSEN.set(
        handle
            .variable(NAME)
            .or_else(|| std::env::var(NAME).ok())
            .unwrap_or_default(),
    );
}

#[cfg(feature = "fault-injection")]
pub fn point(place: &str) -> bool {
    CHOSEN
        .get()
        .map_or("", String::as_str)
        .split(',')
        .any(|chosen| match chosen.split_once(':') {
            Some(("panic", at)) if at == place => panic!("injected at {place}"),
            Some(("crash", at)) if at == place => std::process::abort(),
            _ => chosen == place,
        })
}

#[cfg(not(feature = "fault-injection"))]
pub fn choose(_: &Handle) {}

#[cfg(not(feature = "fault-injection"))]
pub fn point(_: &str) -> bool {
    false
}
