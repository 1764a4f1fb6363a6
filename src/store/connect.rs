//! Makes the client for an address, with the credentials and settings of the environment.

use std::sync::Arc;
use std::sync::mpsc;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as S3Key};
use object_store::azure::MicrosoftAzureBuilder;
use object_store::client::{HttpConnector, HttpRequestBody};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::http::HttpBuilder;
use object_store::list::PaginatedListStore;
use object_store::multipart::MultipartStore;
use object_store::{ClientConfigKey, ClientOptions, ObjectStore, RetryConfig};

use super::http::Connector;
use super::{Bucket, without_query};
use crate::error::{Error, Result};
use crate::exec::IoRuntime;
use crate::exec::cancel::receive;

/// The most threads in a bucket's runtime. They are enough to decrypt several gigabytes a second.
const MAX_THREADS: usize = 4;
const WEB_TIMEOUT_VARIABLE: &str = "COLFEED_HTTP_TIMEOUT";
/// It is longer than a bucket's, because a web server may make the file before it answers.
const WEB_TIMEOUT: &str = "2m";

const UNUSED_PROFILE: &str = "AWS_PROFILE is set, and colfeed does not read AWS profiles. To use that one, first run: \
                              eval \"$(aws configure export-credentials --format env)\"";

/// What a bucket can do, and a web server cannot.
pub(super) trait CloudStore: ObjectStore + MultipartStore + PaginatedListStore {}

impl<S: ObjectStore + MultipartStore + PaginatedListStore> CloudStore for S {}

pub(super) fn runtime() -> Result<Arc<IoRuntime>> {
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
    let stack_bytes = 2 << 20;
    IoRuntime::new(threads, stack_bytes).map(Arc::new)
}

/// Plain HTTP is used only where the user has written such an address.
pub(super) fn web_options() -> ClientOptions {
    let timeout = std::env::var(WEB_TIMEOUT_VARIABLE).unwrap_or_else(|_| WEB_TIMEOUT.to_owned());
    ClientOptions::new().with_allow_http(true).with_config(ClientConfigKey::Timeout, timeout)
}

impl Bucket {
    /// Returns the bucket of `url`, and the key within it. The key is taken as it is written, with no
    /// percent-decoding.
    pub fn connect(url: &str) -> Result<(Arc<Self>, String)> {
        let (scheme, rest) = url.split_once("://").expect("a URL");
        if matches!(scheme, "http" | "https") {
            return Ok((Self::on_web(url, Connector::default(), runtime()?)?, String::new()));
        }
        let (name, key) = rest.split_once('/').unwrap_or((rest, ""));
        let (root, runtime) = (format!("{scheme}://{name}"), runtime()?);
        let mut advice = None;
        let built: object_store::Result<Arc<dyn CloudStore>> = match scheme {
            "s3" | "s3a" => {
                let mut builder = AmazonS3Builder::from_env().with_url(&root).with_allow_http(true);
                if let Some(region) = region_of(name, &builder, &runtime)? {
                    builder = builder.with_region(region);
                }
                advice = has_unused_profile(&builder).then_some(UNUSED_PROFILE);
                builder.with_http_connector(Connector::default()).build().map(|store| Arc::new(store) as _)
            }
            "az" | "abfs" | "abfss" => {
                let builder = MicrosoftAzureBuilder::from_env().with_url(&root).with_allow_http(true);
                builder.with_http_connector(Connector::default()).build().map(|store| Arc::new(store) as _)
            }
            "gs" => {
                let builder = GoogleCloudStorageBuilder::from_env().with_url(&root);
                let builder =
                    builder.with_config(GoogleConfigKey::Client(ClientConfigKey::AllowHttp), "true");
                builder
                    .with_http_connector(Connector { accepts_gzip: true })
                    .build()
                    .map(|store| Arc::new(store) as _)
            }
            _ => {
                let schemes = "an address must start with s3://, gs://, az://, http:// or https://";
                return Err(Error::io_message(url, schemes));
            }
        };
        let cloud = built.map_err(|cause| Error::io(url, cause))?;
        let bucket = Self {
            root,
            store: cloud.clone(),
            cloud: Some(cloud),
            advice,
            runtime,
            heads: Default::default(),
        };
        Ok((Arc::new(bucket), key.trim_matches('/').to_owned()))
    }

    pub(super) fn on_web(
        url: &str,
        connector: impl HttpConnector,
        runtime: Arc<IoRuntime>,
    ) -> Result<Arc<Self>> {
        let options = web_options();
        let timeout = options.get_config_value(&ClientConfigKey::Timeout).unwrap_or_default();
        let timeout = humantime::parse_duration(&timeout).map_err(|cause| {
            Error::setting(format!(
                "{WEB_TIMEOUT_VARIABLE} must be a time such as 90s, not {timeout}: {cause}"
            ))
        })?;
        // Quick failures are tried again. A server that has been silent for that long is not.
        let retry = RetryConfig { retry_timeout: timeout, ..RetryConfig::default() };
        let builder = HttpBuilder::new().with_url(url).with_client_options(options).with_retry(retry);
        let store = builder.with_http_connector(connector).build();
        // The builder's error would quote the address, whose query may be a secret.
        let store =
            Arc::new(store.map_err(|_| Error::io_message(without_query(url), "it is not a valid address"))?);
        Ok(Arc::new(Self {
            root: url.to_owned(),
            store,
            cloud: None,
            advice: None,
            runtime,
            heads: Default::default(),
        }))
    }
}

/// Whether the user has chosen a profile, and no other credentials that would come before it.
fn has_unused_profile(builder: &AmazonS3Builder) -> bool {
    let is_set = |key| builder.get_config_value(&key).is_some_and(|value| value != "false");
    std::env::var_os("AWS_PROFILE").is_some_and(|name| !name.is_empty())
        && ![S3Key::AccessKeyId, S3Key::SkipSignature].into_iter().any(is_set)
}

/// Asks S3 which region a bucket is in, since a request to any other fails. S3 names it even in a refusal, so
/// this needs no credentials. With no answer the configured region stands, and later requests show the cause.
fn region_of(bucket: &str, builder: &AmazonS3Builder, runtime: &IoRuntime) -> Result<Option<String>> {
    let setting = |key| builder.get_config_value(&key);
    let endpoint = match (setting(S3Key::S3Endpoint).or(setting(S3Key::Endpoint)), setting(S3Key::Region)) {
        // Another server has all its buckets at one address, so what the user says of it holds.
        (Some(_), Some(_)) => return Ok(None),
        (Some(endpoint), None) => endpoint,
        (None, region) => format!("https://s3.{}.amazonaws.com", region.as_deref().unwrap_or("us-east-1")),
    };
    use ClientConfigKey::{AllowInvalidCertificates, ProxyCaCertificate, ProxyExcludes, ProxyUrl, Timeout};
    let mut options = ClientOptions::new().with_allow_http(true);
    for key in [AllowInvalidCertificates, ProxyCaCertificate, ProxyExcludes, ProxyUrl, Timeout] {
        if let Some(value) = setting(S3Key::Client(key)) {
            options = options.with_config(key, value);
        }
    }
    let request = http::Request::head(format!("{}/{bucket}", endpoint.trim_end_matches('/')));
    let ask = async move {
        let (client, request) =
            (Connector::default().connect(&options).ok()?, request.body(HttpRequestBody::empty()).ok()?);
        let answer = client.execute(request).await.ok()?;
        let region = answer.headers().get("x-amz-bucket-region")?.to_str().ok()?;
        // It becomes a part of a host's name.
        region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-').then(|| region.to_owned())
    };
    let (sender, answer) = mpsc::channel();
    runtime.spawn(async move { sender.send(ask.await) });
    Ok(receive(&answer)?.flatten())
}
