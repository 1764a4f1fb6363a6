//! Separates the table's rows from a file's other lines: comments, repeated headers and malformed rows.

use std::collections::HashMap;
use std::sync::Arc;

use colfeed_common::{Location, counted, excerpt};

use crate::advice::{hints_at_escape, quote_advice, width_advice};
use crate::error::{Error, Result};
use crate::index::{CellIndex, RowSpan};
use crate::{ColumnKind, Dialect, MAX_COLUMNS};

/// How the table is laid out in one file, as [`sniff`](crate::sniff()) found it.
#[derive(Clone, Debug)]
pub struct FileLayout {
    /// The file's name, for messages.
    pub file: String,
    pub dialect: Dialect,
    /// The number of lines above the first row of data: skipped lines, titles and the header.
    pub lines_before_data: u64,
    pub names: Arc<[String]>,
    pub has_header: bool,
    /// For each column, the type that the file itself gives it, if any. Only an ARFF file has this list.
    pub declared: Option<Arc<[Option<ColumnKind>]>>,
    /// Whether the user has said nothing about quotes, and so is told of rows that may not mean them as such.
    pub(crate) has_guessed_quotes: bool,
    /// The header's cells, if a later row that equals them can safely be dropped as a repeated header.
    pub(crate) repeatable_header: Option<Arc<[Vec<u8>]>>,
    /// The first line without its line end, if that is a header that left nothing to doubt. Another file that
    /// starts with the same line has the same layout.
    pub plain_header: Option<Arc<[u8]>>,
    pub skip_bad_rows: bool,
    /// The mean size of a row in the sample, or `None` if the file has no data.
    pub row_bytes: Option<f64>,
    pub doubts: Vec<Doubt>,
}

/// A warning about a guess that may be wrong.
#[derive(Clone, Debug)]
pub struct Doubt {
    /// What was guessed. The user hears of each guess once, however many files share it.
    pub guess: String,
    pub message: String,
}

impl Doubt {
    pub(crate) fn new(guess: impl Into<String>, message: String) -> Self {
        Self { guess: guess.into(), message }
    }
}

/// Why a line is reported as an [`OddLine`].
#[derive(Clone, Debug, PartialEq)]
pub enum OddLineReason {
    RepeatedHeader,
    OnlySeparators,
    /// The first cell is a word such as `Total`. The row is kept, since it may be data.
    LooksLikeTotal,
    /// `on_bad_row => 'skip'` dropped the row, for this cause.
    Bad(String),
    /// This many blank lines were left out of a table of one column.
    Blank(u64),
    /// A cell goes on after its closing quote. The row is kept.
    TextAfterQuote,
    /// A quoted cell spans lines that look like whole rows. The row is kept.
    SwallowedRows,
    /// The named column is used as a key, and has an integer such as `0117`. The row is kept.
    LeadingZero(String),
    /// A column of categories has this spelling of a missing value, which is read as text. The row is kept.
    SpelledMissing(&'static str),
    /// A line of JSON has a key that is not a column. The row is kept. `fix` is the option that would read the key.
    LateKey {
        key: String,
        fix: Option<String>,
    },
}

/// A line that the user should be told about. It is left out of the table, unless its reason says otherwise.
#[derive(Clone, Debug, PartialEq)]
pub struct OddLine {
    pub line: u64,
    pub reason: OddLineReason,
}

impl FileLayout {
    /// If this file's header has the cells of `first`'s in any order, gives each column the name that it has in
    /// `first`. The option `names` goes by position, and would otherwise swap the columns of such a file.
    pub fn take_names_of(&mut self, first: &Self) {
        let (Some(own), Some(other)) = (&self.repeatable_header, &first.repeatable_header) else {
            return;
        };
        if own == other && self.names.len() == first.names.len() {
            self.names = first.names.clone();
        } else if [own.len(), other.len(), self.names.len()] == [first.names.len(); 3] {
            let key = |cell: &Vec<u8>| cell.strip_prefix(b"# ").unwrap_or(cell).to_ascii_lowercase();
            let mut names: HashMap<_, _> = other.iter().map(key).zip(first.names.iter()).collect();
            if let Some(names) = own.iter().map(|cell| names.remove(&key(cell)).cloned()).collect() {
                self.names = names;
            }
        }
    }

    /// Leaves only the table's rows in `index.rows`, each of which then has a cell for every column, and
    /// adds to `odd_lines`. After an error, `index.rows` holds the table's rows above the one at fault.
    pub(crate) fn retain_table_rows(
        &self,
        index: &mut CellIndex,
        odd_lines: &mut Vec<OddLine>,
    ) -> Result<()> {
        let mut kept = 0;
        for at in 0..index.rows.len() {
            let row = index.rows[at];
            let line = index.line(&row);
            if Some(line[0]) == self.dialect.comment {
                continue;
            }
            let reason = if index.is_blank(&row) {
                match row.cells {
                    // `""` is how a table of one column writes a missing value.
                    1 if self.names.len() == 1 && !line.trim_ascii().is_empty() => None,
                    1 => continue,
                    _ => Some(OddLineReason::OnlySeparators),
                }
            } else if self.repeats_header(index, &row) {
                Some(OddLineReason::RepeatedHeader)
            } else {
                match self.check_shape(index, &row) {
                    Ok(cause) => cause.map(OddLineReason::Bad),
                    Err(error) => {
                        index.rows.truncate(kept);
                        return Err(error);
                    }
                }
            };
            match reason {
                Some(reason) => odd_lines.push(OddLine { line: row.line, reason }),
                None => {
                    let reason = self.suspicion(index, &row);
                    odd_lines.extend(reason.map(|reason| OddLine { line: row.line, reason }));
                    index.rows[kept] = row;
                    kept += 1;
                }
            }
        }
        index.rows.truncate(kept);
        Ok(())
    }

    /// What to report about a row that is kept.
    fn suspicion(&self, index: &CellIndex, row: &RowSpan) -> Option<OddLineReason> {
        if is_total(index.bare_cell(row, 0)) {
            Some(OddLineReason::LooksLikeTotal)
        } else if !self.has_guessed_quotes {
            None
        } else if index.loose_cell(row).is_some() {
            Some(OddLineReason::TextAfterQuote)
        } else {
            index.swallows_rows(row, row.cells).then_some(OddLineReason::SwallowedRows)
        }
    }

    /// Whether a row of the right width is certainly one of the table's, with nothing to report.
    pub(crate) fn is_ordinary(&self, index: &CellIndex, row: &RowSpan) -> bool {
        Some(index.line(row)[0]) != self.dialect.comment
            && !index.is_blank(row)
            && !self.repeats_header(index, row)
            && !is_total(index.bare_cell(row, 0))
    }

    /// For each byte, whether every row that starts with it passes [`Self::is_ordinary`].
    pub(crate) fn usual_starts(&self) -> [bool; 256] {
        let mut usual = std::array::from_fn(|byte| matches!(byte as u8, b'+'..=b'z'));
        let totals = TOTALS.iter().flat_map(|word| [word[0], word[0].to_ascii_uppercase()]);
        let header = self.repeatable_header.as_ref().and_then(|header| header[0].first().copied());
        let syntax = self.dialect.syntax;
        let marks =
            syntax.delimiter.first_bytes().into_iter().chain(syntax.quote).chain(self.dialect.comment);
        for byte in totals.chain(header).chain(marks) {
            usual[usize::from(byte)] = false;
        }
        usual
    }

    #[inline]
    fn repeats_header(&self, index: &CellIndex, row: &RowSpan) -> bool {
        self.repeatable_header.as_ref().is_some_and(|header| {
            // Files joined with `cat` bring their byte-order marks along.
            let cells = index.cells(row).map(|cell| cell.strip_prefix(b"\xef\xbb\xbf").unwrap_or(cell));
            // A bare cell equals its text unless it has an escape, and only then is it worth unescaping.
            let is_name = |cell: &[u8], name: &[u8]| {
                let bare = index.syntax.bare(cell);
                bare == name
                    || name.contains(&index.syntax.sought_quote())
                        && index.syntax.unquote(cell, &mut Vec::new()).trim_ascii() == name
            };
            row.cells >= header.len() && cells.zip(header.iter()).all(|(cell, name)| is_name(cell, name))
        })
    }

    /// Checks the row's number of cells and its quotes. Returns `None` for a good row, and the cause for
    /// one that `skip_bad_rows` drops. Any other bad row is an error.
    #[inline]
    fn check_shape(&self, index: &CellIndex, row: &RowSpan) -> Result<Option<String>> {
        let width = self.names.len();
        if row.cells == width && row.line == row.last_line && !index.has_loose_quotes {
            return Ok(None);
        }
        let at =
            |column: usize| Location::new(&self.file, row.line, self.names.get(column).map(String::as_str));
        if row.cells > MAX_COLUMNS {
            return Err(too_many_columns().at(at(width)));
        }
        if let Some(column) = index.loose_cell(row) {
            self.refuse_loose_cell(index.cell(row, column), row).map_err(|error| error.at(at(column)))?;
        }
        let extra_cells_are_empty =
            || (width..row.cells).all(|column| index.bare_cell(row, column).is_empty());
        if row.cells >= width && extra_cells_are_empty() {
            return Ok(None);
        }
        let cause = format!(
            "expected {} but found {} in {}",
            counted(width as u64, "cell"),
            row.cells,
            excerpt(index.line(row))
        );
        match self.skip_bad_rows {
            true => Ok(Some(cause)),
            false => {
                let fix = width_advice(index.line(row), index.cells(row), &self.dialect);
                Err(Error::data(format!("{cause}. {fix}")).at(at(row.cells)))
            }
        }
    }

    /// Fails if `cell`, which goes on after its closing quote, is surely misread.
    fn refuse_loose_cell(&self, cell: &[u8], row: &RowSpan) -> Result<()> {
        let (shown, fix) = (excerpt(cell), quote_advice(cell, self.dialect.syntax));
        // That is how a quote that was never closed looks, once it has taken in the rows up to the next quote.
        if memchr::memchr2(b'\r', b'\n', cell).is_some() {
            return Err(Error::data(format!(
                "the quote that opens {shown} runs on to line {}, and is probably never closed. Close it or \
                 remove it. {fix}",
                row.last_line
            )));
        }
        if self.has_guessed_quotes && hints_at_escape(cell, self.dialect.syntax) {
            return Err(Error::data(format!("{shown} goes on after its closing quote. {fix}")));
        }
        Ok(())
    }
}

const TOTALS: [&[u8]; 4] = [b"total", b"totals", b"subtotal", b"grand total"];

#[inline]
fn is_total(first_cell: &[u8]) -> bool {
    let word = first_cell.strip_suffix(b":").unwrap_or(first_cell);
    TOTALS.iter().any(|total| word.eq_ignore_ascii_case(total))
}

pub(crate) fn too_many_columns() -> Error {
    Error::data(format!("the row has more than the limit of {MAX_COLUMNS} columns"))
}
