//! One suite for both databases, and for a state that has been moved from one to the other.

use std::collections::BTreeMap;
use std::process::Command;

use rowferry_core::{AgentName, Code, Position, Result};
use rowferry_identity::Fingerprint;
use rowferry_job::{Definition, Job};
use rowferry_proto::v1;

use super::agents::EnrolledAgent;
use super::jobs::StoredSchedule;
use super::*;
use crate::leadership::{Candidate, Leadership};
use crate::run::{
    BacklogBatch, BatchKind, Participants, Roles, Run, RunState, StateChange, StoredPosition, job_tasks,
};
use crate::time::Timestamp;

const JOB: &str =
    "name: j\nsteps:\n- { transfer: t, from: s, table: t, cursor: id }\n- { load: l, to: w, type: insert }";

/// A server that listens only on a socket in its folder.
struct Server(tempfile::TempDir, tokio::runtime::Runtime);

impl Server {
    fn start() -> Self {
        let server = Self(tempfile::tempdir().unwrap(), tokio::runtime::Runtime::new().unwrap());
        assert!(
            server.shell(
                r#"$ROWFERRY_PG_BIN/initdb -D data -U owner -A trust -E UTF8 --no-locale --no-sync &&
               $ROWFERRY_PG_BIN/pg_ctl -D data -l log -w -o "-h '' -k $PWD -F" start"#
            ),
            "run the tests with scripts/test, which installs PostgreSQL"
        );
        server
    }

    /// Runs a script in the server's folder. PostgreSQL refuses to run as root, so root becomes `nobody`.
    fn shell(&self, script: &str) -> bool {
        const UNPRIVILEGED: &str = r#"if [ "$(id -u)" = 0 ]; then
            chown nobody . && exec setpriv --reuid nobody sh -c "$0"; fi; exec sh -c "$0""#;
        Command::new("sh")
            .args(["-c", UNPRIVILEGED, script])
            .current_dir(&self.0)
            .output()
            .unwrap()
            .status
            .success()
    }

    /// Connects, and tries to become the leading coordinator.
    fn lead(&self) -> Option<Leadership> {
        self.1.block_on(async {
            let mut config = tokio_postgres::Config::new();
            let config = config.host_path(&self.0).user("owner").dbname("postgres");
            let (client, driver) = config.connect(tokio_postgres::NoTls).await.unwrap();
            tokio::spawn(driver);
            Candidate::new(client).try_lead().await.unwrap()
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shell("$ROWFERRY_PG_BIN/pg_ctl -D data -m immediate stop");
    }
}

fn agent(name: &str) -> AgentName {
    name.parse().unwrap()
}

/// Stores a new run of `JOB`, without a backlog and not continuous. `key` is its idempotency key.
fn added(store: &mut Store, id: &str, key: Option<&str>) -> Result<Run> {
    let job = Job::parse(JOB).unwrap();
    let mut run = Run::new(
        id.parse().unwrap(),
        &job,
        job_tasks(&job, &Roles::new(&job), &Participants::default(), false)?,
        Timestamp(1),
    );
    store.add_run(&mut run, key).map(|()| run)
}

/// Stores the run as succeeded, together with `changes`.
fn end(store: &mut Store, mut run: Run, changes: &[StateChange]) {
    run.outline.state = RunState::Succeeded;
    run.outline.ended = Some(Timestamp(2));
    store.save_run(&run, &RunUpdate { has_new_outline: true, changes, ..RunUpdate::default() }).unwrap();
}

/// Ends a run, whose end, outcome and alert are stored all or not at all.
fn check_end(store: &mut Store, mut run: Run) {
    run.outline.state = RunState::Succeeded;
    run.outline.ended = Some(Timestamp(2));
    let outcome =
        JobOutcome { job: "j".into(), state: "succeeded".into(), seconds: 1.0, succeeded: run.outline.ended };
    let health = HealthUpdate { outcome, at: Timestamp(2), alert: Some("ended".into()) };
    let update = RunUpdate { has_new_outline: true, health: Some(health), ..RunUpdate::default() };
    let stored = |store: &Store| {
        let is_told = store.exists("SELECT 1 FROM notices WHERE body = ?1", ["ended"]).unwrap();
        let has_outcome = store.outcomes(Some("j")).unwrap()[0].state == "succeeded";
        [store.active_runs().unwrap().is_empty(), has_outcome, is_told]
    };
    store.database.run("ALTER TABLE outcomes RENAME TO away").unwrap();
    assert!(store.save_run(&run, &update).is_err());
    store.database.run("ALTER TABLE away RENAME TO outcomes").unwrap();
    assert_eq!(stored(store), [false; 3]);
    store.save_run(&run, &update).unwrap();
    assert_eq!(stored(store), [true; 3]);
}

fn position(value: &str) -> StoredPosition {
    let position = Position { value: Some(value.into()), ..Position::default() };
    StoredPosition {
        loads: None,
        step: "t".into(),
        agent: agent("ship"),
        fingerprint: BTreeMap::new(),
        position,
        updated: Timestamp(3),
    }
}

/// Writes something into every table, for [`check`] to find.
fn fill(store: &mut Store) {
    let saves = ["a", "a", "ü'?1"]
        .map(|text| store.save_job("j", "p", &Definition::new("", text), Timestamp(5)).unwrap());
    assert_eq!(saves, [(1, true), (1, false), (2, true)]);
    store.save_job("Z", "p", &Definition::new("", ""), Timestamp(5)).unwrap();
    for (paused, source) in [(false, "old"), (true, "new")] {
        store.save_schedule("j", paused, Some(Timestamp(1 << 41))).unwrap();
        store
            .put_schema(&v1::Schema { project: "p".into(), name: "s".into(), source: source.into() })
            .unwrap();
        store
            .save_outcome(&JobOutcome {
                job: "j".into(),
                state: source.into(),
                seconds: 0.1,
                succeeded: None,
            })
            .unwrap();
        store.add_alert(source, Timestamp(4)).unwrap();
    }

    let first = added(store, "first", Some("key")).unwrap();
    assert!(added(store, "rival", Some("key")).is_err(), "a key starts one run");
    let batch = first.tasks[1].batch.clone().unwrap();
    let queued = BacklogBatch {
        load: "l".into(),
        agent: None,
        site: None,
        batch: batch.clone(),
        params: BTreeMap::new(),
        in_doubt: false,
        sent_as: None,
        kind: BatchKind::Any,
        appended: Vec::new(),
        parts: BTreeMap::new(),
    };
    let entries = vec![queued.key()];
    end(
        store,
        first,
        &[
            StateChange::Move(position("1")),
            StateChange::Queue(queued),
            StateChange::Doubt { stream: "l".into(), batch, entries },
        ],
    );
    let second = added(store, "second", None).unwrap();
    end(
        store,
        second,
        &[
            StateChange::Move(position("2")),
            StateChange::Loaded { stream: "l".into(), batch: 2, target: "w".into(), entries: Vec::new() },
        ],
    );
    added(store, "third", None).unwrap();

    let [invite, key, secret] = ["invite", "key", "secret"].map(Fingerprint::of);
    let labels = rowferry_core::Labels::from([("sea".into(), "north".into())]);
    let for_ship =
        super::NewInvite { invitee: super::Invitee::One(agent("ship")), labels, expires: Timestamp(10) };
    store.add_invite(&invite, &for_ship).unwrap();
    let invitee = super::Invitee::Many { pattern: "s*".parse().unwrap(), uses: 1 };
    store.add_invite(&Fingerprint::of("many"), &super::NewInvite { invitee, ..for_ship }).unwrap();
    assert!(store.enrol(&invite, None, &key, Timestamp(10)).unwrap_err().to_string().contains("expired"));
    assert_eq!(store.enrol(&invite, None, &key, Timestamp(9)), Ok(agent("ship")));
    store.note_contact(&agent("ship"), "1.0", &["shop".into()], Timestamp(11)).unwrap();
    store.note_certificate(&agent("ship"), Timestamp(12)).unwrap();
    store.note_silence(&agent("ship"), true).unwrap();
    let token = v1::CreateTokenRequest {
        name: "ci".into(),
        role: 2,
        projects: vec!["p".into()],
        ..Default::default()
    };
    store.add_token(&token, &secret, None).unwrap();
    assert_eq!(store.add_token(&token, &key, None).unwrap_err().code, Code::Refused);
    store
        .add_token(&v1::CreateTokenRequest { name: "old".into(), ..token }, &key, Some(Timestamp(1)))
        .unwrap();
    (0..450).for_each(|number| store.audit("me", "start", &number.to_string(), "ok", Timestamp(4)).unwrap());
}

fn check_jobs(store: &mut Store) {
    assert_eq!(store.job_names().unwrap(), ["Z", "j"]);
    assert_eq!(
        [None, Some(1)].map(|version| store.job("j", version).unwrap().unwrap().1.text),
        ["ü'?1", "a"]
    );
    assert_eq!(Vec::from_iter(store.versions("j").unwrap().iter().map(|job| job.version)), [2, 1]);
    assert_eq!(["j", "j\0"].map(|job| store.project(job).unwrap()), [Some("p".into()), None]);
    assert_eq!(
        ["j", "Z"].map(|job| store.schedule(job).unwrap()),
        [
            StoredSchedule { is_paused: true, due: Some(Timestamp(1 << 41)) },
            StoredSchedule { is_paused: false, due: None }
        ]
    );
    assert_eq!(store.schemas().unwrap()[0].source, "new");
    assert_eq!([(); 2].map(|()| store.delete_schema("p", "s").unwrap()), [true, false]);
    let outcome = store.outcomes(None).unwrap().remove(0);
    assert_eq!((&*outcome.state, outcome.seconds, store.outcomes(Some("Z")).unwrap().len()), ("new", 0.1, 0));
    store.remove_alert(store.oldest_alert().unwrap().unwrap().sequence).unwrap();
    store.add_alert("newest", Timestamp(4)).unwrap();
    assert_eq!(store.oldest_alert().unwrap().unwrap().body, "new");
}

fn check_runs(store: &mut Store) {
    let ids = |store: &Store, job, projects: &[String], before| {
        Vec::from_iter(
            store.runs(job, projects, before, 9).unwrap().iter().map(|(_, run)| run.id.to_string()),
        )
    };
    let third = store.with_tasks(store.active_runs().unwrap().remove(0)).unwrap();
    let first = "first".parse().unwrap();
    assert_eq!(third.tasks[1].batch.as_ref().unwrap().number, 3, "the refused run took no number");
    assert_eq!(store.run_with_key("j", "key").unwrap(), store.outline(&first).unwrap());
    assert_eq!(ids(store, None, &["p".into(), "default".into()], i64::MAX), ["third", "second", "first"]);
    assert_eq!(ids(store, Some("j"), &[], 2), ["first"]);
    assert!(ids(store, None, &["p".into()], i64::MAX).is_empty());
    assert_eq!(store.positions("j").unwrap(), [position("2")]);
    assert_eq!(["w", "other"].map(|target| store.committed("j", "l", target).unwrap()), [Some(2), None]);
    let backlog = store.backlog("j").unwrap();
    assert!(
        backlog[0].in_doubt
            && store.has_backlog_from(&first).unwrap()
            && !store.has_boundary_hashes_from(&first).unwrap()
    );

    check_end(store, third);
    added(store, "fourth", None).unwrap();
    store.forget_before(Timestamp(3)).unwrap();
    assert_eq!(ids(store, Some("j"), &[], i64::MAX), ["fourth", "first"]);
    let reset = ResetChanges {
        forget: vec![position("2")],
        set: vec![position("0")],
        drop: backlog,
        trim: Vec::new(),
        leave_to_successor: Vec::new(),
        restart: vec!["l".into()],
    };
    store.reset("j", &reset, None).unwrap();
    assert_eq!((store.count_backlog_batches("j"), store.committed("j", "l", "w")), (Ok(0), Ok(None)));
    assert_eq!(store.position("j", "t", &agent("ship")), Ok(Some(position("0"))));
    store.delete_job("j", None).unwrap();
    assert_eq!((store.job_names().unwrap(), store.positions("j").unwrap()), (vec!["Z".into()], vec![]));
}

fn check_access(store: &mut Store) {
    let [invite, key, secret] = ["invite", "key", "secret"].map(Fingerprint::of);
    assert_eq!(store.enrol(&invite, None, &key, Timestamp(99)), Ok(agent("ship")));
    assert!(
        store.enrol(&invite, None, &secret, Timestamp(9)).unwrap_err().to_string().contains("already used")
    );
    let EnrolledAgent { connections, certified_until, is_silent, .. } = store.agents().unwrap().remove(0);
    assert_eq!((connections, certified_until, is_silent), (vec!["shop".into()], Some(Timestamp(12)), true));
    assert_eq!([(); 2].map(|()| store.revoke_agent(&agent("ship")).unwrap()), [true, false]);
    assert_eq!(store.is_enrolled(&agent("ship"), &key), Ok(false));

    // A revoked agent's name is free only once it is retired.
    let many = Fingerprint::of("many");
    let join = |store: &mut Store, name| {
        store.enrol(&many, Some(&agent(name)), &key, Timestamp(9)).map(drop).map_err(|fault| fault.code)
    };
    assert_eq!(store.pending_invites(Timestamp(9)).unwrap()[0].1.name, "s*");
    assert_eq!(join(store, "ship"), Err(Code::Refused));
    store.begin_retiring(&agent("ship")).unwrap();
    assert_eq!(store.retiring_agents(), Ok(vec![agent("ship")]));
    store.finish_retiring(&agent("ship")).unwrap();
    assert_eq!(
        ["ship", "ship", "sloop"].map(|name| join(store, name)),
        [Ok(()), Ok(()), Err(Code::AuthFailed)]
    );
    assert_eq!(store.labels(&agent("ship")).unwrap()["sea"], "north");
    assert!(store.pending_invites(Timestamp(9)).unwrap().is_empty());
    assert_eq!(
        [None, Some(&secret), Some(&key)].map(|secret| store.tokens(secret, Timestamp(4)).unwrap().len()),
        [2, 1, 0]
    );
    assert_eq!([(); 2].map(|()| store.revoke_token("ci").is_ok()), [true, false]);
    store.audit("me", "apply", &"é".repeat(300), "ok", Timestamp(4)).unwrap();
    let entries = store.audit_entries(i64::MAX, 999).unwrap();
    assert_eq!((entries.len(), entries[0].1.subject.len(), &*entries[1].1.subject), (451, 400, "449"));
}

/// Checks all that [`fill`] has written, and then that a state of a newer version is refused.
fn check(location: &StateStore) {
    let mut store = Store::open(location).unwrap();
    [check_jobs, check_runs, check_access].iter().for_each(|check| check(&mut store));
    store.database.migrate("SELECT 1", 99).unwrap();
    assert_eq!(Store::open(location).err().unwrap().code, Code::Unsupported);
}

#[test]
fn sqlite_keeps_the_state() {
    let folder = tempfile::tempdir().unwrap();
    let location = StateStore::File(folder.path().join("state.db"));
    fill(&mut Store::open(&location).unwrap());
    check(&location);
}

#[test]
fn postgres_keeps_the_state_for_one_leader() {
    let server = Server::start();
    let location = StateStore::Shared(server.lead().unwrap());
    let _context = server.1.enter();
    fill(&mut Store::open(&location).unwrap());
    assert!(server.lead().is_none());
    check(&location);
}

#[test]
fn a_moved_state_is_whole_and_is_never_overwritten() {
    let server = Server::start();
    let folder = tempfile::tempdir().unwrap();
    let leadership = server.lead().unwrap();
    let _context = server.1.enter();
    let file = folder.path().join("state.db");
    let mut before = Store::open(&StateStore::File(file.clone())).unwrap();
    fill(&mut before);
    move_state(&file, leadership.clone()).unwrap();
    assert_eq!(move_state(&file, leadership.clone()).unwrap_err().code, Code::Refused);
    let location = StateStore::Shared(leadership);
    assert_eq!(Store::open(&location).unwrap().instance(), before.instance());
    check(&location);
}
