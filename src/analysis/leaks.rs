//! Finds the leaks that a plan shows without being run.
//!
//! A *leak* is a table column that gives a model its answer: it goes into both a label and one of the
//! model's inputs, or an input takes it from a later row. A *forecast* is a label that takes a column from
//! a later row, as `lead(close)` does. Its inputs may use the same column up to the present row.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use arrow::datatypes::DataType;
use colfeed_common::{as_sql, is_named_like_id};
use colfeed_tensor::list_item;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{Expr, LogicalPlan, WindowFrame};

use super::lineage::{
    Dependency, OrderedWindow, all_dependencies, dependencies, runs_backwards, visit_computation,
};
use crate::error::Result;
use crate::roles::{Role, is_checked_as_label};
use crate::sql::{Plan, carry_up};

/// A column that reaches a model's input when it should not.
pub(crate) struct Leak {
    pub column: String,
    /// The name of the output that the column leaks into.
    pub input: String,
    /// The label that also depends on the column. `None` if the leak is that the column is taken from a
    /// later row.
    pub label: Option<String>,
    /// Whether it is an `ASOF JOIN` that takes the column from a later row.
    pub is_joined: bool,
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

/// How far a forecast looks ahead, with a plan that shows which rows of the result it reaches.
pub(crate) struct Horizon {
    /// The query with more columns after its own: each row's number in the forecast's window, and then the
    /// window's partition keys.
    pub plan: Plan,
    /// The table column that is forecast.
    pub column: String,
    /// The rows that the label is taken from, as offsets from the number of the label's own row.
    pub rows: RangeInclusive<i64>,
}

impl Plan {
    /// The positions of the outputs that the leak checks take for labels.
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

    /// The positions of the numeric and boolean outputs that have no role and are not internal.
    fn plain_numbers(&self) -> impl Iterator<Item = usize> {
        let fields = self.logical.schema().fields();
        (0..fields.len()).filter(|at| {
            let (name, data_type) = (fields[*at].name(), fields[*at].data_type());
            let has_role = Role::of(name).is_some();
            (data_type.is_numeric() || *data_type == DataType::Boolean) && !has_role && !name.starts_with('#')
        })
    }

    /// Whether the output `at` is only renamed or cast on its way to the result.
    fn is_passed_on(&self, at: usize) -> bool {
        let mut is_computed = false;
        visit_computation(&self.logical, [at], &mut |expr, _| {
            is_computed |= !matches!(expr, Expr::Alias(_) | Expr::Cast(_));
        });
        !is_computed
    }

    /// The dependencies that the label `at` takes from later rows, cut down to those rows. There are none
    /// unless the label is a forecast.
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

    /// The leaks into the outputs `inputs`, one for each pair of a column and an output. Those that share a
    /// column with a label come first.
    pub fn leaks(&self, inputs: &[usize]) -> Vec<Leak> {
        let name = |at: usize| self.logical.schema().field(at).name().clone();
        let mut targets: HashMap<_, Vec<(usize, Dependency)>> = HashMap::new();
        for label in self.labels() {
            // Only the later rows of a forecast count, because what it takes from the past is known anyway.
            let mut hidden = self.forecast_dependencies(label);
            if hidden.is_empty() {
                hidden = dependencies(&self.logical, label);
            }
            for dependency in hidden {
                targets.entry(dependency.table_column()).or_default().push((label, dependency));
            }
        }
        let mut leaks = Vec::new();
        for &input in inputs {
            for dependency in all_dependencies(&self.logical, input).into_iter().filter(|own| !own.is_known) {
                let label = targets
                    .get(&dependency.table_column())
                    .and_then(|targets| targets.iter().find(|(_, target)| target.meets(&dependency)));
                if label.is_some() || dependency.looks_ahead() {
                    leaks.push(Leak {
                        column: dependency.name().to_owned(),
                        input: name(input),
                        label: label.map(|(label, _)| name(*label)),
                        is_joined: dependency.is_joined_from_later,
                    });
                }
            }
        }
        leaks.sort_by_key(|leak| leak.label.is_none());
        let mut seen = HashSet::new();
        leaks.retain(|leak| seen.insert((leak.column.clone(), leak.input.clone())));
        leaks
    }

    /// Advice for the user on how to keep `column` out of the output `input`.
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

    /// One warning for each pair of a label and an input that share a column.
    pub(super) fn leak_warnings(&self) -> Vec<String> {
        if self.labels().is_empty() {
            return Vec::new();
        }
        let mut seen = HashSet::new();
        let mut warnings = Vec::new();
        for leak in self.leaks(&self.inputs()) {
            if leak.label.is_some() && seen.insert((leak.label.clone(), leak.input.clone())) {
                let advice = self.how_to_leave_out(&leak.column, &leak.input);
                warnings.push(format!("the label leaks: {}. {advice}", leak.problem()));
            }
        }
        warnings
    }

    /// The horizon of the forecast that looks furthest ahead. `None` if no label is a forecast, or if its
    /// window's row numbers cannot be carried up to the result, as through a join or an aggregate.
    pub fn horizon(&self) -> Result<Option<Horizon>> {
        use LogicalPlan::*;
        let furthest = self
            .labels()
            .into_iter()
            .flat_map(|at| self.forecast_dependencies(at))
            .filter(|dependency| !dependency.is_joined_from_later)
            .max_by_key(|dependency| *dependency.rows.end());
        let Some(Dependency {
            window: Some(OrderedWindow { function: window, node }),
            rows,
            scan,
            column,
            ..
        }) = furthest
        else {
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
            number.params.partition_by = window.params.partition_by.clone();
            number.params.order_by = window.params.order_by.clone();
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
        let rows = if runs_backwards(window) { -*rows.end()..=-*rows.start() } else { rows };
        Ok((!names.is_empty()).then(|| Horizon {
            plan: self.with_logical(logical),
            column: scan.table.names()[column].clone(),
            rows,
        }))
    }
}
