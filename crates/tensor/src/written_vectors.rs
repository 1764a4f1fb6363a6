//! Reads a vector that is written in one cell of text, such as `[0.5, 1.5]` or `1 2 3 4`.

use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_array::builder::{ListBuilder, StringBuilder};

use crate::{CellValue, is_usual_null, parse_number};

const OPENING: [char; 3] = ['[', '{', '('];
const CLOSING: [char; 3] = [']', '}', ')'];

/// The items of `text`. Inner brackets are passed over, so a matrix gives its rows one after the other.
fn items(text: &str) -> impl Iterator<Item = &str> {
    let is_padding = |c: char| c.is_ascii_whitespace() || OPENING.contains(&c) || CLOSING.contains(&c);
    // Only one kind of separator counts, so that `1,5 2,5` is not taken for four numbers.
    let mark = [',', ';'].into_iter().find(|mark| text.contains(*mark));
    let pieces = text.split(move |c: char| mark.map_or_else(|| is_padding(c), |mark| c == mark));
    pieces
        .map(move |piece| piece.trim_matches(is_padding))
        .filter(move |item| mark.is_some() || !item.is_empty())
}

fn is_bracketed(text: &str) -> bool {
    text.starts_with(OPENING) && text.ends_with(CLOSING)
}

/// Whether the items of `text` can only be read as one run of numbers. That rules out a text that has been cut off,
/// an interval such as `(0, 5]`, Spark's sparse `(5,[2],[1.0])`, and the decimal commas of `52,52, 13,40`.
fn is_regular(text: &str) -> bool {
    let (mut closers, mut item_depth) = (Vec::new(), None);
    let (mut has_tight_comma, mut has_spaced_comma) = (false, false);
    let bytes = text.as_bytes();
    for (at, byte) in bytes.iter().enumerate() {
        match byte {
            b'[' => closers.push(b']'),
            b'{' => closers.push(b'}'),
            b'(' => closers.push(b')'),
            b']' | b'}' | b')' => {
                let is_empty_part = closers.len() > 1 && OPENING.contains(&char::from(bytes[at - 1]));
                if closers.pop() != Some(*byte) || is_empty_part {
                    return false;
                }
            }
            b',' if at > 0 && bytes[at - 1].is_ascii_digit() => {
                has_tight_comma |= bytes.get(at + 1).is_some_and(u8::is_ascii_digit);
                has_spaced_comma |= bytes.get(at + 1) == Some(&b' ');
            }
            b'0'..=b'9' if *item_depth.get_or_insert(closers.len()) != closers.len() => return false,
            _ => {}
        }
    }
    closers.is_empty() && !(has_tight_comma && has_spaced_comma)
}

/// Whether `text` is a vector of numbers, and could not be one number such as `1,5`, `1 200` or `(5)`.
pub fn is_written_vector(text: &str) -> bool {
    /// Judging the start of a long vector is enough.
    const ITEMS_JUDGED: usize = 8;
    let text = text.trim_ascii();
    if !text.starts_with(|c: char| c.is_ascii_digit() || OPENING.contains(&c) || "+-.".contains(c)) {
        return false;
    }
    let items: Vec<&str> = items(text).take(ITEMS_JUDGED).collect();
    let is_number = |item: &&str| parse_number::<f64>(item.as_bytes()) != CellValue::NotANumber;
    let is_item = |item: &&str| is_number(item) || is_usual_null(item.as_bytes());
    if !items.iter().all(is_item) || !items.iter().any(is_number) || !is_regular(text) {
        return false;
    }
    if is_bracketed(text) && !text.starts_with('(') {
        return true;
    }
    let [first, others @ ..] = &items[..] else {
        return false;
    };
    let digits_of = |item: &str| item.bytes().take_while(u8::is_ascii_digit).count();
    let is_grouped = others.split_last().is_some_and(|(last, inner)| {
        let is_group = |item: &&str| matches!(item.len(), 2 | 3) && digits_of(item) == item.len();
        !first.contains('.') && inner.iter().all(is_group) && digits_of(last) == 3
    });
    let has_decimal_comma = others.len() == 1 && text.contains(',') && !others[0].contains('.');
    let could_be_one_number = (is_grouped && items.len() < ITEMS_JUDGED || has_decimal_comma)
        && !text.contains(", ")
        && !text.contains(';');
    !others.is_empty() && !could_be_one_number
}

/// Whether a column of `cells` texts is one of vectors, if `vectors` of them pass [`is_written_vector`]. The others
/// may be vectors that look like one number, as `255 128 100` does.
pub fn are_vectors(vectors: usize, cells: usize) -> bool {
    vectors > 0 && 4 * vectors >= cells
}

/// Turns each text into a list of its items, which are still text. A missing text gives a null list.
pub fn split_vectors<'a>(texts: impl Iterator<Item = Option<&'a str>>) -> ArrayRef {
    let mut lists = ListBuilder::new(StringBuilder::new());
    for text in texts {
        let text =
            text.map(str::trim_ascii).filter(|text| !text.is_empty() && !is_usual_null(text.as_bytes()));
        match text {
            // Such a text stays whole, and so is reported as no number.
            Some(text) if !is_regular(text) => lists.values().append_value(text),
            Some(text) => items(text).for_each(|item| lists.values().append_value(item)),
            None => {}
        }
        lists.append(text.is_some());
    }
    Arc::new(lists.finish())
}
