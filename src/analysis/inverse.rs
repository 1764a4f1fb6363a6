//! Finds the steps that take an output back to its own units, by following it down through the plan.
//!
//! The walk ends at a table column, or at an expression that makes a new quantity, such as `price / area`. If
//! such an expression has a scaling inside it, stopping there would give values that only look right, so the
//! output cannot be undone.

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Float64Type, Schema};
use colfeed_common::shorten;
use colfeed_tensor::TensorType;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::execution::SessionState;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator};

use super::lineage::{
    Definition, all_dependencies_of, definition_of, definitions, unchanged_column, visit_computation_of,
};
use super::traps::describes_its_partition;
use crate::error::Result;
use crate::exec::{RunContext, batch_of, evaluate};
use crate::features::inverse::{Inverse, Step, UndoArguments, Undoing, spread, then};
use crate::features::{
    Operation, RowWindow, is_fitted_call, is_own_call, is_tensor_call, makes_ids, undo_call,
};
use crate::sql::{Plan, as_written, dividend_in, is_volatile_call};

impl Plan {
    /// The inverse of each output, in order. The plan must have no bundles.
    pub fn inverses(&self, run: &RunContext) -> Vec<Result<Inverse>> {
        let state = self.state(run);
        let inverse = |(at, field): (usize, &FieldRef)| {
            let undoings = of_definition(definitions(&self.logical, at).first(), &state);
            let width = TensorType::of(field.data_type()).map_or(1, |tensor| tensor.width());
            Inverse::new(field.name(), spread(undoings, width))
        };
        self.schema.fields().iter().enumerate().map(inverse).collect()
    }
}

fn unchanged() -> Vec<Undoing> {
    vec![Ok(Vec::new())]
}

fn of_definition(definition: Option<&Definition>, state: &SessionState) -> Vec<Undoing> {
    match definition {
        Some(Definition::Computed(expr, node)) => Operands { exprs: vec![expr], node, state }.undoings(0),
        _ => unchanged(),
    }
}

/// Some expressions that `node` evaluates.
struct Operands<'p> {
    exprs: Vec<&'p Expr>,
    node: &'p LogicalPlan,
    state: &'p SessionState,
}

impl<'p> Operands<'p> {
    fn of(&self, exprs: impl IntoIterator<Item = &'p Expr>) -> Self {
        Self { exprs: exprs.into_iter().collect(), ..*self }
    }

    /// `None` if the outermost function of `expr` cannot be undone.
    fn through(&self, expr: &'p Expr) -> Option<Vec<Undoing>> {
        let of = |inner: &'p Expr| Some(self.of([inner]).undoings(0));
        match expr {
            Expr::Alias(alias) => of(&alias.expr),
            Expr::Cast(cast) => of(&cast.expr),
            Expr::TryCast(cast) => of(&cast.expr),
            Expr::Column(column) => Some(of_definition(definition_of(column, self.node).first(), self.state)),
            Expr::Negative(operand) => Operation::Negate.undo(&self.of([&**operand])),
            Expr::BinaryExpr(binary) => {
                let operation = match binary.op {
                    Operator::Plus => Operation::Add,
                    Operator::Minus => Operation::Subtract,
                    Operator::Multiply => Operation::Multiply,
                    Operator::Divide => Operation::Divide,
                    _ => return None,
                };
                operation.undo(&self.of([&*binary.left, &*binary.right]))
            }
            Expr::WindowFunction(window)
                if RowWindow::of(window).is_some()
                    || matches!(window.fun.name(), "lead" | "lag" | "first_value" | "last_value") =>
            {
                of(&window.params.args[0])
            }
            _ if let Some(dividend) = dividend_in(expr) => of(dividend),
            Expr::ScalarFunction(call) if is_own_call(expr) => undo_call(expr, &self.of(&call.args)),
            Expr::ScalarFunction(call) => {
                let args = self.of(&call.args);
                let then_apply =
                    |function: fn(f64) -> f64| Some(then(args.undoings(0), |_| Step::Function(function)));
                match (call.name(), call.args.len()) {
                    ("log10" | "log", 1) => then_apply(|power| 10f64.powf(power)),
                    ("cbrt", 1) => then_apply(|root| root.powi(3)),
                    ("asinh", 1) => then_apply(f64::sinh),
                    ("log2", 1) => then_apply(f64::exp2),
                    ("coalesce" | "nvl" | "nullif" | "nanvl", 2) if args.constant(1).is_some() => {
                        of(&call.args[0])
                    }
                    (name, ..=2) => Operation::named(name)?.undo(&args),
                    _ => None,
                }
            }
            _ => None,
        }
    }

    /// Whether something that changes the units goes into `expr`.
    fn has_scaling(&self, expr: &'p Expr) -> bool {
        let dependencies = all_dependencies_of(expr, self.node);
        let mut found = dependencies.iter().any(|dependency| dependency.is_in_subquery);
        // Among several columns, as in `2 * a - b` or `weight / power(height, 2)`, a factor or a power is a part of
        // the new quantity.
        let has_one_column =
            dependencies.windows(2).all(|pair| pair[0].table_column() == pair[1].table_column());
        visit_computation_of(expr, self.node, &mut |part, _| {
            found |= match part {
                Expr::WindowFunction(window) => describes_its_partition(window),
                Expr::ScalarFunction(call) => {
                    let name = call.name().split('<').next().unwrap_or_default();
                    is_fitted_call(part)
                        || makes_ids(part)
                        || matches!(name, "ln" | "log" | "log2" | "log10" | "log1p" | "exp")
                        || has_one_column
                            && matches!(name, "power" | "pow" | "sqrt" | "cbrt" | "asinh" | "tanh" | "atan")
                }
                Expr::BinaryExpr(BinaryExpr { left, op: Operator::Multiply | Operator::Divide, right }) => {
                    has_one_column && left.any_column_refs() != right.any_column_refs()
                }
                _ => false,
            }
        });
        found
    }
}

impl UndoArguments for Operands<'_> {
    fn undoings(&self, at: usize) -> Vec<Undoing> {
        let expr = self.exprs[at];
        self.through(expr).unwrap_or_else(|| {
            let schema = merge_schema(&self.node.inputs());
            // The result of a test, such as `ln(price) > 12`, has no units.
            let is_test = expr.get_type(&schema).is_ok_and(|own| own == DataType::Boolean);
            match is_own_call(expr) && !is_tensor_call(expr) || !is_test && self.has_scaling(expr) {
                true => vec![Err(shorten(&as_written(expr), 80).into())],
                false => unchanged(),
            }
        })
    }

    fn constant(&self, at: usize) -> Option<f64> {
        let expr = *self.exprs.get(at)?;
        let varies = |part: &Expr| {
            Ok(matches!(part, Expr::Column(_) | Expr::ScalarSubquery(_)) || is_volatile_call(part))
        };
        if expr.exists(varies).ok()? {
            return None;
        }
        let physical = self.state.create_physical_expr(expr.clone(), &DFSchema::empty()).ok()?;
        let one_row: RecordBatch = batch_of(&Schema::empty().into(), Vec::new(), 1).ok()?;
        let value = evaluate(&*physical, &one_row).ok().filter(|value| value.data_type().is_numeric())?;
        cast(&value, &DataType::Float64).ok()?.as_primitive::<Float64Type>().iter().next()?
    }

    fn columns_from(&self, first: usize) -> Option<Fields> {
        let field = |expr: &&Expr| {
            unchanged_column(expr, self.node)?;
            let dependency = all_dependencies_of(expr, self.node).pop()?;
            Some(Field::new(dependency.name(), dependency.scan.table.data_type(dependency.column), true))
        };
        self.exprs[first..].iter().map(field).collect()
    }
}
