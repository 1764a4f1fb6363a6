//! Times splitting and decoding on one thread, for several kinds of cell, with the portable kernels and
//! with the best that this CPU has. Run it with `cargo bench -p colfeed-csv`.

use std::hint::black_box;
use std::io::{Cursor, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use colfeed_csv::{
    BufferPool, ChunkSize, ColumnType, CsvOptions, Decoder, SniffInput, Splitter, TypeBasis, profile_chunk,
    sniff,
};
use colfeed_tensor::{Dtype, InstructionSet, OutputPool, Packing, ScanProjection};

const TEXT_BYTES: usize = 32 << 20;
const REPEATS: usize = 5;

struct Workload {
    name: &'static str,
    columns: usize,
    /// Spells one cell, from a random number.
    cell: fn(u64) -> String,
}

const WORKLOADS: [Workload; 8] = [
    Workload { name: "decimals, wide", columns: 1600, cell: decimal },
    Workload { name: "decimals, narrow", columns: 4, cell: decimal },
    Workload {
        name: "integers, wide",
        columns: 1600,
        cell: |random| (random % 10u64.pow(1 + (random >> 24) as u32 % 6)).to_string(),
    },
    Workload { name: "long ids", columns: 4, cell: |random| (random * 1_234_567_891).to_string() },
    Workload { name: "pixels", columns: 784, cell: |random| (random % 256).to_string() },
    Workload { name: "quoted decimals", columns: 1600, cell: |random| format!("\"{}\"", decimal(random)) },
    Workload { name: "exponents", columns: 1600, cell: |random| format!("{:.18e}", random as f64 / 1e9) },
    Workload { name: "a tenth missing", columns: 1600, cell: decimal_or_gap },
];

fn decimal(random: u64) -> String {
    format!("{:.4}", (random % 200_000) as f64 / 1e4 - 10.0)
}

fn decimal_or_gap(random: u64) -> String {
    if random.is_multiple_of(10) { String::new() } else { decimal(random) }
}

fn text_of(workload: &Workload) -> Arc<[u8]> {
    // A linear congruential generator is random enough to defeat the branch predictor.
    let mut state = 1u64;
    let mut random = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        state >> 33
    };
    let mut text = String::new();
    while text.len() < TEXT_BYTES {
        let cells: Vec<String> = (0..workload.columns).map(|_| (workload.cell)(random())).collect();
        text += &cells.join(",");
        text.push('\n');
    }
    text.into_bytes().into()
}

/// The best of a few times to turn all of `text` into one tensor a chunk.
fn best_time(
    text: &Arc<[u8]>,
    dtype: Dtype,
    instruction_set: InstructionSet,
) -> Result<Duration, colfeed_csv::Error> {
    let open = || Box::new(Cursor::new(text.clone())) as Box<dyn Read + Send>;
    let (buffers, pool) = (BufferPool::default(), OutputPool::default());
    let options = CsvOptions { header: Some(false), ..CsvOptions::default() };
    let input = SniffInput { name: "bench", open: &|| Ok(open()), buffers: &buffers };
    let (layout, sample) = sniff(&input, &options)?.expect("the text is not empty");
    let (profiles, _) = profile_chunk(&sample.expect("the text has rows"), &layout, false)?;
    let types =
        profiles.iter().map(|profile| ColumnType { kind: profile.kind(false), basis: TypeBasis::Sampled });
    let tensor = ScanProjection::Tensor((0..profiles.len()).collect(), Packing { dtype, fill: None });
    let mut decoder = Decoder::new(Arc::new(layout), types.collect(), vec![tensor]);
    decoder.instruction_set = instruction_set;

    let mut best = Duration::MAX;
    for _ in 0..REPEATS {
        let start = Instant::now();
        let mut splitter =
            Splitter::new(open(), "bench", &decoder.layout.dialect, ChunkSize::at_multiples_of(1), &buffers);
        splitter.instruction_set = instruction_set;
        while let Some(chunk) = splitter.next_chunk()? {
            black_box(decoder.decode(&chunk, &pool).map_err(|failure| failure.error)?);
        }
        best = best.min(start.elapsed());
    }
    Ok(best)
}

fn main() -> Result<(), colfeed_csv::Error> {
    let best = InstructionSet::best();
    println!("{:18} {:>13} {:>13} {:>7}", "cells", "portable", best.name(), "ratio");
    for workload in &WORKLOADS {
        let text = text_of(workload);
        let dtype = if workload.name == "long ids" { Dtype::Int64 } else { Dtype::Float32 };
        let gigabytes = text.len() as f64 / 1e9;
        let slow = gigabytes / best_time(&text, dtype, InstructionSet::Portable)?.as_secs_f64();
        let fast = gigabytes / best_time(&text, dtype, best)?.as_secs_f64();
        println!("{:18} {slow:8.2} GB/s {fast:8.2} GB/s {:6.1}x", workload.name, fast / slow);
    }
    Ok(())
}
