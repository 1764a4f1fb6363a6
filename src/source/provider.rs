//! Presents a [`Table`] to DataFusion.
//!
//! DataFusion sees only the columns that the query names. A range of columns that the scan packs into a
//! tensor is a single column to it. Planning then costs the same for 10 columns as for 100,000.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Poll, ready};

use arrow::array::{
    ArrayRef, Int64Array, RecordBatch, RecordBatchOptions, StringArray, StructArray, UInt64Array,
};
use arrow::buffer::ScalarBuffer;
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use async_trait::async_trait;
use colfeed_common::{as_sql, counted, shorten};
use colfeed_csv::{OddLine, OddLineReason};
use colfeed_tensor::{Packed, ScanProjection};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Statistics;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::TableType;
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown};
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExpr};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayFormatType, ExecutionPlan};
use futures::StreamExt;

use super::{Observations, Observed, RowAddress, ScannedMorsel, Table};
use crate::exec::{Parts, RunContext, Segment, WarningKind, in_order, map_jobs};

/// One column of a scan, as DataFusion sees it.
#[derive(Clone)]
pub(crate) enum ScanOutput {
    /// A plain column, or several columns that the table packs into a tensor.
    Cells(ScanProjection),
    /// A *bundle*: many plain columns as one struct, which keeps the plan of a wide `SELECT *` small.
    Bundle(Vec<usize>),
    /// The name of each row's file.
    File,
    /// Each row's line in its file.
    Line,
    /// Each row's [`RowAddress`], for errors that are raised later in the plan.
    RowAddress,
}

/// One use of a table in a query.
#[derive(Clone)]
pub(crate) struct ScanTable {
    /// Identifies the scan within its query. Two uses of one table have different names.
    pub name: String,
    pub table: Arc<dyn Table>,
    pub outputs: Vec<ScanOutput>,
    /// What has been seen in the columns. Every scan of the table shares it.
    pub observations: Arc<Observations>,
    schema: SchemaRef,
    /// All that has to be read, in order, if the filters or the limit above the scan rule out the rest.
    pruned: Option<Arc<[Segment]>>,
}

/// The result of one job of a scan.
pub(crate) struct ScannedBatch {
    /// It has the scan's schema, and may be empty.
    pub batch: RecordBatch,
    pub findings: ScanFindings,
}

/// What a job has noticed beside its rows. Jobs run ahead of need and in any order, so this counts only once
/// it is given to [`ScanTable::record`].
#[derive(Default)]
pub(crate) struct ScanFindings {
    /// Each has the index of its file.
    odd_lines: Vec<(usize, OddLine)>,
    doubts: Vec<String>,
    gaps: Vec<(usize, Observed)>,
}

impl ScanTable {
    /// `outputs` has the name and the content of each column of the scan.
    pub fn new(
        name: String,
        table: Arc<dyn Table>,
        observations: Arc<Observations>,
        outputs: Vec<(String, ScanOutput)>,
    ) -> Self {
        let field = |(name, output): &(String, ScanOutput)| {
            let data_type = match output {
                ScanOutput::Cells(projection) => match projection.packed_type() {
                    Some(tensor) => DataType::Struct(Packed::fields(&tensor)),
                    None if matches!(projection, ScanProjection::Dictionary(_)) => {
                        DataType::Dictionary(Box::new(DataType::Int32), Box::new(DataType::Utf8))
                    }
                    None => table.data_type(projection.columns()[0]),
                },
                ScanOutput::Bundle(columns) => {
                    let field = |at: &usize| Field::new(&table.names()[*at], table.data_type(*at), true);
                    DataType::Struct(columns.iter().map(field).collect())
                }
                ScanOutput::File => DataType::Utf8,
                ScanOutput::Line => DataType::Int64,
                ScanOutput::RowAddress => DataType::UInt64,
            };
            Field::new(name, data_type, true)
        };
        let schema = Arc::new(Schema::new(outputs.iter().map(field).collect::<Vec<_>>()));
        let outputs = outputs.into_iter().map(|(_, output)| output).collect();
        Self { name, table, outputs, observations, schema, pruned: None }
    }

    /// The same scan with more outputs after its own.
    pub fn with_outputs(&self, more: &[(String, ScanOutput)]) -> Self {
        let names = self.schema.fields().iter().map(|field| field.name().clone());
        let outputs = names.zip(self.outputs.iter().cloned()).chain(more.iter().cloned()).collect();
        Self::new(self.name.clone(), self.table.clone(), self.observations.clone(), outputs)
    }

    /// The table's columns that the scan reads in any way.
    pub fn columns(&self) -> Vec<usize> {
        self.projections().iter().flat_map(ScanProjection::columns).copied().collect()
    }

    /// The table's columns that the scan hands on in their own types, and not as part of a tensor.
    pub fn plain_columns(&self) -> Vec<usize> {
        let plain =
            |projection| if let ScanProjection::Column(column) = projection { Some(column) } else { None };
        self.projections().into_iter().filter_map(plain).collect()
    }

    /// The segments that are assigned to this scan, if the run reads only a share of it.
    fn assigned<'r>(&self, run: &'r RunContext) -> Option<&'r [Segment]> {
        run.assignment.iter().find(|(scan, _)| *scan == self.name).map(|(_, own)| &own[..])
    }

    fn segments(&self, run: &RunContext) -> Vec<Segment> {
        match (self.assigned(run), &self.pruned) {
            (None, None) => self.table.origin().everything(),
            (Some(all), None) => all.to_vec(),
            (None, Some(needed)) => needed.to_vec(),
            (Some(assigned), Some(needed)) => {
                let is_needed = |own: &&Segment| {
                    let next = needed.partition_point(|other| {
                        (other.file, other.range.end) <= (own.file, own.range.start)
                    });
                    needed
                        .get(next)
                        .is_some_and(|other| other.file == own.file && other.range.start < own.range.end)
                };
                assigned.iter().filter(is_needed).cloned().collect()
            }
        }
    }

    /// The jobs that read the scan's rows. Give the findings of each to [`Self::record`] in order, and call
    /// [`Self::record_end`] after the last.
    pub fn jobs(&self, run: &RunContext) -> Parts<ScannedBatch> {
        let (scan, projections) = (self.clone(), self.projections());
        let jobs = self.table.clone().read(projections.clone(), self.segments(run), run);
        map_jobs(jobs, move |morsel| Ok(scan.join_files(morsel, &projections)?))
    }

    fn join_files(&self, morsel: ScannedMorsel, projections: &[ScanProjection]) -> Result<ScannedBatch> {
        let mut findings = ScanFindings::default();
        let mut batches = Vec::new();
        for scanned in morsel {
            findings.odd_lines.extend(scanned.odd_lines.into_iter().map(|odd| (scanned.file, odd)));
            findings.doubts.extend(scanned.doubts);
            findings.gaps.extend(Observations::gaps_in(projections, &scanned.arrays));
            batches.push(self.batch(scanned.file, scanned.arrays, scanned.lines.into())?);
        }
        let batch = match <[RecordBatch; 1]>::try_from(batches) {
            Ok([only]) => only,
            Err(batches) => concat_batches(&self.schema, &batches)?,
        };
        Ok(ScannedBatch { batch, findings })
    }

    /// Arranges rows of one file as a batch with the scan's schema.
    fn batch(&self, file: usize, arrays: Vec<ArrayRef>, lines: ScalarBuffer<u64>) -> Result<RecordBatch> {
        let rows = lines.len();
        let mut arrays = arrays.into_iter();
        let column = |(output, field): (&ScanOutput, &FieldRef)| -> ArrayRef {
            match output {
                ScanOutput::Bundle(columns) => {
                    let DataType::Struct(fields) = field.data_type() else {
                        unreachable!("`new` made it a struct")
                    };
                    Arc::new(StructArray::new(
                        fields.clone(),
                        arrays.by_ref().take(columns.len()).collect(),
                        None,
                    ))
                }
                ScanOutput::Cells(_) => arrays.next().expect("one array for each thing wanted"),
                ScanOutput::File => Arc::new(StringArray::new_repeated(self.table.origin().name(file), rows)),
                ScanOutput::Line => Arc::new(Int64Array::new(lines.inner().clone().into(), None)),
                // In the first file, a row's address is its line.
                ScanOutput::RowAddress if file == 0 => Arc::new(UInt64Array::new(lines.clone(), None)),
                ScanOutput::RowAddress => Arc::new(UInt64Array::from_iter_values(
                    lines.iter().map(|line| RowAddress::new(file, *line).0),
                )),
            }
        };
        let columns = self.outputs.iter().zip(self.schema.fields()).map(column).collect();
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(self.schema.clone(), columns, &options)?)
    }

    /// Records that the scan has given all of its rows.
    pub fn record_end(&self, run: &RunContext) {
        if self.assigned(run).is_none() && self.pruned.is_none() {
            self.observations.complete(&self.projections());
        }
    }

    pub fn record(&self, findings: &ScanFindings, run: &RunContext) {
        findings.doubts.iter().for_each(|doubt| run.report.remark(doubt));
        self.observations.add(&findings.gaps);
        for (file, odd) in &findings.odd_lines {
            let file = self.table.origin().name(*file);
            let scan = self.name.clone();
            let at = || format!("{file}, line {}", odd.line);
            match &odd.reason {
                OddLineReason::RepeatedHeader => run.report.count(WarningKind::RepeatedHeaders(scan), 1, at),
                OddLineReason::OnlySeparators => run.report.count(WarningKind::SeparatorRows(scan), 1, at),
                OddLineReason::LooksLikeTotal => run.report.count(WarningKind::TotalRows(scan), 1, at),
                OddLineReason::Blank(lines) => run.report.count(WarningKind::BlankLines(scan), *lines, at),
                OddLineReason::TextAfterQuote => run.report.count(WarningKind::TextAfterQuote(scan), 1, at),
                OddLineReason::SwallowedRows => run.report.count(WarningKind::SwallowedRows(scan), 1, at),
                OddLineReason::LeadingZero(column) => {
                    let table = self.table.origin().name(0).to_owned();
                    run.report.count(WarningKind::LeadingZeros { table, column: column.clone() }, 1, at);
                }
                OddLineReason::SpelledMissing(spelling) => {
                    let table = self.table.origin().name(0).to_owned();
                    run.report.count(
                        WarningKind::SpelledMissing { table, spelling: (*spelling).to_owned() },
                        1,
                        at,
                    );
                }
                OddLineReason::LateKey { key, fix } => {
                    run.report.count(WarningKind::LateKeys(scan), 1, || {
                        let fix = fix.as_ref().map(|fix| format!(". To read it, use read_json(..., {fix})"));
                        format!("{} at {}{}", as_sql(key), at(), fix.unwrap_or_default())
                    })
                }
                OddLineReason::Bad(cause) => {
                    run.metrics.skipped_rows.fetch_add(1, Ordering::Relaxed);
                    run.report.count(WarningKind::BadRows(scan), 1, || format!("{}: {cause}", at()));
                }
            }
        }
    }

    /// What the table is asked to read, in the order of the outputs. A bundle needs one projection for each
    /// of its columns, and the file, the line and the address need none.
    fn projections(&self) -> Vec<ScanProjection> {
        self.projections_of(None)
    }

    /// Like [`Self::projections`], for the outputs at the positions `kept`, or for all.
    pub fn projections_of(&self, kept: Option<&[usize]>) -> Vec<ScanProjection> {
        let of_output = |output: &ScanOutput| match output {
            ScanOutput::Cells(projection) => vec![projection.clone()],
            ScanOutput::Bundle(columns) => columns.iter().copied().map(ScanProjection::Column).collect(),
            ScanOutput::File | ScanOutput::Line | ScanOutput::RowAddress => Vec::new(),
        };
        match kept {
            Some(kept) => kept.iter().map(|at| &self.outputs[*at]).flat_map(of_output).collect(),
            None => self.outputs.iter().flat_map(of_output).collect(),
        }
    }
}

impl fmt::Debug for ScanTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

#[async_trait]
impl TableProvider for ScanTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    /// A filter only helps to choose the segments, so it stays in the plan too.
    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        use TableProviderFilterPushDown::{Inexact, Unsupported};
        Ok(filters
            .iter()
            .map(|filter| if self.can_prune_by(filter) { Inexact } else { Unsupported })
            .collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut scan =
            Self { pruned: self.segments_for(filters, limit, session)?.map(Arc::from), ..self.clone() };
        if let Some(projection) = projection {
            scan.schema = Arc::new(self.schema.project(projection)?);
            scan.outputs = projection.iter().map(|at| self.outputs[*at].clone()).collect();
        }
        Ok(DataSourceExec::from_data_source(scan))
    }
}

/// A scan has one partition, because DataFusion merges several in no fixed order. The parallelism comes
/// from running its jobs on the workers. As a rule a pipeline does that, and `open` is not called.
impl DataSource for ScanTable {
    fn open(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let run = RunContext::of(context.session_config().options())?.clone();
        let scan = self.clone();
        let mut results = in_order(self.jobs(&run), &run, |scanned| scanned.batch.get_array_memory_size());
        let mut has_failed = false;
        let batches = futures::stream::poll_fn(move |context| {
            let Some(scanned) = ready!(results.poll_next_unpin(context)) else {
                if !has_failed {
                    scan.record_end(&run);
                }
                return Poll::Ready(None);
            };
            has_failed |= scanned.is_err();
            let ScannedBatch { batch, findings } = scanned?;
            scan.record(&findings, &run);
            Poll::Ready(Some(Ok(batch)))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches)))
    }

    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let (names, files) = (self.table.names(), self.table.origin());
        let (mut columns, mut fused) = (Vec::new(), Vec::new());
        for projection in &self.projections() {
            let cells = projection.columns();
            let (first, last) = (&names[cells[0]], &names[cells[cells.len() - 1]]);
            let function = match projection {
                ScanProjection::Hashed(..) => "hash_bucket",
                ScanProjection::LookedUp(..) => "vocab",
                ScanProjection::Column(_) | ScanProjection::Dictionary(_) | ScanProjection::Tensor(..) => {
                    "tensor"
                }
            };
            match projection.packed_type() {
                Some(tensor) => fused.push(format!("{function}({first} .. {last}) {tensor}")),
                None => columns.push(first.as_str()),
            }
        }
        let more = if files.count() > 1 { format!(" and {} more", files.count() - 1) } else { String::new() };
        let mut facts = vec![
            format!("file={}{more}", files.name(0)),
            format!("format={}", self.table.format()),
            format!("columns=[{}]", shorten(&columns.join(", "), 200)),
        ];
        if !fused.is_empty() {
            facts.push(format!("fused=[{}]", fused.join(", ")));
        }
        if let Some(segments) = &self.pruned {
            let are_files = segments.iter().all(|segment| segment.range == Segment::EVERYTHING);
            facts.push(format!(
                "reads={}",
                counted(segments.len() as u64, if are_files { "file" } else { "row group" })
            ));
        }
        f.write_str(&facts.join(if format == DisplayFormatType::TreeRender { "\n" } else { ", " }))
    }

    fn output_partitioning(&self) -> Partitioning {
        Partitioning::UnknownPartitioning(1)
    }

    fn eq_properties(&self) -> EquivalenceProperties {
        EquivalenceProperties::new(self.schema.clone())
    }

    fn partition_statistics(&self, _: Option<usize>) -> Result<Arc<Statistics>> {
        Ok(Arc::new(Statistics::new_unknown(&self.schema)))
    }

    fn with_fetch(&self, _: Option<usize>) -> Option<Arc<dyn DataSource>> {
        None
    }

    fn fetch(&self) -> Option<usize> {
        None
    }

    fn try_swapping_with_projection(&self, _: &ProjectionExprs) -> Result<Option<Arc<dyn DataSource>>> {
        Ok(None)
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }
}
