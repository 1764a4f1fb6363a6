//! Tests other quotes, escapes and long delimiters against a twin that reads one byte at a time, and against a
//! writer.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int64Type};
use colfeed_tensor::{Buckets, Dtype, InstructionSet, OutputPool, Packing, ScanProjection, elements_of};
use proptest::prelude::*;
use proptest::sample::select;

use crate::index::CellIndex;
use crate::twin_tests::{check_windows_in, chunks_in, config, layout};
use crate::*;

type Rows = Vec<Vec<Vec<u8>>>;

fn dialects() -> impl Strategy<Value = Dialect> {
    let delimiters = select(vec![",", "\\t", "::", ":|:", " : ", "§", "::::::::::::::::"]);
    let quotings = select(vec![
        (Some(b'"'), None),
        (Some(b'"'), Some(b'\\')),
        (Some(b'\''), None),
        (Some(b'\''), Some(b'\\')),
        (None, None),
    ]);
    (delimiters, quotings).prop_map(|(delimiter, (quote, escape))| {
        let delimiter = Delimiter::named(delimiter).unwrap();
        Dialect { syntax: Syntax { delimiter, quote, escape }, ..Dialect::new(delimiter) }
    })
}

fn delimiter_of(dialect: &Dialect) -> String {
    dialect.syntax.delimiter.name().replace("\\t", "\t")
}

/// Each row's cells as they are written, or `None` if the text ends inside quotes.
fn slow_rows(text: &[u8], dialect: &Dialect) -> Option<Rows> {
    let Syntax { quote, escape, .. } = dialect.syntax;
    let (text, delimiter) = ([text, b"\n"].concat(), delimiter_of(dialect));
    let (mut rows, mut row, mut cell) = (Vec::new(), Vec::new(), Vec::<u8>::new());
    let (mut at, mut in_quotes, mut has_just_closed, mut in_comment) = (0, false, false, false);
    while let Some(&byte) = text.get(at) {
        let is_line_end = matches!(byte, b'\r' | b'\n');
        let follows_closing = std::mem::take(&mut has_just_closed);
        let next = text.get(at + 1).copied();
        in_comment = !is_line_end
            && (in_comment || row.is_empty() && cell.is_empty() && Some(byte) == dialect.comment);
        if in_comment {
        } else if Some(byte) == escape && (next == quote || next == escape) {
            cell.extend(&text[at..at + 2]);
            at += 1;
        } else if Some(byte) == quote {
            has_just_closed = in_quotes;
            in_quotes =
                !in_quotes && (follows_closing || cell.iter().all(|byte| matches!(byte, b' ' | b'\t')));
            cell.push(byte);
        } else if !in_quotes && text[at..].starts_with(delimiter.as_bytes()) {
            row.push(std::mem::take(&mut cell));
            at += delimiter.len() - 1;
        } else if in_quotes || !is_line_end {
            cell.push(byte);
        } else if !row.is_empty() || !cell.is_empty() {
            row.push(std::mem::take(&mut cell));
            rows.push(std::mem::take(&mut row));
        }
        at += 1;
    }
    (!in_quotes).then_some(rows)
}

fn fast_rows(text: &[u8], dialect: &Dialect, bytes: usize, instruction_set: InstructionSet) -> Option<Rows> {
    let mut rows = Vec::new();
    for chunk in chunks_in(dialect, text, bytes, instruction_set).ok()? {
        let mut index = CellIndex::new(&chunk, dialect.syntax, instruction_set);
        while index.step() {
            let kept = index.rows.iter().filter(|row| Some(index.line(row)[0]) != dialect.comment);
            rows.extend(kept.map(|row| index.cells(row).map(<[u8]>::to_vec).collect()));
        }
    }
    Some(rows)
}

/// Writes `text` as a cell, with quotes where it needs them or `always`.
fn written(text: &str, dialect: &Dialect, always: bool) -> String {
    let Some(quote) = dialect.syntax.quote.map(char::from) else {
        return text.to_owned();
    };
    let escaped = match dialect.syntax.escape {
        Some(_) => text.replace('\\', "\\\\").replace(quote, &format!("\\{quote}")),
        None => text.replace(quote, &format!("{quote}{quote}")),
    };
    if always || !text.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c)) {
        format!("{quote}{escaped}{quote}")
    } else {
        escaped
    }
}

proptest! {
    #![proptest_config(config(3000))]

    #[test]
    fn any_text_is_cut_as_the_twin_cuts_it(
        mut dialect in dialects(),
        pieces in prop::collection::vec("D|D|[\"']|\\\\{1,3}|[:| \t§#]|\r?\n|a{1,70}|\\\\{60,70}", 0..120),
        has_comments: bool,
        bytes in 1..300usize,
    ) {
        dialect.comment = has_comments.then_some(b'#');
        let text = pieces.concat().replace('D', &delimiter_of(&dialect));
        let expected = slow_rows(text.as_bytes(), &dialect);
        for instruction_set in InstructionSet::available() {
            prop_assert_eq!(&fast_rows(text.as_bytes(), &dialect, bytes, instruction_set), &expected);
        }
    }
}

proptest! {
    #![proptest_config(config(200))]

    #[test]
    fn written_rows_read_back(
        dialect in dialects(),
        texts in prop::collection::vec("[a-z]{1,40}|[a\"'\\\\:,\t\n§ ]{1,9}", 1..40),
        (rows, always, bytes, early) in (1..900usize, any::<bool>(), 100..40_000usize, 0..300u64),
    ) {
        let text_of = |row: usize| match dialect.syntax.quote {
            Some(_) => texts[row % texts.len()].clone(),
            None => format!("\"{row}'\\"),
        };
        let line = |row: usize| {
            let cells = [row.to_string(), text_of(row), format!("-{row}.5"), text_of(row + 1), (3 * row).to_string()];
            cells.map(|cell| written(&cell, &dialect, always)).join(&delimiter_of(&dialect)) + "\r\n"
        };
        let file: String = (0..rows).map(line).collect();
        let size = ChunkSize { bytes, ..ChunkSize::at_multiples_of(1) };
        check_windows_in(&dialect, file.as_bytes(), size, |start| start.saturating_sub(early)..start + bytes as u64);

        let (buckets, packing) = (Buckets::new(1000), Packing { dtype: Dtype::Float64, fill: None });
        let projections =
            vec![ScanProjection::Column(1), ScanProjection::Hashed(vec![3], buckets), ScanProjection::Tensor(vec![0, 2, 4], packing)];
        let types = vec![ColumnType { kind: ColumnKind::Text, basis: TypeBasis::Sampled }; 5];
        let mut decoder = Decoder::new(Arc::new(FileLayout { dialect: dialect.clone(), ..layout(5) }), types, projections);
        for instruction_set in InstructionSet::available() {
            decoder.instruction_set = instruction_set;
            let mut row = 0;
            for chunk in chunks_in(&dialect, file.as_bytes(), bytes, instruction_set).unwrap() {
                let arrays = decoder.decode(&chunk, &OutputPool::default()).unwrap().arrays;
                let ids = elements_of(arrays[1].as_struct().column(0)).as_primitive::<Int64Type>();
                let numbers = elements_of(arrays[2].as_struct().column(0)).as_primitive::<Float64Type>();
                for (at, text) in arrays[0].as_string::<i32>().iter().enumerate() {
                    prop_assert_eq!(text.unwrap(), text_of(row));
                    prop_assert_eq!(ids.value(at), buckets.id(text_of(row + 1).as_bytes()));
                    let id = row as f64;
                    prop_assert_eq!(&numbers.values()[3 * at..][..3], [id, -id - 0.5, 3.0 * id]);
                    row += 1;
                }
            }
            prop_assert_eq!(row, rows);
        }
    }

    #[test]
    fn grouped_digits_give_the_number(whole in -999_999_999_999i64..999_999_999_999, marks in select(vec![(",", '.'), (".", ','), ("\u{202f}", ','), ("'", '.')])) {
        let digits = whole.abs().to_string();
        let groups: Vec<&str> = digits.as_bytes().rchunks(3).rev().map(|group| str::from_utf8(group).unwrap()).collect();
        let text = format!("{}{}", if whole < 0 { "-" } else { "" }, groups.join(marks.0));
        let thousands = Some(if marks.0.is_ascii() { marks.0.as_bytes()[0] } else { b' ' });
        let dialect = Dialect { thousands, decimal: marks.1 as u8, ..Dialect::new(Delimiter::Spaces) };
        prop_assert_eq!(cell::integer(text.as_bytes(), &dialect), Some(whole.into()));
        let parse = |text: String| cell::number::<f64>(text.as_bytes(), &dialect);
        prop_assert_eq!(parse(format!("{text}{}25", marks.1)), colfeed_tensor::CellValue::Value(format!("{whole}.25").parse().unwrap()));
        prop_assert_eq!(parse(format!("{text}{}25", marks.0)), colfeed_tensor::CellValue::NotANumber);
    }
}
