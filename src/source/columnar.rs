//! Tables whose data is typed and in columns already: Parquet, Arrow IPC and batches in memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use colfeed_common::shorten;
use colfeed_tensor::{ScanProjection, TensorType, is_packable, map_dictionaries, pack, row_bytes};
use parking_lot::Mutex;

use super::convert::{Converted, convert, first_changed_by};
use super::files::{FileFormat, InputFile};
use super::ipc::IpcFile;
use super::parquet::ParquetFile;
use super::{
    FILES_AHEAD, FileColumns, Inspection, ScannedMorsel, ScannedRows, SplitPoints, Table, TableOrigin,
    match_columns, prefetch_files,
};
use crate::error::{Error, Location, Result, catch_expected_panic};
use crate::exec::{Job, Jobs, Parts, RunContext, Segment, opened_later};

/// The size that a scan aims at for each batch. A file with many columns needs enough rows in a batch to
/// pay for each column's bookkeeping.
const BATCH_BYTES: usize = 4 << 20;

/// A batch whose size is known, but which may not have been decoded yet. The size lets the serial part of a
/// scan number the rows, while the decoding runs in parallel.
pub(super) struct PendingBatch {
    pub rows: usize,
    pub decode: Job<RecordBatch>,
}

impl PendingBatch {
    pub fn decoded(batch: RecordBatch) -> Self {
        Self { rows: batch.num_rows(), decode: Box::new(|| Ok(batch)) }
    }
}

pub(super) type PendingBatches = Box<dyn Iterator<Item = Result<PendingBatch>> + Send>;

/// The batches of one segment.
struct OpenSegment {
    batches: PendingBatches,
    /// For each column that was asked for, its position in those batches.
    positions: Vec<usize>,
}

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

/// The owned form of [`TableOrigin`].
#[derive(Clone)]
enum ColumnarData {
    Files(Arc<[InputFile]>),
    Memory(String, Vec<RecordBatch>),
}

/// The type chosen for a column that is an integer or a decimal in one file, and another kind of number in
/// another. It is read as a double, unless that would round one of its integers, which could merge two ids.
/// In that case it is read as an int64.
#[derive(Clone, Copy, PartialEq)]
enum MixedNumbers {
    NotLookedAt,
    Doubles,
    Integers,
}

/// Parquet files, Arrow IPC files or batches in memory as a table. Files may differ in the order of their
/// columns, and in their types as far as [`common_type`] allows.
#[derive(Clone)]
pub(super) struct ColumnarTable {
    data: ColumnarData,
    names: Vec<String>,
    types: Vec<DataType>,
    /// The columns with mixed numbers, by index. The widened copies of the table share this.
    mixed: Arc<Mutex<BTreeMap<usize, MixedNumbers>>>,
}

fn names_of(schema: &Schema) -> Vec<String> {
    colfeed_common::distinct_names(
        &schema.fields().iter().map(|field| field.name().as_str()).collect::<Vec<_>>(),
    )
}

fn types_of(schema: &Schema) -> Vec<DataType> {
    // Polars marks a categorical in a list with metadata, which DataFusion's scalar values would lose.
    let unmarked = |field| {
        map_dictionaries(field, |keys, values| {
            DataType::Dictionary(keys.clone().into(), values.clone().into())
        })
    };
    schema.fields().iter().map(|field| TensorType::inside_plan(unmarked(field).data_type())).collect()
}

impl ColumnarTable {
    pub fn in_memory(name: &str, schema: &SchemaRef, batches: &[RecordBatch]) -> Result<Self> {
        let (names, types) = (names_of(schema), types_of(schema));
        let differs =
            |batch: &RecordBatch| names_of(&batch.schema()) != names || types_of(&batch.schema()) != types;
        if let Some(at) = batches.iter().position(differs) {
            return Err(Error::data(format!("batch {at} of table {name} does not have the table's schema")));
        }
        let data = ColumnarData::Memory(name.to_owned(), batches.to_vec());
        Ok(Self { data, names, types, mixed: Arc::default() })
    }

    /// Reads the schema of every file, to find a type for each column that suits them all.
    pub fn open(files: Arc<[InputFile]>) -> Result<Self> {
        let first = &files[0];
        let schema = schema_of(&files, 0)?;
        let (names, mut types) = (names_of(&schema), types_of(&schema));
        let mut mixed = BTreeMap::new();
        for (at, file) in files.iter().enumerate().skip(1) {
            files[at..].iter().take(FILES_AHEAD).for_each(InputFile::prefetch);
            let schema = schema_of(&files, at)?;
            let positions = match_columns(
                FileColumns { file: &first.name, names: &names },
                FileColumns { file: &file.name, names: &names_of(&schema) },
            )?;
            for (column, position) in positions.into_iter().enumerate() {
                let name = &names[column];
                let known = &mut types[column];
                let found = schema.field(position).data_type();
                let is_exact = |own: &DataType| own.is_integer() || own.is_decimal();
                if (is_exact(known) || is_exact(found))
                    && common_type(known, found) == Some(DataType::Float64)
                {
                    mixed.insert(column, MixedNumbers::NotLookedAt);
                }
                *known = common_type(known, found).ok_or_else(|| {
                    Error::data(format!(
                        "column {name} is {found} in {}, but {known} in the files before it",
                        file.name
                    ))
                })?;
            }
        }
        Ok(Self { data: ColumnarData::Files(files), names, types, mixed: Arc::new(Mutex::new(mixed)) })
    }

    /// Whether some file has a whole number in `column` that a double cannot hold.
    fn has_integer_beyond_double(&self, column: usize, run: &RunContext) -> Result<bool> {
        for segment in self.origin().everything() {
            for batch in self.open_segment(&segment, &[column], 32 << 10, run)?.batches {
                crate::exec::cancel::check()?;
                let values = (batch?.decode)()?.column(0).clone();
                if values.data_type().is_floating() {
                    break;
                }
                let is_beyond = match convert(&values, &DataType::Int64)? {
                    Converted::Whole(integers) => first_changed_by(&integers, &DataType::Float64)?.is_some(),
                    // Only a uint64 from 2^63 on does not fit, and the scan will then say so.
                    Converted::Unfit(..) => true,
                };
                if is_beyond {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Starts to read `columns` of one segment, in batches of about `batch_rows` rows. No column may be
    /// named twice.
    fn open_segment(
        &self,
        segment: &Segment,
        columns: &[usize],
        batch_rows: usize,
        run: &RunContext,
    ) -> Result<OpenSegment> {
        let files = match &self.data {
            ColumnarData::Memory(_, batches) => {
                let batches = sliced(batches.clone().into_iter().map(Ok), batch_rows);
                return Ok(OpenSegment { batches, positions: columns.to_vec() });
            }
            ColumnarData::Files(files) => files,
        };
        let file = &files[segment.file];
        // A decoder gives the columns in the file's order, which may not be the table's. This returns the
        // file's columns to decode, sorted, and the position of each of `columns` among them.
        let project = |schema: &Schema| -> Result<(Vec<usize>, Vec<usize>)> {
            let in_file = match_columns(
                FileColumns { file: &files[0].name, names: &self.names },
                FileColumns { file: &file.name, names: &names_of(schema) },
            )?;
            let mut to_decode: Vec<usize> = columns.iter().map(|column| in_file[*column]).collect();
            to_decode.sort_unstable();
            let position = |column: &usize| to_decode.partition_point(|other| *other < in_file[*column]);
            let positions = columns.iter().map(position).collect();
            Ok((to_decode, positions))
        };
        if file.format() == FileFormat::Parquet {
            let parquet = ParquetFile::open(files, segment.file)?;
            let (to_decode, positions) = project(parquet.schema())?;
            let batches = parquet.read(to_decode, segment.range.clone(), batch_rows, run.pool.clone());
            return Ok(OpenSegment { batches, positions });
        }
        let ipc = IpcFile::open(file)?;
        let (to_decode, positions) = project(&ipc.schema)?;
        Ok(OpenSegment { batches: sliced(ipc.batches(to_decode), batch_rows), positions })
    }

    /// Makes one array for each of `projections` from a decoded batch. `position_of[column]` is where the
    /// batch has a column of the table. `file` and `first_line` say where the batch starts, for errors.
    fn assemble(
        &self,
        batch: &RecordBatch,
        file: usize,
        first_line: u64,
        position_of: &[usize],
        projections: &[ScanProjection],
        run: &RunContext,
    ) -> Result<Vec<ArrayRef>> {
        let column = |column: usize| batch.column(position_of[column]);
        let assemble = |projection: &ScanProjection| match projection {
            ScanProjection::Column(at) if self.types[*at] == DataType::Int64 => {
                match convert(column(*at), &DataType::Int64)? {
                    Converted::Whole(integers) => Ok(integers),
                    Converted::Unfit(row, value) => {
                        let file = self.origin().name(file);
                        let message = format!(
                            "{value} does not fit BIGINT, which the column needs for the integers of \
                             another file. Read the files apart, cast the column, and use UNION ALL"
                        );
                        Err(Error::data(message).at(Location::new(
                            file,
                            first_line + row as u64,
                            Some(&self.names[*at]),
                        )))
                    }
                }
            }
            ScanProjection::Column(at) => {
                let exact = CastOptions { safe: false, ..CastOptions::default() };
                Ok(cast_with_options(column(*at), &self.types[*at], &exact)?)
            }
            ScanProjection::Tensor(columns, packing) => {
                let inputs: Vec<_> = columns.iter().map(|at| (column(*at).clone(), 1)).collect();
                let packed = pack(&inputs, batch.num_rows(), packing, &run.pool)?;
                Ok(packed.into_column(&TensorType::flat(packing.dtype, columns.len())))
            }
            ScanProjection::Hashed(..) | ScanProjection::LookedUp(..) => {
                unreachable!("`can_make_ids` is false")
            }
        };
        projections.iter().map(assemble).collect()
    }
}

/// The type in which to read a column that has these two types in two files. `None` if there is none.
fn common_type(one: &DataType, other: &DataType) -> Option<DataType> {
    let both = |test: fn(&DataType) -> bool| test(one) && test(other);
    match (one, other) {
        _ if one.equals_datatype(other) => Some(one.clone()),
        (DataType::Null, known) | (known, DataType::Null) => Some(known.clone()),
        _ if both(DataType::is_integer) => Some(DataType::Int64),
        _ if both(DataType::is_numeric) => Some(DataType::Float64),
        _ if both(DataType::is_string) => Some(DataType::LargeUtf8),
        _ => None,
    }
}

fn schema_of(files: &Arc<[InputFile]>, at: usize) -> Result<SchemaRef> {
    match files[at].format() {
        FileFormat::Parquet => Ok(ParquetFile::open(files, at)?.schema().clone()),
        _ => Ok(IpcFile::open(&files[at])?.schema),
    }
}

/// Cuts batches that are decoded already into slices of at most `rows` rows.
fn sliced(
    batches: impl Iterator<Item = Result<RecordBatch>> + Send + 'static,
    rows: usize,
) -> PendingBatches {
    let slices = move |batch: Result<RecordBatch>| -> PendingBatches {
        let batch = match batch {
            Ok(batch) => batch,
            Err(error) => return Box::new([Err(error)].into_iter()),
        };
        Box::new((0..batch.num_rows()).step_by(rows).map(move |start| {
            let slice = batch.slice(start, rows.min(batch.num_rows() - start));
            Ok(PendingBatch::decoded(slice))
        }))
    };
    Box::new(batches.flat_map(slices))
}

impl Table for ColumnarTable {
    fn format(&self) -> String {
        match &self.data {
            ColumnarData::Files(files) if files[0].format() == FileFormat::Parquet => "parquet",
            ColumnarData::Files(_) => "arrow",
            ColumnarData::Memory(..) => "memory",
        }
        .to_owned()
    }

    fn origin(&self) -> TableOrigin<'_> {
        match &self.data {
            ColumnarData::Files(files) => TableOrigin::Files(files),
            ColumnarData::Memory(name, batches) => TableOrigin::Memory(name, batches),
        }
    }

    fn names(&self) -> &[String] {
        &self.names
    }

    fn data_type(&self, column: usize) -> DataType {
        self.types[column].clone()
    }

    fn can_pack(&self, column: usize) -> bool {
        is_packable(&self.types[column])
    }

    fn look_ahead(&self, columns: &[usize], run: &RunContext) -> Result<bool> {
        let mut has_changed = false;
        for &column in columns {
            if self.mixed.lock().get(&column) == Some(&MixedNumbers::NotLookedAt) {
                let needs_integers = self.has_integer_beyond_double(column, run)?;
                let chosen = if needs_integers { MixedNumbers::Integers } else { MixedNumbers::Doubles };
                self.mixed.lock().insert(column, chosen);
                has_changed |= needs_integers;
            }
        }
        Ok(has_changed)
    }

    fn widened(&self) -> Option<Arc<dyn Table>> {
        let mut table = self.clone();
        for (column, _) in self.mixed.lock().iter().filter(|(_, chosen)| **chosen == MixedNumbers::Integers) {
            table.types[*column] = DataType::Int64;
        }
        Some(Arc::new(table))
    }

    fn split_points(&self, file: usize) -> Result<SplitPoints> {
        Ok(match &self.data {
            ColumnarData::Files(files) if files[file].format() == FileFormat::Parquet => {
                SplitPoints::RowGroups(ParquetFile::open(files, file)?.row_group_sizes().collect())
            }
            _ => SplitPoints::None,
        })
    }

    fn read(
        self: Arc<Self>,
        projections: Vec<ScanProjection>,
        segments: Vec<Segment>,
        run: &RunContext,
    ) -> Parts<ScannedMorsel> {
        let mut columns: Vec<usize> = projections.iter().flat_map(ScanProjection::columns).copied().collect();
        columns.sort_unstable();
        columns.dedup();
        let bytes_per_row: usize = columns.iter().map(|column| row_bytes(&self.types[*column])).sum();
        let mut batch_rows = (BATCH_BYTES / bytes_per_row.max(1)).clamp(16, 32 << 10).min(run.max_batch_rows);
        if batch_rows > run.row_multiple {
            batch_rows -= batch_rows % run.row_multiple;
        }
        let projections: Arc<[ScanProjection]> = projections.into();
        let run = run.clone();
        let files = match &self.data {
            ColumnarData::Files(files) => files.clone(),
            ColumnarData::Memory(..) => Arc::default(),
        };
        let parts = 0..segments.len();
        let open = Arc::new(move |at: usize| -> Result<Jobs<ScannedMorsel>> {
            prefetch_files(&files, &segments[at..]);
            let segment = &segments[at];
            let OpenSegment { batches, positions } =
                self.open_segment(segment, &columns, batch_rows, &run)?;
            let mut position_of = vec![0; self.names.len()];
            for (column, position) in columns.iter().zip(positions) {
                position_of[*column] = position;
            }
            let position_of = Arc::new(position_of);
            let (table, projections, run) = (self.clone(), projections.clone(), run.clone());
            let file = segment.file;
            let mut next_line = segment.first_line;
            Ok(Box::new(batches.map(move |batch| -> Result<Job<ScannedMorsel>> {
                let (table, projections, run) = (table.clone(), projections.clone(), run.clone());
                let position_of = position_of.clone();
                let PendingBatch { rows, decode } = batch?;
                let lines = next_line..next_line + rows as u64;
                next_line = lines.end;
                Ok(Box::new(move || {
                    let arrays =
                        table.assemble(&decode()?, file, lines.start, &position_of, &projections, &run)?;
                    let lines = lines.collect();
                    Ok(vec![ScannedRows { file, arrays, lines, odd_lines: Vec::new(), doubts: Vec::new() }])
                }))
            })))
        });
        Box::new(parts.map(move |at| {
            let open = open.clone();
            opened_later(move || open(at))
        }))
    }

    fn inspect(self: Arc<Self>, run: &RunContext) -> Result<Inspection> {
        Inspection::by_reading(self, run)
    }
}
