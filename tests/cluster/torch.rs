//! A real PyTorch DataLoader.

use crate::lab::{Lab, N1};

/// Each item takes `mib` in the worker, and comes to the main process through /dev/shm.
fn loader(mib: u32) -> String {
    format!(
        r#"python3 -c "
import torch
class Items(torch.utils.data.Dataset):
    def __len__(self): return 2
    def __getitem__(self, index): return torch.ones({mib} << 20, dtype=torch.uint8)
for batch in torch.utils.data.DataLoader(Items(), num_workers=1): print('got a batch')""#
    )
}

#[test]
#[ignore = "needs guests with PyTorch: make test-torch"]
fn a_worker_that_is_killed_for_memory_is_named() {
    let lab = Lab::take();
    lab.run(&format!("srun -w n1 --mem=800M --preflight {}", loader(8))).is_left_alone().says("got a batch");
    let run = lab.run(&format!("srun -w n1 --mem=800M {}", loader(1000)));
    let pid = run.between("DataLoader worker (pid ", ")").trim_start_matches("s) ");
    run.fails()
        .says_once("FAIL oom-kill")
        .says(&format!("(pid {pid}), a child of rank 0"))
        .says("limit: 800 MiB");
}

#[test]
#[ignore = "needs guests with PyTorch: make test-torch"]
fn a_worker_that_finds_shm_full_is_explained() {
    let lab = Lab::take();
    lab.small_shm(N1, "size=64M");
    let run = lab.run(&format!("srun -w n1 --mem=1500M {}", loader(100)));
    run.fails().says("FAIL shm-small").says_once("FAIL shm-exhausted").never_says("oom-kill");
}
