//! The part of a query's input that one task of a cluster reads.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Whole rows of one file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Segment {
    pub file: usize,
    /// Bytes of a text file, and row groups of a Parquet file. It may reach past the end.
    pub range: Range<u64>,
    pub first_line: u64,
}

impl Segment {
    pub const EVERYTHING: Range<u64> = 0..u64::MAX;

    pub fn whole(file: usize) -> Self {
        Self { file, range: Self::EVERYTHING, first_line: 1 }
    }
}

/// What each divided scan reads, by its name. Any other scan reads everything.
pub(crate) type ScanAssignment = Vec<(String, Vec<Segment>)>;
