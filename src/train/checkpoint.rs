//! Saves and loads the state of training after a whole epoch. A checkpoint is a single safetensors file, so
//! that one rename replaces all of it.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tch::{Device, Kind, Tensor};
use xxhash_rust::xxh3::xxh3_64;

use super::{Architecture, LearningTask, TrainingOptions};
use crate::error::CommandResult;
use crate::features::fit::Fit;
use crate::query::{Query, QuerySpec};
use crate::source::{TableData, anchored};
use crate::sql::Parameters;

const FORMAT_VERSION: &str = "1";
const FILE_NAME: &str = "checkpoint.safetensors";
/// The prefix of the names of the best epoch's weights. The last epoch's weights have no prefix.
const BEST_PREFIX: &str = "best.";

/// The part of a [`QuerySpec`] that a checkpoint stores beside its fit. Its fields are a stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct SavedQuery {
    pub sql: String,
    /// Each table that the query reads: the name or quoted path that the SQL uses for it, and the path that
    /// was read.
    pub tables: Vec<(String, PathBuf)>,
    #[serde(default, skip_serializing_if = "Parameters::is_empty")]
    pub params: Parameters,
}

impl SavedQuery {
    /// Local paths are made absolute, so that prediction finds the tables from any folder.
    pub fn of(query: &Query) -> std::io::Result<Self> {
        let mut tables = query.sources();
        for (_, path) in &mut tables {
            *path = anchored(path)?;
        }
        Ok(Self { sql: query.spec().sql.clone(), tables, params: query.spec().params.clone() })
    }
}

/// All of a checkpoint but its tensors. It is stored as JSON in the file's metadata.
#[derive(Serialize, Deserialize)]
pub struct CheckpointRecord {
    /// The last epoch that was finished, counted from 1.
    pub epoch: u64,
    pub steps: u64,
    pub best_epoch: u64,
    pub best_loss: f64,
    pub recipe: TrainingOptions,
    pub architecture: Architecture,
    pub task: LearningTask,
    pub query: SavedQuery,
    pub fit: Value,
    pub loader_state: Value,
}

impl CheckpointRecord {
    pub fn fit(&self) -> crate::Result<Fit> {
        Fit::from_json(&self.fit.to_string())
    }

    /// The training query, set to give the rows of `tables` for scoring. The parameters of `given` replace
    /// those of training.
    pub fn spec_for_prediction(
        &self,
        tables: Vec<(String, PathBuf)>,
        given: &QuerySpec,
    ) -> crate::Result<QuerySpec> {
        Ok(QuerySpec {
            sql: self.query.sql.clone(),
            tables: tables.into_iter().map(|(name, path)| (name, TableData::Path(path))).collect(),
            params: self.query.params.clone().into_iter().chain(given.params.clone()).collect(),
            files: None,
            fit: Some(self.fit()?),
            for_prediction: true,
            memory_limit: given.memory_limit,
        })
    }
}

/// All that it takes to resume training, or to predict.
pub struct Checkpoint {
    pub record: CheckpointRecord,
    /// The last epoch's weights, and the optimizer's tensors.
    pub state: BTreeMap<String, Tensor>,
    /// The weights of the epoch with the lowest loss.
    pub best: BTreeMap<String, Tensor>,
}

impl Checkpoint {
    pub fn path(folder: &Path) -> PathBuf {
        folder.join(FILE_NAME)
    }

    pub fn save(&self, folder: &Path) -> CommandResult {
        let best = self.best.iter().map(|(name, tensor)| (format!("{BEST_PREFIX}{name}"), tensor));
        let tensors: Vec<_> = (self.state.iter().map(|(name, tensor)| (name.clone(), tensor)).chain(best))
            .map(|(name, tensor)| (name, tensor.size(), bytes_of(tensor)))
            .collect();
        let mut views = Vec::new();
        for (name, size, bytes) in &tensors {
            views.push((
                name,
                TensorView::new(Dtype::F32, size.iter().map(|side| *side as usize).collect(), bytes)?,
            ));
        }
        let record = serde_json::to_string(&self.record)?;
        let checksum = checksum(&record, tensors.iter().map(|(_, _, bytes)| &bytes[..]));
        let metadata = [
            ("colfeed.format_version", FORMAT_VERSION.to_owned()),
            ("colfeed.record", record),
            ("colfeed.checksum", checksum),
        ];
        let metadata = HashMap::from(metadata.map(|(key, value)| (key.to_owned(), value)));
        let bytes = safetensors::serialize(views.iter().map(|(name, view)| (*name, view)), &Some(metadata))?;

        let (path, partial) = (Self::path(folder), folder.join(".checkpoint.partial"));
        let write = || {
            let mut file = File::create(&partial)?;
            file.write_all(&bytes)?;
            file.sync_all()?;
            std::fs::rename(&partial, &path)
        };
        Ok(write().map_err(|cause| format!("{}: {cause}", path.display()))?)
    }

    pub fn load(folder: &Path) -> CommandResult<Self> {
        let path = Self::path(folder);
        let bytes = std::fs::read(&path)
            .map_err(|cause| format!("{}: {cause}. train --out writes it", path.display()))?;
        Ok(Self::parse(&bytes).map_err(|cause| format!("{} cannot be used: {cause}", path.display()))?)
    }

    fn parse(bytes: &[u8]) -> CommandResult<Self> {
        let file = SafeTensors::deserialize(bytes)?;
        let (_, header) = SafeTensors::read_metadata(bytes)?;
        let entry = |key: &str| {
            header
                .metadata()
                .as_ref()
                .and_then(|metadata| metadata.get(key))
                .ok_or("colfeed did not write it")
        };
        let version = entry("colfeed.format_version")?;
        let record = entry("colfeed.record")?;
        let views = file.tensors();
        if version != FORMAT_VERSION {
            return Err(
                format!("it has format version {version}, and this colfeed reads {FORMAT_VERSION}").into()
            );
        }
        if *entry("colfeed.checksum")? != checksum(record, views.iter().map(|(_, view)| view.data())) {
            return Err("it is damaged".into());
        }
        let mut checkpoint =
            Self { record: serde_json::from_str(record)?, state: BTreeMap::new(), best: BTreeMap::new() };
        for (name, view) in views {
            let size: Vec<i64> = view.shape().iter().map(|side| *side as i64).collect();
            let tensor = Tensor::f_from_data_size(view.data(), &size, Kind::Float)?;
            match name.strip_prefix(BEST_PREFIX) {
                Some(name) => checkpoint.best.insert(name.to_owned(), tensor),
                None => checkpoint.state.insert(name, tensor),
            };
        }
        Ok(checkpoint)
    }

    /// Copies the `saved` tensors into `live` ones of the same names.
    pub fn restore(
        saved: &BTreeMap<String, Tensor>,
        live: impl IntoIterator<Item = (String, Tensor)>,
    ) -> CommandResult {
        let _no_gradients = tch::no_grad_guard();
        for (name, mut tensor) in live {
            let saved = saved.get(&name).filter(|saved| saved.size() == tensor.size());
            tensor.f_copy_(
                saved.ok_or_else(|| format!("the checkpoint has no {name} of size {:?}", tensor.size()))?,
            )?;
        }
        Ok(())
    }
}

fn bytes_of(tensor: &Tensor) -> Vec<u8> {
    let mut bytes = vec![0; tensor.numel() * size_of::<f32>()];
    tensor.detach().to(Device::Cpu).contiguous().copy_data_u8(&mut bytes, tensor.numel());
    bytes
}

/// A checksum of the record and the tensors. It adds up their hashes, so that the order of the tensors does
/// not matter.
fn checksum<'a>(record: &str, tensors: impl Iterator<Item = &'a [u8]>) -> String {
    format!("{:016x}", tensors.map(xxh3_64).fold(xxh3_64(record.as_bytes()), u64::wrapping_add))
}
