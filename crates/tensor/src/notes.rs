//! What was odd about each packed row.
//!
//! A scan packs rows before `WHERE` has seen them. So trouble is noted beside the row, and becomes
//! a warning or an error only if the row reaches the place in the query where `tensor()` stands.

use arrow_array::BinaryArray;

use crate::{CellValue, Element};

/// Positions are elements of the row.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RowNote {
    pub missing: u32,
    pub first_missing: u32,
    pub first_rounded: Option<u32>,
    pub fault: Option<(u32, String)>,
}

impl RowNote {
    const NONE: u32 = u32::MAX;

    fn to_bytes(&self) -> Vec<u8> {
        let (fault_at, fault) = match &self.fault {
            Some((element, message)) => (*element, message.as_str()),
            None => (Self::NONE, ""),
        };
        let rounded = self.first_rounded.unwrap_or(Self::NONE);
        let words = [self.missing, self.first_missing, rounded, fault_at].map(u32::to_le_bytes);
        [words.as_flattened(), fault.as_bytes()].concat()
    }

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
    /// Empty until the first odd cell.
    rows: Vec<RowNote>,
}

impl<T: Element> Notes<T> {
    pub fn new(fill: Option<T>) -> Self {
        let rows = Vec::new();
        Self { fill, rows }
    }

    /// The value to store for `entry`. `describe` gives the message for a cell that is unfit.
    #[inline]
    pub fn settle(
        &mut self,
        entry: CellValue<T>,
        (row, element): (usize, usize),
        describe: impl FnOnce() -> String,
    ) -> T {
        match (entry, self.fill, T::NAN) {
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
                let fault = || (element as u32, Self::explain(entry, describe));
                self.row(row).fault.get_or_insert_with(fault);
                T::default()
            }
        }
    }

    #[cold]
    fn explain(entry: CellValue<T>, describe: impl FnOnce() -> String) -> String {
        let dtype = T::DTYPE;
        match entry {
            CellValue::Missing => "the value is missing, and only a float can be NaN. Drop such rows \
                with WHERE, or give them a value with coalesce() or tensor(..., fill => 0)"
                .to_owned(),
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

    /// One entry a row, null where there is nothing to say.
    pub fn finish(mut self, rows: usize) -> BinaryArray {
        if self.rows.is_empty() {
            return BinaryArray::new_null(rows);
        }
        let clean = RowNote::default();
        self.rows.resize(rows, clean.clone());
        self.rows.iter().map(|note| (*note != clean).then(|| note.to_bytes())).collect()
    }
}
