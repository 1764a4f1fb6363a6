//! Tables that are columns already: Parquet, Arrow IPC and batches in memory.

use std::io::{Read, Seek};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::ipc::reader::{FileReader, StreamReader};

use super::files::{Format, InputFile};
use super::parquet::ParquetFile;
use super::{FILES_AHEAD, Inspection, Origin, Piece, Seams, Table, each_segment, match_columns};
use crate::csv::Wanted;
use crate::error::{Error, Result};
use crate::run::{Job, Jobs, Run, Segment};
use crate::tensor::{TensorType, is_packable, pack, row_bytes};

/// The size of the batches handed on. Wide flat files need enough rows to pay for each column's
/// bookkeeping.
const BATCH_BYTES: usize = 4 << 20;

type Batches = Box<dyn Iterator<Item = Result<RecordBatch, ArrowError>> + Send>;

/// For each batch, its number of rows and the work that decodes it.
pub(super) type Rows = Box<dyn Iterator<Item = Result<(usize, Job<RecordBatch>)>> + Send>;

/// A failure to get the bytes keeps its own words and kind.
pub(super) fn unreadable(file: &str, cause: impl std::error::Error + 'static) -> Error {
    Error::behind(&cause).unwrap_or_else(|| Error::data(format!("{file}: {cause}")))
}

enum Store {
    Files(Arc<[InputFile]>),
    Memory(String, Vec<RecordBatch>),
}

pub(super) struct ColumnarTable {
    store: Store,
    names: Vec<String>,
    types: Vec<DataType>,
}

fn names_of(schema: &Schema) -> Vec<String> {
    crate::names::distinct_names(
        &schema.fields().iter().map(|field| field.name().as_str()).collect::<Vec<_>>(),
    )
}

fn types_of(schema: &Schema) -> Vec<DataType> {
    schema.fields().iter().map(|field| TensorType::inside_plan(field.data_type())).collect()
}

impl ColumnarTable {
    pub fn in_memory(name: &str, schema: &SchemaRef, batches: &[RecordBatch]) -> Result<Self> {
        let (names, types) = (names_of(schema), types_of(schema));
        let differs =
            |batch: &RecordBatch| names_of(&batch.schema()) != names || types_of(&batch.schema()) != types;
        if let Some(at) = batches.iter().position(differs) {
            return Err(Error::data(format!("batch {at} of table {name} does not have the table's schema")));
        }
        let store = Store::Memory(name.to_owned(), batches.to_vec());
        Ok(Self { store, names, types })
    }

    pub fn open(files: Arc<[InputFile]>) -> Result<Self> {
        let first = &files[0];
        let schema = schema_of(&files, 0)?;
        let (names, mut types) = (names_of(&schema), types_of(&schema));
        for (at, file) in files.iter().enumerate().skip(1) {
            files[at..].iter().take(FILES_AHEAD).for_each(InputFile::expect);
            let schema = schema_of(&files, at)?;
            let positions = match_columns((&first.name, &names), (&file.name, &names_of(&schema)))?;
            for ((known, name), position) in types.iter_mut().zip(&names).zip(positions) {
                let found = schema.field(position).data_type();
                *known = common_type(known, found).ok_or_else(|| {
                    Error::data(format!(
                        "column {name} is {found} in {}, but {known} in the files before it",
                        file.name
                    ))
                })?;
            }
        }
        Ok(Self { store: Store::Files(files), names, types })
    }

    /// The rows of one segment, and where they have each of `columns`.
    fn rows(
        &self,
        segment: &Segment,
        columns: &[usize],
        rows: usize,
        run: &Run,
    ) -> Result<(Rows, Vec<usize>)> {
        let files = match &self.store {
            Store::Memory(name, batches) => {
                return Ok((
                    sliced(name, Box::new(batches.clone().into_iter().map(Ok)), rows),
                    columns.to_vec(),
                ));
            }
            Store::Files(files) => files,
        };
        let file = &files[segment.file];
        let project = |schema: &Schema| -> Result<(Vec<usize>, Vec<usize>)> {
            let positions = match_columns((&files[0].name, &self.names), (&file.name, &names_of(schema)))?;
            let mut projection: Vec<usize> = columns.iter().map(|column| positions[*column]).collect();
            projection.sort_unstable();
            let rank = |column: &usize| projection.partition_point(|other| *other < positions[*column]);
            Ok((columns.iter().map(rank).collect(), projection))
        };
        if file.format() == Format::Parquet {
            let parquet = ParquetFile::open(files, segment.file)?;
            let (found, projection) = project(parquet.schema())?;
            return Ok((parquet.read(projection, segment.range.clone(), rows, run.pool.clone()), found));
        }
        let (schema, batches) = read_ipc(file)?;
        let (found, projection) = project(&schema)?;
        Ok((sliced(&file.name, Box::new(batches.map(move |batch| batch?.project(&projection))), rows), found))
    }

    /// `found` has an entry for each of the table's columns that is read.
    fn assemble(
        &self,
        batch: &RecordBatch,
        found: &[usize],
        wanted: &[Wanted],
        run: &Run,
    ) -> Result<Vec<ArrayRef>> {
        let column = |column: usize| batch.column(found[column]);
        let assemble = |wanted: &Wanted| match wanted {
            Wanted::Column(at) => {
                let exact = CastOptions { safe: false, ..CastOptions::default() };
                Ok(cast_with_options(column(*at), &self.types[*at], &exact)?)
            }
            Wanted::Tensor(columns, packing) => {
                let inputs: Vec<_> = columns.iter().map(|at| (column(*at).clone(), 1)).collect();
                let packed = pack(&inputs, batch.num_rows(), packing, &run.pool)?;
                Ok(packed.into_column(&TensorType::flat(packing.dtype, columns.len())))
            }
            Wanted::Hashed(..) => unreachable!("`can_hash` is false"),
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
        Format::Parquet => Ok(ParquetFile::open(files, at)?.schema().clone()),
        _ => Ok(read_ipc(&files[at])?.0),
    }
}

fn read_ipc(input: &InputFile) -> Result<(SchemaRef, Batches)> {
    let mut file = input.open()?;
    let open = || -> Result<(SchemaRef, Batches), ArrowError> {
        let mut magic = [0; 6];
        file.read_exact(&mut magic)?;
        file.rewind()?;
        Ok(if &magic == b"ARROW1" {
            let reader = FileReader::try_new_buffered(file, None)?;
            (reader.schema(), Box::new(reader))
        } else {
            let reader = StreamReader::try_new_buffered(file, None)?;
            (reader.schema(), Box::new(reader))
        })
    };
    open().map_err(|cause| unreadable(&input.name, cause))
}

/// Batches that are decoded already, in slices of at most `rows`.
fn sliced(name: &str, batches: Batches, rows: usize) -> Rows {
    let name = name.to_owned();
    Box::new(batches.flat_map(move |batch| {
        match batch {
            Ok(batch) => (0..batch.num_rows())
                .step_by(rows)
                .map(|start| batch.slice(start, rows.min(batch.num_rows() - start)))
                .map(|slice| Ok((slice.num_rows(), Box::new(|| Ok(slice)) as Job<_>)))
                .collect(),
            Err(cause) => vec![Err(unreadable(&name, cause))],
        }
    }))
}

impl Table for ColumnarTable {
    fn format(&self) -> String {
        match &self.store {
            Store::Files(files) if files[0].format() == Format::Parquet => "parquet",
            Store::Files(_) => "arrow",
            Store::Memory(..) => "memory",
        }
        .to_owned()
    }

    fn origin(&self) -> Origin<'_> {
        match &self.store {
            Store::Files(files) => Origin::Files(files),
            Store::Memory(name, batches) => Origin::Memory(name, batches),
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

    fn seams(&self, file: usize) -> Result<Seams> {
        Ok(match &self.store {
            Store::Files(files) if files[file].format() == Format::Parquet => {
                Seams::RowGroups(ParquetFile::open(files, file)?.groups().collect())
            }
            _ => Seams::None,
        })
    }

    fn read(self: Arc<Self>, wanted: Vec<Wanted>, segments: Vec<Segment>, run: &Run) -> Jobs<Piece> {
        let mut columns: Vec<usize> = wanted.iter().flat_map(Wanted::columns).copied().collect();
        columns.sort_unstable();
        columns.dedup();
        let bytes: usize = columns.iter().map(|column| row_bytes(&self.types[*column])).sum();
        let rows = (BATCH_BYTES / bytes.max(1)).clamp(16, 32 << 10);
        let rows = if rows > run.row_multiple { rows - rows % run.row_multiple } else { rows };
        let (wanted, run): (Arc<[Wanted]>, _) = (wanted.into(), run.clone());
        let files = match &self.store {
            Store::Files(files) => files.clone(),
            Store::Memory(..) => Arc::default(),
        };
        each_segment(files, segments, move |segment| {
            let (batches, positions) = self.rows(segment, &columns, rows, &run)?;
            let mut found = vec![0; self.names.len()];
            columns.iter().zip(positions).for_each(|(column, position)| found[*column] = position);
            let (table, found, wanted, run) = (self.clone(), Arc::new(found), wanted.clone(), run.clone());
            let (file, mut line) = (segment.file, segment.first_line);
            Ok(Box::new(batches.map(move |batch| -> Result<Job<Piece>> {
                let (table, found, wanted, run) = (table.clone(), found.clone(), wanted.clone(), run.clone());
                let (rows, decode) = batch?;
                let lines = line..line + rows as u64;
                line = lines.end;
                Ok(Box::new(move || {
                    let arrays = table.assemble(&decode()?, &found, &wanted, &run)?;
                    Ok(Piece { file, arrays, lines: lines.collect(), odd_lines: Vec::new() })
                }))
            })))
        })
    }

    fn inspect(self: Arc<Self>, run: &Run) -> Result<Inspection> {
        Inspection::by_reading(self, run)
    }
}
