//! The extension module `colfeed._native`, which wraps the Rust library for the Python package in
//! `python/colfeed`. `_native.pyi` there declares its interface, and must change with it.

mod arrays;
mod backend;
mod callbacks;
mod loader;
mod local;
mod query;
mod reports;
mod rows;
mod settings;
mod tables;
mod transform;
mod waiting;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use super::*;
    #[pymodule_export]
    use crate::{
        arrays::Elements,
        callbacks::{end_callbacks, forget_callbacks},
        loader::Loader,
        query::{Fit, Query},
        tables::Table,
        transform::Transform,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the `colfeed` command line, and returns its exit status.
    #[pyfunction]
    fn run_command(py: Python, args: Vec<std::ffi::OsString>) -> u8 {
        py.detach(|| colfeed::cli::run(args))
    }
}
