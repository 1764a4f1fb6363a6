//! Takes the place of the commands that need libtorch, in a build that has none.

use std::ffi::OsString;

use super::CommandResult;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    ignored: Vec<OsString>,
}

pub fn run(_: &Args) -> CommandResult {
    devices::run()
}

pub mod devices {
    pub fn run() -> super::CommandResult {
        Err("this command needs libtorch, which this build of colfeed does not link. To get one that does, \
             run `make release` in colfeed's source folder, and use target/release/colfeed"
            .into())
    }
}
