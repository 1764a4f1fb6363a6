//! Traces a plan's columns back to the table columns that they are computed from.
//!
//! A **dependency** ([`Dependency`]) of a value is a table column that goes into it, together with the rows
//! that it is taken from, counted from the value's own row. In
//!
//! ```sql
//! SELECT lead(close) OVER (ORDER BY day) - open AS label FROM prices WHERE volume > 0
//! ```
//!
//! `label` has two dependencies: `close` at rows `1..=1`, and `open` at rows `0..=0`. `day` and `volume`
//! are not dependencies, because they only order and choose rows.
//!
//! Tracing alternates between two steps. [`definitions`] follows a column down through the nodes that only
//! pass it on, to the scan or the expression that makes it. [`all_dependencies_of`] then takes such an
//! expression apart into the columns that it reads.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use colfeed_tensor::ScanProjection;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Distinct, Expr, LogicalPlan, Operator, WindowFrameBound, WindowFrameUnits};

use crate::features::{Image, Known, Negatives, Ngrams, RowWindow, TargetEncode, kernel_of};
use crate::roles::TRAIN_SPLIT;
use crate::source::{ScanOutput, ScanTable};
use crate::sql::{AsOfCondition, scan_at};

/// A row offset that stands for "any number of rows". It is small enough that sums of it do not overflow.
const FAR: i64 = 1 << 40;

/// A table column that goes into a value, and how it gets there.
#[derive(Clone)]
pub(super) struct Dependency<'p> {
    pub scan: &'p ScanTable,
    /// The column's position in the scan's table.
    pub column: usize,
    /// Whether the value is the cell itself, and not something computed from it.
    pub is_direct: bool,
    /// Whether the scan puts the cell straight into a tensor.
    pub is_fused: bool,
    /// Whether the column reaches the value through a scalar subquery, and so from other rows than the
    /// value's own.
    pub is_in_subquery: bool,
    /// Whether it goes through `known()`, `negatives()` or `image()`, which give a model no answer. Pixels say
    /// nothing of the path that a label may be taken from.
    pub is_known: bool,
    /// Whether it comes from the right side of an `ASOF JOIN` that takes a later row.
    pub is_joined_from_later: bool,
    /// The rows that the column is taken from: 0 is the value's own row, 1 the next in time, and -1 the one
    /// before. A window's order counts as time, unless it [`runs_backwards`].
    pub rows: RangeInclusive<i64>,
    /// The last ordered window that the column went through on its way to the value.
    pub window: Option<OrderedWindow<'p>>,
}

/// A call of a window function whose rows have an order, and the node that evaluates it.
#[derive(Clone, Copy)]
pub(super) struct OrderedWindow<'p> {
    pub function: &'p WindowFunction,
    pub node: &'p LogicalPlan,
}

impl<'p> Dependency<'p> {
    pub fn name(&self) -> &str {
        &self.scan.table.names()[self.column]
    }

    /// The name of the table or its first file, and the name of the column. Two scans of one table give the
    /// same pair.
    pub fn table_column(&self) -> (&'p str, &'p str) {
        (self.scan.table.origin().name(0), &self.scan.table.names()[self.column])
    }

    /// Whether the two dependencies can be the same cell: they have one column, and their rows overlap.
    pub fn meets(&self, other: &Dependency) -> bool {
        self.table_column() == other.table_column()
            && self.rows.start() <= other.rows.end()
            && other.rows.start() <= self.rows.end()
    }

    /// Whether the column can be taken from a later row.
    pub fn looks_ahead(&self) -> bool {
        (self.window.is_some() || self.is_joined_from_later) && *self.rows.end() > 0
    }
}

/// Where a column's values are made.
pub(super) enum Definition<'p> {
    /// By a scan, which reads them from its table.
    Cells(&'p ScanTable, &'p ScanProjection),
    /// By an expression that the node evaluates on its inputs.
    Computed(&'p Expr, &'p LogicalPlan),
}

/// The definitions of the plan's output column `at`. A column of a union has several. One of `VALUES` has
/// none, and nor do virtual columns such as `_line`.
pub(super) fn definitions(plan: &LogicalPlan, at: usize) -> Vec<Definition<'_>> {
    trace(plan, at).into_iter().map(|traced| traced.definition).collect()
}

/// A definition, and how the rows of the column that was traced stand to its own.
struct Traced<'p> {
    definition: Definition<'p>,
    /// For each `ASOF JOIN` on the way whose right side it is on, the rows that the join can take.
    joins: Vec<RangeInclusive<i64>>,
}

fn trace(plan: &LogicalPlan, at: usize) -> Vec<Traced<'_>> {
    let found = |definition| vec![Traced { definition, joins: Vec::new() }];
    let computed = |expr| found(Definition::Computed(expr, plan));
    match plan {
        LogicalPlan::TableScan(scan) => {
            let Some(table) = scan_at(plan) else {
                return Vec::new();
            };
            let output = scan.projection.as_ref().map_or(at, |kept| kept[at]);
            match &table.outputs[output] {
                ScanOutput::Cells(projection) => found(Definition::Cells(table, projection)),
                _ => Vec::new(),
            }
        }
        LogicalPlan::Projection(projection) => computed(&projection.expr[at]),
        LogicalPlan::Distinct(Distinct::On(on)) => computed(&on.select_expr[at]),
        LogicalPlan::Window(window) => match at.checked_sub(window.input.schema().fields().len()) {
            Some(own) => computed(&window.window_expr[own]),
            None => trace(&window.input, at),
        },
        LogicalPlan::Aggregate(aggregate) => {
            let mut exprs = aggregate.group_expr.iter().chain(&aggregate.aggr_expr);
            // With grouping sets, the outputs do not line up with the expressions.
            if exprs.clone().count() != plan.schema().fields().len() {
                return Vec::new();
            }
            exprs.nth(at).map_or_else(Vec::new, computed)
        }
        LogicalPlan::Join(join) => {
            let column = plan.schema().qualified_field(at).into();
            let mut found = trace_input(&column, plan);
            if let Ok(Some(condition)) = AsOfCondition::of(join)
                && join.right.schema().has_column(&column)
            {
                let nearest = i64::from(!condition.matching.takes_equal);
                let rows = match condition.matching.looks_ahead {
                    true => nearest..=FAR,
                    false if condition.is_moved_ahead() => -FAR..=FAR,
                    false => -FAR..=-nearest,
                };
                found.iter_mut().for_each(|traced| traced.joins.push(rows.clone()));
            }
            found
        }
        LogicalPlan::Unnest(unnest) => trace(&unnest.input, unnest.dependency_indices[at]),
        LogicalPlan::Subquery(subquery) => trace(&subquery.subquery, at),
        // Any other node, such as a filter or a union, is taken to pass on the columns of each input that
        // has as many as it does.
        _ => (plan.inputs().into_iter())
            .filter(|input| input.schema().fields().len() == plan.schema().fields().len())
            .flat_map(|input| trace(input, at))
            .collect(),
    }
}

/// The definitions of `column`, which is a column of one of `node`'s inputs.
pub(super) fn definition_of<'p>(column: &Column, node: &'p LogicalPlan) -> Vec<Definition<'p>> {
    trace_input(column, node).into_iter().map(|traced| traced.definition).collect()
}

fn trace_input<'p>(column: &Column, node: &'p LogicalPlan) -> Vec<Traced<'p>> {
    let found = node
        .inputs()
        .into_iter()
        .find_map(|input| Some((input, input.schema().maybe_index_of_column(column)?)));
    found.map_or_else(Vec::new, |(input, at)| trace(input, at))
}

/// Calls `visit` once for each expression, and each part of one, that goes into the plan's `outputs`.
/// `visit` also gets the node that evaluates the expression. Column references and scalar subqueries are
/// followed, and not visited themselves.
pub(super) fn visit_computation<'p>(
    plan: &'p LogicalPlan,
    outputs: impl IntoIterator<Item = usize>,
    visit: &mut dyn FnMut(&'p Expr, &'p LogicalPlan),
) {
    visit_definitions(outputs.into_iter().flat_map(|at| definitions(plan, at)).collect(), visit);
}

/// Like [`visit_computation`], for an expression that `node` evaluates.
pub(super) fn visit_computation_of<'p>(
    expr: &'p Expr,
    node: &'p LogicalPlan,
    visit: &mut dyn FnMut(&'p Expr, &'p LogicalPlan),
) {
    visit_definitions(vec![Definition::Computed(expr, node)], visit);
}

fn visit_definitions<'p>(mut waiting: Vec<Definition<'p>>, visit: &mut dyn FnMut(&'p Expr, &'p LogicalPlan)) {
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

fn dependencies_from(Traced { definition, joins }: Traced<'_>) -> Vec<Dependency<'_>> {
    let mut found = dependencies_of_definition(definition);
    for (first, last) in joins.into_iter().map(RangeInclusive::into_inner) {
        for dependency in &mut found {
            dependency.rows = dependency.rows.start() + first..=dependency.rows.end() + last;
            dependency.is_joined_from_later |= last > 0;
        }
    }
    found
}

fn dependencies_of_definition(definition: Definition<'_>) -> Vec<Dependency<'_>> {
    match definition {
        Definition::Cells(scan, projection) => {
            let is_fused = projection.packed_type().is_some();
            let dependency = |&column| Dependency {
                scan,
                column,
                is_direct: true,
                is_fused,
                is_in_subquery: false,
                is_known: false,
                is_joined_from_later: false,
                rows: 0..=0,
                window: None,
            };
            projection.columns().iter().map(dependency).collect()
        }
        Definition::Computed(expr, node) => {
            let mut dependencies = all_dependencies_of(expr, node);
            let bare = if let Expr::Alias(alias) = expr { &alias.expr } else { expr };
            // A window with no order is a group, and has no later rows. `lead` and `future` look ahead even
            // so.
            if let Expr::WindowFunction(window) = bare
                && (!window.params.order_by.is_empty()
                    || window.fun.name() == "lead"
                    || RowWindow::of(window).is_some_and(|own| own.span.last > 0))
            {
                for dependency in &mut dependencies {
                    dependency.window = Some(OrderedWindow { function: window, node });
                }
            }
            dependencies
        }
    }
}

/// The dependencies of the plan's output column `at`, including those in scalar subqueries.
pub(super) fn all_dependencies(plan: &LogicalPlan, at: usize) -> Vec<Dependency<'_>> {
    trace(plan, at).into_iter().flat_map(dependencies_from).collect()
}

/// The dependencies of an expression that `node` evaluates on its inputs, including those in scalar
/// subqueries.
pub(super) fn all_dependencies_of<'p>(expr: &'p Expr, node: &'p LogicalPlan) -> Vec<Dependency<'p>> {
    let mut found = Vec::new();
    match expr {
        Expr::Alias(alias) => return all_dependencies_of(&alias.expr, node),
        Expr::Column(column) => {
            return trace_input(column, node).into_iter().flat_map(dependencies_from).collect();
        }
        // These functions only clean text up, so the result still counts as the cell itself.
        Expr::ScalarFunction(call) if matches!(call.name(), "nullif" | "coalesce" | "nvl" | "btrim") => {
            return call.args.iter().flat_map(|arg| all_dependencies_of(arg, node)).collect();
        }
        // Tracing stops at `ngrams()`. Features and label are different items of an n-gram, so it is no
        // leak that both come from one cell.
        _ if kernel_of::<Ngrams>(expr).is_some() => {}
        // Its other arguments only say which fold the row is in.
        Expr::ScalarFunction(call) if kernel_of::<TargetEncode>(expr).is_some() => {
            found.extend(all_dependencies_of(&call.args[0], node));
        }
        Expr::ScalarFunction(call) if is_known(expr) => {
            let inside = all_dependencies_of(&call.args[0], node).into_iter();
            found.extend(inside.map(|dependency| Dependency { is_known: true, ..dependency }));
        }
        // A ranking function has no input, and its value comes from the `ORDER BY` keys.
        Expr::WindowFunction(window) if window.params.args.is_empty() || window.fun.name() == "ntile" => {
            found.extend(window.params.order_by.iter().flat_map(|key| all_dependencies_of(&key.expr, node)));
        }
        // In any other window function, the partition and the order only choose rows.
        Expr::WindowFunction(window) => {
            let (first, last) = rows_seen(window).into_inner();
            let shift = |dependency: Dependency<'p>| Dependency {
                rows: dependency.rows.start() + first..=dependency.rows.end() + last,
                ..dependency
            };
            found.extend(
                window.params.args.iter().take(1).flat_map(|arg| all_dependencies_of(arg, node)).map(shift),
            );
        }
        _ => {
            // Each column is traced once, or a chain of views that each say `a + a` would double the work.
            let mut traced = HashSet::new();
            let _ = expr.apply(|part| {
                match part {
                    Expr::Column(column) if !traced.insert(column) => {}
                    Expr::Column(_) | Expr::WindowFunction(_) => {
                        found.extend(all_dependencies_of(part, node))
                    }
                    Expr::ScalarSubquery(subquery) => {
                        let inside = all_dependencies(&subquery.subquery, 0).into_iter();
                        found.extend(
                            inside.map(|dependency| Dependency { is_in_subquery: true, ..dependency }),
                        );
                    }
                    _ if kernel_of::<Ngrams>(part).is_some() => {}
                    _ if is_known(part) || kernel_of::<TargetEncode>(part).is_some() => {
                        found.extend(all_dependencies_of(part, node))
                    }
                    _ => return Ok(TreeNodeRecursion::Continue),
                }
                Ok(TreeNodeRecursion::Jump)
            });
        }
    }
    for dependency in &mut found {
        dependency.is_direct = false;
    }
    found
}

/// The scan's name and the table's column, if `expr` is that column unchanged.
pub(crate) fn unchanged_column<'p>(expr: &Expr, node: &'p LogicalPlan) -> Option<(&'p str, usize)> {
    let column = match expr {
        Expr::Alias(alias) => return unchanged_column(&alias.expr, node),
        other => other.try_as_col()?,
    };
    match definition_of(column, node)[..] {
        [Definition::Cells(scan, ScanProjection::Column(at))] => Some((&scan.name, *at)),
        [Definition::Computed(expr, node)] => unchanged_column(expr, node),
        _ => None,
    }
}

fn is_known(expr: &Expr) -> bool {
    kernel_of::<Known>(expr).is_some()
        || kernel_of::<Negatives>(expr).is_some()
        || kernel_of::<Image>(expr).is_some()
}

/// [`all_dependencies`] without those in scalar subqueries. What is left are the columns of the value's own
/// rows: the value is named after them, and new rows must have them.
pub(super) fn dependencies(plan: &LogicalPlan, at: usize) -> Vec<Dependency<'_>> {
    all_dependencies(plan, at).into_iter().filter(|dependency| !dependency.is_in_subquery).collect()
}

/// [`all_dependencies_of`] without those in scalar subqueries.
pub(super) fn dependencies_of<'p>(expr: &'p Expr, node: &'p LogicalPlan) -> Vec<Dependency<'p>> {
    all_dependencies_of(expr, node).into_iter().filter(|dependency| !dependency.is_in_subquery).collect()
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

/// Whether the window goes from the future to the past, which is assumed if its first key descends. `_line
/// DESC` does not count, because it is how a file that starts with its newest row is put in order.
pub(super) fn runs_backwards(window: &WindowFunction) -> bool {
    window.params.order_by.first().is_some_and(|key| {
        key.asc == matches!(key.expr, Expr::Negative(_))
            && key.expr.try_as_col().is_none_or(|column| column.name != "_line")
    })
}

/// The rows that a window function reads, as offsets like those of [`Dependency::rows`].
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
    // `back` and `ahead` are the distances to assume if the bound does not give one in rows.
    let bound = |bound: &WindowFrameBound, back: i64, ahead: i64| match bound {
        WindowFrameBound::Preceding(value) => -distance(value, back),
        WindowFrameBound::CurrentRow => 0,
        WindowFrameBound::Following(value) => distance(value, ahead),
    };
    let (first, last) = match window.fun.name() {
        _ if let Some(own) = RowWindow::of(window) => own.span.offsets().into_inner(),
        _ if is_training_statistic(window) => (0, 0),
        "lead" => (offset, offset),
        "lag" => (-offset, -offset),
        _ => (bound(&frame.start_bound, FAR, 1), bound(&frame.end_bound, 1, FAR)),
    };
    if runs_backwards(window) { -last..=-first } else { first..=last }
}
