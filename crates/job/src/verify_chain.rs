//! Finds the chain of steps from a transfer to a load, which `verify` repeats to learn what the target should hold. A
//! chain can be repeated only if its result depends on nothing but the source's rows.
//!
//! A *journal* is a transfer that reads changes from a database's log, and adds columns that describe each change.

use rowferry_core::{Result, fault};
use rowferry_data::changes;

use crate::{Action, Job, Load, LoadType, Map, Step, sql};

/// The steps from a transfer to one load, with the columns that cannot be compared.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct VerifyChain {
    /// This is the index of the transfer in the job.
    pub transfer: usize,
    /// These are the maps and then the load, without the expressions for the `ignored` columns.
    pub actions: Vec<Action>,
    /// Each run gives these columns other values, as with `now()`, so they cannot be compared.
    pub unsteady: Vec<String>,
    /// These columns come from a journal's description of a change, which a plain read of the source lacks.
    pub ignored: Vec<String>,
    /// Some step on the way may leave bad rows out.
    pub rejects: bool,
}

impl Job {
    /// Returns the chain that ends in the load with this index. The fault says why its target cannot be verified.
    pub fn verify_chain(&self, load_index: usize) -> Result<VerifyChain> {
        let mut steps = vec![&self.steps[load_index]];
        let mut verify_chain = VerifyChain::default();
        while let Some(input) = steps.last().and_then(|step| step.inputs.first()) {
            verify_chain.transfer = input.step;
            steps.push(&self.steps[input.step]);
        }
        for step in steps.iter().rev() {
            check_script(step, &verify_chain)?;
            verify_chain.rejects |= step.policy.reject > 0;
            match step.action.clone() {
                Action::Transfer(transfer) => {
                    if transfer.sends_changes() {
                        verify_chain.ignored.extend(changes::COLUMNS.map(String::from));
                    }
                    if step.source_filters().any(sql::is_volatile_at_source) {
                        return Err(fault!(
                            Unsupported,
                            "the `where` of `{}` depends on the time or on chance",
                            step.name
                        ));
                    }
                    for filter in step.source_filters() {
                        verify_chain.check_filter(step, Some(filter))?;
                    }
                }
                Action::Map(Map::Sql { .. }) => {
                    return Err(fault!(Unsupported, "its rows come from the `sql` of map `{}`", step.name));
                }
                Action::Map(Map::Shape { mut set, filter }) => {
                    verify_chain.check_filter(step, filter.as_deref())?;
                    verify_chain.classify_columns(set.iter());
                    set.retain(|column, _| !verify_chain.ignored.contains(column));
                    verify_chain.actions.push(Action::Map(Map::Shape { set, filter }));
                }
                Action::Map(Map::Route(routing)) => {
                    let column = &routing.column;
                    if verify_chain.unsteady.contains(column) || verify_chain.ignored.contains(column) {
                        return Err(fault!(
                            Unsupported,
                            "its `route` depends on more than the source's rows"
                        ));
                    }
                    verify_chain.actions.push(Action::Map(Map::Route(routing)));
                }
                Action::Load(mut load) => {
                    self.check_target(step, &load)?;
                    verify_chain.classify_columns(
                        load.columns.iter().filter_map(|(column, text)| Some((column, text.as_ref()?))),
                    );
                    load.columns.retain(|column, _| !verify_chain.ignored.contains(column));
                    verify_chain.actions.push(Action::Load(Load { of_changes: false, ..load }));
                }
            }
        }
        Ok(verify_chain)
    }

    /// Refuses a target that is not meant to be a copy of this load's input alone.
    fn check_target(&self, step: &Step, load: &Load) -> Result<()> {
        let target = |step: &Step| {
            (step.agent.clone(), step.action.connection().map(String::from), step.action.table())
        };
        let is_rival = |other: &&Step| {
            other.name != step.name
                && other.action.kind() == step.action.kind()
                && !other.has_tables
                && target(other) == target(step)
        };
        match load.load_type {
            _ if load.transient => Err(fault!(Unsupported, "its target is transient")),
            LoadType::Delete => Err(fault!(Unsupported, "it only deletes")),
            LoadType::Insert if load.of_changes => {
                Err(fault!(Unsupported, "its target is a trail of changes, and no copy"))
            }
            _ => self.steps.iter().find(is_rival).map_or(Ok(()), |other| {
                Err(fault!(Unsupported, "load `{}` writes the same target", other.name))
            }),
        }
    }
}

/// Refuses a script that might not give the same records again.
fn check_script(step: &Step, verify_chain: &VerifyChain) -> Result<()> {
    let Some(script) = step.action.script() else { return Ok(()) };
    let computed = verify_chain
        .unsteady
        .iter()
        .chain(&verify_chain.ignored)
        .find(|column| script.program.text.contains(*column));
    let unsteady = script.facts.as_ref().and_then(|facts| facts.unsteady_name.as_ref());
    match unsteady.or(computed) {
        Some(name) => Err(fault!(
            Unsupported,
            "the script of `{}` uses `{name}`, so its results depend on more than the source",
            step.name
        )),
        None if matches!(step.action, Action::Load(_)) && !script.lookups.is_empty() => {
            Err(fault!(Unsupported, "the script of `{}` looks rows up on the target's host", step.name))
        }
        None => Ok(()),
    }
}

/// Returns whether an expression may name one of the columns.
fn names_any(expression: &str, columns: &[String]) -> bool {
    sql::words(expression).iter().any(|word| columns.contains(word))
}

impl VerifyChain {
    /// Returns whether an expression reads the clock, a random number, or a column that does.
    fn is_unsteady(&self, expression: &str) -> bool {
        names_any(expression, &self.unsteady) || sql::is_volatile(expression)
    }

    /// Refuses a `where` that might not choose the same rows again.
    fn check_filter(&self, step: &Step, filter: Option<&str>) -> Result<()> {
        if filter.is_some_and(|filter| self.is_unsteady(filter) || names_any(filter, &self.ignored)) {
            return Err(fault!(
                Unsupported,
                "the `where` of `{}` depends on more than the source's rows",
                step.name
            ));
        }
        Ok(())
    }

    /// Notes for each computed column whether it is now ignored, unsteady or neither. All the expressions of a step
    /// see the columns as they were before it.
    fn classify_columns<'a>(&mut self, expressions: impl Iterator<Item = (&'a String, &'a String)>) {
        let before = self.clone();
        for (column, expression) in expressions {
            self.ignored.retain(|other| other != column);
            self.unsteady.retain(|other| other != column);
            if names_any(expression, &before.ignored) {
                self.ignored.push(column.clone());
            } else if before.is_unsteady(expression) {
                self.unsteady.push(column.clone());
            }
        }
    }
}
