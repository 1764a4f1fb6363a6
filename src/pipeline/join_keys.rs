//! Spells the keys of a join as bytes, which are equal exactly if the keys are.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use datafusion::common::utils::normalize_float_zero;

use crate::error::Result;

/// Turns columns of keys into [`EncodedKeys`].
pub(super) struct KeyEncoder {
    rows: RowConverter,
    /// Whether a null equals a null, as in `IS NOT DISTINCT FROM`. Otherwise it matches nothing.
    matches_nulls: bool,
}

enum KeyBounds {
    Fixed(usize),
    Offsets(OffsetBuffer<i32>),
}

/// The keys of one batch.
pub(super) struct EncodedKeys {
    pub bytes: Buffer,
    bounds: KeyBounds,
    rows: usize,
    /// The rows that can match nothing are null here.
    pub nulls: Option<NullBuffer>,
}

impl KeyEncoder {
    /// Returns `None` for types that it cannot compare as DataFusion does.
    pub fn new(types: Vec<DataType>, matches_nulls: bool) -> Option<Self> {
        let is_simple = |own: &DataType| match own {
            DataType::Dictionary(_, values) => !values.is_nested() && !values.is_floating(),
            other => !other.is_nested(),
        };
        if !types.iter().all(is_simple) {
            return None;
        }
        let rows = RowConverter::new(types.into_iter().map(SortField::new).collect()).ok()?;
        Some(Self { rows, matches_nulls })
    }

    /// One column of text or of whole numbers is used as it is. Anything else goes through Arrow's row format.
    pub fn encode(&self, columns: &[ArrayRef]) -> Result<EncodedKeys> {
        let rows = columns[0].len();
        let union = |all: Option<NullBuffer>, column: &ArrayRef| {
            NullBuffer::union(all.as_ref(), column.logical_nulls().as_ref())
        };
        let nulls = if self.matches_nulls { None } else { columns.iter().fold(None, union) };
        let (bytes, bounds) = match columns {
            [only]
                if !self.matches_nulls
                    && let Some(texts) = only.as_string_opt::<i32>() =>
            {
                (texts.values().clone(), KeyBounds::Offsets(texts.offsets().clone()))
            }
            [only] if !self.matches_nulls && only.data_type().is_integer() => {
                let data = only.to_data();
                let width = data.data_type().primitive_width().expect("an integer");
                (data.buffers()[0].slice(data.offset() * width), KeyBounds::Fixed(width))
            }
            _ => {
                let columns: Vec<ArrayRef> = columns.iter().map(normalize_float_zero).collect();
                let (offsets, bytes, _) =
                    self.rows.convert_columns(&columns)?.try_into_binary()?.into_parts();
                (bytes, KeyBounds::Offsets(offsets))
            }
        };
        Ok(EncodedKeys { bytes, bounds, rows, nulls })
    }
}

impl EncodedKeys {
    /// Where each row's key is in `bytes`.
    #[inline]
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.rows).map(|row| match &self.bounds {
            KeyBounds::Fixed(width) => row * width..(row + 1) * width,
            KeyBounds::Offsets(offsets) => offsets[row] as usize..offsets[row + 1] as usize,
        })
    }

    /// The rows that can match nothing.
    pub fn null_rows(&self) -> Vec<usize> {
        self.nulls.as_ref().map_or_else(Vec::new, |nulls| (!nulls.inner()).set_indices().collect())
    }
}
