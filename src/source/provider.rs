//! A table as DataFusion sees it: only the columns that the query names, with each packed range as
//! one more. Planning then costs the same for 10 columns as for 100,000.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Poll, ready};

use arrow::array::{
    ArrayRef, Int64Array, RecordBatch, RecordBatchOptions, StringArray, StructArray, UInt64Array,
};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use async_trait::async_trait;
use colfeed_common::shorten;
use colfeed_csv::OddLineReason;
use colfeed_tensor::{Packed, ScanProjection};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Statistics;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::TableType;
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExpr};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayFormatType, ExecutionPlan};
use futures::StreamExt;

use super::{Observations, RowAddress, ScannedRows, Table};
use crate::exec::{RunContext, WarningKind, in_order};

#[derive(Clone)]
pub(crate) enum ScanOutput {
    Cells(ScanProjection),
    /// Many columns as one struct.
    Bundle(Vec<usize>),
    File,
    Line,
    Place,
}

/// One use of a table in a query.
#[derive(Clone)]
pub(crate) struct ScanTable {
    /// Different for each use.
    pub name: String,
    pub table: Arc<dyn Table>,
    pub outputs: Vec<ScanOutput>,
    /// Shared by every scan of the table.
    pub observations: Arc<Observations>,
    schema: SchemaRef,
}

impl ScanTable {
    pub fn new(
        name: String,
        table: Arc<dyn Table>,
        observations: Arc<Observations>,
        outputs: Vec<(String, ScanOutput)>,
    ) -> Self {
        let field = |(name, output): &(String, ScanOutput)| {
            let data_type = match output {
                ScanOutput::Cells(wanted) => match wanted.packed_type() {
                    Some(tensor) => DataType::Struct(Packed::fields(&tensor)),
                    None => table.data_type(wanted.columns()[0]),
                },
                ScanOutput::Bundle(columns) => {
                    let field = |at: &usize| Field::new(&table.names()[*at], table.data_type(*at), true);
                    DataType::Struct(columns.iter().map(field).collect())
                }
                ScanOutput::File => DataType::Utf8,
                ScanOutput::Line => DataType::Int64,
                ScanOutput::Place => DataType::UInt64,
            };
            Field::new(name, data_type, true)
        };
        let schema = Arc::new(Schema::new(outputs.iter().map(field).collect::<Vec<_>>()));
        let outputs = outputs.into_iter().map(|(_, output)| output).collect();
        Self { name, table, outputs, observations, schema }
    }

    /// The table's columns that it reads in any way.
    pub fn columns(&self) -> Vec<usize> {
        self.wanted().iter().flat_map(ScanProjection::columns).copied().collect()
    }

    /// The table's columns that it hands on in their own types, and not as part of a tensor.
    pub fn plain_columns(&self) -> Vec<usize> {
        let plain = |wanted| if let ScanProjection::Column(column) = wanted { Some(column) } else { None };
        self.wanted().into_iter().filter_map(plain).collect()
    }

    fn batch(&self, piece: ScannedRows, file: &str) -> Result<RecordBatch> {
        let rows = piece.lines.len();
        let lines = || piece.lines.iter().copied();
        let mut arrays = piece.arrays.into_iter();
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
                ScanOutput::File => Arc::new(StringArray::from(vec![file; rows])),
                ScanOutput::Line => Arc::new(Int64Array::from_iter_values(lines().map(|line| line as i64))),
                ScanOutput::Place => Arc::new(UInt64Array::from_iter_values(
                    lines().map(|line| RowAddress::new(piece.file, line).0),
                )),
            }
        };
        let columns = self.outputs.iter().zip(self.schema.fields()).map(column).collect();
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(self.schema.clone(), columns, &options)?)
    }

    fn report_odd_lines(&self, piece: &ScannedRows, file: &str, run: &RunContext) {
        for odd in &piece.odd_lines {
            let (scan, at) = (self.name.clone(), || format!("{file}, line {}", odd.line));
            match &odd.reason {
                OddLineReason::RepeatedHeader => run.report.count(WarningKind::RepeatedHeaders(scan), 1, at),
                OddLineReason::OnlySeparators => run.report.count(WarningKind::SeparatorRows(scan), 1, at),
                OddLineReason::LooksLikeTotal => run.report.count(WarningKind::TotalRows(scan), 1, at),
                OddLineReason::Bad(cause) => {
                    run.metrics.skipped_rows.fetch_add(1, Ordering::Relaxed);
                    run.report.count(WarningKind::BadRows(scan), 1, || format!("{}: {cause}", at()));
                }
            }
        }
    }

    fn wanted(&self) -> Vec<ScanProjection> {
        let wanted = |output: &ScanOutput| match output {
            ScanOutput::Cells(wanted) => vec![wanted.clone()],
            ScanOutput::Bundle(columns) => columns.iter().copied().map(ScanProjection::Column).collect(),
            ScanOutput::File | ScanOutput::Line | ScanOutput::Place => Vec::new(),
        };
        self.outputs.iter().flat_map(wanted).collect()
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

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut scan = self.clone();
        if let Some(projection) = projection {
            scan.schema = Arc::new(self.schema.project(projection)?);
            scan.outputs = projection.iter().map(|at| self.outputs[*at].clone()).collect();
        }
        Ok(DataSourceExec::from_data_source(scan))
    }
}

/// One partition, because DataFusion merges several in no fixed order. The parallelism is inside.
impl DataSource for ScanTable {
    fn open(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let run = RunContext::of(context.session_config().options())?.clone();
        let share = run.share.iter().find(|(scan, _)| *scan == self.name);
        let segments = share.map_or_else(|| self.table.origin().everything(), |(_, own)| own.clone());
        let (scan, wanted, reads_everything) = (self.clone(), self.wanted(), share.is_none());
        let jobs = self.table.clone().read(wanted.clone(), segments, &run);
        let (mut pieces, mut has_failed) = (Box::pin(in_order(jobs, &run).fuse()), false);
        let batches = futures::stream::poll_fn(move |context| {
            let Some(piece) = ready!(pieces.poll_next_unpin(context)) else {
                if reads_everything && !has_failed {
                    scan.observations.complete(&wanted);
                }
                return Poll::Ready(None);
            };
            has_failed |= piece.is_err();
            let piece = piece?;
            let file = scan.table.origin().name(piece.file);
            scan.report_odd_lines(&piece, file, &run);
            scan.observations.add(&wanted, &piece.arrays);
            Poll::Ready(Some(scan.batch(piece, file)))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches)))
    }

    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let (names, files) = (self.table.names(), self.table.origin());
        let (mut columns, mut fused) = (Vec::new(), Vec::new());
        for wanted in &self.wanted() {
            let cells = wanted.columns();
            let (first, last) = (&names[cells[0]], &names[cells[cells.len() - 1]]);
            let function = if let ScanProjection::Hashed(..) = wanted { "hash_bucket" } else { "tensor" };
            match wanted.packed_type() {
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
        facts.extend((!fused.is_empty()).then(|| format!("fused=[{}]", fused.join(", "))));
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
