//! Checks what an incremental transfer means for the steps after it.
//!
//! A transfer with a cursor (a column that only grows, or a list of files) or a journal (the database's change log)
//! sends only new rows, and remembers how far it has read as its position. Here "a cursor" means such a transfer. A
//! *keyed* load matches its rows with the target's by key.

use serde_saphyr::Location;

use crate::plan::waits_for;
use crate::yaml::{Checked, JobError};
use crate::{Action, Cursor, Load, LoadType, Map, OnGap, Step, Transfer, sql};

/// Refuses a load that gets only new rows, and would treat them as all the rows. Any other step passes.
pub(super) fn check_incremental_load(step: &Step, earlier: &[Step], location: Location) -> Checked<()> {
    let Action::Load(load) = &step.action else { return Ok(()) };
    let refuse = |cause: &str, hint: &str| Err(JobError::new(location, cause).with_hint(hint));
    check_change_handling(load, step.has_changes, location)?;
    if load.load_type.is_keyed()
        && let Some(name) = volatile_filter_of_changes(step, earlier)
    {
        let cause = format!(
            "the `where` of `{name}` depends on the time or on chance, so this load would keep rows whose later \
             changes it drops"
        );
        return refuse(&cause, "compare with a fixed value, or select the rows with a view at the target");
    }
    for source in step.cursors.iter().map(|index| &earlier[*index]) {
        let looks_back = matches!(
            &source.action,
            Action::Transfer(Transfer { cursor: Some(Cursor::Column { lookback: Some(_), .. }), .. })
        );
        let reloads = matches!(&source.action, Action::Transfer(Transfer { on_gap: OnGap::Reload, .. }));
        let (problem, hint) = if load.load_type == LoadType::Replace {
            ("`replace` would erase the others", "use `upsert` or `insert`, or remove the cursor")
        } else if load.scd.close_missing {
            ("`close_missing` would close the others", "remove one of the two")
        } else if load.transient {
            ("a `transient` target would lose them", "remove one of the two")
        } else if looks_back && !load.load_type.is_keyed() {
            ("its `lookback` sends some again, which `insert` would double", "use `upsert`")
        } else if reloads && !load.load_type.is_keyed() && !step.has_changes {
            (
                "its `on_gap: reload` would send all again, which `insert` would double",
                "use `upsert`, or remove `on_gap`",
            )
        } else {
            continue;
        };
        let name = &source.name;
        let cause = format!(
            "transfer `{name}` has a `cursor` or a journal, so this load gets only new rows, and {problem}"
        );
        return refuse(&cause, hint);
    }
    Ok(())
}

/// Refuses `apply` for ordinary rows, and for a journal's changes any setting of the load that would mishandle them.
fn check_change_handling(load: &Load, has_changes: bool, location: Location) -> Checked<()> {
    let refuse = |cause: &str, hint: &str| Err(JobError::new(location, cause).with_hint(hint));
    match (has_changes, load.load_type) {
        (false, LoadType::Apply) => refuse(
            "`apply` takes a journal's changes",
            "set `mode: journal` or `mode: diff` on the transfer, and shape them with `set` and `where` only",
        ),
        (true, LoadType::Replace | LoadType::Update | LoadType::Upsert | LoadType::Delete) => refuse(
            "the input is the changes of a journal or a diff",
            "use `apply`, `scd`, or `insert` for an audit trail",
        ),
        (true, _) if load.latest_by.is_some() || load.scd.effective.is_some() => {
            refuse("the log orders and dates a journal's changes", "remove `latest_by` and `effective`")
        }
        (true, _)
            if load.columns.iter().any(|(name, source)| {
                source.is_some() && rowferry_data::changes::COLUMNS.contains(&name.as_str())
            }) =>
        {
            refuse("a journal's change columns cannot be computed", "give the target's column another name")
        }
        _ => Ok(()),
    }
}

/// Returns the name of a step between a journal and `load` whose `where` may judge one row differently each time.
fn volatile_filter_of_changes<'a>(load: &'a Step, earlier: &'a [Step]) -> Option<&'a str> {
    let mut step = load;
    while step.has_changes {
        let is_volatile = match &step.action {
            // A diff judges every row in every run, and deletes those that have left the selection.
            Action::Transfer(_) => {
                step.may_have_cursor(&Cursor::Journal)
                    && step.source_filters().any(sql::is_volatile_at_source)
            }
            Action::Map(Map::Shape { filter: Some(filter), .. }) => sql::is_volatile(filter),
            _ => false,
        };
        if is_volatile {
            return Some(&step.name);
        }
        step = &earlier[step.inputs.first()?.step];
    }
    None
}

/// Tells each cursor over a column or over files whether any of its loads is not keyed, whether all of them ignore new
/// columns, and from which columns their keys are made. It tells each diff whether its source may become empty.
pub(super) fn describe_loads(steps: &mut [Step]) {
    for cursor in 0..steps.len() {
        let mut feeds_insert = false;
        let mut ignores_new_columns = true;
        let mut is_load_key_unknown = false;
        for step in steps.iter().filter(|step| step.cursors.contains(&cursor)) {
            is_load_key_unknown |= step.action.script().is_some();
            if let Action::Load(load) = &step.action {
                is_load_key_unknown |= load.key.is_empty();
                feeds_insert |= !load.load_type.is_keyed();
                ignores_new_columns &= load.drift == crate::Drift::Ignore;
            }
        }
        let key_columns = load_key_columns(steps, cursor);
        if let Action::Transfer(transfer) = &mut steps[cursor].action
            && matches!(transfer.cursor, Some(Cursor::Column { .. } | Cursor::Files))
        {
            transfer.feeds_insert = feeds_insert;
            transfer.ignores_new_columns = ignores_new_columns;
            transfer.load_key_columns = key_columns;
            transfer.is_load_key_unknown = is_load_key_unknown;
        }
        let may_become_empty =
            steps[cursor].may_have_cursor(&Cursor::Diff) && loads_allow_empty(steps, cursor);
        if let Action::Transfer(transfer) = &mut steps[cursor].action {
            transfer.may_become_empty = may_become_empty;
        }
    }
}

/// Returns whether a load of the cursor has `allow_empty`, and no load that would lose rows lacks it.
fn loads_allow_empty(steps: &[Step], cursor: usize) -> bool {
    let mut is_allowed = false;
    for step in steps.iter().filter(|step| step.cursors.contains(&cursor)) {
        let Action::Load(load) = &step.action else { continue };
        if load.load_type.is_keyed() && !load.allow_empty {
            return false;
        }
        is_allowed |= load.allow_empty;
    }
    is_allowed
}

/// Traces the `key` of each of a cursor's loads back through the expressions before it, and returns all names on the way.
fn load_key_columns(steps: &[Step], cursor: usize) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    for step in steps.iter().rev().filter(|step| step.cursors.contains(&cursor)) {
        match &step.action {
            Action::Load(load) => {
                for column in &load.key {
                    match load.columns.get(column) {
                        Some(Some(expression)) => names.extend(sql::words(expression)),
                        _ => names.push(column.clone()),
                    }
                }
            }
            Action::Map(Map::Shape { set, .. }) => {
                for (column, expression) in set {
                    if names.iter().any(|name| name.eq_ignore_ascii_case(column)) {
                        names.extend(sql::words(expression));
                    }
                }
            }
            // A query can make the key from any column that it names.
            Action::Map(Map::Sql { query, .. }) if !names.is_empty() => names.extend(sql::words(query)),
            _ => {}
        }
    }
    names.sort_unstable();
    names.dedup();
    names
}

/// Groups the cursors that share a load, and makes each load wait for its whole group. If one cursor advanced while
/// another failed, a join of the two would have rows that never meet. This also refuses a journal without a load, and
/// a job in which the new waits form a cycle.
pub(super) fn group_cursors(steps: &mut [Step], locations: &[Location]) -> Checked<()> {
    let is_load = |step: &Step| matches!(step.action, Action::Load(_));
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for load in steps.iter().filter(|step| is_load(step) && !step.cursors.is_empty()) {
        let joined = groups.extract_if(.., |group| group.iter().any(|member| load.cursors.contains(member)));
        let mut group: Vec<usize> = joined.flatten().chain(load.cursors.iter().copied()).collect();
        group.sort_unstable();
        group.dedup();
        groups.push(group);
    }
    for step in steps.iter_mut() {
        let group = groups.iter().find(|group| step.cursors.iter().any(|cursor| group.contains(cursor)));
        step.moves_with = group.cloned().unwrap_or_default();
        if is_load(step) {
            step.needs.extend(&step.moves_with);
            step.needs.sort_unstable();
            step.needs.dedup();
        }
    }
    if let Some(index) =
        steps.iter().position(|step| step.may_have_cursor(&Cursor::Journal) && step.moves_with.is_empty())
    {
        return Err(JobError::new(
            locations[index],
            "no load takes this journal's changes, so the source would keep its log for ever",
        )
        .with_hint("add one"));
    }
    let looks_ahead = |index: &usize| steps[*index].needs.iter().any(|need| need > index);
    match (0..steps.len()).filter(looks_ahead).find(|index| waits_for(steps, *index).contains(index)) {
        Some(index) => Err(JobError::new(
            locations[index],
            "this load's cursor moves together with another that is `after` this load",
        )
        .with_hint("remove that `after`, or split the job")),
        None => Ok(()),
    }
}
