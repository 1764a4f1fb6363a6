//! Writes one Parquet file. Its row groups are encoded in parallel, and appended in order.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{
    ArrowColumnChunk, ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves,
};
use parquet::errors::ParquetError;
use parquet::file::writer::SerializedFileWriter;
use rayon::ThreadPool;

use super::layout::ParquetLayout;
use super::output::{Sink, StagedFile};
use crate::error::{Error, Result};
use crate::exec::BackgroundTask;

/// The size of a narrow table's row groups, before encoding. Small groups keep every core busy in little
/// memory, both in writing and in reading.
const MIN_GROUP_BYTES: usize = 8 << 20;
/// A row group's bytes for each column. Each column of each group has an entry in the footer, so a wide table
/// gets larger groups.
const COLUMN_BYTES: usize = 16 << 10;
const MAX_GROUP_BYTES: usize = 64 << 20;
/// A file can have at most 32,767 row groups, so the groups get larger each time that this many have been
/// begun.
const GROUPS_OF_ONE_SIZE: usize = 4096;
/// The most row groups that are left encoding while the writer takes more rows.
const MAX_GROUPS_ENCODING: usize = 16;

/// The rows that have been collected for a row group, and not yet encoded.
#[derive(Default)]
struct PendingGroup {
    batches: Vec<RecordBatch>,
    rows: usize,
    bytes: usize,
}

/// Cuts batches into row groups, has the workers encode them, and writes them to a [`Sink`].
pub(super) struct ParquetWriter {
    name: String,
    layout: Arc<ParquetLayout>,
    workers: Arc<ThreadPool>,
    writer: SerializedFileWriter<Sink>,
    factory: ArrowRowGroupWriterFactory,
    next_group: PendingGroup,
    /// The row groups that are being encoded, oldest first.
    encoding: VecDeque<BackgroundTask<Vec<ArrowColumnChunk>>>,
    /// The rows that have been passed to [`Self::write`].
    pub rows: u64,
}

fn write_error(name: &str, cause: ParquetError) -> Error {
    match cause {
        ParquetError::External(cause) => Error::io(name, cause),
        other => Error::data(format!("{name}: {other}")).caused_by(other),
    }
}

impl ParquetWriter {
    pub fn new(sink: Sink, layout: &Arc<ParquetLayout>, workers: &Arc<ThreadPool>) -> Result<Self> {
        let name = sink.shown.clone();
        let writer = ArrowWriter::try_new(sink, layout.schema.clone(), Some(layout.properties.clone()));
        let (writer, factory) = writer
            .and_then(ArrowWriter::into_serialized_writer)
            .map_err(|cause| write_error(&name, cause))?;
        Ok(Self {
            name,
            layout: layout.clone(),
            workers: workers.clone(),
            writer,
            factory,
            next_group: PendingGroup::default(),
            encoding: VecDeque::new(),
            rows: 0,
        })
    }

    /// How many column chunks the footer will describe. Each takes some hundred bytes until the file ends.
    pub fn footer_entries(&self) -> usize {
        self.groups_begun() * self.writer.schema_descr().num_columns()
    }

    fn groups_begun(&self) -> usize {
        self.writer.flushed_row_groups().len() + self.encoding.len()
    }

    pub fn write(&mut self, mut batch: RecordBatch) -> Result<()> {
        let bytes = batch.columns().iter().map(|column| match column.data_type().primitive_width() {
            Some(width) => width * column.len(),
            None => {
                column.to_data().get_slice_memory_size().unwrap_or_else(|_| column.get_buffer_memory_size())
            }
        });
        let row_bytes = bytes.sum::<usize>().div_ceil(batch.num_rows().max(1)).max(1);
        self.rows += batch.num_rows() as u64;
        while batch.num_rows() > 0 {
            let growth = 1 + self.groups_begun() / GROUPS_OF_ONE_SIZE;
            let max_bytes =
                (COLUMN_BYTES * self.layout.schema.fields().len()).clamp(MIN_GROUP_BYTES, MAX_GROUP_BYTES);
            let group = &mut self.next_group;
            let room_by_bytes = (max_bytes * growth).saturating_sub(group.bytes) / row_bytes;
            let room_by_rows = self.layout.max_group_rows * growth - group.rows;
            // An empty group takes at least one row, however large that row is.
            let room = room_by_bytes.min(room_by_rows).max(usize::from(group.rows == 0));
            let taken = room.min(batch.num_rows());
            if taken > 0 {
                group.batches.push(batch.slice(0, taken));
            }
            group.rows += taken;
            group.bytes += taken * row_bytes;
            batch = batch.slice(taken, batch.num_rows() - taken);
            if taken == room {
                self.encode_next_group()?;
                self.append_until(self.workers.current_num_threads().min(MAX_GROUPS_ENCODING))?;
            }
        }
        Ok(())
    }

    fn encode_next_group(&mut self) -> Result<()> {
        let batches = std::mem::take(&mut self.next_group).batches;
        let layout = self.layout.clone();
        let name = self.name.clone();
        let writers = self
            .factory
            .create_column_writers(self.groups_begun())
            .map_err(|cause| write_error(&name, cause))?;
        let task = BackgroundTask::new(move || encode(&layout, &batches, writers, &name));
        task.start_on(&self.workers);
        self.encoding.push_back(task);
        Ok(())
    }

    /// Waits for the oldest row groups and appends them to the file, until at most `max_encoding` are left.
    fn append_until(&mut self, max_encoding: usize) -> Result<()> {
        while self.encoding.len() > max_encoding {
            let chunks = self.encoding.pop_front().expect("not empty").finish()?;
            let append = self.writer.next_row_group().and_then(|mut group| {
                chunks.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut group))?;
                group.close()
            });
            append.map_err(|cause| write_error(&self.name, cause))?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<StagedFile> {
        if !self.next_group.batches.is_empty() {
            self.encode_next_group()?;
        }
        self.append_until(0)?;
        self.writer.into_inner().map_err(|cause| write_error(&self.name, cause))?.finish(self.rows)
    }
}

/// Encodes `batches` as one row group. `writers` has one writer for each leaf column of the Parquet schema.
fn encode(
    layout: &ParquetLayout,
    batches: &[RecordBatch],
    writers: Vec<ArrowColumnWriter>,
    name: &str,
) -> Result<Vec<ArrowColumnChunk>> {
    let mut fields = layout.schema.fields().iter();
    let mut writers = VecDeque::from(writers);
    let mut chunks = Vec::new();
    // Each column uses up one writer for each of its leaves, from the front of `writers`.
    let mut write = |pieces: &[ArrayRef]| -> Result<(), ParquetError> {
        let field = fields.next().expect("a field for each column");
        let mut leaf_count = 0;
        for piece in pieces {
            let leaves = compute_leaves(field, piece)?;
            for (leaf, writer) in leaves.iter().zip(&mut writers) {
                writer.write(leaf)?;
            }
            leaf_count = leaves.len();
        }
        for writer in writers.drain(..leaf_count) {
            chunks.push(writer.close()?);
        }
        Ok(())
    };
    layout.each_column(batches, |pieces| write(pieces).map_err(|cause| write_error(name, cause)))?;
    Ok(chunks)
}
