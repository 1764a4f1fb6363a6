//! Tells the tests which vector instructions this machine has, so that the tests of the others
//! show as ignored. The library itself chooses its kernels when it runs.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(built_on_avx2, built_on_avx512)");
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2")
        && std::env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch == "x86_64")
    {
        println!("cargo::rustc-cfg=built_on_avx2");
        if is_x86_feature_detected!("avx512vbmi2") {
            println!("cargo::rustc-cfg=built_on_avx512");
        }
    }
}
