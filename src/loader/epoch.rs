//! One pass over a loader.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use arrow::datatypes::SchemaRef;
use colfeed_tensor::bytes_per_row;

use super::chunks::gather_consecutive;
use super::order::RowOrder;
use super::stats::Clock;
use super::stored::StoredRows;
use super::streamed::StreamedRows;
use super::{CacheMode, Handover, LoaderShared};
use crate::error::{Error, Result};
use crate::exec::BackgroundTask;
use crate::query::RunRequest;

/// Below this, handing a batch to another thread costs more than putting it together.
const MIN_SHARED_BYTES: usize = 32 << 10;

enum RowSource<B> {
    Streamed(StreamedRows),
    /// `None` until the first batch is asked for.
    Stored(Option<Arc<StoredRows<B>>>),
    Ended,
}

/// A batch that is planned and not yet taken.
struct PlannedBatch<B> {
    rows: usize,
    bytes: usize,
    /// Where the next one starts, counted over all ranks.
    next: u64,
    task: BackgroundTask<Handover<B>>,
}

enum PlanOutcome {
    Batch,
    NotYet,
    /// With the number of last rows that no rank gets.
    End(u64),
}

/// The batches of one epoch. It ends after an error, and when its loader moves to another epoch.
/// Dropping it stops all work.
pub struct Epoch<B> {
    shared: Arc<LoaderShared<B>>,
    pass: u64,
    order: RowOrder,
    source: RowSource<B>,
    position: u64,
    batch_size: usize,
    ahead: VecDeque<PlannedBatch<B>>,
    clock: Clock,
}

impl<B: 'static> Epoch<B> {
    pub(super) fn begin(shared: Arc<LoaderShared<B>>) -> Self {
        let mut progress = shared.progress.lock();
        progress.begin_pass();
        let order = RowOrder::new(shared.settings.shuffle, shared.settings.seed, progress.place.epoch);
        let (pass, batch_size, ranks) = (progress.passes, progress.batch_size, shared.settings.ranks);
        let position = ranks.skip(progress.place.position, ranks.worker, batch_size);
        drop(progress);
        let clock = Clock::start(&shared.metrics);
        let source = if shared.cache == CacheMode::Off {
            let mut rows = StreamedRows::new(shared.query.start(RunRequest {
                pool: shared.delivery.pool().clone(),
                row_multiple: if order.is_sequential() { batch_size } else { 1 },
                prefetch_bytes: shared.settings.prefetch_bytes,
                metrics: shared.metrics.clone(),
                ..RunRequest::new(shared.form.clone())
            }));
            rows.release_before(order.oldest_row(position));
            RowSource::Streamed(rows)
        } else {
            RowSource::Stored(None)
        };
        Self { shared, pass, order, source, position, batch_size, ahead: VecDeque::new(), clock }
    }

    /// The length of the epoch, or enough of it to serve the positions before `end`.
    fn known_length(&mut self, end: u64, wait: bool) -> Result<Option<u64>> {
        match &mut self.source {
            RowSource::Streamed(rows) => rows.reach(self.order.rows_needed(end), wait),
            RowSource::Stored(stored) => {
                let stored = match stored {
                    Some(stored) => stored,
                    None => stored.insert(self.shared.stored()?),
                };
                Ok(Some(self.shared.settings.epoch_rows.unwrap_or(stored.rows)))
            }
            RowSource::Ended => Ok(Some(0)),
        }
    }

    /// Plans the batch after those in `ahead`.
    fn plan(&mut self, wait: bool) -> Result<PlanOutcome> {
        let ranks = self.shared.settings.ranks;
        let start = self.ahead.back().map_or(self.position, |step| step.next);
        let full = ranks.skip(start, 1, self.batch_size);
        let Some(known) = self.known_length(full, wait)? else {
            return Ok(PlanOutcome::NotYet);
        };
        let next = full.min(known).max(start);
        let own = match ranks.share(start..next, self.batch_size) {
            None => return Ok(PlanOutcome::End(next - start)),
            Some(own) if own.is_empty() => return Ok(PlanOutcome::End(0)),
            Some(own) => own,
        };
        let rows = (own.end - own.start) as usize;
        let (task, schema, copies) = self.task(own, known);
        let bytes = rows * bytes_per_row(schema.fields());
        self.shared.progress.lock().fix_schema(schema)?;
        if !wait && (self.shared.delivery.stages_ahead() || copies && bytes >= MIN_SHARED_BYTES) {
            task.start_on(self.shared.query.workers());
        }
        let next = ranks.skip(next, ranks.workers - 1, self.batch_size);
        self.ahead.push_back(PlannedBatch { rows, bytes, next, task });
        Ok(PlanOutcome::Batch)
    }

    /// The work for the batch at `positions`, its schema, and whether it has to copy rows.
    fn task(&self, positions: Range<u64>, known: u64) -> (BackgroundTask<Handover<B>>, SchemaRef, bool) {
        let (order, metrics) = (self.order, self.shared.metrics.clone());
        match &self.source {
            RowSource::Streamed(rows) => {
                let delivery = self.shared.delivery.clone();
                let chunks =
                    rows.holding(order.oldest_row(positions.start)..order.rows_needed(positions.end));
                let lent = order
                    .is_sequential()
                    .then(|| chunks[0].lend(positions.clone(), delivery.pool()))
                    .flatten();
                let (schema, copies) = (chunks[0].batch.schema(), lent.is_none());
                let chunks = match order.is_sequential() && copies {
                    true => chunks.iter().map(|chunk| Arc::new(chunk.part(&positions))).collect(),
                    false => chunks,
                };
                let work = move || {
                    let copy = || gather_consecutive(&chunks, &order.rows(positions, known), delivery.pool());
                    let batch = lent.map_or_else(|| metrics.gather.time(copy), Ok)?;
                    metrics.transfer.time(|| delivery.stage(batch))
                };
                (BackgroundTask::new(work), schema, copies)
            }
            RowSource::Stored(Some(stored)) => {
                let (schema, stored) = (stored.schema.clone().expect("there is a row"), stored.clone());
                let work = move || {
                    let rows = metrics.gather.time(|| match &stored.weights {
                        Some(weights) => {
                            positions.map(|position| weights.draw(order.uniform(position))).collect()
                        }
                        None => order.rows(positions, known),
                    });
                    stored.source.fetch(&rows, &metrics)
                };
                (BackgroundTask::new(work), schema, true)
            }
            RowSource::Stored(None) | RowSource::Ended => unreachable!("`known_length` found rows"),
        }
    }

    fn has_room_ahead(&self) -> bool {
        let most = self.shared.query.workers().current_num_threads().min(8) + 3;
        let bytes: usize = self.ahead.iter().skip(1).map(|step| step.bytes).sum();
        self.ahead.len() < most && bytes < self.shared.settings.prefetch_bytes
    }

    fn advance(&mut self) -> Result<Option<(B, usize)>> {
        if self.ahead.is_empty()
            && let PlanOutcome::End(left_out) = self.plan(true)?
        {
            if let (Some(split), 0, 0) = (&self.shared.settings.split, self.position, left_out) {
                self.warn_of_empty_split(split);
            }
            self.shared.progress.lock().finish_epoch(left_out);
            return Ok(None);
        }
        while self.has_room_ahead() && matches!(self.plan(false)?, PlanOutcome::Batch) {}
        let step = self.ahead.pop_front().expect("planned above");
        // Rather than wait for a worker to finish this batch, work on a later one.
        let mut later = self.ahead.iter().rev();
        while !step.task.run_if_free() && later.next().inspect(|step| _ = step.task.run_if_free()).is_some() {
        }
        let batch = step.task.finish()?()?;
        self.position = step.next;
        self.shared.progress.lock().place.position = step.next;
        if let RowSource::Streamed(rows) = &mut self.source {
            rows.release_before(self.order.oldest_row(self.position));
        }
        Ok(Some((batch, step.rows)))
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

    /// A damaged cache entry has removed itself, so asking again rebuilds it.
    fn after_damage(&mut self, error: Error) -> Result<Option<(B, usize)>> {
        if !matches!(self.source, RowSource::Stored(_)) || !error.can_restart() {
            return Err(error);
        }
        self.shared.query.warn(&format!("{error}, and is being rebuilt"));
        self.ahead.clear();
        (self.source, *self.shared.stored.lock()) = (RowSource::Stored(None), None);
        self.advance()
    }
}

impl<B: 'static> Iterator for Epoch<B> {
    type Item = Result<B>;

    fn next(&mut self) -> Option<Self::Item> {
        let asked = Instant::now();
        let (passes, batch_size) = {
            let progress = self.shared.progress.lock();
            (progress.passes, progress.batch_size)
        };
        if passes != self.pass || matches!(self.source, RowSource::Ended) {
            self.source = RowSource::Ended;
            return None;
        }
        if batch_size != self.batch_size {
            self.batch_size = batch_size;
            self.ahead.clear();
        }
        let outcome = self.advance().or_else(|error| self.after_damage(error)).transpose();
        let rows = outcome.as_ref().and_then(|outcome| Some(outcome.as_ref().ok()?.1));
        if rows.is_none() {
            self.ahead.clear();
            self.source = RowSource::Ended;
        }
        self.clock.record(asked, rows, &self.shared.metrics, &mut self.shared.progress.lock().stats);
        outcome.map(|outcome| outcome.map(|(batch, _)| batch))
    }
}
