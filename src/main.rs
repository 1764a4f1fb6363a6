//! The `colfeed` command. Its code is in the library, because the Python package runs it too.

fn main() -> std::process::ExitCode {
    colfeed::cli::run(std::env::args_os()).into()
}
