//! Counts the different values of the columns that may be a label, a category or an id.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use colfeed_common::is_named_like_id;
use colfeed_csv::as_missing_text;
use colfeed_tensor::{
    Flattened, ScanProjection, are_vectors, flatten, innermost, is_written_vector, list_item, split_vectors,
};
use futures::executor::block_on_stream;

use super::starter_query::label_rank;
use super::{ColumnFacts, JOBS_INSPECTED};
use crate::error::Result;
use crate::exec::{RunContext, cancel, in_order};
use crate::source::Table;

/// A column's values are counted until it has had this many different ones.
const MAX_VALUES: usize = 1000;
/// In a table with more columns, only those at its ends and those with telling names or types are counted.
const NARROW_COLUMNS: usize = 200;
const END_COLUMNS: usize = 3;

/// What the inspected rows of one column hold.
#[derive(Default)]
pub(in crate::source) struct ValueCounts {
    /// How often each value occurs, as text. It is complete only if not `has_many`.
    pub counts: HashMap<String, u64>,
    pub has_many: bool,
    /// The rows that have a value.
    pub rows: u64,
    /// The spelling of a missing value that a text column has, such as `NA`. It is not among the `counts`.
    pub missing_text: Option<&'static str>,
    /// Whether some integer is not the one before it plus one.
    pub has_jumps: bool,
    last_integer: Option<i64>,
    /// The length of the column's vectors, whether they are lists or written as text. `Some(None)` if it varies.
    pub vector_length: Option<Option<usize>>,
}

impl ValueCounts {
    /// The number of different values, unless there were too many to count.
    pub fn distinct(&self) -> Option<usize> {
        (!self.has_many).then_some(self.counts.len())
    }

    fn add(&mut self, values: &ArrayRef) -> Result<()> {
        if list_item(values.data_type()).is_some() {
            return if innermost(values.data_type()).is_numeric() {
                self.add_vectors(values)
            } else {
                Ok(())
            };
        }
        if values.data_type().is_integer() && !self.has_jumps {
            for value in cast(values, &DataType::Int64)?.as_primitive::<Int64Type>() {
                self.has_jumps |=
                    value.is_none() || self.last_integer.is_some_and(|last| last.checked_add(1) != value);
                self.last_integer = value;
            }
        }
        let is_text = !values.data_type().is_numeric();
        if self.has_many && !is_text {
            return Ok(());
        }
        let texts = cast(values, &DataType::Utf8)?;
        let texts = texts.as_string::<i32>();
        let vectors = texts.iter().flatten().filter(|text| is_text && is_written_vector(text)).count();
        if are_vectors(vectors, texts.len() - texts.null_count()) {
            return self.add_vectors(&split_vectors(texts.iter()));
        }
        for text in texts.iter().flatten() {
            if let Some(spelling) = as_missing_text(text.as_bytes()) {
                self.missing_text = Some(spelling);
                continue;
            }
            self.rows += 1;
            if let Some(count) = self.counts.get_mut(text) {
                *count += 1;
            } else if self.counts.len() < MAX_VALUES {
                self.counts.insert(text.to_owned(), 1);
            } else {
                self.has_many = true;
            }
        }
        Ok(())
    }

    fn add_vectors(&mut self, lists: &ArrayRef) -> Result<()> {
        if lists.null_count() < lists.len() {
            let length =
                if let Flattened::Even(_, length) = flatten(lists, 1)? { Some(length) } else { None };
            self.vector_length =
                Some(length.filter(|_| self.vector_length.is_none_or(|known| known == length)));
        }
        Ok(())
    }
}

/// Fills in the `values` of `columns`, which are those of `table`, from its first rows.
pub(super) fn count_values(
    table: Arc<dyn Table>,
    columns: &mut [ColumnFacts],
    run: &RunContext,
) -> Result<()> {
    let width = columns.len();
    let is_counted = |at: &usize| {
        let column = &columns[*at];
        let is_telling = width <= NARROW_COLUMNS
            || !(END_COLUMNS..width - END_COLUMNS).contains(at)
            || label_rank(&column.name).is_some()
            || is_named_like_id(&column.name);
        column.is_usable
            && (column.is_text()
                || list_item(&column.data_type).is_some()
                || column.is_number() && is_telling)
    };
    let counted: Vec<usize> = (0..width).filter(is_counted).collect();
    let projections = counted.iter().copied().map(ScanProjection::Column).collect();
    let jobs = table.clone().read(projections, table.origin().everything(), run);
    let bytes_of = |morsel: &crate::source::ScannedMorsel| {
        morsel.iter().flat_map(|scanned| &scanned.arrays).map(|array| array.get_array_memory_size()).sum()
    };
    for morsel in block_on_stream(in_order(jobs, run, bytes_of)).take(JOBS_INSPECTED) {
        cancel::check()?;
        for scanned in morsel? {
            for (column, values) in counted.iter().zip(&scanned.arrays) {
                columns[*column].values.get_or_insert_default().add(values)?;
            }
        }
    }
    Ok(())
}
