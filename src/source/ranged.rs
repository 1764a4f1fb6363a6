//! Lets all the workers read one text file at once.
//!
//! A worker *claims* the next chunk, which gives it a number and a guess of where that chunk lies. It reads
//! and scans that window by itself, and hands it in. The chunks are then cut in order, which takes about a
//! microsecond each, by whichever worker has handed in the window that was missing. A worker waits only for
//! those that claimed before it, and they are already at work.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use colfeed_csv::{RangeSplitter, RangedText, TextChunk, Window};

use crate::error::{Error, Result};
use crate::exec::{Metrics, untimed};

/// One segment of a file, shared among the workers that read it.
pub(super) struct SharedSplitter {
    source: Arc<RangedText>,
    state: Mutex<SplitState>,
    /// Signalled when more chunks have been cut, or no more will be.
    progress: Condvar,
}

struct SplitState {
    splitter: RangeSplitter,
    /// How many chunks have been claimed, and how many of those have been cut.
    claimed: usize,
    cut: usize,
    /// By their number, the windows that wait to be cut, and the chunks that wait for their worker.
    windows: HashMap<usize, Window>,
    chunks: HashMap<usize, Result<Option<TextChunk>>>,
    /// The number of the first chunk that has failed or been given up. No later one can be cut.
    first_lost: usize,
}

/// The duty to read one chunk.
pub(super) struct Claim {
    shared: Arc<SharedSplitter>,
    number: usize,
    window: Range<u64>,
    is_handed_in: bool,
}

impl SharedSplitter {
    pub fn new(splitter: RangeSplitter) -> Arc<Self> {
        let source = splitter.source.clone();
        let (windows, chunks) = (HashMap::new(), HashMap::new());
        let state = SplitState { splitter, claimed: 0, cut: 0, windows, chunks, first_lost: usize::MAX };
        Arc::new(Self { source, state: state.into(), progress: Condvar::new() })
    }

    fn lock(&self) -> MutexGuard<'_, SplitState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait<'s>(&self, state: MutexGuard<'s, SplitState>) -> MutexGuard<'s, SplitState> {
        untimed(|| self.progress.wait(state).unwrap_or_else(PoisonError::into_inner))
    }

    /// Returns `None` once all of the segment has been cut, or a claim has failed.
    pub fn claim(self: &Arc<Self>) -> Option<Claim> {
        let mut state = self.lock();
        while state.first_lost == usize::MAX {
            let number = state.claimed;
            if let Some(window) = state.splitter.guess_window(number - state.cut) {
                state.claimed += 1;
                return Some(Claim { shared: self.clone(), number, window, is_handed_in: false });
            }
            if state.cut == number {
                break;
            }
            // The open claims probably cover the rest, but only their cuts can show that.
            state = self.wait(state);
        }
        None
    }

    /// The rows that have been cut, with those that the splitter was told came before.
    pub fn rows_before(&self) -> usize {
        self.lock().splitter.rows_before
    }
}

impl Claim {
    /// Returns the chunk, or `None` if earlier chunks have reached the end of the segment.
    pub fn read(mut self, metrics: &Metrics) -> Result<Option<TextChunk>> {
        let shared = self.shared.clone();
        let window = shared.source.read_window(self.window.clone())?;
        let mut state = shared.lock();
        state.windows.insert(self.number, window);
        if state.cut == self.number {
            metrics.serial_read.time_on_cpu(|| state.cut_windows());
            shared.progress.notify_all();
        }
        self.is_handed_in = true;
        loop {
            if let Some(chunk) = state.chunks.remove(&self.number) {
                return chunk;
            }
            if state.first_lost < self.number {
                // The scan ends with the error of that earlier chunk, so nobody sees this one.
                return Err(Error::io_message(&shared.source.file, "an earlier chunk could not be read"));
            }
            state = shared.wait(state);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.is_handed_in {
            let mut state = self.shared.lock();
            state.first_lost = state.first_lost.min(self.number);
            self.shared.progress.notify_all();
        }
    }
}

impl SplitState {
    /// Cuts chunks for as long as the next one's window is there.
    fn cut_windows(&mut self) {
        while self.cut < self.first_lost
            && let Some(window) = self.windows.remove(&self.cut)
        {
            let chunk = self.splitter.next_chunk(window).map_err(Error::from);
            if chunk.is_err() {
                self.first_lost = self.cut;
            }
            self.chunks.insert(self.cut, chunk);
            self.cut += 1;
        }
    }
}
