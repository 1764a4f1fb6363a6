//! Names each element of an output column after where it comes from.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use datafusion::logical_expr::{Expr, LogicalPlan};

use super::functions::{History, describe_call};
use super::lineage::{Definition, definition_of, definitions, feeds_of};
use crate::names::is_label;
use crate::tensor::TensorType;

/// The ids that one call of `vocab` or `hash_bucket` gives.
#[derive(Debug)]
pub(crate) struct Ids {
    pub values: Arc<[String]>,
    pub buckets: Option<usize>,
    /// Set once the plan shows that the ids are a label.
    pub refuses_unseen: AtomicBool,
}

impl Ids {
    /// One more than the largest id.
    pub fn size(&self) -> usize {
        self.buckets.unwrap_or(self.values.len() + usize::from(!self.refuses_unseen.load(Ordering::Relaxed)))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Element {
    /// For a person: `close[-2]`, `sex=Male`.
    pub name: String,
    /// The table's column, if one alone is behind it.
    pub column: Option<String>,
    pub ids: Option<Arc<Ids>>,
    /// Whether it gets all that the call behind `ids` gives, and not one part of an n-gram.
    pub whole: bool,
}

impl Element {
    pub fn named(name: impl Into<String>, column: Option<&str>) -> Self {
        Self { name: name.into(), column: column.map(str::to_owned), ids: None, whole: true }
    }

    /// After arithmetic, it is no id any more.
    pub fn computed(self) -> Self {
        Self { ids: None, ..self }
    }

    /// Exactly `width` elements. One that stands for a whole list is numbered.
    pub fn spread(elements: Vec<Self>, width: usize) -> Vec<Self> {
        if elements.len() == width {
            return elements;
        }
        (1..=width)
            .map(|at| Self { name: format!("{}[{at}]", elements[0].name), ..elements[0].clone() })
            .collect()
    }
}

/// One for each element of the plan's output column `at`.
pub(super) fn elements(plan: &LogicalPlan, at: usize) -> Vec<Element> {
    let field = plan.schema().field(at);
    let found = describe(definitions(plan, at).first(), field.name());
    Element::spread(found, TensorType::of(field.data_type()).map_or(1, |tensor| tensor.width()))
}

/// Of an expression that `node` evaluates on its inputs.
pub(super) fn elements_of_expression(expr: &Expr, node: &LogicalPlan) -> Vec<Element> {
    of_expression(expr, node, "")
}

/// Makes unseen text an error in each vocabulary whose ids are a label.
pub(super) fn mark_labels(plan: &LogicalPlan) {
    let labels = (0..plan.schema().fields().len()).filter(|at| is_label(plan.schema().field(*at).name()));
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
fn describe(definition: Option<&Definition>, otherwise: &str) -> Vec<Element> {
    match definition {
        Some(Definition::Cells(scan, wanted)) => wanted
            .columns()
            .iter()
            .map(|at| &scan.table.names()[*at])
            .map(|name| Element::named(name, Some(name)))
            .collect(),
        Some(Definition::Computed(expr, node)) => of_expression(expr, node, otherwise),
        None => vec![Element::named(otherwise, Some(otherwise))],
    }
}

fn of_expression(expr: &Expr, node: &LogicalPlan, otherwise: &str) -> Vec<Element> {
    let inner = |expr: &Expr| of_expression(expr, node, otherwise);
    let ours = describe_call(expr, |args| args.iter().map(inner).collect());
    match expr {
        _ if let Some(elements) = ours => elements,
        Expr::Alias(alias) => of_expression(&alias.expr, node, &alias.name),
        Expr::Cast(cast) => inner(&cast.expr),
        Expr::Column(column) => describe(definition_of(column, node).first(), &column.name),
        Expr::WindowFunction(window) if let Some(history) = History::of(window) => {
            let row = inner(&window.params.args[0]);
            let earlier = |back: usize| {
                row.iter().map(move |element| Element {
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
            let feeds = feeds_of(expr, node);
            let column = feeds
                .first()
                .map(|feed| feed.name())
                .filter(|first| feeds.iter().all(|feed| feed.name() == *first));
            vec![Element::named(column.unwrap_or(otherwise), column)]
        }
    }
}
