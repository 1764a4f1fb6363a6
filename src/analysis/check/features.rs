//! Each feature by itself, and against the label and the row's number.

use std::collections::HashSet;

use arrow::array::RecordBatch;

use super::{Finding, FloatRows, Severity, listed};
use crate::error::Result;
use crate::features::ElementOrigin;
use crate::sql::Plan;

/// Of a wider label, such as an image, only the first elements are compared.
const LABEL_ELEMENTS_COMPARED: usize = 16;
/// The share of variance that a line may leave unexplained: rounding does, and real noise does not.
const UNEXPLAINED: f64 = 1e-6;

/// Two series over the rows that have both, summed as distances from their first values.
#[derive(Clone, Copy, Default)]
struct Pair {
    rows: f64,
    first: [f64; 2],
    sums: [f64; 2],
    squares: [f64; 2],
    products: f64,
    differs: bool,
}

impl Pair {
    fn add(&mut self, x: f64, y: f64) {
        if x.is_nan() || y.is_nan() {
            return;
        }
        if self.rows == 0.0 {
            self.first = [x, y];
        }
        self.differs |= x as f32 != y as f32;
        let (x, y) = (x - self.first[0], y - self.first[1]);
        self.rows += 1.0;
        self.sums = [self.sums[0] + x, self.sums[1] + y];
        self.squares = [self.squares[0] + x * x, self.squares[1] + y * y];
        self.products += x * y;
    }

    /// Any two points lie on a line, so it takes three.
    fn is_linear(&self) -> bool {
        let variance = |at: usize| self.squares[at] - self.sums[at] * self.sums[at] / self.rows;
        let covariance = self.products - self.sums[0] * self.sums[1] / self.rows;
        self.rows >= 3.0
            && covariance * covariance > (1.0 - UNEXPLAINED) * variance(0) * variance(1)
            && covariance != 0.0
    }
}

/// One input column. Each of its elements has a pair with the row's number, then with each target.
struct FeatureColumn {
    at: usize,
    /// Such a column may not be meant for the model, so nothing but a leak is reported of it.
    is_passed_on: bool,
    pairs: Vec<Vec<Pair>>,
}

impl FeatureColumn {
    /// An id that is only passed along is no feature, whatever it has in common with the label.
    fn is_passed_on_row_number(&self) -> bool {
        let is_row_number =
            |pairs: &Vec<Pair>| pairs[0].is_linear() && pairs[1..].iter().all(|label| label.differs);
        self.is_passed_on && self.pairs.first().is_some_and(is_row_number)
    }
}

pub(super) struct FeatureStatistics {
    inputs: Vec<FeatureColumn>,
    labels: Vec<usize>,
    /// The label column behind each target.
    targets: Vec<usize>,
    rows: u64,
}

impl FeatureStatistics {
    pub fn new(plan: &Plan) -> Self {
        let input = |is_passed_on| move |at| FeatureColumn { at, is_passed_on, pairs: Vec::new() };
        let passed_on = plan.passed_on().into_iter().map(input(true));
        let inputs = plan.inputs().into_iter().map(input(false)).chain(passed_on).collect();
        Self { inputs, labels: plan.labels(), targets: Vec::new(), rows: 0 }
    }

    pub fn passed_on_row_numbers(&self) -> Vec<usize> {
        self.inputs.iter().filter(|input| input.is_passed_on_row_number()).map(|input| input.at).collect()
    }

    /// Returns the batch's inputs, without those that are only passed on.
    pub fn add(&mut self, batch: &RecordBatch) -> Result<Vec<FloatRows>> {
        let mut labels = Vec::new();
        for at in &self.labels {
            labels.extend(FloatRows::of(batch.column(*at))?.map(|numbers| (*at, numbers)));
        }
        if self.rows == 0 {
            self.targets = labels
                .iter()
                .flat_map(|(at, label)| vec![*at; label.width.min(LABEL_ELEMENTS_COMPARED)])
                .collect();
        }
        let mut inputs = Vec::new();
        for input in &mut self.inputs {
            let Some(numbers) = FloatRows::of(batch.column(input.at))? else {
                continue;
            };
            if input.pairs.len() < numbers.width {
                input.pairs.resize(numbers.width, vec![Pair::default(); 1 + self.targets.len()]);
            }
            for row in 0..batch.num_rows() {
                let targets = labels
                    .iter()
                    .flat_map(|(_, label)| label.row(row).iter().take(LABEL_ELEMENTS_COMPARED).copied());
                let others: Vec<f64> = [(self.rows + row as u64) as f64].into_iter().chain(targets).collect();
                for (value, pairs) in numbers.row(row).iter().zip(&mut input.pairs) {
                    pairs.iter_mut().zip(&others).for_each(|(pair, other)| pair.add(*value, *other));
                }
            }
            inputs.extend((!input.is_passed_on).then_some(numbers));
        }
        self.rows += batch.num_rows() as u64;
        Ok(inputs)
    }

    pub fn findings(&self, plan: &Plan) -> Vec<Finding> {
        let name = |at: usize| plan.schema.field(at).name();
        let forecast: Vec<HashSet<String>> =
            self.targets.iter().map(|at| plan.forecast_columns(*at)).collect();
        let mut findings = Vec::new();
        for input in self.inputs.iter().filter(|input| !input.is_passed_on_row_number()) {
            let (mut constant, mut mostly_missing) = (Vec::new(), Vec::new());
            let mut reported = HashSet::new();
            for (element, pairs) in
                ElementOrigin::spread(plan.elements(input.at), input.pairs.len()).iter().zip(&input.pairs)
            {
                let column = element.column.clone().unwrap_or_else(|| element.name.clone());
                // A trend makes the past a line to the future, and that is no leak.
                let gives_away =
                    |target: &usize| pairs[target + 1].is_linear() && !forecast[*target].contains(&column);
                let found = if let Some(target) = (0..self.targets.len()).find(gives_away) {
                    let (kind, verb) = if pairs[target + 1].differs {
                        ("linear_in_label", "is a linear function of")
                    } else {
                        ("copies_label", "copies")
                    };
                    Some((Severity::Leak, kind, format!("{verb} {}", name(self.targets[target]))))
                } else if input.is_passed_on {
                    continue;
                } else if pairs[0].is_linear() || column == "_line" {
                    Some((
                        Severity::Warning,
                        "row_number",
                        "is a row number: it moves by the same step on every row".to_owned(),
                    ))
                } else {
                    None
                };
                if let Some((severity, kind, what)) = found.filter(|_| reported.insert(column.clone())) {
                    let problem = format!("{} in {} {what}", element.name, name(input.at));
                    findings.push(Finding {
                        severity,
                        kind,
                        problem,
                        fix: plan.how_to_leave_out(&column, name(input.at)),
                        columns: vec![column],
                    });
                } else if 2.0 * pairs[0].rows < self.rows as f64 {
                    mostly_missing.push(element.name.clone());
                } else if pairs[0].squares[0] == 0.0 && self.rows > 1 {
                    constant.push(element.name.clone());
                }
            }
            for (kind, what, columns) in [
                ("mostly_missing", "missing in over half of the rows", mostly_missing),
                ("constant", "the same on every row", constant),
            ] {
                if let Some(first) = columns.first() {
                    let (problem, fix) = (
                        format!("{what}, in {}: {}", name(input.at), listed(&columns)),
                        plan.how_to_leave_out(first, name(input.at)),
                    );
                    findings.push(Finding { severity: Severity::Warning, kind, columns, problem, fix });
                }
            }
        }
        findings
    }
}
