//! Times the packing of Arrow columns into a row-major float32 tensor, beside a plain copy of as many
//! bytes. Run it with `cargo bench -p colfeed-tensor`.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow_array::{ArrayRef, Float32Array, Float64Array, Int64Array};
use colfeed_tensor::{Dtype, OutputPool, Packing, pack};

const ROWS: usize = 4096;
const COLUMNS: usize = 300;
const REPEATS: usize = 30;

fn best_time<T>(mut work: impl FnMut() -> T) -> Duration {
    let mut time_once = || {
        let start = Instant::now();
        black_box(work());
        start.elapsed()
    };
    (0..REPEATS).map(|_| time_once()).min().expect("there is at least one repeat")
}

fn report(name: &str, column: impl Fn() -> ArrayRef, copy_time: Duration) {
    let inputs: Vec<(ArrayRef, usize)> = (0..COLUMNS).map(|_| (column(), 1)).collect();
    let (packing, pool) = (Packing { dtype: Dtype::Float32, fill: None }, OutputPool::default());
    let time = best_time(|| pack(&inputs, ROWS, &packing, &pool).expect("numbers can be packed"));
    let nanoseconds = time.as_secs_f64() * 1e9 / (ROWS * COLUMNS) as f64;
    println!("{name:24} {nanoseconds:5.2} ns a cell, {:5.1}x a copy", time.div_duration_f64(copy_time));
}

fn main() {
    let (from, mut to) = (vec![1f32; ROWS * COLUMNS], vec![0f32; ROWS * COLUMNS]);
    let copy_time = best_time(|| black_box(&mut to).copy_from_slice(black_box(&from)));
    let rows = || 0..ROWS as i32;
    let with_gaps = || rows().map(|row| (row % 10 != 0).then_some(f64::from(row))).collect::<Float64Array>();
    report("float32", || Arc::new(Float32Array::from_iter_values(rows().map(|row| row as f32))), copy_time);
    report("float64", || Arc::new(Float64Array::from_iter_values(rows().map(f64::from))), copy_time);
    report("int64", || Arc::new(Int64Array::from_iter_values(rows().map(i64::from))), copy_time);
    report("float64, a tenth missing", || Arc::new(with_gaps()), copy_time);
}
