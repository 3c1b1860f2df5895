//! Imports run one way: between the folders of a crate, and between the files of each folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

type Graph = BTreeMap<String, BTreeSet<String>>;

/// The first name of each path that starts with `prefix`, as in `prefix{a, b::c}`.
fn named_after(source: &str, prefix: &str) -> BTreeSet<String> {
    let first_word = |path: &str| {
        path.trim()
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .next()
            .unwrap()
            .to_owned()
    };
    let paths = source
        .split(prefix)
        .skip(1)
        .flat_map(|rest| match rest.strip_prefix('{') {
            Some(group) => group
                .split([';', '}'])
                .next()
                .unwrap()
                .split(',')
                .filter(|path| !path.trim().is_empty())
                .collect(),
            None => vec![rest],
        });
    paths.map(first_word).collect()
}

fn source_of(path: &Path) -> String {
    if path.is_dir() {
        return path
            .read_dir()
            .unwrap()
            .map(|entry| source_of(&entry.unwrap().path()))
            .collect();
    }
    let text = std::fs::read_to_string(path).unwrap();
    let is_test = path.ends_with("tests.rs");
    if is_test {
        String::new()
    } else {
        text.split("#[cfg(test)]").next().unwrap().to_owned()
    }
}

fn graph_of(dir: &Path, prefix: &str) -> Graph {
    let mut graph = Graph::new();
    for path in dir.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let mut imports = if prefix == "super::" && path.is_dir() {
            BTreeSet::new()
        } else {
            named_after(&source_of(&path), prefix)
        };
        imports.remove(&name);
        // What is no sibling comes from `mod.rs`, which imports them all.
        let is_parents = |import: &&String| {
            !dir.join(import).exists() && !dir.join(format!("{import}.rs")).exists()
        };
        assert_eq!(imports.iter().find(is_parents), None, "{}", path.display());
        graph.entry(name).or_default().extend(imports);
    }
    graph
}

/// What is left once everything that imports nothing has been taken away, again and again.
fn circles(mut graph: Graph) -> Graph {
    loop {
        let before = graph.clone();
        graph.retain(|_, imports| imports.iter().any(|import| before.contains_key(import)));
        if graph.len() == before.len() {
            return graph;
        }
    }
}

#[test]
fn no_import_runs_in_a_circle() {
    let top = Path::new(env!("CARGO_MANIFEST_DIR"));
    assert!(graph_of(&top.join("crates/checks/src"), "crate::")["rules"].contains("forecast"));
    let crates = top
        .join("crates")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    for src in crates.chain([top.to_owned()]).map(|dir| dir.join("src")) {
        assert_eq!(
            circles(graph_of(&src, "crate::")),
            Graph::new(),
            "in {}",
            src.display()
        );
        for dir in src
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.is_dir())
        {
            assert_eq!(
                circles(graph_of(&dir, "super::")),
                Graph::new(),
                "in {}",
                dir.display()
            );
        }
    }
}

#[test]
fn a_circle_would_be_noticed() {
    let imports = |source: &str| named_after(source, "super::");
    let graph = Graph::from([
        ("a".into(), imports("use super::{b, c::C};")),
        ("b".into(), imports("super::a::f()")),
    ]);
    assert_eq!(circles(graph).len(), 2);
}
