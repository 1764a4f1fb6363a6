//! Makes what a scan has asked for from one decoded batch: columns in the table's types, tensors and ids.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, DictionaryArray, Int32Array, NullArray};
use arrow::compute::{CastOptions, cast, cast_with_options, filter};
use arrow::datatypes::DataType;
use colfeed_tensor::{IdMapper, OutputPool, ScanProjection, TensorType, as_dictionary};

use super::batches::ColumnRequest;
use super::fixed_shape::in_logical_order;
use super::{BatchColumns, ColumnarTable, PendingBatch};
use crate::error::{Error, Location, Result};
use crate::exec::RunContext;
use crate::source::convert::{Converted, convert};
use crate::source::packing::{id_mappers, packed};
use crate::source::parquet::ColumnUse;
use crate::source::{ScannedRows, Table, repeated};

/// The work that all the jobs of one scan do on their batches.
pub(super) struct Assembler {
    table: Arc<ColumnarTable>,
    /// The columns that are decoded, sorted.
    pub columns: Vec<usize>,
    /// Each projection, with a mapper for each of its columns if it makes ids.
    projections: Vec<(Vec<IdMapper>, ScanProjection)>,
    pool: OutputPool,
}

/// One batch, without the rows that have been deleted.
struct LiveRows {
    file: usize,
    lines: Vec<u64>,
    /// Which of the batch's rows those are, unless they are all.
    is_live: Option<BooleanArray>,
    /// All the rows of `Assembler::columns`.
    columns: BatchColumns,
}

impl Assembler {
    pub fn new(table: Arc<ColumnarTable>, projections: Vec<ScanProjection>, run: &RunContext) -> Self {
        let mut columns: Vec<usize> = projections.iter().flat_map(ScanProjection::columns).copied().collect();
        columns.sort_unstable();
        columns.dedup();
        let projections = projections.into_iter().map(|own| (id_mappers(&own), own)).collect();
        Self { table, columns, projections, pool: run.pool.clone() }
    }

    /// A column that may reach a model as it is gets decoded into the run's own pool, which saves a copy.
    pub fn requests(&self) -> Vec<ColumnRequest> {
        let packed = ColumnUse { pool: OutputPool::default(), is_only_packed: true };
        let mut requests: Vec<_> = self.columns.iter().map(|column| (*column, packed.clone())).collect();
        for (_, projection) in &self.projections {
            if let ScanProjection::Column(column) = projection {
                let (_, usage) = &mut requests[self.position_of(*column)];
                usage.is_only_packed = false;
                if TensorType::of_any_rank(&self.table.types[*column]).is_some() {
                    usage.pool = self.pool.clone();
                }
            }
        }
        requests
    }

    fn position_of(&self, column: usize) -> usize {
        self.columns.partition_point(|other| *other < column)
    }

    pub fn assemble(&self, batch: PendingBatch) -> Result<ScannedRows> {
        let rows = self.live_rows(batch)?;
        let arrays =
            self.projections.iter().map(|(mappers, projection)| self.project(projection, mappers, &rows));
        let arrays = arrays.collect::<Result<_>>()?;
        Ok(ScannedRows {
            file: rows.file,
            arrays,
            lines: rows.lines,
            odd_lines: Vec::new(),
            doubts: Vec::new(),
        })
    }

    fn live_rows(&self, PendingBatch { file, rows, load }: PendingBatch) -> Result<LiveRows> {
        let columns = load()?;
        let mut lines: Vec<u64> = (rows.start + 1..rows.end + 1).collect();
        let deleted = self.table.delta.as_ref().map_or(&[][..], |delta| delta.deleted_in(file, &rows));
        let is_live = (!deleted.is_empty()).then(|| {
            let mut is_live = vec![true; lines.len()];
            deleted.iter().for_each(|row| is_live[(row - rows.start) as usize] = false);
            lines.retain(|line| is_live[(line - 1 - rows.start) as usize]);
            BooleanArray::from(is_live)
        });
        Ok(LiveRows { file, lines, is_live, columns })
    }

    /// The live rows of a column, in a type of the file's.
    fn values(&self, column: usize, rows: &LiveRows) -> Result<ArrayRef> {
        let values = match ((rows.columns)(self.position_of(column))?, &self.table.delta) {
            (Some(decoded), Some(delta)) => delta
                .conformed(column, &decoded.values)
                .map_err(|cause| self.unfit(rows.file, column, cause))?,
            (Some(decoded), None) => in_logical_order(decoded)?,
            (None, _) => {
                return match self.table.file_values(column) {
                    Some(by_file) => repeated(&by_file, rows.file, rows.lines.len()),
                    None => Ok(Arc::new(NullArray::new(rows.lines.len()))),
                };
            }
        };
        Ok(rows.is_live.as_ref().map_or(Ok(values.clone()), |is_live| filter(&values, is_live))?)
    }

    fn project(
        &self,
        projection: &ScanProjection,
        mappers: &[IdMapper],
        rows: &LiveRows,
    ) -> Result<ArrayRef> {
        match projection {
            ScanProjection::Column(column) => self.in_table_type(*column, &self.values(*column, rows)?, rows),
            ScanProjection::Dictionary(column) => as_text_dictionary(&self.values(*column, rows)?),
            _ => {
                packed(projection, mappers, rows.lines.len(), &self.pool, |column| self.values(column, rows))
            }
        }
    }

    fn in_table_type(&self, column: usize, values: &ArrayRef, rows: &LiveRows) -> Result<ArrayRef> {
        let target = &self.table.types[column];
        if values.data_type() == target {
            return Ok(values.clone());
        }
        if *target != DataType::Int64 {
            let exact = CastOptions { safe: false, ..CastOptions::default() };
            return cast_with_options(values, target, &exact)
                .map_err(|cause| self.unfit(rows.file, column, cause));
        }
        match convert(values, target)? {
            Converted::Whole(integers) => Ok(integers),
            Converted::Unfit(row, value) => {
                let message = format!(
                    "{value} does not fit BIGINT, which the column needs for the integers of another file. Read \
                     the files apart, cast the column, and use UNION ALL"
                );
                let (file, name) = (self.table.origin_name(rows.file), &self.table.names[column]);
                Err(Error::data(message).at(Location::new(file, rows.lines[row], Some(name))))
            }
        }
    }

    fn unfit(&self, file: usize, column: usize, cause: arrow::error::ArrowError) -> Error {
        let (file, name, target) =
            (self.table.origin_name(file), &self.table.names[column], &self.table.types[column]);
        Error::data(format!("{file}: column {name} does not fit {target}, its type in the table ({cause})"))
            .caused_by(cause)
    }
}

/// See [`ScanProjection::Dictionary`]. Text that has no dictionary gets one with an entry for each row.
fn as_text_dictionary(texts: &ArrayRef) -> Result<ArrayRef> {
    Ok(Arc::new(match as_dictionary(texts)? {
        Some(dictionary) if *dictionary.values().data_type() == DataType::Utf8 => dictionary,
        _ => {
            let texts = cast(texts, &DataType::Utf8)?;
            DictionaryArray::try_new(
                Int32Array::new((0..texts.len() as i32).collect(), texts.nulls().cloned()),
                texts,
            )?
        }
    }))
}
