//! Objects whose `Content-Encoding` says that they are compressed, though their names do not.

use std::io::{self, Write};

use flate2::write::MultiGzDecoder;
use futures::TryStreamExt;
use object_store::{Attribute, GetResult};

/// The compression that must be undone to get the file called `name` from `answer`, if there is one.
///
/// Servers also set the header on a file whose name says that it is compressed, and its reader then undoes that.
/// Values that are no compression, such as `utf-8`, are common too.
pub(super) fn compression_of(answer: &GetResult, name: &str) -> Option<String> {
    let encoding = answer.attributes.get(&Attribute::ContentEncoding)?.to_ascii_lowercase();
    let is_named =
        [".gz", ".gzip", ".zst", ".zstd"].iter().any(|end| name.to_ascii_lowercase().ends_with(end));
    let mut compressions = encoding.split(',').map(|own| own.trim().trim_start_matches("x-"));
    compressions
        .find(|own| matches!(*own, "gzip" | "br" | "deflate" | "zstd") && !is_named)
        .map(str::to_owned)
}

pub(super) fn refusal(why: String) -> object_store::Error {
    object_store::Error::Generic { store: "HTTP", source: why.into() }
}

/// Writes the file called `name` to `out`. The inner error is one of writing or decompressing.
pub(super) async fn copy_decoded(
    answer: GetResult,
    name: &str,
    mut out: impl Write,
) -> object_store::Result<io::Result<()>> {
    async fn copy(answer: GetResult, out: &mut impl Write) -> object_store::Result<io::Result<()>> {
        let mut pieces = answer.into_stream();
        while let Some(piece) = pieces.try_next().await? {
            if let Err(cause) = out.write_all(&piece) {
                return Ok(Err(cause));
            }
        }
        Ok(Ok(()))
    }
    match compression_of(&answer, name).as_deref() {
        None => copy(answer, &mut out).await,
        Some("gzip") => {
            let mut decoder = MultiGzDecoder::new(out);
            Ok(copy(answer, &mut decoder).await?.and_then(|()| decoder.try_finish()))
        }
        Some(other) => Err(refusal(format!("its Content-Encoding is {other}, and only gzip can be read"))),
    }
}
