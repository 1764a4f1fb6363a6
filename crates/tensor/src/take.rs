//! Selects rows of a column, as a filter or a join does.
//!
//! Arrow's kernels work on a tensor element by element. These copy it a row at a time, into a pool's memory,
//! and leave every other kind of column to Arrow.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BinaryArray, FixedSizeListArray, StructArray, UInt32Array};
use arrow_buffer::{BooleanBuffer, NullBuffer};
use arrow_schema::DataType;
use arrow_select::filter::FilterPredicate;
use arrow_select::take::take;

use crate::error::Result;
use crate::{Dtype, Element, OutputPool, primitive, with_element};

/// The rows of `column` at `rows`. A null index gives a null row, and must itself be 0 or in range.
pub fn take_rows(column: &ArrayRef, rows: &UInt32Array, pool: &OutputPool) -> Result<ArrayRef> {
    let nulls = || match column.nulls() {
        None => rows.nulls().cloned(),
        Some(own) => {
            let taken = BooleanBuffer::collect_bool(rows.len(), |at| own.is_valid(rows.value(at) as usize));
            NullBuffer::union(Some(&taken.into()), rows.nulls())
        }
    };
    Ok(match column.data_type() {
        _ if column.is_empty() => take(column, rows, None)?,
        DataType::FixedSizeList(item, width) if let Some(dtype) = dense_tensor(column) => {
            let elements = column.as_fixed_size_list().values();
            let taken =
                with_element!(dtype, T => copy_rows::<T>(elements, *width as usize, rows.values(), pool)?);
            Arc::new(FixedSizeListArray::try_new(item.clone(), *width, taken, nulls())?)
        }
        DataType::Struct(fields) if holds_tensor(column) => {
            let children = column.as_struct().columns().iter().map(|child| take_rows(child, rows, pool));
            Arc::new(StructArray::try_new(fields.clone(), children.collect::<Result<_>>()?, nulls())?)
        }
        // The notes of clean rows are all null.
        DataType::Binary if column.null_count() == column.len() => {
            Arc::new(BinaryArray::new_null(rows.len()))
        }
        _ => take(column, rows, None)?,
    })
}

/// The rows of `column` that `predicate` keeps. `kept` gives their indices, and is called only if needed.
pub fn filter_rows<'k>(
    column: &ArrayRef,
    predicate: &FilterPredicate,
    kept: impl FnOnce() -> &'k UInt32Array,
    pool: &OutputPool,
) -> Result<ArrayRef> {
    if holds_tensor(column) { take_rows(column, kept(), pool) } else { Ok(predicate.filter(column)?) }
}

/// The dtype of a column that is a tensor with no null element.
fn dense_tensor(column: &ArrayRef) -> Option<Dtype> {
    let tensor = column.as_fixed_size_list_opt()?;
    Dtype::of(&tensor.value_type()).filter(|_| tensor.value_length() > 0 && tensor.values().null_count() == 0)
}

fn holds_tensor(column: &ArrayRef) -> bool {
    dense_tensor(column).is_some()
        || column.as_struct_opt().is_some_and(|packed| packed.columns().iter().any(holds_tensor))
}

fn copy_rows<T: Element>(
    elements: &ArrayRef,
    width: usize,
    rows: &[u32],
    pool: &OutputPool,
) -> Result<ArrayRef> {
    /// Copies `BLOCK` elements at a time, which takes no call of `memcpy`. `width` is from `BLOCK` to twice
    /// that, so the first block and the last cover the row.
    #[inline(always)]
    fn copy<T: Copy, const BLOCK: usize>(elements: &[T], width: usize, rows: &[u32], out: &mut [T]) {
        for (out, row) in out.chunks_exact_mut(width).zip(rows) {
            let row = &elements[*row as usize * width..][..width];
            out[..BLOCK].copy_from_slice(&row[..BLOCK]);
            out[width - BLOCK..].copy_from_slice(&row[width - BLOCK..]);
        }
    }
    let elements = elements.as_primitive::<T::Arrow>().values();
    let mut out = pool.buffer::<T>(rows.len() * width)?;
    match width {
        1..=2 => copy::<T, 1>(elements, width, rows, &mut out),
        3..=4 => copy::<T, 2>(elements, width, rows, &mut out),
        5..=8 => copy::<T, 4>(elements, width, rows, &mut out),
        9..=16 => copy::<T, 8>(elements, width, rows, &mut out),
        17..=32 => copy::<T, 16>(elements, width, rows, &mut out),
        _ => {
            for (out, row) in out.chunks_exact_mut(width).zip(rows) {
                out.copy_from_slice(&elements[*row as usize * width..][..width]);
            }
        }
    }
    Ok(primitive(out.freeze(rows.len() * width)))
}
