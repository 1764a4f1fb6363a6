//! Gives `IS [NOT] DISTINCT FROM` its place among the operators.
//!
//! The parser takes everything up to the end of the expression for its right operand, so it reads
//! `a IS DISTINCT FROM b AND c` as `a IS DISTINCT FROM (b AND c)`. Brackets that the user wrote are nodes of the
//! tree. So an `AND` or `OR` straight under an operator that binds more tightly can only be that mistake.

use std::mem::{replace, swap};
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, UnaryOperator, Value, VisitMut, visit_expressions_mut,
};

pub(super) fn correct_precedence(node: &mut impl VisitMut) {
    // Children are visited first, so a connective that has been lifted is lifted again where it has to be.
    let _ = visit_expressions_mut(node, |expr| {
        lift_connectives(expr);
        ControlFlow::<()>::Continue(())
    });
}

/// Turns `a IS DISTINCT FROM (b AND c)` into `(a IS DISTINCT FROM b) AND c`, and goes on with its left side.
fn lift_connectives(mut expr: &mut Expr) {
    while let Some(operand) = misplaced_operand(expr) {
        let mut connective = replace(operand, Expr::value(Value::Null));
        swap(operand, left_of(&mut connective));
        swap(expr, left_of(&mut connective));
        *expr = connective;
        expr = left_of(expr);
    }
}

fn left_of(connective: &mut Expr) -> &mut Expr {
    let Expr::BinaryOp { left, .. } = connective else {
        unreachable!("a misplaced operand is AND or OR");
    };
    left
}

/// The last operand of `expr`, if it is a connective that binds more loosely than `expr` does.
fn misplaced_operand(expr: &mut Expr) -> Option<&mut Expr> {
    use BinaryOperator::{And, Or};
    let (operand, looser): (_, &[BinaryOperator]) = match expr {
        Expr::IsDistinctFrom(_, operand)
        | Expr::IsNotDistinctFrom(_, operand)
        | Expr::UnaryOp { op: UnaryOperator::Not, expr: operand } => (operand, &[And, Or]),
        Expr::BinaryOp { op: And, right, .. } => (right, &[Or]),
        _ => return None,
    };
    matches!(&**operand, Expr::BinaryOp { op, .. } if looser.contains(op)).then_some(operand)
}
