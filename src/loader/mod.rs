//! Turns a query's rows into batches for a training loop. Arrow goes in, and Arrow comes out to a
//! [`Delivery`], which may make tensors of it.

mod builder;
mod chunks;
mod epoch;
mod order;
mod schema;
mod stats;
mod streamed;
mod task;

use std::sync::Arc;

use arrow::array::RecordBatch;
use parking_lot::Mutex;

pub use builder::{Device, LoaderBuilder, Transfer};
#[cfg(feature = "torch")]
pub(crate) use chunks::bytes_of;
pub use epoch::Epoch;
pub use order::Shuffle;
pub use schema::Column;
pub use stats::Stats;

use crate::error::{Error, Result};
use crate::memory::Pool;
use crate::query::{Form, Query};
use crate::run::Meters;
use builder::Settings;

/// The last step of a delivery, which runs on the consumer's thread.
pub(crate) type Handover<B> = Box<dyn FnOnce() -> Result<B> + Send>;

/// Turns an Arrow batch into what the loader yields.
pub(crate) trait Delivery<B>: Send + Sync {
    /// Where batches should be put together.
    fn pool(&self) -> &Pool;
    /// Whether `stage` does work that should start before the batch is asked for.
    fn stages_ahead(&self) -> bool;
    /// Each numeric column of `batch` is in `pool`'s memory, and nothing else refers to it.
    fn stage(&self, batch: RecordBatch) -> Result<Handover<B>>;
}

struct AsArrow(Pool);

impl Delivery<RecordBatch> for AsArrow {
    fn pool(&self) -> &Pool {
        &self.0
    }

    fn stages_ahead(&self) -> bool {
        false
    }

    fn stage(&self, batch: RecordBatch) -> Result<Handover<RecordBatch>> {
        Ok(Box::new(|| Ok(batch)))
    }
}

/// Yields a query's rows as batches of type `B`, one epoch at a time.
pub struct Loader<B> {
    shared: Arc<Shared<B>>,
}

struct Shared<B> {
    query: Query,
    form: Form,
    settings: Settings,
    delivery: Box<dyn Delivery<B>>,
    meters: Arc<Meters>,
    progress: Mutex<Progress>,
}

struct Progress {
    /// The number of the next pass.
    next_epoch: u64,
    /// Passes begun. A pass ends when a later one begins.
    passes: u64,
    batch_size: usize,
    schema: arrow::datatypes::SchemaRef,
    /// Whether a batch has gone out, after which the types must not change.
    schema_is_fixed: bool,
    stats: Stats,
}

impl<B: 'static> Loader<B> {
    /// Starts the next epoch, even if the last one was not finished.
    pub fn epoch(&mut self) -> Epoch<B> {
        Epoch::begin(self.shared.clone())
    }

    /// Makes `epoch` the number of the next pass, which decides its order. The first is 0.
    pub fn set_epoch(&mut self, epoch: u64) {
        self.shared.progress.lock().next_epoch = epoch;
    }

    /// Changes the size from the next batch on, also in the middle of an epoch.
    pub fn set_batch_size(&mut self, rows: usize) -> Result<()> {
        self.shared.progress.lock().batch_size = checked_batch_size(rows)?;
        Ok(())
    }

    /// The columns of each batch. It is known before the first one.
    pub fn schema(&self) -> Vec<Column> {
        self.shared.progress.lock().schema.fields().iter().map(|field| Column::of(field)).collect()
    }

    /// Counts and times of the current epoch, or the last.
    pub fn stats(&self) -> Stats {
        self.shared.progress.lock().stats.clone()
    }
}

fn checked_batch_size(rows: usize) -> Result<usize> {
    if rows == 0 { Err(Error::setting("the batch size must be at least 1")) } else { Ok(rows) }
}
