//! One file as a load's target: written without a name, then renamed into place under a lock.

use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Array, ArrayRef, RecordBatch, StringArray, make_array, new_null_array};
use arrow::datatypes::{DataType, Field, SchemaRef};
use cap_tempfile::TempFile;
use rowferry_job::{Connection, Format, Load, TargetSchema};
use rowferry_types::{Fault, Limit, Result, Rows, Slot, SqlType, Tags, convert, describe, fault, produce};

use super::folder::{Stamp, failed};
use super::read::read_as;
use super::{Codec, Folder, Summary, Version, avro, codec, unreadable, unwritable};
use crate::Intent;

pub struct FileTarget {
    folder: Folder,
    path: PathBuf,
    codec: Arc<dyn Codec>,
    /// The job's own Avro schema.
    declared: Option<String>,
    /// Stands in for a folder that a plan must not make.
    _stand_in: Option<tempfile::TempDir>,
    /// The file as it was found. Everything decided from it holds only while it is still so.
    stamp: Option<Stamp>,
    /// An error if it is not of its format, which does not stop it from being replaced.
    summary: Result<Summary>,
}

/// Gives a column the type in which a new file stores it.
pub(crate) type Storing = Arc<dyn Fn(&Field) -> Result<Field> + Send + Sync>;

/// A complete new version of the target. Dropping it, or a crash, leaves nothing behind.
pub struct Draft<'a> {
    target: &'a FileTarget,
    file: TempFile<'a>,
}

impl FileTarget {
    pub(crate) fn open(
        connection: Arc<Connection>,
        root: &Path,
        file: &str,
        load: &Load,
        intent: Intent,
    ) -> Result<Self> {
        if file.ends_with('/') {
            return Err(fault!(BadJob, "`file` names a folder; name one file"));
        }
        let format = Format::choose(load.format, file)?;
        let mut options = load.options.over(&connection.options, format)?;
        // No lines are written above the header, so skipping any would hide rows that are there.
        options.0.remove("skip_rows");
        let codec = codec(format, options)?;
        let stand_in = (intent == Intent::Look && !root.exists())
            .then(tempfile::tempdir)
            .transpose()
            .map_err(unwritable)?;
        let root = stand_in.as_ref().map_or(root, tempfile::TempDir::path);
        std::fs::create_dir_all(root)
            .map_err(|error| Fault::io(format_args!("create {}", root.display()), &error))?;
        let folder = Folder::open(connection, root)?;
        let path = folder.resolve(Path::new(file))?;
        let stamp = folder.stamp(&path)?;
        let is_empty =
            stamp.is_none() || folder.root.metadata(&path).is_ok_and(|metadata| metadata.len() == 0);
        let summary = if is_empty { Ok(Summary::default()) } else { codec.summary(folder.file(&path)?) };
        let declared =
            if let Some(TargetSchema::Avro(json)) = &load.schema { Some(json.clone()) } else { None };
        Ok(Self { folder, path, codec, declared, _stand_in: stand_in, stamp, summary })
    }

    pub fn exists(&self) -> bool {
        self.stamp.is_some()
    }

    pub fn remove(&self) -> Result<()> {
        if self.exists() { self.folder.root.remove_file(&self.path).map_err(unwritable) } else { Ok(()) }
    }

    /// The rows of a file that has a [schema](Self::schema).
    pub fn present_rows(&self) -> Result<Rows> {
        let schema = self.schema().cloned().ok_or_else(|| fault!(Internal, "the file has no columns"))?;
        let (codec, file, output) =
            (Arc::clone(&self.codec), self.folder.file(&self.path)?, Arc::clone(&schema));
        let batches =
            produce(move |outlet| read_as(codec.as_ref(), file, &output, &mut |batch| outlet.send(batch)));
        Ok(Rows { schema, key: Vec::new(), batches })
    }

    /// How values get into a file's column unchanged.
    pub fn slot(column: &Field) -> Slot {
        let (name, data_type) = (column.name().clone(), column.data_type().clone());
        let mut limits = avro::layout::limits(column);
        limits.extend((column.meaning() == Some(SqlType::Uuid) && limits.is_empty()).then_some(Limit::Uuid));
        Slot {
            name,
            type_name: describe(&data_type),
            data_type,
            nullable: column.is_nullable(),
            limits,
            takes_rare: false,
        }
    }

    /// One value of a file's column.
    pub fn constant(text: &str, column: &Field) -> Result<ArrayRef> {
        let is_empty_collection =
            matches!((text, column.data_type()), ("[]", DataType::List(_)) | ("{}", DataType::Map(..)));
        let value = match is_empty_collection {
            true => new_null_array(column.data_type(), 1)
                .to_data()
                .into_builder()
                .nulls(None)
                .build()
                .map(make_array)
                .ok(),
            false => convert(&(Arc::new(StringArray::from(vec![text])) as ArrayRef), column.data_type()).ok(),
        };
        value.ok_or_else(|| {
            fault!(
                SchemaMismatch,
                "cannot give column `{}` a value of its own; link it with `columns`",
                column.name()
            )
        })
    }

    pub(crate) fn storing(&self) -> Storing {
        let codec = Arc::clone(&self.codec);
        Arc::new(move |field| Ok(field.clone().with_data_type(codec.stored_type(field)?)))
    }

    /// The rows that the file has now.
    pub fn rows(&self) -> Result<u64> {
        self.summary.as_ref().map(|summary| summary.rows).map_err(Clone::clone)
    }

    /// What the last load left in the file's metadata.
    pub fn ledger(&self) -> Option<&str> {
        self.summary.as_ref().ok()?.ledger.as_deref()
    }

    /// The columns of an existing file that can take more rows.
    pub fn schema(&self) -> Option<&SchemaRef> {
        self.summary.as_ref().ok()?.schema.as_ref()
    }

    /// `field` as a new file stores it.
    pub fn stored(&self, field: &Field) -> Result<Field> {
        self.storing()(field)
    }

    /// Writes `batches`, after the file's present rows if it `appends`. With `keeps_columns`, `schema`
    /// starts with the file's own.
    pub fn draft(
        &self,
        appends: bool,
        keeps_columns: bool,
        schema: &SchemaRef,
        ledger: &dyn Fn() -> Result<String>,
        mut batches: impl Iterator<Item = Result<RecordBatch>>,
    ) -> Result<Draft<'_>> {
        let file = TempFile::new(&self.folder.root).map_err(unwritable)?;
        let earlier = keeps_columns.then(|| self.folder.file(&self.path)).transpose()?;
        self.codec.write(
            handle(&file)?,
            Version {
                earlier,
                appends,
                schema,
                declared: self.declared.as_deref(),
                ledger,
                batches: &mut batches,
            },
        )?;
        if let Ok(old) = self.folder.root.metadata(&self.path) {
            file.as_file().set_permissions(old.permissions()).map_err(unwritable)?;
        }
        file.as_file().sync_all().map_err(unwritable)?;
        Ok(Draft { target: self, file })
    }
}

fn handle(file: &TempFile<'_>) -> Result<File> {
    file.as_file().try_clone().map(cap_std::fs::File::into_std).map_err(unwritable)
}

impl Draft<'_> {
    /// Whether the target already holds exactly these bytes.
    pub fn is_in_place(&self) -> Result<bool> {
        let (mut new, mut old) = (
            BufReader::new(handle(&self.file)?),
            BufReader::new(self.target.folder.file(&self.target.path)?),
        );
        new.rewind().map_err(unreadable)?;
        loop {
            let (ours, theirs) = (new.fill_buf().map_err(unreadable)?, old.fill_buf().map_err(unreadable)?);
            let shared = ours.len().min(theirs.len());
            if shared == 0 || ours[..shared] != theirs[..shared] {
                return Ok(ours.is_empty() && theirs.is_empty());
            }
            new.consume(shared);
            old.consume(shared);
        }
    }

    /// Asks for `leave` under the lock, so that no attempt that had leave before can still rename.
    /// `alive` fails once nobody waits for the commit.
    pub fn commit(self, alive: impl Fn() -> Result<()>, leave: impl FnOnce() -> Result<()>) -> Result<()> {
        let FileTarget { folder, path, stamp, .. } = self.target;
        let parent = Path::new(".").join(path.parent().unwrap_or(Path::new("")));
        folder.root.create_dir_all(&parent).map_err(|error| failed(&parent, &error))?;
        // The lock is the folder's, because the rename replaces the file that a lock would be on.
        let lock = folder.file(&parent)?;
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) => {
                    alive().map(|()| std::thread::sleep(Duration::from_millis(10)))?
                }
                Err(TryLockError::Error(error)) => return Err(unwritable(error)),
            }
        }
        if folder.stamp(path)? != *stamp {
            return Err(fault!(Conflict, "another writer changed the file during the load; run it again"));
        }
        leave()?;
        self.file.replace(path).map_err(unwritable)?;
        lock.sync_all().map_err(|error| fault!(CommitUnknown, "{}", unwritable(error)))
    }
}
