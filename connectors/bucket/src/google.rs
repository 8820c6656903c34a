//! Carries an object's access control list (ACL) over to its next version, on Google Cloud Storage.
//!
//! An upload gets the bucket's default ACL or one of a few predefined ones. Any other ACL could only be set afterwards,
//! when the wrong people have had the new rows already. So an object with such an ACL is not rewritten.

use std::collections::BTreeSet;

use object_store::path::Path as Key;
use object_store::{HeaderMap, HeaderValue, ObjectStoreExt, PutPayload};
use rowferry_core::{Result, fault, random_hex};
use serde::Deserialize;

use crate::address::BucketAddress;
use crate::client::BucketClient;
use crate::errors::classify_error;
use crate::settings::{OBJECT_ACLS, Settings};
use crate::subresource::{Answer, Head, may_not_read};

/// An object's ACL, as Google's XML gives it.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Acl {
    owner: Scope,
    entries: Entries,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Entries {
    entry: Vec<Entry>,
}

#[derive(Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Entry {
    scope: Scope,
    permission: String,
}

/// A user, a group or a domain. The kinds `AllUsers` and `AllAuthenticatedUsers` need nothing further.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Scope {
    #[serde(rename = "@type")]
    kind: String,
    #[serde(rename = "ID")]
    id: String,
    email_address: String,
    domain: String,
}

/// The upload headers that give the next version of `key` the ACL of the present one, which `head` describes. It fails
/// if no such headers exist.
pub(crate) async fn acl_headers(
    client: &dyn BucketClient,
    bucket: &BucketAddress,
    key: &Key,
    head: &Head,
) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    let unreadable =
        || may_not_read("ACL", "storage.objects.getIamPolicy", OBJECT_ACLS, bucket.settings_location);
    let old = match head.get_subresource::<Acl>(client, "acl").await? {
        Answer::Given(old) => old,
        Answer::Denied if Settings::read(bucket)?.may_have_acls => return Err(unreadable()),
        // A bucket with uniform access has no ACLs, and says so only to a key that may read them.
        Answer::Denied | Answer::Absent => return Ok(headers),
    };
    let Answer::Given(default) = acl_of_a_new_object(client, key).await? else { return Err(unreadable()) };
    let writer = &default.owner;
    let wanted = old.entries_besides(writer);
    if wanted != default.entries_besides(writer) {
        let name = predefined_name(&wanted).ok_or_else(|| {
            fault!(
                Refused,
                "the object has another owner or an ACL of its own, which its new version cannot keep"
            )
            .with_hint(
                "grant that access on the bucket, and remove the object or turn on uniform bucket-level access",
            )
        })?;
        headers.insert("x-goog-acl", HeaderValue::from_static(name));
    }
    Ok(headers)
}

/// Learns the bucket's default ACL, and who the writer is, by creating an empty object. Asking the bucket itself would
/// need more rights.
async fn acl_of_a_new_object(client: &dyn BucketClient, beside: &Key) -> Result<Answer<Acl>> {
    let key = hidden_key_beside(beside);
    client.put(&key, PutPayload::new()).await.map_err(classify_error)?;
    let acl = async { Head::request(client, &key).await?.get_subresource(client, "acl").await }.await;
    // Nobody reads a hidden object, so a failure to remove it does no harm.
    let _ = client.delete(&key).await;
    acl
}

/// A new name in the folder of `key`, which no transfer's glob matches.
pub(crate) fn hidden_key_beside(key: &Key) -> Key {
    let mut parts: Vec<_> = key.parts().collect();
    parts.pop();
    parts.push(format!(".rowferry-{}", random_hex::<8>()).into());
    Key::from_iter(parts)
}

/// The name of the predefined ACL that has just these `entries` besides the owner's.
fn predefined_name(entries: &BTreeSet<&Entry>) -> Option<&'static str> {
    let grants: Vec<(&str, &str)> =
        entries.iter().map(|entry| (entry.scope.kind.as_str(), entry.permission.as_str())).collect();
    match grants[..] {
        [] => Some("private"),
        [("AllUsers", "READ")] => Some("public-read"),
        [("AllAuthenticatedUsers", "READ")] => Some("authenticated-read"),
        _ => None,
    }
}

impl Acl {
    /// The entries for everyone but the writer. The writer owns the new version, so it has full control
    /// whatever the entries say.
    fn entries_besides(&self, writer: &Scope) -> BTreeSet<&Entry> {
        let is_writer = |scope: &Scope| {
            !scope.id.is_empty() && scope.id == writer.id
                || !scope.email_address.is_empty() && scope.email_address == writer.email_address
        };
        self.entries.entry.iter().filter(|entry| !is_writer(&entry.scope)).collect()
    }
}
