//! The order of an epoch's rows, as a pure function of seed, epoch and position. Saved states depend on this
//! function, so its results must never change.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::exec::random::{Draws, EpochKey, combine, mix, reduce};

/// The order of an epoch's rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Shuffle {
    /// The query's order.
    #[default]
    Off,
    /// Streams, and permutes each run of this many rows.
    Window(usize),
    /// Permutes all the rows. It needs a cache.
    Global,
    /// Reads blocks from all over the input in a seeded order, and mixes about this many rows in memory, over
    /// all ranks. It needs no cache, and each rank reads only its own blocks. The input must be Parquet or
    /// uncompressed CSV, and the query must go row by row.
    Blocks(usize),
}

/// Says which row stands at each position of one epoch.
///
/// The rows are cut into consecutive *windows*, and each window is permuted by itself. With no shuffle a
/// window is one row, and with a global shuffle one window holds all the rows. A block shuffle has an order
/// of its own (see `blocks`), and takes only its random numbers from here.
#[derive(Clone, Copy)]
pub(crate) struct RowOrder {
    /// The number of rows in a window. The last window may have fewer.
    window: u64,
    /// A hash of the seed and the epoch.
    key: u64,
}

impl RowOrder {
    pub fn new(shuffle: Shuffle, seed: u64, epoch: u64) -> Self {
        let window = match shuffle {
            Shuffle::Off => 1,
            Shuffle::Window(rows) => rows as u64,
            Shuffle::Global | Shuffle::Blocks(_) => u64::MAX,
        };
        Self { window, key: EpochKey::new(seed, epoch).0 }
    }

    /// How many rows must have been read to serve the positions before `end`: all up to the end of a window.
    pub fn rows_needed(self, end: u64) -> u64 {
        end.checked_next_multiple_of(self.window).unwrap_or(u64::MAX)
    }

    /// The lowest row that can stand at `position` or at any later one: the first row of its window.
    pub fn oldest_row(self, position: u64) -> u64 {
        position - position % self.window
    }

    /// A uniform random number, with which sampling draws the row at `position`.
    pub fn uniform(self, position: u64) -> u64 {
        combine(self.key, position)
    }

    /// The series of random numbers that has this `number` in the epoch.
    pub fn draws(self, number: u64) -> Draws {
        Draws(combine(self.key, number))
    }

    pub fn epoch_key(self) -> EpochKey {
        EpochKey(self.key)
    }

    /// Whether each position is simply the row of the same number.
    pub fn is_sequential(self) -> bool {
        self.window == 1
    }

    /// The rows that stand at `positions`.
    ///
    /// A window's permutation depends on its size, and the last window may be short. So `known_rows` must be
    /// either the exact number of rows, or at least `rows_needed(positions.end)`.
    pub fn rows(self, positions: Range<u64>, known_rows: u64) -> Vec<u64> {
        if self.is_sequential() {
            return positions.collect();
        }
        let mut rows = Vec::with_capacity((positions.end - positions.start) as usize);
        let mut next = positions.start;
        while next < positions.end {
            let window_start = self.oldest_row(next);
            let size = self.window.min(known_rows - window_start);
            let permutation = Permutation::new(size, combine(self.key, window_start));
            let end = positions.end.min(window_start + size);
            rows.extend(
                (next..end).map(|position| window_start + permutation.apply(position - window_start)),
            );
            next = end;
        }
        rows
    }
}

/// A keyed bijection of `0..size` that needs no table.
///
/// An index is a cell of a grid that is just large enough for `size` cells. A Feistel network permutes the
/// cells: each of its six rounds shifts one coordinate by a hash of the other. A result outside `0..size`
/// goes through the network again, which is known as cycle walking.
struct Permutation {
    size: u64,
    /// The width and the height of the grid.
    sides: [u64; 2],
    /// The keys of the six rounds, in pairs: one to shift `x`, and one to shift `y`.
    keys: [[u64; 2]; 3],
}

impl Permutation {
    /// On a smaller grid, six rounds leave some permutations likelier than others.
    const MIN_SIDE: u64 = 16;

    fn new(size: u64, key: u64) -> Self {
        let side = size.isqrt().max(Self::MIN_SIDE);
        Self {
            size,
            sides: [side, size.div_ceil(side).max(Self::MIN_SIDE)],
            keys: [[0, 1], [2, 3], [4, 5]].map(|rounds| rounds.map(|round| combine(key, round))),
        }
    }

    #[inline]
    fn apply(&self, index: u64) -> u64 {
        let [width, height] = self.sides;
        let shift = |value: u64, by: u64, side: u64| {
            let sum = value + reduce(mix(by), side);
            // This is `sum % side` with no division, since `sum < 2 * side`.
            sum.min(sum.wrapping_sub(side))
        };
        let (mut x, mut y) = (index % width, index / width);
        loop {
            for [x_key, y_key] in self.keys {
                x = shift(x, y ^ x_key, width);
                y = shift(y, x ^ y_key, height);
            }
            if y * width + x < self.size {
                return y * width + x;
            }
        }
    }
}
