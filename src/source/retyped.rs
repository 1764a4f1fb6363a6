//! A table whose columns are read as the types that a model was trained on.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use colfeed_csv::{Caveat, ColumnType, KeyUse};
use colfeed_tensor::ScanProjection;

use super::Ambiguous;
use super::convert::{Converted, Missing, convert, with_missing_as};
use super::{Bounds, Inspection, RowGroup, ScannedMorsel, Table, TableOrigin, TextForm};
use crate::error::{Error, Location, Result};
use crate::exec::{Parts, RunContext, Segment, map_jobs};

/// What happens to one column after it has been read.
#[derive(Clone)]
pub(crate) struct Conversion {
    pub target: DataType,
    /// For a float column, the form that its missing values are given. `None` leaves them as they are.
    pub missing: Option<Missing>,
    /// The end of the error for a value that does not fit: what the column was in training, and what to do.
    pub explanation: String,
    /// The values that cannot be converted without a guess, and what the error says of one.
    pub refused: Option<(Ambiguous, String)>,
}

impl Conversion {
    /// `locate` gives the place of one of `values`, for an error.
    pub fn apply(&self, values: &ArrayRef, locate: impl Fn(usize) -> Option<Location>) -> Result<ArrayRef> {
        let error_at = |row: usize, message: String| match locate(row) {
            Some(location) => Error::data(message).at(location),
            None => Error::data(message),
        };
        if let Some((ambiguous, reason)) = &self.refused
            && let Some(row) = ambiguous.first_in(values)?
        {
            return Err(error_at(row, format!("the value {reason}")));
        }
        match (convert(values, &self.target)?, self.missing) {
            (Converted::Unfit(row, value), _) => Err(error_at(row, format!("{value} {}", self.explanation))),
            (Converted::Whole(values), Some(missing)) => with_missing_as(&values, missing),
            (Converted::Whole(values), None) => Ok(values),
        }
    }
}

/// Wraps a table, and converts some of its plain columns after they have been read.
pub(crate) struct Retyped {
    inner: Arc<dyn Table>,
    conversions: HashMap<usize, Conversion>,
}

impl Retyped {
    /// `conversions` is keyed by column index. With none, this returns `table` itself.
    pub fn with(table: Arc<dyn Table>, conversions: HashMap<usize, Conversion>) -> Arc<dyn Table> {
        if conversions.is_empty() { table } else { Arc::new(Self { inner: table, conversions }) }
    }

    fn is_unchanged(&self, column: usize) -> bool {
        self.data_type(column) == self.inner.data_type(column)
    }
}

impl Table for Retyped {
    fn format(&self) -> String {
        self.inner.format()
    }

    fn origin(&self) -> TableOrigin<'_> {
        self.inner.origin()
    }

    fn names(&self) -> &[String] {
        self.inner.names()
    }

    fn data_type(&self, column: usize) -> DataType {
        self.conversions.get(&column).map_or_else(|| self.inner.data_type(column), |own| own.target.clone())
    }

    /// A cell that goes straight into a tensor gives the same element whatever its column's type.
    fn can_pack(&self, column: usize) -> bool {
        self.inner.can_pack(column)
    }

    fn can_make_ids(&self, column: usize) -> bool {
        self.is_unchanged(column) && self.inner.can_make_ids(column)
    }

    fn caveat(&self, column: usize) -> Option<Caveat> {
        if self.is_unchanged(column) { self.inner.caveat(column) } else { None }
    }

    fn version(&self) -> Option<u64> {
        self.inner.version()
    }

    fn is_hidden(&self, column: usize) -> bool {
        self.inner.is_hidden(column)
    }

    fn has_dictionaries(&self, column: usize) -> bool {
        !self.conversions.contains_key(&column) && self.inner.has_dictionaries(column)
    }

    fn file_values(&self, column: usize) -> Option<ArrayRef> {
        let values = self.inner.file_values(column)?;
        // A value that cannot be converted is an error only once a row of its file is read.
        if self.conversions.contains_key(&column) {
            self.conversions[&column].apply(&values, |_| None).ok()
        } else {
            Some(values)
        }
    }

    fn has_row_groups(&self) -> bool {
        self.inner.has_row_groups()
    }

    fn row_groups(&self, files: &[usize], columns: &[usize], run: &RunContext) -> Result<Vec<RowGroup>> {
        self.inner.row_groups(files, columns, run)
    }

    fn bounds(&self, files: &[usize], column: usize, run: &RunContext) -> Result<Option<Bounds>> {
        if !self.is_unchanged(column) {
            return Ok(None);
        }
        let bounds = self.inner.bounds(files, column, run)?;
        // A conversion may turn NaN into null, or null into NaN.
        Ok(match self.conversions.contains_key(&column) {
            true => bounds.map(|bounds| Bounds { nulls: vec![None; bounds.nulls.len()], ..bounds }),
            false => bounds,
        })
    }

    fn text_form(&self, file: usize) -> Result<Option<TextForm>> {
        self.inner.text_form(file)
    }

    fn guessed_types(&self) -> Option<&[ColumnType]> {
        self.inner.guessed_types()
    }

    fn look_ahead(&self, columns: &[usize], run: &RunContext) -> Result<bool> {
        self.inner.look_ahead(columns, run)
    }

    fn moves_times_to_utc(&self, column: usize) -> Option<bool> {
        self.inner.moves_times_to_utc(column)
    }

    fn watch_key(&self, column: usize, usage: KeyUse) {
        self.inner.watch_key(column, usage);
    }

    fn has_header(&self) -> Option<bool> {
        self.inner.has_header()
    }

    fn estimated_rows(&self) -> Option<u64> {
        self.inner.estimated_rows()
    }

    fn read(
        self: Arc<Self>,
        projections: Vec<ScanProjection>,
        segments: Vec<Segment>,
        run: &RunContext,
    ) -> Parts<ScannedMorsel> {
        // For each array to convert: its position among the projections, and its column in the table.
        let to_convert = projections.iter().enumerate().filter_map(|(at, projection)| match projection {
            ScanProjection::Column(column) if self.conversions.contains_key(column) => Some((at, *column)),
            _ => None,
        });
        let to_convert: Vec<(usize, usize)> = to_convert.collect();
        map_jobs(self.inner.clone().read(projections, segments, run), move |mut morsel| {
            for scanned in &mut morsel {
                for &(at, column) in &to_convert {
                    let (file, name) = (self.origin().name(scanned.file), &self.names()[column]);
                    let locate = |row: usize| Some(Location::new(file, scanned.lines[row], Some(name)));
                    scanned.arrays[at] = self.conversions[&column].apply(&scanned.arrays[at], locate)?;
                }
            }
            Ok(morsel)
        })
    }

    fn inspect(self: Arc<Self>, run: &RunContext) -> Result<Inspection> {
        self.inner.clone().inspect(run)
    }
}
