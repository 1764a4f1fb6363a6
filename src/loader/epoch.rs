//! One pass over a loader.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::chunks::gather;
use super::order::Order;
use super::stats::Clock;
use super::streamed::Streamed;
use super::task::Task;
use super::{Handover, Shared};
use crate::error::{Error, Result};
use crate::query::Request;
use crate::tensor::row_bytes;

/// Below this, handing a batch to another thread costs more than putting it together.
const SMALLEST_SHARED_BYTES: usize = 32 << 10;

/// A batch that is planned and not yet taken.
struct Step<B> {
    rows: usize,
    bytes: usize,
    /// The position after it.
    next: u64,
    task: Task<Handover<B>>,
}

/// The batches of one epoch. It ends after an error, and when its loader starts another.
/// Dropping it stops all work.
pub struct Epoch<B> {
    shared: Arc<Shared<B>>,
    pass: u64,
    order: Order,
    /// `None` once the epoch has ended.
    source: Option<Streamed>,
    /// How many positions the consumer has taken.
    position: u64,
    batch_size: usize,
    ahead: VecDeque<Step<B>>,
    clock: Clock,
}

impl<B: 'static> Epoch<B> {
    pub(super) fn begin(shared: Arc<Shared<B>>) -> Self {
        let mut progress = shared.progress.lock();
        let order = Order::new(shared.settings.shuffle, shared.settings.seed, progress.next_epoch);
        progress.next_epoch = progress.next_epoch.wrapping_add(1);
        progress.passes += 1;
        progress.stats = Default::default();
        let (pass, batch_size) = (progress.passes, progress.batch_size);
        drop(progress);
        let clock = Clock::start(&shared.meters);
        let request = Request {
            form: shared.form.clone(),
            pool: shared.delivery.pool().clone(),
            row_multiple: if order.is_sequential() { batch_size } else { 1 },
            prefetch_bytes: shared.settings.prefetch_bytes,
            meters: shared.meters.clone(),
        };
        let source = Some(Streamed::new(shared.query.start(request)));
        Self { shared, pass, order, source, position: 0, batch_size, ahead: VecDeque::new(), clock }
    }

    /// Plans the batch after those in `ahead`. Returns false at the end, or if it would have to wait.
    fn plan(&mut self, wait: bool) -> Result<bool> {
        let Some(source) = &mut self.source else {
            return Ok(false);
        };
        let (order, shared) = (self.order, self.shared.clone());
        let start = self.ahead.back().map_or(self.position, |step| step.next);
        let full = start.saturating_add(self.batch_size as u64);
        let Some(known) = source.reach(order.rows_needed(full), wait)? else {
            return Ok(false);
        };
        let end = full.min(known);
        if end <= start || end < full && shared.settings.drop_last {
            return Ok(false);
        }
        let chunks = source.holding(order.oldest_row(start)..order.rows_needed(end));
        let schema = chunks[0].batch.schema();
        let mut progress = shared.progress.lock();
        if progress.schema != schema && progress.schema_is_fixed {
            return Err(Error::data(
                "a column's type was widened after batches were handed out. Build the loader again",
            ));
        }
        let rows = (end - start) as usize;
        let bytes = rows * schema.fields().iter().map(|field| row_bytes(field.data_type())).sum::<usize>();
        (progress.schema, progress.schema_is_fixed) = (schema, true);
        drop(progress);

        let lent =
            order.is_sequential().then(|| chunks[0].lend(start..end, shared.delivery.pool())).flatten();
        let start_now = shared.delivery.stages_ahead() || lent.is_none() && bytes >= SMALLEST_SHARED_BYTES;
        let task = Task::new(move || {
            let copy = || gather(&chunks, &order.rows(start..end, known), shared.delivery.pool());
            let batch = lent.map_or_else(|| shared.meters.gather.time(copy), Ok)?;
            shared.meters.transfer.time(|| shared.delivery.stage(batch))
        });
        if start_now && !wait {
            task.start_on(self.shared.query.workers());
        }
        self.ahead.push_back(Step { rows, bytes, next: end, task });
        Ok(true)
    }

    fn has_room_ahead(&self) -> bool {
        let most = self.shared.query.workers().current_num_threads().min(8) + 3;
        let bytes: usize = self.ahead.iter().skip(1).map(|step| step.bytes).sum();
        self.ahead.len() < most && bytes < self.shared.settings.prefetch_bytes
    }

    fn advance(&mut self) -> Result<Option<(B, usize)>> {
        if self.ahead.is_empty() && !self.plan(true)? {
            return Ok(None);
        }
        while self.has_room_ahead() && self.plan(false)? {}
        let step = self.ahead.pop_front().expect("planned above");
        // Rather than wait for a worker to finish this batch, work on a later one.
        let mut later = self.ahead.iter().rev();
        while !step.task.run_if_free() && later.next().inspect(|step| _ = step.task.run_if_free()).is_some() {
        }
        let batch = step.task.finish()?()?;
        self.position = step.next;
        if let Some(source) = &mut self.source {
            source.release_before(self.order.oldest_row(self.position));
        }
        Ok(Some((batch, step.rows)))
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
        if passes != self.pass || self.source.is_none() {
            self.source = None;
            return None;
        }
        if batch_size != self.batch_size {
            self.batch_size = batch_size;
            self.ahead.clear();
        }
        let outcome = self.advance().transpose();
        let rows = outcome.as_ref().and_then(|outcome| Some(outcome.as_ref().ok()?.1));
        if rows.is_none() {
            self.ahead.clear();
            self.source = None;
        }
        self.clock.record(asked, rows, &self.shared.meters, &mut self.shared.progress.lock().stats);
        outcome.map(|outcome| outcome.map(|(batch, _)| batch))
    }
}
