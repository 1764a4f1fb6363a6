//! Arrow's `FixedShapeTensor`, which pyarrow and Ray write: a `FixedSizeList` whose field has the shape.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, FixedSizeListArray, UInt64Array};
use arrow::compute::take;
use arrow::datatypes::{DataType, Field};
use colfeed_tensor::{Dtype, TensorType};
use serde::Deserialize;

use super::FileColumn;
use crate::error::Result;

const EXTENSION_NAME: &str = "arrow.fixed_shape_tensor";

/// The extension's metadata.
#[derive(Deserialize)]
struct FixedShape {
    /// The shape in which the elements are stored, row-major.
    shape: Vec<usize>,
    /// Dimension `i` of the tensor is dimension `permutation[i]` of the stored elements.
    permutation: Option<Vec<usize>>,
}

impl FixedShape {
    /// `None` unless `field` has the extension, with metadata that fits its type.
    fn of(field: &Field) -> Option<Self> {
        let DataType::FixedSizeList(_, width) = field.data_type() else {
            return None;
        };
        field.extension_type_name().filter(|name| *name == EXTENSION_NAME)?;
        let own: Self = serde_json::from_str(field.extension_type_metadata()?).ok()?;
        let mut dimensions = own.dimensions();
        dimensions.sort_unstable();
        let holds = own.shape.iter().try_fold(1, |holds: usize, side| holds.checked_mul(*side));
        (holds == Some(*width as usize) && dimensions.into_iter().eq(0..own.shape.len())).then_some(own)
    }

    /// The stored dimension behind each of the tensor's.
    fn dimensions(&self) -> Vec<usize> {
        self.permutation.clone().unwrap_or_else(|| (0..self.shape.len()).collect())
    }

    /// Where each element of the tensor, in row-major order, is stored.
    fn stored_positions(&self) -> Vec<usize> {
        let mut positions = vec![0];
        for dimension in self.dimensions() {
            let stride: usize = self.shape[dimension + 1..].iter().product();
            let side = self.shape[dimension];
            let steps = |start: usize| (0..side).map(move |step| start + step * stride);
            positions = positions.into_iter().flat_map(steps).collect();
        }
        positions
    }
}

/// The tensor that `field` stands for, if it has the extension and more than one dimension. A shape needs an
/// element type, so other items get the smallest one that holds them.
pub(super) fn tensor_type(field: &Field) -> Option<TensorType> {
    let fixed = FixedShape::of(field).filter(|fixed| fixed.shape.len() > 1)?;
    let dtype = match colfeed_tensor::list_item(field.data_type())? {
        DataType::Boolean => Dtype::UInt8,
        DataType::Int8 | DataType::Int16 | DataType::UInt16 => Dtype::Int32,
        DataType::UInt32 | DataType::UInt64 => Dtype::Int64,
        item => Dtype::of(item)?,
    };
    Some(TensorType { dtype, shape: fixed.dimensions().into_iter().map(|own| fixed.shape[own]).collect() })
}

/// The column's values, with each tensor's elements in the row-major order of [`tensor_type`]'s shape.
pub(super) fn in_logical_order(FileColumn { field, values }: FileColumn) -> Result<ArrayRef> {
    let Some(fixed) = FixedShape::of(&field).filter(|fixed| !fixed.dimensions().is_sorted()) else {
        return Ok(values);
    };
    let (item, width, elements, nulls) = values.as_fixed_size_list().clone().into_parts();
    let positions = &fixed.stored_positions();
    let of_row = |row: usize| positions.iter().map(move |position| (row * positions.len() + position) as u64);
    let elements = take(&elements, &UInt64Array::from_iter_values((0..values.len()).flat_map(of_row)), None)?;
    Ok(Arc::new(FixedSizeListArray::try_new(item, width, elements, nulls)?))
}
