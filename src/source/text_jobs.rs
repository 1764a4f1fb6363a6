//! Turns text files into jobs, in whichever of three ways keeps all the workers busy.
//!
//! - A local, uncompressed file of several chunks is read by all of them at once: see `ranged.rs`.
//! - Small local files are read whole, several to a job.
//! - Any other file has to be read in order, and is a part of its own, so that other workers can read the
//!   files after it meanwhile.

use std::ops::Range;
use std::sync::Arc;

use colfeed_csv::{BufferPool, ChunkSize, Splitter, TextChunk};
use parking_lot::Mutex;

use super::files::InputFile;
use super::prefetch_files;
use super::ranged::SharedSplitter;
use super::segments_ahead::SegmentsAhead;
use super::text_form::{TextForm, TextInput};
use crate::error::Result;
use crate::exec::{Job, Jobs, Parts, RunContext, Segment};

/// A file up to this size shares a job with its neighbours, until they reach `GROUP_BYTES` or `GROUP_FILES`.
const SMALL_FILE_BYTES: u64 = 256 << 10;
const GROUP_BYTES: u64 = 1 << 20;
const GROUP_FILES: usize = 64;
/// This many files have jobs of their own whatever their size, so that the first rows come soon.
const UNGROUPED_FILES: usize = 8;
/// Files from this size on are read one after the other, if their chunks should end where batches do. That
/// needs the rows of the file before, and waiting for them costs little beside such a file.
const LARGE_FILE_BYTES: u64 = 64 << 20;

/// How to read one file.
pub(super) struct OpenText<W> {
    pub form: TextForm,
    /// An estimate of a row's size.
    pub row_bytes: f64,
    /// What a job does with each chunk.
    pub work: W,
}

/// Makes jobs that apply a function to each chunk of `segments`. `open` is called once for each segment, on any
/// worker, with the file's index. It gives that function, or `None` for a file with nothing to read.
pub(super) fn text_jobs<T, W>(
    files: Arc<[InputFile]>,
    segments: Vec<Segment>,
    run: &RunContext,
    open: impl Fn(usize, &TextInput, &BufferPool) -> Result<Option<OpenText<W>>> + Send + Sync + 'static,
) -> Parts<Vec<T>>
where
    T: 'static,
    W: Fn(TextChunk) -> Result<T> + Send + Sync + 'static,
{
    let (run, buffers, ahead) = (run.clone(), BufferPool::default(), Mutex::default());
    let scan = Arc::new(TextScan { files, segments, run, buffers, ahead, open });
    let mut next = 0;
    Box::new(std::iter::from_fn(move || -> Option<Jobs<Vec<T>>> {
        let (scan, first) = (scan.clone(), next);
        scan.segments.get(first)?;
        let group = scan.small_files_from(first);
        if !group.is_empty() {
            next = group.end;
            let job: Job<Vec<T>> = Box::new(move || scan.read_small_files(group));
            return Some(Box::new([Ok(job)].into_iter()));
        }
        let series = scan.series_from(first);
        next = series.end;
        let mut part = TextPart { scan, unopened: series, open: None };
        Some(Box::new(std::iter::from_fn(move || part.next_job().transpose())))
    }))
}

struct TextScan<F> {
    files: Arc<[InputFile]>,
    segments: Vec<Segment>,
    run: RunContext,
    buffers: BufferPool,
    ahead: Mutex<SegmentsAhead>,
    open: F,
}

/// A segment that is being cut into chunks.
enum Cutter {
    InOrder(Box<Splitter>),
    Shared(Arc<SharedSplitter>),
}

/// The state of a part that reads its segments one after the other.
struct TextPart<F, W> {
    scan: Arc<TextScan<F>>,
    unopened: Range<usize>,
    open: Option<(Cutter, Arc<W>)>,
}

impl<F> TextScan<F> {
    /// The segment's size, if it is in a local file with no compression.
    fn plain_bytes(&self, segment: usize) -> Option<u64> {
        let Segment { file, range, .. } = self.segments.get(segment)?;
        let file = &self.files[*file];
        (file.is_local() && !file.is_compressed())
            .then(|| range.end.min(file.bytes()).saturating_sub(range.start))
    }

    /// The segments from `first` on that one job should read. It is empty if the first is no small file.
    fn small_files_from(&self, first: usize) -> Range<usize> {
        let is_whole = |at: usize| self.segments[at].range == Segment::EVERYTHING;
        let mut group = first..first;
        let mut total = 0;
        while first >= UNGROUPED_FILES
            && !self.run.old_order
            && !self.run.has_bulky_rows
            && group.len() < GROUP_FILES
            && total < GROUP_BYTES
            && let Some(bytes) = self.plain_bytes(group.end)
            && bytes <= SMALL_FILE_BYTES
            && is_whole(group.end)
        {
            total += bytes;
            group.end += 1;
        }
        group
    }

    /// The segments from `first` on that are one part.
    fn series_from(&self, first: usize) -> Range<usize> {
        let is_large = |at: &usize| self.plain_bytes(*at).is_some_and(|bytes| bytes >= LARGE_FILE_BYTES);
        let large = if self.run.row_multiple > 1 { (first..).take_while(is_large).count() } else { 0 };
        first..first + large.max(1)
    }

    fn chunk_size(&self, row_bytes: f64) -> ChunkSize {
        ChunkSize::at_multiples_of(self.run.row_multiple)
            .at_most(self.run.max_batch_rows)
            .for_rows_of(row_bytes)
    }
}

impl<F, W, T> TextScan<F>
where
    F: Fn(usize, &TextInput, &BufferPool) -> Result<Option<OpenText<W>>>,
    W: Fn(TextChunk) -> Result<T>,
{
    fn read_small_files(&self, group: Range<usize>) -> Result<Vec<T>> {
        let read = &self.run.metrics.read;
        let mut results = Vec::new();
        for segment in &self.segments[group] {
            let input = read.time(|| TextInput::in_memory(&self.files[segment.file]))?;
            let Some(text) = read.time(|| (self.open)(segment.file, &input, &self.buffers))? else {
                continue;
            };
            let chunk_size = ChunkSize::at_multiples_of(1).at_most(self.run.max_batch_rows);
            let mut splitter = text.form.splitter(&input, segment, chunk_size, &self.buffers)?;
            while let Some(chunk) = read.time(|| splitter.next_chunk())? {
                results.push((text.work)(chunk)?);
            }
        }
        Ok(results)
    }

    /// `rows_before` are those of the part's earlier segments.
    fn open_segment(&self, at: usize, rows_before: usize) -> Result<Option<(Cutter, Arc<W>)>> {
        prefetch_files(&self.files, &self.segments[at..]);
        let started = self.ahead.lock().take(&self.files, &self.segments, at);
        let segment = &self.segments[at];
        let input = TextInput::new(&self.files[segment.file]);
        let Some(OpenText { form, row_bytes, work }) = (self.open)(segment.file, &input, &self.buffers)?
        else {
            return Ok(None);
        };
        let chunk_size = self.chunk_size(row_bytes);
        let has_several_chunks =
            self.plain_bytes(at).is_some_and(|bytes| bytes as f64 > 2.0 * chunk_size.likely_bytes(row_bytes));
        if has_several_chunks
            && let Some(mut splitter) =
                form.range_splitter(input.file, segment, chunk_size, row_bytes, &self.buffers)?
        {
            splitter.rows_before = rows_before;
            return Ok(Some((Cutter::Shared(SharedSplitter::new(splitter)), Arc::new(work))));
        }
        let mut splitter = match started {
            Some(text) => form.splitter_over(text, input.file, segment, chunk_size, &self.buffers)?,
            None => form.splitter(&input, segment, chunk_size, &self.buffers)?,
        };
        splitter.rows_before = rows_before;
        Ok(Some((Cutter::InOrder(Box::new(splitter)), Arc::new(work))))
    }
}

impl<F, W, T> TextPart<F, W>
where
    F: Fn(usize, &TextInput, &BufferPool) -> Result<Option<OpenText<W>>>,
    W: Fn(TextChunk) -> Result<T> + Send + Sync + 'static,
    T: 'static,
{
    fn next_job(&mut self) -> Result<Option<Job<Vec<T>>>> {
        let mut rows_before = 0;
        loop {
            match &mut self.open {
                Some((Cutter::InOrder(splitter), work)) => match splitter.next_chunk()? {
                    Some(chunk) => {
                        let work = work.clone();
                        return Ok(Some(Box::new(move || Ok(vec![work(chunk)?]))));
                    }
                    None => rows_before = splitter.rows_before,
                },
                Some((Cutter::Shared(splitter), work)) => match splitter.claim() {
                    Some(claim) => {
                        let (work, metrics) = (work.clone(), self.scan.run.metrics.clone());
                        return Ok(Some(Box::new(move || {
                            let chunk = metrics.read.time(|| claim.read(&metrics))?;
                            chunk.into_iter().map(&*work).collect()
                        })));
                    }
                    None => rows_before = splitter.rows_before(),
                },
                None => {}
            }
            let Some(segment) = self.unopened.next() else {
                return Ok(None);
            };
            self.open = self.scan.open_segment(segment, rows_before)?;
        }
    }
}
