//! Random numbers that are pure functions of their keys. Saved states depend on them, so they must never
//! change.

/// A hash of a loader's seed and an epoch's number, from which all that is random in that epoch is drawn.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct EpochKey(pub u64);

impl EpochKey {
    pub fn new(seed: u64, epoch: u64) -> Self {
        Self(combine(combine(0, seed), epoch))
    }
}

/// A run that is no loader's draws what a loader with the default seed does in its first epoch.
impl Default for EpochKey {
    fn default() -> Self {
        Self::new(0, 0)
    }
}

/// The SplitMix64 generator. A library's might give other numbers in its next release.
pub(crate) struct Draws(pub u64);

impl Draws {
    #[inline]
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        reduce(mix(self.0), bound as u64) as usize
    }

    /// A number from 0 up to 1.
    pub fn fraction(&mut self) -> f64 {
        const STEPS: usize = 1 << f64::MANTISSA_DIGITS;
        self.below(STEPS) as f64 / STEPS as f64
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}

/// The finaliser of SplitMix64.
#[inline]
pub(crate) fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// Hashes `value` into `key`. A plain sum would give seed 1, epoch 0 the order of seed 0, epoch 1.
#[inline]
pub(crate) fn combine(key: u64, value: u64) -> u64 {
    mix(mix(key.wrapping_add(0x9e37_79b9_7f4a_7c15)) ^ value)
}

/// Maps a hash evenly onto `0..bound`.
#[inline]
pub(crate) fn reduce(hash: u64, bound: u64) -> u64 {
    ((u128::from(hash) * u128::from(bound)) >> 64) as u64
}
