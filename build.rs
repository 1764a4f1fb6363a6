//! Compiles the C++ shim, and records where libtorch is so that binaries need no variables.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "torch")]
    build_shim();
}

#[cfg(feature = "torch")]
fn build_shim() {
    use std::env;
    use std::path::PathBuf;

    if cfg!(feature = "doc-only") {
        println!("cargo::rustc-env=COLFEED_LIBTORCH_VERSION=none");
        return;
    }
    println!("cargo::rerun-if-changed=src/torch/shim.cpp");
    println!("cargo::rerun-if-env-changed=LIBTORCH_CXX11_ABI");
    println!("cargo::rerun-if-env-changed=LIBTORCH_INCLUDE");
    let lib = PathBuf::from(env::var_os("DEP_TCH_LIBTORCH_LIB").expect("torch-sys sets this"));
    let root = env::var_os("LIBTORCH_INCLUDE").map_or_else(|| lib.join(".."), PathBuf::from);
    let abi = env::var("LIBTORCH_CXX11_ABI").unwrap_or_else(|_| "1".to_owned());
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .warnings(false)
        .include(root.join("include"))
        .define("_GLIBCXX_USE_CXX11_ABI", abi.as_str())
        .file("src/torch/shim.cpp")
        .compile("colfeed_shim");
    let header = std::fs::read_to_string(root.join("include/torch/headeronly/version.h")).unwrap_or_default();
    let version = header.split('"').nth(1).unwrap_or("of unknown version");
    println!("cargo::rustc-env=COLFEED_LIBTORCH_VERSION={version}");
    // Named again after the shim, so that the linker keeps what only the shim uses.
    println!("cargo::rustc-link-lib=torch_cpu");
    println!("cargo::rustc-link-lib=c10");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", lib.display());
}
