//! The transformation module: a user's Lua program, run once for each record.
//!
//! A script works on buffers, which are Lua tables with one-letter names. I is the input record, O is the output
//! record, and B is the before-image of an update. F is the row that the last lookup found, and S describes the record
//! and its run. W is scratch space for one record, V lasts for the step, and X is kept between runs.
//!
//! - A script reaches no file, process or network, and is limited in memory and in instructions for a record.
//! - Decimals, dates and timestamps are exact values. Nothing is rounded unless the script says so.
//! - Values are compared by what they stand for, and integers do not wrap around.
//! - Only the columns that it touches are converted; the others pass through as they are.
//!
//! A *journal* is a transfer that follows a database's log, and its rows are *changes*. A *before-image* is a row as it
//! was before an update.

mod budget;
mod checked_value;
mod columns;
mod compare;
mod decimal;
mod error;
mod helpers;
mod json;
mod kind;
mod lookup;
mod machine;
mod moment;
mod operators;
mod packed;
mod pass;
mod pattern;
mod reader;
mod rewrite;
mod sandbox;
mod setting;
mod staging;
mod trace;
mod transform;
mod wide;
mod wide_arithmetic;
mod writer;
mod written;

use std::sync::Arc;

use futures::{StreamExt, stream};
pub use lookup::Lookup;
use rowferry_core::{Result, fault, produce};
use rowferry_data::{Rows, changes};
use rowferry_job::{Program, ScriptFacts, Side};
pub use setting::ScriptContext;

/// Finds what is wrong with a script whatever the records are. This is the [`rowferry_job::ScriptCheck`] that is used
/// outside tests.
pub fn check(program: &Program, side: Side) -> Result<ScriptFacts> {
    sandbox::check(&program.text, side)?;
    Ok(ScriptFacts { keeps_x: keeps_x(program), unsteady_name: unsteady_name(program).map(Into::into) })
}

/// Returns whether a script uses the buffer X, which is kept between runs.
pub fn keeps_x(program: &Program) -> bool {
    sandbox::uses(&program.text, "X")
}

/// Finds a name in the script by which one record could give different results at different times. `verify` cannot
/// repeat such a script.
fn unsteady_name(program: &Program) -> Option<&'static str> {
    if let Some(global) =
        ["V", "X", "S", "B", "now"].into_iter().find(|name| sandbox::uses(&program.text, name))
    {
        return Some(global);
    }
    program.text.contains("math.random").then_some("math.random")
}

/// Returns the input columns that a script may overwrite or that it drops. A preview must not show their values,
/// since those may be what the script is there to hide.
pub fn hidden_columns<'a>(program: &Program, input: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let written = written::columns(&program.text);
    let is_hidden = |name: &&str| {
        let is_dropped = program.output.drop.iter().any(|dropped| dropped == name)
            || !program.output.only.is_empty() && !program.output.only.contains_key(*name);
        is_dropped || written.as_ref().is_none_or(|written| written.contains(name))
    };
    input.into_iter().filter(is_hidden).map(Into::into).collect()
}

/// Passes rows through a script. Nothing runs until the rows are polled.
pub fn run(program: &Program, rows: Rows, setting: ScriptContext) -> Result<Rows> {
    if setting.of_changes {
        changes::require_before_images(rows.schema.fields(), "a script")?;
    }
    let columns = Arc::new(columns::ScriptColumns::new(program, &rows.schema, setting.of_changes)?);
    let schema = if setting.traces { trace::trace_schema() } else { Arc::clone(&columns.schema) };
    let keeps_key =
        rows.key.iter().all(|part| columns.outputs.get(part).is_some_and(|output| output.source.is_some()));
    let key = if keeps_key { rows.key.clone() } else { Vec::new() };
    let text = program.text.clone();
    let withheld = if setting.withholds { hidden_columns(program, columns.readable()) } else { Vec::new() };
    let guard = budget::OutputGuard::default();
    let budget = budget::Budget::new(&guard);
    let start = async move {
        let mut input = if setting.of_changes { changes::keep_updates_together(rows) } else { rows }.batches;
        produce(move |producer| {
            let machine = machine::Machine::new(&text, columns, &setting, &budget)?;
            let mut rows_before = 0;
            while let Some(batch) = producer.pull(&mut input).transpose()? {
                let output = if setting.traces {
                    trace::trace(&machine, &setting, &withheld, &batch, rows_before)?
                } else {
                    transform::transform(&machine, &setting, &batch, rows_before)?
                };
                producer.send(output)?;
                rows_before += batch.num_rows() as u64;
            }
            machine.encode_x().map(|x| setting.memory.set(x))
        })
    };
    // The stream owns `guard`, so that dropping it stops the script in the middle of a record.
    let batches = stream::once(start).flatten().inspect(move |_| {
        let _ = &guard;
    });
    Ok(Rows { schema, key, batches: batches.boxed() })
}

/// Converts JSON that a user has written into the stored form of the buffer X.
pub fn x_from_json(text: &str) -> Result<String> {
    let lua = mlua::Lua::new();
    match json::decode(&lua, text, json::Form::Tagged) {
        Ok(table) if text.trim_start().starts_with('{') => json::encode_x(&table),
        _ => Err(fault!(BadUsage, "X is a JSON object").with_hint("write it like '{\"serial\": 100}'")),
    }
}
