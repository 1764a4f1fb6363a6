//! How a ragged column is laid out in Arrow: a `LargeList` of numbers or tensors, with a mark on its item
//! field. The mark tells a loader that the lists may differ in length, and are to be given as values and
//! offsets.

use std::collections::HashMap;

use arrow_schema::{DataType, Field};

use crate::TensorType;

/// Results and files have the mark in the item field's metadata, under this key. Inside a plan it is the
/// item's name instead, because DataFusion's scalar values drop the metadata.
const MARK_KEY: &str = "colfeed.ragged";
const ITEM_IN_PLAN: &str = "ragged";

/// The type of a ragged column, which is the dtype and shape of one item.
#[derive(Clone, Debug, PartialEq)]
pub struct RaggedType(pub TensorType);

impl RaggedType {
    /// `None` unless `data_type` has the mark, in either of its forms.
    pub fn of(data_type: &DataType) -> Option<Self> {
        let DataType::LargeList(item) = data_type else {
            return None;
        };
        let is_marked = item.name() == ITEM_IN_PLAN || item.metadata().contains_key(MARK_KEY);
        TensorType::of_any_rank(item.data_type()).filter(|_| is_marked).map(Self)
    }

    /// The Arrow type of such a column inside a plan.
    pub fn data_type(&self) -> DataType {
        DataType::LargeList(Field::new(ITEM_IN_PLAN, self.0.data_type(), true).into())
    }

    pub(crate) fn outside_plan(&self) -> DataType {
        let item = Field::new_list_field(TensorType::outside_plan(&self.0.data_type()), true);
        DataType::LargeList(item.with_metadata(HashMap::from([(MARK_KEY.into(), "true".into())])).into())
    }
}
