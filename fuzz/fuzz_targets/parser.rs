//! Sniffs and decodes any bytes. Nothing may panic, and the result may not depend on the chunk size
//! or on the kernels.

#![no_main]

use std::io::{Cursor, Read};
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_select::concat::concat;
use colfeed_csv::{
    BufferPool, ChunkSize, ColumnProfile, ColumnType, CsvOptions, Decoder, Delimiter, Quoting, SniffInput,
    Splitter, TypeBasis, profile_chunk, sniff,
};
use colfeed_tensor::{Buckets, Dtype, InstructionSet, OutputPool, Packing, ScanProjection, VocabularyIndex};

/// Decodes `input` in chunks of about `bytes`. Returns each row's line number and the concatenated arrays,
/// or `None` after any error.
fn decode(input: Box<dyn Read + Send>, decoder: &Decoder, bytes: usize) -> Option<(Vec<u64>, Vec<ArrayRef>)> {
    let chunk_size = ChunkSize { bytes, ..ChunkSize::at_multiples_of(1) };
    let mut splitter =
        Splitter::new(input, "fuzz", &decoder.layout.dialect, chunk_size, &BufferPool::default());
    splitter.instruction_set = decoder.instruction_set;
    splitter.skip_lines(decoder.layout.lines_before_data).ok()?;
    let (mut lines, mut chunks) = (Vec::new(), Vec::new());
    while let Some(chunk) = splitter.next_chunk().ok()? {
        let decoded = decoder.decode(&chunk, &OutputPool::default()).ok()?;
        lines.extend(decoded.lines);
        chunks.push(decoded.arrays);
    }
    let column = |at: usize| concat(&chunks.iter().map(|arrays| &*arrays[at]).collect::<Vec<_>>()).unwrap();
    Some((lines, (0..chunks.first().map_or(0, Vec::len)).map(column).collect()))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // The first two bytes choose the options and the dtype, and the third chooses the small chunk size.
    let [flags, syntax, bytes, text @ ..] = input else {
        return;
    };
    let quoting = |quote, escape| Some(Quoting { quote, escape });
    let quotings = [None, quoting(None, None), quoting(Some(b'\''), None), quoting(Some(b'"'), Some(b'\\'))];
    let options = CsvOptions {
        quoting: quotings[usize::from(syntax & 3)],
        delimiter: Delimiter::named(["", "", "::", " | "][usize::from(syntax >> 2 & 3)]),
        thousands: [None, None, Some(b'.'), Some(b' ')][usize::from(syntax >> 4 & 3)],
        names: (syntax >> 6 == 3).then(|| vec!["a".to_owned(), "b".to_owned()]),
        comment: (flags & 1 != 0).then_some(b'#'),
        skip_bad_rows: flags & 2 != 0,
        header: (flags & 4 != 0).then_some(false),
        ..CsvOptions::default()
    };
    let open = || Box::new(Cursor::new(text.to_vec())) as Box<dyn Read + Send>;
    let file = SniffInput { name: "fuzz", open: &|| Ok(open()), buffers: &BufferPool::default() };
    let Ok(Some((layout, sample))) = sniff(&file, &options) else {
        return;
    };
    let profiles = match sample.map(|sample| profile_chunk(&sample, &layout, false)) {
        Some(Ok((profiles, _))) => profiles,
        Some(Err(_)) => return,
        None => vec![ColumnProfile::default(); layout.names.len()],
    };
    let column_type = |profile: &ColumnProfile| ColumnType {
        kind: profile.kind(options.skip_bad_rows),
        basis: TypeBasis::Sampled,
    };
    let packing = Packing { dtype: Dtype::ALL[usize::from(flags >> 3) % Dtype::ALL.len()], fill: None };
    let columns = 0..profiles.len();
    let vocabulary = Arc::new(VocabularyIndex::new(&["1", "a", "a b", "\""].map(str::to_owned)).unwrap());
    let packed = [
        ScanProjection::LookedUp(vec![0], vec![vocabulary]),
        ScanProjection::Tensor(columns.clone().collect(), packing),
        ScanProjection::Hashed(columns.clone().take(3).collect(), Buckets::new(1000)),
    ];
    let projections = columns.map(ScanProjection::Column).take(8).chain(packed);
    let mut decoder =
        Decoder::new(Arc::new(layout), profiles.iter().map(column_type).collect(), projections.collect());
    let whole = decode(open(), &decoder, 1 << 20);
    for instruction_set in InstructionSet::available() {
        decoder.instruction_set = instruction_set;
        assert_eq!(whole, decode(open(), &decoder, 4 * usize::from(*bytes) + 16));
    }
});
