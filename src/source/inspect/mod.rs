//! A summary of a table for a person: what was detected, and a query to start from.

mod starter_query;
mod values;

use std::error::Error as _;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::DataType;
use colfeed_common::{as_sql, counted, shorten, sql_text};
use colfeed_csv::{Caveat, Delimiter, FileLayout, Syntax, date_conversion};
use colfeed_tensor::ScanProjection;
use futures::executor::block_on_stream;

use self::starter_query::StarterQuery;
use self::values::{ValueCounts, count_values};
use super::{Table, TypeTooNarrow};
use crate::error::Result;
use crate::exec::{RunContext, in_order, map_jobs};

/// A *run* is a group of adjacent columns that the summary shows on one line. This many runs fit a screen,
/// with the lines around them.
const MAX_RUNS_SHOWN: usize = 24;
/// How many jobs of a scan are read, each of which is about half a megabyte.
const JOBS_INSPECTED: usize = 128;

/// What the summary says of one column.
pub(super) struct ColumnFacts {
    pub name: String,
    pub type_name: String,
    pub data_type: DataType,
    /// Whether the suggested query may use the column.
    pub is_usable: bool,
    pub missing: u64,
    pub caveat: Option<Caveat>,
    /// `None` for the inner columns of a wide table of numbers, which are surely features.
    pub values: Option<ValueCounts>,
}

impl ColumnFacts {
    pub fn of(table: &dyn Table, column: usize, missing: u64) -> Self {
        let data_type = table.data_type(column);
        Self {
            name: table.names()[column].clone(),
            type_name: shorten(&data_type.to_string(), 40),
            data_type,
            is_usable: !table.is_hidden(column),
            missing,
            caveat: table.caveat(column),
            values: None,
        }
    }

    fn is_number(&self) -> bool {
        self.data_type.is_numeric() || self.data_type == DataType::Boolean
    }

    fn is_text(&self) -> bool {
        matches!(&self.data_type, DataType::Dictionary(_, values) if values.is_string())
            || self.data_type.is_string()
    }
}

/// What colfeed finds in a file. Its `Display` form is what `colfeed inspect` prints.
pub struct Inspection {
    pub(crate) source: String,
    files: usize,
    format: String,
    rows: u64,
    /// Whether the counts are for the whole table, and not only for its first rows.
    complete: bool,
    columns: Vec<ColumnFacts>,
}

impl Inspection {
    pub(crate) fn of(mut table: Arc<dyn Table>, run: &RunContext) -> Result<Self> {
        loop {
            let inspected = table.clone().inspect(run).and_then(|mut inspection| {
                count_values(table.widened().unwrap_or_else(|| table.clone()), &mut inspection.columns, run)?;
                Ok(inspection)
            });
            match inspected.as_ref().err().and_then(|error| error.source()?.downcast_ref::<TypeTooNarrow>()) {
                Some(too_narrow) if too_narrow.widen(run)? => table = table.widened().unwrap_or(table),
                _ => return inspected,
            }
        }
    }

    pub(super) fn new(
        table: &dyn Table,
        layout: Option<&FileLayout>,
        rows: u64,
        complete: bool,
        columns: Vec<ColumnFacts>,
    ) -> Self {
        let files = table.origin();
        Self {
            source: files.name(0).to_owned(),
            files: files.count(),
            format: layout.map_or_else(|| table.format(), describe),
            rows,
            complete,
            columns,
        }
    }

    /// Inspects any table by reading every column of its first rows.
    pub(super) fn by_reading(table: Arc<dyn Table>, run: &RunContext) -> Result<Self> {
        let width = table.names().len();
        let jobs = table.clone().read(
            (0..width).map(ScanProjection::Column).collect(),
            table.origin().everything(),
            run,
        );
        // A worker counts the nulls, so that the rows need not be kept.
        let counts = map_jobs(jobs, move |morsel| {
            let nulls = |at: usize| morsel.iter().map(|own| own.arrays[at].logical_null_count() as u64).sum();
            let rows: u64 = morsel.iter().map(|scanned| scanned.lines.len() as u64).sum();
            Ok((rows, (0..width).map(nulls).collect::<Vec<u64>>()))
        });
        let mut results = block_on_stream(in_order(counts, run, |(_, nulls)| size_of_val(&nulls[..])));
        let mut rows = 0;
        let mut missing = vec![0; width];
        for counted in results.by_ref().take(JOBS_INSPECTED) {
            let (more_rows, nulls) = counted?;
            rows += more_rows;
            missing.iter_mut().zip(nulls).for_each(|(missing, nulls)| *missing += nulls);
        }
        let columns = (0..width).map(|column| ColumnFacts::of(&*table, column, missing[column])).collect();
        Ok(Self::new(&*table, None, rows, results.next().is_none(), columns))
    }

    /// Adds a column whose values are in the names of folders. It is left out of the suggested query, because
    /// data is usually partitioned by date or by origin.
    pub(super) fn add_folder_column(&mut self, table: &dyn Table, column: usize) {
        self.columns.push(ColumnFacts { is_usable: false, ..ColumnFacts::of(table, column, 0) });
    }

    /// A query that `colfeed train` can run, on one line. Its label is a guess. Its features are the other numbers
    /// and the categories, with gaps filled and ids left out.
    pub fn query(&self) -> String {
        StarterQuery::of(self).sql
    }

    /// Groups the columns into runs. Each column is its own run if they all fit. Otherwise neighbours of
    /// one type are joined, and if that is not enough, numeric neighbours of any type. A column with a
    /// caveat always stands alone.
    fn runs(&self) -> Vec<&[ColumnFacts]> {
        let is_plain = |column: &ColumnFacts| matches!(column.caveat, None | Some(Caveat::TruthWords));
        let plain = |one: &ColumnFacts, other: &ColumnFacts| is_plain(one) && is_plain(other);
        let mut runs: Vec<_> = self.columns.chunks(1).collect();
        if runs.len() > MAX_RUNS_SHOWN {
            runs = self
                .columns
                .chunk_by(|one, other| plain(one, other) && one.type_name == other.type_name)
                .collect();
        }
        if runs.len() > MAX_RUNS_SHOWN {
            let alike = |one: &ColumnFacts, other: &ColumnFacts| {
                one.type_name == other.type_name || one.is_number() && other.is_number()
            };
            runs = self.columns.chunk_by(|one, other| plain(one, other) && alike(one, other)).collect();
        }
        runs
    }
}

/// A run as SQL: one name, or `first .. last`.
fn span(run: &[ColumnFacts]) -> String {
    match run {
        [first, .., last] => format!("{} .. {}", as_sql(&first.name), as_sql(&last.name)),
        _ => as_sql(&run[0].name),
    }
}

fn describe(layout: &FileLayout) -> String {
    if layout.declared.is_some() {
        return format!("ARFF, data from line {}", layout.lines_before_data + 1);
    }
    let Syntax { delimiter, quote, escape } = layout.dialect.syntax;
    let delimiter = match delimiter {
        Delimiter::Byte(b',') => "comma".to_owned(),
        Delimiter::Byte(b';') => "semicolon".to_owned(),
        Delimiter::Byte(b'\t') => "tab".to_owned(),
        Delimiter::Byte(b'|') => "pipe".to_owned(),
        Delimiter::Spaces | Delimiter::None => "spaces".to_owned(),
        other => sql_text(&other.name()),
    };
    let quoting = match (quote, escape) {
        (None, _) => ", no quoting",
        (_, Some(_)) => ", backslash before a quote",
        _ => "",
    };
    format!(
        "csv, delimiter {delimiter}{quoting}, decimal mark '{}', {}, data from line {}",
        char::from(layout.dialect.decimal),
        if layout.has_header { "header" } else { "no header" },
        layout.lines_before_data + 1
    )
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}, {}", self.source, counted(self.files as u64, "file"), self.format)?;
        let (columns, rows) = (counted(self.columns.len() as u64, "column"), counted(self.rows, "row"));
        match self.complete {
            true => writeln!(f, "{columns}, {rows}\n")?,
            false => writeln!(f, "{columns}. The figures are for the first {rows}\n")?,
        }
        let runs = self.runs();
        let shown = &runs[..runs.len().min(MAX_RUNS_SHOWN)];
        let name = |run: &[ColumnFacts]| match run.len() {
            1 => shorten(&span(run), 50),
            n => format!("{} ({n})", shorten(&span(run), 50)),
        };
        let width = shown.iter().map(|run| name(run).chars().count()).fold(6, usize::max);
        writeln!(f, "{:width$}  {:14}  missing", "column", "type")?;
        for run in shown {
            let mut types: Vec<&str> = run.iter().map(|column| column.type_name.as_str()).collect();
            types.sort_unstable();
            types.dedup();
            let missing: u64 = run.iter().map(|column| column.missing).sum();
            write!(f, "{:width$}  {:14}  {missing}", name(run), types.join(", "))?;
            match &run[0].caveat {
                Some(Caveat::Numbers(at, complaint)) => {
                    let cause = complaint.split(". ").next().unwrap_or(complaint);
                    writeln!(f, "  mostly numbers, but on line {}, {cause}", at.line)?;
                }
                Some(Caveat::Dates { example, format }) => {
                    writeln!(f, "  dates: use {}", date_conversion(&span(run), example, format))?
                }
                Some(Caveat::TruthWords) | None => writeln!(f)?,
            }
        }
        let hidden: usize = runs[shown.len()..].iter().map(|run| run.len()).sum();
        if hidden > 0 {
            writeln!(f, "and {}", counted(hidden as u64, "more column"))?;
        }
        let StarterQuery { sql, notes } = StarterQuery::of(self);
        writeln!(f)?;
        notes.iter().try_for_each(|note| writeln!(f, "{note}"))?;
        write!(f, "A query to start from:\n  {sql}")
    }
}
