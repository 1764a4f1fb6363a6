//! `Query::check`: looks for leaks and bad features, both in the plan and in one pass over the rows.
//!
//! The plan's leaks come from `leaks.rs`. Each file here accumulates something over the batches of the
//! pass, and turns it into [`Finding`]s at the end.

mod balance;
mod features;
mod splits;

use std::fmt;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::Float64Type;
use colfeed_tensor::{Flattened, RaggedType, flatten};
use futures::TryStreamExt;
use serde::Serialize;

use crate::error::Result;
use crate::exec::RunContext;
use crate::features::floats_of;
use crate::roles::{Role, Roles};
use crate::sql::Plan;
use balance::Balance;
use features::FeatureStatistics;
use splits::{Forecasts, Repeats};

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Severity {
    /// The model can see its answer, so its scores will be too good.
    Leak,
    /// Often a mistake, and sometimes meant.
    Warning,
    /// Nothing is wrong.
    Note,
}

/// One thing that [`crate::Query::check`] found.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// A fixed name for what was found, such as `label_in_features`.
    pub kind: &'static str,
    /// The source columns that it is about.
    pub columns: Vec<String>,
    /// What was found.
    pub problem: String,
    /// What to do about it. It is empty for a note.
    pub fix: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let severity = match self.severity {
            Severity::Leak => "leak",
            Severity::Warning => "warning",
            Severity::Note => "note",
        };
        write!(f, "{severity}: {}", self.problem)?;
        if self.fix.is_empty() { Ok(()) } else { write!(f, "\n  {}", self.fix) }
    }
}

/// Runs `plan` and returns what is wrong with its result, worst first. The plan must have no bundles: see
/// [`Plan::elements`].
pub(crate) async fn findings(plan: &Plan, run: &RunContext) -> Result<Vec<Finding>> {
    let RowFindings { findings: mut from_rows, row_numbers } = from_rows(plan, run).await?;
    let mut inputs = plan.inputs();
    inputs.extend(plan.passed_on().into_iter().filter(|at| !row_numbers.contains(at)));
    let mut findings = from_plan(plan, &inputs);
    // A leak that both the plan and the rows show is reported once.
    let is_known = |finding: &Finding| findings.iter().any(|known| known.columns == finding.columns);
    from_rows.retain(|finding| finding.severity != Severity::Leak || !is_known(finding));
    findings.extend(from_rows);
    if plan.labels().is_empty() {
        findings.push(no_label());
    }
    findings.sort_by_key(|finding| finding.severity);
    Ok(findings)
}

fn no_label() -> Finding {
    Finding {
        severity: Severity::Note,
        kind: "no_label",
        columns: Vec::new(),
        problem:
            "there is no column named label, label_* or labels, so there was no label to check for leaks"
                .to_owned(),
        fix: String::new(),
    }
}

fn from_plan(plan: &Plan, inputs: &[usize]) -> Vec<Finding> {
    let finding = |leak: super::leaks::Leak| {
        let (kind, fix) = match leak.label {
            Some(_) => ("label_in_features", plan.how_to_leave_out(&leak.column, &leak.input)),
            None => {
                let past = match leak.is_joined {
                    true => "Match the latest earlier row, with >= or >",
                    false => "Use lag(), history(), or a frame that ends at CURRENT ROW",
                };
                (
                    "looks_ahead",
                    format!("{past}. If it is known when predicting, as a calendar is, wrap it in known()"),
                )
            }
        };
        Finding { severity: Severity::Leak, kind, problem: leak.problem(), columns: vec![leak.column], fix }
    };
    plan.leaks(inputs).into_iter().map(finding).collect()
}

/// What the pass over the rows has found.
struct RowFindings {
    findings: Vec<Finding>,
    /// The positions of the outputs that are only passed on, and have turned out to number the rows.
    row_numbers: Vec<usize>,
}

async fn from_rows(plan: &Plan, run: &RunContext) -> Result<RowFindings> {
    let split = Roles::of(plan.schema.fields()).find(Role::Split);
    let horizon = if split.is_some() { plan.horizon()? } else { None };
    let mut features = FeatureStatistics::new(plan);
    let mut balances: Vec<Balance> = plan.labels().into_iter().map(|at| Balance::new(plan, at)).collect();
    let mut repeats = Repeats::default();
    let mut forecasts = Forecasts::default();

    let mut batches = horizon.as_ref().map_or(plan, |horizon| &horizon.plan).execute(run).await?;
    while let Some(batch) = batches.try_next().await? {
        let inputs = features.add(&batch)?;
        for balance in &mut balances {
            balance.add(&batch)?;
        }
        if let Some(split) = split {
            let splits = arrow::compute::cast(batch.column(split), &arrow::datatypes::DataType::Utf8)?;
            repeats.add(&inputs, splits.as_string());
            let horizon_columns = &batch.columns()[plan.schema.fields().len()..];
            forecasts.add(horizon_columns, splits.as_string())?;
        }
    }
    let mut findings = features.findings(plan);
    findings.extend(repeats.finding(plan));
    findings.extend(horizon.and_then(|horizon| forecasts.finding(&horizon)));
    findings.extend(balances.into_iter().filter_map(Balance::finding));
    Ok(RowFindings { findings, row_numbers: features.passed_on_row_numbers() })
}

/// A column's elements, row after row, with NaN for null.
struct FloatRows {
    values: Vec<f64>,
    width: usize,
}

impl FloatRows {
    /// Returns `None` for a column that does not hold numbers or booleans, and for lists of unequal
    /// lengths.
    fn of(column: &ArrayRef) -> Result<Option<Self>> {
        // The lists of one batch may have one length by chance.
        if RaggedType::of(column.data_type()).is_some() {
            return Ok(None);
        }
        let Flattened::Even(elements, width) = flatten(column, 1)? else {
            return Ok(None);
        };
        if !(elements.data_type().is_numeric() || elements.as_boolean_opt().is_some()) {
            return Ok(None);
        }
        let doubles = arrow::compute::cast(&floats_of(&elements)?.0, &arrow::datatypes::DataType::Float64)?;
        Ok(Some(Self { values: doubles.as_primitive::<Float64Type>().values().to_vec(), width }))
    }

    fn row(&self, row: usize) -> &[f64] {
        &self.values[row * self.width..][..self.width]
    }
}

/// Joins names for a message, and cuts a long list short, as in "a, b, c and 12 more".
fn listed(names: &[String]) -> String {
    const SHOWN: usize = 8;
    if names.len() > SHOWN {
        format!("{} and {} more", names[..SHOWN].join(", "), names.len() - SHOWN)
    } else {
        names.join(", ")
    }
}
