//! One decompressed page of a column, from which any range of values can be decoded.
//!
//! A page has a *slot* for each row or, in a column of tensors, for each element. It stores a value only for the
//! slots that are not null.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int32Array, StringArray};
use arrow::buffer::{BooleanBuffer, OffsetBuffer};
use arrow::compute::take;
use bytes::Bytes;
use colfeed_tensor::{InstructionSet, expand, prefetch_lines};
use parquet::basic::{Encoding, Type};
use parquet::column::page::Page;
use parquet::errors::Result;
use parquet::schema::types::ColumnDescriptor;

use super::damaged;
use super::hybrid::{Key, Keys, validity};

/// A range is decoded in stretches of this many slots, whose keys and values stay in the CPU's first cache.
const SLOTS_AT_ONCE: usize = 1024;
/// A text up to this length is copied with the bytes after it, which takes one instruction and not a call.
const SHORT_TEXT_BYTES: usize = 16;

enum Values {
    /// Numbers, one after the other.
    Plain(Bytes),
    /// `BYTE_STREAM_SPLIT`: every number's first byte, then every number's second byte, and so on.
    Streams(Bytes),
    Keys(Keys),
    Texts(ArrayRef),
}

/// A page of data, or a dictionary.
pub(super) struct DecodedPage {
    /// `None` if no slot is null.
    valid: Option<BooleanBuffer>,
    values: Values,
}

/// Splits off the levels at the start of a page of version 1, which have their length in front.
fn take_levels(page: &mut Bytes, encoding: Encoding) -> Result<Bytes> {
    let length = page.first_chunk().map(|length| u32::from_le_bytes(*length) as usize);
    let length = length.filter(|length| encoding == Encoding::RLE && 4 + length <= page.len());
    Ok(page.split_to(4 + length.ok_or_else(|| damaged("a page's levels cannot be read"))?).slice(4..))
}

/// Decodes `count` texts, each of which has its length in front.
fn plain_texts(mut page: &[u8], count: usize) -> Result<ArrayRef> {
    let cut_off = || damaged("a page ends within a text");
    let mut bytes = vec![0; page.len().checked_sub(4 * count).ok_or_else(cut_off)? + SHORT_TEXT_BYTES];
    let mut offsets = vec![0; count + 1];
    let mut end = 0;
    for offset in &mut offsets[1..] {
        let (length, rest) = page.split_first_chunk().ok_or_else(cut_off)?;
        let length = u32::from_le_bytes(*length) as usize;
        let out = bytes.get_mut(end..end + length.max(SHORT_TEXT_BYTES)).ok_or_else(cut_off)?;
        match rest.first_chunk::<SHORT_TEXT_BYTES>() {
            Some(padded) if length <= SHORT_TEXT_BYTES => out[..SHORT_TEXT_BYTES].copy_from_slice(padded),
            _ => out[..length].copy_from_slice(rest.get(..length).ok_or_else(cut_off)?),
        }
        (page, end) = (&rest[length..], end + length);
        *offset = end as i32;
    }
    bytes.truncate(end);
    Ok(Arc::new(StringArray::try_new(OffsetBuffer::new(offsets.into()), bytes.into(), None)?))
}

fn count_valid(valid: &BooleanBuffer) -> usize {
    let chunks = valid.bit_chunks();
    InstructionSet::best().vectorise(
        #[inline(always)]
        move || chunks.iter().map(u64::count_ones).sum::<u32>() + chunks.remainder_bits().count_ones(),
    ) as usize
}

/// Fills `out` with the keys from number `first` on, and returns the largest. Fails unless that is below `entries`.
fn checked_keys(keys: &Keys, first: usize, entries: usize, out: &mut [Key]) -> Result<usize> {
    keys.decode(first, out)?;
    let is_empty = out.is_empty();
    let largest = InstructionSet::best().vectorise(
        #[inline(always)]
        move || out.iter().map(|key| u32::from_le_bytes(*key)).fold(0, u32::max) as usize,
    );
    if largest < entries || is_empty {
        Ok(largest)
    } else {
        Err(damaged("a key is past the end of its dictionary"))
    }
}

fn look_up<const N: usize>(entries: &[[u8; N]], keys: &[Key], largest: usize, out: &mut [[u8; N]]) {
    let Some(used) = entries.get(..=largest) else {
        return;
    };
    // Writers number the entries as they meet them. So where values seldom repeat, the keys are mostly runs of the
    // numbers just before the largest, and the entries for the next stretch follow them. Such a dictionary is too
    // large to stay in the cache.
    let likely = largest.saturating_sub(keys.len())..entries.len().min(largest + keys.len());
    prefetch_lines(entries[likely].as_flattened());
    let number = |key: &Key| u32::from_le_bytes(*key) as usize;
    let (groups, rest) = out.as_chunks_mut::<8>();
    InstructionSet::best().vectorise(
        #[inline(always)]
        move || {
            for (out, keys) in groups.iter_mut().zip(keys.as_chunks::<8>().0) {
                let first = number(&keys[0]);
                let is_run = (0..8).fold(0, |differences, at| {
                    differences | u32::from_le_bytes(keys[at]) ^ (first as u32).wrapping_add(at as u32)
                }) == 0;
                match is_run {
                    true => out.copy_from_slice(&used[first..first + 8]),
                    false => (0..8).for_each(|at| out[at] = used[largest.min(number(&keys[at]))]),
                }
            }
        },
    );
    for (out, key) in rest.iter_mut().zip(keys.as_chunks::<8>().1) {
        *out = used[number(key)];
    }
}

/// Decodes `BYTE_STREAM_SPLIT`, from the number at `first` on.
fn join_streams<const N: usize>(stored: &[u8], first: usize, out: &mut [[u8; N]]) {
    InstructionSet::best().vectorise(
        #[inline(always)]
        move || {
            let streams: [&[u8]; N] =
                std::array::from_fn(|byte| &stored[byte * (stored.len() / N) + first..][..out.len()]);
            for (at, out) in out.iter_mut().enumerate() {
                *out = std::array::from_fn(|byte| streams[byte][at]);
            }
        },
    );
}

impl DecodedPage {
    pub fn new(page: Page, column: &ColumnDescriptor) -> Result<Self> {
        let (slots, encoding) = (page.num_values() as usize, page.encoding());
        let (levels, mut stored, encoding) = match page {
            Page::DictionaryPage { buf, .. } => (None, buf, Encoding::PLAIN),
            Page::DataPage { mut buf, def_level_encoding, rep_level_encoding, .. } => {
                // Repetition levels say where lists end, which the width of a tensor says too.
                if column.max_rep_level() > 0 {
                    take_levels(&mut buf, rep_level_encoding)?;
                }
                let levels = (column.max_def_level() > 0).then(|| take_levels(&mut buf, def_level_encoding));
                (levels.transpose()?, buf, encoding)
            }
            Page::DataPageV2 { mut buf, rep_levels_byte_len, def_levels_byte_len, .. } => {
                let (start, length) = (rep_levels_byte_len as usize, def_levels_byte_len as usize);
                if start + length > buf.len() {
                    return Err(damaged("a page is shorter than its levels"));
                }
                let levels = buf.split_to(start + length).slice(start..);
                ((column.max_def_level() > 0).then_some(levels), buf, encoding)
            }
        };
        let valid =
            levels.map_or(Ok(None), |levels| validity(&levels, column.max_def_level() as u32, slots))?;
        let count = valid.as_ref().map_or(slots, BooleanBuffer::count_set_bits);
        let number_bytes = match column.physical_type() {
            Type::INT32 | Type::FLOAT => Some(count * 4),
            Type::INT64 | Type::DOUBLE => Some(count * 8),
            Type::FIXED_LEN_BYTE_ARRAY => Some(count * column.type_length() as usize),
            _ => None,
        };
        let values = match (encoding, number_bytes) {
            (Encoding::RLE_DICTIONARY | Encoding::PLAIN_DICTIONARY, _) => {
                Values::Keys(Keys::new(&stored, count)?)
            }
            (Encoding::PLAIN, None) => Values::Texts(plain_texts(&stored, count)?),
            (Encoding::PLAIN, Some(bytes)) if bytes <= stored.len() => Values::Plain(stored.split_to(bytes)),
            (Encoding::BYTE_STREAM_SPLIT, Some(bytes)) if bytes == stored.len() => Values::Streams(stored),
            _ => return Err(damaged(&format!("a page in the encoding {encoding} does not hold its values"))),
        };
        Ok(Self { valid, values })
    }

    pub fn has_keys(&self) -> bool {
        matches!(self.values, Values::Keys(_))
    }

    /// Which of `slots` are not null, or `None` if the page has no null.
    pub fn valid(&self, slots: &Range<usize>) -> Option<BooleanBuffer> {
        self.valid.as_ref().map(|valid| valid.slice(slots.start, slots.len()))
    }

    /// The number of the first value that belongs to `slot` or to a later one.
    fn first_value(&self, slot: usize) -> usize {
        self.valid(&(0..slot)).map_or(slot, |before| count_valid(&before))
    }

    /// Fills `out` for the slots from `first` on. `decode` has to write the values from some number on, with no gaps.
    fn with_gaps<const N: usize>(
        &self,
        first: usize,
        out: &mut [[u8; N]],
        mut decode: impl FnMut(usize, &mut [[u8; N]]) -> Result<()>,
    ) -> Result<()> {
        let mut next_value = self.first_value(first);
        if self.valid.is_none() {
            let mut stretches = out.chunks_mut(SLOTS_AT_ONCE).zip((next_value..).step_by(SLOTS_AT_ONCE));
            return stretches.try_for_each(|(out, first_value)| decode(first_value, out));
        }
        // `expand` is quickest where it may read 64 values ahead.
        let mut values = [[0; N]; SLOTS_AT_ONCE + 64];
        for (out, first) in out.chunks_mut(SLOTS_AT_ONCE).zip((first..).step_by(SLOTS_AT_ONCE)) {
            let valid = self.valid(&(first..first + out.len())).expect("the page has nulls");
            let count = count_valid(&valid);
            decode(next_value, &mut values[..count])?;
            expand(&values, &valid, out, InstructionSet::best());
            next_value += count;
        }
        Ok(())
    }

    /// Fills `out` with the numbers of the slots from `first` on, as they are stored.
    pub fn numbers<const N: usize>(
        &self,
        first: usize,
        dictionary: Option<&Self>,
        out: &mut [[u8; N]],
    ) -> Result<()> {
        match (&self.values, dictionary.map(|page| &page.values)) {
            (Values::Plain(stored), _) => {
                let numbers = &stored.as_chunks().0[self.first_value(first)..];
                match self.valid(&(first..first + out.len())) {
                    Some(valid) => expand(numbers, &valid, out, InstructionSet::best()),
                    None => out.copy_from_slice(&numbers[..out.len()]),
                }
                Ok(())
            }
            (Values::Streams(stored), _) => self.with_gaps(first, out, |first_value, out| {
                join_streams(stored, first_value, out);
                Ok(())
            }),
            (Values::Keys(encoded), Some(Values::Plain(entries))) => {
                let (entries, mut keys) = (entries.as_chunks().0, [Key::default(); SLOTS_AT_ONCE]);
                self.with_gaps(first, out, |first_value, out| {
                    let keys = &mut keys[..out.len()];
                    let largest = checked_keys(encoded, first_value, entries.len(), keys)?;
                    look_up(entries, keys, largest, out);
                    Ok(())
                })
            }
            _ => Err(damaged("a page has keys, and its column has no dictionary")),
        }
    }

    /// Fills `out` with the keys of the slots from `first` on. Each that is not null is below `entries`.
    pub fn keys(&self, first: usize, entries: usize, out: &mut [Key]) -> Result<()> {
        let Values::Keys(encoded) = &self.values else {
            return Err(damaged("a page has no keys"));
        };
        self.with_gaps(first, out, |first_value, out| {
            checked_keys(encoded, first_value, entries, out).map(drop)
        })
    }

    /// All the texts that the page stores.
    pub fn stored_texts(&self) -> Result<&ArrayRef> {
        match &self.values {
            Values::Texts(texts) => Ok(texts),
            _ => Err(damaged("a page of a text column holds no texts")),
        }
    }

    /// The texts of `slots`, from a page that has no keys.
    pub fn texts(&self, slots: &Range<usize>) -> Result<ArrayRef> {
        let (texts, first_value) = (self.stored_texts()?, self.first_value(slots.start));
        let Some(valid) = self.valid(slots) else {
            return Ok(texts.slice(first_value, slots.len()));
        };
        let mut positions = vec![0; slots.len()];
        valid.set_indices().zip(first_value as i32..).for_each(|(slot, value)| positions[slot] = value);
        let positions = Int32Array::new(positions.into(), Some(valid.into()));
        Ok(take(texts.as_string::<i32>() as &dyn Array, &positions, None)?)
    }
}
