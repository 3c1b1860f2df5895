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
    /// `id` is the number by which the superblock names the compression.
    pub fn from_id(id: u64) -> io::Result<Self> {
        match id {
            1 => Ok(Self::Gzip),
            3 => Ok(Self::Lzo),
            4 => Ok(Self::Xz),
            5 => Ok(Self::Lz4),
            6 => Ok(Self::Zstd),
            _ => Err(io::Error::other(
                "its compression is not gzip, lz4, lzo, xz or zstd. Build it again with one of these",
            )),
        }
    }

    /// Decompresses a block. It stops at `most` bytes, whatever the block claims.
    pub fn expand(self, block: &[u8], most: u64) -> io::Result<Vec<u8>> {
        let expanded = match self {
            Self::Gzip => read_stream(flate2::bufread::ZlibDecoder::new(block), most),
            Self::Xz => xz(block, most),
            Self::Zstd => zstd(block, most),
            Self::Lz4 => lz4(block, most),
            Self::Lzo => lzo(block, most),
        };
        match expanded {
            Some(bytes) if (1..=most).contains(&(bytes.len() as u64)) => Ok(bytes),
            _ => Err(damaged("a block cannot be decompressed")),
        }
    }
}

/// This reads one byte more than `most`, so that the caller notices a block that is too large.
fn read_stream(reader: impl Read, most: u64) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(most + 1).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

fn xz(block: &[u8], most: u64) -> Option<Vec<u8>> {
    let allows_several_streams = false;
    let reader = lzma_rust2::XzReader::new_mem_limit(block, allows_several_streams, XZ_MEMORY_KIB);
    read_stream(reader, most)
}

fn lz4(block: &[u8], most: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![0; most as usize];
    let length = lz4_flex::block::decompress_into(block, &mut bytes).ok()?;
    bytes.truncate(length);
    Some(bytes)
}

fn lzo(block: &[u8], most: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![0; most as usize];
    let length = lzokay::decompress::decompress(block, &mut bytes).ok()?;
    bytes.truncate(length);
    Some(bytes)
}

/// This does not read a stream, which would first fill a window as large as the block claims.
fn zstd(mut block: &[u8], most: u64) -> Option<Vec<u8>> {
    use ruzstd::decoding::{BlockDecodingStrategy::UptoBytes, FrameDecoder};
    let mut frame = FrameDecoder::new();
    frame.init(&mut block).ok()?;
    let is_finished = frame
        .decode_blocks(&mut block, UptoBytes(most as usize + 1))
        .ok()?;
    if !is_finished {
        return None;
    }
    frame.collect()
}
