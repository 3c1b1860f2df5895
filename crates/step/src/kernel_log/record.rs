//! A record of /dev/kmsg: `priority,sequence,time,flags;text\n`.

use crate::prelude::*;

/// A priority holds the facility above its three bits of level, and the kernel's facility is 0.
const HIGHEST_KERNEL_PRIORITY: u32 = 7;

/// Returns the first line of a record's text, or `None` unless the kernel itself wrote it.
pub fn text(record: &[u8]) -> Option<&str> {
    let (header, text) = str::from_utf8(record).ok()?.split_once(';')?;
    let priority: u32 = header.split(',').next()?.parse().ok()?;
    // The kernel gives whatever a process writes to the log a facility above its own.
    if priority > HIGHEST_KERNEL_PRIORITY {
        return None;
    }
    text.lines().next()
}

/// Restores the backslashes and unprintable bytes that /dev/kmsg writes as `\xNN`.
pub fn unescape(text: &str) -> String {
    let mut bytes = Vec::new();
    let mut rest = text;
    while let Some((plain, after)) = rest.split_once("\\x") {
        bytes.extend(plain.bytes());
        if let Some(digits) = after.get(..2)
            && let Ok(byte) = u8::from_str_radix(digits, 16)
        {
            bytes.push(byte);
        }
        rest = after.get(2..).unwrap_or_default();
    }
    bytes.extend(rest.bytes());
    String::from_utf8_lossy(&bytes).into_owned()
}
