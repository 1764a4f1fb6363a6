//! Keeps pinned memory from being reused while a GPU may still read it.
//!
//! A pool reuses a buffer as soon as it is dropped, but a GPU reads it later, when its stream gets there. So
//! each buffer is kept here until an event shows that the read is over.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use arrow::buffer::Buffer;
use bytes::Bytes;

use super::Backend;
use crate::error::Result;

/// The consumer waits for a read that has been unfinished for this many batches. Running further ahead of the
/// GPU would only pin more memory.
const MAX_BATCHES_IN_FLIGHT: u64 = 8;

struct Read<Event> {
    done: Arc<Event>,
    buffers: Vec<Buffer>,
    /// How many batches had been taken when the read was queued.
    queued_at: u64,
}

struct Reads<Event> {
    oldest_first: VecDeque<Read<Event>>,
    batches_taken: u64,
}

/// The reads that the GPUs of one loader have not been seen to finish.
pub(super) struct InFlight<K: Backend> {
    backend: Arc<K>,
    /// It is never locked during a call of the backend. In Python that needs the GIL, and a thread that holds
    /// the GIL may be dropping a mapped tensor, which needs this lock.
    reads: Mutex<Reads<K::Event>>,
}

impl<K: Backend> InFlight<K> {
    pub fn new(backend: Arc<K>) -> Self {
        Self { backend, reads: Mutex::new(Reads { oldest_first: VecDeque::new(), batches_taken: 0 }) }
    }

    fn reads(&self) -> MutexGuard<'_, Reads<K::Event>> {
        self.reads.lock().expect("nothing panics with it")
    }

    /// Keeps `buffers` until the GPU has reached `done`.
    pub fn hold(&self, buffers: Vec<Buffer>, done: Arc<K::Event>) {
        let mut reads = self.reads();
        let queued_at = reads.batches_taken;
        reads.oldest_first.push_back(Read { done, buffers, queued_at });
    }

    /// The same bytes, for a tensor that `stream` will read in place. Kernels may still be queued when that
    /// tensor is dropped, so the bytes are then held until `stream` has run them.
    pub fn held_after_drop(self: &Arc<Self>, bytes: Buffer, stream: K::Stream) -> Buffer {
        Bytes::from_owner(MappedBytes { bytes, stream, in_flight: self.clone() }).into()
    }

    /// Counts a batch, and gives back the memory of the reads that are over.
    pub fn release_for_next_batch(&self) -> Result<()> {
        self.reads().batches_taken += 1;
        loop {
            let reads = self.reads();
            let Some(oldest) = reads.oldest_first.front() else {
                return Ok(());
            };
            let is_overdue = reads.batches_taken - oldest.queued_at > MAX_BATCHES_IN_FLIGHT;
            let done = oldest.done.clone();
            drop(reads);
            if !self.backend.has_reached(&done, is_overdue)? {
                return Ok(());
            }
            // The read is dropped after the lock is, since freeing memory may call the backend's library.
            let over = self.reads().oldest_first.pop_front_if(|read| Arc::ptr_eq(&read.done, &done));
            drop(over);
        }
    }
}

impl<K: Backend> Drop for InFlight<K> {
    fn drop(&mut self) {
        let reads = std::mem::take(&mut self.reads().oldest_first);
        for Read { done, buffers, .. } in reads {
            if self.backend.has_reached(&done, true).is_err() {
                // The read may still happen, so the memory must never be used again.
                std::mem::forget(buffers);
            }
        }
    }
}

struct MappedBytes<K: Backend> {
    bytes: Buffer,
    stream: K::Stream,
    in_flight: Arc<InFlight<K>>,
}

impl<K: Backend> AsRef<[u8]> for MappedBytes<K> {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl<K: Backend> Drop for MappedBytes<K> {
    fn drop(&mut self) {
        let bytes = self.bytes.clone();
        match self.in_flight.backend.record(&self.stream) {
            Ok(done) => self.in_flight.hold(vec![bytes], Arc::new(done)),
            // There is no telling when the last read ends, so the memory must never be used again.
            Err(_) => std::mem::forget(bytes),
        }
    }
}
