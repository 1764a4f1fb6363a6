//! Starts to fetch the next segments that begin in the middle of remote text files.
//!
//! A block shuffle reads many short segments from all over its input. If each were asked for only when its turn
//! came, the scan would spend nearly all of its time waiting for round trips.

use std::collections::{HashMap, HashSet};
use std::io::Read;

use super::FILES_AHEAD;
use super::files::InputFile;
use crate::exec::Segment;

#[derive(Default)]
pub(super) struct SegmentsAhead {
    /// The first segment that has not been looked at.
    next: usize,
    /// The readers that have been started and not taken, by segment.
    readers: HashMap<usize, Box<dyn Read + Send>>,
    /// The files whose first bytes have been asked for. Those are needed once, to find a file's layout.
    files_begun: HashSet<usize>,
}

impl SegmentsAhead {
    /// Starts the segments that follow the one `at`, and returns that one's reader if it has one.
    pub fn take(
        &mut self,
        files: &[InputFile],
        segments: &[Segment],
        at: usize,
    ) -> Option<Box<dyn Read + Send>> {
        while self.next < segments.len().min(at + FILES_AHEAD) {
            let Segment { file, range, .. } = &segments[self.next];
            if range.start > 0
                && let Some(reader) = files[*file].start_remote_range(range.clone())
            {
                self.readers.insert(self.next, reader);
                if self.files_begun.insert(*file) {
                    files[*file].prefetch();
                }
            }
            self.next += 1;
        }
        self.readers.remove(&at)
    }
}
