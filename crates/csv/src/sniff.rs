//! Works out a file's layout and column types from its first rows.

use std::io::{self, Read};

use colfeed_common::{Location, counted, distinct_names, excerpt};
use colfeed_tensor::InstructionSet;

use crate::cell::{bare, unquote};
use crate::delimiter::{DecimalMarkGuess, DelimiterGuess, find_decimal_mark, find_delimiter};
use crate::error::{Error, Result};
use crate::header::{find_header, find_table_start};
use crate::index::CellIndex;
use crate::profile::CellClass;
use crate::rows::too_many_columns;
use crate::{
    BufferPool, ChunkSize, CsvOptions, Delimiter, Dialect, FileLayout, MAX_COLUMNS, NOT_UTF8, Splitter,
    TextChunk,
};

/// About how much text the types are judged on.
const SAMPLE_BYTES: usize = 1 << 20;
/// How many rows the layout is judged on. Types are judged on the whole sample.
const LAYOUT_ROWS: usize = 128;
/// Sampling of rows stops at this many cells, so that a wide file does not delay the first batch.
const LAYOUT_CELLS: usize = 20 << 10;
/// How many rows are sampled even if they exceed `LAYOUT_CELLS`.
const MIN_ROWS: usize = 8;

/// A row of the sample, with its cells as they are written.
pub(crate) struct SampleRow<'a> {
    pub cells: Vec<&'a [u8]>,
    pub text: &'a [u8],
    pub line: u64,
    last_line: u64,
}

impl SampleRow<'_> {
    /// The number of cells up to and including the last one that is not empty.
    pub fn filled(&self) -> usize {
        self.cells.iter().rposition(|cell| !bare(cell).is_empty()).map_or(0, |last| last + 1)
    }
}

/// Returns up to `max_rows` rows from the start of `chunk`, leaving out comments and rows of empty cells.
pub(crate) fn sample_rows<'a>(
    chunk: &'a TextChunk,
    dialect: &Dialect,
    max_rows: usize,
) -> Vec<SampleRow<'a>> {
    let mut index = CellIndex::new(chunk, dialect.delimiter, InstructionSet::best());
    let (mut rows, mut cells) = (Vec::new(), 0);
    while index.step() {
        let sampled = index.rows.iter().map(|row| SampleRow {
            cells: index.cells(row).collect(),
            text: index.line(row),
            line: row.line,
            last_line: row.last_line,
        });
        let is_content = |row: &SampleRow| {
            row.cells.len() > MAX_COLUMNS || row.filled() > 0 && Some(row.text[0]) != dialect.comment
        };
        for row in sampled.filter(is_content) {
            cells += row.cells.len();
            rows.push(row);
            if rows.len() >= max_rows || rows.len() >= MIN_ROWS && cells >= LAYOUT_CELLS {
                return rows;
            }
        }
    }
    rows
}

/// The most common value; of several, the one that comes first.
pub(crate) fn mode(values: impl Iterator<Item = usize>) -> usize {
    let values: Vec<usize> = values.collect();
    let count = |value: &&usize| values.iter().filter(|other| other == value).count();
    values.iter().rev().max_by_key(count).copied().unwrap_or(0)
}

/// A file whose first rows can be read more than once.
pub struct SniffInput<'a> {
    pub name: &'a str,
    /// Opens the file's text from the start.
    pub open: &'a dyn Fn() -> io::Result<Box<dyn Read + Send>>,
    pub buffers: &'a BufferPool,
}

impl SniffInput<'_> {
    fn starts_with_line(&self, line: Option<&[u8]>) -> Result<bool> {
        let Some(line) = line else {
            return Ok(false);
        };
        let mut start = Vec::with_capacity(line.len() + 1);
        let read = (self.open)().and_then(|input| input.take(line.len() as u64 + 1).read_to_end(&mut start));
        read.map_err(|cause| Error::read(self.name, cause))?;
        Ok(matches!(start.strip_prefix(line), Some(b"\r" | b"\n")))
    }

    /// The first chunk after `skip` lines that has a row in it.
    fn first_chunk(&self, dialect: &Dialect, skip: u64, bytes: usize) -> Result<Option<TextChunk>> {
        let chunk_size = ChunkSize { bytes, rows: usize::MAX, ..ChunkSize::at_multiples_of(MIN_ROWS) };
        let input = (self.open)().map_err(|cause| Error::read(self.name, cause))?;
        let mut splitter = Splitter::new(input, self.name, dialect, chunk_size, self.buffers);
        splitter.skip_lines(skip)?;
        while let Some(chunk) = splitter.next_chunk()? {
            if !sample_rows(&chunk, dialect, 1).is_empty() {
                return Ok(Some(chunk));
            }
        }
        Ok(None)
    }
}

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
    if options.decimal.is_none()
        && layout.dialect.delimiter != Delimiter::Byte(b',')
        && let Some(sample) = source.first_chunk(&layout.dialect, 0, SAMPLE_BYTES)?
    {
        layout.dialect.decimal =
            guess_decimal_mark(&sample, &layout.dialect, source.name, &mut layout.warnings);
    }
    Ok(Some(layout))
}

fn guess_decimal_mark(sample: &TextChunk, dialect: &Dialect, file: &str, warnings: &mut Vec<String>) -> u8 {
    let DecimalMarkGuess { mark, may_group_thousands } = find_decimal_mark(sample, dialect.delimiter);
    if may_group_thousands {
        warnings.push(format!(
            "{file}: took '.' as the decimal mark, but three digits always follow it. If it groups thousands, \
             read those columns as VARCHAR and remove it with replace(). If not, use read_csv(..., decimal => '.')"
        ));
    }
    mark
}

fn guess_layout(source: &SniffInput, options: &CsvOptions) -> Result<Option<FileLayout>> {
    let file = source.name;
    let mut dialect =
        Dialect { comment: options.comment, nulls: options.nulls.clone(), ..Dialect::new(Delimiter::None) };
    let mut skip = options.skip.unwrap_or(0);
    // The delimiter is not known yet, so the first sample is read as plain lines.
    let Some(lines) = source.first_chunk(&dialect, skip, 32 << 10)? else {
        return Ok(None);
    };
    let first = sample_rows(&lines, &dialect, 1).remove(0);
    if first.text.contains(&0) {
        let message = format!("{} {NOT_UTF8}", excerpt(first.text));
        return Err(Error::data(message).at(Location::new(file, first.line, None)));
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
    let mut warnings = Vec::new();
    let DelimiterGuess { delimiter, runner_up } = match options.delimiter.or(announced) {
        Some(delimiter) => DelimiterGuess { delimiter, runner_up: None },
        None => find_delimiter(&lines, options),
    };
    dialect.delimiter = delimiter;
    if let (Delimiter::Byte(taken), Some(Delimiter::Byte(other))) = (dialect.delimiter, runner_up) {
        let (taken, other) = (excerpt(&[taken]), excerpt(&[other]));
        warnings.push(format!(
            "{file}: took {taken} as the delimiter. If it is {other}, use read_csv(..., delim => {other})"
        ));
    }

    // Dropping a sample returns its buffer to the pool, for the next sample to use.
    drop(lines);
    let Some(sample) = source.first_chunk(&dialect, skip, SAMPLE_BYTES)? else {
        return Ok(None);
    };
    dialect.decimal =
        options.decimal.unwrap_or_else(|| guess_decimal_mark(&sample, &dialect, file, &mut warnings));
    let rows = sample_rows(&sample, &dialect, LAYOUT_ROWS);
    let mut layout = find_layout(&rows, &sample, file, dialect, options)?;
    layout.warnings.append(&mut warnings);
    let width = layout.names.len();
    if layout.has_header && layout.lines_before_data == 1 && layout.warnings.is_empty() {
        // The number of columns must follow from the header alone, and not from the cells under it.
        let header = &rows[0];
        layout.plain_header =
            (width > 1 && header.filled() == header.cells.len()).then(|| header.text.into());
    }
    Ok(Some(layout))
}

/// Finds the titles, the header and the columns' names. `rows` are the first rows of `sample`.
fn find_layout(
    rows: &[SampleRow],
    sample: &TextChunk,
    file: &str,
    dialect: Dialect,
    options: &CsvOptions,
) -> Result<FileLayout> {
    let at = |row: &SampleRow| Location::new(file, row.line, None);
    if let Some(row) = rows.iter().find(|row| row.cells.len() > MAX_COLUMNS) {
        return Err(too_many_columns().at(at(row)));
    }

    let mut warnings = Vec::new();
    let start = match options.skip {
        Some(_) => 0,
        None => find_table_start(rows, &dialect).map_err(|error| error.at(at(&rows[0])))?,
    };
    let (first, body) = (&rows[start], &rows[start + 1..]);
    if start > 0 {
        warnings.push(format!(
            "{file}: took the {} above line {} as a title, starting with {}. To choose where the \
             table starts, use read_csv(..., skip => {})",
            counted(start as u64, "row"),
            first.line,
            excerpt(rows[0].text),
            first.line - 1
        ));
    }
    let has_header = match options.header {
        Some(has_header) => has_header,
        None => {
            let guess = find_header(first, body, &dialect).map_err(|error| error.at(at(first)))?;
            if !guess.sure {
                let (taken, other) = if guess.has_header { ("names", "data") } else { ("data", "names") };
                warnings.push(format!(
                    "{}: took {} as {taken}. If it is {other}, use read_csv(..., header => {})",
                    at(first),
                    excerpt(first.text),
                    !guess.has_header
                ));
            }
            guess.has_header
        }
    };

    if has_header && body.len() > 1 && body.iter().all(|row| row.filled() > first.cells.len()) {
        return Err(Error::data(format!(
            "the header has {}, but the rows have {} cells. Add the missing name, or leave the header out with \
             read_csv(..., skip => {}, header => false)",
            counted(first.cells.len() as u64, "name"),
            body[0].filled(),
            first.last_line
        ))
        .at(at(first)));
    }

    let width = used_width(first, sample, &dialect);
    let mut header = vec![Vec::new(); width];
    if has_header {
        header = first.cells[..width].iter().map(|cell| unquote(cell).trim_ascii().to_vec()).collect();
    }
    let names = header.iter().map(|name| {
        std::str::from_utf8(name)
            .map_err(|_| Error::data(format!("{} {NOT_UTF8}", excerpt(name))).at(at(first)))
    });
    let is_name = |cell: &[u8]| CellClass::of(cell, &dialect).is_text();
    // In one column of text, a cell that equals the name is as likely to be data.
    let repeatable = header.iter().any(|name| is_name(name))
        && (width > 1 || body.iter().any(|row| CellClass::of(bare(row.cells[0]), &dialect).is_number()));
    Ok(FileLayout {
        file: file.to_owned(),
        lines_before_data: if has_header { first.last_line } else { first.line - 1 },
        names: distinct_names(&names.collect::<Result<Vec<_>>>()?).into(),
        has_header,
        repeatable_header: repeatable.then(|| header.into()),
        plain_header: None,
        skip_bad_rows: options.skip_bad_rows,
        row_bytes: None,
        dialect,
        warnings,
    })
}

/// The number of the table's columns. Trailing separators make columns with no name and no values in the
/// sample, and those are not counted.
fn used_width(first: &SampleRow, sample: &TextChunk, dialect: &Dialect) -> usize {
    let mut width = first.filled();
    let mut index = CellIndex::new(sample, dialect.delimiter, InstructionSet::best());
    while width < first.cells.len() && index.step() {
        for row in index.rows.iter().filter(|row| row.line > first.line) {
            let last_used =
                (width..row.cells.min(first.cells.len())).rfind(|at| !bare(index.cell(row, *at)).is_empty());
            width = last_used.map_or(width, |last| last + 1);
        }
    }
    width
}
