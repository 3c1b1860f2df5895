//! Imports run one way: between the files and folders of a crate, at every depth.

use crate::tree::Tree;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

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

fn entries_of(dir: &Path) -> Vec<PathBuf> {
    let entries = dir.read_dir().unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

fn name_of(path: &Path) -> &str {
    path.file_stem().unwrap().to_str().unwrap()
}

/// Returns the code of a file or a folder without its tests, and with each `super::` spelled out
/// from `crate::` on. `parent` is the module of the folder that holds `path`.
fn source_of(path: &Path, parent: &str) -> String {
    let mut module = parent.to_owned();
    if name_of(path) != "mod" {
        module += &format!("::{}", name_of(path));
    }
    if path.is_dir() {
        let entries = entries_of(path);
        return entries
            .iter()
            .map(|entry| source_of(entry, &module))
            .collect();
    }
    if path.ends_with("tests.rs") {
        return String::new();
    }
    let text = std::fs::read_to_string(path).unwrap();
    let mut code = text.split("#[cfg(test)]").next().unwrap().to_owned();
    let names: Vec<_> = module.split("::").collect();
    // The longest chain goes first, since it holds the shorter ones.
    for kept in 1..names.len() {
        let chain = "super::".repeat(names.len() - kept);
        code = code.replace(&chain, &format!("{}::", names[..kept].join("::")));
    }
    code
}

/// Returns which entries of `dir` import which. `module` is its path, as in `crate::rules`.
fn graph_of(dir: &Path, module: &str) -> Graph {
    // The files in `a/` beside an `a.rs` are parts of it, and may use what it defines.
    let may_import_the_parent = dir.with_extension("rs").exists();
    let mut graph = Graph::new();
    for path in entries_of(dir) {
        let name = name_of(&path);
        let mut imports = named_after(&source_of(&path, module), &format!("{module}::"));
        imports.remove(name);
        for import in &imports {
            // What is no sibling comes from `mod.rs`, which imports them all.
            let is_a_sibling =
                dir.join(import).exists() || dir.join(format!("{import}.rs")).exists();
            assert!(
                is_a_sibling || may_import_the_parent,
                "{} imports {import} from its parent",
                path.display()
            );
        }
        graph.entry(name.to_owned()).or_default().extend(imports);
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

/// Returns the circles in `dir` and in all folders below it, by the module that has them.
fn circles_below(dir: &Path, module: &str) -> BTreeMap<String, Graph> {
    let mut found = BTreeMap::new();
    let own = circles(graph_of(dir, module));
    if !own.is_empty() {
        found.insert(module.to_owned(), own);
    }
    for path in entries_of(dir) {
        if path.is_dir() {
            found.extend(circles_below(
                &path,
                &format!("{module}::{}", name_of(&path)),
            ));
        }
    }
    found
}

#[test]
fn no_import_runs_in_a_circle() {
    let top = Path::new(env!("CARGO_MANIFEST_DIR"));
    assert!(graph_of(&top.join("crates/checks/src"), "crate")["rules"].contains("forecast"));
    let mut crates = entries_of(&top.join("crates"));
    crates.push(top.to_owned());
    for dir in crates {
        let found = circles_below(&dir.join("src"), "crate");
        assert_eq!(found, BTreeMap::new(), "in {}", dir.display());
    }
}

#[test]
fn a_circle_would_be_noticed_at_any_depth() {
    let tree = Tree::empty();
    tree.file("src/a/b/x.rs", "use super::{y, z::Z};")
        .file("src/a/b/y.rs", "super::x::f()")
        .file("src/a/b/z.rs", "use super::super::c::C;")
        .file("src/a/c.rs", "use crate::a::b::z::Z;");
    let found = circles_below(&tree.path("src"), "crate");
    assert_eq!(Vec::from_iter(found.keys()), ["crate::a", "crate::a::b"]);
}
