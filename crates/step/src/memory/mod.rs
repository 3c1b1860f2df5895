//! A job's memory: what a kill was and what to do about it, what the job needs, and a second try with more.

pub mod advice;
pub mod growth;
pub mod kill;
pub mod meter;
pub mod report;
pub mod requeue;
pub mod sample;
pub mod thrashing;
