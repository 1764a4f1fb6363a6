//! Notes on what was odd about each packed row.
//!
//! A scan packs rows before `WHERE` has seen them, so it must not fail on a bad cell. It writes a *note*
//! beside the row. The note becomes a warning or an error only if the row reaches the point in the query
//! where `tensor()` stands.

use arrow_array::BinaryArray;
use arrow_buffer::{BooleanBuffer, OffsetBuffer};

use crate::{CellValue, Element, InstructionSet};

/// What was odd about one packed row. Each position is the index of an element in the row.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RowNote {
    /// How many cells were missing and became NaN. Those that took a fill are not counted.
    pub missing: u32,
    /// The position of the first such cell. It has no meaning if `missing` is 0.
    pub first_missing: u32,
    /// The position of the first integer that the float type could not hold exactly.
    pub first_rounded: Option<u32>,
    /// The position of the first cell that cannot be an element at all, and the message for the error.
    pub fault: Option<(u32, String)>,
}

impl RowNote {
    /// Stands for an absent position in the encoded form.
    const NONE: u32 = u32::MAX;

    /// Appends the note as four little-endian `u32`s, in the order of the fields, and then the fault's
    /// message.
    fn encode(&self, bytes: &mut Vec<u8>) {
        let fault_at = self.fault.as_ref().map_or(Self::NONE, |(element, _)| *element);
        let rounded = self.first_rounded.unwrap_or(Self::NONE);
        let words = [self.missing, self.first_missing, rounded, fault_at].map(u32::to_le_bytes);
        bytes.extend_from_slice(words.as_flattened());
        if let Some((_, message)) = &self.fault {
            bytes.extend_from_slice(message.as_bytes());
        }
    }

    fn is_blank(&self) -> bool {
        self.missing == 0 && self.first_rounded.is_none() && self.fault.is_none()
    }

    /// Decodes an entry of [`crate::Packed::notes`]. It panics if there are fewer than 16 bytes.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let word = |at: usize| u32::from_le_bytes(bytes.as_chunks().0[at]);
        let some = |at: usize| Some(word(at)).filter(|word| *word != Self::NONE);
        Self {
            missing: word(0),
            first_missing: word(1),
            first_rounded: some(2),
            fault: some(3).map(|at| (at, String::from_utf8_lossy(&bytes[16..]).into_owned())),
        }
    }
}

/// Applies the rules for missing and unfit cells, and collects the notes.
pub struct Notes<T> {
    fill: Option<T>,
    /// The notes by row, up to the last row that has one. With no odd cell, nothing is allocated.
    rows: Vec<RowNote>,
}

impl<T: Element> Notes<T> {
    pub fn new(fill: Option<T>) -> Self {
        let rows = Vec::new();
        Self { fill, rows }
    }

    /// Returns the element to store for `cell`, and notes anything odd about it. A cell that cannot be an
    /// element is stored as zero, and `describe` gives the text for its fault: the value if it does not
    /// fit, or the whole message if it is no number.
    #[inline]
    pub fn resolve(
        &mut self,
        cell: CellValue<T>,
        (row, element): (usize, usize),
        describe: impl FnOnce() -> String,
    ) -> T {
        match (cell, self.fill, T::NAN) {
            (CellValue::Value(value), ..) | (CellValue::Missing, Some(value), _) => value,
            (CellValue::Rounded(value), ..) => {
                self.row(row).first_rounded.get_or_insert(element as u32);
                value
            }
            (CellValue::Missing, None, Some(nan)) => {
                let note = self.row(row);
                if note.missing == 0 {
                    note.first_missing = element as u32;
                }
                note.missing += 1;
                nan
            }
            _ => {
                let fault = || (element as u32, Self::explain(cell, describe));
                self.row(row).fault.get_or_insert_with(fault);
                T::default()
            }
        }
    }

    pub(crate) fn fill(&self) -> Option<T> {
        self.fill
    }

    /// What a missing cell becomes, or `None` if it is a fault. A caller that stores this itself, and not
    /// through [`Self::resolve`], must then call [`Self::note_gaps`].
    pub fn gap(&self) -> Option<T> {
        self.fill.or(T::NAN)
    }

    /// Notes the missing cells of whole rows at once. `elements` starts with the row `first_row`.
    pub fn note_gaps(&mut self, elements: &[T], first_row: usize, width: usize) {
        if self.fill.is_some() || T::NAN.is_none() {
            return;
        }
        // Only a missing cell becomes NaN, which is the one value that cannot be compared with itself.
        let is_nan = |element: &T| element.partial_cmp(element).is_none();
        InstructionSet::best().vectorise(
            #[inline(always)]
            || {
                for (row, elements) in (first_row..).zip(elements.chunks_exact(width)) {
                    let missing: u32 = elements.iter().map(|element| u32::from(is_nan(element))).sum();
                    if missing > 0 {
                        let note = self.row(row);
                        note.missing = missing;
                        // Testing whole groups first lets the search be vectorised too.
                        let is_whole = |group: &&[T; 16]| {
                            group.iter().map(|own| u32::from(is_nan(own))).sum::<u32>() == 0
                        };
                        let skipped = 16 * elements.as_chunks().0.iter().take_while(is_whole).count();
                        note.first_missing =
                            (skipped + elements[skipped..].iter().position(is_nan).unwrap_or(0)) as u32;
                    }
                }
            },
        );
    }

    #[cold]
    fn explain(cell: CellValue<T>, describe: impl FnOnce() -> String) -> String {
        let dtype = T::DTYPE;
        match cell {
            CellValue::Missing => "the value is missing, and only a float can be NaN. Drop such rows \
                with WHERE, or give them a value with coalesce() or tensor(..., fill => 0)"
                .to_owned(),
            CellValue::DoesNotFit if dtype == crate::Dtype::Float64 => {
                format!("{} does not fit {dtype}", describe())
            }
            CellValue::DoesNotFit => format!(
                "{} does not fit {dtype}. Choose another type with tensor(..., dtype => 'float64')",
                describe()
            ),
            _ => describe(),
        }
    }

    #[inline]
    fn row(&mut self, row: usize) -> &mut RowNote {
        if self.rows.len() <= row {
            self.rows.resize(row + 1, RowNote::default());
        }
        &mut self.rows[row]
    }

    /// The encoded note of each of `rows` rows, with null for a row that has none.
    pub fn finish(mut self, rows: usize) -> BinaryArray {
        if self.rows.is_empty() {
            return BinaryArray::new_null(rows);
        }
        self.rows.resize(rows, RowNote::default());
        let mut bytes = Vec::new();
        let offsets = OffsetBuffer::from_lengths(self.rows.iter().map(|note| {
            let before = bytes.len();
            if !note.is_blank() {
                note.encode(&mut bytes);
            }
            bytes.len() - before
        }));
        let present = BooleanBuffer::collect_bool(rows, |row| !self.rows[row].is_blank());
        BinaryArray::new(offsets, bytes.into(), Some(present.into()))
    }
}
