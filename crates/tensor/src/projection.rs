//! What a reader of any format is asked to produce.

use std::sync::Arc;

use crate::{Buckets, Dtype, Packing, TensorType, VocabularyIndex};

/// One array that a scan asks a table for. Columns are given by their index in the table.
#[derive(Clone)]
pub enum ScanProjection {
    /// One column in its own type.
    Column(usize),
    /// One text column as a dictionary of `Utf8` with `Int32` keys. The batches of one stretch of a file share
    /// the dictionary, which may have entries that none of their rows uses.
    Dictionary(usize),
    /// These columns as the elements of one tensor, in a [`crate::Packed`] column.
    Tensor(Vec<usize>, Packing),
    /// The `hash_bucket` ids of these text columns, in a [`crate::Packed`] column of int64.
    Hashed(Vec<usize>, Buckets),
    /// The `vocab` ids of these text columns, each in its own vocabulary, in a [`crate::Packed`] column of
    /// int64. The empty text counts as missing.
    LookedUp(Vec<usize>, Vec<Arc<VocabularyIndex>>),
}

impl ScanProjection {
    pub fn columns(&self) -> &[usize] {
        match self {
            Self::Column(column) | Self::Dictionary(column) => std::slice::from_ref(column),
            Self::Tensor(columns, _) | Self::Hashed(columns, _) | Self::LookedUp(columns, _) => columns,
        }
    }

    /// The same projection of a table that has each column at `position(column)`.
    pub fn moved(&self, position: impl Fn(usize) -> usize) -> Self {
        let mut moved = self.clone();
        let columns = match &mut moved {
            Self::Column(column) | Self::Dictionary(column) => std::slice::from_mut(column),
            Self::Tensor(columns, _) | Self::Hashed(columns, _) | Self::LookedUp(columns, _) => columns,
        };
        columns.iter_mut().for_each(|column| *column = position(*column));
        moved
    }

    /// The type of one packed row. `None` for a column that is not packed.
    pub fn packed_type(&self) -> Option<TensorType> {
        match self {
            Self::Column(_) | Self::Dictionary(_) => None,
            Self::Tensor(columns, packing) => Some(TensorType::flat(packing.dtype, columns.len())),
            Self::Hashed(columns, _) | Self::LookedUp(columns, _) => {
                Some(TensorType::flat(Dtype::Int64, columns.len()))
            }
        }
    }
}
