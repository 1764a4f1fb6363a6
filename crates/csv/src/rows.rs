//! Separates the table's rows from a file's other lines: comments, repeated headers and malformed rows.

use std::sync::Arc;

use colfeed_common::{Location, counted, excerpt};

use crate::cell::{bare, is_runaway, unquote};
use crate::error::{Error, Result};
use crate::index::{CellIndex, RowSpan};
use crate::{Dialect, MAX_COLUMNS};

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
    /// The header's cells, if a later row that equals them can safely be dropped as a repeated header.
    pub(crate) repeatable_header: Option<Arc<[Vec<u8>]>>,
    /// The first line without its line end, if that is a header that left nothing to doubt. Another file that
    /// starts with the same line has the same layout.
    pub(crate) plain_header: Option<Arc<[u8]>>,
    pub skip_bad_rows: bool,
    /// The mean size of a row in the sample, or `None` if the file has no data.
    pub row_bytes: Option<f64>,
    /// Warnings for the user about guesses that may be wrong.
    pub warnings: Vec<String>,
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
}

/// A line that the user should be told about. It is left out of the table, unless it looks like a total.
#[derive(Clone, Debug, PartialEq)]
pub struct OddLine {
    pub line: u64,
    pub reason: OddLineReason,
}

impl FileLayout {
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
            let reason = if index.cells(&row).all(|cell| bare(cell).is_empty()) {
                match row.cells {
                    // `""` is how a table of one column writes a missing value.
                    1 if self.names.len() == 1 && line.contains(&b'"') => None,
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
                    if is_total(bare(index.cell(&row, 0))) {
                        odd_lines.push(OddLine { line: row.line, reason: OddLineReason::LooksLikeTotal });
                    }
                    index.rows[kept] = row;
                    kept += 1;
                }
            }
        }
        index.rows.truncate(kept);
        Ok(())
    }

    /// Whether a row of the right width is certainly one of the table's, with nothing to report.
    pub(crate) fn is_ordinary(&self, index: &CellIndex, row: &RowSpan) -> bool {
        Some(index.line(row)[0]) != self.dialect.comment
            && !index.cells(row).all(|cell| bare(cell).is_empty())
            && !self.repeats_header(index, row)
            && !is_total(bare(index.cell(row, 0)))
    }

    /// For each byte, whether every row that starts with it passes [`Self::is_ordinary`].
    pub(crate) fn usual_starts(&self) -> [bool; 256] {
        let mut usual = std::array::from_fn(|byte| matches!(byte as u8, b'+'..=b'z'));
        let totals = TOTALS.iter().flat_map(|word| [word[0], word[0].to_ascii_uppercase()]);
        let header = self.repeatable_header.as_ref().and_then(|header| header[0].first().copied());
        for byte in totals.chain(header).chain(self.dialect.comment).chain(self.dialect.delimiter.bytes()) {
            usual[usize::from(byte)] = false;
        }
        usual
    }

    #[inline]
    fn repeats_header(&self, index: &CellIndex, row: &RowSpan) -> bool {
        self.repeatable_header.as_ref().is_some_and(|header| {
            // Files joined with `cat` bring their byte-order marks along.
            let cells = index.cells(row).map(|cell| cell.strip_prefix(b"\xef\xbb\xbf").unwrap_or(cell));
            row.cells >= header.len()
                && cells.zip(header.iter()).all(|(cell, name)| unquote(cell).trim_ascii() == name)
        })
    }

    /// Checks the row's number of cells and its quotes. Returns `None` for a good row, and the cause for
    /// one that `skip_bad_rows` drops. Any other bad row is an error.
    #[inline]
    fn check_shape(&self, index: &CellIndex, row: &RowSpan) -> Result<Option<String>> {
        let width = self.names.len();
        if row.cells == width && row.line == row.last_line {
            return Ok(None);
        }
        let at =
            |column: usize| Location::new(&self.file, row.line, self.names.get(column).map(String::as_str));
        if row.cells > MAX_COLUMNS {
            return Err(too_many_columns().at(at(width)));
        }
        let runaway = if row.line == row.last_line { None } else { index.cells(row).position(is_runaway) };
        if let Some(column) = runaway {
            let cell = excerpt(index.cell(row, column));
            let last = row.last_line;
            let message = format!(
                "the quote that opens {cell} runs on to line {last}, and is probably never \
                 closed. Close it or remove it"
            );
            return Err(Error::data(message).at(at(column)));
        }
        let extra_cells_are_empty =
            || (width..row.cells).all(|column| bare(index.cell(row, column)).is_empty());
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
            false => Err(Error::data(format!(
                "{cause}. Correct the row, or drop such rows with read_csv(..., on_bad_row => 'skip')"
            ))
            .at(at(row.cells))),
        }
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
