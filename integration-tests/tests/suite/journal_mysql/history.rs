//! Servers whose log does not continue the history that a job has followed, and servers whose log does.

use std::os::unix::fs::FileExt;

use super::{Replica, create_tables};
use crate::lab::{Mysql, OwnMysql, PASSWORD, eventually};

fn log_end(source: &Mysql) -> (String, u64) {
    let logs = source.sql("SHOW BINARY LOGS");
    let last: Vec<&str> = logs.lines().last().unwrap().split('|').collect();
    (last[0].into(), last[1].parse().unwrap())
}

fn insert_each(source: &Mysql, ids: std::ops::Range<u32>) {
    source.sql(&ids.map(|id| format!("INSERT INTO t VALUES ({id}, 0);")).collect::<String>());
}

fn reset_log(source: &Mysql) -> &'static str {
    if source.is_mariadb() { "RESET MASTER" } else { "RESET BINARY LOGS AND GTIDS" }
}

/// Retries while the server still holds an older file for a reader that has gone.
fn purge_all_but_the_last_log(source: &Mysql) {
    let (last, _) = log_end(source);
    eventually("the old logs to go", || {
        let logs = source.sql(&format!("PURGE BINARY LOGS TO '{last}'; SHOW BINARY LOGS"));
        (logs.lines().count() == 1).then_some(())
    });
}

#[test]
fn maintenance_goes_unnoticed_and_lost_history_stops_the_job() {
    let mut server = OwnMysql::new("");
    create_tables(&server, &["t"]);
    let replica = Replica::started(&server, &["t"]);

    insert_each(&server, 3..5);
    server.back_up();
    assert_eq!(replica.reloaded_after("FLUSH LOGS; UPDATE t SET n = 1; FLUSH LOGS"), "");
    purge_all_but_the_last_log(&server);
    insert_each(&server, 5..7);
    server.crash();
    assert_eq!(replica.reloaded_after("UPDATE t SET n = 2"), "");

    // The restored server gets a file of the same name, which grows past the position.
    let (file, offset) = log_end(&server);
    server.restore();
    while log_end(&server).0 < file {
        server.sql("FLUSH LOGS");
    }
    insert_each(&server, 100..140);
    assert!(log_end(&server) > (file, offset));
    replica.stops_until_reset(&["restored"]);

    server.sql("UPDATE t SET n = 3; FLUSH LOGS");
    purge_all_but_the_last_log(&server);
    replica.stops_until_reset(&["purged"]);
}

#[test]
fn a_log_with_the_same_header_and_offsets_but_other_events_stops_the_job() {
    let server = OwnMysql::new("");
    create_tables(&server, &["t"]);
    let replica = Replica::new(&server, &["t"]);
    // A file's header has the time of the session that begins it. A machine that is put back to a snapshot of its
    // memory keeps that header too.
    let rewrite_log = format!("SET timestamp = 1700000000; {}; SET timestamp = DEFAULT", reset_log(&server));
    server.sql(&rewrite_log);
    insert_each(&server, 10..13);
    replica.catches_up();
    let followed_end = log_end(&server);

    server.sql("DELETE FROM t WHERE id >= 10");
    eventually("the reader to go", || {
        server.sql("FLUSH LOGS");
        let readers = server
            .sql("SELECT count(*) FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'");
        (readers == "0").then_some(())
    });
    server.sql(&rewrite_log);
    insert_each(&server, 20..23);
    assert_eq!(log_end(&server), followed_end);
    replica.stops_until_reset(&["restored, reset or replaced"]);
}

#[test]
fn a_server_that_leaves_changes_out_of_its_log_is_refused() {
    let primary = OwnMysql::new("");
    let server = OwnMysql::new("--server-id=2 --log-slave-updates=0 --binlog-ignore-db=unlogged");
    server.sql(
        "CREATE DATABASE unlogged; CREATE TABLE unlogged.p (id int PRIMARY KEY);
         CREATE TABLE t (id int PRIMARY KEY, n int, CONSTRAINT to_p FOREIGN KEY (n) REFERENCES unlogged.p (id) ON DELETE CASCADE)",
    );
    let replica = Replica::new(&server, &["t"]);
    replica.run().failed(1, &["`unlogged`", "binlog-ignore-db"]);
    server.sql("ALTER TABLE t DROP FOREIGN KEY to_p");
    replica.catches_up();

    let name = &server.name;
    primary.sql(&format!("CREATE DATABASE {name}; CREATE TABLE {name}.t (id int PRIMARY KEY, n int)"));
    let (file, offset) = log_end(&primary);
    let port = primary.port;
    let (prefix, replicate, setting) = match server.is_mariadb() {
        true => ("MASTER", "CHANGE MASTER TO", "log_slave_updates"),
        false => ("SOURCE", "CHANGE REPLICATION SOURCE TO GET_SOURCE_PUBLIC_KEY = 1,", "log_replica_updates"),
    };
    server.sql(&format!(
        "{replicate} {prefix}_HOST = '127.0.0.1', {prefix}_PORT = {port}, {prefix}_USER = 'owner', {prefix}_PASSWORD = '{PASSWORD}',
         {prefix}_LOG_FILE = '{file}', {prefix}_LOG_POS = {offset}; START REPLICA"
    ));
    primary.sql(&format!("INSERT INTO {name}.t VALUES (1, 1)"));
    eventually("the row to be replicated", || (server.sql("SELECT id FROM t") == "1").then_some(()));
    if server.is_mariadb() {
        // This user cannot see that a stopped replica is one, but it can see that something has been replicated.
        assert_eq!(replica.reloaded_after("STOP REPLICA"), "t");
        server.sql("START REPLICA");
    }
    replica.run().failed(1, &[setting, "reset"]);
    replica.lab.cli(&["reset", "job.yaml"]).succeeded();
    replica.run().failed(1, &[setting]);
}

#[test]
fn a_position_of_the_first_release_goes_on_without_a_reload() {
    // What remains is all that the first release stores: the file's identity, and the columns.
    const STRIP: &str = r#"UPDATE positions SET record = json_set(
        json_remove(record, '$.position.journal.tables."NAME.t".facts', '$.position.journal.tables."NAME.t".signs'),
        '$.position.journal.log',
        substr(record ->> '$.position.journal.log', 1, instr(record ->> '$.position.journal.log', '/') - 1))
        WHERE record ->> '$.position.journal.tables."NAME.t".facts' IS NOT NULL"#;
    let source = Mysql::new();
    create_tables(&source, &["t"]);
    let replica = Replica::started(&source, &["t"]);
    let state = replica.lab.sqlite(".rowferry/jobs/job/state.db");
    assert_eq!(state.execute(&STRIP.replace("NAME", &source.name), []), Ok(1));
    drop(state);
    assert_eq!(replica.reloaded_after("UPDATE t SET n = 1"), "");
    assert_eq!(replica.reloaded_after("DELETE FROM t WHERE id = 1"), "");
}

/// Makes the current log look like that of MariaDB 11.4, whose events inside a transaction do not say where they end.
fn erase_positions_inside_transactions(source: &Mysql) {
    const ANNOTATION_TABLE_MAP_AND_ROWS: [u8; 5] = [160, 19, 23, 24, 25];
    let path = source.sql("SELECT @@datadir") + &log_end(source).0;
    let log = std::fs::read(&path).unwrap();
    let file = std::fs::File::options().write(true).open(&path).unwrap();
    let mut start = 4;
    // A header has the event's type at byte 4, its size at byte 9, and its end at byte 13.
    while let Some(header) = log.get(start..start + 19) {
        if ANNOTATION_TABLE_MAP_AND_ROWS.contains(&header[4]) {
            file.write_all_at(&[0; 4], start as u64 + 13).unwrap();
        }
        start += u32::from_le_bytes(header[9..13].try_into().unwrap()) as usize;
    }
}

#[test]
fn mariadbs_events_without_positions_are_followed() {
    if !Mysql::new().is_mariadb() {
        return;
    }
    let server = OwnMysql::new("--binlog-checksum=NONE");
    create_tables(&server, &["t"]);
    server.sql("CREATE TABLE large (body longtext)");
    let replica = Replica::started(&server, &["t"]);
    for changes in [
        "INSERT INTO t VALUES (3, 30); BEGIN; UPDATE t SET n = n + 1; DELETE FROM t WHERE id = 1; COMMIT",
        "BEGIN; UPDATE t SET n = n + 1; INSERT INTO large VALUES (repeat('a', 2000000)); COMMIT",
        "DELETE FROM t WHERE id = 2",
    ] {
        server.sql(changes);
        erase_positions_inside_transactions(&server);
        assert_eq!(replica.reloaded(), "");
    }
}

#[test]
fn a_snapshot_that_lacks_a_transaction_before_the_position_is_not_used() {
    if !Mysql::new().is_mariadb() {
        return;
    }
    let server =
        OwnMysql::new("--rpl-semi-sync-master-wait-point=AFTER_SYNC --rpl-semi-sync-master-timeout=600000");
    create_tables(&server, &["t", "u"]);
    let mut replica = Replica::new(&server, &["t", "u"]);
    let both = replica.job.clone();
    replica.job = both.replace("[t, u]", "[t]");
    replica.run().succeeded();

    // The insert is logged, and then waits for the answer of a replica.
    let source: &Mysql = &server;
    source.sql("SET GLOBAL rpl_semi_sync_master_enabled = ON");
    let (before, after) = std::thread::scope(|scope| {
        let end = log_end(source);
        scope.spawn(|| source.sql("INSERT INTO u VALUES (3, 30)"));
        eventually("the insert to be logged", || (log_end(source) > end).then_some(()));
        let before = replica.run();
        replica.job = both;
        let after = replica.run();
        source.sql("SET GLOBAL rpl_semi_sync_master_enabled = OFF");
        (before, after)
    });
    before.succeeded();
    after.failed(1, &["has yet to commit"]);
    replica.catches_up();
}
