//! Drawing rows with replacement.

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
    /// The position of the column that decides the draws.
    pub(super) fn column(self, schema: &Schema) -> Result<usize> {
        let (role, needs) = match self {
            Self::Weighted => (Role::Weight, "weighted sampling needs a plain numeric column named weight"),
            Self::Balanced => (Role::Label, "balanced sampling needs a column named label"),
        };
        Roles::of(schema.fields())
            .find(role)
            .filter(|at| self == Self::Balanced || schema.field(*at).data_type().is_numeric())
            .ok_or_else(|| Error::setting(needs))
    }
}

/// For each row, the weight of it and all before it.
pub(super) struct Weights(Vec<f64>);

impl Weights {
    pub fn new(sample: Sample, table: &CachedTable) -> Result<Self> {
        let columns = table
            .batches()
            .map(|batch| batch.and_then(|batch| Ok(batch.column(sample.column(batch.schema_ref())?))));
        let mut weights = match sample {
            Sample::Weighted => given(columns)?,
            Sample::Balanced => balancing(columns)?,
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
            true => Ok(Self(weights)),
            false => Err(Error::data("there is no row to draw: the result is empty, or every weight is 0")),
        }
    }

    /// The row that a uniform 64-bit number stands for.
    pub fn draw(&self, uniform: u64) -> u64 {
        let total = self.0[self.0.len() - 1];
        // Kept below the total, so that a last row of no weight is never reached.
        let point = ((uniform >> 11) as f64 / (1u64 << 53) as f64 * total).min(total.next_down());
        self.0.partition_point(|through_row| *through_row <= point) as u64
    }
}

fn given<'a>(columns: impl Iterator<Item = Result<&'a ArrayRef>>) -> Result<Vec<f64>> {
    let mut weights = Vec::new();
    for column in columns {
        weights.extend(cast(column?, &DataType::Float64)?.as_primitive::<Float64Type>().values());
    }
    Ok(weights)
}

fn balancing<'a>(columns: impl Iterator<Item = Result<&'a ArrayRef>>) -> Result<Vec<f64>> {
    let mut class_of_value: HashMap<Box<[u8]>, usize> = HashMap::new();
    let (mut classes, mut sizes) = (Vec::new(), Vec::new());
    for column in columns {
        let column = column?;
        let converter = RowConverter::new(vec![SortField::new(column.data_type().clone())])?;
        for value in &converter.convert_columns(std::slice::from_ref(column))? {
            let class = class_of_value.get(value.data()).copied().unwrap_or_else(|| {
                class_of_value.insert(value.data().into(), sizes.len());
                sizes.push(0u64);
                sizes.len() - 1
            });
            sizes[class] += 1;
            classes.push(class);
        }
    }
    Ok(classes.into_iter().map(|class| 1.0 / sizes[class] as f64).collect())
}
