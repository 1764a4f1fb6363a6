//! Reads stored JSON whose `version` field names its format version.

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
