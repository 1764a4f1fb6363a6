//! The part of a query's input that one run reads: a task of a cluster, or a rank's epoch of a block shuffle.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A run of consecutive whole rows in one file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Segment {
    /// The file's index among its table's files.
    pub file: usize,
    /// A range of bytes in a text file, or of rows, from 0, in a Parquet file. It may reach past the file's end.
    pub range: Range<u64>,
    /// The number of the segment's first line in the file (in Parquet, of its first row), counted from 1.
    pub first_line: u64,
}

impl Segment {
    pub const EVERYTHING: Range<u64> = 0..u64::MAX;

    pub fn whole(file: usize) -> Self {
        Self { file, range: Self::EVERYTHING, first_line: 1 }
    }

    /// Some rows of a Parquet file.
    pub fn of_rows(file: usize, rows: Range<u64>) -> Self {
        Self { file, first_line: rows.start + 1, range: rows }
    }
}

/// A run's *share* of the input: the name of each scan that is divided, with the segments that it reads in this
/// run, in order. A scan that is not listed reads its whole table.
pub(crate) type ScanAssignment = Vec<(String, Vec<Segment>)>;
