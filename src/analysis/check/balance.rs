//! Checks how evenly a label's rows are shared among its classes.

use std::collections::BTreeMap;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use super::{Finding, FloatRows, Severity, listed};
use crate::error::Result;
use crate::features::ElementOrigin;
use crate::sql::Plan;

/// With more values than this, a label is taken for a quantity.
const MAX_CLASSES: usize = 100;
/// A label is unbalanced if its commonest class has more than this many times the rows of its rarest.
const FAIR_RATIO: u64 = 5;

/// Counts the classes of one label column.
pub(super) struct Balance {
    at: usize,
    label: String,
    elements: Vec<ElementOrigin>,
    /// The number of rows in each class. `None` once the label has shown that it does not hold classes.
    counts: Option<BTreeMap<String, u64>>,
}

impl Balance {
    pub fn new(plan: &Plan, at: usize) -> Self {
        Self {
            at,
            label: plan.schema.field(at).name().clone(),
            elements: plan.elements(at),
            counts: Some(BTreeMap::new()),
        }
    }

    pub fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let Some(counts) = &mut self.counts else {
            return Ok(());
        };
        let column = batch.column(self.at);
        let mut count = |class: String| *counts.entry(class).or_insert(0) += 1;
        let mut is_classes = true;
        match FloatRows::of(column)? {
            // A single number is a class id, which is named by its vocabulary if it has one.
            Some(numbers) if numbers.width == 1 => {
                let names = self.elements[0].ids.as_ref().map(|ids| ids.values());
                for value in numbers.values.iter().filter(|value| !value.is_nan()) {
                    is_classes &= value.fract() == 0.0;
                    count(
                        names
                            .as_ref()
                            .and_then(|names| names.get(*value as usize).cloned())
                            .unwrap_or_else(|| value.to_string()),
                    );
                }
            }
            // A wider label holds classes if it is one-hot or multi-hot, and then each element is a class.
            Some(numbers) => {
                for (value, element) in numbers
                    .values
                    .iter()
                    .zip(self.elements.iter().cycle())
                    .filter(|(value, _)| **value != 0.0 && !value.is_nan())
                {
                    is_classes &= *value == 1.0;
                    count(element.name.clone());
                }
            }
            None if column.data_type().is_nested() => is_classes = false,
            None => {
                for class in cast(column, &DataType::Utf8)?.as_string::<i32>().iter().flatten() {
                    count(class.to_owned());
                }
            }
        }
        if !is_classes || counts.len() > MAX_CLASSES {
            self.counts = None;
        }
        Ok(())
    }

    pub fn finding(self) -> Option<Finding> {
        let mut counts: Vec<(String, u64)> = self.counts?.into_iter().collect();
        counts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let total: u64 = counts.iter().map(|(_, count)| count).sum();
        let (_, commonest) = *counts.first()?;
        let (_, rarest) = *counts.last()?;
        let shares: Vec<String> = counts
            .iter()
            .map(|(class, count)| format!("{class} {:.1}%", 100.0 * *count as f64 / total as f64))
            .collect();
        let (severity, verdict, fix) = match counts.len() {
            1 => (Severity::Warning, "has one class", "Check the label, and any WHERE"),
            _ if commonest > FAIR_RATIO * rarest => (
                Severity::Warning,
                "is unbalanced",
                "Train with --sample balanced, and judge by more than accuracy",
            ),
            _ => (Severity::Note, "is fairly balanced", ""),
        };
        let columns: Vec<String> = self.elements[0].column.iter().cloned().collect();
        let source = match columns.first() {
            Some(column) if *column != self.label => format!(" ({column})"),
            _ => String::new(),
        };
        let problem = format!("{}{source} {verdict}: {}", self.label, listed(&shares));
        Some(Finding { severity, kind: "label_balance", columns, problem, fix: fix.to_owned() })
    }
}
