//! Carries a run's batches from its query thread to the consumer, through a queue that is bounded in bytes.
//!
//! The channel itself has no bound. A semaphore has one permit for each byte that may wait, and each batch
//! holds permits for its size until the consumer takes it.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::task::{Context, Poll};
use std::time::Duration;

use arrow::array::RecordBatch;
use futures::Stream;
use futures::task::AtomicWaker;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Query, RunRequest};
use crate::error::{Error, Result};
use crate::exec::Metrics;
use crate::exec::cancel::{CancellationToken, receive};

/// What the query thread sends to the consumer.
enum Message {
    /// A batch, with the permits for its room in the queue.
    Batch(RecordBatch, OwnedSemaphorePermit),
    End(Result<()>),
}

/// The batches of one run, in order. The iterator ends after an error, and dropping it stops the run.
pub struct Batches {
    /// `None` once the consumer has been given the end of the run, or an error.
    receiver: Option<Receiver<Message>>,
    /// Wakes a [`QueryStream`] when a message is sent.
    waker: Arc<AtomicWaker>,
    token: CancellationToken,
    /// Nothing is sent on this channel. It is disconnected when the run has ended.
    ended: Receiver<()>,
}

impl Query {
    /// Starts a run on a new query thread. If that thread cannot be started, the error is the first item.
    pub(crate) fn start(&self, request: RunRequest) -> Batches {
        let (sender, receiver) = mpsc::channel();
        let token = CancellationToken::new();
        let waker = Arc::new(AtomicWaker::new());
        let send = {
            let waker = waker.clone();
            move |message| {
                // An error here means only that the consumer has gone.
                let _ = sender.send(message);
                waker.wake();
            }
        };
        let query = self.clone();
        let (send_batch, send_end) = (send.clone(), send.clone());
        let produce = async move || {
            let capacity = request.prefetch_bytes.clamp(1, u32::MAX as usize);
            let queue = Arc::new(Semaphore::new(capacity));
            let emit = async |batch: RecordBatch| {
                // The lower bound keeps the queue to 1,024 batches. The upper bound lets a batch through
                // that is larger than the whole queue.
                let bytes = batch.get_array_memory_size().clamp(capacity.div_ceil(1024), capacity) as u32;
                let permits = queue.clone().acquire_many_owned(bytes).await.expect("never closed");
                send_batch(Message::Batch(batch, permits));
            };
            let mut running = pin!(query.drive(&request, emit));
            let Metrics { query: query_time, serial_query, .. } = &*request.metrics;
            poll_fn(|context| query_time.time(|| serial_query.time_on_cpu(|| running.as_mut().poll(context))))
                .await
        };
        let (running, ended) = mpsc::channel();
        let end = move |outcome| {
            send_end(Message::End(outcome));
            drop(running);
        };
        if let Err(error) = self.0.engine.spawn(produce, token.clone(), end) {
            send(Message::End(Err(error)));
        }
        Batches { receiver: Some(receiver), waker, token, ended }
    }
}

impl Batches {
    /// Returns the next item if it has arrived, and does not wait.
    pub(crate) fn poll(&mut self) -> Poll<Option<Result<RecordBatch>>> {
        match self.receiver.as_ref().map(Receiver::try_recv) {
            None => Poll::Ready(None),
            Some(Err(TryRecvError::Empty)) => Poll::Pending,
            Some(message) => Poll::Ready(self.item_of(message.ok())),
        }
    }

    /// Turns a message into the iterator's next item. `None` stands for a channel whose sender has gone.
    fn item_of(&mut self, message: Option<Message>) -> Option<Result<RecordBatch>> {
        let outcome = match message {
            Some(Message::Batch(batch, _permits)) => return Some(Ok(batch)),
            Some(Message::End(outcome)) => outcome,
            None => Err(Error::data("the query's thread stopped")),
        };
        self.receiver = None;
        outcome.err().map(Err)
    }
}

impl Iterator for Batches {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let message = receive(self.receiver.as_ref()?).unwrap_or_else(|error| Some(Message::End(Err(error))));
        self.item_of(message)
    }
}

impl Drop for Batches {
    fn drop(&mut self) {
        self.token.cancel();
        // Waiting lets the run give its warnings before the program moves on, or exits. A large
        // join can take long to notice, and is left to stop by itself.
        let _ = self.ended.recv_timeout(Duration::from_millis(500));
    }
}

/// The batches of one run, as an async stream.
pub struct QueryStream(pub(super) Batches);

impl Stream for QueryStream {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.waker.register(context.waker());
        self.0.poll()
    }
}
