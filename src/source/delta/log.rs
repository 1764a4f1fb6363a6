//! Asks `delta_kernel` what one version of a table consists of.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{ArrayRef, new_empty_array};
use arrow::compute::concat;
use arrow::datatypes::Schema;
use delta_kernel::engine::arrow_conversion::TryIntoArrow;
use delta_kernel::expressions::Scalar;
use delta_kernel::scan::state::ScanFile;
use delta_kernel::schema::StructField;
use delta_kernel::{KernelResult, Snapshot};
use delta_kernel_default_engine::DefaultEngine;
use delta_kernel_default_engine::executor::tokio::TokioBackgroundExecutor;
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use percent_encoding::percent_decode_str;
use url::Url;

use super::DeltaTable;
use crate::error::{Error, Result};
use crate::exec::cancel::abandonable;
use crate::source::files::InputFile;
use crate::store::{Bucket, Object};

/// A folder that has a Delta log.
pub(in crate::source) enum DeltaFolder {
    Local {
        /// The path as the query has it, for `_file` and messages.
        written: PathBuf,
        folder: PathBuf,
    },
    /// The folder's URL, and the objects under it.
    Remote(String, Vec<Object>),
}

/// What the log says, with the files still as URLs.
struct Replayed {
    table: DeltaTable,
    urls: Vec<Url>,
}

impl DeltaFolder {
    fn name(&self) -> String {
        match self {
            Self::Local { written, .. } => written.display().to_string(),
            Self::Remote(url, _) => url.clone(),
        }
    }

    /// The folder as `delta_kernel` takes it, and the store to read it through.
    fn root(&self) -> Result<(Url, Arc<dyn ObjectStore>)> {
        match self {
            Self::Local { folder, .. } => {
                let path = folder.canonicalize().map_err(|cause| Error::io(self.name(), cause))?;
                Ok((
                    Url::from_directory_path(path).expect("it is absolute"),
                    Arc::new(LocalFileSystem::new()),
                ))
            }
            Self::Remote(url, _) => {
                // The kernel runs its requests on a runtime of its own, whose connections end with it.
                let (bucket, key) = Bucket::connect(url)?;
                let mut root = Url::parse(&bucket.url("")).map_err(|cause| Error::io(url, cause))?;
                let segments = key.split('/').filter(|segment| !segment.is_empty());
                root.path_segments_mut().expect("it has a host").pop_if_empty().extend(segments).push("");
                Ok((root, bucket.store()))
            }
        }
    }

    /// Reads the table at `version`, or at its latest.
    pub fn open(self, version: Option<u64>) -> Result<DeltaTable> {
        let (root, store) = self.root()?;
        let (name, own_root) = (self.name(), root.clone());
        let Replayed { table, urls } = abandonable(move || {
            replay(&own_root, store, version).map_err(|cause| {
                let at = version.map(|version| format!(" at version {version}")).unwrap_or_default();
                // The kernel appends a backtrace where the environment asks for those.
                let reason = cause.to_string().lines().next().unwrap_or_default().to_owned();
                Error::data(format!("{name}: cannot read this Delta table{at}: {reason}"))
            })
        })?;
        let objects: HashMap<&str, &Object> = match &self {
            Self::Local { .. } => HashMap::new(),
            Self::Remote(_, objects) => objects.iter().map(|object| (object.key.as_str(), object)).collect(),
        };
        let files = urls.iter().map(|url| self.file_at(url, &root, &objects)).collect::<Result<_>>()?;
        Ok(DeltaTable { files, ..table })
    }

    fn file_at(&self, url: &Url, root: &Url, objects: &HashMap<&str, &Object>) -> Result<InputFile> {
        let Some(relative) = url.as_str().strip_prefix(root.as_str()) else {
            return Err(Error::data(format!(
                "{}: the Delta table has a file outside its folder, {url}, as a shallow clone does. That is not \
                 supported: make a deep clone",
                self.name()
            )));
        };
        let relative = percent_decode_str(relative).decode_utf8_lossy();
        let found = match self {
            Self::Local { written, folder } => {
                let name = written.join(&*relative).to_string_lossy().into_owned();
                let path = Some(folder.join(&*relative)).filter(|path| path.is_file());
                path.map(|path| Ok(InputFile { name, ..InputFile::at(&path)? }))
            }
            Self::Remote(..) => {
                let key = percent_decode_str(&url.path()[1..]).decode_utf8_lossy();
                objects.get(&*key).map(|object| Ok(InputFile::remote((*object).clone())))
            }
        };
        found.unwrap_or_else(|| {
            let reason =
                "the Delta log lists this file, and it is not there. VACUUM deletes those of old versions";
            Err(Error::io_message(Path::new(&self.name()).join(&*relative).display(), reason))
        })
    }
}

fn replay(root: &Url, store: Arc<dyn ObjectStore>, version: Option<u64>) -> KernelResult<Replayed> {
    let engine = DefaultEngine::<TokioBackgroundExecutor>::builder(store).build();
    let builder = Snapshot::builder_for(root.as_str());
    let snapshot = match version {
        Some(version) => builder.at_version(version).build(&engine)?,
        None => builder.build(&engine)?,
    };
    // This fails on a table feature that the kernel does not know, and names it.
    let scan = snapshot.clone().scan_builder().build()?;
    let mut live = Vec::new();
    for part in scan.scan_metadata(&engine)? {
        live = part?.visit_scan_files(live, |live: &mut Vec<ScanFile>, file| live.push(file))?;
    }
    // The order in which the log gives them changes when a checkpoint is written.
    live.sort_by_cached_key(|file| PathBuf::from(&*percent_decode_str(&file.path).decode_utf8_lossy()));

    let (schema, configuration) = (snapshot.schema(), snapshot.table_configuration());
    let mapping = configuration.column_mapping_mode();
    let values_of = |field: &StructField| {
        let is_partition = configuration.logical_partition_columns().contains(field.name());
        is_partition.then(|| partition_values(field, field.physical_name(mapping), &live)).transpose()
    };
    let deleted_in = |file: &ScanFile| Ok(file.dv_info.get_row_indexes(&engine, root)?.unwrap_or_default());
    let arrow_schema: Schema = schema.as_ref().try_into_arrow()?;
    let table = DeltaTable {
        version: snapshot.version(),
        files: Arc::default(),
        partition_values: schema.fields().map(values_of).collect::<KernelResult<_>>()?,
        fields: arrow_schema.fields,
        mapping,
        deleted: live.iter().map(deleted_in).collect::<KernelResult<_>>()?,
    };
    Ok(Replayed { table, urls: live.iter().map(|file| root.join(&file.path)).collect::<Result<_, _>>()? })
}

/// A partition column's value in each of `files`, where it goes by `stored_name`.
fn partition_values(field: &StructField, stored_name: &str, files: &[ScanFile]) -> KernelResult<ArrayRef> {
    let value_in = |file: &ScanFile| {
        match (file.partition_values.get(stored_name), field.data_type().as_primitive_opt()) {
            (Some(text), Some(primitive)) => primitive.parse_scalar(text)?,
            _ => Scalar::Null(field.data_type().clone()),
        }
        .to_array(1)
    };
    let values: Vec<ArrayRef> = files.iter().map(value_in).collect::<KernelResult<_>>()?;
    if values.is_empty() {
        return Ok(new_empty_array(&field.data_type().try_into_arrow()?));
    }
    Ok(concat(&values.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
}
