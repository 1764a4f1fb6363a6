//! Takes one morsel through the stages of a pipeline.
//!
//! A stage can make far more than it is given: a join may match each row many times, and `one_hot` turns a
//! number into thousands. So rows go through in *pieces* of one batch each, and a job does only a bounded
//! amount of work. It leaves any pieces that remain as new jobs, at their place in its result.

use std::cell::OnceCell;
use std::sync::Arc;

use arrow::array::{Array, BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::{FilterBuilder, prep_null_mask_filter};
use arrow::datatypes::SchemaRef;
use colfeed_tensor::{OutputPool, bytes_per_row, filter_rows};
use datafusion::common::JoinType;
use datafusion::common::cast::as_boolean_array;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::projection::ProjectionExprs;

use super::as_of::AsOfTable;
use super::join_table::JoinTable;
use super::probe::{leftover_pieces, probe};
use crate::error::{Error, Result};
use crate::exec::{
    Job, Jobs, RunContext, WarningCount, WarningCounts, WarningKind, batch_of, evaluate, slices,
};
use crate::source::{ScanFindings, ScannedBatch};

/// About how many bytes of rows one job works on.
const JOB_BYTES: usize = 16 << 20;
/// The least that a piece counts for, so that a job ends even if its pieces have no rows.
const MIN_PIECE_BYTES: usize = 64 << 10;

pub(super) enum Stage {
    Project(ProjectionExprs, SchemaRef),
    /// The predicate, and the columns to keep if those are not all.
    Filter(Arc<dyn PhysicalExpr>, Option<Vec<usize>>),
    Probe(Arc<JoinTable>),
    AsOfJoin(Box<AsOfTable>),
}

/// One thing that a job has given, which the query thread acts on when it gets there.
pub(super) enum Output {
    Batch(RecordBatch),
    Findings(ScanFindings),
    Warnings(Vec<(WarningKind, WarningCount)>),
    /// The jobs whose results belong here.
    Deferred(Jobs<Morsel>),
    Failed(Error),
}

/// The result of one job.
#[derive(Default)]
pub(super) struct Morsel {
    pub outputs: Vec<Output>,
    /// About how much memory the outputs hold.
    pub bytes: usize,
    /// About how many bytes of rows the job has worked on.
    work: usize,
}

pub(super) struct Pipeline {
    /// From the source up.
    stages: Vec<Stage>,
    /// The most rows in a piece.
    batch_rows: usize,
    widest_row_bytes: usize,
    pub run: RunContext,
}

impl Pipeline {
    /// Whether one of its joins can find several matches for a row.
    pub fn may_repeat_rows(&self) -> bool {
        let adds_columns =
            |table: &JoinTable| matches!(table.plan.join_type, JoinType::Inner | JoinType::Right);
        self.stages.iter().any(
            |stage| matches!(stage, Stage::Probe(table) if adds_columns(table) && !table.has_unique_keys()),
        )
    }

    pub fn new(source: &SchemaRef, stages: Vec<Stage>, batch_rows: usize, run: RunContext) -> Self {
        let schemas = stages.iter().filter_map(|stage| match stage {
            Stage::Project(_, schema) => Some(schema),
            Stage::Probe(table) => Some(&table.plan.schema),
            Stage::AsOfJoin(table) => Some(&table.schema),
            Stage::Filter(..) => None,
        });
        let widest = schemas.chain([source]).map(|schema| bytes_per_row(schema.fields())).max();
        Self { widest_row_bytes: widest.unwrap_or(0), stages, batch_rows, run }
    }

    pub fn stage_count(&self) -> usize {
        self.stages.len()
    }

    pub fn run_scanned(self: &Arc<Self>, ScannedBatch { batch, findings }: ScannedBatch) -> Morsel {
        let mut morsel = self.run_batch(batch);
        morsel.outputs.insert(0, Output::Findings(findings));
        morsel
    }

    pub fn run_batch(self: &Arc<Self>, batch: RecordBatch) -> Morsel {
        let pieces =
            slices(batch, self.batch_rows).map(|piece| Ok(Box::new(|| Ok(piece)) as Job<RecordBatch>));
        self.as_job(|morsel| self.run_pieces(Box::new(pieces), 0, morsel))
    }

    /// The jobs for the rows that the stage at `index` gives once all of its input has gone through, as a
    /// join does with the rows in memory that nothing has matched.
    pub fn leftovers(self: &Arc<Self>, index: usize) -> Option<Jobs<Morsel>> {
        let Stage::Probe(table) = &self.stages[index] else {
            return None;
        };
        Some(self.deferred(leftover_pieces(table, self.batch_rows, &self.run.pool)?, index + 1))
    }

    /// An error becomes the last output, so that the rows before it are still delivered.
    fn as_job(&self, work: impl FnOnce(&mut Morsel) -> Result<()>) -> Morsel {
        let mut morsel = Morsel::default();
        if let Err(error) = self.run.metrics.query.time(|| work(&mut morsel)) {
            morsel.outputs.push(Output::Failed(error));
        }
        morsel
    }

    /// Takes each of `pieces` through the stages from `first_stage` on, or defers it.
    fn run_pieces(
        self: &Arc<Self>,
        mut pieces: Jobs<RecordBatch>,
        first_stage: usize,
        morsel: &mut Morsel,
    ) -> Result<()> {
        while let Some(piece) = pieces.next() {
            self.run_piece(piece?()?, first_stage, morsel)?;
            if morsel.work >= JOB_BYTES && pieces.size_hint().1 != Some(0) {
                morsel.outputs.push(Output::Deferred(self.deferred(pieces, first_stage)));
                morsel.bytes += JOB_BYTES;
                break;
            }
        }
        Ok(())
    }

    fn deferred(self: &Arc<Self>, pieces: Jobs<RecordBatch>, first_stage: usize) -> Jobs<Morsel> {
        let pipeline = self.clone();
        Box::new(pieces.map(move |piece| {
            let (piece, pipeline) = (piece?, pipeline.clone());
            let job = move || Ok(pipeline.as_job(|morsel| pipeline.run_piece(piece()?, first_stage, morsel)));
            Ok(Box::new(job) as Job<Morsel>)
        }))
    }

    fn run_piece(
        self: &Arc<Self>,
        mut batch: RecordBatch,
        first_stage: usize,
        morsel: &mut Morsel,
    ) -> Result<()> {
        morsel.work += (batch.num_rows() * self.widest_row_bytes).max(MIN_PIECE_BYTES);
        for (index, stage) in self.stages.iter().enumerate().skip(first_stage) {
            if batch.num_rows() == 0 {
                return Ok(());
            }
            batch = match stage {
                Stage::Project(columns, schema) => morsel.noting(|| project(&batch, columns, schema))?,
                Stage::Filter(predicate, columns) => {
                    morsel.noting(|| filter(&batch, &**predicate, columns.as_deref(), &self.run.pool))?
                }
                Stage::AsOfJoin(table) => morsel.noting(|| table.probe(&batch, &self.run.pool))?,
                Stage::Probe(table) => {
                    let pieces = morsel.noting(|| probe(table, batch, self.batch_rows, &self.run.pool))?;
                    return self.run_pieces(pieces, index + 1, morsel);
                }
            };
        }
        if batch.num_rows() > 0 {
            morsel.bytes += batch.get_array_memory_size();
            morsel.outputs.push(Output::Batch(batch));
        }
        Ok(())
    }
}

impl Morsel {
    /// Runs `work`, and adds its warnings to the outputs.
    fn noting<T>(&mut self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (result, warnings) = WarningCounts::held_back(work);
        if !warnings.is_empty() {
            self.outputs.push(Output::Warnings(warnings));
        }
        result
    }
}

/// The rows of `batch` for which `predicate` is true, as a mask with no nulls.
pub(super) fn rows_where(predicate: &dyn PhysicalExpr, batch: &RecordBatch) -> Result<BooleanArray> {
    let truth = evaluate(predicate, batch)?;
    let truth = as_boolean_array(&truth)?;
    Ok(if truth.null_count() > 0 { prep_null_mask_filter(truth) } else { truth.clone() })
}

fn project(batch: &RecordBatch, columns: &ProjectionExprs, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = columns.iter().map(|column| evaluate(&*column.expr, batch)).collect::<Result<_>>()?;
    batch_of(schema, columns, batch.num_rows())
}

fn filter(
    batch: &RecordBatch,
    predicate: &dyn PhysicalExpr,
    columns: Option<&[usize]>,
    pool: &OutputPool,
) -> Result<RecordBatch> {
    let mask = rows_where(predicate, batch)?;
    let batch = columns.map_or_else(|| Ok(batch.clone()), |columns| batch.project(columns))?;
    let predicate = FilterBuilder::new(&mask).optimize().build();
    if predicate.count() == batch.num_rows() {
        return Ok(batch);
    }
    let indices = OnceCell::new();
    let kept = || indices.get_or_init(|| UInt32Array::from_iter_values(mask.values().set_indices_u32()));
    let columns = batch.columns().iter().map(|column| filter_rows(column, &predicate, kept, pool));
    batch_of(batch.schema_ref(), columns.collect::<Result<_, _>>()?, predicate.count())
}
