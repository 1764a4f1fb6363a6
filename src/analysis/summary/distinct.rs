//! Counts distinct values by their hashes: exactly while they are few, and then from a sample of the hashes.

use std::collections::HashSet;

pub(super) struct DistinctCount {
    /// Every hash so far that starts with at least `level` zeros. Each level has half the hashes of the one before.
    sample: HashSet<u64>,
    level: u32,
    capacity: usize,
}

impl DistinctCount {
    pub fn new(capacity: usize) -> Self {
        Self { sample: HashSet::new(), level: 0, capacity }
    }

    pub fn add(&mut self, hash: u64) {
        if hash.leading_zeros() >= self.level {
            self.sample.insert(hash);
        }
        while self.sample.len() > self.capacity {
            self.level += 1;
            self.sample.retain(|hash| hash.leading_zeros() >= self.level);
        }
    }

    pub fn is_exact(&self) -> bool {
        self.level == 0
    }

    pub fn count(&self) -> u64 {
        (self.sample.len() as u64) << self.level
    }
}
