//! How a label's rows are shared among its classes.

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
/// How many times the rarest class the commonest may be.
const FAIR_RATIO: u64 = 5;

pub(super) struct Balance {
    at: usize,
    label: String,
    elements: Vec<ElementOrigin>,
    /// `None` once the label has shown that it is not classes.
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
        let (Some(counts), column) = (&mut self.counts, batch.column(self.at)) else {
            return Ok(());
        };
        let mut count = |class: String| *counts.entry(class).or_insert(0) += 1;
        let mut is_classes = true;
        match FloatRows::of(column)? {
            Some(numbers) if numbers.width == 1 => {
                let names = self.elements[0].ids.as_ref().map(|ids| &ids.values);
                for value in numbers.values.iter().filter(|value| !value.is_nan()) {
                    is_classes &= value.fract() == 0.0;
                    count(
                        names
                            .and_then(|names| names.get(*value as usize).cloned())
                            .unwrap_or_else(|| value.to_string()),
                    );
                }
            }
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
            None => cast(column, &DataType::Utf8)?
                .as_string::<i32>()
                .iter()
                .flatten()
                .map(str::to_owned)
                .for_each(count),
        }
        self.counts = self.counts.take().filter(|counts| is_classes && counts.len() <= MAX_CLASSES);
        Ok(())
    }

    pub fn finding(self) -> Option<Finding> {
        let mut counts: Vec<(String, u64)> = self.counts?.into_iter().collect();
        counts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let (total, most, least) =
            (counts.iter().map(|(_, count)| count).sum::<u64>(), counts.first()?.1, counts.last()?.1);
        let shares: Vec<String> = counts
            .iter()
            .map(|(class, count)| format!("{class} {:.1}%", 100.0 * *count as f64 / total as f64))
            .collect();
        let (severity, verdict, fix) = match counts.len() {
            1 => (Severity::Warning, "has one class", "Check the label, and any WHERE"),
            _ if most > FAIR_RATIO * least => (
                Severity::Warning,
                "is unbalanced",
                "Train with --sample balanced, and judge by more than accuracy",
            ),
            _ => (Severity::Note, "is fairly balanced", ""),
        };
        let columns: Vec<String> = self.elements[0].column.iter().cloned().collect();
        let source = columns
            .iter()
            .filter(|column| **column != self.label)
            .map(|column| format!(" ({column})"))
            .collect::<String>();
        let problem = format!("{}{source} {verdict}: {}", self.label, listed(&shares));
        Some(Finding { severity, kind: "label_balance", columns, problem, fix: fix.to_owned() })
    }
}
