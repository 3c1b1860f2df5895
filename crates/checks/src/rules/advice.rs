//! How to give a container what it lacks, in the syntax of its own runtime.

use crate::probe::surroundings::{Runtime, Surroundings};

/// What a container can lack.
#[derive(Clone, Copy)]
pub enum Lack {
    Shm,
    Memlock,
    RdmaDevices,
    Gpus,
    Network,
    Environment,
}

/// Returns the advice that gives the container what it lacks.
pub fn give(surroundings: &Surroundings, lack: Lack) -> &'static str {
    use Runtime::{Apptainer, Bundle, Enroot, Podman};
    match (surroundings.runtime.as_ref(), lack) {
        (Some(Apptainer), Lack::Shm) => {
            "leave out --contain, --containall and --compat, or add --bind /dev/shm"
        }
        (Some(Enroot), Lack::Shm) => "add --container-mounts=/dev/shm:/dev/shm to srun",
        (Some(Bundle), Lack::Shm) => {
            "give /dev/shm a larger size= in the bundle's config.json, or bind the node's /dev/shm"
        }
        (_, Lack::Shm) => "give the container --shm-size=16g or --ipc=host",

        (Some(Apptainer | Enroot), Lack::Memlock) => {
            "the container inherits the limit, so raise it outside the container (admins: LimitMEMLOCK=infinity in slurmd.service)"
        }
        (Some(Bundle), Lack::Memlock) => "set RLIMIT_MEMLOCK in the bundle's config.json",
        (_, Lack::Memlock) => "give the container --ulimit memlock=-1",

        (Some(Apptainer), Lack::RdmaDevices) => {
            "leave out --contain, --containall and --compat, or keep them and add --bind /dev/infiniband"
        }
        (Some(Enroot), Lack::RdmaDevices) => {
            "add --container-mounts=/dev/infiniband:/dev/infiniband to srun"
        }
        (Some(Bundle), Lack::RdmaDevices) => "bind /dev/infiniband in the bundle's config.json",
        (_, Lack::RdmaDevices) => {
            "give the container the devices: --device=/dev/infiniband, or bind /dev/infiniband"
        }

        (Some(Apptainer), Lack::Gpus) => "add --nv, or --rocm for AMD GPUs",
        (Some(Enroot), Lack::Gpus) => {
            "set NVIDIA_VISIBLE_DEVICES=all and NVIDIA_DRIVER_CAPABILITIES=compute,utility"
        }
        (Some(Bundle), Lack::Gpus) => {
            "add the GPUs to the bundle's config.json, unless the runtime does that itself"
        }
        (Some(Podman), Lack::Gpus) => {
            "give the container the GPUs: --device=nvidia.com/gpu=all, or for AMD GPUs --device=/dev/kfd --device=/dev/dri"
        }
        (_, Lack::Gpus) => {
            "give the container the GPUs: --gpus all (Docker), NVIDIA_VISIBLE_DEVICES=all (enroot), --nv or --rocm (Apptainer)"
        }

        (Some(Apptainer), Lack::Network) => "leave out --net",
        (Some(Bundle), Lack::Network) => {
            "take the network namespace out of the bundle's config.json"
        }
        (_, Lack::Network) => "give the container the host's network: --network=host",

        (Some(Apptainer), Lack::Environment) => "leave out --cleanenv, --containall and --compat",
        (Some(Podman), Lack::Environment) => "give the container --env-host",
        (_, Lack::Environment) => {
            "keep the task's environment: no --cleanenv, --clearenv or env -i"
        }
    }
}
