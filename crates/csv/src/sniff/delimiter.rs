//! Finds the delimiter.

use std::net::Ipv6Addr;

use colfeed_common::{excerpt, sql_text};
use colfeed_tensor::CellValue;

use super::decimal_mark::proves_decimal_mark;
use super::header::{has_quoted_row_names, is_remark};
use super::sample::{SampleRow, mode, sample_rows};
use crate::profile::CellClass;
use crate::{ColumnKind, CsvOptions, Delimiter, Dialect, Doubt, TextChunk, cell};

/// How many rows a candidate is judged on.
const ROWS_JUDGED: usize = 64;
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
    /// The share of those numbers that have a decimal comma.
    with_comma: f64,
    /// Whether the first row has the usual number of cells.
    first_row_fits: bool,
    /// The usual number of cells.
    width: usize,
    is_from_r: bool,
}

impl DelimiterScore {
    /// Returns `None` if `delimiter` splits no row, or neither the first row nor most of the table.
    fn of(lines: &TextChunk, delimiter: Delimiter, options: &CsvOptions) -> Option<Self> {
        let dialect = options.dialect(delimiter);
        let mut rows = sample_rows(lines, &dialect, ROWS_JUDGED);
        // Spaces are no delimiter if they group thousands, or if most rows have them in a vector such as `[1 2 3]`.
        let opens_vector = |cell: &&[u8]| {
            memchr::memrchr(b'[', cell).is_some_and(|at| at + 1 == cell.len() || is_number(&cell[at + 1..]))
        };
        let has_vector = |row: &&SampleRow| row.written.iter().any(opens_vector);
        if delimiter == Delimiter::Spaces
            && (options.thousands == Some(b' ') || 2 * rows.iter().filter(has_vector).count() >= rows.len())
        {
            return None;
        }
        let is_from_r = has_quoted_row_names(&rows, &dialect);
        if is_from_r {
            rows.remove(0);
        }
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
            .copied()
            .filter(|cell| !cell.is_empty())
            .collect();
        let with_comma = judged.iter().filter(|cell| proves_decimal_mark(b',', cell).is_some()).count();
        let numbers = with_comma + judged.iter().filter(|cell| is_number(cell)).count();
        Some(Self {
            regular: table.iter().filter(|row| cells(row) == usual).count() as f64 / table.len() as f64,
            numeric: numbers as f64 / judged.len().max(1) as f64,
            with_comma: with_comma as f64 / numbers.max(1) as f64,
            first_row_fits: cells(&rows[0]) == usual,
            width: usual,
            is_from_r,
        })
    }

    fn is_flawless(&self) -> bool {
        self.regular == 1.0 && self.first_row_fits
    }

    fn is_table_of_numbers(&self) -> bool {
        self.is_flawless() && self.numeric > 0.6
    }

    fn score(&self) -> f64 {
        self.regular + self.numeric + if self.first_row_fits { 0.25 } else { 0.0 }
    }
}

/// The result of [`guess_delimiter`].
pub(super) struct DelimiterGuess {
    pub delimiter: Delimiter,
    /// Whether it gives every row the same number of cells, and more than one.
    pub is_flawless: bool,
    pub doubt: Option<Doubt>,
    /// Whether the first line is numbers that no delimiter has split, and so would be taken for a name.
    pub starts_with_data: bool,
}

/// Splits `lines` with each candidate, and chooses the one that gives the most regular and numeric table. A
/// `given` delimiter is only judged.
pub(super) fn guess_delimiter(
    lines: &TextChunk,
    given: Option<Delimiter>,
    file: &str,
    options: &CsvOptions,
) -> DelimiterGuess {
    if let Some(delimiter) = given {
        let is_flawless =
            DelimiterScore::of(lines, delimiter, options).is_some_and(|split| split.is_flawless());
        return DelimiterGuess { delimiter, is_flawless, doubt: None, starts_with_data: false };
    }
    let splits = likely_splits(lines, options);
    // `max_by` returns the last of equal scores, so the order is reversed to let the first win.
    let best = splits.iter().rev().max_by(|(_, one), (_, other)| one.score().total_cmp(&other.score()));
    let Some((best, split)) = best else {
        let delimiter = Delimiter::Byte(if has_commas_in_numbers(options) { b';' } else { b',' });
        let doubt = one_column_doubt(lines, delimiter, file, options);
        let first = sample_rows(lines, &options.dialect(Delimiter::None), 1);
        let starts_with_data = doubt.is_some() && first.iter().all(|row| is_mostly_numbers(row.text));
        return DelimiterGuess { delimiter, is_flawless: false, doubt, starts_with_data };
    };
    let (best, is_flawless, runner_up) = match weigh_spaces(lines, *best, split, options) {
        SpacesVerdict::Surely => (Delimiter::Spaces, true, None),
        SpacesVerdict::Probably => (Delimiter::Spaces, true, Some(*best)),
        SpacesVerdict::Possibly => (*best, split.is_flawless(), Some(Delimiter::Spaces)),
        SpacesVerdict::No => {
            let other = splits.iter().map(|(delimiter, _)| *delimiter).find(|other| other != best);
            (*best, split.is_flawless(), other.filter(|_| split.is_flawless()))
        }
    };
    let doubt = runner_up.map(|other| {
        let (taken, other) = (sql_text(&best.name()), sql_text(&other.name()));
        let message = format!(
            "{file}: took {taken} as the delimiter. If it is {other}, use read_csv(..., delim => {other})"
        );
        Doubt::new(format!("delimiter {taken}"), message)
    });
    DelimiterGuess { delimiter: best, is_flawless, doubt, starts_with_data: false }
}

/// Whether spaces are the delimiter, though another candidate has the best score.
enum SpacesVerdict {
    Surely,
    Probably,
    Possibly,
    No,
}

/// Compares spaces with `best`, whose score is `split`, if they would give a table of numbers.
fn weigh_spaces(
    lines: &TextChunk,
    best: Delimiter,
    split: &DelimiterScore,
    options: &CsvOptions,
) -> SpacesVerdict {
    if best == Delimiter::Spaces || split.numeric == 1.0 || !lines.as_bytes().contains(&b' ') {
        return SpacesVerdict::No;
    }
    let spaced = DelimiterScore::of(lines, Delimiter::Spaces, options);
    let Some(spaced) = spaced.filter(DelimiterScore::is_table_of_numbers) else {
        return SpacesVerdict::No;
    };
    if best == Delimiter::Byte(b',') {
        // `1,5 2,5` is two numbers. `1,5 2 3,5` may as well have a vector in its middle.
        if has_commas_in_numbers(options) {
            return SpacesVerdict::Surely;
        } else if spaced.with_comma == 1.0 {
            return SpacesVerdict::Probably;
        } else if spaced.with_comma > 0.5 {
            return SpacesVerdict::Possibly;
        }
    }
    if split.numeric > 0.5 || spaced.width <= split.width {
        return SpacesVerdict::No;
    }
    let Some(cell) = cell_of_spaced_numbers(lines, &options.dialect(best)) else {
        return SpacesVerdict::No;
    };
    // Numbers that are lined up, or that stand beside a tab and quoted text, are columns. With single spaces they may
    // be one vector.
    let rows = sample_rows(lines, &options.dialect(best), ROWS_JUDGED);
    let is_quoted = |row: &SampleRow| row.text.ends_with(b"\"") && !row.text.starts_with(b"\"");
    let are_columns = cell.windows(2).any(|pair| pair == b"  ") || rows.iter().all(is_quoted);
    if best == Delimiter::Byte(b'\t') && are_columns {
        SpacesVerdict::Surely
    } else {
        SpacesVerdict::Possibly
    }
}

fn has_commas_in_numbers(options: &CsvOptions) -> bool {
    options.known_decimal() == Some(b',') || options.thousands == Some(b',')
}

/// The candidates that split `lines` well enough to be chosen.
fn likely_splits(lines: &TextChunk, options: &CsvOptions) -> Vec<(Delimiter, DelimiterScore)> {
    let present = |byte: &u8| memchr::memchr(*byte, lines.text.content()).is_some();
    let candidates = CANDIDATES.into_iter().filter(present).map(Delimiter::Byte);
    let mut splits: Vec<(Delimiter, DelimiterScore)> = candidates
        .filter_map(|delimiter| Some((delimiter, DelimiterScore::of(lines, delimiter, options)?)))
        .collect();
    if has_commas_in_numbers(options) {
        // One column of decimal commas splits as evenly as two columns of integers. Only the first row,
        // other text or quotes can show that the comma is a delimiter too.
        splits.retain(|(delimiter, split)| {
            *delimiter != Delimiter::Byte(b',')
                || split.first_row_fits && (split.numeric < 1.0 || present(&b'"'))
        });
    }
    // MovieLens has `::` between its cells, and commas and pipes within them.
    let colons = Delimiter::named("::").expect("it is short");
    if present(&b':')
        && !splits.iter().any(|(_, split)| split.is_flawless() && split.numeric > 0.0)
        && !has_ipv6_addresses(lines)
    {
        let split = DelimiterScore::of(lines, colons, options)
            .filter(|split| split.is_flawless() && split.numeric > 0.0);
        splits.extend(split.map(|split| (colons, split)));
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
                || split.is_from_r
                || split.first_row_fits && split.regular > 0.9 && split.numeric > 0.0 && splits.is_empty()
        };
        if let Some(split) = DelimiterScore::of(lines, Delimiter::Spaces, options).filter(convincing) {
            splits.push((Delimiter::Spaces, split));
        }
    }
    splits
}

/// Whether most lines have an address such as `fe80::1`. Two numbers with `::` between them do not count.
fn has_ipv6_addresses(lines: &TextChunk) -> bool {
    let is_address = |word: &[u8]| {
        str::from_utf8(word).is_ok_and(|word| {
            word.parse::<Ipv6Addr>().is_ok() && !word.split("::").all(|part| is_number(part.as_bytes()))
        })
    };
    let has_address = |line: &[u8]| line.split(|byte| b" \t;|,\"/".contains(byte)).any(is_address);
    let found: Vec<bool> = lines.lines().take(ROWS_JUDGED).map(has_address).collect();
    2 * found.iter().filter(|has| **has).count() >= found.len()
}

/// A cell of the first row that is several numbers with spaces between them.
fn cell_of_spaced_numbers<'a>(lines: &'a TextChunk, dialect: &Dialect) -> Option<&'a [u8]> {
    let first = sample_rows(lines, dialect, 1).pop()?;
    let holds_numbers =
        |cell: &&[u8]| cell.split(|byte| *byte == b' ').filter(|word| is_number(word)).count() > 1;
    first.cells.into_iter().find(holds_numbers)
}

fn is_in_number(byte: &u8) -> bool {
    byte.is_ascii_digit() || *byte == b'.'
}

/// Whether `line` has several numbers and few letters.
fn is_mostly_numbers(line: &[u8]) -> bool {
    let numbers = line.split(|byte| !is_in_number(byte)).filter(|piece| !piece.is_empty()).count();
    numbers > 1 && 4 * line.iter().filter(|byte| byte.is_ascii_alphabetic()).count() < line.len()
}

/// The warning for a file that no candidate splits, if its lines are mostly numbers with something between them.
/// `unused` is the delimiter that the file is read with.
fn one_column_doubt(lines: &TextChunk, unused: Delimiter, file: &str, options: &CsvOptions) -> Option<Doubt> {
    let dialect = options.dialect(unused);
    let mut rows = sample_rows(lines, &dialect, ROWS_JUDGED);
    rows.retain(|row| !is_remark(row.text));
    let holds_numbers = |row: &&SampleRow| {
        let is_text = matches!(
            CellClass::of(row.cells[0], &dialect),
            CellClass::Is(ColumnKind::Text) | CellClass::LikeNumber
        );
        is_text && !row.is_quoted(0, &dialect) && !row.text.starts_with(b"[") && is_mostly_numbers(row.text)
    };
    let example = rows.iter().filter(holds_numbers).nth(rows.len() / 2)?.text;
    let between = example.split(|byte| is_in_number(byte) || *byte == b'-').filter(|piece| !piece.is_empty());
    let split =
        between.take(2).filter_map(|piece| Delimiter::named(str::from_utf8(piece).ok()?)).find(|delimiter| {
            !delimiter.contains(b'"')
                && DelimiterScore::of(lines, *delimiter, options)
                    .is_some_and(|split| split.is_table_of_numbers())
        });
    let could_be_aligned = rows[0].text.contains(&b' ') && example.contains(&b' ');
    let fix = match split {
        Some(delimiter) => {
            format!("If they are columns, use read_csv(..., delim => {})", sql_text(&delimiter.name()))
        }
        // One name above the lines shows that they are meant as one column.
        None if !holds_numbers(&&rows[0]) && !could_be_aligned => return None,
        None => "No delimiter fits every line. For columns of fixed width, use read_text() and substr()"
            .to_owned(),
    };
    let message = format!("{file}: read lines such as {} as one column of text. {fix}", excerpt(example));
    Some(Doubt::new("one column", message))
}

pub(super) fn is_number(cell: &[u8]) -> bool {
    let plain = Dialect { nulls: Some(Vec::new()), ..Dialect::new(Delimiter::None) };
    !cell.is_empty() && cell::number::<f64>(cell, &plain) != CellValue::NotANumber
}
