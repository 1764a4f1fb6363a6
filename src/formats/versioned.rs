//! Reads and writes stored JSON whose `version` field names its format version.

use std::io::Write;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, Result};

/// Parses `json` if its version is from 1 to `newest`. The version is checked first, so that a newer file
/// gives advice to upgrade and not a parse error. `what` names the format in messages.
pub(crate) fn from_json<T: DeserializeOwned>(json: &str, what: &str, newest: u64) -> Result<T> {
    let unreadable =
        |cause: serde_json::Error| Error::setting(format!("this is not a {what}: {cause}")).caused_by(cause);
    let json: Value = serde_json::from_str(json).map_err(unreadable)?;
    if let Some(version) = json["version"].as_u64().filter(|version| !(1..=newest).contains(version)) {
        return Err(Error::setting(format!(
            "the {what} has format version {version}, and this colfeed reads up to {newest}. Upgrade it"
        )));
    }
    serde_json::from_value(json).map_err(unreadable)
}

/// Reads the file at `path` with `parse`, and names it in any error.
pub(crate) fn load<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let json = std::fs::read_to_string(path).map_err(|cause| Error::io(path.display(), cause))?;
    parse(&json).map_err(|cause| Error::setting(format!("{}: {cause}", path.display())).caused_by(cause))
}

/// Writes `json` to `path` atomically. A file with content is replaced only if `parse` takes it for a `what`.
pub(crate) fn save<T>(
    path: &Path,
    json: &str,
    what: &str,
    parse: impl FnOnce(&str) -> Result<T>,
) -> Result<()> {
    let has_content = path.metadata().is_ok_and(|file| file.len() > 0);
    if has_content && load(path, parse).is_err() {
        return Err(Error::setting(format!(
            "{} exists and is not a {what}. Choose another path",
            path.display()
        )));
    }
    crate::atomic::write_whole(path, true, |mut file| writeln!(file, "{json}"))
        .map_err(|cause| Error::io(path.display(), cause))
}
