//! Turns one chunk into Arrow arrays. Only the projected columns are parsed, unless bad rows are skipped.

use std::sync::Arc;

use arrow_array::ArrayRef;
use colfeed_common::{Location, excerpt, types_option};
use colfeed_tensor::{
    Buckets, CellValue, InstructionSet, OutputPool, Packing, ScanProjection, VocabularyIndex,
};
use serde::{Deserialize, Serialize};

use crate::advice::mismatch_message;
use crate::cell;
use crate::columns::{ColumnBuilder, TypeMismatch, column_builder, tensor_builder};
use crate::error::{Error, Result};
use crate::grid::TableRows;
use crate::ids::{IdColumn, IdMapping};
use crate::keys::{KeyUse, first_doubtful_key};
use crate::numbers::{ColumnSelection, NumberParser};
use crate::profile::CellClass;
use crate::{ColumnKind, ColumnProfile, FileLayout, OddLine, OddLineReason, TextChunk};

/// How a column is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ColumnType {
    pub kind: ColumnKind,
    pub basis: TypeBasis,
}

/// Where a column's type came from, which decides whether a later cell may widen it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TypeBasis {
    /// The user gave the type. A cell that does not fit it is an error.
    Declared,
    /// The type is a guess from the cells seen so far, and may be widened.
    Sampled,
    /// Every sampled cell was missing.
    Unknown,
}

/// The contents of one chunk.
pub struct Decoded {
    /// One array for each projection, in order.
    pub arrays: Vec<ArrayRef>,
    /// The line number at which each row starts.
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

/// A cell that does not fit its column's guessed type, with what the caller needs to widen that type.
#[derive(Debug)]
pub struct UnfitCell {
    /// The column's position in the file.
    pub column: usize,
    /// The profile of this one cell, which can be merged into the column's.
    pub profile: ColumnProfile,
}

impl From<Error> for DecodeError {
    fn from(error: Error) -> Self {
        Self { error, unfit_cell: None }
    }
}

/// A [`ScanProjection`], prepared for decoding.
enum DecodeTarget {
    Column(ColumnSelection),
    /// `booleans` says which elements come from boolean columns.
    Tensor {
        selection: ColumnSelection,
        booleans: Vec<bool>,
        packing: Packing,
    },
    Hashed(Vec<usize>, Buckets),
    LookedUp(Vec<usize>, Vec<Arc<VocabularyIndex>>),
}

/// The columns whose cells decide whether `on_bad_row => 'skip'` drops a row.
struct RowChecks {
    /// Columns in which any plain number is acceptable, so that only declined cells need a closer look.
    numeric: ColumnSelection,
    /// The other typed columns, in which every cell is checked by the slow path.
    others: Vec<usize>,
}

/// Decodes the chunks of one file. It keeps no state between chunks, so threads can share it.
pub struct Decoder {
    pub layout: Arc<FileLayout>,
    types: Vec<ColumnType>,
    outputs: Vec<DecodeTarget>,
    /// Set only with `on_bad_row => 'skip'`.
    row_checks: Option<RowChecks>,
    /// The columns in which to look for cells that make doubtful keys.
    pub keys: Vec<(usize, KeyUse)>,
    pub instruction_set: InstructionSet,
}

impl Decoder {
    /// `types` has an entry for every column of the file, projected or not.
    pub fn new(layout: Arc<FileLayout>, types: Vec<ColumnType>, projections: Vec<ScanProjection>) -> Self {
        let output = |projection| match projection {
            ScanProjection::Column(column) => DecodeTarget::Column(ColumnSelection::new(vec![column])),
            ScanProjection::Tensor(columns, packing) => {
                let booleans = columns.iter().map(|at| types[*at].kind == ColumnKind::Boolean).collect();
                DecodeTarget::Tensor { selection: ColumnSelection::new(columns), booleans, packing }
            }
            ScanProjection::Dictionary(_) => unreachable!("a CSV table offers no dictionaries"),
            ScanProjection::Hashed(columns, buckets) => DecodeTarget::Hashed(columns, buckets),
            ScanProjection::LookedUp(columns, vocabularies) => DecodeTarget::LookedUp(columns, vocabularies),
        };
        // Every typed column is checked, projected or not, so that all queries see the same rows.
        let row_checks = layout.skip_bad_rows.then(|| {
            let typed = (0..types.len())
                .filter(|at| types[*at].kind != ColumnKind::Text && types[*at].basis != TypeBasis::Unknown);
            let (numeric, others) = typed.partition(|at| {
                let ColumnType { kind, basis } = types[*at];
                kind == ColumnKind::Float || kind == ColumnKind::Integer && basis == TypeBasis::Sampled
            });
            RowChecks { numeric: ColumnSelection::new(numeric), others }
        });
        Self {
            outputs: projections.into_iter().map(output).collect(),
            layout,
            types,
            row_checks,
            keys: Vec::new(),
            instruction_set: InstructionSet::best(),
        }
    }

    pub fn decode(&self, chunk: &TextChunk, pool: &OutputPool) -> Result<Decoded, DecodeError> {
        let dialect = &self.layout.dialect;
        // A complete row has at least one byte for each column. Without this bound, a chunk of many short
        // rows could ask for a huge buffer.
        let max_rows = chunk.rows.min(chunk.text.content().len() / self.types.len());
        let mut builders = self.builders(max_rows, pool)?;
        let mut numbers = NumberParser::new(dialect, self.instruction_set);
        let mut rows = TableRows::new(chunk, &self.layout, self.instruction_set);
        let mut watched_keys = self.keys.clone();
        while let Some(shape_result) = rows.step() {
            self.drop_bad_rows(&mut rows, &mut numbers);
            let grid = rows.grid();
            let mismatches =
                builders.iter_mut().filter_map(|builder| builder.append(&grid, dialect, &mut numbers).err());
            if let Some(TypeMismatch { row, column }) = mismatches.min() {
                return Err(self.type_mismatch(grid.bare_cell(row, column), rows.line(row), column));
            }
            // A malformed row is reported only after the rows above it are parsed, so that the error is the
            // first one in the file.
            shape_result?;
            // One report for each column and chunk is enough.
            watched_keys.retain(|&(column, usage)| {
                let found = first_doubtful_key(&rows.grid(), &self.layout, column, self.types[column], usage);
                found
                    .map(|(row, reason)| rows.odd_lines.push(OddLine { line: rows.line(row), reason }))
                    .is_none()
            });
        }
        let TableRows { lines, mut odd_lines, .. } = rows;
        odd_lines.sort_by_key(|odd| odd.line);
        let arrays = builders.into_iter().map(|builder| builder.finish(lines.len())).collect();
        Ok(Decoded { arrays, lines, odd_lines })
    }

    fn builders<'a>(&'a self, rows: usize, pool: &OutputPool) -> Result<Vec<Box<dyn ColumnBuilder + 'a>>> {
        let builder = |output: &'a DecodeTarget| match output {
            DecodeTarget::Column(selection) => {
                column_builder(selection, self.types[selection.columns[0]], rows, pool)
            }
            DecodeTarget::Tensor { selection, booleans, packing } => {
                tensor_builder(selection, &self.layout.names, booleans, packing, rows, pool)
            }
            DecodeTarget::Hashed(columns, buckets) => {
                IdColumn::boxed(columns, IdMapping::Hashed(*buckets), rows, pool)
            }
            DecodeTarget::LookedUp(columns, vocabularies) => {
                IdColumn::boxed(columns, IdMapping::LookedUp(vocabularies), rows, pool)
            }
        };
        self.outputs.iter().map(builder).collect()
    }

    /// With `on_bad_row => 'skip'`, turns the step's rows that have a bad cell into odd lines.
    fn drop_bad_rows(&self, rows: &mut TableRows, numbers: &mut NumberParser) {
        let Some(RowChecks { numeric, others }) = &self.row_checks else {
            return;
        };
        let (grid, width) = (rows.grid(), numeric.columns.len());
        numbers.parse(&grid, numeric, Some(0.0), &mut vec![0f32; grid.rows * width]);
        let declined = numbers.declined.iter().map(|at| *at as usize);
        let suspects = (declined.map(|at| (at / width, numeric.columns[at % width])))
            .chain((0..grid.rows).flat_map(|row| others.iter().map(move |column| (row, *column))));
        let mut bad = vec![false; grid.rows];
        let mut bad_lines = Vec::new();
        for (row, column) in suspects {
            let cell = grid.bare_cell(row, column);
            if !bad[row] && self.is_bad(cell, self.types[column]) {
                bad[row] = true;
                let (name, expected) = (&self.layout.names[column], self.types[column].kind.noun());
                let reason =
                    OddLineReason::Bad(format!("{} in column {name} is not {expected}", excerpt(cell)));
                bad_lines.push(OddLine { line: rows.line(row), reason });
            }
        }
        if !bad_lines.is_empty() {
            rows.odd_lines.append(&mut bad_lines);
            rows.drop_rows(&bad);
        }
    }

    /// Whether the cell fits neither the column's type nor any type, other than text, that it may widen to.
    fn is_bad(&self, cell: &[u8], ColumnType { kind, basis }: ColumnType) -> bool {
        let dialect = &self.layout.dialect;
        match (CellClass::of(cell, dialect), kind) {
            (CellClass::Missing, _) => false,
            (_, ColumnKind::Integer) if basis == TypeBasis::Declared => {
                !matches!(cell::number::<i64>(cell, dialect), CellValue::Value(_))
            }
            (class, ColumnKind::Integer | ColumnKind::Float) => !class.is_number(),
            (_, ColumnKind::Boolean) if matches!(cell, b"0" | b"1") => false,
            (_, ColumnKind::Boolean) if basis == TypeBasis::Declared => cell::truth(cell).is_none(),
            (CellClass::Is(found), _) if basis == TypeBasis::Declared => kind.join(found) != kind,
            (CellClass::Is(found), _) => kind.join(found) == ColumnKind::Text,
            _ => true,
        }
    }

    /// The error for a cell that is not of its column's type. For a guessed type, the caller may widen the
    /// column and try again, so the message is written for the case where it cannot.
    fn type_mismatch(&self, cell: &[u8], line: u64, column: usize) -> DecodeError {
        let FileLayout { file, dialect, names, .. } = &*self.layout;
        let ColumnType { kind, basis } = self.types[column];
        let name = &names[column];
        let location = Location::new(file, line, Some(name));
        if basis == TypeBasis::Declared || kind == ColumnKind::Text {
            return Error::data(mismatch_message(cell, name, kind, dialect)).at(location).into();
        }
        let mut profile = ColumnProfile::default();
        profile.add(cell, &self.layout, line, column);
        let wider = match basis {
            TypeBasis::Unknown => profile.kind(false),
            _ => kind.join(profile.kind(false)),
        };
        let fix = format!("read_csv(..., {})", types_option([name], wider.sql_name()));
        let message = match wider {
            _ if basis == TypeBasis::Unknown => format!(
                "{} is the column's first value, and earlier rows were already handed out as DOUBLE. Declare the type: {fix}",
                excerpt(cell)
            ),
            ColumnKind::Text => format!(
                "{}. To keep the column as text, use {fix}",
                mismatch_message(cell, name, kind, dialect)
            ),
            _ => format!(
                "{} is not {}, and earlier rows were already handed out as {}. Declare the type: {fix}",
                excerpt(cell),
                kind.noun(),
                kind.sql_name()
            ),
        };
        let unfit_cell = Some(Box::new(UnfitCell { column, profile }));
        DecodeError { error: Error::data(message).at(location), unfit_cell }
    }
}
