//! The consumer's end of a run: a queue that is bounded in bytes.

use std::pin::Pin;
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
use crate::exec::cancel::{CancellationToken, receive};

enum Message {
    /// With its share of the queue, which is given back when the batch is taken.
    Batch(RecordBatch, OwnedSemaphorePermit),
    End(Result<()>),
}

/// The batches of one run, in order. It ends after an error.
pub struct Batches {
    receiver: Option<Receiver<Message>>,
    waker: Arc<AtomicWaker>,
    token: CancellationToken,
    /// Disconnected when the run has ended.
    ended: Receiver<()>,
}

impl Query {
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
        let (query, send_batch, send_end) = (self.clone(), send.clone(), send.clone());
        let produce = async move || {
            let room = request.prefetch_bytes.clamp(1, u32::MAX as usize);
            let queue = Arc::new(Semaphore::new(room));
            let emit = async |batch: RecordBatch| {
                let bytes = batch.get_array_memory_size().clamp(room.div_ceil(1024), room) as u32;
                let share = queue.clone().acquire_many_owned(bytes).await.expect("never closed");
                send_batch(Message::Batch(batch, share));
            };
            query.drive(&request, emit).await
        };
        let (running, ended) = mpsc::channel();
        let end = move |outcome| {
            send_end(Message::End(outcome));
            drop(running);
        };
        self.0
            .engine
            .spawn(produce, token.clone(), end)
            .unwrap_or_else(|error| send(Message::End(Err(error))));
        Batches { receiver: Some(receiver), waker, token, ended }
    }
}

impl Batches {
    /// The next item if it is there already.
    pub(crate) fn poll(&mut self) -> Poll<Option<Result<RecordBatch>>> {
        match self.receiver.as_ref().map(Receiver::try_recv) {
            None => Poll::Ready(None),
            Some(Err(TryRecvError::Empty)) => Poll::Pending,
            Some(message) => Poll::Ready(self.open(message.ok())),
        }
    }

    fn open(&mut self, message: Option<Message>) -> Option<Result<RecordBatch>> {
        let outcome = match message {
            Some(Message::Batch(batch, _share)) => return Some(Ok(batch)),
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
        self.open(message)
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
