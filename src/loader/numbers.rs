//! The columns of a batch in the form that tensor libraries take.

use arrow::array::{ArrayRef, AsArray};
use arrow::buffer::Buffer;
use colfeed_tensor::{Dtype, OutputPool, RaggedType, TensorType, bytes_of};

use crate::error::Result;

/// A contiguous row-major array in main memory.
#[derive(Clone)]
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

    /// The same values in memory of `pool`.
    pub(crate) fn copied_into(self, pool: &OutputPool) -> Result<Self> {
        Ok(Self { bytes: pool.filled(self.bytes.iter().copied())?, ..self })
    }
}

/// One column of a batch, whose tensors are of type `T`.
pub enum ColumnData<T> {
    /// Numbers, tensors or booleans.
    Dense(T),
    /// Lists of any length.
    Ragged {
        /// The items of all the rows.
        values: T,
        /// The position of each row's first item, followed by the number of items.
        offsets: T,
    },
    /// Text, dates or the like, which stay an Arrow array.
    Other,
}

pub(crate) type HostColumn = ColumnData<HostTensor>;

impl<T> ColumnData<T> {
    /// The tensors, in the order in which [`Self::try_map`] visits them.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &T> {
        let tensors = match self {
            Self::Dense(only) => [Some(only), None],
            Self::Ragged { values, offsets } => [Some(values), Some(offsets)],
            Self::Other => [None, None],
        };
        tensors.into_iter().flatten()
    }

    pub(crate) fn try_map<U>(self, mut convert: impl FnMut(T) -> Result<U>) -> Result<ColumnData<U>> {
        Ok(match self {
            Self::Dense(only) => ColumnData::Dense(convert(only)?),
            Self::Ragged { values, offsets } => {
                ColumnData::Ragged { values: convert(values)?, offsets: convert(offsets)? }
            }
            Self::Other => ColumnData::Other,
        })
    }
}

impl HostColumn {
    /// `column` must be one of a batch that was put together in `pool`.
    pub(crate) fn of(column: &ArrayRef, pool: &OutputPool) -> Result<Self> {
        let Some(lists) = RaggedType::of(column.data_type()).map(|_| column.as_list::<i64>()) else {
            return Ok(HostTensor::of(column, pool)?.map_or(Self::Other, Self::Dense));
        };
        // Arrow has gathered the lists on the heap, and a GPU needs them in the pool.
        let items = HostTensor::of(lists.values(), pool)?.expect("the items are numbers");
        let offsets = pool.filled(lists.offsets().iter().copied())?;
        Ok(Self::Ragged {
            values: items.copied_into(pool)?,
            offsets: HostTensor {
                bytes: offsets,
                dtype: Dtype::Int64,
                sizes: vec![lists.offsets().len() as i64],
            },
        })
    }
}
