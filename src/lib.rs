//! SQL over wide CSV files, straight into libtorch tensors.
//!
//! A [`Session`] plans SQL into a [`Query`]. A query gives Arrow batches, a Parquet file, or a
//! [`Loader`] for a training loop.
//!
//! ```no_run
//! # fn main() -> colfeed::Result<()> {
//! use colfeed::{Session, Shuffle};
//!
//! let sql = "SELECT tensor(Col4 .. Col1620 EXCLUDE (Col29)) AS features, Col29 AS label FROM data";
//! let query = Session::new().table("data", "dataset.csv").sql(sql)?;
//! let mut loader = query.loader().batch_size(100).shuffle(Shuffle::Window(10_000)).build()?;
//! for batch in loader.epoch() {
//!     println!("{:?}", batch?["features"]);
//! }
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]

mod atomic;
#[doc(hidden)]
pub mod binding;
mod check;
#[cfg(feature = "cluster")]
#[doc(hidden)]
pub mod cluster;
mod csv;
mod error;
mod export;
mod interrupt;
mod loader;
mod memory;
mod names;
mod query;
mod run;
mod runtime;
mod scan;
mod session;
mod sql;
mod store;
mod tensor;
#[cfg(feature = "torch")]
mod torch;
mod versioned;

pub use arrow;
#[cfg(feature = "torch")]
pub use tch;

pub use check::{Finding, Severity};
pub use error::{Error, ErrorKind, Location, Result};
pub use export::{Compression, Export};
pub use loader::{
    CacheEntry, CacheMode, Column, Device, DiskCache, Epoch, Loader, LoaderBuilder, Sample, Shuffle, Stats,
    Transfer, Vocabulary,
};
pub use query::{Batches, Query, QueryStream};
pub use scan::Inspection;
pub use session::Session;
pub use sql::Fit;
pub use tensor::Dtype;
#[cfg(feature = "torch")]
pub use torch::Batch;
