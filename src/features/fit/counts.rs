//! Counts how often each text occurs, on all the workers at once, and in bounded memory if there is a limit.
//!
//! Each thread counts into a table of its own. When that is no longer small, the thread empties it into the
//! *shards*: shared tables, each for the texts with certain hashes. A shard that outgrows its share of the memory
//! limit is in turn emptied into a temporary file. Counts add up in any order, so none of this changes the result.
//!
//! For a dictionary column, a thread first counts the keys, for as long as its batches have the same dictionary.

use std::cmp::Ordering;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arrow::array::{Array, ArrayRef, AsArray, DictionaryArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int32Type};
use colfeed_tensor::KeyTable;
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::error::{Error, Result};

const SHARDS: usize = 32;
/// A thread's own table is emptied at this size. It would not stay in the CPU's cache anyway, and every thread
/// might come to hold every text.
const MAX_OWN_BYTES: usize = 8 << 20;
/// No table is emptied below this size, however low the limit.
const MIN_TABLE_BYTES: usize = 16 << 10;
/// At most how many times as large a table is as its texts are in the file.
const TABLE_OVERHEAD: usize = 8;
/// With a larger dictionary than this, it is quicker to count the text of each row.
const MAX_ENTRIES_PER_ROW: usize = 64;

#[derive(Default)]
struct CountTable {
    texts: KeyTable,
    counts: Vec<u64>,
}

impl CountTable {
    #[inline(always)]
    fn add_to(counts: &mut Vec<u64>, number: u32, count: u64) {
        match counts.get_mut(number as usize) {
            Some(total) => *total += count,
            None => counts.push(count),
        }
    }

    fn add(&mut self, text: &[u8], count: u64) {
        Self::add_to(&mut self.counts, self.texts.add(text), count);
    }

    fn entries(&self) -> impl Iterator<Item = (&[u8], u64)> {
        self.counts.iter().enumerate().map(|(number, count)| (self.texts.key(number), *count))
    }

    fn bytes(&self) -> usize {
        self.texts.allocated_bytes() + self.counts.capacity() * size_of::<u64>()
    }
}

/// What one thread has counted, and not yet shared out.
#[derive(Default)]
struct OwnCounts {
    table: CountTable,
    /// The entries of the last dictionary that the thread has met, and how often it has met each since.
    by_key: Option<(ArrayRef, Vec<u64>)>,
}

impl OwnCounts {
    /// Moves the counts by key into the table. An entry that no row has used stays out of it.
    fn finish_dictionary(&mut self) -> Result<()> {
        let Some((entries, by_key)) = self.by_key.take() else {
            return Ok(());
        };
        let entries = cast(&entries, &DataType::Utf8)?;
        let entries = entries.as_string::<i32>();
        let used: Vec<usize> =
            (0..by_key.len()).filter(|key| by_key[*key] > 0 && entries.is_valid(*key)).collect();
        let offsets = entries.value_offsets();
        let texts = used.iter().map(|key| offsets[*key] as usize..offsets[key + 1] as usize);
        let CountTable { texts: table, counts } = &mut self.table;
        table.add_all(entries.value_data(), texts, |at, number| {
            CountTable::add_to(counts, number, by_key[used[at]])
        });
        Ok(())
    }
}

#[derive(Default)]
struct Shard {
    table: CountTable,
    /// The parts of the temporary file that hold this shard's earlier counts.
    spilled: Vec<Range<u64>>,
}

/// A text that may get into the vocabulary.
struct Candidate {
    /// The first bytes of `text`, as a number that sorts like them. It saves most comparisons a cache miss.
    prefix: u64,
    text: String,
    count: u64,
}

impl Candidate {
    fn new(text: &[u8], count: u64) -> Self {
        let prefix = u64::from_be_bytes(std::array::from_fn(|at| text.get(at).copied().unwrap_or(0)));
        Self { prefix, text: String::from_utf8_lossy(text).into_owned(), count }
    }

    fn by_text(&self, other: &Self) -> Ordering {
        self.prefix.cmp(&other.prefix).then_with(|| self.text.cmp(&other.text))
    }
}

/// The best texts so far.
struct Selection {
    min_count: u64,
    max_size: usize,
    candidates: Vec<Candidate>,
}

impl Selection {
    fn offer(&mut self, table: &CountTable) {
        for (text, count) in table.entries() {
            if count >= self.min_count {
                self.candidates.push(Candidate::new(text, count));
                if self.candidates.len() > self.max_size.saturating_mul(2) {
                    self.prune();
                }
            }
        }
    }

    /// Keeps the most frequent texts, with ties broken by text.
    fn prune(&mut self) {
        if self.candidates.len() > self.max_size {
            let by_rank = |one: &Candidate, other: &Candidate| {
                other.count.cmp(&one.count).then_with(|| one.by_text(other))
            };
            let (_, best_dropped, _) = self.candidates.select_nth_unstable_by(self.max_size, by_rank);
            self.min_count = best_dropped.count;
            self.candidates.truncate(self.max_size);
        }
    }
}

/// The counts of one vocabulary's fit.
pub(super) struct TextCounts {
    /// One for each worker, and a last for the query thread.
    own: Vec<Mutex<OwnCounts>>,
    shards: Vec<Mutex<Shard>>,
    max_own_bytes: usize,
    max_shard_bytes: usize,
    spill: Mutex<Option<File>>,
}

/// A panic fails the whole fit, so what it left half done is never used.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn cannot_spill(cause: io::Error) -> Error {
    let folder = std::env::temp_dir();
    let subject =
        format!("a vocabulary's counts passed the memory limit, and cannot spill to {}", folder.display());
    Error::io_message(subject, format!("{cause}. Set TMPDIR to a folder with room")).caused_by(cause)
}

impl TextCounts {
    /// `memory` is the bytes that these counts may take.
    pub fn new(workers: usize, memory: Option<usize>) -> Self {
        // Each of the two kinds gets half, and a table is measured only after it has doubled.
        let share =
            |tables: usize| memory.map_or(usize::MAX, |bytes| (bytes / 4 / tables).max(MIN_TABLE_BYTES));
        Self {
            own: (0..=workers).map(|_| Mutex::default()).collect(),
            shards: (0..SHARDS).map(|_| Mutex::default()).collect(),
            max_own_bytes: share(workers + 1).min(MAX_OWN_BYTES),
            max_shard_bytes: share(SHARDS),
            spill: Mutex::default(),
        }
    }

    /// Lets `count` add to this thread's own counts, and shares those out if they have grown too large.
    fn with_own(&self, count: impl FnOnce(&mut OwnCounts) -> Result<()>) -> Result<()> {
        let thread = rayon::current_thread_index().unwrap_or(usize::MAX).min(self.own.len() - 1);
        let mut own = lock(&self.own[thread]);
        count(&mut own)?;
        if own.table.bytes() > self.max_own_bytes {
            self.share_out(&std::mem::take(&mut own.table))
        } else {
            Ok(())
        }
    }

    /// Counts `texts`, which are ranges of `bytes`.
    pub fn add(&self, bytes: &[u8], texts: impl Iterator<Item = Range<usize>>) -> Result<()> {
        self.with_own(|own| {
            let CountTable { texts: table, counts } = &mut own.table;
            table.add_all(bytes, texts, |_, number| CountTable::add_to(counts, number, 1));
            Ok(())
        })
    }

    /// Whether [`Self::add_keys`] suits `column`. It makes a counter for each entry, perhaps for this batch alone.
    pub fn is_worth_counting_by_key(column: &DictionaryArray<Int32Type>) -> bool {
        column.values().len() <= MAX_ENTRIES_PER_ROW * column.len()
    }

    /// Counts the `entries` of a dictionary that have these `keys`.
    pub fn add_keys(&self, entries: &ArrayRef, keys: impl Iterator<Item = i32>) -> Result<()> {
        self.with_own(|own| {
            if own.by_key.as_ref().is_some_and(|(last, _)| !Arc::ptr_eq(last, entries)) {
                own.finish_dictionary()?;
            }
            let (_, by_key) = own.by_key.get_or_insert_with(|| (entries.clone(), vec![0; entries.len()]));
            keys.for_each(|key| by_key[key as usize] += 1);
            Ok(())
        })
    }

    fn share_out(&self, table: &CountTable) -> Result<()> {
        let mut by_shard = vec![Vec::new(); SHARDS];
        for (text, count) in table.entries() {
            by_shard[xxh3_64_with_seed(text, 1) as usize % SHARDS].push((text, count));
        }
        for (shard, entries) in self.shards.iter().zip(by_shard) {
            let mut shard = lock(shard);
            entries.into_iter().for_each(|(text, count)| shard.table.add(text, count));
            if shard.table.bytes() > self.max_shard_bytes {
                self.spill(&mut shard).map_err(cannot_spill)?;
            }
        }
        Ok(())
    }

    /// Writes each entry as its count and its length, both little-endian `u64`s, and then its text.
    fn spill(&self, shard: &mut Shard) -> io::Result<()> {
        let mut records = Vec::new();
        for (text, count) in std::mem::take(&mut shard.table).entries() {
            records.extend_from_slice([count, text.len() as u64].map(u64::to_le_bytes).as_flattened());
            records.extend_from_slice(text);
        }
        let mut spill = lock(&self.spill);
        let file = match &mut *spill {
            Some(file) => file,
            None => spill.insert(tempfile::tempfile()?),
        };
        let start = file.stream_position()?;
        file.write_all(&records)?;
        shard.spilled.push(start..start + records.len() as u64);
        Ok(())
    }

    /// Adds up a shard that has spilled. If its texts do not fit in memory together, it takes several passes,
    /// each over those with certain hashes.
    fn read_back(&self, shard: &mut Shard, selection: &mut Selection) -> io::Result<()> {
        self.spill(shard)?;
        let spill = lock(&self.spill);
        let file = spill.as_ref().expect("written above");
        let spilled: u64 = shard.spilled.iter().map(|range| range.end - range.start).sum();
        let passes = (spilled * TABLE_OVERHEAD as u64)
            .div_ceil(self.max_shard_bytes.saturating_mul(2 * SHARDS) as u64);
        for pass in 0..passes {
            let mut table = CountTable::default();
            for range in &shard.spilled {
                let mut records = vec![0; (range.end - range.start) as usize];
                file.read_exact_at(&mut records, range.start)?;
                let mut rest = &records[..];
                while let Some((header, after)) = rest.split_first_chunk::<16>() {
                    let [count, length] = [0, 1].map(|at| u64::from_le_bytes(header.as_chunks().0[at]));
                    let text;
                    (text, rest) = after.split_at(length as usize);
                    if xxh3_64_with_seed(text, 2) % passes == pass {
                        table.add(text, count);
                    }
                }
            }
            selection.offer(&table);
        }
        Ok(())
    }

    /// The texts that occur at least `min_count` times, or the `max_size` most frequent of them, in order of
    /// text. Call it on a worker, so that it can use the others.
    pub fn most_frequent(&self, min_count: u64, max_size: Option<usize>) -> Result<Vec<String>> {
        self.own.par_iter().try_for_each(|own| {
            let mut own = std::mem::take(&mut *lock(own));
            own.finish_dictionary().and_then(|()| self.share_out(&own.table))
        })?;
        let new_selection =
            || Selection { min_count, max_size: max_size.unwrap_or(usize::MAX), candidates: Vec::new() };
        let take_shard = |shard| -> Shard { std::mem::take(&mut lock(shard)) };
        let mut all = new_selection();
        if self.max_shard_bytes == usize::MAX {
            let select = |shard| {
                let mut selection = new_selection();
                selection.offer(&take_shard(shard).table);
                selection.candidates
            };
            all.candidates = self.shards.par_iter().flat_map_iter(select).collect();
        } else {
            // One shard at a time keeps to the limit.
            for mut shard in self.shards.iter().map(take_shard) {
                match shard.spilled.is_empty() {
                    true => all.offer(&shard.table),
                    false => self.read_back(&mut shard, &mut all).map_err(cannot_spill)?,
                }
            }
        }
        all.prune();
        all.candidates.par_sort_unstable_by(Candidate::by_text);
        Ok(all.candidates.into_iter().map(|candidate| candidate.text).collect())
    }
}
