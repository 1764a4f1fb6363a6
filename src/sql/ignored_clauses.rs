//! Refuses clauses that the parser accepts and DataFusion then leaves out in silence.
//!
//! Clauses that cannot change a result, such as `FOR UPDATE` and hints, are still accepted.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    Expr, Function, FunctionArguments, GroupByExpr, Query, Select, TableFactor, Visit, Visitor,
};

use crate::error::{Error, Result};

pub(super) fn refuse_ignored_clauses(node: &impl Visit) -> Result<()> {
    node.visit(&mut IgnoredClauses).break_value().map_or(Ok(()), Err)
}

/// A visitor that stops with an error at the first clause that DataFusion would ignore.
struct IgnoredClauses;

/// Stops with an error for the first clause that is present. Each entry holds whether the clause is present,
/// its name, and what to write in its place.
fn first_present<const N: usize>(clauses: [(bool, &str, &str); N]) -> ControlFlow<Error> {
    match clauses.into_iter().find(|(is_present, ..)| *is_present) {
        Some((_, clause, fix)) => ControlFlow::Break(Error::sql(format!("{clause} is not supported. {fix}"))),
        None => ControlFlow::Continue(()),
    }
}

impl Visitor for IgnoredClauses {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Error> {
        first_present([
            (query.settings.is_some(), "SETTINGS", "Use a SET statement before the query"),
            (query.for_clause.is_some(), "FOR JSON, XML or BROWSE", "Leave it out"),
        ])
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<Error> {
        let (GroupByExpr::All(modifiers) | GroupByExpr::Expressions(_, modifiers)) = &select.group_by;
        first_present([
            (select.prewhere.is_some(), "PREWHERE", "Use WHERE"),
            (!select.connect_by.is_empty(), "CONNECT BY", "Use WITH RECURSIVE"),
            (select.exclude.is_some(), "EXCLUDE after a select list", "Write it straight after *"),
            (select.value_table_mode.is_some(), "SELECT AS STRUCT or AS VALUE", "Use named_struct()"),
            (!modifiers.is_empty(), "A modifier after GROUP BY", "Use GROUP BY ROLLUP (...) or CUBE (...)"),
        ])
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<Error> {
        let use_where = "Filter the rows with WHERE";
        let use_row_number = "Use row_number() OVER ()";
        match factor {
            TableFactor::Table { version, with_ordinality, partitions, json_path, sample, args, .. } => {
                first_present([
                    (sample.is_some(), "TABLESAMPLE", use_where),
                    (!partitions.is_empty(), "PARTITION after a table", use_where),
                    (version.is_some(), "A table's version", "Name the files of that version"),
                    (*with_ordinality, "WITH ORDINALITY", use_row_number),
                    (json_path.is_some(), "A JSON path after a table", "Use unnest()"),
                    (
                        args.as_ref().is_some_and(|args| args.settings.is_some()),
                        "SETTINGS",
                        "Use name => value",
                    ),
                ])
            }
            TableFactor::Derived { sample, .. } => {
                first_present([(sample.is_some(), "TABLESAMPLE", use_where)])
            }
            TableFactor::Function { with_ordinality, .. } => {
                first_present([(*with_ordinality, "WITH ORDINALITY", use_row_number)])
            }
            _ => ControlFlow::Continue(()),
        }
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<Error> {
        match expr {
            Expr::Function(function) => first_present([(
                function.parameters != FunctionArguments::None,
                "A call with two lists of arguments",
                "Put them all in one",
            )]),
            _ => ControlFlow::Continue(()),
        }
    }
}

/// Refuses the clauses of aggregates and window functions on `function`, which must be a scalar function.
pub(super) fn refuse_aggregate_clauses(function: &Function) -> Result<()> {
    let has_clause = matches!(&function.args, FunctionArguments::List(list)
        if list.duplicate_treatment.is_some() || !list.clauses.is_empty());
    let is_plain = !has_clause
        && function.over.is_none()
        && function.filter.is_none()
        && function.null_treatment.is_none()
        && function.within_group.is_empty();
    if is_plain {
        return Ok(());
    }
    Err(Error::sql(format!(
        "{}() works on one row at a time, so it takes no OVER, FILTER, DISTINCT or ORDER BY",
        function.name
    )))
}
