//! Describes each element of a function's result: its name, its source column, and the ids that it can
//! hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use colfeed_tensor::Buckets;

use super::Vocabulary;

/// The ids that one call of `vocab` or `hash_bucket` gives.
#[derive(Debug)]
pub(crate) struct IdSpace {
    /// `None` for `hash_bucket`.
    vocabulary: Option<Vocabulary>,
    /// The number of buckets. `None` for `vocab`.
    pub buckets: Option<usize>,
    /// Whether text outside the vocabulary is an error. Otherwise it gets the id after the last.
    /// `analysis/elements.rs` sets this once the plan shows that the ids are a label.
    pub refuses_unseen: AtomicBool,
}

impl IdSpace {
    pub fn of_vocabulary(vocabulary: &Vocabulary) -> Arc<Self> {
        Arc::new(Self {
            vocabulary: Some(vocabulary.clone()),
            buckets: None,
            refuses_unseen: AtomicBool::new(false),
        })
    }

    pub fn of_buckets(buckets: Buckets) -> Arc<Self> {
        let buckets = Some(buckets.count() as usize);
        Arc::new(Self { vocabulary: None, buckets, refuses_unseen: AtomicBool::new(false) })
    }

    /// Each text at the position of its id. It is empty for `hash_bucket`.
    pub fn values(&self) -> Arc<[String]> {
        self.vocabulary.as_ref().map(|own| own.texts().clone()).unwrap_or_default()
    }

    fn known_texts(&self) -> usize {
        self.vocabulary.as_ref().map_or(0, |own| own.index.texts().len())
    }

    /// Whether `id` is that of unseen text, where such text is an error.
    pub fn refuses(&self, id: i64) -> bool {
        id as usize == self.known_texts() && self.refuses_unseen.load(Ordering::Relaxed)
    }

    /// One more than the largest id.
    pub fn size(&self) -> usize {
        self.buckets.unwrap_or(self.known_texts() + usize::from(!self.refuses_unseen.load(Ordering::Relaxed)))
    }
}

/// Where one element of a row comes from.
#[derive(Clone, Debug)]
pub(crate) struct ElementOrigin {
    /// A name to show the user, such as `close[-2]` or `sex=Male`.
    pub name: String,
    /// The table column that the element comes from, if there is exactly one.
    pub column: Option<String>,
    /// The ids that the element holds, or that it is a one-hot encoding of.
    pub ids: Option<Arc<IdSpace>>,
    /// Whether the element gets every id that the call behind `ids` gives. An item of an n-gram does not.
    pub whole: bool,
}

impl ElementOrigin {
    pub fn named(name: impl Into<String>, column: Option<&str>) -> Self {
        Self { name: name.into(), column: column.map(str::to_owned), ids: None, whole: true }
    }

    /// The element as an id from `ids`.
    pub fn with_ids(self, ids: &Arc<IdSpace>) -> Self {
        Self { ids: Some(ids.clone()), whole: true, ..self }
    }

    /// The element after arithmetic, which means that it is not an id.
    pub fn computed(self) -> Self {
        Self { ids: None, ..self }
    }

    /// Returns exactly `width` elements. If `elements` has another length, its first entry stands for a
    /// whole list, and is repeated as `name[1]`, `name[2]` and so on.
    pub fn spread(elements: Vec<Self>, width: usize) -> Vec<Self> {
        if elements.len() == width {
            return elements;
        }
        (1..=width)
            .map(|at| Self { name: format!("{}[{at}]", elements[0].name), ..elements[0].clone() })
            .collect()
    }
}
