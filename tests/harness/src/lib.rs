//! Internals for the fuzzer, the property tests and the benchmark.

mod after_the_job;
pub mod gate;
mod images;
mod inspections;
mod messages;
mod parsers;
mod target;
mod trees;

pub use target::Target;
pub fn targets() -> impl Iterator<Item = &'static Target> {
    [
        parsers::TARGETS,
        trees::TARGETS,
        images::TARGETS,
        inspections::TARGETS,
        after_the_job::TARGETS,
        messages::TARGETS,
    ]
    .into_iter()
    .flatten()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    const AWKWARD: &[&[u8]] = &[
        b"",
        b"\n",
        b"\r\n",
        b"\0",
        b"\x1b[2J",
        b"%s",
        b"\"",
        b"\\",
        b"=",
        b",",
        b":",
        b" ",
        b"^",
        b"-1",
        b"0",
        b"\xff",
        b"\xef\xbb\xbf",
        b"\xc3\xa9",
        b"4294967295",
        b"18446744073709551615",
        b"1e999",
        b"NaN",
    ];

    #[test]
    fn no_edit_of_a_valid_input_breaks_a_parser() {
        for target in super::targets() {
            let seed = (target.seed)();
            (target.run)(&seed);
            let insertion = prop_oneof![
                select(AWKWARD).prop_map(<[u8]>::to_vec),
                prop::collection::vec(any::<u8>(), 0..8)
            ];
            let edits = prop::collection::vec((any::<Index>(), 0..8usize, insertion), 1..6);
            let config = Config {
                rng_seed: RngSeed::Fixed(1),
                failure_persistence: None,
                ..Config::default()
            };
            let result = TestRunner::new(config).run(&edits, |edits| {
                let mut input = seed.clone();
                for (at, length, insertion) in edits {
                    let start = at.index(input.len() + 1);
                    input.splice(start..input.len().min(start + length), insertion);
                }
                (target.run)(&input);
                Ok(())
            });
            result.unwrap_or_else(|error| panic!("{}: {error}", target.name));
        }
    }
}
