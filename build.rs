//! Binds the plugin to one Slurm release. The command alone needs nothing from here.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!(
        "cargo::rustc-check-cfg=cfg(slurm_kill_takes_flags, slurm_takes_step_id, slurm_loads_by_step_id, slurm_has_free_conf)"
    );
    println!("cargo::rustc-check-cfg=cfg(has_ping_program)");
    #[cfg(feature = "plugin")]
    plugin::bind();
}

#[cfg(feature = "plugin")]
mod plugin {
    use std::{env, fs, path::PathBuf, process};

    pub fn bind() {
        println!("cargo::rerun-if-env-changed=SLURM_INCLUDE");
        let include = PathBuf::from(env::var_os("SLURM_INCLUDE").unwrap_or("/usr/include".into()));
        if !include.join("slurm/spank.h").exists() {
            stop(&format!(
                "{} has no slurm/spank.h. Install libslurm-dev (Debian, Ubuntu), slurm-smd-dev \
                 (SchedMD's debs) or slurm-devel (RHEL, SUSE), or run `make SLURM_INCLUDE=DIR`.",
                include.display()
            ));
        }
        let bindings = bindgen::Builder::default()
            .header("wrapper.h")
            .clang_arg(format!("-I{}", include.display()))
            .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
            .allowlist_var("SLURM_VERSION_NUMBER|C_.*")
            .allowlist_type("slurm_conf_t")
            .allowlist_function(
                "slurm_kill_job_step|slurm_load_job|slurm_free_job_info_msg|slurm_strerror",
            )
            .allowlist_function(
                "slurm_init_job_desc_msg|slurm_update_job|slurm_requeue2|slurm_free_job_array_resp",
            )
            .allowlist_function(
                "slurm_job_will_run2|slurm_load_ctl_conf|slurm_free_ctl_conf|slurm_free_conf",
            )
            .allowlist_function("slurm_load_partitions|slurm_free_partition_info_msg")
            .allowlist_function("slurm_load_node_single|slurm_free_node_info_msg")
            .allowlist_function("slurm_load_assoc_mgr_info|slurm_free_assoc_mgr_info_msg")
            .allowlist_function("slurm_list_(create|append|destroy|iterator_create|next)")
            .allowlist_type("slurmdb_(assoc|qos)_rec_t")
            .layout_tests(false)
            .generate_comments(false)
            .rust_edition(bindgen::RustEdition::Edition2021)
            .generate()
            .unwrap_or_else(|error| stop(&format!("cannot read Slurm's headers: {error}")))
            .to_string();

        let version = version_number(&bindings)
            .unwrap_or_else(|| stop("Slurm's headers do not define SLURM_VERSION_NUMBER"));
        let release = (version >> 16, (version >> 8) & 0xff);
        if release < (22, 5) {
            stop("the plugin needs Slurm 22.05 or later");
        }
        if release >= (23, 11) {
            println!("cargo::rustc-cfg=slurm_kill_takes_flags");
        }
        if release >= (25, 11) {
            println!("cargo::rustc-cfg=slurm_takes_step_id");
        }
        if release >= (26, 5) {
            println!("cargo::rustc-cfg=slurm_loads_by_step_id");
            println!("cargo::rustc-cfg=slurm_has_free_conf");
        }

        let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
        fs::write(out.join("slurm.rs"), bindings).expect("OUT_DIR is writable");
    }

    fn version_number(bindings: &str) -> Option<u32> {
        let definition = bindings.split_once("SLURM_VERSION_NUMBER")?.1;
        definition.split(['=', ';']).nth(1)?.trim().parse().ok()
    }

    fn stop(reason: &str) -> ! {
        eprintln!("error: {reason}");
        process::exit(1)
    }
}
