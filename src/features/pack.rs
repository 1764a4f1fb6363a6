//! `tensor(...)` at run time: joins its parts, and reports what was odd about the rows that got here.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray};
use arrow::datatypes::{Int64Type, UInt64Type};
use colfeed_common::{as_sql, counted};
use colfeed_csv::Caveat;
use colfeed_tensor::{
    Buckets, Flattened, Packing, RowNote, TensorType, also_null, elements_of, flatten, innermost,
    is_packable, list_item, pack, primitive,
};
use datafusion::common::DFSchema;
use datafusion::logical_expr::{ColumnarValue, Expr, ExprSchemable};

use super::categories::hashed_into;
use super::{ElementOrigin, FunctionKernel, ListSite, ListWidths, UnknownListWidth, call};
use crate::error::{Error, Result, type_name};
use crate::exec::{RunContext, WarningKind};
use crate::source::{RowAddress, Table};

#[derive(Clone)]
pub(crate) enum PartInput {
    /// These columns of the part's table, which its scan has packed, or hashed into buckets.
    Cells(Arc<[usize]>, Option<Buckets>),
    /// A value or a list, with its name or text.
    Value(String, ListSite),
}

#[derive(Clone)]
pub(crate) struct TensorPart {
    pub source: PartInput,
    /// The position in `PackSpec::tables` of the table that its rows come from.
    pub table: Option<usize>,
}

/// A call takes one argument for each part, and then the place column of each table.
#[derive(Clone)]
pub(crate) struct PackSpec {
    pub parts: Vec<TensorPart>,
    pub tables: Vec<Arc<dyn Table>>,
    pub shape: Option<Vec<usize>>,
    pub packing: Packing,
}

impl PackSpec {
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
        let fill = self.packing.fill.iter().map(|fill| format!(", fill {}", fill.0)).collect::<String>();
        let (name, returns) = (format!("tensor<{tensor}{fill}>"), tensor.data_type());
        let pack = Pack { spec: self, widths, tensor, list_widths: list_widths.clone() };
        Ok(call(name, returns, pack, args))
    }
}

pub(super) struct Pack {
    spec: PackSpec,
    /// `None` for a list whose length is not known yet.
    widths: Vec<Option<usize>>,
    tensor: TensorType,
    list_widths: Arc<ListWidths>,
}

/// One batch of arguments.
struct PackBatch<'a> {
    pack: &'a Pack,
    args: Vec<ArrayRef>,
    run: &'a RunContext,
}

impl FunctionKernel for Pack {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let args = args.iter().map(|arg| arg.to_array(rows)).collect::<Result<_, _>>()?;
        let batch = PackBatch { pack: self, args, run };
        let inputs: Vec<_> =
            (0..self.spec.parts.len()).map(|part| batch.elements(part)).collect::<Result<_>>()?;
        let Packing { dtype, fill } = &self.spec.packing;
        let from_scan = |part: usize| matches!(self.spec.parts[part].source, PartInput::Cells(..));
        // A NaN in a tensor that is only passed on has been counted where that tensor was made.
        let ready = matches!(&inputs[..], [(only, _)] if *only.data_type() == dtype.data_type() && only.null_count() == 0)
            && (from_scan(0) || fill.is_none());

        let mut offset = 0;
        for (part, (_, width)) in inputs.iter().enumerate() {
            if from_scan(part) {
                let packed = batch.args[part].as_struct();
                batch.report(
                    also_null(packed.column(1), packed.nulls().cloned())?.as_binary(),
                    offset,
                    ready,
                )?;
            }
            offset += width;
        }
        if ready {
            return Ok(self.tensor.array(inputs[0].0.clone(), None));
        }
        let packed = pack(&inputs, rows, &self.spec.packing, &run.pool)?;
        batch.report(&packed.notes, 0, true)?;
        Ok(self.tensor.array(packed.elements, None))
    }

    fn describe(&self, args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        let describe = |((elements, width), part): ((_, &Option<usize>), &TensorPart)| {
            let elements = ElementOrigin::spread(elements, width.unwrap_or(1));
            match part.source {
                PartInput::Cells(_, Some(buckets)) => hashed_into(elements, buckets),
                _ => elements,
            }
        };
        args.into_iter().zip(&self.widths).zip(&self.spec.parts).flat_map(describe).collect()
    }
}

impl PackBatch<'_> {
    /// A part's elements in row-major order, and how many each row has.
    fn elements(&self, part: usize) -> Result<(ArrayRef, usize)> {
        let (arg, planned) = (&self.args[part], self.pack.widths[part]);
        let (label, site) = match &self.pack.spec.parts[part].source {
            PartInput::Value(label, site) => (label, site),
            PartInput::Cells(cells, buckets) => {
                // An outer join makes whole rows null.
                let nulls = arg.nulls().map(|nulls| nulls.expand(cells.len()));
                let mut elements = also_null(elements_of(arg.as_struct().column(0)), nulls)?;
                if let Some(buckets) = buckets.filter(|_| elements.null_count() > 0) {
                    let missing = buckets.id(b"");
                    let ids = elements.as_primitive::<Int64Type>().iter().map(|id| id.unwrap_or(missing));
                    elements = primitive::<i64>(self.run.pool.filled(ids)?.into());
                }
                return Ok((elements, cells.len()));
            }
        };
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

    /// Notes count elements from `offset`. Missing cells are left to a later pass unless `missing`.
    fn report(&self, notes: &BinaryArray, offset: usize, missing: bool) -> Result<()> {
        if notes.null_count() == notes.len() {
            return Ok(());
        }
        let topic = || format!("{} {}", self.pack.tensor, self.column(0).1);
        let at = |row: usize, element: u32| {
            let (part, column) = self.column(offset + element as usize);
            self.error(row, part, &column, "").to_string().trim_end_matches(": ").to_owned()
        };
        let (mut first_missing, mut missing_cells, mut first_rounded) = (None, 0, None);
        for (row, note) in
            notes.iter().enumerate().filter_map(|(row, note)| Some((row, RowNote::from_bytes(note?))))
        {
            if let Some((element, message)) = &note.fault {
                let (part, column) = self.column(offset + *element as usize);
                let advised = self.advice_for_words(offset + *element as usize, message);
                return Err(self.error(row, part, &column, advised.as_deref().unwrap_or(message)));
            }
            missing_cells += u64::from(note.missing);
            first_missing =
                first_missing.or((missing && note.missing > 0).then_some((row, note.first_missing)));
            first_rounded = first_rounded.or(note.first_rounded.map(|element| (row, element)));
        }
        if let Some((row, element)) = first_missing {
            self.run.report.count(WarningKind::MissingCells(topic()), missing_cells, || at(row, element));
        }
        if let Some((row, element)) = first_rounded {
            let dtype = self.pack.tensor.dtype;
            let example = || {
                format!("{}: {dtype} cannot hold this integer exactly, so it was rounded", at(row, element))
            };
            self.run.report.count(WarningKind::RoundedIntegers(topic()), 1, example);
        }
        Ok(())
    }

    /// A column of words has no cell to correct, so the usual advice for a dirty cell does not apply.
    fn advice_for_words(&self, element: usize, message: &str) -> Option<String> {
        let PackSpec { parts, tables, .. } = &self.pack.spec;
        let (part, position) = self.part_of(element);
        let holds_words = match &parts[part].source {
            PartInput::Cells(cells, _) => {
                let (table, column) = (&tables[parts[part].table?], cells[position]);
                table.data_type(column).is_string()
                    && !matches!(table.caveat(column), Some(Caveat::Numbers(..)))
            }
            PartInput::Value(..) => false,
        };
        let (cell, _) = message.rsplit_once(" is not a number").filter(|_| holds_words)?;
        let name = as_sql(&self.column(element).1);
        Some(format!(
            "{cell} is not a number, and the column is text. Leave it out with EXCLUDE ({name}), or turn it \
             into ids with vocab({name})"
        ))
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
            (PartInput::Value(label, _), _) if list_item(self.args[at].data_type()).is_some() => {
                format!("{label}[{}]", element + 1)
            }
            (PartInput::Value(label, _), _) => label.clone(),
        };
        (at, name)
    }

    fn error(&self, row: usize, part: usize, column: &str, message: &str) -> Error {
        let PackSpec { parts, tables, .. } = &self.pack.spec;
        let location = parts[part].table.and_then(|table| {
            let places = &self.args[parts.len() + table];
            let place = places.is_valid(row).then(|| places.as_primitive::<UInt64Type>().value(row))?;
            Some(RowAddress(place).locate(&*tables[table], column))
        });
        match location {
            Some(location) => Error::data(message).at(location),
            None => Error::data(format!("column {column}: {message}")),
        }
    }
}
