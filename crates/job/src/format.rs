//! File formats and their options.

use std::collections::BTreeMap;
use std::path::Path;

use rowferry_types::{Result, fault, suggest};
use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Avro,
    Parquet,
    Csv,
    Tsv,
}

const TEXT_OPTIONS: &[&str] = &["delimiter", "quote", "escape", "header", "skip_rows", "null"];

impl Format {
    pub const ALL: [Self; 4] = [Self::Avro, Self::Parquet, Self::Csv, Self::Tsv];

    pub fn name(self) -> &'static str {
        match self {
            Self::Avro => "avro",
            Self::Parquet => "parquet",
            Self::Csv => "csv",
            Self::Tsv => "tsv",
        }
    }

    pub fn is_text(self) -> bool {
        matches!(self, Self::Csv | Self::Tsv)
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|format| name.eq_ignore_ascii_case(format.name()))
    }

    /// The stated format, else the one that the extension gives.
    pub fn choose(stated: Option<Self>, path: &str) -> Result<Self> {
        stated.or_else(|| Self::from_name(Path::new(path).extension()?.to_str()?)).ok_or_else(|| {
            fault!(BadJob, "cannot tell the format of `{path}`; end its name in .avro, .parquet, .csv or .tsv, or set `format`")
        })
    }

    fn options(self) -> &'static [&'static str] {
        match self {
            Self::Avro | Self::Parquet => &["compression"],
            Self::Csv | Self::Tsv => TEXT_OPTIONS,
        }
    }

    /// Each option with the value that it has if nobody sets it.
    pub fn defaults(self) -> Vec<(&'static str, &'static str)> {
        let default = |key| match (key, self) {
            ("delimiter", Self::Tsv) => "\\t",
            ("delimiter", _) => ",",
            ("quote" | "escape", _) => "\"",
            ("header", _) => "true",
            ("skip_rows", _) => "0",
            ("compression", Self::Avro) => "deflate",
            ("compression", Self::Parquet) => "zstd",
            _ => "",
        };
        self.options().iter().map(|key| (*key, default(*key))).collect()
    }

    pub fn check_option(self, key: &str, value: &str) -> Result<()> {
        if !self.options().contains(&key) {
            return Err(fault!(
                BadJob,
                "{} files have no option `{key}`; {}",
                self.name(),
                suggest(key, self.options())
            ));
        }
        let (valid, expected) = match (key, self) {
            ("delimiter" | "quote" | "escape", _) => {
                (byte(value).is_some(), "one ASCII character, other than a line break")
            }
            ("header", _) => (value.parse::<bool>().is_ok(), "true or false"),
            ("skip_rows", _) => (value.parse::<u64>().is_ok(), "a number of lines"),
            ("compression", Self::Avro) => (
                matches!(value, "null" | "none" | "deflate" | "snappy" | "zstd"),
                "null, deflate, snappy or zstd",
            ),
            ("compression", _) => {
                (matches!(value, "null" | "none" | "gzip" | "snappy" | "zstd"), "none, gzip, snappy or zstd")
            }
            _ => (!value.contains(['\r', '\n']), "text on one line"),
        };
        if valid { Ok(()) } else { Err(fault!(BadJob, "option `{key}` must be {expected}")) }
    }
}

fn byte(value: &str) -> Option<u8> {
    match value.as_bytes() {
        b"\\t" => Some(b'\t'),
        [byte] if !matches!(byte, b'\r' | b'\n') => Some(*byte),
        _ => None,
    }
}

/// File options by name, as they were written.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Options(pub BTreeMap<String, String>);

impl Options {
    /// A step's options over those of its connection's that apply to `format`, all checked.
    pub fn over(&self, connection: &Self, format: Format) -> Result<Self> {
        let mut merged = connection.0.clone();
        merged.retain(|key, _| format.options().contains(&key.as_str()));
        merged.extend(self.0.clone());
        merged.iter().try_for_each(|(key, value)| format.check_option(key, value))?;
        Ok(Self(merged))
    }

    /// Refuses a key that no format has.
    pub(crate) fn check_keys(&self) -> Result<()> {
        let known: Vec<_> = TEXT_OPTIONS.iter().chain(Format::Avro.options()).copied().collect();
        match self.0.keys().find(|key| !known.contains(&key.as_str())) {
            Some(key) => Err(fault!(BadConfig, "unknown option `{key}`; {}", suggest(key, known))),
            None => Ok(()),
        }
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn byte(&self, key: &str) -> Option<u8> {
        byte(self.text(key)?)
    }

    pub fn parsed<T: std::str::FromStr>(&self, key: &str) -> Option<T> {
        self.text(key)?.parse().ok()
    }
}
