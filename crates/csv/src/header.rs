//! Finds where the table starts, and whether its first row is names.

use std::ops::RangeInclusive;

use colfeed_common::excerpt;
use colfeed_tensor::CellValue;

use crate::cell::{bare, number};
use crate::error::{Error, Result};
use crate::profile::CellClass;
use crate::sniff::{SampleRow, mode};
use crate::{ColumnKind, Delimiter, Dialect};

const YEARS: RangeInclusive<f64> = 1800.0..=2200.0;
/// Rows under a cell that are looked at to tell whether it is like them.
const ROWS_COMPARED: usize = 32;

pub(crate) struct HeaderGuess {
    pub header: bool,
    pub sure: bool,
}

/// The position of the table's first row. Rows before it are titles.
pub(crate) fn find_table_start(rows: &[SampleRow], dialect: &Dialect) -> Result<usize> {
    let look = |cell: &[u8]| CellClass::of(bare(cell), dialect);
    // Counted from the end, so that on a tie the table outweighs its titles.
    let usual_cells = mode(rows.iter().rev().map(|row| row.cells.len()));
    let usual_filled = mode(rows.iter().rev().map(SampleRow::filled));
    let is_remark = |row: &SampleRow| row.text.starts_with(b"# ") || row.text == b"#";
    let fits = |row: &SampleRow| (usual_filled..=usual_cells).contains(&row.filled());
    let Some(mut start) = rows.iter().position(fits) else {
        return Ok(0);
    };
    // A remark of the right width is the header, as numpy writes it, unless names follow it.
    let all_names = |row: &SampleRow| row.cells.iter().all(|cell| look(cell).is_text());
    while is_remark(&rows[start])
        && rows.get(start + 1).is_some_and(|next| is_remark(next) || all_names(next))
    {
        start += 1;
    }
    let (titles, first, body) = (&rows[..start], &rows[start], &rows[start + 1..]);
    if titles.is_empty() || body.is_empty() || titles.iter().any(|row| look(row.cells[0]).is_number()) {
        return Ok(0);
    }
    let lone_cells = titles.iter().all(|row| row.filled() == 1 || is_remark(row));
    if find_header(first, body, dialect).is_ok_and(|guess| guess.header) {
        // Over rows of text alone, a wide first row may be a header with a name missing.
        let typed = body
            .iter()
            .flat_map(|row| &row.cells)
            .any(|cell| !look(cell).is_text() && look(cell) != CellClass::Missing);
        let one_name_short =
            titles[0].cells.len() == first.cells.len() && titles[0].filled() + 1 == first.filled();
        return Ok(if typed || lone_cells && !one_name_short { start } else { 0 });
    }
    if !lone_cells || titles.iter().any(|row| row.cells.len() == usual_cells && usual_cells == 2) {
        return Ok(0);
    }
    let pairs = rows[start..].iter().all(|row| {
        row.cells.len() <= 2 && row.cells.iter().all(|cell| look(cell) == CellClass::Is(ColumnKind::Integer))
    });
    if pairs && dialect.delimiter == Delimiter::Byte(b',') && !is_remark(&titles[start - 1]) {
        return Err(Error::data(format!(
            "{} is either the name of one column with decimal commas, or a title above two \
             columns. Use read_csv(..., decimal => ',') or read_csv(..., skip => {})",
            excerpt(titles[start - 1].text),
            first.line - 1
        )));
    }
    Ok(start)
}

/// How the cells of a first row compare with the cells under them.
#[derive(Default)]
struct Comparison {
    /// Text above numbers, dates or booleans.
    names: usize,
    /// Dates and booleans above their like.
    alike: usize,
    /// Missing cells above numbers and the like, apart from the unnamed index that pandas writes.
    gaps: usize,
    /// Text above text, and how many of those come again further down.
    texts: usize,
    recurring: usize,
    /// Numbers above numbers.
    numbers: Vec<f64>,
    /// How many of those are years above other numbers, and integers above decimals alone.
    years: usize,
    whole_over_decimals: usize,
}

fn compare(first: &SampleRow, body: &[SampleRow], dialect: &Dialect) -> Comparison {
    let value = |cell: &[u8]| match number::<f64>(cell, dialect) {
        CellValue::Value(value) | CellValue::Rounded(value) => Some(value),
        _ => None,
    };
    let is_year = |number: f64| YEARS.contains(&number) && number.fract() == 0.0;
    let is_typed = |look: &CellClass| *look != CellClass::Is(ColumnKind::Text);
    let others: Vec<&SampleRow> =
        body.iter().filter(|row| row.text != first.text).take(ROWS_COMPARED).collect();
    let mut found = Comparison::default();
    for (column, cell) in first.cells.iter().map(|cell| bare(cell)).enumerate() {
        let look = CellClass::of(cell, dialect);
        let under = || others.iter().filter_map(|row| Some(bare(row.cells.get(column)?)));
        let looks =
            || under().map(|cell| CellClass::of(cell, dialect)).filter(|look| *look != CellClass::Missing);
        let next = looks().next();
        // Looking further only when the next cell is text keeps a wide, clean table quick.
        if !next.iter().all(is_typed) && 2 * looks().filter(is_typed).count() < looks().count() {
            found.texts += usize::from(look.is_text());
            found.recurring += usize::from(look.is_text() && under().any(|other| other == cell));
        } else if look == CellClass::Missing {
            found.gaps += usize::from(next.is_some() && (column > 0 || !cell.is_empty()));
        } else if let Some(number) = value(cell) {
            found.numbers.push(number);
            found.years += usize::from(is_year(number) && !under().filter_map(value).all(is_year));
            let over_decimals =
                || next.is_some() && looks().all(|look| look == CellClass::Is(ColumnKind::Float));
            found.whole_over_decimals +=
                usize::from(look == CellClass::Is(ColumnKind::Integer) && over_decimals());
        } else if is_typed(&look) {
            found.alike += 1;
        } else {
            found.names += usize::from(next.is_some() || others.is_empty());
        }
    }
    found
}

pub(crate) fn find_header(first: &SampleRow, body: &[SampleRow], dialect: &Dialect) -> Result<HeaderGuess> {
    let Comparison { names, alike, gaps, texts, recurring, numbers, years, whole_over_decimals } =
        compare(first, body, dialect);
    let guess = |header, sure| Ok(HeaderGuess { header, sure });
    let values = numbers.len() + alike;
    if values == 0 {
        let looks_like_data = names == 0 && gaps + recurring > 0;
        return guess(!looks_like_data, !looks_like_data);
    }
    if body.is_empty() {
        return guess(names > 0, names == 0);
    }
    let ordered = numbers.is_sorted_by(|a, b| a < b) || numbers.is_sorted_by(|a, b| a > b);
    let all_numbers = |count: usize| count == numbers.len() && count > 0 && ordered;
    let counts_from_zero =
        !numbers.is_empty() && numbers.iter().zip(0..).all(|(number, at)| *number == f64::from(at));
    if names > 0 {
        if names >= values || ordered {
            return guess(
                true,
                names > values || all_numbers(years) || counts_from_zero || alike > numbers.len(),
            );
        }
        return Err(Error::data(format!(
            "cannot tell whether {} is names or data: it mixes text and numbers above numbers. \
             Use read_csv(..., header => true) or header => false",
            excerpt(first.text)
        )));
    }
    if alike + recurring + gaps > 0 {
        return guess(false, true);
    }

    // What is left has numbers above numbers, which may still be names.
    let unnamed_index = bare(first.cells[0]).is_empty();
    if counts_from_zero && numbers.len() + usize::from(unnamed_index) > 1 {
        let sure = whole_over_decimals > 0 || unnamed_index && numbers.len() > 1 || numbers.len() > 4;
        // `0,1` above integers is a common first row of data.
        return guess(sure || numbers.len() > 2, sure);
    }
    if is_position_list(first) {
        return guess(true, true);
    }
    if all_numbers(years) {
        return guess(years > 1 || whole_over_decimals > 0, years > 1 && whole_over_decimals > 0);
    }
    if all_numbers(whole_over_decimals) && numbers.len() > 2 && body.len() > 1 {
        return guess(texts > 0, false);
    }
    // Wavelengths and the like: a long, ordered first row, above rows that are not ordered.
    let second_is_ordered = || {
        let second = compare(&body[0], &body[1..], dialect).numbers;
        second.is_sorted() || second.is_sorted_by(|a, b| a >= b)
    };
    guess(false, !ordered || numbers.len() < 8 || second_is_ordered())
}

/// `0,1,2` as pandas writes it, even where some columns hold text.
fn is_position_list(row: &SampleRow) -> bool {
    let cells = row.cells[..row.filled()].iter().map(|cell| bare(cell)).skip_while(|cell| cell.is_empty());
    cells.clone().count() > 1 && cells.enumerate().all(|(at, cell)| cell == at.to_string().as_bytes())
}
