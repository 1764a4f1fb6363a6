//! Names each element of an output column after where it comes from.

use std::sync::atomic::Ordering;

use colfeed_tensor::{RaggedType, TensorType};
use datafusion::logical_expr::{Expr, LogicalPlan};

use super::lineage::{Definition, definition_of, definitions, dependencies_of};
use crate::features::{ElementOrigin, RowWindow, describe_call};
use crate::roles::{Role, Roles};
use crate::sql::Plan;

impl Plan {
    /// Where each element of the output column `at` comes from. The plan must have no bundles (runs of
    /// outputs that the binder has put into one struct), because those shift the positions.
    pub fn elements(&self, at: usize) -> Vec<ElementOrigin> {
        let field = self.logical.schema().field(at);
        let found = describe(definitions(&self.logical, at).first(), field.name());
        let tensor = TensorType::of(field.data_type())
            .or(RaggedType::of(field.data_type()).map(|RaggedType(item)| item));
        ElementOrigin::spread(found, tensor.map_or(1, |tensor| tensor.width()))
    }
}

/// Where each element of `expr` comes from. `node` is the node that evaluates it.
pub(super) fn elements_of_expression(expr: &Expr, node: &LogicalPlan) -> Vec<ElementOrigin> {
    of_expression(expr, node, "")
}

/// Makes unseen text an error in each vocabulary whose ids are a label. One with a name is left as it is, so
/// that it has one size wherever it is used.
pub(super) fn mark_labels(plan: &LogicalPlan) {
    let labels = Roles::of(plan.schema().fields()).all(Role::Label);
    for definition in labels.flat_map(|at| definitions(plan, at)) {
        for element in describe(Some(&definition), "") {
            if element.whole
                && let Some(ids) = element.ids.filter(|ids| ids.options.name.is_none())
            {
                ids.refuses_unseen.store(true, Ordering::Relaxed);
            }
        }
    }
}

/// The elements of the column that `definition` makes, of which there is at least one. `fallback_name`
/// names an element that does not come from exactly one table column.
fn describe(definition: Option<&Definition>, fallback_name: &str) -> Vec<ElementOrigin> {
    match definition {
        Some(Definition::Cells(scan, projection)) => projection
            .columns()
            .iter()
            .map(|at| &scan.table.names()[*at])
            .map(|name| ElementOrigin::named(name, Some(name)))
            .collect(),
        Some(Definition::Computed(expr, node)) => of_expression(expr, node, fallback_name),
        None => vec![ElementOrigin::named(fallback_name, Some(fallback_name))],
    }
}

/// `elements` as they are when taken from other rows, if they are all ids.
fn picked_ids(elements: Vec<ElementOrigin>) -> Option<Vec<ElementOrigin>> {
    let picked = |element: ElementOrigin| {
        element.ids.is_some().then_some(ElementOrigin { whole: false, is_shifted: true, ..element })
    };
    elements.into_iter().map(picked).collect()
}

fn of_expression(expr: &Expr, node: &LogicalPlan, fallback_name: &str) -> Vec<ElementOrigin> {
    let inner = |expr: &Expr| of_expression(expr, node, fallback_name);
    let from_kernel = describe_call(expr, |args| args.iter().map(inner).collect());
    match expr {
        _ if let Some(elements) = from_kernel => elements,
        Expr::Alias(alias) => of_expression(&alias.expr, node, &alias.name),
        Expr::Cast(cast) => inner(&cast.expr),
        Expr::Column(column) => describe(definition_of(column, node).first(), &column.name),
        Expr::WindowFunction(window) if let Some(RowWindow { span, .. }) = RowWindow::of(window) => {
            let row = inner(&window.params.args[0]);
            let at_offset = |offset: i64| {
                row.iter().map(move |element| ElementOrigin {
                    name: if offset == 0 {
                        element.name.clone()
                    } else {
                        format!("{}[{offset:+}]", element.name)
                    },
                    // The same ids are often an input too, where unseen text is no error.
                    whole: element.whole && span.is_plain_history(),
                    ..element.clone()
                })
            };
            span.offsets().flat_map(at_offset).collect()
        }
        Expr::WindowFunction(window)
            if matches!(window.fun.name(), "lead" | "lag" | "array_agg")
                && let Some(ids) = picked_ids(inner(&window.params.args[0])) =>
        {
            ids
        }
        Expr::AggregateFunction(call)
            if call.func.name() == "array_agg"
                && let Some(ids) = picked_ids(inner(&call.params.args[0])) =>
        {
            ids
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
            vec![ElementOrigin::named(column.unwrap_or(fallback_name), column)]
        }
    }
}
