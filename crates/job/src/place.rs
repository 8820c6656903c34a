//! Where a connection leads.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use rowferry_types::{Result, fault};
use secrecy::SecretString;

use crate::Format;
use crate::variables::expand;

#[derive(Debug)]
pub enum Place {
    Postgres(SecretString),
    Mysql(SecretString),
    Sqlite(PathBuf),
    Folder(PathBuf),
    Bucket(Bucket),
    /// The HOST:PORT of a scheduler.
    Ballista(String),
    /// A program with its arguments, and the format of its output.
    Program(Vec<SecretString>, Option<Format>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cloud {
    S3,
    Google,
    Azure,
}

#[derive(Clone, Debug)]
pub struct Bucket {
    pub cloud: Cloud,
    pub name: String,
    /// Without a slash at its start.
    pub prefix: String,
    /// The endpoint, the credentials and the like, by `object_store`'s names.
    pub settings: BTreeMap<String, SecretString>,
}

impl Place {
    /// Reads a URL or a folder's path, with its variables.
    pub fn parse(url: &str, base: &Path) -> Result<Self> {
        let url = expand(url, base, |name| std::env::var(name).ok())?;
        match url.split_once("://") {
            Some(("postgres" | "postgresql", _)) => Ok(Self::Postgres(url.into())),
            Some(("mysql" | "mariadb", rest)) => Ok(Self::Mysql(format!("mysql://{rest}").into())),
            Some(("sqlite", path)) if !path.is_empty() => Ok(Self::Sqlite(base.join(path))),
            Some(("s3", rest)) => Bucket::parse(Cloud::S3, rest).map(Self::Bucket),
            Some(("gs", rest)) => Bucket::parse(Cloud::Google, rest).map(Self::Bucket),
            Some(("az" | "azure", rest)) => Bucket::parse(Cloud::Azure, rest).map(Self::Bucket),
            Some(("ballista", address)) if !address.contains('@') => {
                Ok(Self::Ballista(address.trim_end_matches('/').into()))
            }
            // A mistyped URL would otherwise show up, password and all, as a missing folder.
            None if !(url.contains("password=") || url.contains(':') && url.contains(['@', '='])) => {
                Ok(Self::Folder(base.join(url)))
            }
            _ => Err(fault!(
                BadConfig,
                "the URL is not one that rowferry knows; use postgres://USER@HOST/DATABASE, mysql://USER@HOST/DATABASE, sqlite://PATH, s3://BUCKET/PREFIX, ballista://HOST:PORT, or a path"
            )),
        }
    }

    pub(crate) fn has_files(&self) -> bool {
        matches!(self, Self::Folder(_) | Self::Bucket(_))
    }
}

impl Bucket {
    fn parse(cloud: Cloud, text: &str) -> Result<Self> {
        let (path, query) =
            text.rsplit_once('?').filter(|(_, query)| query.contains('=')).unwrap_or((text, ""));
        let (name, prefix) = path.split_once('/').unwrap_or((path, ""));
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        {
            return Err(fault!(
                BadConfig,
                "the URL names no bucket; write it like s3://BUCKET/PREFIX, and give credentials in `storage`"
            ));
        }
        let pairs = query.split('&').filter_map(|pair| pair.split_once('='));
        let settings = pairs
            .map(|(key, value)| (key.into(), percent_decode_str(value).decode_utf8_lossy().as_ref().into()));
        Ok(Self { cloud, name: name.into(), prefix: prefix.into(), settings: settings.collect() })
    }
}
