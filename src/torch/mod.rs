//! Delivers a loader's Arrow batches as libtorch tensors, on the CPU or a GPU.
//!
//! A numeric column becomes a CPU tensor with no copy. If any column goes to a GPU, batches are put together
//! in pinned (page-locked) memory, which a GPU can copy from in the background or read directly.

mod batch;
mod device;
mod resident;
mod shim;

use std::sync::Arc;

use arrow::array::RecordBatch;
use colfeed_common::{find_name, suggestion};
use colfeed_tensor::OutputPool;

use tch::Tensor;

use batch::BatchColumn;
pub use batch::{Batch, Ragged};
use device::ChosenDevice;
use resident::Resident;
use shim::{CudaStream, Pinned};

use crate::error::{Error, Result};
use crate::exec::batch_pool;
use crate::loader::{
    BatchGatherer, CachedTable, Delivery, Device, Handover, HostColumn, HostTensor, Loader, LoaderBuilder,
    Transfer,
};

impl LoaderBuilder {
    /// The same as [`Self::build_tensors`]. Without the `torch` feature it is [`Self::build_arrow`], so
    /// its type can change when another crate turns that feature on. Prefer those two, which never change.
    ///
    /// # Errors
    ///
    /// As for [`Self::build_tensors`].
    pub fn build(self) -> Result<Loader<Batch>> {
        self.build_tensors()
    }

    /// A loader of libtorch tensors. It needs the `torch` feature.
    ///
    /// # Errors
    ///
    /// As for [`Self::build_arrow`], and [`Device`](crate::ErrorKind::Device) if a GPU is asked for and
    /// cannot be used.
    pub fn build_tensors(self) -> Result<Loader<Batch>> {
        let choose = |device: Device| -> Result<tch::Device> {
            let ChosenDevice { device, warning } = device.choose()?;
            if let Some(warning) = warning {
                self.query.warn(&warning);
            }
            Ok(device)
        };
        let schema = self.query.schema();
        let names = schema.fields().iter().map(|field| field.name().as_str());
        let mut devices = vec![choose(self.settings.device)?; names.len()];
        for (name, device) in &self.settings.column_devices {
            let unknown = || {
                Error::setting(format!(
                    "there is no column {name} to put on {device}{}",
                    suggestion(name, names.clone())
                ))
            };
            devices[find_name(name, false, names.clone()).ok_or_else(unknown)?] = choose(*device)?;
        }
        let delivery = AsTensors::new(&devices, self.settings.transfer)?;
        self.build_with(delivery)
    }
}

/// How one column reaches its device.
#[derive(Clone)]
enum Route {
    Cpu,
    /// The column is copied to the GPU on a side stream, which all of that GPU's columns share.
    Copy {
        gpu: usize,
        stream: Arc<CudaStream>,
    },
    /// The GPU reads the column from pinned memory.
    Mapped {
        gpu: usize,
    },
}

impl Route {
    fn device(&self) -> tch::Device {
        match self {
            Self::Cpu => tch::Device::Cpu,
            Self::Copy { gpu, .. } | Self::Mapped { gpu } => tch::Device::Cuda(*gpu),
        }
    }
}

/// The delivery that yields a [`Batch`] of tensors.
struct AsTensors {
    pool: OutputPool,
    /// The route of each column, in the order of the schema.
    routes: Vec<Route>,
    resident: bool,
}

impl AsTensors {
    /// `devices` has one entry for each column.
    fn new(devices: &[tch::Device], transfer: Transfer) -> Result<Self> {
        let mut routes = Vec::<Route>::new();
        let mut pool = batch_pool();
        for device in devices {
            let route = match (routes.iter().find(|route| route.device() == *device), *device) {
                (Some(route), _) => route.clone(),
                (None, tch::Device::Cuda(gpu)) => {
                    // One pool serves all columns, since every GPU can read memory that was pinned through
                    // any one of them.
                    pool = OutputPool::giving_back_to(Arc::new(move |bytes| {
                        shim::pin(bytes, gpu).map_err(|error| error.to_string())
                    }));
                    match transfer {
                        // With a resident table, only each batch's row numbers are copied.
                        Transfer::Copy | Transfer::Resident => {
                            Route::Copy { gpu, stream: Arc::new(CudaStream::new(gpu)?) }
                        }
                        Transfer::Mapped => Route::Mapped { gpu },
                    }
                }
                (None, _) => Route::Cpu,
            };
            routes.push(route);
        }
        Ok(Self { pool, routes, resident: transfer == Transfer::Resident })
    }

    /// Starts the `columns` of `batch` on their routes. `select` gets the position of a resident column and
    /// its row numbers, once those are on its device.
    fn stage_columns(
        &self,
        batch: &RecordBatch,
        columns: Vec<HostColumn>,
        select: impl Fn(usize, Tensor) -> Result<Tensor> + Clone + Send + 'static,
    ) -> Result<Handover<Batch>> {
        let stage = |(at, column): (usize, HostColumn)| -> Result<Handover<BatchColumn>> {
            let send = |numbers| self.send(&self.routes[at], numbers);
            Ok(match column {
                HostColumn::Dense(numbers) => {
                    let numbers = send(numbers)?;
                    Box::new(|| numbers().map(BatchColumn::Tensor))
                }
                HostColumn::Ragged { values, offsets } => {
                    let (values, offsets) = (send(values)?, send(offsets)?);
                    Box::new(|| Ok(BatchColumn::Ragged(Ragged { values: values()?, offsets: offsets()? })))
                }
                HostColumn::Selected { rows, .. } => {
                    let (rows, select) = (send(rows)?, select.clone());
                    Box::new(move || select(at, rows()?).map(BatchColumn::Tensor))
                }
                HostColumn::Other => {
                    let array = batch.column(at).clone();
                    Box::new(|| Ok(BatchColumn::Array(array)))
                }
            })
        };
        let staged: Vec<_> = columns.into_iter().enumerate().map(stage).collect::<Result<_>>()?;
        let (schema, rows) = (batch.schema(), batch.num_rows());
        Ok(Box::new(move || {
            let values = staged.into_iter().map(|handover| handover()).collect::<Result<_>>()?;
            Ok(Batch { schema, rows, values })
        }))
    }

    /// Starts one tensor on its way along `route`. Its bytes must be in `self.pool`, and belong to this batch
    /// alone.
    fn send(
        &self,
        route: &Route,
        HostTensor { bytes, dtype, sizes }: HostTensor,
    ) -> Result<Handover<Tensor>> {
        let lease = self.pool.lease_of(&bytes).expect("batches are put together in the pool");
        let mapped_on = if let Route::Mapped { gpu } = *route { Some(gpu) } else { None };
        // SAFETY: the loader hands each row of a pool buffer to one batch, and never reads it again.
        let tensor = unsafe { shim::adopt(bytes, dtype, &sizes, mapped_on) }?;
        const PINNED: &str = "a GPU's pool is pinned";
        Ok(match *route {
            Route::Cpu => Box::new(|| Ok(tensor)),
            Route::Copy { ref stream, .. } => {
                let upload = stream.upload(&tensor, lease.owner().expect(PINNED))?;
                Box::new(|| upload.receive())
            }
            Route::Mapped { gpu } => {
                Box::new(move || lease.owner::<Pinned>().expect(PINNED).receive_mapped(gpu).map(|()| tensor))
            }
        })
    }
}

impl Delivery<Batch> for AsTensors {
    fn pool(&self) -> &OutputPool {
        &self.pool
    }

    fn stages_ahead(&self) -> bool {
        self.routes.iter().any(|route| matches!(route, Route::Copy { .. }))
    }

    fn reside(self: Arc<Self>, table: &Arc<CachedTable>) -> Result<Option<Box<dyn BatchGatherer<Batch>>>> {
        if !self.resident {
            return Ok(None);
        }
        let resident = Resident::upload(self, table)?;
        Ok(resident.map(|resident| Box::new(resident) as _))
    }

    fn stage(&self, batch: RecordBatch) -> Result<Handover<Batch>> {
        let columns = batch.columns().iter().map(|column| HostColumn::of(column, &self.pool));
        self.stage_columns(&batch, columns.collect::<Result<_>>()?, |_, _| {
            unreachable!("nothing is resident")
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::Session;

    /// Reports the address of each Arrow batch's first column, before the batch becomes tensors.
    struct Spy {
        inner: AsTensors,
        addresses: mpsc::Sender<usize>,
    }

    impl Delivery<Batch> for Spy {
        fn pool(&self) -> &OutputPool {
            self.inner.pool()
        }

        fn stages_ahead(&self) -> bool {
            false
        }

        fn stage(&self, batch: RecordBatch) -> Result<Handover<Batch>> {
            self.addresses
                .send(HostTensor::of(batch.column(0), self.pool())?.unwrap().bytes.as_ptr().addr())
                .unwrap();
            self.inner.stage(batch)
        }
    }

    #[test]
    fn tensors_in_file_order_are_the_buffer_that_the_scan_wrote() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("t.csv");
        std::fs::write(&path, "a,b,c\n1,2,3\n4,5,6\n7,8,9\n10,11,12\n").unwrap();
        let query = Session::new().table("t", path).sql("SELECT tensor(a .. c) AS features FROM t").unwrap();
        let (sender, arrow_addresses) = mpsc::channel();
        let spy =
            Spy { inner: AsTensors::new(&[tch::Device::Cpu], Transfer::Copy).unwrap(), addresses: sender };
        let mut loader = query.loader().batch_size(2).build_with(spy).unwrap();
        let batches: Vec<Batch> = loader.epoch().map(Result::unwrap).collect();

        let addresses: Vec<usize> = batches.iter().map(|batch| batch["features"].data_ptr().addr()).collect();
        assert_eq!(addresses, arrow_addresses.try_iter().collect::<Vec<_>>());
        assert_eq!(addresses[1] - addresses[0], 2 * 3 * size_of::<f32>(), "both are slices of one chunk");
        assert!(loader.stats().gather.is_zero());
        assert_eq!(batches[1]["features"].double_value(&[1, 2]), 12.0);
    }
}
