//! The Rust half of gpu/check.py, which says what the arguments and the output are.

use std::error::Error;
use std::time::Instant;

use colfeed::tch::nn::{self, Module, OptimizerConfig};
use colfeed::tch::{self, Kind, Tensor};
use colfeed::{Batch, Device, Loader, LoaderBuilder, Session, Shuffle, Transfer};
use serde_json::json;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SQL: &str = "SELECT tensor(Col4 .. Col1620) AS features, tensor(Col1) AS label FROM data";

fn finish_queued_work(device: tch::Device) {
    if let tch::Device::Cuda(gpu) = device {
        tch::Cuda::synchronize(gpu as i64);
    }
}

fn median_seconds(device: tch::Device, mut epoch: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut timed = |_| {
        let start = Instant::now();
        epoch()?;
        finish_queued_work(device);
        Ok(start.elapsed().as_secs_f64())
    };
    let mut seconds = (0..6).map(&mut timed).collect::<Result<Vec<f64>>>()?.split_off(1);
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[2])
}

fn each_batch(loader: &mut Loader<Batch>, mut step: impl FnMut(&Batch)) -> Result<()> {
    Ok(loader.epoch().try_for_each(|batch| batch.map(|batch| step(&batch)))?)
}

/// Whether the batches equal the CPU's: when they are kept, and when each is dropped while the
/// kernel that reads it is still behind a slow one.
fn check(on_cpu: LoaderBuilder, on_device: LoaderBuilder, device: tch::Device) -> Result<[bool; 2]> {
    let expected: Vec<Batch> = on_cpu.build_tensors()?.epoch().collect::<colfeed::Result<_>>()?;
    let all_equal = |features: &[Tensor]| {
        let equal =
            |(own, expected): (&Tensor, &Batch)| own.to(tch::Device::Cpu).equal(&expected["features"]);
        features.len() == expected.len()
            && features.iter().zip(&expected).all(|pair| pair.0.device() == device && equal(pair))
    };
    let (mut loader, mut kept, mut copies) = (on_device.build_tensors()?, Vec::new(), Vec::new());
    each_batch(&mut loader, |batch| kept.push(batch["features"].shallow_clone()))?;
    let slow = Tensor::ones([if device.is_cuda() { 4096 } else { 8 }; 2], (Kind::Float, device));
    loader.set_epoch(0);
    each_batch(&mut loader, |batch| {
        drop(slow.matmul(&slow));
        copies.push(&batch["features"] * 1.0);
    })?;
    drop(loader);
    Ok([all_equal(&kept), all_equal(&copies)])
}

/// Lets check.py measure this process's memory after it has settled, and after `batches` more.
fn soak(mut loader: Loader<Batch>, device: tch::Device, batches: u64) -> Result<()> {
    for batches in [batches / 4, batches] {
        for _ in 0..batches.div_ceil(loader.batches()?) {
            each_batch(&mut loader, |batch| drop(batch["features"].sum(Kind::Float)))?;
        }
        finish_queued_work(device);
        println!("{}", json!({"pause": true}));
        std::io::stdin().read_line(&mut String::new())?;
    }
    Ok(())
}

fn time(mut loader: Loader<Batch>, device: tch::Device) -> Result<[f64; 3]> {
    let read =
        median_seconds(device, || each_batch(&mut loader, |batch| drop(batch["features"].sum(Kind::Float))))?;
    let weights = nn::VarStore::new(device);
    let layer =
        |name: &str, inputs, outputs| nn::linear(weights.root() / name, inputs, outputs, Default::default());
    let net = nn::seq().add(layer("hidden", 1617, 1024)).add_fn(Tensor::relu).add(layer("out", 1024, 1));
    let mut optimizer = nn::Adam::default().build(&weights, 1e-4)?;
    let mut step = |features: &Tensor, label: &Tensor| {
        optimizer.backward_step(&net.forward(features).mse_loss(label, tch::Reduction::Mean));
    };
    let fed = median_seconds(device, || {
        each_batch(&mut loader, |batch| step(&batch["features"], &batch["label"]))
    })?;
    let ([features, label], steps) =
        ([1617, 1].map(|width| Tensor::ones([100, width], (Kind::Float, device))), loader.batches()?);
    let alone = median_seconds(device, || {
        (0..steps).for_each(|_| step(&features, &label));
        Ok(())
    })?;
    Ok([read, fed, alone])
}

/// Whether CUDA has a context on this GPU, by the driver's own word.
fn has_context(gpu: i32) -> Result<bool> {
    type GetState = unsafe extern "C" fn(device: i32, flags: &mut u32, is_active: &mut i32) -> i32;
    let (mut flags, mut is_active) = (0, 0);
    // SAFETY: libtorch has loaded this library already, and the type is that of CUDA's header.
    let status = unsafe {
        libloading::Library::new("libcuda.so.1")?.get::<GetState>(b"cuDevicePrimaryCtxGetState")?(
            gpu,
            &mut flags,
            &mut is_active,
        )
    };
    if status == 0 { Ok(is_active != 0) } else { Err(format!("the driver gave status {status}").into()) }
}

/// Reads an epoch with each transfer, in a program that has seeded libtorch and run a backward pass first.
fn after_seeding(path: &str, device: Device) -> Result<()> {
    tch::manual_seed(0);
    Tensor::ones([2], tch::kind::FLOAT_CPU).set_requires_grad(true).sum(Kind::Float).backward();
    let builder = Session::new().table("data", path).sql(SQL)?.loader().device(device);
    for transfer in [Transfer::Copy, Transfer::Mapped, Transfer::Resident] {
        each_batch(&mut builder.clone().transfer(transfer).build_tensors()?, |batch| {
            assert_eq!(Device::from(batch["features"].device()), device);
        })?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match &args[..] {
        [path, threads] => {
            let session = Session::new().threads(threads.parse()?).table("data", path);
            let scan = || each_batch(&mut session.sql(SQL)?.loader().build_tensors()?, |_| ());
            println!("{}", json!({"scan": median_seconds(tch::Device::Cpu, scan)?}));
        }
        [path, case, device] if case == "seeded" => after_seeding(path, device.parse()?)?,
        [path, case, device] if case == "alone-on" => {
            after_seeding(path, device.parse()?)?;
            assert!(!has_context(0)?, "a loader on {device} has opened a context on GPU 0");
        }
        [path, device, transfer, batches] => {
            let device = device.parse::<Device>()?.resolve()?;
            let query = Session::new().table("data", path).sql(SQL)?;
            let (transfer, mut right) = (transfer.parse()?, [true; 2]);
            let on_device = |shuffle| query.loader().shuffle(shuffle).device(device).transfer(transfer);
            for shuffle in [Shuffle::Off, Shuffle::Global] {
                let found = check(query.loader().shuffle(shuffle), on_device(shuffle), device)?;
                right = [right[0] && found[0], right[1] && found[1]];
                soak(on_device(shuffle).build_tensors()?, device, batches.parse()?)?;
            }
            let [read, fed, alone] = time(on_device(Shuffle::Global).build_tensors()?, device)?;
            println!(
                "{}",
                json!({"kept": right[0], "dropped": right[1], "read": read, "fed": fed, "alone": alone})
            );
        }
        _ => {
            return Err(
                "usage: gpu_probe FILE (THREADS | seeded DEVICE | alone-on DEVICE | DEVICE TRANSFER BATCHES)"
                    .into(),
            );
        }
    }
    Ok(())
}
