//! The `colfeed` command. It is built on the library's public API alone.

#[cfg(feature = "torch")]
mod atomic;
mod cli;
#[cfg(feature = "torch")]
mod train;

fn main() -> std::process::ExitCode {
    cli::run(std::env::args_os()).into()
}
