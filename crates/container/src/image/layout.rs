//! The records of squashfs 4.0, with the fields that we read.

use super::span::Field;

/// The superblock starts the file system.
pub mod superblock {
    use crate::image::span::Field;

    pub const LENGTH: u64 = 96;
    pub const BLOCK_SIZE: Field = Field::u32_at(12);
    pub const COMPRESSION: Field = Field::u16_at(20);
    pub const VERSION: Field = Field::u32_at(28);
    pub const ROOT_INODE: Field = Field::u64_at(32);
    pub const BYTES_USED: Field = Field::u64_at(40);
    pub const INODE_TABLE: Field = Field::u64_at(64);
    pub const DIRECTORY_TABLE: Field = Field::u64_at(72);
    pub const FRAGMENT_TABLE: Field = Field::u64_at(80);

    /// The major version is in the low half of `VERSION`, and the minor one in the high half.
    pub const VERSION_4_0: u64 = 4;
}

/// This word comes before each block of a table.
pub mod table_block_header {
    use crate::image::span::Field;

    pub const LENGTH: u64 = 2;
    pub const WORD: Field = Field::u16_at(0);

    pub const SIZE_MASK: u64 = 0x7fff;
    pub const UNCOMPRESSED: u64 = 0x8000;
}

/// A file's inode ends with one such word for each of its blocks.
pub mod data_block_size {
    use crate::image::span::Field;

    pub const LENGTH: u64 = 4;
    pub const WORD: Field = Field::u32_at(0);

    pub const SIZE_MASK: u64 = 0xff_ffff;
    pub const UNCOMPRESSED: u64 = 1 << 24;
    pub const HOLE: u64 = 0;
}

/// Every inode starts with this header. Its type tells which record follows.
pub mod inode_header {
    use crate::image::span::Field;

    pub const LENGTH: u64 = 16;
    pub const TYPE: Field = Field::u16_at(0);
    pub const PERMISSIONS: Field = Field::u16_at(2);
    pub const NUMBER: Field = Field::u32_at(12);
}

/// Each type has a second, extended form.
pub mod inode_type {
    pub const DIRECTORY: u64 = 1;
    pub const FILE: u64 = 2;
    pub const LINK: u64 = 3;
    /// Devices, pipes and sockets have the types in this range, and in the extended one.
    pub const FIRST_SPECIAL: u64 = 4;
    pub const LAST_SPECIAL: u64 = 7;
    pub const EXTENDED_DIRECTORY: u64 = 8;
    pub const EXTENDED_FILE: u64 = 9;
    pub const EXTENDED_LINK: u64 = 10;
    pub const FIRST_EXTENDED_SPECIAL: u64 = 11;
    pub const LAST_EXTENDED_SPECIAL: u64 = 14;
}

/// One form of a directory's inode, after the header.
pub struct DirectoryInode {
    pub length: u64,
    pub size: Field,
    pub block: Field,
    pub offset: Field,
}

pub const BASIC_DIRECTORY: DirectoryInode = DirectoryInode {
    length: 16,
    size: Field::u16_at(8),
    block: Field::u32_at(0),
    offset: Field::u16_at(10),
};
pub const EXTENDED_DIRECTORY: DirectoryInode = DirectoryInode {
    length: 24,
    size: Field::u32_at(4),
    block: Field::u32_at(8),
    offset: Field::u16_at(18),
};

/// One form of a file's inode, after the header.
pub struct FileInode {
    pub length: u64,
    pub size: Field,
    pub start: Field,
    pub fragment: Field,
    pub fragment_offset: Field,
}

pub const BASIC_FILE: FileInode = FileInode {
    length: 16,
    size: Field::u32_at(12),
    start: Field::u32_at(0),
    fragment: Field::u32_at(4),
    fragment_offset: Field::u32_at(8),
};
pub const EXTENDED_FILE: FileInode = FileInode {
    length: 40,
    size: Field::u64_at(8),
    start: Field::u64_at(0),
    fragment: Field::u32_at(28),
    fragment_offset: Field::u32_at(32),
};

/// Both forms of a link's inode go on like this after the header. The target follows.
pub mod link_inode {
    use crate::image::span::Field;

    pub const LENGTH: u64 = 8;
    pub const TARGET_SIZE: Field = Field::u32_at(4);
}

/// This starts a run of directory entries whose inodes lie in one block.
pub mod directory_run {
    use crate::image::span::Field;

    pub const LENGTH: u64 = 12;
    pub const COUNT_MINUS_ONE: Field = Field::u32_at(0);
    pub const INODE_BLOCK: Field = Field::u32_at(4);
}

/// The name follows each directory entry.
pub mod directory_entry {
    use crate::image::span::Field;

    pub const LENGTH: u64 = 8;
    pub const INODE_OFFSET: Field = Field::u16_at(0);
    pub const NAME_SIZE_MINUS_ONE: Field = Field::u16_at(6);
}

/// Each entry of this index points to a block of fragment entries.
pub mod fragment_index {
    use crate::image::span::Field;

    pub const LENGTH: u64 = 8;
    pub const BLOCK: Field = Field::u64_at(0);
}

/// A fragment is a data block that holds the tails of several files.
pub mod fragment_entry {
    use crate::image::span::Field;

    pub const LENGTH: u64 = 16;
    pub const START: Field = Field::u64_at(0);
    pub const SIZE_WORD: Field = Field::u32_at(8);
}
