//! Checks for data that crosses from one split into another: repeated rows, and forecasts that reach
//! across.

use std::collections::{BTreeSet, HashMap};

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::datatypes::{ToByteSlice, UInt64Type};
use arrow::row::{RowConverter, SortField};
use colfeed_common::counted;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{Finding, FloatRows, Severity};
use crate::analysis::leaks::Horizon;
use crate::error::Result;
use crate::roles::TRAIN_SPLIT;
use crate::sql::Plan;

/// Counts the rows whose features also occur in another split.
#[derive(Default)]
pub(super) struct Repeats {
    /// For the hash of each row's features, the position in `names` of the first split that had it.
    first_split: HashMap<u64, usize>,
    /// The splits, in the order in which they were met.
    names: Vec<String>,
    /// How many rows repeat one that was first met in another split.
    rows: u64,
    /// The positions in `names` of the splits that share rows.
    between: BTreeSet<usize>,
}

impl Repeats {
    pub fn add(&mut self, inputs: &[FloatRows], splits: &StringArray) {
        if inputs.is_empty() {
            return;
        }
        for (row, name) in splits.iter().enumerate() {
            let Some(name) = name else {
                continue;
            };
            let split = match self.names.iter().position(|known| known == name) {
                Some(known) => known,
                None => {
                    self.names.push(name.to_owned());
                    self.names.len() - 1
                }
            };
            let hash =
                inputs.iter().fold(0, |hash, input| xxh3_64_with_seed(input.row(row).to_byte_slice(), hash));
            let first = *self.first_split.entry(hash).or_insert(split);
            // Rows that are all NaN, such as the start of a history, are alike by accident.
            if first != split && inputs.iter().any(|input| input.row(row).iter().any(|value| !value.is_nan()))
            {
                self.rows += 1;
                self.between.extend([first, split]);
            }
        }
    }

    pub fn finding(self, plan: &Plan) -> Option<Finding> {
        let between: Vec<String> =
            self.between.iter().map(|split| format!("'{}'", self.names[*split])).collect();
        let sources: BTreeSet<String> = plan
            .inputs()
            .into_iter()
            .flat_map(|at| plan.elements(at))
            .filter_map(|element| element.column)
            .collect();
        let columns: Vec<String> = sources.into_iter().collect();
        (self.rows > 0).then(|| Finding {
            severity: Severity::Warning,
            kind: "row_in_two_splits",
            problem: format!(
                "the same features ({}) are in the splits {}, in {}",
                super::listed(&columns),
                between.join(" and "),
                counted(self.rows, "row")
            ),
            columns,
            fix: "Drop duplicates with DISTINCT, or give split() a key that they share".to_owned(),
        })
    }
}

/// Where a row stands in the window of a forecast. Positions sort by partition, and then by number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct WindowPosition {
    /// A hash of the partition keys.
    partition: u64,
    number: i64,
}

/// Finds the training rows whose label comes from a row of another split.
#[derive(Default)]
pub(super) struct Forecasts {
    train: Vec<WindowPosition>,
    others: BTreeSet<WindowPosition>,
}

impl Forecasts {
    /// `horizon_columns` are the columns that a [`Horizon`] adds. There are none if no label is a forecast.
    pub fn add(&mut self, horizon_columns: &[ArrayRef], splits: &StringArray) -> Result<()> {
        let [numbers, keys @ ..] = horizon_columns else {
            return Ok(());
        };
        let converter =
            RowConverter::new(keys.iter().map(|key| SortField::new(key.data_type().clone())).collect())?;
        let partitions = converter.convert_columns(keys)?;
        for (row, (number, split)) in
            numbers.as_primitive::<UInt64Type>().values().iter().zip(splits).enumerate()
        {
            let partition = if keys.is_empty() { 0 } else { xxh3_64(partitions.row(row).data()) };
            let position = WindowPosition { partition, number: *number as i64 };
            match split {
                Some(TRAIN_SPLIT) => self.train.push(position),
                Some(_) => {
                    self.others.insert(position);
                }
                None => {}
            }
        }
        Ok(())
    }

    pub fn finding(self, horizon: &Horizon) -> Option<Finding> {
        let crosses = |row: &&WindowPosition| {
            let first = WindowPosition { number: row.number + horizon.rows.start(), ..**row };
            let last = WindowPosition { number: row.number + horizon.rows.end(), ..**row };
            self.others.range(first..=last).next().is_some()
        };
        let rows = self.train.iter().filter(crosses).count() as u64;
        (rows > 0).then(|| Finding {
            severity: Severity::Warning,
            kind: "label_from_another_split",
            columns: vec![horizon.column.clone()],
            problem: format!(
                "in {}, the label takes {} from a validation or test row",
                counted(rows, "training row"),
                horizon.column
            ),
            fix: "Split by time, and leave a gap: give those rows a NULL split".to_owned(),
        })
    }
}
