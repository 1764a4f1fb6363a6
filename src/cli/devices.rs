//! `colfeed devices`, which lists the devices that libtorch can use, and times a training step on each.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use tch::{Kind, Tensor};

use super::CommandResult;
use crate::{Batch, Device, Loader};

/// The size of a training step to time, which has one linear layer.
struct StepSize {
    name: &'static str,
    rows: i64,
    inputs: i64,
    outputs: i64,
}

const STEPS: [StepSize; 2] = [
    StepSize { name: "small", rows: 2, inputs: 13, outputs: 1 },
    StepSize { name: "large", rows: 512, inputs: 1617, outputs: 1024 },
];
/// How long each size of step is repeated on each device.
const TIME_FOR_EACH: Duration = Duration::from_millis(300);

pub fn run() -> CommandResult {
    let mut out = io::stdout().lock();
    let threads = std::thread::available_parallelism()?;
    writeln!(out, "libtorch {}, with {} threads", env!("COLFEED_LIBTORCH_VERSION"), tch::get_num_threads())?;
    writeln!(
        out,
        "cpu: {}, {threads} threads, features: {}",
        std::env::consts::ARCH,
        cpu_features().join(" ")
    )?;
    writeln!(out, "  {}", timings(tch::Device::Cpu))?;
    if let (Err(error), 0) = (Device::Cuda(None).resolve(), tch::Cuda::device_count()) {
        writeln!(out, "{error}")?;
    }
    for gpu in 0..tch::Cuda::device_count() as usize {
        match Device::Cuda(Some(gpu)).resolve() {
            Ok(device) => writeln!(out, "cuda:{gpu}\n  {}", timings(device))?,
            Err(error) => writeln!(out, "{error}")?,
        }
    }
    let sizes = STEPS.map(|StepSize { name, rows, inputs, outputs }| {
        format!("{name} is {rows} rows, {inputs} to {outputs}")
    });
    Ok(writeln!(
        out,
        "A step copies a batch in, and runs a linear layer forward and back: {}.",
        sizes.join("; ")
    )?)
}

fn cpu_features() -> Vec<&'static str> {
    #[cfg(target_arch = "x86_64")]
    let features = [
        ("avx2", is_x86_feature_detected!("avx2")),
        ("bmi2", is_x86_feature_detected!("bmi2")),
        ("fma", is_x86_feature_detected!("fma")),
        ("avx512f", is_x86_feature_detected!("avx512f")),
    ];
    #[cfg(target_arch = "aarch64")]
    let features = [("neon", std::arch::is_aarch64_feature_detected!("neon"))];
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let features = [("none that colfeed uses", true)];
    features.into_iter().filter(|(_, present)| *present).map(|(name, _)| name).collect()
}

fn timings(device: tch::Device) -> String {
    let time = |StepSize { name, rows, inputs, outputs }| {
        let batch = Tensor::rand([rows, inputs], tch::kind::FLOAT_CPU);
        let weights = Tensor::rand([inputs, outputs], (Kind::Float, device)).set_requires_grad(true);
        let step = || {
            batch.to(device).matmul(&weights).square().mean(None).backward();
            // Reading a value waits for the device.
            weights.grad().double_value(&[0, 0])
        };
        // The first step warms the device up, and is not timed.
        step();
        let start = Instant::now();
        let mut steps = 0_usize;
        loop {
            step();
            steps += 1;
            if start.elapsed() >= TIME_FOR_EACH {
                break;
            }
        }
        format!("{name} step {:.3} ms", start.elapsed().as_secs_f64() * 1e3 / steps as f64)
    };
    STEPS.map(time).join(", ")
}

/// A line that gives the type, shape and device of each tensor in a batch.
pub fn placement(batch: &Batch, loader: &Loader<Batch>) -> String {
    let describe = |column: crate::Column| {
        let tensor = batch.tensor(&column.name)?;
        Some(format!(
            "{} {}{:?} on {}",
            column.name,
            column.dtype?,
            tensor.size(),
            Device::from(tensor.device())
        ))
    };
    format!("tensors: {}", loader.schema().into_iter().filter_map(describe).collect::<Vec<_>>().join(", "))
}
