//! Tables whose data is typed and in columns already: Parquet, Delta, Arrow IPC and batches in memory.
//!
//! `schema` finds the columns and types that suit all the files, and `open_types` settles those that only the
//! values can decide. `batches` decodes the files, and `assemble` makes of each batch what the scan has asked for.

mod assemble;
mod batches;
mod fixed_shape;
mod open_types;
mod schema;

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use colfeed_common::shorten;
use colfeed_tensor::{ScanProjection, is_packable};
use rayon::ThreadPool;

use assemble::Assembler;
pub(super) use batches::{BatchColumns, FileColumn, PendingBatch};
use open_types::OpenTypes;
use schema::{MergedSchema, names_of, positions_by_name};
pub(super) use schema::{is_pandas_index, types_of};

use super::delta::DeltaTable;
use super::files::InputFile;
use super::ipc::IpcFile;
use super::parquet::{Footer, Footers};
use super::{Bounds, FILES_AHEAD, Inspection, RowGroup, ScannedMorsel, Table, TableOrigin};
use crate::error::{Error, Result, catch_expected_panic};
use crate::exec::{Job, Jobs, Parts, RunContext, Segment};

/// Runs a decoder on `file`, whose bytes may be damaged, and names the file if it fails or panics.
pub(super) fn decoding<T, E: std::error::Error + Send + Sync + 'static>(
    file: &str,
    decode: impl FnOnce() -> Result<T, E>,
) -> Result<T> {
    let unreadable = |cause: &str| {
        let cause = shorten(cause.lines().next().unwrap_or_default(), 200);
        Error::data(format!("{file}: the file is damaged, or of another format than its name says ({cause})"))
    };
    match catch_expected_panic(decode) {
        Ok(Ok(decoded)) => Ok(decoded),
        // If the cause is an error of our own, such as a failed request, it keeps its message and its kind.
        Ok(Err(cause)) => {
            Err(Error::behind(&cause).unwrap_or_else(|| unreadable(&cause.to_string()).caused_by(cause)))
        }
        Err(panic) => Err(unreadable(&panic)),
    }
}

/// Where the rows are.
#[derive(Clone)]
enum ColumnarData {
    Parquet(Arc<Footers>),
    Ipc(Arc<[InputFile]>),
    Memory(String, Vec<RecordBatch>),
}

/// Parquet files, Arrow IPC files or batches in memory as a table. Files may differ in the order of their
/// columns, and in their types as far as [`MergedSchema`] allows.
#[derive(Clone)]
pub(super) struct ColumnarTable {
    data: ColumnarData,
    /// Set if the files are those of a Delta table, whose log then gives the columns.
    delta: Option<Arc<DeltaTable>>,
    names: Vec<String>,
    types: Vec<DataType>,
    /// For each column whose types in the files have nothing in common, the error that its use gives.
    conflicts: Vec<Option<Error>>,
    /// The widened copies of the table share this.
    open_types: Arc<OpenTypes>,
}

impl ColumnarTable {
    fn new(data: ColumnarData, schema: MergedSchema) -> Self {
        let MergedSchema { names, types, conflicts, questions } = schema;
        Self { data, delta: None, names, types, conflicts, open_types: Arc::new(OpenTypes::new(questions)) }
    }

    pub fn in_memory(name: &str, schema: &SchemaRef, batches: &[RecordBatch]) -> Result<Self> {
        let (names, types) = (names_of(schema), types_of(schema));
        let differs =
            |batch: &RecordBatch| names_of(&batch.schema()) != names || types_of(&batch.schema()) != types;
        if let Some(at) = batches.iter().position(differs) {
            return Err(Error::data(format!("batch {at} of table {name} does not have the table's schema")));
        }
        Ok(Self::new(ColumnarData::Memory(name.to_owned(), batches.to_vec()), MergedSchema::of(schema)))
    }

    /// Reads the schema of every file, to find a type for each column that suits them all.
    pub fn of_ipc(files: Arc<[InputFile]>) -> Result<Self> {
        let mut schema = MergedSchema::of(&IpcFile::open(&files[0])?.schema);
        for (at, file) in files.iter().enumerate().skip(1) {
            files[at..].iter().take(FILES_AHEAD).for_each(InputFile::prefetch);
            schema.add(&files[0].name, &file.name, &IpcFile::open(file)?.schema)?;
        }
        Ok(Self::new(ColumnarData::Ipc(files), schema))
    }

    /// Like [`Self::of_ipc`].
    pub fn of_parquet(files: Arc<[InputFile]>, workers: &ThreadPool) -> Result<Self> {
        let footers = Footers::new(files.clone());
        let mut merged = None;
        footers.for_each(&Vec::from_iter(0..files.len()), workers, |at, footer| {
            let schema = merged.get_or_insert_with(|| MergedSchema::of(footer.schema()));
            let positions = schema.add(&files[0].name, &files[at].name, footer.schema())?;
            schema.note_int96(|column| positions[column].is_some_and(|own| footer.has_int96(own)));
            Ok(())
        })?;
        Ok(Self::new(ColumnarData::Parquet(Arc::new(footers)), merged.expect("a table has a file")))
    }

    /// It reads no footer, because the log has the schema.
    pub fn of_delta(name: &str, delta: DeltaTable) -> Self {
        let data = match delta.files.is_empty() {
            true => ColumnarData::Memory(name.to_owned(), Vec::new()),
            false => ColumnarData::Parquet(Arc::new(Footers::new(delta.files.clone()))),
        };
        let schema = MergedSchema::of(&delta.plain_schema());
        Self { delta: Some(Arc::new(delta)), ..Self::new(data, schema) }
    }

    /// For each column of the table, its position in a file of this `schema`, if it is there.
    fn positions_in(&self, file: usize, schema: &Schema) -> Result<Vec<Option<usize>>> {
        let origin = self.origin();
        match &self.delta {
            Some(delta) if delta.can_match(schema.fields()) => Ok(delta.positions_in(schema.fields())),
            Some(_) => Err(Error::data(format!(
                "{}: the Delta table maps its columns by id, and this file has no field ids",
                origin.name(file)
            ))),
            None => positions_by_name(origin.name(0), &self.names, origin.name(file), &names_of(schema)),
        }
    }

    fn refuse_conflicts(&self, columns: &[usize]) -> Result<()> {
        columns.iter().find_map(|column| self.conflicts[*column].clone()).map_or(Ok(()), Err)
    }

    /// Gives `visit` each of `files`, with its footer and the positions of the table's columns in it. Returns
    /// false if the table has no Parquet files.
    fn for_each_footer(
        &self,
        files: &[usize],
        run: &RunContext,
        mut visit: impl FnMut(usize, &Footer, &[Option<usize>]) -> Result<()>,
    ) -> Result<bool> {
        let ColumnarData::Parquet(footers) = &self.data else {
            return Ok(false);
        };
        let visit = |file, footer: Footer| visit(file, &footer, &self.positions_in(file, footer.schema())?);
        footers.for_each(files, &run.workers, visit).map(|()| true)
    }
}

impl Table for ColumnarTable {
    fn format(&self) -> String {
        match (&self.data, &self.delta) {
            (_, Some(delta)) => return format!("delta, version {}", delta.version),
            (ColumnarData::Parquet(_), _) => "parquet",
            (ColumnarData::Ipc(_), _) => "arrow",
            (ColumnarData::Memory(..), _) => "memory",
        }
        .to_owned()
    }

    fn origin(&self) -> TableOrigin<'_> {
        match &self.data {
            ColumnarData::Parquet(footers) => TableOrigin::Files(&footers.files),
            ColumnarData::Ipc(files) => TableOrigin::Files(files),
            ColumnarData::Memory(name, batches) => TableOrigin::Memory(name, batches),
        }
    }

    fn version(&self) -> Option<u64> {
        self.delta.as_ref().map(|delta| delta.version)
    }

    fn names(&self) -> &[String] {
        &self.names
    }

    fn is_hidden(&self, column: usize) -> bool {
        is_pandas_index(&self.names[column])
    }

    fn data_type(&self, column: usize) -> DataType {
        self.types[column].clone()
    }

    /// A column in conflict is left to the plan, so that `look_ahead` is asked about it.
    fn can_pack(&self, column: usize) -> bool {
        is_packable(&self.types[column]) && self.conflicts[column].is_none()
    }

    fn can_make_ids(&self, column: usize) -> bool {
        let is_text = match &self.types[column] {
            DataType::Dictionary(_, values) => values.is_string(),
            plain => plain.is_string(),
        };
        is_text && self.conflicts[column].is_none()
    }

    fn has_dictionaries(&self, column: usize) -> bool {
        self.has_row_groups() && self.can_make_ids(column)
    }

    fn file_values(&self, column: usize) -> Option<ArrayRef> {
        self.delta.as_ref()?.partition_values[column].clone()
    }

    fn has_row_groups(&self) -> bool {
        matches!(self.data, ColumnarData::Parquet(_))
    }

    fn row_groups(&self, files: &[usize], columns: &[usize], run: &RunContext) -> Result<Vec<RowGroup>> {
        let mut groups = Vec::new();
        self.for_each_footer(files, run, |file, footer, positions| {
            let in_file: Vec<usize> = columns.iter().filter_map(|column| positions[*column]).collect();
            groups.extend(footer.row_groups(file, &in_file, self.origin().files()[file].is_local()));
            Ok(())
        })?;
        if let Some(delta) = &self.delta {
            for group in &mut groups {
                group.has_deleted_rows = !delta.deleted_in(group.file, &group.rows).is_empty();
            }
        }
        Ok(groups)
    }

    fn bounds(&self, files: &[usize], column: usize, run: &RunContext) -> Result<Option<Bounds>> {
        let data_type = &self.types[column];
        if data_type.is_nested() {
            return Ok(None);
        }
        let mut by_file = Vec::new();
        let has_footers = self.for_each_footer(files, run, |_, footer, positions| {
            // Statistics that cannot be decoded only mean that nothing is skipped.
            let own =
                positions[column].and_then(|own| catch_expected_panic(|| footer.bounds(own)).ok()?.ok()?);
            // A fraction in a column of integers is an error, which bounds that were cut to integers could hide.
            let own = own.filter(|own| !(own.min.data_type().is_decimal() && data_type.is_integer()));
            let own = own.and_then(|own| own.cast(data_type));
            by_file.push(own.unwrap_or_else(|| Bounds::unknown(data_type, footer.group_count())));
            Ok(())
        })?;
        Ok(if has_footers { Bounds::concat(&by_file) } else { None })
    }

    fn look_ahead(&self, columns: &[usize], run: &RunContext) -> Result<bool> {
        self.refuse_conflicts(columns)?;
        self.open_types.settle(self, columns, run)
    }

    fn widened(&self) -> Option<Arc<dyn Table>> {
        let mut table = self.clone();
        self.open_types.apply(&mut table.types);
        Some(Arc::new(table))
    }

    fn read(
        self: Arc<Self>,
        projections: Vec<ScanProjection>,
        segments: Vec<Segment>,
        run: &RunContext,
    ) -> Parts<ScannedMorsel> {
        let assembler = Arc::new(Assembler::new(self.clone(), projections, run));
        if let Err(conflict) = self.refuse_conflicts(&assembler.columns) {
            return Box::new([Box::new([Err(conflict)].into_iter()) as Jobs<_>].into_iter());
        }
        let parts = self.batches(assembler.requests(), segments, run);
        Box::new(parts.map(move |batches| -> Jobs<ScannedMorsel> {
            let assembler = assembler.clone();
            Box::new(batches.map(move |batch| -> Result<Job<ScannedMorsel>> {
                let (batch, assembler) = (batch?, assembler.clone());
                Ok(Box::new(move || Ok(vec![assembler.assemble(batch)?])))
            }))
        }))
    }

    fn inspect(self: Arc<Self>, run: &RunContext) -> Result<Inspection> {
        Inspection::by_reading(self, run)
    }
}
