//! Builds a client of the library `object_store` for a bucket on S3, Google Cloud Storage or Azure.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AwsCredentialProvider};
use object_store::azure::{MicrosoftAzure, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorage, GoogleCloudStorageBuilder};
use object_store::list::PaginatedListStore;
use object_store::multipart::MultipartStore;
use object_store::{ClientOptions, HeaderMap, ObjectStore, RetryConfig};
use rowferry_core::{Result, fault};

use crate::address::{BucketAddress, Cloud};
use crate::recording::HeadRecording;
use crate::settings::Settings;
use crate::{azure, login};

/// All that this connector needs of a provider's client.
pub(crate) trait BucketClient: ObjectStore + MultipartStore + PaginatedListStore {
    /// The credentials for signing a request that the library does not offer. Only S3 needs them.
    fn aws_credentials(&self) -> Option<&AwsCredentialProvider> {
        None
    }
}

impl BucketClient for AmazonS3 {
    /// Returns the credentials for signing an S3 request that the client library does not offer.
    fn aws_credentials(&self) -> Option<&AwsCredentialProvider> {
        Some(self.credentials())
    }
}

impl BucketClient for GoogleCloudStorage {}

impl BucketClient for MicrosoftAzure {}

/// Builds a client that sends `headers` with every request.
pub(crate) fn build_client(bucket: &BucketAddress, headers: HeaderMap) -> Result<Arc<dyn BucketClient>> {
    let location = bucket.settings_location;
    let settings = Settings::read(bucket)?;
    // A download has no overall timeout, and fails only if it stalls.
    let options = ClientOptions::new()
        .with_timeout_disabled()
        .with_read_timeout(Duration::from_mins(5))
        .with_connect_timeout(Duration::from_secs(30))
        .with_allow_http(settings.has_http_endpoint());
    let retry = RetryConfig { max_retries: 3, ..RetryConfig::default() };
    let Settings { from_environment, stated, .. } = settings;
    let is_anonymous =
        bucket.cloud == Cloud::Google && login::skips_google_signature(&from_environment, &stated);
    // The three builders have the same methods and no common trait, so a function cannot configure them all.
    macro_rules! configured {
        ($builder:expr, $options:expr) => {{
            // `HeadRecording` keeps the URL and headers of HEAD requests, to ask for an object's ACL and tags.
            let mut builder =
                $builder.with_client_options($options).with_retry(retry).with_http_connector(HeadRecording);
            for (key, value) in from_environment {
                // An unknown variable is ignored, since other programs use the same prefix.
                if let Ok(key) = key.parse() {
                    builder = builder.with_config(key, value);
                }
            }
            for (key, value) in stated {
                let unknown = |_| {
                    fault!(BadConfig, "unknown key `{key}` in {location}")
                        .with_hint("the usual ones are endpoint, region, access_key_id and secret_access_key")
                };
                builder = builder.with_config(key.parse().map_err(unknown)?, value);
            }
            builder
        }};
    }
    // The library's message may quote a secret setting, so it is not passed on.
    let unusable = |_| {
        fault!(BadConfig, "the settings in {location} are incomplete or do not fit together")
            .with_hint("check them")
    };
    let name = &bucket.name;
    Ok(match bucket.cloud {
        Cloud::S3 => {
            // The headers may hold a precondition, which a bulk delete does not accept.
            let builder = configured!(
                AmazonS3Builder::new().with_bucket_name(name).with_disable_bulk_delete(!headers.is_empty()),
                options.with_default_headers(headers)
            );
            Arc::new(builder.build().map_err(unusable)?)
        }
        Cloud::Google => {
            let builder = configured!(
                GoogleCloudStorageBuilder::new().with_bucket_name(name),
                options.with_default_headers(headers)
            );
            // The library looks for credentials before a write even if it is told not to sign requests.
            let builder = if is_anonymous { builder.with_bearer_token("") } else { builder };
            Arc::new(builder.build().map_err(unusable)?)
        }
        Cloud::Azure => {
            let builder = configured!(MicrosoftAzureBuilder::new().with_container_name(name), options);
            Arc::new(azure::with_headers(builder, headers).map_err(unusable)?)
        }
    })
}

/// Builds a client for the whole bucket, whatever the address's prefix. It is used when rowferry keeps its own
/// intermediate tables (work tables) in a bucket.
pub fn object_store(bucket: &BucketAddress) -> Result<Arc<dyn ObjectStore>> {
    Ok(build_client(bucket, HeaderMap::new())?)
}
