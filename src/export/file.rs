//! One Parquet file, whose row groups are encoded side by side and written in order.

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

/// Before encoding. Small groups keep every core busy in little memory, in writing and in reading.
const GROUP_BYTES: usize = 8 << 20;
/// Each column of each group has an entry in the footer, so a wide table gets larger groups.
const COLUMN_BYTES: usize = 16 << 10;
const MAX_GROUP_BYTES: usize = 64 << 20;
/// A file can have 32,767 row groups, so their size grows after each this many.
const GROUPS_OF_ONE_SIZE: usize = 4096;
const MAX_ENCODING: usize = 16;

pub(super) struct ParquetWriter {
    name: String,
    layout: Arc<ParquetLayout>,
    workers: Arc<ThreadPool>,
    writer: SerializedFileWriter<Sink>,
    factory: ArrowRowGroupWriterFactory,
    /// The next row group, with its rows and bytes.
    waiting: (Vec<RecordBatch>, usize, usize),
    encoding: VecDeque<BackgroundTask<Vec<ArrowColumnChunk>>>,
    pub rows: u64,
}

fn failed(name: &str, cause: ParquetError) -> Error {
    match cause {
        ParquetError::External(cause) => Error::io(name, cause),
        other => Error::data(format!("{name}: {other}")).caused_by(other),
    }
}

impl ParquetWriter {
    pub fn new(sink: Sink, layout: &Arc<ParquetLayout>, workers: &Arc<ThreadPool>) -> Result<Self> {
        let name = sink.shown.clone();
        let writer = ArrowWriter::try_new(sink, layout.schema.clone(), Some(layout.properties.clone()));
        let (writer, factory) =
            writer.and_then(ArrowWriter::into_serialized_writer).map_err(|cause| failed(&name, cause))?;
        let (layout, workers) = (layout.clone(), workers.clone());
        Ok(Self {
            name,
            layout,
            workers,
            writer,
            factory,
            waiting: Default::default(),
            encoding: VecDeque::new(),
            rows: 0,
        })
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
                (COLUMN_BYTES * self.layout.schema.fields().len()).clamp(GROUP_BYTES, MAX_GROUP_BYTES);
            let (batches, rows, bytes) = &mut self.waiting;
            let room = (max_bytes * growth).saturating_sub(*bytes) / row_bytes;
            let room = room.min(self.layout.max_group_rows * growth - *rows).max(usize::from(*rows == 0));
            let taken = room.min(batch.num_rows());
            batches.extend((taken > 0).then(|| batch.slice(0, taken)));
            (*rows, *bytes) = (*rows + taken, *bytes + taken * row_bytes);
            batch = batch.slice(taken, batch.num_rows() - taken);
            if taken == room {
                self.encode_waiting()?;
                self.append_until(self.workers.current_num_threads().min(MAX_ENCODING))?;
            }
        }
        Ok(())
    }

    fn encode_waiting(&mut self) -> Result<()> {
        let (batches, layout, name) =
            (std::mem::take(&mut self.waiting).0, self.layout.clone(), self.name.clone());
        let writers =
            self.factory.create_column_writers(self.groups_begun()).map_err(|cause| failed(&name, cause))?;
        let task = BackgroundTask::new(move || encode(&layout, &batches, writers, &name));
        task.start_on(&self.workers);
        self.encoding.push_back(task);
        Ok(())
    }

    fn append_until(&mut self, max_encoding: usize) -> Result<()> {
        while self.encoding.len() > max_encoding {
            let chunks = self.encoding.pop_front().expect("not empty").finish()?;
            let append = self.writer.next_row_group().and_then(|mut group| {
                chunks.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut group))?;
                group.close()
            });
            append.map_err(|cause| failed(&self.name, cause))?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<StagedFile> {
        if !self.waiting.0.is_empty() {
            self.encode_waiting()?;
        }
        self.append_until(0)?;
        self.writer.into_inner().map_err(|cause| failed(&self.name, cause))?.finish(self.rows)
    }
}

/// `writers` has one for each leaf of the schema.
fn encode(
    layout: &ParquetLayout,
    batches: &[RecordBatch],
    writers: Vec<ArrowColumnWriter>,
    name: &str,
) -> Result<Vec<ArrowColumnChunk>> {
    let (mut fields, mut writers, mut chunks) =
        (layout.schema.fields().iter(), VecDeque::from(writers), Vec::new());
    let mut write = |pieces: &[ArrayRef]| {
        let (field, mut used) = (fields.next().expect("a field for each column"), 0);
        for piece in pieces {
            let leaves = compute_leaves(field, piece)?;
            leaves.iter().zip(&mut writers).try_for_each(|(leaf, writer)| writer.write(leaf))?;
            used = leaves.len();
        }
        writers.drain(..used).try_for_each(|writer| writer.close().map(|chunk| chunks.push(chunk)))
    };
    layout.each_column(batches, |pieces| write(pieces).map_err(|cause| failed(name, cause)))?;
    Ok(chunks)
}
