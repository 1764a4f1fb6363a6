//! Finds the delimiter and the decimal mark.

use colfeed_tensor::{CellValue, InstructionSet, parse_number};

use crate::cell::bare;
use crate::index::CellIndex;
use crate::sniff::{SampleRow, mode, sample_rows};
use crate::{CsvOptions, Delimiter, Dialect, TextChunk};

/// Of candidates that do equally well, the first wins: commas are the likeliest to be data.
const CANDIDATES: [u8; 4] = *b"\t;|,";
/// A wide row says all that it has to say in its first cells.
const CELLS_JUDGED: usize = 256;

/// How a candidate splits the sample.
struct DelimiterScore {
    /// The share of rows that have the usual number of cells.
    regular: f64,
    /// The share of cells that are numbers.
    numeric: f64,
    first_row_fits: bool,
}

impl DelimiterScore {
    /// `None` if most rows are not split at all.
    fn of(lines: &TextChunk, delimiter: Delimiter, options: &CsvOptions) -> Option<Self> {
        let dialect = Dialect { comment: options.comment, ..Dialect::new(delimiter) };
        let rows = sample_rows(lines, &dialect, 64);
        let cells =
            |row: &SampleRow| if delimiter == Delimiter::Spaces { row.filled() } else { row.cells.len() };
        let usual = mode(rows.iter().map(cells).filter(|cells| *cells > 1));
        let first = rows.iter().position(|row| cells(row) > 1)?;
        // Title lines above the table do not count against it, unless there is little else.
        let table = &rows[if rows.len() - first > 1 { first } else { 0 }..];
        let split = table.iter().filter(|row| cells(row) > 1).count();
        if first > 0 && 2 * split <= table.len() {
            return None;
        }
        let judged: Vec<&[u8]> = table
            .iter()
            .flat_map(|row| row.cells.iter().take(CELLS_JUDGED))
            .map(|cell| bare(cell))
            .filter(|cell| !cell.is_empty())
            .collect();
        let numbers = judged.iter().filter(|cell| is_number(cell) || decimals_after(b',', cell).is_some());
        Some(Self {
            regular: table.iter().filter(|row| cells(row) == usual).count() as f64 / table.len() as f64,
            numeric: numbers.count() as f64 / judged.len().max(1) as f64,
            first_row_fits: cells(&rows[0]) == usual,
        })
    }

    fn is_flawless(&self) -> bool {
        self.regular == 1.0 && self.first_row_fits
    }

    fn score(&self) -> f64 {
        self.regular + self.numeric + if self.first_row_fits { 0.25 } else { 0.0 }
    }
}

/// Also returns another delimiter, if one fits just as evenly.
pub(crate) fn find_delimiter(lines: &TextChunk, options: &CsvOptions) -> (Delimiter, Option<Delimiter>) {
    let present = |byte: &u8| memchr::memchr(*byte, lines.text.content()).is_some();
    let candidates = CANDIDATES.into_iter().filter(present).map(Delimiter::Byte);
    let mut splits: Vec<(Delimiter, DelimiterScore)> = candidates
        .filter_map(|delimiter| Some((delimiter, DelimiterScore::of(lines, delimiter, options)?)))
        .collect();
    if options.decimal == Some(b',') {
        // One column of decimal commas splits as neatly as two of integers, but for its header.
        splits.retain(|(delimiter, split)| {
            *delimiter != Delimiter::Byte(b',')
                || split.first_row_fits && (split.numeric < 1.0 || present(&b'"'))
        });
    }
    // A cell that holds a list can be split too, but not in step with the header.
    let flawless = splits.iter().any(|(_, split)| split.is_flawless());
    splits.retain(|(_, split)| split.is_flawless() || !flawless);
    // Text has spaces in it, so they separate cells only where that lays bare some numbers.
    let others_fit = flawless || splits.iter().any(|(_, split)| split.regular > 0.5 && split.numeric > 0.0);
    let spaces =
        (present(&b' ') && !others_fit).then(|| DelimiterScore::of(lines, Delimiter::Spaces, options));
    let convincing = |split: &DelimiterScore| {
        split.numeric > 0.6
            || split.first_row_fits && split.regular > 0.9 && split.numeric > 0.0 && splits.is_empty()
    };
    let spaces = spaces.flatten().filter(convincing);
    splits.extend(spaces.map(|split| (Delimiter::Spaces, split)));

    let best = splits.iter().rev().max_by(|one, other| one.1.score().total_cmp(&other.1.score()));
    let unsplit = Delimiter::Byte(if options.decimal == Some(b',') { b';' } else { b',' });
    let best = best.map_or(unsplit, |(delimiter, _)| *delimiter);
    (best, splits.iter().map(|(delimiter, _)| *delimiter).find(|other| flawless && *other != best))
}

fn is_number(cell: &[u8]) -> bool {
    parse_number::<f64>(cell) != CellValue::NotANumber
}

/// If `cell` is a number with `mark` in it: whether that can only be a decimal mark. In `1,234`
/// it may group thousands.
fn decimals_after(mark: u8, cell: &[u8]) -> Option<bool> {
    let at = cell.iter().position(|byte| *byte == mark)?;
    let (whole, fraction) = (&cell[..at], &cell[at + 1..]);
    let digits = whole.strip_prefix(b"-").unwrap_or(whole);
    let groups_thousands = fraction.len() == 3 && matches!(digits, [b'1'..=b'9', ..]) && digits.len() <= 3;
    (!fraction.is_empty() && is_number(&[whole, b".", fraction].concat())).then_some(!groups_thousands)
}

/// Also returns whether the mark may really group thousands.
pub(crate) fn find_decimal_mark(sample: &TextChunk, delimiter: Delimiter) -> (u8, bool) {
    /// Past this many cells with a mark, the rest are judged only until one of them settles it.
    const MIN_JUDGED: usize = 4096;
    // Semicolons are what spreadsheets write where the comma is the decimal mark.
    let semicolons = delimiter == Delimiter::Byte(b';');
    let has = |byte| memchr::memchr(byte, sample.text.content()).is_some();
    if delimiter == Delimiter::Byte(b',') || !(has(b',') || semicolons && has(b'.')) {
        return (b'.', false);
    }
    let mut index = CellIndex::new(sample, delimiter, InstructionSet::best());
    let (mut commas, mut points, mut judged) = (None, None, 0);
    'sample: while index.step() {
        let cells = index.rows.iter().flat_map(|row| index.cells(row));
        for cell in cells.filter(|cell| cell.contains(&b',') || cell.contains(&b'.')).map(bare) {
            commas = commas.max(decimals_after(b',', cell));
            points = points.max(decimals_after(b'.', cell));
            judged += 1;
            if judged >= MIN_JUDGED && commas.max(points) == Some(true) {
                break 'sample;
            }
        }
    }
    match (commas, points) {
        (Some(true), None | Some(false)) => (b',', false),
        (Some(false), None) if semicolons => (b',', false),
        _ => (b'.', semicolons && points == Some(false)),
    }
}
