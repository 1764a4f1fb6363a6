//! Turns texts into ids. For a dictionary column, it maps each entry of the dictionary once, and not each cell.

use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use arrow_array::cast::AsArray;
use arrow_array::types::Int32Type;
use arrow_array::{Array, ArrayRef, DictionaryArray, StringArray};
use arrow_cast::cast;
use arrow_schema::DataType;

use crate::error::Result;
use crate::{Buckets, VocabularyIndex, as_keys};

/// A dictionary is mapped once its cells have numbered its entries divided by this. Until then each cell is
/// mapped by itself, so a few rows with a huge dictionary cost little.
const ENTRIES_PER_CELL: usize = 32;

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
        match self {
            Self::Hashed(buckets) => {
                texts.iter().map(|text| buckets.id(text.unwrap_or_default().as_bytes())).collect()
            }
            Self::LookedUp(index) => {
                let mut ids = vec![0; texts.len()];
                index.ids_of_array(texts, &mut ids);
                ids
            }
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
    ids: Arc<OnceLock<Result<Vec<i64>>>>,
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
        let Some(dictionary) = as_dictionary(column)? else {
            return Ok(self.rule.ids_of(&as_keys(column)?));
        };
        let Some(of_entries) = self.shared_ids(dictionary.values(), column.len()) else {
            return Ok(self.rule.ids_of(&as_keys(column)?));
        };
        // A cast spells the entries as `as_keys` spells the cells of a dictionary column.
        let map_entries = || Ok(self.rule.ids_of(cast(dictionary.values(), &DataType::Utf8)?.as_string()));
        let of_entries = of_entries.get_or_init(map_entries).as_ref();
        let of_entries =
            of_entries.map_err(|cause| arrow_schema::ArrowError::CastError(cause.to_string()))?;
        let missing = self.rule.missing_id();
        // The key under a null may be any number.
        let id_of = |key: &i32| of_entries.get(*key as usize).copied().unwrap_or(missing);
        let mut ids: Vec<i64> = dictionary.keys().values().iter().map(id_of).collect();
        if let Some(nulls) = dictionary.nulls() {
            (!nulls.inner()).set_indices().for_each(|at| ids[at] = missing);
        }
        Ok(ids)
    }

    /// Counts `cells` more uses of a dictionary. Returns the place for its ids, if it is worth mapping by now.
    fn shared_ids(&self, entries: &ArrayRef, cells: usize) -> Option<Arc<OnceLock<Result<Vec<i64>>>>> {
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
