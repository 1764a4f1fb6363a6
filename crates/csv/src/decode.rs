//! Turns one chunk into Arrow arrays. Columns that nobody wants are never parsed.

use std::sync::Arc;

use arrow_array::ArrayRef;
use colfeed_common::{Location, excerpt};
use colfeed_tensor::{Buckets, Entry, InstructionSet, Packing, Pool, Wanted};
use serde::{Deserialize, Serialize};

use crate::cell::{self, bare};
use crate::columns::{Builder, Misfit, Step, column_builder, tensor_builder};
use crate::error::{Error, Result};
use crate::hashed::Hashed;
use crate::index::Index;
use crate::numbers::{Numbers, Selection};
use crate::profile::Look;
use crate::{Chunk, Kind, Layout, OddLine, Profile, Reason};

/// How a column is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ColumnType {
    pub kind: Kind,
    pub basis: Basis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Basis {
    Declared,
    Sampled,
    /// Every sampled cell was missing.
    Unknown,
}

pub struct Decoded {
    pub arrays: Vec<ArrayRef>,
    pub lines: Vec<u64>,
    pub odd_lines: Vec<OddLine>,
}

/// The first error in a chunk.
#[derive(Debug)]
pub struct DecodeError {
    pub error: Error,
    /// Set if the error is a cell that a wider type of its column would hold.
    pub unfit_cell: Option<Box<UnfitCell>>,
}

#[derive(Debug)]
pub struct UnfitCell {
    /// The column's position in the file.
    pub column: usize,
    /// The profile of this one cell, which can be merged into the column's.
    pub profile: Profile,
}

impl From<Error> for DecodeError {
    fn from(error: Error) -> Self {
        Self { error, unfit_cell: None }
    }
}

enum Output {
    Column(Selection),
    Tensor(Selection, Vec<bool>, Packing),
    Hashed(Selection, Buckets),
}

pub struct Decoder {
    pub layout: Arc<Layout>,
    types: Vec<ColumnType>,
    outputs: Vec<Output>,
    /// With `on_bad_row => 'skip'`: the typed columns that the kernels can check, and the rest.
    checked: Option<(Selection, Vec<usize>)>,
    pub kernels: InstructionSet,
}

impl Decoder {
    pub fn new(layout: Arc<Layout>, types: Vec<ColumnType>, wanted: Vec<Wanted>) -> Self {
        let output = |wanted| match wanted {
            Wanted::Column(column) => Output::Column(Selection::new(vec![column])),
            Wanted::Tensor(columns, packing) => {
                let booleans = columns.iter().map(|at| types[*at].kind == Kind::Boolean).collect();
                Output::Tensor(Selection::new(columns), booleans, packing)
            }
            Wanted::Hashed(columns, buckets) => Output::Hashed(Selection::new(columns), buckets),
        };
        // Every typed column is checked, wanted or not, so that all queries see the same rows.
        let checked = layout.skip_bad_rows.then(|| {
            let typed = (0..types.len())
                .filter(|at| types[*at].kind != Kind::Text && types[*at].basis != Basis::Unknown);
            let (numeric, others) = typed.partition(|at| {
                let ColumnType { kind, basis } = types[*at];
                kind == Kind::Float || kind == Kind::Integer && basis == Basis::Sampled
            });
            (Selection::new(numeric), others)
        });
        Self {
            outputs: wanted.into_iter().map(output).collect(),
            layout,
            types,
            checked,
            kernels: InstructionSet::best(),
        }
    }

    pub fn decode(&self, chunk: &Chunk, pool: &Pool) -> Result<Decoded, DecodeError> {
        let dialect = &self.layout.dialect;
        // A whole row has a byte for each column, so short rows cannot ask for a huge buffer.
        let most_rows = chunk.rows.min(chunk.text.content().len() / self.types.len());
        let mut builders = self.builders(most_rows, pool)?;
        let mut numbers = Numbers::new(dialect, self.kernels);
        let mut index = Index::new(chunk, dialect.delimiter, self.kernels);
        let (mut lines, mut odd_lines) = (Vec::with_capacity(most_rows), Vec::new());
        while index.step() {
            let sifted = self.layout.sift(&mut index, &mut odd_lines);
            self.drop_bad_rows(&mut index, &mut numbers, &mut odd_lines);
            let step = Step { index: &index, dialect, rows_before: lines.len() };
            let misfits = builders.iter_mut().filter_map(|builder| builder.append(&step, &mut numbers).err());
            if let Some(Misfit { row, column }) = misfits.min() {
                let row = &index.rows[row];
                return Err(self.misfit(bare(index.cell(row, column)), row.line, column));
            }
            // Only now, so that of two faults the earlier one is named.
            sifted?;
            lines.extend(index.rows.iter().map(|row| row.line));
        }
        odd_lines.sort_by_key(|odd| odd.line);
        let arrays = builders.into_iter().map(|builder| builder.finish(lines.len())).collect();
        Ok(Decoded { arrays, lines, odd_lines })
    }

    fn builders<'a>(&'a self, rows: usize, pool: &Pool) -> Result<Vec<Box<dyn Builder + 'a>>> {
        let builder = |output: &'a Output| match output {
            Output::Column(selection) => {
                column_builder(selection, self.types[selection.columns[0]], rows, pool)
            }
            Output::Tensor(selection, booleans, packing) => {
                tensor_builder(selection, booleans, packing, rows, pool)
            }
            Output::Hashed(selection, buckets) => {
                let ids = pool.block(rows * selection.columns.len())?;
                Ok(Box::new(Hashed { selection, buckets: *buckets, ids }) as _)
            }
        };
        self.outputs.iter().map(builder).collect()
    }

    fn drop_bad_rows(&self, index: &mut Index, numbers: &mut Numbers, odd_lines: &mut Vec<OddLine>) {
        let Some((numeric, others)) = &self.checked else {
            return;
        };
        let (rows, width) = (index.rows.len(), numeric.columns.len());
        numbers.parse(index, numeric, &mut vec![0f32; rows * width]);
        let declined = numbers.declined.iter().map(|at| *at as usize);
        let suspects = (declined.map(|at| (at / width, numeric.columns[at % width])))
            .chain((0..rows).flat_map(|row| others.iter().map(move |column| (row, *column))));
        let mut bad = vec![false; rows];
        for (at, column) in suspects {
            let cell = bare(index.cell(&index.rows[at], column));
            if !bad[at] && self.is_bad(cell, self.types[column]) {
                bad[at] = true;
                let (name, expected) = (&self.layout.names[column], self.types[column].kind.noun());
                let reason = Reason::Bad(format!("{} in column {name} is not {expected}", excerpt(cell)));
                odd_lines.push(OddLine { line: index.rows[at].line, reason });
            }
        }
        let mut bad = bad.into_iter();
        index.rows.retain(|_| bad.next() == Some(false));
    }

    /// Whether the cell is outside the column's type, and any wider one that it may be given.
    fn is_bad(&self, cell: &[u8], ColumnType { kind, basis }: ColumnType) -> bool {
        let dialect = &self.layout.dialect;
        match (Look::of(cell, dialect), kind) {
            (Look::Missing, _) => false,
            (_, Kind::Integer) if basis == Basis::Declared => {
                !matches!(cell::number::<i64>(cell, dialect), Entry::Value(_))
            }
            (look, Kind::Integer | Kind::Float) => !look.is_number(),
            (_, Kind::Boolean) if matches!(cell, b"0" | b"1") => false,
            (Look::Is(found), _) if basis == Basis::Declared => kind.join(found) != kind,
            (Look::Is(found), _) => kind.join(found) == Kind::Text,
            _ => true,
        }
    }

    fn misfit(&self, cell: &[u8], line: u64, column: usize) -> DecodeError {
        let Layout { file, dialect, names, .. } = &*self.layout;
        let ColumnType { kind, basis } = self.types[column];
        let name = &names[column];
        let location = Location::new(file, line, Some(name));
        if basis == Basis::Declared || kind == Kind::Text {
            return Error::data(cell::complain(cell, kind.noun(), dialect)).at(location).into();
        }
        let mut tally = Profile::default();
        tally.add(cell, &self.layout, line, column);
        let wider = match basis {
            Basis::Unknown => tally.kind(false),
            _ => kind.join(tally.kind(false)),
        };
        let fix = format!("read_csv(..., types => {{'{name}': '{}'}})", wider.sql_name());
        let message = match wider {
            _ if basis == Basis::Unknown => format!(
                "{} is the column's first value, and earlier rows were already handed out as DOUBLE. Declare the type: {fix}",
                excerpt(cell)
            ),
            Kind::Text => format!(
                "{}. To keep the column as text, use {fix}",
                cell::complain(cell, kind.noun(), dialect)
            ),
            _ => format!(
                "{} is not {}, and earlier rows were already handed out as {}. Declare the type: {fix}",
                excerpt(cell),
                kind.noun(),
                kind.sql_name()
            ),
        };
        let unfit_cell = Some(Box::new(UnfitCell { column, profile: tally }));
        DecodeError { error: Error::data(message).at(location), unfit_cell }
    }
}
