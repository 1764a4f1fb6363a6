//! The column types that only the values can decide. Planning reads such a column once, if the query uses it.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, make_array};
use arrow::compute::{cast, filter};
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type, TimeUnit, TimestampMicrosecondType};
use colfeed_tensor::{list_item, map_fields};
use futures::executor::block_on_stream;
use parking_lot::Mutex;

use super::ColumnarTable;
use crate::error::Result;
use crate::exec::{Job, Jobs, RunContext, cancel, in_order};
use crate::source::Table;
use crate::source::convert::{Converted, convert, first_changed_by};
use crate::source::parquet::ColumnUse;

/// Why a column may need another type than the files suggest.
#[derive(Clone, Copy)]
pub(super) enum TypeQuestion {
    /// It is an integer or a decimal in one file, and another kind of number in another. It is read as a double,
    /// unless that would round one of its integers, which could merge two ids. In that case it is read as an int64.
    MixedNumbers,
    /// It has INT96 timestamps, which hold more than any of Arrow's units. They are read as nanoseconds, unless one
    /// is outside the range of those, as 9999-12-31 is. In that case they are read as microseconds.
    Int96,
}

enum OpenType {
    Asked(TypeQuestion),
    /// The column's new type, if it needs one.
    Settled(Option<DataType>),
}

/// By column.
pub(super) struct OpenTypes(Mutex<BTreeMap<usize, OpenType>>);

impl OpenTypes {
    pub fn new(questions: BTreeMap<usize, TypeQuestion>) -> Self {
        Self(Mutex::new(
            questions.into_iter().map(|(column, asked)| (column, OpenType::Asked(asked))).collect(),
        ))
    }

    /// Answers the questions about `columns`. Returns whether a type has changed.
    pub fn settle(&self, table: &ColumnarTable, columns: &[usize], run: &RunContext) -> Result<bool> {
        let mut has_changed = false;
        for &column in columns {
            let Some(&OpenType::Asked(question)) = self.0.lock().get(&column) else {
                continue;
            };
            let (other_type, test): (_, fn(&ArrayRef) -> Result<bool>) = match question {
                TypeQuestion::MixedNumbers => (DataType::Int64, has_integer_beyond_double),
                TypeQuestion::Int96 => {
                    (type_in_microseconds(&table.types[column]), has_time_beyond_nanoseconds)
                }
            };
            let mut trial = table.clone();
            trial.types[column] = other_type.clone();
            let is_needed = any_batch(&Arc::new(trial), column, test, run)?;
            self.0.lock().insert(column, OpenType::Settled(is_needed.then_some(other_type)));
            has_changed |= is_needed;
        }
        Ok(has_changed)
    }

    pub fn apply(&self, types: &mut [DataType]) {
        for (column, open) in self.0.lock().iter() {
            if let OpenType::Settled(Some(data_type)) = open {
                types[*column] = data_type.clone();
            }
        }
    }
}

/// Whether `test` holds for some batch of `column`, as the files have it.
fn any_batch(
    table: &Arc<ColumnarTable>,
    column: usize,
    test: fn(&ArrayRef) -> Result<bool>,
    run: &RunContext,
) -> Result<bool> {
    let parts = table.batches(vec![(column, ColumnUse::default())], table.origin().everything(), run);
    let parts = parts.map(move |batches| -> Jobs<bool> {
        Box::new(batches.map(move |batch| -> Result<Job<bool>> {
            let load = batch?.load;
            Ok(Box::new(move || load()?(0)?.map_or(Ok(false), |decoded| test(&decoded.values))))
        }))
    });
    for holds in block_on_stream(in_order(Box::new(parts), run, |_| 0)) {
        cancel::check()?;
        if holds? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn has_integer_beyond_double(values: &ArrayRef) -> Result<bool> {
    if values.data_type().is_floating() {
        return Ok(false);
    }
    // A decimal may have a fraction, which is no reason to read it as an integer. So only large ones are looked at.
    let values = if values.data_type().is_decimal() {
        let doubles = cast(values, &DataType::Float64)?;
        let is_large = |value: f64| value.abs() >= (1u64 << f64::MANTISSA_DIGITS) as f64;
        &filter(values, &BooleanArray::from_unary(doubles.as_primitive::<Float64Type>(), is_large))?
    } else {
        values
    };
    Ok(match convert(values, &DataType::Int64)? {
        Converted::Whole(integers) => first_changed_by(&integers, &DataType::Float64)?.is_some(),
        // A number this large fits neither type, and the scan will then say so.
        Converted::Unfit(..) => true,
    })
}

fn has_time_beyond_nanoseconds(values: &ArrayRef) -> Result<bool> {
    if let Some(times) = values.as_primitive_opt::<TimestampMicrosecondType>() {
        return Ok(times.iter().flatten().any(|time| time.unsigned_abs() >= i64::MAX as u64 / 1000));
    }
    for child in values.to_data().child_data() {
        if has_time_beyond_nanoseconds(&make_array(child.clone()))? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether there is a timestamp in nanoseconds anywhere in the type.
pub(super) fn has_nanoseconds(data_type: &DataType) -> bool {
    match data_type {
        DataType::Timestamp(unit, _) => *unit == TimeUnit::Nanosecond,
        DataType::Struct(fields) => fields.iter().any(|field| has_nanoseconds(field.data_type())),
        DataType::Map(entries, _) => has_nanoseconds(entries.data_type()),
        other => list_item(other).is_some_and(has_nanoseconds),
    }
}

/// `field` with microseconds in place of nanoseconds, at any depth.
pub(super) fn in_microseconds(field: &FieldRef) -> FieldRef {
    map_fields(field, &|field| match field.data_type() {
        DataType::Timestamp(TimeUnit::Nanosecond, zone) => {
            Some(field.clone().with_data_type(DataType::Timestamp(TimeUnit::Microsecond, zone.clone())))
        }
        _ => None,
    })
}

fn type_in_microseconds(data_type: &DataType) -> DataType {
    in_microseconds(&Field::new("", data_type.clone(), true).into()).data_type().clone()
}
