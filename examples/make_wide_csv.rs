//! Writes a table of 1,623 columns whose Col29 is a class, from 0 to 3, that the others predict.
//!
//!     cargo run --release --example make_wide_csv -- dataset.csv [ROWS]

use std::fs::File;
use std::io::{BufWriter, Write};

const COLUMNS: usize = 1623;
const LABEL: usize = 29;
const CLASSES: u64 = 4;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let path = args.next().ok_or("usage: make_wide_csv FILE.csv [ROWS]")?;
    let rows: usize = args.next().map_or(Ok(20_000), |rows| rows.parse())?;
    let mut out = BufWriter::new(File::create_new(&path).map_err(|cause| format!("{path}: {cause}"))?);
    let names: Vec<String> = (1..=COLUMNS).map(|column| format!("Col{column}")).collect();
    writeln!(out, "{}", names.join(","))?;

    let mut state = 7u64;
    let mut random = |bound: u64| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) % bound
    };
    for _ in 0..rows {
        let class = random(CLASSES);
        for column in 1..=COLUMNS {
            // Each class lifts a quarter of the columns by far less than their noise.
            let lift = if column as u64 % CLASSES == class { 80 } else { 0 };
            let thousandths = (random(2000) + lift) as i64 - 1020;
            match column {
                LABEL => write!(out, "{class}")?,
                _ => write!(out, "{}", thousandths as f32 / 1000.0)?,
            }
            out.write_all(if column == COLUMNS { b"\n" } else { b"," })?;
        }
    }
    Ok(out.flush()?)
}
