//! Batches as libtorch tensors, and who owns their memory.

use std::sync::Arc;

use colfeed::arrow::array::{ArrayRef, AsArray, Float32Array, RecordBatch};
use colfeed::tch::{Kind, Tensor};
use colfeed::{Batch, CacheMode, Device, ErrorKind, LoaderBuilder, Session, Shuffle, Transfer};

use crate::support::{Folder, assert_has, counting, numbers};

fn values(tensor: &Tensor) -> Vec<f64> {
    Vec::try_from(tensor.to_kind(Kind::Double).flatten(0, -1)).unwrap()
}

#[test]
fn each_column_has_its_kind_and_shape() {
    let folder = Folder::with("a,b,s\n1,2,x\n3,4,y\n");
    let sql = "SELECT tensor(a, b, shape => [1, 2, 1]) AS x, a AS label, a / 2.0 AS f, a > 1 AS flag, s,
        tensor(a, dtype => 'float16') AS h, tensor(a, dtype => 'float64') AS d, tensor(a, dtype => 'int32') AS i,
        tensor(a, dtype => 'uint8') AS u FROM t";
    let batch = folder.sql(sql).unwrap().loader().build().unwrap().epoch().next().unwrap().unwrap();
    for (name, kind, size, expected) in [
        ("x", Kind::Float, vec![2, 1, 2, 1], vec![1.0, 2.0, 3.0, 4.0]),
        ("label", Kind::Int64, vec![2], vec![1.0, 3.0]),
        ("f", Kind::Float, vec![2], vec![0.5, 1.5]),
        ("flag", Kind::Bool, vec![2], vec![0.0, 1.0]),
        ("h", Kind::Half, vec![2, 1], vec![1.0, 3.0]),
        ("d", Kind::Double, vec![2, 1], vec![1.0, 3.0]),
        ("i", Kind::Int, vec![2, 1], vec![1.0, 3.0]),
        ("u", Kind::Uint8, vec![2, 1], vec![1.0, 3.0]),
    ] {
        assert_eq!(
            (batch[name].kind(), batch[name].size(), values(&batch[name])),
            (kind, size, expected),
            "{name}"
        );
    }
    assert_eq!(batch.array("s").unwrap().as_string::<i32>().value(1), "y");
    assert!(batch.tensor("s").is_none());
}

/// Windows, a ragged column and `one_hot` have their own ways to a device.
fn check_sequences_on(device: Device) {
    let folder = Folder::with(counting(3000));
    let sql = "SELECT id, history(tensor(id), 3, pad => -1) OVER w AS past, future(tensor(id), 2, pad => -2) OVER w AS next,
        ragged(range(id, id + id % 3)) AS items, one_hot(id % 9, 9) AS class FROM t WINDOW w AS (PARTITION BY id % 2 ORDER BY id)";
    for transfer in [Transfer::Copy, Transfer::Mapped, Transfer::Resident] {
        let mut loader =
            folder.loader(sql).shuffle(Shuffle::Global).device(device).transfer(transfer).build().unwrap();
        let mut rows = 0;
        for batch in loader.epoch().map(Result::unwrap) {
            let ids = values(&batch["id"]);
            let of_each = |row: fn(f64) -> Vec<f64>| ids.iter().copied().flat_map(row).collect::<Vec<f64>>();
            assert_eq!(batch["past"].size(), [100, 3, 1]);
            assert_eq!(
                values(&batch["past"]),
                of_each(|id| [id - 4.0, id - 2.0, id].map(|own| own.max(-1.0)).into())
            );
            let padded =
                |id: f64| [id + 2.0, id + 4.0].map(|own| if own < 3000.0 { own } else { -2.0 }).into();
            assert_eq!(values(&batch["next"]), of_each(padded));
            assert_eq!(values(&batch["class"].argmax(1, false)), of_each(|id| vec![id % 9.0]));
            let items = batch.ragged("items").unwrap();
            assert_eq!(values(&items.values), of_each(|id| [id, id + 1.0][..id as usize % 3].into()));
            let lengths: Vec<f64> = values(&items.offsets).windows(2).map(|pair| pair[1] - pair[0]).collect();
            assert_eq!(lengths, of_each(|id| vec![id % 3.0]));
            rows += batch.rows();
        }
        assert_eq!(rows, 3000);
    }
}

#[test]
fn sequences_with_each_transfer() {
    check_sequences_on(Device::Cpu);
}

#[test]
#[ignore = "it needs a GPU"]
fn sequences_on_a_gpu() {
    check_sequences_on(Device::Cuda(None));
}

#[test]
fn kept_batches_outlive_the_loader() {
    let folder = Folder::with(counting(150_000));
    let query = folder.sql("SELECT tensor(id, a) AS x FROM t").unwrap();
    let mut loader = query.loader().batch_size(1000).build().unwrap();
    let views: Vec<Tensor> = loader.epoch().map(|batch| batch.unwrap()["x"].select(1, 0)).collect();
    loader.epoch().for_each(|batch| drop(batch.unwrap()["x"].shallow_clone().fill_(-1)));
    drop((loader, query));
    assert!(values(&Tensor::cat(&views, 0)).into_iter().eq((0..150_000).map(f64::from)));
}

/// Overwrites each tensor as soon as it has been read, for two epochs.
fn read_and_overwrite(builder: LoaderBuilder) -> Vec<f64> {
    let mut loader = builder.batch_size(2).build().unwrap();
    let mut seen = Vec::new();
    for _ in 0..2 {
        for batch in loader.epoch().map(Result::unwrap) {
            for name in ["x", "y"] {
                seen.extend(values(&batch[name]));
                let _ = batch[name].shallow_clone().fill_(-1);
            }
        }
    }
    seen
}

#[test]
fn changing_a_batch_in_place_changes_nothing_else() {
    let column: ArrayRef = Arc::new(Float32Array::from(vec![1.0, 2.0]));
    let table = RecordBatch::try_from_iter([("a", column.clone())]).unwrap();
    let folder = Folder::with("a\n1\n2\n");
    let session: Session = folder.session().batches("m", table.schema(), vec![table]);
    for sql in [
        "SELECT a AS x, a AS y FROM m",
        "SELECT a AS x, a AS y FROM t",
        "SELECT x, x AS y FROM (SELECT tensor(a) AS x FROM t)",
        "SELECT r.a AS x, tensor(r.a) AS y FROM t l CROSS JOIN t r",
    ] {
        let builder = session.sql(sql).unwrap().loader().disk_cache(folder.cache());
        let cached =
            [CacheMode::Off, CacheMode::Memory, CacheMode::Disk].map(|cache| builder.clone().cache(cache));
        for builder in cached.into_iter().chain([builder.transfer(Transfer::Resident)]) {
            let seen = read_and_overwrite(builder);
            assert!(seen.len() >= 8 && seen.iter().all(|value| *value > 0.0), "{sql}: {seen:?}");
        }
    }
    assert_eq!(numbers(&column), [1.0, 2.0]);
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_each_transfer_gives_the_cpus_values() {
    let folder = Folder::with(counting(5000));
    let builder =
        folder.sql("SELECT tensor(a, b) AS x FROM t").unwrap().loader().shuffle(Shuffle::Window(999));
    let all = |batches: Vec<Batch>| batches.iter().flat_map(|batch| values(&batch["x"])).collect::<Vec<_>>();
    let on_cpu = all(builder.clone().build().unwrap().epoch().map(Result::unwrap).collect());
    for transfer in [Transfer::Copy, Transfer::Mapped, Transfer::Resident] {
        let mut loader = builder.clone().device(Device::Cuda(None)).transfer(transfer).build().unwrap();
        let batches: Vec<Batch> = loader.epoch().map(Result::unwrap).collect();
        assert!(batches[0]["x"].device().is_cuda());
        assert_eq!(all(batches), on_cpu);
    }
}

#[test]
fn cuda_is_an_error_only_with_no_gpu_and_auto_says_what_it_chose() {
    let folder = Folder::with(counting(5));
    let builder = folder.sql("SELECT tensor(a, b) AS x FROM t").unwrap().loader();
    let has_gpu = Device::Auto.resolve().unwrap().is_cuda();
    for transfer in [Transfer::Copy, Transfer::Mapped, Transfer::Resident] {
        let failure = builder.clone().device(Device::Cuda(None)).transfer(transfer).build().err();
        assert_eq!(failure.map(|error| error.kind()), (!has_gpu).then_some(ErrorKind::Device));
    }
    builder.device(Device::Auto).build().unwrap();
    assert_has(folder.warnings().concat(), &[if has_gpu { "auto chose cuda" } else { "auto chose cpu" }]);
}

/// The test runs itself again, with some other library in the place of NVIDIA's driver.
#[test]
fn cuda_is_found_by_a_program_that_seeds_first() {
    if std::env::var_os("COLFEED_TEST_HAS_DRIVER").is_some() {
        colfeed::tch::manual_seed(0);
        let failure = Device::Cuda(None).resolve().err().map(|error| error.to_string()).unwrap_or_default();
        return assert_eq!(colfeed::tch::utils::has_cudart(), !failure.contains("no CUDA support"));
    }
    let folder = tempfile::tempdir().unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let library = maps.split_whitespace().find(|path| path.contains("/libgcc_s")).unwrap();
    std::os::unix::fs::symlink(library, folder.path().join("libcuda.so.1")).unwrap();
    let paths =
        format!("{}:{}", std::env::var("LD_LIBRARY_PATH").unwrap_or_default(), folder.path().display());
    let run = std::process::Command::new(std::env::current_exe().unwrap())
        .arg("cuda_is_found_by_a_program_that_seeds_first")
        .envs([("COLFEED_TEST_HAS_DRIVER", "1"), ("LD_LIBRARY_PATH", &paths)])
        .output();
    assert_has(String::from_utf8_lossy(&run.unwrap().stdout), &["1 passed"]);
}

#[test]
fn a_resident_table_gives_the_same_batches() {
    let folder = Folder::with(counting(70_000));
    let sql = "SELECT tensor(a, b, shape => [2, 1]) AS x, b = 0 AS flag, 'r' || id AS name FROM t";
    for shuffle in [Shuffle::Off, Shuffle::Global] {
        let read = |transfer| {
            let builder = folder.loader(sql).shuffle(shuffle).batch_size(9000).transfer(transfer);
            let parts = |batch: Batch| {
                (batch["x"].size(), values(&batch["x"]), values(&batch["flag"]), batch.array("name").cloned())
            };
            builder.build().unwrap().epoch().map(|batch| parts(batch.unwrap())).collect::<Vec<_>>()
        };
        let resident = read(Transfer::Resident);
        assert!(resident.len() == 8 && resident == read(Transfer::Copy));
    }
}

#[test]
fn a_column_can_have_its_own_device() {
    let folder = Folder::with(counting(3));
    let builder = folder.loader("SELECT tensor(a) AS x, b FROM t").device(Device::Auto);
    let batch =
        builder.clone().column_device("B", Device::Cpu).build().unwrap().epoch().next().unwrap().unwrap();
    assert_eq!(
        [batch["x"].device(), batch["b"].device()],
        [Device::Auto.resolve().unwrap(), colfeed::tch::Device::Cpu]
    );
    assert_eq!(
        builder.clone().column_device("b", Device::Cuda(Some(99))).build().err().unwrap().kind(),
        ErrorKind::Device
    );
    assert_has(
        builder.column_device("absent", Device::Cpu).build().err().unwrap().to_string(),
        &["no column absent"],
    );
}
