//! How a file is written, and what the user has said about it.

use colfeed_tensor::is_usual_null;
use serde::{Deserialize, Serialize};

use crate::ColumnKind;

/// What separates the cells of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Delimiter {
    Byte(u8),
    /// Any run of spaces and tabs.
    Spaces,
    /// A row is one line, and quotes mean nothing.
    None,
}

impl Delimiter {
    /// The bytes that can separate cells.
    pub(crate) fn bytes(self) -> [u8; 2] {
        match self {
            Self::Byte(byte) => [byte; 2],
            Self::Spaces => [b' ', b'\t'],
            Self::None => [b'\n'; 2],
        }
    }
}

/// The syntax of one file. It is RFC 4180, with these departures:
///
/// - A line ends in LF, CRLF or CR.
/// - Spaces and tabs around a cell are not part of it, and may come before its opening quote.
/// - A quote inside an unquoted cell is an ordinary character.
/// - Text after a closing quote joins the cell, unless the cell spans lines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dialect {
    pub delimiter: Delimiter,
    /// The decimal mark: `.` or `,`.
    pub decimal: u8,
    /// A row that starts with this byte is a comment.
    pub comment: Option<u8>,
    /// The user's spellings of a missing value, which replace the usual ones.
    pub nulls: Option<Vec<String>>,
}

impl Dialect {
    pub fn new(delimiter: Delimiter) -> Self {
        Self { delimiter, decimal: b'.', comment: None, nulls: None }
    }

    /// Whether `cell` is missing in a column of any type but text.
    #[inline]
    pub(crate) fn is_null(&self, cell: &[u8]) -> bool {
        match &self.nulls {
            _ if cell.is_empty() => true,
            Some(_) => self.is_named_null(cell),
            None => !cell[0].is_ascii_digit() && is_usual_null(cell),
        }
    }

    /// Whether `cell` is one of the user's spellings of a missing value. These apply to text columns too.
    pub(crate) fn is_named_null(&self, cell: &[u8]) -> bool {
        self.nulls.iter().flatten().any(|null| null.as_bytes() == cell)
    }
}

/// The options of `read_csv`. Whatever is unset is found from the file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CsvOptions {
    pub delimiter: Option<Delimiter>,
    pub header: Option<bool>,
    /// The number of lines to discard at the start of the file.
    pub skip: Option<u64>,
    pub nulls: Option<Vec<String>>,
    pub decimal: Option<u8>,
    pub comment: Option<u8>,
    pub encoding: Option<&'static encoding_rs::Encoding>,
    /// The declared types, by column name.
    pub types: Vec<(String, ColumnKind)>,
    pub all_text: bool,
    /// The positions of columns to read as text whatever their cells look like. They count as guessed and
    /// not as declared, so `""` in them is a missing value.
    pub text_columns: Vec<usize>,
    pub skip_bad_rows: bool,
}
