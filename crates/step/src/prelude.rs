//! What `std` would have put in scope.

pub use alloc::string::String;
pub use alloc::vec::Vec;
pub use core::time::Duration;
