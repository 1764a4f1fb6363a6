//! The first rows of a file, on which its layout is judged.

use std::collections::HashMap;
use std::io::{self, Read};

use colfeed_tensor::InstructionSet;

use crate::error::{Error, Result};
use crate::index::CellIndex;
use crate::{BufferPool, ChunkSize, Dialect, MAX_COLUMNS, Splitter, TextChunk};

/// About how much text the types are judged on.
pub(super) const SAMPLE_BYTES: usize = 1 << 20;
/// Sampling of rows stops at this many cells, so that a wide file does not delay the first batch.
const LAYOUT_CELLS: usize = 20 << 10;
/// How many rows are sampled even if they exceed `LAYOUT_CELLS`.
const MIN_ROWS: usize = 8;

/// A row of the sample.
pub(super) struct SampleRow<'a> {
    /// The cells without their quotes and padding.
    pub cells: Vec<&'a [u8]>,
    /// The cells as they stand in the file.
    pub written: Vec<&'a [u8]>,
    pub text: &'a [u8],
    pub line: u64,
    pub last_line: u64,
}

impl SampleRow<'_> {
    /// The number of cells up to and including the last one that is not empty.
    pub fn filled(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    pub fn is_quoted(&self, column: usize, dialect: &Dialect) -> bool {
        dialect.syntax.enclosed(self.written[column].trim_ascii()).is_some()
    }
}

/// Returns up to `max_rows` rows from the start of `chunk`, leaving out comments and rows of empty cells.
pub(super) fn sample_rows<'a>(
    chunk: &'a TextChunk,
    dialect: &Dialect,
    max_rows: usize,
) -> Vec<SampleRow<'a>> {
    let mut index = CellIndex::new(chunk, dialect.syntax, InstructionSet::best());
    let (mut rows, mut cells) = (Vec::new(), 0);
    while index.step() {
        let sampled = index.rows.iter().map(|row| SampleRow {
            cells: (0..row.cells).map(|column| index.bare_cell(row, column)).collect(),
            written: index.cells(row).collect(),
            text: index.line(row),
            line: row.line,
            last_line: row.last_line,
        });
        let is_content = |row: &SampleRow| {
            row.cells.len() > MAX_COLUMNS || row.filled() > 0 && Some(row.text[0]) != dialect.comment
        };
        for row in sampled.filter(is_content) {
            cells += row.cells.len();
            rows.push(row);
            if rows.len() >= max_rows || rows.len() >= MIN_ROWS && cells >= LAYOUT_CELLS {
                return rows;
            }
        }
    }
    rows
}

/// The most common value; of several, the one that comes first.
pub(super) fn mode(values: impl Iterator<Item = usize>) -> usize {
    let values: Vec<usize> = values.collect();
    let mut counts = HashMap::<usize, usize>::new();
    values.iter().for_each(|value| *counts.entry(*value).or_default() += 1);
    values.into_iter().rev().max_by_key(|value| counts[value]).unwrap_or(0)
}

/// A file whose first rows can be read more than once.
pub struct SniffInput<'a> {
    pub name: &'a str,
    /// Opens the file's text from the start.
    pub open: &'a dyn Fn() -> io::Result<Box<dyn Read + Send>>,
    pub buffers: &'a BufferPool,
}

impl SniffInput<'_> {
    pub(super) fn starts_with_line(&self, line: Option<&[u8]>) -> Result<bool> {
        let Some(line) = line else {
            return Ok(false);
        };
        let mut start = Vec::with_capacity(line.len() + 1);
        let read = (self.open)().and_then(|input| input.take(line.len() as u64 + 1).read_to_end(&mut start));
        read.map_err(|cause| Error::read(self.name, cause))?;
        Ok(matches!(start.strip_prefix(line), Some(b"\r" | b"\n")))
    }

    pub(super) fn splitter(&self, dialect: &Dialect, bytes: usize) -> Result<Splitter> {
        let chunk_size = ChunkSize { bytes, rows: usize::MAX, ..ChunkSize::at_multiples_of(MIN_ROWS) };
        let input = (self.open)().map_err(|cause| Error::read(self.name, cause))?;
        Ok(Splitter::new(input, self.name, dialect, chunk_size, self.buffers))
    }

    /// The first chunk after `skip` lines that has a row in it.
    pub(super) fn first_chunk(
        &self,
        dialect: &Dialect,
        skip: u64,
        bytes: usize,
    ) -> Result<Option<TextChunk>> {
        let mut splitter = self.splitter(dialect, bytes)?;
        splitter.skip_lines(skip)?;
        while let Some(chunk) = splitter.next_chunk()? {
            if !sample_rows(&chunk, dialect, 1).is_empty() {
                return Ok(Some(chunk));
            }
        }
        Ok(None)
    }
}
