//! Accumulates the statistics of one column's values.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Int64Type, UInt64Type};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use super::distinct::DistinctCount;
use super::{ColumnSummary, Histogram};
use crate::error::Result;

/// The least or the greatest value of a column.
#[derive(Clone, Debug, PartialEq, PartialOrd, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Extreme {
    /// An integer, or a boolean as 0 or 1.
    Integer(i128),
    /// A float or a decimal.
    Float(f64),
    /// A text, or a value of another type as it is written, such as a date.
    Text(String),
}

pub(super) struct ValueStatistics {
    seen: u64,
    count: u64,
    sum: f64,
    extremes: Option<(Extreme, Extreme)>,
    distinct: DistinctCount,
    /// Only numbers have one.
    histogram: Option<Histogram>,
}

impl ValueStatistics {
    pub fn new(remembered: usize) -> Self {
        Self {
            seen: 0,
            count: 0,
            sum: 0.0,
            extremes: None,
            distinct: DistinctCount::new(remembered),
            histogram: None,
        }
    }

    pub fn add(&mut self, values: &ArrayRef) -> Result<()> {
        self.seen += values.len() as u64;
        match values.data_type() {
            DataType::UInt64 => {
                self.add_integers(values.as_primitive::<UInt64Type>().iter().flatten().map(i128::from))
            }
            own if own.is_integer() || *own == DataType::Boolean => self.add_integers(
                cast(values, &DataType::Int64)?.as_primitive::<Int64Type>().iter().flatten().map(i128::from),
            ),
            own if own.is_numeric() => {
                let doubles = cast(values, &DataType::Float64)?;
                // Adding zero turns -0.0 into 0.0.
                let present = doubles
                    .as_primitive::<Float64Type>()
                    .iter()
                    .flatten()
                    .filter(|value| !value.is_nan())
                    .map(|value| value + 0.0);
                self.add_numbers(
                    present,
                    f64::MIN_POSITIVE,
                    |value| (value, value.to_bits()),
                    Extreme::Float,
                );
            }
            _ => {
                let (nulls, texts) =
                    (values.logical_nulls(), ArrayFormatter::try_new(values, &FormatOptions::new())?);
                for row in
                    (0..values.len()).filter(|row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(*row)))
                {
                    let text = texts.value(row).try_to_string()?;
                    self.count += 1;
                    self.distinct.add(xxh3_64(text.as_bytes()));
                    // Only these sort as their text does.
                    if matches!(
                        values.data_type(),
                        DataType::Date32 | DataType::Date64 | DataType::Timestamp(..)
                    ) || values.data_type().is_string()
                    {
                        self.add_extreme(Extreme::Text(text));
                    }
                }
            }
        }
        Ok(())
    }

    fn add_integers(&mut self, values: impl Iterator<Item = i128>) {
        self.add_numbers(values, 1.0, |value| (value as f64, value as u64), Extreme::Integer);
    }

    /// `describe` gives a value as a double, and bits that no other value of its column has.
    fn add_numbers<T: Copy + PartialOrd>(
        &mut self,
        values: impl Iterator<Item = T>,
        min_bin_width: f64,
        describe: fn(T) -> (f64, u64),
        extreme: fn(T) -> Extreme,
    ) {
        let histogram = self.histogram.get_or_insert_with(|| Histogram::new(min_bin_width));
        let mut extremes: Option<[T; 2]> = None;
        for value in values {
            let (double, bits) = describe(value);
            self.count += 1;
            self.sum += double;
            self.distinct.add(xxh3_64(&bits.to_le_bytes()));
            histogram.add(double);
            match extremes.get_or_insert([value; 2]) {
                [least, _] if value < *least => *least = value,
                [_, greatest] if value > *greatest => *greatest = value,
                _ => {}
            }
        }
        extremes.into_iter().flatten().for_each(|value| self.add_extreme(extreme(value)));
    }

    fn add_extreme(&mut self, value: Extreme) {
        match self.extremes.get_or_insert_with(|| (value.clone(), value.clone())) {
            (least, _) if value < *least => *least = value,
            (_, greatest) if value > *greatest => *greatest = value,
            _ => {}
        }
    }

    pub fn finish(
        self,
        column: &str,
        element: Option<usize>,
        source: String,
        type_name: String,
    ) -> ColumnSummary {
        let (min, max) = self.extremes.unzip();
        ColumnSummary {
            column: column.to_owned(),
            element,
            source,
            type_name,
            count: self.count,
            missing: (self.seen - self.count) as f64 / self.seen.max(1) as f64,
            min,
            max,
            mean: (self.histogram.is_some() && self.count > 0).then(|| self.sum / self.count as f64),
            distinct: self.distinct.count().min(self.count),
            distinct_is_exact: self.distinct.is_exact(),
            histogram: self.histogram.filter(|histogram| !histogram.counts.is_empty()),
        }
    }
}
