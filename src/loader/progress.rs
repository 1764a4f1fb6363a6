//! Where a loader is. The loader and its current epoch share this.

use arrow::datatypes::SchemaRef;

use super::Stats;
use crate::error::{Error, Result};

/// Where a loader is.
#[derive(Clone, Copy)]
pub struct EpochPosition {
    /// From 0.
    pub epoch: u64,
    /// How much of the epoch the consumers of all ranks have taken.
    pub position: u64,
    /// Whether a pass over `epoch` has begun, so that the next one moves on.
    pub begun: bool,
}

impl EpochPosition {
    pub(super) fn before(epoch: u64, position: u64) -> Self {
        Self { epoch, position, begun: false }
    }
}

pub(crate) struct LoaderProgress {
    pub place: EpochPosition,
    /// Changes whenever the running pass has to end.
    pub passes: u64,
    pub batch_size: usize,
    pub schema: SchemaRef,
    /// Once a batch has been made, the types must not change.
    schema_is_fixed: bool,
    pub stats: Stats,
}

impl LoaderProgress {
    pub fn new(batch_size: usize, schema: SchemaRef) -> Self {
        Self {
            place: EpochPosition::before(0, 0),
            passes: 0,
            batch_size,
            schema,
            schema_is_fixed: false,
            stats: Stats::default(),
        }
    }

    pub fn move_to(&mut self, place: EpochPosition) {
        self.place = place;
        self.passes += 1;
    }

    fn move_on(&mut self) {
        self.move_to(EpochPosition::before(self.place.epoch.wrapping_add(1), 0));
    }

    pub fn begin_pass(&mut self) {
        if self.place.begun {
            self.move_on();
        }
        (self.place.begun, self.stats) = (true, Stats::default());
    }

    pub fn finish_epoch(&mut self, left_out_rows: u64) {
        self.stats.left_out_rows = left_out_rows;
        self.move_on();
    }

    pub fn fix_schema(&mut self, schema: SchemaRef) -> Result<()> {
        if self.schema_is_fixed && self.schema != schema {
            return Err(Error::data(
                "a column's type was widened after batches were handed out. Build the loader again",
            ));
        }
        (self.schema, self.schema_is_fixed) = (schema, true);
        Ok(())
    }
}
