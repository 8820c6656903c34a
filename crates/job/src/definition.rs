//! The three forms of a job, and the ways from one to the next.
//!
//! A [`Definition`] is the text, as it is stored and sent. A [`ParsedJob`] is that text read as YAML, which is done
//! once. A [`Job`] is the checked plan, which is made from the parsed form for each set of parameters.

use std::collections::BTreeMap;
use std::path::Path;

use rowferry_core::{Result, fault};
use serde_saphyr::Location;

use crate::context::CheckContext;
use crate::load::is_stored_schema;
use crate::params::Binder;
use crate::program::ScriptCheck;
use crate::syntax::{JobFile, Shorthand, Versioned};
use crate::yaml::{self, Checked, JobError};
use crate::{Job, Params, check, placeholders, read_text};

/// A job's text, with the files that it names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Definition {
    /// Errors call the file by this name.
    pub file_name: String,
    pub text: String,
    /// The text of each file that the job names, by its path as the job writes it.
    pub attachments: BTreeMap<String, String>,
}

impl Definition {
    pub fn new(file_name: &str, text: &str) -> Self {
        Self { file_name: file_name.into(), text: text.into(), attachments: BTreeMap::new() }
    }

    /// Makes a message of an error in this job, which quotes the lines at fault.
    fn render(&self, error: JobError) -> rowferry_core::Fault {
        error.in_file(&self.file_name).render(&self.text)
    }
}

/// A job whose YAML has been read. Its parameters are not filled in, and its steps are not checked yet.
#[derive(Clone)]
pub struct ParsedJob {
    definition: Definition,
    file: JobFile,
    check_script: ScriptCheck,
}

impl ParsedJob {
    pub fn new(definition: Definition, check_script: ScriptCheck) -> Result<Self> {
        let file = parse(&definition.text).map_err(|error| definition.render(error))?;
        Ok(Self { definition, file, check_script })
    }

    /// Reads a job file, and attaches the schema and script files that it names.
    pub fn read(path: &Path, check_script: ScriptCheck) -> Result<Self> {
        let mut definition = Definition::new(&path.display().to_string(), &read_text(path)?);
        let file = parse_keys(&definition.text).map_err(|error| definition.render(error))?;
        for (name, location) in named_files(&file) {
            let text = read_text(&path.with_file_name("").join(name))
                .map_err(|fault| definition.render(JobError::from_fault(location, &fault)))?;
            definition.attachments.insert(name.clone(), text);
        }
        placeholders::check_file(&definition.text).map_err(|error| definition.render(error))?;
        Ok(Self { definition, file, check_script })
    }

    pub fn definition(&self) -> &Definition {
        &self.definition
    }

    /// Returns the schemas stored on the coordinator that the job's loads name, and that are not attached yet.
    pub fn missing_schemas(&self) -> Vec<String> {
        let mut names = Vec::new();
        for step in &self.file.steps {
            if let Some(Shorthand::Short(name)) = step.value.schema.as_ref().map(|key| &key.value)
                && is_stored_schema(name)
                && !self.definition.attachments.contains_key(name)
            {
                names.push(name.clone());
            }
        }
        names
    }

    /// Supplies one of the [missing schemas](Self::missing_schemas).
    pub fn attach_schema(&mut self, name: String, source: String) {
        self.definition.attachments.insert(name, source);
    }

    /// Checks the job with stand-ins for its parameters.
    pub fn check(&self) -> Result<Job> {
        self.plan(&mut Binder::new(None))
    }

    /// Checks the job with the parameters of one run.
    pub fn bind(&self, params: &Params) -> Result<Job> {
        let mut binder = Binder::new(Some(params));
        let job = self.plan(&mut binder)?;
        binder.finish()?;
        Ok(job)
    }

    /// Checks the job, with `binder` filling in its parameters. An error quotes the lines at fault.
    fn plan(&self, binder: &mut Binder<'_>) -> Result<Job> {
        let context = CheckContext {
            text: &self.definition.text,
            attachments: &self.definition.attachments,
            check_script: self.check_script,
        };
        check::plan(self.file.clone(), &context, binder).map_err(|error| self.definition.render(error))
    }
}

impl Job {
    /// Checks a job that has no script and names no other file, with stand-ins for its parameters.
    pub fn parse(text: &str) -> Checked<Self> {
        Self::parse_with(text, |_, _| Err(fault!(Unsupported, "a script cannot be checked here")))
    }

    /// Checks a job that names no other file, with `check_script` for its scripts and stand-ins for its parameters.
    pub fn parse_with(text: &str, check_script: ScriptCheck) -> Checked<Self> {
        let context = CheckContext { text, attachments: &BTreeMap::new(), check_script };
        check::plan(parse(text)?, &context, &mut Binder::new(None))
    }
}

/// Parses a job file, and refuses placeholders that nothing will fill in.
fn parse(text: &str) -> Checked<JobFile> {
    let file = parse_keys(text)?;
    placeholders::check_file(text)?;
    Ok(file)
}

/// Parses a job file. The version is read first, so that a newer file is not refused for its unknown keys.
fn parse_keys(text: &str) -> Checked<JobFile> {
    if let Some(version) = yaml::parse::<Versioned>(text)?.version
        && version.value != 1
    {
        return Err(JobError::new(version.referenced, "this build reads job files of version 1")
            .with_hint("upgrade rowferry, or set `version: 1`"));
    }
    yaml::parse(text)
}

/// Returns the schema and script files that a job names, each with the location of its key.
fn named_files(file: &JobFile) -> Vec<(&String, Location)> {
    let mut files = Vec::new();
    for step in &file.steps {
        if let Some(key) = &step.value.schema
            && let Shorthand::Short(name) = &key.value
            && !is_stored_schema(name)
        {
            files.push((name, key.referenced));
        }
        if let Some(key) = &step.value.script
            && let Shorthand::Long(script) = &key.value
        {
            files.push((&script.file, key.referenced));
        }
    }
    files
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Program, ScriptFacts, Side};

    const STEPS: &str = "steps:
- { transfer: a, agent: 'ship-*', missing: skip, from: d, table: t, types: { z: 'numeric(5,2)', a: text },
    cursor: { column: at, lookback: 90m }, on_gap: reload, rate: 5MB/s, script: 'X.n = 1',
    output: { add: { z: bigint, b: date } }, lookups: { l: { from: f, files: x.csv, key: [k] } } }
- { map: b, pool: 'big-*', set: { z: a, y: b }, where: b < 2 }
- { load: c, to: d, type: scd, key: [k], columns: { a: b, c: null }, scd: { previous: { p: q } } }
- { transfer: d, from: f, files: x.csv, options: { header: false } }
- { map: e, sql: select * from d }
- { load: f, to: d, type: insert, transient: true, schema: { z: bigint not null, a: text } }
- { transfer: g, from: d, tables: [a.*, '!a.b'], mode: journal }
- { load: h, to: d, type: apply, agent: [a, 'b-*', { labels: { c: d } }], route: { column: s, label: id } }
- { transfer: i, agent: 's*', from: d, table: 't_${agent.id}', rename: { a: b }, overrides: { s1: { types: { a: text } } } }";

    fn keeps_x(_: &Program, _: Side) -> Result<ScriptFacts> {
        Ok(ScriptFacts { keeps_x: true, unsteady_name: Some("X".into()) })
    }

    #[test]
    fn a_checked_job_reads_back_from_json() {
        for schedule in [
            "continuous",
            "{ every: 5m }",
            "{ cron: '15 2 * * *', timezone: Europe/Berlin }",
            "{ cron: '*/20 8-17 * jan-mar Mon-Sun' }",
            "{ cron: '@daily' }",
        ] {
            let job = Job::parse_with(&format!("name: j\nschedule: {schedule}\n{STEPS}"), keeps_x).unwrap();
            assert!(job.steps[0].keeps_x());
            let json = serde_json::to_string(&job).unwrap();
            let read: Job = serde_json::from_str(&json).unwrap();
            assert_eq!(read, job);
            // Maps are equal whatever their order, but the order of columns matters.
            assert_eq!(serde_json::to_string(&read).unwrap(), json);
        }
    }

    #[test]
    fn an_error_has_fields_and_is_rendered_from_them() {
        let text = "name: j\nsteps:\n- { transfer: a, from: d, table: t, to: w }";
        let error = Job::parse(text).unwrap_err().in_file("job.yaml");
        assert_eq!((error.line, error.column), (3, 41));
        assert_eq!(
            (&*error.cause, error.hint.as_deref()),
            ("a transfer does not take `to`", Some("remove it"))
        );
        let message = error.render(text).to_string();
        assert!(
            message.starts_with("job.yaml:3:41: a transfer does not take `to`; remove it\n"),
            "{message}"
        );
        assert!(message.contains("table: t, to: w"), "{message}");
    }

    #[test]
    fn one_parsed_job_is_bound_to_different_parameters() {
        let text = "name: j\nsteps:\n- { transfer: a, from: d, table: '${param.t}' }";
        let parsed = ParsedJob::new(Definition::new("job.yaml", text), keeps_x).unwrap();
        for table in ["one", "two"] {
            let job = parsed.bind(&Params::from([("t".into(), table.into())])).unwrap();
            assert_eq!(job.steps[0].action.table().unwrap(), table);
        }
    }
}
