//! Adapters, GPUs and libraries for a made-up node, with the marks by which the real ones are known.

use crate::tree::Tree;
use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::sync::Mutex;

pub const APP: &str = "-- /bin/app";
pub const PYTHON: &str = "-- /usr/bin/python3 train.py";
pub const MIB_8: &str = "8388608";
pub const DRIVER: &str = "570.133.20";
pub const EMPTY_GID: &str = "0000:0000:0000:0000:0000:0000:0000:0000\n";

/// A port's `state` and `phys_state`.
pub type State = (&'static str, &'static str);
pub const ACTIVE: State = ("4: ACTIVE", "5: LinkUp");
pub const INIT: State = ("2: INIT", "5: LinkUp");
pub const POLLING: State = ("1: DOWN", "2: Polling");
pub const DISABLED: State = ("1: DOWN", "3: Disabled");

/// The variables of a job that has the node's first `count` NVIDIA GPUs.
pub fn gpus(count: u32) -> String {
    let list: Vec<_> = (0..count).map(|number| number.to_string()).collect();
    format!(
        "SLURM_JOB_ID=7 SLURM_GPUS_ON_NODE={count} CUDA_VISIBLE_DEVICES={}",
        list.join(",")
    )
}

pub fn gpu_address(number: u32) -> String {
    format!("0000:{:02x}:00.0", 0x18 + number)
}

impl Tree {
    fn relink(&self, path: &str, target: &str) -> &Self {
        let _ = fs::remove_file(self.path(path));
        self.link(path, target)
    }

    pub fn adapter_file(&self, device: &str, name: &str, content: &str) -> &Self {
        self.file(&format!("sys/class/infiniband/{device}/{name}"), content)
    }

    /// With one active port.
    pub fn adapter(&self, device: &str, driver: &str, link: &str, gbps: u32) -> &Self {
        self.port(device, link, &format!("{gbps} Gb/sec (4X)\n"))
            .adapter_file(device, "node_type", "1: CA\n")
            .relink(
                &format!("sys/class/infiniband/{device}/device/driver"),
                &format!("../../../bus/pci/drivers/{driver}"),
            )
    }

    pub fn state(&self, device: &str, (state, physical): State) -> &Self {
        self.port_file(device, "state", state)
            .port_file(device, "phys_state", physical)
    }

    /// `mlx5_N` at 400 Gb/s.
    pub fn infiniband(&self, numbers: Range<u32>, state: State) -> &Self {
        for device in numbers.map(|number| format!("mlx5_{number}")) {
            self.adapter(&device, "mlx5_core", "InfiniBand", 400)
                .state(&device, state);
        }
        self
    }

    pub fn roce(&self, device: &str, gbps: u32) -> &Self {
        self.adapter(device, "mlx5_core", "Ethernet", gbps)
    }

    pub fn efa(&self) -> &Self {
        self.adapter("rdmap0s6", "efa", "Unknown", 100)
    }

    pub fn iwarp(&self, device: &str, driver: &str, gbps: u32) -> &Self {
        self.adapter(device, driver, "Ethernet", gbps).adapter_file(
            device,
            "node_type",
            "4: RNIC\n",
        )
    }

    /// The interface of an Ethernet adapter. Bit 0 of `flags` is IFF_UP.
    pub fn netdev(
        &self,
        device: &str,
        name: &str,
        index: u32,
        operstate: &str,
        flags: &str,
    ) -> &Self {
        let index = index.to_string();
        for dir in [
            "sys/class/net".to_owned(),
            format!("sys/class/infiniband/{device}/device/net"),
        ] {
            for (file, content) in [
                ("ifindex", &*index),
                ("iflink", &index),
                ("operstate", operstate),
                ("flags", flags),
                ("type", "1"),
            ] {
                self.file(&format!("{dir}/{name}/{file}"), format!("{content}\n"));
            }
        }
        self
    }

    /// An Ethernet card whose interface nobody has brought up.
    pub fn uncabled(&self, device: &str, gbps: u32) -> &Self {
        self.roce(device, gbps)
            .state(device, DISABLED)
            .netdev(device, "ens1f0", 3, "down", "0x1002")
    }

    /// An active port that leads to the node's own NVSwitches.
    pub fn switch_port(&self, device: &str, board: &str) -> &Self {
        self.adapter(device, "mlx5_core", "InfiniBand", 100)
            .adapter_file(device, "board_id", &format!("{board}\n"))
    }

    /// Links against `libraries` in /usr/lib. Most tests want the same few files, so each is compiled once.
    pub fn build(&self, path: &str, source: &str, libraries: &[&str]) -> &Self {
        static BUILT: Mutex<BTreeMap<String, Vec<u8>>> = Mutex::new(BTreeMap::new());
        let key = format!("{path} {libraries:?} {source}");
        let known = BUILT.lock().unwrap().get(&key).cloned();
        if let Some(bytes) = known {
            return self.file(path, bytes).mode(path, 0o755);
        }
        let links: String = libraries
            .iter()
            .map(|name| format!(" @/usr/lib/{name}"))
            .collect();
        self.compile(path, source, &format!("-Wl,-rpath-link,@/usr/lib{links}"));
        BUILT
            .lock()
            .unwrap()
            .insert(key, fs::read(self.path(path)).unwrap());
        self
    }

    pub fn library(&self, name: &str, libraries: &[&str]) -> &Self {
        self.build(&format!("usr/lib/{name}"), "", libraries)
    }

    pub fn executable(&self, path: &str, libraries: &[&str]) -> &Self {
        self.build(path, "int main() {}", libraries)
    }

    pub fn script(&self, path: &str, text: &str) -> &Self {
        self.file(path, text).mode(path, 0o755)
    }

    pub fn verbs(&self, providers: &[&str]) -> &Self {
        let marks = r#"const char a[] = "/usr/lib/libibverbs/lib%s-rdmav34.so", b[] = "/etc/libibverbs.d";"#;
        self.build("usr/lib/libibverbs.so.1", marks, &[]);
        for name in providers {
            self.library(&format!("libibverbs/lib{name}-rdmav34.so"), &[])
                .file(
                    &format!("etc/libibverbs.d/{name}.driver"),
                    format!("driver {name}\n"),
                );
        }
        self
    }

    /// After `verbs`.
    pub fn ucx(&self) -> &Self {
        self.library("libucs.so.0", &[])
            .build(
                "usr/lib/libucp.so.0",
                r#"const char version[] = "1.18.0";"#,
                &["libucs.so.0"],
            )
            .library("ucx/libuct_ib.so.0", &["libibverbs.so.1"])
    }

    pub fn libfabric(&self) -> &Self {
        self.library("libfabric.so.1", &[])
    }

    /// /bin/app, which starts MPI.
    pub fn mpi_app(&self, libraries: &[&str]) -> &Self {
        self.build(
            "bin/app",
            "int MPI_Init(); int main() { return MPI_Init(); }",
            libraries,
        )
    }

    /// Open MPI on `libraries`, and /bin/app on it.
    pub fn open_mpi_app(&self, libraries: &[&str]) -> &Self {
        let source = r#"int ompi_mpi_comm_world; const char ompi_version_string[] = "5.0.7"; int MPI_Init() {}"#;
        self.build("usr/lib/libmpi.so.40", source, libraries)
            .mpi_app(&["libmpi.so.40"])
    }

    fn mpich_family_app(&self, banner: &str, device: &str, libraries: &[&str]) -> &Self {
        let source = format!(
            r#"int MPIR_Dup_fn; int MPI_Init() {{}} const char *marks[] = {{{banner}, "{device}"}};"#
        );
        self.build("usr/lib/libmpi.so.12", &source, libraries)
            .mpi_app(&["libmpi.so.12"])
    }

    pub fn mpich_app(&self, device: &str, libraries: &[&str]) -> &Self {
        self.mpich_family_app(r#""MPICH Version:", "4.2.0""#, device, libraries)
    }

    pub fn intel_mpi_app(&self) -> &Self {
        self.mpich_family_app(r#""Intel(R) MPI Library""#, "ch4:ofi", &[])
    }

    pub fn nccl_app(&self) -> &Self {
        self.library("libnccl.so.2", &[])
            .executable("bin/app", &["libnccl.so.2"])
    }

    pub fn ucx_app(&self) -> &Self {
        self.ucx().executable("bin/app", &["libucp.so.0"])
    }

    pub fn python(&self) -> &Self {
        self.executable("usr/bin/python3", &[])
    }

    pub fn hostname(&self) -> &Self {
        self.executable("usr/bin/hostname", &[])
    }

    /// The devices, the loaded module, and its libraries.
    pub fn nvidia(&self, count: u32) -> &Self {
        for number in 0..count {
            let address = gpu_address(number);
            let information = format!(
                "Model: \t\t NVIDIA H100\nBus Location: \t {address}\nDevice Minor: \t {number}\n"
            );
            let mut config = [0; 64];
            config[..4].copy_from_slice(&[0xde, 0x10, 0x30, 0x23]);
            self.device(&format!("dev/nvidia{number}"))
                .file(
                    &format!("proc/driver/nvidia/gpus/{address}/information"),
                    information,
                )
                .file(&format!("sys/bus/pci/devices/{address}/config"), config);
        }
        let banner = format!(
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {DRIVER}  Sun Apr 13 04:50:56 UTC 2025\n"
        );
        self.device("dev/nvidiactl")
            .device("dev/nvidia-uvm")
            .file("sys/module/nvidia/version", format!("{DRIVER}\n"))
            .file("proc/driver/nvidia/version", banner)
            .driver_library("usr/lib", "libcuda", DRIVER)
            .driver_library("usr/lib", "libnvidia-ml", DRIVER)
    }

    /// Replaces any other version in `dir`, as a package would.
    pub fn driver_library(&self, dir: &str, name: &str, version: &str) -> &Self {
        let (link, file) = (format!("{dir}/{name}.so.1"), format!("{name}.so.{version}"));
        self.without_driver_library(dir, name).build(&link, "", &[]);
        fs::rename(self.path(&link), self.path(&format!("{dir}/{file}"))).unwrap();
        self.link(&link, file)
    }

    pub fn without_driver_library(&self, dir: &str, name: &str) -> &Self {
        let link = format!("{dir}/{name}.so.1");
        if let Ok(file) = fs::read_link(self.path(&link)) {
            self.remove(&link)
                .remove(&format!("{dir}/{}", file.display()));
        }
        self
    }

    pub fn off_the_bus(&self, gpu: u32) -> &Self {
        self.file(
            &format!("sys/bus/pci/devices/{}/config", gpu_address(gpu)),
            [0xff; 64],
        )
    }

    /// Each has eight render nodes, of which seven are platform devices. KFD lists only the real one.
    pub fn mi300(&self, count: u32) -> &Self {
        let topology = |node: u32, cores: u32, simds: u32, minor: u32| {
            self.file(
                &format!("sys/class/kfd/kfd/topology/nodes/{node}/properties"),
                format!("cpu_cores_count {cores}\nsimd_count {simds}\ndrm_render_minor {minor}\n"),
            );
        };
        topology(0, 96, 0, 0);
        for index in 0..count * 8 {
            let (minor, device) = (
                128 + index,
                format!("sys/class/drm/renderD{}/device", 128 + index),
            );
            self.device(&format!("dev/dri/renderD{minor}"));
            if index % 8 == 0 {
                self.file(&format!("{device}/vendor"), "0x1002\n");
                topology(1 + index / 8, 0, 1216, minor);
            } else {
                self.file(
                    &format!("{device}/modalias"),
                    format!("platform:amdgpu_xcp_{}\n", index - 1),
                );
            }
        }
        self.device("dev/kfd")
    }
}
