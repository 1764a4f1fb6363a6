//! Runs a query to its end, to fill a [`CachedTable`].

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::RecordBatch;
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::{Fields, Schema};
use colfeed_tensor::{bytes_per_row, map_dictionaries};
use rayon::ThreadPool;
use serde_json::json;
use xxhash_rust::xxh3::xxh3_128;

use super::cache::{
    CacheContents, CacheFile, CacheWriter, DiskCache, FORMAT_VERSION, read_base_rows, write_base_rows,
};
use super::table::CachedTable;
use crate::error::Result;
use crate::exec::random::EpochKey;
use crate::exec::{Metrics, TaskQueue};
use crate::late::LateColumns;
use crate::query::{Deferral, OutputForm, Query, RunRequest, restarting};

/// Batches smaller than this, such as a selective filter gives, are joined into one block of the table.
const MIN_BLOCK_BYTES: usize = 128 << 10;

/// The minimum size of a block for each column that it has. Every column of every block costs some memory for
/// as long as the table lives, so a wide table needs larger blocks.
const MIN_COLUMN_BYTES: usize = 16 << 10;

impl Query {
    /// Runs the query into a temporary file in the cache's folder, so that its rows can be read in any order.
    /// The columns keep the types of the query, and the file is deleted when the table is dropped.
    pub(crate) fn spool(&self) -> Result<CachedTable> {
        let preload = Preload {
            query: self,
            form: &OutputForm::AsQueried,
            schema: &self.schema(),
            metrics: &Arc::default(),
            old_order: false,
            epoch_key: EpochKey::default(),
            deferral: None,
        };
        let cache = DiskCache::from_env()?;
        let file = cache.entry(None, |writer| preload.write(writer, &cache, self.thread_pool(), None))?;
        Ok(CachedTable::on_disk(file, preload.or_none(None)))
    }
}

/// A query, and the form in which its rows are to be stored.
pub(super) struct Preload<'a> {
    pub query: &'a Query,
    pub form: &'a OutputForm,
    /// The expected schema. Its types are used only to estimate the table's size.
    pub schema: &'a Schema,
    pub metrics: &'a Arc<Metrics>,
    /// See [`RunRequest::old_order`].
    pub old_order: bool,
    /// It matters only if a function that is drawn anew each epoch cannot be late.
    pub epoch_key: EpochKey,
    /// `None` if no column can be late.
    pub deferral: Option<Deferral>,
}

impl Preload<'_> {
    pub fn into_memory(self) -> Result<CachedTable> {
        restarting(|| {
            let mut blocks = Vec::new();
            self.run(&self.request(), |batches| {
                blocks.push(as_block(batches)?);
                Ok(())
            })?;
            Ok(CachedTable::in_memory(blocks, self.late_columns_of_run()))
        })
    }

    fn or_none(&self, late: Option<Arc<LateColumns>>) -> Arc<LateColumns> {
        late.unwrap_or_else(|| Arc::new(LateColumns::none(self.schema.fields().len())))
    }

    /// Those of the run that has just ended, with its base rows.
    fn late_columns_of_run(&self) -> Arc<LateColumns> {
        self.or_none(self.deferral.as_ref().and_then(Deferral::answer))
    }

    /// Those that a run would have now, with no base rows.
    fn planned_late_columns(&self) -> Result<Arc<LateColumns>> {
        Ok(self.or_none(self.query.late_columns(&self.request())?))
    }

    /// The late columns for the rows of `file`, with its base rows.
    fn late_columns_of(&self, file: &CacheFile) -> Result<Arc<LateColumns>> {
        let fits = |late: &LateColumns| format!("{late:?}") == file.contents.late_columns;
        let mut late = self.planned_late_columns()?;
        if !fits(&late) {
            // The run that built the entry has widened a type, which this process has yet to learn.
            self.query.run_silently()?;
            late = self.planned_late_columns()?;
        }
        if !fits(&late) {
            return Err(file.damaged());
        }
        for (base, blocks) in late.bases().into_iter().zip(&file.contents.bases) {
            self.metrics.read.time(|| read_base_rows(base, file, blocks, self.query.thread_pool()))?;
        }
        Ok(late)
    }

    /// Opens the query's entry in `cache`, and builds it first if there is none. A query that has no cache
    /// key gets a temporary file of its own.
    pub fn onto_disk(self, cache: &DiskCache) -> Result<CachedTable> {
        let late = self.planned_late_columns()?;
        let key = self.query.cache_key()?.filter(|_| !late.has_early_draws).map(|query| {
            let version = env!("CARGO_PKG_VERSION");
            let key = json!([FORMAT_VERSION, version, self.form, self.old_order, query, late.which()]);
            xxh3_128(key.to_string().as_bytes())
        });
        let fit_file = self.query.fit_file_name()?;
        let file = cache.entry(key, |writer| {
            // Other ranks wait for an entry with a key, and build their own of one with none.
            let workers = match key {
                Some(_) => self.query.engine().workers_while_others_wait()?,
                None => self.query.thread_pool().clone(),
            };
            self.write(writer, cache, &workers, fit_file.clone())
        })?;
        if let Some(name) = fit_file {
            self.query.cache_fit(&cache.folder().join(name));
        }
        self.query.repeat_warnings(&file.contents.warnings);
        self.metrics.skipped_rows.store(file.contents.skipped_rows, Ordering::Relaxed);
        let late = self.late_columns_of(&file)?;
        Ok(CachedTable::on_disk(file, late))
    }

    /// Runs the query into a cache file. The run starts again if a column's type is widened on the way.
    fn write(
        &self,
        writer: CacheWriter,
        cache: &DiskCache,
        workers: &Arc<ThreadPool>,
        fit_file: Option<String>,
    ) -> Result<()> {
        if let Some(rows) = self.query.estimated_rows(self.form).filter(|_| self.deferral.is_none()) {
            let bytes = bytes_per_row(self.schema.fields());
            // Fail early if the table clearly cannot fit. The estimate comes from the first rows only, so ask
            // for three quarters of it, and leave a close call to the check on each block.
            cache.make_room(rows.saturating_mul(bytes as u64) / 4 * 3)?;
        }
        let request = RunRequest { workers: Some(workers.clone()), ..self.request() };
        let blocks = restarting(|| {
            let sink = writer.start()?;
            let mut writes = TaskQueue::new(workers);
            let mut blocks = Vec::new();
            let outcome = self.run(&request, |batches| {
                let (sink, metrics) = (sink.clone(), self.metrics.clone());
                blocks.extend(writes.push(move || metrics.gather.time(|| sink.write(&as_block(batches)?)))?);
                Ok(())
            });
            // Even after an error, no write may still be running when the file is started again.
            while let Some(block) = writes.pop()? {
                blocks.push(block);
            }
            outcome.map(|()| (sink, blocks))
        });
        let (sink, blocks) = blocks?;
        let warnings = request.report.warnings(true);
        let skipped_rows = self.metrics.skipped_rows.load(Ordering::Relaxed);
        let mut contents = CacheContents::new(self.query.text().to_owned(), warnings, skipped_rows, fit_file);
        let late = self.late_columns_of_run();
        contents.late_columns = format!("{late:?}");
        for base in late.bases() {
            contents.bases.push(self.metrics.gather.time(|| write_base_rows(base, &sink, workers))?);
        }
        sink.finish(blocks, contents)
    }

    fn request(&self) -> RunRequest {
        // A short queue hands each block on while it is still in the CPU's cache.
        RunRequest {
            metrics: self.metrics.clone(),
            prefetch_bytes: 4 << 20,
            old_order: self.old_order,
            epoch_key: self.epoch_key,
            deferral: self.deferral.clone(),
            ..RunRequest::new(self.form.clone())
        }
    }

    /// Runs the query once, and passes `keep` the batches that are to make up each block.
    fn run(&self, request: &RunRequest, mut keep: impl FnMut(Vec<RecordBatch>) -> Result<()>) -> Result<()> {
        let progress = self.query.progress().start("caching", self.query.estimated_rows(self.form));
        let mut batches = self.query.start(request.clone()).peekable();
        let mut pending: Vec<RecordBatch> = Vec::new();
        while let Some(batch) = batches.next().transpose()? {
            progress.add(batch.num_rows());
            let schema = batch.schema();
            pending.push(batch);
            let rows: usize = pending.iter().map(RecordBatch::num_rows).sum();
            let bytes = rows * bytes_per_row(schema.fields());
            let min_bytes = MIN_BLOCK_BYTES.max(MIN_COLUMN_BYTES * schema.fields().len());
            let is_full = bytes >= min_bytes || pending.len() >= 64 || rows >= self.query.max_batch_rows();
            if is_full || batches.peek().is_none() {
                keep(std::mem::take(&mut pending))?;
            }
        }
        Ok(())
    }
}

/// Joins batches, of which there is at least one.
fn as_block(batches: Vec<RecordBatch>) -> Result<RecordBatch> {
    let batches: Vec<RecordBatch> = batches.into_iter().map(without_dictionaries).collect::<Result<_>>()?;
    Ok(concat_batches(batches[0].schema_ref(), &batches)?)
}

/// Replaces each dictionary column by its plain values. A cache file is read one block at a time, and a
/// dictionary would span blocks.
fn without_dictionaries(batch: RecordBatch) -> Result<RecordBatch> {
    let plain = |field| map_dictionaries(field, |_, values| values.clone());
    let fields: Fields = batch.schema_ref().fields().iter().map(plain).collect();
    if fields == *batch.schema_ref().fields() {
        return Ok(batch);
    }
    let columns = batch.columns().iter().zip(&fields).map(|(column, field)| cast(column, field.data_type()));
    Ok(RecordBatch::try_new(Arc::new(Schema::new(fields.clone())), columns.collect::<Result<_, _>>()?)?)
}
