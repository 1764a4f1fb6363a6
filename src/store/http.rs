//! The HTTP client of every store. It adapts `object_store`'s own client to answers that real servers give, and
//! that the crate would refuse or wait too long for.

use std::sync::LazyLock;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, ETAG, IF_NONE_MATCH};
use http::{HeaderValue, Method, StatusCode};
use http_body_util::{BodyExt, Full, StreamBody};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody,
    HttpService, ReqwestConnector,
};
use object_store::{ClientConfigKey, ClientOptions};
use regex::{Captures, Regex};

/// The progress of an upload cannot be seen, so it is given the time that this rate would need.
const MIN_UPLOAD_BYTES_PER_SECOND: u64 = 64 << 10;

/// A character for private use, which marks a part of a listed key that `object_store` would refuse.
const ODD_PART: &str = "\u{10FFFD}";
/// A control character in a listed key is replaced by the one this much higher, which is for private use too.
const CONTROL_OFFSET: u32 = 0x10_FF00;

tokio::task_local! {
    /// Where this is set, S3 is asked to refuse a write if the object exists.
    pub(super) static ONLY_IF_ABSENT: ();
}

/// Makes clients whose timeout is the longest silence of a server, and not the length of a whole request.
#[derive(Debug, Default)]
pub(super) struct Connector {
    /// Google sends an object that is stored compressed whole and decompressed, whatever range was asked for,
    /// unless the request accepts gzip.
    pub accepts_gzip: bool,
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let timeout = options.get_config_value(&ClientConfigKey::Timeout).unwrap_or_default();
        let max_silence =
            humantime::parse_duration(&timeout).map_err(|cause| object_store::Error::Generic {
                store: "HTTP",
                source: format!("the timeout {timeout} is not a time such as 90s: {cause}").into(),
            })?;
        let inner = ReqwestConnector::default().connect(&options.clone().with_timeout_disabled())?;
        Ok(HttpClient::new(Client { inner, max_silence, accepts_gzip: self.accepts_gzip }))
    }
}

#[derive(Debug)]
struct Client {
    inner: HttpClient,
    max_silence: Duration,
    accepts_gzip: bool,
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, HttpError>>,
) -> Result<T, HttpError> {
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| {
        let message = format!("the server sent nothing for {}", humantime::format_duration(limit));
        Err(HttpError::new(HttpErrorKind::Timeout, std::io::Error::other(message)))
    })
}

#[async_trait::async_trait]
impl HttpService for Client {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let is_for_object = request.uri().query().is_none() && request.method().is_safe();
        if self.accepts_gzip && is_for_object {
            request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
        if request.method() == Method::POST && ONLY_IF_ABSENT.try_with(|()| ()).is_ok() {
            request.headers_mut().insert(IF_NONE_MATCH, HeaderValue::from_static("*"));
        }
        let is_listing = (request.uri().query().unwrap_or_default().split('&'))
            .any(|parameter| matches!(parameter, "list-type=2" | "comp=list"));
        let is_download = request.method() == Method::GET;
        let to_send =
            Duration::from_secs(request.body().content_length() as u64 / MIN_UPLOAD_BYTES_PER_SECOND);
        let (mut head, body) =
            within(self.max_silence + to_send, self.inner.execute(request)).await?.into_parts();

        // `object_store` insists on this header, though it does not hold the answer to it. It would resume a whole
        // answer that is cut by that length, but not without an etag.
        if is_download && !head.headers.contains_key(CONTENT_LENGTH) {
            head.headers.insert(CONTENT_LENGTH, 0.into());
            if head.status == StatusCode::OK {
                head.headers.remove(ETAG);
            }
        }
        let max_silence = self.max_silence;
        let pieces = futures::stream::try_unfold(body.bytes_stream(), move |mut pieces| async move {
            Ok(within(max_silence, pieces.try_next()).await?.map(|piece| (piece, pieces)))
        });
        let frames = sync_wrapper::SyncStream::new(pieces.map_ok(http_body::Frame::data).boxed());
        let mut body = HttpResponseBody::new(StreamBody::new(frames));
        if is_listing {
            let listing = with_odd_parts_marked(&String::from_utf8_lossy(&body.bytes().await?));
            body = HttpResponseBody::new(Full::from(listing).map_err(|never| match never {}));
        }
        Ok(HttpResponse::from_parts(head, body))
    }
}

/// A key may have a part that is empty, `.` or `..`, or a control character, and `object_store` fails a whole
/// listing on one such key. It also drops the last slash of a folder's marker. So the listing's XML is changed
/// before the crate sees it, and [`listed_key`] undoes that.
fn with_odd_parts_marked(xml: &str) -> String {
    static KEY: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"<(Key|Name|Prefix)>([^<]+)<").expect("a valid pattern"));
    static REFERENCE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"&#(x?)([0-9a-fA-F]+);").expect("a valid pattern"));
    let shifted = |code: u32| char::from_u32(CONTROL_OFFSET + code).filter(|_| code < 0x20 || code == 0x7f);
    let marked = |found: &Captures| {
        let key = REFERENCE.replace_all(&found[2], |number: &Captures| {
            let code = u8::from_str_radix(&number[2], if number[1].is_empty() { 10 } else { 16 });
            code.ok().and_then(|code| shifted(code.into())).map_or_else(|| number[0].to_owned(), String::from)
        });
        let key: String = key.chars().map(|own| shifted(own.into()).unwrap_or(own)).collect();
        let is_odd = |part: &str| matches!(part, "" | "." | "..");
        let parts =
            key.split('/').map(|part| if is_odd(part) { [ODD_PART, part].concat() } else { part.to_owned() });
        format!("<{}>{}<", &found[1], parts.collect::<Vec<_>>().join("/"))
    };
    KEY.replace_all(xml, marked).into_owned()
}

/// The true key of an object or a folder in a listing. A folder's ends with a slash, as does its marker's.
pub(super) fn listed_key(key: &object_store::path::Path) -> String {
    let control = |own: char| {
        char::from_u32(u32::from(own).checked_sub(CONTROL_OFFSET)?).filter(char::is_ascii_control)
    };
    key.as_ref().replace(ODD_PART, "").chars().map(|own| control(own).unwrap_or(own)).collect()
}
