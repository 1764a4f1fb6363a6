//! Finds values that could be converted to the type that their column had in training, but only with a
//! guess.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use colfeed_tensor::is_usual_null;

use crate::error::Result;

/// Which values of a column need a guess to be converted, and are therefore refused.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ambiguous {
    /// Every value that is not null.
    EveryValue,
    /// Floats from 2^53 on, each of which stands for several integers.
    LargeFloats,
    /// Times, written as text, that are some hours off UTC.
    TextWithOffset,
    /// Times, written as text, that name no zone.
    TextWithNoZone,
}

impl Ambiguous {
    /// The row of the first value that is ambiguous in this way.
    pub(super) fn first_in(self, values: &ArrayRef) -> Result<Option<usize>> {
        const FIRST_INEXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
        Ok(match self {
            Self::EveryValue => (0..values.len()).find(|row| values.is_valid(*row)),
            Self::LargeFloats => {
                let is_large = |value: Option<f64>| value.is_some_and(|value| value.abs() >= FIRST_INEXACT);
                cast(values, &DataType::Float64)?.as_primitive::<Float64Type>().iter().position(is_large)
            }
            Self::TextWithOffset | Self::TextWithNoZone => {
                let is_such = |text: Option<&str>| text.and_then(Self::of_time) == Some(self);
                cast(values, &DataType::Utf8)?.as_string::<i32>().iter().position(is_such)
            }
        })
    }

    /// Classifies a time by the zone that it is written with. `None` for a missing time, and for one that
    /// says that it is in UTC.
    fn of_time(text: &str) -> Option<Self> {
        let text = text.trim();
        if is_usual_null(text.as_bytes()) {
            return None;
        }
        // The date is skipped, so that its dashes are not taken for the sign of an offset.
        let time_of_day = text.get("2024-01-31".len()..).unwrap_or_default();
        match time_of_day.rsplit_once(['+', '-']) {
            Some((_, offset)) => offset.contains(|c| !matches!(c, '0' | ':')).then_some(Self::TextWithOffset),
            None => (!time_of_day.ends_with(['Z', 'z'])).then_some(Self::TextWithNoZone),
        }
    }
}
