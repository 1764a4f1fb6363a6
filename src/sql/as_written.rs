//! Shows a planned expression in a message.

use colfeed_common::{as_sql, shorten};
use datafusion::logical_expr::Expr;

use super::division::dividend_in;

/// A planned expression, as near as can be to how the user wrote it. It leaves out the casts that type
/// coercion adds, and puts `...` for parts that a message can do without.
pub(crate) fn as_written(expr: &Expr) -> String {
    shorten(&text_of(expr), 100)
}

fn text_of(expr: &Expr) -> String {
    let list = |exprs: &[Expr]| exprs.iter().map(text_of).collect::<Vec<_>>().join(", ");
    let operand = |expr: &Expr| match without_casts(expr) {
        Expr::BinaryExpr(_) => format!("({})", text_of(expr)),
        _ => text_of(expr),
    };
    // Our own functions have their settings after a `<` in their names.
    let call = |name: &str, args| format!("{}({})", name.split('<').next().unwrap_or(name), list(args));
    match without_casts(expr) {
        // A name with `#` or `(` in it was most likely made up by the binder or by DataFusion.
        Expr::Column(column) if !column.name.contains(['#', '(']) => as_sql(&column.name),
        Expr::Literal(value, _) if value.data_type().is_string() => format!("'{value}'"),
        Expr::Literal(value, _) => value.to_string(),
        Expr::BinaryExpr(binary) => {
            format!("{} {} {}", operand(&binary.left), binary.op, operand(&binary.right))
        }
        Expr::ScalarFunction(function) => call(function.name(), &function.args),
        Expr::AggregateFunction(function) => call(function.func.name(), &function.params.args),
        Expr::WindowFunction(window) => {
            let clause = match (&window.params.partition_by[..], &window.params.order_by[..]) {
                ([], []) => String::new(),
                (keys, []) => format!("PARTITION BY {}", list(keys)),
                _ => "...".to_owned(),
            };
            format!("{} OVER ({clause})", call(window.fun.name(), &window.params.args))
        }
        _ => "...".to_owned(),
    }
}

fn without_casts(expr: &Expr) -> &Expr {
    match expr {
        Expr::Alias(alias) => without_casts(&alias.expr),
        Expr::Cast(cast) => without_casts(&cast.expr),
        _ => dividend_in(expr).map_or(expr, without_casts),
    }
}
