//! Keeps the text of a receipt readable when a step runs on many agents, by adding up its entries and grouping its
//! messages. A *receipt* has an entry for each step, agent and table. Its JSON is never shortened.

use std::collections::{BTreeMap, BTreeSet};

use rowferry_core::{Code, Counts};
use rowferry_proto::v1::{self, StepReceipt, StepState};

use crate::output::counted;

/// A step on more agents than this is summarised.
const MOST_AGENTS: usize = 20;
/// A message names up to this many agents.
const MOST_NAMES: usize = 50;
/// A summarised step shows up to this many different notes.
const MOST_NOTES: usize = 20;

/// All entries of one step.
pub(crate) struct StepEntries<'a> {
    pub name: &'a str,
    pub entries: Vec<&'a StepReceipt>,
    /// Whether the step runs on so many agents that it is summarised.
    pub is_large: bool,
}

/// Groups a receipt's entries by step, in the job's order.
pub(crate) fn by_step(run: &v1::Run) -> Vec<StepEntries<'_>> {
    let mut steps: Vec<StepEntries<'_>> = Vec::new();
    for entry in &run.steps {
        match steps.iter_mut().rfind(|step| step.name == entry.name) {
            Some(step) => step.entries.push(entry),
            None => steps.push(StepEntries { name: &entry.name, entries: vec![entry], is_large: false }),
        }
    }
    for step in &mut steps {
        step.is_large = agents_of(&step.entries).len() > MOST_AGENTS;
    }
    steps
}

impl StepEntries<'_> {
    /// Returns the entries to show. A large step has one for each state, which adds up the agents in that state.
    pub(crate) fn shown(&self) -> Vec<StepReceipt> {
        if !self.is_large {
            return self.entries.iter().copied().cloned().collect();
        }
        let by_state = group_by(self.entries.iter().map(|entry| (entry.state(), *entry)));
        by_state.values().map(|entries| add_up(entries)).collect()
    }

    /// Returns each error with its step's state. For a cancelled step, the state says all that there is to say.
    pub(crate) fn errors(&self) -> Vec<(StepState, String)> {
        let mut keyed = Vec::new();
        for (index, entry) in self.entries.iter().enumerate() {
            let Some(error) = &entry.error else { continue };
            if entry.state() == StepState::Cancelled {
                continue;
            }
            // Each offline agent has a message with its own name, and all of them say the same.
            let text = if error.code == Code::AgentOffline.name() { "" } else { error.message.as_str() };
            let order = if self.is_large { 0 } else { index };
            keyed.push(((order, entry.state(), text), *entry));
        }
        let mut errors = Vec::new();
        for ((_, state, text), entries) in group_by(keyed) {
            let message =
                entries.first().and_then(|entry| entry.error.as_ref()).map_or("", |error| &error.message);
            let example = if text.is_empty() && entries.len() > 1 { ", for example" } else { "" };
            let agents = name_agents(&agents_of(&entries));
            errors.push((state, format!("step `{}` on {agents}{example}: {message}", self.name)));
        }
        errors
    }

    /// Returns the step's notes, each with the step's name. A large step has each note once, with its agents.
    pub(crate) fn notes(&self) -> Vec<String> {
        let name = self.name;
        let all = self.entries.iter().flat_map(|entry| entry.notes.iter().map(move |text| (text, *entry)));
        if !self.is_large {
            return all.map(|(text, _)| format!("step `{name}`: {text}")).collect();
        }
        let by_text = group_by(all);
        let mut notes = Vec::new();
        for (text, entries) in by_text.iter().take(MOST_NOTES) {
            notes.push(format!("step `{name}` on {}: {text}", name_agents(&agents_of(entries))));
        }
        if by_text.len() > MOST_NOTES {
            let more = counted((by_text.len() - MOST_NOTES) as u64, "more note");
            notes.push(format!("step `{name}` has {more}, which --json lists"));
        }
        notes
    }
}

/// Says which agents a partial run has gone on without: those that have failed, and those that were left out.
pub(crate) fn describe_missing_agents(run: &v1::Run) -> Vec<String> {
    let mut failed = BTreeSet::new();
    let mut left_out = BTreeSet::new();
    for entry in &run.steps {
        let Some(error) = &entry.error else { continue };
        match entry.state() {
            _ if !error.blamed_agents.is_empty() => {
                failed.extend(error.blamed_agents.iter().map(String::as_str))
            }
            StepState::Failed | StepState::Unknown => {
                failed.insert(entry.agent.as_str());
            }
            StepState::Skipped => {
                left_out.insert(entry.agent.as_str());
            }
            _ => {}
        }
    }
    left_out.retain(|agent| !failed.contains(agent));
    let mut lines = Vec::new();
    if !failed.is_empty() {
        lines.push(format!("it failed on {}", name_agents(&failed)));
    }
    if !left_out.is_empty() {
        lines.push(format!("it went on without {}", name_agents(&left_out)));
    }
    lines
}

fn group_by<'a, K: Ord>(
    keyed: impl IntoIterator<Item = (K, &'a StepReceipt)>,
) -> BTreeMap<K, Vec<&'a StepReceipt>> {
    let mut groups = BTreeMap::<K, Vec<&StepReceipt>>::new();
    for (key, entry) in keyed {
        groups.entry(key).or_default().push(entry);
    }
    groups
}

fn agents_of<'a>(entries: &[&'a StepReceipt]) -> BTreeSet<&'a str> {
    entries.iter().map(|entry| entry.agent.as_str()).collect()
}

/// Writes one agent's name, or else the number of agents and their names.
fn name_agents(agents: &BTreeSet<&str>) -> String {
    let mut names: Vec<String> = agents.iter().take(MOST_NAMES).map(|agent| format!("`{agent}`")).collect();
    if agents.len() == 1 {
        return names.concat();
    }
    if agents.len() > MOST_NAMES {
        names.push("and more, which --json lists".into());
    }
    format!("{} ({})", counted(agents.len() as u64, "agent"), names.join(", "))
}

/// Makes one entry of several that are in the same state. It takes as long as the slowest, and waits for what the first
/// waits for.
fn add_up(entries: &[&StepReceipt]) -> StepReceipt {
    let mut sum = entries.first().copied().cloned().unwrap_or_default();
    let mut counts = Counts::from(sum.counts.unwrap_or_default());
    for entry in entries.iter().skip(1) {
        counts = counts.plus(entry.counts.unwrap_or_default().into());
        sum.seconds = sum.seconds.max(entry.seconds);
        sum.resent_bytes = sum.resent_bytes.saturating_add(entry.resent_bytes);
        sum.bytes_per_second =
            sum.bytes_per_second.into_iter().chain(entry.bytes_per_second).reduce(u64::saturating_add);
        sum.seconds_left = sum.seconds_left.max(entry.seconds_left);
        // Several entries are stalled only if all of them are.
        sum.stalled_seconds = sum.stalled_seconds.min(entry.stalled_seconds);
    }
    sum.counts = Some(counts.into());
    // Each table's entry repeats the batches of its whole step.
    let batches: BTreeMap<&String, u64> =
        entries.iter().map(|entry| (&entry.agent, entry.backlog_batches)).collect();
    sum.backlog_batches = batches.values().sum();

    let tables: BTreeSet<&String> = entries.iter().map(|entry| &entry.table).collect();
    if tables.len() > 1 {
        sum.table = counted(tables.len() as u64, "table");
    }
    let agents = agents_of(entries).len();
    if agents > 1 {
        sum.agent = counted(agents as u64, "agent");
        if !sum.waiting_for.is_empty() {
            sum.waiting_for += &format!(" (the first of {} that wait)", sum.agent);
        }
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(site: usize, table: &str, state: StepState, error: Option<(&str, String)>) -> StepReceipt {
        StepReceipt {
            name: "read".into(),
            agent: format!("s{site:03}"),
            table: table.into(),
            state: state.into(),
            counts: Some(v1::Counts { read: 2, ..Default::default() }),
            error: error.map(|(code, message)| v1::Error {
                code: code.into(),
                message,
                ..Default::default()
            }),
            ..Default::default()
        }
    }

    #[test]
    fn a_step_on_many_agents_adds_up_its_successes_and_groups_its_errors() {
        let mut run = v1::Run::default();
        for site in 0..100 {
            run.steps.extend(["a", "b"].map(|table| entry(site, table, StepState::Succeeded, None)));
        }
        for (site, message) in [(100, "no table"), (101, "no login"), (102, "no table")] {
            run.steps.push(entry(site, "", StepState::Failed, Some(("not_found", message.into()))));
        }
        for site in [103, 104] {
            run.steps.push(entry(
                site,
                "",
                StepState::Skipped,
                Some(("agent_offline", format!("{site} is dark"))),
            ));
        }

        let steps = by_step(&run);
        let lines = steps[0]
            .shown()
            .into_iter()
            .map(|sum| format!("{}|{}|{:?}|{}", sum.agent, sum.table, sum.state(), sum.counts.unwrap().read));
        assert_eq!(
            Vec::from_iter(lines),
            ["100 agents|2 tables|Succeeded|400", "3 agents||Failed|6", "2 agents||Skipped|4"]
        );
        assert_eq!(
            Vec::from_iter(steps[0].errors().into_iter().map(|(_, error)| error)),
            [
                "step `read` on `s101`: no login",
                "step `read` on 2 agents (`s100`, `s102`): no table",
                "step `read` on 2 agents (`s103`, `s104`), for example: 103 is dark",
            ]
        );
        assert_eq!(
            describe_missing_agents(&run),
            [
                "it failed on 3 agents (`s100`, `s101`, `s102`)",
                "it went on without 2 agents (`s103`, `s104`)"
            ]
        );
    }
}
