//! Finds the keys of `GROUP BY` that a tensor must leave as they are.
//!
//! Inside a tensor, `age / 10` divides as floats, and would then not match the key in `GROUP BY age / 10`.
//! `sql::division` puts the keys that are found here back as they were written.

use datafusion::sql::sqlparser::ast::{Expr, GroupByExpr, Select, SelectItem};

use super::syntax;

/// The keys that have a division in them, also where `GROUP BY` gives only an alias or a position.
pub(super) fn divided_group_keys(select: &Select) -> Vec<Expr> {
    let keys: Vec<&Expr> = match &select.group_by {
        GroupByExpr::Expressions(keys, _) => {
            keys.iter().flat_map(members).map(|key| item_named_by(key, select).unwrap_or(key)).collect()
        }
        // An item that turns out to be an aggregate is no key, and does no harm here.
        GroupByExpr::All(_) => select.projection.iter().filter_map(expression_of).collect(),
    };
    keys.into_iter().filter(|key| syntax::has_division(key)).cloned().collect()
}

/// The expressions in `ROLLUP`, `CUBE`, `GROUPING SETS` or a tuple, or else `key` itself.
fn members(key: &Expr) -> Vec<&Expr> {
    match key {
        Expr::Rollup(sets) | Expr::Cube(sets) | Expr::GroupingSets(sets) => sets.iter().flatten().collect(),
        Expr::Tuple(keys) => keys.iter().collect(),
        _ => vec![key],
    }
}

/// The item of the select list that `key` refers to, if `key` is a position or an alias.
fn item_named_by<'s>(key: &Expr, select: &'s Select) -> Option<&'s Expr> {
    if let Some(position) = syntax::number_in(key).and_then(|number| number.parse::<usize>().ok()) {
        return expression_of(select.projection.get(position.checked_sub(1)?)?);
    }
    select.projection.iter().find_map(|item| match (item, key) {
        (SelectItem::ExprWithAlias { expr, alias }, Expr::Identifier(name)) => {
            alias.value.eq_ignore_ascii_case(&name.value).then_some(expr)
        }
        _ => None,
    })
}

fn expression_of(item: &SelectItem) -> Option<&Expr> {
    match item {
        SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => Some(expr),
        _ => None,
    }
}
