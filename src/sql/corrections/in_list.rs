//! Keeps the optimizer from merging two `IN` lists where that changes the result.
//!
//! It treats the lists as sets of distinct, known values. So `k IN (1, 2) AND k IN (3, 4)` becomes false
//! even where `k` is NULL, and `k IN (a, b) AND k IN (c, d)` becomes false even where all five are
//! equal. It also makes a list of `k = 1 OR k = 2`. We hide each list that it must not merge.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};

use super::same_values::{is_same_values, same_values};

/// Where a condition stands.
#[derive(Clone, Copy, Default)]
struct Position {
    /// True in a `WHERE`, down through `AND` and `OR`, since only true keeps a row.
    null_is_as_false: bool,
    /// The nearest `AND` or `OR` above it, if there is only `NOT` between.
    connective: Option<Operator>,
}

pub(super) fn hide_unsafe_lists(expr: Expr, is_filter: bool) -> Result<Transformed<Expr>> {
    hide(expr, Position { null_is_as_false: is_filter, connective: None })
}

fn hide(expr: Expr, position: Position) -> Result<Transformed<Expr>> {
    let null_matters = position.connective.is_some() && !position.null_is_as_false;
    let (is_unsafe, below) = match &expr {
        _ if is_same_values(&expr) => return Ok(Transformed::no(expr)),
        Expr::InList(test) => {
            let may_become_true = test.negated && position.connective == Some(Operator::Or);
            (null_matters || may_become_true || !test.list.iter().all(is_known_value), Position::default())
        }
        Expr::BinaryExpr(BinaryExpr { op: op @ (Operator::And | Operator::Or), right, .. }) => {
            let may_become_list = *op == Operator::Or
                && matches!(&**right, Expr::BinaryExpr(BinaryExpr { op: Operator::Eq, .. }));
            (null_matters && may_become_list, Position { connective: Some(*op), ..position })
        }
        Expr::Not(_) => (false, Position { null_is_as_false: false, ..position }),
        _ => (false, Position::default()),
    };
    let inside = expr.map_children(|child| hide(child, below))?;
    Ok(if is_unsafe { Transformed::yes(same_values(inside.data)) } else { inside })
}

fn is_known_value(item: &Expr) -> bool {
    match item {
        Expr::Cast(cast) => is_known_value(&cast.expr),
        _ => item.as_literal().is_some_and(|value| !value.is_null()),
    }
}
