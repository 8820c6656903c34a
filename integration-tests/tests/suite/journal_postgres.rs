//! A journal through the ordinary life of a PostgreSQL database.

mod expressions;
mod history;
mod shapes;

use crate::lab::{Database, Lab, Ran};

/// Follows every table of the default schema.
const JOB: &str = "- { transfer: read, from: source, tables: ['*'], mode: journal }
- { load: copy, to: target, type: apply, drift: add }";

/// The notes of all steps, each on a line.
fn notes(ran: &Ran) -> String {
    let receipt = ran.json();
    let lists = receipt["steps"].as_array().unwrap().iter().map(|step| step["notes"].as_array().unwrap());
    lists.flatten().map(|note| format!("{}\n", note.as_str().unwrap())).collect()
}

fn version(database: &Database) -> u32 {
    database.sql("SHOW server_version_num").parse::<u32>().unwrap() / 10_000
}

/// Runs the job, and finds the same rows in `query` at both ends. Returns the run's notes.
#[track_caller]
fn follows(lab: &Lab, source: &Database, job: &str, query: &str) -> String {
    let ran = lab.run(job).succeeded();
    assert_eq!(lab.target.dump(query), source.dump(query), "{}", notes(&ran));
    notes(&ran)
}
