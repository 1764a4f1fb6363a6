//! Words what can be done about a cell or a row. An option is suggested only if it would get past that input.

use colfeed_common::{as_sql, excerpt, sql_list, sql_text};
use colfeed_tensor::CellValue;

use crate::{ColumnKind, Delimiter, Dialect, NOT_UTF8, Syntax, cell};

/// A longer cell is no spelling of a missing value.
const MAX_NULL_BYTES: usize = 40;

/// How the advice starts when nothing in the cell shows a better way to read it.
pub const CORRECT_IT: &str = "Correct it";

/// Says that `cell`, which is in the column `name`, is not of the kind `expected`, and what can be done about it.
pub(crate) fn mismatch_message(cell: &[u8], name: &str, expected: ColumnKind, dialect: &Dialect) -> String {
    let shown = excerpt(cell);
    let Ok(text) = str::from_utf8(cell) else {
        return format!("{shown} {NOT_UTF8}");
    };
    let fix = match expected {
        ColumnKind::Integer | ColumnKind::Float => number_advice(text, name, expected, dialect),
        _ => None,
    };
    let fix = fix.unwrap_or_else(|| {
        let skip = "on_bad_row => 'skip'";
        if text.len() > MAX_NULL_BYTES || text.contains(char::is_control) {
            return format!("{CORRECT_IT}, or drop such rows with read_csv(..., {skip})");
        }
        let nulls = sql_list(dialect.nulls.iter().flatten().map(String::as_str).chain([text]));
        format!("{CORRECT_IT}, call it missing with read_csv(..., nulls => {nulls}), or drop such rows with {skip}")
    });
    format!("{shown} is not {}. {fix}", expected.noun())
}

/// The way to read `text` as a number, if there is one.
fn number_advice(text: &str, name: &str, expected: ColumnKind, dialect: &Dialect) -> Option<String> {
    let fits = |text: &str, dialect: &Dialect| match expected {
        ColumnKind::Integer => matches!(cell::number::<i64>(text.as_bytes(), dialect), CellValue::Value(_)),
        _ => matches!(cell::number::<f64>(text.as_bytes(), dialect), CellValue::Value(_)),
    };
    let single_quoted = Syntax { quote: Some(b'\''), ..dialect.syntax }.enclosed(text.as_bytes());
    if single_quoted.is_some() && fits(&text[1..text.len() - 1], dialect) {
        return Some("For cells in single quotes, use read_csv(..., quote => '''')".to_owned());
    }
    let with_marks = |decimal: u8, thousands: Option<u8>| Dialect { decimal, thousands, ..dialect.clone() };
    let mark = |byte: u8| sql_text(&char::from(byte).to_string());
    let mut fixes = Vec::new();
    let marks_decimals =
        |decimal: &u8| dialect.thousands != Some(*decimal) && fits(text, &with_marks(*decimal, None));
    if let Some(decimal) = [b'.', b','].into_iter().find(marks_decimals) {
        fixes.push(format!("If {0} marks decimals, use read_csv(..., decimal => {0})", mark(decimal)));
    }
    let pairs = [(b'.', b','), (b',', b'.'), (b'.', b' '), (b',', b' '), (b'.', b'\''), (b'.', b'_')];
    let groups = |(decimal, thousands): &(u8, u8)| {
        fits(text, &with_marks(*decimal, Some(*thousands))) && !fits(text, &with_marks(*decimal, None))
    };
    if let Some((decimal, thousands)) = pairs.into_iter().find(groups) {
        let (decimal, thousands) = (mark(decimal), mark(thousands));
        fixes.push(format!(
            "If {thousands} groups thousands, use read_csv(..., thousands => {thousands}, decimal => {decimal})"
        ));
    }
    if !fixes.is_empty() {
        return Some(fixes.join(". "));
    }
    let symbol = text.chars().find(|c| "$€£¥%".contains(*c))?;
    let amount = text.replace(symbol, "");
    let mut cleaned = format!("replace({}, '{symbol}', '')", as_sql(name));
    // Beside dollars and pounds, a comma groups thousands. Elsewhere it may be the decimal mark.
    let thousands = matches!(symbol, '$' | '£').then_some(b',').filter(|_| dialect.decimal == b'.');
    if thousands.is_some() {
        cleaned = format!("replace({cleaned}, ',', '')");
    }
    fits(&amount, &with_marks(b'.', thousands))
        .then(|| format!("To drop the {symbol}, use CAST({cleaned} AS DOUBLE)"))
}

/// Whether `text` has a backslash before a quote, which `syntax` does not take for an escape.
pub(crate) fn hints_at_escape(text: &[u8], syntax: Syntax) -> bool {
    let has_pair = |quote: u8| memchr::memmem::find(text, &[b'\\', quote]).is_some();
    syntax.escape.is_none() && !syntax.delimiter.contains(b'\\') && syntax.quote.is_some_and(has_pair)
}

/// The option to try for a row whose quotes do not pair up as `syntax` expects.
pub(crate) fn quote_advice(row: &[u8], syntax: Syntax) -> &'static str {
    let first_line = &row[..memchr::memchr2(b'\r', b'\n', row).unwrap_or(row.len())];
    match hints_at_escape(first_line, syntax) {
        true => "If a backslash escapes a quote, use read_csv(..., escape => '\\')",
        false => "If quotes are ordinary characters, use read_csv(..., quote => '')",
    }
}

/// What can be done about a row that has the wrong number of cells.
pub(crate) fn width_advice<'a>(
    row: &[u8],
    cells: impl Iterator<Item = &'a [u8]>,
    dialect: &Dialect,
) -> String {
    let (syntax, cells) = (dialect.syntax, Vec::from_iter(cells));
    let opens_single_quote = |cell: &[u8]| matches!(cell.trim_ascii(), [b'\'', .., last] if *last != b'\'');
    let likely = if hints_at_escape(row, syntax) || cells.iter().any(|cell| syntax.has_text_after_quote(cell))
    {
        quote_advice(row, syntax)
    } else if row.starts_with(b"#") && dialect.comment.is_none() && syntax.delimiter != Delimiter::Byte(b'#')
    {
        "If it is a comment, use read_csv(..., comment => '#')"
    } else if syntax.quote != Some(b'\'') && cells.into_iter().any(opens_single_quote) {
        "For cells in single quotes, use read_csv(..., quote => '''')"
    } else {
        return "Correct the row, or drop such rows with read_csv(..., on_bad_row => 'skip')".to_owned();
    };
    format!("{likely}. Otherwise correct the row, or drop such rows with on_bad_row => 'skip'")
}

/// What can be done about a first line with a zero byte, which no encoding of one byte a character explains.
pub(crate) fn zero_byte_advice(line: &[u8]) -> &'static str {
    match line {
        [1..=255, 0] | [1..=255, 0, 1..=255, 0, ..] => {
            "If it is UTF-16, use read_csv(..., encoding => 'utf-16le')"
        }
        [0, 1..=255, 0, ..] => "If it is UTF-16, use read_csv(..., encoding => 'utf-16be')",
        _ => "It has zero bytes, as binary files and UTF-32 do. Save the table as CSV in UTF-8",
    }
}
