//! Flattens list columns, nested to any depth, into the elements of a tensor.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, ListArray, make_array, new_null_array};
use arrow_buffer::NullBuffer;
use arrow_cast::cast;
use arrow_schema::{DataType, Field};

use crate::error::Result;
use crate::{list_item, rebased};

/// The type of the items under every level of lists. For a type that is no list, the type itself.
pub fn innermost(data_type: &DataType) -> &DataType {
    list_item(data_type).map_or(data_type, innermost)
}

/// Casts any kind of list to a [`ListArray`] that is [`rebased`]. `None` if the column is not a list.
pub fn as_lists(column: &ArrayRef) -> Result<Option<ListArray>> {
    let Some(item) = list_item(column.data_type()) else {
        return Ok(None);
    };
    let lists = cast(&rebased(column)?, &DataType::new_list(item.clone(), true))?;
    Ok(Some(lists.as_list().clone()))
}

/// The outcome of [`flatten`].
pub enum Flattened {
    /// The elements, and how many there are for each row. A null row gives null elements.
    Even(ArrayRef, usize),
    /// A list in `row` has `length` items, where the first list at that depth has `expected`.
    Ragged { row: usize, length: usize, expected: usize },
}

/// The innermost items of `column` in row-major order, if the lists at each depth have one length. If every
/// list at some depth is null, its length cannot be seen, and each row gets `width` null elements.
pub fn flatten(column: &ArrayRef, width: usize) -> Result<Flattened> {
    let mut values = column.clone();
    let mut per_row = 1;
    while let Some(item) = list_item(values.data_type()).cloned() {
        if values.as_fixed_size_list_opt().is_none() {
            let lists = as_lists(&values)?.expect("it has an item type");
            let mut present = lists.offsets().lengths().enumerate().filter(|(at, _)| lists.is_valid(*at));
            let Some((_, expected)) = present.next() else {
                return Ok(Flattened::Even(new_null_array(innermost(&item), column.len() * width), width));
            };
            if let Some((at, length)) = present.find(|(_, length)| *length != expected) {
                return Ok(Flattened::Ragged { row: at / per_row, length, expected });
            }
            values = cast(
                &lists,
                &DataType::FixedSizeList(Field::new_list_field(item, true).into(), expected as i32),
            )?;
        }
        let lists = values.as_fixed_size_list();
        let length = lists.value_length() as usize;
        per_row *= length;
        values = also_null(lists.values(), lists.nulls().map(|nulls| nulls.expand(length)))?;
    }
    Ok(Flattened::Even(values, per_row))
}

/// `values`, with a null wherever it has one already or `more` has one.
pub fn also_null(values: &ArrayRef, more: Option<NullBuffer>) -> Result<ArrayRef> {
    let Some(more) = more.filter(|more| more.null_count() > 0 && !values.data_type().is_null()) else {
        return Ok(values.clone());
    };
    let nulls = NullBuffer::union(values.nulls(), Some(&more));
    Ok(make_array(values.to_data().into_builder().nulls(nulls).build()?))
}
