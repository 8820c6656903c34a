//! A load's target in a file store: one file, or a folder of parts with a manifest.
//!
//! A load opens the target, writes its next version as a [`Draft`] that no reader sees, and commits that. The commit
//! fails if another writer has changed the target since it was opened. Everything here blocks.
//!
//! *Parts* are a folder's data files, and its *manifest* lists the parts that count. The *ledger* is the target's own
//! record of the last batch that each load has committed. *Segments* are the Parquet files that hold the load's input.
//! `await_permit` waits for the coordinator's consent to commit.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, StringArray, make_array, new_null_array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use rowferry_connector::ConnectionSettings;
use rowferry_connector::sink::SegmentCursor;
use rowferry_core::terms::{COLUMNS, REPLACE, in_job_or_copy};
use rowferry_core::{Meter, Result, fault, produce, random_hex};
use rowferry_data::{Limit, Rows, SqlType, Tags, TargetType, batch_bytes, convert, describe};
use rowferry_job::{Format, Load, LoadType, Options, TargetSchema, split_compression};

use super::columns::read_all_as;
use super::parts::{Manifest, Part, Parts};
use super::storage::{DraftDestination, DraftFile, FileStore, StoredFile, changed_by_another};
use super::{Batches, CheckCancelled, Codec, Summary, Version, avro, codec, index_of_name, unreadable};

/// A folder's part ends once its rows have taken this much memory.
const PART_BYTES: usize = 256 << 20;

/// A writable connection with files, in which targets are opened.
pub struct FileTargets {
    pub connection: Arc<ConnectionSettings>,
    pub store: Arc<dyn FileStore>,
}

/// One target, as it was when it was opened.
pub struct FileTarget {
    store: Arc<dyn FileStore>,
    format: Format,
    /// The options that decide how the target's text reads. All parts of a folder must share them.
    text_options: BTreeMap<String, String>,
    codec: Arc<dyn Codec>,
    copies_pages: bool,
    /// The Avro schema that the job states for a new file.
    declared_schema: Option<String>,
    kind: TargetKind,
    /// The file, or a folder's last part. Everything that is decided from it holds only while it stays unchanged.
    existing: Option<StoredFile>,
    /// This is an error if the file is not of its format, which does not stop it from being replaced.
    summary: Result<Summary>,
    meter: Meter,
}

enum TargetKind {
    File(PathBuf),
    Folder { parts: Box<Parts>, extension: String },
}

/// Gives a column the type in which a new file stores it.
pub type StoredFieldFn = Arc<dyn Fn(&Field) -> Result<Field> + Send + Sync>;

/// What a target's next version takes over from the present one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    Nothing,
    /// The new columns start with the target's own.
    Columns,
    /// The target keeps its columns and its rows, and the new rows follow.
    Rows,
}

/// A complete new version of the target. Dropping it leaves nothing behind.
pub struct Draft<'a> {
    target: &'a FileTarget,
    /// The one file, or a folder's new parts.
    files: Vec<Box<dyn DraftFile + 'a>>,
    /// A folder's next manifest.
    manifest: Option<Manifest>,
}

/// What all files of one draft are written with.
struct DraftSettings<'a> {
    keep: Keep,
    schema: &'a SchemaRef,
    segments: Option<SegmentCursor>,
    check_cancelled: CheckCancelled<'a>,
}

impl FileTargets {
    /// Opens the target of `load`, which need not exist. `input` has the columns that are to be loaded.
    pub fn open(
        &self,
        load: &Load,
        input: &Schema,
        check_cancelled: CheckCancelled<'_>,
    ) -> Result<FileTarget> {
        let name = load.destination.name();
        let format = load.format()?;
        let options = self.options(load, format)?;
        let (kind, existing) = if name.ends_with('/') {
            let parts = Box::new(Parts::open(self.store.as_ref(), Path::new(name), check_cancelled)?);
            let last_part = parts.last_part(self.store.as_ref())?;
            (TargetKind::Folder { parts, extension: part_extension(format, &options) }, last_part)
        } else {
            let (path, file) = self.store.find(Path::new(name))?;
            (TargetKind::File(path), file)
        };
        let declared_schema =
            if let Some(TargetSchema::Avro(json)) = &load.schema { Some(json.clone()) } else { None };
        let mut target = FileTarget {
            store: Arc::clone(&self.store),
            format,
            text_options: options.text_options(),
            codec: codec(format, &options)?,
            copies_pages: format == Format::Parquet && options.parsed("repack") == Some(false),
            declared_schema,
            kind,
            existing,
            summary: Ok(Summary::default()),
            meter: Meter::default(),
        };
        let summary = match &target.kind {
            TargetKind::File(_) => target.summarize_file(check_cancelled),
            TargetKind::Folder { parts, .. } => {
                target.summarize_folder(parts, load, input, check_cancelled).map(Ok)
            }
        };
        // What looks like damage may be a file that another writer has just replaced.
        if !matches!(summary, Ok(Ok(_))) && target.has_changed() {
            return Err(changed_by_another());
        }
        target.summary = summary?;
        Ok(target)
    }

    /// The load's options over the connection's, with everything stated that a reader would otherwise have to guess.
    fn options(&self, load: &Load, format: Format) -> Result<Options> {
        let name = load.destination.name();
        let mut options = load.options.over(&self.connection.options, format)?.for_own_files(format);
        if format.is_text() && !name.ends_with('/') {
            let (_, by_name) = split_compression(name);
            let compression = by_name.or(load.options.text("compression")).unwrap_or("none");
            options.0.insert("compression".into(), compression.into());
        }
        if format.is_text() && format != Format::Jsonl && options.text("delimiter").is_none() {
            options.0.insert("delimiter".into(), if format == Format::Tsv { "\t" } else { "," }.into());
        }
        Ok(options)
    }
}

fn part_extension(format: Format, options: &Options) -> String {
    let compression = match options.text("compression") {
        Some("gzip") if format.is_text() => ".gz",
        Some("zstd") if format.is_text() => ".zst",
        _ => "",
    };
    format!("{}{compression}", format.name())
}

impl FileTarget {
    /// Reads the row count, ledger and columns of the existing file. The outer error says that the file cannot be
    /// opened, and the inner one that it is not of its format.
    fn summarize_file(&self, check_cancelled: CheckCancelled<'_>) -> Result<Result<Summary>> {
        match &self.existing {
            Some(file) if file.size > 0 => {
                Ok(self.codec.summary(self.store.open(file, check_cancelled)?, check_cancelled))
            }
            _ => Ok(Ok(Summary::default())),
        }
    }

    /// Takes the row count, ledger and columns from the folder's manifest. It refuses a folder whose present files are
    /// incompatible with the parts that this load would add.
    fn summarize_folder(
        &self,
        parts: &Parts,
        load: &Load,
        input: &Schema,
        check_cancelled: CheckCancelled<'_>,
    ) -> Result<Summary> {
        let Some(manifest) = &parts.manifest else {
            if let Some(file) = parts.files(self.store.as_ref())?.first() {
                let name = file.name();
                return Err(fault!(
                    Refused,
                    "the folder has files that rowferry did not write, such as {name}"
                )
                .with_hint("move them, or name a new folder"));
            }
            return Ok(Summary::default());
        };
        let is_same_format = manifest.format == self.format.name();
        if !is_same_format && load.load_type != LoadType::Replace {
            return Err(fault!(Refused, "the folder's parts are {} files", manifest.format).with_hint(
                in_job_or_copy(
                    "set `format` to that, or use `replace`".to_owned(),
                    format!("set --to-option format={}, or use --type replace", manifest.format),
                ),
            ));
        }
        if manifest.options != self.text_options && load.load_type != LoadType::Replace {
            let options = &manifest.options;
            return Err(fault!(Refused, "the folder's parts were written with the options {options:?}")
                .with_hint(format!("use just those, or {REPLACE}")));
        }
        let mut schema = None;
        if is_same_format && !self.format.is_text() {
            schema = self.summarize_file(check_cancelled)??.schema;
        }
        if schema.is_none() {
            schema = Some(self.schema_from_names(&manifest.columns, input)?);
        }
        Ok(Summary {
            rows: manifest.parts.iter().map(|part| part.rows).sum(),
            ledger: Some(manifest.ledger.get().into()),
            schema,
        })
    }

    /// A manifest names its columns without their types. Where no part shows those, the input's types are taken.
    fn schema_from_names(&self, names: &[String], input: &Schema) -> Result<SchemaRef> {
        let mut fields = Vec::new();
        for name in names {
            fields.push(match index_of_name(name, input.fields().iter().map(|field| field.name())) {
                Some(index) => self.stored_field(&input.field(index).clone().with_name(name))?,
                None => Field::new(name, DataType::Utf8, true),
            });
        }
        Ok(Arc::new(Schema::new(fields)))
    }

    /// Sends the format's notes for the user to `meter`.
    #[must_use]
    pub fn with_meter(self, meter: &Meter) -> Self {
        Self { meter: meter.clone(), ..self }
    }

    /// Whether another writer has replaced the file since it was opened. This only explains another error, so a failed
    /// check counts as false, and that error is reported.
    fn has_changed(&self) -> bool {
        self.existing.as_ref().is_some_and(|file| self.store.has_changed(file).unwrap_or(false))
    }

    pub fn exists(&self) -> bool {
        self.existing.is_some() || self.ledger().is_some()
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.kind, TargetKind::Folder { .. })
    }

    /// Whether the target is Parquet with `repack: false`, and so has a use for the work table's segments.
    pub fn copies_pages(&self) -> bool {
        self.copies_pages
    }

    /// How many rows the target has now. It fails if the file is not of its format.
    pub fn rows(&self) -> Result<u64> {
        self.summary.as_ref().map(|summary| summary.rows).map_err(Clone::clone)
    }

    /// The ledger that the last load left in the file's metadata, or in the folder's manifest.
    pub fn ledger(&self) -> Option<&str> {
        self.summary.as_ref().ok()?.ledger.as_deref()
    }

    /// The columns of an existing target that can take more rows. A single text file cannot.
    pub fn schema(&self) -> Option<&SchemaRef> {
        self.summary.as_ref().ok()?.schema.as_ref()
    }

    /// Reads the rows of a single file that has a [schema](Self::schema).
    pub fn present_rows(&self) -> Result<Rows> {
        let (Some(schema), Some(file)) = (self.schema().cloned(), self.existing.clone()) else {
            return Err(fault!(Internal, "the file has no columns"));
        };
        let codec = Arc::clone(&self.codec);
        let store = Arc::clone(&self.store);
        let output = Arc::clone(&schema);
        let batches = produce(move |producer| {
            let file = store.open(&file, &|| producer.check())?;
            read_all_as(codec.as_ref(), &file, &output, &mut |batch| producer.send(batch))
        });
        Ok(Rows { schema, key: Vec::new(), batches })
    }

    /// Removes the target as it was when it was opened. A frozen attempt may wake up at any time, and must then not
    /// delete what a later run has created, so each removal waits for the permit.
    pub fn remove(
        &self,
        check_cancelled: CheckCancelled<'_>,
        await_permit: CheckCancelled<'_>,
    ) -> Result<()> {
        let files = match &self.kind {
            TargetKind::File(_) => Vec::from_iter(self.existing.clone()),
            TargetKind::Folder { parts, .. } => parts.own_files(self.store.as_ref())?,
        };
        for file in &files {
            self.store.remove_version(file, check_cancelled, await_permit)?;
        }
        Ok(())
    }

    /// Says which values a file's column holds unchanged, so that a load can check its own against that.
    pub fn target_type(column: &Field) -> TargetType {
        let mut limits = avro::layout::limits(column);
        if let Some(limit) = column.meaning().and_then(Limit::for_meaning)
            && !limits.contains(&limit)
        {
            limits.push(limit);
        }
        TargetType {
            name: column.name().clone(),
            type_name: describe(column.data_type()),
            data_type: column.data_type().clone(),
            nullable: column.is_nullable(),
            limits,
            takes_special_values: false,
            is_text: column.sql_type() == Some(SqlType::Text),
        }
    }

    /// Parses a text, such as a column's default, into an array with one value of that column's type.
    pub fn constant(text: &str, column: &Field) -> Result<ArrayRef> {
        let is_empty_collection =
            matches!((text, column.data_type()), ("[]", DataType::List(_)) | ("{}", DataType::Map(..)));
        let value = if is_empty_collection {
            // A NULL list or map is stored as an empty one, with a flag that is taken away here.
            let null = new_null_array(column.data_type(), 1);
            null.to_data().into_builder().nulls(None).build().map(make_array).ok()
        } else {
            convert(&(Arc::new(StringArray::from(vec![text])) as ArrayRef), column.data_type()).ok()
        };
        value.ok_or_else(|| {
            fault!(SchemaMismatch, "cannot give column `{}` a value of its own", column.name())
                .with_hint(format!("link it with {COLUMNS}"))
        })
    }

    /// Returns `field` as a new file stores it.
    pub fn stored_field(&self, field: &Field) -> Result<Field> {
        self.storing()(field)
    }

    /// Returns [`Self::stored_field`] as a function that does not borrow the target.
    pub fn storing(&self) -> StoredFieldFn {
        let codec = Arc::clone(&self.codec);
        Arc::new(move |field| {
            let stored = field.clone().with_data_type(codec.stored_type(field)?).with_notation(None);
            // A column without an SQL type, such as a list, is marked as JSON.
            Ok(stored.with_meaning(field.sql_type().unwrap_or(SqlType::Json)))
        })
    }

    /// Writes the target's next version from `batches`, which have the columns of `schema`. With `segments`, Parquet
    /// pages are copied where possible. `ledger` gives the new ledger, which is final only once the batches have ended.
    pub fn draft(
        &self,
        keep: Keep,
        schema: &SchemaRef,
        batches: impl Iterator<Item = Result<RecordBatch>>,
        segments: Option<SegmentCursor>,
        ledger: &dyn Fn() -> Result<String>,
        check_cancelled: CheckCancelled<'_>,
    ) -> Result<Draft<'_>> {
        let mut settings = DraftSettings { keep, schema, segments, check_cancelled };
        let mut batches = batches.filter(|batch| !batch.as_ref().is_ok_and(|batch| batch.num_rows() == 0));
        match &self.kind {
            TargetKind::File(path) => {
                let target = &path.file_name().unwrap_or_default().to_string_lossy();
                let destination = DraftDestination { path, target, model: self.existing.as_ref() };
                let (file, _) = self.write_file(destination, &mut settings, &mut batches, ledger)?;
                Ok(Draft { target: self, files: vec![file], manifest: None })
            }
            TargetKind::Folder { parts, extension } => {
                self.draft_parts(parts, extension, &mut settings, &mut batches, ledger)
            }
        }
    }

    /// Writes the batches as new parts of a bounded size, and prepares the manifest that lists them.
    fn draft_parts(
        &self,
        folder: &Parts,
        extension: &str,
        settings: &mut DraftSettings<'_>,
        batches: Batches<'_>,
        ledger: &dyn Fn() -> Result<String>,
    ) -> Result<Draft<'_>> {
        let appends = settings.keep == Keep::Rows;
        // A part that is added is a new file, while one that replaces the others takes over their permissions.
        let model = if appends { None } else { self.existing.as_ref() };
        let mut parts = match &folder.manifest {
            Some(manifest) if appends => manifest.parts.clone(),
            _ => Vec::new(),
        };
        let attempt = random_hex::<8>();
        let mut files = Vec::new();
        let mut batches = batches.peekable();
        // Even without rows there is a part, which has the columns.
        while batches.peek().is_some() || parts.is_empty() {
            let mut rows = 0;
            let mut bytes_in_memory = 0;
            let mut batches_of_part = std::iter::from_fn(|| {
                let batch = batches.next_if(|_| bytes_in_memory < PART_BYTES)?;
                if let Ok(batch) = &batch {
                    rows += batch.num_rows() as u64;
                    bytes_in_memory += batch_bytes(batch);
                }
                Some(batch)
            });
            let (name, path) = folder.name_new_part(self.store.as_ref(), &attempt, files.len(), extension)?;
            // All drafts of parts share one `target`, so that a store can tell which drafts are rivals.
            let destination = DraftDestination { path: &path, target: "part-", model };
            // The folder's ledger is in its manifest, so that of a part is empty.
            let (file, bytes) =
                self.write_file(destination, settings, &mut batches_of_part, &|| Ok("[]".into()))?;
            parts.push(Part { file: name, rows, bytes });
            files.push(file);
        }
        let columns = settings.schema.fields().iter().map(|field| field.name().clone()).collect();
        let manifest =
            Manifest::new(self.format.name(), self.text_options.clone(), columns, parts, ledger()?)?;
        Ok(Draft { target: self, files, manifest: Some(manifest) })
    }

    /// Writes the target's one file or one of its parts, and returns it with its size.
    fn write_file(
        &self,
        destination: DraftDestination<'_>,
        settings: &mut DraftSettings<'_>,
        batches: Batches<'_>,
        ledger: &dyn Fn() -> Result<String>,
    ) -> Result<(Box<dyn DraftFile + '_>, u64)> {
        let earlier = match &self.existing {
            Some(file) if settings.keep != Keep::Nothing && !self.format.is_text() => {
                Some(self.store.open(file, settings.check_cancelled)?)
            }
            _ => None,
        };
        let file = self.store.draft(destination)?;
        let version = Version {
            earlier,
            // A folder keeps its rows by keeping its parts, so a new part copies only the last one's types and
            // settings.
            appends: settings.keep == Keep::Rows && !self.is_folder(),
            schema: settings.schema,
            declared: self.declared_schema.as_deref(),
            ledger,
            segments: settings.segments.as_mut(),
            batches: &mut &mut *batches,
            meter: &self.meter,
            alive: settings.check_cancelled,
        };
        let written = self.codec.write(file.handle()?, version);
        match written.and_then(|()| file.handle()?.metadata().map_err(unreadable)) {
            Ok(metadata) => Ok((file, metadata.len())),
            Err(_) if file.is_lost() || self.has_changed() => Err(changed_by_another()),
            Err(fault) => Err(fault),
        }
    }
}

impl Draft<'_> {
    /// Whether the target is a single file that already holds exactly the draft's bytes.
    pub fn is_in_place(&self, check_cancelled: CheckCancelled<'_>) -> Result<bool> {
        let (Some(existing), [file], None) = (&self.target.existing, &self.files[..], &self.manifest) else {
            return Ok(false);
        };
        let mut new = BufReader::new(file.handle()?);
        let mut old = BufReader::new(self.target.store.open(existing, check_cancelled)?);
        loop {
            let new_bytes = new.fill_buf().map_err(unreadable)?;
            let old_bytes = old.fill_buf().map_err(unreadable)?;
            let length = new_bytes.len().min(old_bytes.len());
            if length == 0 || new_bytes[..length] != old_bytes[..length] {
                return Ok(new_bytes.is_empty() && old_bytes.is_empty());
            }
            new.consume(length);
            old.consume(length);
        }
    }

    /// Puts the draft into place. It calls `await_permit` once, at the last moment, when no attempt that had a permit
    /// before can still commit as well.
    pub fn commit(
        mut self,
        check_cancelled: CheckCancelled<'_>,
        await_permit: CheckCancelled<'_>,
    ) -> Result<()> {
        let target = self.target;
        match (&target.kind, &self.manifest) {
            (TargetKind::Folder { parts, .. }, Some(manifest)) => {
                parts.commit(target.store.as_ref(), manifest, self.files, check_cancelled, await_permit)
            }
            (TargetKind::File(_), _) if let Some(file) = self.files.pop() => {
                file.publish(target.existing.as_ref(), check_cancelled, await_permit)
            }
            _ => Err(fault!(Internal, "the draft does not fit its target")),
        }
    }
}
