//! A source that is not the one that was read stops its cursor, and a source's ordinary life does not.

use super::{connect, loaded, mysql_reader, postgres_reader};
use crate::lab::{Database, Lab, OwnMysql, OwnPostgres, Ran};

const POSTGRES_TABLE: &str = "CREATE TABLE t (id serial PRIMARY KEY, v text)";
const MYSQL_TABLE: &str = "CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY, v text)";
const SQLITE_TABLE: &str = "CREATE TABLE t (id integer PRIMARY KEY, v text)";

/// A statement that adds `count` rows, whose values begin with `label`.
fn insert(label: &str, count: usize) -> String {
    let rows: Vec<String> = (0..count).map(|row| format!("('{label}{row}')")).collect();
    format!("INSERT INTO t (v) VALUES {}", rows.join(", "))
}

fn run_with(lab: &Lab, origin: &str) -> Ran {
    lab.run(&format!(
        "- {{ transfer: s, from: site, {origin}, cursor: id }}\n- {{ load: t, to: target, type: insert }}"
    ))
}

fn run(lab: &Lab) -> Ran {
    run_with(lab, "table: t")
}

#[track_caller]
fn assert_sends(lab: &Lab, count: u64, after: &str) {
    let ran = run(lab);
    assert_eq!(
        (ran.status, &ran.step("s")["read"]),
        (Some(0), &count.into()),
        "after {after}: {}",
        ran.stderr
    );
}

/// The step stops, and then follows its source from nothing after a reset.
#[track_caller]
fn assert_stops(lab: &Lab, cause: &str) {
    run(lab).failed(1, &[cause, "reset"]);
    lab.cli(&["reset", "job.yaml"]).succeeded();
    lab.target.sql("DROP TABLE t");
    run(lab).succeeded();
}

/// Each event is followed by a run, which sends just the rows that it has added.
fn live(lab: &Lab, sql: impl Fn(&str), events: &[(&str, u64)]) {
    sql(&insert("old", 30));
    assert_sends(lab, 30, "the start");
    let everywhere = [
        ("UPDATE t SET v = 'changed' WHERE id = 30", 0),
        ("DELETE FROM t WHERE id < 5; INSERT INTO t (v) VALUES ('a'), ('b')", 2),
        ("DELETE FROM t WHERE id = 32", 0),
        ("INSERT INTO t (id, v) VALUES (40, 'c')", 1),
        ("ALTER TABLE t ADD COLUMN w int", 0),
        ("ALTER TABLE t DROP COLUMN w", 0),
    ];
    lab.target.sql("ALTER TABLE t ADD COLUMN w int");
    for (event, count) in everywhere.iter().chain(events) {
        sql(event);
        assert_sends(lab, *count, event);
    }
}

/// A table is emptied and filled again in several ways, each time with ids from 1.
fn refill(lab: &Lab, sql: impl Fn(&str), empty: &str, cause: &str) {
    sql(&format!("{empty}; {}", insert("fewer", 3)));
    assert_stops(lab, cause);
    sql(&format!("{empty}; {}", insert("more", 40)));
    assert_stops(lab, cause);
    sql(empty);
    assert_sends(lab, 0, "emptying the table");
    sql(&insert("later", 1));
    assert_stops(lab, "the cursor has read");
}

#[test]
fn a_postgres_table_may_live_its_life_but_not_start_again() {
    let lab = Lab::new();
    lab.source.sql(POSTGRES_TABLE);
    connect(&lab, &postgres_reader(&lab.source));
    let sql = |sql: &str| drop(lab.source.sql(sql));
    let events = [
        ("UPDATE t SET v = v || '!'; VACUUM FULL t", 0),
        ("VACUUM FULL t; UPDATE t SET v = v || '?'; SELECT pg_stat_force_next_flush()", 0),
        ("CLUSTER t USING t_pkey; UPDATE t SET v = 'again' WHERE id = 40", 0),
        ("ALTER TABLE t ALTER id TYPE bigint", 0),
        ("ALTER TABLE t SET UNLOGGED; ALTER TABLE t SET LOGGED", 0),
        ("TRUNCATE t; INSERT INTO t VALUES (50, 'staged'), (51, 'too')", 2),
    ];
    live(&lab, sql, &events);
    refill(&lab, sql, "TRUNCATE t RESTART IDENTITY", "truncated");

    sql(&format!("TRUNCATE t RESTART IDENTITY; {}", insert("later", 2)));
    assert_stops(&lab, "sequence restarted");
    sql(&format!("DELETE FROM t; SELECT setval('t_id_seq', 1, false); {}", insert("anew", 5)));
    assert_stops(&lab, "filled anew");
    sql(&format!("DROP TABLE t; {POSTGRES_TABLE}; {}", insert("anew", 6)));
    assert_stops(&lab, "dropped and made again");
    let other = Database::new();
    other.sql(&format!("{POSTGRES_TABLE}; {}", insert("anew", 7)));
    connect(&lab, &other.url());
    assert_stops(&lab, "another database");
}

#[test]
fn a_view_and_a_query_prove_the_table_behind_their_cursor() {
    for origin in ["table: shown", "query: 'select id, v from shown join names using (v)'"] {
        let lab = Lab::new();
        let names = "CREATE TABLE names AS SELECT 'a' || n AS v FROM generate_series(0, 9) n";
        lab.source
            .sql(&format!("{POSTGRES_TABLE}; {}; CREATE VIEW shown AS TABLE t; {names}", insert("a", 2)));
        connect(&lab, &postgres_reader(&lab.source));
        run_with(&lab, origin).succeeded();
        lab.source.sql(&format!("DROP VIEW shown; CREATE VIEW shown AS TABLE t; DROP TABLE names; {names}"));
        assert_eq!(run_with(&lab, origin).succeeded().step("s")["read"], 0);
        lab.source.sql(&format!("TRUNCATE t RESTART IDENTITY; {}", insert("a", 3)));
        run_with(&lab, origin).failed(1, &["truncated"]);
    }
}

#[test]
fn a_postgres_server_may_restart_but_not_be_restored() {
    let lab = Lab::new();
    let mut source = OwnPostgres::new("");
    source.sql(&format!("{POSTGRES_TABLE}; {}", insert("old", 5)));
    connect(&lab, &postgres_reader(&source));
    run(&lab).succeeded();
    source.sql("UPDATE t SET v = 'changed' WHERE id = 5");
    source.restart();
    assert_sends(&lab, 0, "an update and a restart");
    source.back_up();
    source.sql(&insert("undone", 2));
    assert_sends(&lab, 2, "a backup");

    source.restore();
    source.sql(&format!("CREATE TABLE a (); CREATE TABLE b (); {}", insert("other", 40)));
    assert_stops(&lab, "restored from a backup");
    source.restore();
    run(&lab).failed(1, &["restored from a backup"]);
    source.sql(&insert("third", 50));
    assert_stops(&lab, "restored from a backup");
    source.crash();
    source.sql(&insert("new", 1));
    assert_sends(&lab, 1, "a crash");
}

#[test]
fn a_mysql_table_may_live_its_life_but_not_start_again_or_be_restored() {
    let mut server = OwnMysql::new("");
    for has_process_privilege in [true, false] {
        let lab = Lab::new();
        let source = crate::lab::Mysql::at(server.port);
        source.sql(MYSQL_TABLE);
        connect(&lab, &if has_process_privilege { source.url() } else { mysql_reader(&source) });
        let sql = |sql: &str| drop(source.sql(sql));
        let events = [
            ("UPDATE t SET v = concat(v, '!'); OPTIMIZE TABLE t", 0),
            (
                "CREATE TABLE n LIKE t; INSERT INTO n SELECT * FROM t; RENAME TABLE t TO o, n TO t; DROP TABLE o",
                0,
            ),
            ("TRUNCATE t; INSERT INTO t VALUES (50, 'staged'), (51, 'too')", 2),
        ];
        live(&lab, sql, &events);
        refill(&lab, sql, "TRUNCATE t", "the cursor has read");
        sql(&format!("DROP TABLE t; {MYSQL_TABLE}; {}", insert("anew", 6)));
        assert_stops(&lab, "made again");
        if has_process_privilege {
            continue;
        }
        server.back_up();
        sql(&format!("UPDATE t SET v = 'changed' WHERE id = 6; {}", insert("undone", 2)));
        assert_sends(&lab, 2, "a restart");
        server.restore();
        sql(&insert("other", 40));
        assert_stops(&lab, "restored from a backup");
        server.sql(&format!("{MYSQL_TABLE}; {}", insert("elsewhere", 60)));
        connect(&lab, &server.url());
        assert_stops(&lab, "another database");
    }
}

#[test]
fn a_restore_that_undoes_only_an_update_stops_a_cursor_on_a_time() {
    let lab = Lab::new();
    let mut server = OwnMysql::new("");
    server.sql(&format!(
        "CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY, v text, at timestamp(6) NOT NULL DEFAULT now(6) ON UPDATE now(6));
        CREATE TABLE other (v longtext); INSERT INTO other VALUES (''); {}",
        insert("old", 4)
    ));
    connect(&lab, &server.url());
    let run = || {
        lab.run(
            "- { transfer: s, from: site, table: t, cursor: at }\n- { load: t, to: target, type: upsert }",
        )
    };
    run().succeeded();
    server.back_up();
    server.sql("UPDATE t SET v = 'undone' WHERE id = 2; DELETE FROM t WHERE id = 3");
    run().succeeded();
    assert_eq!(loaded(&lab, "t", "v"), "old0 old2 old3 undone");

    server.restore();
    // The server's log grows beyond where it was, and it counts an update.
    server.sql("UPDATE other SET v = repeat('x', 3000000)");
    run().failed(1, &["restored from a backup", "reset"]);
    lab.cli(&["reset", "job.yaml"]).succeeded();
    run().succeeded();
    assert_eq!(loaded(&lab, "t", "v"), "old0 old1 old2 old3");
}

#[test]
fn a_sqlite_table_may_live_its_life_but_not_start_again_or_be_restored() {
    let lab = Lab::new();
    connect(&lab, "sqlite://site.db");
    let sql = |sql: &str| lab.sqlite("site.db").execute_batch(sql).unwrap();
    // SQLite keeps no trace of an update, so only a value that a row has kept tells it from another row.
    sql("CREATE TABLE t (id integer PRIMARY KEY, v text, serial text DEFAULT (hex(randomblob(8))))");
    live(
        &lab,
        sql,
        &[("VACUUM", 0), ("DELETE FROM t; INSERT INTO t (id, v) VALUES (50, 'staged'), (51, 'too')", 2)],
    );
    refill(&lab, sql, "DELETE FROM t", "filled anew");

    std::fs::copy(lab.path("site.db"), lab.path("backup.db")).unwrap();
    sql(&insert("undone", 20));
    assert_sends(&lab, 20, "a backup");
    std::fs::copy(lab.path("backup.db"), lab.path("site.db")).unwrap();
    sql(&insert("other", 40));
    assert_stops(&lab, "restored");

    // The step must stop at once, and not only when the new rows have reached the ids of the newest lost ones.
    std::fs::copy(lab.path("site.db"), lab.path("earlier.db")).unwrap();
    sql(&insert("undone", 30));
    assert_sends(&lab, 30, "another backup");
    std::fs::copy(lab.path("earlier.db"), lab.path("site.db")).unwrap();
    sql(&insert("few", 2));
    assert_stops(&lab, "the file was restored, or the newest rows deleted");
    connect(&lab, "sqlite://backup.db");
    assert_stops(&lab, "another SQLite file");
}

#[test]
fn a_row_that_takes_a_deleted_rows_id_is_not_lost() {
    let lab = Lab::new();
    connect(&lab, "sqlite://site.db");
    let sql = |sql: &str| lab.sqlite("site.db").execute_batch(sql).unwrap();
    let run = || {
        lab.run(
            "- { transfer: s, from: site, table: t, cursor: id }\n- { load: t, to: target, type: upsert }",
        )
        .succeeded()
    };
    sql(&format!("{SQLITE_TABLE}; {}", insert("a", 4)));
    run();
    sql(&format!("DELETE FROM t WHERE id > 2; {}", insert("b", 3)));
    run();
    assert_eq!(loaded(&lab, "t", "v"), "a0 a1 b0 b1 b2");

    sql(&format!("DELETE FROM t WHERE id = 5; {}", insert("c", 1)));
    run_with(&lab, "table: t").failed(1, &["a new row has taken its `id`", "`upsert`"]);
    run();
    assert_eq!(loaded(&lab, "t", "v"), "a0 a1 b0 b1 c0");
}

#[test]
fn one_table_of_several_is_reloaded_or_reset_alone() {
    let lab = Lab::new();
    lab.source.sql(&format!("{POSTGRES_TABLE}; {}; CREATE TABLE u AS TABLE t", insert("a", 3)));
    let run = |more: &str| {
        lab.run(&format!(
            "- {{ transfer: s, from: source, tables: [t, u], cursor: id{more} }}\n- {{ load: all, to: target, type: upsert, key: [id] }}"
        ))
    };
    run("").succeeded();
    lab.source.sql(&format!("TRUNCATE t RESTART IDENTITY; {}", insert("b", 4)));
    run("").failed(1, &["table `public.t`", "truncated"]);
    let step = run(", on_gap: reload").succeeded().step("s");
    assert_eq!(step["read"], 4);
    assert!(step["notes"].to_string().contains("read again from the start"), "{step}");
    assert_eq!(loaded(&lab, "t", "v"), "b0 b1 b2 b3");
    let read = || -> Vec<u64> {
        let receipt = run("").succeeded().json();
        let tables = receipt["steps"].as_array().unwrap().iter().filter(|step| step["name"] == "s");
        tables.map(|table| table["read"].as_u64().unwrap()).collect()
    };
    assert_eq!(read(), [0, 0]);

    lab.cli(&["reset", "job.yaml", "s", "--table", "u"]).succeeded();
    assert_eq!(read(), [0, 3]);
    lab.cli(&["reset", "job.yaml", "s", "--to", "3"]).succeeded();
    assert_eq!([read(), read()], [[1, 0], [0, 0]]);
}

#[test]
fn a_dropped_column_does_not_confuse_the_rows_at_the_position() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE t (day date, v text, w int); INSERT INTO t VALUES ('2025-01-01', 'a', 1), ('2025-01-01', 'b', 2)");
    let run = || {
        lab.run(
            "- { transfer: s, from: source, table: t, cursor: day }\n- { load: t, to: target, type: insert }",
        )
        .succeeded()
    };
    run();
    lab.source.sql("ALTER TABLE t DROP w; INSERT INTO t VALUES ('2025-01-01', 'c')");
    lab.target.sql("ALTER TABLE t DROP w");
    run();
    run();
    assert_eq!(loaded(&lab, "t", "v"), "a b c");
}

#[test]
fn totals_that_change_within_a_lookback_and_a_report_that_is_built_anew_go_on() {
    let lab = Lab::new();
    let totals = "SELECT at::date AS day, count(*) AS sales FROM sale GROUP BY 1";
    let sell = |from: &str| {
        format!("INSERT INTO sale SELECT generate_series(timestamp '{from}', '2025-01-20', '1 day')")
    };
    lab.source.sql(&format!(
        "CREATE TABLE sale (at timestamp); {}; CREATE VIEW live AS {totals}; CREATE TABLE report AS {totals}",
        sell("2025-01-01")
    ));
    let steps =
        "- { transfer: s, from: source, tables: [live, report], cursor: { column: day, lookback: 7d } }
- { load: all, to: target, type: upsert, key: [day] }";
    lab.run(steps).succeeded();
    for rebuild in ["TRUNCATE report; INSERT INTO report", "DROP TABLE report; CREATE TABLE report AS"] {
        lab.source.sql(&format!("{}; {rebuild} {totals}", sell("2025-01-15")));
        lab.run(steps).succeeded();
        for table in ["TABLE live", "TABLE report"] {
            assert_eq!(lab.target.dump(table), lab.source.dump(table), "{rebuild}");
        }
    }
    lab.source.sql(&format!("{}; DROP TABLE report; CREATE TABLE report AS {totals}", sell("2025-01-01")));
    lab.run(&steps.replace("live, ", "")).failed(1, &["dropped and made again"]);
}

#[test]
fn a_table_that_is_emptied_after_each_run_may_get_more_rows_of_the_same_day() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE t (day date, v text)");
    for value in ["a", "b", "c"] {
        lab.source.sql(&format!("TRUNCATE t; INSERT INTO t VALUES ('2025-01-01', '{value}')"));
        lab.run(
            "- { transfer: s, from: source, table: t, cursor: day }\n- { load: t, to: target, type: insert }",
        )
        .succeeded();
    }
    assert_eq!(loaded(&lab, "t", "v"), "a b c");
}

#[test]
fn a_position_that_was_set_by_hand_is_proven_from_its_first_run_on() {
    let lab = Lab::new();
    connect(&lab, "sqlite://site.db");
    let sql = |sql: &str| lab.sqlite("site.db").execute_batch(sql).unwrap();
    sql(&format!("{SQLITE_TABLE}; {}", insert("old", 30)));
    assert_sends(&lab, 30, "the start");
    lab.cli(&["reset", "job.yaml", "s", "--to", "30"]).succeeded();
    assert_sends(&lab, 0, "a reset");
    sql(&format!("DELETE FROM t; {}", insert("anew", 40)));
    assert_stops(&lab, "filled anew");
}
