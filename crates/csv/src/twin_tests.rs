//! Tests the fast path against its slow twins, which are simpler code that must give the same results:
//! csv-core for cells, `str::parse` for numbers, and the portable kernels for the vector ones.

use std::fmt::Debug;
use std::io::{Cursor, Read};
use std::str::FromStr;
use std::sync::Arc;

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use colfeed_tensor::{
    Buckets, Element, InstructionSet, OutputPool, Packing, RowNote, ScanProjection, VocabularyIndex,
    elements_of,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::grid::TableRows;
use crate::index::CellIndex;
use crate::numbers::{ColumnSelection, NumberParser, ParseInBulk};
use crate::*;

pub(super) fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1623),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Returns what `parse` gives with the portable kernels, once every vector kernel has given the same. It panics
/// if there are none, which would prove nothing.
fn same_on_all_kernels<T: Debug>(parse: impl Fn(InstructionSet) -> T) -> T {
    assert!(InstructionSet::available().count() > 1, "this CPU has no vector kernels");
    let slow = parse(InstructionSet::Portable);
    for instruction_set in InstructionSet::available().skip(1) {
        assert_eq!(format!("{:?}", parse(instruction_set)), format!("{slow:?}"), "with {instruction_set:?}");
    }
    slow
}

/// The other tests compare every instruction set that the CPU has. This one shows whether AVX-512 was among them.
#[test]
#[cfg_attr(not(built_on_avx512), ignore = "needs AVX-512")]
fn avx512_is_compared_beside_avx2() {
    let names: Vec<_> = InstructionSet::available().map(InstructionSet::name).collect();
    assert_eq!(names, ["portable", "avx2", "avx2+avx512"]);
}

#[test]
#[cfg(target_arch = "aarch64")]
fn neon_is_compared() {
    assert_eq!(
        InstructionSet::available().map(InstructionSet::name).collect::<Vec<_>>(),
        ["portable", "neon"]
    );
}

/// A reader that gives a few bytes at a time, so that reads end at every kind of position.
struct Trickle {
    text: Cursor<Vec<u8>>,
    max_read: usize,
}

impl Read for Trickle {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let length = self.max_read.min(buffer.len());
        self.text.read(&mut buffer[..length])
    }
}

fn unquote(cell: &[u8]) -> Vec<u8> {
    Syntax::new(Delimiter::Byte(b',')).unquote(cell, &mut Vec::new()).to_vec()
}

fn chunks(text: &[u8], bytes: usize, instruction_set: InstructionSet) -> crate::Result<Vec<TextChunk>> {
    chunks_in(&Dialect::new(Delimiter::Byte(b',')), text, bytes, instruction_set)
}

pub(super) fn chunks_in(
    dialect: &Dialect,
    text: &[u8],
    bytes: usize,
    instruction_set: InstructionSet,
) -> crate::Result<Vec<TextChunk>> {
    let input = Box::new(Trickle { text: Cursor::new(text.to_vec()), max_read: bytes + 7 });
    let chunk_size = ChunkSize { bytes, ..ChunkSize::at_multiples_of(1) };
    let mut splitter = Splitter::new(input, "test", dialect, chunk_size, &BufferPool::default());
    splitter.instruction_set = instruction_set;
    std::iter::from_fn(|| splitter.next_chunk().transpose()).collect()
}

/// Each row's cells as this crate reads them, or `None` if the splitter fails.
fn fast_rows(text: &[u8], bytes: usize, instruction_set: InstructionSet) -> Option<Vec<Vec<Vec<u8>>>> {
    let mut rows = Vec::new();
    for chunk in chunks(text, bytes, instruction_set).ok()? {
        let mut index = CellIndex::new(&chunk, Syntax::new(Delimiter::Byte(b',')), instruction_set);
        let before = rows.len();
        while index.step() {
            rows.extend(index.rows.iter().map(|row| index.cells(row).map(unquote).collect()));
        }
        assert_eq!(rows.len() - before, chunk.rows);
    }
    Some(rows)
}

/// Each row's cells as csv-core reads them, or `None` if the text ends inside quotes. csv-core drops the quotes
/// of a cell that goes on after them, so such a cell is taken as it is written.
fn slow_rows(text: &[u8]) -> Option<Vec<Vec<Vec<u8>>>> {
    use csv_core::ReadFieldResult::*;
    let text = [text, b"\n"].concat();
    let (mut reader, mut rest) = (csv_core::Reader::new(), &text[..]);
    let (mut rows, mut row, mut cell) = (Vec::new(), Vec::new(), vec![0; text.len()]);
    while !rest.is_empty() {
        let (result, read, written) = reader.read_field(rest, &mut cell);
        let as_written = rest[..read.saturating_sub(1)].trim_ascii();
        rest = &rest[read..];
        match result {
            Field { record_end } => {
                let requoted =
                    format!("\"{}\"", String::from_utf8_lossy(&cell[..written]).replace('"', "\"\""));
                let goes_on = as_written.starts_with(b"\"") && as_written != requoted.as_bytes();
                row.push(if goes_on { as_written } else { &cell[..written] }.to_vec());
                if record_end {
                    rows.push(std::mem::take(&mut row));
                }
            }
            _ if written > 0 => return None,
            _ => {}
        }
    }
    Some(rows)
}

/// The layout of `width` columns with commas between them.
pub(super) fn layout(width: usize) -> FileLayout {
    FileLayout {
        file: "test".into(),
        dialect: Dialect::new(Delimiter::Byte(b',')),
        lines_before_data: 0,
        names: vec![String::new(); width].into(),
        has_header: false,
        repeatable_header: None,
        plain_header: None,
        skip_bad_rows: false,
        row_bytes: None,
        declared: None,
        has_guessed_quotes: true,
        doubts: Vec::new(),
    }
}

/// Parses `columns` of the one row in `text` with the best kernels. Returns the values and the declined positions.
fn parse_in_bulk<T: ParseInBulk>(text: &str, layout: &FileLayout, columns: Vec<usize>) -> (Vec<T>, Vec<u32>) {
    let chunk = chunks(text.as_bytes(), usize::MAX / 2, InstructionSet::best()).unwrap().remove(0);
    let mut rows = TableRows::new(&chunk, layout, InstructionSet::best());
    rows.step().unwrap().unwrap();
    let mut numbers = NumberParser::new(&layout.dialect, InstructionSet::best());
    let mut found = vec![T::default(); columns.len()];
    numbers.parse(&rows.grid(), &ColumnSelection::new(columns), Some(T::default()), &mut found);
    (found, numbers.declined)
}

/// Parses `cells` into a tensor, in rows of `width`. A row is `None` if one of its cells does not fit `T`.
fn parse_as<T: Element>(
    cells: &[String],
    width: usize,
    instruction_set: InstructionSet,
) -> Vec<Option<Vec<T>>> {
    // Text with every cell quoted takes a path of its own, so the extra first cell is quoted like its row.
    let first = |row: &[String]| if row[0].contains('"') { "\"x\"" } else { "x" };
    let text: String =
        cells.chunks_exact(width).map(|row| format!("{},{}\r\n", first(row), row.join(","))).collect();
    let types = vec![ColumnType { kind: ColumnKind::Float, basis: TypeBasis::Sampled }; width + 1];
    let projection = ScanProjection::Tensor((1..=width).collect(), Packing { dtype: T::DTYPE, fill: None });
    let mut decoder = Decoder::new(Arc::new(layout(width + 1)), types, vec![projection]);
    decoder.instruction_set = instruction_set;
    let mut rows = Vec::new();
    for chunk in chunks(text.as_bytes(), 3000, instruction_set).unwrap() {
        let decoded =
            decoder.decode(&chunk, &OutputPool::default()).map_err(|failure| failure.error).unwrap();
        let packed = decoded.arrays[0].as_struct();
        let values = elements_of(packed.column(0)).as_primitive::<T::Arrow>().values();
        let notes = packed.column(1).as_binary::<i32>();
        let is_sound = |row| notes.is_null(row) || RowNote::from_bytes(notes.value(row)).fault.is_none();
        rows.extend(
            values.chunks(width).zip(0..).map(|(values, row)| is_sound(row).then(|| values.to_vec())),
        );
    }
    rows
}

fn check_floats<T: Element + FromStr>(cells: &[String], width: usize) {
    let bits = |row: Vec<T>| row.into_iter().map(|value| value.to_f64().to_bits()).collect::<Vec<_>>();
    let slow = |cell: &String| match cell.trim_matches('"') {
        "" => T::NAN,
        text => text.parse().ok().filter(|value: &T| value.to_f64().is_finite()),
    };
    let expected: Vec<_> =
        cells.chunks_exact(width).map(|row| row.iter().map(slow).collect::<Option<_>>().map(bits)).collect();
    for instruction_set in InstructionSet::available() {
        let found: Vec<_> =
            parse_as::<T>(cells, width, instruction_set).into_iter().map(|row| row.map(bits)).collect();
        for ((found, expected), row) in found.iter().zip(&expected).zip(cells.chunks(width)) {
            assert_eq!(found, expected, "{row:?} with {instruction_set:?}");
        }
        assert_eq!(found.len(), expected.len());
    }
}

/// Numbers halfway between two float32s, cut off after some digits. Rounding twice gets these wrong.
fn near_halfway() -> impl Strategy<Value = String> {
    (1e-3f32..1e7, 6..28usize).prop_map(|(low, length)| {
        let exact = format!("{:.40}", (f64::from(low) + f64::from(low.next_up())) / 2.0);
        exact[..length].to_owned()
    })
}

fn near_halfway_with_exponent() -> impl Strategy<Value = String> {
    (1..f32::MAX.to_bits(), 6..22usize).prop_map(|(bits, digits)| {
        let low = f32::from_bits(bits);
        format!("{:.digits$e}", (f64::from(low) + f64::from(low.next_up())) / 2.0)
    })
}

/// Cells that are mostly of one pattern, with a few of any pattern. A uniform mix would test only the most
/// general kernel, because the parser never goes back to a cheaper one.
fn number_cells() -> impl Strategy<Value = Vec<String>> {
    let pattern = |pattern: &str| proptest::string::string_regex(pattern).unwrap().boxed();
    let kinds = vec![
        pattern("[0-9]{1,3}"),
        pattern("[0-9]{0,5}"),
        pattern("[0-9]{0,7}"),
        pattern("[0-9]{1,8}"),
        pattern("\"[0-9]{0,7}\""),
        pattern("\"[0-9]{1,2}\""),
        pattern("-?[0-9]{1,4}\\.[0-9]{0,3}"),
        pattern("-?[0-9]{0,8}\\.?[0-9]{1,8}"),
        pattern("-?[0-9]{1,3}\\.[0-9]{10,22}"),
        pattern("[-+]?[0-9]{1,26}"),
        pattern("-?[0-9]\\.[0-9]{1,17}[eE][-+]?[0-9]{1,2}"),
        pattern("-?[0-9]\\.[0-9]{18}e[-+][0-4][0-9]"),
        pattern("-?[0-9]{0,9}\\.?[0-9]{0,7}([eE][-+]?[0-2]?[0-9])?"),
        pattern("\"-?(0|[0-9]\\.[0-9]{6})e[-+]?[0-9]{1,3}\""),
        pattern("[-+0-9.eE]{0,7}"),
        pattern("-?(92[0-3][0-9]{16}|[0-9]{17,19}|922337203685477580[6-9])"),
        pattern("3\\.402823[0-9]{0,9}e38|1\\.17549[0-9]{0,9}e-38"),
        pattern("\"-?[0-9]{0,9}(\\.[0-9]{1,9})?\""),
        pattern("[-0-9.:/]{0,26}"),
        pattern("1677721[4-9]|900719925474099[1-4]"),
        pattern("-?0{0,16}\\.?0{0,14}[0-9]{1,20}"),
        near_halfway().boxed(),
        near_halfway_with_exponent().boxed(),
    ];
    let any = proptest::strategy::Union::new(kinds.clone()).boxed();
    (prop::sample::select(kinds), prop_oneof![Just(40), Just(400)]).prop_flat_map(move |(kind, odds)| {
        prop::collection::vec(prop_oneof![odds => kind, 1 => any.clone()], 0..600)
    })
}

proptest! {
    #![proptest_config(config(1500))]

    #[test]
    fn cells_match_csv_core(
        text in prop_oneof!["[a1,\"\r\n]{0,300}", "(([a1]{0,90}|\"([a,\n\r]|\"\"){0,90}\")(,|\n|\r\n)){0,12}"],
        bytes in 1..200usize,
    ) {
        for instruction_set in InstructionSet::available() {
            prop_assert_eq!(fast_rows(text.as_bytes(), bytes, instruction_set), slow_rows(text.as_bytes()));
        }
    }
}

proptest! {
    #![proptest_config(config(400))]

    #[test]
    fn floats_match_str_parse_bit_for_bit(cells in number_cells(), width in prop_oneof![Just(1), 1..20usize, 128..140usize]) {
        check_floats::<f32>(&cells, width);
        check_floats::<f64>(&cells, width);
    }

    #[test]
    #[cfg_attr(not(has_vector_kernels), ignore = "needs AVX2 or NEON")]
    fn only_a_cell_in_quotes_loses_its_first_and_last_byte(
        cells in prop::collection::vec(prop_oneof![30 => "\"[0-9]{0,5}\"", 1 => "[0-9]{0,4}|1[0-9]\"| \"12\"|\"12\" |\"1\"23|\"1\"2\"|\"1\"\"2\""], 0..200),
        width in 1..20usize,
    ) {
        same_on_all_kernels(|instruction_set| parse_as::<f32>(&cells, width, instruction_set));
    }

    #[test]
    #[cfg_attr(not(has_vector_kernels), ignore = "needs AVX2 or NEON")]
    fn columns_in_any_order_keep_their_values(
        cells in prop::collection::vec(prop_oneof![0..10u32, 0..1000u32], 40),
        columns in prop::collection::vec(0..6usize, 0..40),
        first in 0..34usize,
    ) {
        let text = cells.iter().map(u32::to_string).collect::<Vec<_>>().join(",") + "\n";
        let columns: Vec<usize> = columns.iter().map(|column| first + column).collect();
        let (found, declined) = parse_in_bulk::<f32>(&text, &layout(40), columns.clone());
        prop_assert!(found.len() < 8 || declined.len() < found.len());
        for at in (0..found.len()).filter(|at| !declined.contains(&(*at as u32))) {
            prop_assert_eq!(found[at], cells[columns[at]] as f32);
        }
    }

    #[test]
    #[cfg_attr(not(has_vector_kernels), ignore = "needs AVX2 or NEON")]
    fn other_dtypes_are_the_same_on_every_kernel(cells in number_cells()) {
        fn same<T: Element>(cells: &[String]) -> Vec<Option<Vec<T>>> {
            same_on_all_kernels(|instruction_set| parse_as::<T>(cells, 1, instruction_set))
        }
        same::<half::f16>(&cells);
        same::<u8>(&cells);
        same::<i32>(&cells);
        for (found, cell) in same::<i64>(&cells).into_iter().zip(&cells) {
            if let Ok(expected) = cell.parse::<i64>() {
                prop_assert_eq!(found, Some(vec![expected]));
            }
        }
    }
}

/// Without this, the tests above would pass with kernels that decline everything.
#[test]
#[cfg_attr(not(has_vector_kernels), ignore = "needs AVX2 or NEON")]
fn vector_kernels_take_ordinary_numbers_themselves() {
    fn declined<T: ParseInBulk>(cell: &str) -> usize {
        let text = format!("1,{}\r\n", [cell; 64].join(","));
        parse_in_bulk::<T>(&text, &layout(65), (1..65).collect()).1.len()
    }
    let plain = ["7", "123456", "-123.4567", "\"42\"", " 42", "12345.678901", "-0.0012345678901234567", ""];
    let with_exponents = ["-1.234567890123456789e-01", "1e5", "2.5E+10", "7e-3", "0.000000e+00", "1.5e12"];
    for cell in plain.into_iter().chain(with_exponents) {
        assert_eq!(declined::<f32>(cell), 0, "{cell}");
    }
    for cell in ["-12345.678901", "\"-12345.678901\"", "1.234567e-08", ""] {
        assert_eq!(declined::<f64>(cell), 0, "{cell}");
    }
    for cell in ["7", "-123456789012", "1234567890123456789", "-9199999999999999999", ""] {
        assert_eq!(declined::<i64>(cell), 0, "{cell}");
    }
}

#[test]
#[cfg_attr(not(has_vector_kernels), ignore = "needs AVX2 or NEON")]
fn a_numeric_null_leaves_the_other_cells_to_the_kernels() {
    let mut layout = layout(16);
    layout.dialect.nulls = Some(vec!["-999".to_owned()]);
    let (found, declined) =
        parse_in_bulk::<f32>("0,1,-999,3,-999.0,5,6,7,8,9,10,11,12,13,14,-999\n", &layout, (0..16).collect());
    assert_eq!((declined, found[14]), (vec![2, 4, 15], 14.0));
}

/// What a chunk is made of: its first line, its number of rows and its text.
type ChunkFacts = (u64, usize, Vec<u8>);

/// The chunks of `next`, and then the message of any error.
fn facts_of(mut next: impl FnMut() -> crate::Result<Option<TextChunk>>) -> (Vec<ChunkFacts>, Option<String>) {
    let mut facts = Vec::new();
    loop {
        match next() {
            Ok(Some(chunk)) => facts.push((chunk.first_line, chunk.rows, chunk.text.content().to_vec())),
            end => return (facts, end.err().map(|error| error.to_string())),
        }
    }
}

/// Cuts `text` in order, and again from the windows that `window_for` gives for each chunk's true start.
fn check_windows(text: &[u8], size: ChunkSize, window_for: impl FnMut(u64) -> std::ops::Range<u64>) {
    check_windows_in(&Dialect::new(Delimiter::Byte(b',')), text, size, window_for);
}

pub(super) fn check_windows_in(
    dialect: &Dialect,
    text: &[u8],
    size: ChunkSize,
    mut window_for: impl FnMut(u64) -> std::ops::Range<u64>,
) {
    let buffers = BufferPool::default();
    let mut in_order = Splitter::new(Box::new(Cursor::new(text.to_vec())), "test", dialect, size, &buffers);
    let expected = facts_of(|| in_order.next_chunk());
    let source = Arc::new(RangedText {
        input: Arc::new(text.to_vec()),
        file: "test".to_owned(),
        syntax: dialect.syntax,
        buffers,
        instruction_set: InstructionSet::best(),
    });
    let mut ranged = RangeSplitter::new(source.clone(), 0..text.len() as u64, size, 10.0);
    let mut start = 0;
    let found = facts_of(|| {
        let window = window_for(start);
        let chunk =
            ranged.next_chunk(source.read_window(window.start..window.end.min(text.len() as u64))?)?;
        start += chunk.as_ref().map_or(0, TextChunk::bytes) as u64;
        Ok(chunk)
    });
    assert!(found == expected);
}

/// Rows whose quoted cells hold text that looks like more rows, so that a window which starts in one is misled.
fn misleading_rows(rows: usize) -> Vec<u8> {
    let row = |id: usize| match id % 5 {
        0 => format!("{id},\"\n{id},\"\"a\"\"\r\n,\"\n"),
        1 => format!("{id},\",\n\"\r\n\r\n"),
        2 => format!("{id},5\" nail\r"),
        _ => format!("{id},plain\n"),
    };
    (0..rows).flat_map(|id| row(id).into_bytes()).collect()
}

#[test]
fn a_window_may_start_at_any_byte() {
    let text = misleading_rows(1500);
    for row_multiple in [1, 7] {
        let size = ChunkSize { bytes: 9000, ..ChunkSize::at_multiples_of(row_multiple) };
        for early in 0..200 {
            check_windows(&text, size, |start| start.saturating_sub(early)..start + 8950 + early);
        }
    }
}

proptest! {
    #![proptest_config(config(150))]

    #[test]
    fn any_windows_give_the_chunks_of_reading_in_order(
        pieces in prop::collection::vec(prop_oneof![
            8 => "[a1]{0,30},[a1]{0,30}(\n|\r\n|\r|\n\n)",
            2 => "\"([a,\n\r]|\"\"){0,90}\"(,|\n)",
            1 => "[a1,\"\r\n]{0,9}",
        ], 1..12),
        repeats in 1..400usize,
        (bytes, rows, row_multiple) in (1..12_000usize, 1..2000usize, prop_oneof![Just(1), 1..300usize]),
        errors in prop::collection::vec((-3000..300i64, 0..20_000u64), 1..5),
    ) {
        let size = ChunkSize { bytes, rows, row_multiple, max_bytes: 15_000 };
        let mut errors = errors.into_iter().cycle();
        check_windows(pieces.concat().repeat(repeats).as_bytes(), size, |start| {
            let (early, length) = errors.next().unwrap();
            start.saturating_add_signed(early)..start.saturating_add_signed(early) + length
        });
    }

    /// A step with no quotes or padding takes a path of its own, so one odd cell is put among many bare ones.
    #[test]
    fn texts_and_their_ids_are_those_of_the_unquoted_cells(
        mut cells in prop::collection::vec("[ab]{0,3}|[a-z]{9,40}", 1..400),
        odd in "[ \t\x0c]?(a|a b|5\"|\"a\"|\"\"|\"a\"\"b\")[ \t\x0c]?",
        place in any::<prop::sample::Index>(),
        delimiter in prop_oneof![Just(','), Just('\t')],
    ) {
        // A form feed does not count as padding before an opening quote.
        prop_assume!(!odd.starts_with("\x0c\""));
        *place.get_mut(&mut cells) = odd.replace(delimiter, "");
        let text: String = cells.iter().map(|cell| format!("{cell}{delimiter}x\n")).collect();
        let mut layout = layout(2);
        layout.dialect.syntax.delimiter = Delimiter::Byte(delimiter as u8);
        let (known, buckets) = (["a", "ab", "a b", "a\"b"].map(str::to_owned), Buckets::new(1000));
        let projections = vec![
            ScanProjection::Column(0),
            ScanProjection::Hashed(vec![0], buckets),
            ScanProjection::LookedUp(vec![0], vec![Arc::new(VocabularyIndex::new(&known).unwrap())]),
        ];
        let types = vec![ColumnType { kind: ColumnKind::Text, basis: TypeBasis::Sampled }; 2];
        let chunk = chunks(text.as_bytes(), usize::MAX / 2, InstructionSet::best()).unwrap().remove(0);
        let decoded = Decoder::new(Arc::new(layout), types, projections).decode(&chunk, &OutputPool::default());
        let arrays = decoded.unwrap().arrays;
        let ids = |at: usize| elements_of(arrays[at].as_struct().column(0)).as_primitive::<Int64Type>().clone();
        let (texts, hashed, looked_up) = (arrays[0].as_string::<i32>(), ids(1), ids(2));
        prop_assert_eq!(texts.len(), cells.len());
        for (row, cell) in cells.iter().enumerate() {
            let expected = String::from_utf8(unquote(cell.as_bytes())).unwrap();
            prop_assert_eq!((texts.value(row), texts.is_null(row)), (&expected[..], expected.is_empty()));
            prop_assert_eq!(hashed.value(row), buckets.id(expected.as_bytes()));
            let position = known.iter().position(|text| *text == expected).unwrap_or(known.len());
            prop_assert_eq!(looked_up.value(row), position as i64);
        }
    }

    /// The grid of a regular step is checked in bulk. Its twin examines every row.
    #[test]
    fn regular_steps_keep_the_rows_that_a_look_at_each_would(
        usual in "[1a\"t ]{0,2}(,[1a]{0,2}){0,2}(\n|\r\n)",
        odd in prop_oneof!["[1,\r\n]{0,4}\n", "(total|id|,|#| )(,[1a]?){0,2}(\n|\r\n)", "\"a\n\",1\n"],
        before in 0..9000usize,
    ) {
        let usual = usual.replace('"', "\"q\"");
        let text = usual.repeat(before) + &odd + &usual.repeat(100);
        let mut layout = FileLayout { skip_bad_rows: true, ..layout(usual.matches(',').count() + 1) };
        layout.dialect.comment = Some(b'#');
        layout.repeatable_header = Some([b"id".to_vec()].into());
        let width = layout.names.len();
        for chunk in chunks(text.as_bytes(), usize::MAX / 2, InstructionSet::best()).unwrap() {
            let mut index = CellIndex::new(&chunk, layout.dialect.syntax, InstructionSet::best());
            let (mut expected, mut odd_lines) = (Vec::new(), Vec::new());
            while index.step() {
                layout.retain_table_rows(&mut index, &mut odd_lines).unwrap();
                expected.extend(index.rows.iter().map(|row| (row.line, index.joined_cells(row, &(0..width)).to_vec())));
            }
            let mut rows = TableRows::new(&chunk, &layout, InstructionSet::best());
            let mut found = Vec::new();
            while let Some(outcome) = rows.step() {
                outcome.unwrap();
                let grid = rows.grid();
                found.extend((0..grid.rows).map(|row| (rows.line(row), grid.joined_cells(row, &(0..width)).to_vec())));
            }
            prop_assert!(found == expected);
            rows.odd_lines.retain(|odd| !matches!(odd.reason, OddLineReason::Blank(_)));
            prop_assert_eq!(rows.odd_lines, odd_lines);
        }
    }
}
