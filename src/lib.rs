//! SQL over wide CSV files, straight into libtorch tensors.
//!
//! A [`Session`] plans SQL into a [`Query`]. A query gives Arrow batches, a Parquet file, or a
//! [`Loader`] for a training loop.
//!
//! ```
//! use colfeed::{Session, Shuffle};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("houses.csv");
//! std::fs::write(&path, "rooms,area,price\n2,54.5,210\n3,80.0,305\n5,121.5,480\n")?;
//! let sql = "SELECT tensor(rooms .. area) AS features, price AS label FROM houses";
//! let query = Session::new().table("houses", &path).sql(sql)?;
//!
//! // `build_tensors` gives libtorch tensors in place of Arrow arrays.
//! let mut loader = query.loader().batch_size(2).shuffle(Shuffle::Window(10_000)).build_arrow()?;
//! let mut batch_sizes = Vec::new();
//! for batch in loader.epoch() {
//!     batch_sizes.push(batch?.num_rows());
//! }
//! assert_eq!(batch_sizes, [2, 1]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(missing_docs, clippy::missing_errors_doc)]

mod analysis;
mod atomic;
#[doc(hidden)]
pub mod binding;
#[doc(hidden)]
pub mod cli;
mod cluster;
mod error;
mod exec;
mod export;
mod features;
mod formats;
mod late;
mod loader;
mod pipeline;
mod query;
mod roles;
mod sort;
mod source;
mod sql;
mod store;
#[cfg(feature = "torch")]
mod torch;
#[cfg(feature = "torch")]
mod train;
mod transform;

pub use arrow;
#[cfg(feature = "torch")]
pub use tch;

pub use analysis::{ColumnSummary, Extreme, Finding, Histogram, Severity};
pub use colfeed_tensor::Dtype;
pub use error::{Error, ErrorKind, Location, Result};
pub use exec::Progress;
pub use export::{Compression, Export};
pub use features::fit::Fit;
pub use loader::{
    CacheEntry, CacheMode, Column, Device, DiskCache, Epoch, Loader, LoaderBuilder, Sample, Shuffle, Stats,
    Transfer, Vocabulary,
};
pub use query::{Batches, Query, QueryStream, Session};
pub use source::Inspection;
pub use sql::Parameter;
#[cfg(feature = "torch")]
pub use torch::{Batch, Ragged};
pub use transform::{Transform, TransformBuilder};

/// Runs the example in the manual's page on Rust.
#[cfg(all(doctest, feature = "torch"))]
#[doc = include_str!("../docs/rust.md")]
struct RustPage;
