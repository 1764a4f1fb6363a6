//! The syntax of a line: `label [qid:n] index:value ... [# comment]`.

use colfeed_common::excerpt;
use colfeed_csv::TextChunk;
use colfeed_tensor::{CellValue, Element, parse_integer, parse_number};

/// One line, of which only the label and the query id have been parsed. An error is a message for the user.
pub(super) struct SparseRow<'a> {
    pub label: &'a [u8],
    pub query_id: Option<i64>,
    entries: &'a [u8],
}

/// The lines that hold a row, without their comments, and each with its number.
pub(super) fn row_lines(chunk: &TextChunk) -> impl Iterator<Item = (&[u8], u64)> {
    let texts =
        chunk.lines().map(|line| line[..memchr::memchr(b'#', line).unwrap_or(line.len())].trim_ascii());
    texts.zip(chunk.first_line..).filter(|(text, _)| !text.is_empty())
}

fn first_word(text: &[u8]) -> (&[u8], &[u8]) {
    let (word, rest) = text.split_at(text.iter().position(u8::is_ascii_whitespace).unwrap_or(text.len()));
    (word, rest.trim_ascii_start())
}

pub(super) fn number<T: Element>(text: &[u8]) -> Result<T, String> {
    match parse_number(text) {
        CellValue::Value(value) | CellValue::Rounded(value) => Ok(value),
        CellValue::Missing if let Some(nan) = T::NAN => Ok(nan),
        CellValue::DoesNotFit => Err(format!("{} does not fit {}", excerpt(text), T::DTYPE)),
        _ => Err(format!("{} is not a number", excerpt(text))),
    }
}

impl<'a> SparseRow<'a> {
    pub fn of(line: &'a [u8]) -> Result<Self, String> {
        let (label, mut entries) = first_word(line);
        if label.contains(&b':') || label.contains(&b',') {
            return Err(format!("{} does not start with one label, as a row of LIBSVM must", excerpt(line)));
        }
        let mut query_id = None;
        if let Some(rest) = entries.strip_prefix(b"qid:") {
            let (id, rest) = first_word(rest);
            (query_id, entries) = (Some(number(id)?), rest);
        }
        Ok(Self { label, query_id, entries })
    }

    pub fn has_whole_label(&self) -> bool {
        matches!(parse_number::<i64>(self.label), CellValue::Value(_))
    }

    /// Each index, with the text of its value.
    #[inline]
    pub fn entries(&self) -> impl Iterator<Item = Result<(usize, &'a [u8]), String>> {
        self.entries.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).map(split_entry)
    }

    /// The first and the last index, which are the smallest and the largest in a row that is in order.
    pub fn index_range(&self) -> Result<Option<(usize, usize)>, String> {
        let Some(first) = self.entries().next() else {
            return Ok(None);
        };
        let last = self.entries.rsplit(u8::is_ascii_whitespace).next().expect("a split has a part");
        Ok(Some((first?.0, split_entry(last)?.0)))
    }
}

#[inline]
fn split_entry(word: &[u8]) -> Result<(usize, &[u8]), String> {
    let split = word
        .iter()
        .position(|byte| *byte == b':')
        .and_then(|colon| Some((usize::try_from(parse_integer(&word[..colon])?).ok()?, &word[colon + 1..])));
    split.ok_or_else(|| format!("{} is not of the form index:value", excerpt(word)))
}

/// Whether `lines`, of which the last may have been cut off, start like rows. Times of day and scores are pairs too,
/// so some line must have several, and some value must not have two digits.
pub(in crate::source) fn are_libsvm_rows<'a>(lines: impl Iterator<Item = &'a [u8]>) -> bool {
    let (mut has_several, mut is_unlike_time) = (false, false);
    let is_number = |text: &[u8]| number::<f64>(text).is_ok() && !matches!(text, [b'0', b'0'..=b'9', ..]);
    for line in lines {
        let Some(row) = SparseRow::of(line).ok().filter(|row| number::<f64>(row.label).is_ok()) else {
            return false;
        };
        let Ok(entries) = row.entries().take(3).collect::<Result<Vec<_>, _>>() else {
            return false;
        };
        if !entries.iter().all(|(_, value)| is_number(value)) {
            return false;
        }
        has_several |= entries.len() > 1;
        is_unlike_time |= entries.iter().any(|(_, value)| value.len() != 2);
        if has_several && is_unlike_time {
            return true;
        }
    }
    false
}
