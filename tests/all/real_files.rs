//! Public data sets, against what Python libraries make of them. They are not in this repository, so
//! these tests are ignored unless `make test` finds their folder.

use std::process::Command;

fn compare(script: &str) {
    let variable = |name| std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set. Run make test"));
    let script = format!("{}/tests/{script}", env!("CARGO_MANIFEST_DIR"));
    let mut python = Command::new(variable("COLFEED_TEST_PYTHON"));
    let output = python
        .args([&script, env!("CARGO_BIN_EXE_colfeed"), &variable("COLFEED_TEST_DATA")])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
#[ignore = "needs the public data sets: see docs/development.md"]
fn public_files_read_as_pandas_and_pyarrow_read_them() {
    compare("compare_real_files.py");
}

#[test]
#[ignore = "needs the public data sets: see docs/development.md"]
fn features_match_scikit_learn_and_numpy() {
    compare("compare_features.py");
}

#[cfg(feature = "torch")]
#[test]
#[ignore = "needs the public data sets: see docs/development.md"]
fn a_run_on_housing_is_read_by_tensorboard_and_safetensors() {
    compare("compare_training.py");
}
