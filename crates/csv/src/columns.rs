//! The builders that a chunk's cells go into: one for each column or tensor that is wanted.

use std::sync::Arc;

use arrow_array::builder::{BooleanBuilder, PrimitiveBuilder};
use arrow_array::types::{ArrowPrimitiveType, Date32Type, TimestampMicrosecondType, TimestampNanosecondType};
use arrow_array::{ArrayRef, PrimitiveArray, new_null_array};
use arrow_buffer::{BooleanBufferBuilder, NullBuffer};
use colfeed_common::excerpt;
use colfeed_tensor::{
    CellValue, Notes, OutputBuffer, OutputPool, Packed, Packing, TensorType, parse_integer, primitive,
    with_element,
};

use crate::cell::{self, bare};
use crate::error::Result;
use crate::index::CellIndex;
use crate::numbers::{ColumnSelection, NumberParser, ParseInBulk};
use crate::text_column::TextColumn;
use crate::{ColumnKind, ColumnType, Dialect, TypeBasis};

/// The rows of one step, with what it takes to read them.
pub(crate) struct IndexedRows<'a> {
    pub index: &'a CellIndex<'a>,
    pub dialect: &'a Dialect,
    /// Rows of the chunk that came before these.
    pub rows_before: usize,
}

/// A cell that is not of its column's type. The row is counted in its step.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TypeMismatch {
    pub row: usize,
    pub column: usize,
}

pub(crate) trait ColumnBuilder {
    fn append(&mut self, step: &IndexedRows, numbers: &mut NumberParser) -> Result<(), TypeMismatch>;
    fn finish(self: Box<Self>, rows: usize) -> ArrayRef;
}

pub(crate) fn column_builder<'a>(
    selection: &'a ColumnSelection,
    ColumnType { kind, basis }: ColumnType,
    rows: usize,
    pool: &OutputPool,
) -> Result<Box<dyn ColumnBuilder + 'a>> {
    let (column, declared) = (selection.columns[0], basis == TypeBasis::Declared);
    Ok(match kind {
        _ if basis == TypeBasis::Unknown => Box::new(BlankColumn(column)),
        ColumnKind::Integer => {
            // A late `3.0` widens a guessed type, as it would have in the sample.
            let parse = move |cell: &[u8], dialect: &Dialect| match cell::number(cell, dialect) {
                CellValue::Value(value) if declared || parse_integer(cell).is_some() => Some(value),
                _ => None,
            };
            NumberColumn::<i64, _>::boxed(selection, rows, pool, parse)?
        }
        ColumnKind::Float => {
            let parse = |cell: &[u8], dialect: &Dialect| match cell::number(cell, dialect) {
                CellValue::Value(value) | CellValue::Rounded(value) => Some(value),
                CellValue::Missing => Some(f64::NAN),
                CellValue::DoesNotFit | CellValue::NotANumber => None,
            };
            NumberColumn::<f64, _>::boxed(selection, rows, pool, parse)?
        }
        ColumnKind::Boolean => Box::new(BooleanColumn(column, BooleanBuilder::with_capacity(rows))),
        ColumnKind::Date => TimeColumn::<Date32Type>::boxed(column, rows, cell::date),
        ColumnKind::Timestamp => TimeColumn::<TimestampMicrosecondType>::boxed(column, rows, |cell| {
            let time = cell::timestamp(cell)?;
            (time.timestamp_subsec_nanos() % 1000 == 0).then(|| time.timestamp_micros())
        }),
        ColumnKind::FineTimestamp => TimeColumn::<TimestampNanosecondType>::boxed(column, rows, |cell| {
            cell::timestamp(cell)?.timestamp_nanos_opt()
        }),
        ColumnKind::Text => Box::new(TextColumn::new(column, declared, rows)),
    })
}

/// `booleans` says which elements come from boolean columns.
pub(crate) fn tensor_builder<'a>(
    selection: &'a ColumnSelection,
    booleans: &'a [bool],
    packing: &Packing,
    rows: usize,
    pool: &OutputPool,
) -> Result<Box<dyn ColumnBuilder + 'a>> {
    Ok(with_element!(packing.dtype, T => Box::new(TensorColumn::<T> {
        selection,
        booleans,
        values: pool.block(rows * selection.columns.len())?,
        notes: packing.notes(),
    })))
}

struct TensorColumn<'a, T> {
    selection: &'a ColumnSelection,
    booleans: &'a [bool],
    values: OutputBuffer<T>,
    notes: Notes<T>,
}

impl<T: ParseInBulk> ColumnBuilder for TensorColumn<'_, T> {
    fn append(&mut self, step: &IndexedRows, numbers: &mut NumberParser) -> Result<(), TypeMismatch> {
        let width = self.selection.columns.len();
        let out = &mut self.values[step.rows_before * width..][..step.index.rows.len() * width];
        numbers.parse(step.index, self.selection, out);
        let mut row = 0;
        for at in numbers.declined.iter().map(|at| *at as usize) {
            while at >= (row + 1) * width {
                row += 1;
            }
            let element = at - row * width;
            let written = step.index.cell(&step.index.rows[row], self.selection.columns[element]);
            if written.is_empty() {
                out[at] =
                    self.notes.settle(CellValue::Missing, (step.rows_before + row, element), String::new);
                continue;
            }
            let cell = bare(written);
            let mut entry = cell::number(cell, step.dialect);
            if entry == CellValue::NotANumber && self.booleans[element] {
                entry = cell::boolean(cell).map_or(entry, |truth| T::from_integer(truth.into()));
            }
            let describe = || match entry {
                CellValue::NotANumber => cell::complain(cell, "a number", step.dialect),
                _ => excerpt(cell),
            };
            out[at] = self.notes.settle(entry, (step.rows_before + row, element), describe);
        }
        Ok(())
    }

    fn finish(self: Box<Self>, rows: usize) -> ArrayRef {
        let width = self.selection.columns.len();
        let packed =
            Packed { elements: primitive(self.values.freeze(rows * width)), notes: self.notes.finish(rows) };
        packed.into_column(&TensorType::flat(T::DTYPE, width))
    }
}

struct NumberColumn<'a, T, F> {
    selection: &'a ColumnSelection,
    values: OutputBuffer<T>,
    present: BooleanBufferBuilder,
    parse: F,
}

impl<'a, T: ParseInBulk, F: Fn(&[u8], &Dialect) -> Option<T> + 'a> NumberColumn<'a, T, F> {
    fn boxed(
        selection: &'a ColumnSelection,
        rows: usize,
        pool: &OutputPool,
        parse: F,
    ) -> Result<Box<dyn ColumnBuilder + 'a>> {
        Ok(Box::new(Self {
            selection,
            values: pool.block(rows)?,
            present: BooleanBufferBuilder::new(rows),
            parse,
        }))
    }
}

impl<T: ParseInBulk, F: Fn(&[u8], &Dialect) -> Option<T>> ColumnBuilder for NumberColumn<'_, T, F> {
    fn append(&mut self, step: &IndexedRows, numbers: &mut NumberParser) -> Result<(), TypeMismatch> {
        let out = &mut self.values[step.rows_before..][..step.index.rows.len()];
        numbers.parse(step.index, self.selection, out);
        self.present.append_n(out.len(), true);
        let column = self.selection.columns[0];
        for row in numbers.declined.iter().map(|row| *row as usize) {
            let cell = bare(step.index.cell(&step.index.rows[row], column));
            out[row] = if step.dialect.is_null(cell) {
                self.present.set_bit(step.rows_before + row, false);
                T::default()
            } else {
                (self.parse)(cell, step.dialect).ok_or(TypeMismatch { row, column })?
            };
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>, rows: usize) -> ArrayRef {
        let nulls = Some(NullBuffer::new(self.present.finish())).filter(|nulls| nulls.null_count() > 0);
        Arc::new(PrimitiveArray::<T::Arrow>::new(self.values.freeze(rows), nulls))
    }
}

/// Parses each cell of `column` that is not missing.
fn each_cell<T>(
    step: &IndexedRows,
    column: usize,
    parse: impl Fn(&[u8]) -> Option<T>,
    mut append: impl FnMut(Option<T>),
) -> Result<(), TypeMismatch> {
    for (at, row) in step.index.rows.iter().enumerate() {
        let cell = bare(step.index.cell(row, column));
        append(match step.dialect.is_null(cell) {
            true => None,
            false => Some(parse(cell).ok_or(TypeMismatch { row: at, column })?),
        });
    }
    Ok(())
}

/// A column that has had no value so far. Its first one decides its type, so any value is a misfit.
struct BlankColumn(usize);

impl ColumnBuilder for BlankColumn {
    fn append(&mut self, step: &IndexedRows, _: &mut NumberParser) -> Result<(), TypeMismatch> {
        each_cell(step, self.0, |_| None::<()>, drop)
    }

    fn finish(self: Box<Self>, rows: usize) -> ArrayRef {
        new_null_array(&ColumnKind::Float.data_type(), rows)
    }
}

struct BooleanColumn(usize, BooleanBuilder);

impl ColumnBuilder for BooleanColumn {
    fn append(&mut self, step: &IndexedRows, _: &mut NumberParser) -> Result<(), TypeMismatch> {
        let parse = |cell: &[u8]| match cell {
            b"0" | b"1" => Some(cell == b"1"),
            _ => cell::boolean(cell),
        };
        each_cell(step, self.0, parse, |value| self.1.append_option(value))
    }

    fn finish(mut self: Box<Self>, _: usize) -> ArrayRef {
        Arc::new(self.1.finish())
    }
}

struct TimeColumn<T: ArrowPrimitiveType> {
    column: usize,
    values: PrimitiveBuilder<T>,
    parse: fn(&[u8]) -> Option<T::Native>,
}

impl<T: ArrowPrimitiveType> TimeColumn<T> {
    fn boxed(column: usize, rows: usize, parse: fn(&[u8]) -> Option<T::Native>) -> Box<dyn ColumnBuilder> {
        let values = PrimitiveBuilder::with_capacity(rows);
        Box::new(Self { column, values, parse })
    }
}

impl<T: ArrowPrimitiveType> ColumnBuilder for TimeColumn<T> {
    fn append(&mut self, step: &IndexedRows, _: &mut NumberParser) -> Result<(), TypeMismatch> {
        each_cell(step, self.column, self.parse, |value| self.values.append_option(value))
    }

    fn finish(mut self: Box<Self>, _: usize) -> ArrayRef {
        Arc::new(self.values.finish())
    }
}
