//! Works out a file's layout from its first rows.
//!
//! The guesses are made in this order, each in a file of its own: the `delimiter`, the `quoting`, the
//! `decimal_mark`, and where the `table` starts, with its `header`. A guess that could be wrong leaves a
//! [`Doubt`], which names the option that settles it. An ARFF file states its layout, so `arff` guesses little.

mod arff;
mod decimal_mark;
mod delimiter;
mod header;
mod quoting;
mod sample;
mod table;

use colfeed_common::{Location, excerpt};

use self::decimal_mark::guess_decimal_mark;
use self::delimiter::guess_delimiter;
use self::header::is_remark;
use self::quoting::guess_quoting;
pub use self::sample::SniffInput;
use self::sample::{SAMPLE_BYTES, SampleRow, mode, sample_rows};
use self::table::{Titles, find_layout};
use crate::advice::zero_byte_advice;
use crate::error::{Error, Result};
use crate::{CsvOptions, Delimiter, Dialect, FileLayout, Syntax, TextChunk};

/// How many rows the layout is judged on. Types are judged on the whole sample.
const LAYOUT_ROWS: usize = 128;
/// About how much text the delimiter is judged on.
const LINES_BYTES: usize = 32 << 10;

/// Guesses whatever `options` leaves unset. Returns `None` for a file with no rows and no header. The chunk is
/// about the first MiB of data, on which the columns' types should be judged.
pub fn sniff(source: &SniffInput, options: &CsvOptions) -> Result<Option<(FileLayout, Option<TextChunk>)>> {
    let Some(mut layout) = guess_layout(source, options)? else {
        return Ok(None);
    };
    let data = source.first_chunk(&layout.dialect, layout.lines_before_data, SAMPLE_BYTES)?;
    layout.row_bytes = data.as_ref().map(|data| data.bytes() as f64 / data.rows as f64);
    Ok(Some((layout, data)))
}

/// Finds the layout of another file of the table that begins with `first`. It reads no more than it needs,
/// which for a file with the same header and commas is that one line. Its rows are taken to be as long as
/// those of `first`.
pub fn sniff_like(
    first: &FileLayout,
    source: &SniffInput,
    options: &CsvOptions,
) -> Result<Option<FileLayout>> {
    if !source.starts_with_line(first.plain_header.as_deref())? {
        let layout = guess_layout(source, options)?;
        return Ok(layout.map(|layout| FileLayout { row_bytes: first.row_bytes, ..layout }));
    }
    let mut layout = FileLayout { file: source.name.to_owned(), ..first.clone() };
    if layout.dialect.syntax.delimiter == Delimiter::Byte(b',') {
        return Ok(Some(layout));
    }
    let Some((syntax, sample)) = guess_quoting(source, &layout.dialect, 0, options, &mut layout.doubts)?
    else {
        return Ok(Some(layout));
    };
    layout.dialect.syntax = syntax;
    if options.known_decimal().is_none() {
        layout.dialect.decimal = guess_decimal_mark(&sample, syntax, source.name, &mut layout.doubts);
    }
    Ok(Some(layout))
}

fn guess_layout(source: &SniffInput, options: &CsvOptions) -> Result<Option<FileLayout>> {
    let file = source.name;
    // The delimiter is not known yet, so the first sample is read as plain lines.
    let as_lines = options.dialect(Delimiter::None);
    let mut skip = options.skip.unwrap_or(0);
    let Some(mut lines) = source.first_chunk(&as_lines, skip, LINES_BYTES)? else {
        return Ok(None);
    };
    let first = sample_rows(&lines, &as_lines, 1).remove(0);
    if first.text.contains(&0) {
        let message = format!("{} is not UTF-8. {}", excerpt(first.text), zero_byte_advice(first.text));
        return Err(Error::data(message).at(Location::new(file, first.line, None)));
    }
    if let Some(layout) = arff::layout(source, first.text, options)? {
        return Ok(Some(layout));
    }
    // Excel names the delimiter in a first line such as `sep=;`.
    let announced = match first.text.trim_ascii_start() {
        [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', byte] | [b'"', b's', b'e', b'p', b'=', byte, b'"']
            if *byte != b'"' =>
        {
            skip = first.line;
            Some(Delimiter::Byte(*byte))
        }
        _ => None,
    };
    let may_have_remarks = first.text.starts_with(b"#") && options.skip.is_none();
    let given = options.delimiter.or(announced);
    let mut guess = guess_delimiter(&lines, given, file, options);
    let mut titles = None;
    if may_have_remarks
        && (!guess.is_flawless || lines.lines().nth(1).is_some_and(is_remark))
        && let Some(remarks_end) = last_remark_line(source)?
        && let Some(below) = source.first_chunk(&as_lines, remarks_end, LINES_BYTES)?
    {
        guess = guess_delimiter(&below, given, file, options);
        lines = source.first_chunk(&as_lines, 0, SAMPLE_BYTES)?.expect("it has been read before");
        titles = remarks_above(&lines, remarks_end, &below, &options.dialect(guess.delimiter));
        skip = titles.as_ref().map_or(skip, |titles| titles.last_line);
    }
    let mut dialect = options.dialect(guess.delimiter);
    let mut doubts: Vec<_> = guess.doubt.into_iter().collect();

    // Dropping a sample returns its buffer to the pool, for the next sample to use.
    drop(lines);
    let Some((syntax, sample)) = guess_quoting(source, &dialect, skip, options, &mut doubts)? else {
        return Ok(None);
    };
    let has_usual_quotes = syntax == dialect.syntax;
    dialect.syntax = syntax;
    if options.known_decimal().is_none() {
        dialect.decimal = guess_decimal_mark(&sample, syntax, file, &mut doubts);
    }
    let rows = sample_rows(&sample, &dialect, LAYOUT_ROWS);
    let options =
        &CsvOptions { header: options.header.or(guess.starts_with_data.then_some(false)), ..options.clone() };
    let mut layout = find_layout(&rows, &sample, titles, file, dialect, options)?;
    layout.doubts.append(&mut doubts);
    if layout.has_header && layout.lines_before_data == 1 && layout.doubts.is_empty() && has_usual_quotes {
        // The number of columns must follow from the header alone, and not from the cells under it.
        let (header, width) = (&rows[0], layout.names.len());
        let has_every_name = header.filled() == header.cells.len() && header.cells.len() == width;
        layout.plain_header = (width > 1 && has_every_name).then(|| header.text.into());
    }
    Ok(Some(layout))
}

/// The last of the lines that start the file and begin with `#`, if other lines follow in the sample.
fn last_remark_line(source: &SniffInput) -> Result<Option<u64>> {
    let lines = source.first_chunk(&Dialect::new(Delimiter::None), 0, SAMPLE_BYTES)?;
    let is_content = |line: &[u8]| !line.trim_ascii().is_empty() && !line.starts_with(b"#");
    Ok(lines.and_then(|lines| Some(lines.first_line - 1 + lines.lines().position(is_content)? as u64)))
}

/// The remarks up to `remarks_end` that cannot belong to the table `below` them. The last ones may have its width,
/// and are then left to be judged as its header or its rows.
fn remarks_above(
    lines: &TextChunk,
    remarks_end: u64,
    below: &TextChunk,
    dialect: &Dialect,
) -> Option<Titles> {
    let rows = sample_rows(below, dialect, LAYOUT_ROWS);
    let width = mode(rows.iter().map(|row| row.cells.len()));
    // The rows may end in a separator that their header lacks, or the other way round.
    let widths = mode(rows.iter().map(SampleRow::filled)).max(2)..=width;
    // A quote in a remark need not be closed.
    let unquoted = dialect.with_syntax(Syntax { quote: None, ..dialect.syntax });
    let mut remarks = sample_rows(lines, &unquoted, remarks_end as usize);
    remarks.retain(|row| row.line <= remarks_end);
    let is_spaced = dialect.syntax.delimiter == Delimiter::Spaces;
    let is_title = |row: &SampleRow| {
        let is_last = remarks.last().is_some_and(|last| last.line == row.line);
        let fits = row.cells.len() == width || widths.contains(&row.filled());
        is_spaced || !fits || is_remark(row.text) && !is_last
    };
    let last = remarks.iter().rposition(is_title)?;
    Some(Titles::of(&remarks[..=last]))
}
