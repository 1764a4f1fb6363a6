//! `one_hot`, which turns ids into a tensor.

use std::collections::HashSet;

use arrow::array::{Array, ArrayRef, AsArray, ListArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use colfeed_tensor::{Dtype, TensorType, as_lists, elements_of, list_item, primitive};
use datafusion::logical_expr::{ColumnarValue, Expr};

use super::inverse::{Step, UndoArguments, Undoing, spread, then};
use super::texts::items_of;
use super::{ElementOrigin, FunctionKernel, MAX_ELEMENTS, Timing, call};
use crate::error::{Error, Result, type_name};
use crate::exec::RunContext;

/// The kernel of `one_hot()`, with the type of its result. A list of ids sets a 1 for each of them.
pub(crate) struct OneHot {
    tensor: TensorType,
    takes_one_id: bool,
}

pub(crate) fn one_hot(input: Expr, input_type: &DataType, classes: usize) -> Result<Expr> {
    let id = list_item(input_type).unwrap_or(input_type);
    if !(id.is_numeric() || id.is_null() || *id == DataType::Boolean) {
        return Err(Error::sql(format!(
            "one_hot() takes an id or a list of ids, not {}. For text, use one_hot(vocab(...), n)",
            type_name(input_type)
        )));
    }
    let tensor = TensorType::flat(Dtype::Float32, classes);
    Ok(call(
        format!("one_hot<{classes}>"),
        tensor.data_type(),
        OneHot { tensor, takes_one_id: list_item(input_type).is_none() },
        vec![input],
    ))
}

impl FunctionKernel for OneHot {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let input = args[0].to_array(rows)?;
        let classes = self.tensor.width();
        let lists = as_lists(&input)?;
        let ids = cast(lists.as_ref().map_or(&input, ListArray::values).as_ref(), &DataType::Float64)?;
        let ids = ids.as_primitive::<Float64Type>();
        let mut out = run.pool.buffer::<f32>(rows * classes)?;
        out.fill(0.0);
        for (row, out) in out.chunks_exact_mut(classes).enumerate() {
            let positions = lists.as_ref().map_or(row..row + 1, |lists| items_of(lists, row));
            for id in positions.filter(|at| ids.is_valid(*at)).map(|at| ids.value(at)) {
                if id < 0.0 || id >= classes as f64 || id.fract() != 0.0 {
                    return Err(Error::data(format!(
                        "the id {id} is outside the range of one_hot(..., {classes}), which is the integers from 0 to {}. For ids from vocab(), leave room for unseen text, which gets the id after the last",
                        classes - 1
                    )));
                }
                out[id as usize] = 1.0;
            }
        }
        Ok(self.tensor.array(primitive(out.freeze(rows * classes)), input.logical_nulls()))
    }

    fn undo(&self, args: &dyn UndoArguments) -> Option<Vec<Undoing>> {
        let id = args.undoings(0).swap_remove(0);
        self.takes_one_id.then(|| marks(id, self.tensor.width()))
    }

    fn describe(&self, args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        classes_of(&args[0][0], self.tensor.width()).collect()
    }

    fn timing(&self) -> Timing {
        Timing::Bulky
    }
}

/// How each of the `count` elements that stand for `id` is undone.
fn marks(id: Undoing, count: usize) -> Vec<Undoing> {
    then(vec![id; count], Step::Marks)
}

/// An element for each of the first `count` ids of `id`, with a name such as `sex=Male`. An id that has no
/// text, such as that of unseen text, is named by its number.
fn classes_of(id: &ElementOrigin, count: usize) -> impl Iterator<Item = ElementOrigin> {
    let texts = id.ids.as_ref().map(|ids| ids.values()).unwrap_or_default();
    let reserved = id.ids.as_ref().map_or(0, |ids| ids.options.reserved);
    // A category can be a number too, and two elements must not have one name.
    let numeric: HashSet<String> =
        texts.iter().filter(|text| text.parse::<usize>().is_ok()).cloned().collect();
    (0..count).map(move |at| {
        let class = match texts.get(at).filter(|_| at >= reserved) {
            Some(text) => text.clone(),
            None if numeric.contains(&at.to_string()) => format!("<id {at}>"),
            None => at.to_string(),
        };
        ElementOrigin { name: format!("{}={class}", id.name), ..id.clone() }
    })
}

/// The kernel of `one_hot()` with no size. Each element of its input has a block of the result to itself.
pub(crate) struct OneHotBlocks {
    sizes: Vec<usize>,
    tensor: TensorType,
}

/// `sizes` has the number of ids of each element of `input`.
pub(crate) fn one_hot_blocks(input: Expr, input_type: &DataType, sizes: Vec<usize>) -> Result<Expr> {
    let width = sizes.iter().fold(0, |width: usize, size| width.saturating_add(*size));
    if width > MAX_ELEMENTS {
        return Err(Error::sql(format!(
            "one_hot() would give more than the limit of {MAX_ELEMENTS} values a row. Use fewer ids, as with max_size in vocab()"
        )));
    }
    // The items of a list of any length share one block.
    if TensorType::of_any_rank(input_type).is_none_or(|own| own.width() != sizes.len()) {
        return one_hot(input, input_type, sizes.first().copied().unwrap_or(1));
    }
    let tensor = TensorType::flat(Dtype::Float32, width);
    Ok(call(format!("one_hot<{sizes:?}>"), tensor.data_type(), OneHotBlocks { sizes, tensor }, vec![input]))
}

impl FunctionKernel for OneHotBlocks {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let input = args[0].to_array(rows)?;
        let ids = cast(elements_of(&input), &DataType::Int64)?;
        let mut ids = ids.as_primitive::<Int64Type>().iter();
        let mut out = run.pool.buffer::<f32>(rows * self.tensor.width())?;
        out.fill(0.0);
        let mut rest = &mut out[..];
        for size in self.sizes.iter().cycle().take(rows * self.sizes.len()) {
            let block = rest.split_off_mut(..*size).expect("there is room for all");
            // Only what lies under a null row can be outside its block.
            if let Some(slot) = ids.next().flatten().and_then(|id| block.get_mut(id as usize)) {
                *slot = 1.0;
            }
        }
        Ok(self.tensor.array(primitive(out.freeze(rows * self.tensor.width())), input.logical_nulls()))
    }

    fn undo(&self, args: &dyn UndoArguments) -> Option<Vec<Undoing>> {
        let ids = spread(args.undoings(0), self.sizes.len());
        Some(ids.into_iter().zip(&self.sizes).flat_map(|(id, size)| marks(id, *size)).collect())
    }

    fn describe(&self, mut args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        let ids = ElementOrigin::spread(args.swap_remove(0), self.sizes.len());
        ids.iter().zip(&self.sizes).flat_map(|(id, size)| classes_of(id, *size)).collect()
    }

    fn timing(&self) -> Timing {
        Timing::Bulky
    }
}
