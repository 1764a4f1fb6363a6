//! What a loader's batches hold.

use arrow::datatypes::{DataType, Field};

use crate::tensor::{Dtype, TensorType};

/// One column of a loader's batches.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Column {
    /// The name that the query gives it.
    pub name: String,
    /// The type of its elements. `None` for text and dates, which stay Arrow arrays.
    pub dtype: Option<Dtype>,
    /// The shape of one row. It is empty for a plain column.
    pub shape: Vec<usize>,
}

impl Column {
    pub(super) fn of(field: &Field) -> Self {
        let tensor = TensorType::of_any_rank(field.data_type());
        let boolean = (*field.data_type() == DataType::Boolean).then_some(Dtype::Bool);
        Self {
            name: field.name().clone(),
            dtype: tensor.as_ref().map(|tensor| tensor.dtype).or(boolean),
            shape: tensor.map(|tensor| tensor.shape).unwrap_or_default(),
        }
    }
}
