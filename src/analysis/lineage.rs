//! Traces a plan's columns back to the table columns that feed them.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use colfeed_tensor::ScanProjection;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, ScalarValue};
use datafusion::datasource::DefaultTableSource;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Distinct, Expr, LogicalPlan, Operator, WindowFrameBound, WindowFrameUnits};

use crate::features::{HistoryWindow, Ngrams, kernel_of};
use crate::roles::TRAIN_SPLIT;
use crate::source::{ScanOutput, ScanTable};

/// Stands for "any number of rows", and is small enough to add to.
const FAR: i64 = 1 << 40;

#[derive(Clone)]
pub(super) struct Dependency<'p> {
    pub scan: &'p ScanTable,
    pub column: usize,
    /// Whether the value is the cell itself, and not something computed from it.
    pub direct: bool,
    /// Whether the scan puts the cell straight into a tensor.
    pub is_fused: bool,
    /// Whether it reaches the value through a scalar subquery, and so from other rows than the value's own.
    pub is_in_subquery: bool,
    /// Which rows it is taken from: 0 is the row's own, and 1 the next in a window's order.
    pub rows: RangeInclusive<i64>,
    /// The last ordered window that it went through, and the node that evaluates it.
    pub window: Option<(&'p WindowFunction, &'p LogicalPlan)>,
}

impl<'p> Dependency<'p> {
    pub fn name(&self) -> &str {
        &self.scan.table.names()[self.column]
    }

    /// The same for two scans of one table.
    pub fn table_column(&self) -> (&'p str, &'p str) {
        (self.scan.table.origin().name(0), &self.scan.table.names()[self.column])
    }

    /// Whether the two can be the same cell.
    pub fn meets(&self, other: &Dependency) -> bool {
        self.table_column() == other.table_column()
            && self.rows.start() <= other.rows.end()
            && other.rows.start() <= self.rows.end()
    }

    pub fn looks_ahead(&self) -> bool {
        self.window.is_some() && *self.rows.end() > 0
    }
}

/// Where a column's values are made.
pub(super) enum Definition<'p> {
    Cells(&'p ScanTable, &'p ScanProjection),
    /// By an expression that the node evaluates on its inputs.
    Computed(&'p Expr, &'p LogicalPlan),
}

/// Our own table, if `node` scans one.
pub(super) fn scan_at(node: &LogicalPlan) -> Option<&ScanTable> {
    match node {
        LogicalPlan::TableScan(scan) => {
            scan.source.downcast_ref::<DefaultTableSource>()?.table_provider.downcast_ref()
        }
        _ => None,
    }
}

/// Of the plan's output column `at`. A union has several, and `VALUES` and the like have none.
pub(super) fn definitions(plan: &LogicalPlan, at: usize) -> Vec<Definition<'_>> {
    let computed = |expr| vec![Definition::Computed(expr, plan)];
    match plan {
        LogicalPlan::TableScan(scan) => {
            let cells = scan_at(plan).and_then(|table| {
                match &table.outputs[scan.projection.as_ref().map_or(at, |kept| kept[at])] {
                    ScanOutput::Cells(wanted) => Some(Definition::Cells(table, wanted)),
                    _ => None,
                }
            });
            cells.into_iter().collect()
        }
        LogicalPlan::Projection(projection) => computed(&projection.expr[at]),
        LogicalPlan::Distinct(Distinct::On(on)) => computed(&on.select_expr[at]),
        LogicalPlan::Window(window) => match at.checked_sub(window.input.schema().fields().len()) {
            Some(own) => computed(&window.window_expr[own]),
            None => definitions(&window.input, at),
        },
        LogicalPlan::Aggregate(aggregate) => {
            let exprs = aggregate.group_expr.iter().chain(&aggregate.aggr_expr);
            let plain = exprs.clone().count() == plan.schema().fields().len();
            exprs.skip(at).take(usize::from(plain)).flat_map(computed).collect()
        }
        LogicalPlan::Join(_) => definition_of(&plan.schema().qualified_field(at).into(), plan),
        LogicalPlan::Unnest(unnest) => definitions(&unnest.input, unnest.dependency_indices[at]),
        LogicalPlan::Subquery(subquery) => definitions(&subquery.subquery, at),
        _ => (plan.inputs().into_iter())
            .filter(|input| input.schema().fields().len() == plan.schema().fields().len())
            .flat_map(|input| definitions(input, at))
            .collect(),
    }
}

/// Of a column of `node`'s inputs.
pub(super) fn definition_of<'p>(column: &Column, node: &'p LogicalPlan) -> Vec<Definition<'p>> {
    let found = node
        .inputs()
        .into_iter()
        .find_map(|input| Some((input, input.schema().maybe_index_of_column(column)?)));
    found.map_or_else(Vec::new, |(input, at)| definitions(input, at))
}

/// Calls `visit` once for each expression, and each part of one, that goes into the plan's `outputs`.
/// It also gets the node that evaluates the expression.
pub(super) fn visit_computation<'p>(
    plan: &'p LogicalPlan,
    outputs: impl IntoIterator<Item = usize>,
    visit: &mut dyn FnMut(&'p Expr, &'p LogicalPlan),
) {
    let mut waiting: Vec<_> = outputs.into_iter().flat_map(|at| definitions(plan, at)).collect();
    let mut seen = HashSet::new();
    while let Some(definition) = waiting.pop() {
        let Definition::Computed(expr, node) = definition else {
            continue;
        };
        if !seen.insert(std::ptr::from_ref(expr)) {
            continue;
        }
        let _ = expr.apply(|part| {
            match part {
                Expr::Column(column) => waiting.extend(definition_of(column, node)),
                Expr::ScalarSubquery(subquery) => waiting.extend(definitions(&subquery.subquery, 0)),
                _ => visit(part, node),
            }
            Ok(TreeNodeRecursion::Continue)
        });
    }
}

fn feeds_from(definition: Definition<'_>) -> Vec<Dependency<'_>> {
    match definition {
        Definition::Cells(scan, wanted) => {
            let is_fused = !matches!(wanted, ScanProjection::Column(_));
            let dependency = |&column| Dependency {
                scan,
                column,
                direct: true,
                is_fused,
                is_in_subquery: false,
                rows: 0..=0,
                window: None,
            };
            wanted.columns().iter().map(dependency).collect()
        }
        Definition::Computed(expr, node) => {
            let mut dependencies = all_feeds_of(expr, node);
            let bare = if let Expr::Alias(alias) = expr { &alias.expr } else { expr };
            // With no order, a frame is a group, and has no later rows.
            if let Expr::WindowFunction(window) = bare
                && (!window.params.order_by.is_empty() || window.fun.name() == "lead")
            {
                dependencies.iter_mut().for_each(|dependency| dependency.window = Some((window, node)));
            }
            dependencies
        }
    }
}

/// The feeds of the plan's output column `at`.
pub(super) fn all_feeds(plan: &LogicalPlan, at: usize) -> Vec<Dependency<'_>> {
    definitions(plan, at).into_iter().flat_map(feeds_from).collect()
}

/// The feeds of an expression that `node` evaluates on its inputs.
pub(super) fn all_feeds_of<'p>(expr: &'p Expr, node: &'p LogicalPlan) -> Vec<Dependency<'p>> {
    let mut found = Vec::new();
    match expr {
        Expr::Alias(alias) => return all_feeds_of(&alias.expr, node),
        Expr::Column(column) => {
            return definition_of(column, node).into_iter().flat_map(feeds_from).collect();
        }
        // These clean text up, and leave it the same kind of text.
        Expr::ScalarFunction(call) if matches!(call.name(), "nullif" | "coalesce" | "nvl" | "btrim") => {
            return call.args.iter().flat_map(|arg| all_feeds_of(arg, node)).collect();
        }
        // Features and label are different items of an n-gram, though both come from one cell.
        _ if kernel_of::<Ngrams>(expr).is_some() => {}
        // A rank is made of its order.
        Expr::WindowFunction(window) if window.params.args.is_empty() || window.fun.name() == "ntile" => {
            found.extend(window.params.order_by.iter().flat_map(|key| all_feeds_of(&key.expr, node)));
        }
        // Otherwise the partition and order only choose rows.
        Expr::WindowFunction(window) => {
            let (first, last) = rows_seen(window).into_inner();
            let shift = |dependency: Dependency<'p>| Dependency {
                rows: dependency.rows.start() + first..=dependency.rows.end() + last,
                ..dependency
            };
            found
                .extend(window.params.args.iter().take(1).flat_map(|arg| all_feeds_of(arg, node)).map(shift));
        }
        _ => {
            // Each column is traced once, or a chain of views that each say `a + a` would double the work.
            let mut traced = HashSet::new();
            let _ = expr.apply(|part| {
                match part {
                    Expr::Column(column) if !traced.insert(column) => {}
                    Expr::Column(_) | Expr::WindowFunction(_) => found.extend(all_feeds_of(part, node)),
                    Expr::ScalarSubquery(subquery) => {
                        let inside = all_feeds(&subquery.subquery, 0).into_iter();
                        found.extend(
                            inside.map(|dependency| Dependency { is_in_subquery: true, ..dependency }),
                        );
                    }
                    _ if kernel_of::<Ngrams>(part).is_some() => {}
                    _ => return Ok(TreeNodeRecursion::Continue),
                }
                Ok(TreeNodeRecursion::Jump)
            });
        }
    }
    found.iter_mut().for_each(|dependency| dependency.direct = false);
    found
}

/// [`all_feeds`] without those in subqueries. These are the columns of the value's own rows, which name
/// it, and which new rows must have.
pub(super) fn dependencies(plan: &LogicalPlan, at: usize) -> Vec<Dependency<'_>> {
    all_feeds(plan, at).into_iter().filter(|dependency| !dependency.is_in_subquery).collect()
}

/// The same for [`all_feeds_of`].
pub(super) fn dependencies_of<'p>(expr: &'p Expr, node: &'p LogicalPlan) -> Vec<Dependency<'p>> {
    all_feeds_of(expr, node).into_iter().filter(|dependency| !dependency.is_in_subquery).collect()
}

/// Whether the window is a statistic of a whole group's training rows. Like a fitted function, that is
/// known before any row is scored, and takes nothing from another split.
fn is_training_statistic(window: &WindowFunction) -> bool {
    let is_train = |side: &Expr| {
        let side = if let Expr::Cast(cast) = side { &cast.expr } else { side };
        matches!(side, Expr::Literal(value, _) if value.try_as_str() == Some(Some(TRAIN_SPLIT)))
    };
    let selects_train = |condition: &Expr| match condition {
        Expr::BinaryExpr(test) if test.op == Operator::Eq => is_train(&test.left) || is_train(&test.right),
        Expr::InList(test) => !test.negated && test.list.iter().all(is_train),
        _ => false,
    };
    let mut conditions = window.params.filter.iter().flat_map(|filter| split_conjunction(filter));
    window.params.order_by.is_empty() && conditions.any(selects_train)
}

/// Whether the window goes from the future to the past. A file that starts with its newest row is
/// put right by `_line DESC`, so that does not count.
pub(super) fn runs_backwards(window: &WindowFunction) -> bool {
    window.params.order_by.first().is_some_and(|key| {
        key.asc == matches!(key.expr, Expr::Negative(_))
            && key.expr.try_as_col().is_none_or(|column| column.name != "_line")
    })
}

fn rows_seen(window: &WindowFunction) -> RangeInclusive<i64> {
    let count = |value: &ScalarValue| match value.cast_to(&arrow::datatypes::DataType::Int64) {
        Ok(ScalarValue::Int64(Some(rows))) => Some(rows.clamp(-FAR, FAR)),
        _ => None,
    };
    let offset = match window.params.args.get(1) {
        Some(Expr::Literal(value, _)) => count(value).unwrap_or(1),
        _ => 1,
    };
    let frame = &window.params.window_frame;
    // A frame that is not counted in rows can reach any distance, but still only on its own side.
    let distance = |value: &ScalarValue, otherwise: i64| match count(value) {
        Some(rows) if rows == 0 || frame.units == WindowFrameUnits::Rows => rows,
        _ if value.is_null() => FAR,
        _ => otherwise,
    };
    let bound = |bound: &WindowFrameBound, back: i64, ahead: i64| match bound {
        WindowFrameBound::Preceding(value) => -distance(value, back),
        WindowFrameBound::CurrentRow => 0,
        WindowFrameBound::Following(value) => distance(value, ahead),
    };
    let (first, last) = match window.fun.name() {
        _ if let Some(history) = HistoryWindow::of(window) => (1 - history.rows as i64, 0),
        _ if is_training_statistic(window) => (0, 0),
        "lead" => (offset, offset),
        "lag" => (-offset, -offset),
        _ => (bound(&frame.start_bound, FAR, 1), bound(&frame.end_bound, 1, FAR)),
    };
    if runs_backwards(window) { -last..=-first } else { first..=last }
}
