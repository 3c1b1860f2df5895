use super::*;
use crate::workload::elf;
use std::collections::BTreeSet;
use std::process::Command;

#[test]
fn this_machines_programs_resolve_as_for_the_real_loader() {
    let (root, mut compared) = (Root::host(), 0);
    let real_path = |path: &Path| path.canonicalize().unwrap();
    for path in root
        .list("/usr/bin")
        .unwrap()
        .iter()
        .step_by(3)
        .map(|name| Path::new("/usr/bin").join(name))
    {
        let Ok(linkage) = elf::open_native(&root, &path).and_then(|elf| elf.linkage()) else {
            continue;
        };
        let Some(loader) = linkage.interpreter.clone() else {
            continue;
        };
        // `--list` runs none of the program.
        let listing = Command::new(&loader)
            .env_clear()
            .arg("--list")
            .arg(real_path(&path))
            .output()
            .unwrap();
        let closure = Closure::load(&root, &Launch::default(), &path, linkage, Runtime::Resolved);
        assert_eq!(
            closure.missing.is_empty(),
            listing.status.success(),
            "{path:?}"
        );
        let listing = String::from_utf8(listing.stdout).unwrap();
        let theirs: BTreeSet<_> = listing
            .split_whitespace()
            .filter(|word| word.starts_with('/'))
            .map(|word| real_path(word.as_ref()))
            .collect();
        let ours: BTreeSet<_> = closure.objects[1..]
            .iter()
            .map(|object| &object.path)
            .chain([&loader])
            .map(|path| real_path(path))
            .collect();
        if closure.missing.is_empty() {
            assert_eq!(ours, theirs, "{path:?}");
            compared += 1;
        }
    }
    assert!(compared > 30, "only {compared} programs");
}

#[test]
fn nodefaultlib_keeps_the_system_directories_out_even_through_the_cache() {
    let root = Root::host();
    let path = Path::new("/bin/sh");
    for no_default_paths in [false, true] {
        let mut linkage = elf::open_native(&root, path).unwrap().linkage().unwrap();
        linkage.no_default_paths = no_default_paths;
        let closure = Closure::load(&root, &Launch::default(), path, linkage, Runtime::Resolved);
        let lacks_libc = closure
            .missing
            .iter()
            .any(|missing| missing.name == "libc.so.6");
        assert_eq!(lacks_libc, no_default_paths);
    }
}
