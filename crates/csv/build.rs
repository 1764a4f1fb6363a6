//! Tells the tests which vector instructions this machine has, so that the tests of the others
//! show as ignored. The library itself chooses its kernels when it runs.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(has_vector_kernels, built_on_avx512)");
    let target = std::env::var("CARGO_CFG_TARGET_ARCH").unwrap_or_default();
    if target == "aarch64" {
        println!("cargo::rustc-cfg=has_vector_kernels");
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && target == "x86_64" {
        println!("cargo::rustc-cfg=has_vector_kernels");
        if is_x86_feature_detected!("avx512vbmi2") {
            println!("cargo::rustc-cfg=built_on_avx512");
        }
    }
}
