//! Copies rows out of many arrays of one column, in any order, as a sort does.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, FixedSizeListArray, StructArray, make_array, new_null_array};
use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow_schema::DataType;
use arrow_select::interleave::interleave;

use crate::error::Result;
use crate::simd::prefetch_value;
use crate::{OutputPool, elements_of};

/// One column's arrays, prepared once for any number of calls of [`Self::pick`]. Arrow's `interleave` would
/// prepare them for each call, and copies a tensor through a general path that is slow for short rows.
pub struct RowPicker {
    arrays: Vec<ArrayRef>,
    has_nulls: bool,
    layout: Layout,
}

enum Layout {
    /// Plain values, or tensors with no null element: the bytes of each array, and the size of a row.
    Fixed(Vec<Buffer>, usize),
    Struct(Vec<RowPicker>),
    /// Every row is null, as the notes of clean rows are.
    Null,
    Other,
}

/// The bytes of the elements of a column of numbers or tensors, with no copy.
pub fn bytes_of(column: &ArrayRef) -> Buffer {
    let data = elements_of(column).to_data();
    let size = data.data_type().primitive_width().expect("a numeric type");
    data.buffers()[0].slice_with_length(data.offset() * size, data.len() * size)
}

impl RowPicker {
    /// There must be at least one array, and all must have one type.
    pub fn new(arrays: Vec<ArrayRef>) -> Self {
        let has_null_element = |array: &ArrayRef| elements_of(array).null_count() > 0;
        let row_bytes = match arrays[0].data_type() {
            DataType::FixedSizeList(item, width) if *width > 0 && !arrays.iter().any(has_null_element) => {
                item.data_type().primitive_width().map(|size| size * *width as usize)
            }
            other => other.primitive_width(),
        };
        let layout = match (row_bytes, arrays[0].data_type()) {
            _ if arrays.iter().all(|array| array.null_count() == array.len()) => Layout::Null,
            // A pool's buffers are aligned for 8 bytes, and a decimal needs more.
            (Some(row_bytes), _) if elements_of(&arrays[0]).data_type().primitive_width() <= Some(8) => {
                Layout::Fixed(arrays.iter().map(bytes_of).collect(), row_bytes)
            }
            (_, DataType::Struct(fields)) if !fields.is_empty() => {
                let child = |at| arrays.iter().map(|array| array.as_struct().column(at).clone()).collect();
                Layout::Struct((0..fields.len()).map(|at| Self::new(child(at))).collect())
            }
            _ => Layout::Other,
        };
        Self { has_nulls: arrays.iter().any(|array| array.null_count() > 0), arrays, layout }
    }

    /// Each pick is the position of an array, and a row in it.
    pub fn pick(&self, picks: &[(usize, usize)], pool: &OutputPool) -> Result<ArrayRef> {
        let is_valid = |at: usize| self.arrays[picks[at].0].is_valid(picks[at].1);
        let nulls =
            || self.has_nulls.then(|| NullBuffer::new(BooleanBuffer::collect_bool(picks.len(), is_valid)));
        Ok(match (&self.layout, self.arrays[0].data_type()) {
            (Layout::Null, data_type) => new_null_array(data_type, picks.len()),
            (Layout::Fixed(parts, row_bytes), data_type) => {
                let bytes = copy_rows(parts, *row_bytes, picks, pool)?;
                let elements = elements_of(&self.arrays[0]).to_data().into_builder();
                let elements = elements.offset(0).buffers(vec![bytes]).nulls(None);
                match data_type {
                    DataType::FixedSizeList(item, width) => {
                        let elements = make_array(elements.len(picks.len() * *width as usize).build()?);
                        Arc::new(FixedSizeListArray::try_new(item.clone(), *width, elements, nulls())?)
                    }
                    _ => make_array(elements.len(picks.len()).nulls(nulls()).build()?),
                }
            }
            (Layout::Struct(children), DataType::Struct(fields)) => {
                let children = children.iter().map(|child| child.pick(picks, pool)).collect::<Result<_>>()?;
                Arc::new(StructArray::try_new(fields.clone(), children, nulls())?)
            }
            _ => interleave(&self.arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>(), picks)?,
        })
    }
}

fn copy_rows(
    parts: &[Buffer],
    row_bytes: usize,
    picks: &[(usize, usize)],
    pool: &OutputPool,
) -> Result<Buffer> {
    let mut out = pool.buffer::<u8>(picks.len() * row_bytes)?;
    // With a constant size, the copy is one instruction and not a call.
    match row_bytes {
        4 => copy_rows_of(4, parts, picks, &mut out),
        8 => copy_rows_of(8, parts, picks, &mut out),
        _ => copy_rows_of(row_bytes, parts, picks, &mut out),
    }
    Ok(out.freeze(picks.len() * row_bytes).into_inner())
}

#[inline(always)]
fn copy_rows_of(size: usize, parts: &[Buffer], picks: &[(usize, usize)], out: &mut [u8]) {
    /// Rows from all over the memory each miss the CPU's cache, so those ahead are fetched meanwhile.
    const PREFETCH_ROWS: usize = 32;
    for (at, (slot, (part, row))) in out.chunks_exact_mut(size).zip(picks).enumerate() {
        if let Some((part, row)) = picks.get(at + PREFETCH_ROWS) {
            prefetch_value(&parts[*part][row * size]);
        }
        slot.copy_from_slice(&parts[*part][row * size..][..size]);
    }
}
