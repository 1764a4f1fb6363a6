//! Describes each element of a function's result: its name, its source column, and the ids that it can
//! hold.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use colfeed_tensor::Buckets;

use super::Vocabulary;

/// The options of `vocab` that say how its ids are used, and not which texts get one.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct IdOptions {
    /// Calls with one name share one vocabulary.
    pub name: Option<String>,
    /// How many ids come before that of the first text.
    pub reserved: usize,
}

/// The ids that one call of `vocab` or `hash_bucket` gives, or `bucketize` gives one element.
#[derive(Debug)]
pub(crate) struct IdSpace {
    /// `None` for buckets and bins.
    vocabulary: Option<Vocabulary>,
    /// The number of buckets. `None` for `vocab`.
    pub buckets: Option<usize>,
    pub options: IdOptions,
    /// For `bucketize`, the edges between its bins.
    pub edges: Option<Arc<[f64]>>,
    /// Whether text outside the vocabulary is an error. Otherwise it gets the id after the last.
    /// `analysis/elements.rs` sets this once the plan shows that the ids are a label.
    pub refuses_unseen: AtomicBool,
}

impl IdSpace {
    pub fn of_vocabulary(vocabulary: &Vocabulary, options: IdOptions) -> Arc<Self> {
        Arc::new(Self {
            vocabulary: Some(vocabulary.clone()),
            buckets: None,
            options,
            edges: None,
            refuses_unseen: AtomicBool::new(false),
        })
    }

    pub fn of_buckets(buckets: Buckets) -> Arc<Self> {
        Self::numbered(buckets.count() as usize, None)
    }

    /// There is a bin on each side of each edge, and a last one for missing values.
    pub fn of_bins(edges: &[f64]) -> Arc<Self> {
        Self::numbered(edges.len() + 2, Some(edges.into()))
    }

    fn numbered(count: usize, edges: Option<Arc<[f64]>>) -> Arc<Self> {
        let options = IdOptions::default();
        Arc::new(Self {
            vocabulary: None,
            buckets: Some(count),
            options,
            edges,
            refuses_unseen: AtomicBool::new(false),
        })
    }

    /// Each text at the position of its id, with the empty text for a reserved one. It is empty for
    /// `hash_bucket`.
    pub fn values(&self) -> Arc<[String]> {
        let texts = self.vocabulary.as_ref().map(|own| own.texts().clone()).unwrap_or_default();
        match self.options.reserved {
            0 => texts,
            reserved => std::iter::repeat_n(String::new(), reserved).chain(texts.iter().cloned()).collect(),
        }
    }

    /// The text that has this id, if there is one.
    pub fn text(&self, id: usize) -> Option<&str> {
        self.vocabulary.as_ref()?.texts().get(id.checked_sub(self.options.reserved)?).map(String::as_str)
    }

    /// The ids that stand for something: all but the reserved ones, and that of unseen text.
    pub fn real_ids(&self) -> Range<i64> {
        let count = self.buckets.or(self.vocabulary.as_ref().map(|own| own.index.texts().len()));
        self.options.reserved as i64..(self.options.reserved + count.unwrap_or(0)) as i64
    }

    /// Whether `id` is that of unseen text, where such text is an error.
    pub fn refuses(&self, id: i64) -> bool {
        id == self.real_ids().end && self.refuses_unseen.load(Ordering::Relaxed)
    }

    /// One more than the largest id.
    pub fn size(&self) -> usize {
        let has_unseen_id = self.buckets.is_none() && !self.refuses_unseen.load(Ordering::Relaxed);
        self.real_ids().end as usize + usize::from(has_unseen_id)
    }

    /// Whether the two give each text the same id, because they are one call or share a name.
    pub fn is_shared_with(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.options.name.is_some() && self.options.name == other.options.name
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
    /// Whether `lead`, `lag` or `array_agg` has brought it from another row.
    pub is_shifted: bool,
}

impl ElementOrigin {
    pub fn named(name: impl Into<String>, column: Option<&str>) -> Self {
        Self {
            name: name.into(),
            column: column.map(str::to_owned),
            ids: None,
            whole: true,
            is_shifted: false,
        }
    }

    /// The element as an id from `ids`.
    pub fn with_ids(self, ids: &Arc<IdSpace>) -> Self {
        Self { ids: Some(ids.clone()), whole: true, is_shifted: false, ..self }
    }

    /// Whether it is the place that `one_hot` keeps for unseen text, which no training row has.
    pub fn marks_unseen(&self) -> bool {
        let unseen_id = |ids: &IdSpace| ids.vocabulary.as_ref().map(|_| ids.real_ids().end);
        self.ids.as_deref().and_then(unseen_id).is_some_and(|id| self.name.ends_with(&format!("={id}")))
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
