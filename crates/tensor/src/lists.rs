//! Lists as flat elements.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, ListArray, make_array, new_null_array};
use arrow_buffer::NullBuffer;
use arrow_cast::cast;
use arrow_schema::{DataType, Field};

use crate::error::Result;
use crate::{list_item, rebased};

pub fn innermost(data_type: &DataType) -> &DataType {
    list_item(data_type).map_or(data_type, innermost)
}

/// Any kind of list as the ordinary kind, rebased. `None` if the column is not a list.
pub fn as_lists(column: &ArrayRef) -> Result<Option<ListArray>> {
    let Some(item) = list_item(column.data_type()) else {
        return Ok(None);
    };
    let lists = cast(&rebased(column)?, &DataType::new_list(item.clone(), true))?;
    Ok(Some(lists.as_list().clone()))
}

pub enum Flattened {
    /// The elements, and how many there are for each row. A null row gives null elements.
    Even(ArrayRef, usize),
    Ragged {
        row: usize,
        length: usize,
        expected: usize,
    },
}

/// `width` is used for rows that are all null.
pub fn flatten(column: &ArrayRef, width: usize) -> Result<Flattened> {
    let (mut values, mut per_row) = (column.clone(), 1);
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

pub fn also_null(values: &ArrayRef, more: Option<NullBuffer>) -> Result<ArrayRef> {
    let Some(more) = more.filter(|more| more.null_count() > 0 && !values.data_type().is_null()) else {
        return Ok(values.clone());
    };
    let nulls = NullBuffer::union(values.nulls(), Some(&more));
    Ok(make_array(values.to_data().into_builder().nulls(nulls).build()?))
}
