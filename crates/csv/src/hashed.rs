//! The builder for `hash_bucket` over text columns. It hashes cells in place, and builds no string array.

use arrow_array::{ArrayRef, BinaryArray};
use colfeed_tensor::{Buckets, Dtype, OutputBuffer, Packed, TensorType, primitive};

use crate::Dialect;
use crate::cell::{has_no_wrapping, unquote};
use crate::columns::{ColumnBuilder, IndexedRows, TypeMismatch};
use crate::numbers::{ColumnSelection, NumberParser};

/// Builds a row-major int64 tensor that has the bucket id of each selected cell.
pub(crate) struct HashedColumn<'a> {
    pub selection: &'a ColumnSelection,
    pub buckets: Buckets,
    pub ids: OutputBuffer<i64>,
}

/// The slow path: the id of a cell that may be padded, quoted or missing. Returns `None` if it is not
/// UTF-8.
fn id_of(written: &[u8], dialect: &Dialect, buckets: Buckets) -> Option<i64> {
    let text = unquote(written);
    let text = if dialect.is_named_null(&text) { "" } else { str::from_utf8(&text).ok()? };
    Some(buckets.id(text.as_bytes()))
}

impl ColumnBuilder for HashedColumn<'_> {
    fn append(&mut self, step: &IndexedRows, _: &mut NumberParser) -> Result<(), TypeMismatch> {
        let (text, width, buckets) = (step.index.text(), self.selection.columns.len(), self.buckets);
        let mut ids = &mut self.ids[step.rows_before * width..];
        for (at, row) in step.index.rows.iter().enumerate() {
            for run in &self.selection.runs {
                let bounds = &step.index.bounds(row)[run.start..=run.end];
                let run_ids = ids.split_off_mut(..run.len()).expect("there is room for each row");
                let needs_no_check =
                    step.dialect.nulls.is_none() && step.index.joined_cells(row, run).is_ascii();
                for ((column, ends), id) in run.clone().zip(bounds.windows(2)).zip(run_ids) {
                    let written = &text[ends[0] as usize + 1..ends[1] as usize];
                    *id = match needs_no_check && has_no_wrapping(written) {
                        true => buckets.id(written),
                        false => {
                            id_of(written, step.dialect, buckets).ok_or(TypeMismatch { row: at, column })?
                        }
                    };
                }
            }
        }
        Ok(())
    }

    fn finish(self: Box<Self>, rows: usize) -> ArrayRef {
        let width = self.selection.columns.len();
        let elements = primitive(self.ids.freeze(rows * width));
        Packed { elements, notes: BinaryArray::new_null(rows) }
            .into_column(&TensorType::flat(Dtype::Int64, width))
    }
}
