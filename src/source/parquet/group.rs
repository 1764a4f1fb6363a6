//! Decodes the pieces of one row group, on any number of threads at once.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};

use arrow::array::ArrayRef;
use colfeed_tensor::OutputPool;
use parquet::errors::Result as ParquetResult;
use parquet::file::metadata::ColumnChunkMetaData;

use super::Footer;
use super::bytes::ByteSource;
use super::cursor::Cursor;
use super::page_table::{ClaimedPages, PageBuffers};
use super::paged::{LoadedRows, PagedChunk, PagedLayout};
use super::whole_chunk::WholeChunk;
use crate::error::Result;
use crate::source::columnar::{BatchColumns, FileColumn, decoding};
use crate::source::files::InputFile;

/// The columns that need a cursor are shared among at most this many, so that several workers can decode them.
/// Opening a cursor takes time for every column of the file, so there cannot be one for each.
const MAX_CURSORS: usize = 16;

/// What a job does when another is at work on something that it needs.
#[derive(Clone, Copy)]
pub(super) enum Patience {
    Wait,
    /// It goes on to its next column, and comes back later. So the jobs share out the loading of pages.
    MoveOn,
}

/// A panic is an error of its job. What it may have left half done is not used: see `PageTable` and `Cursor`.
pub(super) fn lock<T>(mutex: &Mutex<T>, patience: Patience) -> Option<MutexGuard<'_, T>> {
    match (mutex.try_lock(), patience) {
        (Ok(guard), _) => Some(guard),
        (Err(TryLockError::WouldBlock), Patience::MoveOn) => None,
        (Err(TryLockError::Poisoned(poisoned)), _) => Some(poisoned.into_inner()),
        (Err(TryLockError::WouldBlock), Patience::Wait) => {
            Some(mutex.lock().unwrap_or_else(PoisonError::into_inner))
        }
    }
}

/// What becomes of a column that a scan reads.
#[derive(Clone, Default)]
pub(in crate::source) struct ColumnUse {
    /// The pool for its numbers.
    pub pool: OutputPool,
    /// Whether the job only copies it into tensors. It may then be a slice of a much larger array, which would mislead
    /// any later step that counts memory.
    pub is_only_packed: bool,
}

/// What a scan reads of one file.
pub(in crate::source) struct FileRead {
    pub footer: Footer,
    /// For each column of the scan, its position in the file if it is there, and its use.
    pub columns: Vec<Option<(usize, ColumnUse)>>,
}

impl FileRead {
    fn file_columns(&self) -> impl Iterator<Item = usize> {
        self.columns.iter().flatten().map(|(column, _)| *column)
    }

    pub(super) fn chunks(&self, group: usize) -> impl Iterator<Item = &ColumnChunkMetaData> {
        self.file_columns().flat_map(move |column| self.footer.chunks(group, column))
    }
}

/// The cursors with which consecutive pieces read the columns that are not paged.
pub(super) type Cursors = Arc<[Mutex<Cursor>]>;

/// One scan's reading of one row group. Rows are numbered from the group's first.
pub(super) struct GroupReader {
    files: Arc<[InputFile]>,
    pub file: usize,
    read: Arc<FileRead>,
    group: usize,
    /// All the rows that the scan reads. A row that it reads twice is in two ranges.
    wanted: Vec<Range<usize>>,
    /// For each column of the scan, its chunk, unless that needs a cursor or is not in the file.
    chunks: Vec<Option<Chunk>>,
    /// The file's positions of the columns that need a cursor, sorted.
    unpaged: Vec<usize>,
    buffers: PageBuffers,
    source: OnceLock<Result<Arc<ByteSource>>>,
}

enum Chunk {
    Paged(PagedChunk),
    Whole(WholeChunk),
}

/// The columns of one piece.
struct LoadedPiece {
    /// For each column of the scan, its pages if it is paged.
    of_pages: Vec<Option<LoadedRows>>,
    /// The others, by their position in the file.
    of_cursors: HashMap<usize, ArrayRef>,
}

/// Something that a job has yet to load.
enum Task<'g> {
    /// A column of the scan, and its pages.
    Paged(usize, &'g PagedChunk, Option<ClaimedPages>),
    Whole(usize, &'g WholeChunk),
    Cursor(&'g Mutex<Cursor>),
}

impl GroupReader {
    pub fn new(
        files: &Arc<[InputFile]>,
        file: usize,
        read: &Arc<FileRead>,
        group: usize,
        wanted: Vec<Range<usize>>,
        buffers: &PageBuffers,
    ) -> Self {
        let footer = &read.footer;
        let mut unpaged = Vec::new();
        let rows = footer.group(group).num_rows() as usize;
        let reads_most = wanted.iter().map(ExactSizeIterator::len).sum::<usize>() > rows / 2;
        let mut chunk_of = |(column, usage): &(usize, ColumnUse)| {
            let stored = footer.chunks(group, *column);
            let Some(layout) =
                PagedLayout::of(footer.schema().field(*column).data_type(), stored, rows as u64)
            else {
                unpaged.push(*column);
                return None;
            };
            let whole =
                WholeChunk::of(&layout, &stored[0], rows).filter(|_| reads_most && usage.is_only_packed);
            Some(whole.map_or_else(|| Chunk::Paged(PagedChunk::new(layout)), Chunk::Whole))
        };
        let chunks = read.columns.iter().map(|column| chunk_of(column.as_ref()?)).collect();
        unpaged.sort_unstable();
        let (files, read, buffers) = (files.clone(), read.clone(), buffers.clone());
        Self { files, file, read, group, wanted, chunks, unpaged, buffers, source: OnceLock::new() }
    }

    /// The uncompressed size of the columns that are read, and of those among them that need a cursor.
    pub fn uncompressed_bytes(&self) -> (u64, u64) {
        let bytes = |chunk: &ColumnChunkMetaData| chunk.uncompressed_size().max(0) as u64;
        let unpaged = self.unpaged.iter().flat_map(|column| self.read.footer.chunks(self.group, *column));
        let all = self.read.chunks(self.group);
        (all.map(bytes).fold(0, u64::saturating_add), unpaged.map(bytes).fold(0, u64::saturating_add))
    }

    /// Opens a local file, or starts to fetch the chunks of a remote one.
    pub fn source(&self) -> Result<&Arc<ByteSource>> {
        let open = || {
            let ranges = self.read.chunks(self.group).map(ColumnChunkMetaData::byte_range);
            let ranges = ranges.map(|(start, length)| start..start + length).collect();
            ByteSource::of(&self.files[self.file], ranges, &self.buffers.for_reading).map(Arc::new)
        };
        self.source.get_or_init(open).as_ref().map_err(Clone::clone)
    }

    fn is_only_piece(&self, piece: &Range<usize>) -> bool {
        matches!(&self.wanted[..], [only] if only == piece)
    }

    /// Cursors that start at `piece`, and decode as many rows at a time as `batch_rows`.
    pub fn cursors_from(&self, piece: &Range<usize>, batch_rows: usize) -> Cursors {
        let per_cursor = self.unpaged.len().div_ceil(if self.is_only_piece(piece) { 1 } else { MAX_CURSORS });
        let cursor = |columns: &[usize]| Mutex::new(Cursor::new(columns.to_vec(), piece.start, batch_rows));
        self.unpaged.chunks(per_cursor.max(1)).map(cursor).collect()
    }

    /// Reads all that `rows` need. A paged column is decoded only when it is asked for.
    pub fn load(self: Arc<Self>, rows: &Range<usize>, cursors: &Cursors) -> Result<BatchColumns> {
        let file = &self.files[self.file];
        let source = self.source()?;
        let loaded = decoding(&file.name, || self.load_columns(rows, cursors, source));
        // A file that has changed would look damaged, so the change is the error to report.
        let LoadedPiece { of_pages, of_cursors } = file.check().and(loaded)?;
        let rows = rows.clone();
        Ok(Box::new(move |at| {
            let Some((column, usage)) = &self.read.columns[at] else {
                return Ok(None);
            };
            let values = match (&self.chunks[at], &of_pages[at]) {
                (Some(Chunk::Paged(paged)), Some(loaded)) => {
                    decoding(&self.files[self.file].name, || paged.decode(loaded, &usage.pool))?
                }
                (Some(Chunk::Whole(whole)), _) => whole.numbers().slice(rows.start, rows.len()),
                _ => of_cursors[column].clone(),
            };
            Ok(Some(FileColumn { field: self.read.footer.schema().fields()[*column].clone(), values }))
        }))
    }

    fn load_columns(
        &self,
        rows: &Range<usize>,
        cursors: &Cursors,
        source: &Arc<ByteSource>,
    ) -> ParquetResult<LoadedPiece> {
        let FileRead { footer, columns } = &*self.read;
        let mut of_pages: Vec<Option<LoadedRows>> = columns.iter().map(|_| None).collect();
        let mut of_cursors = HashMap::new();
        let shared_pool = (!self.is_only_piece(rows)).then_some(&self.buffers.for_sharing);
        let stored = |at: usize| {
            let (column, _) = columns[at].as_ref().expect("a column with a chunk is in the file");
            &footer.chunks(self.group, *column)[0]
        };
        let of_chunks = self.chunks.iter().enumerate().filter_map(|(at, chunk)| match chunk.as_ref()? {
            Chunk::Paged(paged) => Some(Task::Paged(at, paged, None)),
            Chunk::Whole(whole) => Some(Task::Whole(at, whole)),
        });
        let mut tasks: Vec<Task> = cursors.iter().map(Task::Cursor).chain(of_chunks).collect();
        for patience in [Patience::MoveOn, Patience::Wait] {
            for mut task in std::mem::take(&mut tasks) {
                match &mut task {
                    Task::Paged(at, paged, claimed) => {
                        let chunk = stored(*at);
                        let claimed = match claimed {
                            Some(claimed) => claimed,
                            None => claimed.insert(paged.claim(chunk, source, rows, &self.wanted)?),
                        };
                        of_pages[*at] = paged.load(chunk, source, rows, claimed, shared_pool, patience)?;
                        if of_pages[*at].is_none() {
                            tasks.push(task);
                        }
                    }
                    Task::Whole(at, whole) => {
                        if !whole.load(stored(*at), source, &self.buffers.for_sharing, patience)? {
                            tasks.push(task);
                        }
                    }
                    Task::Cursor(cursor) => match lock(cursor, patience) {
                        Some(mut cursor) => {
                            let batch = cursor.take(rows, footer, self.group, source)?;
                            of_cursors
                                .extend(cursor.columns.iter().copied().zip(batch.columns().iter().cloned()));
                        }
                        None => tasks.push(task),
                    },
                }
            }
        }
        Ok(LoadedPiece { of_pages, of_cursors })
    }
}
