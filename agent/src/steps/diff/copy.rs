//! The file of a *kept copy*, which has the rows of one table as a diff last sent them, in the order of their keys.
//!
//! The file starts with a line of JSON, its [`Header`]. An Arrow IPC stream follows, compressed with Zstandard. A file
//! never changes, and the diff's position names it by its id and its BLAKE3 hash.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use rowferry_connector::privacy::Masks;
use rowferry_core::{Code, Fault, OrFault, Result, failpoint, fault, random_hex};
use rowferry_data::build_batch;
use rowferry_platform::folders::sync;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::encoding::{EncodedBatch, RowBuffer, RowEncoding};
use super::scratch::COMPRESSION_LEVEL;

const VERSION: u32 = 1;
const READING: &str = "read the kept copy";
const WRITING: &str = "write the kept copy in the agent's data folder";

/// What must stay the same, so that rows can be compared with those of a copy.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Shape {
    pub schema: SchemaRef,
    pub key: Vec<String>,
    /// A before-image from under another mask could show a value that may no longer leave the host.
    pub masks: Masks,
}

/// A random value that never leaves the host. It goes into each hash that does, so that nobody can guess rows from one.
pub(super) type Salt = [u8; 32];

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    /// The [`Salt`], in hex.
    salt: String,
    key: Vec<String>,
    masks: Masks,
}

#[derive(Deserialize)]
struct VersionOnly {
    version: u32,
}

/// How a position names a copy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct CopyName {
    pub id: String,
    pub hash: String,
    pub rows: u64,
}

pub(super) fn file_name(id: &str) -> String {
    format!("{id}.copy")
}

fn hash_file(mut file: &File) -> io::Result<String> {
    file.rewind()?;
    Ok(blake3::Hasher::new().update_reader(file)?.finalize().to_hex().to_string())
}

type BatchReader = StreamReader<zstd::Decoder<'static, BufReader<File>>>;

/// Reads the file from its start, up to its first batch. It returns the header's line too.
fn start_reading(file: &File) -> Result<(Vec<u8>, BatchReader)> {
    let failed = |error| Fault::io(READING, &error);
    let mut input = BufReader::new(file.try_clone().map_err(failed)?);
    let mut line = Vec::new();
    input.rewind().and_then(|()| input.read_until(b'\n', &mut line)).map_err(failed)?;
    let VersionOnly { version } = serde_json::from_slice(&line).or_fault(Code::Corrupt, READING)?;
    if version > VERSION {
        return Err(fault!(Unsupported, "the kept copy was written by a newer rowferry")
            .with_hint("upgrade this one, or reset the transfer to send its rows again"));
    }
    let batches = StreamReader::try_new(zstd::Decoder::with_buffer(input).map_err(failed)?, None);
    Ok((line, batches.or_fault(Code::Corrupt, READING)?))
}

/// A copy that is open, and so can be read even if another attempt removes its file. All methods block.
pub(super) struct KeptCopy {
    file: File,
    pub name: CopyName,
    pub salt: Salt,
    pub shape: Shape,
}

impl KeptCopy {
    /// Opens the copy in `folder`, or returns `None` if it is missing, damaged or another than `name` says.
    pub(super) fn open(folder: &Path, name: &CopyName) -> Result<Option<Self>> {
        // The id comes from the coordinator, and must not lead out of the folder.
        if !name.id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok(None);
        }
        let Ok(file) = File::open(folder.join(file_name(&name.id))) else { return Ok(None) };
        if !hash_file(&file).is_ok_and(|hash| hash == name.hash) {
            return Ok(None);
        }
        let (line, batches) = start_reading(&file)?;
        let header: Header = serde_json::from_slice(&line).or_fault(Code::Corrupt, READING)?;
        let mut salt = Salt::default();
        hex::decode_to_slice(&header.salt, &mut salt).or_fault(Code::Corrupt, READING)?;
        let shape = Shape { schema: batches.schema(), key: header.key, masks: header.masks };
        Ok(Some(Self { file, name: name.clone(), salt, shape }))
    }
}

/// Goes through the rows of a copy. A copy can have only one such reader at a time.
pub(super) struct CopyReader<'a> {
    encoding: &'a RowEncoding,
    batches: Option<BatchReader>,
    batch: Option<EncodedBatch>,
    index: usize,
}

impl<'a> CopyReader<'a> {
    /// Returns a reader that stands at the first row. Without a copy it has no rows.
    pub(super) fn new(copy: Option<&KeptCopy>, encoding: &'a RowEncoding) -> Result<Self> {
        let batches = match copy {
            Some(copy) => Some(start_reading(&copy.file)?.1),
            None => None,
        };
        let mut reader = Self { encoding, batches, batch: None, index: 0 };
        reader.read_batch()?;
        Ok(reader)
    }

    /// Returns the key and the bytes of the current row, or `None` after the last row.
    pub(super) fn current(&self) -> Option<(&[u8], &[u8])> {
        self.batch.as_ref().map(|batch| (batch.key(self.index), batch.row(self.index)))
    }

    pub(super) fn advance(&mut self) -> Result<()> {
        self.index += 1;
        if self.batch.as_ref().is_some_and(|batch| self.index == batch.row_count()) {
            self.read_batch()?;
        }
        Ok(())
    }

    /// Moves to the next batch. A copy has no batch without rows.
    fn read_batch(&mut self) -> Result<()> {
        self.index = 0;
        self.batch = None;
        if let Some(batch) = self.batches.as_mut().and_then(Iterator::next) {
            self.batch = Some(self.encoding.encode(&batch.or_fault(Code::Corrupt, READING)?)?);
        }
        Ok(())
    }
}

fn write_fault(error: io::Error) -> Fault {
    Fault::io(WRITING, &error)
}

fn arrow_write_fault(error: ArrowError) -> Fault {
    match error {
        ArrowError::IoError(_, error) => write_fault(error),
        error => fault!(Internal, "cannot {WRITING}: {error}"),
    }
}

/// Writes a new copy under a temporary name, which is removed unless the copy is finished.
pub(super) struct CopyWriter<'a> {
    encoding: &'a RowEncoding,
    folder: PathBuf,
    stream: StreamWriter<zstd::Encoder<'static, NamedTempFile>>,
    buffer: RowBuffer,
    rows: u64,
}

impl<'a> CopyWriter<'a> {
    pub(super) fn create(
        folder: &Path,
        shape: &Shape,
        salt: &Salt,
        encoding: &'a RowEncoding,
    ) -> Result<Self> {
        let Shape { schema, key, masks } = shape.clone();
        let header = Header { version: VERSION, salt: hex::encode(salt), key, masks };
        let line = serde_json::to_string(&header).or_fault(Code::Internal, WRITING)?;
        let mut draft = NamedTempFile::new_in(folder).map_err(write_fault)?;
        writeln!(draft, "{line}").map_err(write_fault)?;
        let compressed = zstd::Encoder::new(draft, COMPRESSION_LEVEL).map_err(write_fault)?;
        let stream = StreamWriter::try_new(compressed, &schema).map_err(arrow_write_fault)?;
        Ok(Self { encoding, folder: folder.into(), stream, buffer: RowBuffer::default(), rows: 0 })
    }

    /// Adds a row, whose key must be greater than those before it.
    pub(super) fn push(&mut self, row: &[u8]) -> Result<()> {
        self.buffer.push(row);
        self.rows += 1;
        if self.buffer.is_full() { self.write_batch() } else { Ok(()) }
    }

    fn write_batch(&mut self) -> Result<()> {
        let rows = self.buffer.row_count();
        if rows == 0 {
            return Ok(());
        }
        let schema = Arc::clone(&self.encoding.schema);
        let batch = build_batch(&schema, self.buffer.take_columns(self.encoding)?, rows)?;
        self.stream.write(&batch).map_err(arrow_write_fault)
    }

    /// Makes the copy durable under a new id.
    pub(super) fn finish(mut self) -> Result<CopyName> {
        self.write_batch()?;
        let draft = self.stream.into_inner().map_err(arrow_write_fault)?.finish().map_err(write_fault)?;
        draft.as_file().sync_all().map_err(write_fault)?;
        let hash = hash_file(draft.as_file()).map_err(write_fault)?;
        let id = random_hex::<8>();
        failpoint("diff.keeping");
        draft.persist(self.folder.join(file_name(&id))).map_err(|failure| write_fault(failure.error))?;
        sync(&self.folder).map_err(write_fault)?;
        failpoint("diff.kept");
        Ok(CopyName { id, hash, rows: self.rows })
    }
}
