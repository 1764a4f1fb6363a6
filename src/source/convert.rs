//! Gives a column another type, and finds the first value that the new type cannot hold.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, StringArray, make_comparator, new_null_array};
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::{DataType, Float64Type, TimeUnit};
use arrow::util::display::array_value_to_string;
use colfeed_common::excerpt;
use colfeed_tensor::{as_keys, as_lists, is_usual_null, list_item, rebased};
use serde::{Deserialize, Serialize};

use crate::error::Result;

/// The outcome of [`convert`].
pub(super) enum Converted {
    /// Every value could be converted.
    Whole(ArrayRef),
    /// The row of a value that would be lost or changed, and that value as a message shows it.
    Unfit(usize, String),
}

impl Converted {
    fn and_then(self, next_step: impl FnOnce(ArrayRef) -> Result<Self>) -> Result<Self> {
        match self {
            Self::Whole(values) => next_step(values),
            unfit => Ok(unfit),
        }
    }
}

/// Casts `column` to `target`, or finds a value that the cast would lose or change. Three changes are
/// allowed: a float target rounds, any other target takes NaN for null, and text such as `NA` becomes null
/// in a target that is not text.
pub(super) fn convert(column: &ArrayRef, target: &DataType) -> Result<Converted> {
    use DataType::{Date32, Dictionary, Timestamp, Utf8};
    let column = match column.data_type() {
        same if same == target => return Ok(Converted::Whole(column.clone())),
        Dictionary(_, values) => return convert(&cast(column, values)?, target),
        _ if let Dictionary(_, values) = target => {
            return convert(column, values)?.and_then(|values| Ok(Converted::Whole(cast(&values, target)?)));
        }
        // A cast straight to a date would drop the time of day in silence.
        source if source.is_string() && *target == Date32 => {
            let times = convert(column, &Timestamp(TimeUnit::Microsecond, None))?;
            return times.and_then(|times| convert(&times, target));
        }
        source if source.is_floating() && target.is_string() => Arc::new(as_keys(column)?),
        source if source.is_floating() && !target.is_floating() => with_missing_as(column, Missing::Null)?,
        source if source.is_string() && !target.is_string() => {
            cleaned(cast(column, &Utf8)?.as_string(), target)
        }
        _ => rebased(column)?,
    };
    let source = column.data_type();
    if column.logical_null_count() == column.len() {
        return Ok(Converted::Whole(new_null_array(target, column.len())));
    }
    let is_text = source.is_string() || target.is_string();
    // Arrow would take a number for a count of days or of seconds.
    let is_unrelated = !is_text && source.is_temporal() != target.is_temporal()
        || !arrow::compute::can_cast_types(source, target);
    let converted = if is_unrelated { new_null_array(target, column.len()) } else { cast(&column, target)? };
    let lost = (0..column.len()).find(|row| column.is_valid(*row) && converted.is_null(*row));
    let changed = match (source, target) {
        _ if lost.is_some() || is_text || target.is_floating() => None,
        _ if target.is_nested() => first_with_unfit_item(&column, target)?,
        // A change of zone cannot be undone by a cast, so only the change of unit is tried.
        (Timestamp(_, zone), Timestamp(unit, _)) => {
            first_changed_by(&column, &Timestamp(*unit, zone.clone()))?
        }
        (_, Timestamp(..)) => None,
        _ => first_changed_by(&column, target)?,
    };
    Ok(match lost.or(changed) {
        Some(row) => Converted::Unfit(row, excerpt(array_value_to_string(&column, row)?.as_bytes())),
        None => Converted::Whole(converted),
    })
}

/// For a column of lists or structs, the first row with an item that does not fit its part of `target`.
fn first_with_unfit_item(column: &ArrayRef, target: &DataType) -> Result<Option<usize>> {
    let first_unfit = |values: &ArrayRef, target: &DataType| -> Result<Option<usize>> {
        Ok(match convert(values, target)? {
            Converted::Unfit(at, _) => Some(at),
            Converted::Whole(_) => None,
        })
    };
    if let (Some(lists), Some(item)) = (as_lists(column)?, list_item(target)) {
        let row_of = |at: usize| lists.offsets()[1..].partition_point(|end| *end as usize <= at);
        return Ok(first_unfit(lists.values(), item)?.map(row_of));
    }
    let mut rows = Vec::new();
    if let (Some(structs), DataType::Struct(fields)) = (column.as_struct_opt(), target) {
        let (_, children) = structs.flatten();
        for (values, field) in children.iter().zip(fields) {
            rows.extend(first_unfit(values, field.data_type())?);
        }
    }
    Ok(rows.into_iter().min())
}

/// The first row whose value is different after a cast to `target` and back.
pub(super) fn first_changed_by(column: &ArrayRef, target: &DataType) -> Result<Option<usize>> {
    let back = cast(&cast(column, target)?, column.data_type())?;
    let compare = make_comparator(column, &back, SortOptions::default())?;
    // The comparison tells -0.0 from 0.0, which are one number.
    let is_zero = |row| column.as_primitive_opt::<Float64Type>().is_some_and(|all| all.value(row) == 0.0);
    Ok((0..column.len()).find(|row| compare(*row, *row).is_ne() && !is_zero(*row)))
}

/// Prepares text to be cast to `target`, as the CSV reader would: trimmed, and with null for the usual
/// spellings of a missing value.
fn cleaned(texts: &StringArray, target: &DataType) -> ArrayRef {
    let clean = |text: &str| match text.trim() {
        missing if is_usual_null(missing.as_bytes()) => None,
        // Arrow insists on seconds, which spreadsheets leave out.
        minutes if minutes.len() == "2024-01-31 23:59".len() && target.is_temporal() => {
            Some(format!("{minutes}:00"))
        }
        text => Some(text.to_owned()),
    };
    Arc::new(texts.iter().map(|text| clean(text?)).collect::<StringArray>())
}

/// How a float column says that a value is missing. pandas hands on a null where pyarrow keeps a NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Missing {
    Null,
    Nan,
}

pub(super) fn has_nan(column: &ArrayRef) -> bool {
    let has_any = |doubles: &Float64Array| {
        // The first test is quick, but also sees the values under nulls, so the second has to confirm it.
        doubles.values().iter().fold(false, |any, value| any | value.is_nan())
            && doubles.iter().flatten().any(f64::is_nan)
    };
    column.data_type().is_floating()
        && cast(column, &DataType::Float64).is_ok_and(|doubles| has_any(doubles.as_primitive()))
}

/// Gives every missing value of a float column, null or NaN, the form `missing`.
pub(super) fn with_missing_as(column: &ArrayRef, missing: Missing) -> Result<ArrayRef> {
    let is_so_already = match missing {
        Missing::Null => !has_nan(column),
        Missing::Nan => column.null_count() == 0,
    };
    if is_so_already {
        return Ok(column.clone());
    }
    let respell = |value: Option<f64>| match missing {
        Missing::Null => value.filter(|value| !value.is_nan()),
        Missing::Nan => value.or(Some(f64::NAN)),
    };
    let doubles = cast(column, &DataType::Float64)?;
    let respelled: Float64Array = doubles.as_primitive::<Float64Type>().iter().map(respell).collect();
    Ok(cast(&respelled, column.data_type())?)
}
