//! Makes the items of a list array start at position 0.
//!
//! Slicing a list array narrows its offsets and keeps its whole child. After `[[1, 1], [2, 2]]` is
//! sliced from its second row, the offsets are `[2, 4]` and the child is still `[1, 1, 2, 2]`. A
//! kernel that reads the child from its start, as arrow's cast to `FixedSizeList` does, then gives
//! the row another row's items. A rebased array has the offsets `[0, 2]` and the child `[2, 2]`.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{
    Array, ArrayRef, GenericListArray, MapArray, OffsetSizeTrait, StructArray, UInt64Array, make_array,
};
use arrow_buffer::OffsetBuffer;
use arrow_schema::DataType;
use arrow_select::take::take;

use crate::error::Result;

/// Whether this type has a list or a map at any depth, so that [`rebased`] may have work to do.
pub fn has_offsets(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(_) | DataType::LargeList(_) | DataType::Map(..) => true,
        DataType::FixedSizeList(item, _) | DataType::ListView(item) | DataType::LargeListView(item) => {
            has_offsets(item.data_type())
        }
        DataType::Struct(fields) => fields.iter().any(|field| has_offsets(field.data_type())),
        DataType::Dictionary(_, values) => has_offsets(values),
        _ => false,
    }
}

/// The same values, with the child of each list holding that list's items and nothing else. Items
/// are copied only if some of them lie hidden under a null row.
pub fn rebased(array: &ArrayRef) -> Result<ArrayRef> {
    Ok(match array.data_type() {
        other if !has_offsets(other) => array.clone(),
        DataType::List(_) => Arc::new(rebased_list::<i32>(array.as_list())?),
        DataType::LargeList(_) => Arc::new(rebased_list::<i64>(array.as_list())?),
        DataType::Map(..) => {
            let (field, offsets, entries, nulls, sorted) = array.as_map().clone().into_parts();
            let as_list = GenericListArray::try_new(field, offsets, Arc::new(entries), nulls)?;
            let (field, offsets, entries, nulls) = rebased_list(&as_list)?.into_parts();
            Arc::new(MapArray::try_new(field, offsets, entries.as_struct().clone(), nulls, sorted)?)
        }
        DataType::Struct(_) => {
            let (fields, columns, nulls) = array.as_struct().clone().into_parts();
            Arc::new(StructArray::try_new(
                fields,
                columns.iter().map(rebased).collect::<Result<_>>()?,
                nulls,
            )?)
        }
        // The remaining types have one child, whose positions must stay as they are.
        _ => {
            let data = array.to_data();
            let child = rebased(&make_array(data.child_data()[0].clone()))?;
            make_array(data.into_builder().child_data(vec![child.to_data()]).build()?)
        }
    })
}

fn rebased_list<O: OffsetSizeTrait>(lists: &GenericListArray<O>) -> Result<GenericListArray<O>> {
    let hides_items = lists.null_count() > 0
        && lists.offsets().lengths().enumerate().any(|(row, length)| length > 0 && lists.is_null(row));
    let lists = match hides_items {
        // `take` leaves out the items of a null row.
        true => take(lists, &UInt64Array::from_iter_values(0..lists.len() as u64), None)?.as_list().clone(),
        false => lists.clone(),
    };
    let (field, offsets, items, nulls) = lists.into_parts();
    let (start, end) = (offsets[0].as_usize(), offsets[offsets.len() - 1].as_usize());
    let offsets = if start == 0 { offsets } else { OffsetBuffer::from_lengths(offsets.lengths()) };
    Ok(GenericListArray::try_new(field, offsets, rebased(&items.slice(start, end - start))?, nulls)?)
}
