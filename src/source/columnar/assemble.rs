//! Makes what a scan has asked for from one decoded batch: columns in the table's types, tensors and ids.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, DictionaryArray, Int32Array, NullArray};
use arrow::compute::{CastOptions, cast, cast_with_options, filter};
use arrow::datatypes::DataType;
use colfeed_tensor::{
    Dtype, IdMapper, IdRule, OutputPool, Packing, ScanProjection, TensorType, as_dictionary, pack, primitive,
};

use super::batches::ColumnRequest;
use super::fixed_shape::in_logical_order;
use super::{ColumnarTable, FileColumn, PendingBatch};
use crate::error::{Error, Location, Result};
use crate::exec::RunContext;
use crate::source::convert::{Converted, convert};
use crate::source::{ScannedRows, Table, repeated};

/// The work that all the jobs of one scan do on their batches.
pub(super) struct Assembler {
    table: Arc<ColumnarTable>,
    /// The columns that are decoded, sorted.
    pub columns: Vec<usize>,
    /// Each projection, with a mapper for each of its columns if it makes ids.
    projections: Vec<(ScanProjection, Vec<IdMapper>)>,
    pool: OutputPool,
}

/// One batch, without the rows that have been deleted.
struct LiveRows {
    file: usize,
    lines: Vec<u64>,
    /// One for each of `Assembler::columns`, in a type of the file's.
    columns: Vec<ArrayRef>,
}

impl Assembler {
    pub fn new(table: Arc<ColumnarTable>, projections: Vec<ScanProjection>, run: &RunContext) -> Self {
        let mut columns: Vec<usize> = projections.iter().flat_map(ScanProjection::columns).copied().collect();
        columns.sort_unstable();
        columns.dedup();
        let with_mappers = |projection: ScanProjection| {
            let rules = match &projection {
                ScanProjection::Hashed(columns, buckets) => vec![IdRule::Hashed(*buckets); columns.len()],
                ScanProjection::LookedUp(_, vocabularies) => {
                    vocabularies.iter().cloned().map(IdRule::LookedUp).collect()
                }
                ScanProjection::Column(_) | ScanProjection::Dictionary(_) | ScanProjection::Tensor(..) => {
                    Vec::new()
                }
            };
            (projection, rules.into_iter().map(IdMapper::new).collect())
        };
        let projections = projections.into_iter().map(with_mappers).collect();
        Self { table, columns, projections, pool: run.pool.clone() }
    }

    /// A column that may reach a model as it is gets decoded into the run's own pool, which saves a copy.
    pub fn requests(&self) -> Vec<ColumnRequest> {
        let scratch = OutputPool::default();
        let mut requests: Vec<_> = self.columns.iter().map(|column| (*column, scratch.clone())).collect();
        for (projection, _) in &self.projections {
            if let ScanProjection::Column(column) = projection
                && TensorType::of_any_rank(&self.table.types[*column]).is_some()
            {
                requests[self.position_of(*column)].1 = self.pool.clone();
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
            self.projections.iter().map(|(projection, mappers)| self.project(projection, mappers, &rows));
        let arrays = arrays.collect::<Result<_>>()?;
        Ok(ScannedRows {
            file: rows.file,
            arrays,
            lines: rows.lines,
            odd_lines: Vec::new(),
            doubts: Vec::new(),
        })
    }

    fn live_rows(&self, PendingBatch { file, rows, decode }: PendingBatch) -> Result<LiveRows> {
        let count = (rows.end - rows.start) as usize;
        let delta = self.table.delta.as_deref();
        let values_of = |(&column, decoded): (&usize, Option<FileColumn>)| match (decoded, delta) {
            (Some(decoded), Some(delta)) => {
                delta.conformed(column, &decoded.values).map_err(|cause| self.unfit(file, column, cause))
            }
            (Some(decoded), None) => in_logical_order(decoded),
            (None, _) => match self.table.file_values(column) {
                Some(by_file) => repeated(&by_file, file, count),
                None => Ok(Arc::new(NullArray::new(count)) as ArrayRef),
            },
        };
        let mut columns: Vec<ArrayRef> =
            self.columns.iter().zip(decode()?).map(values_of).collect::<Result<_>>()?;
        let mut lines: Vec<u64> = (rows.start + 1..rows.end + 1).collect();
        let deleted = delta.map_or(&[][..], |delta| delta.deleted_in(file, &rows));
        if !deleted.is_empty() {
            let mut is_live = vec![true; count];
            deleted.iter().for_each(|row| is_live[(row - rows.start) as usize] = false);
            lines.retain(|line| is_live[(line - 1 - rows.start) as usize]);
            let is_live = BooleanArray::from(is_live);
            columns = columns.iter().map(|values| filter(values, &is_live)).collect::<Result<_, _>>()?;
        }
        Ok(LiveRows { file, lines, columns })
    }

    fn project(
        &self,
        projection: &ScanProjection,
        mappers: &[IdMapper],
        rows: &LiveRows,
    ) -> Result<ArrayRef> {
        let values_of = |column: &usize| &rows.columns[self.position_of(*column)];
        let packed = |inputs: Vec<(ArrayRef, usize)>, packing: &Packing| {
            let packed = pack(&inputs, rows.lines.len(), packing, &self.pool)?;
            Ok(packed.into_column(&TensorType::flat(packing.dtype, inputs.len())))
        };
        match projection {
            ScanProjection::Column(column) => self.in_table_type(*column, values_of(column), rows),
            ScanProjection::Dictionary(column) => as_text_dictionary(values_of(column)),
            ScanProjection::Tensor(columns, packing) => {
                packed(columns.iter().map(|column| (values_of(column).clone(), 1)).collect(), packing)
            }
            ScanProjection::Hashed(columns, _) | ScanProjection::LookedUp(columns, _) => {
                let ids_of = |(column, mapper): (&usize, &IdMapper)| {
                    Ok((primitive::<i64>(mapper.ids_of(values_of(column))?.into()), 1))
                };
                let ids = columns.iter().zip(mappers).map(ids_of).collect::<Result<_>>()?;
                packed(ids, &Packing { dtype: Dtype::Int64, fill: None })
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
