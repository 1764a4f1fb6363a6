//! Tables that are columns already: Parquet, Arrow IPC and batches in memory.

use std::io::{Read, Seek};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::ipc::reader::{FileReader, StreamReader};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::files::{Format, InputFile};
use super::{Inspection, Origin, Piece, Table, each_file, match_columns};
use crate::csv::Wanted;
use crate::error::{Error, Result};
use crate::run::{Job, Jobs, Run};
use crate::tensor::{TensorType, is_packable, pack, row_bytes};

/// The size of the batches handed on. Wide flat files need enough rows to pay for each column's
/// bookkeeping.
const BATCH_BYTES: usize = 4 << 20;

type Batches = Box<dyn Iterator<Item = Result<RecordBatch, ArrowError>> + Send>;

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
        let schema = read_file(first, &[], 1)?.0;
        let (names, mut types) = (names_of(&schema), types_of(&schema));
        for file in &files[1..] {
            let schema = read_file(file, &[], 1)?.0;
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

    /// Batches of one file, and where they have each of `columns`.
    fn batches(&self, at: usize, columns: &[usize], rows: usize) -> Result<(Batches, Vec<usize>)> {
        match &self.store {
            Store::Memory(_, batches) => {
                Ok((Box::new(batches.clone().into_iter().map(Ok)), columns.to_vec()))
            }
            Store::Files(files) => {
                let file = &files[at];
                let names = names_of(&read_file(file, &[], 1)?.0);
                let positions = match_columns((&files[0].name, &self.names), (&file.name, &names))?;
                let mut projection: Vec<usize> = columns.iter().map(|column| positions[*column]).collect();
                projection.sort_unstable();
                let rank = |column: &usize| projection.partition_point(|other| *other < positions[*column]);
                Ok((read_file(file, &projection, rows)?.1, columns.iter().map(rank).collect()))
            }
        }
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

/// The file's whole schema, and batches of the columns in `projection`, which is sorted.
fn read_file(input: &InputFile, projection: &[usize], rows: usize) -> Result<(SchemaRef, Batches)> {
    let mut file = input.open()?;
    let open = || -> Result<(SchemaRef, Batches), ArrowError> {
        if input.format() == Format::Parquet {
            let builder = ParquetRecordBatchReaderBuilder::try_new(file)?;
            let mask = ProjectionMask::roots(builder.parquet_schema(), projection.iter().copied());
            let schema = builder.schema().clone();
            return Ok((schema, Box::new(builder.with_projection(mask).with_batch_size(rows).build()?)));
        }
        let mut magic = [0; 6];
        file.read_exact(&mut magic)?;
        file.rewind()?;
        let (schema, batches): (_, Batches) = if &magic == b"ARROW1" {
            let reader = FileReader::try_new_buffered(file, None)?;
            (reader.schema(), Box::new(reader))
        } else {
            let reader = StreamReader::try_new_buffered(file, None)?;
            (reader.schema(), Box::new(reader))
        };
        let projection = projection.to_vec();
        Ok((schema, Box::new(batches.map(move |batch| batch?.project(&projection)))))
    };
    open().map_err(|cause| Error::data(format!("{}: {cause}", input.name)))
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

    fn read(self: Arc<Self>, wanted: Vec<Wanted>, run: &Run) -> Jobs<Piece> {
        let mut columns: Vec<usize> = wanted.iter().flat_map(Wanted::columns).copied().collect();
        columns.sort_unstable();
        columns.dedup();
        let bytes: usize = columns.iter().map(|column| row_bytes(&self.types[*column])).sum();
        let rows = (BATCH_BYTES / bytes.max(1)).clamp(16, 32 << 10);
        let rows = if rows > run.row_multiple { rows - rows % run.row_multiple } else { rows };
        let (wanted, run): (Arc<[Wanted]>, _) = (wanted.into(), run.clone());
        each_file(self.origin().count(), move |file| {
            let (batches, positions) = self.batches(file, &columns, rows)?;
            let mut found = vec![0; self.names.len()];
            columns.iter().zip(positions).for_each(|(column, position)| found[*column] = position);
            let (table, found, wanted, run) = (self.clone(), Arc::new(found), wanted.clone(), run.clone());
            let mut line = 1;
            let mut job = move |batch: RecordBatch| -> Job<Piece> {
                let (table, found, wanted, run) = (table.clone(), found.clone(), wanted.clone(), run.clone());
                let lines = (line..).take(batch.num_rows()).collect();
                line += batch.num_rows() as u64;
                Box::new(move || {
                    let arrays = table.assemble(&batch, &found, &wanted, &run)?;
                    Ok(Piece { file, arrays, lines, odd_lines: Vec::new() })
                })
            };
            let table = self.clone();
            Ok(Box::new(batches.flat_map(move |batch| {
                match table.checked(file, batch) {
                    Ok(batch) => (0..batch.num_rows())
                        .step_by(rows)
                        .map(|start| Ok(job(batch.slice(start, rows.min(batch.num_rows() - start)))))
                        .collect(),
                    Err(error) => vec![Err(error)],
                }
            })))
        })
    }

    fn inspect(self: Arc<Self>, run: &Run) -> Result<Inspection> {
        Inspection::by_reading(self, run)
    }
}

impl ColumnarTable {
    /// Names the file in a reader's error, and makes sure that the file has not changed.
    fn checked(&self, file: usize, batch: Result<RecordBatch, ArrowError>) -> Result<RecordBatch> {
        if let Store::Files(files) = &self.store {
            files[file].open()?;
        }
        batch.map_err(|cause| Error::data(format!("{}: {cause}", self.origin().name(file))))
    }
}
