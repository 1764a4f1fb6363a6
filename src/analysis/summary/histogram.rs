//! A histogram that is built in one pass, with no range known ahead.
//!
//! The width of its bins is a power of two, and their edges are multiples of that. So when a value falls outside,
//! neighbouring bins can be joined, and every count stays exact.

use serde::Serialize;

const MAX_BINS: usize = 32;
/// A bin is at least this share of the largest value, so that the number of a bin is exact as a double.
const MIN_RELATIVE_WIDTH: f64 = 4.0 * f64::EPSILON;

/// How many values lie in each of some bins of one width.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Histogram {
    /// Bin `i` has the values from `start + i * width` on, up to the start of the next.
    pub start: f64,
    /// The width of each bin.
    pub width: f64,
    /// There are at most 32, and neither the first nor the last is 0.
    pub counts: Vec<u64>,
}

impl Histogram {
    /// A histogram with no values, whose bins will be at least `width` wide. That must be a power of two.
    pub(super) fn new(width: f64) -> Self {
        Self { start: 0.0, width, counts: Vec::new() }
    }

    /// An infinite value is left out. So is one so large that the edge of its bin could be infinite.
    pub(super) fn add(&mut self, value: f64) {
        if value.abs() > f64::MAX / 2.0 {
            return;
        }
        let bin = bin_of(value, self.width) - self.start / self.width;
        match self.counts.get_mut(bin as usize).filter(|_| bin >= 0.0) {
            Some(count) => *count += 1,
            None => self.add_outside(value),
        }
    }

    #[cold]
    fn add_outside(&mut self, value: f64) {
        let first_bin = self.start / self.width;
        let mut counted: Vec<(f64, u64)> =
            (0..).map(|at| (first_bin + f64::from(at)) * self.width).zip(self.counts.drain(..)).collect();
        counted.push((value, 1));
        let (least, greatest) = counted
            .iter()
            .fold((value, value), |(least, greatest), (own, _)| (least.min(*own), greatest.max(*own)));
        let min_width = greatest.abs().max(least.abs()) * MIN_RELATIVE_WIDTH;
        while self.width < min_width
            || bin_of(greatest, self.width) - bin_of(least, self.width) >= MAX_BINS as f64
        {
            self.width *= 2.0;
        }
        let bin = |own: f64| (bin_of(own, self.width) - bin_of(least, self.width)) as usize;
        let mut counts = vec![0; bin(greatest) + 1];
        counted.into_iter().for_each(|(own, count)| counts[bin(own)] += count);
        (self.start, self.counts) = (bin_of(least, self.width) * self.width, counts);
    }
}

fn bin_of(value: f64, width: f64) -> f64 {
    (value / width).floor()
}
