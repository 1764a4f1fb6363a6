//! What a loader's batches hold.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use colfeed_tensor::{Dtype, TensorType};

use crate::features::ElementOrigin;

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
    /// For each element of a row, the column that it comes from, as in `Col4`, `close[-2]` or `sex=Male`.
    pub sources: Vec<String>,
    /// One for each call of `vocab` or `hash_bucket` whose ids it holds, plain or one-hot.
    pub vocabularies: Vec<Vocabulary>,
}

/// The ids in some elements of a [`Column`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Vocabulary {
    /// Where they are in a flattened row.
    pub elements: Range<usize>,
    /// One more than the largest id, so the rows of an embedding. Unless the ids are a label, it
    /// counts the id for unseen text.
    pub size: usize,
    /// The text of each id. It is empty for `hash_bucket`.
    pub values: Arc<[String]>,
}

impl Column {
    pub(super) fn of(field: &Field, elements: Vec<ElementOrigin>) -> Self {
        let ids = |element: &ElementOrigin| element.ids.as_ref().map(Arc::as_ptr);
        let (mut vocabularies, mut start) = (Vec::new(), 0);
        for run in elements.chunk_by(|one, other| ids(one) == ids(other)) {
            let elements = start..start + run.len();
            start = elements.end;
            vocabularies.extend(run[0].ids.as_ref().map(|ids| Vocabulary {
                elements,
                size: ids.size(),
                values: ids.values.clone(),
            }));
        }
        let tensor = TensorType::of_any_rank(field.data_type());
        let boolean = (*field.data_type() == DataType::Boolean).then_some(Dtype::Bool);
        Self {
            name: field.name().clone(),
            dtype: tensor.as_ref().map(|tensor| tensor.dtype).or(boolean),
            shape: tensor.map(|tensor| tensor.shape).unwrap_or_default(),
            sources: elements.into_iter().map(|element| element.name).collect(),
            vocabularies,
        }
    }
}
