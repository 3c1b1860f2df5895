//! The ways in which squashfs compresses a block.

use super::span::damaged;
use std::io::{self, Read};

/// A dictionary is never larger than a block, which has at most 1 MiB.
const XZ_MEMORY_KIB: u32 = 16 << 10;

#[derive(Clone, Copy, Debug)]
pub enum Compression {
    Gzip,
    Lzo,
    Xz,
    Lz4,
    Zstd,
}

impl Compression {
    pub fn from_id(id: u64) -> io::Result<Self> {
        Ok(match id {
            1 => Self::Gzip,
            3 => Self::Lzo,
            4 => Self::Xz,
            5 => Self::Lz4,
            6 => Self::Zstd,
            _ => {
                return Err(io::Error::other(
                    "its compression is not gzip, lz4, lzo, xz or zstd. Build it again with one of these",
                ));
            }
        })
    }

    /// Stops at `most` bytes, whatever the block claims.
    pub fn expand(self, block: &[u8], most: u64) -> io::Result<Vec<u8>> {
        let mut out = Vec::new();
        let mut stream = |reader: &mut dyn Read| reader.take(most + 1).read_to_end(&mut out).ok();
        let length = match self {
            Self::Gzip => stream(&mut flate2::bufread::ZlibDecoder::new(block)),
            Self::Xz => stream(&mut lzma_rust2::XzReader::new_mem_limit(
                block,
                false,
                XZ_MEMORY_KIB,
            )),
            Self::Zstd => zstd(block, most).map(|bytes| {
                out = bytes;
                out.len()
            }),
            Self::Lz4 => {
                out.resize(most as usize, 0);
                lz4_flex::block::decompress_into(block, &mut out).ok()
            }
            Self::Lzo => {
                out.resize(most as usize, 0);
                lzokay::decompress::decompress(block, &mut out).ok()
            }
        };
        let length = length.filter(|length| (1..=most).contains(&(*length as u64)));
        out.truncate(length.ok_or_else(|| damaged("a block cannot be decompressed"))?);
        Ok(out)
    }
}

/// Not as a stream, which would first fill a window as large as the block claims.
fn zstd(mut block: &[u8], most: u64) -> Option<Vec<u8>> {
    use ruzstd::decoding::{BlockDecodingStrategy::UptoBytes, FrameDecoder};
    let mut frame = FrameDecoder::new();
    frame.init(&mut block).ok()?;
    let is_finished = frame
        .decode_blocks(&mut block, UptoBytes(most as usize + 1))
        .ok()?;
    is_finished.then(|| frame.collect())?
}
