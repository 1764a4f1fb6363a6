//! One test binary, because linking DataFusion is slow.

mod cache;
mod check;
mod cli;
mod dialects;
mod export;
mod faults;
mod fits;
mod hashing;
mod layers;
mod limits;
mod loader;
mod manual;
mod ranks;
mod ready_queries;
mod real_files;
mod resume;
mod sources;
mod sql_files;
mod streams;
mod support;
#[cfg(feature = "torch")]
mod tensors;
#[cfg(feature = "torch")]
mod training;
mod transform;
