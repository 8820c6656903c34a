//! How an agent waits for a cursor or a journal to have something new, and what it says of their batches.

mod stand_in;

use std::time::{Duration, Instant, SystemTime};

use rowferry_proto::v1::BatchKind::{Empty, Plain, Unspecified};
use rowferry_proto::v1::Purpose;
use stand_in::{StandIn, Step};

use crate::lab::{Lab, eventually};

/// An attempt with this patience ends only upon news.
const LONG: Duration = Duration::from_mins(10);

#[tokio::test(flavor = "multi_thread")]
async fn a_watched_journal_holds_no_step_slot_and_keeps_its_connection() {
    let mut lab = Lab::new();
    let url = lab.source.url();
    lab.declare(&format!(
        "masked: {{ url: '{url}', journal: true, mask: {{ people.email: hash }}, mask_key: k }}"
    ));
    let mut hub = StandIn::start(&mut lab).await;
    let slot = |column: &str| {
        lab.source
            .sql(&format!("SELECT {column} FROM pg_replication_slots WHERE slot_name = 'rowferry_watched_a'"))
    };
    lab.source.sql(
        "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY); INSERT INTO a VALUES (1)",
    );
    let mut a = Step::new("a", "from: source, table: a, mode: journal");
    let mut b = Step::new("b", "from: source, table: b, mode: journal");
    assert!(hub.has_news(&mut a).await, "it has no position");
    assert_eq!(hub.run(&mut a).await, (Unspecified, 1));
    assert_eq!(hub.run(&mut b).await, (Unspecified, 0));

    // Another table's changes move the position, and the slot follows once that is stored.
    let before = a.0.position.clone().unwrap().value;
    lab.source.sql("INSERT INTO b VALUES (1)");
    assert!(!hub.has_news(&mut a).await);
    let stored = a.0.position.clone().unwrap().value;
    assert_ne!(stored, before);
    assert!(!hub.has_news(&mut a).await);
    eventually("the slot to move", || (Some(slot("confirmed_flush_lsn")) == stored).then_some(()));
    let reader = slot("active_pid");
    assert_ne!(reader, "NULL");
    assert_eq!(hub.run(&mut b).await, (Plain, 1));

    // Neither a watch nor a run that waits keeps a third step from the agent's only slot.
    let watch = hub.assign(&a, Purpose::Watch, LONG).await;
    let waiting = hub.assign(&b, Purpose::Run, LONG).await;
    assert_eq!(hub.run(&mut Step::new("c", "from: source, table: a")).await, (Unspecified, 1));
    assert!(hub.result(&watch).is_none() && hub.result(&waiting).is_none());
    lab.source.sql("INSERT INTO a VALUES (2); INSERT INTO b VALUES (2)");
    assert_eq!(hub.finish(&mut a, &watch).await.batch_kind(), Unspecified);
    assert_eq!(hub.finish(&mut b, &waiting).await.batch_kind(), Plain);
    assert_eq!(hub.run(&mut a).await, (Plain, 1));

    // The run finishes a large transaction that the watch has begun to read.
    lab.source.sql("INSERT INTO a SELECT generate_series(3, 30002)");
    assert!(hub.has_news(&mut a).await);
    assert!(hub.has_news(&mut a).await);
    assert_eq!(hub.run(&mut a).await, (Plain, 30000));

    // A gauge leaves a watch alone, and a run takes over from one that is released.
    let watch = hub.assign(&a, Purpose::Watch, LONG).await;
    let gauge = hub.assign(&a, Purpose::Gauge, Duration::ZERO).await;
    assert!(hub.finish(&mut a, &gauge).await.gauge.is_some());
    hub.release(&watch).await;
    assert_eq!(hub.run(&mut a).await, (Empty, 0));
    assert_eq!(slot("active_pid"), reader);

    lab.source.sql("ALTER TABLE a ADD note text");
    assert!(hub.has_news(&mut a).await);
    assert_eq!(hub.run(&mut a).await, (Unspecified, 0));
    assert!(!hub.has_news(&mut a).await);

    // Only a run mends the publication.
    let publishes_deletes = "SELECT pubdelete FROM pg_publication WHERE pubname = 'rowferry_watched_b'";
    lab.source.sql("ALTER PUBLICATION rowferry_watched_b SET (publish = 'insert')");
    assert!(hub.has_news(&mut b).await);
    assert_eq!(lab.source.sql(publishes_deletes), "f");
    assert_eq!(hub.run(&mut b).await, (Unspecified, 2));
    assert_eq!(lab.source.sql(publishes_deletes), "t");

    slot("pg_terminate_backend(active_pid)");
    eventually("the reader to end", || (slot("active_pid") == "NULL").then_some(()));
    slot("pg_drop_replication_slot(slot_name)");
    assert!(hub.failed_watch(&a).await.contains("is not there"));

    // A release closes the log. Opening one with masks is no news, but a foreign key that masks another column is.
    lab.source.sql(
        "CREATE TABLE people (email text PRIMARY KEY); INSERT INTO people VALUES ('ann');
         CREATE TABLE visits (id int PRIMARY KEY, guest text); INSERT INTO visits VALUES (1, 'ann')",
    );
    let mut visits = Step::new("visits", "from: masked, table: visits, mode: journal");
    assert_eq!(hub.run(&mut visits).await, (Unspecified, 1));
    let release = hub.assign(&visits, Purpose::Release, Duration::ZERO).await;
    hub.finish(&mut visits, &release).await;
    assert!(!hub.has_news(&mut visits).await);
    lab.source.sql("ALTER TABLE visits ADD FOREIGN KEY (guest) REFERENCES people");
    assert!(hub.has_news(&mut visits).await);
    assert_eq!(hub.run(&mut visits).await, (Unspecified, 1));
    assert!(!hub.has_news(&mut visits).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_watched_cursor_has_news_only_when_a_run_would_do_something() {
    let mut lab = Lab::new();
    lab.declare("till: { url: 'sqlite://till.db' }");
    let till = lab.sqlite("till.db");
    till.execute_batch(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, version INTEGER, total INTEGER);
         INSERT INTO t VALUES (1, 10, 0), (2, 19, 0), (3, 20, 0), (4, NULL, 0)",
    )
    .unwrap();
    let mut hub = StandIn::start(&mut lab).await;

    lab.source.sql("CREATE TABLE t (id serial PRIMARY KEY, note text)");
    let mut ids = Step::new("ids", "from: source, table: t, cursor: id");
    assert!(hub.has_news(&mut ids).await, "it has no position");
    assert_eq!(hub.run(&mut ids).await, (Unspecified, 0));
    let watch = hub.assign(&ids, Purpose::Watch, Duration::from_millis(50)).await;
    assert_eq!(hub.finish(&mut ids, &watch).await.batch_kind(), Empty, "the table is still empty");
    let watch = hub.assign(&ids, Purpose::Watch, LONG).await;
    lab.source.sql("INSERT INTO t VALUES (1, 'a'), (3, 'c')");
    assert_eq!(hub.finish(&mut ids, &watch).await.batch_kind(), Unspecified);
    assert_eq!(hub.run(&mut ids).await, (Unspecified, 2));
    for (change, batch) in [
        ("INSERT INTO t VALUES (2, 'late')", (Plain, 1)),
        ("INSERT INTO t VALUES (4, 'd')", (Plain, 1)),
        // This brings no row, but the proof of the position rests on that one.
        ("DELETE FROM t WHERE id = 3", (Empty, 0)),
        ("ALTER TABLE t ADD more text", (Unspecified, 0)),
    ] {
        lab.source.sql(change);
        assert!(hub.has_news(&mut ids).await, "{change}");
        assert_eq!(hub.run(&mut ids).await, batch, "{change}");
    }
    lab.source.sql("TRUNCATE t RESTART IDENTITY; INSERT INTO t (note) VALUES ('x'), ('y')");
    assert!(hub.failed_watch(&ids).await.contains("truncated"));

    // Every run reads the rows of the `lookback` again, and rejects the one without a version.
    let mut totals = Step::new("totals", "from: till, table: t, cursor: { column: version, lookback: 5 }");
    totals.0.reject = 10;
    assert_eq!(hub.run(&mut totals).await, (Unspecified, 3));
    assert_eq!(hub.run(&mut totals).await, (Unspecified, 2));
    assert!(!hub.has_news(&mut totals).await);
    till.execute_batch("UPDATE t SET total = 7 WHERE id = 2").unwrap();
    assert!(hub.has_news(&mut totals).await);
    hub.run(&mut Step(totals.0.clone())).await;
    assert!(hub.has_news(&mut totals).await, "the position of that run was not stored");
    hub.run(&mut totals).await;
    assert!(!hub.has_news(&mut totals).await);
    till.execute_batch("INSERT INTO t VALUES (5, NULL, 0)").unwrap();
    assert!(hub.has_news(&mut totals).await);

    let deliver = |name: &str, text: &str, age: Duration| {
        lab.write(name, text);
        let file = std::fs::File::options().append(true).open(lab.path(name)).unwrap();
        file.set_modified(SystemTime::now() - age).unwrap();
    };
    let mut files = Step::new("files", "from: files, files: '*.csv', cursor: files, min_age: 1h");
    deliver("files/1.csv", "id,note\n1,a\n", Duration::from_hours(3));
    assert_eq!(hub.run(&mut files).await, (Unspecified, 1));
    assert!(!hub.has_news(&mut files).await);
    assert_eq!(hub.run(&mut files).await, (Empty, 0));
    deliver("files/2.csv", "id,note\n2,b\n", Duration::ZERO);
    assert!(!hub.has_news(&mut files).await, "the file is too young");
    deliver("files/2.csv", "id,note\n2,b\n", Duration::from_hours(2));
    assert!(hub.has_news(&mut files).await);
    assert_eq!(hub.run(&mut files).await, (Plain, 1));
    assert!(!hub.has_news(&mut files).await);

    // A result is not repeated before the idle interval, unless the session is a new one.
    let since = Instant::now();
    let kept = hub.assign(&files, Purpose::Run, Duration::ZERO).await;
    let result = hub.await_result(&kept).await;
    let watch = hub.assign(&files, Purpose::Watch, LONG).await;
    for _ in 0..3 {
        hub.run(&mut totals).await;
    }
    let full_reports = 1 + usize::try_from(since.elapsed().as_secs() / 20).unwrap();
    assert!(hub.reports.iter().filter(|report| **report == result).count() <= 1 + full_reports);
    assert!(hub.reports.iter().filter(|report| report.lease == watch).count() <= full_reports);
    let process = hub.hello.process.clone();
    hub.break_link().await;
    assert!(!process.is_empty() && hub.hello.process == process);
    assert!(hub.hello.leases.contains(&kept) && hub.hello.leases.contains(&watch));
    assert_eq!(hub.finish(&mut files, &kept).await, result);

    // A watch leaves no line in the log, and does not hold up an agent that is told to stop.
    lab.signal("shop", "TERM");
    assert_eq!(lab.await_exit("shop"), Some(0));
    let log = lab.read("shop.log");
    assert!(!log.contains("attempt at") && !log.contains("have not ended"), "{log}");
}
