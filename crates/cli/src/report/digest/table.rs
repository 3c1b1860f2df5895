//! Lays out the summary's tables.

use protocol::finding::text::excerpt;
use std::fmt::Write;

const ROWS_SHOWN: usize = 20;
const NARROWEST_NAME_COLUMN: usize = 20;

pub struct Row<'a> {
    pub key: &'a str,
    pub cells: Vec<String>,
}

/// Formats the first rows, or nothing if there is none. `name` turns a row's key into what is shown.
pub fn text(
    heading: &str,
    columns: &[&str],
    rows: &[Row],
    name: impl Fn(&str) -> String,
) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let shown = &rows[..rows.len().min(ROWS_SHOWN)];
    let names: Vec<_> = shown.iter().map(|row| excerpt(&name(row.key))).collect();
    let longest_name = names.iter().map(String::len).max().unwrap_or(0);
    let name_width = longest_name.max(NARROWEST_NAME_COLUMN);
    let mut widths: Vec<_> = columns.iter().map(|column| column.len()).collect();
    for row in shown {
        for (width, cell) in widths.iter_mut().zip(&row.cells) {
            *width = cell.len().max(*width);
        }
    }
    // A lone column holds words, which read better without padding on their left.
    if let [width] = &mut widths[..] {
        *width = 0;
    }

    let mut text = format!("{heading:name_width$}");
    for (column, width) in columns.iter().zip(&widths) {
        let _ = write!(text, "  {column:>width$}");
    }
    for (row, name) in shown.iter().zip(names) {
        let _ = write!(text, "\n{name:name_width$}");
        for (cell, width) in row.cells.iter().zip(&widths) {
            let _ = write!(text, "  {cell:>width$}");
        }
    }
    if rows.len() > ROWS_SHOWN {
        let hidden = rows.len() - ROWS_SHOWN;
        let _ = write!(text, "\nand {hidden} more, which --format json lists");
    }
    text + "\n\n"
}

/// `passwd` is the text of /etc/passwd.
pub fn user_name(passwd: &str, uid: &str) -> String {
    for line in passwd.lines() {
        let mut columns = line.split(':');
        let name = columns.next().unwrap_or_default();
        let _password = columns.next();
        if columns.next() == Some(uid) {
            return format!("{name} ({uid})");
        }
    }
    uid.into()
}
