//! What a reader of any format is asked to produce.

use crate::{Buckets, Dtype, Packing, TensorType};

/// One output, by column position.
#[derive(Clone)]
pub enum ScanProjection {
    Column(usize),
    /// Comes out as a `Packed` column.
    Tensor(Vec<usize>, Packing),
    /// The ids of text columns, as a `Packed` column of int64.
    Hashed(Vec<usize>, Buckets),
}

impl ScanProjection {
    pub fn columns(&self) -> &[usize] {
        match self {
            Self::Column(column) => std::slice::from_ref(column),
            Self::Tensor(columns, _) | Self::Hashed(columns, _) => columns,
        }
    }

    /// The type of one row of a `Packed` column.
    pub fn packed_type(&self) -> Option<TensorType> {
        match self {
            Self::Column(_) => None,
            Self::Tensor(columns, packing) => Some(TensorType::flat(packing.dtype, columns.len())),
            Self::Hashed(columns, _) => Some(TensorType::flat(Dtype::Int64, columns.len())),
        }
    }
}
