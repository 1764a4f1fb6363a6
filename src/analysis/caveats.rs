//! Catches a text column that is used as if it held numbers or dates.
//!
//! One dirty cell makes a numeric column text, and then `max`, `<` and `ORDER BY` would still run, in
//! alphabetical order. The CSV reader gives such a column a [`Caveat`], which says that it is mostly
//! numbers or mostly dates. This file decides from the column's use whether that is an error or a warning.

use std::hash::Hash;

use colfeed_common::{as_sql, listed, types_option};
use colfeed_csv::{Caveat, date_conversion};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Operator};
use indexmap::{IndexMap, IndexSet};

use super::lineage::{Dependency, dependencies, dependencies_of};
use crate::error::{Error, Location, Result};
use crate::roles::Role;

/// Returns warnings for numbers that reach the result as text, and for dates that are compared as text.
/// Fails if such numbers are compared, or are a label.
pub(super) fn check_text_columns(plan: &LogicalPlan) -> Result<Vec<String>> {
    let mut ordered_columns: Vec<(String, Caveat)> = Vec::new();
    let mut selected_as_text: Vec<(Location, String)> = Vec::new();
    for (at, field) in
        plan.schema().fields().iter().enumerate().filter(|(_, field)| field.data_type().is_string())
    {
        for (_, caveat) in caveats(dependencies(plan, at)) {
            match caveat {
                Caveat::Numbers(location, complaint) if Role::Label.is_role_of(field.name()) => {
                    return Err(not_a_number(&location, &complaint));
                }
                Caveat::Numbers(location, complaint) => selected_as_text.push((location, complaint)),
                Caveat::Dates { .. } | Caveat::TruthWords => {}
            }
        }
    }
    plan.apply_with_subqueries(|node| {
        let mut record_ordered = |expr: &Expr| ordered_columns.extend(caveats(dependencies_of(expr, node)));
        if let LogicalPlan::Sort(sort) = node {
            for key in &sort.expr {
                record_ordered(&key.expr);
            }
        }
        node.apply_expressions(|expr| {
            expr.apply(|expr| {
                for operand in ordered_operands(expr, node) {
                    record_ordered(operand);
                }
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    let mut dates = Vec::new();
    for (name, caveat) in ordered_columns {
        match caveat {
            Caveat::Numbers(location, complaint) => return Err(not_a_number(&location, &complaint)),
            Caveat::Dates { example, format } => dates.push((format, (name, example))),
            Caveat::TruthWords => {}
        }
    }
    let of_dates = by_cause(dates).into_iter().map(|(format, columns)| {
        let (name, example) = (as_sql(&columns[0].0), &columns[0].1);
        let could_be_day_first = format.starts_with("%m") && format.contains("%d");
        let order = if could_be_day_first { " (or %d before %m, if the day comes first)" } else { "" };
        format!(
            "{name} holds dates such as '{example}', but is text, so it sorts and compares alphabetically. Use {}{order}{}",
            date_conversion(&name, example, format),
            and_others(columns.iter().map(|(name, _)| name.as_str()))
        )
    });
    // The advice, which follows the cell, is the same for all the columns that have one cause.
    let advice_in =
        |complaint: &str| complaint.rsplit_once(" is not a number. ").map(|(_, advice)| advice.to_owned());
    let numbers = selected_as_text.into_iter().map(|(location, complaint)| {
        let cause = advice_in(&complaint).map(|advice| advice.split(", use CAST").next().map(str::to_owned));
        (cause, (location, complaint))
    });
    let of_numbers = by_cause(numbers).into_iter().map(|(_, columns)| {
        let (location, complaint) = &columns[0];
        let others = and_others(columns.iter().filter_map(|(location, _)| location.column.as_deref()));
        format!("{location}: the column is read as text, because {complaint}{others}")
    });
    Ok(of_dates.chain(of_numbers).collect())
}

/// Groups findings by their cause, in the order in which the causes first come.
fn by_cause<C: Hash + Eq, T>(findings: impl IntoIterator<Item = (C, T)>) -> IndexMap<C, Vec<T>> {
    let mut groups = IndexMap::<C, Vec<T>>::new();
    findings.into_iter().for_each(|(cause, finding)| groups.entry(cause).or_default().push(finding));
    groups
}

/// The end of a warning about the first of `columns`, which names the others.
fn and_others<'a>(columns: impl Iterator<Item = &'a str>) -> String {
    let others: Vec<String> = columns.collect::<IndexSet<_>>().into_iter().skip(1).map(as_sql).collect();
    if others.is_empty() { String::new() } else { format!(". The same goes for {}", listed(&others)) }
}

/// The name and the caveat of each column that has one, and whose cells reach the value unchanged.
fn caveats(dependencies: Vec<Dependency>) -> Vec<(String, Caveat)> {
    let direct = dependencies.iter().filter(|dependency| dependency.is_direct);
    direct
        .filter_map(|dependency| {
            Some((dependency.name().to_owned(), dependency.scan.table.caveat(dependency.column)?))
        })
        .collect()
}

/// The operands of `expr` whose order matters, or that are compared with something other than text.
fn ordered_operands<'e>(expr: &'e Expr, node: &LogicalPlan) -> Vec<&'e Expr> {
    let is_text = |expr: &Expr| {
        let data_type = node.inputs().into_iter().find_map(|input| expr.get_type(input.schema()).ok());
        data_type.is_none_or(|data_type| data_type.is_string() || data_type.is_null())
    };
    let picks_extreme = |name: &str| matches!(name, "min" | "max" | "least" | "greatest");
    match expr {
        Expr::BinaryExpr(binary) => match binary.op {
            Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq => {
                vec![&binary.left, &binary.right]
            }
            Operator::Eq | Operator::NotEq if is_text(&binary.left) != is_text(&binary.right) => {
                vec![&binary.left, &binary.right]
            }
            _ => Vec::new(),
        },
        Expr::Between(between) => vec![&between.expr, &between.low, &between.high],
        Expr::InList(list) if !list.list.iter().all(is_text) => vec![&list.expr],
        Expr::ScalarFunction(function) if picks_extreme(function.name()) => function.args.iter().collect(),
        Expr::AggregateFunction(function) => {
            let args = function.params.args.iter().filter(|_| picks_extreme(function.func.name()));
            args.chain(function.params.order_by.iter().map(|key| &key.expr)).collect()
        }
        Expr::WindowFunction(window) => {
            let args = window.params.args.iter().filter(|_| picks_extreme(window.fun.name()));
            args.chain(window.params.order_by.iter().map(|key| &key.expr)).collect()
        }
        _ => Vec::new(),
    }
}

fn not_a_number(location: &Location, complaint: &str) -> Error {
    let name = location.column.as_deref().unwrap_or_default();
    let message =
        format!("{complaint}. If the column is text, declare it: {}", types_option([name], "VARCHAR"));
    Error::data(message).at(location.clone())
}

/// If `error` is about text where a number was needed, returns an error that names the cell that made the
/// column text. Any other error is returned unchanged.
pub(crate) fn blame_dirty_cell(error: Error, caveats: &[Caveat]) -> Error {
    // DataFusion reports an argument of the wrong type with text alone, so there is no type to match on.
    let message = error.to_string();
    let about_text = ["VARCHAR", "Utf8", "String", "Cannot cast string", "is not a number"]
        .iter()
        .any(|sign| message.contains(sign));
    if error.location().is_some() || !about_text {
        return error;
    }
    let mut dirty = caveats.iter().filter_map(|caveat| match caveat {
        Caveat::Numbers(location, complaint) => Some((location, complaint)),
        Caveat::Dates { .. } | Caveat::TruthWords => None,
    });
    let quotes_the_cell = |(_, complaint): &(_, &String)| {
        complaint.split(" is ").next().is_some_and(|cell| message.contains(cell))
    };
    // Prefer the cell that the message quotes. Otherwise blame the first, and keep the original error's
    // first line.
    match (dirty.clone().find(quotes_the_cell), dirty.next()) {
        (Some((location, complaint)), _) => not_a_number(location, complaint),
        (None, Some((location, complaint))) => {
            let cause = message.lines().next().unwrap_or_default();
            let cause = colfeed_common::shorten(cause, 120);
            not_a_number(
                location,
                &format!("{}. That makes the column text, and the query fails on it ({cause})", complaint),
            )
        }
        (None, None) => error,
    }
}
