//! A bucket's settings, from its connection and from its provider's usual environment variables.

use rowferry_core::{Result, fault};
use secrecy::ExposeSecret;

use crate::address::{BucketAddress, Cloud};
use crate::login::{self, SettingMap};

/// The setting that lets the library `object_store` ask the machine's metadata service for credentials.
const INSTANCE_CREDENTIALS: &str = "instance_credentials";
/// With `false`, this setting says that the bucket's objects have no ACLs, for a key that may not look.
pub(crate) const OBJECT_ACLS: &str = "object_acls";
/// With `false`, this setting says the same of tags.
pub(crate) const OBJECT_TAGS: &str = "object_tags";
/// A setting whose name ends in one of these says how to log in.
const LOGIN_ENDINGS: [&str; 9] = [
    "key",
    "key_id",
    "token",
    "token_file",
    "secret",
    "account",
    "credentials",
    "account_path",
    "skip_signature",
];
/// Settings with these words name keys too, but those keys encrypt objects.
const ENCRYPTION_WORDS: [&str; 2] = ["sse_", "encryption"];

/// All names are in lower case.
pub(crate) struct Settings {
    /// The provider's variables, which count only if the connection has no credentials of its own.
    pub from_environment: SettingMap,
    /// What the connection states, which wins over a variable.
    pub stated: SettingMap,
    pub may_have_acls: bool,
    pub may_have_tags: bool,
}

impl Settings {
    /// Collects the bucket's settings. It fails unless they hold complete credentials, or permit the machine's own
    /// identity.
    pub(crate) fn read(bucket: &BucketAddress) -> Result<Self> {
        let mut stated = SettingMap::new();
        for (key, value) in &bucket.settings {
            stated.insert(key.to_lowercase(), value.expose_secret().into());
        }
        let uses_instance = stated.remove(INSTANCE_CREDENTIALS).is_some_and(|value| value == "true");
        let mut is_on =
            |name: &str| !stated.remove(name).is_some_and(|value| value.eq_ignore_ascii_case("false"));
        let may_have_acls = is_on(OBJECT_ACLS);
        let may_have_tags = is_on(OBJECT_TAGS);
        let prefix = match bucket.cloud {
            Cloud::S3 => "AWS_",
            Cloud::Google => "GOOGLE_",
            Cloud::Azure => "AZURE_",
        };
        let has_own_login = stated.iter().any(|(key, value)| is_login(key, value));
        let from_environment = if has_own_login { SettingMap::new() } else { variables_with(prefix) };

        if !uses_instance && !login::is_complete(bucket.cloud, &from_environment, &stated) {
            let location = bucket.settings_location;
            let keys = match bucket.cloud {
                Cloud::S3 => "access_key_id and secret_access_key",
                Cloud::Google => "service_account or service_account_key",
                Cloud::Azure => "account_name, with account_key or sas_token,",
            };
            return Err(fault!(BadConfig, "the bucket has no credentials").with_hint(format!(
                "give {keys} in {location} or as {prefix} variables, or set `{INSTANCE_CREDENTIALS}: true` there"
            )));
        }
        let mut settings = Self { from_environment, stated, may_have_acls, may_have_tags };
        // The library would ignore a KMS key that comes without its kind of encryption.
        if bucket.cloud == Cloud::S3
            && settings.s3_value("sse_kms_key_id").is_some()
            && settings.s3_value("server_side_encryption").is_none()
        {
            settings.stated.insert("server_side_encryption".into(), "aws:kms".into());
        }
        Ok(settings)
    }

    /// The value of one of S3's settings, whose name may also be written with `aws_` before it.
    pub(crate) fn s3_value(&self, name: &str) -> Option<&String> {
        let long_name = format!("aws_{name}");
        self.stated.get(name).or(self.stated.get(&long_name)).or(self.from_environment.get(&long_name))
    }

    /// Whether the endpoint is plain HTTP, which the library refuses unless it is told to allow it.
    pub(crate) fn has_http_endpoint(&self) -> bool {
        let mut all = self.from_environment.iter().chain(&self.stated);
        all.any(|(key, value)| key.contains("endpoint") && value.starts_with("http://"))
    }

    /// Refuses settings with which a write would have no precondition, such as `If-Match`.
    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.s3_value("conditional_put").is_some_and(|value| value.trim() == "disabled") {
            return Err(fault!(
                BadConfig,
                "with `conditional_put: disabled`, a load could overwrite another writer's rows"
            )
            .with_hint("remove that setting, and use a service that supports If-Match and If-None-Match"));
        }
        Ok(())
    }
}

/// Whether a setting gives credentials, or says that none are needed.
fn is_login(key: &str, value: &str) -> bool {
    value != "false"
        && LOGIN_ENDINGS.iter().any(|ending| key.ends_with(ending))
        && !ENCRYPTION_WORDS.iter().any(|word| key.contains(word))
}

/// The environment variables whose names start with `prefix`, under their names in lower case.
fn variables_with(prefix: &str) -> SettingMap {
    let mut variables = SettingMap::new();
    for (name, value) in std::env::vars_os() {
        if let (Some(name), Some(value)) = (name.to_str(), value.to_str())
            && name.starts_with(prefix)
        {
            variables.insert(name.to_lowercase(), value.into());
        }
    }
    variables
}
