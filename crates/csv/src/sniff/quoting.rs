//! Finds whether a backslash escapes quotes, or quotes mean nothing at all. The usual quoting is kept unless it
//! reads the sample badly and another reads it well.

use colfeed_tensor::InstructionSet;

use super::sample::{SAMPLE_BYTES, SniffInput, mode};
use crate::advice::hints_at_escape;
use crate::error::Result;
use crate::index::CellIndex;
use crate::{CsvOptions, Delimiter, Dialect, Doubt, Syntax, TextChunk};

/// How one syntax reads the sample.
#[derive(Default)]
struct Reading {
    /// Rows with text after a closing quote, and a quote that is never closed.
    broken: usize,
    /// Rows with a quoted cell that spans what look like whole rows.
    swallowing: usize,
    /// Rows with another number of cells than most.
    ragged: usize,
    /// Cells on one line that are properly quoted.
    enclosed: usize,
    /// Whether some of those show that the writer meant its quotes: it doubled one, or quoted the whole header or most
    /// of a column.
    are_quotes_meant: bool,
}

impl Reading {
    /// `lines` may end inside quotes.
    fn of(lines: &TextChunk, dialect: &Dialect) -> Self {
        let syntax = dialect.syntax;
        let mut index = CellIndex::new(lines, syntax, InstructionSet::best());
        let (mut reading, mut widths, mut enclosed_by_column) = (Self::default(), Vec::new(), Vec::new());
        while index.step() {
            for row in index.rows.iter().filter(|row| Some(index.line(row)[0]) != dialect.comment) {
                let is_broken = index.loose_cell(row).is_some();
                reading.broken += usize::from(is_broken);
                reading.swallowing += usize::from(index.swallows_rows(row, row.cells));
                widths.push(row.cells);
                if is_broken || !index.has_quotes {
                    continue;
                }
                enclosed_by_column.resize(row.cells.max(enclosed_by_column.len()), 0);
                let before = reading.enclosed;
                for (cell, count) in index.cells(row).zip(&mut enclosed_by_column) {
                    if let Some(inner) = syntax.enclosed(cell.trim_ascii()) {
                        *count += 1;
                        reading.enclosed += usize::from(row.line == row.last_line);
                        reading.are_quotes_meant |= inner.contains(&syntax.sought_quote());
                    }
                }
                reading.are_quotes_meant |= widths.len() == 1 && reading.enclosed - before == row.cells;
            }
        }
        // A sample that is not the whole file may end within an honest quoted cell, though hardly a very long one.
        let honest_lines = if lines.bytes() < SAMPLE_BYTES { 0 } else { 100 };
        reading.broken += usize::from(index.unclosed_lines() > honest_lines);
        reading.are_quotes_meant |= enclosed_by_column.iter().any(|count| 2 * count > widths.len());
        let width = mode(widths.iter().copied());
        reading.ragged = widths.iter().filter(|own| **own != width).count();
        reading
    }

    fn flaws(&self) -> usize {
        self.broken + self.swallowing + self.ragged
    }
}

/// Returns the syntax to use in place of the one in `dialect`, and the sample after `skip` lines that it gives.
/// `None` if there are no rows.
pub(super) fn guess_quoting(
    source: &SniffInput,
    dialect: &Dialect,
    skip: u64,
    options: &CsvOptions,
    doubts: &mut Vec<Doubt>,
) -> Result<Option<(Syntax, TextChunk)>> {
    let usual = dialect.syntax;
    let sample = source.first_chunk(dialect, skip, SAMPLE_BYTES);
    // Programs that write these delimiters often know nothing of quotes. With commas, a stray quote is damage.
    let may_be_unquoted = matches!(usual.delimiter, Delimiter::Byte(b'\t') | Delimiter::Long(_));
    let is_suspect = |sample: &TextChunk| {
        hints_at_escape(sample.as_bytes(), usual) || may_be_unquoted && has_odd_quotes(sample, usual)
    };
    if options.quoting.is_none()
        && sample.as_ref().map_or(true, |sample| sample.as_ref().is_some_and(is_suspect))
        && let Some(lines) = source.first_chunk(&options.dialect(Delimiter::None), skip, SAMPLE_BYTES)?
        && let Some(syntax) = better_syntax(&lines, dialect, may_be_unquoted, source.name, doubts)
    {
        let sample = source.first_chunk(&dialect.with_syntax(syntax), skip, SAMPLE_BYTES)?;
        return Ok(sample.map(|sample| (syntax, sample)));
    }
    Ok(sample?.map(|sample| (usual, sample)))
}

/// Whether some cell goes on after its closing quote, or spans lines. It is a quick test, which most files pass.
fn has_odd_quotes(sample: &TextChunk, syntax: Syntax) -> bool {
    let mut index = CellIndex::new(sample, syntax, InstructionSet::best());
    let has_quotes = memchr::memchr(syntax.sought_quote(), sample.as_bytes()).is_some();
    while has_quotes && index.step() {
        if index.has_loose_quotes || index.rows.iter().any(|row| row.line < row.last_line) {
            return true;
        }
    }
    false
}

fn better_syntax(
    lines: &TextChunk,
    dialect: &Dialect,
    may_be_unquoted: bool,
    file: &str,
    doubts: &mut Vec<Doubt>,
) -> Option<Syntax> {
    let read = |syntax: Syntax| Reading::of(lines, &dialect.with_syntax(syntax));
    let usual = read(dialect.syntax);
    if hints_at_escape(lines.as_bytes(), dialect.syntax) {
        let syntax = Syntax { escape: Some(b'\\'), ..dialect.syntax };
        let escaped = read(syntax);
        if escaped.broken == 0 && escaped.flaws() < usual.flaws() {
            return Some(syntax);
        }
    }
    let syntax = Syntax { quote: None, ..dialect.syntax };
    if !may_be_unquoted
        || usual.broken + usual.swallowing == 0
        || usual.are_quotes_meant
        || read(syntax).ragged > usual.ragged
    {
        return None;
    }
    if usual.broken == 0 || usual.enclosed > 0 {
        let message = format!(
            "{file}: took quotes as ordinary characters, as read_csv(..., quote => '') does. If they enclose cells, \
             use quote => '\"'"
        );
        doubts.push(Doubt::new("no quotes", message));
    }
    Some(syntax)
}
