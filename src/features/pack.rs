//! `tensor(...)`: joins its parts side by side into one tensor, and reports bad cells.
//!
//! A *part* is an expression, or a run of table columns that the scan has already packed. A scan does not
//! report a cell that is missing, rounded or not a number, because a filter may yet drop its row. It
//! attaches a *note* ([`RowNote`]) to the row, and this file turns the notes of the rows that arrive into
//! warnings and errors.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray};
use arrow::datatypes::{DataType, Int64Type, UInt64Type};
use colfeed_common::{as_sql, counted, types_option};
use colfeed_csv::{CORRECT_IT, Caveat};
use colfeed_tensor::{
    Buckets, Dtype, Flattened, Packing, RowNote, ScanProjection, TensorType, also_null, elements_of, flatten,
    innermost, is_packable, is_written_vector, list_item, pack, primitive,
};
use datafusion::common::DFSchema;
use datafusion::logical_expr::{ColumnarValue, Expr, ExprSchemable};

use super::categories::UNSEEN_LABEL_ADVICE;
use super::inverse::{Step, UndoArguments, Undoing, spread};
use super::lists::vectors_as_lists;
use super::{
    ElementOrigin, FunctionKernel, IdOptions, IdSpace, ListSite, ListWidths, Timing, UnknownListWidth,
    Vocabulary, call,
};
use crate::error::{Error, Result, type_name};
use crate::exec::{RunContext, WarningKind};
use crate::source::{RowAddress, Table};

const NULL_TENSOR: &str = "the value is missing, because the whole tensor is NULL, as a window is that lacks some of its rows. Drop \
    such rows with QUALIFY or WHERE ... IS NOT NULL, or fill the window with pad => 0";
pub(super) const FILL_ADVICE: &str = "To give missing cells a value, use tensor(..., fill => 0)";

/// What one part of a tensor is made from.
#[derive(Clone)]
pub(crate) enum PartInput {
    /// The positions of columns in the part's table. The scan has packed them, or turned them into
    /// ids. The argument is a struct of the elements and the rows' notes.
    Cells(Arc<[usize]>, Option<CellIds>),
    /// An expression that gives a value or a list, with its name or text for messages.
    Value(String, ListSite),
}

/// How a scan turns a run of text columns into ids.
#[derive(Clone)]
pub(crate) enum CellIds {
    Hashed(Buckets),
    /// For each column, its vocabulary and the description of its ids.
    LookedUp(Vec<(Vocabulary, Arc<IdSpace>)>),
}

impl CellIds {
    pub fn looked_up(vocabulary: Vocabulary) -> Self {
        let ids = IdSpace::of_vocabulary(&vocabulary, IdOptions::default());
        Self::LookedUp(vec![(vocabulary, ids)])
    }

    /// Extends the run by the columns of `next`, and returns whether the two are alike enough for that.
    pub fn join(&mut self, next: &Self) -> bool {
        match (self, next) {
            (Self::Hashed(own), Self::Hashed(other)) => own == other,
            (Self::LookedUp(own), Self::LookedUp(other)) => {
                own.extend_from_slice(other);
                true
            }
            _ => false,
        }
    }

    pub fn projection(&self, columns: Vec<usize>) -> ScanProjection {
        match self {
            Self::Hashed(buckets) => ScanProjection::Hashed(columns, *buckets),
            Self::LookedUp(own) => ScanProjection::LookedUp(
                columns,
                own.iter().map(|(vocabulary, _)| vocabulary.index.clone()).collect(),
            ),
        }
    }

    /// The id of a missing cell in the run's column number `element`.
    fn missing(&self, element: usize) -> i64 {
        match self {
            Self::Hashed(buckets) => buckets.id(b""),
            Self::LookedUp(own) => own[element].0.index.unseen_id(),
        }
    }
}

/// One part of a tensor, and the table to name in messages about it.
#[derive(Clone)]
pub(crate) struct TensorPart {
    pub source: PartInput,
    /// The position in `PackSpec::tables` of the table that its rows come from.
    pub table: Option<usize>,
}

/// A call of `tensor()` as the binder describes it. The call takes one argument for each part, and then one
/// for each table: the column of [`RowAddress`]es, with which a message names a file and a line.
#[derive(Clone)]
pub(crate) struct PackSpec {
    pub parts: Vec<TensorPart>,
    pub tables: Vec<Arc<dyn Table>>,
    /// The shape of one row. `None` means a flat vector of all the elements.
    pub shape: Option<Vec<usize>>,
    pub packing: Packing,
}

impl PackSpec {
    /// Checks the types of `args` and the shape, and makes the call.
    pub fn plan(self, args: Vec<Expr>, schema: &DFSchema, list_widths: &Arc<ListWidths>) -> Result<Expr> {
        let width_of = |(part, arg): (&TensorPart, &Expr)| match &part.source {
            PartInput::Cells(cells, _) => Ok(Some(cells.len())),
            PartInput::Value(label, site) => {
                let data_type = arg.get_type(schema)?;
                if !is_packable(innermost(&data_type)) {
                    return Err(Error::sql(format!(
                        "tensor() cannot take {label}, which is {}. Leave it out with EXCLUDE, or turn it into a number",
                        type_name(&data_type)
                    )));
                }
                Ok(list_widths.width(site, &data_type))
            }
        };
        let widths: Vec<Option<usize>> = self.parts.iter().zip(&args).map(width_of).collect::<Result<_>>()?;
        let width: usize = widths.iter().map(|width| width.unwrap_or(1)).sum();
        if !(1..=i32::MAX as usize).contains(&width) {
            return Err(Error::sql(format!("a tensor cannot have {width} values a row")));
        }
        // While a width is only a guess, the requested shape cannot be checked, so this plan has a flat
        // tensor. The shape of a scalar is kept.
        let shape =
            self.shape.clone().filter(|_| !list_widths.has_guessed() || self.shape == Some(Vec::new()));
        let tensor = TensorType { dtype: self.packing.dtype, shape: shape.unwrap_or_else(|| vec![width]) };
        let holds = tensor.shape.iter().fold(1, |holds: usize, side| holds.saturating_mul(*side));
        if holds != width {
            return Err(Error::sql(format!(
                "shape {:?} holds {}, but the tensor has {width} a row",
                tensor.shape,
                counted(holds as u64, "value")
            )));
        }
        let fill = self.packing.fill.as_ref().map_or_else(String::new, |fill| format!(", fill {}", fill.0));
        let name = format!("tensor<{tensor}{fill}>");
        let returns = tensor.data_type();
        let pack = Pack { spec: self, widths, tensor, list_widths: list_widths.clone(), is_quiet: false };
        Ok(call(name, returns, pack, args))
    }
}

/// The kernel of `tensor()`.
pub(crate) struct Pack {
    spec: PackSpec,
    /// How many elements each part has per row. `None` for a list whose length is not known yet.
    widths: Vec<Option<usize>>,
    tensor: TensorType,
    list_widths: Arc<ListWidths>,
    /// Whether it leaves bad cells unreported, because another call has reported them. See [`Self::quiet`].
    pub is_quiet: bool,
}

/// The arguments of one call of [`Pack::evaluate`].
struct PackBatch<'a> {
    pack: &'a Pack,
    args: Vec<ArrayRef>,
    run: &'a RunContext,
}

impl Pack {
    pub fn parts(&self) -> usize {
        self.spec.parts.len()
    }

    /// Whether a `part` of this type with no nulls is given as it is, so that there is nothing to report.
    pub fn passes_on(&self, part: &DataType) -> bool {
        let has_dtype = TensorType::of(part).is_some_and(|part| part.dtype == self.tensor.dtype);
        self.parts() == 1 && has_dtype && self.spec.packing.fill.is_none()
    }

    /// Like [`Self::passes_on`], and also true for bytes, which every dtype holds exactly.
    pub fn has_nothing_to_report(&self, part: &DataType) -> bool {
        let is_bytes = TensorType::of(part).is_some_and(|part| part.dtype == Dtype::UInt8);
        self.passes_on(part) || self.parts() == 1 && is_bytes
    }

    /// A call that reports nothing, with its type, for use when this one is late. It takes no row addresses.
    /// With `part` it packs that part alone. Otherwise it joins all the parts, each of which must be a tensor
    /// by then.
    pub fn quiet(&self, part: Option<usize>) -> (Self, DataType) {
        let (parts, widths, tensor) = match part {
            Some(at) => {
                let tensor = TensorType::flat(self.tensor.dtype, self.widths[at].unwrap_or(1));
                (
                    vec![TensorPart { table: None, ..self.spec.parts[at].clone() }],
                    vec![self.widths[at]],
                    tensor,
                )
            }
            None => {
                let packed =
                    TensorPart { source: PartInput::Value(String::new(), ListSite::Output(0)), table: None };
                (vec![packed; self.parts()], self.widths.clone(), self.tensor.clone())
            }
        };
        let spec = PackSpec { parts, tables: Vec::new(), ..self.spec.clone() };
        let returns = tensor.data_type();
        (Self { spec, widths, tensor, list_widths: self.list_widths.clone(), is_quiet: true }, returns)
    }

    /// Whether a scan applies a vocabulary for this tensor.
    pub(super) fn has_vocabulary(&self) -> bool {
        self.spec
            .parts
            .iter()
            .any(|part| matches!(part.source, PartInput::Cells(_, Some(CellIds::LookedUp(_)))))
    }
}

impl FunctionKernel for Pack {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let args = args.iter().map(|arg| arg.to_array(rows)).collect::<Result<_, _>>()?;
        let batch = PackBatch { pack: self, args, run };
        let inputs: Vec<_> =
            (0..self.spec.parts.len()).map(|part| batch.elements(part)).collect::<Result<_>>()?;
        let Packing { dtype, fill } = &self.spec.packing;
        let from_scan = |part: usize| matches!(self.spec.parts[part].source, PartInput::Cells(..));
        // A single part with the right dtype and no nulls is passed on without a copy. If a scan packed it,
        // the loop below counts its missing cells from the notes. If it is another tensor, any NaN in it
        // has been counted where that tensor was made.
        let is_packed_already = match &inputs[..] {
            [(only, _)] => {
                *only.data_type() == dtype.data_type()
                    && only.null_count() == 0
                    && (from_scan(0) || fill.is_none())
            }
            _ => false,
        };

        let mut offset = 0;
        for (part, (elements, width)) in inputs.iter().enumerate() {
            batch.refuse_unseen_labels(part, elements, offset)?;
            if from_scan(part) {
                let packed = batch.args[part].as_struct();
                batch.report(
                    also_null(packed.column(1), packed.nulls().cloned())?.as_binary(),
                    offset,
                    is_packed_already,
                )?;
            }
            offset += width;
        }
        if is_packed_already {
            return Ok(self.tensor.array(inputs[0].0.clone(), None));
        }
        let packed = pack(&inputs, rows, &self.spec.packing, &run.pool)?;
        batch.report(&packed.notes, 0, true)?;
        Ok(self.tensor.array(packed.elements, None))
    }

    fn describe(&self, args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        let describe = |((elements, width), part): ((_, &Option<usize>), &TensorPart)| {
            let elements = ElementOrigin::spread(elements, width.unwrap_or(1));
            match &part.source {
                PartInput::Cells(_, Some(CellIds::Hashed(buckets))) => {
                    let ids = IdSpace::of_buckets(*buckets);
                    elements.into_iter().map(|text| text.with_ids(&ids)).collect()
                }
                PartInput::Cells(_, Some(CellIds::LookedUp(own))) => {
                    elements.into_iter().zip(own).map(|(text, (_, ids))| text.with_ids(ids)).collect()
                }
                _ => elements,
            }
        };
        args.into_iter().zip(&self.widths).zip(&self.spec.parts).flat_map(describe).collect()
    }

    fn undo(&self, args: &dyn UndoArguments) -> Option<Vec<Undoing>> {
        let of_part = |(at, (part, width)): (usize, (&TensorPart, &Option<usize>))| {
            let undoings = match &part.source {
                PartInput::Cells(_, None) => vec![Ok(Vec::new())],
                PartInput::Cells(_, Some(CellIds::Hashed(_))) => vec![Err("hash_bucket()".into())],
                PartInput::Cells(_, Some(CellIds::LookedUp(own))) => {
                    own.iter().map(|(_, ids)| Ok(vec![Step::Class(ids.clone())])).collect()
                }
                PartInput::Value(..) => args.undoings(at),
            };
            spread(undoings, width.unwrap_or(1))
        };
        Some(self.spec.parts.iter().zip(&self.widths).enumerate().flat_map(of_part).collect())
    }

    fn timing(&self) -> Timing {
        Timing::WithArguments
    }

    fn nullable_arguments(&self) -> usize {
        0
    }
}

impl PackBatch<'_> {
    /// A part's elements in row-major order, and how many each row has.
    fn elements(&self, part: usize) -> Result<(ArrayRef, usize)> {
        let (arg, planned) = (&self.args[part], self.pack.widths[part]);
        let (label, site) = match &self.pack.spec.parts[part].source {
            PartInput::Value(label, site) => (label, site),
            PartInput::Cells(cells, cell_ids) => {
                // An outer join makes whole rows null.
                let nulls = arg.nulls().map(|nulls| nulls.expand(cells.len()));
                let mut elements = also_null(elements_of(arg.as_struct().column(0)), nulls)?;
                if let Some(cell_ids) = cell_ids.as_ref().filter(|_| elements.null_count() > 0) {
                    let ids = elements.as_primitive::<Int64Type>().iter().enumerate();
                    let ids = ids.map(|(at, id)| id.unwrap_or_else(|| cell_ids.missing(at % cells.len())));
                    elements = primitive::<i64>(self.run.pool.filled(ids)?.into());
                }
                return Ok((elements, cells.len()));
            }
        };
        let arg = &vectors_as_lists(arg, planned)?;
        // The arms that do not return find a row whose list has the wrong length.
        let (row, length, expected) = match (flatten(arg, planned.unwrap_or(1))?, planned) {
            (Flattened::Even(values, width), None) if arg.null_count() == arg.len() => {
                self.pack.list_widths.note_only_nulls();
                return Ok((values, width));
            }
            (Flattened::Even(_, width), None) => {
                let error = Error::data(format!(
                    "the length of {label} was not known when the first rows were handed out"
                ));
                return Err(error.caused_by(UnknownListWidth { site: site.clone(), width }));
            }
            (Flattened::Even(values, width), Some(planned)) if width == planned => {
                return Ok((values, width));
            }
            (Flattened::Even(_, width), Some(planned)) => {
                ((0..arg.len()).find(|row| arg.is_valid(*row)).unwrap_or(0), width, planned)
            }
            (Flattened::Ragged { row, length, expected }, _) => (row, length, expected),
        };
        let message = format!(
            "the list has {}, but earlier ones have {expected}. A tensor needs one length on every row",
            counted(length as u64, "item")
        );
        Err(self.error(row, part, label, &message))
    }

    /// Does for the vocabularies that a scan has applied what `vocab()` does itself when its ids are a label.
    /// The part's first element is element `offset` of the tensor.
    fn refuse_unseen_labels(&self, part: usize, elements: &ArrayRef, offset: usize) -> Result<()> {
        let PartInput::Cells(_, Some(CellIds::LookedUp(own))) = &self.pack.spec.parts[part].source else {
            return Ok(());
        };
        if self.pack.is_quiet || !own.iter().any(|(_, ids)| ids.refuses_unseen.load(Ordering::Relaxed)) {
            return Ok(());
        }
        let mut ids = elements.as_primitive::<Int64Type>().values().iter().zip(own.iter().cycle());
        let Some(at) = ids.position(|(id, (_, space))| space.refuses(*id)) else {
            return Ok(());
        };
        let message = format!("the label is missing, or is not in its vocabulary. {UNSEEN_LABEL_ADVICE}");
        Err(self.error(at / own.len(), part, &self.column(offset + at % own.len()).1, &message))
    }

    /// Turns the notes of a batch into warnings, or into an error for the first fault. Element 0 in a note
    /// is element `offset` of the tensor. Missing cells are reported only if `report_missing`: otherwise
    /// the packing that follows will find them again.
    fn report(&self, notes: &BinaryArray, offset: usize, report_missing: bool) -> Result<()> {
        if self.pack.is_quiet || notes.null_count() == notes.len() {
            return Ok(());
        }
        let topic = || format!("{} {}", self.pack.tensor, self.column(0).1);
        let position = |row: usize, element: u32| {
            let (part, column) = self.column(offset + element as usize);
            self.error(row, part, &column, "").to_string().trim_end_matches(": ").to_owned()
        };
        let is_null_tensor = |row: usize, part: usize| {
            TensorType::of(self.args[part].data_type()).is_some() && self.args[part].is_null(row)
        };
        let mut missing_cells = 0;
        let mut first_missing = None;
        let mut first_rounded = None;
        for (row, note) in
            notes.iter().enumerate().filter_map(|(row, note)| Some((row, RowNote::from_bytes(note?))))
        {
            if let Some((element, message)) = &note.fault {
                let (part, column) = self.column(offset + *element as usize);
                let advised = match is_null_tensor(row, part) {
                    true => Some(NULL_TENSOR.to_owned()),
                    false => self.advice_for_words(offset + *element as usize, message),
                };
                return Err(self.error(row, part, &column, advised.as_deref().unwrap_or(message)));
            }
            missing_cells += u64::from(note.missing);
            first_missing =
                first_missing.or((report_missing && note.missing > 0).then_some((row, note.first_missing)));
            first_rounded = first_rounded.or(note.first_rounded.map(|element| (row, element)));
        }
        if let Some((row, element)) = first_missing {
            let example = || match is_null_tensor(row, self.column(offset + element as usize).0) {
                true => format!("{}: {NULL_TENSOR}", position(row, element)),
                false => format!("{}. {FILL_ADVICE}", position(row, element)),
            };
            self.run.report.count(WarningKind::MissingCells(topic()), missing_cells, example);
        }
        if let Some((row, element)) = first_rounded {
            let dtype = self.pack.tensor.dtype;
            let example = || {
                format!(
                    "{}: {dtype} cannot hold this integer exactly, so it was rounded",
                    position(row, element)
                )
            };
            self.run.report.count(WarningKind::RoundedIntegers(topic()), 1, example);
        }
        Ok(())
    }

    /// A better message for a "not a number" fault in a column of words. Such a column has no single cell
    /// to correct, so the usual advice does not apply. `None` for any other fault.
    fn advice_for_words(&self, element: usize, message: &str) -> Option<String> {
        let PackSpec { parts, tables, .. } = &self.pack.spec;
        let (part, position) = self.part_of(element);
        let PartInput::Cells(cells, _) = &parts[part].source else {
            return None;
        };
        let (table, column) = (&tables[parts[part].table?], cells[position]);
        let caveat = table.caveat(column);
        let holds_words = table.data_type(column).is_string() && !matches!(caveat, Some(Caveat::Numbers(..)));
        let (cell, advice) = message.rsplit_once(" is not a number").filter(|_| holds_words)?;
        if !advice.is_empty() && !advice.contains(CORRECT_IT) {
            return None;
        }
        let name = as_sql(&table.names()[column]);
        let fix = if matches!(caveat, Some(Caveat::TruthWords)) {
            // The other such columns would each fail in turn.
            let is_alike = |other: &&usize| matches!(table.caveat(**other), Some(Caveat::TruthWords));
            let names = cells.iter().filter(is_alike).map(|other| &table.names()[*other]);
            format!("To read it as true or false, use read_csv(..., {})", types_option(names, "BOOLEAN"))
        } else if is_written_vector(cell.trim_matches('\'')) {
            format!("To read a vector from each cell, put concat({name}) in its place")
        } else {
            format!("Turn it into ids with vocab({name}), or leave it out, as in * EXCLUDE ({name})")
        };
        Some(format!("{cell} is not a number, and the column is text. {fix}"))
    }

    /// The part that an element of the row is in, and its position there.
    fn part_of(&self, mut element: usize) -> (usize, usize) {
        let mut part = 0;
        while let Some(rest) = element.checked_sub(self.pack.widths[part].unwrap_or(1)) {
            (part, element) = (part + 1, rest);
        }
        (part, element)
    }

    /// The part that an element of the row is in, and the name of its column.
    fn column(&self, element: usize) -> (usize, String) {
        let PackSpec { parts, tables, .. } = &self.pack.spec;
        let (at, element) = self.part_of(element);
        let name = match (&parts[at].source, parts[at].table) {
            (PartInput::Cells(cells, _), table) => {
                tables[table.expect("cells have a table")].names()[cells[element]].clone()
            }
            (PartInput::Value(label, _), _)
                if list_item(self.args[at].data_type()).is_some() || self.pack.widths[at] > Some(1) =>
            {
                format!("{label}[{}]", element + 1)
            }
            (PartInput::Value(label, _), _) => label.clone(),
        };
        (at, name)
    }

    /// An error about one cell. It names the file and the line if the row has an address.
    fn error(&self, row: usize, part: usize, column: &str, message: &str) -> Error {
        let PackSpec { parts, tables, .. } = &self.pack.spec;
        let location = parts[part].table.and_then(|table| {
            let addresses = &self.args[parts.len() + table];
            if addresses.is_null(row) {
                return None;
            }
            let address = RowAddress(addresses.as_primitive::<UInt64Type>().value(row));
            Some(address.locate(&*tables[table], column))
        });
        match location {
            Some(location) => Error::data(message).at(location),
            None => Error::data(format!("column {column}: {message}")),
        }
    }
}
