//! Runs of a job with a cursor, against models of agents, targets and the store. Messages between them are lost,
//! repeated and reordered; agents crash; users cancel and retry. Each target must get every row once, in order.
//!
//! A load takes the lock on its target's *ledger*, which has the number of the last committed batch, and then needs the
//! coordinator's *permit* to commit. It is *in doubt* if its outcome is lost after that. The *backlog* is the batches
//! that still wait for a load.
//!
//! A work table holds a step's output rows, and is *sealed* once it is complete and the list of its files is stored.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{RngExt, SeedableRng};
use rowferry_core::{AgentName, Code, Counts, Fault, Lease, Position, Result, RunId};
use rowferry_job::{Job, StepKind};

use super::*;
use crate::time::Timestamp;

const JOB: &str = "name: j
steps:
  - { transfer: a, agent: ship, from: db, table: a, cursor: id, retries: 1, wait: 30s, max_backlog: 3 }
  - { load: near, to: db, type: insert, retries: 1 }
  - { load: far, agent: ship, to: db, type: insert, retries: 0, wait: 30s }";

/// What is on its way between the coordinator and an agent.
#[derive(Clone)]
enum Message {
    Assign(Lease, Box<Attempt>),
    Order(Effect),
    Report(Box<Event>),
}

/// An attempt as its agent knows it.
#[derive(Clone)]
struct Attempt {
    task: Task,
    /// The position from which a transfer reads.
    from: u64,
    /// The work table that a load reads.
    input: Option<Lease>,
    has_lock: bool,
    has_permit: bool,
    outcome: Option<Result<Option<Position>>>,
}

#[derive(Default)]
struct Target {
    ledger: u64,
    rows: Vec<u64>,
    batches: BTreeSet<u64>,
}

struct Simulation {
    random: StdRng,
    now: Timestamp,
    roster: Roster,
    /// Nothing goes wrong any more.
    is_calm: bool,
    wire: Vec<Message>,
    // The coordinator's state.
    run: Option<Run>,
    runs: u64,
    position: u64,
    backlog: Vec<BacklogBatch>,
    // The rest of the world.
    source: u64,
    begun: BTreeSet<String>,
    attempts: BTreeMap<String, Attempt>,
    sealed: BTreeMap<String, Range<u64>>,
    targets: BTreeMap<String, Target>,
}

impl Simulation {
    /// Decides whether something goes wrong now.
    fn chance(&mut self, probability: f64) -> bool {
        !self.is_calm && self.random.random_bool(probability)
    }

    /// Gives the run an event, stores its changes, and checks that it tells the truth about each target.
    fn advance(&mut self, event: Event) {
        let Some(before) = self.run.take() else { return };
        // Whatever decides must survive a restart.
        let outline = serde_json::from_str(&serde_json::to_string(&before.outline).unwrap()).unwrap();
        let tasks = serde_json::from_str(&serde_json::to_string(&before.tasks).unwrap()).unwrap();
        let mut machine = Machine::new(Run { outline, tasks });
        let transition =
            machine.advance(event, &World { now: self.now, roster: &self.roster, other_leases: &|_| 0 });
        let run = machine.into_run();
        for effect in transition.effects {
            let Effect::Assign(lease) = effect else {
                self.wire.push(Message::Order(effect));
                continue;
            };
            let task = run.tasks[lease.task].clone();
            let input = run.inputs(&task).concat().pop().map(|part| part.lease);
            let attempt = Attempt {
                task,
                from: self.position,
                input,
                has_lock: false,
                has_permit: false,
                outcome: None,
            };
            self.wire.push(Message::Assign(lease, Box::new(attempt)));
        }
        for change in transition.changes {
            let is_batch = |queued: &BacklogBatch, load: &str, batch| {
                queued.load == load && queued.batch.number == batch
            };
            match change {
                StateChange::Move(stored) => self.position = stored.position.value.unwrap().parse().unwrap(),
                StateChange::Queue(queued) => self.backlog.push(queued),
                StateChange::Stop { .. } => panic!("no simulated source loses its history"),
                StateChange::Doubt { stream: load, batch, .. } => {
                    for queued in &mut self.backlog {
                        queued.in_doubt |= is_batch(queued, &load, batch.number);
                    }
                }
                StateChange::NoDoubt { stream: load, entries } => {
                    for queued in self.backlog.iter_mut().filter(|queued| queued.load == load) {
                        queued.in_doubt &= !entries.contains(&queued.key());
                    }
                }
                StateChange::Loaded { stream: load, batch, .. } => {
                    self.backlog.retain(|queued| !is_batch(queued, &load, batch))
                }
            }
        }
        for task in run.tasks.iter().filter(|task| task.kind == StepKind::Load && task.duty == Duty::Step) {
            let has_batch =
                self.targets.get(&task.name).is_some_and(|target| target.batches.contains(&self.runs));
            match task.phase {
                Phase::Succeeded => assert!(has_batch, "a load succeeded without its batch"),
                Phase::Failed | Phase::Cancelled => assert!(!has_batch, "a committed load is denied"),
                _ => {}
            }
        }
        self.run = Some(run);
    }

    /// Starts a new run, or retries one that is in doubt, as the schedule does.
    fn start(&mut self) {
        match &self.run {
            Some(run) if run.outline.state == RunState::Running => return,
            Some(run) if run.outline.totals.is_in_doubt => return self.advance(Event::Retry),
            _ => self.runs += 1,
        }
        let id: RunId = format!("r{}", self.runs).parse().unwrap();
        // The job has no patterns of agents, and the run is not continuous.
        let job = Job::parse(JOB).unwrap();
        let participants = Participants { backlog: self.backlog.clone(), ..Participants::default() };
        let tasks = job_tasks(&job, &Roles::new(&job), &participants, false).unwrap();
        let mut run = Run::new(id.clone(), &job, tasks, self.now);
        for task in run.tasks.iter_mut().filter(|task| task.kind == StepKind::Load && task.duty == Duty::Step)
        {
            task.batch = Some(Batch { run: id.clone(), generation: String::new(), number: self.runs });
        }
        self.run = Some(run);
        self.advance(Event::Tick);
    }

    /// Delivers any one message, which may be lost or repeated.
    fn deliver(&mut self) {
        let Some(index) = (0..self.wire.len()).choose(&mut self.random) else { return };
        let message = if self.chance(0.2) { self.wire[index].clone() } else { self.wire.remove(index) };
        match message {
            _ if self.chance(0.1) => {}
            Message::Assign(lease, attempt) if self.begun.insert(lease.to_string()) => {
                drop(self.attempts.insert(lease.to_string(), *attempt))
            }
            Message::Order(Effect::Commit(lease)) => {
                drop(self.attempts.entry(lease.to_string()).and_modify(|attempt| attempt.has_permit = true))
            }
            Message::Order(Effect::Release { lease, .. }) => drop(self.attempts.remove(&lease.to_string())),
            Message::Report(event) => {
                if let Event::Announced(lease) | Event::Prepared(lease) | Event::Finished { lease, .. } =
                    &*event
                    && self.run.as_ref().is_some_and(|run| run.leased(lease).is_none())
                {
                    self.wire.push(Message::Order(Effect::Release {
                        lease: lease.clone(),
                        agent: AgentName::local(),
                    }));
                }
                self.advance(*event);
            }
            _ => {}
        }
    }

    /// Lets one attempt get a little further, and report.
    fn work(&mut self) {
        let Some(name) = self.attempts.keys().choose(&mut self.random).cloned() else { return };
        let mut attempt = self.attempts.remove(&name).unwrap();
        let lease: Lease = name.parse().unwrap();
        let code = *[Code::Unreachable, Code::BadValue].choose(&mut self.random).unwrap();
        match &attempt.outcome {
            Some(_) => {}
            None if self.chance(0.1) => attempt.outcome = Some(Err(Fault::new(code, ""))),
            None if attempt.task.kind == StepKind::Load => self.load(&mut attempt),
            None if self.chance(0.5) => {}
            None => {
                self.sealed.insert(name.clone(), attempt.from..self.source);
                attempt.outcome =
                    Some(Ok(Some(Position { value: Some(self.source.to_string()), ..Position::default() })));
            }
        }
        attempt.has_lock &= attempt.outcome.is_none();
        let event = match attempt.outcome.clone() {
            Some(outcome) => Some(Event::Finished { lease, counts: Counts::default(), outcome }),
            None if attempt.has_lock => Some(Event::Prepared(lease)),
            None => (attempt.task.kind == StepKind::Transfer).then_some(Event::Announced(lease)),
        };
        self.wire.extend(event.map(|event| Message::Report(Box::new(event))));
        self.attempts.insert(name, attempt);
    }

    /// Lets a load take the ledger's lock, or commit if it has its permit. A commit or its answer may be lost.
    fn load(&mut self, attempt: &mut Attempt) {
        let Some(rows) = self.sealed.get(&attempt.input.as_ref().unwrap().to_string()).cloned() else {
            return;
        };
        let batch = attempt.task.batch.as_ref().unwrap().number;
        let commits = !self.chance(0.1);
        let is_heard = !self.chance(0.2);
        let target = self.targets.entry(attempt.task.name.clone()).or_default();
        if attempt.has_permit {
            assert!(attempt.has_lock);
            if commits {
                target.ledger = batch;
                target.batches.insert(batch);
                target.rows.extend(rows);
            }
            attempt.outcome =
                Some(if commits && is_heard { Ok(None) } else { Err(Fault::new(Code::CommitUnknown, "")) });
        } else if !self.attempts.values().any(|other| other.has_lock && other.task.name == attempt.task.name)
        {
            match target.ledger.cmp(&batch) {
                std::cmp::Ordering::Less => attempt.has_lock = true,
                std::cmp::Ordering::Equal => attempt.outcome = Some(Ok(None)),
                std::cmp::Ordering::Greater => {
                    attempt.outcome = Some(Err(Fault::new(Code::LedgerMismatch, "")))
                }
            }
        }
    }

    /// An agent has a new session, perhaps after a crash.
    fn reconnect(&mut self, agent: &AgentName) {
        if self.chance(0.5) {
            self.attempts.retain(|_, attempt| attempt.task.agent != *agent);
        }
        let held = self.attempts.keys().map(|lease| lease.parse().unwrap()).collect();
        self.roster.online.insert(agent.clone());
        self.wire.push(Message::Report(Box::new(Event::Connected {
            agent: agent.clone(),
            held,
            is_same_process: false,
        })));
    }

    /// Lets one random thing happen: a delivery, some work, the passing of time, a user's command or a new row.
    fn step(&mut self, agents: &[AgentName]) {
        let agent = agents.choose(&mut self.random).unwrap();
        match self.random.random_range(0..100) {
            0..50 => self.deliver(),
            50..80 => self.work(),
            80..88 => {
                self.now = self.now + Duration::from_secs(self.random.random_range(0..20));
                self.advance(Event::Tick);
            }
            88..92 => self.start(),
            92..95 if self.wire.len() < 3 || !self.is_calm => self.reconnect(agent),
            _ if self.is_calm => {}
            95 => drop(self.roster.online.remove(agent)),
            96 => {
                let event =
                    [Event::Cancel, Event::Retry, Event::Restarted].choose(&mut self.random).unwrap().clone();
                self.advance(event);
            }
            _ => self.source += 1,
        }
    }
}

#[test]
fn every_row_arrives_once_whatever_is_lost_repeated_or_reordered() {
    let agents = ["ship".parse().unwrap(), AgentName::local()];
    let mut doubts = 0;
    for seed in 0..60 {
        let mut world = Simulation {
            random: StdRng::seed_from_u64(seed),
            now: Timestamp(0),
            roster: Roster { online: agents.clone().into(), ..Roster::new(Timestamp(0)) },
            is_calm: false,
            wire: Vec::new(),
            run: None,
            runs: 0,
            position: 0,
            backlog: Vec::new(),
            source: 1,
            begun: BTreeSet::new(),
            attempts: BTreeMap::new(),
            sealed: BTreeMap::new(),
            targets: BTreeMap::new(),
        };
        let is_done =
            |world: &Simulation| world.is_calm && world.position == world.source && world.backlog.is_empty();
        for step in 0.. {
            assert!(step < 20_000, "seed {seed}: the job never catches up");
            world.is_calm = step > 1000;
            world.step(&agents);
            doubts +=
                u32::from(world.run.as_ref().is_some_and(|run| run.tasks.iter().any(|task| task.in_doubt)));
            assert!(
                world.targets.values().all(|target| target
                    .rows
                    .iter()
                    .copied()
                    .eq(0..target.rows.len() as u64)),
                "seed {seed}"
            );
            if is_done(&world) {
                break;
            }
        }
        assert_eq!(
            Vec::from_iter(world.targets.values().map(|target| target.rows.len() as u64)),
            [world.source; 2],
            "seed {seed}"
        );
    }
    assert!(doubts > 0);
}
