//! NCCL's lists of adapters and interfaces.

/// The list syntax of `NCCL_IB_HCA` and `NCCL_SOCKET_IFNAME`.
pub struct Filter<'a> {
    pub excludes: bool,
    exact: bool,
    pub items: Vec<(&'a str, Option<i64>)>,
}

impl<'a> Filter<'a> {
    pub fn parse(text: &'a str, most: usize) -> Self {
        let (excludes, text) = text
            .strip_prefix('^')
            .map_or((false, text), |rest| (true, rest));
        let (exact, text) = text
            .strip_prefix('=')
            .map_or((false, text), |rest| (true, rest));
        let items = text.split(',').filter_map(|item| {
            let mut parts = item.split(':');
            let name = parts.next().filter(|name| !name.is_empty())?;
            Some((
                name,
                parts
                    .next()
                    .filter(|port| !port.is_empty())
                    .map(leading_integer)
                    .filter(|port| *port != -1),
            ))
        });
        Self {
            excludes,
            exact,
            items: items.take(most).collect(),
        }
    }

    pub fn of_adapters(text: &'a str) -> Self {
        Self::parse(text, 32)
    }

    pub fn selects(&self, name: &str, port: Option<u32>) -> bool {
        let matches = |(item, item_port): &(&str, Option<i64>)| {
            (if self.exact {
                name == *item
            } else {
                name.starts_with(item)
            }) && item_port
                .zip(port)
                .is_none_or(|(wanted, port)| wanted == i64::from(port))
        };
        (self.items.is_empty() || self.items.iter().any(matches)) != self.excludes
    }
}

/// As C's atoi: junk is 0.
pub fn leading_integer(text: &str) -> i64 {
    let text = text.trim_start();
    let length = text
        .char_indices()
        .take_while(|(at, c)| c.is_ascii_digit() || *at == 0 && matches!(c, '-' | '+'))
        .count();
    text[..length].parse().unwrap_or(0)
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
