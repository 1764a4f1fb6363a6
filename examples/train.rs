//! Trains a classifier through the public API.
//!
//!     cargo run --release --example make_wide_csv -- dataset.csv
//!     cargo run --release --example train -- dataset.csv

use colfeed::tch::nn::{self, Module, OptimizerConfig};
use colfeed::{Device, Session, Shuffle};

const SQL: &str = "SELECT tensor(Col4 .. Col1620 EXCLUDE (Col29)) AS features, Col29 AS label FROM data";
const CLASSES: i64 = 4;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: train FILE.csv")?;
    let query = Session::new().table("data", path).sql(SQL)?;
    let device = Device::cuda_if_available().resolve()?;
    let mut loader =
        query.loader().batch_size(100).shuffle(Shuffle::Window(10_000)).device(device).build_tensors()?;

    let inputs = loader.schema()[0].shape[0] as i64;
    let weights = nn::VarStore::new(device);
    let net = nn::linear(weights.root(), inputs, CLASSES, Default::default());
    let mut optimizer = nn::Adam::default().build(&weights, 1e-3)?;

    for epoch in 1..=5 {
        let mut total = 0.0;
        for batch in loader.epoch() {
            let batch = batch?;
            let loss = net.forward(&batch["features"]).cross_entropy_for_logits(&batch["label"]);
            optimizer.backward_step(&loss);
            total += loss.double_value(&[]);
        }
        let stats = loader.stats();
        println!("epoch {epoch}: loss {:.4}, {stats}", total / stats.batches as f64);
    }
    Ok(())
}
