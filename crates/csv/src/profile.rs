//! Column types: what each cell looks like, and the type that a column's cells add up to.

use arrow_schema::{DataType, TimeUnit};
use colfeed_common::{Location, excerpt};
use colfeed_tensor::{CellValue, InstructionSet, parse_integer};
use serde::{Deserialize, Serialize};

use crate::cell::{self, bare};
use crate::error::Result;
use crate::index::CellIndex;
use crate::numbers::{ColumnSelection, NumberParser};
use crate::{Dialect, FileLayout, TextChunk};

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

    /// For "this cell is not ...".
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
    /// Past int64. As floats, two such ids could become one.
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
        } else if let Some(integer) = parse_integer(cell) {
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
            let fine = time.timestamp_subsec_nanos() % 1000 != 0 && time.timestamp_nanos_opt().is_some();
            Self::Is(if fine { ColumnKind::FineTimestamp } else { ColumnKind::Timestamp })
        } else {
            super::lookalike::resemblance(cell)
        }
    }

    pub fn is_number(self) -> bool {
        matches!(self, Self::Is(ColumnKind::Integer | ColumnKind::Float) | Self::HugeInteger)
    }

    pub fn is_text(self) -> bool {
        matches!(self, Self::Is(ColumnKind::Text) | Self::LikeNumber | Self::LikeDate(_))
    }
}

/// Why a text column may not be meant as text.
#[derive(Clone, Debug)]
pub enum Caveat {
    /// It is mostly numbers. This is the first cell that is not one, and what to do about it.
    Numbers(Location, String),
    /// It is mostly dates, such as this one, which the format reads.
    Dates { example: String, format: &'static str },
}

/// A tally of one column's cells.
#[derive(Clone, Debug, Default)]
pub struct ColumnProfile {
    empty: u64,
    /// Cells such as `NA`, which a text column keeps as text.
    spelled_missing: u64,
    present: u64,
    /// For numbers, booleans and times: how many cells, and the type that holds them.
    families: [(u64, Option<ColumnKind>); 3],
    huge: u64,
    like_numbers: u64,
    like_dates: u64,
    /// Cells such as `-`, which spreadsheets write for a missing number.
    dashes: u64,
    /// Whether some time was written with no offset, and whether some was written with one that is not zero.
    has_local_time: bool,
    has_shifted_time: bool,
    first_non_number: Option<Box<(Location, String)>>,
    date_spelling: Option<Box<(String, &'static str)>>,
}

impl ColumnProfile {
    pub fn add(&mut self, cell: &[u8], layout: &FileLayout, line: u64, column: usize) {
        let look = CellClass::of(cell, &layout.dialect);
        let mut count = |family: usize, kind: ColumnKind| {
            let (cells, widest) = &mut self.families[family];
            (*cells, *widest) = (*cells + 1, Some(widest.map_or(kind, |widest| widest.join(kind))));
        };
        match look {
            CellClass::Missing if cell.is_empty() => return self.empty += 1,
            CellClass::Missing => return self.spelled_missing += 1,
            CellClass::Is(kind @ (ColumnKind::Integer | ColumnKind::Float)) => count(0, kind),
            CellClass::Is(ColumnKind::Boolean) => count(1, ColumnKind::Boolean),
            CellClass::Is(ColumnKind::Text) => self.dashes += u64::from(matches!(cell, b"-" | b"--" | b".")),
            CellClass::Is(time) => {
                count(2, time);
                let offset = cell::time_offset(cell);
                self.has_local_time |= offset.is_none() && time != ColumnKind::Date;
                self.has_shifted_time |=
                    offset.is_some_and(|offset| offset.iter().any(|byte| (b'1'..=b'9').contains(byte)));
            }
            CellClass::HugeInteger => {
                count(0, ColumnKind::Integer);
                self.huge += 1;
            }
            CellClass::LikeNumber => self.like_numbers += 1,
            CellClass::LikeDate(format) => {
                self.like_dates += 1;
                // Until a day past the 12th shows up, month-first is only a guess.
                let settles = |known: &str| known.starts_with("%m") && format.starts_with("%d");
                if self.date_spelling.as_ref().is_none_or(|known| settles(known.1)) {
                    self.date_spelling = Some(Box::new((String::from_utf8_lossy(cell).into_owned(), format)));
                }
            }
        }
        self.present += 1;
        if !matches!(look, CellClass::Is(ColumnKind::Integer | ColumnKind::Float))
            && self.first_non_number.is_none()
        {
            let location = Location::new(&layout.file, line, Some(&layout.names[column]));
            let complaint = match look {
                CellClass::HugeInteger => format!(
                    "{} is too large for BIGINT. To round it, use read_csv(..., types => {{'{}': 'DOUBLE'}})",
                    excerpt(cell),
                    layout.names[column]
                ),
                _ => cell::complain(cell, "a number", &layout.dialect),
            };
            self.first_non_number = Some(Box::new((location, complaint)));
        }
    }

    /// Adds the tally of later cells.
    pub fn merge(&mut self, later: Self) {
        self.empty += later.empty;
        self.spelled_missing += later.spelled_missing;
        self.present += later.present;
        self.huge += later.huge;
        self.like_numbers += later.like_numbers;
        self.like_dates += later.like_dates;
        self.dashes += later.dashes;
        self.has_local_time |= later.has_local_time;
        self.has_shifted_time |= later.has_shifted_time;
        for ((cells, widest), (more, kind)) in self.families.iter_mut().zip(later.families) {
            *cells += more;
            *widest = widest.iter().copied().chain(kind).reduce(ColumnKind::join);
        }
        self.first_non_number = self.first_non_number.take().or(later.first_non_number);
        self.date_spelling = self.date_spelling.take().or(later.date_spelling);
    }

    pub fn missing(&self) -> u64 {
        self.empty + if self.kind(false) == ColumnKind::Text { 0 } else { self.spelled_missing }
    }

    /// Whether its times have offsets, and so are moved to UTC. `None` if they are in UTC already.
    pub fn moves_times_to_utc(&self) -> Option<bool> {
        (self.has_shifted_time || self.has_local_time).then_some(self.has_shifted_time)
    }

    /// Whether every cell so far was missing.
    pub fn is_blank(&self) -> bool {
        self.present == 0
    }

    /// With `skip_bad_rows`, a minority of odd cells does not make a column text: their rows go.
    pub fn kind(&self, skip_bad_rows: bool) -> ColumnKind {
        let needed = if skip_bad_rows { self.present.div_ceil(2) } else { self.present };
        let family = self.families.iter().find(|(cells, _)| *cells >= needed);
        match family.map(|(_, kind)| kind.unwrap_or(ColumnKind::Float)) {
            Some(ColumnKind::Integer) if self.huge > 0 => ColumnKind::Text,
            kind => kind.unwrap_or(ColumnKind::Text),
        }
    }

    /// For a column whose kind is text.
    pub fn caveat(&self) -> Option<Caveat> {
        let mostly = |cells: u64| 2 * cells >= self.present;
        let numbers = self.families[0].0 + self.like_numbers;
        if numbers > 0 && mostly(numbers + self.dashes) {
            let (location, complaint) = self.first_non_number.as_deref()?.clone();
            return Some(Caveat::Numbers(location, complaint));
        }
        let (example, format) = self.date_spelling.as_deref()?.clone();

        mostly(self.families[2].0 + self.like_dates).then_some(Caveat::Dates { example, format })
    }
}

/// Tallies every column of a chunk, and counts its rows. Rows of the wrong shape are an error
/// only if `strict`: a sample leaves them for the scan to report.
pub fn profile_chunk(
    chunk: &TextChunk,
    layout: &FileLayout,
    strict: bool,
) -> Result<(Vec<ColumnProfile>, u64)> {
    let mut profiles = vec![ColumnProfile::default(); layout.names.len()];
    let mut index = CellIndex::new(chunk, layout.dialect.delimiter, InstructionSet::best());
    let lenient = (!strict).then(|| FileLayout { skip_bad_rows: true, ..layout.clone() });
    let width = profiles.len();
    let every_column = ColumnSelection::new((0..width).collect());
    let mut numbers = NumberParser::new(&layout.dialect, InstructionSet::best());
    let (mut rows, mut scratch, mut has_fraction) = (0, Vec::new(), vec![false; width]);
    while index.step() {
        lenient.as_ref().unwrap_or(layout).sift(&mut index, &mut Vec::new())?;
        rows += index.rows.len() as u64;
        // What the kernels take is a plain number, and only its decimal mark matters.
        scratch.resize(index.rows.len() * width, 0f32);
        numbers.parse(&index, &every_column, &mut scratch);
        let mut declined = numbers.declined.iter().map(|at| *at as usize).peekable();
        for (row, first) in index.rows.iter().zip((0..).step_by(width)) {
            let any_fraction = memchr::memchr(layout.dialect.decimal, index.line(row)).is_some();
            for (column, has_fraction) in has_fraction.iter_mut().enumerate() {
                if declined.next_if_eq(&(first + column)).is_some() {
                    profiles[column].add(bare(index.cell(row, column)), layout, row.line, column);
                } else if any_fraction && !*has_fraction {
                    *has_fraction = index.cell(row, column).contains(&layout.dialect.decimal);
                }
            }
        }
    }
    for (profile, has_fraction) in profiles.iter_mut().zip(has_fraction) {
        let plain = rows - profile.present - profile.empty - profile.spelled_missing;
        let kind = (plain > 0).then_some(if has_fraction { ColumnKind::Float } else { ColumnKind::Integer });
        let families = [(plain, kind), (0, None), (0, None)];
        profile.merge(ColumnProfile { present: plain, families, ..ColumnProfile::default() });
    }
    Ok((profiles, rows))
}

/// Tallies only `columns`, and passes over rows of the wrong shape.
pub fn profile_columns(
    chunk: &TextChunk,
    layout: &FileLayout,
    columns: &[usize],
) -> Result<Vec<ColumnProfile>> {
    let mut profiles = vec![ColumnProfile::default(); columns.len()];
    let mut index = CellIndex::new(chunk, layout.dialect.delimiter, InstructionSet::best());
    let lenient = FileLayout { skip_bad_rows: true, ..layout.clone() };
    while index.step() {
        lenient.sift(&mut index, &mut Vec::new())?;
        for row in &index.rows {
            for (profile, &column) in profiles.iter_mut().zip(columns) {
                profile.add(bare(index.cell(row, column)), layout, row.line, column);
            }
        }
    }
    Ok(profiles)
}
