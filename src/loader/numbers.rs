//! A numeric column in the form that tensor libraries take.

use arrow::array::{ArrayRef, AsArray};
use arrow::buffer::Buffer;
use colfeed_tensor::{Dtype, OutputPool, TensorType};

use super::chunks::bytes_of;
use crate::error::Result;

/// A contiguous row-major array in main memory.
pub struct HostTensor {
    /// The elements.
    pub bytes: Buffer,
    /// The type of the elements.
    pub dtype: Dtype,
    /// The number of rows, followed by the shape of one row.
    pub sizes: Vec<i64>,
}

impl HostTensor {
    /// The column as a tensor, or `None` if it is neither numeric nor boolean. Numbers share the column's
    /// memory, and booleans are copied into `pool`.
    pub(crate) fn of(column: &ArrayRef, pool: &OutputPool) -> Result<Option<Self>> {
        // Arrow has a bit for each boolean, and tensors a byte.
        if let Some(bits) = column.as_boolean_opt() {
            let bytes = pool.filled(bits.values().iter().map(u8::from))?;
            return Ok(Some(Self { bytes, dtype: Dtype::Bool, sizes: vec![bits.len() as i64] }));
        }
        Ok(TensorType::of_any_rank(column.data_type()).map(|TensorType { dtype, shape }| {
            let sizes = [column.len()].into_iter().chain(shape).map(|size| size as i64).collect();
            Self { bytes: bytes_of(column), dtype, sizes }
        }))
    }

    /// Row numbers as an int64 tensor in `pool`'s memory, with which a device selects rows of a resident
    /// table.
    pub(crate) fn indices(rows: &[u64], pool: &OutputPool) -> Result<Self> {
        let bytes = pool.filled(rows.iter().copied())?;
        Ok(Self { bytes, dtype: Dtype::Int64, sizes: vec![rows.len() as i64] })
    }
}
