//! A record of /dev/kmsg: `priority,sequence,time,flags;text\n`.

use crate::prelude::*;

/// `None` unless the kernel itself wrote it.
pub fn text(record: &[u8]) -> Option<&str> {
    let (header, text) = str::from_utf8(record).ok()?.split_once(';')?;
    // The kernel gives whatever a process writes to the log a facility above its own 0.
    let priority: u32 = header.split(',').next()?.parse().ok()?;
    text.lines().next().filter(|_| priority < 8)
}

/// /dev/kmsg writes backslashes and unprintable bytes as `\xNN`.
pub fn unescape(text: &str) -> String {
    let (mut bytes, mut rest) = (Vec::new(), text);
    while let Some((plain, after)) = rest.split_once("\\x") {
        bytes.extend(plain.bytes());
        bytes.extend(
            after
                .get(..2)
                .and_then(|hex| u8::from_str_radix(hex, 16).ok()),
        );
        rest = after.get(2..).unwrap_or_default();
    }
    bytes.extend(rest.bytes());
    String::from_utf8_lossy(&bytes).into_owned()
}
