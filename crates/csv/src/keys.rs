//! Watches the columns that a query uses as keys, for cells whose guessed type changes which keys are equal.

use crate::grid::CellGrid;
use crate::{ColumnKind, ColumnType, FileLayout, OddLineReason, TypeBasis};

/// What R, SQL databases and spreadsheets write for a missing text. `None` and `?` are not among them, because
/// they are often meant as categories.
const MISSING_TEXTS: [&str; 6] = ["NA", "N/A", "#N/A", "<NA>", "\\N", "NULL"];

/// The spelling of a missing value that `text` is, if it is one that [`KeyUse::Category`] is warned of.
pub fn as_missing_text(text: &[u8]) -> Option<&'static str> {
    MISSING_TEXTS.into_iter().find(|missing| missing.as_bytes() == text)
}

/// How a query uses a column's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeyUse {
    /// They are hashed or joined on.
    Key,
    /// Each of them gets an id of its own.
    Category,
}

/// The first row of `grid` whose cell in `column` should be reported, and why.
pub(crate) fn first_doubtful_key(
    grid: &CellGrid,
    layout: &FileLayout,
    column: usize,
    column_type: ColumnType,
    usage: KeyUse,
) -> Option<(usize, OddLineReason)> {
    // Nearly every cell is ruled out by its first bytes, in a loop with no branch.
    let any_cell = |is_suspect: fn(&[u8; 2], u32) -> bool| {
        grid.column(column).fold(false, |found, (before, after)| {
            let start = grid.text[before as usize + 1..].first_chunk().expect("the text has a margin");
            found | is_suspect(start, after - before - 1)
        })
    };
    match column_type {
        ColumnType { basis: TypeBasis::Declared, .. } => None,
        ColumnType { kind: ColumnKind::Integer | ColumnKind::Float, .. } => {
            let is_padded = |row: &usize| matches!(grid.bare_cell(*row, column), [b'0', b'0'..=b'9', ..]);
            // Quotes and spaces come before the digits in ASCII.
            let rows =
                if any_cell(|start, length| (start[0] <= b'0') & (length > 1)) { grid.rows } else { 0 };
            Some(((0..rows).find(is_padded)?, OddLineReason::LeadingZero(layout.names[column].clone())))
        }
        ColumnType { kind: ColumnKind::Text, .. }
            if usage == KeyUse::Category && layout.dialect.nulls.is_none() =>
        {
            let has_suspect = any_cell(|start, length| {
                (start[0] == b'N') & (length <= 4) | (start[1] == b'N') & (length <= 5)
            });
            // R quotes the text "NA", and leaves only a missing value bare.
            let spelling = |row: usize| Some((row, as_missing_text(grid.cell(row, column).trim_ascii())?));
            let (row, spelling) = (0..if has_suspect { grid.rows } else { 0 }).find_map(spelling)?;
            Some((row, OddLineReason::SpelledMissing(spelling)))
        }
        _ => None,
    }
}
