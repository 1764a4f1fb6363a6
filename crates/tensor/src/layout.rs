//! How a tensor column is laid out in Arrow: a `FixedSizeList`, with its shape on the item field.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, UInt64Array};
use arrow_array::{ArrayRef, FixedSizeListArray, PrimitiveArray};
use arrow_buffer::{Buffer, NullBuffer, ScalarBuffer};
use arrow_schema::{DataType, Field, FieldRef, Fields};
use arrow_select::take::take;

use crate::{Dtype, Element, RaggedType, with_element};

/// Results and files have the shape in the item field's metadata, under this key. Inside a plan it
/// follows the item's name instead, because DataFusion's scalar values drop the metadata.
const SHAPE_KEY: &str = "colfeed.shape";
const ITEM: &str = Field::LIST_FIELD_DEFAULT_NAME;

/// The dtype and shape of one row. With an empty shape, the column is a plain Arrow array.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl TensorType {
    pub fn flat(dtype: Dtype, width: usize) -> Self {
        let shape = vec![width];
        Self { dtype, shape }
    }

    /// The tensor type of a `FixedSizeList` of an element type, and `None` for any other type. A shape that
    /// is absent, or that does not match the width, gives a flat tensor.
    pub fn of(data_type: &DataType) -> Option<Self> {
        let DataType::FixedSizeList(item, width) = data_type else {
            return None;
        };
        let width = *width as usize;
        let holds_width = |shape: &Vec<usize>| {
            !shape.is_empty()
                && shape.iter().try_fold(1, |n: usize, side| n.checked_mul(*side)) == Some(width)
        };
        let shape = (item.metadata().get(SHAPE_KEY).map(String::as_str).or(item.name().strip_prefix(ITEM)))
            .and_then(|shape| serde_json::from_str(shape).ok())
            .filter(holds_width)
            .unwrap_or_else(|| vec![width]);
        Dtype::of(item.data_type()).map(|dtype| Self { dtype, shape })
    }

    /// Like [`Self::of`], but a plain column of an element type counts too.
    pub fn of_any_rank(data_type: &DataType) -> Option<Self> {
        let shape = Vec::new();
        Self::of(data_type).or_else(|| Dtype::of(data_type).map(|dtype| Self { dtype, shape }))
    }

    /// The number of elements in one row.
    pub fn width(&self) -> usize {
        self.shape.iter().product()
    }

    /// The shape as exports store it, such as `[28, 28]`. A flat tensor needs none.
    fn shape_text(&self) -> Option<String> {
        (self.shape.len() > 1).then(|| self.sides_in_brackets())
    }

    fn sides_in_brackets(&self) -> String {
        let sides: Vec<String> = self.shape.iter().map(usize::to_string).collect();
        format!("[{}]", sides.join(", "))
    }

    fn item(&self) -> FieldRef {
        let name = ITEM.to_owned() + &self.shape_text().unwrap_or_default();
        Arc::new(Field::new(name, self.dtype.data_type(), true))
    }

    /// The type that a column has in a plan, where a tensor's shape is in the item's name. So is the mark
    /// of a [`RaggedType`]. Other types are unchanged.
    pub fn inside_plan(data_type: &DataType) -> DataType {
        if let Some(ragged) = RaggedType::of(data_type) {
            return ragged.data_type();
        }
        Self::of(data_type).map_or_else(|| data_type.clone(), |tensor| tensor.data_type())
    }

    /// The type that a column has in a result, where a tensor's shape is in the item's metadata. So is
    /// the mark of a [`RaggedType`]. Other types are unchanged.
    pub fn outside_plan(data_type: &DataType) -> DataType {
        let Some(tensor) = Self::of(data_type) else {
            return RaggedType::of(data_type)
                .map_or_else(|| data_type.clone(), |ragged| ragged.outside_plan());
        };
        let metadata = HashMap::from_iter(tensor.shape_text().map(|shape| (SHAPE_KEY.to_owned(), shape)));
        let item = Field::new(ITEM, tensor.dtype.data_type(), true).with_metadata(metadata);
        DataType::FixedSizeList(Arc::new(item), tensor.width() as i32)
    }

    /// The Arrow type of such a column inside a plan.
    pub fn data_type(&self) -> DataType {
        match self.shape.is_empty() {
            true => self.dtype.data_type(),
            false => DataType::FixedSizeList(self.item(), self.width() as i32),
        }
    }

    /// The size of one row's elements.
    pub fn row_bytes(&self) -> usize {
        row_bytes(&self.data_type())
    }

    /// A column over the bytes of its elements, with no copy.
    pub fn array_of_bytes(&self, bytes: Buffer) -> ArrayRef {
        self.array(with_element!(self.dtype, T => primitive::<T>(bytes.into())), None)
    }

    /// A column over `elements`, with no copy. Only a shaped column can have `nulls`.
    pub fn array(&self, elements: ArrayRef, nulls: Option<NullBuffer>) -> ArrayRef {
        if self.shape.is_empty() {
            return elements;
        }
        let width = self.width() as i32;
        Arc::new(FixedSizeListArray::new(self.item(), width, elements, nulls))
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.sides_in_brackets())
    }
}

/// The elements of a tensor column in row-major order, or a plain column itself.
pub fn elements_of(column: &ArrayRef) -> &ArrayRef {
    (column.as_fixed_size_list_opt()).map_or(column, FixedSizeListArray::values)
}

/// One element of every row of `tensors`, which is null where the row is.
pub fn element_of(tensors: &FixedSizeListArray, element: usize) -> crate::Result<ArrayRef> {
    let width = tensors.value_length() as usize;
    let positions = (0..tensors.len()).map(|row| (row * width + element) as u64).collect();
    Ok(take(tensors.values(), &UInt64Array::new(positions, tensors.nulls().cloned()), None)?)
}

/// An array over `values`, with no copy and no nulls.
pub fn primitive<T: Element>(values: ScalarBuffer<T>) -> ArrayRef {
    Arc::new(PrimitiveArray::<T::Arrow>::new(values, None))
}

/// About how many bytes one value of this type takes, for sizing batches.
pub fn row_bytes(data_type: &DataType) -> usize {
    match data_type {
        DataType::FixedSizeList(item, width) => row_bytes(item.data_type()) * *width as usize,
        DataType::Struct(fields) => bytes_per_row(fields),
        // Lists here are mostly embeddings, whose length the type does not give. The bound is for lists in
        // many other lists.
        DataType::List(item) | DataType::LargeList(item) => row_bytes(item.data_type()).min(1 << 24) * 512,
        other => other.primitive_width().unwrap_or(16),
    }
}

/// The sum of [`row_bytes`] over `fields`.
pub fn bytes_per_row(fields: &Fields) -> usize {
    fields.iter().map(|field| row_bytes(field.data_type())).sum()
}
