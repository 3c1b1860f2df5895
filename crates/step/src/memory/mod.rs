//! A job's memory: what a kill was and what to do about it, and what the job needs.

pub mod advice;
pub mod ceiling;
pub mod growth;
pub mod kill;
pub mod meter;
pub mod other_steps;
pub mod report;
pub mod sample;
pub mod thrashing;
