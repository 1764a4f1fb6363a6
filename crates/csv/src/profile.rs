//! Infers column types: it classifies each cell, and finds the type that holds all of a column's cells.

use std::ops::Range;

use arrow_schema::{DataType, TimeUnit};
use colfeed_common::{Location, excerpt, types_option};
use colfeed_tensor::{CellValue, InstructionSet, is_written_vector};
use serde::{Deserialize, Serialize};

use crate::advice::mismatch_message;
use crate::cell;
use crate::error::Result;
use crate::grid::TableRows;
use crate::numbers::{ColumnSelection, NumberParser};
use crate::{Dialect, FileLayout, TextChunk};

/// The types that a CSV column can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ColumnKind {
    Integer,
    Float,
    Boolean,
    Date,
    Timestamp,
    /// A timestamp with digits past the microsecond. It reaches only from 1677 to 2262.
    FineTimestamp,
    Text,
}

impl ColumnKind {
    pub fn data_type(self) -> DataType {
        match self {
            Self::Integer => DataType::Int64,
            Self::Float => DataType::Float64,
            Self::Boolean => DataType::Boolean,
            Self::Date => DataType::Date32,
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::FineTimestamp => DataType::Timestamp(TimeUnit::Nanosecond, None),
            Self::Text => DataType::Utf8,
        }
    }

    pub fn sql_name(self) -> &'static str {
        match self {
            Self::Integer => "BIGINT",
            Self::Float => "DOUBLE",
            Self::Boolean => "BOOLEAN",
            Self::Date => "DATE",
            Self::Timestamp => "TIMESTAMP",
            Self::FineTimestamp => "TIMESTAMP_NS",
            Self::Text => "VARCHAR",
        }
    }

    /// The kind for a SQL type name, in any case.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name.trim().to_uppercase().as_str() {
            "BIGINT" | "INT" | "INTEGER" | "SMALLINT" | "TINYINT" | "INT64" => Self::Integer,
            "DOUBLE" | "FLOAT" | "REAL" | "DOUBLE PRECISION" | "FLOAT64" => Self::Float,
            "BOOLEAN" | "BOOL" => Self::Boolean,
            "DATE" => Self::Date,
            "TIMESTAMP" | "DATETIME" => Self::Timestamp,
            "TIMESTAMP_NS" => Self::FineTimestamp,
            "VARCHAR" | "TEXT" | "STRING" => Self::Text,
            _ => return None,
        })
    }

    /// The words that complete "this cell is not ..." in an error message.
    pub(crate) fn noun(self) -> &'static str {
        match self {
            Self::Integer => "an integer",
            Self::Float => "a number",
            Self::Boolean => "true or false",
            Self::Date => "a date such as 2024-01-31",
            Self::Timestamp | Self::FineTimestamp => "a time such as 2024-01-31 12:00:00",
            Self::Text => "text",
        }
    }

    /// The narrowest type that holds both.
    pub(crate) fn join(self, other: Self) -> Self {
        use ColumnKind::*;
        match (self, other) {
            _ if self == other => self,
            (Integer | Float, Integer | Float) => Float,
            (Date | Timestamp, Date | Timestamp) => Timestamp,
            (Date | Timestamp | FineTimestamp, Date | Timestamp | FineTimestamp) => FineTimestamp,
            _ => Text,
        }
    }
}

/// What one cell looks like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CellClass {
    Missing,
    Is(ColumnKind),
    /// An integer outside int64. It is not a `Float`, because two such ids could round to the same value.
    HugeInteger,
    /// Text such as `1,234` or `12%`.
    LikeNumber,
    /// Text that `to_date` reads with this format.
    LikeDate(&'static str),
}

impl CellClass {
    pub fn of(cell: &[u8], dialect: &Dialect) -> Self {
        if dialect.is_null(cell) {
            Self::Missing
        } else if let Some(integer) = cell::integer(cell, dialect) {
            i64::try_from(integer).map_or(Self::HugeInteger, |_| Self::Is(ColumnKind::Integer))
        } else if cell.iter().all(u8::is_ascii_digit) {
            Self::HugeInteger
        } else if matches!(cell::number::<f64>(cell, dialect), CellValue::Value(_) | CellValue::Missing) {
            Self::Is(ColumnKind::Float)
        } else if cell::boolean(cell).is_some() {
            Self::Is(ColumnKind::Boolean)
        } else if cell::date(cell).is_some() {
            Self::Is(ColumnKind::Date)
        } else if let Some(time) = cell::timestamp(cell) {
            Self::Is(match time.timestamp_subsec_nanos() % 1000 {
                0 => ColumnKind::Timestamp,
                _ if is_beyond_fine_timestamps(cell) => ColumnKind::Text,
                _ => ColumnKind::FineTimestamp,
            })
        } else {
            super::lookalike::classify_text(cell)
        }
    }

    pub fn is_number(self) -> bool {
        matches!(self, Self::Is(ColumnKind::Integer | ColumnKind::Float) | Self::HugeInteger)
    }

    pub fn is_text(self) -> bool {
        matches!(self, Self::Is(ColumnKind::Text) | Self::LikeNumber | Self::LikeDate(_))
    }
}

/// Whether a valid date or time lies outside the range of [`ColumnKind::FineTimestamp`].
fn is_beyond_fine_timestamps(time: &[u8]) -> bool {
    // Looking at the year first saves parsing nearly every cell again.
    let is_surely_inside = (&b"1678"[..]..&b"2262"[..]).contains(&time);
    !is_surely_inside && cell::timestamp(time).is_some_and(|time| time.timestamp_nanos_opt().is_none())
}

/// A sign that a column which was guessed to be text is meant as something else.
#[derive(Clone, Debug)]
pub enum Caveat {
    /// The column is mostly numbers. The fields are the location of the first cell that is not one, and a
    /// message that says what to do about it.
    Numbers(Location, String),
    /// The column is mostly dates. `example` is one of its cells, and `format` is the chrono format for it.
    Dates { example: String, format: &'static str },
    /// Every cell is a word such as `t` or `no`, which a column that is declared as boolean takes.
    TruthWords,
}

/// A count of the cells in one family: a set of kinds that join into something other than text.
#[derive(Clone, Copy, Debug, Default)]
struct FamilyCount {
    cells: u64,
    /// The narrowest kind that holds all those cells, or `None` if there are none.
    kind: Option<ColumnKind>,
}

// The positions of the families in `ColumnProfile::families`.
const NUMBERS: usize = 0;
const BOOLEANS: usize = 1;
const TIMES: usize = 2;

/// The first cell of a column that is not a number, for [`Caveat::Numbers`].
#[derive(Clone, Debug)]
struct NonNumber {
    location: Location,
    message: String,
}

/// A text cell that looks like a date, for [`Caveat::Dates`].
#[derive(Clone, Debug)]
struct DateSpelling {
    example: String,
    format: &'static str,
}

/// Counts of one column's cells by class, from which its type is guessed.
#[derive(Clone, Debug, Default)]
pub struct ColumnProfile {
    empty: u64,
    /// Cells such as `NA`, which a text column keeps as text.
    spelled_missing: u64,
    /// Cells that are not missing.
    present: u64,
    /// The counts of numbers, booleans and times.
    families: [FamilyCount; 3],
    huge: u64,
    like_numbers: u64,
    like_dates: u64,
    /// Cells such as `-`, which spreadsheets write for a missing number.
    dashes: u64,
    /// Cells such as `t` and `no`.
    truth_words: u64,
    /// Cells such as `[0.5, 1.5]`.
    vectors: u64,
    /// Whether some time was written with no UTC offset.
    has_local_time: bool,
    /// Whether some time was written with an offset that is not zero.
    has_shifted_time: bool,
    /// Whether some date or time cannot be held in nanoseconds, as with the year 9999.
    has_distant_time: bool,
    first_non_number: Option<Box<NonNumber>>,
    date_spelling: Option<Box<DateSpelling>>,
}

impl ColumnProfile {
    /// Counts one cell, which has no quotes or padding. `line` and `column` locate it for messages.
    pub fn add(&mut self, cell: &[u8], layout: &FileLayout, line: u64, column: usize) {
        let class = CellClass::of(cell, &layout.dialect);
        let mut count = |family: usize, kind: ColumnKind| {
            let family = &mut self.families[family];
            family.cells += 1;
            family.kind = Some(family.kind.map_or(kind, |known| known.join(kind)));
        };
        match class {
            CellClass::Missing if cell.is_empty() => {
                self.empty += 1;
                return;
            }
            CellClass::Missing => {
                self.spelled_missing += 1;
                return;
            }
            CellClass::Is(kind @ (ColumnKind::Integer | ColumnKind::Float)) => count(NUMBERS, kind),
            CellClass::Is(ColumnKind::Boolean) => count(BOOLEANS, ColumnKind::Boolean),
            CellClass::Is(ColumnKind::Text) => self.dashes += u64::from(matches!(cell, b"-" | b"--" | b".")),
            CellClass::Is(time) => {
                count(TIMES, time);
                self.has_distant_time |= is_beyond_fine_timestamps(cell);
                let offset = cell::time_offset(cell);
                self.has_local_time |= offset.is_none() && time != ColumnKind::Date;
                self.has_shifted_time |=
                    offset.is_some_and(|offset| offset.iter().any(|byte| (b'1'..=b'9').contains(byte)));
            }
            CellClass::HugeInteger => {
                count(NUMBERS, ColumnKind::Integer);
                self.huge += 1;
            }
            CellClass::LikeNumber => self.like_numbers += 1,
            CellClass::LikeDate(format) => {
                self.like_dates += 1;
                if self.would_take_date_format(format) {
                    let example = String::from_utf8_lossy(cell).into_owned();
                    self.date_spelling = Some(Box::new(DateSpelling { example, format }));
                }
            }
        }
        self.present += 1;
        self.truth_words += u64::from(!class.is_number() && cell::truth(cell).is_some());
        self.vectors += u64::from(class.is_text() && str::from_utf8(cell).is_ok_and(is_written_vector));
        if !matches!(class, CellClass::Is(ColumnKind::Integer | ColumnKind::Float))
            && self.first_non_number.is_none()
        {
            let location = Location::new(&layout.file, line, Some(&layout.names[column]));
            let message = match class {
                CellClass::HugeInteger => format!(
                    "{} is too large for BIGINT. To round it, use read_csv(..., {})",
                    excerpt(cell),
                    types_option([&layout.names[column]], "DOUBLE")
                ),
                _ => mismatch_message(cell, &layout.names[column], ColumnKind::Float, &layout.dialect),
            };
            self.first_non_number = Some(Box::new(NonNumber { location, message }));
        }
    }

    /// Adds the counts of cells that come later in the table.
    pub fn merge(&mut self, later: Self) {
        self.empty += later.empty;
        self.spelled_missing += later.spelled_missing;
        self.present += later.present;
        self.huge += later.huge;
        self.like_numbers += later.like_numbers;
        self.like_dates += later.like_dates;
        self.dashes += later.dashes;
        self.truth_words += later.truth_words;
        self.vectors += later.vectors;
        self.has_local_time |= later.has_local_time;
        self.has_shifted_time |= later.has_shifted_time;
        self.has_distant_time |= later.has_distant_time;
        for (family, more) in self.families.iter_mut().zip(later.families) {
            family.cells += more.cells;
            family.kind = match (family.kind, more.kind) {
                (Some(one), Some(other)) => Some(one.join(other)),
                (one, other) => one.or(other),
            };
        }
        self.first_non_number = self.first_non_number.take().or(later.first_non_number);
        if let Some(spelling) = later.date_spelling.filter(|own| self.would_take_date_format(own.format)) {
            self.date_spelling = Some(spelling);
        }
    }

    /// The first format is kept, except that month-first is only a guess until a day past the 12th shows up.
    fn would_take_date_format(&self, format: &str) -> bool {
        let is_refuted = |known: &str| known.starts_with("%m") && format.starts_with("%d");
        self.date_spelling.as_ref().is_none_or(|known| is_refuted(known.format))
    }

    /// The number of missing cells. Spellings such as `NA` count only if the column is not text.
    pub fn missing(&self) -> u64 {
        self.empty + if self.kind(false) == ColumnKind::Text { 0 } else { self.spelled_missing }
    }

    /// Returns `Some(true)` if some time has a non-zero offset, and so is moved to UTC. Otherwise it
    /// returns `Some(false)` if some time has no offset, and `None` if every time is written in UTC.
    pub fn moves_times_to_utc(&self) -> Option<bool> {
        (self.has_shifted_time || self.has_local_time).then_some(self.has_shifted_time)
    }

    /// Whether every cell so far was missing.
    pub fn is_blank(&self) -> bool {
        self.present == 0
    }

    /// The narrowest type that holds the column's cells, or `Float` if all are missing. With
    /// `skip_bad_rows`, it need hold only half of them, because the rows of the others are dropped.
    pub fn kind(&self, skip_bad_rows: bool) -> ColumnKind {
        let needed = if skip_bad_rows { self.present.div_ceil(2) } else { self.present };
        let family = self.families.iter().find(|family| family.cells >= needed);
        match family.map(|family| family.kind.unwrap_or(ColumnKind::Float)) {
            Some(ColumnKind::Integer) if self.huge > 0 => ColumnKind::Text,
            Some(ColumnKind::FineTimestamp) if self.has_distant_time && !skip_bad_rows => ColumnKind::Text,
            kind => kind.unwrap_or(ColumnKind::Text),
        }
    }

    /// Whether each cell holds several numbers.
    pub fn has_vectors(&self) -> bool {
        colfeed_tensor::are_vectors(self.vectors as usize, self.present as usize)
    }

    /// Returns a caveat if the column, whose kind must be text, looks like something else.
    pub fn caveat(&self) -> Option<Caveat> {
        if self.has_vectors() {
            return None;
        }
        if self.truth_words > 0 && self.truth_words == self.present {
            return Some(Caveat::TruthWords);
        }
        let mostly = |cells: u64| 2 * cells >= self.present;
        let numbers = self.families[NUMBERS].cells + self.like_numbers;
        if numbers > 0 && mostly(numbers + self.dashes) {
            let NonNumber { location, message } = self.first_non_number.as_deref()?.clone();
            return Some(Caveat::Numbers(location, message));
        }
        let DateSpelling { example, format } = self.date_spelling.as_deref()?.clone();

        mostly(self.families[TIMES].cells + self.like_dates).then_some(Caveat::Dates { example, format })
    }
}

/// Profiles every column of a chunk, and counts its rows. Rows with the wrong number of cells are an error
/// only if `strict`: a sample leaves them for the scan to report.
pub fn profile_chunk(
    chunk: &TextChunk,
    layout: &FileLayout,
    strict: bool,
) -> Result<(Vec<ColumnProfile>, u64)> {
    profile_steps(chunk, layout, strict, 0..usize::MAX)
}

/// Profiles the `part`th of `parts` consecutive stretches of a chunk, so that several threads can share the
/// work. Merged in order, they give what [`profile_chunk`] does without `strict`.
pub fn profile_part(
    chunk: &TextChunk,
    layout: &FileLayout,
    part: usize,
    parts: usize,
) -> Result<Vec<ColumnProfile>> {
    let start_of = |part: usize| if part == parts { usize::MAX } else { chunk.rows * part / parts };
    Ok(profile_steps(chunk, layout, false, start_of(part)..start_of(part + 1))?.0)
}

/// Profiles the steps of the chunk whose first row has a number in `first_rows`.
fn profile_steps(
    chunk: &TextChunk,
    layout: &FileLayout,
    strict: bool,
    first_rows: Range<usize>,
) -> Result<(Vec<ColumnProfile>, u64)> {
    let mut profiles = vec![ColumnProfile::default(); layout.names.len()];
    let shape = FileLayout { skip_bad_rows: layout.skip_bad_rows || !strict, ..layout.clone() };
    let mut table_rows = TableRows::new(chunk, &shape, InstructionSet::best());
    let width = profiles.len();
    let every_column = ColumnSelection::new((0..width).collect());
    let mut numbers = NumberParser::new(&layout.dialect, InstructionSet::best());
    let mut scratch = Vec::new();
    let mut has_fraction = vec![false; width];
    let marks_float = |text: &[u8]| memchr::memchr3(layout.dialect.decimal, b'e', b'E', text).is_some();
    let mut rows = 0;
    while table_rows.lines.len() < first_rows.end
        && let Some(shape_result) = table_rows.step()
    {
        shape_result?;
        let grid = table_rows.grid();
        if table_rows.lines.len() - grid.rows < first_rows.start {
            continue;
        }
        rows += grid.rows as u64;
        // A cell that the kernels do not decline is an ordinary number, so all that matters is whether it has
        // a decimal mark or an exponent. Such cells are counted at the end, as the rows that are left over.
        scratch.resize(grid.rows * width, 0f32);
        numbers.parse(&grid, &every_column, None, &mut scratch);
        let mut declined = numbers.declined.iter().map(|at| *at as usize).peekable();
        for row in 0..grid.rows {
            let any_fraction = marks_float(grid.joined_cells(row, &(0..width)));
            if !any_fraction && declined.peek().is_none_or(|at| *at >= (row + 1) * width) {
                continue;
            }
            for (column, has_fraction) in has_fraction.iter_mut().enumerate() {
                if declined.next_if_eq(&(row * width + column)).is_some() {
                    profiles[column].add(grid.bare_cell(row, column), layout, table_rows.line(row), column);
                } else if any_fraction && !*has_fraction {
                    let is_mark = |byte: &u8| *byte == layout.dialect.decimal || *byte | 0x20 == b'e';
                    *has_fraction = grid.cell(row, column).iter().any(is_mark);
                }
            }
        }
    }
    for (profile, has_fraction) in profiles.iter_mut().zip(has_fraction) {
        let plain = rows - profile.present - profile.empty - profile.spelled_missing;
        let kind = (plain > 0).then_some(if has_fraction { ColumnKind::Float } else { ColumnKind::Integer });
        let mut families = [FamilyCount::default(); 3];
        families[NUMBERS] = FamilyCount { cells: plain, kind };
        profile.merge(ColumnProfile { present: plain, families, ..ColumnProfile::default() });
    }
    Ok((profiles, rows))
}

/// Profiles only `columns`, and skips rows with the wrong number of cells.
pub fn profile_columns(
    chunk: &TextChunk,
    layout: &FileLayout,
    columns: &[usize],
) -> Result<Vec<ColumnProfile>> {
    let mut profiles = vec![ColumnProfile::default(); columns.len()];
    let lenient = FileLayout { skip_bad_rows: true, ..layout.clone() };
    let mut table_rows = TableRows::new(chunk, &lenient, InstructionSet::best());
    while let Some(shape_result) = table_rows.step() {
        shape_result?;
        let grid = table_rows.grid();
        for row in 0..grid.rows {
            for (profile, &column) in profiles.iter_mut().zip(columns) {
                profile.add(grid.bare_cell(row, column), layout, table_rows.line(row), column);
            }
        }
    }
    Ok(profiles)
}

#[cfg(test)]
mod tests {
    use std::io::{Cursor, Read};

    use super::*;
    use crate::{BufferPool, CsvOptions, SniffInput, sniff};

    #[test]
    fn parts_of_a_chunk_add_up_to_the_whole() {
        // The cells that decide the first two columns come late, so only a later part sees them.
        let row = |row: usize| {
            let number = if row == 9_000 { "1.5".to_owned() } else { row.to_string() };
            let day = if row == 14_000 { 13 } else { row % 12 + 1 };
            let gappy = ["", "NA", "7"][row % 3];
            let nearly = if row % 5_000 == 4_999 { "n.a." } else { "1" };
            let ragged = if row.is_multiple_of(997) && row > 0 { ",extra" } else { "" };
            format!("{number},{day:02}/01/2024,{gappy},{nearly},\"two\nlines\"{ragged}\n")
        };
        let text = "number,day,gappy,nearly,note\n".to_owned() + &(0..20_000).map(row).collect::<String>();
        let open = || Ok(Box::new(Cursor::new(text.clone())) as Box<dyn Read + Send>);
        let input = SniffInput { name: "rows.csv", open: &open, buffers: &BufferPool::default() };
        let (layout, sample) = sniff(&input, &CsvOptions::default()).unwrap().unwrap();
        let sample = sample.unwrap();
        let (whole, rows) = profile_chunk(&sample, &layout, false).unwrap();
        assert_eq!(rows, 20_000 - 20);
        assert_eq!(whole[0].kind(false), ColumnKind::Float);
        assert!(matches!(whole[1].caveat(), Some(Caveat::Dates { format: "%d/%m/%Y", .. })));
        for parts in [1, 2, 3, 7, 100] {
            let mut merged = vec![ColumnProfile::default(); whole.len()];
            for part in 0..parts {
                let own = profile_part(&sample, &layout, part, parts).unwrap();
                merged.iter_mut().zip(own).for_each(|(profile, more)| profile.merge(more));
            }
            assert_eq!(format!("{merged:?}"), format!("{whole:?}"), "{parts} parts");
        }
    }
}
