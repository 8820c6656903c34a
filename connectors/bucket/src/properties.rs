//! The properties that an object keeps when a load rewrites it: its content type and other metadata, its ACL, and on S3
//! its tags, encryption and storage class. A new version starts without any of them, so they are read and sent again.

use std::collections::{BTreeMap, HashMap};

use object_store::path::Path as Key;
use object_store::{Attribute, Attributes, HeaderMap, HeaderValue, TagSet};
use rowferry_core::{Code, OrFault, Result, fault};
use serde::Deserialize;

use crate::address::{BucketAddress, Cloud};
use crate::client::BucketClient;
use crate::google;
use crate::settings::{OBJECT_ACLS, OBJECT_TAGS, Settings};
use crate::subresource::{Answer, Head, may_not_read, not_understood};

/// The metadata in which tools such as rclone and s3cmd describe the old contents. It would be wrong for new ones.
const CONTENT_METADATA: [&str; 3] = ["md5chksum", "mtime", "s3cmd-attrs"];
const S3_HEADERS: [&str; 3] = ["expires", "x-amz-storage-class", "x-amz-website-redirect-location"];
const S3_ENCRYPTION: [&str; 3] = [
    "x-amz-server-side-encryption",
    "x-amz-server-side-encryption-aws-kms-key-id",
    "x-amz-server-side-encryption-bucket-key-enabled",
];
/// Each permission in an ACL, with the header that grants it on a new object.
const S3_GRANTS: [(&str, &str); 5] = [
    ("READ", "x-amz-grant-read"),
    ("WRITE", "x-amz-grant-write"),
    ("READ_ACP", "x-amz-grant-read-acp"),
    ("WRITE_ACP", "x-amz-grant-write-acp"),
    ("FULL_CONTROL", "x-amz-grant-full-control"),
];

#[derive(Default)]
pub(crate) struct Properties {
    pub attributes: Attributes,
    pub tags: TagSet,
    /// The other properties, as headers for the request that starts the upload.
    pub headers: HeaderMap,
}

impl Properties {
    /// Reads the properties of the object `key` that still hold for new contents. `is_gzip` describes those contents.
    /// It fails if the object has a property that its next version could not keep.
    pub(crate) async fn read(
        client: &dyn BucketClient,
        bucket: &BucketAddress,
        key: &Key,
        is_gzip: bool,
    ) -> Result<Self> {
        let head = Head::request(client, key).await?;
        let mut properties = Self::default();
        for (attribute, value) in &head.attributes {
            let still_holds = match attribute {
                Attribute::ContentEncoding => is_gzip && value.as_ref() == "gzip",
                Attribute::Metadata(name) => !CONTENT_METADATA.contains(&name.as_ref()),
                _ => true,
            };
            if still_holds {
                properties.attributes.insert(attribute.clone(), value.clone());
            }
        }
        match bucket.cloud {
            Cloud::S3 => properties.add_s3_properties(client, bucket, key, &head).await?,
            Cloud::Azure if head.has_nonzero("x-ms-tag-count") => {
                return Err(fault!(Refused, "the blob has index tags, which its new version cannot keep")
                    .with_hint("remove them, or load another blob"));
            }
            Cloud::Azure => {}
            Cloud::Google => properties.headers = google::acl_headers(client, bucket, key, &head).await?,
        }
        Ok(properties)
    }

    /// Adds what only S3 has: storage class, expiry, redirect, encryption, tags and ACL.
    async fn add_s3_properties(
        &mut self,
        client: &dyn BucketClient,
        bucket: &BucketAddress,
        key: &Key,
        head: &Head,
    ) -> Result<()> {
        let settings = Settings::read(bucket)?;
        let location = bucket.settings_location;
        // The connection's own encryption, if it states any, replaces that of the old object.
        let keeps_encryption = settings.s3_value("server_side_encryption").is_none();
        let encryption = if keeps_encryption { &S3_ENCRYPTION[..] } else { &[] };
        for name in S3_HEADERS.iter().chain(encryption) {
            if let Some(value) = head.header(name) {
                self.headers.insert(*name, value.clone());
            }
        }
        match head.get_subresource::<Tagging>(client, "tagging").await? {
            Answer::Given(tagging) => {
                for tag in &tagging.tag_set.tag {
                    self.tags.push(&tag.key, &tag.value);
                }
            }
            _ if head.has_nonzero("x-amz-tagging-count") => {
                return Err(fault!(
                    Refused,
                    "the object has tags that the connection may not read, so its new version cannot keep them"
                )
                .with_hint("grant s3:GetObjectTagging and s3:PutObjectTagging"));
            }
            // Amazon shows the count of tags only to a key that may read them, and a policy can grant access by tag.
            Answer::Denied if settings.may_have_tags => {
                let permissions = "s3:GetObjectTagging and s3:PutObjectTagging";
                return Err(may_not_read("tags", permissions, OBJECT_TAGS, location));
            }
            Answer::Denied | Answer::Absent => {}
        }
        match head.get_subresource::<Acl>(client, "acl").await? {
            Answer::Given(acl) => self.headers.extend(acl.headers()?),
            Answer::Denied if settings.may_have_acls => {
                if !has_acls_disabled(client, key, head).await? {
                    return Err(may_not_read(
                        "ACL",
                        "s3:GetObjectAcl and s3:PutObjectAcl",
                        OBJECT_ACLS,
                        location,
                    ));
                }
            }
            Answer::Denied | Answer::Absent => {}
        }
        Ok(())
    }

    /// The attributes as headers for the request that completes a multipart upload to Azure, which the library sends
    /// without them.
    pub(crate) fn azure_headers(&self) -> Result<HeaderMap> {
        let mut headers = HashMap::new();
        for (attribute, value) in &self.attributes {
            let name = match attribute {
                Attribute::CacheControl => "x-ms-blob-cache-control".into(),
                Attribute::ContentDisposition => "x-ms-blob-content-disposition".into(),
                Attribute::ContentEncoding => "x-ms-blob-content-encoding".into(),
                Attribute::ContentLanguage => "x-ms-blob-content-language".into(),
                Attribute::ContentType => "x-ms-blob-content-type".into(),
                Attribute::Metadata(name) => format!("x-ms-meta-{name}"),
                _ => continue,
            };
            headers.insert(name, value.as_ref().to_owned());
        }
        HeaderMap::try_from(&headers).or_fault(Code::Refused, "keep the blob's metadata")
    }
}

/// Whether the S3 bucket of `key` is known to ignore ACLs, as new buckets at Amazon do.
async fn has_acls_disabled(client: &dyn BucketClient, key: &Key, head: &Head) -> Result<bool> {
    match head.get_bucket_subresource::<OwnershipControls>(client, key, "ownershipControls").await? {
        Answer::Given(controls) => Ok(controls.rule.object_ownership == "BucketOwnerEnforced"),
        Answer::Denied | Answer::Absent => Ok(false),
    }
}

// The following types mirror the XML in which S3 gives a bucket's ownership controls, and an object's tags and ACL.

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct OwnershipControls {
    rule: OwnershipRule,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct OwnershipRule {
    object_ownership: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Tagging {
    tag_set: Tags,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Tags {
    tag: Vec<Tag>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Tag {
    key: String,
    value: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Acl {
    owner: Grantee,
    access_control_list: Grants,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Grants {
    grant: Vec<Grant>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Grant {
    grantee: Grantee,
    permission: String,
}

/// An account has an id, and a group a URI.
#[derive(Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "UPPERCASE")]
struct Grantee {
    id: String,
    uri: String,
}

impl Acl {
    /// The headers that give a new object this ACL. An ACL that names only the owner needs no headers, and a bucket
    /// with ACLs disabled would refuse them.
    fn headers(&self) -> Result<HeaderMap> {
        let grants = &self.access_control_list.grant;
        let mut headers = HeaderMap::new();
        if grants.iter().all(|grant| grant.grantee == self.owner) {
            return Ok(headers);
        }
        let mut grantees = BTreeMap::<&str, Vec<String>>::new();
        for Grant { grantee: Grantee { id, uri }, permission } in grants {
            let (_, header) =
                S3_GRANTS.iter().find(|(name, _)| name == permission).ok_or_else(|| not_understood("acl"))?;
            let grantee = if uri.is_empty() { format!("id=\"{id}\"") } else { format!("uri=\"{uri}\"") };
            grantees.entry(header).or_default().push(grantee);
        }
        for (header, grantees) in grantees {
            headers.insert(
                header,
                HeaderValue::from_str(&grantees.join(", ")).map_err(|_| not_understood("acl"))?,
            );
        }
        Ok(headers)
    }
}
