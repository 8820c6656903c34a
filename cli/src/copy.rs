//! The command `rowferry copy`, which writes a job of one transfer and one load from its flags, and runs it.
//!
//! The job runs in this process with a temporary data folder, so a copy remembers nothing for the next one.

use std::path::Path;

use rowferry_connector::{Address, Connection, Connections};
use rowferry_connectors::REGISTRY;
use rowferry_core::{Code, Fault, Result, fault, quote, terms};
use rowferry_job::{Definition, Format, Job, TableName, split_compression};
use rowferry_proto::v1;
use serde_json::{Map, Value, json};

use crate::arguments::Copy;
use crate::output::{Exit, Output};
use crate::settings::LimitSettings;
use crate::{local, receipt};

/// The source or the target of the copy.
struct CopyEnd {
    connection: Connection,
    /// The file's name or pattern within the connection. A database has none.
    file: Option<String>,
}

impl CopyEnd {
    /// Makes a connection called `name` from a URL or a path.
    fn parse(name: &str, text: &str) -> Result<Self> {
        let here = Path::new(".");
        let address = REGISTRY.address(text, Default::default(), here).map_err(|fault| fault.within(name))?;
        // A path may be that of a database, such as shop.db.
        if let Address::Path(path) = &address {
            for connector in REGISTRY.connectors() {
                if let Some(database) = connector.endpoint_of_file(path) {
                    let connection = Connection::new(name, REGISTRY, connector, database, here);
                    return Ok(Self { connection, file: None });
                }
            }
        }
        let (connector, endpoint) = REGISTRY.endpoint(&address).map_err(|fault| fault.within(name))?;
        let (endpoint, file) = match endpoint.split_files()? {
            Some((folder, file)) => (folder, Some(file)),
            None => (endpoint, None),
        };
        Ok(Self { connection: Connection::new(name, REGISTRY, connector, endpoint, here), file })
    }
}

/// Runs the copy, and prints its receipt, which says what each step has done.
pub(crate) async fn run(copy: Copy, output: Output) -> Result<Exit> {
    Ok(receipt::conclude(&execute(copy).await?, output))
}

/// Copies the files of a pattern into one new file for another command, and returns the number of rows.
pub(crate) async fn export(files: &Path, target: &Path) -> Result<u64> {
    let target = target.display().to_string();
    let mut copy = Copy { source: files.display().to_string(), target: target.clone(), ..Copy::default() };
    // People open a CSV file in a spreadsheet, which must not take any cell for a formula.
    if Format::from_file_name(&target) == Some(Format::Csv) {
        copy.to_option.push(("for_spreadsheet".into(), "true".into()));
    }
    let steps = execute(copy).await?.steps;
    match steps.iter().find_map(|step| step.error.clone()).map(Fault::from) {
        Some(fault) if fault.code == Code::Refused => {
            Err(fault!(Refused, "{target} has rows already").with_hint("name a new file"))
        }
        Some(fault) => Err(fault),
        None => Ok(steps.last().and_then(|load| load.counts).unwrap_or_default().written),
    }
}

/// Runs the copy to its end, and returns the receipt. A step that fails is no error here, since the receipt shows it.
async fn execute(copy: Copy) -> Result<v1::Run> {
    // The user has no job file, so advice must name flags and not keys.
    terms::name_flags();
    let mut source = CopyEnd::parse("source", &copy.source)?;
    let mut target = CopyEnd::parse("target", &copy.target)?;
    source.connection.allow_sql = true;
    target.connection.settings.writable = true;
    let steps = [transfer_step(&copy, &source)?, load_step(&copy, &source, &target)?];
    let job = json!({ "name": "copy", "steps": steps }).to_string();
    // The job is checked here, so that an error does not point at a line of a file that the user has never seen.
    Job::parse(&job)
        .map_err(|error| Fault { hint: error.hint, ..Fault::new(Code::BadUsage, error.cause) })?;

    let mut connections = Connections::new(REGISTRY);
    connections.add(source.connection);
    connections.add(target.connection);
    let data = tempfile::tempdir().map_err(|error| Fault::io("make a folder in TMPDIR", &error))?;
    let limits = LimitSettings::default().limits()?;
    // The job has no parameters, and no job file that advice could name.
    local::execute(data.path(), connections, limits, Definition::new("copy", &job), Default::default(), None)
        .await
}

/// Writes the step that reads, with the keys of a job file.
fn transfer_step(copy: &Copy, source: &CopyEnd) -> Result<Value> {
    let mut step =
        json!({ "transfer": "read", "from": "source", "retries": 1, "types": to_object(&copy.types) });
    if let Some(file) = &source.file {
        if copy.table.is_some() || copy.query.is_some() || !copy.tables.is_empty() {
            return Err(fault!(BadUsage, "--table, --tables and --query read a database")
                .with_hint("leave them out for a file"));
        }
        step["files"] = json!(file);
    } else if let Some(table) = &copy.table {
        step["table"] = json!(table);
    } else if let Some(query) = &copy.query {
        step["query"] = json!(query);
    } else if !copy.tables.is_empty() {
        let patterns: Vec<_> = copy.tables.iter().flat_map(|list| split_patterns(list)).collect();
        step["tables"] = json!(patterns);
    } else {
        return Err(fault!(BadUsage, "the source is a database")
            .with_hint("say what to read with --table, --tables or --query"));
    }
    add_file_options(&mut step, &copy.option);
    Ok(step)
}

/// Splits the value of `--tables` at its commas. A comma inside braces belongs to its pattern.
fn split_patterns(list: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    let is_separator = move |character| {
        match character {
            '{' => depth += 1,
            '}' => depth -= 1,
            _ => {}
        }
        character == ',' && depth == 0
    };
    list.split(is_separator).map(str::trim)
}

/// Writes the step that loads, with the keys of a job file.
fn load_step(copy: &Copy, source: &CopyEnd, target: &CopyEnd) -> Result<Value> {
    let mut step = json!({
        "load": "write",
        "to": "target",
        "retries": 1,
        "type": copy.load_type.as_deref().unwrap_or("insert"),
        "require_empty": copy.load_type.is_none(),
        "allow_empty": copy.allow_empty,
    });
    match (&target.file, &copy.to_table) {
        (Some(file), None) => step["file"] = json!(file),
        (Some(_), Some(_)) => {
            return Err(fault!(BadUsage, "--to-table writes a database").with_hint("leave it out for a file"));
        }
        (None, Some(table)) => step["table"] = json!(table),
        // Each of several tables keeps its own name.
        (None, None) if !copy.tables.is_empty() => {}
        (None, None) => step["table"] = json!(default_target_table(copy, source, target)?),
    }
    if !copy.key.is_empty() {
        step["key"] = json!(copy.key);
    }
    add_file_options(&mut step, &copy.to_option);
    Ok(step)
}

/// Names the target after the source's table or file. A table keeps its schema only if both databases have schemas.
fn default_target_table(copy: &Copy, source: &CopyEnd, target: &CopyEnd) -> Result<String> {
    let name = if let Some(table) = &copy.table {
        if source.connection.capabilities.schemas && target.connection.capabilities.schemas {
            return Ok(table.clone());
        }
        table.parse::<TableName>()?.name
    } else if let Some(stem) = source.file.as_deref().and_then(plain_stem) {
        stem.to_owned()
    } else {
        let fault = fault!(BadUsage, "the source has no name to give the new table");
        return Err(fault.with_hint("pass --to-table"));
    };
    Ok(if name.contains(['.', '"']) { quote(&name) } else { name })
}

/// Returns a file's name without its endings, such as `orders` for `orders.csv.gz`. A pattern has no such name.
fn plain_stem(file: &str) -> Option<&str> {
    let (uncompressed, _) = split_compression(file);
    let stem = Path::new(uncompressed).file_stem()?.to_str()?;
    if stem.contains(['*', '?']) { None } else { Some(stem) }
}

/// Adds the values of `--option` or `--to-option` to a step. In a job file, `format` is a key of the step itself.
fn add_file_options(step: &mut Value, options: &[(String, String)]) {
    let mut options = to_object(options);
    if let Some(format) = options.remove("format") {
        step["format"] = format;
    }
    if !options.is_empty() {
        step["options"] = options.into();
    }
}

fn to_object(pairs: &[(String, String)]) -> Map<String, Value> {
    pairs.iter().map(|(name, value)| (name.clone(), json!(value))).collect()
}
