//! One verdict for a node's tasks (`board`), and one for a step's nodes (the rest).

mod board;
pub mod client;
mod compare;
pub mod port;
pub mod server;
pub mod tally;
pub mod wire;

pub use board::{Board, NodeVerdict, turn_to_end};
