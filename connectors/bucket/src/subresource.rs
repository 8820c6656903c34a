//! Requests for *subresources*, such as an object's ACL and its tags. The library `object_store` has no such requests,
//! so each is made here from a recorded HEAD request for the object.

use object_store::aws::AwsAuthorizer;
use object_store::client::{HttpRequest, HttpRequestBody};
use object_store::path::Path as Key;
use object_store::{Attributes, Error, GetOptions, HeaderValue};
use rowferry_core::{Code, Fault, OrFault, Result, fault};
use rowferry_formats::storage::changed_by_another;
use serde::de::DeserializeOwned;

use crate::client::BucketClient;
use crate::errors::classify_error;
use crate::recording::RecordedHead;

/// What a HEAD request has shown of an existing object.
pub(crate) struct Head {
    /// The headers that the library understands, such as the content type.
    pub attributes: Attributes,
    recorded: RecordedHead,
}

/// What the service says when it is asked for an object's ACL or tags.
pub(crate) enum Answer<T> {
    Given(T),
    /// The connection may not see it.
    Denied,
    /// The service or the bucket has no such thing.
    Absent,
}

impl Head {
    /// Sends the HEAD request. The load has seen the object before, so if it is missing, another writer has removed it.
    pub(crate) async fn request(client: &dyn BucketClient, key: &Key) -> Result<Self> {
        let object = match client.get_opts(key, GetOptions { head: true, ..GetOptions::default() }).await {
            Ok(object) => object,
            Err(Error::NotFound { .. }) => return Err(changed_by_another()),
            Err(error) => return Err(classify_error(error)),
        };
        let recorded = object.extensions.get::<RecordedHead>();
        let recorded = recorded.ok_or_else(|| fault!(Internal, "an answer was not kept"))?.clone();
        Ok(Self { attributes: object.attributes.clone(), recorded })
    }

    /// A header of the response.
    pub(crate) fn header(&self, name: &str) -> Option<&HeaderValue> {
        self.recorded.response_headers.get(name)
    }

    /// Whether the response has this header, which holds a count, and the count is not zero.
    pub(crate) fn has_nonzero(&self, name: &str) -> bool {
        self.header(name).is_some_and(|count| count != "0")
    }

    /// The region in the request's signature, whose credential is `KEY/DATE/REGION/SERVICE/aws4_request`.
    fn region(&self) -> Option<&str> {
        let signature = self.recorded.request_headers.get("authorization")?.to_str().ok()?;
        let (credential, _) = signature.split_once("/aws4_request")?;
        credential.rsplit('/').nth(1)
    }

    /// Gets a subresource of the object, with the credentials that the HEAD request had.
    pub(crate) async fn get_subresource<T: DeserializeOwned>(
        &self,
        client: &dyn BucketClient,
        subresource: &str,
    ) -> Result<Answer<T>> {
        self.get(client, &self.recorded.url, subresource).await
    }

    /// Gets a subresource of the S3 bucket that holds the object, whose name is `key`.
    pub(crate) async fn get_bucket_subresource<T: DeserializeOwned>(
        &self,
        client: &dyn BucketClient,
        key: &Key,
        subresource: &str,
    ) -> Result<Answer<T>> {
        let object_url = &self.recorded.url;
        let bucket_url = object_url.rsplitn(key.parts().count() + 1, '/').last().unwrap_or_default();
        self.get(client, &format!("{bucket_url}/"), subresource).await
    }

    async fn get<T: DeserializeOwned>(
        &self,
        client: &dyn BucketClient,
        url: &str,
        subresource: &str,
    ) -> Result<Answer<T>> {
        let RecordedHead { http, request_headers, .. } = &self.recorded;
        let mut request = HttpRequest::new(HttpRequestBody::empty());
        *request.uri_mut() = format!("{url}?{subresource}").parse().or_fault(Code::Internal, "make a URL")?;
        if let (Some(region), Some(credentials)) = (self.region(), client.aws_credentials()) {
            let credential = credentials.get_credential().await.map_err(classify_error)?;
            AwsAuthorizer::new(&credential, "s3", region)
                .with_request_payer(request_headers.contains_key("x-amz-request-payer"))
                .try_authorize(&mut request, None)
                .map_err(classify_error)?;
        } else if let Some(token) = request_headers.get("authorization") {
            request.headers_mut().insert("authorization", token.clone());
        }
        let unanswered = || {
            fault!(Unreachable, "the storage service did not give the object's {subresource}")
                .with_hint("check it")
        };
        let response = http.execute(request).await.map_err(|_| unanswered())?;
        match response.status().as_u16() {
            200 => {}
            401 | 403 => return Ok(Answer::Denied),
            400 | 402 | 404..=407 | 501 => return Ok(Answer::Absent),
            _ => return Err(unanswered()),
        }
        let body = response.into_body().bytes().await.map_err(|_| unanswered())?;
        quick_xml::de::from_reader(&body[..]).map(Answer::Given).map_err(|_| not_understood(subresource))
    }
}

/// The fault for an ACL or tags that the connection may not read. `setting` says that objects have none, and
/// `location` is where the user writes it.
pub(crate) fn may_not_read(what: &str, permissions: &str, setting: &str, location: &str) -> Fault {
    fault!(
        Refused,
        "the connection may not read the object's {what}, so its new version could have other readers"
    )
    .with_hint(format!(
        "grant {permissions}, or set `{setting}: false` in {location} if the objects have no {what}"
    ))
}

/// The fault for a subresource whose XML has an unknown form.
pub(crate) fn not_understood(what: &str) -> Fault {
    fault!(Refused, "the object's {what} cannot be understood, so its new version cannot keep it")
        .with_hint("remove the object")
}
