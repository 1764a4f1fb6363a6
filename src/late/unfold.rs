//! Copies the windows of one call of `history` or `future` out of the base rows.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanBufferBuilder};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::datatypes::Int32Type;
use colfeed_tensor::{OutputPool, TensorType, also_null, elements_of, join_bytes, with_element};
use datafusion::logical_expr::ColumnarValue;

use super::base_rows::{BaseRows, Segments};
use crate::error::Result;
use crate::exec::RunContext;
use crate::features::{FunctionKernel, RowWindow, Timing};

/// What a window is filled with.
#[derive(Clone)]
pub(super) enum WindowInput {
    /// The position of a column of the base rows.
    Column(usize),
    /// The bytes of a whole window of a constant, which needs no base rows. `history(1, n, pad => 0)` is a
    /// mask.
    Constant(Buffer),
}

/// A kernel whose argument is the number of each window's own row among the base rows, or null for a null
/// window.
#[derive(Clone)]
pub(crate) struct Unfold {
    pub base: Arc<BaseRows>,
    window: RowWindow,
    input: WindowInput,
    /// The bytes of a window that is all padding.
    padding: Buffer,
}

/// Which base rows one window has.
struct Extent {
    /// How many of its first rows are padding.
    skipped: usize,
    rows: Range<u64>,
}

impl Unfold {
    pub(super) fn new(base: Arc<BaseRows>, window: RowWindow, input: WindowInput) -> Self {
        let padding = with_element!(window.tensor.dtype, T => {
            let value = window.span.pad.as_ref().and_then(|pad| pad.value::<T>()).unwrap_or_default();
            Buffer::from_vec(vec![value; window.tensor.width()])
        });
        Self { base, window, input, padding }
    }

    pub fn window(&self) -> &RowWindow {
        &self.window
    }

    fn extents(
        &self,
        base: &Segments,
        own_rows: impl Iterator<Item = Option<u64>>,
    ) -> impl Iterator<Item = Extent> {
        let (span, mut position) = (&self.window.span, 0);
        own_rows.map(move |row| {
            let Some(row) = row else {
                return Extent { skipped: 0, rows: 0..0 };
            };
            let end = row as i64 + span.last + 1;
            let first = end - span.rows as i64;
            // A window with no padding is null unless it is whole.
            if span.pad.is_none() {
                return Extent { skipped: 0, rows: first as u64..end as u64 };
            }
            let partition = base.partition_of(row, &mut position);
            let inside = |row: i64| row.clamp(partition.start as i64, partition.end as i64) as u64;
            let skipped = (partition.start as i64 - first).clamp(0, span.rows as i64) as usize;
            Extent { skipped, rows: inside(first)..inside(end) }
        })
    }

    /// The windows of `own_rows`. Those that are `None` must be null in `nulls`.
    pub(super) fn windows(
        &self,
        own_rows: impl ExactSizeIterator<Item = Option<u64>>,
        nulls: Option<NullBuffer>,
        pool: &OutputPool,
    ) -> Result<ArrayRef> {
        let (base, tensor, length) = (self.base.read(), &self.window.tensor, self.window.span.rows);
        let (row_bytes, row_width) = (tensor.row_bytes() / length, tensor.width() / length);
        let bytes = own_rows.len() * tensor.row_bytes();
        // The stretches of bytes that make up the result, in order.
        let mut copies: Vec<&[u8]> = Vec::with_capacity(2 * own_rows.len());
        let mut validity =
            base.has_nulls().then(|| BooleanBufferBuilder::new(own_rows.len() * tensor.width()));
        let mut add = |bytes, rows: Range<usize>, nulls: Option<&NullBuffer>| {
            if rows.is_empty() {
                return;
            }
            copies.push(&Buffer::as_slice(bytes)[rows.start * row_bytes..rows.end * row_bytes]);
            let elements = rows.len() * row_width;
            match (&mut validity, nulls) {
                (None, _) => {}
                (Some(validity), None) => validity.append_n(elements, true),
                (Some(validity), Some(nulls)) => {
                    validity.append_buffer(&nulls.inner().slice(rows.start * row_width, elements))
                }
            }
        };
        let mut position = 0;
        for Extent { skipped, mut rows } in self.extents(&base, own_rows) {
            let count = (rows.end - rows.start) as usize;
            add(&self.padding, 0..skipped, None);
            match &self.input {
                WindowInput::Constant(window) => add(window, 0..count, None),
                WindowInput::Column(column) => {
                    while !rows.is_empty() {
                        let (segment, held) = base.segment_of(rows.start, &mut position);
                        let ((bytes, nulls), end) = (&segment.columns[*column], rows.end.min(held.end));
                        add(
                            bytes,
                            (rows.start - held.start) as usize..(end - held.start) as usize,
                            nulls.as_ref(),
                        );
                        rows.start = end;
                    }
                }
            }
            add(&self.padding, skipped + count..length, None);
        }

        let mut out = pool.buffer::<u8>(bytes)?;
        join_bytes(&copies, &mut out);
        let windows = tensor.array_of_bytes(out.freeze(bytes).into_inner());
        let elements =
            also_null(elements_of(&windows), validity.map(|mut validity| validity.finish().into()))?;
        Ok(tensor.array(elements, nulls))
    }

    /// The position of the base rows' column that the windows are cut from, unless they are of a constant.
    pub fn column(&self) -> Option<usize> {
        match self.input {
            WindowInput::Column(column) => Some(column),
            WindowInput::Constant(_) => None,
        }
    }

    /// One base row of padding.
    pub fn padding_row(&self) -> ArrayRef {
        let TensorType { dtype, shape } = &self.window.tensor;
        let row = TensorType { dtype: *dtype, shape: shape[1..].to_vec() };
        row.array_of_bytes(self.padding.slice_with_length(0, row.row_bytes()))
    }

    /// For a device that holds the base rows: the number of each row of each window, with `padding_row` for
    /// padding. `own_rows` is the kernel's argument, and must have no nulls.
    pub fn row_numbers(&self, own_rows: &ArrayRef, padding_row: u64, pool: &OutputPool) -> Result<Buffer> {
        let length = self.window.span.rows;
        let mut out = pool.buffer::<u64>(own_rows.len() * length)?;
        out.fill(padding_row);
        let base = self.base.read();
        for (out, extent) in out.chunks_exact_mut(length).zip(self.extents(&base, numbers_in(own_rows))) {
            out[extent.skipped..].iter_mut().zip(extent.rows).for_each(|(slot, row)| *slot = row);
        }
        Ok(out.freeze(own_rows.len() * length).into_inner())
    }
}

fn numbers_in(own_rows: &ArrayRef) -> impl ExactSizeIterator<Item = Option<u64>> {
    own_rows.as_primitive::<Int32Type>().iter().map(|row| row.map(|row| row.cast_unsigned().into()))
}

impl FunctionKernel for Unfold {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let own_rows = args[0].to_array(rows)?;
        self.windows(numbers_in(&own_rows), own_rows.nulls().cloned(), &run.pool)
    }

    fn timing(&self) -> Timing {
        Timing::Late
    }

    fn adds_nulls(&self) -> bool {
        self.base.read().has_nulls()
    }
}
