//! What a plan alone shows about leaks.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use arrow::datatypes::DataType;
use colfeed_common::{as_sql, is_named_like_id};
use colfeed_tensor::list_item;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{Expr, LogicalPlan, WindowFrame};

use super::lineage::{Dependency, all_feeds, dependencies, visit_computation};
use crate::error::Result;
use crate::roles::{Role, is_checked_as_label};
use crate::sql::{Plan, carry_up};

/// A column that reaches a model's input when it should not.
pub(crate) struct Leak {
    pub column: String,
    /// The output that has it.
    pub input: String,
    /// The label that it also feeds. `None` if it is taken from a later row.
    pub label: Option<String>,
}

impl Leak {
    pub fn problem(&self) -> String {
        let (column, input) = (as_sql(&self.column), &self.input);
        match &self.label {
            Some(label) => format!("{column} feeds both {label} and {input}"),
            None => format!("{input} looks ahead: it takes {column} from a later row"),
        }
    }
}

/// The query with each row's place in the window that its label looks ahead in.
pub(crate) struct Horizon {
    /// After the query's own columns, it has the row's number and then its partition.
    pub plan: Plan,
    pub column: String,
    /// The rows that the label is taken from, counted from its own.
    pub rows: RangeInclusive<i64>,
}

impl Plan {
    /// The positions of the outputs that are targets.
    pub fn labels(&self) -> Vec<usize> {
        let fields = self.logical.schema().fields();
        (0..fields.len()).filter(|at| is_checked_as_label(fields[*at].name())).collect()
    }

    /// The positions of the outputs that are tensors and not labels.
    pub fn tensors(&self) -> Vec<usize> {
        let fields = self.logical.schema().fields();
        let is_input = |name: &str, tensor: bool| {
            !Role::Label.is_role_of(name) && (tensor || Role::Features.is_role_of(name))
        };
        (0..fields.len())
            .filter(|at| is_input(fields[*at].name(), list_item(fields[*at].data_type()).is_some()))
            .collect()
    }

    /// The positions of the outputs that are made to go into a model: tensors and computed numbers.
    pub fn inputs(&self) -> Vec<usize> {
        let computed = self.plain_numbers().filter(|at| !self.is_passed_on(*at));
        let mut inputs: Vec<usize> = self.tensors().into_iter().chain(computed).collect();
        inputs.retain(|at| !is_checked_as_label(self.logical.schema().field(*at).name()));
        inputs.sort_unstable();
        inputs
    }

    /// The positions of the plain numeric columns that come unchanged from a table, apart from ids. A
    /// model may get them, or they may be there only to be looked at.
    pub fn passed_on(&self) -> Vec<usize> {
        let is_id = |at: usize| {
            is_named_like_id(self.logical.schema().field(at).name())
                || dependencies(&self.logical, at)
                    .iter()
                    .any(|dependency| is_named_like_id(dependency.name()))
        };
        self.plain_numbers().filter(|at| self.is_passed_on(*at) && !is_id(*at)).collect()
    }

    fn plain_numbers(&self) -> impl Iterator<Item = usize> {
        let fields = self.logical.schema().fields();
        (0..fields.len()).filter(|at| {
            let (name, data_type) = (fields[*at].name(), fields[*at].data_type());
            let has_role = Role::of(name).is_some();
            (data_type.is_numeric() || *data_type == DataType::Boolean) && !has_role && !name.starts_with('#')
        })
    }

    fn is_passed_on(&self, at: usize) -> bool {
        let mut is_computed = false;
        visit_computation(&self.logical, [at], &mut |expr, _| {
            is_computed |= !matches!(expr, Expr::Alias(_) | Expr::Cast(_));
        });
        !is_computed
    }

    /// What the label `at` takes from later rows. That makes it a forecast.
    fn forecast_dependencies(&self, at: usize) -> Vec<Dependency<'_>> {
        let ahead = dependencies(&self.logical, at).into_iter().filter(Dependency::looks_ahead);
        ahead
            .map(|dependency| Dependency {
                rows: 1.max(*dependency.rows.start())..=*dependency.rows.end(),
                ..dependency
            })
            .collect()
    }

    /// The columns that the label `at` forecasts.
    pub fn forecast_columns(&self, at: usize) -> HashSet<String> {
        self.forecast_dependencies(at).iter().map(|dependency| dependency.name().to_owned()).collect()
    }

    /// Each column once for each of the outputs `inputs`, and those that feed a label first.
    pub fn leaks(&self, inputs: &[usize]) -> Vec<Leak> {
        let name = |at: usize| self.logical.schema().field(at).name().clone();
        let mut targets: HashMap<_, Vec<(usize, Dependency)>> = HashMap::new();
        for label in self.labels() {
            // What a forecast takes from the past is known anyway.
            let forecast = Some(self.forecast_dependencies(label)).filter(|ahead| !ahead.is_empty());
            for dependency in forecast.unwrap_or_else(|| dependencies(&self.logical, label)) {
                targets.entry(dependency.table_column()).or_default().push((label, dependency));
            }
        }
        let mut leaks = Vec::new();
        for &input in inputs {
            for dependency in all_feeds(&self.logical, input) {
                let label = targets
                    .get(&dependency.table_column())
                    .and_then(|targets| targets.iter().find(|(_, target)| target.meets(&dependency)));
                if label.is_some() || dependency.looks_ahead() {
                    leaks.push(Leak {
                        column: dependency.name().to_owned(),
                        input: name(input),
                        label: label.map(|(label, _)| name(*label)),
                    });
                }
            }
        }
        leaks.sort_by_key(|leak| leak.label.is_none());
        let mut seen = HashSet::new();
        leaks.retain(|leak| seen.insert((leak.column.clone(), leak.input.clone())));
        leaks
    }

    /// How to keep `column` out of `input`.
    pub fn how_to_leave_out(&self, column: &str, input: &str) -> String {
        let field = self.logical.schema().fields().iter().find(|field| field.name() == input);
        if field.is_some_and(|field| list_item(field.data_type()).is_none()) {
            return format!("Leave {input} out of the query");
        }
        match self.column_sets.iter().find(|set| set.members.iter().any(|member| **member == *column)) {
            Some(set) => format!("Leave it out: {}", set.excluding(column)),
            None => format!("Leave it out of {input}"),
        }
    }

    /// One for each label and input that share a column.
    pub(super) fn leak_warnings(&self) -> Vec<String> {
        if self.labels().is_empty() {
            return Vec::new();
        }
        let mut seen = HashSet::new();
        let shared = self
            .leaks(&self.inputs())
            .into_iter()
            .filter(|leak| leak.label.is_some() && seen.insert((leak.label.clone(), leak.input.clone())));
        shared
            .map(|leak| {
                format!(
                    "the label leaks: {}. {}",
                    leak.problem(),
                    self.how_to_leave_out(&leak.column, &leak.input)
                )
            })
            .collect()
    }

    /// `None` unless a label is a forecast, in a window whose rows can be followed to the result.
    pub fn horizon(&self) -> Result<Option<Horizon>> {
        use LogicalPlan::*;
        let furthest = self
            .labels()
            .into_iter()
            .flat_map(|at| self.forecast_dependencies(at))
            .max_by_key(|dependency| *dependency.rows.end());
        let Some(Dependency { window: Some((window, node)), rows, scan, column, .. }) = furthest else {
            return Ok(None);
        };
        let passes = |node: &LogicalPlan| {
            matches!(node, Projection(_) | SubqueryAlias(_) | Window(_) | Filter(_) | Sort(_) | Limit(_))
        };
        let (logical, names) = carry_up(&self.logical, &passes, &mut |candidate| {
            if !std::ptr::eq(candidate, node) {
                return Vec::new();
            }
            let mut number =
                WindowFunction::new(datafusion::functions_window::row_number::row_number_udwf(), Vec::new());
            (number.params.partition_by, number.params.order_by) =
                (window.params.partition_by.clone(), window.params.order_by.clone());
            number.params.window_frame = WindowFrame::new(None);
            let keys = window.params.partition_by.iter().cloned();
            [Expr::from(number)]
                .into_iter()
                .chain(keys)
                .enumerate()
                .map(|(at, key)| key.alias(format!("#horizon{at}")))
                .collect()
        })?;
        let own =
            self.logical.schema().columns().into_iter().take(self.schema.fields().len()).map(Expr::Column);
        let columns = own.chain(names.iter().map(datafusion::logical_expr::ident));
        let logical =
            datafusion::logical_expr::LogicalPlanBuilder::from(logical).project(columns)?.build()?;
        // In a descending window, later rows have lower numbers.
        let rows = if super::lineage::runs_backwards(window) { -*rows.end()..=-*rows.start() } else { rows };
        Ok((!names.is_empty()).then(|| Horizon {
            plan: self.with_logical(logical),
            column: scan.table.names()[column].clone(),
            rows,
        }))
    }
}
