//! Sorts the numbers of rows by their keys.
//!
//! Each key is cut down to the bits that its range needs, and a row's keys are joined into one integer. The
//! highest bits of that choose a *bucket*. The rest, followed by the row's number, make an *item*. Each
//! bucket's items are then sorted by themselves, on any worker and within its cache. The row's number breaks
//! ties, so the sort is stable.

use std::ops::Range;

use arrow::array::{Array, ArrayRef};
use arrow::compute::SortOptions;
use arrow::row::{RowConverter, SortField};
use rayon::prelude::*;

use super::codes::{codes_of, has_codes, is_text, ranks_of_texts};
use crate::error::Result;

/// With more buckets, the places that are being written to would not all stay in the CPU's cache.
const BUCKET_BITS: u32 = 11;
/// A bucket with more items than this is sorted by several workers.
const LARGE_BUCKET: usize = 1 << 17;

/// One key of a sort.
pub(crate) struct SortKey {
    /// Its values in each batch.
    pub arrays: Vec<ArrayRef>,
    pub options: SortOptions,
}

pub(crate) struct SortedOrder {
    /// The numbers of the rows, counted over all the batches.
    pub rows: Vec<u32>,
    /// Whether some two rows are equal in every key.
    pub has_ties: bool,
}

/// Call it on a worker. There must be at least one key and one batch, and fewer than 2^32 rows.
pub(crate) fn sorted_order(mut keys: Vec<SortKey>) -> Result<SortedOrder> {
    for key in keys.iter_mut().filter(|key| is_text(key.arrays[0].data_type())) {
        key.arrays = ranks_of_texts(&key.arrays)?;
    }
    if !keys.iter().all(|key| has_codes(key.arrays[0].data_type())) {
        return by_comparing(&keys);
    }
    let narrow_keys: Vec<NarrowKey> = keys.iter().map(NarrowKey::of).collect();
    let lengths: Vec<usize> = keys[0].arrays.iter().map(|array| array.len()).collect();
    let key_bits: u32 = narrow_keys.iter().map(NarrowKey::bits).sum();
    let sorter = BucketSort {
        keys: narrow_keys,
        bucket_bits: key_bits.min(BUCKET_BITS),
        low_bits: key_bits.saturating_sub(BUCKET_BITS),
        row_bits: bits_for(lengths.iter().sum::<usize>() as u64),
        lengths,
    };
    match sorter.low_bits + sorter.row_bits {
        0..=64 => Ok(sorter.sort(|item| item as u64)),
        65..=128 if key_bits <= 128 => Ok(sorter.sort(|item| item)),
        _ => by_comparing(&keys),
    }
}

fn bits_for(largest: u64) -> u32 {
    u64::BITS - largest.leading_zeros()
}

/// A key, and the range of its codes.
struct NarrowKey<'k> {
    key: &'k SortKey,
    lowest: u64,
    highest: u64,
    has_nulls: bool,
}

impl<'k> NarrowKey<'k> {
    fn of(key: &'k SortKey) -> Self {
        const NO_RANGE: (u64, u64) = (u64::MAX, 0);
        let widen = |range: (u64, u64), other: (u64, u64)| (range.0.min(other.0), range.1.max(other.1));
        let range_of = |array: &ArrayRef| {
            let codes = codes_of(array);
            match array.nulls() {
                Some(nulls) => {
                    nulls.valid_indices().map(|row| (codes[row], codes[row])).fold(NO_RANGE, widen)
                }
                None => codes.iter().map(|code| (*code, *code)).fold(NO_RANGE, widen),
            }
        };
        let (lowest, highest) = key.arrays.par_iter().map(range_of).reduce(|| NO_RANGE, widen);
        let has_nulls = key.arrays.iter().any(|array| array.null_count() > 0);
        Self { key, lowest: lowest.min(highest), highest, has_nulls }
    }

    /// If there are nulls, one bit above the others sets them apart.
    fn bits(&self) -> u32 {
        bits_for(self.highest - self.lowest) + u32::from(self.has_nulls)
    }

    /// Appends this key's bits to each row's `joined` key.
    fn append_to(&self, joined: &mut [u128], batch: usize) {
        let (array, options, bits) = (&self.key.arrays[batch], self.key.options, self.bits());
        let distance = |code: u64| match options.descending {
            true => u128::from(self.highest - code),
            false => u128::from(code - self.lowest),
        };
        let rows = joined.iter_mut().zip(codes_of(array));
        if !self.has_nulls {
            return rows.for_each(|(joined, code)| *joined = *joined << bits | distance(code));
        }
        let later = 1 << (bits - 1);
        let (of_null, of_value) = if options.nulls_first { (0, later) } else { (later, 0) };
        for (row, (joined, code)) in rows.enumerate() {
            *joined = *joined << bits | if array.is_null(row) { of_null } else { of_value | distance(code) };
        }
    }
}

struct BucketSort<'k> {
    keys: Vec<NarrowKey<'k>>,
    /// The number of rows in each batch.
    lengths: Vec<usize>,
    /// How many bits of a joined key choose its bucket.
    bucket_bits: u32,
    /// How many lie below those, and go into the item.
    low_bits: u32,
    row_bits: u32,
}

impl BucketSort<'_> {
    /// Calls `visit` with the bucket and the low bits of each row of `batches`, in order.
    fn for_each_row(&self, batches: Range<usize>, mut visit: impl FnMut(usize, u128)) {
        let low_mask = (1 << self.low_bits) - 1;
        let mut joined = Vec::new();
        for batch in batches {
            joined.clear();
            joined.resize(self.lengths[batch], 0);
            self.keys.iter().for_each(|key| key.append_to(&mut joined, batch));
            joined.iter().for_each(|key| visit((key >> self.low_bits) as usize, key & low_mask));
        }
    }

    /// `narrow` converts an item to `T`, which must have room for it.
    fn sort<T>(&self, narrow: impl Fn(u128) -> T + Sync) -> SortedOrder
    where
        T: Copy + Default + Ord + Into<u128> + Send + Sync,
    {
        // Each worker takes a *share* of consecutive batches, and gets a place of its own in each bucket.
        let batches = self.lengths.len();
        let step = batches.div_ceil(rayon::current_num_threads());
        let shares: Vec<Range<usize>> =
            (0..batches).step_by(step).map(|first| first..batches.min(first + step)).collect();
        let count_rows = |share: &Range<usize>| {
            let mut counts = vec![0; 1 << self.bucket_bits];
            self.for_each_row(share.clone(), |bucket, _| counts[bucket] += 1);
            counts
        };
        let counts: Vec<Vec<usize>> = shares.par_iter().map(count_rows).collect();

        let mut items = vec![T::default(); self.lengths.iter().sum()];
        let mut places: Vec<Vec<_>> = shares.iter().map(|_| Vec::new()).collect();
        let mut rest = &mut items[..];
        for bucket in 0..1 << self.bucket_bits {
            for (places, counts) in places.iter_mut().zip(&counts) {
                places.push(rest.split_off_mut(..counts[bucket]).expect("each row is counted").iter_mut());
            }
        }
        places.into_par_iter().zip(shares).for_each(|(mut places, share)| {
            let mut row = self.lengths[..share.start].iter().sum::<usize>() as u128;
            self.for_each_row(share, |bucket, low| {
                *places[bucket].next().expect("each row is counted") = narrow(low << self.row_bits | row);
                row += 1;
            });
        });

        let mut rows = vec![0; items.len()];
        let (mut other_items, mut other_rows) = (&mut items[..], &mut rows[..]);
        let cut_bucket = |bucket: usize| {
            let size = counts.iter().map(|counts| counts[bucket]).sum();
            other_items.split_off_mut(..size).zip(other_rows.split_off_mut(..size))
        };
        let buckets: Vec<_> = (0..1 << self.bucket_bits).filter_map(cut_bucket).collect();
        let sort_bucket = |(items, rows): (&mut [T], &mut [u32])| {
            if items.len() > LARGE_BUCKET {
                items.par_sort_unstable()
            } else {
                items.sort_unstable()
            }
            for (row, item) in rows.iter_mut().zip(&*items) {
                *row = ((*item).into() & ((1 << self.row_bits) - 1)) as u32;
            }
            items.windows(2).any(|pair| (pair[0].into() ^ pair[1].into()) >> self.row_bits == 0)
        };
        let has_ties = buckets.into_par_iter().map(sort_bucket).reduce(|| false, |one, other| one | other);
        SortedOrder { rows, has_ties }
    }
}

/// The general way, for keys that have no codes or do not fit one integer.
fn by_comparing(keys: &[SortKey]) -> Result<SortedOrder> {
    let field = |key: &SortKey| SortField::new_with_options(key.arrays[0].data_type().clone(), key.options);
    let converter = RowConverter::new(keys.iter().map(field).collect())?;
    let mut encoded = converter.empty_rows(0, 0);
    for batch in 0..keys[0].arrays.len() {
        converter
            .append(&mut encoded, &keys.iter().map(|key| key.arrays[batch].clone()).collect::<Vec<_>>())?;
    }
    let key_of = |row: &u32| encoded.row(*row as usize);
    let mut rows: Vec<u32> = (0..encoded.num_rows() as u32).collect();
    rows.par_sort_by_key(key_of);
    let has_ties = rows.par_windows(2).any(|pair| key_of(&pair[0]) == key_of(&pair[1]));
    Ok(SortedOrder { rows, has_ties })
}
