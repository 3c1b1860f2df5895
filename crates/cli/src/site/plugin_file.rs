//! A plugin's file: where Slurm finds it, and what it says about itself. It is read, never loaded.

use super::release::Release;
use super::slurm_conf::SlurmConf;
use checks::files::{Reading, Root, Unreadable};
use checks::workload::elf;
use log::debug;
use protocol::finding::text::list;
use std::path::{Path, PathBuf};

pub const OUR_FILE_NAME: &str = "spank_preflight.so";
const OUR_PLUGIN_NAME: &str = "preflight";
const LIB_DIRS: [&str; 4] = [
    "/usr/lib64",
    "/usr/lib",
    "/usr/local/lib",
    "/usr/local/lib64",
];

/// Slurm looks for a relative name in `PluginDir`.
pub fn find(root: &Root, conf: &SlurmConf, name: &Path) -> Reading<PathBuf> {
    if name.is_absolute() {
        return Ok(name.into());
    }
    let dirs = match conf.get("PluginDir") {
        Some(dirs) => dirs.split(':').map(PathBuf::from).collect(),
        None => default_dirs(root),
    };
    for dir in &dirs {
        let path = dir.join(name);
        if root.exists(&path) {
            return Ok(path);
        }
    }
    let dirs = list(dirs.iter().map(|dir| dir.display()));
    let why = format!("it is not in any of Slurm's plugin directories ({dirs})");
    Err(Unreadable::new(name, why))
}

/// The default `PluginDir` is built into Slurm, so look where distributions and `./configure` put it.
fn default_dirs(root: &Root) -> Vec<PathBuf> {
    let mut lib_dirs = Vec::from(LIB_DIRS.map(PathBuf::from));
    lib_dirs.extend(multiarch_dirs(root));
    let dirs = lib_dirs
        .iter()
        .flat_map(|dir| [dir.join("slurm"), dir.join("slurm-wlm")]);
    // Slurm keeps this library beside its plugins. A directory without it may hold only our plugin.
    let (slurms_own, others): (Vec<_>, Vec<_>) = dirs
        .filter(|dir| root.exists(dir))
        .partition(|dir| root.exists(dir.join("libslurmfull.so")));
    if slurms_own.is_empty() {
        others
    } else {
        slurms_own
    }
}

/// Lists directories such as /usr/lib/x86_64-linux-gnu.
fn multiarch_dirs(root: &Root) -> Vec<PathBuf> {
    let names = root.list("/usr/lib").unwrap_or_else(|error| {
        debug!("no multiarch directories: {error}");
        Vec::new()
    });
    names
        .iter()
        .filter(|name| name.contains("-linux-"))
        .map(|triplet| Path::new("/usr/lib").join(triplet))
        .collect()
}

/// A copy under another file name is known by the name inside it.
pub fn is_ours(root: &Root, conf: &SlurmConf, name: &Path) -> bool {
    if name.ends_with(OUR_FILE_NAME) {
        return true;
    }
    match find(root, conf, name).and_then(|path| plugin_name(root, &path)) {
        Ok(name) => name == OUR_PLUGIN_NAME,
        Err(error) => {
            debug!("assuming that it is another plugin: {error}");
            false
        }
    }
}

fn plugin_name(root: &Root, plugin: &Path) -> Reading<String> {
    let elf = elf::open_native(root, plugin)?;
    let address = elf.symbols()?.address("plugin_name");
    elf.string_at(address.ok_or_else(|| not_a_plugin(plugin))?)
}

/// Reads the Slurm release that the plugin was built for.
pub fn built_for(root: &Root, plugin: &Path) -> Reading<Release> {
    let elf = elf::open_native(root, plugin)?;
    let address = elf.symbols()?.address("plugin_version");
    let [_, month, year, _] = elf.bytes_at(address.ok_or_else(|| not_a_plugin(plugin))?)?;
    Ok(Release::new(year, month))
}

fn not_a_plugin(path: &Path) -> Unreadable {
    Unreadable::new(path, "it is not a Slurm plugin")
}

/// Finds the file with the line that a package or `make install` left for the admin to copy.
pub fn shipped_line() -> PathBuf {
    const NAME: &str = "share/slurm-preflight/zz-preflight.conf";
    if let Ok(command) = std::env::current_exe()
        && let Some(prefix) = command.parent().and_then(Path::parent)
        && prefix.join(NAME).exists()
    {
        return prefix.join(NAME);
    }
    Path::new("/usr").join(NAME)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    fn find_among(files: &[&str]) -> Reading<PathBuf> {
        let tree = tempfile::tempdir().unwrap();
        for file in files {
            let path = tree.path().join(file.trim_start_matches('/'));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        find(
            &Root::at(tree.path()).unwrap(),
            &SlurmConf::default(),
            OUR_FILE_NAME.as_ref(),
        )
    }

    #[test]
    fn a_relative_name_is_found_on_every_architecture() {
        for dir in [
            "/usr/lib/aarch64-linux-gnu/slurm",
            "/usr/lib/aarch64-linux-gnu/slurm-wlm",
            "/usr/lib/powerpc64le-linux-gnu/slurm-wlm",
            "/usr/lib/arm-linux-gnueabihf/slurm",
            "/usr/lib64/slurm",
        ] {
            let plugin = format!("{dir}/{OUR_FILE_NAME}");
            assert_eq!(find_among(&[&plugin]).unwrap(), Path::new(&plugin));
        }
    }

    #[test]
    fn a_relative_name_is_not_found_where_slurm_does_not_look() {
        let files = [
            "/usr/lib/slurm/spank_preflight.so",
            "/usr/lib/riscv64-linux-gnu/slurm-wlm/libslurmfull.so",
        ];
        let error = find_among(&files).unwrap_err().to_string();
        assert!(
            error.ends_with("directories (/usr/lib/riscv64-linux-gnu/slurm-wlm)"),
            "{error}"
        );
    }
}
