//! Delivers a loader's Arrow batches as libtorch tensors, on the CPU or a GPU.
//!
//! A numeric column becomes a CPU tensor with no copy. How a column reaches a GPU is decided in
//! `loader/device`, and `backend.rs` carries that out.

mod backend;
mod batch;
mod device;
mod shim;

use colfeed_common::{find_name, suggestion};

use backend::Libtorch;
pub use batch::{Batch, Ragged};
use device::ChosenDevice;

use crate::error::{Error, Result};
use crate::loader::{Device, Loader, LoaderBuilder, ToDevices};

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
        let choose = |device: Device| -> Result<Option<usize>> {
            let ChosenDevice { device, warning } = device.choose()?;
            if let Some(warning) = warning {
                self.query.warn(&warning);
            }
            Ok(if let tch::Device::Cuda(gpu) = device { Some(gpu) } else { None })
        };
        let schema = self.query.schema();
        let names = schema.fields().iter().map(|field| field.name().as_str());
        let mut gpus = vec![choose(self.settings.device)?; names.len()];
        for (name, device) in &self.settings.column_devices {
            let unknown = || {
                Error::setting(format!(
                    "there is no column {name} to put on {device}{}",
                    suggestion(name, names.clone())
                ))
            };
            gpus[find_name(name, false, names.clone()).ok_or_else(unknown)?] = choose(*device)?;
        }
        let delivery = ToDevices::new(Libtorch::default(), gpus, self.settings.transfer);
        self.build_with(delivery)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, mpsc};

    use arrow::array::RecordBatch;
    use colfeed_tensor::OutputPool;

    use super::*;
    use crate::loader::{Delivery, Handover, HostTensor};
    use crate::{Session, Transfer};

    /// Reports the address of each Arrow batch's first column, before the batch becomes tensors.
    struct Spy {
        inner: Arc<ToDevices<Libtorch>>,
        addresses: mpsc::Sender<usize>,
    }

    impl Delivery<Batch> for Spy {
        fn pool(&self) -> &OutputPool {
            self.inner.pool()
        }

        fn ordinary_pool(&self) -> &OutputPool {
            self.inner.ordinary_pool()
        }

        fn sends_ahead(&self) -> bool {
            false
        }

        fn stage(self: Arc<Self>, batch: RecordBatch) -> Result<Handover<Batch>> {
            self.addresses
                .send(HostTensor::of(batch.column(0), self.pool())?.unwrap().bytes.as_ptr().addr())
                .unwrap();
            self.inner.clone().stage(batch)
        }
    }

    #[test]
    fn tensors_in_file_order_are_the_buffer_that_the_scan_wrote() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("t.csv");
        std::fs::write(&path, "a,b,c\n1,2,3\n4,5,6\n7,8,9\n10,11,12\n").unwrap();
        let query = Session::new().table("t", path).sql("SELECT tensor(a .. c) AS features FROM t").unwrap();
        let (sender, arrow_addresses) = mpsc::channel();
        let spy = Spy {
            inner: Arc::new(ToDevices::new(Libtorch::default(), vec![None], Transfer::Copy)),
            addresses: sender,
        };
        let mut loader = query.loader().batch_size(2).build_with(spy).unwrap();
        let batches: Vec<Batch> = loader.epoch().map(Result::unwrap).collect();

        let addresses: Vec<usize> = batches.iter().map(|batch| batch["features"].data_ptr().addr()).collect();
        assert_eq!(addresses, arrow_addresses.try_iter().collect::<Vec<_>>());
        assert_eq!(addresses[1] - addresses[0], 2 * 3 * size_of::<f32>(), "both are slices of one chunk");
        assert!(loader.stats().gather.is_zero());
        assert_eq!(batches[1]["features"].double_value(&[1, 2]), 12.0);
    }
}
