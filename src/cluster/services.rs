//! Starts Ballista's scheduler and executor, set up to know our operator.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;

use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::{create_scheduler, start_grpc_service_with_listener};
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};

use super::operator::codec;
use super::with_scheme;
use crate::error::{BoxedError, Error, Result};
use crate::exec::IoRuntime;

/// Few threads are needed, since a service only passes messages. The work runs on each query's own threads.
const SERVICE_THREADS: usize = 2;
const STACK_BYTES: usize = 16 << 20;
const HEARTBEAT_SECONDS: u64 = 1;

/// The settings of a scheduler.
pub struct Scheduler {
    /// Where it listens. Port 0 takes any free one.
    pub address: SocketAddr,
    /// The name or address that executors reach it by.
    pub host: String,
    /// An executor that is silent for this long has its tasks given to others.
    pub timeout_seconds: u64,
}

impl Scheduler {
    /// Serves until the process ends. `listening` is called with the scheduler's URL once it is ready.
    pub fn run(self, listening: impl FnOnce(&str)) -> Result<()> {
        let failed = |cause: BoxedError| Error::io(format!("the scheduler on {}", self.address), cause);
        IoRuntime::new(SERVICE_THREADS, STACK_BYTES)?.block_on(async {
            let listener =
                tokio::net::TcpListener::bind(self.address).await.map_err(|cause| failed(cause.into()))?;
            let config = SchedulerConfig {
                external_host: self.host.clone(),
                bind_port: listener.local_addr().map_err(|cause| failed(cause.into()))?.port(),
                executor_timeout_seconds: self.timeout_seconds,
                no_executors_grace_period_seconds: self.timeout_seconds,
                expire_dead_executor_interval_seconds: HEARTBEAT_SECONDS,
                override_physical_codec: Some(codec()),
                ..SchedulerConfig::default()
            };
            let serve = async {
                let url = with_scheme(&config.scheduler_endpoint());
                let cluster = BallistaCluster::new_from_config(&config).await?;
                let scheduler =
                    create_scheduler::<LogicalPlanNode, PhysicalPlanNode>(cluster, Arc::new(config)).await?;
                listening(&url);
                start_grpc_service_with_listener(listener, scheduler).await
            };
            serve.await.map_err(|cause| failed(cause.into()))
        })
    }
}

/// The settings of an executor.
pub struct Executor {
    /// The scheduler's URL.
    pub scheduler: String,
    /// The address that the executor listens on.
    pub bind: IpAddr,
    /// The name or address that others reach the executor by. The default is the address that the scheduler
    /// sees it connect from.
    pub host: Option<String>,
    /// The executor listens on this port and the next. The default is any two free ports.
    pub port: Option<u16>,
    /// How many tasks it runs at once.
    pub slots: usize,
}

impl Executor {
    /// Serves until it gets SIGINT or SIGTERM.
    pub fn run(self) -> Result<()> {
        let url = with_scheme(&self.scheduler);
        let address = url["http://".len()..]
            .rsplit_once(':')
            .and_then(|(host, port)| Some((host.to_owned(), port.parse().ok()?)));
        let (scheduler_host, scheduler_port) = address.ok_or_else(|| {
            Error::setting(format!("the scheduler must be HOST:PORT, not {}", self.scheduler))
        })?;
        let failed = |cause: BoxedError| Error::io(format!("the executor for {url}"), cause);
        // Ballista announces the ports that it is given, so it cannot be given 0. The ports are bound here
        // for a moment, to find out which they are.
        let requested_ports = [0, 1].map(|offset| self.port.map_or(0, |port| port.saturating_add(offset)));
        let listeners = requested_ports.map(|port| TcpListener::bind((self.bind, port)));
        let [port, grpc_port] = listeners
            .map(|listener| listener.and_then(|listener| listener.local_addr()).map(|own| own.port()));
        let work_folder = tempfile::tempdir().map_err(|cause| failed(cause.into()))?;
        let config = ExecutorProcessConfig {
            bind_host: SocketAddr::new(self.bind, 0).to_string().trim_end_matches(":0").to_owned(),
            external_host: self.host,
            port: port.map_err(|cause| failed(cause.into()))?,
            grpc_port: grpc_port.map_err(|cause| failed(cause.into()))?,
            scheduler_host,
            scheduler_port,
            scheduler_connect_timeout_seconds: 30,
            vcores: self.slots,
            work_dir: Some(work_folder.path().to_string_lossy().into_owned()),
            executor_heartbeat_interval_seconds: HEARTBEAT_SECONDS,
            override_physical_codec: Some(codec()),
            ..ExecutorProcessConfig::default()
        };
        let runtime = IoRuntime::new(SERVICE_THREADS, STACK_BYTES)?;
        runtime.block_on(start_executor_process(Arc::new(config))).map_err(|cause| failed(cause.into()))
    }
}
