//! Tests a whole coordinator that has no agents, so that its runs wait. Its clock moves only when a test moves it.

use std::path::Path;
use std::time::Duration;

use rowferry_core::{Code, Result, RunId};
use rowferry_job::{Definition, Params};
use rowferry_proto::v1;
use rowferry_worktable::WorkStore;

use crate::dispatcher::{Dispatcher, jobs, runs, tick};
use crate::run::RunState;
use crate::service::positions;
use crate::store::RunUpdate;
use crate::time::Timestamp;
use crate::{Clock, Coordinator, Settings, StateStore};

/// Midnight before 1 January 2030.
const START: Timestamp = Timestamp(1_893_456_000_000);

async fn open(folder: &Path) -> Coordinator {
    open_with_clock(folder, &Clock::stopped_at(START)).await
}

async fn open_with_clock(folder: &Path, clock: &Clock) -> Coordinator {
    let state = StateStore::File(folder.join("state.db"));
    let work = WorkStore::in_folder(&folder.join("work")).unwrap();
    let settings = Settings { keeps_schedules: true, clock: clock.clone(), ..Settings::default() };
    Coordinator::open(state, work, &settings).await.unwrap()
}

fn describe(dispatcher: &Dispatcher, name: &str) -> Result<v1::Job> {
    jobs::describe(dispatcher.view(), &dispatcher.scheduler, name)
}

/// Lets time pass, and gives the job `orders` as it is after the next tick.
async fn after(seconds: u64, clock: &Clock, coordinator: &Coordinator) -> v1::Job {
    clock.advance(Duration::from_secs(seconds));
    coordinator.dispatcher.with(tick::tick).await.unwrap();
    coordinator.dispatcher.with(|dispatcher| describe(dispatcher, "orders")).await.unwrap()
}

async fn apply(coordinator: &Coordinator, name: &str) {
    let steps = "- { transfer: t, from: s, table: t, cursor: id }\n- { load: l, to: w, type: insert }";
    coordinator.apply(Definition::new(name, &format!("name: {name}\nsteps:\n{steps}"))).await.unwrap();
}

async fn start(coordinator: &Coordinator, name: &str) -> RunId {
    coordinator.start(name.into(), Params::new()).await.unwrap().run.parse().unwrap()
}

/// Makes a failed run whose load may have committed, without storing an outcome for its job.
async fn in_doubt(coordinator: &Coordinator, name: &str) -> RunId {
    apply(coordinator, name).await;
    let id = start(coordinator, name).await;
    coordinator.cancel(id.clone()).await.unwrap();
    let doubted = coordinator.dispatcher.with(move |dispatcher| {
        let mut run = dispatcher.view().run(&id)?;
        run.outline.state = RunState::Failed;
        run.tasks[1].in_doubt = true;
        run.outline.totals = run.totals();
        let update = RunUpdate { has_new_outline: true, tasks: vec![1], ..RunUpdate::default() };
        dispatcher.store.save_run(&run, &update).map(|_| id)
    });
    doubted.await.unwrap()
}

#[tokio::test]
async fn giving_up_a_doubt_is_no_news_of_a_failure() {
    let folder = tempfile::tempdir().unwrap();
    let coordinator = open(folder.path()).await;
    let run = in_doubt(&coordinator, "orders").await;
    assert_eq!(coordinator.cancel(run).await.unwrap().state(), v1::RunState::Failed);
    assert!(
        coordinator.dispatcher.with(|dispatcher| dispatcher.store.outcomes(None)).await.unwrap().is_empty()
    );
    start(&coordinator, "orders").await;
}

#[tokio::test]
async fn jobs_that_no_longer_parse_are_listed_replaced_and_deleted() {
    let folder = tempfile::tempdir().unwrap();
    let before = open(folder.path()).await;
    apply(&before, "gone").await;
    let run = start(&before, "gone").await;
    let doubted = in_doubt(&before, "mended").await;
    drop(before);
    let state = rusqlite::Connection::open(folder.path().join("state.db")).unwrap();
    state.execute_batch("UPDATE jobs SET source = 'steps: 5'").unwrap();
    drop(state);

    let coordinator = open(folder.path()).await;
    let listed = coordinator.dispatcher.with(|dispatcher| describe(dispatcher, "mended")).await.unwrap();
    assert_eq!((&*listed.name, &*listed.project, listed.version), ("mended", "default", 1));
    assert!(listed.error.is_some());
    assert!(
        // A job that no longer parses cannot be paused.
        coordinator.dispatcher.with(|dispatcher| jobs::set_paused(dispatcher, "mended", true)).await.is_err()
    );
    apply(&coordinator, "mended").await;
    let listed = coordinator.dispatcher.with(|dispatcher| describe(dispatcher, "mended")).await.unwrap();
    assert_eq!((listed.version, listed.error, listed.paused), (2, None, false));

    let id = doubted.clone();
    let advice = format!("give the run up with `rowferry cancel {doubted}`");
    let started = coordinator.start("mended".into(), Params::new()).await;
    let retried = coordinator.dispatcher.with(move |dispatcher| runs::retry(dispatcher, &id)).await;
    for refusal in [started.unwrap_err(), retried.unwrap_err()] {
        assert!(refusal.to_string().ends_with(&advice), "{refusal}");
    }
    coordinator.cancel(doubted).await.unwrap();
    start(&coordinator, "mended").await;

    assert_eq!(coordinator.cancel(run).await.unwrap().state(), v1::RunState::Cancelled);
    positions::delete_job(&coordinator.dispatcher, v1::DeleteJobRequest { job: "gone".into(), force: false })
        .await
        .unwrap();
    assert_eq!(
        coordinator.dispatcher.with(|dispatcher| dispatcher.store.job_names()).await.unwrap(),
        ["mended"]
    );
}

#[tokio::test]
async fn a_stopping_coordinator_neither_starts_nor_retries_a_run() {
    let folder = tempfile::tempdir().unwrap();
    let coordinator = open(folder.path()).await;
    apply(&coordinator, "orders").await;
    let run = start(&coordinator, "orders").await;
    coordinator.cancel(run.clone()).await.unwrap();
    coordinator.drain().await.unwrap();
    let started = coordinator.start("orders".into(), Params::new()).await;
    let retried = coordinator.dispatcher.with(move |dispatcher| runs::retry(dispatcher, &run)).await;
    assert_eq!([started.unwrap_err().code, retried.unwrap_err().code], [Code::Unreachable; 2]);
}

#[tokio::test]
async fn a_schedule_that_its_job_has_lost_goes_at_start_up() {
    let folder = tempfile::tempdir().unwrap();
    let before = open(folder.path()).await;
    apply(&before, "orders").await;
    // This stores a schedule that is not paused and has no due time.
    before.dispatcher.with(|dispatcher| dispatcher.store.save_schedule("orders", false, None)).await.unwrap();
    drop(before);
    let coordinator = open(folder.path()).await;
    assert!(coordinator.dispatcher.with(|dispatcher| dispatcher.store.scheduled()).await.unwrap().is_empty());
}

#[tokio::test]
async fn times_that_a_schedule_has_missed_become_one_run() {
    let folder = tempfile::tempdir().unwrap();
    let clock = Clock::stopped_at(START);
    let before = open_with_clock(folder.path(), &clock).await;
    let text = "name: orders\nschedule: { cron: '0 * * * *' }\nsteps:\n- { transfer: t, from: s, table: t }";
    before.apply(Definition::new("orders", text)).await.unwrap();
    let hour = |hours| prost_types::Timestamp::from(START + Duration::from_hours(hours));
    let job = after(3599, &clock, &before).await;
    assert_eq!((job.last_run, job.next_runs[0]), (None, hour(1)));
    drop(before);

    let coordinator = open_with_clock(folder.path(), &clock).await;
    let job = after(4 * 3600 + 1, &clock, &coordinator).await;
    let run = job.last_run.unwrap();
    assert_eq!((run.started_at, job.next_runs[0]), (Some(hour(5)), hour(6)));
    coordinator.cancel(run.run.parse().unwrap()).await.unwrap();
    assert_eq!(after(3599, &clock, &coordinator).await.last_run.unwrap().run, run.run);
    assert_eq!(after(1, &clock, &coordinator).await.last_run.unwrap().started_at, Some(hour(6)));
}

#[tokio::test]
async fn a_step_waits_for_its_agent_as_long_as_it_says_and_anew_after_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let clock = Clock::stopped_at(START);
    let before = open_with_clock(folder.path(), &clock).await;
    let text = "name: orders\nsteps:\n- { transfer: t, from: s, table: t, wait: 60s }";
    before.apply(Definition::new("orders", text)).await.unwrap();
    start(&before, "orders").await;
    let state = |job: v1::Job| job.last_run.unwrap().state();
    assert_eq!(state(after(59, &clock, &before).await), v1::RunState::Running);
    drop(before);

    let coordinator = open_with_clock(folder.path(), &clock).await;
    assert_eq!(state(after(59, &clock, &coordinator).await), v1::RunState::Running);
    assert_eq!(state(after(1, &clock, &coordinator).await), v1::RunState::Failed);
}

#[tokio::test]
async fn a_clock_that_is_set_back_holds_up_neither_a_run_nor_a_schedule() {
    let folder = tempfile::tempdir().unwrap();
    let clock = Clock::stopped_at(START);
    let coordinator = open_with_clock(folder.path(), &clock).await;
    let job = "name: orders\nschedule: { every: 1h }\nsteps:\n- { transfer: t, from: s, table: t, wait: 1m }";
    coordinator.apply(Definition::new("orders", job)).await.unwrap();
    let run = start(&coordinator, "orders").await;

    clock.set_back(Duration::from_hours(12 * 24));
    coordinator.dispatcher.with(tick::note_clock_set_back).await.unwrap();
    let next_start = clock.now() + Duration::from_hours(1);
    assert_eq!(after(61, &clock, &coordinator).await.next_runs[0], next_start.into());
    let outline =
        coordinator.dispatcher.with(move |dispatcher| dispatcher.view().outline(&run)).await.unwrap();
    assert_eq!(outline.state, RunState::Failed);
}
