//! Tells the tests whether this machine has AVX2, so that those of the vector kernels show as
//! ignored where it does not. The library itself chooses its kernels when it runs.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(built_on_avx2)");
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2")
        && std::env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch == "x86_64")
    {
        println!("cargo::rustc-cfg=built_on_avx2");
    }
}
