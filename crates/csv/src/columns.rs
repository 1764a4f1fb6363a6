//! The builders that turn a chunk's cells into Arrow arrays: one for each projected column or tensor.

use std::sync::Arc;

use arrow_array::builder::{BooleanBuilder, PrimitiveBuilder};
use arrow_array::types::{ArrowPrimitiveType, Date32Type, TimestampMicrosecondType, TimestampNanosecondType};
use arrow_array::{ArrayRef, PrimitiveArray, new_null_array};
use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder, NullBuffer};
use colfeed_common::excerpt;
use colfeed_tensor::{
    CellValue, Notes, OutputBuffer, OutputPool, Packed, Packing, TensorType, primitive, with_element,
};

use crate::advice::mismatch_message;
use crate::cell;
use crate::error::Result;
use crate::grid::CellGrid;
use crate::numbers::{ColumnSelection, NumberParser, ParseInBulk};
use crate::text_column::TextColumn;
use crate::{ColumnKind, ColumnType, Dialect, TypeBasis};

/// A cell that is not of its column's type. The derived order is that of the file.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TypeMismatch {
    /// The row's position in its step.
    pub row: usize,
    /// The column's position in the file.
    pub column: usize,
}

/// Builds one output array of a chunk. The decoder calls `append` for each step in order, and then
/// `finish`.
pub(crate) trait ColumnBuilder {
    /// Appends every row of `grid`. Fails with the first cell that does not fit, and the builder must then
    /// not be used again.
    fn append(
        &mut self,
        grid: &CellGrid,
        dialect: &Dialect,
        numbers: &mut NumberParser,
    ) -> Result<(), TypeMismatch>;
    /// Returns the array. `rows` is the number of rows that were appended.
    fn finish(self: Box<Self>, rows: usize) -> ArrayRef;
}

/// Makes the builder for a selection of one column, with room for `rows` rows.
pub(crate) fn column_builder<'a>(
    selection: &'a ColumnSelection,
    ColumnType { kind, basis }: ColumnType,
    rows: usize,
    pool: &OutputPool,
) -> Result<Box<dyn ColumnBuilder + 'a>> {
    let (column, declared) = (selection.columns[0], basis == TypeBasis::Declared);
    Ok(match kind {
        _ if basis == TypeBasis::Unknown => Box::new(BlankColumn { column }),
        ColumnKind::Integer => {
            // `3.0` is an integer only in a declared column. In a guessed one it is a mismatch, which
            // widens the type as it would have in the sample.
            let parse = move |cell: &[u8], dialect: &Dialect| match cell::number(cell, dialect) {
                CellValue::Value(value) if declared || cell::integer(cell, dialect).is_some() => Some(value),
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
        ColumnKind::Boolean => {
            Box::new(BooleanColumn { column, declared, values: BooleanBuilder::with_capacity(rows) })
        }
        ColumnKind::Date => TimeColumn::<Date32Type>::boxed(column, rows, cell::date),
        ColumnKind::Timestamp => TimeColumn::<TimestampMicrosecondType>::boxed(column, rows, |cell| {
            if let Some(seconds) = cell::whole_seconds(cell) {
                return Some(seconds * 1_000_000);
            }
            let time = cell::timestamp(cell)?;
            (time.timestamp_subsec_nanos() % 1000 == 0).then(|| time.timestamp_micros())
        }),
        ColumnKind::FineTimestamp => TimeColumn::<TimestampNanosecondType>::boxed(column, rows, |cell| {
            cell::timestamp(cell)?.timestamp_nanos_opt()
        }),
        ColumnKind::Text => Box::new(TextColumn::new(column, declared, rows)),
    })
}

/// Makes the builder for a tensor, with room for `rows` rows. `booleans` says which elements come from
/// boolean columns, and `names` are those of the file's columns.
pub(crate) fn tensor_builder<'a>(
    selection: &'a ColumnSelection,
    names: &'a [String],
    booleans: &'a [bool],
    packing: &Packing,
    rows: usize,
    pool: &OutputPool,
) -> Result<Box<dyn ColumnBuilder + 'a>> {
    Ok(with_element!(packing.dtype, T => Box::new(TensorColumn::<T> {
        selection,
        names,
        booleans,
        values: pool.buffer(rows * selection.columns.len())?,
        notes: packing.notes(),
    })))
}

/// Parses several columns straight into one row-major tensor. A cell that does not fit is no error here: it
/// is recorded in its row's note, which is returned beside the values.
struct TensorColumn<'a, T> {
    selection: &'a ColumnSelection,
    names: &'a [String],
    booleans: &'a [bool],
    values: OutputBuffer<T>,
    notes: Notes<T>,
}

impl<T: ParseInBulk> ColumnBuilder for TensorColumn<'_, T> {
    fn append(
        &mut self,
        grid: &CellGrid,
        dialect: &Dialect,
        numbers: &mut NumberParser,
    ) -> Result<(), TypeMismatch> {
        let width = self.selection.columns.len();
        let out = &mut self.values[grid.rows_before * width..][..grid.rows * width];
        let gap = self.notes.gap();
        numbers.parse(grid, self.selection, gap, out);
        let mut has_gaps = numbers.has_gaps;
        // The declined positions are in order, so their rows can be found without a division.
        let mut row = 0;
        for at in numbers.declined.iter().map(|at| *at as usize) {
            while at >= (row + 1) * width {
                row += 1;
            }
            let element = at - row * width;
            let column = self.selection.columns[element];
            let cell = grid.bare_cell(row, column);
            let mut parsed = cell::number(cell, dialect);
            if parsed == CellValue::NotANumber && self.booleans[element] {
                parsed = cell::truth(cell).map_or(parsed, |truth| T::from_integer(truth.into()));
            }
            let describe = || match parsed {
                CellValue::NotANumber => {
                    mismatch_message(cell, &self.names[column], ColumnKind::Float, dialect)
                }
                _ => excerpt(cell),
            };
            out[at] = match (parsed, gap) {
                (CellValue::Missing, Some(gap)) => {
                    has_gaps = true;
                    gap
                }
                _ => self.notes.resolve(parsed, (grid.rows_before + row, element), describe),
            };
        }
        if has_gaps {
            self.notes.note_gaps(out, grid.rows_before, width);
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

/// Builds a column of integers or floats. `parse` is the slow path for a declined cell that is not missing,
/// and returns `None` if it does not fit.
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
            values: pool.buffer(rows)?,
            present: BooleanBufferBuilder::new(rows),
            parse,
        }))
    }
}

impl<T: ParseInBulk, F: Fn(&[u8], &Dialect) -> Option<T>> ColumnBuilder for NumberColumn<'_, T, F> {
    fn append(
        &mut self,
        grid: &CellGrid,
        dialect: &Dialect,
        numbers: &mut NumberParser,
    ) -> Result<(), TypeMismatch> {
        let out = &mut self.values[grid.rows_before..][..grid.rows];
        numbers.parse(grid, self.selection, Some(T::default()), out);
        if numbers.has_gaps {
            self.present.append_buffer(&BooleanBuffer::collect_bool(grid.rows, |row| !numbers.is_gap(row)));
        } else {
            self.present.append_n(grid.rows, true);
        }
        let column = self.selection.columns[0];
        for row in numbers.declined.iter().map(|row| *row as usize) {
            let cell = grid.bare_cell(row, column);
            out[row] = if dialect.is_null(cell) {
                self.present.set_bit(grid.rows_before + row, false);
                T::default()
            } else {
                (self.parse)(cell, dialect).ok_or(TypeMismatch { row, column })?
            };
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>, rows: usize) -> ArrayRef {
        let nulls = Some(NullBuffer::new(self.present.finish())).filter(|nulls| nulls.null_count() > 0);
        Arc::new(PrimitiveArray::<T::Arrow>::new(self.values.freeze(rows), nulls))
    }
}

/// Passes each cell of `column` to `append`: parsed, or as `None` if it is missing. A cell that `parse`
/// refuses is a mismatch.
fn each_cell<T>(
    grid: &CellGrid,
    dialect: &Dialect,
    column: usize,
    parse: impl Fn(&[u8]) -> Option<T>,
    mut append: impl FnMut(Option<T>),
) -> Result<(), TypeMismatch> {
    for row in 0..grid.rows {
        let cell = grid.bare_cell(row, column);
        append(match dialect.is_null(cell) {
            true => None,
            false => Some(parse(cell).ok_or(TypeMismatch { row, column })?),
        });
    }
    Ok(())
}

/// Builds a column that has had only missing cells so far. Any value is a mismatch, so that the first one
/// can decide the type.
struct BlankColumn {
    column: usize,
}

impl ColumnBuilder for BlankColumn {
    fn append(
        &mut self,
        grid: &CellGrid,
        dialect: &Dialect,
        _: &mut NumberParser,
    ) -> Result<(), TypeMismatch> {
        each_cell(grid, dialect, self.column, |_| None::<()>, drop)
    }

    fn finish(self: Box<Self>, rows: usize) -> ArrayRef {
        new_null_array(&ColumnKind::Float.data_type(), rows)
    }
}

/// Builds a boolean column from `true` and `false` in any case, or from `0` and `1`.
struct BooleanColumn {
    column: usize,
    /// A declared column also takes such spellings as `t` and `no`.
    declared: bool,
    values: BooleanBuilder,
}

impl ColumnBuilder for BooleanColumn {
    fn append(
        &mut self,
        grid: &CellGrid,
        dialect: &Dialect,
        _: &mut NumberParser,
    ) -> Result<(), TypeMismatch> {
        let parse = |cell: &[u8]| match cell {
            b"0" | b"1" => Some(cell == b"1"),
            _ if self.declared => cell::truth(cell),
            _ => cell::boolean(cell),
        };
        each_cell(grid, dialect, self.column, parse, |value| self.values.append_option(value))
    }

    fn finish(mut self: Box<Self>, _: usize) -> ArrayRef {
        Arc::new(self.values.finish())
    }
}

/// Builds a column of dates or timestamps.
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
    fn append(
        &mut self,
        grid: &CellGrid,
        dialect: &Dialect,
        _: &mut NumberParser,
    ) -> Result<(), TypeMismatch> {
        each_cell(grid, dialect, self.column, self.parse, |value| self.values.append_option(value))
    }

    fn finish(mut self: Box<Self>, _: usize) -> ArrayRef {
        Arc::new(self.values.finish())
    }
}
