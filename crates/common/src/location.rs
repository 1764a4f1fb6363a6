//! The file, line and column that a message points to.

use std::fmt;

/// A position in the input.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The file's path, or the name of an in-memory table.
    pub file: String,
    /// The line number, counted from 1 as in an editor. In a source with no lines, it is the row number.
    pub line: u64,
    /// The column's name, when one column is the cause.
    pub column: Option<String>,
}

impl Location {
    #[doc(hidden)]
    pub fn new(file: &str, line: u64, column: Option<&str>) -> Self {
        Self { file: file.to_owned(), line, column: column.map(str::to_owned) }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, line {}", self.file, self.line)?;
        match &self.column {
            Some(column) => write!(f, ", column {column}"),
            None => Ok(()),
        }
    }
}
