//! Finds the delimiter and the decimal mark.

use colfeed_tensor::{CellValue, InstructionSet, parse_number};

use crate::cell::bare;
use crate::index::CellIndex;
use crate::sniff::{SampleRow, mode, sample_rows};
use crate::{CsvOptions, Delimiter, Dialect, TextChunk};

/// Of candidates that score equally, the first wins. The comma is last, as the likeliest to be part of a
/// cell.
const CANDIDATES: [u8; 4] = *b"\t;|,";
/// Only this many cells of each row are tested for numbers, which is enough to judge a wide row.
const CELLS_JUDGED: usize = 256;

/// How a candidate splits the sample.
struct DelimiterScore {
    /// The share of rows that have the usual number of cells.
    regular: f64,
    /// The share of cells that are numbers.
    numeric: f64,
    /// Whether the first row has the usual number of cells.
    first_row_fits: bool,
}

impl DelimiterScore {
    /// Returns `None` if `delimiter` splits no row, or neither the first row nor most of the table.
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
        let numbers =
            judged.iter().filter(|cell| is_number(cell) || proves_decimal_mark(b',', cell).is_some());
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

/// The result of [`find_delimiter`].
pub(crate) struct DelimiterGuess {
    pub delimiter: Delimiter,
    /// Another candidate that also gives every row the same number of cells.
    pub runner_up: Option<Delimiter>,
}

/// Splits `lines` with each candidate, and chooses the one that gives the most regular and numeric table.
pub(crate) fn find_delimiter(lines: &TextChunk, options: &CsvOptions) -> DelimiterGuess {
    let present = |byte: &u8| memchr::memchr(*byte, lines.text.content()).is_some();
    let candidates = CANDIDATES.into_iter().filter(present).map(Delimiter::Byte);
    let mut splits: Vec<(Delimiter, DelimiterScore)> = candidates
        .filter_map(|delimiter| Some((delimiter, DelimiterScore::of(lines, delimiter, options)?)))
        .collect();
    if options.decimal == Some(b',') {
        // One column of decimal commas splits as evenly as two columns of integers. Only the first row,
        // other text or quotes can show that the comma is a delimiter too.
        splits.retain(|(delimiter, split)| {
            *delimiter != Delimiter::Byte(b',')
                || split.first_row_fits && (split.numeric < 1.0 || present(&b'"'))
        });
    }
    // A separator of lists inside cells splits rows too, but not into as many cells as the header has. So a
    // flawless candidate rules out all that are not.
    let flawless = splits.iter().any(|(_, split)| split.is_flawless());
    splits.retain(|(_, split)| split.is_flawless() || !flawless);
    // Ordinary text has spaces in it, so they are a candidate only if splitting at them reveals numbers.
    let others_fit = flawless || splits.iter().any(|(_, split)| split.regular > 0.5 && split.numeric > 0.0);
    if present(&b' ') && !others_fit {
        let convincing = |split: &DelimiterScore| {
            split.numeric > 0.6
                || split.first_row_fits && split.regular > 0.9 && split.numeric > 0.0 && splits.is_empty()
        };
        if let Some(split) = DelimiterScore::of(lines, Delimiter::Spaces, options).filter(convincing) {
            splits.push((Delimiter::Spaces, split));
        }
    }

    // `max_by` returns the last of equal scores, so the order is reversed to let the first win.
    let best = splits.iter().rev().max_by(|(_, one), (_, other)| one.score().total_cmp(&other.score()));
    let fallback = Delimiter::Byte(if options.decimal == Some(b',') { b';' } else { b',' });
    let best = best.map_or(fallback, |(delimiter, _)| *delimiter);
    let runner_up = splits.iter().map(|(delimiter, _)| *delimiter).find(|other| flawless && *other != best);
    DelimiterGuess { delimiter: best, runner_up }
}

fn is_number(cell: &[u8]) -> bool {
    parse_number::<f64>(cell) != CellValue::NotANumber
}

/// Returns `Some(true)` if `cell` is a number in which `mark` can only be the decimal mark, and
/// `Some(false)` if it may also group thousands, as in `1,234`. Returns `None` if `cell` is not a number
/// with `mark` in it.
fn proves_decimal_mark(mark: u8, cell: &[u8]) -> Option<bool> {
    let at = cell.iter().position(|byte| *byte == mark)?;
    let (whole, fraction) = (&cell[..at], &cell[at + 1..]);
    let digits = whole.strip_prefix(b"-").unwrap_or(whole);
    let groups_thousands = fraction.len() == 3 && matches!(digits, [b'1'..=b'9', ..]) && digits.len() <= 3;
    (!fraction.is_empty() && is_number(&[whole, b".", fraction].concat())).then_some(!groups_thousands)
}

/// The result of [`find_decimal_mark`].
pub(crate) struct DecimalMarkGuess {
    pub mark: u8,
    /// Whether the mark may be a thousands separator instead, which the user is then warned of.
    pub may_group_thousands: bool,
}

/// Chooses between `.` and `,` as the decimal mark.
pub(crate) fn find_decimal_mark(sample: &TextChunk, delimiter: Delimiter) -> DecimalMarkGuess {
    /// After this many cells with a comma or a point, the search ends as soon as either mark is proved.
    const MIN_JUDGED: usize = 4096;
    // Semicolons are what spreadsheets write where the comma is the decimal mark.
    let semicolons = delimiter == Delimiter::Byte(b';');
    let has = |byte| memchr::memchr(byte, sample.text.content()).is_some();
    if delimiter == Delimiter::Byte(b',') || !(has(b',') || semicolons && has(b'.')) {
        return DecimalMarkGuess { mark: b'.', may_group_thousands: false };
    }
    let mut index = CellIndex::new(sample, delimiter, InstructionSet::best());
    // The strongest evidence so far for each mark, in the order `None < Some(false) < Some(true)`.
    let (mut commas, mut points, mut judged) = (None, None, 0);
    'sample: while index.step() {
        let cells = index.rows.iter().flat_map(|row| index.cells(row));
        for cell in cells.filter(|cell| cell.contains(&b',') || cell.contains(&b'.')).map(bare) {
            commas = commas.max(proves_decimal_mark(b',', cell));
            points = points.max(proves_decimal_mark(b'.', cell));
            judged += 1;
            if judged >= MIN_JUDGED && commas.max(points) == Some(true) {
                break 'sample;
            }
        }
    }
    match (commas, points) {
        (Some(true), None | Some(false)) => DecimalMarkGuess { mark: b',', may_group_thousands: false },
        (Some(false), None) if semicolons => DecimalMarkGuess { mark: b',', may_group_thousands: false },
        _ => DecimalMarkGuess { mark: b'.', may_group_thousands: semicolons && points == Some(false) },
    }
}
