//! A table that has the columns of a training table and no files. A transform is planned on it, and each run
//! supplies its rows.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Schema};
use colfeed_tensor::{Dtype, ScanProjection, is_packable};

use super::columnar::{is_pandas_index, types_of};
use super::packing::{id_mappers, packed};
use super::{Inspection, ScannedMorsel, ScannedRows, Table, TableOrigin};
use crate::error::{Error, Result};
use crate::exec::{Job, Jobs, Parts, RunContext, Segment};

const JOB_ROWS: usize = 4096;

pub(crate) struct StandIn {
    name: String,
    names: Vec<String>,
    types: Vec<DataType>,
    /// The columns that the training table could not pack, though their type allows it. A tensor may take a
    /// vector from each cell of such a column.
    unpackable: BTreeSet<usize>,
    /// Whether the training table parsed its numbers from CSV text.
    was_csv: bool,
}

impl StandIn {
    pub fn new(name: &str, schema: &Schema, unpackable: BTreeSet<usize>, was_csv: bool) -> Self {
        let names = schema.fields().iter().map(|field| field.name().clone()).collect();
        Self { name: name.to_owned(), names, types: types_of(schema), unpackable, was_csv }
    }

    fn rows(
        &self,
        projections: &[ScanProjection],
        rows: Range<usize>,
        run: &RunContext,
    ) -> Result<ScannedRows> {
        let values_of = |column: usize| {
            let values = run.given_rows.as_ref().and_then(|given| given.columns.get(column)?.as_ref());
            let values = values
                .ok_or_else(|| Error::data(format!("the field {} was not given", self.names[column])))?;
            Ok(if values.len() == rows.len() { values.clone() } else { values.slice(rows.start, rows.len()) })
        };
        let project = |projection: &ScanProjection| match projection {
            ScanProjection::Column(column) | ScanProjection::Dictionary(column) => values_of(*column),
            ScanProjection::Tensor(_, packing) if self.was_csv => {
                packed(projection, &[], rows.len(), &run.pool, |column| {
                    rounding_as_text(values_of(column)?, packing.dtype)
                })
            }
            _ => packed(projection, &id_mappers(projection), rows.len(), &run.pool, values_of),
        };
        Ok(ScannedRows {
            file: 0,
            arrays: projections.iter().map(project).collect::<Result<_>>()?,
            lines: (rows.start as u64 + 1..rows.end as u64 + 1).collect(),
            odd_lines: Vec::new(),
            doubts: Vec::new(),
        })
    }
}

/// Training rounded a cell's text straight to `dtype`, and a caller's double has been rounded once already. The
/// two can differ only if the double lies halfway between two values of `dtype`. Its shortest text is then used.
fn rounding_as_text(values: ArrayRef, dtype: Dtype) -> Result<ArrayRef> {
    let dropped_bits = match dtype {
        Dtype::Float32 => f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS,
        Dtype::Float16 if values.data_type() == &DataType::Float64 => {
            return Ok(cast(&values, &DataType::Utf8)?);
        }
        _ => return Ok(values),
    };
    let is_halfway = |value: &f64| value.to_bits().trailing_zeros() == dropped_bits - 1;
    match values.as_primitive_opt::<Float64Type>() {
        Some(doubles) if doubles.values().iter().any(is_halfway) => Ok(cast(&values, &DataType::Utf8)?),
        _ => Ok(values),
    }
}

impl Table for StandIn {
    fn format(&self) -> String {
        "given rows".to_owned()
    }

    fn origin(&self) -> TableOrigin<'_> {
        TableOrigin::Memory(&self.name, &[])
    }

    fn names(&self) -> &[String] {
        &self.names
    }

    fn data_type(&self, column: usize) -> DataType {
        self.types[column].clone()
    }

    fn can_pack(&self, column: usize) -> bool {
        is_packable(&self.types[column]) && !self.unpackable.contains(&column)
    }

    fn can_make_ids(&self, column: usize) -> bool {
        self.types[column].is_string()
    }

    fn is_hidden(&self, column: usize) -> bool {
        is_pandas_index(&self.names[column])
    }

    fn is_stand_in(&self) -> bool {
        true
    }

    fn read(
        self: Arc<Self>,
        projections: Vec<ScanProjection>,
        _: Vec<Segment>,
        run: &RunContext,
    ) -> Parts<ScannedMorsel> {
        let count = run.given_rows.as_ref().map_or(0, |given| given.count);
        let job_rows = JOB_ROWS.min(run.max_batch_rows);
        let shared = Arc::new((self, projections, run.clone()));
        let jobs = (0..count).step_by(job_rows).map(move |start| {
            let shared = shared.clone();
            let job = move || {
                let (table, projections, run) = &*shared;
                Ok(vec![table.rows(projections, start..count.min(start + job_rows), run)?])
            };
            Ok(Box::new(job) as Job<ScannedMorsel>)
        });
        Box::new([Box::new(jobs) as Jobs<_>].into_iter())
    }

    fn inspect(self: Arc<Self>, run: &RunContext) -> Result<Inspection> {
        Inspection::by_reading(self, run)
    }
}
