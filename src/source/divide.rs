//! Divides a table into segments of whole rows for the tasks of a cluster, without any one machine reading
//! all of it.
//!
//! A Parquet file is cut between row groups, which its footer lists. Text is harder: a line starts either a
//! row or the rest of a quoted cell, and only the text before it can tell which. So a text file is divided
//! in three steps:
//!
//! 1. The file is cut into [`ByteRange`]s of equal size. Each is scanned on its own ([`scan_range`]), on the
//!    assumption that it starts outside quotes. The scan counts the lines, and finds whether the range ends
//!    inside quotes.
//! 2. If some range does end inside quotes, every range of that file is scanned again, on the assumption
//!    that it starts inside quotes.
//! 3. [`cut_at_row_starts`] walks the results in order. The file starts outside quotes, and how each range
//!    ends says which assumption is true of the next.
//!
//! ```text
//! range 0    1,plain       starts outside quotes, so a segment starts here
//!            2,"two        ends inside quotes
//! range 1    lines"        so the second scan is the true one, and this line belongs to row 2
//!            3,plain       the next segment starts here
//! ```
//!
//! A file that cannot be cut is left whole, as one segment.

use std::io::{BufRead, BufReader, Cursor, Read};
use std::ops::Range;

use colfeed_csv::{BufferPool, ChunkSize, RangeSummary, Splitter};
use serde::{Deserialize, Serialize};

use super::files::InputFile;
use super::text_form::TextInput;
use super::{RowGroup, Table};
use crate::error::{Error, Result};
use crate::exec::{RunContext, Segment};

/// How far [`next_line_start`] searches. A file with a longer line than this at a cut is left whole.
const MAX_SEARCH_BYTES: u64 = 16 << 20;

/// A part of a text file for [`scan_range`] to scan. It covers the lines that start within `bytes`, so
/// adjacent ranges neither overlap nor leave a gap. A range that lies within one long line is empty.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ByteRange {
    file: usize,
    bytes: Range<u64>,
    /// Whether to assume that the first line continues a quoted cell.
    starts_in_quotes: bool,
}

/// What [`scan_range`] found in a [`ByteRange`]: the offset of its first line, and a summary of its text.
/// `None` if the file cannot be cut there.
pub(crate) type ScannedRange = Option<(u64, RangeSummary)>;

/// A range, and what is in it if it starts outside quotes.
struct FirstScan {
    range: ByteRange,
    found: ScannedRange,
}

/// Returns segments that cover the table's files in order, each with its size in bytes. That size is
/// about `target_bytes` where a file can be cut.
///
/// `scan_all` must call [`scan_range`] for each range, on any machine, and return the results in the same
/// order. It is called twice, and may be given no ranges.
pub(crate) fn divide(
    table: &dyn Table,
    target_bytes: u64,
    run: &RunContext,
    mut scan_all: impl FnMut(&[ByteRange]) -> Result<Vec<ScannedRange>>,
) -> Result<Vec<(Segment, u64)>> {
    let files = table.origin().files();
    // Each file is one segment until a way to cut it is found.
    let mut segments_by_file: Vec<_> =
        files.iter().enumerate().map(|(at, file)| vec![(Segment::whole(at), file.bytes())]).collect();
    let mut ranges = Vec::new();
    let large: Vec<usize> = (0..files.len()).filter(|at| files[*at].bytes() > target_bytes).collect();
    for groups in table.row_groups(&large, &[], run)?.chunk_by(|one, other| one.file == other.file) {
        segments_by_file[groups[0].file] = cut_between_row_groups(groups, target_bytes);
    }
    for at in large {
        if let Some(form) = table.text_form(at)?
            && form.plain_text_start(&files[at])?.is_some()
        {
            for start in (0..files[at].bytes()).step_by(target_bytes as usize) {
                ranges.push(ByteRange {
                    file: at,
                    bytes: start..start + target_bytes,
                    starts_in_quotes: false,
                });
            }
        }
    }

    // Step 1: scan every range as if it started outside quotes.
    let results = scan_all(&ranges)?;
    let first_scans: Vec<_> =
        ranges.into_iter().zip(results).map(|(range, found)| FirstScan { range, found }).collect();
    let by_file = || first_scans.chunk_by(|one, other| one.range.file == other.range.file);

    // Step 2: where a cut may lie in a quoted cell, scan the file's ranges as if they started inside quotes.
    let quoted_ranges: Vec<_> = by_file()
        .filter(|scans| needs_second_scan(scans))
        .flatten()
        .map(|scan| ByteRange { starts_in_quotes: true, ..scan.range.clone() })
        .collect();
    let mut second_scans = scan_all(&quoted_ranges)?.into_iter();

    // Step 3: pick the true result for each range.
    for scans in by_file() {
        let rescanned = if needs_second_scan(scans) { scans.len() } else { 0 };
        let rescans: Vec<_> = second_scans.by_ref().take(rescanned).collect();
        let at = scans[0].range.file;
        if let Some(segments) = cut_at_row_starts(scans, &rescans, files[at].bytes()) {
            segments_by_file[at] = segments;
        }
    }
    Ok(segments_by_file.concat())
}

/// Whether some range of a file ends inside quotes. If none does, none starts inside them either, and the
/// first scans are all true.
fn needs_second_scan(scans: &[FirstScan]) -> bool {
    scans.iter().any(|scan| scan.found.is_some_and(|(_, summary)| summary.ends_in_quotes))
}

/// Joins consecutive row groups into segments of at most `target_bytes`, and returns each with its size.
/// A larger group is a segment of its own.
fn cut_between_row_groups(groups: &[RowGroup], target_bytes: u64) -> Vec<(Segment, u64)> {
    let mut segments: Vec<(Segment, u64)> = Vec::new();
    for group in groups {
        match segments.last_mut() {
            Some((last, bytes)) if *bytes + group.stored_bytes <= target_bytes => {
                last.range.end = group.rows.end;
                *bytes += group.stored_bytes;
            }
            _ => segments.push((group.segment(), group.stored_bytes)),
        }
    }
    segments
}

/// Cuts one file at the first true start of a row in each of its ranges, and returns each segment with
/// its size. `None` if some range cannot be cut, so that the file has to stay whole.
///
/// `second_scans` has one entry for each of `first_scans`, or is empty if no range ends inside quotes.
fn cut_at_row_starts(
    first_scans: &[FirstScan],
    second_scans: &[ScannedRange],
    file_bytes: u64,
) -> Option<Vec<(Segment, u64)>> {
    let file = first_scans[0].range.file;
    let mut segments: Vec<Segment> = Vec::new();
    // The true state at the start of the current range.
    let mut line = 1;
    let mut in_quotes = false;
    for (at, first_scan) in first_scans.iter().enumerate() {
        let true_scan = if in_quotes { second_scans[at] } else { first_scan.found };
        let (range_start, summary) = true_scan?;
        // The offset and the line of the first row that starts in this range.
        let row_start = if in_quotes {
            // The range opens with the rest of an earlier row, which is skipped. If that row fills the
            // range, there is no cut here. Its length includes the quote that `scan_range` put in front.
            summary.first_row.map(|(bytes, lines)| (range_start + (bytes - 1), line + lines))
        } else {
            Some((range_start, line))
        };
        // Long rows can lead several ranges to the same row start, or to the end of the file.
        if let Some((start, first_line)) = row_start
            && start < file_bytes
            && segments.last().is_none_or(|last| last.range.start < start)
        {
            if let Some(last) = segments.last_mut() {
                last.range.end = start;
            }
            segments.push(Segment { file, range: start..file_bytes, first_line });
        }
        line += summary.lines;
        in_quotes = summary.ends_in_quotes;
    }
    let with_size = |segment: Segment| {
        let bytes = segment.range.end - segment.range.start;
        (segment, bytes)
    };
    Some(segments.into_iter().map(with_size).collect())
}

/// Scans one range for its lines and quotes, without parsing any cell. It needs nothing from other ranges,
/// so it can run on any executor.
pub(crate) fn scan_range(table: &dyn Table, range: &ByteRange) -> Result<ScannedRange> {
    let file = &table.origin().files()[range.file];
    let Some(form) = table.text_form(range.file)? else {
        return Ok(None);
    };
    let start = next_line_start(file, range.bytes.start)?;
    let end = next_line_start(file, range.bytes.end)?;
    let (Some(start), Some(end)) = (start, end) else {
        return Ok(None);
    };
    let buffers = BufferPool::default();
    if start == 0 {
        // The first range never starts inside quotes. It must reach past the title and header lines,
        // because only the segment at offset 0 skips them.
        let segment = Segment { range: 0..end, ..Segment::whole(range.file) };
        let summary = form
            .splitter(&TextInput::new(file), &segment, ChunkSize::at_multiples_of(1), &buffers)?
            .summarize()?;
        return Ok((summary.lines > form.lines_before_data).then_some((start, summary)));
    }
    // A splitter starts outside quotes, so a quote in front of the text puts it inside a quoted cell.
    let opening_quote = Vec::from_iter(form.dialect.syntax.quote.filter(|_| range.starts_in_quotes));
    let text = Box::new(Cursor::new(opening_quote).chain(file.open_range(start..end)?));
    let mut summary = Splitter::new(text, &file.name, &form.dialect, ChunkSize::at_multiples_of(1), &buffers)
        .summarize()?;
    if start >= end {
        // In an empty range, the opening quote alone would count as a line.
        summary.lines = 0;
    }
    Ok(Some((start, summary)))
}

/// The first offset from `offset` on that is the start of the file, follows an LF, or is the end of the
/// file. `None` if there is none within [`MAX_SEARCH_BYTES`].
fn next_line_start(file: &InputFile, offset: u64) -> Result<Option<u64>> {
    if offset == 0 || offset >= file.bytes() {
        return Ok(Some(offset.min(file.bytes())));
    }
    // The search starts one byte early, since `offset` itself starts a line if that byte is an LF.
    let search_start = offset - 1;
    let mut window = BufReader::new(file.open_range(search_start..search_start + MAX_SEARCH_BYTES)?);
    let skipped = window.skip_until(b'\n').map_err(|cause| Error::io(&file.name, cause))? as u64;
    Ok((skipped < MAX_SEARCH_BYTES).then_some(search_start + skipped))
}
