//! How far a loader has got. The loader and its current epoch share this state.

use arrow::datatypes::SchemaRef;

use super::Stats;
use crate::error::{Error, Result};

/// The point that a loader has reached in its sequence of epochs.
#[derive(Clone, Copy)]
pub struct EpochPosition {
    /// The epoch's number, counted from 0.
    pub epoch: u64,
    /// How many of the epoch's rows have been taken, counted over all ranks.
    pub position: u64,
    /// Whether a pass over `epoch` has begun. If so, the next pass starts the following epoch.
    pub begun: bool,
    /// Whether `epoch` is in the row order of release 0.1.0, because it was restored from a state of that time.
    pub old_order: bool,
}

impl EpochPosition {
    /// The point from which the next pass will run `epoch`, starting at `position`.
    pub(super) fn before(epoch: u64, position: u64) -> Self {
        Self { epoch, position, begun: false, old_order: false }
    }
}

/// What changes as a loader is used. A *pass* is one [`super::Epoch`] iterator. It covers a whole epoch, or
/// the rest of one after a restore.
pub(crate) struct LoaderProgress {
    pub current: EpochPosition,
    /// Goes up whenever the loader is moved. A running pass ends when it sees that this has changed.
    pub generation: u64,
    pub batch_size: usize,
    pub schema: SchemaRef,
    /// Set when the first batch is planned. From then on, the columns' types must not change.
    schema_is_fixed: bool,
    pub stats: Stats,
}

impl LoaderProgress {
    pub fn new(batch_size: usize, schema: SchemaRef) -> Self {
        Self {
            current: EpochPosition::before(0, 0),
            generation: 0,
            batch_size,
            schema,
            schema_is_fixed: false,
            stats: Stats::default(),
        }
    }

    /// Moves the loader, which ends any running pass.
    pub fn move_to(&mut self, position: EpochPosition) {
        self.current = position;
        self.generation += 1;
    }

    fn move_to_next_epoch(&mut self) {
        self.move_to(EpochPosition::before(self.current.epoch.wrapping_add(1), 0));
    }

    /// Records that a pass begins. If the last pass was left unfinished, the rest of its epoch is skipped.
    pub fn begin_pass(&mut self) {
        if self.current.begun {
            self.move_to_next_epoch();
        }
        self.current.begun = true;
        self.stats = Stats::default();
    }

    pub fn finish_epoch(&mut self, left_out_rows: u64) {
        self.stats.left_out_rows = left_out_rows;
        self.move_to_next_epoch();
    }

    /// Records the schema of a planned batch. The first may differ from the schema that the loader was built
    /// with, since a run can widen a type. Every later one must equal the first.
    pub fn fix_schema(&mut self, schema: SchemaRef) -> Result<()> {
        if self.schema_is_fixed && self.schema != schema {
            return Err(Error::data(
                "a column's type was widened after batches were handed out. Build the loader again",
            ));
        }
        self.schema = schema;
        self.schema_is_fixed = true;
        Ok(())
    }
}
