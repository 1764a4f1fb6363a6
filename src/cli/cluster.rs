//! `colfeed cluster`, which runs a cluster's scheduler or one of its executors.

use std::net::IpAddr;
use std::num::NonZeroUsize;

use super::CommandResult;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Hand out the tasks of exports to executors
    Scheduler {
        #[command(flatten)]
        network: Network,
        /// Where it listens. 0 takes any free port
        #[arg(long, default_value_t = 50050)]
        port: u16,
        /// An executor that is silent for this long has its tasks given to others
        #[arg(long, value_name = "SECONDS", default_value_t = 30)]
        #[arg(value_parser = clap::value_parser!(u64).range(3..=86_400))]
        timeout: u64,
    },
    /// Run a scheduler's tasks
    Executor {
        /// The scheduler to work for
        #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:50050")]
        scheduler: String,
        #[command(flatten)]
        network: Network,
        /// It listens on this port and the next [default: any two that are free]
        #[arg(long)]
        port: Option<u16>,
        /// Tasks that it runs at once. They share all its cores
        #[arg(long, value_name = "N", default_value = "2")]
        slots: NonZeroUsize,
    },
}

#[derive(clap::Args)]
pub struct Network {
    /// The address to listen on. There is no authentication: whoever reaches it can read and write files
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    bind: IpAddr,
    /// The name that other machines reach this one by [default: its address]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
}

#[cfg(feature = "cluster")]
pub fn run(command: Command) -> CommandResult {
    use crate::cluster::{Executor, Scheduler};

    // The name that other machines are to use: `--host`, or else `--bind` if that is one address.
    let host = |Network { bind, host }: Network| {
        let written = if bind.is_ipv6() { format!("[{bind}]") } else { bind.to_string() };
        host.or((!bind.is_unspecified()).then_some(written))
    };
    Ok(match command {
        Command::Scheduler { network, port, timeout } => {
            let address = (network.bind, port).into();
            let host = host(network)
                .ok_or("to listen on every address, give --host too, for executors to answer to")?;
            Scheduler { address, host, timeout_seconds: timeout }
                .run(|url| super::note(format_args!("listening on {url}")))
        }
        Command::Executor { scheduler, network, port, slots } => {
            super::note(format_args!("working for {scheduler}"));
            Executor { scheduler, bind: network.bind, host: host(network), port, slots: slots.get() }.run()
        }
    }?)
}

#[cfg(not(feature = "cluster"))]
pub fn run(_: Command) -> CommandResult {
    Err("this build of colfeed has no cluster. Build it with --features cluster".into())
}
