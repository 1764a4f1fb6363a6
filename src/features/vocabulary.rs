//! The texts that `vocab()` numbers.

use std::fmt;
use std::sync::Arc;

use colfeed_tensor::VocabularyIndex;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use xxhash_rust::xxh3::Xxh3Default;

/// Each text at the position of its id, and an index of them. A query is planned several times, and its clones
/// share the index. It is stored as the list of its texts.
#[derive(Clone)]
pub(crate) struct Vocabulary {
    pub texts: Arc<[String]>,
    pub index: Arc<VocabularyIndex>,
    /// A hash of the texts, which tells one vocabulary from another in a function's name.
    pub digest: u64,
}

impl Vocabulary {
    /// Returns `None` if a text occurs twice.
    pub fn new(texts: Vec<String>) -> Option<Self> {
        let mut digest = Xxh3Default::new();
        for text in &texts {
            digest.update(text.as_bytes());
            // UTF-8 never has this byte.
            digest.update(&[0xff]);
        }
        Some(Self {
            index: Arc::new(VocabularyIndex::new(&texts)?),
            digest: digest.digest(),
            texts: texts.into(),
        })
    }
}

impl PartialEq for Vocabulary {
    fn eq(&self, other: &Self) -> bool {
        self.texts == other.texts
    }
}

impl fmt::Debug for Vocabulary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.texts.fmt(f)
    }
}

impl Serialize for Vocabulary {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.texts.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Vocabulary {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(Vec::deserialize(deserializer)?)
            .ok_or_else(|| serde::de::Error::custom("a vocabulary has a text twice"))
    }
}
