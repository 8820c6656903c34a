//! A journal's changes in every kind of target.

use serde_json::json;

use crate::lab::{DATABASES, Kind, Lab, TARGETS, Targets};

const FOLLOW: &str = "- { transfer: read, from: source, table: t, mode: journal }";

fn into_all(kinds: &[Kind], keys: &str) -> String {
    kinds.iter().map(|kind| format!("\n- {{ load: {}, {}, {keys} }}", kind.name(), kind.to("t"))).collect()
}

impl Targets {
    /// Changes the source, follows it, and finds the same rows in every target.
    #[track_caller]
    fn follows(&self, job: &str, sql: &str, columns: &str) {
        self.lab.source.sql(sql);
        self.lab.run(job).succeeded();
        let cells: Vec<_> =
            columns.split(' ').map(|column| format!("coalesce({column}::text, '-')")).collect();
        let mut expected: Vec<String> = self
            .lab
            .source
            .sql(&format!("SELECT {} FROM t", cells.join(", ")))
            .lines()
            .map(Into::into)
            .collect();
        expected.sort();
        for kind in TARGETS {
            assert!(
                self.rows(kind, "t", columns) == expected,
                "{kind:?} after {sql}: {:.300}",
                self.rows(kind, "t", columns).join("\n")
            );
        }
    }
}

#[test]
fn apply_follows_keys_truncates_and_values_that_the_log_leaves_out() {
    let (targets, job) = (Targets::new(), FOLLOW.to_owned() + &into_all(&TARGETS, "type: apply"));
    for sql in [
        "CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL, body text); ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
         INSERT INTO t VALUES (1, 1, repeat('a', 50000)), (2, 2, NULL), (3, 3, 'short')",
        "SELECT 'idle'",
        "UPDATE t SET n = 10 WHERE id = 1; DELETE FROM t WHERE id = 2; UPDATE t SET body = NULL WHERE id = 3",
        "INSERT INTO t VALUES (4, 4, repeat('b', 50000)); UPDATE t SET n = 5 WHERE id = 4; UPDATE t SET n = 6 WHERE id = 4",
        "UPDATE t SET id = 9 WHERE id = 1; UPDATE t SET id = 1 WHERE id = 4; UPDATE t SET n = n + 1; UPDATE t SET id = 4 WHERE id = 9",
        "INSERT INTO t VALUES (5, 5, 'gone'); TRUNCATE t; INSERT INTO t VALUES (2, 2, 'kept')",
        "TRUNCATE t",
        // The changes of keys begin in one batch of 8,192 rows, and end in the next.
        "INSERT INTO t SELECT n, n, 'x' FROM generate_series(1, 8000) n; UPDATE t SET id = -id WHERE id % 8 = 0",
    ] {
        targets.follows(&job, sql, "id n body");
    }
    assert_eq!(
        targets.lab.target.definition("t"),
        "id integer not null, n integer, body text\nPRIMARY KEY (id)"
    );
}

#[test]
fn an_added_column_follows_drift() {
    let (targets, job) = (Targets::new(), |drift| {
        FOLLOW.to_owned() + &into_all(&TARGETS, &format!("type: apply, drift: {drift}"))
    });
    targets.follows(
        &job("fail"),
        "CREATE TABLE t (id int PRIMARY KEY, a text); INSERT INTO t VALUES (1, 'old')",
        "id a",
    );
    targets.lab.source.sql("INSERT INTO t VALUES (2, 'before'); ALTER TABLE t ADD d int DEFAULT 3; INSERT INTO t VALUES (3, 'after', NULL)");
    targets.lab.run(&job("fail")).failed(1, &["no column for `d`", "drift"]);
    targets.follows(&job("add"), "UPDATE t SET d = 4 WHERE id = 2", "id a d");
}

#[test]
fn a_row_that_leaves_or_enters_the_selection_does_so_at_the_target() {
    let lab = Lab::new();
    lab.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1), (2, 0), (3, 5), (4, 50)",
    );
    let job = "- { transfer: read, from: source, table: t, mode: journal, where: n < 20 }
- { map: shape, where: n <> 0, set: { tenth: 10 / n } }
- { load: t, to: target, type: apply }
- { load: trail, to: target, type: insert }";
    lab.run(job).failed(1, &["`where`", "REPLICA IDENTITY FULL"]);
    assert_eq!(
        lab.source.sql(
            "SELECT count(*) FROM pg_replication_slots WHERE database = current_database() AND NOT temporary"
        ),
        "0"
    );
    lab.source.sql("ALTER TABLE t REPLICA IDENTITY FULL");
    lab.run(job).succeeded();
    for change in ["0 WHERE id = 1", "2 WHERE id = 2", "30 WHERE id = 3", "10 WHERE id = 4", "1 WHERE id = 4"]
    {
        lab.source.sql(&format!("UPDATE t SET n = {change}"));
    }
    lab.run(job).succeeded();
    assert_eq!(lab.target.sql("SELECT * FROM t ORDER BY id"), "2|2|5\n4|1|10");
    let trail = lab.target.sql("SELECT string_agg(_op || id, ' ' ORDER BY _seq) FROM trail");
    assert_eq!(trail, "PT1 PT3 DL1 PT2 DL3 PT4 UB4 UP4");
}

#[test]
fn a_dimension_gets_a_version_for_each_commit() {
    let (targets, job) = (
        Targets::new(),
        FOLLOW.to_owned()
            + &into_all(&TARGETS, "type: scd, scd: { version: v }")
            + "\n- { load: trail, to: target, type: insert }",
    );
    let lab = &targets.lab;
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY, city text); INSERT INTO t VALUES (1, 'Oslo'), (2, 'Rome'), (3, 'Bern')");
    lab.run(&job).succeeded();
    lab.source.sql(
        "UPDATE t SET city = 'Riga' WHERE id = 1; BEGIN; UPDATE t SET city = 'brief' WHERE id = 1; UPDATE t SET city = 'Kyiv' WHERE id = 1; COMMIT;
         DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (2, 'Graz'); UPDATE t SET id = 4 WHERE id = 3; TRUNCATE t; INSERT INTO t VALUES (1, 'Kyiv')",
    );
    lab.run(&job).succeeded();
    for kind in TARGETS {
        let expected = [
            "1|1|Oslo|0",
            "1|2|Riga|0",
            "1|3|Kyiv|0",
            "1|4|Kyiv|1",
            "2|1|Rome|0",
            "2|2|Graz|0",
            "3|1|Bern|0",
            "4|1|Bern|0",
        ];
        assert_eq!(targets.rows(kind, "t", "id v city is_current"), expected, "{kind:?}");
    }
    let dated = "SELECT string_agg(city || ':' || (SELECT string_agg(DISTINCT _op, '') FROM trail WHERE _time = valid_to AND _op <> 'UB'), ' ' ORDER BY id, v) FROM t";
    assert_eq!(lab.target.sql(dated), "Oslo:UP Riga:UP Kyiv:TR Rome:DL Graz:TR Bern:UP Bern:TR");

    lab.cli(&["reset", "job.yaml"]).succeeded();
    lab.source.sql("UPDATE t SET id = 7");
    lab.run(&job).succeeded();
    assert_eq!(lab.target.sql("SELECT id FROM t WHERE is_current"), "7");
}

#[test]
fn tables_change_in_the_order_of_their_foreign_keys_and_a_new_one_gets_a_snapshot() {
    const TABLES: &str = "CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child (id int PRIMARY KEY, p int, FOREIGN KEY (p) REFERENCES parent (id));";
    let targets = Targets::new();
    let (lab, loads) = (
        &targets.lab,
        DATABASES
            .map(|kind| format!("\n- {{ load: {}, to: {}, type: apply }}", kind.name(), kind.connection())),
    );
    let job = format!("- {{ transfer: read, from: source, tables: ['*'], mode: journal }}{}", loads.concat());
    DATABASES.iter().for_each(|kind| targets.execute(*kind, TABLES));
    lab.source.sql(&format!(
        "{TABLES} INSERT INTO parent VALUES (1), (2); INSERT INTO child VALUES (1, 1), (2, 2)"
    ));
    lab.run(&job).succeeded();
    lab.source.sql(
        "INSERT INTO parent VALUES (3); UPDATE child SET p = 3 WHERE id = 1; DELETE FROM child WHERE id = 2; DELETE FROM parent WHERE id < 3;
         CREATE TABLE late (id int PRIMARY KEY); INSERT INTO late VALUES (1)",
    );
    lab.run(&job).succeeded();
    lab.source.sql("INSERT INTO late VALUES (2)");
    lab.run(&job).succeeded();
    for kind in DATABASES {
        let rows = [("parent", "id"), ("child", "id p"), ("late", "id")]
            .map(|(table, columns)| targets.rows(kind, table, columns).join(" "));
        assert_eq!(rows, ["3", "1|3", "1 2"], "{kind:?}");
    }
}

#[test]
fn bad_changes_are_kept_aside_as_they_came() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY, n int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 1)");
    lab.target.sql("CREATE TABLE t (id int PRIMARY KEY, n smallint NOT NULL CHECK (n > 0))");
    let job = format!("{FOLLOW}\n- {{ load: t, to: target, type: apply, on_error: {{ reject: 5 }} }}");
    lab.run(&job).succeeded();
    lab.source.sql("UPDATE t SET n = 2; INSERT INTO t VALUES (2, -1), (3, 99999), (4, 4), (5, NULL); DELETE FROM t WHERE id = 1");
    let ran = lab.run(&job).succeeded();
    assert_eq!(
        ["read", "rejected", "inserted", "deleted"].map(|count| ran.step("t")[count].clone()),
        [7, 3, 1, 1].map(|count| json!(count))
    );
    assert_eq!(lab.target.sql("SELECT * FROM t"), "4|4");
    let ids: Vec<_> = lab.rejects(&ran).iter().map(|reject| reject["record"]["id"].clone()).collect();
    assert_eq!(ids, ["2", "3", "5"]);
}

#[test]
fn plans_and_previews_leave_the_source_alone() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
    let job = format!(
        "{FOLLOW}\n- {{ map: shape, set: {{ twice: id * 2 }} }}\n- {{ load: t, to: target, type: apply }}"
    );
    lab.write_job(&job);
    assert!(lab.cli(&["plan", "job.yaml"]).succeeded().stdout.contains("DELETE FROM"));
    assert_eq!(
        lab.cli(&["preview", "job.yaml", "shape", "--json"]).succeeded().json()["rows"][0]["twice"],
        "2"
    );
    assert_eq!(lab.source.sql("SELECT count(*) FROM pg_publication"), "0");
    lab.run(&job).succeeded();
    lab.source.sql("DELETE FROM t");
    assert_eq!(
        lab.cli(&["preview", "job.yaml", "read", "--json"]).succeeded().json()["rows"][0]["_op"],
        "DL"
    );
    assert_eq!(lab.run(&job).succeeded().step("t")["deleted"], 1);
}

#[test]
fn a_label_that_the_target_lacks_is_named_by_its_own_row() {
    let (lab, job) = (Lab::new(), format!("{FOLLOW}\n- {{ load: t, to: target, type: apply }}"));
    for database in [&lab.source, &lab.target] {
        database.sql("CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE t (id int PRIMARY KEY, mood mood)");
    }
    lab.source.sql("INSERT INTO t VALUES (0, 'calm')");
    lab.run(&job).succeeded();
    lab.source.sql("ALTER TYPE mood ADD VALUE 'wild'");
    lab.source.sql("INSERT INTO t SELECT generate_series(1, 100); UPDATE t SET mood = 'wild' WHERE id = 0");
    lab.run(&job).failed(1, &["column `mood`, row 101"]);
}

#[test]
fn a_long_backlog_arrives_whole_even_if_the_target_has_some_of_its_new_rows() {
    const SUM: &str = "SELECT count(*), sum(hashtext(t::text)) FROM t";
    let (lab, job) = (Lab::new(), format!("{FOLLOW}\n- {{ load: t, to: target, type: apply }}"));
    lab.source.sql(
        "CREATE TABLE t (id serial PRIMARY KEY, at timestamptz, body bytea); CREATE TABLE other (n int)",
    );
    lab.run(&job).succeeded();
    for (stray, inserted) in [(-1, 6000), (6001, 5999)] {
        lab.target.sql(&format!("INSERT INTO t VALUES ({stray}); DELETE FROM t WHERE id < 0"));
        lab.source.sql(
            "DELETE FROM t WHERE id < 10; UPDATE t SET at = NULL WHERE id < 100;
             INSERT INTO t (at, body) SELECT clock_timestamp(), sha256(int4send(n)) FROM generate_series(1, 6000) n;
             INSERT INTO other SELECT generate_series(1, 80000)",
        );
        assert_eq!(lab.run(&job).succeeded().step("t")["inserted"], inserted);
        assert_eq!(lab.target.sql(SUM), lab.source.sql(SUM));
    }
    lab.target.sql("DELETE FROM t WHERE id = 200");
    lab.source.sql("UPDATE t SET at = NULL");
    let load = lab.run(&job).succeeded().step("t");
    assert_eq!([&load["inserted"], &load["updated"], &load["unchanged"]], [1, 11_900, 90]);
    assert_eq!(lab.target.sql(SUM), lab.source.sql(SUM));
    assert_eq!(lab.run(&job).succeeded().step("read")["read"], 0);
    lab.cli(&["reset", "job.yaml", "read", "--to", "yesterday"]).failed(2, &["no place in a log"]);
}
