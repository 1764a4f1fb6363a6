//! Chooses between `.` and `,` as the decimal mark.

use std::collections::HashMap;

use colfeed_common::excerpt;
use colfeed_tensor::InstructionSet;

use super::delimiter::is_number;
use crate::index::CellIndex;
use crate::{Delimiter, Doubt, Syntax, TextChunk};

/// Returns `Some(true)` if `cell` is a number in which `mark` can only be the decimal mark, and
/// `Some(false)` if it may also group thousands, as in `1,234`. Returns `None` if `cell` is not a number
/// with `mark` in it.
pub(super) fn proves_decimal_mark(mark: u8, cell: &[u8]) -> Option<bool> {
    let at = cell.iter().position(|byte| *byte == mark)?;
    let (whole, fraction) = (&cell[..at], &cell[at + 1..]);
    let digits = whole.strip_prefix(b"-").unwrap_or(whole);
    let groups_thousands = fraction.len() == 3 && matches!(digits, [b'1'..=b'9', ..]) && digits.len() <= 3;
    (!fraction.is_empty() && is_number(&[whole, b".", fraction].concat())).then_some(!groups_thousands)
}

pub(super) fn guess_decimal_mark(
    sample: &TextChunk,
    syntax: Syntax,
    file: &str,
    doubts: &mut Vec<Doubt>,
) -> u8 {
    /// After this many cells with a comma or a point, the search ends as soon as either mark is proved.
    const MIN_JUDGED: usize = 4096;
    // Semicolons are what spreadsheets write where the comma is the decimal mark.
    let semicolons = syntax.delimiter == Delimiter::Byte(b';');
    let has = |byte| memchr::memchr(byte, sample.as_bytes()).is_some();
    if syntax.delimiter == Delimiter::Byte(b',') || !(has(b',') || semicolons && has(b'.')) {
        return b'.';
    }
    let mut index = CellIndex::new(sample, syntax, InstructionSet::best());
    // The strongest evidence so far for each mark, in the order `None < Some(false) < Some(true)`.
    let (mut commas, mut points, mut judged) = (None, None, 0);
    'sample: while index.step() {
        let cells = index.rows.iter().flat_map(|row| index.cells(row));
        for cell in cells.filter(|cell| cell.contains(&b',') || cell.contains(&b'.')) {
            commas = commas.max(proves_decimal_mark(b',', syntax.bare(cell)));
            points = points.max(proves_decimal_mark(b'.', syntax.bare(cell)));
            judged += 1;
            if judged >= MIN_JUDGED && commas.max(points) == Some(true) {
                break 'sample;
            }
        }
    }
    let may_group = |mark: char| {
        let message = format!(
            "{file}: took '{mark}' as the decimal mark, but three digits always follow it. If it groups thousands, \
             use read_csv(..., thousands => '{mark}'). If not, use decimal => '{mark}'"
        );
        Doubt::new(format!("thousands {mark}"), message)
    };
    let (mark, doubt) = match (commas, points) {
        (Some(true), None | Some(false)) => (b',', list_doubt(sample, syntax, file)),
        (Some(false), None) if semicolons => (b',', Some(may_group(','))),
        _ => (b'.', (semicolons && points == Some(false)).then(|| may_group('.'))),
    };
    doubts.extend(doubt);
    mark
}

/// What one column's cells say about whether its commas separate the items of lists, such as `3,10`.
#[derive(Default)]
struct ListSigns<'a> {
    /// A cell of two integers with a comma between them, and the length of the second.
    pair: Option<(&'a [u8], usize)>,
    has_lone_integer: bool,
    has_three_items: bool,
    /// Programs that write decimals of several lengths leave out zeros at the end.
    has_several_lengths: bool,
    has_final_zero: bool,
}

/// The warning for decimal commas that could as well separate labels or ids.
fn list_doubt(sample: &TextChunk, syntax: Syntax, file: &str) -> Option<Doubt> {
    /// No label has so many digits, and many fractions do.
    const LONG_FRACTION: usize = 7;
    /// Enough to show each sign.
    const CELLS_JUDGED: usize = 1 << 16;
    let mut columns = HashMap::<usize, ListSigns>::new();
    let mut index = CellIndex::new(sample, syntax, InstructionSet::best());
    let mut judged = 0;
    while judged < CELLS_JUDGED && index.step() {
        for (column, cell) in index.rows.iter().flat_map(|row| index.cells(row).enumerate()) {
            judged += 1;
            let cell = syntax.bare(cell);
            let items: Vec<&[u8]> = cell.split(|byte| *byte == b',').collect();
            let is_item = |item: &&[u8]| {
                (1..LONG_FRACTION).contains(&item.len())
                    && item.iter().all(u8::is_ascii_digit)
                    && !matches!(item, [b'0', _, ..])
            };
            if !items.iter().all(is_item) {
                // A sign, an exponent or a zero after the comma settles it.
                if proves_decimal_mark(b',', cell).is_some() {
                    return None;
                }
                continue;
            }
            let signs = columns.entry(column).or_default();
            match items[..] {
                [_] => signs.has_lone_integer = true,
                [_, second] => {
                    signs.has_several_lengths |=
                        signs.pair.get_or_insert((cell, second.len())).1 != second.len();
                    signs.has_final_zero |= matches!(second, [_, .., b'0']);
                }
                _ => signs.has_three_items = true,
            }
        }
    }
    let is_from_spreadsheet = syntax.delimiter == Delimiter::Byte(b';');
    let lists = columns.iter().filter(|(_, signs)| {
        signs.has_three_items
            || signs.has_several_lengths && signs.has_final_zero
            || signs.has_lone_integer && !is_from_spreadsheet
    });
    let (_, (example, _)) = lists.filter_map(|(column, signs)| Some((column, signs.pair?))).min()?;
    let message = format!(
        "{file}: took {} as a number with a decimal comma. If it is a list, keep it as text with \
         read_csv(..., decimal => '.'). If not, use decimal => ','",
        excerpt(example)
    );
    Some(Doubt::new("list", message))
}
