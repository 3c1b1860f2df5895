//! One verdict for a node's tasks (`board`), and one verdict and one account for a step's nodes.

pub mod account;
mod board;
pub mod client;
mod compare;
mod copies;
pub mod ending;
mod links;
mod merged;
pub mod ping;
pub mod port;
pub mod server;
pub mod tally;
pub mod twin;
pub mod wire;

pub use board::{Board, NodeVerdict, turn_to_end};
