//! Guesses where the table starts, and whether its first row holds column names.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use colfeed_common::excerpt;
use colfeed_tensor::CellValue;

use super::sample::{SampleRow, mode};
use crate::cell::number;
use crate::error::{Error, Result};
use crate::profile::CellClass;
use crate::{ColumnKind, Delimiter, Dialect};

/// Whole numbers in this range may be years that name columns.
const YEARS: RangeInclusive<f64> = 1800.0..=2200.0;
/// How many rows under the first are compared with it.
const ROWS_COMPARED: usize = 32;
/// More rows of words than this are taken for a part of the table.
const MAX_TITLE_ROWS: usize = 12;

/// The result of [`find_header`].
pub(super) struct HeaderGuess {
    pub has_header: bool,
    /// If false, the user is warned that the guess may be wrong.
    pub sure: bool,
}

/// With no space after it, `#` may start a name or a value, such as a colour.
pub(super) fn is_remark(line: &[u8]) -> bool {
    line.starts_with(b"# ") || line == b"#"
}

/// Whether the rows are as R writes them: a header of quoted names, above rows that have one cell more, which is
/// their own quoted name.
pub(super) fn has_quoted_row_names(rows: &[SampleRow], dialect: &Dialect) -> bool {
    let [header, body @ ..] = rows else {
        return false;
    };
    let width = header.cells.len();
    let is_named = |row: &SampleRow| row.cells.len() == width + 1 && row.is_quoted(0, dialect);
    let is_quoted_number = |row: &SampleRow| {
        (1..=width).any(|column| {
            row.is_quoted(column, dialect) && CellClass::of(row.cells[column], dialect).is_number()
        })
    };
    let has_names_next =
        || width == 1 && find_header(&body[0], &body[1..], dialect).is_ok_and(|next| next.has_header);
    // One quoted cell above two columns, or some above quoted cells alone, could as well be a title.
    let is_unlike_title = || {
        let has_bare_cell = |row: &SampleRow| (1..=width).any(|column| !row.is_quoted(column, dialect));
        dialect.syntax.delimiter == Delimiter::Spaces
            || body.iter().all(|row| CellClass::of(row.cells[0], dialect).is_number())
            || width > 1 && body.iter().any(has_bare_cell)
    };
    !body.is_empty()
        && (0..width).all(|column| header.is_quoted(column, dialect))
        && body.iter().all(is_named)
        && is_unlike_title()
        && body.iter().any(|row| row.filled() > width)
        && body.iter().map(|row| row.cells[0]).collect::<HashSet<_>>().len() == body.len()
        // A program that quotes every cell can give a title this form. R quotes no numbers.
        && !body.iter().any(is_quoted_number)
        && !has_names_next()
        && !(body[0].cells[1..].iter().all(|cell| CellClass::of(cell, dialect).is_text())
            && compare(&body[0], &body[1..], dialect).names > 0)
}

/// The position of the table's first row. Rows before it are titles.
pub(super) fn find_table_start(rows: &[SampleRow], dialect: &Dialect) -> Result<usize> {
    let classify = |cell: &[u8]| CellClass::of(cell, dialect);
    // Counted from the end, so that on a tie the table outweighs its titles.
    let usual_cells = mode(rows.iter().rev().map(|row| row.cells.len()));
    // Where rows end in gaps of all lengths, a few titles of one length can be the most common.
    let mut filled: Vec<usize> = rows.iter().map(SampleRow::filled).collect();
    let median_filled = *filled.select_nth_unstable((rows.len() - 1) / 2).1;
    let commonest_filled = mode(rows.iter().rev().map(SampleRow::filled));
    let usual_filled = commonest_filled.max(median_filled.min(usual_cells));
    let is_remark = |row: &SampleRow| is_remark(row.text);
    let fits = |row: &SampleRow| (usual_filled..=usual_cells).contains(&row.filled());
    let Some(mut start) = rows.iter().position(fits) else {
        return Ok(0);
    };
    let all_names = |row: &SampleRow| row.cells.iter().all(|cell| classify(cell).is_text());
    // A remark (`# ...`) of the right width is the header, as numpy writes it, unless names or another
    // remark follow it.
    while is_remark(&rows[start])
        && rows.get(start + 1).is_some_and(|next| is_remark(next) || all_names(next))
    {
        start += 1;
    }
    // A title such as `Boulder, Colorado` can have the table's width. More titles under it show that it is no header.
    let has_number = |row: &SampleRow| row.cells.iter().any(|cell| classify(cell).is_number());
    let wordy_rows = rows[start..].iter().take_while(|row| !has_number(row)).count();
    if let [title, more_titles @ .., names] = &rows[start..start + wordy_rows]
        && title.written.get(1).is_some_and(|cell| cell.starts_with(b" "))
        && !more_titles.is_empty()
        && more_titles.iter().all(|row| row.cells.len() == 1 && !is_remark(row))
        && wordy_rows <= MAX_TITLE_ROWS
        && fits(names)
        && compare(names, &rows[start + wordy_rows..], dialect).names > 0
        && start + wordy_rows < rows.len()
    {
        return Ok(start + wordy_rows - 1);
    }
    let (titles, first, body) = (&rows[..start], &rows[start], &rows[start + 1..]);
    if titles.is_empty() || body.is_empty() || titles.iter().any(|row| classify(row.cells[0]).is_number()) {
        return Ok(0);
    }
    // If most rows have only their first cell filled, such a row at the top is no sign of a title.
    let is_like_most = |row: &SampleRow| row.cells.len() == usual_cells && row.filled() == commonest_filled;
    let lone_cells = titles.iter().all(|row| row.filled() == 1 && !is_like_most(row) || is_remark(row));
    if find_header(first, body, dialect).is_ok_and(|guess| guess.has_header) {
        // Over rows of text alone, a wide first row may be a header with a name missing.
        let typed = body
            .iter()
            .flat_map(|row| &row.cells)
            .any(|cell| !classify(cell).is_text() && classify(cell) != CellClass::Missing);
        let one_name_short =
            titles[0].cells.len() == first.cells.len() && titles[0].filled() + 1 == first.filled();
        return Ok(if typed || lone_cells && !one_name_short { start } else { 0 });
    }
    if !lone_cells || titles.iter().any(|row| row.cells.len() == usual_cells && usual_cells == 2) {
        return Ok(0);
    }
    let pairs = rows[start..].iter().all(|row| {
        row.cells.len() <= 2
            && row.cells.iter().all(|cell| classify(cell) == CellClass::Is(ColumnKind::Integer))
    });
    if pairs && dialect.syntax.delimiter == Delimiter::Byte(b',') && !is_remark(&titles[start - 1]) {
        return Err(Error::data(format!(
            "{} is either the name of one column with decimal commas, or a title above two \
             columns. Use read_csv(..., decimal => ',') or read_csv(..., skip => {})",
            excerpt(titles[start - 1].text),
            first.line - 1
        )));
    }
    Ok(start)
}

/// Counts of the first row's cells, by how each compares with the cells under it.
#[derive(Default)]
struct Comparison {
    /// Text above numbers, dates or booleans.
    names: usize,
    /// Dates, booleans and the like above cells that are not text either.
    alike: usize,
    /// Missing cells above numbers and the like, apart from the unnamed index that pandas writes.
    gaps: usize,
    /// Text above text.
    texts: usize,
    /// How many of `texts` occur again further down their column, which suggests data.
    recurring: usize,
    /// How many of `texts` have the form of the cells under them, and one that no name has, such as a path.
    same_form: usize,
    /// How many of `texts` resemble the cells under them in a way that a name could, too.
    similar: usize,
    /// The values of the numbers above cells that are not text.
    numbers: Vec<f64>,
    /// How many of `numbers` look like years, above cells that are all missing or do not all look like years.
    years: usize,
    /// How many of `numbers` are integers with only decimals under them.
    whole_over_decimals: usize,
}

/// What a text looks like, by which a first row of data can be told from names.
#[derive(PartialEq)]
enum Form<'a> {
    /// A date or a number in a spelling that stays text.
    Value,
    /// A path, a URL or a file's name, with its extension.
    File(&'a [u8]),
    Url,
    EmailAddress,
    /// Letters and digits with no spaces. The field has one byte for each run of letters or of digits, and the
    /// other bytes as they are.
    Code(Vec<u8>),
    Sentence,
    Other,
}

impl<'a> Form<'a> {
    fn of(cell: &'a [u8], dialect: &Dialect) -> Self {
        let has = |byte: u8| cell.contains(&byte);
        let has_digit = cell.iter().any(u8::is_ascii_digit);
        let extension = cell.rsplit(|byte| *byte == b'.').next().filter(|_| has(b'.') && !has(b' '));
        let words = cell.split(|byte| *byte == b' ').count();
        if matches!(CellClass::of(cell, dialect), CellClass::LikeDate(_) | CellClass::LikeNumber) {
            Self::Value
        } else if cell.starts_with(b"http://") || cell.starts_with(b"https://") {
            Self::Url
        } else if has(b'@') && extension.is_some() {
            Self::EmailAddress
        } else if let Some(extension) = extension.filter(|extension| matches!(extension.len(), 1..=4)) {
            Self::File(extension)
        } else if words >= 4 || matches!(cell.last(), Some(b'.' | b'!' | b'?')) {
            Self::Sentence
        } else if words == 1 && (has_digit || has(b'/')) {
            let class = |byte: &u8| match byte {
                b'0'..=b'9' => b'0',
                _ if byte.is_ascii_punctuation() => *byte,
                _ => b'a',
            };
            let mut classes: Vec<u8> = cell.iter().map(class).collect();
            classes.dedup();
            Self::Code(classes)
        } else {
            Self::Other
        }
    }
}

fn compare(first: &SampleRow, body: &[SampleRow], dialect: &Dialect) -> Comparison {
    let value = |cell: &[u8]| match number::<f64>(cell, dialect) {
        CellValue::Value(value) | CellValue::Rounded(value) => Some(value),
        _ => None,
    };
    let is_year = |number: f64| YEARS.contains(&number) && number.fract() == 0.0;
    let is_typed = |class: &CellClass| *class != CellClass::Is(ColumnKind::Text);
    let others: Vec<&SampleRow> =
        body.iter().filter(|row| row.text != first.text).take(ROWS_COMPARED).collect();
    let mut found = Comparison::default();
    for (column, cell) in first.cells.iter().copied().enumerate() {
        let class = CellClass::of(cell, dialect);
        let cells_under = || others.iter().filter_map(|row| row.cells.get(column).copied());
        let classes_under = || {
            cells_under()
                .map(|cell| CellClass::of(cell, dialect))
                .filter(|class| *class != CellClass::Missing)
        };
        let next = classes_under().next();
        // Looking further only when the next cell is text keeps a wide, clean table quick.
        let next_is_text = next == Some(CellClass::Is(ColumnKind::Text));
        if next_is_text && 2 * classes_under().filter(is_typed).count() < classes_under().count() {
            found.texts += usize::from(class.is_text());
            found.recurring += usize::from(class.is_text() && cells_under().any(|other| other == cell));
            let texts_under: Vec<&[u8]> = cells_under().filter(|cell| !cell.is_empty()).collect();
            let most_have = |form: Form| {
                2 * texts_under.iter().filter(|other| Form::of(other, dialect) == form).count()
                    > texts_under.len()
            };
            match Form::of(cell, dialect) {
                Form::Other => {}
                form @ (Form::Code(_) | Form::Sentence) => found.similar += usize::from(most_have(form)),
                form => found.same_form += usize::from(most_have(form)),
            }
        } else if class == CellClass::Missing {
            found.gaps += usize::from(next.is_some() && (column > 0 || !cell.is_empty()));
        } else if let Some(number) = value(cell) {
            found.numbers.push(number);
            let is_over_years = next.is_some() && cells_under().filter_map(value).all(is_year);
            found.years += usize::from(is_year(number) && !is_over_years);
            let over_decimals =
                || next.is_some() && classes_under().all(|class| class == CellClass::Is(ColumnKind::Float));
            found.whole_over_decimals +=
                usize::from(class == CellClass::Is(ColumnKind::Integer) && over_decimals());
        } else if is_typed(&class) {
            found.alike += 1;
        } else {
            found.names += usize::from(next.is_some() || others.is_empty());
        }
    }
    found
}

/// Guesses whether `first` holds names, by comparing it with the rows of `body`. Fails if the evidence
/// conflicts, so that the user has to say.
pub(super) fn find_header(first: &SampleRow, body: &[SampleRow], dialect: &Dialect) -> Result<HeaderGuess> {
    let Comparison {
        names,
        alike,
        gaps,
        texts,
        recurring,
        same_form,
        similar,
        numbers,
        years,
        whole_over_decimals,
    } = compare(first, body, dialect);
    let guess = |has_header: bool, sure: bool| Ok(HeaderGuess { has_header, sure });
    let values = numbers.len() + alike;
    if values == 0 {
        let looks_like_data = names == 0 && gaps + recurring + same_form > 0;
        return guess(!looks_like_data, !looks_like_data && (names > 0 || similar == 0));
    }
    if body.is_empty() {
        return guess(names > 0, names == 0);
    }
    let ordered = numbers.is_sorted_by(|a, b| a < b) || numbers.is_sorted_by(|a, b| a > b);
    let covers_ordered_numbers = |count: usize| count == numbers.len() && count > 0 && ordered;
    let counts_from_zero =
        !numbers.is_empty() && numbers.iter().zip(0..).all(|(number, at)| *number == f64::from(at));
    if names > 0 {
        if names >= values || ordered {
            return guess(
                true,
                names > values || covers_ordered_numbers(years) || counts_from_zero || alike > numbers.len(),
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
    let unnamed_index = first.cells[0].is_empty();
    if counts_from_zero && numbers.len() + usize::from(unnamed_index) > 1 {
        let sure = whole_over_decimals > 0 || unnamed_index && numbers.len() > 1 || numbers.len() > 4;
        // `0,1` above integers is a common first row of data.
        return guess(sure || numbers.len() > 2, sure);
    }
    if is_position_list(first) {
        return guess(true, true);
    }
    if covers_ordered_numbers(years) {
        return guess(years > 1 || whole_over_decimals > 0, years > 1 && whole_over_decimals > 0);
    }
    if covers_ordered_numbers(whole_over_decimals) && numbers.len() > 2 && body.len() > 1 {
        return guess(texts > 0, false);
    }
    // A long, ordered first row above a row that is not ordered may be names, such as wavelengths. It is
    // taken as data, with a warning.
    let second_is_ordered = || {
        let second = compare(&body[0], &body[1..], dialect).numbers;
        second.is_sorted() || second.is_sorted_by(|a, b| a >= b)
    };
    guess(false, !ordered || numbers.len() < 8 || second_is_ordered())
}

/// Whether the row is `0,1,2,...`, which pandas writes for unnamed columns, even above columns of text.
fn is_position_list(row: &SampleRow) -> bool {
    let cells = row.cells[..row.filled()].iter().copied().skip_while(|cell| cell.is_empty());
    cells.clone().count() > 1 && cells.enumerate().all(|(at, cell)| cell == at.to_string().as_bytes())
}
