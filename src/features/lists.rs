//! Lists as parts of a tensor. A list's type does not give its length, so that is learned from
//! the first rows, and the query is planned again.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::datatypes::DataType;
use colfeed_tensor::list_item;
use datafusion::sql::sqlparser::tokenizer::Location;
use parking_lot::Mutex;

/// Tells one list from another, and stays the same when the script is planned again.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ListSite {
    /// An argument of `tensor()`: where its `SELECT` stands, and its whole text with any table's name.
    Argument(Location, String),
    /// A column of the result, by position, which a loader makes a tensor of.
    Output(usize),
}

/// The source of the error that a tensor raises when it first sees a list whose length was only guessed.
#[derive(Debug, thiserror::Error)]
#[error("the list has {width} elements, and the query was planned without knowing that")]
pub(crate) struct UnknownListWidth {
    pub site: ListSite,
    pub width: usize,
}

/// The lengths of one script's lists.
#[derive(Default)]
pub(crate) struct ListWidths {
    learned: Mutex<HashMap<ListSite, usize>>,
    guessed: AtomicBool,
    met_only_nulls: AtomicBool,
}

impl ListWidths {
    /// For a script that goes on from this one. It has the same `SELECT`s, and another result.
    pub fn for_continuation(&self) -> Self {
        let mut learned = self.learned.lock().clone();
        learned.retain(|site, _| matches!(site, ListSite::Argument(..)));
        Self { learned: Mutex::new(learned), ..Self::default() }
    }

    /// How many elements each value of this type gives, if that is known.
    pub(super) fn width(&self, site: &ListSite, data_type: &DataType) -> Option<usize> {
        let width = fixed_width(data_type).or_else(|| self.learned.lock().get(site).copied());
        self.guessed.fetch_or(width.is_none(), Ordering::Relaxed);
        width
    }

    pub fn learn(&self, site: &ListSite, width: usize) {
        self.learned.lock().entry(site.clone()).or_insert(width);
    }

    pub(super) fn note_only_nulls(&self) {
        self.met_only_nulls.store(true, Ordering::Relaxed);
    }

    /// Whether, since the last call, a batch has had only nulls where a length was to be learned.
    pub fn take_met_only_nulls(&self) -> bool {
        self.met_only_nulls.swap(false, Ordering::Relaxed)
    }

    /// Whether the plan in the making has a guessed width, so that shapes cannot be checked yet.
    pub fn has_guessed(&self) -> bool {
        self.guessed.load(Ordering::Relaxed)
    }

    pub fn start_plan(&self) {
        self.guessed.store(false, Ordering::Relaxed);
    }
}

fn fixed_width(data_type: &DataType) -> Option<usize> {
    match data_type {
        DataType::FixedSizeList(item, length) => Some(fixed_width(item.data_type())? * *length as usize),
        other => list_item(other).is_none().then_some(1),
    }
}
