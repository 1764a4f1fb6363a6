//! Reads the header of a dense ARFF file, as Weka and OpenML write it. The rows under it are CSV.

use colfeed_common::{Location, distinct_names, excerpt};

use super::sample::{SAMPLE_BYTES, SniffInput, sample_rows};
use crate::error::{Error, Result};
use crate::index::CellIndex;
use crate::rows::too_many_columns;
use crate::{ColumnKind, CsvOptions, Delimiter, Dialect, FileLayout, MAX_COLUMNS, NOT_UTF8, Syntax};

/// The declarations above the rows.
struct Header {
    names: Vec<String>,
    kinds: Vec<Option<ColumnKind>>,
    /// The line of `@data`.
    last_line: u64,
}

/// The layout of an ARFF file, or `None` if the file is not one. A query that says where the rows are, or how they
/// are written, has the file read as plain CSV.
pub(super) fn layout(
    source: &SniffInput,
    first_line: &[u8],
    options: &CsvOptions,
) -> Result<Option<FileLayout>> {
    let is_described = options.skip.is_some() || options.comment.is_some() || options.header == Some(false);
    if is_described || !matches!(first_line.trim_ascii_start(), [b'%' | b'@', ..]) {
        return Ok(None);
    }
    let Some(Header { mut names, kinds, last_line }) = read_header(source)? else {
        return Ok(None);
    };
    if let Some(given) = &options.names {
        if given.len() != names.len() {
            let message =
                format!("{}: names has {} entries for {} attributes", source.name, given.len(), names.len());
            return Err(Error::data(message));
        }
        names = given.clone();
    }
    let mut dialect = Dialect { comment: Some(b'%'), is_arff: true, ..options.dialect(Delimiter::None) };
    dialect.nulls.get_or_insert_with(|| vec!["?".to_owned()]);
    dialect.syntax = find_syntax(source, &dialect, last_line, names.len(), options)?;
    Ok(Some(FileLayout {
        file: source.name.to_owned(),
        dialect,
        lines_before_data: last_line,
        names: distinct_names(&names.iter().map(String::as_str).collect::<Vec<_>>()).into(),
        has_header: true,
        declared: Some(kinds.into()),
        has_guessed_quotes: false,
        repeatable_header: None,
        plain_header: None,
        skip_bad_rows: options.skip_bad_rows,
        row_bytes: None,
        doubts: Vec::new(),
    }))
}

/// `None` unless the first line that is not a comment declares a relation.
fn read_header(source: &SniffInput) -> Result<Option<Header>> {
    let mut splitter = source.splitter(&Dialect::new(Delimiter::None), 64 << 10)?;
    let (mut names, mut kinds, mut has_relation) = (Vec::new(), Vec::new(), false);
    while let Some(chunk) = splitter.next_chunk()? {
        for (text, line) in chunk.lines().map(<[u8]>::trim_ascii).zip(chunk.first_line..) {
            let at = || Location::new(source.name, line, None);
            let refuse = |cause: &str| Error::data(format!("{} {cause}", excerpt(text))).at(at());
            let (keyword, rest) =
                text.split_at(text.iter().position(u8::is_ascii_whitespace).unwrap_or(text.len()));
            match &keyword.to_ascii_lowercase()[..] {
                [] | [b'%', ..] => {}
                b"@relation" => has_relation = true,
                _ if !has_relation => return Ok(None),
                b"@attribute" if names.len() == MAX_COLUMNS => return Err(too_many_columns().at(at())),
                b"@attribute" => {
                    let (name, declared) =
                        split_name(str::from_utf8(rest).map_err(|_| refuse(NOT_UTF8))?.trim());
                    let kind = kind_of(declared).ok_or_else(|| {
                        refuse("has no ARFF type that can be read: numeric, integer, string, date or a list in braces")
                    })?;
                    names.push(name);
                    kinds.push(kind);
                }
                b"@data" if !names.is_empty() => return Ok(Some(Header { names, kinds, last_line: line })),
                // KEEL's files add these, which do not change the table.
                b"@input" | b"@inputs" | b"@output" | b"@outputs" => {}
                _ => return Err(refuse("is not an @attribute, and stands before the rows of an ARFF file")),
            }
        }
    }
    match has_relation {
        true => Err(Error::data(format!("{}: the ARFF header has no @data line", source.name))),
        false => Ok(None),
    }
}

/// Splits a declaration into its name, which may be quoted, and its type.
fn split_name(declaration: &str) -> (String, &str) {
    let mut chars = declaration.chars();
    let Some(quote @ ('\'' | '"')) = chars.next() else {
        let end = declaration.find(|c: char| c.is_whitespace() || c == '{').unwrap_or(declaration.len());
        return (declaration[..end].to_owned(), declaration[end..].trim());
    };
    let mut name = String::new();
    while let Some(c) = chars.next().filter(|c| *c != quote) {
        name.extend(if c == '\\' { chars.next() } else { Some(c) });
    }
    (name, chars.as_str().trim())
}

/// `Some(None)` leaves the type to be found from the cells, and `None` is for a type that cannot be read.
fn kind_of(declared: &str) -> Option<Option<ColumnKind>> {
    if let Some(values) = declared.strip_prefix('{') {
        // Classes such as {0, 1} are more useful as numbers, which a loader can take as they are.
        let is_integer = |value: &str| value.parse::<i64>().is_ok_and(|number| number.to_string() == value);
        let values = values.split('}').next()?.split(',').map(|value| value.trim().trim_matches(['\'', '"']));
        return Some(Some(if values.into_iter().all(is_integer) {
            ColumnKind::Integer
        } else {
            ColumnKind::Text
        }));
    }
    match &*declared.split(|c: char| !c.is_ascii_alphabetic()).next()?.to_lowercase() {
        "numeric" | "real" => Some(Some(ColumnKind::Float)),
        "string" => Some(Some(ColumnKind::Text)),
        // Weka takes `integer` for `numeric`, so such a column may have fractions.
        "integer" | "date" => Some(None),
        _ => None,
    }
}

/// ARFF allows commas or blanks, and either quote. The first rows show which of them the file has.
fn find_syntax(
    source: &SniffInput,
    as_lines: &Dialect,
    skip: u64,
    width: usize,
    options: &CsvOptions,
) -> Result<Syntax> {
    let mut syntax = Syntax { delimiter: Delimiter::Byte(b','), quote: Some(b'\''), escape: Some(b'\\') };
    if let Some(lines) = source.first_chunk(as_lines, skip, SAMPLE_BYTES)? {
        let first = sample_rows(&lines, as_lines, 1).remove(0);
        if first.cells[0].starts_with(b"{") {
            let message =
                format!("{} is a row of sparse ARFF. Only dense ARFF can be read", excerpt(first.text));
            return Err(Error::data(message).at(Location::new(source.name, first.line, None)));
        }
        if width > 1 && !first.text.contains(&b',') {
            syntax.delimiter = Delimiter::Spaces;
        }
        // Whichever quote opens a cell first is the one that can hide a delimiter.
        let unquoted = Syntax { quote: None, escape: None, ..syntax };
        let mut index = CellIndex::new(&lines, unquoted, colfeed_tensor::InstructionSet::best());
        let mut opening = None;
        while opening.is_none() && lines.as_bytes().contains(&b'"') && index.step() {
            let rows = index.rows.iter().filter(|row| !index.line(row).starts_with(b"%"));
            let starts = rows.flat_map(|row| index.cells(row)).filter_map(|cell| cell.trim_ascii().first());
            opening = starts.copied().find(|byte| matches!(byte, b'\'' | b'"'));
        }
        syntax.quote = opening.or(syntax.quote);
    }
    let quote = options.quoting.map_or(syntax.quote, |quoting| quoting.quote);
    Ok(Syntax { delimiter: options.delimiter.unwrap_or(syntax.delimiter), quote, ..syntax })
}
