//! The readers of .sif and .sqsh files, reached the way `mpi --image` reaches them.

use super::target::{Target, assert_is_text};
use checks::files::Root;
use container::binds::image_env;
use container::image::Image;
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

/// Between the images of one input.
const NEXT_IMAGE: &[u8] = b"\x1cnext\x1c";
/// Uncompressed, so that an edit reaches the tables and the script.
const PLAIN: &str = "-noI -noD -noF";
const MAKE_IMAGE: &str = r#"set -e; dir=$(mktemp -d); trap 'rm -r "$dir"' EXIT; cd "$dir"
mkdir -p root/.singularity.d/env root/lib; cd root
printf 'A=/lib\nexport LD_LIBRARY_PATH="${A}:${B:-"/b"}:$LD_LIBRARY_PATH"\n' > .singularity.d/env/90-environment.sh
truncate -s 4096 lib/sparse; echo tail >> lib/sparse; ln lib/sparse hard; ln -s lib/sparse soft; mkfifo fifo
[ "$1" = -noI ] || yes text | head -c 9000 > lib/blocks
mksquashfs . ../image -b 4096 -nopad -no-xattrs -all-root -all-time 0 -mkfs-time 0 "$@" >/dev/null; cat ../image"#;

pub const TARGETS: &[Target] = &[
    Target {
        name: "sif",
        run: read_images,
        seed: || sif(&squashfs(PLAIN)),
    },
    Target {
        name: "squashfs",
        run: read_images,
        seed: || squashfs(PLAIN),
    },
    Target {
        name: "squashfs-compressed",
        run: read_images,
        seed: || compressed().join(NEXT_IMAGE),
    },
];

fn squashfs(options: &str) -> Vec<u8> {
    let made = Command::new("sh")
        .args(["-c", MAKE_IMAGE, "sh"])
        .args(options.split(' '))
        .output()
        .unwrap();
    assert!(
        made.status.success(),
        "run `make tools`: {}",
        String::from_utf8_lossy(&made.stderr)
    );
    made.stdout
}

fn compressed() -> [Vec<u8>; 5] {
    ["gzip", "lz4", "lzo", "xz", "zstd"].map(|name| squashfs(&format!("-comp {name}")))
}

fn sif(root: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; 128 + 585];
    bytes[32..41].copy_from_slice(b"SIF_MAGIC");
    let descriptor = [
        (0, 0x1_0000_4004),
        (17, bytes.len()),
        (25, root.len()),
        (201, 1),
        (205, 2),
    ];
    for (at, value) in [(88, 1), (96, 128)]
        .into_iter()
        .chain(descriptor.map(|(at, value)| (128 + at, value)))
    {
        bytes[at..at + 8].copy_from_slice(&value.to_le_bytes());
    }
    [&bytes, root].concat()
}

fn read_images(input: &[u8]) {
    let mut start = 0;
    for end in memchr::memmem::find_iter(input, NEXT_IMAGE)
        .take(4)
        .chain([input.len()])
    {
        if let Err(why) = read_image(&input[start..end]) {
            assert_is_text(&why);
        }
        start = end + NEXT_IMAGE.len();
    }
}

/// The image's library path.
fn read_image(bytes: &[u8]) -> Result<Option<String>, String> {
    let mut file = File::from(memfd_create(c"input", MFdFlags::empty()).unwrap());
    file.write_all(bytes).unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let image = Arc::new(Image::open(path.as_ref()).map_err(|error| error.to_string())?);
    let root = Root::packed(image.clone());
    let mut paths = vec![Path::new("/").to_owned()];
    // Directories can form a circle.
    for _ in 0..64 {
        let Some(path) = paths.pop() else { break };
        paths.extend(
            root.list(&path)
                .unwrap_or_default()
                .iter()
                .map(|name| path.join(name)),
        );
        if let Ok((file, metadata)) = root.open(&path) {
            assert_eq!(file.metadata().unwrap().len(), metadata.size());
        }
    }
    let dirs = image_env::library_path(&root);
    image.was_readable().map_err(|error| error.to_string())?;
    dirs
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An edit that changes the length moves every table, and so seldom gets past the header.
    #[test]
    fn every_seed_is_read_and_no_changed_byte_breaks_the_reader() {
        for seed in compressed().into_iter().chain([sif(&squashfs(PLAIN))]) {
            assert_eq!(read_image(&seed), Ok(Some("/lib:/b".into())));
            for at in 0..seed.len() {
                for byte in [0, 0xff, seed[at] ^ 1] {
                    read_images(&[&seed[..at], &[byte], &seed[at + 1..]].concat());
                }
            }
        }
    }
}
