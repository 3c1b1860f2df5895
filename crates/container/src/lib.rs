//! Container images, the binds that let their MPI use the fabric, and a PMI client to test the result.

pub mod binds;
pub mod image;
pub mod pmi;
