//! Checks each element of the features: whether it is constant, mostly missing, a row number, or a linear
//! function of a label.
//!
//! A *target* is one element of a label. Each feature element is compared with each target, and with the
//! number of the row.

use std::collections::HashSet;

use arrow::array::RecordBatch;

use super::{Finding, FloatRows, Severity, listed};
use crate::error::Result;
use crate::features::ElementOrigin;
use crate::sql::Plan;

/// Of a wider label, such as an image, only the first elements are compared.
const LABEL_ELEMENTS_COMPARED: usize = 16;
/// The share of the variance that a line may leave unexplained for two series to count as linear. Rounding
/// stays below this, and real noise does not.
const UNEXPLAINED: f64 = 1e-6;

/// Running sums for the correlation of two series, over the rows that have both. Index 0 is the feature
/// element, and index 1 is what it is compared with. Values are summed as distances from the series' first
/// values, which keeps the sums precise.
#[derive(Clone, Copy, Default)]
struct PairSums {
    rows: f64,
    first: [f64; 2],
    sums: [f64; 2],
    squares: [f64; 2],
    products: f64,
    /// Whether the two values have differed in any row, at float32 precision.
    differs: bool,
}

impl PairSums {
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

    /// Whether one series is a linear function of the other. Any two points lie on a line, so it takes
    /// three.
    fn is_linear(&self) -> bool {
        let variance = |at: usize| self.squares[at] - self.sums[at] * self.sums[at] / self.rows;
        let covariance = self.products - self.sums[0] * self.sums[1] / self.rows;
        self.rows >= 3.0
            && covariance * covariance > (1.0 - UNEXPLAINED) * variance(0) * variance(1)
            && covariance != 0.0
    }
}

/// The comparisons of one feature element.
#[derive(Clone)]
struct ElementSums {
    /// The row's number is never missing, so this also has the count and the spread of the element itself.
    with_row_number: PairSums,
    with_targets: Vec<PairSums>,
}

/// One output column that a model may get as input.
struct FeatureColumn {
    at: usize,
    /// Whether the column comes unchanged from a table. Such a column may not be meant for the model, so
    /// only leaks are reported for it.
    is_passed_on: bool,
    elements: Vec<ElementSums>,
}

impl FeatureColumn {
    /// Whether the column is only passed on and numbers the rows. That makes it an id and no feature, even if
    /// it is linear in a label, as long as it is not a copy of one.
    fn is_passed_on_row_number(&self) -> bool {
        let is_row_number = |sums: &ElementSums| {
            sums.with_row_number.is_linear() && sums.with_targets.iter().all(|target| target.differs)
        };
        self.is_passed_on && self.elements.first().is_some_and(is_row_number)
    }
}

/// The comparisons of all the features, over the batches so far.
pub(super) struct FeatureStatistics {
    inputs: Vec<FeatureColumn>,
    /// The positions of the label columns.
    labels: Vec<usize>,
    /// For each target, the position of its label column.
    targets: Vec<usize>,
    rows: u64,
}

impl FeatureStatistics {
    pub fn new(plan: &Plan) -> Self {
        let input = |is_passed_on| move |at| FeatureColumn { at, is_passed_on, elements: Vec::new() };
        let passed_on = plan.passed_on().into_iter().map(input(true));
        let inputs = plan.inputs().into_iter().map(input(false)).chain(passed_on).collect();
        Self { inputs, labels: plan.labels(), targets: Vec::new(), rows: 0 }
    }

    pub fn passed_on_row_numbers(&self) -> Vec<usize> {
        self.inputs.iter().filter(|input| input.is_passed_on_row_number()).map(|input| input.at).collect()
    }

    /// Adds a batch. Returns the values of its inputs, without those that are only passed on.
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
            if input.elements.len() < numbers.width {
                let empty = ElementSums {
                    with_row_number: PairSums::default(),
                    with_targets: vec![PairSums::default(); self.targets.len()],
                };
                input.elements.resize(numbers.width, empty);
            }
            for row in 0..batch.num_rows() {
                let row_number = (self.rows + row as u64) as f64;
                let targets: Vec<f64> = labels
                    .iter()
                    .flat_map(|(_, label)| label.row(row).iter().take(LABEL_ELEMENTS_COMPARED).copied())
                    .collect();
                for (value, sums) in numbers.row(row).iter().zip(&mut input.elements) {
                    sums.with_row_number.add(*value, row_number);
                    for (pair, target) in sums.with_targets.iter_mut().zip(&targets) {
                        pair.add(*value, *target);
                    }
                }
            }
            if !input.is_passed_on {
                inputs.push(numbers);
            }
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
            let origins = ElementOrigin::spread(plan.elements(input.at), input.elements.len());
            for (element, ElementSums { with_row_number, with_targets }) in
                origins.iter().zip(&input.elements)
            {
                let column = element.column.clone().unwrap_or_else(|| element.name.clone());
                // In a series with a trend, past values are linear in the forecast ones, and that is no
                // leak.
                let gives_away = |target: &usize| {
                    with_targets[*target].is_linear() && !forecast[*target].contains(&column)
                };
                let found = if let Some(target) = (0..self.targets.len()).find(gives_away) {
                    let (kind, verb) = if with_targets[target].differs {
                        ("linear_in_label", "is a linear function of")
                    } else {
                        ("copies_label", "copies")
                    };
                    Some((Severity::Leak, kind, format!("{verb} {}", name(self.targets[target]))))
                } else if input.is_passed_on {
                    continue;
                } else if with_row_number.is_linear() || column == "_line" {
                    Some((
                        Severity::Warning,
                        "row_number",
                        "is a row number: it moves by the same step on every row".to_owned(),
                    ))
                } else {
                    None
                };
                if let Some((severity, kind, what)) = found
                    && reported.insert(column.clone())
                {
                    let problem = format!("{} in {} {what}", element.name, name(input.at));
                    findings.push(Finding {
                        severity,
                        kind,
                        problem,
                        fix: plan.how_to_leave_out(&column, name(input.at)),
                        columns: vec![column],
                    });
                } else if 2.0 * with_row_number.rows < self.rows as f64 {
                    mostly_missing.push(element.name.clone());
                } else if with_row_number.squares[0] == 0.0 && self.rows > 1 && !element.marks_unseen() {
                    constant.push(element.name.clone());
                }
            }
            for (kind, what, columns) in [
                ("mostly_missing", "missing in over half of the rows", mostly_missing),
                ("constant", "the same on every row", constant),
            ] {
                if let Some(first) = columns.first() {
                    let problem = format!("{what}, in {}: {}", name(input.at), listed(&columns));
                    let fix = plan.how_to_leave_out(first, name(input.at));
                    findings.push(Finding { severity: Severity::Warning, kind, columns, problem, fix });
                }
            }
        }
        findings
    }
}
