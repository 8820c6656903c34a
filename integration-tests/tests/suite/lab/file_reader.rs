//! Reads Avro and Parquet files with `read_file.py`. The process is kept, since its imports cost more than its reads.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::Mutex;

use serde_json::{Value, json};

use super::python;

/// Each ends with its input, which is closed when the test binary ends.
static IDLE: Mutex<Vec<Child>> = Mutex::new(Vec::new());

/// An Avro or Parquet file as fastavro or pyarrow reads it: `columns` and `rows`.
#[track_caller]
pub(crate) fn read_file(path: &Path) -> Value {
    let idle = IDLE.lock().unwrap().pop();
    let mut reader = idle.unwrap_or_else(start);
    writeln!(reader.stdin.as_mut().unwrap(), "{}", json!(path)).unwrap();
    let mut line = String::new();
    BufReader::new(reader.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert!(!line.is_empty(), "read_file.py has ended on {}", path.display());
    IDLE.lock().unwrap().push(reader);

    let file: Value = serde_json::from_str(&line).unwrap();
    if let Some(error) = file["error"].as_str() {
        panic!("cannot read {}: {error}", path.display());
    }
    file
}

fn start() -> Child {
    let mut reader = python();
    reader.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/read_file.py"));
    reader.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
}
