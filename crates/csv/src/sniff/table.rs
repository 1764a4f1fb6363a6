//! Finds the titles, the header and the columns' names, once a file's dialect is known.

use std::collections::HashSet;

use colfeed_common::{Location, counted, distinct_names, excerpt, sql_list};
use colfeed_tensor::InstructionSet;

use super::header::{HeaderGuess, find_header, find_table_start, has_quoted_row_names};
use super::sample::SampleRow;
use crate::error::{Error, Result};
use crate::index::CellIndex;
use crate::profile::CellClass;
use crate::rows::too_many_columns;
use crate::{CsvOptions, Delimiter, Dialect, Doubt, FileLayout, MAX_COLUMNS, NOT_UTF8, TextChunk};

/// Advice lists a file's names only if there are no more than this.
const MAX_NAMES_SHOWN: usize = 30;

/// The rows above a table.
pub(super) struct Titles {
    rows: usize,
    pub last_line: u64,
    /// An excerpt of the first.
    first: String,
    /// The words of the last, if it is a remark such as `# a b y`.
    last_words: Vec<String>,
}

impl Titles {
    /// `rows` is not empty.
    pub fn of(rows: &[SampleRow]) -> Self {
        let last = &rows[rows.len() - 1];
        let remark = String::from_utf8_lossy(last.text.strip_prefix(b"#").unwrap_or_default());
        let last_words =
            remark.split_whitespace().map(|word| word.trim_end_matches(',').to_owned()).collect();
        Self { rows: rows.len(), last_line: last.last_line, first: excerpt(rows[0].text), last_words }
    }

    fn doubt(&self, table_line: u64, layout: &FileLayout, options: &CsvOptions) -> Doubt {
        let mut message = format!(
            "{}: took the {} above line {table_line} as a title, starting with {}. To choose where the table \
             starts, use read_csv(..., skip => {})",
            layout.file,
            counted(self.rows as u64, "row"),
            self.first,
            table_line - 1
        );
        let (words, width) = (&self.last_words, layout.names.len());
        let could_be_names = words.len() == width && words.iter().collect::<HashSet<_>>().len() == width;
        if could_be_names && width <= MAX_NAMES_SHOWN && !layout.has_header && options.names.is_none() {
            message += &format!(". If the last holds the names, use names => {}", sql_list(words));
        }
        Doubt::new("title", message)
    }
}

/// `rows` are the first rows of `sample`, and `remarks` have been skipped before it.
pub(super) fn find_layout(
    rows: &[SampleRow],
    sample: &TextChunk,
    remarks: Option<Titles>,
    file: &str,
    dialect: Dialect,
    options: &CsvOptions,
) -> Result<FileLayout> {
    let at = |row: &SampleRow| Location::new(file, row.line, None);
    if let Some(row) = rows.iter().find(|row| row.cells.len() > MAX_COLUMNS) {
        return Err(too_many_columns().at(at(row)));
    }
    let is_from_r = options.header != Some(false) && has_quoted_row_names(rows, &dialect);
    let start = match options.skip.is_some() || is_from_r {
        true => 0,
        false => find_table_start(rows, &dialect).map_err(|error| error.at(at(&rows[0])))?,
    };
    let (first, body) = (&rows[start], &rows[start + 1..]);
    let mut doubts = Vec::new();
    let has_header = match options.header.or(is_from_r.then_some(true)) {
        Some(has_header) => has_header,
        None => guess_header(first, body, &dialect, options, at(first), &mut doubts)?,
    };

    let is_short =
        is_from_r || has_header && body.len() > 1 && body.iter().all(|row| row.filled() > first.cells.len());
    let mut header = Vec::new();
    if has_header {
        let width = if is_from_r { first.filled() } else { used_width(first, sample, &dialect) };
        let text = |cell: &&[u8]| dialect.syntax.unquote(cell, &mut Vec::new()).trim_ascii().to_vec();
        header = first.written[..width].iter().map(text).collect();
    }
    let names = match &options.names {
        Some(names) => {
            let widest = if is_short { &body[0] } else { first };
            if !(widest.filled()..=widest.cells.len()).contains(&names.len()) {
                let given = counted(names.len() as u64, "name");
                let found = counted(widest.filled() as u64, "cell");
                let message = format!("names has {given}, but {} has {found}", excerpt(widest.text));
                return Err(Error::data(message).at(at(widest)));
            }
            names.clone()
        }
        None if has_header => {
            let mut names = header_names(&header, body, &dialect).map_err(|error| error.at(at(first)))?;
            if is_short {
                if !is_from_r {
                    doubts.push(row_names_doubt(&names, first, body, &dialect, at(first))?);
                }
                names.insert(0, "");
            }
            distinct_names(&names)
        }
        None => distinct_names(&vec![""; used_width(first, sample, &dialect)]),
    };

    let is_name = |cell: &[u8]| CellClass::of(cell, &dialect).is_text();
    // In one column of text, a cell that equals the name is as likely to be data.
    let repeatable = header.iter().any(|name| is_name(name))
        && (names.len() > 1 || body.iter().any(|row| CellClass::of(row.cells[0], &dialect).is_number()));
    let mut layout = FileLayout {
        file: file.to_owned(),
        lines_before_data: if has_header { first.last_line } else { first.line - 1 },
        names: names.into(),
        has_header,
        declared: None,
        has_guessed_quotes: options.quoting.is_none(),
        repeatable_header: repeatable.then(|| header.into()),
        plain_header: None,
        skip_bad_rows: options.skip_bad_rows,
        row_bytes: None,
        dialect,
        doubts,
    };
    let titles = match (remarks, (start > 0).then(|| Titles::of(&rows[..start]))) {
        (Some(above), Some(own)) => Some(Titles { rows: above.rows + own.rows, first: above.first, ..own }),
        (remarks, own) => remarks.or(own),
    };
    if let Some(titles) = titles {
        layout.doubts.insert(0, titles.doubt(first.line, &layout, options));
    }
    Ok(layout)
}

fn guess_header(
    first: &SampleRow,
    body: &[SampleRow],
    dialect: &Dialect,
    options: &CsvOptions,
    at: Location,
    doubts: &mut Vec<Doubt>,
) -> Result<bool> {
    let mut guess = find_header(first, body, dialect).map_err(|error| error.at(at.clone()))?;
    if let Some(names) = &options.names {
        // Names are usually given because the file has none, so text above text is then no reason to drop a row.
        let is_name = |(name, cell): (&String, &&[u8])| name.as_bytes().eq_ignore_ascii_case(cell);
        let is_typed = |column: usize| {
            let cells = body.iter().filter_map(|row| row.cells.get(column));
            let classes = cells.map(|cell| CellClass::of(cell, dialect));
            let (texts, typed): (Vec<_>, Vec<_>) =
                classes.filter(|class| *class != CellClass::Missing).partition(|class| class.is_text());
            typed.len() > texts.len()
        };
        if names.iter().zip(&first.cells).all(is_name) {
            guess = HeaderGuess { has_header: true, sure: true };
        } else if guess.has_header && !(0..first.cells.len()).any(is_typed) {
            guess = HeaderGuess { has_header: false, sure: false };
        }
    }
    if !guess.sure {
        let (taken, other) = if guess.has_header { ("names", "data") } else { ("data", "names") };
        let message = format!(
            "{at}: took {} as {taken}. If it is {other}, use read_csv(..., header => {})",
            excerpt(first.text),
            !guess.has_header
        );
        doubts.push(Doubt::new(taken, message));
    }
    Ok(guess.has_header)
}

fn header_names<'a>(header: &'a [Vec<u8>], body: &[SampleRow], dialect: &Dialect) -> Result<Vec<&'a str>> {
    let as_text = |name: &'a Vec<u8>| {
        str::from_utf8(name).map_err(|_| Error::data(format!("{} {NOT_UTF8}", excerpt(name))))
    };
    let mut names = header.iter().map(as_text).collect::<Result<Vec<_>>>()?;
    // numpy puts `# ` before a header, and writes only numbers under it. In `# of rooms` and `# Orders`, the mark
    // is a word.
    let is_plural =
        |name: &str| name.len() > 3 && name.ends_with('s') && !name.ends_with("ss") && !name.ends_with("us");
    let is_number = |cell: &&[u8]| !CellClass::of(cell, dialect).is_text();
    if let Some(name) = names.first().and_then(|name| name.strip_prefix("# "))
        && !name.contains(' ')
        && !is_plural(name)
        && !names.contains(&name)
        && body.iter().all(|row| row.cells.iter().all(is_number))
    {
        names[0] = name;
    }
    Ok(names)
}

/// The warning for a header with no quotes that is one name short, as R writes it above row names. It fails if
/// the first column cannot be such names, and for commas, with which R leaves an empty name.
fn row_names_doubt(
    names: &[&str],
    header: &SampleRow,
    body: &[SampleRow],
    dialect: &Dialect,
    at: Location,
) -> Result<Doubt> {
    let is_one_short = body.iter().all(|row| row.filled() == header.cells.len() + 1);
    let as_option = |names: &[&str]| format!("read_csv(..., names => {})", sql_list(distinct_names(names)));
    let are_shown = is_one_short && names.len() <= MAX_NAMES_SHOWN;
    let no_header = format!("read_csv(..., skip => {}, header => false)", header.last_line);
    let are_distinct = body.iter().map(|row| row.cells[0]).collect::<HashSet<_>>().len() == body.len();
    if is_one_short && are_distinct && dialect.syntax.delimiter != Delimiter::Byte(b',') {
        let fix = match are_shown {
            true => format!(
                "If the last column is the one with no name, use {}",
                as_option(&[names, &[""]].concat())
            ),
            false => format!("To leave the header out, use {no_header}"),
        };
        let message =
            format!("{at}: the header is one name short, so the first column is taken for row names. {fix}");
        return Ok(Doubt::new("row names", message));
    }
    let name_them = match are_shown {
        true => format!(
            "If the first column has none, use {}. Otherwise add",
            as_option(&[&[""], names].concat())
        ),
        false => "Add".to_owned(),
    };
    Err(Error::data(format!(
        "the header has {}, but the rows have {} cells. {name_them} the missing name, or leave the header out \
         with {no_header}",
        counted(header.cells.len() as u64, "name"),
        body[0].filled(),
    ))
    .at(at))
}

/// The number of the table's columns. Trailing separators make columns with no name and no values in the
/// sample, and those are not counted.
fn used_width(first: &SampleRow, sample: &TextChunk, dialect: &Dialect) -> usize {
    let mut width = first.filled();
    let mut index = CellIndex::new(sample, dialect.syntax, InstructionSet::best());
    while width < first.cells.len() && index.step() {
        for row in index.rows.iter().filter(|row| row.line > first.line) {
            let last_used =
                (width..row.cells.min(first.cells.len())).rfind(|at| !index.bare_cell(row, *at).is_empty());
            width = last_used.map_or(width, |last| last + 1);
        }
    }
    width
}
