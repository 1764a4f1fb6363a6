//! One decompressed page of a column, from which any range of values can be decoded.
//!
//! A page has a *slot* for each row or, in a column of tensors, for each element. It stores a value only for the
//! slots that are not null.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int32Array, StringArray};
use arrow::buffer::{BooleanBuffer, OffsetBuffer};
use arrow::compute::take;
use arrow::datatypes::ArrowNativeType;
use bytes::Bytes;
use colfeed_tensor::{InstructionSet, set_bits};
use parquet::basic::{Encoding, Type};
use parquet::column::page::Page;
use parquet::errors::Result;
use parquet::schema::types::ColumnDescriptor;

use super::damaged;
use super::hybrid::{Keys, validity};

/// Keys are unpacked in stretches of this many slots, which stay in the CPU's first cache.
const SLOTS_AT_ONCE: usize = 2048;

/// A stored number of `N` bytes, whatever it means.
pub(super) trait Word<const N: usize>: ArrowNativeType {
    fn from_stored(bytes: [u8; N]) -> Self;
}

macro_rules! words {
    ($($word:ty),*) => {$(
        impl Word<{ size_of::<$word>() }> for $word {
            #[inline(always)]
            fn from_stored(bytes: [u8; size_of::<$word>()]) -> Self {
                Self::from_le_bytes(bytes)
            }
        }
    )*};
}

words!(u16, u32, u64);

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
    let mut bytes = Vec::with_capacity(page.len().checked_sub(4 * count).ok_or_else(cut_off)?);
    let mut offsets = Vec::with_capacity(count + 1);
    offsets.push(0);
    for _ in 0..count {
        let (length, rest) = page.split_first_chunk().ok_or_else(cut_off)?;
        let text;
        (text, page) = rest.split_at_checked(u32::from_le_bytes(*length) as usize).ok_or_else(cut_off)?;
        bytes.extend_from_slice(text);
        offsets.push(bytes.len() as i32);
    }
    Ok(Arc::new(StringArray::try_new(OffsetBuffer::new(offsets.into()), bytes.into(), None)?))
}

/// Writes `values` to the slots of `out` that are valid, and zero to the others.
#[inline(always)]
fn spread<T: ArrowNativeType>(
    mut values: impl Iterator<Item = T>,
    valid: Option<&BooleanBuffer>,
    out: &mut [T],
) {
    let Some(valid) = valid else {
        return out.iter_mut().zip(values).for_each(|(slot, value)| *slot = value);
    };
    out.fill(T::default());
    for (bits, out) in valid.bit_chunks().iter_padded().zip(out.chunks_mut(64)) {
        set_bits(bits).zip(&mut values).for_each(|(at, value)| out[at] = value);
    }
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
        self.valid(&(0..slot)).map_or(slot, |before| before.count_set_bits())
    }

    /// Fills `out` with the numbers of the slots from `first` on.
    pub fn numbers<T: Word<N>, const N: usize>(
        &self,
        first: usize,
        dictionary: Option<&Self>,
        out: &mut [T],
    ) -> Result<()> {
        let (valid, first_value) = (self.valid(&(first..first + out.len())), self.first_value(first));
        match (&self.values, dictionary.map(|page| &page.values)) {
            (Values::Plain(stored), _) => {
                let numbers = stored.as_chunks().0[first_value..].iter().map(|bytes| T::from_stored(*bytes));
                vectorised(
                    #[inline(always)]
                    || spread(numbers, valid.as_ref(), out),
                );
            }
            (Values::Streams(stored), _) => {
                let length = stored.len() / N;
                let count = valid.as_ref().map_or(out.len(), BooleanBuffer::count_set_bits);
                vectorised(
                    #[inline(always)]
                    || {
                        let streams: [&[u8]; N] =
                            std::array::from_fn(|byte| &stored[byte * length + first_value..][..count]);
                        let number =
                            |at: usize| T::from_stored(std::array::from_fn(|byte| streams[byte][at]));
                        spread((0..count).map(number), valid.as_ref(), out);
                    },
                );
            }
            (Values::Keys(_), Some(Values::Plain(entries))) => {
                let entries = entries.as_chunks().0;
                self.look_up(first, entries.len(), |key| T::from_stored(entries[key as usize]), out)?;
            }
            _ => return Err(damaged("a page has keys, and its column has no dictionary")),
        }
        Ok(())
    }

    /// Fills `out` with `entry(key)` for the slots from `first` on. The page must have keys.
    #[inline(always)]
    pub fn look_up<T: ArrowNativeType>(
        &self,
        first: usize,
        entries: usize,
        entry: impl Fn(u32) -> T,
        out: &mut [T],
    ) -> Result<()> {
        let Values::Keys(encoded) = &self.values else { unreachable!("the caller has looked") };
        let mut keys = [0; SLOTS_AT_ONCE];
        let mut next_value = self.first_value(first);
        for (out, first) in out.chunks_mut(SLOTS_AT_ONCE).zip((first..).step_by(SLOTS_AT_ONCE)) {
            let valid = self.valid(&(first..first + out.len()));
            let keys = &mut keys[..valid.as_ref().map_or(out.len(), BooleanBuffer::count_set_bits)];
            encoded.decode(next_value, keys)?;
            next_value += keys.len();
            vectorised(
                #[inline(always)]
                || {
                    if !keys.is_empty() && keys.iter().copied().fold(0, u32::max) as usize >= entries {
                        return Err(damaged("a key is past the end of its dictionary"));
                    }
                    spread(keys.iter().map(|key| entry(*key)), valid.as_ref(), out);
                    Ok(())
                },
            )?;
        }
        Ok(())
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
        spread(first_value as i32.., Some(&valid), &mut positions);
        let positions = Int32Array::new(positions.into(), Some(valid.into()));
        Ok(take(texts.as_string::<i32>() as &dyn Array, &positions, None)?)
    }
}

#[inline(always)]
fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    InstructionSet::best().vectorise(work)
}
