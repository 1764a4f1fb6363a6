//! `pad` and `ragged`, the two ways to give a model lists that differ in length.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, LargeListArray, ListArray, UInt64Array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::take;
use arrow::datatypes::DataType;
use colfeed_tensor::{
    Dtype, Fill, Packing, RaggedType, RowNote, TensorType, also_null, as_lists, bytes_of, elements_of,
    list_item, pack, with_element,
};
use datafusion::logical_expr::{ColumnarValue, Expr};

use super::pack::FILL_ADVICE;
use super::row_windows::check_padding;
use super::texts::items_of;
use super::{ElementOrigin, FunctionKernel, IdSpace, MAX_ELEMENTS, call};
use crate::error::{Error, Result, type_name};
use crate::exec::{RunContext, WarningKind};

/// The type that a model gets for one item of a list of the type `input`.
fn item_type(function: &str, input: &DataType) -> Result<TensorType> {
    let plain = |dtype| Ok(TensorType { dtype, shape: Vec::new() });
    match (TensorType::of(input), list_item(input)) {
        (Some(tensor), _) => Ok(TensorType { dtype: tensor.dtype, shape: tensor.shape[1..].to_vec() }),
        (_, Some(item)) if let Some(tensor) = TensorType::of(item) => Ok(tensor),
        (_, Some(item)) if item.is_integer() || item.is_null() => plain(Dtype::Int64),
        (_, Some(item)) if item.is_numeric() => plain(Dtype::Float32),
        (_, Some(DataType::Boolean)) => plain(Dtype::UInt8),
        (_, item) => {
            let advice = match item {
                Some(item) if item.is_nested() => "Give inner lists one length with tensor() or pad()",
                Some(_) => "Turn texts into ids with vocab(), or into numbers with CAST(... AS BIGINT[])",
                None => "Split text with string_to_array(), or collect rows with array_agg()",
            };
            Err(Error::sql(format!(
                "{function}() takes a list of numbers or of tensors, not {}. {advice}",
                type_name(input)
            )))
        }
    }
}

/// Some items of each list of a column, as numbers of one dtype with no nulls.
struct Items {
    /// The items' elements, one item after another.
    elements: ArrayRef,
    /// For each row, which of the items are its own.
    rows: Vec<Range<usize>>,
}

impl Items {
    /// `keep` chooses among the positions of one list's items. Only those that it keeps can cause an error.
    fn of(
        column: &ArrayRef,
        item: &TensorType,
        function: &str,
        keep: impl Fn(Range<usize>) -> Range<usize>,
        run: &RunContext,
    ) -> Result<Self> {
        let lists: ListArray = as_lists(column)?.expect("checked at planning");
        let width = item.width();
        // A tensor's list has a value for each element, where a list of tensors has one for each item.
        let values_per_item = if TensorType::of(column.data_type()).is_some() { width } else { 1 };
        let own_items = |row| {
            let values = items_of(&lists, row);
            keep(values.start / values_per_item..values.end / values_per_item)
        };
        let mut rows: Vec<Range<usize>> = (0..lists.len()).map(own_items).collect();
        let null_items = lists.values().nulls().map(|nulls| nulls.expand(width / values_per_item));
        let elements = also_null(elements_of(lists.values()), null_items)?;
        if *elements.data_type() == item.dtype.data_type() && elements.null_count() == 0 {
            return Ok(Self { elements, rows });
        }

        let kept = rows.iter().flat_map(|items| (items.start * width) as u64..(items.end * width) as u64);
        let kept = take(&elements, &UInt64Array::from(kept.collect::<Vec<_>>()), None)?;
        let mut count = 0;
        for items in &mut rows {
            *items = count..count + items.len();
            count = items.end;
        }
        let packed = pack(&[(kept, width)], count, &Packing { dtype: item.dtype, fill: None }, &run.pool)?;
        let mut missing = 0;
        for note in packed.notes.iter().flatten().map(RowNote::from_bytes) {
            match note.fault {
                Some(_) if elements.null_count() > 0 && !item.dtype.is_float() => {
                    return Err(Error::data(format!(
                        "a list of integers in {function}() has a missing item. Drop such items with \
                         array_compact(), or give them an id with vocab()"
                    )));
                }
                Some((_, message)) => return Err(Error::data(format!("in {function}(), {message}"))),
                None => missing += u64::from(note.missing),
            }
        }
        if missing > 0 {
            let place = || format!("an item of a list in {function}(). {FILL_ADVICE}");
            run.report.count(WarningKind::MissingCells(function.to_owned()), missing, place);
        }
        Ok(Self { elements: packed.elements, rows })
    }
}

/// The elements of any one item of a list, whose own are `list`. An item need not occur, so it is not the
/// whole of its ids.
fn elements_of_item(list: &[ElementOrigin], item: &TensorType) -> Vec<ElementOrigin> {
    let element = |at: usize| {
        let first = &list[at % list.len()];
        let mut in_each_item = list.iter().skip(at).step_by(item.width());
        let is_everywhere = |ids: &Arc<IdSpace>| {
            in_each_item.all(|other| other.ids.as_ref().is_some_and(|other| other.is_shared_with(ids)))
        };
        ElementOrigin { ids: first.ids.clone().filter(is_everywhere), whole: false, ..first.clone() }
    };
    (0..item.width()).map(element).collect()
}

/// The options of one call of `pad`.
#[derive(Clone, Debug)]
pub(crate) struct Padding {
    pub length: usize,
    pub value: Fill,
    pub fills_left: bool,
    pub keeps_last: bool,
}

/// The kernel of `pad()`. A null list counts as an empty one.
pub(crate) struct Pad {
    pub options: Padding,
    item: TensorType,
    pub tensor: TensorType,
}

pub(crate) fn pad(input: Expr, input_type: &DataType, options: Padding) -> Result<Expr> {
    let item = item_type("pad", input_type)?;
    check_padding("value in pad()", &options.value, item.dtype)?;
    if item.width().saturating_mul(options.length) > MAX_ELEMENTS {
        return Err(Error::sql(format!(
            "pad() would give more than the limit of {MAX_ELEMENTS} values a row"
        )));
    }
    let tensor = TensorType { dtype: item.dtype, shape: [&[options.length], &item.shape[..]].concat() };
    let side = if options.fills_left { "left" } else { "right" };
    let keep = if options.keeps_last { "last" } else { "first" };
    let name = format!("pad<{tensor}, {} on the {side}, keep {keep}>", options.value.0);
    Ok(call(name, tensor.data_type(), Pad { options, item, tensor }, vec![input]))
}

impl FunctionKernel for Pad {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let Padding { length, value, fills_left, keeps_last } = &self.options;
        let keep = |items: Range<usize>| match keeps_last {
            true => items.end - items.len().min(*length)..items.end,
            false => items.start..items.start + items.len().min(*length),
        };
        let items = Items::of(&args[0].to_array(rows)?, &self.item, "pad", keep, run)?;
        let (width, elements) = (self.item.width(), bytes_of(&items.elements));
        with_element!(self.item.dtype, T => {
            let padding = value.value::<T>().expect("checked at planning");
            let mut out = run.pool.buffer::<T>(rows * length * width)?;
            for (out, items) in out.chunks_exact_mut(length * width).zip(&items.rows) {
                let own = &elements.typed_data::<T>()[items.start * width..items.end * width];
                let start = if *fills_left { out.len() - own.len() } else { 0 };
                out.fill(padding);
                out[start..start + own.len()].copy_from_slice(own);
            }
            Ok(self.tensor.array_of_bytes(out.freeze(rows * length * width).into_inner()))
        })
    }

    fn describe(&self, args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        let item = elements_of_item(&args[0], &self.item);
        let at_place = |place: usize| {
            item.iter()
                .map(move |own| ElementOrigin { name: format!("{}[{place}]", own.name), ..own.clone() })
        };
        (1..=self.options.length).flat_map(at_place).collect()
    }
}

/// The kernel of `ragged()`. A null list becomes an empty one, so the result has no null at any depth.
pub(super) struct Ragged(RaggedType);

pub(crate) fn ragged(input: Expr, input_type: &DataType) -> Result<Expr> {
    let ragged =
        RaggedType::of(input_type).map_or_else(|| item_type("ragged", input_type).map(RaggedType), Ok)?;
    Ok(call(format!("ragged<{}>", ragged.0), ragged.data_type(), Ragged(ragged), vec![input]))
}

impl FunctionKernel for Ragged {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let (RaggedType(item), DataType::LargeList(field)) = (&self.0, self.0.data_type()) else {
            unreachable!("a ragged column is a large list");
        };
        let items = Items::of(&args[0].to_array(rows)?, item, "ragged", |items| items, run)?;
        // `as_lists` leaves no item under a null row, so the rows' items follow each other from the first on.
        let offsets = OffsetBuffer::from_lengths(items.rows.iter().map(Range::len));
        Ok(Arc::new(LargeListArray::try_new(field, offsets, item.array(items.elements, None), None)?))
    }

    fn describe(&self, args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        elements_of_item(&args[0], &self.0.0)
    }
}
