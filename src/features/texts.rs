//! Reads the values of a column as text, which is what `vocab`, `hash_bucket` and `split` take as keys.
//! Saved fits and splits depend on how values are spelled here, so the spelling must not change.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, Int64Array, ListArray, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field};
use colfeed_tensor::{as_keys, as_lists, list_item};

use crate::error::{Error, Result, type_name};

/// A column of texts, or of lists of them.
pub(crate) struct Texts {
    /// One text for each row or, for a column of lists, the items of all the lists.
    texts: StringArray,
    /// The column itself, if it holds lists. Only its offsets and nulls are used.
    lists: Option<ListArray>,
    /// The length of each list, if the column is a fixed-size list.
    fixed_length: Option<i32>,
}

impl Texts {
    /// The type that [`Self::shaped`] gives for a column of the type `input`. `function` is named in the
    /// error.
    pub fn id_type(function: &str, input: &DataType) -> Result<DataType> {
        let item = Field::new_list_field(DataType::Int64, true).into();
        match input {
            _ if list_item(input).unwrap_or(input).is_nested() => Err(Error::sql(format!(
                "{function}() takes a text or a list of texts, not {}",
                type_name(input)
            ))),
            DataType::FixedSizeList(_, length) => Ok(DataType::FixedSizeList(item, *length)),
            _ if list_item(input).is_some() => Ok(DataType::List(item)),
            _ => Ok(DataType::Int64),
        }
    }

    pub fn of(column: &ArrayRef) -> Result<Self> {
        let lists = as_lists(column)?;
        let values = lists.as_ref().map_or(column, ListArray::values);
        let texts = as_keys(values)?;
        Ok(Self {
            texts,
            lists,
            fixed_length: column.as_fixed_size_list_opt().map(FixedSizeListArray::value_length),
        })
    }

    /// The texts of all the rows. Under lists, some may belong to no row.
    pub fn all(&self) -> &StringArray {
        &self.texts
    }

    /// Whether each row has exactly one text, at its own position.
    pub fn is_plain(&self) -> bool {
        self.lists.is_none()
    }

    /// Where a row's texts are in [`Self::all`].
    #[inline]
    pub fn positions(&self, row: usize) -> Range<usize> {
        self.lists.as_ref().map_or(row..row + 1, |lists| items_of(lists, row))
    }

    pub fn in_row(&self, row: usize) -> impl Iterator<Item = Option<&str>> {
        self.positions(row).map(|at| self.texts.is_valid(at).then(|| self.texts.value(at)))
    }

    /// Gives `ids`, which has one for each of [`Self::all`], the shape of the column: one id for each row, or
    /// a list of ids.
    pub fn shaped(&self, ids: Vec<i64>) -> Result<ArrayRef> {
        let Some(lists) = &self.lists else {
            return Ok(Arc::new(Int64Array::from(ids)));
        };
        let item = Arc::new(Field::new_list_field(DataType::Int64, true));
        let ids = ListArray::try_new(
            item.clone(),
            lists.offsets().clone(),
            Arc::new(Int64Array::from(ids)),
            lists.nulls().cloned(),
        )?;
        Ok(match self.fixed_length {
            Some(length) => cast(&ids, &DataType::FixedSizeList(item, length))?,
            None => Arc::new(ids),
        })
    }
}

/// The positions of a row's items in `lists.values()`. A null row has none.
pub(super) fn items_of(lists: &ListArray, row: usize) -> Range<usize> {
    let offsets = lists.value_offsets();
    if lists.is_valid(row) { offsets[row] as usize..offsets[row + 1] as usize } else { 0..0 }
}
