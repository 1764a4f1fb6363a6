//! Finds the lengths of lists that go into a tensor.
//!
//! A tensor needs its width at planning, but a variable-size list's type does not give one, nor does that
//! of a text, which may hold a vector. So the first
//! plan guesses a width of 1. When the first list arrives, the tensor raises [`UnknownListWidth`], the true
//! width is stored in [`ListWidths`], and the query is planned again (`query/replan.rs`).

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use colfeed_tensor::{are_vectors, is_written_vector, list_item, split_vectors};
use datafusion::sql::sqlparser::tokenizer::Location;
use parking_lot::Mutex;

use crate::error::Result;

/// Identifies one list in a script. It stays the same when the script is planned again.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum ListSite {
    /// An argument of `tensor()`: the location of its `SELECT`, and its whole text, including any table
    /// name. A side of an image that has no `size` is learned in the same way.
    Argument(Location, String),
    /// The position of a result column that a loader turns into a tensor.
    Output(usize),
}

/// The source of the error that a tensor raises when it first sees a list whose length was only guessed.
#[derive(Debug, thiserror::Error)]
#[error("the list has {width} elements, and the query was planned without knowing that")]
pub(crate) struct UnknownListWidth {
    pub site: ListSite,
    pub width: usize,
}

/// The widths of one script's lists: how many elements each gives a tensor per row.
#[derive(Default)]
pub(crate) struct ListWidths {
    learned: Mutex<HashMap<ListSite, usize>>,
    /// Whether a width has been guessed since `start_plan`.
    guessed: AtomicBool,
    met_only_nulls: AtomicBool,
}

impl ListWidths {
    /// The widths for a script that continues this one. That script has the same `SELECT`s but another
    /// result, so the widths of result columns are left out.
    pub fn for_continuation(&self) -> Self {
        let mut learned = self.learned.lock().clone();
        learned.retain(|site, _| matches!(site, ListSite::Argument(..)));
        Self { learned: Mutex::new(learned), ..Self::default() }
    }

    /// How many elements each value of the list at `site` gives. If that is not known, returns `None` and
    /// records that the plan has a guess.
    pub(super) fn width(&self, site: &ListSite, data_type: &DataType) -> Option<usize> {
        fixed_width(data_type).or_else(|| self.learned_or_guessed(site))
    }

    /// Like [`Self::width`], where no type can give it.
    pub(super) fn learned_or_guessed(&self, site: &ListSite) -> Option<usize> {
        let width = self.learned.lock().get(site).copied();
        self.guessed.fetch_or(width.is_none(), Ordering::Relaxed);
        width
    }

    pub fn learn(&self, site: &ListSite, width: usize) {
        self.learned.lock().entry(site.clone()).or_insert(width);
    }

    pub fn all(&self) -> Vec<(ListSite, usize)> {
        self.learned.lock().iter().map(|(site, width)| (site.clone(), *width)).collect()
    }

    pub(super) fn note_only_nulls(&self) {
        self.met_only_nulls.store(true, Ordering::Relaxed);
    }

    /// Whether, since the last call, a batch has had only nulls in a list of unknown width. More rows must
    /// then be read to learn the width.
    pub fn take_met_only_nulls(&self) -> bool {
        self.met_only_nulls.swap(false, Ordering::Relaxed)
    }

    /// Whether the plan being made has a guessed width, in which case shapes cannot be checked yet.
    pub fn has_guessed(&self) -> bool {
        self.guessed.load(Ordering::Relaxed)
    }

    /// Records that some other width in the plan is only a guess, as that of a vocabulary which has yet to be
    /// fitted.
    pub fn note_guess(&self) {
        self.guessed.store(true, Ordering::Relaxed);
    }

    pub fn start_plan(&self) {
        self.guessed.store(false, Ordering::Relaxed);
    }
}

/// The number of elements in a value, if the type alone gives it.
fn fixed_width(data_type: &DataType) -> Option<usize> {
    match data_type {
        DataType::FixedSizeList(item, length) => {
            let item_width = if is_text(item.data_type()) { 1 } else { fixed_width(item.data_type())? };
            Some(item_width * *length as usize)
        }
        other => (list_item(other).is_none() && !is_text(other)).then_some(1),
    }
}

fn is_text(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Dictionary(_, values) if values.is_string()) || data_type.is_string()
}

/// Turns texts such as `[0.5, 1.5]` into lists. Any other argument is returned as it is. `width` is that of
/// the plan, if it is known. If not, these first rows decide whether each text is a vector or one number.
pub(super) fn vectors_as_lists(arg: &ArrayRef, width: Option<usize>) -> Result<ArrayRef> {
    if !is_text(arg.data_type()) {
        return Ok(arg.clone());
    }
    let texts = cast(arg, &DataType::Utf8)?;
    let texts = texts.as_string::<i32>();
    let has_vectors = match width {
        Some(1) => texts.iter().flatten().next().is_some_and(|text| text.trim_start().starts_with('[')),
        Some(_) => true,
        None => {
            let vectors = texts.iter().flatten().filter(|text| is_written_vector(text)).count();
            are_vectors(vectors, texts.len() - texts.null_count())
        }
    };
    Ok(if has_vectors { split_vectors(texts.iter()) } else { arg.clone() })
}
