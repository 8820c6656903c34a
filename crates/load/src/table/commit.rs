//! All the tables of one load, in one transaction with its ledger row.

use std::collections::HashMap;

use rowferry_connectors::{Checks, TargetColumn};
use rowferry_job::{Drift, LoadType, TableName};
use rowferry_types::{Fault, Result, fault};

use super::create;
use super::family::write;
use crate::ledger::{self, TableLedger};
use crate::session::Session;
use crate::{Attempt, Entry, Input, Receipt, collision, transient_exists};

pub(crate) async fn load(
    session: &mut Session<'_>,
    Attempt { inputs, leave }: Attempt,
) -> Result<Vec<Receipt>> {
    let names = locate(session, &inputs).await?;
    let Some((first, terms)) =
        names.iter().min_by_key(|name| &name.schema).zip(inputs.first().map(|input| input.terms.clone()))
    else {
        return Err(fault!(Internal, "a load needs an input"));
    };
    // A transient table starts anew, so a second attempt cannot add to the first.
    let ledger = (!terms.load.transient)
        .then(|| TableLedger { table: first.sibling(ledger::TABLE), entry: &terms.entry });
    let sources: Vec<Option<String>> = inputs.iter().map(|input| input.source.clone()).collect();
    let mut loaded_before = None;
    if let Some(ledger) = &ledger {
        rowferry_types::failpoint("ledger.creating");
        ledger.create(session).await?;
        rowferry_types::failpoint("ledger.created");

        if terms.entry.follows > Some(0) && sources.iter().any(Option::is_some) {
            loaded_before = Some(ledger.tables(session).await?);
        }
    }
    let define_all = async |session: &mut Session<'_>| {
        let mut all = Vec::new();
        for (name, input) in names.iter().zip(&inputs) {
            let is_known = loaded_before
                .as_ref()
                .zip(input.source.as_ref())
                .is_none_or(|(before, source)| before.contains(source));
            all.push(define(session, name, input, is_known).await.map_err(|fault| input.blame(fault))?);
        }
        Ok::<Vec<Vec<TargetColumn>>, Fault>(all)
    };
    let mut columns = None;
    if !session.dialect.defines_in_transactions() {
        columns = Some(define_all(session).await?);
    }
    session.begin(if terms.rejects.are_kept() { Checks::AtOnce } else { Checks::AtCommit }).await?;
    let (last, is_committed) = match &ledger {
        Some(ledger) => ledger.lock(session).await?,
        None => Default::default(),
    };
    inputs.iter().for_each(|input| last.remind(input.source.as_ref(), &input.terms, is_committed));
    if is_committed {
        return Ok(last.split(&sources));
    }
    let columns = match columns {
        Some(columns) => columns,
        None => define_all(session).await?,
    };
    let memories: Vec<_> = inputs.iter().map(|input| input.terms.memory.clone()).collect();
    let receipts = write(session, &names, inputs, columns).await?;
    if let Some(ledger) = &ledger {
        let each = sources.iter().zip(&memories).zip(&receipts);
        let each = each.map(|((source, memory), receipt)| (source.as_ref(), memory.as_ref(), *receipt));
        let booked = last.next(ledger.entry, each);
        ledger.advance(session, &booked).await?;
    }
    rowferry_types::failpoint("load.written");
    leave.await?;
    rowferry_types::failpoint("load.permitted");
    session.commit().await?;
    rowferry_types::failpoint("load.committed");
    Ok(receipts)
}

async fn locate(session: &mut Session<'_>, inputs: &[Input]) -> Result<Vec<TableName>> {
    let (mut names, mut taken) = (Vec::new(), HashMap::new());
    for input in inputs {
        let name = session
            .database
            .locate(&input.target_name().parse()?)
            .await
            .map_err(|fault| input.blame(fault))?;
        if name.is_reserved() {
            return Err(fault!(
                Denied,
                "names that start with `_rowferry_` are rowferry's own; load another table"
            ));
        }
        let spelled =
            if session.dialect.tells_case_apart() { name.quoted() } else { name.quoted().to_lowercase() };
        if let Some(other) = taken.insert(spelled, input) {
            return Err(collision(other, input));
        }
        names.push(name);
    }
    Ok(names)
}

/// Makes the table or adds to it as need be, and returns its columns. It `is_known` unless it has just
/// joined the load's tables.
async fn define(
    session: &mut Session<'_>,
    name: &TableName,
    Input { terms, schema: input, key: input_key, .. }: &Input,
    is_known: bool,
) -> Result<Vec<TargetColumn>> {
    let load = &terms.load;
    // Plain inserts may overlap. Anything that looks at the table first must not.
    let is_plain = load.load_type == LoadType::Insert
        && !(load.require_empty || load.transient)
        && load.drift != Drift::Add;
    let mut columns = if is_plain { session.database.columns(name).await? } else { None };
    if columns.is_none() {
        session.lock_name(name).await?;
        columns = session.database.columns(name).await?;
    }
    if load.transient && columns.take().is_some() && !drop_transient(session, name, &terms.entry).await? {
        return Err(transient_exists());
    }
    let columns = match columns {
        Some(columns) => columns,
        None => {
            if is_known {
                terms.entry.check_may_be_new()?;
            }
            let note = load.transient.then(|| terms.entry.transient_note());
            create::table(session, name, load, input, input_key, note.as_deref()).await?
        }
    };
    create::missing_columns(session, name, load, input, columns).await
}

/// False if the table is not the one that this stream made.
async fn drop_transient(session: &mut Session<'_>, name: &TableName, entry: &Entry) -> Result<bool> {
    let is_ours = session.database.note(name).await? == Some(entry.transient_note());
    if is_ours {
        session.run(&format!("DROP TABLE {}", name.quoted())).await?;
    }
    Ok(is_ours)
}

pub(crate) async fn discard(session: &mut Session<'_>, name: &TableName, entry: &Entry) -> Result<()> {
    session.begin(Checks::AtCommit).await?;
    session.lock_name(name).await?;
    if session.database.columns(name).await?.is_some() {
        drop_transient(session, name, entry).await?;
    }
    session.commit_repeatable().await
}
