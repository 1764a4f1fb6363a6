//! Finds the ids of texts in a vocabulary.

use std::hint::select_unpredictable;
use std::ops::Range;

use arrow_array::{Array, StringArray};

use crate::KeyTable;

/// Maps each text of a vocabulary to its position. Any other text, and a missing one, gets the id after the
/// last.
pub struct VocabularyIndex {
    /// The texts, and then the empty text if it is not among them. Missing cells are common, and finding
    /// one at once keeps the lookups' branches predictable.
    keys: KeyTable,
    unseen: u32,
}

impl VocabularyIndex {
    /// Returns `None` if a text occurs twice.
    pub fn new(texts: &[String]) -> Option<Self> {
        let mut end = 0;
        let ranges = texts.iter().map(|text| {
            end += text.len();
            end - text.len()..end
        });
        Self::of_ranges(texts.concat().as_bytes(), ranges)
    }

    /// The same for `texts` that are ranges of `bytes`. Each must be UTF-8.
    pub fn of_ranges(bytes: &[u8], texts: impl ExactSizeIterator<Item = Range<usize>>) -> Option<Self> {
        let count = texts.len();
        let mut keys = KeyTable::with_capacity(count + 1);
        keys.add_all(bytes, texts, |_, _| {});
        let is_distinct = keys.len() == count;
        keys.add(b"");
        is_distinct.then_some(Self { keys, unseen: count as u32 })
    }

    /// The texts, in the order of their ids.
    pub fn texts(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.unseen as usize).map(|id| self.keys.key(id))
    }

    pub fn unseen_id(&self) -> i64 {
        self.unseen.into()
    }

    pub fn id(&self, text: Option<&str>) -> i64 {
        text.and_then(|text| self.keys.find(text.as_bytes())).unwrap_or(self.unseen).into()
    }

    /// Gives `found` the position and the id of each of `cells`, which are ranges of `text`. An empty cell is
    /// missing.
    #[inline]
    pub fn ids_of_cells(
        &self,
        text: &[u8],
        cells: impl Iterator<Item = Range<usize>>,
        mut found: impl FnMut(usize, i64),
    ) {
        self.keys.find_all(text, cells, |at, length, number| {
            found(at, select_unpredictable(length == 0, self.unseen, number.unwrap_or(self.unseen)).into());
        });
    }

    /// Writes the id of each of `texts` to `out`.
    pub fn ids_of_array(&self, texts: &StringArray, out: &mut [i64]) {
        self.keys.find_all(texts.value_data(), value_ranges(texts), |at, _, number| {
            out[at] = number.unwrap_or(self.unseen).into();
        });
        if let Some(nulls) = texts.nulls() {
            (!nulls.inner()).set_indices().for_each(|at| out[at] = self.unseen.into());
        }
    }
}

/// Where each of `texts` is in the array's bytes. A null has some range too.
#[inline]
pub fn value_ranges(texts: &StringArray) -> impl Iterator<Item = Range<usize>> {
    texts.value_offsets().windows(2).map(|ends| ends[0] as usize..ends[1] as usize)
}
