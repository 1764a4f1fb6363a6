//! Describes the columns of a loader's batches, so that a model can be sized before the first batch.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use colfeed_tensor::{Dtype, RaggedType, TensorType};

use crate::features::{ElementOrigin, IdOptions};

/// One column of a loader's batches.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Column {
    /// The name that the query gives it.
    pub name: String,
    /// The type of its elements. `None` for text and dates, which stay Arrow arrays.
    pub dtype: Option<Dtype>,
    /// The shape of one row, or of one item if the column is ragged. It is empty for plain numbers.
    pub shape: Vec<usize>,
    /// Whether each row is a list of any length, so that a batch has values and offsets for it.
    pub ragged: bool,
    /// For each element of a row, the column that it comes from, as in `Col4`, `close[-2]` or `sex=Male`.
    pub sources: Vec<String>,
    /// One entry for each call of `vocab`, `hash_bucket` or `bucketize` whose ids the column holds, plain or
    /// one-hot.
    pub vocabularies: Vec<Vocabulary>,
}

/// The ids that one call of `vocab`, `hash_bucket` or `bucketize` puts in some elements of a [`Column`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Vocabulary {
    /// The elements of a flattened row that hold these ids.
    pub elements: Range<usize>,
    /// One more than the largest id, which is the number of rows that an embedding needs. It includes the id
    /// for unseen text, unless the ids are a label and the vocabulary has no name.
    pub size: usize,
    /// The text of each id, which is empty for a reserved one. There are none for `hash_bucket`.
    pub values: Arc<[String]>,
    /// The name under which several calls share the vocabulary.
    pub name: Option<String>,
    /// How many ids come before that of the first text.
    pub reserved: usize,
    /// For `bucketize`, the edges between the bins. A value equal to an edge is in the bin above it.
    pub edges: Option<Arc<[f64]>>,
    /// Whether `lead`, `lag` or `array_agg` has brought the ids from other rows.
    pub(crate) is_shifted: bool,
}

impl Column {
    pub(super) fn of(field: &Field, elements: Vec<ElementOrigin>) -> Self {
        // Neighbouring elements that point to the same ids come from one call.
        let ids_address = |element: &ElementOrigin| element.ids.as_ref().map(Arc::as_ptr);
        let mut vocabularies = Vec::new();
        let mut start = 0;
        for run in elements.chunk_by(|one, other| ids_address(one) == ids_address(other)) {
            let end = start + run.len();
            if let Some(ids) = &run[0].ids {
                let (values, IdOptions { name, reserved }) = (ids.values(), ids.options.clone());
                let is_shifted = run[0].is_shifted;
                vocabularies.push(Vocabulary {
                    elements: start..end,
                    size: ids.size(),
                    values,
                    name,
                    reserved,
                    edges: ids.edges.clone(),
                    is_shifted,
                });
            }
            start = end;
        }
        let ragged = RaggedType::of(field.data_type()).map(|RaggedType(item)| item);
        let tensor = TensorType::of_any_rank(field.data_type()).or(ragged.clone());
        let boolean = (*field.data_type() == DataType::Boolean).then_some(Dtype::Bool);
        Self {
            name: field.name().clone(),
            dtype: tensor.as_ref().map(|tensor| tensor.dtype).or(boolean),
            shape: tensor.map(|tensor| tensor.shape).unwrap_or_default(),
            ragged: ragged.is_some(),
            sources: elements.into_iter().map(|element| element.name).collect(),
            vocabularies,
        }
    }
}
