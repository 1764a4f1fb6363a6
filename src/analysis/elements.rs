//! Names each element of an output column after where it comes from.

use std::sync::atomic::Ordering;

use colfeed_tensor::TensorType;
use datafusion::logical_expr::{Expr, LogicalPlan};

use super::lineage::{Definition, definition_of, definitions, dependencies_of};
use crate::features::{ElementOrigin, HistoryWindow, describe_call};
use crate::roles::{Role, Roles};
use crate::sql::Plan;

impl Plan {
    /// Where each element of the output column `at` comes from. The plan must have no bundles.
    pub fn elements(&self, at: usize) -> Vec<ElementOrigin> {
        let field = self.logical.schema().field(at);
        let found = describe(definitions(&self.logical, at).first(), field.name());
        ElementOrigin::spread(found, TensorType::of(field.data_type()).map_or(1, |tensor| tensor.width()))
    }
}

/// Of an expression that `node` evaluates on its inputs.
pub(super) fn elements_of_expression(expr: &Expr, node: &LogicalPlan) -> Vec<ElementOrigin> {
    of_expression(expr, node, "")
}

/// Makes unseen text an error in each vocabulary whose ids are a label.
pub(super) fn mark_labels(plan: &LogicalPlan) {
    let labels = Roles::of(plan.schema().fields()).all(Role::Label);
    for definition in labels.flat_map(|at| definitions(plan, at)) {
        for ids in describe(Some(&definition), "")
            .into_iter()
            .filter(|element| element.whole)
            .filter_map(|element| element.ids)
        {
            ids.refuses_unseen.store(true, Ordering::Relaxed);
        }
    }
}

/// At least one element.
fn describe(definition: Option<&Definition>, otherwise: &str) -> Vec<ElementOrigin> {
    match definition {
        Some(Definition::Cells(scan, wanted)) => wanted
            .columns()
            .iter()
            .map(|at| &scan.table.names()[*at])
            .map(|name| ElementOrigin::named(name, Some(name)))
            .collect(),
        Some(Definition::Computed(expr, node)) => of_expression(expr, node, otherwise),
        None => vec![ElementOrigin::named(otherwise, Some(otherwise))],
    }
}

fn of_expression(expr: &Expr, node: &LogicalPlan, otherwise: &str) -> Vec<ElementOrigin> {
    let inner = |expr: &Expr| of_expression(expr, node, otherwise);
    let ours = describe_call(expr, |args| args.iter().map(inner).collect());
    match expr {
        _ if let Some(elements) = ours => elements,
        Expr::Alias(alias) => of_expression(&alias.expr, node, &alias.name),
        Expr::Cast(cast) => inner(&cast.expr),
        Expr::Column(column) => describe(definition_of(column, node).first(), &column.name),
        Expr::WindowFunction(window) if let Some(history) = HistoryWindow::of(window) => {
            let row = inner(&window.params.args[0]);
            let earlier = |back: usize| {
                row.iter().map(move |element| ElementOrigin {
                    name: format!("{}[-{back}]", element.name),
                    ..element.clone()
                })
            };
            (1..history.rows).rev().flat_map(earlier).chain(row.clone()).collect()
        }
        Expr::ScalarFunction(call)
            if matches!(call.name(), "array_element" | "array_slice")
                && let [list] = &inner(&call.args[0])[..] =>
        {
            vec![list.clone()]
        }
        _ => {
            let dependencies = dependencies_of(expr, node);
            let column = dependencies
                .first()
                .map(|dependency| dependency.name())
                .filter(|first| dependencies.iter().all(|dependency| dependency.name() == *first));
            vec![ElementOrigin::named(column.unwrap_or(otherwise), column)]
        }
    }
}
