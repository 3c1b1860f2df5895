//! The need `ping`: each node exchanges real RDMA packets with its two neighbours in a ring.

pub mod messages;
pub mod node;
pub mod pairing;
pub mod ring;
