//! Chooses the texts of a vocabulary by their counts, and puts them in order.

use std::cmp::Ordering;
use std::ops::Range;

use colfeed_tensor::VocabularyIndex;
use rayon::prelude::*;

/// A text that may get into the vocabulary.
struct Candidate {
    /// The first bytes of the text, as a number that sorts like them. It saves most comparisons a cache miss.
    prefix: u64,
    /// Where the text is in `Selection::bytes`.
    text: Range<usize>,
    count: u64,
}

impl Candidate {
    fn by_text(&self, other: &Self, bytes: &[u8]) -> Ordering {
        self.prefix.cmp(&other.prefix).then_with(|| bytes[self.text.clone()].cmp(&bytes[other.text.clone()]))
    }
}

/// The best texts so far.
pub(super) struct Selection {
    min_count: u64,
    max_size: usize,
    candidates: Vec<Candidate>,
    bytes: Vec<u8>,
}

impl Selection {
    pub fn new(min_count: u64, max_size: Option<usize>) -> Self {
        Self {
            min_count,
            max_size: max_size.unwrap_or(usize::MAX),
            candidates: Vec::new(),
            bytes: Vec::new(),
        }
    }

    /// Takes texts with their final counts. No text may be offered twice.
    pub fn offer<'t>(&mut self, entries: impl Iterator<Item = (&'t [u8], u64)>) {
        for (text, count) in entries {
            if count >= self.min_count {
                let prefix = u64::from_be_bytes(std::array::from_fn(|at| text.get(at).copied().unwrap_or(0)));
                self.candidates.push(Candidate {
                    prefix,
                    text: self.bytes.len()..self.bytes.len() + text.len(),
                    count,
                });
                self.bytes.extend_from_slice(text);
                if self.candidates.len() > self.max_size.saturating_mul(2) {
                    self.prune();
                }
            }
        }
    }

    /// Keeps the most frequent texts, with ties broken by text.
    fn prune(&mut self) {
        if self.candidates.len() <= self.max_size {
            return;
        }
        let all = std::mem::take(&mut self.bytes);
        let by_rank = |one: &Candidate, other: &Candidate| {
            other.count.cmp(&one.count).then_with(|| one.by_text(other, &all))
        };
        let (_, best_dropped, _) = self.candidates.select_nth_unstable_by(self.max_size, by_rank);
        self.min_count = best_dropped.count;
        self.candidates.truncate(self.max_size);
        for Candidate { text, .. } in &mut self.candidates {
            let start = self.bytes.len();
            self.bytes.extend_from_slice(&all[text.clone()]);
            *text = start..self.bytes.len();
        }
    }

    /// The chosen texts, numbered in order of text.
    pub fn finish(mut self) -> VocabularyIndex {
        self.prune();
        self.candidates.par_sort_unstable_by(|one, other| one.by_text(other, &self.bytes));
        let texts = self.candidates.into_iter().map(|candidate| candidate.text);
        VocabularyIndex::of_ranges(&self.bytes, texts).expect("no text is offered twice")
    }
}
