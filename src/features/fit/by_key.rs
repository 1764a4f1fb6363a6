//! Learns something for each value of a key: a scaling, the mean of a target, or where a class's splits end.
//!
//! The input of each is a struct, as `keyed_input` makes it.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use colfeed_common::excerpt;
use colfeed_tensor::{KeyTable, VocabularyIndex, value_ranges};
use parking_lot::Mutex;

use super::learn::{Merge, Study, statistics};
use super::moments::{BlockSums, Moments};
use super::{FitMethod, Learned};
use crate::error::{Error, Result};
use crate::features::{SplitFunction, Vocabulary, floats_of, folds_of, group_keys};

/// With more, the column is hardly one of classes.
const MAX_CLASSES: usize = 10_000;
/// The golden ratio less 1. The fractions of its multiples cover 0 to 1 evenly.
const EVEN_STEP: f64 = 0.618_033_988_749_894_9;

/// A value for each key, in the order in which the keys were first met.
struct ByKey<T> {
    keys: KeyTable,
    values: Vec<T>,
}

impl<T> Default for ByKey<T> {
    fn default() -> Self {
        Self { keys: KeyTable::default(), values: Vec::new() }
    }
}

impl<T> ByKey<T> {
    /// The position of each row's key. `new` makes the value for a key that has none.
    fn positions(&mut self, columns: &[ArrayRef], new: impl Fn() -> T) -> Result<Vec<usize>> {
        let keys = group_keys(columns)?;
        let mut positions = vec![0; keys.len()];
        self.keys.add_all(keys.value_data(), value_ranges(&keys), |row, key| positions[row] = key as usize);
        self.values.resize_with(self.keys.len(), new);
        Ok(positions)
    }

    fn merge<U>(&mut self, later: ByKey<U>, new: impl Fn() -> T, mut add: impl FnMut(&mut T, U)) {
        let (bytes, ranges) = later.keys.keys();
        let mut positions = Vec::with_capacity(later.values.len());
        self.keys.add_all(bytes, ranges, |_, key| positions.push(key as usize));
        self.values.resize_with(self.keys.len(), new);
        positions.into_iter().zip(later.values).for_each(|(at, value)| add(&mut self.values[at], value));
    }

    fn vocabulary(&self) -> Vocabulary {
        let (bytes, ranges) = self.keys.keys();
        let ranges: Vec<_> = ranges.collect();
        Vocabulary::of_index(
            VocabularyIndex::of_ranges(bytes, ranges.into_iter()).expect("the keys are distinct"),
        )
    }
}

/// The input has the values, and then the keys.
pub(super) struct GroupMoments {
    method: FitMethod,
    groups: Mutex<ByKey<Moments>>,
}

impl GroupMoments {
    pub fn new(method: FitMethod) -> Self {
        Self { method, groups: Mutex::default() }
    }
}

impl Study for GroupMoments {
    fn study(self: Arc<Self>, pieces: Vec<ArrayRef>, _: u64) -> Result<Merge> {
        let mut block = ByKey::default();
        for piece in pieces {
            let (input, keys) = piece.as_struct().columns().split_first().expect("there is an input");
            let (values, width) = floats_of(input)?;
            let values = cast(&values, &DataType::Float64)?;
            let null_rows = input.as_fixed_size_list_opt().and_then(Array::nulls);
            for (row, group) in block.positions(keys, || BlockSums::new(width))?.into_iter().enumerate() {
                if null_rows.is_none_or(|nulls| nulls.is_valid(row)) {
                    block.values[group].add(
                        values.as_primitive::<Float64Type>().values(),
                        &[row],
                        self.method.needs_extremes(),
                    );
                }
            }
        }
        Ok(Box::new(move || {
            self.groups.lock().merge(block, Moments::default, |all, own| all.merge(own.finish()));
            Ok(())
        }))
    }

    fn finish(&self) -> Result<Learned> {
        let groups = self.groups.lock();
        let scaling_of = |moments: &Moments| match statistics(&self.method, moments)? {
            Learned::Scaling { center, scale } => Ok::<_, Error>((center, scale)),
            _ => unreachable!("only scalings are fitted by group"),
        };
        let mut all = Moments::default();
        groups.values.iter().for_each(|own| all.merge(own.clone()));
        let overall = scaling_of(&all)?;
        let (mut center, mut scale) = (Vec::new(), Vec::new());
        for moments in groups.values.iter().chain([&all]) {
            let own = scaling_of(moments)?;
            for (at, count) in moments.count.iter().enumerate() {
                let (centers, scales) = if *count > 0.0 { &own } else { &overall };
                center.push(centers[at]);
                scale.push(scales[at]);
            }
        }
        Ok(Learned::Groups { keys: groups.vocabulary(), center, scale })
    }
}

/// The input has the key, the target, and then the numbers that identify the row.
pub(super) struct TargetSums {
    folds: usize,
    /// For each key and fold, the sum of the targets and their count.
    totals: Mutex<ByKey<Vec<(f64, u64)>>>,
}

impl TargetSums {
    pub fn new(folds: usize) -> Self {
        Self { folds, totals: Mutex::default() }
    }
}

impl Study for TargetSums {
    fn study(self: Arc<Self>, pieces: Vec<ArrayRef>, _: u64) -> Result<Merge> {
        let folds = self.folds;
        let no_rows = move || vec![(0.0, 0); folds];
        let mut block = ByKey::default();
        for piece in pieces {
            let columns = piece.as_struct().columns();
            let targets = cast(&columns[1], &DataType::Float64)?;
            let places =
                block.positions(&columns[..1], no_rows)?.into_iter().zip(folds_of(&columns[2..], folds));
            for ((key, fold), target) in places.zip(targets.as_primitive::<Float64Type>()) {
                if let Some(target) = target.filter(|target| !target.is_nan()) {
                    let (sum, count) = &mut block.values[key][fold];
                    (*sum, *count) = (*sum + target, *count + 1);
                }
            }
        }
        let add = |all: &mut Vec<(f64, u64)>, own: Vec<(f64, u64)>| {
            all.iter_mut().zip(own).for_each(|(all, own)| *all = (all.0 + own.0, all.1 + own.1));
        };
        Ok(Box::new(move || {
            self.totals.lock().merge(block, no_rows, add);
            Ok(())
        }))
    }

    fn finish(&self) -> Result<Learned> {
        let totals = self.totals.lock();
        let (sums, counts): (Vec<f64>, Vec<u64>) = totals.values.iter().flatten().copied().unzip();
        if counts.iter().all(|count| *count == 0) {
            return Err(Error::data("the target is missing in every training row"));
        }
        if !sums.iter().sum::<f64>().is_finite() {
            return Err(Error::data("the target is infinite in some row. Drop such rows with WHERE"));
        }
        Ok(Learned::Targets { keys: totals.vocabulary(), sums, counts })
    }
}

/// The input has the class, and then the split's keys. It holds the hash of each distinct key.
pub(super) struct ClassKeys {
    split: Arc<SplitFunction>,
    hashes: Mutex<ByKey<Vec<u64>>>,
}

impl ClassKeys {
    pub fn new(split: Arc<SplitFunction>) -> Self {
        Self { split, hashes: Mutex::default() }
    }
}

fn make_distinct(hashes: &mut Vec<u64>) {
    hashes.sort_unstable();
    hashes.dedup();
}

impl Study for ClassKeys {
    fn study(self: Arc<Self>, pieces: Vec<ArrayRef>, _: u64) -> Result<Merge> {
        let mut block = ByKey::default();
        for piece in pieces {
            let (class, keys) = piece.as_struct().columns().split_at(1);
            for (class, hash) in block.positions(class, Vec::new)?.into_iter().zip(self.split.hashes(keys)?) {
                block.values[class].extend(hash);
            }
        }
        let add = |all: &mut Vec<u64>, own: Vec<u64>| {
            // Repeats are dropped whenever the list would have to grow.
            if all.len() + own.len() > all.capacity() {
                make_distinct(all);
                all.reserve(all.len());
            }
            all.extend(own);
        };
        Ok(Box::new(move || {
            let mut classes = self.hashes.lock();
            classes.merge(block, Vec::new, add);
            match classes.values.len() > MAX_CLASSES {
                false => Ok(()),
                true => Err(Error::data(format!(
                    "stratify in split() has more than the limit of {MAX_CLASSES} values. For a number, use bucketize(y, 10)"
                ))),
            }
        }))
    }

    fn finish(&self) -> Result<Learned> {
        let mut classes = self.hashes.lock();
        classes.values.iter_mut().for_each(make_distinct);
        let mut all = classes.values.concat();
        all.sort_unstable();
        if let Some(pair) = all.windows(2).find(|pair| pair[0] == pair[1]) {
            let its_classes =
                (0..classes.values.len()).filter(|at| classes.values[*at].binary_search(&pair[0]).is_ok());
            let names: Vec<String> = its_classes.take(2).map(|at| excerpt(classes.keys.key(at))).collect();
            return Err(Error::data(format!(
                "one key has both {} for stratify, so its rows could get different splits. Give each key one value, as \
                 with max(y) OVER (PARTITION BY key) in a subquery",
                names.join(" and ")
            )));
        }
        let ends_in = |(class, hashes): (usize, &Vec<u64>)| {
            // If all classes rounded the same way, a split could get no key of any small one.
            let rounding = (0.5 + class as f64 * EVEN_STEP).fract();
            let mut share = 0.0;
            let end_of = |(_, fraction): &(String, f64)| {
                share += fraction;
                hashes.get((share * hashes.len() as f64 + rounding) as usize).copied().unwrap_or(u64::MAX)
            };
            self.split.fractions.iter().map(end_of).collect()
        };
        Ok(Learned::Strata {
            classes: classes.vocabulary(),
            ends: classes.values.iter().enumerate().map(ends_in).collect(),
        })
    }
}
