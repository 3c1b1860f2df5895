//! libFuzzer on the target that `PREFLIGHT_FUZZ` names. Without that, it seeds `corpus/` for every target.

#![no_main]

use harness::{Target, targets};
use std::sync::LazyLock;

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let Ok(name) = std::env::var("PREFLIGHT_FUZZ") else {
        for Target { name, seed, .. } in targets() {
            std::fs::create_dir_all(format!("corpus/{name}")).unwrap();
            std::fs::write(format!("corpus/{name}/seed"), seed()).unwrap();
        }
        std::process::exit(0)
    };
    targets()
        .find(|target| target.name == name)
        .expect("there is no such target")
});

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&TARGET); }, |input: &[u8]| (TARGET.run)(input));
