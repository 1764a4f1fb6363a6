//! Decodes some columns of a table's files, in the types that the files have.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{FieldRef, Schema};
use colfeed_tensor::row_bytes;

use super::open_types::{has_nanoseconds, in_microseconds};
use super::{ColumnarData, ColumnarTable, decoding};
use crate::error::Result;
use crate::exec::{Job, RunContext, Segment};
use crate::source::ipc::IpcFile;
use crate::source::parquet::{ColumnUse, FileRead, Footer, PieceSize, pieces};
use crate::source::prefetch_files;

/// The size that a scan aims at for each batch.
const BATCH_BYTES: usize = 4 << 20;

/// One column of a batch.
pub(in crate::source) struct FileColumn {
    /// How the file describes the column. Text may have been decoded to another type of text.
    pub field: FieldRef,
    pub values: ArrayRef,
}

/// Gives one of the columns that were asked for, by its position among them, or `None` if the file does not have it.
/// It may decode the column anew in each call, so that it is in the CPU's cache for what the caller does next.
pub(in crate::source) type BatchColumns = Box<dyn Fn(usize) -> Result<Option<FileColumn>>>;

/// A batch whose place is known, but which may not have been read yet.
pub(in crate::source) struct PendingBatch {
    pub file: usize,
    /// The numbers of its rows in the file, from 0.
    pub rows: Range<u64>,
    pub load: Job<BatchColumns>,
}

pub(super) type PendingBatches = Box<dyn Iterator<Item = Result<PendingBatch>> + Send>;

/// A column of the table, and what it is decoded for.
pub(super) type ColumnRequest = (usize, ColumnUse);

impl ColumnarTable {
    /// The batches of `segments`, in series that can be advanced side by side. No column may be asked for twice.
    pub(super) fn batches(
        self: &Arc<Self>,
        requests: Vec<ColumnRequest>,
        segments: Vec<Segment>,
        run: &RunContext,
    ) -> Box<dyn Iterator<Item = PendingBatches> + Send> {
        let bytes_per_row =
            requests.iter().map(|(column, _)| row_bytes(&self.types[*column])).sum::<usize>().max(1);
        let mut batch_rows = (BATCH_BYTES / bytes_per_row).clamp(16, 32 << 10).min(run.max_batch_rows);
        if batch_rows > run.row_multiple {
            batch_rows -= batch_rows % run.row_multiple;
        }
        let table = self.clone();
        if let ColumnarData::Parquet(footers) = &self.data {
            let size = PieceSize { batch_rows, bytes_per_row, columns: requests.len() };
            let open_file = move |file, footer| table.parquet_read(file, footer, &requests);
            let pieces: PendingBatches = Box::new(pieces(footers.clone(), segments, size, run, open_file));
            return Box::new([pieces].into_iter());
        }
        let columns: Arc<[usize]> = requests.into_iter().map(|(column, _)| column).collect();
        let segments: Arc<[Segment]> = segments.into();
        Box::new((0..segments.len()).map(move |at| -> PendingBatches {
            let (table, columns, segments) = (table.clone(), columns.clone(), segments.clone());
            let opened =
                std::iter::once_with(move || table.decoded_batches(&columns, &segments[at..], batch_rows));
            Box::new(
                opened.flat_map(|batches| batches.unwrap_or_else(|error| Box::new([Err(error)].into_iter()))),
            )
        }))
    }

    fn parquet_read(&self, file: usize, mut footer: Footer, requests: &[ColumnRequest]) -> Result<FileRead> {
        let positions = self.positions_in(file, footer.schema())?;
        // INT96 is decoded as nanoseconds by default, in which a distant date would wrap around.
        let is_coarser = |(column, _): &&ColumnRequest| !has_nanoseconds(&self.types[*column]);
        let in_file = requests.iter().filter(is_coarser).filter_map(|(column, _)| positions[*column]);
        let int96: Vec<usize> = in_file.filter(|own| footer.has_int96(*own)).collect();
        if !int96.is_empty() {
            let mut fields = footer.schema().fields().to_vec();
            int96.into_iter().for_each(|own| fields[own] = in_microseconds(&fields[own]));
            footer = decoding(self.origin_name(file), || footer.decoded_as(Schema::new(fields)))?;
        }
        let columns =
            requests.iter().map(|(column, usage)| Some((positions[*column]?, usage.clone()))).collect();
        Ok(FileRead { footer, columns })
    }

    pub(super) fn origin_name(&self, file: usize) -> &str {
        crate::source::Table::origin(self).name(file)
    }

    /// The batches of the first of `upcoming`, for a format that is decoded in order.
    fn decoded_batches(
        &self,
        columns: &[usize],
        upcoming: &[Segment],
        batch_rows: usize,
    ) -> Result<PendingBatches> {
        let file = upcoming[0].file;
        let files = match &self.data {
            ColumnarData::Ipc(files) => files,
            ColumnarData::Memory(_, batches) => {
                let positions = columns.iter().copied().map(Some).collect();
                return Ok(sliced(batches.clone().into_iter().map(Ok), file, positions, batch_rows));
            }
            ColumnarData::Parquet(_) => unreachable!("Parquet is read in pieces"),
        };
        prefetch_files(files, upcoming);
        let ipc = IpcFile::open(&files[file])?;
        let in_file = self.positions_in(file, &ipc.schema)?;
        // The decoder gives the columns in the file's order, which may not be the table's.
        let mut to_decode: Vec<usize> = columns.iter().filter_map(|column| in_file[*column]).collect();
        to_decode.sort_unstable();
        let positions =
            columns.iter().map(|column| to_decode.binary_search(&in_file[*column]?).ok()).collect();
        Ok(sliced(ipc.batches(to_decode), file, positions, batch_rows))
    }
}

/// Cuts batches that are decoded already into slices of at most `batch_rows` rows. `positions` says where the
/// batches have the columns that were asked for.
fn sliced(
    batches: impl Iterator<Item = Result<RecordBatch>> + Send + 'static,
    file: usize,
    positions: Arc<[Option<usize>]>,
    batch_rows: usize,
) -> PendingBatches {
    let mut next_row = 0;
    let slices = move |batch: Result<RecordBatch>| -> PendingBatches {
        let batch = match batch {
            Ok(batch) => batch,
            Err(error) => return Box::new([Err(error)].into_iter()),
        };
        let (first_row, positions) = (next_row, positions.clone());
        next_row += batch.num_rows() as u64;
        Box::new((0..batch.num_rows()).step_by(batch_rows).map(move |start| {
            let count = batch_rows.min(batch.num_rows() - start);
            let (slice, positions) = (batch.slice(start, count), positions.clone());
            let column = move |at: usize| {
                let of_slice = |own: usize| FileColumn {
                    field: slice.schema_ref().fields()[own].clone(),
                    values: slice.column(own).clone(),
                };
                Ok(positions[at].map(of_slice))
            };
            let rows = first_row + start as u64..first_row + (start + count) as u64;
            Ok(PendingBatch { file, rows, load: Box::new(|| Ok(Box::new(column) as BatchColumns)) })
        }))
    };
    Box::new(batches.flat_map(slices))
}
