//! The texts that `vocab()` numbers.

use std::fmt;
use std::sync::{Arc, OnceLock};

use colfeed_tensor::VocabularyIndex;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use xxhash_rust::xxh3::Xxh3Default;

/// Some texts, each with an id. A query is planned several times, and its clones share the index. It is stored as
/// the list of its texts.
#[derive(Clone)]
pub(crate) struct Vocabulary {
    pub index: Arc<VocabularyIndex>,
    /// A hash of the texts, which tells one vocabulary from another in a function's name.
    pub digest: u64,
    /// See [`Self::texts`].
    texts: Arc<OnceLock<Arc<[String]>>>,
}

impl Vocabulary {
    /// Returns `None` if a text occurs twice.
    pub fn new(texts: Vec<String>) -> Option<Self> {
        VocabularyIndex::new(&texts).map(Self::of_index)
    }

    pub fn of_index(index: VocabularyIndex) -> Self {
        let mut digest = Xxh3Default::new();
        for text in index.texts() {
            digest.update(text);
            // UTF-8 never has this byte.
            digest.update(&[0xff]);
        }
        Self { index: Arc::new(index), digest: digest.digest(), texts: Arc::default() }
    }

    /// Each text at the position of its id. The list is made by the first call, since a string for each text takes
    /// longer to make and to free than the index does, and most runs need none.
    pub fn texts(&self) -> &Arc<[String]> {
        self.texts
            .get_or_init(|| self.index.texts().map(|text| String::from_utf8_lossy(text).into()).collect())
    }
}

impl PartialEq for Vocabulary {
    fn eq(&self, other: &Self) -> bool {
        self.index.texts().eq(other.index.texts())
    }
}

impl fmt::Debug for Vocabulary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.texts().fmt(f)
    }
}

impl Serialize for Vocabulary {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.index.texts().map(String::from_utf8_lossy))
    }
}

impl<'de> Deserialize<'de> for Vocabulary {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(Vec::deserialize(deserializer)?)
            .ok_or_else(|| serde::de::Error::custom("a vocabulary has a text twice"))
    }
}
