//! Files, or a program's output, as a source.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::{DataType, Field, Schema};
use async_trait::async_trait;
use rowferry_job::{Connection, Cursor, Format, Options, Origin, Place, Transfer, sql};
use rowferry_types::{Result, Rows, batch_of, check_distinct, compute, counted, fault, produce};

use super::columns::{source_field, typed};
use super::limits::check_schema;
use super::parts::Parts;
use super::storage::{Found, Storage, changed_while_read, open_storage, output_of, rewound};
use super::{Alive, Codec, Reader, codec, place_of};
use crate::source::{Reading, Request, Source, wanted};

pub(crate) struct Files {
    pub connection: Arc<Connection>,
    pub scratch: PathBuf,
}

/// What one transfer reads.
enum Input {
    /// With the path or glob that named them.
    Stored(Arc<dyn Storage>, Vec<Found>, String),
    Output(File),
}

/// The files, their format, and what a first look at them has shown.
struct Surveyed {
    input: Input,
    codec: Arc<dyn Codec>,
    /// `None` if there is no file to read.
    stored: Option<Schema>,
    format: Format,
    options: Options,
    /// Those of a manifest, for parts without a header.
    names: Vec<String>,
    marks: Vec<u128>,
    withheld: bool,
}

#[async_trait]
impl Source for Files {
    async fn read(&self, request: &Request) -> Result<Reading> {
        let output = match &self.connection.place {
            Place::Program(command, _) => Some(output_of(command, &self.connection, &self.scratch).await?),
            _ => None,
        };
        let (connection, scratch, asked) =
            (Arc::clone(&self.connection), self.scratch.clone(), request.clone());
        let sieves = [request.rejects.sieve(), request.rejects.sieve()];
        let sieve = sieves[0].clone();
        let surveyed =
            compute(move |outlet| survey(&connection, &scratch, output, &asked, sieve, &|| outlet.check()))
                .await?;
        let Surveyed { input, codec, stored, format, options, names, marks, withheld } = surveyed;
        let reading = |rows| Reading { files: marks, withheld, ..Reading::unfiltered(rows) };
        let Some(stored) = stored else {
            return Ok(reading(Rows::of(
                request.last_columns.clone().unwrap_or_else(|| Arc::new(Schema::empty())),
                Vec::new(),
            )));
        };
        let transfer = &request.transfer;
        let has_no_header = options.text("header") == Some("false") && names.len() == stored.fields().len();
        let names = if has_no_header {
            names
        } else {
            stored.fields().iter().map(|field| field.name().clone()).collect()
        };
        let (names, file_column) =
            (names_in_job(names, transfer, format), options.text("file_column").map(str::to_owned));
        let mut columns =
            wanted(names.iter().chain(&file_column).map(String::as_str), request, transfer.filter.as_ref())?;
        let file_column = columns.pop_if(|index| *index == names.len()).and(file_column);
        let field = |index: &usize| {
            source_field(
                &stored.field(*index).clone().with_name(&names[*index]),
                transfer.types.get(&names[*index]),
                format,
            )
        };
        let read = Arc::new(Schema::new(columns.iter().map(field).collect::<Result<Vec<_>>>()?));
        let added = file_column.iter().map(|name| Arc::new(Field::new(name, DataType::Utf8, false)));
        let schema = Arc::new(Schema::new(read.fields().iter().cloned().chain(added).collect::<Vec<_>>()));
        check_distinct(&schema)?;
        if request.columns_only {
            return Ok(reading(Rows::of(schema, Vec::new())));
        }
        let (output, meter, types) = (Arc::clone(&schema), request.meter.clone(), transfer.types.clone());
        let batches =
            produce(move |outlet| {
                let (alive, mut before) = (|| outlet.check(), 0);
                let reader = Reader { alive: &alive, sieve: sieves[0].clone(), meter, types };
                input.each(&alive, &mut |file, path| {
                    let first = before;
                    codec.read(file, &stored, &columns, &reader, &mut |batch| {
                        sieves[1].sift(&batch, before, &mut |part, before| {
                            let mut arrays = typed(part, &read, before - first)?.columns().to_vec();
                            arrays.extend(file_column.iter().map(|_| {
                                Arc::new(StringArray::new_repeated(path, part.num_rows())) as ArrayRef
                            }));
                            outlet.send(batch_of(&output, arrays, part.num_rows())?)
                        })?;
                        before += batch.num_rows() as u64;
                        Ok(())
                    })
                })
            });
        Ok(reading(Rows { schema, key: Vec::new(), batches }))
    }
}

fn survey(
    connection: &Arc<Connection>,
    scratch: &Path,
    output: Option<File>,
    request: &Request,
    sieve: rowferry_types::Sieve,
    alive: Alive<'_>,
) -> Result<Surveyed> {
    let (transfer, mut marks, mut withheld, mut own) = (&request.transfer, Vec::new(), false, None);
    let (input, format) = match (output, &transfer.origin, &connection.place) {
        (Some(file), _, Place::Program(_, format)) => {
            let missing = || {
                fault!(
                    BadConfig,
                    "the format of the program's output is not known; set `format` on its connection"
                )
            };
            (Input::Output(file), transfer.format.or(*format).ok_or_else(missing)?)
        }
        (_, Origin::Files(pattern), _) => {
            let storage = open_storage(Arc::clone(connection), None, scratch)?;
            let (mut files, mut format) = (Vec::new(), transfer.format);
            if pattern.ends_with('/') {
                let parts = Parts::open(storage.as_ref(), Path::new(pattern), alive)?;
                files.extend(parts.files(storage.as_ref())?);
                own = parts.manifest;
                format = own.as_ref().and_then(|manifest| Format::from_name(&manifest.format)).or(format);
                format = format.or_else(|| {
                    files
                        .iter()
                        .map(|file| Format::of_file(file.name()))
                        .reduce(|a, b| a.filter(|_| a == b))?
                });
            } else {
                files.extend(storage.named(pattern)?);
            }
            if files.is_empty() && request.last_columns.is_none() {
                let fix = match transfer.cursor {
                    Some(Cursor::Files) => {
                        ", and a first one must give the columns; check the name, or run again when it is there"
                    }
                    _ => "; check the name",
                };
                return Err(fault!(NotFound, "there is no such file in the connection's folder{fix}"));
            }
            let (format, sample) = (
                if files.is_empty() { Format::Csv } else { Format::choose(format, pattern)? },
                files.last().cloned(),
            );
            let young = files.extract_if(.., |file| file.age() < transfer.min_age).count();
            withheld = young > 0;
            if withheld {
                request.meter.note(format!("passed over {} younger than `min_age`", counted(young, "file")));
            }
            marks.extend(files.iter().map(Found::mark));
            files.retain(|file| !request.known_files.contains(&file.mark()));
            if files.is_empty() && request.last_columns.is_none() {
                // With nothing to read, the columns still have to come from somewhere.
                let input = Input::Stored(Arc::clone(&storage), Vec::from_iter(sample), pattern.clone());
                let surveyed = look(
                    input,
                    format,
                    transfer.options.over(&connection.options, format)?,
                    request,
                    sieve,
                    alive,
                )?;
                return Ok(Surveyed {
                    input: Input::Stored(storage, files, pattern.clone()),
                    marks,
                    withheld,
                    ..surveyed
                });
            }
            (Input::Stored(storage, files, pattern.clone()), format)
        }
        _ => return Err(fault!(Internal, "the connection does not fit the transfer")),
    };
    let options = if input.is_empty() {
        Options::default()
    } else {
        transfer.options.over(&connection.options, format)?
    };
    let Some(manifest) = own else {
        return Ok(Surveyed { marks, withheld, ..look(input, format, options, request, sieve, alive)? });
    };
    let mut stated = manifest.options;
    stated.extend(options.0.into_iter().filter(|(key, _)| key == "file_column"));
    Ok(Surveyed {
        marks,
        withheld,
        names: manifest.columns,
        ..look(input, format, Options(stated).for_own_files(format), request, sieve, alive)?
    })
}

fn look(
    input: Input,
    format: Format,
    options: Options,
    request: &Request,
    sieve: rowferry_types::Sieve,
    alive: Alive<'_>,
) -> Result<Surveyed> {
    let codec = codec(format, &options)?;
    let reader = Reader { alive, sieve, meter: request.meter.clone(), types: request.transfer.types.clone() };
    let stored = (!input.is_empty())
        .then(|| codec.schema(&|visit| input.each(alive, &mut |file, _| visit(file)), &reader))
        .transpose()?;
    stored.iter().try_for_each(check_schema)?;
    Ok(Surveyed {
        input,
        codec,
        stored,
        format,
        options,
        names: Vec::new(),
        marks: Vec::new(),
        withheld: false,
    })
}

impl Input {
    fn is_empty(&self) -> bool {
        matches!(self, Self::Stored(_, files, _) if files.is_empty())
    }

    /// Calls `visit` with each file and its path.
    fn each(&self, alive: Alive<'_>, visit: &mut dyn FnMut(File, &str) -> Result<()>) -> Result<()> {
        let (storage, files, pattern) = match self {
            Self::Output(file) => return visit(rewound(file)?, ""),
            Self::Stored(storage, files, pattern) => (storage, files, pattern),
        };
        for file in files {
            let path = file.path.to_string_lossy();
            let outcome = storage.open(file, alive).and_then(|opened| visit(opened, &path));
            // What looked like damage may have been a file that was still being written.
            let outcome = if storage.has_changed(file)? { Err(changed_while_read()) } else { outcome };
            outcome.map_err(|fault| if path == *pattern { fault } else { fault.within(&path) })?;
        }
        Ok(())
    }
}

/// A header that differs only in case from a name in the transfer goes by that name.
fn names_in_job(mut names: Vec<String>, transfer: &Transfer, format: Format) -> Vec<String> {
    let cursor = if let Some(Cursor::Column { name, .. }) = &transfer.cursor { Some(name) } else { None };
    let words = transfer.filter.as_deref().map(sql::column_names).unwrap_or_default();
    let used = transfer.columns.iter().chain(transfer.types.keys()).chain(cursor).chain(&words);
    for name in used.filter(|_| format.is_text() && format != Format::Jsonl) {
        if let Some(place) = place_of(name, names.iter()) {
            names[place].clone_from(name);
        }
    }
    names
}
