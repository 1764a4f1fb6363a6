//! What a function says about each element that it gives: its name, its source column and its ids.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// The ids that one call of `vocab` or `hash_bucket` gives.
#[derive(Debug)]
pub(crate) struct IdSpace {
    pub values: Arc<[String]>,
    pub buckets: Option<usize>,
    /// Set once the plan shows that the ids are a label.
    pub refuses_unseen: AtomicBool,
}

impl IdSpace {
    /// One more than the largest id.
    pub fn size(&self) -> usize {
        self.buckets.unwrap_or(self.values.len() + usize::from(!self.refuses_unseen.load(Ordering::Relaxed)))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct ElementOrigin {
    /// For a person: `close[-2]`, `sex=Male`.
    pub name: String,
    /// The table's column, if one alone is behind it.
    pub column: Option<String>,
    pub ids: Option<Arc<IdSpace>>,
    /// Whether it gets all that the call behind `ids` gives, and not one part of an n-gram.
    pub whole: bool,
}

impl ElementOrigin {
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
