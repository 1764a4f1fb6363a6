//! Packs Arrow columns into one row-major tensor. Every input is packed here except CSV text, which the
//! parser packs itself.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{ArrowPrimitiveType, Float32Type, Float64Type, Int64Type, UInt64Type};
use arrow_array::{Array, ArrayRef, BinaryArray, PrimitiveArray, StructArray};
use arrow_cast::cast;
use arrow_schema::{DataType, Field, Fields};
use colfeed_common::excerpt;

use crate::error::Result;
use crate::ordinary::{Gaps, convert_if_ordinary};
use crate::{
    CellValue, Dtype, Element, Fill, Notes, OutputPool, RowWriter, TensorType, is_usual_null, parse_number,
    primitive, with_element,
};

/// How cells become elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    pub dtype: Dtype,
    /// What a missing cell becomes. With no fill it is NaN, or a fault for an integer dtype.
    pub fill: Option<Fill>,
}

impl Packing {
    /// An empty collector of notes that applies this fill.
    pub fn notes<T: Element>(&self) -> Notes<T> {
        Notes::new(self.fill.as_ref().and_then(Fill::value))
    }
}

/// Packed rows: their row-major elements, and their notes. They pass through a plan as one struct column,
/// so that a filter or a join keeps each note with its row.
pub struct Packed {
    pub elements: ArrayRef,
    /// An encoded [`crate::RowNote`] for each row, or null where there is nothing to note.
    pub notes: BinaryArray,
}

impl Packed {
    /// The fields of the struct column that [`Self::into_column`] makes.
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

/// Packs `inputs` side by side into `rows` rows. Each input is a flat array, with the number of elements
/// that it has for each row. A cell that cannot be an element is not an error here, but goes into the
/// notes.
pub fn pack(
    inputs: &[(ArrayRef, usize)],
    rows: usize,
    packing: &Packing,
    pool: &OutputPool,
) -> Result<Packed> {
    let mut packer = Packer::new(rows, inputs.iter().map(|(_, width)| width).sum(), packing, pool)?;
    inputs.iter().try_for_each(|(input, width)| packer.add(input, *width))?;
    Ok(packer.finish())
}

/// Does what [`pack`] does, for a caller that makes each input just before it is packed. The input is then still in
/// the CPU's cache.
pub struct Packer(Box<dyn AnyPacker>);

impl Packer {
    /// The widths of the inputs must add up to `width`.
    pub fn new(rows: usize, width: usize, packing: &Packing, pool: &OutputPool) -> Result<Self> {
        Ok(Self(with_element!(packing.dtype, T => {
            let writer = RowWriter::<T>::new(rows, width, pool)?;
            Box::new(TypedPacker { writer, rows, notes: packing.notes(), has_gaps: false })
        })))
    }

    pub fn add(&mut self, input: &ArrayRef, width: usize) -> Result<()> {
        self.0.add(input, width)
    }

    pub fn finish(self) -> Packed {
        self.0.finish()
    }
}

/// A [`TypedPacker`] of any element type.
trait AnyPacker {
    fn add(&mut self, input: &ArrayRef, width: usize) -> Result<()>;
    fn finish(self: Box<Self>) -> Packed;
}

struct TypedPacker<T> {
    writer: RowWriter<T>,
    rows: usize,
    notes: Notes<T>,
    /// Whether some missing cells are yet to be noted.
    has_gaps: bool,
}

impl<T: Element> AnyPacker for TypedPacker<T> {
    fn add(&mut self, input: &ArrayRef, width: usize) -> Result<()> {
        let offset = self.writer.position();
        let position = |at: usize| (at / width, offset + at % width);
        let gaps = self.writer.add(width, |out| convert(input, &position, &mut self.notes, out))?;
        self.has_gaps |= gaps == Gaps::Some;
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Packed {
        let width = self.writer.position();
        let block = self.writer.finish();
        if self.has_gaps {
            self.notes.note_gaps(&block, 0, width);
        }
        Packed { elements: primitive(block.freeze(self.rows * width)), notes: self.notes.finish(self.rows) }
    }
}

/// Writes the values of `input` to `out` as elements. `position` maps an index in `input` to its row and to its
/// element in that row, for the notes. If the result is [`Gaps::Some`], the missing cells are yet to be noted.
fn convert<T: Element>(
    input: &ArrayRef,
    position: &dyn Fn(usize) -> (usize, usize),
    notes: &mut Notes<T>,
    out: &mut [T],
) -> Result<Gaps> {
    if let Some(gaps) = convert_if_ordinary(input, notes.gap(), out) {
        return Ok(gaps);
    }
    let mut convert_via = |data_type| convert(&cast(input, &data_type)?, position, notes, out);
    match input.data_type() {
        DataType::Dictionary(_, values) => return convert_via(values.as_ref().clone()),
        _ if let Some(values) = as_elements(input) => out.copy_from_slice(values),
        DataType::Float32 => {
            let to_cell = |value: f32| T::from_float(value.into());
            convert_numbers::<Float32Type, T>(input.as_primitive(), to_cell, position, notes, out);
        }
        DataType::Float64 => {
            let to_cell = T::from_float;
            convert_numbers::<Float64Type, T>(input.as_primitive(), to_cell, position, notes, out);
        }
        DataType::Int64 => {
            let to_cell = |value: i64| T::from_integer(value.into());
            convert_numbers::<Int64Type, T>(input.as_primitive(), to_cell, position, notes, out);
        }
        DataType::UInt64 => {
            let to_cell = |value: u64| T::from_integer(value.into());
            convert_numbers::<UInt64Type, T>(input.as_primitive(), to_cell, position, notes, out);
        }
        DataType::Utf8 => {
            for (at, text) in input.as_string::<i32>().iter().enumerate() {
                let text = text.unwrap_or_default().trim().as_bytes();
                let cell = match is_usual_null(text) {
                    true => CellValue::Missing,
                    false => parse_number(text),
                };
                out[at] = notes.resolve(cell, position(at), || match cell {
                    CellValue::NotANumber => format!("{} is not a number", excerpt(text)),
                    _ => excerpt(text),
                });
            }
        }
        other if other.is_string() => return convert_via(DataType::Utf8),
        // Text keeps every digit of a large decimal, which an integer dtype needs.
        other if other.is_decimal() && !T::DTYPE.is_float() => return convert_via(DataType::Utf8),
        other if other.is_decimal() || other.is_floating() => return convert_via(DataType::Float64),
        _ => return convert_via(DataType::Int64),
    }
    Ok(Gaps::None)
}

/// The values of `input`, if they can be copied as they are: of the element type, with no null, NaN or
/// infinity.
fn as_elements<T: Element>(input: &ArrayRef) -> Option<&[T]> {
    let values = input.as_primitive_opt::<T::Arrow>().filter(|array| array.null_count() == 0)?.values();
    let all_finite = || values.iter().fold(true, |all, value| all & value.to_f64().is_finite());
    (!T::DTYPE.is_float() || all_finite()).then_some(values)
}

fn convert_numbers<S: ArrowPrimitiveType, T: Element>(
    input: &PrimitiveArray<S>,
    to_cell: impl Fn(S::Native) -> CellValue<T>,
    position: &dyn Fn(usize) -> (usize, usize),
    notes: &mut Notes<T>,
    out: &mut [T],
) {
    let fill = notes.fill();
    for (at, (value, out)) in input.values().iter().zip(out).enumerate() {
        *out = match input.is_valid(at).then(|| to_cell(*value)) {
            Some(CellValue::Value(element)) => element,
            None if let Some(fill) = fill => fill,
            odd => notes.resolve(odd.unwrap_or(CellValue::Missing), position(at), || format!("{value:?}")),
        };
    }
}
