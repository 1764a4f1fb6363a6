//! A table with extra columns that have one value in each file: the keys of `key=value` folders, or nulls for the
//! columns that only training needs, such as the label, when new rows are scored.

use std::sync::Arc;

use arrow::array::{ArrayRef, NullArray, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::DataType;
use colfeed_csv::{Caveat, ColumnType, KeyUse};
use colfeed_tensor::ScanProjection;

use super::{Bounds, Inspection, RowGroup, ScannedMorsel, Table, TableOrigin, TextForm};
use crate::error::Result;
use crate::exec::{Parts, RunContext, Segment, map_jobs};

/// The value of one file, for each of `rows` rows.
pub(super) fn repeated(by_file: &ArrayRef, file: usize, rows: usize) -> Result<ArrayRef> {
    Ok(take(by_file, &UInt32Array::from_value(file as u32, rows), None)?)
}

/// Wraps a table, and adds columns after the table's own.
pub(crate) struct Extended {
    inner: Arc<dyn Table>,
    names: Vec<String>,
    added: Vec<AddedColumn>,
}

/// A column's value in each file.
#[derive(Clone)]
pub(super) struct AddedColumn {
    pub values: ArrayRef,
    /// The values as they were written, such as `007` for 7.
    pub texts: ArrayRef,
}

impl Extended {
    /// Adds those of `columns` whose name `table` does not have in any letter case. If it has them all, this
    /// returns `table` itself.
    pub(super) fn with(
        table: Arc<dyn Table>,
        columns: impl Iterator<Item = (String, AddedColumn)>,
    ) -> Arc<dyn Table> {
        let is_new = |(name, _): &(String, AddedColumn)| {
            !table.names().iter().any(|own| own.eq_ignore_ascii_case(name))
        };
        let (names, added): (Vec<String>, Vec<AddedColumn>) = columns.filter(is_new).unzip();
        if added.is_empty() {
            return table;
        }
        Arc::new(Self { names: [table.names(), &names].concat(), inner: table, added })
    }

    /// Like [`Self::with`], for columns of nulls.
    pub fn with_nulls<'a>(table: Arc<dyn Table>, names: impl Iterator<Item = &'a str>) -> Arc<dyn Table> {
        let nulls: ArrayRef = Arc::new(NullArray::new(table.origin().count()));
        Self::with(
            table,
            names.map(|name| (name.to_owned(), AddedColumn { values: nulls.clone(), texts: nulls.clone() })),
        )
    }

    fn added(&self, column: usize) -> Option<&ArrayRef> {
        Some(&self.added[column.checked_sub(self.inner.names().len())?].values)
    }

    fn is_inner(&self, column: usize) -> bool {
        self.added(column).is_none()
    }

    fn inner_columns(&self, columns: &[usize]) -> Vec<usize> {
        columns.iter().copied().filter(|column| self.is_inner(*column)).collect()
    }
}

impl Table for Extended {
    fn format(&self) -> String {
        self.inner.format()
    }

    fn origin(&self) -> TableOrigin<'_> {
        self.inner.origin()
    }

    fn version(&self) -> Option<u64> {
        self.inner.version()
    }

    fn names(&self) -> &[String] {
        &self.names
    }

    fn is_hidden(&self, column: usize) -> bool {
        self.is_inner(column) && self.inner.is_hidden(column)
    }

    fn data_type(&self, column: usize) -> DataType {
        self.added(column).map_or_else(|| self.inner.data_type(column), |values| values.data_type().clone())
    }

    fn can_pack(&self, column: usize) -> bool {
        self.is_inner(column) && self.inner.can_pack(column)
    }

    fn can_make_ids(&self, column: usize) -> bool {
        self.is_inner(column) && self.inner.can_make_ids(column)
    }

    fn has_dictionaries(&self, column: usize) -> bool {
        self.is_inner(column) && self.inner.has_dictionaries(column)
    }

    fn file_values(&self, column: usize) -> Option<ArrayRef> {
        self.added(column).cloned().or_else(|| self.inner.file_values(column))
    }

    fn with_folders_as_text(&self, columns: &[usize]) -> Option<Arc<dyn Table>> {
        let mut added = self.added.clone();
        for at in columns.iter().filter_map(|column| column.checked_sub(self.inner.names().len())) {
            added[at].values = added[at].texts.clone();
        }
        Some(Arc::new(Self { inner: self.inner.clone(), names: self.names.clone(), added }))
    }

    fn has_row_groups(&self) -> bool {
        self.inner.has_row_groups()
    }

    fn row_groups(&self, files: &[usize], columns: &[usize], run: &RunContext) -> Result<Vec<RowGroup>> {
        self.inner.row_groups(files, &self.inner_columns(columns), run)
    }

    fn bounds(&self, files: &[usize], column: usize, run: &RunContext) -> Result<Option<Bounds>> {
        if self.is_inner(column) { self.inner.bounds(files, column, run) } else { Ok(None) }
    }

    fn text_form(&self, file: usize) -> Result<Option<TextForm>> {
        self.inner.text_form(file)
    }

    fn guessed_types(&self) -> Option<&[ColumnType]> {
        self.inner.guessed_types()
    }

    fn look_ahead(&self, columns: &[usize], run: &RunContext) -> Result<bool> {
        self.inner.look_ahead(&self.inner_columns(columns), run)
    }

    fn moves_times_to_utc(&self, column: usize) -> Option<bool> {
        if self.is_inner(column) { self.inner.moves_times_to_utc(column) } else { Some(false) }
    }

    fn widened(&self) -> Option<Arc<dyn Table>> {
        Some(Arc::new(Self {
            inner: self.inner.widened()?,
            names: self.names.clone(),
            added: self.added.clone(),
        }))
    }

    fn caveat(&self, column: usize) -> Option<Caveat> {
        if self.is_inner(column) { self.inner.caveat(column) } else { None }
    }

    fn watch_key(&self, column: usize, usage: KeyUse) {
        if self.is_inner(column) {
            self.inner.watch_key(column, usage);
        }
    }

    fn has_header(&self) -> Option<bool> {
        self.inner.has_header()
    }

    fn estimated_rows(&self) -> Option<u64> {
        self.inner.estimated_rows()
    }

    fn read(
        self: Arc<Self>,
        mut projections: Vec<ScanProjection>,
        segments: Vec<Segment>,
        run: &RunContext,
    ) -> Parts<ScannedMorsel> {
        // An added column is never packed or hashed, so a projection is either the inner table's or one added
        // column.
        let added = projections.iter().enumerate();
        let added: Vec<(usize, ArrayRef)> = added
            .filter_map(|(at, projection)| Some((at, self.added(projection.columns()[0])?.clone())))
            .collect();
        projections.retain(|projection| self.is_inner(projection.columns()[0]));
        map_jobs(self.inner.clone().read(projections, segments, run), move |mut morsel| {
            for scanned in &mut morsel {
                for (at, by_file) in &added {
                    scanned.arrays.insert(*at, repeated(by_file, scanned.file, scanned.lines.len())?);
                }
            }
            Ok(morsel)
        })
    }

    fn inspect(self: Arc<Self>, run: &RunContext) -> Result<Inspection> {
        let mut inspection = self.inner.clone().inspect(run)?;
        (self.inner.names().len()..self.names.len())
            .for_each(|column| inspection.add_folder_column(&*self, column));
        Ok(inspection)
    }
}
