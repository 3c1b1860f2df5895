//! NCCL's lists of adapters and interfaces, and its numbers.

/// NCCL reads only so many items of `NCCL_IB_HCA`.
const MOST_ADAPTERS: usize = 32;
/// To NCCL, this port number means any port.
const ANY_PORT: i64 = -1;

/// The list syntax of `NCCL_IB_HCA` and `NCCL_SOCKET_IFNAME`.
pub struct Filter<'a> {
    /// The list starts with `^`.
    pub excludes: bool,
    /// An `=` asks for whole names, where an item is otherwise a prefix.
    exact: bool,
    /// Each item is a name, and its port if it has one.
    pub items: Vec<(&'a str, Option<i64>)>,
}

impl<'a> Filter<'a> {
    /// Reads a list, of which only the first `most` items count.
    pub fn parse(text: &'a str, most: usize) -> Self {
        let excludes = text.starts_with('^');
        let text = text.strip_prefix('^').unwrap_or(text);
        let exact = text.starts_with('=');
        let text = text.strip_prefix('=').unwrap_or(text);
        let items = text.split(',').filter_map(parse_item).take(most).collect();
        Self {
            excludes,
            exact,
            items,
        }
    }

    /// Reads the value of `NCCL_IB_HCA`.
    pub fn of_adapters(text: &'a str) -> Self {
        Self::parse(text, MOST_ADAPTERS)
    }

    /// Whether NCCL may use this adapter's port, or this interface.
    pub fn selects(&self, name: &str, port: Option<u32>) -> bool {
        let is_listed = self.items.is_empty() || self.lists(name, port);
        if self.excludes { !is_listed } else { is_listed }
    }

    fn lists(&self, name: &str, port: Option<u32>) -> bool {
        self.items.iter().any(|&(listed_name, listed_port)| {
            let name_matches = if self.exact {
                name == listed_name
            } else {
                name.starts_with(listed_name)
            };
            let port_matches = match (listed_port, port) {
                (Some(listed), Some(port)) => listed == i64::from(port),
                _ => true,
            };
            name_matches && port_matches
        })
    }
}

/// Reads `name` or `name:port`.
fn parse_item(item: &str) -> Option<(&str, Option<i64>)> {
    let mut parts = item.split(':');
    let name = parts.next()?;
    if name.is_empty() {
        return None;
    }
    let port = match parts.next() {
        None | Some("") => ANY_PORT,
        Some(port) => leading_integer(port),
    };
    if port == ANY_PORT {
        return Some((name, None));
    }
    Some((name, Some(port)))
}

/// Reads a number as C's atoi does: junk is 0.
fn leading_integer(text: &str) -> i64 {
    let text = text.trim_start();
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let rest = unsigned.trim_start_matches(|c: char| c.is_ascii_digit());
    text[..text.len() - rest.len()].parse().unwrap_or(0)
}

/// Reads a numeric setting as NCCL does, with C's strtoll: `0x` starts a hexadecimal number, `0`
/// an octal one, and what follows the digits is ignored. Returns `None` if there is no number.
pub fn parse_number(text: &str) -> Option<i64> {
    let text = text.trim_start();
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let mut digits = unsigned;
    let mut radix = 10;
    if unsigned.starts_with("0x") || unsigned.starts_with("0X") {
        digits = &unsigned[2..];
        radix = 16;
    } else if unsigned.starts_with('0') {
        radix = 8;
    }
    let digits = digits.split(|c: char| !c.is_digit(radix)).next()?;
    let number = i64::from_str_radix(digits, radix).ok()?;
    if text.starts_with('-') {
        return Some(-number);
    }
    Some(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adapter_lists_match_as_in_nccl() {
        const ALL: &[&str] = &["mlx5_0", "mlx5_1", "mlx5_10"];
        for (lists, expected) in [
            (&["", "mlx5"][..], ALL),
            (&["mlx5_1", "mlx5_1:1", "mlx5_1:"], &["mlx5_1", "mlx5_10"]),
            (&["=mlx5_1"], &["mlx5_1"]),
            (
                &[
                    "^mlx5_1",
                    "mlx5_0,mlx5_7",
                    "mlx5_0, mlx5_1",
                    "=mlx5_0,=mlx5_1",
                ],
                &["mlx5_0"],
            ),
            (&["^=mlx5_1"], &["mlx5_0", "mlx5_10"]),
            (
                &[
                    "^", "=^mlx5_1", "mlx5_0:2", "mlx5_0:x", "mlx5_*", "ib0", "MLX5",
                ],
                &[],
            ),
        ] {
            for text in lists {
                let filter = Filter::of_adapters(text);
                let selected: Vec<_> = ALL
                    .iter()
                    .copied()
                    .filter(|name| filter.selects(name, Some(1)))
                    .collect();
                assert_eq!(selected, expected, "{text}");
            }
        }
    }
}
