//! The builder for `hash_bucket` and `vocab` over text columns. It turns cells into ids where they stand,
//! and builds no string array.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{ArrayRef, BinaryArray};
use colfeed_tensor::{
    Buckets, Dtype, OutputBuffer, OutputPool, Packed, TensorType, VocabularyIndex, primitive,
};

use crate::Dialect;
use crate::columns::{ColumnBuilder, TypeMismatch};
use crate::error::Result;
use crate::grid::{CellGrid, bare_text};
use crate::numbers::NumberParser;

/// How a text becomes an id.
#[derive(Clone, Copy)]
pub(crate) enum IdMapping<'a> {
    Hashed(Buckets),
    /// One vocabulary for each column.
    LookedUp(&'a [Arc<VocabularyIndex>]),
}

impl IdMapping<'_> {
    /// Writes the id of each of `cells`, which are ranges of `text`, to every `width`th place of `out`.
    #[inline(always)]
    fn write_ids(
        self,
        element: usize,
        text: &[u8],
        cells: impl Iterator<Item = Range<usize>>,
        out: &mut [i64],
        width: usize,
    ) {
        match self {
            Self::Hashed(buckets) => {
                cells.enumerate().for_each(|(row, cell)| out[row * width] = buckets.id(&text[cell]));
            }
            Self::LookedUp(vocabularies) => {
                vocabularies[element].ids_of_cells(text, cells, move |row, id| out[row * width] = id);
            }
        }
    }
}

/// Builds a row-major int64 tensor that has the id of each selected cell.
pub(crate) struct IdColumn<'a> {
    columns: &'a [usize],
    mapping: IdMapping<'a>,
    ids: OutputBuffer<i64>,
    /// The rows of the current column that the slow path has to read.
    declined: Vec<usize>,
}

impl<'a> IdColumn<'a> {
    pub fn boxed(
        columns: &'a [usize],
        mapping: IdMapping<'a>,
        rows: usize,
        pool: &OutputPool,
    ) -> Result<Box<dyn ColumnBuilder + 'a>> {
        Ok(Box::new(Self { columns, mapping, ids: pool.buffer(rows * columns.len())?, declined: Vec::new() }))
    }

    /// Writes the ids of one element of every row. It fails with the first row whose cell is not UTF-8.
    fn append_element(
        &mut self,
        element: usize,
        grid: &CellGrid,
        dialect: &Dialect,
        is_utf8: bool,
    ) -> Result<(), usize> {
        let (column, width) = (self.columns[element], self.columns.len());
        let out = &mut self.ids[grid.rows_before * width + element..];
        let needs_check = !is_utf8 || dialect.nulls.is_some();
        if !needs_check && grid.is_all_bare() {
            self.mapping.write_ids(element, grid.text, grid.column(column).map(bare_text), out, width);
            return Ok(());
        }
        let declined = &mut self.declined;
        declined.clear();
        let texts = grid.column(column).enumerate().map(|(row, bounds)| {
            let is_usable = |text: &[u8]| text.is_ascii() && !dialect.is_arff && !dialect.is_named_null(text);
            match grid.simple_text(bounds) {
                Some(text) if !needs_check || is_usable(&grid.text[text.clone()]) => text,
                _ => {
                    declined.push(row);
                    0..0
                }
            }
        });
        self.mapping.write_ids(element, grid.text, texts, out, width);
        let mut scratch = Vec::new();
        for &row in &self.declined {
            let text = dialect.text(grid.cell(row, column), &mut scratch).unwrap_or_default();
            let text = str::from_utf8(text).or(Err(row))?;
            out[row * width] = match self.mapping {
                IdMapping::Hashed(buckets) => buckets.id(text.as_bytes()),
                IdMapping::LookedUp(vocabularies) => {
                    vocabularies[element].id(Some(text).filter(|text| !text.is_empty()))
                }
            };
        }
        Ok(())
    }
}

impl ColumnBuilder for IdColumn<'_> {
    fn append(
        &mut self,
        grid: &CellGrid,
        dialect: &Dialect,
        _: &mut NumberParser,
    ) -> Result<(), TypeMismatch> {
        if grid.rows == 0 {
            return Ok(());
        }
        let last_column = self.columns.iter().max().expect("a tensor has an element");
        // No separator splits a character, so if all of the text is valid, each cell is.
        let is_utf8 = str::from_utf8(grid.text_through(*last_column)).is_ok();
        // Going down one column at a time keeps that column's vocabulary in the CPU's cache.
        let mismatches = (0..self.columns.len()).filter_map(|element| {
            let row = self.append_element(element, grid, dialect, is_utf8).err()?;
            Some(TypeMismatch { row, column: self.columns[element] })
        });
        mismatches.min().map_or(Ok(()), Err)
    }

    fn finish(self: Box<Self>, rows: usize) -> ArrayRef {
        let width = self.columns.len();
        let elements = primitive(self.ids.freeze(rows * width));
        Packed { elements, notes: BinaryArray::new_null(rows) }
            .into_column(&TensorType::flat(Dtype::Int64, width))
    }
}
