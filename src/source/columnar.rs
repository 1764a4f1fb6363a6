//! Tables that are columns already: Parquet, Arrow IPC and batches in memory.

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
    FILES_AHEAD, Inspection, ScannedRows, SplitPoints, Table, TableOrigin, each_segment, match_columns,
};
use crate::error::{Error, Location, Result, catch_expected_panic};
use crate::exec::{Job, Jobs, RunContext, Segment};

/// The size of the batches handed on. Wide flat files need enough rows to pay for each column's
/// bookkeeping.
const BATCH_BYTES: usize = 4 << 20;

/// For each batch, its number of rows and the work that decodes it.
pub(super) type BatchJobs = Box<dyn Iterator<Item = Result<(usize, Job<RecordBatch>)>> + Send>;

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
        // A failure to get the bytes keeps its own words and kind.
        Ok(Err(cause)) => {
            Err(Error::behind(&cause).unwrap_or_else(|| unreadable(&cause.to_string()).caused_by(cause)))
        }
        Err(panic) => Err(unreadable(&panic)),
    }
}

#[derive(Clone)]
enum ColumnarData {
    Files(Arc<[InputFile]>),
    Memory(String, Vec<RecordBatch>),
}

/// What is known of a column whose files have numbers of different types. It is a double, unless that
/// would round one of its integers and so make two ids one. Then it is an int64.
#[derive(Clone, Copy, PartialEq)]
enum MixedNumbers {
    NotLookedAt,
    Doubles,
    Integers,
}

#[derive(Clone)]
pub(super) struct ColumnarTable {
    store: ColumnarData,
    names: Vec<String>,
    types: Vec<DataType>,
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
        let store = ColumnarData::Memory(name.to_owned(), batches.to_vec());
        Ok(Self { store, names, types, mixed: Arc::default() })
    }

    pub fn open(files: Arc<[InputFile]>) -> Result<Self> {
        let first = &files[0];
        let schema = schema_of(&files, 0)?;
        let (names, mut types) = (names_of(&schema), types_of(&schema));
        let mut mixed = BTreeMap::new();
        for (at, file) in files.iter().enumerate().skip(1) {
            files[at..].iter().take(FILES_AHEAD).for_each(InputFile::expect);
            let schema = schema_of(&files, at)?;
            let positions = match_columns((&first.name, &names), (&file.name, &names_of(&schema)))?;
            for (column, position) in positions.into_iter().enumerate() {
                let (known, name, found) =
                    (&mut types[column], &names[column], schema.field(position).data_type());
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
        Ok(Self { store: ColumnarData::Files(files), names, types, mixed: Arc::new(Mutex::new(mixed)) })
    }

    /// Whether some file has a whole number in `column` that a double cannot hold.
    fn has_long_integer(&self, column: usize, run: &RunContext) -> Result<bool> {
        for segment in self.origin().everything() {
            for batch in self.rows(&segment, &[column], 32 << 10, run)?.0 {
                crate::exec::cancel::check()?;
                let values = batch?.1()?.column(0).clone();
                if values.data_type().is_floating() {
                    break;
                }
                if let Converted::Whole(integers) = convert(&values, &DataType::Int64)?
                    && first_changed_by(&integers, &DataType::Float64)?.is_some()
                {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// The rows of one segment, and where they have each of `columns`.
    fn rows(
        &self,
        segment: &Segment,
        columns: &[usize],
        rows: usize,
        run: &RunContext,
    ) -> Result<(BatchJobs, Vec<usize>)> {
        let files = match &self.store {
            ColumnarData::Memory(_, batches) => {
                return Ok((sliced(batches.clone().into_iter().map(Ok), rows), columns.to_vec()));
            }
            ColumnarData::Files(files) => files,
        };
        let file = &files[segment.file];
        let project = |schema: &Schema| -> Result<(Vec<usize>, Vec<usize>)> {
            let positions = match_columns((&files[0].name, &self.names), (&file.name, &names_of(schema)))?;
            let mut projection: Vec<usize> = columns.iter().map(|column| positions[*column]).collect();
            projection.sort_unstable();
            let rank = |column: &usize| projection.partition_point(|other| *other < positions[*column]);
            Ok((columns.iter().map(rank).collect(), projection))
        };
        if file.format() == FileFormat::Parquet {
            let parquet = ParquetFile::open(files, segment.file)?;
            let (found, projection) = project(parquet.schema())?;
            return Ok((parquet.read(projection, segment.range.clone(), rows, run.pool.clone()), found));
        }
        let ipc = IpcFile::open(file)?;
        let (found, projection) = project(&ipc.schema)?;
        Ok((sliced(ipc.batches(projection), rows), found))
    }

    /// `found` has an entry for each of the table's columns that is read. The batch starts at `start`.
    fn assemble(
        &self,
        batch: &RecordBatch,
        start: (usize, u64),
        found: &[usize],
        wanted: &[ScanProjection],
        run: &RunContext,
    ) -> Result<Vec<ArrayRef>> {
        let column = |column: usize| batch.column(found[column]);
        let assemble = |wanted: &ScanProjection| match wanted {
            ScanProjection::Column(at) if self.types[*at] == DataType::Int64 => {
                match convert(column(*at), &DataType::Int64)? {
                    Converted::Whole(integers) => Ok(integers),
                    Converted::Unfit(row, value) => {
                        let (file, first_line) = (self.origin().name(start.0), start.1);
                        let message = format!(
                            "{value} does not fit BIGINT, which the column needs for the integers of another file. Read \
                         the files apart, cast the column, and use UNION ALL"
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
            ScanProjection::Hashed(..) => unreachable!("`can_hash` is false"),
        };
        wanted.iter().map(assemble).collect()
    }
}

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

/// Batches that are decoded already, in slices of at most `rows`.
fn sliced(batches: impl Iterator<Item = Result<RecordBatch>> + Send + 'static, rows: usize) -> BatchJobs {
    let slices = move |batch: Result<RecordBatch>| -> BatchJobs {
        let batch = match batch {
            Ok(batch) => batch,
            Err(error) => return Box::new([Err(error)].into_iter()),
        };
        Box::new((0..batch.num_rows()).step_by(rows).map(move |start| {
            let slice = batch.slice(start, rows.min(batch.num_rows() - start));
            Ok((slice.num_rows(), Box::new(|| Ok(slice)) as Job<_>))
        }))
    };
    Box::new(batches.flat_map(slices))
}

impl Table for ColumnarTable {
    fn format(&self) -> String {
        match &self.store {
            ColumnarData::Files(files) if files[0].format() == FileFormat::Parquet => "parquet",
            ColumnarData::Files(_) => "arrow",
            ColumnarData::Memory(..) => "memory",
        }
        .to_owned()
    }

    fn origin(&self) -> TableOrigin<'_> {
        match &self.store {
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
                let needs_integers = self.has_long_integer(column, run)?;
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
        Ok(match &self.store {
            ColumnarData::Files(files) if files[file].format() == FileFormat::Parquet => {
                SplitPoints::RowGroups(ParquetFile::open(files, file)?.groups().collect())
            }
            _ => SplitPoints::None,
        })
    }

    fn read(
        self: Arc<Self>,
        wanted: Vec<ScanProjection>,
        segments: Vec<Segment>,
        run: &RunContext,
    ) -> Jobs<ScannedRows> {
        let mut columns: Vec<usize> = wanted.iter().flat_map(ScanProjection::columns).copied().collect();
        columns.sort_unstable();
        columns.dedup();
        let bytes: usize = columns.iter().map(|column| row_bytes(&self.types[*column])).sum();
        let rows = (BATCH_BYTES / bytes.max(1)).clamp(16, 32 << 10).min(run.max_batch_rows);
        let rows = if rows > run.row_multiple { rows - rows % run.row_multiple } else { rows };
        let (wanted, run): (Arc<[ScanProjection]>, _) = (wanted.into(), run.clone());
        let files = match &self.store {
            ColumnarData::Files(files) => files.clone(),
            ColumnarData::Memory(..) => Arc::default(),
        };
        each_segment(files, segments, move |segment| {
            let (batches, positions) = self.rows(segment, &columns, rows, &run)?;
            let mut found = vec![0; self.names.len()];
            columns.iter().zip(positions).for_each(|(column, position)| found[*column] = position);
            let (table, found, wanted, run) = (self.clone(), Arc::new(found), wanted.clone(), run.clone());
            let (file, mut line) = (segment.file, segment.first_line);
            Ok(Box::new(batches.map(move |batch| -> Result<Job<ScannedRows>> {
                let (table, found, wanted, run) = (table.clone(), found.clone(), wanted.clone(), run.clone());
                let (rows, decode) = batch?;
                let lines = line..line + rows as u64;
                line = lines.end;
                Ok(Box::new(move || {
                    let arrays = table.assemble(&decode()?, (file, lines.start), &found, &wanted, &run)?;
                    Ok(ScannedRows { file, arrays, lines: lines.collect(), odd_lines: Vec::new() })
                }))
            })))
        })
    }

    fn inspect(self: Arc<Self>, run: &RunContext) -> Result<Inspection> {
        Inspection::by_reading(self, run)
    }
}
