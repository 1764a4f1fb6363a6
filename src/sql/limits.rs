//! Refuses at once the expressions that DataFusion would take minutes to plan.

use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion::logical_expr::{Expr as PlannedExpr, Operator};
use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Visit, VisitMut, Visitor, VisitorMut,
};

use crate::error::{Error, Result};
use crate::features::is_tensor_call;

/// The depth of any expression. In a chain of operators, such as `a + b + c`, each one adds a level.
const MAX_CHAIN: usize = 2_000;
/// The length of a chain that stays a deep tree in the plan, because the time to plan it grows with the cube
/// of its length. `AND` and `OR` are cheap and sums of plain numbers are flattened, so they do not count.
const MAX_DEEP_CHAIN: usize = 500;
/// The length of a chain of operators on a tensor. Each is a call of ours, so the time grows more steeply.
const MAX_TENSOR_CHAIN: usize = 100;
/// How deep `coalesce`, `BETWEEN` and the conditions of `CASE` may nest. DataFusion copies their operands, or
/// works out their types twice, so each level multiplies its work.
const MAX_COPIED_NESTING: usize = 8;

pub(super) fn chain_too_long() -> Error {
    Error::sql(format!("an expression nests deeper than the limit of {MAX_CHAIN} operators"))
}

/// Refuses expressions under `node` that nest too deep. Nested calls of `coalesce` may be flattened in place,
/// to bring them within the limit.
pub(super) fn check_limits(node: &mut (impl Visit + VisitMut)) -> Result<()> {
    if Visit::visit(node, &mut DepthLimit { depth: 0 }).is_break() {
        return Err(chain_too_long());
    }
    let _ = VisitMut::visit(node, &mut FlattenCoalesce);
    match Visit::visit(node, &mut CopiedNesting::default()) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(()) => Err(Error::sql(format!(
            "coalesce, BETWEEN and the conditions of CASE nest deeper than the limit of {MAX_COPIED_NESTING}. \
             Give the inner part a name in a subquery"
        ))),
    }
}

/// Refuses an operator that is about to be planned, if it would make the chain in its `left` operand too
/// long. This needs the planned expression, because the syntax does not show which operands are tensors.
pub(super) fn check_chain(mut left: &PlannedExpr) -> Result<()> {
    let mut links = 1;
    let mut tensor_links = 1;
    loop {
        left = match left {
            PlannedExpr::BinaryExpr(link) if !matches!(link.op, Operator::And | Operator::Or) => &link.left,
            PlannedExpr::ScalarFunction(link) if is_tensor_call(left) => {
                tensor_links += 1;
                &link.args[0]
            }
            _ => break,
        };
        links += 1;
    }
    // The `tensor()` at the start of a chain has been counted as a link, but is no operator.
    let (limit, kind) = if tensor_links > MAX_TENSOR_CHAIN + 1 {
        (MAX_TENSOR_CHAIN, " on a tensor")
    } else if links > MAX_DEEP_CHAIN {
        (MAX_DEEP_CHAIN, " of this kind")
    } else {
        return Ok(());
    };
    Err(Error::sql(format!(
        "an expression has more than the limit of {limit} operators{kind} in a row. Give a part of it a name in a subquery"
    )))
}

/// A visitor that stops where an expression nests deeper than [`MAX_CHAIN`].
struct DepthLimit {
    depth: usize,
}

impl Visitor for DepthLimit {
    type Break = ();

    fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.depth += 1;
        if self.depth > MAX_CHAIN { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }
}

/// The arguments, if `expr` is a call of `coalesce` or of one of its other names.
fn coalesce_arguments(expr: &Expr) -> Option<&[FunctionArg]> {
    let Expr::Function(function) = expr else {
        return None;
    };
    let name = function.name.0.last()?.as_ident()?.value.to_lowercase();
    match &function.args {
        FunctionArguments::List(list) if matches!(&*name, "coalesce" | "nvl" | "ifnull") => Some(&list.args),
        _ => None,
    }
}

fn expression_in(argument: &FunctionArg) -> Option<&Expr> {
    match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    }
}

/// Turns `coalesce(coalesce(a, b), c)` into `coalesce(a, b, c)`, but only where it nests too deep otherwise.
struct FlattenCoalesce;

impl VisitorMut for FlattenCoalesce {
    type Break = ();

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        let calls = std::iter::successors(coalesce_arguments(expr), |arguments| {
            coalesce_arguments(expression_in(arguments.first()?)?)
        });
        let calls: Vec<&[FunctionArg]> = calls.collect();
        if calls.len() <= MAX_COPIED_NESTING {
            return ControlFlow::Continue(());
        }
        let (innermost, outer) = calls.split_last().expect("there are several");
        let flat = innermost
            .iter()
            .chain(outer.iter().rev().flat_map(|arguments| &arguments[1..]))
            .cloned()
            .collect();
        if let Expr::Function(function) = expr
            && let FunctionArguments::List(list) = &mut function.args
        {
            (list.args, function.name) = (flat, vec!["coalesce".into()].into());
        }
        ControlFlow::Continue(())
    }
}

/// A visitor that stops where copied operands nest deeper than [`MAX_COPIED_NESTING`].
#[derive(Default)]
struct CopiedNesting {
    /// The addresses of the operands that DataFusion copies, from when the visitor enters their parent until
    /// it leaves them.
    copied: HashSet<*const Expr>,
    /// How many copied operands the visitor is inside.
    depth: usize,
}

impl Visitor for CopiedNesting {
    type Break = ();

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        if self.copied.contains(&std::ptr::from_ref(expr)) {
            self.depth += 1;
        }
        let operands: Vec<&Expr> = match (expr, coalesce_arguments(expr)) {
            (_, Some([earlier @ .., _])) => earlier.iter().filter_map(expression_in).collect(),
            (Expr::Between { expr: operand, .. }, _) => vec![operand],
            (Expr::Case { conditions, .. }, _) => conditions.iter().map(|case| &case.condition).collect(),
            _ => Vec::new(),
        };
        self.copied.extend(operands.into_iter().map(std::ptr::from_ref));
        if self.depth > MAX_COPIED_NESTING { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn post_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        if self.copied.remove(&std::ptr::from_ref(expr)) {
            self.depth -= 1;
        }
        ControlFlow::Continue(())
    }
}
