//! The arguments that several commands share.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use super::CommandResult;
use crate::{CacheMode, Device, Fit, LoaderBuilder, Parameter, Query, Sample, Session, Shuffle, Transfer};

#[derive(clap::Args)]
pub struct SessionArgs {
    /// Bind a table name to a file, folder or pattern, or to standard input as -
    #[arg(long, value_name = "NAME=PATH", value_parser = table_binding)]
    pub table: Vec<(String, PathBuf)>,
    /// Give $NAME a value: a number, true, false, null or a list as JSON spells them, or else a text
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    param: Vec<(String, String)>,
    /// Give $NAME a text, even if that looks like a number
    #[arg(long, value_name = "NAME=TEXT", value_parser = name_and_value)]
    text_param: Vec<(String, String)>,
    /// Threads that read and run the SQL [default: one for each core, shared among a machine's ranks]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Memory for sorts, joins, aggregates and fitting vocabularies, such as 2GB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_limit: Option<u64>,
}

#[derive(clap::Args)]
pub struct QueryArgs {
    /// SQL text, or the path of a .sql file
    #[arg(allow_hyphen_values = true, value_parser = query_text)]
    query: String,
    #[command(flatten)]
    session: SessionArgs,
    /// Use this saved fit, and fit nothing
    #[arg(long, value_name = "FILE")]
    fit: Option<PathBuf>,
    /// Save what the query's functions have learned
    #[arg(long, value_name = "FILE")]
    save_fit: Option<PathBuf>,
    /// Save the query as a transform, which gives new rows the same features
    #[arg(long, value_name = "FILE")]
    save_transform: Option<PathBuf>,
}

/// Refuses a mistyped flag, which clap would take for the query. SQL may start with a `--` comment, but then
/// it has more than one line.
fn query_text(text: &str) -> Result<String, &'static str> {
    match text.starts_with('-') && !text.contains('\n') {
        true => Err("there is no such flag"),
        false => Ok(text.to_owned()),
    }
}

fn table_binding(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, path) = text
        .split_once('=')
        .filter(|(name, path)| !name.is_empty() && !path.is_empty())
        .ok_or("expected NAME=PATH")?;
    Ok((name.to_owned(), path.into()))
}

fn name_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

fn column_device(text: &str) -> Result<(String, Device), String> {
    let (name, device) = text.rsplit_once('=').ok_or("expected NAME=DEVICE")?;
    Ok((name.to_owned(), device.parse().map_err(|error: crate::Error| error.to_string())?))
}

fn size(text: &str) -> Result<u64, &'static str> {
    parse_size::parse_size(text).map_err(|_| "expected a size such as 512MB or 2GiB")
}

impl SessionArgs {
    pub fn session(&self) -> CommandResult<Session> {
        let mut session = Session::new();
        for (name, path) in &self.table {
            session = session.table(name, path);
        }
        for (name, text) in &self.param {
            let value = serde_json::from_str(text).ok().filter(|value| !matches!(value, Parameter::Text(_)));
            session = session.param(name, value.unwrap_or_else(|| text.as_str().into()));
        }
        for (name, text) in &self.text_param {
            session = session.param(name, text.as_str());
        }
        if let Some(threads) = self.threads {
            session = session.threads(threads.get());
        }
        if let Some(bytes) = self.memory_limit {
            session = session.memory_limit(bytes.try_into()?);
        }
        Ok(session)
    }
}

impl QueryArgs {
    pub fn plan(&self) -> CommandResult<Query> {
        self.plan_with(None)
    }

    /// Plans the query, and saves its fit and its transform if flags ask for them. `fit` takes the place of `--fit`.
    pub fn plan_with(&self, fit: Option<Fit>) -> CommandResult<Query> {
        let fit = match fit {
            Some(fit) => Some(fit),
            None => self.fit.as_ref().map(Fit::load).transpose()?,
        };
        let mut session = self.session.session()?;
        if let Some(fit) = fit {
            session = session.fit(fit);
        }
        let query = session.sql(&self.sql()?)?;
        if let Some(path) = &self.save_fit {
            query.fit().save(path)?;
        }
        if let Some(path) = &self.save_transform {
            query.transform().build()?.save(path)?;
        }
        Ok(query)
    }

    /// Whether the query's SQL is read from `file`.
    pub fn is_in(&self, file: &Path) -> bool {
        file.canonicalize()
            .is_ok_and(|file| Path::new(&self.query).canonicalize().is_ok_and(|own| own == file))
    }

    /// The query's SQL. An argument that ends in `.sql` is a path if that file exists, or if it has no
    /// whitespace.
    fn sql(&self) -> CommandResult<String> {
        let path = Path::new(&self.query);
        let named_like_a_file =
            path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("sql"));
        if named_like_a_file && (path.exists() || !self.query.contains(char::is_whitespace)) {
            return Ok(std::fs::read_to_string(path).map_err(|cause| format!("{}: {cause}", self.query))?);
        }
        Ok(self.query.clone())
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Loader")]
pub struct LoaderArgs {
    /// Rows in a batch
    #[arg(long, value_name = "N", default_value = "100")]
    pub batch_size: NonZeroUsize,
    /// Leave out a last batch that is not full
    #[arg(long)]
    pub drop_last: bool,
    /// Shuffle all the rows
    #[arg(long, conflicts_with_all = ["shuffle_window", "shuffle_blocks"])]
    shuffle: bool,
    /// Shuffle while streaming, N rows at a time
    #[arg(long, value_name = "N")]
    shuffle_window: Option<NonZeroUsize>,
    /// Shuffle with no cache: read blocks from all over the input, and mix about this many rows in memory
    #[arg(long, value_name = "ROWS", conflicts_with = "shuffle_window")]
    shuffle_blocks: Option<NonZeroUsize>,
    /// Decides the shuffled order, and a model's first weights
    #[arg(long, value_name = "S", default_value_t = 0)]
    pub seed: u64,
    /// Where parsed rows are kept: auto, disk, memory or off
    #[arg(long, value_name = "MODE", default_value = "auto")]
    cache: CacheMode,
    /// Keep only the rows whose column `split` is NAME
    #[arg(long, value_name = "NAME")]
    pub split: Option<String>,
    /// Draw rows with replacement: weighted (by `weight`) or balanced (by `label`)
    #[arg(long, value_name = "HOW")]
    sample: Option<Sample>,
    /// Rows that an epoch draws [default: as many as the query has]
    #[arg(long, value_name = "N", requires = "sample")]
    epoch_rows: Option<u64>,
    /// This process's number, from 0
    #[arg(long, value_name = "R", default_value_t = 0, requires = "world_size")]
    rank: usize,
    /// Processes that share each epoch
    #[arg(long, value_name = "W", default_value = "1")]
    world_size: NonZeroUsize,
    /// cpu, cuda, cuda:N or auto
    #[arg(long, value_name = "D", default_value = "cpu")]
    pub device: Device,
    /// Send one column to a device of its own
    #[arg(long, value_name = "NAME=D", value_parser = column_device)]
    column_device: Vec<(String, Device)>,
    /// How batches reach a GPU: copy, mapped or resident
    #[arg(long, value_name = "MODE", default_value = "copy")]
    transfer: Transfer,
}

impl LoaderArgs {
    /// A loader that gives every row once, in the query's order. Only the flags for the batch size, the cache
    /// and the devices apply.
    pub fn apply_for_evaluation(&self, query: &Query) -> LoaderBuilder {
        let mut builder = query
            .loader()
            .batch_size(self.batch_size.get())
            .cache(self.cache)
            .device(self.device)
            .transfer(self.transfer);
        for (name, device) in &self.column_device {
            builder = builder.column_device(name, *device);
        }
        builder
    }

    /// A loader to which all the flags apply.
    pub fn apply(&self, query: &Query) -> LoaderBuilder {
        let shuffle = match (self.shuffle_window, self.shuffle_blocks) {
            (Some(rows), _) => Shuffle::Window(rows.get()),
            (_, Some(rows)) => Shuffle::Blocks(rows.get()),
            _ if self.shuffle => Shuffle::Global,
            _ => Shuffle::Off,
        };
        let mut builder = (self.apply_for_evaluation(query))
            .drop_last(self.drop_last)
            .shuffle(shuffle)
            .seed(self.seed)
            .rank(self.rank, self.world_size.get());
        if let Some(name) = &self.split {
            builder = builder.split(name);
        }
        if let Some(sample) = self.sample {
            builder = builder.sample(sample);
        }
        if let Some(rows) = self.epoch_rows {
            builder = builder.epoch_rows(rows);
        }
        builder
    }
}
