//! Counts how often each text occurs, on all the workers at once, and in bounded memory if there is a limit.
//!
//! Each thread counts into a table of its own. When that is no longer small, the thread empties it into the
//! *shards*: shared tables, each for the texts with certain hashes. A shard that outgrows its share of the memory
//! limit is in turn emptied into a temporary file. Counts add up in any order, so none of this changes the result.
//!
//! For a dictionary column, the threads first count the keys together. Each entry that some row has used is then
//! counted as a text once, when the dictionary has gone out of use.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arrow::array::{Array, ArrayRef, DictionaryArray};
use arrow::datatypes::Int32Type;
use colfeed_tensor::{KeyTable, VocabularyIndex, as_keys, value_ranges};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::selection::Selection;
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
/// Batches are counted a little out of order, so the keys of this many dictionaries are counted at a time.
const OPEN_DICTIONARIES: usize = 2;
/// The entries of a dictionary of this size go straight to the shards, since they would crowd a thread's own table.
const LARGE_DICTIONARY: usize = 4096;

/// Where a text is in some bytes, and how often it occurs.
type Entry = (Range<usize>, u64);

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

    /// Adds `entries`, whose texts are ranges of `bytes`.
    fn add_all(&mut self, bytes: &[u8], entries: &[Entry]) {
        let Self { texts, counts } = self;
        let ranges = entries.iter().map(|(text, _)| text.clone());
        texts.add_all(bytes, ranges, |at, number| Self::add_to(counts, number, entries[at].1));
    }

    fn entries(&self) -> impl Iterator<Item = (&[u8], u64)> {
        self.counts.iter().enumerate().map(|(number, count)| (self.texts.key(number), *count))
    }

    fn bytes(&self) -> usize {
        self.texts.allocated_bytes() + self.counts.capacity() * size_of::<u64>()
    }
}

/// The entries of a dictionary, and how many rows have had each so far.
struct KeyCounts {
    entries: ArrayRef,
    counts: Vec<u64>,
}

#[derive(Default)]
struct Shard {
    table: CountTable,
    /// The parts of the temporary file that hold this shard's earlier counts.
    spilled: Vec<Range<u64>>,
}

/// The counts of one vocabulary's fit.
pub(super) struct TextCounts {
    /// One for each worker, and a last for the query thread.
    own: Vec<Mutex<CountTable>>,
    /// The latest dictionaries, with the oldest first.
    dictionaries: Mutex<VecDeque<KeyCounts>>,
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
            dictionaries: Mutex::default(),
            shards: (0..SHARDS).map(|_| Mutex::default()).collect(),
            max_own_bytes: share(workers + 1).min(MAX_OWN_BYTES),
            max_shard_bytes: share(SHARDS),
            spill: Mutex::default(),
        }
    }

    /// Lets `count` add to this thread's own table, and shares that out if it has grown too large.
    fn with_own(&self, count: impl FnOnce(&mut CountTable)) -> Result<()> {
        let thread = rayon::current_thread_index().unwrap_or(usize::MAX).min(self.own.len() - 1);
        let mut own = lock(&self.own[thread]);
        count(&mut own);
        if own.bytes() > self.max_own_bytes {
            self.share_out_table(&std::mem::take(&mut own))
        } else {
            Ok(())
        }
    }

    /// Counts `texts`, which are ranges of `bytes`.
    pub fn add(&self, bytes: &[u8], texts: impl Iterator<Item = Range<usize>>) -> Result<()> {
        self.with_own(|CountTable { texts: table, counts }| {
            table.add_all(bytes, texts, |_, number| CountTable::add_to(counts, number, 1));
        })
    }

    /// Whether [`Self::add_keys`] suits `column`. It makes a counter for each entry, perhaps for this batch alone.
    /// Only text will do, because a number is spelled one way in a dictionary column and another in a plain one.
    pub fn is_worth_counting_by_key(column: &DictionaryArray<Int32Type>) -> bool {
        column.values().data_type().is_string() && column.values().len() <= MAX_ENTRIES_PER_ROW * column.len()
    }

    /// Counts the `entries` of a dictionary that have these `keys`.
    pub fn add_keys(&self, entries: &ArrayRef, keys: impl Iterator<Item = i32>) -> Result<()> {
        let mut open = lock(&self.dictionaries);
        let at = open.iter().position(|own| Arc::ptr_eq(&own.entries, entries)).unwrap_or_else(|| {
            open.push_back(KeyCounts { entries: entries.clone(), counts: vec![0; entries.len()] });
            open.len() - 1
        });
        let counts = &mut open[at].counts[..];
        keys.for_each(|key| counts[key as usize] += 1);
        let oldest = if open.len() > OPEN_DICTIONARIES { open.pop_front() } else { None };
        drop(open);
        oldest.map_or(Ok(()), |oldest| self.add_used_entries(oldest))
    }

    /// An entry that no row has used stays out of the counts, and so out of the vocabulary.
    fn add_used_entries(&self, KeyCounts { entries, counts }: KeyCounts) -> Result<()> {
        let entries = as_keys(&entries)?;
        let has_repeats = counts.iter().any(|count| *count > 1);
        let all = value_ranges(&entries).zip(counts).enumerate();
        let used = all.filter(|(at, (_, count))| *count > 0 && entries.is_valid(*at)).map(|(_, entry)| entry);
        // A scan gives text that is stored plainly as a dictionary with an entry for each row, of which many may be equal.
        if entries.len() >= LARGE_DICTIONARY && has_repeats {
            return self.share_out(entries.value_data(), used);
        }
        self.with_own(|own| own.add_all(entries.value_data(), &used.collect::<Vec<_>>()))
    }

    fn share_out_table(&self, table: &CountTable) -> Result<()> {
        let (bytes, texts) = table.texts.keys();
        self.share_out(bytes, texts.zip(table.counts.iter().copied()))
    }

    fn share_out(&self, bytes: &[u8], entries: impl Iterator<Item = Entry>) -> Result<()> {
        let room = entries.size_hint().1.unwrap_or(0) * 5 / (4 * SHARDS);
        let mut by_shard: Vec<Vec<Entry>> = (0..SHARDS).map(|_| Vec::with_capacity(room)).collect();
        for (text, count) in entries {
            by_shard[xxh3_64_with_seed(&bytes[text.clone()], 1) as usize % SHARDS].push((text, count));
        }
        for (shard, entries) in self.shards.iter().zip(by_shard) {
            let mut shard = lock(shard);
            shard.table.add_all(bytes, &entries);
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
            selection.offer(table.entries());
        }
        Ok(())
    }

    /// The texts that occur at least `min_count` times, or the `max_size` most frequent of them, in order of
    /// text. Call it on a worker, so that it can use the others.
    pub fn most_frequent(&self, min_count: u64, max_size: Option<usize>) -> Result<VocabularyIndex> {
        let open = std::mem::take(&mut *lock(&self.dictionaries));
        open.into_iter().try_for_each(|counts| self.add_used_entries(counts))?;
        self.own.par_iter().try_for_each(|own| self.share_out_table(&std::mem::take(&mut lock(own))))?;
        let mut selection = Selection::new(min_count, max_size);
        for shard in &self.shards {
            let mut shard = std::mem::take(&mut *lock(shard));
            match shard.spilled.is_empty() {
                true => selection.offer(shard.table.entries()),
                false => self.read_back(&mut shard, &mut selection).map_err(cannot_spill)?,
            }
        }
        Ok(selection.finish())
    }
}
