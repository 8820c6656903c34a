//! Tells the state machine short stories of one job, and checks its orders.
//!
//! `lease(2, 1)` is the first attempt at the third step. A load asks for its *commit permit* with `Event::Prepared`,
//! and gets it as `Effect::Commit`.
//!
//! A work table holds a step's output rows, and is *sealed* once it is complete and the list of its files is stored.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rowferry_core::{AgentName, Code, Counts, Fault, Lease};
use rowferry_job::Job;

use super::*;
use crate::time::Timestamp;

const JOB: &str = "name: j
steps:
  - { transfer: a, agent: ship, from: db, table: a, retries: 1, wait: 30s }
  - { transfer: b, from: db, table: b, set_last: false, timeout: 1h }
  - { load: l, agent: ship, to: db, type: insert, retries: 0, wait: 30s }";

/// A run with the world around it.
struct Story {
    machine: Machine,
    now: Timestamp,
    roster: Roster,
}

fn ship() -> AgentName {
    "ship".parse().unwrap()
}

fn lease(task: usize, attempt: u32) -> Lease {
    Lease { run: "r".parse().unwrap(), task, attempt }
}

/// The order that ends the first attempt at a task.
fn release(task: usize, agent: &str) -> Effect {
    Effect::Release { lease: lease(task, 1), agent: agent.parse().unwrap() }
}

/// The agent `ship` has restarted, and holds these leases.
fn reconnected(held: Vec<Lease>) -> Event {
    Event::Connected { agent: ship(), held, is_same_process: false }
}

impl Story {
    fn new() -> Self {
        Self::of_job(JOB)
    }

    /// Starts a run that has no patterns of agents and no backlog, and is not continuous.
    fn of_job(text: &str) -> Self {
        let job = Job::parse(text).unwrap();
        let tasks = job_tasks(&job, &Roles::new(&job), &Participants::default(), false).unwrap();
        let now = Timestamp(0);
        let roster = Roster { online: [ship(), AgentName::local()].into(), ..Roster::new(now) };
        Self { machine: Machine::new(Run::new("r".parse().unwrap(), &job, tasks, now)), now, roster }
    }

    fn run(&self) -> &Run {
        self.machine.run()
    }

    /// Lets the agent `ship` come online or go offline.
    fn set_online(&mut self, is_online: bool) -> Vec<Effect> {
        self.roster.online.retain(|agent| *agent != ship());
        self.roster.online.extend(is_online.then(ship));
        self.event(Event::Presence(ship()))
    }

    /// Both transfers are done, and the load has its commit permit.
    fn committing() -> Self {
        let mut story = Self::new();
        story.event(Event::Tick);
        story.finish(lease(0, 1), None);
        story.finish(lease(1, 1), None);
        assert_eq!(story.event(Event::Prepared(lease(2, 1))), [Effect::Commit(lease(2, 1))]);
        story
    }

    fn event(&mut self, event: Event) -> Vec<Effect> {
        self.machine
            .advance(event, &World { now: self.now, roster: &self.roster, other_leases: &|_| 0 })
            .effects
    }

    /// Ends an attempt with a fault of this code, or with `None` as a success.
    fn finish(&mut self, lease: Lease, code: Option<Code>) -> Vec<Effect> {
        self.event(Event::Finished {
            lease,
            counts: Counts::default(),
            outcome: code.map_or(Ok(None), |code| Err(Fault::new(code, ""))),
        })
    }

    fn wait(&mut self, seconds: u64) -> Vec<Effect> {
        self.now = self.now + Duration::from_secs(seconds);
        self.event(Event::Tick)
    }

    fn phases(&self) -> Vec<Phase> {
        self.run().tasks.iter().map(|task| task.phase).collect()
    }
}

#[test]
fn steps_start_side_by_side_and_as_soon_as_their_inputs_are_ready() {
    let mut story = Story::new();
    assert_eq!(story.event(Event::Tick), [Effect::Assign(lease(0, 1)), Effect::Assign(lease(1, 1))]);
    assert_eq!(story.finish(lease(0, 1), None), [release(0, "ship"), Effect::Assign(lease(2, 1))]);
}

#[test]
fn only_transient_faults_are_retried_and_a_failure_skips_what_needs_it() {
    let mut story = Story::new();
    story.event(Event::Tick);
    story.finish(lease(0, 1), Some(Code::Unreachable));
    story.finish(lease(1, 1), Some(Code::BadValue));
    assert_eq!(story.wait(0), []);
    assert_eq!(story.wait(1), [Effect::Assign(lease(0, 2))]);
    assert_eq!(story.finish(lease(0, 1), None), [], "a stale attempt counts for nothing");
    story.finish(lease(0, 2), Some(Code::Unreachable));
    assert_eq!(story.phases(), [Phase::Failed, Phase::Failed, Phase::Skipped]);
    assert_eq!(story.run().outline.state, RunState::Failed);
}

#[test]
fn a_lease_outlives_a_broken_link_but_not_the_wait() {
    let mut story = Story::new();
    story.event(Event::Tick);
    story.set_online(false);
    story.wait(29);
    story.roster.online.insert(ship());
    assert_eq!(story.event(reconnected(vec![lease(0, 1)])), []);
    story.set_online(false);
    assert_eq!(story.wait(30), [release(0, "ship")]);
    assert_eq!(story.run().tasks[0].error.as_ref().unwrap().code, Code::AgentOffline);
    assert_eq!(story.wait(3600), [release(1, "local")]);
    assert_eq!(story.run().tasks[1].error.as_ref().unwrap().code, Code::Timeout);
}

#[test]
fn a_crash_during_a_commit_is_settled_by_another_attempt_even_without_retries() {
    let mut story = Story::committing();
    story.event(reconnected(vec![]));
    assert_eq!(story.wait(1), [Effect::Assign(lease(2, 2))]);
    assert!(story.run().tasks[2].in_doubt);
    story.finish(lease(2, 2), None);
    assert_eq!(story.run().outline.state, RunState::Succeeded);
}

#[test]
fn a_commit_that_cannot_be_settled_is_unknown_until_a_retry() {
    let mut story = Story::committing();
    story.finish(lease(2, 1), Some(Code::CommitUnknown));
    story.wait(1);
    story.finish(lease(2, 2), Some(Code::AuthFailed));
    assert_eq!((story.run().outline.state, story.run().tasks[2].phase), (RunState::Failed, Phase::Unknown));
    assert_eq!(story.event(Event::Retry), [Effect::Assign(lease(2, 3))]);
}

#[test]
fn a_cancel_denies_the_commit_permit_but_waits_for_a_commit_under_way() {
    let mut early = Story::new();
    early.event(Event::Tick);
    early.finish(lease(0, 1), None);
    early.event(Event::Cancel);
    assert_eq!(early.event(Event::Prepared(lease(2, 1))), []);
    assert_eq!(early.run().outline.state, RunState::Cancelled);

    let mut late = Story::committing();
    assert_eq!(late.event(Event::Cancel), []);
    late.finish(lease(2, 1), None);
    assert_eq!(late.run().outline.state, RunState::Succeeded);
}

/// The model: a load's batch gets into the target only under a lease that had a commit permit.
#[test]
fn under_any_events_a_run_ends_and_never_denies_a_commit_that_may_have_happened() {
    for seed in 0..500 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut story = Story::new();
        let mut leases = vec![lease(0, 9)];
        let mut with_permit = Vec::new();
        let mut committed = false;
        for _ in 0..60 {
            let some = leases.choose(&mut random).unwrap().clone();
            let is_load = some.task == 2;
            let effects = match random.random_range(0..10) {
                0 => story.event(reconnected(vec![some])),
                1 => story.event(
                    [Event::Cancel, Event::Retry, Event::Retry, Event::Restarted]
                        .choose(&mut random)
                        .unwrap()
                        .clone(),
                ),
                2 => {
                    let mut effects = story.set_online(!story.roster.online.contains(&ship()));
                    effects.extend(story.wait(random.random_range(0..40)));
                    effects
                }
                3 | 4 if is_load && !committed => story.event(Event::Prepared(some)),
                5 if with_permit.last() == Some(&some) && story.run().leased(&some).is_some() => {
                    committed = true;
                    story.wait(1)
                }
                6 | 7 if !is_load || committed => story.finish(some, None),
                8 if committed && with_permit.contains(&some) => {
                    story.finish(some, Some(Code::CommitUnknown))
                }
                8 => story
                    .finish(some, Some(*[Code::Unreachable, Code::BadValue].choose(&mut random).unwrap())),
                _ => story.wait(2),
            };
            for effect in effects {
                match effect {
                    Effect::Assign(lease) => {
                        assert!(!leases.contains(&lease), "seed {seed}: a lease was issued twice");
                        leases.push(lease);
                    }
                    Effect::Commit(lease) => with_permit.push(lease),
                    Effect::Release { .. } => {}
                }
            }
            let denies =
                matches!(story.run().tasks[2].phase, Phase::Failed | Phase::Cancelled | Phase::Skipped);
            assert!(!(committed && denies), "seed {seed}");
        }
        for _ in 0..3 {
            story.wait(25 * 3600);
        }
        assert_ne!(story.run().outline.state, RunState::Running, "seed {seed}");
    }
}

#[test]
fn a_pipelined_load_gets_no_permit_before_the_seal_and_starts_again_with_its_input() {
    let mut story = Story::of_job(&JOB.replace("load: l, agent: ship,", "load: l,"));
    story.event(Event::Tick);
    assert_eq!(story.event(Event::Announced(lease(0, 1))), [Effect::Assign(lease(2, 1))]);
    assert_eq!(story.event(Event::Prepared(lease(2, 1))), []);
    let mut sealed = Story { machine: Machine::new(story.run().clone()), ..Story::new() };
    sealed.finish(lease(0, 1), None);
    assert_eq!(sealed.event(Event::Prepared(lease(2, 1))), [Effect::Commit(lease(2, 1))]);

    let ended = story.finish(lease(0, 1), Some(Code::Unreachable));
    assert_eq!(ended, [release(0, "ship"), release(2, "local")]);
    story.wait(1);
    assert_eq!(
        story.finish(lease(0, 2), None),
        [Effect::Release { lease: lease(0, 2), agent: ship() }, Effect::Assign(lease(2, 2))]
    );
    assert_eq!(story.run().tasks[2].counted_attempts(), 1);
}

#[test]
fn an_assignment_that_was_lost_on_the_link_is_sent_again_and_costs_no_retry() {
    let mut story = Story::of_job(&JOB.replace("retries: 1", "retries: 0"));
    story.event(Event::Tick);
    let effects = story.event(Event::Connected { agent: ship(), held: vec![], is_same_process: true });
    assert_eq!(effects, [release(0, "ship"), Effect::Assign(lease(0, 2))]);
    assert_eq!(story.run().tasks[0].counted_attempts(), 1);
}

#[test]
fn an_event_that_is_rolled_back_can_be_given_again() {
    let mut story = Story::new();
    story.event(Event::Tick);
    let before = story.run().clone();
    let finished = Event::Finished { lease: lease(0, 1), counts: Counts::default(), outcome: Ok(None) };
    let world = World { now: story.now, roster: &story.roster, other_leases: &|_| 0 };
    let transition = story.machine.advance(finished.clone(), &world);
    let effects = transition.effects.clone();
    story.machine.roll_back(transition);
    assert_eq!(*story.run(), before);
    assert_eq!(story.event(finished), effects);
}
