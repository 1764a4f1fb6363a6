//! A table with extra columns that are all NULL. This lets a training query score new rows that lack the
//! columns which only training needs, such as the label.

use std::sync::Arc;

use arrow::array::{ArrayRef, NullArray};
use arrow::datatypes::DataType;
use colfeed_csv::Caveat;
use colfeed_tensor::ScanProjection;

use super::{Inspection, ScannedMorsel, Table, TableOrigin};
use crate::error::Result;
use crate::exec::{Parts, RunContext, Segment, map_jobs};

/// Wraps a table, and adds columns of nulls after the table's own.
pub(crate) struct Padded {
    inner: Arc<dyn Table>,
    names: Vec<String>,
}

impl Padded {
    /// Adds those of `names` that `table` does not have in any letter case. If it has them all, this
    /// returns `table` itself.
    pub fn with<'a>(table: Arc<dyn Table>, names: impl Iterator<Item = &'a str>) -> Arc<dyn Table> {
        let absent = names.filter(|name| !table.names().iter().any(|own| own.eq_ignore_ascii_case(name)));
        let names: Vec<String> = table.names().iter().cloned().chain(absent.map(str::to_owned)).collect();
        if names.len() == table.names().len() { table } else { Arc::new(Self { inner: table, names }) }
    }

    fn is_real(&self, column: usize) -> bool {
        column < self.inner.names().len()
    }
}

impl Table for Padded {
    fn format(&self) -> String {
        self.inner.format()
    }

    fn origin(&self) -> TableOrigin<'_> {
        self.inner.origin()
    }

    fn names(&self) -> &[String] {
        &self.names
    }

    fn data_type(&self, column: usize) -> DataType {
        if self.is_real(column) { self.inner.data_type(column) } else { DataType::Null }
    }

    fn can_pack(&self, column: usize) -> bool {
        self.is_real(column) && self.inner.can_pack(column)
    }

    fn can_make_ids(&self, column: usize) -> bool {
        self.is_real(column) && self.inner.can_make_ids(column)
    }

    fn caveat(&self, column: usize) -> Option<Caveat> {
        if self.is_real(column) { self.inner.caveat(column) } else { None }
    }

    fn look_ahead(&self, columns: &[usize], run: &RunContext) -> Result<bool> {
        let real: Vec<usize> = columns.iter().copied().filter(|column| self.is_real(*column)).collect();
        self.inner.look_ahead(&real, run)
    }

    fn read(
        self: Arc<Self>,
        mut projections: Vec<ScanProjection>,
        segments: Vec<Segment>,
        run: &RunContext,
    ) -> Parts<ScannedMorsel> {
        // An added column is never packed or hashed, so a projection is either all real or one added
        // column.
        let is_real = |projection: &ScanProjection| self.is_real(projection.columns()[0]);
        let absent: Vec<usize> = (0..projections.len()).filter(|at| !is_real(&projections[*at])).collect();
        projections.retain(is_real);
        map_jobs(self.inner.clone().read(projections, segments, run), move |mut morsel| {
            for scanned in &mut morsel {
                let nulls: ArrayRef = Arc::new(NullArray::new(scanned.lines.len()));
                for &at in &absent {
                    scanned.arrays.insert(at, nulls.clone());
                }
            }
            Ok(morsel)
        })
    }

    fn inspect(self: Arc<Self>, run: &RunContext) -> Result<Inspection> {
        self.inner.clone().inspect(run)
    }
}
