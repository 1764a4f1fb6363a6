//! Packs Arrow columns into one row-major tensor: the path for everything but CSV text.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{ArrowPrimitiveType, Float32Type, Float64Type, Int64Type, UInt64Type};
use arrow_array::{Array, ArrayRef, BinaryArray, PrimitiveArray, StructArray};
use arrow_cast::cast;
use arrow_schema::{DataType, Field, Fields};
use colfeed_common::excerpt;

use crate::error::Result;
use crate::{
    CellValue, Dtype, Element, Fill, Notes, OutputPool, TensorType, is_usual_null, parse_number, primitive,
    with_element,
};

/// Columns converted before they are written out: one cache line of float32 for each row.
const COLUMNS_A_BLOCK: usize = 16;

/// How cells become elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    pub dtype: Dtype,
    pub fill: Option<Fill>,
}

impl Packing {
    pub fn notes<T: Element>(&self) -> Notes<T> {
        Notes::new(self.fill.as_ref().and_then(Fill::value))
    }
}

/// Row-major elements with their notes. It crosses a plan as one struct column.
pub struct Packed {
    pub elements: ArrayRef,
    pub notes: BinaryArray,
}

impl Packed {
    pub fn fields(tensor: &TensorType) -> Fields {
        let values = Field::new("values", tensor.data_type(), true);
        vec![values, Field::new("notes", DataType::Binary, true)].into()
    }

    pub fn into_column(self, tensor: &TensorType) -> ArrayRef {
        let columns = vec![tensor.array(self.elements, None), Arc::new(self.notes)];
        Arc::new(StructArray::new(Self::fields(tensor), columns, None))
    }
}

/// The item type of any kind of list.
pub fn list_item(data_type: &DataType) -> Option<&DataType> {
    match data_type {
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::ListView(item)
        | DataType::LargeListView(item)
        | DataType::FixedSizeList(item, _) => Some(item.data_type()),
        _ => None,
    }
}

/// Whether a value of this type can be one element. Text can, if it spells a number.
pub fn is_packable(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => is_packable(values),
        DataType::Boolean | DataType::Null => true,
        other => other.is_numeric() || other.is_string(),
    }
}

/// Each of `inputs` is flat, and holds the given number of elements for each of `rows` rows.
pub fn pack(
    inputs: &[(ArrayRef, usize)],
    rows: usize,
    packing: &Packing,
    pool: &OutputPool,
) -> Result<Packed> {
    with_element!(packing.dtype, T => pack_as::<T>(inputs, rows, packing.notes(), pool))
}

fn pack_as<T: Element>(
    inputs: &[(ArrayRef, usize)],
    rows: usize,
    mut notes: Notes<T>,
    pool: &OutputPool,
) -> Result<Packed> {
    let width: usize = inputs.iter().map(|(_, width)| width).sum();
    let mut block = pool.block::<T>(rows * width)?;
    let mut converted = vec![Vec::new(); COLUMNS_A_BLOCK];
    let mut offset = 0;
    for group in inputs.chunks(COLUMNS_A_BLOCK) {
        let start = offset;
        for ((input, input_width), values) in group.iter().zip(&mut converted) {
            values.clear();
            let position = |at: usize| (at / input_width, offset + at % input_width);
            convert(input, &position, &mut notes, values)?;
            offset += input_width;
        }
        if group.len() == COLUMNS_A_BLOCK && group.iter().all(|(_, width)| *width == 1) {
            let columns: [&[T]; COLUMNS_A_BLOCK] = std::array::from_fn(|at| &converted[at][..rows]);
            for (out, row) in block.chunks_exact_mut(width).zip(0..rows) {
                out[start..offset].copy_from_slice(&columns.map(|column| column[row]));
            }
            continue;
        }
        for (row, out) in block.chunks_exact_mut(width).enumerate() {
            let mut at = start;
            for (&(_, input_width), values) in group.iter().zip(&converted) {
                match input_width {
                    1 => out[at] = values[row],
                    n => out[at..at + n].copy_from_slice(&values[row * n..][..n]),
                }
                at += input_width;
            }
        }
    }
    Ok(Packed { elements: primitive(block.freeze(rows * width)), notes: notes.finish(rows) })
}

fn convert<T: Element>(
    input: &ArrayRef,
    position: &dyn Fn(usize) -> (usize, usize),
    notes: &mut Notes<T>,
    out: &mut Vec<T>,
) -> Result<()> {
    let mut through = |data_type| convert(&cast(input, &data_type)?, position, notes, out);
    match input.data_type() {
        DataType::Dictionary(_, values) => return through(values.as_ref().clone()),
        _ if let Some(values) = as_they_are(input) => out.extend_from_slice(values),
        DataType::Float32 => {
            let entry = |value: f32| T::from_float(value.into());
            convert_numbers::<Float32Type, T>(input.as_primitive(), entry, position, notes, out);
        }
        DataType::Float64 => {
            let entry = T::from_float;
            convert_numbers::<Float64Type, T>(input.as_primitive(), entry, position, notes, out);
        }
        DataType::Int64 => {
            let entry = |value: i64| T::from_integer(value.into());
            convert_numbers::<Int64Type, T>(input.as_primitive(), entry, position, notes, out);
        }
        DataType::UInt64 => {
            let entry = |value: u64| T::from_integer(value.into());
            convert_numbers::<UInt64Type, T>(input.as_primitive(), entry, position, notes, out);
        }
        DataType::Utf8 => {
            for (at, text) in input.as_string::<i32>().iter().enumerate() {
                let text = text.unwrap_or_default().trim().as_bytes();
                let entry = match is_usual_null(text) {
                    true => CellValue::Missing,
                    false => parse_number(text),
                };
                out.push(notes.settle(entry, position(at), || match entry {
                    CellValue::NotANumber => format!("{} is not a number", excerpt(text)),
                    _ => excerpt(text),
                }));
            }
        }
        other if other.is_string() => return through(DataType::Utf8),
        // Text keeps every digit of a large decimal, which an integer dtype needs.
        other if other.is_decimal() && !T::DTYPE.is_float() => return through(DataType::Utf8),
        other if other.is_decimal() || other.is_floating() => return through(DataType::Float64),
        _ => return through(DataType::Int64),
    }
    Ok(())
}

/// The values, if they are of the element type and there is nothing to say about any of them.
fn as_they_are<T: Element>(input: &ArrayRef) -> Option<&[T]> {
    let values = input.as_primitive_opt::<T::Arrow>().filter(|array| array.null_count() == 0)?.values();
    let all_finite = || values.iter().fold(true, |all, value| all & value.to_f64().is_finite());
    (!T::DTYPE.is_float() || all_finite()).then_some(values)
}

fn convert_numbers<S: ArrowPrimitiveType, T: Element>(
    input: &PrimitiveArray<S>,
    entry: impl Fn(S::Native) -> CellValue<T>,
    position: &dyn Fn(usize) -> (usize, usize),
    notes: &mut Notes<T>,
    out: &mut Vec<T>,
) {
    out.extend(input.values().iter().enumerate().map(|(at, value)| {
        match input.is_valid(at).then(|| entry(*value)) {
            Some(CellValue::Value(element)) => element,
            odd => notes.settle(odd.unwrap_or(CellValue::Missing), position(at), || format!("{value:?}")),
        }
    }));
}
