//! `ngrams`, which slides a window over the items of a list.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, FixedSizeListArray, ListArray, UInt64Array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::take;
use arrow::datatypes::{DataType, Field};
use colfeed_tensor::{as_lists, list_item};
use datafusion::logical_expr::{ColumnarValue, Expr};

use super::texts::items_of;
use super::{ElementOrigin, FunctionKernel, call};
use crate::error::{Error, Result, type_name};
use crate::exec::RunContext;

/// The kernel of `ngrams()`, which gives every run of `length` consecutive items in a list.
pub(crate) struct Ngrams {
    length: usize,
}

pub(crate) fn ngrams(input: Expr, input_type: &DataType, length: usize) -> Result<Expr> {
    let item = list_item(input_type).ok_or_else(|| {
        Error::sql(format!(
            "ngrams() takes a list, not {}. Split text with string_to_array()",
            type_name(input_type)
        ))
    })?;
    let run = DataType::new_fixed_size_list(item.clone(), length as i32, true);
    Ok(call(format!("ngrams<{length}>"), DataType::new_list(run, true), Ngrams { length }, vec![input]))
}

impl FunctionKernel for Ngrams {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, _: &RunContext) -> Result<ArrayRef> {
        let lists = as_lists(&args[0].to_array(rows)?)?.expect("checked at planning");
        // The positions at which a row's n-grams start. A list that is shorter than `length` has none.
        let starts = |row: usize| {
            let items = items_of(&lists, row);
            items.start..(items.end + 1).saturating_sub(self.length).max(items.start)
        };
        let positions =
            (0..rows).flat_map(starts).flat_map(|start| start as u64..(start + self.length) as u64);
        let items = take(lists.values(), &UInt64Array::from_iter_values(positions), None)?;
        let field = |item: &DataType| Arc::new(Field::new_list_field(item.clone(), true));
        let runs = FixedSizeListArray::try_new(field(items.data_type()), self.length as i32, items, None)?;
        let offsets = OffsetBuffer::from_lengths((0..rows).map(|row| starts(row).len()));
        Ok(Arc::new(ListArray::try_new(
            field(runs.data_type()),
            offsets,
            Arc::new(runs),
            lists.nulls().cloned(),
        )?))
    }

    fn describe(&self, args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        vec![ElementOrigin { whole: false, ..args[0][0].clone() }]
    }
}
