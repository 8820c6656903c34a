//! Models of agents, their sources and their targets, which speak the protocol with a real dispatcher and store.
//!
//! A source is a counter, and a row is its agent's name with a number. A target has a *ledger* with its last batch, as
//! a real one does. It checks that each source's rows come once and in order.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use rowferry_core::{Code, Fault, SiteBlame};
use rowferry_proto::v1::action::Kind;
use rowferry_proto::v1::{self, BatchKind, LeasePhase, Purpose};
use tokio::sync::mpsc;

use crate::dispatcher::sessions::SessionId;

/// Some rows of one source.
type Rows = (String, Range<u64>);

/// What is the matter with a site for a long time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trouble {
    Dark,
    /// Its steps never end.
    Hung,
    /// Its steps fail.
    Broken,
    /// Targets refuse its rows, and say whose they are or do not.
    Rubbish {
        is_named: bool,
    },
}

pub(super) struct Attempt {
    pub assignment: v1::Assignment,
    pub report: v1::LeaseReport,
    pub has_permit: bool,
}

pub(super) struct Link {
    pub session: SessionId,
    pub orders: mpsc::Receiver<rowferry_core::Result<v1::SessionResponse>>,
    pub reports: VecDeque<v1::LeaseReport>,
}

#[derive(Default)]
pub(super) struct Agent {
    pub process: u64,
    pub link: Option<Link>,
    pub attempts: BTreeMap<String, Attempt>,
}

#[derive(Default)]
pub(super) struct Target {
    /// The last batch, with the run that brought it and its rows.
    ledger: (u64, String, Vec<Rows>),
    /// The lease that has locked the ledger.
    lock: Option<String>,
    /// How many rows it has of each source.
    pub rows: BTreeMap<String, u64>,
}

#[derive(Default)]
pub(super) struct Data {
    /// How many rows each source has.
    pub sources: BTreeMap<String, u64>,
    pub troubles: BTreeMap<String, Trouble>,
    pub targets: BTreeMap<String, Target>,
    pub work_tables: BTreeMap<String, Vec<Rows>>,
    pub commits_of_several_batches: u32,
}

/// What goes wrong with a commit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mishap {
    None,
    CommitIsLost,
    AnswerIsLost,
}

impl Attempt {
    pub(super) fn new(assignment: v1::Assignment) -> Self {
        let phase = LeasePhase::Running.into();
        let report = v1::LeaseReport { lease: assignment.lease.clone(), phase, ..Default::default() };
        Self { assignment, report, has_permit: false }
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.report.phase(), LeasePhase::Succeeded | LeasePhase::Failed)
    }

    pub(super) fn fail(&mut self, fault: Fault) {
        self.report.set_phase(LeasePhase::Failed);
        self.report.error = Some(fault.into());
    }

    fn succeed(&mut self, rows: &[Rows]) {
        let written = rows.iter().map(|(_, range)| range.end - range.start).sum();
        self.report.counts = Some(v1::Counts { read: written, written, ..Default::default() });
        self.report.set_phase(LeasePhase::Succeeded);
    }
}

impl Data {
    pub(super) fn unlock(&mut self, lease: &str) {
        for target in self.targets.values_mut() {
            target.lock.take_if(|holder| holder == lease);
        }
    }

    /// Lets an attempt get a little further. With `is_tired`, a watch ends even without news.
    pub(super) fn work(&mut self, attempt: &mut Attempt, is_tired: bool, mishap: Mishap) {
        let assignment = attempt.assignment.clone();
        match self.troubles.get(&assignment.agent) {
            Some(Trouble::Hung) => return,
            Some(Trouble::Broken) => return attempt.fail(Fault::new(Code::AuthFailed, "wrong password")),
            _ => {}
        }
        let parts = assignment.inputs.iter().flat_map(|input| &input.parts);
        let input: Vec<Rows> = parts.flat_map(|part| self.work_tables[&part.work_table].clone()).collect();
        match assignment.action.as_ref().and_then(|action| action.kind.as_ref()).unwrap() {
            Kind::Transfer(_) => self.read(attempt, is_tired),
            Kind::Map(_) | Kind::Routing(_) => {
                attempt.succeed(&input);
                self.work_tables.insert(assignment.lease, input);
            }
            Kind::Load(_) => self.load(attempt, input, mishap),
        }
    }

    fn read(&mut self, attempt: &mut Attempt, is_tired: bool) {
        let agent = attempt.assignment.agent.clone();
        let position = attempt.assignment.position.clone().and_then(|position| position.value);
        let from = position.as_ref().map_or(0, |value| value.parse().unwrap());
        let to = self.sources[&agent];
        attempt.report.set_batch_kind(match position {
            None => BatchKind::Unspecified,
            Some(_) if from == to => BatchKind::Empty,
            Some(_) => BatchKind::Plain,
        });
        if attempt.assignment.purpose() != Purpose::Watch {
            let rows = vec![(agent, from..to)];
            attempt.succeed(&rows);
            attempt.report.position =
                Some(v1::Position { value: Some(to.to_string()), ..Default::default() });
            self.work_tables.insert(attempt.assignment.lease.clone(), rows);
        } else if is_tired || attempt.report.batch_kind() != BatchKind::Empty {
            attempt.succeed(&[]);
        }
    }

    fn load(&mut self, attempt: &mut Attempt, input: Vec<Rows>, mishap: Mishap) {
        let entry = attempt.assignment.ledger.clone().unwrap();
        let lease = attempt.assignment.lease.clone();
        let target = self.targets.entry(entry.stream.clone()).or_default();
        if attempt.has_permit {
            if mishap != Mishap::CommitIsLost {
                self.commits_of_several_batches += u32::from(input.len() > 1);
                for (source, range) in &input {
                    let had = target.rows.insert(source.clone(), range.end).unwrap_or(0);
                    assert_eq!(had, range.start, "rows of {source} are lost or doubled in {}", entry.stream);
                }
                target.ledger = (entry.batch, entry.run, input.clone());
            }
            if mishap == Mishap::None {
                return attempt.succeed(&input);
            }
            return attempt.fail(Fault::new(Code::CommitUnknown, "no answer"));
        }
        if target.lock.is_some() {
            return;
        }
        let (last, run, rows) = &target.ledger;
        assert!(entry.follows.is_none_or(|follows| follows <= *last), "the target lacks a batch");
        if *last == entry.batch && *run == entry.run && (entry.in_doubt || *rows == input) {
            return attempt.succeed(&input);
        }
        // Only an attempt whose lease is over can find the ledger ahead. The dispatcher must not hear of it.
        if *last >= entry.batch {
            return attempt.fail(Fault::new(Code::LedgerMismatch, "the ledger is ahead"));
        }
        for (source, range) in &input {
            if let Some(Trouble::Rubbish { is_named }) = self.troubles.get(source)
                && !range.is_empty()
            {
                let fault = Fault { is_batch_absent: true, ..Fault::new(Code::BadValue, "rubbish") };
                let named = fault.clone().blaming_sites(SiteBlame::Agents(vec![source.clone()]));
                return attempt.fail(if *is_named { named } else { fault });
            }
        }
        target.lock = Some(lease);
        attempt.report.set_phase(LeasePhase::Prepared);
    }
}
