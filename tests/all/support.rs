//! A folder of files with a session over it, and results in forms that are easy to compare.

use std::path::PathBuf;
use std::process::{Command, Output};
use std::sync::{Arc, Mutex};

use colfeed::arrow::array::{ArrayRef, AsArray, RecordBatch};
use colfeed::arrow::compute::cast;
use colfeed::arrow::datatypes::{DataType, Float64Type};
use colfeed::arrow::util::display::{ArrayFormatter, FormatOptions};
use colfeed::{DiskCache, Loader, LoaderBuilder, Query, Result, Session};
use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;

pub struct Folder {
    root: TempDir,
    warnings: Arc<Mutex<Vec<String>>>,
}

impl Folder {
    pub fn new() -> Self {
        Self { root: TempDir::new().unwrap(), warnings: Arc::default() }
    }

    /// A folder with `t.csv`, which is the table `t`.
    pub fn with(content: impl AsRef<[u8]>) -> Self {
        let folder = Self::new();
        folder.write("t.csv", content);
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        path
    }

    pub fn names(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.root.path()).unwrap();
        let mut names: Vec<String> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Each file is a table, named by what comes before its first dot.
    pub fn session(&self) -> Session {
        let warnings = self.warnings.clone();
        let session =
            Session::new().on_warning(move |warning| warnings.lock().unwrap().push(warning.to_owned()));
        self.names()
            .iter()
            .fold(session, |session, name| session.table(name.split('.').next().unwrap(), self.path(name)))
    }

    /// `./` at the start of a quoted path stands for the folder.
    pub fn sql(&self, sql: &str) -> Result<Query> {
        self.session().sql(&sql.replace("'./", &format!("'{}", self.path("").display())))
    }

    pub fn cache(&self) -> DiskCache {
        DiskCache::new(self.path(".cache"))
    }

    /// A loader whose cache is in the folder.
    pub fn loader(&self, sql: &str) -> LoaderBuilder {
        self.sql(sql).unwrap().loader().disk_cache(self.cache())
    }

    pub fn try_text(&self, sql: &str) -> Result<String> {
        let query = self.sql(sql)?;
        let batches = query.collect()?;
        let names: Vec<_> = query.schema().fields().iter().map(|field| field.name().clone()).collect();
        Ok(self.relative(&[vec![names.join(" | ")], rows(&batches)].concat().join("\n")))
    }

    /// The header and the rows, with ` | ` between cells.
    #[track_caller]
    pub fn text(&self, sql: &str) -> String {
        self.try_text(sql).unwrap()
    }

    #[track_caller]
    pub fn error(&self, sql: &str) -> String {
        self.relative(&self.try_text(sql).unwrap_err().to_string())
    }

    /// The warnings since the last call.
    pub fn warnings(&self) -> Vec<String> {
        self.warnings.lock().unwrap().drain(..).map(|warning| self.relative(&warning)).collect()
    }

    pub fn relative(&self, text: &str) -> String {
        text.replace(self.path("").to_str().unwrap(), "")
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_colfeed"));
        // Cargo sets the library path for tests, and a user's shell does not.
        command.args(args).current_dir(self.root.path()).env_remove("LD_LIBRARY_PATH");
        command.env("COLFEED_CACHE_DIR", self.path(".cache"));
        command
    }

    pub fn run(&self, args: &[&str]) -> Ran {
        self.command(args).output().unwrap().into()
    }
}

#[derive(Debug)]
pub struct Ran {
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
    }
}

impl Ran {
    #[track_caller]
    pub fn json(&self) -> Vec<serde_json::Value> {
        assert_eq!(self.status, Some(0), "{self:?}");
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

pub fn rows(batches: &[RecordBatch]) -> Vec<String> {
    let options = FormatOptions::new().with_null("NULL");
    let of_batch = |batch: &RecordBatch| {
        let columns: Vec<_> =
            batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options).unwrap()).collect();
        let row =
            |row| columns.iter().map(|column| column.value(row).to_string()).collect::<Vec<_>>().join(" | ");
        (0..batch.num_rows()).map(row).collect::<Vec<_>>()
    };
    batches.iter().flat_map(of_batch).collect()
}

/// A plain column, or the elements of a tensor column. A null is NaN.
pub fn numbers(column: &ArrayRef) -> Vec<f64> {
    let elements = column.as_fixed_size_list_opt().map_or(column, |tensor| tensor.values());
    let doubles = cast(elements, &DataType::Float64).unwrap();
    doubles.as_primitive::<Float64Type>().iter().map(|value| value.unwrap_or(f64::NAN)).collect()
}

/// The first column, as integers.
pub fn ids(batch: &RecordBatch) -> Vec<u64> {
    numbers(batch.column(0)).into_iter().map(|id| id as u64).collect()
}

pub fn epoch_ids(loader: &mut Loader<RecordBatch>) -> Vec<Vec<u64>> {
    loader.epoch().map(|batch| ids(&batch.unwrap())).collect()
}

/// `id,a,b` with ids from 0, `a` twice the id and `b` its remainder by 7.
pub fn counting(rows: u64) -> String {
    (0..rows).fold("id,a,b\n".to_owned(), |text, id| text + &format!("{id},{},{}\n", 2 * id, id % 7))
}

/// A header Col1, Col2, ... and then `cell(row, column)`, with columns from 1.
pub fn wide<T: ToString>(rows: usize, columns: usize, cell: impl Fn(usize, usize) -> T) -> String {
    let line = |cell: &dyn Fn(usize) -> String| (1..=columns).map(cell).collect::<Vec<_>>().join(",") + "\n";
    let header = line(&|column| format!("Col{column}"));
    (0..rows).fold(header, |text, row| text + &line(&|column| cell(row, column).to_string()))
}

#[track_caller]
pub fn assert_has(text: impl AsRef<str>, parts: &[&str]) {
    for part in parts {
        assert!(text.as_ref().contains(part), "{part:?} is not in:\n{}", text.as_ref());
    }
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1623), failure_persistence: None, ..Config::default() }
}
