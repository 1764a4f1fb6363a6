//! Draws an epoch's rows at random, with replacement, by weight or evenly over the classes of a label.

use std::collections::HashMap;
use std::str::FromStr;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Schema};
use arrow::row::{RowConverter, SortField};
use serde::{Deserialize, Serialize};

use super::table::CachedTable;
use crate::error::{Error, Result};
use crate::roles::{Role, Roles};

/// How rows are drawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Sample {
    /// In proportion to the column `weight`.
    Weighted,
    /// So that each value of the column `label` is equally likely.
    Balanced,
}

impl FromStr for Sample {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "weighted" => Ok(Self::Weighted),
            "balanced" => Ok(Self::Balanced),
            _ => Err(Error::setting(format!("sample must be weighted or balanced, not {name}"))),
        }
    }
}

impl Sample {
    /// The index of the column that decides the draws. It is an error if `schema` has no suitable one.
    pub(super) fn column(self, schema: &Schema) -> Result<usize> {
        let (role, needs) = match self {
            Self::Weighted => (Role::Weight, "weighted sampling needs a plain numeric column named weight"),
            Self::Balanced => (Role::Label, "balanced sampling needs a column named label"),
        };
        Roles::of(schema.fields())
            .find(role)
            .filter(|index| self == Self::Balanced || schema.field(*index).data_type().is_numeric())
            .ok_or_else(|| Error::setting(needs))
    }
}

/// The chance that each row of a table has of being drawn.
pub(super) struct Weights {
    /// For each row, the sum of its weight and the weights of all rows before it.
    cumulative: Vec<f64>,
}

impl Weights {
    pub fn new(sample: Sample, table: &CachedTable) -> Result<Self> {
        let columns = table
            .batches()
            .map(|batch| batch.and_then(|batch| Ok(batch.column(sample.column(batch.schema_ref())?))));
        let mut weights = match sample {
            Sample::Weighted => weights_from_column(columns)?,
            Sample::Balanced => balancing_weights(columns)?,
        };
        let mut total = 0.0;
        for (weight, row) in weights.iter_mut().zip(1u64..) {
            if !(weight.is_finite() && *weight >= 0.0) {
                return Err(Error::data(format!(
                    "the weight of row {row} of the result is {weight}. It must be 0 or more, and finite"
                )));
            }
            total += *weight;
            *weight = total;
        }
        match total > 0.0 {
            true => Ok(Self { cumulative: weights }),
            false => Err(Error::data("there is no row to draw: the result is empty, or every weight is 0")),
        }
    }

    /// Maps a uniform 64-bit random number to a row, with chances in proportion to the weights.
    pub fn draw(&self, uniform: u64) -> u64 {
        let total = self.cumulative[self.cumulative.len() - 1];
        // The top 53 bits, which an `f64` holds exactly, as a number in `0.0..1.0`.
        let fraction = (uniform >> 11) as f64 / (1u64 << 53) as f64;
        // The point is kept below the total, so that a last row of weight 0 is never drawn.
        let point = (fraction * total).min(total.next_down());
        self.cumulative.partition_point(|sum| *sum <= point) as u64
    }
}

fn weights_from_column<'a>(columns: impl Iterator<Item = Result<&'a ArrayRef>>) -> Result<Vec<f64>> {
    let mut weights = Vec::new();
    for column in columns {
        weights.extend(cast(column?, &DataType::Float64)?.as_primitive::<Float64Type>().values());
    }
    Ok(weights)
}

/// Gives each row the weight 1 / (rows with the same label), so that every class has the same total.
fn balancing_weights<'a>(columns: impl Iterator<Item = Result<&'a ArrayRef>>) -> Result<Vec<f64>> {
    let mut class_of_value: HashMap<Box<[u8]>, usize> = HashMap::new();
    let mut class_of_row = Vec::new();
    let mut class_sizes = Vec::new();
    for column in columns {
        let column = column?;
        // Arrow's row format turns a label of any type into bytes that can be hashed.
        let converter = RowConverter::new(vec![SortField::new(column.data_type().clone())])?;
        for value in &converter.convert_columns(std::slice::from_ref(column))? {
            let class = match class_of_value.get(value.data()) {
                Some(&class) => class,
                None => {
                    let class = class_sizes.len();
                    class_of_value.insert(value.data().into(), class);
                    class_sizes.push(0u64);
                    class
                }
            };
            class_sizes[class] += 1;
            class_of_row.push(class);
        }
    }
    Ok(class_of_row.into_iter().map(|class| 1.0 / class_sizes[class] as f64).collect())
}
