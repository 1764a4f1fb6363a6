//! Turns texts into ids. For a dictionary column, it maps each entry of the dictionary once, and not each cell.

use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use arrow_array::cast::AsArray;
use arrow_array::types::Int32Type;
use arrow_array::{Array, ArrayRef, DictionaryArray, StringArray};
use arrow_cast::cast;
use arrow_schema::DataType;

use crate::error::Result;
use crate::gaps::fill_nulls;
use crate::simd::prefetch_value;
use crate::{Buckets, VocabularyIndex, as_keys};

/// A dictionary is mapped once its cells have numbered its entries divided by this. Until then each cell is
/// mapped by itself, so a few rows with a huge dictionary cost little.
const ENTRIES_PER_CELL: usize = 32;
/// How many ids share a cache line. If there are more cells than lines, it pays to fetch all the lines in order.
const ENTRIES_PER_LINE: usize = 16;

/// How texts get their ids.
#[derive(Clone)]
pub enum IdRule {
    /// As `hash_bucket` does. Null is hashed as the empty text.
    Hashed(Buckets),
    /// As `vocab` does.
    LookedUp(Arc<VocabularyIndex>),
}

impl IdRule {
    pub fn ids_of(&self, texts: &StringArray) -> Vec<i64> {
        let mut ids = vec![0; texts.len()];
        self.write_ids(texts, &mut ids);
        ids
    }

    fn write_ids(&self, texts: &StringArray, out: &mut [i64]) {
        match self {
            Self::Hashed(buckets) => {
                out.iter_mut()
                    .zip(texts)
                    .for_each(|(id, text)| *id = buckets.id(text.unwrap_or_default().as_bytes()));
            }
            Self::LookedUp(index) => index.ids_of_array(texts, out),
        }
    }

    fn missing_id(&self) -> i64 {
        match self {
            Self::Hashed(buckets) => buckets.id(b""),
            Self::LookedUp(index) => index.unseen_id(),
        }
    }
}

/// A dictionary that has been met. The reference is weak, so the entry can go when the dictionary has.
struct KnownDictionary {
    entries: Weak<dyn Array>,
    cells_seen: usize,
    /// The id of each entry, and then that of a missing value. With 32 bits, twice as many fit the CPU's cache.
    ids: Arc<OnceLock<Vec<u32>>>,
}

/// Applies a rule to the batches of one column, and remembers the ids of the dictionaries that are in use.
pub struct IdMapper {
    pub rule: IdRule,
    known: Mutex<Vec<KnownDictionary>>,
}

/// `column` with 32-bit keys, if it is a dictionary column that has fewer entries than those can number.
pub fn as_dictionary(column: &ArrayRef) -> Result<Option<DictionaryArray<Int32Type>>> {
    let Some(dictionary) = column.as_any_dictionary_opt() else {
        return Ok(None);
    };
    if let Some(same) = column.as_dictionary_opt::<Int32Type>() {
        return Ok(Some(same.clone()));
    }
    if i32::try_from(dictionary.values().len()).is_err() {
        return Ok(None);
    }
    let keys = cast(dictionary.keys(), &DataType::Int32)?.as_primitive().clone();
    Ok(Some(DictionaryArray::try_new(keys, dictionary.values().clone())?))
}

impl IdMapper {
    pub fn new(rule: IdRule) -> Self {
        Self { rule, known: Mutex::default() }
    }

    /// The id of each value of `column`, which must not be a list.
    pub fn ids_of(&self, column: &ArrayRef) -> Result<Vec<i64>> {
        let mut ids = vec![0; column.len()];
        self.write_ids(column, &mut ids).map(|()| ids)
    }

    /// Like [`Self::ids_of`], into `out`.
    pub fn write_ids(&self, column: &ArrayRef, out: &mut [i64]) -> Result<()> {
        let has_small_ids =
            !matches!(self.rule, IdRule::Hashed(buckets) if buckets.count() > u32::MAX.into());
        let dictionary =
            as_dictionary(column)?.filter(|own| has_small_ids && own.values().data_type().is_string());
        let shared = dictionary.as_ref().and_then(|own| self.shared_ids(own.values(), column.len()));
        let (Some(dictionary), Some(shared)) = (dictionary, shared) else {
            self.rule.write_ids(&as_keys(column)?, out);
            return Ok(());
        };
        let missing = self.rule.missing_id();
        let of_entries = match shared.get() {
            Some(ids) => ids,
            None => {
                let entries = as_keys(dictionary.values())?;
                shared.get_or_init(|| {
                    self.rule.ids_of(&entries).into_iter().chain([missing]).map(|id| id as u32).collect()
                })
            }
        };
        if of_entries.len() < ENTRIES_PER_LINE * out.len() {
            of_entries.iter().step_by(ENTRIES_PER_LINE).for_each(prefetch_value);
        }
        // The key under a null may be any number.
        let last = of_entries.len() - 1;
        out.iter_mut()
            .zip(dictionary.keys().values())
            .for_each(|(id, key)| *id = of_entries[last.min(*key as usize)].into());
        if let Some(nulls) = dictionary.nulls() {
            fill_nulls(out, nulls, missing);
        }
        Ok(())
    }

    /// Counts `cells` more uses of a dictionary. Returns the place for its ids, if it is worth mapping by now.
    fn shared_ids(&self, entries: &ArrayRef, cells: usize) -> Option<Arc<OnceLock<Vec<u32>>>> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let is_same = |own: &KnownDictionary| std::ptr::addr_eq(own.entries.as_ptr(), Arc::as_ptr(entries));
        let at = known.iter().position(is_same).unwrap_or_else(|| {
            known.retain(|own| own.entries.strong_count() > 0);
            known.push(KnownDictionary {
                entries: Arc::downgrade(entries),
                cells_seen: 0,
                ids: Arc::default(),
            });
            known.len() - 1
        });
        let own = &mut known[at];
        own.cells_seen += cells;
        (own.cells_seen >= entries.len() / ENTRIES_PER_CELL).then(|| own.ids.clone())
    }
}
