//! The file formats that a job can name, and the options that each takes. The codecs are in `rowferry-formats`.

use std::collections::BTreeMap;
use std::path::Path;

use rowferry_core::terms::FORMAT;
use rowferry_core::{Result, fault, suggest};
use rowferry_data::Notation;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Avro,
    Parquet,
    Csv,
    Tsv,
    Jsonl,
    Xlsx,
}

/// CSV and TSV files take these options.
const DELIMITED: &[&str] = &[
    "delimiter",
    "quote",
    "escape",
    "multiline",
    "header",
    "header_rows",
    "skip_rows",
    "skip_last_rows",
    "empty_rows",
    "trim",
    "null",
    "encoding",
    "decimal",
    "date_format",
    "compression",
    "for_spreadsheet",
    "file_column",
    "reused_names",
];
/// Spreadsheets take these options.
const SHEET: &[&str] = &[
    "sheet",
    "header",
    "header_rows",
    "skip_rows",
    "skip_last_rows",
    "empty_rows",
    "trim",
    "null",
    "decimal",
    "date_format",
    "file_column",
    "reused_names",
];
/// These options apply only to reading. With these values, a file that rowferry wrote is read without a guess.
const FOR_READING: [(&str, &str); 6] = [
    ("header_rows", "1"),
    ("skip_rows", "0"),
    ("skip_last_rows", "0"),
    ("empty_rows", "keep"),
    ("trim", "false"),
    ("multiline", "true"),
];
/// These options are `true` or `false`, which YAML also allows as `True` and `TRUE`.
const SWITCHES: [&str; 7] =
    ["header", "trim", "multiline", "repack", "for_spreadsheet", "merge_nulls", "reused_names"];

/// Takes `.gz` or `.zst` off a file name, and returns the rest with the value of `compression` that the ending means.
pub fn split_compression(path: &str) -> (&str, Option<&'static str>) {
    match path.rsplit_once('.') {
        Some((name, ending)) if ending.eq_ignore_ascii_case("gz") => (name, Some("gzip")),
        Some((name, ending)) if ending.eq_ignore_ascii_case("zst") => (name, Some("zstd")),
        _ => (path, None),
    }
}

impl Format {
    pub const ALL: [Self; 6] = [Self::Avro, Self::Parquet, Self::Csv, Self::Tsv, Self::Jsonl, Self::Xlsx];

    pub fn name(self) -> &'static str {
        match self {
            Self::Avro => "avro",
            Self::Parquet => "parquet",
            Self::Csv => "csv",
            Self::Tsv => "tsv",
            Self::Jsonl => "jsonl",
            Self::Xlsx => "xlsx",
        }
    }

    /// Returns whether files of this format declare no types, and have no room for a ledger, the target's own record of
    /// what each load has committed.
    pub fn is_text(self) -> bool {
        !matches!(self, Self::Avro | Self::Parquet)
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|format| name.eq_ignore_ascii_case(format.name()))
    }

    /// Returns the format that a file's extension shows. A folder has none.
    pub fn from_file_name(path: &str) -> Option<Self> {
        match Path::new(split_compression(path).0).extension()?.to_str()? {
            _ if path.ends_with('/') => None,
            ending if ending.eq_ignore_ascii_case("ndjson") => Some(Self::Jsonl),
            ending => Self::from_name(ending),
        }
    }

    /// Returns the stated format, or else the one that the extension shows.
    pub fn choose(stated: Option<Self>, path: &str) -> Result<Self> {
        stated.or_else(|| Self::from_file_name(path)).ok_or_else(|| {
            let by_name = if path.ends_with('/') {
                ""
            } else {
                "end its name in .avro, .parquet, .csv, .tsv, .jsonl or (for a source) .xlsx, or "
            };
            fault!(BadJob, "cannot tell the format of `{path}`").with_hint(format!("{by_name}set {FORMAT}"))
        })
    }

    /// Returns the names of the options that this format takes.
    fn options(self) -> &'static [&'static str] {
        match self {
            Self::Avro => &["compression", "file_column", "reused_names"],
            Self::Parquet => &["compression", "repack", "file_column", "reused_names"],
            Self::Csv | Self::Tsv => DELIMITED,
            Self::Jsonl => &["encoding", "compression", "merge_nulls", "file_column", "reused_names"],
            Self::Xlsx => SHEET,
        }
    }

    /// Lists the options for reading or for writing, each with what applies if nobody sets it. The values are for
    /// people, and some are descriptions.
    pub fn defaults(self, reads: bool) -> Vec<(&'static str, &'static str)> {
        let default = |key| match (key, self) {
            ("delimiter" | "skip_rows" | "decimal" | "date_format" | "sheet" | "compression", _) if reads => {
                "as the file shows"
            }
            ("multiline", _) => "as the file shows",
            ("for_spreadsheet" | "merge_nulls" | "reused_names", _) => "false",
            ("delimiter", Self::Tsv) => "\\t",
            ("delimiter", _) => ",",
            ("quote" | "escape", _) => "\"",
            ("header" | "repack", _) => "true",
            ("header_rows", _) => "1",
            ("skip_last_rows", _) => "0",
            ("empty_rows", _) => "skip",
            ("trim", _) => "false",
            ("encoding", _) => "utf-8",
            ("decimal", _) => ".",
            ("date_format", _) => "%Y-%m-%d",
            ("compression", Self::Avro) => "deflate",
            ("compression", Self::Parquet) => "zstd",
            ("compression", _) => "as the name says",
            _ => "",
        };
        let applies = |key: &&&str| {
            if reads {
                !matches!(**key, "repack" | "for_spreadsheet" | "merge_nulls")
            } else {
                FOR_READING.iter().all(|(other, _)| other != *key)
                    && !matches!(**key, "file_column" | "reused_names")
            }
        };
        self.options().iter().filter(applies).map(|key| (*key, default(*key))).collect()
    }

    /// Refuses an option that this format does not take, or a value that the option cannot have.
    pub fn check_option(self, key: &str, value: &str) -> Result<()> {
        if !self.options().contains(&key) {
            return Err(fault!(BadJob, "{} files have no option `{key}`", self.name())
                .with_hint(suggest(key, self.options())));
        }
        let (valid, expected) = match (key, self) {
            ("delimiter" | "quote" | "escape", _) => {
                (byte(value).is_some(), "one ASCII character, other than a line break")
            }
            _ if SWITCHES.contains(&key) => {
                (value.to_ascii_lowercase().parse::<bool>().is_ok(), "true or false")
            }
            ("skip_rows", _) => (value.parse::<u64>().is_ok(), "a number of lines"),
            ("header_rows", _) => (matches!(value.parse(), Ok(1..=50)), "a number of rows from 1 to 50"),
            ("skip_last_rows", _) => (matches!(value.parse(), Ok(0..=1000)), "a number of rows up to 1000"),
            ("empty_rows", _) => (matches!(value, "skip" | "keep"), "skip or keep"),
            ("decimal", _) => (matches!(value, "." | ","), "\".\" or \",\""),
            ("date_format", _) => (
                Notation::date_format(value).is_some(),
                "a whole date, like DD.MM.YYYY, \"YYYY-MM-DD HH:MM:SS\" or \"%m/%d/%Y\"",
            ),
            ("encoding", _) => {
                (encoding(value).is_some(), "a name like utf-8, windows-1252, utf-16le or shift_jis")
            }
            ("compression", Self::Avro) => (
                matches!(value, "null" | "none" | "deflate" | "snappy" | "zstd"),
                "null, deflate, snappy or zstd",
            ),
            ("compression", Self::Parquet) => {
                (matches!(value, "null" | "none" | "gzip" | "snappy" | "zstd"), "none, gzip, snappy or zstd")
            }
            ("compression", _) => (matches!(value, "null" | "none" | "gzip" | "zstd"), "none, gzip or zstd"),
            _ => (!value.contains(['\r', '\n']), "text on one line"),
        };
        if valid { Ok(()) } else { Err(fault!(BadJob, "option `{key}` must be {expected}")) }
    }

    /// Checks an option whose format is not known yet. It is enough that one format accepts it.
    pub fn check_any_option(key: &str, value: &str) -> Result<()> {
        let formats = Self::ALL.into_iter().filter(|format| format.options().contains(&key));
        formats.map(|format| format.check_option(key, value)).reduce(Result::or).unwrap_or_else(|| {
            Err(fault!(BadJob, "unknown option `{key}`")
                .with_hint(suggest(key, DELIMITED.iter().chain(&["sheet", "repack", "merge_nulls"]))))
        })
    }
}

/// Reads a delimiter, quote or escape character. A tab may be written as `\t`.
fn byte(value: &str) -> Option<u8> {
    match value.as_bytes() {
        b"\\t" => Some(b'\t'),
        [byte] if !matches!(byte, b'\r' | b'\n') => Some(*byte),
        _ => None,
    }
}

/// Finds an encoding by any of its standard labels, and also by a name like `latin-1`.
fn encoding(name: &str) -> Option<&'static encoding_rs::Encoding> {
    encoding_rs::Encoding::for_label_no_replacement(name.replace("latin-", "latin").as_bytes())
}

/// File options by name, as they were written.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options(pub BTreeMap<String, String>);

impl Options {
    /// Merges a step's options with those of its connection that apply to `format`, and checks them all. The step's
    /// options take precedence.
    pub fn over(&self, connection: &Self, format: Format) -> Result<Self> {
        let mut merged = connection.0.clone();
        merged.retain(|key, value| format.check_option(key, value).is_ok());
        merged.extend(self.0.clone());
        for (key, value) in &merged {
            format.check_option(key, value)?;
        }
        for (_, value) in merged.iter_mut().filter(|(key, _)| SWITCHES.contains(&key.as_str())) {
            value.make_ascii_lowercase();
        }
        Ok(Self(merged))
    }

    /// Adds the options with which a CSV or TSV file that rowferry wrote is read exactly as it was written, without
    /// guessing.
    #[must_use]
    pub fn for_own_files(mut self, format: Format) -> Self {
        if matches!(format, Format::Csv | Format::Tsv) {
            self.0.extend(FOR_READING.map(|(key, value)| (key.into(), value.into())));
        }
        self
    }

    /// Returns the options that say how values are written in text.
    pub fn text_options(&self) -> BTreeMap<String, String> {
        const KEYS: [&str; 8] =
            ["delimiter", "quote", "escape", "header", "null", "encoding", "decimal", "date_format"];
        self.0
            .iter()
            .filter(|(key, _)| KEYS.contains(&key.as_str()))
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// Returns an option that is a single character, such as `delimiter`.
    pub fn byte(&self, key: &str) -> Option<u8> {
        byte(self.text(key)?)
    }

    pub fn parsed<T: std::str::FromStr>(&self, key: &str) -> Option<T> {
        self.text(key)?.parse().ok()
    }

    pub fn encoding(&self) -> &'static encoding_rs::Encoding {
        self.text("encoding").and_then(encoding).unwrap_or(encoding_rs::UTF_8)
    }

    /// Returns how the file writes decimals and dates.
    pub fn notation(&self) -> Notation {
        Notation {
            decimal: self.parsed("decimal"),
            date: self.text("date_format").and_then(Notation::date_format),
        }
    }
}
