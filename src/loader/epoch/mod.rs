//! One pass over a loader: which rows go into each batch, and when and on which thread it is made.
//!
//! # Positions
//!
//! An epoch is a sequence of *positions*, numbered from 0. [`RowOrder`] says which row of the query's result
//! stands at each one, from the seed and the epoch's number alone. With sampling, each position is one random
//! draw instead. So the epoch's number and one position are all that a loader needs to resume.
//!
//! # Ranks and workers
//!
//! A *rank* is one process of a distributed job. One *step* of the job takes `batch_size * world_size`
//! consecutive positions, and each rank's batch is a consecutive part of them. A rank may in turn be served
//! by several *workers*, the processes of PyTorch's `DataLoader`, which take its steps in turn. Positions
//! count over all ranks and workers, so each works out its own batches without talking to the others. The
//! arithmetic is in `ranks.rs`.
//!
//! # An example
//!
//! There are 11 rows, with `Shuffle::Window(6)`, seed 0 and epoch 0. The batch size is 2, and there are two
//! ranks with two workers each.
//!
//! ```text
//! position   0  1  2  3  4  5  6  7  8  9 10
//! window    [----------------][-------------]
//! row        5  4  0  2  1  3  9  8  6  7 10
//! rank       0  0  1  1  0  0  1  1  0  0  1
//! step      [    0     ][    1     ][   2   ]
//! worker         0           1          0
//! ```
//!
//! Worker 0 of rank 0 yields the rows `[5, 4]`, skips step 1, and yields `[6, 7]`. The last step has only
//! three positions, so rank 1 gets just row 10. With `drop_last`, no rank would get any of the three.
//!
//! If the rows are streamed, step 0 needs the whole first window, so 6 rows must have been read. Step 1
//! reaches into the second window and needs all 11. From position 6 on, rows 0 to 5 can be released.
//!
//! # Streamed and stored rows
//!
//! With no cache, each epoch runs the query again, and [`StreamedRows`] holds only the rows that batches to
//! come may need. The epoch's length is unknown until the query ends. If there is no shuffle, a batch can
//! often be a slice of what the query gave, with no copy.
//!
//! With a cache, the first request for a batch runs the query to its end, or opens a cache entry. The loader
//! keeps the resulting [`StoredRows`] for all later epochs, and any row can be fetched at any time.
//!
//! A block shuffle streams too, but in an order and with shares for the ranks of its own: see `blocks`.
//!
//! # Planning ahead
//!
//! To *plan* a batch is to fix its positions and create the task that will make it. Each request for a batch
//! tops up a short queue of planned batches, and then takes the first. Only a request that finds the queue
//! empty waits for the query: planning ahead stops at the first batch whose rows have not arrived.
//!
//! The loader's position moves only when the consumer takes a batch. So the queue can be discarded at any
//! time, as it is when the batch size changes, and a saved state never counts a batch that was only planned.
//!
//! # Threads
//!
//! - The query runs on other threads, up to `prefetch_bytes` ahead of the epoch. With a shuffle window, it runs
//!   that far past the end of the next window.
//! - The consumer's thread, which calls `next`, does all the planning.
//! - A batch's task copies the rows, computes any late columns (see `late`), and calls [`Delivery::stage`](super::Delivery::stage). If the batch is
//!   planned ahead, and has much to copy or goes to a GPU, the task is offered to the query's workers.
//!   The consumer's thread runs any task that no worker has begun by the time that its batch is needed.
//! - The task returns a [`Handover`], which is sent and finished on the consumer's thread.

mod steps;

use std::collections::VecDeque;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Instant;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use colfeed_tensor::bytes_per_row;

use self::steps::Step;
use super::blocks::BlockStream;
use super::chunks::{RowChunk, concatenate, gather_consecutive};
use super::device::BATCHES_SENT_AHEAD;
use super::order::RowOrder;
use super::stats::Clock;
use super::stored::StoredRows;
use super::streamed::StreamedRows;
use super::{CacheMode, Handover, LoaderShared};
use crate::error::{Error, Result};
use crate::exec::{BackgroundTask, RunContext, WarningCount, WarningCounts, WarningKind, huge_page_pool};
use crate::late::Keeping;
use crate::query::{Deferral, RunRequest};

/// Below this size, handing a batch to another thread costs more than copying its rows.
const MIN_BACKGROUND_BYTES: usize = 32 << 10;

/// Where an epoch gets its rows.
enum RowSource<B> {
    Streamed(StreamedRows),
    /// `None` until the first batch is asked for.
    Stored(Option<Arc<StoredRows<B>>>),
    /// `None` until the first batch is asked for.
    Blocks(Option<BlockStream>),
    /// The epoch yields no more batches.
    Ended,
}

/// A batch that is planned and not yet taken.
struct PlannedBatch<B> {
    rows: usize,
    bytes: usize,
    /// The position at which this worker's next step starts.
    next_position: u64,
    /// Whether a worker could do the task just as well as the consumer's thread.
    is_worth_offering: bool,
    task: BackgroundTask<MadeBatch<B>>,
}

/// The task that makes one batch, and what is known of the batch before the task runs.
struct BatchWork<B> {
    task: BackgroundTask<MadeBatch<B>>,
    schema: SchemaRef,
    /// False if the batch is a slice of rows that are already in place.
    copies_rows: bool,
}

/// What a batch's task gives.
struct MadeBatch<B> {
    handover: Handover<B>,
    /// Those of its late columns. They count only if the batch is taken.
    warnings: Vec<(WarningKind, WarningCount)>,
}

fn batch_task<B: 'static>(
    work: impl FnOnce() -> Result<Handover<B>> + Send + 'static,
) -> BackgroundTask<MadeBatch<B>> {
    BackgroundTask::new(move || {
        let (handover, warnings) = WarningCounts::held_back(work);
        Ok(MadeBatch { handover: handover?, warnings })
    })
}

/// What is ready for the consumer.
struct FinishedBatch<B> {
    /// `None` at the end of the epoch.
    batch: Option<B>,
    step: Step,
}

/// The result of trying to plan one more batch.
enum PlanOutcome {
    /// A batch was added to the queue.
    Planned,
    /// The query has not yet given the rows that the batch needs.
    NotYet,
    /// This rank and worker have no more batches. No rank gets the epoch's last `left_out_rows` rows.
    End { left_out_rows: u64 },
}

/// The batches of one epoch. It ends after an error, and when its loader moves to another epoch.
/// Dropping it stops all work.
pub struct Epoch<B> {
    shared: Arc<LoaderShared<B>>,
    /// The loader's generation when this pass began. The pass is over once the loader has another.
    generation: u64,
    order: RowOrder,
    /// See [`super::EpochPosition::old_order`].
    old_order: bool,
    source: RowSource<B>,
    /// Where a streamed query tells how to make its late columns. `None` if it can have none.
    deferral: Option<Deferral>,
    /// What late columns are computed with.
    run: Arc<RunContext>,
    /// The position at which the step of the consumer's next batch starts.
    position: u64,
    /// The batch size with which the batches in `ahead` were planned.
    batch_size: usize,
    /// The planned batches, in the order in which they will be taken.
    ahead: VecDeque<PlannedBatch<B>>,
    /// The steps that wait for [`Self::confirm`], if the epoch [holds them back](Self::hold_back).
    unconfirmed: Option<VecDeque<Step>>,
    clock: Clock,
}

impl<B: 'static> Epoch<B> {
    /// Starts the loader's next pass. With no cache, this also starts the query.
    pub(super) fn begin(shared: Arc<LoaderShared<B>>) -> Self {
        let mut progress = shared.progress.lock();
        progress.begin_pass();
        let order = RowOrder::new(shared.settings.shuffle, shared.settings.seed, progress.current.epoch);
        let generation = progress.generation;
        let old_order = progress.current.old_order;
        let batch_size = progress.batch_size;
        let ranks = shared.settings.ranks;
        // Worker `n` starts `n` steps after the loader's position.
        let position = ranks.skip(progress.current.position, ranks.worker, batch_size);
        drop(progress);
        let clock = Clock::start(&shared.metrics, shared.query.thread_pool().current_num_threads());
        let keeps_order = order.is_sequential() && shared.block_scan.is_none();
        let deferral = shared.deferral(if keeps_order { Keeping::Briefly } else { Keeping::InPart });
        let run = Arc::new(RunContext {
            pool: shared.delivery.pool().clone(),
            metrics: shared.metrics.clone(),
            epoch_key: order.epoch_key(),
            ..RunContext::new(shared.query.thread_pool())
        });
        let source = if shared.block_scan.is_some() {
            RowSource::Blocks(None)
        } else if shared.cache == CacheMode::Off {
            // The rows of a shuffle window are all copied into batches, so pinning them would be a waste.
            let pool =
                if order.is_sequential() { shared.delivery.pool() } else { shared.delivery.ordinary_pool() };
            let mut rows = StreamedRows::new(shared.query.start(RunRequest {
                pool: pool.clone(),
                // Without a shuffle, chunks that end where batches end can be lent with no copy.
                row_multiple: if order.is_sequential() { batch_size } else { 1 },
                prefetch_bytes: shared.settings.prefetch_bytes,
                metrics: shared.metrics.clone(),
                old_order,
                epoch_key: run.epoch_key,
                deferral: deferral.clone(),
                ..RunRequest::new(shared.form.clone())
            }));
            rows.release_before(order.oldest_row(position));
            RowSource::Streamed(rows)
        } else {
            RowSource::Stored(None)
        };
        Self {
            shared,
            generation,
            order,
            old_order,
            source,
            deferral,
            run,
            position,
            batch_size,
            ahead: VecDeque::new(),
            unconfirmed: None,
            clock,
        }
    }

    fn start_blocks(&self) -> Result<BlockStream> {
        let LoaderShared { query, form, plan, settings, metrics, .. } = &*self.shared;
        let index = self.shared.block_index()?.expect("the loader has a block shuffle");
        let start_query = |assignment| {
            query.start(RunRequest {
                // The windows of all lanes may end at once, and their memory is needed again for the next
                // ones.
                pool: huge_page_pool(index.buffer_rows().saturating_mul(bytes_per_row(plan.schema.fields()))),
                prefetch_bytes: settings.prefetch_bytes,
                metrics: metrics.clone(),
                assignment: Arc::new(assignment),
                epoch_key: self.run.epoch_key,
                deferral: self.deferral.clone(),
                ..RunRequest::new(form.clone())
            })
        };
        Ok(BlockStream::new(&index, self.order, settings.ranks, self.batch_size, self.position, start_query))
    }

    /// How many positions the epoch is known to have. That is either its whole length, or enough to serve the
    /// positions before `end`.
    ///
    /// Without `wait`, the result is `None` if a streamed query has not got that far.
    fn known_length(&mut self, end: u64, wait: bool) -> Result<Option<u64>> {
        match &mut self.source {
            RowSource::Streamed(rows) => rows.read_until(self.order.rows_needed(end), wait),
            RowSource::Blocks(Some(blocks)) => blocks.read_until(end, wait),
            RowSource::Blocks(None) => {
                self.source = RowSource::Blocks(Some(self.start_blocks()?));
                self.known_length(end, wait)
            }
            RowSource::Stored(stored) => {
                let stored = match stored {
                    Some(stored) => stored,
                    None => stored.insert(self.shared.stored(self.old_order, self.run.epoch_key)?),
                };
                Ok(Some(self.shared.settings.epoch_rows.unwrap_or(stored.rows)))
            }
            RowSource::Ended => Ok(Some(0)),
        }
    }

    /// Plans the batch after those in `ahead`. `wait` says that the consumer needs this batch now, so
    /// the call blocks until its rows are there.
    fn plan(&mut self, wait: bool) -> Result<PlanOutcome> {
        let ranks = self.shared.settings.ranks;
        let step_start = self.ahead.back().map_or(self.position, |planned| planned.next_position);
        let full_step_end = ranks.skip(step_start, 1, self.batch_size);
        let Some(known_length) = self.known_length(full_step_end, wait)? else {
            return Ok(PlanOutcome::NotYet);
        };
        // The last step may be short, and a worker may have skipped past the end of the epoch.
        let step_end = full_step_end.min(known_length).max(step_start);
        let positions = match ranks.share(step_start..step_end, self.batch_size) {
            None => return Ok(PlanOutcome::End { left_out_rows: step_end - step_start }),
            Some(positions) if positions.is_empty() => return Ok(PlanOutcome::End { left_out_rows: 0 }),
            Some(positions) => positions,
        };
        let rows = (positions.end - positions.start) as usize;
        let BatchWork { task, schema, copies_rows } =
            self.work_for(step_start..step_end, positions, known_length);
        let bytes = rows * bytes_per_row(schema.fields());
        self.shared.progress.lock().fix_schema(schema)?;
        let is_large_copy = copies_rows && bytes >= MIN_BACKGROUND_BYTES;
        let is_worth_offering = self.shared.delivery.sends_ahead() || is_large_copy;
        if !wait && is_worth_offering {
            task.start_on(self.shared.query.thread_pool());
        }
        // The steps in between belong to the rank's other workers.
        let next_position = ranks.skip(step_end, ranks.workers - 1, self.batch_size);
        self.ahead.push_back(PlannedBatch { rows, bytes, next_position, is_worth_offering, task });
        Ok(PlanOutcome::Planned)
    }

    /// Creates the task that makes the batch at `positions`, this rank's share of `step`, and does not start
    /// it.
    fn work_for(&mut self, step: Range<u64>, positions: Range<u64>, known_length: u64) -> BatchWork<B> {
        let order = self.order;
        let (metrics, delivery, run) =
            (self.shared.metrics.clone(), self.shared.delivery.clone(), self.run.clone());
        let late = self.deferral.as_ref().and_then(Deferral::answer).filter(|late| late.has_any());
        let has_late_columns = late.is_some();
        let schema_of = |chunk: &RowChunk| match &late {
            Some(late) => late.schema(chunk.batch.schema_ref()),
            None => chunk.batch.schema(),
        };
        let deliver = {
            let (late, run) = (late.clone(), run.clone());
            move |mut batch: RecordBatch| {
                if let Some(late) = late {
                    batch = run.metrics.gather.time(|| late.batch(batch, &run))?;
                }
                run.metrics.transfer.time(|| delivery.stage(batch))
            }
        };
        match &mut self.source {
            RowSource::Blocks(Some(blocks)) => {
                let (chunk, gather) = blocks.batch(step, positions);
                let work = move || deliver(metrics.gather.time(|| gather(&run.pool))?);
                BatchWork { task: batch_task(work), schema: schema_of(chunk), copies_rows: true }
            }
            RowSource::Streamed(rows) => {
                let chunks =
                    rows.chunks_holding(order.oldest_row(positions.start)..order.rows_needed(positions.end));
                let lent =
                    if order.is_sequential() { chunks[0].lend(positions.clone(), &run.pool) } else { None };
                let schema = schema_of(&chunks[0]);
                let copies_rows = lent.is_none();
                // Other rows of these chunks may be lent, so the task must refer only to its own.
                let chunks = if order.is_sequential() && copies_rows {
                    chunks.iter().map(|chunk| Arc::new(chunk.part(&positions))).collect()
                } else {
                    chunks
                };
                let work = move || {
                    let batch = match lent {
                        Some(batch) => batch,
                        None if order.is_sequential() => {
                            metrics.gather.time(|| concatenate(&chunks, &run.pool))?
                        }
                        None => metrics.gather.time(|| {
                            gather_consecutive(&chunks, &order.rows(positions, known_length), &run.pool)
                        })?,
                    };
                    deliver(batch)
                };
                BatchWork { task: batch_task(work), schema, copies_rows: copies_rows || has_late_columns }
            }
            RowSource::Stored(Some(stored)) => {
                let schema = stored.schema.clone().expect("there is a row");
                let stored = stored.clone();
                let work = move || {
                    let rows = metrics.gather.time(|| match &stored.weights {
                        Some(weights) => {
                            positions.map(|position| weights.draw(order.uniform(position))).collect()
                        }
                        None => order.rows(positions, known_length),
                    });
                    stored.gatherer.fetch(&rows, &run)
                };
                BatchWork { task: batch_task(work), schema, copies_rows: true }
            }
            RowSource::Stored(None) | RowSource::Blocks(None) | RowSource::Ended => {
                unreachable!("`known_length` found rows")
            }
        }
    }

    /// Whether another batch may be planned. The queue is bounded both in batches and in bytes.
    fn has_room_ahead(&self) -> bool {
        let max_batches = self.shared.query.thread_pool().current_num_threads().min(8) + 3;
        // The first batch is about to be taken, so it does not count as prefetched.
        let bytes: usize = self.ahead.iter().skip(1).map(|planned| planned.bytes).sum();
        self.ahead.len() < max_batches && bytes < self.shared.settings.prefetch_bytes
    }

    /// Tops up the queue, and takes its first batch. At the end of the epoch, it breaks with the rows that are left out.
    fn next_planned(&mut self) -> Result<ControlFlow<u64, PlannedBatch<B>>> {
        if self.ahead.is_empty()
            && let PlanOutcome::End { left_out_rows } = self.plan(true)?
        {
            let has_no_rows = self.position == 0 && left_out_rows == 0;
            if has_no_rows && let Some(split) = &self.shared.settings.split {
                self.warn_of_empty_split(split);
            }
            return Ok(ControlFlow::Break(left_out_rows));
        }
        while self.has_room_ahead() {
            match self.plan(false)? {
                PlanOutcome::Planned => {}
                PlanOutcome::NotYet | PlanOutcome::End { .. } => break,
            }
        }
        match &mut self.source {
            RowSource::Streamed(rows) if !self.order.is_sequential() => {
                // Taking in what has arrived of the next window lets the query go on to fill it.
                let next_window = self.order.rows_needed(self.position.saturating_add(1)).saturating_add(1);
                rows.read_until(self.order.rows_needed(next_window), false)?;
            }
            RowSource::Blocks(Some(blocks)) => blocks.read_ahead(self.position)?,
            _ => {}
        }
        Ok(ControlFlow::Continue(self.ahead.pop_front().expect("one has been planned")))
    }

    /// Makes sure that `planned` has been made. While a worker is busy with it, this thread works on later
    /// batches rather than wait. The workers take tasks from the front of the queue, so it starts from the
    /// back.
    fn help_with(&self, planned: &PlannedBatch<B>) {
        let mut later_batches = self.ahead.iter().rev();
        while !planned.task.run_if_free() {
            let Some(later) = later_batches.next() else {
                break;
            };
            later.task.run_if_free();
        }
    }

    /// Queues the copies of this batch and then those of the next few, as far as they have been made.
    fn send_and_finish(&self, mut handover: Handover<B>) -> Result<B> {
        handover.send()?;
        for later in self.ahead.iter().take(BATCHES_SENT_AHEAD) {
            later.task.if_done(|made| made.handover.send()).transpose()?;
        }
        handover.finish()
    }

    /// Finishes `planned`, and moves this pass past it.
    fn hand_over(&mut self, planned: PlannedBatch<B>) -> Result<FinishedBatch<B>> {
        let MadeBatch { handover, warnings } = planned.task.finish()?;
        let batch = match self.shared.delivery.sends_ahead() {
            true => self.shared.metrics.transfer.time(|| self.send_and_finish(handover))?,
            false => handover.finish()?,
        };
        self.position = planned.next_position;
        match &mut self.source {
            RowSource::Streamed(rows) => rows.release_before(self.order.oldest_row(self.position)),
            RowSource::Blocks(Some(blocks)) => blocks.release_before(self.position),
            _ => {}
        }
        let step = Step::Batch { rows: planned.rows, next_position: planned.next_position, warnings };
        Ok(FinishedBatch { batch: Some(batch), step })
    }

    fn advance(&mut self) -> Result<FinishedBatch<B>> {
        let metrics = self.shared.metrics.clone();
        let planned = match metrics.serial_gather.time_on_cpu(|| self.next_planned())? {
            ControlFlow::Continue(planned) => planned,
            ControlFlow::Break(left_out_rows) => {
                return Ok(FinishedBatch { batch: None, step: Step::End { left_out_rows } });
            }
        };
        if planned.is_worth_offering {
            self.help_with(&planned);
        }
        metrics.serial_gather.time_on_cpu(|| self.hand_over(planned))
    }

    fn warn_of_empty_split(&self, split: &str) {
        let query = &self.shared.query;
        let splits = query.splits().unwrap_or_default();
        let splits: Vec<String> = splits.iter().map(|name| format!("'{name}'")).collect();
        query.warn(&match splits.is_empty() {
            true => format!("no row has the split '{split}'"),
            false => format!("no row has the split '{split}'. The splits are {}", splits.join(", ")),
        });
    }

    /// Tries the batch once more if `error` says that the cache entry is damaged, and returns any other
    /// error. A damaged entry has already removed its file, so loading the stored rows again rebuilds it.
    fn retry_if_cache_damaged(&mut self, error: Error) -> Result<FinishedBatch<B>> {
        if !matches!(self.source, RowSource::Stored(_)) || !error.can_restart() {
            return Err(error);
        }
        self.shared.query.warn(&format!("{error}, and is being rebuilt"));
        self.ahead.clear();
        self.source = RowSource::Stored(None);
        *self.shared.stored.lock() = None;
        self.advance()
    }
}

impl<B: 'static> Iterator for Epoch<B> {
    type Item = Result<B>;

    fn next(&mut self) -> Option<Self::Item> {
        let asked = Instant::now();
        let (generation, batch_size) = {
            let progress = self.shared.progress.lock();
            (progress.generation, progress.batch_size)
        };
        if generation != self.generation || matches!(self.source, RowSource::Ended) {
            self.source = RowSource::Ended;
            return None;
        }
        if batch_size != self.batch_size {
            self.batch_size = batch_size;
            self.ahead.clear();
            if let RowSource::Blocks(blocks) = &mut self.source {
                blocks.take_if(|blocks| !blocks.can_serve(batch_size, self.position));
            }
        }
        let outcome = self.advance().or_else(|error| self.retry_if_cache_damaged(error));
        if !matches!(outcome, Ok(FinishedBatch { batch: Some(_), .. })) {
            self.ahead.clear();
            self.source = RowSource::Ended;
        }
        let hand_on = |FinishedBatch { batch, step }| {
            match &mut self.unconfirmed {
                Some(steps) => steps.push_back(step),
                None => self.take(step, asked),
            }
            batch
        };
        outcome.map(hand_on).transpose()
    }
}
