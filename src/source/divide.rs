//! Divides a table into segments of whole rows, without reading it in one place.
//!
//! A line of text starts either a row or the rest of a quoted cell, and only the text before it can
//! tell which. So each stretch of a file is crossed on its own, under one assumption and if need be
//! the other, and the true chain is then followed from the file's start.

use std::io::{BufRead, BufReader, Read};
use std::ops::Range;

use colfeed_csv::{BufferPool, ChunkSize, RangeSummary, Splitter};
use serde::{Deserialize, Serialize};

use super::files::InputFile;
use super::{SplitPoints, Table, TableOrigin, TextForm};
use crate::error::{Error, Result};
use crate::exec::Segment;

/// A file with a longer line than this at a cut is left whole.
const MAX_SEARCH_BYTES: u64 = 16 << 20;

/// From the first line that starts in `bytes` to the first that starts after them.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ByteRange {
    file: usize,
    bytes: Range<u64>,
    starts_in_quotes: bool,
}

/// Where a stretch really starts, and what is in it. `None` if the file cannot be cut there.
pub(crate) type ScannedRange = Option<(u64, RangeSummary)>;

fn files(table: &dyn Table) -> &[InputFile] {
    match table.origin() {
        TableOrigin::Files(files) => files,
        TableOrigin::Memory(..) => &[],
    }
}

/// The segments in order, each with its size, which is about `target` bytes where it can be.
/// `cross_all` calls [`cross`] for each stretch, wherever it likes.
pub(crate) fn divide(
    table: &dyn Table,
    target: u64,
    mut cross_all: impl FnMut(&[ByteRange]) -> Result<Vec<ScannedRange>>,
) -> Result<Vec<(Segment, u64)>> {
    let files = files(table);
    let mut divided: Vec<_> =
        files.iter().enumerate().map(|(at, file)| vec![(Segment::whole(at), file.bytes())]).collect();
    let mut stretches = Vec::new();
    for (at, file) in files.iter().enumerate().filter(|(_, file)| file.bytes() > target) {
        match table.split_points(at)? {
            SplitPoints::RowGroups(groups) if !groups.is_empty() => {
                divided[at] = by_row_groups(at, &groups, target)
            }
            SplitPoints::Text(form) if is_plain_utf8(file, &form)? => {
                let stretch = |start: u64| ByteRange {
                    file: at,
                    bytes: start..start + target,
                    starts_in_quotes: false,
                };
                stretches.extend((0..file.bytes()).step_by(target as usize).map(stretch));
            }
            _ => {}
        }
    }
    let outside: Vec<_> = stretches.iter().cloned().zip(cross_all(&stretches)?).collect();
    let by_file = || outside.chunk_by(|one, other| one.0.file == other.0.file);
    let is_cut_in_quotes = |file: &[(ByteRange, ScannedRange)]| {
        file.iter().any(|(_, crossed)| crossed.is_some_and(|(_, found)| found.ends_in_quotes))
    };
    let again = by_file().filter(|file| is_cut_in_quotes(file)).flatten();
    let again: Vec<_> =
        again.map(|(stretch, _)| ByteRange { starts_in_quotes: true, ..stretch.clone() }).collect();
    let mut inside = cross_all(&again)?.into_iter();
    for file in by_file() {
        let inside: Vec<_> =
            inside.by_ref().take(if is_cut_in_quotes(file) { file.len() } else { 0 }).collect();
        let at = file[0].0.file;
        if let Some(segments) = follow(file, &inside, files[at].bytes()) {
            divided[at] = segments;
        }
    }
    Ok(divided.concat())
}

fn by_row_groups(file: usize, groups: &[(u64, u64)], target: u64) -> Vec<(Segment, u64)> {
    let (mut segments, mut first_line) = (Vec::<(Segment, u64)>::new(), 1);
    for ((rows, bytes), group) in groups.iter().zip(0..) {
        match segments.last_mut().filter(|(_, size)| size + bytes <= target) {
            Some((last, size)) => (last.range.end, *size) = (group + 1, *size + bytes),
            None => segments.push((Segment { file, range: group..group + 1, first_line }, *bytes)),
        }
        first_line += rows;
    }
    segments
}

fn is_plain_utf8(file: &InputFile, form: &TextForm) -> Result<bool> {
    let mut start = Vec::new();
    file.open_range(0..3)?.read_to_end(&mut start).map_err(|cause| Error::io(&file.name, cause))?;
    let encoding = encoding_rs::Encoding::for_bom(&start).map(|(encoding, _)| encoding).or(form.encoding);
    Ok(!file.is_compressed() && encoding.is_none_or(|encoding| encoding == encoding_rs::UTF_8))
}

/// Cuts one file at the first true row start of each stretch.
fn follow(
    outside: &[(ByteRange, ScannedRange)],
    inside: &[ScannedRange],
    bytes: u64,
) -> Option<Vec<(Segment, u64)>> {
    let file = outside[0].0.file;
    let (mut segments, mut line, mut in_quotes) = (Vec::<Segment>::new(), 1, false);
    for (at, (_, outside)) in outside.iter().enumerate() {
        let (start, crossing) = if in_quotes { inside[at] } else { *outside }?;
        // The first row was read with a quote in front of it.
        let skipped = if in_quotes {
            crossing.first_row.map(|(bytes, lines)| (bytes - 1, lines))
        } else {
            Some((0, 0))
        };
        let cut = skipped.map(|(bytes, lines)| (start + bytes, line + lines));
        let is_new = |(start, _): &(u64, u64)| {
            *start < bytes && segments.last().is_none_or(|last| last.range.start < *start)
        };
        if let Some((start, first_line)) = cut.filter(is_new) {
            segments.last_mut().into_iter().for_each(|last| last.range.end = start);
            segments.push(Segment { file, range: start..bytes, first_line });
        }
        (line, in_quotes) = (line + crossing.lines, crossing.ends_in_quotes);
    }
    Some(
        segments
            .into_iter()
            .map(|segment| (segment.clone(), segment.range.end - segment.range.start))
            .collect(),
    )
}

pub(crate) fn cross(table: &dyn Table, stretch: &ByteRange) -> Result<ScannedRange> {
    let (file, SplitPoints::Text(form)) = (&files(table)[stretch.file], table.split_points(stretch.file)?)
    else {
        return Ok(None);
    };
    let Some((start, end)) = line_start(file, stretch.bytes.start)?.zip(line_start(file, stretch.bytes.end)?)
    else {
        return Ok(None);
    };
    let buffers = BufferPool::default();
    if start == 0 {
        let segment = Segment { range: 0..end, ..Segment::whole(stretch.file) };
        let crossing = form.splitter(file, &segment, ChunkSize::at_multiples_of(1), &buffers)?.cross()?;
        return Ok((crossing.lines > form.lines_before_data).then_some((start, crossing)));
    }
    let opening: &[u8] = if stretch.starts_in_quotes { b"\"" } else { b"" };
    let text = Box::new(opening.chain(file.open_range(start..end)?));
    let mut crossing =
        Splitter::new(text, &file.name, &form.dialect, ChunkSize::at_multiples_of(1), &buffers).cross()?;
    // In an empty stretch, the opening quote alone would count as a line.
    crossing.lines *= u64::from(start < end);
    Ok(Some((start, crossing)))
}

/// The first offset from `at` on that follows an LF, or the end of the file.
fn line_start(file: &InputFile, at: u64) -> Result<Option<u64>> {
    if at == 0 || at >= file.bytes() {
        return Ok(Some(at.min(file.bytes())));
    }
    let mut window = BufReader::new(file.open_range(at - 1..at - 1 + MAX_SEARCH_BYTES)?);
    let length = window.skip_until(b'\n').map_err(|cause| Error::io(&file.name, cause))? as u64;
    Ok((length < MAX_SEARCH_BYTES).then_some(at - 1 + length))
}
