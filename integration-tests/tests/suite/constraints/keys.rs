//! A keyed load never takes two rows of the source for one, nor one row for two.

use super::{assert_as_source, journal, notes};
use crate::lab::{DATABASES, Kind, Lab, TARGETS, Targets};

/// Each engine's table `t` whose key takes texts for equal that differ in case.
const LOOSE: [(Kind, &str); 3] = [
    (Kind::Postgres, "CREATE EXTENSION citext; CREATE TABLE t (k citext PRIMARY KEY, v int)"),
    (Kind::Mysql, "CREATE TABLE t (k varchar(9) COLLATE utf8mb4_general_ci PRIMARY KEY, v int)"),
    (Kind::Sqlite, "CREATE TABLE t (k text COLLATE NOCASE PRIMARY KEY, v int)"),
];

#[test]
fn keys_that_only_the_target_takes_for_equal_are_bad_rows() {
    let targets = Targets::new();
    for (kind, table) in LOOSE {
        targets.execute(kind, table);
        targets.load_csv(kind, "k,v\naB3x,1\n", "type: upsert").succeeded();
        targets.load_csv(kind, "k,v\nAb3X,2\n", "type: upsert").failed(1, &[]);
        let ran =
            targets.load_csv(kind, "k,v\nAb3X,2\nnew,3\nNEW,4\n", "type: upsert, on_error: { reject: 2 }");
        assert_eq!(ran.succeeded().step(&kind.name())["rejected"], 2);
        for keys in ["type: update", "type: delete"] {
            assert_eq!(
                targets.load_csv(kind, "k,v\nAB3X,5\n", keys).succeeded().step(&kind.name())["unmatched"],
                1
            );
        }
        assert_eq!(targets.rows(kind, "t", "k v"), ["aB3x|1", "new|3"], "{kind:?}");
    }
    let accents =
        targets.load_csv(Kind::Mysql, "k,v\nnéw,6\n\"new \",7\n", "type: upsert, on_error: { reject: 2 }");
    assert_eq!(accents.succeeded().step("mysql")["rejected"], 2);

    // Without a unique index there is room for both.
    targets.mysql.sql("ALTER TABLE t DROP PRIMARY KEY");
    targets.load_csv(Kind::Mysql, "k,v\nAb3X,2\n", "type: upsert, key: [k]").succeeded();
    assert_eq!(targets.rows(Kind::Mysql, "t", "k v"), ["Ab3X|2", "aB3x|1", "new|3"]);
}

#[test]
fn a_journal_tells_a_new_spelling_of_a_key_from_a_new_key() {
    let targets = Targets::new();
    let lab = &targets.lab;
    LOOSE.iter().for_each(|(kind, table)| targets.execute(*kind, table));
    let job = journal("source", &DATABASES, "type: apply, on_error: { reject: 2 }");
    for (sql, rows) in [
        (
            "CREATE TABLE t (k text PRIMARY KEY, v int); INSERT INTO t VALUES ('aB3x', 1), ('bob', 2)",
            ["aB3x|1", "bob|2"],
        ),
        ("INSERT INTO t VALUES ('Ab3X', 3); UPDATE t SET k = 'Bob' WHERE k = 'bob'", ["Bob|2", "aB3x|1"]),
        ("DELETE FROM t WHERE k = 'Ab3X'", ["Bob|2", "aB3x|1"]),
    ] {
        lab.source.sql(sql);
        lab.run(&job).succeeded();
        DATABASES
            .iter()
            .for_each(|kind| assert_eq!(targets.rows(*kind, "t", "k v"), rows, "{kind:?} after {sql}"));
    }
}

#[test]
fn a_source_that_ignores_case_may_spell_a_key_anew() {
    let targets = Targets::new();
    LOOSE.iter().for_each(|(kind, table)| targets.execute(*kind, table));
    targets.lab.source.sql("CREATE EXTENSION citext; CREATE TABLE s (k citext PRIMARY KEY, v int); INSERT INTO s VALUES ('Bob', 1)");
    targets.mysql.sql("CREATE TABLE s LIKE t; INSERT INTO s VALUES ('BOB', 2)");
    targets.execute(
        Kind::Sqlite,
        "CREATE TABLE s (k text COLLATE NOCASE PRIMARY KEY, v int); INSERT INTO s VALUES ('boB', 3)",
    );
    for (from, row) in [("source", "Bob|1"), ("my", "BOB|2"), ("lite", "boB|3")] {
        let loads =
            DATABASES.map(|kind| format!("\n- {{ load: {}, {}, type: upsert }}", kind.name(), kind.to("t")));
        targets
            .lab
            .run(&format!("- {{ transfer: read, from: {from}, table: s }}{}", loads.concat()))
            .succeeded();
        DATABASES.iter().for_each(|kind| assert_eq!(targets.rows(*kind, "t", "k v"), [row], "{kind:?}"));
    }
}

#[test]
fn a_key_that_has_grown_at_the_source_stops_the_load_until_the_target_has_it() {
    for (read, load) in [("mode: journal", "apply"), ("cursor: n", "upsert"), ("cursor: n", "update")] {
        let lab = Lab::new();
        let table =
            "CREATE TABLE t (id int PRIMARY KEY, tenant int NOT NULL, n int); INSERT INTO t VALUES (1, 1, 1)";
        let widen = "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (tenant, id)";
        let job = format!(
            "- {{ transfer: read, from: source, table: t, {read} }}\n- {{ load: t, to: target, type: {load} }}"
        );
        lab.source.sql(table);
        lab.target.sql(table);
        lab.run(&job).succeeded();
        lab.source.sql(&format!("{widen}; UPDATE t SET n = 2"));
        lab.run(&job).succeeded();
        lab.source.sql("INSERT INTO t VALUES (1, 2, 3)");
        lab.run(&job)
            .failed(1, &["the source's primary key is (tenant, id)", "give the target that primary key"]);
        assert_eq!(lab.target.sql("TABLE t"), "1|1|2");
        lab.target.sql(widen);
        lab.run(&job).succeeded();
        let expected = if load == "update" { "1|1|2" } else { "1|1|2\n1|2|3" };
        assert_eq!(lab.target.sql("TABLE t ORDER BY tenant"), expected);
    }
}

#[test]
fn a_key_that_two_rows_share_for_a_moment_is_followed_and_one_that_they_keep_is_refused() {
    let targets = Targets::new();
    let lab = &targets.lab;
    let loads = TARGETS
        .map(|kind| format!("\n- {{ load: {}, {}, type: apply, key: [pos] }}", kind.name(), kind.to("t")));
    let job = format!(
        "- {{ transfer: read, from: source, table: t, mode: journal }}{}\n- {{ load: dim, to: target, type: scd, key: [pos] }}",
        loads.concat()
    );
    for sql in [
        "CREATE TABLE t (pos int UNIQUE DEFERRABLE INITIALLY DEFERRED, v text); ALTER TABLE t REPLICA IDENTITY FULL;
         INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')",
        "UPDATE t SET pos = pos + 1",
        "UPDATE t SET pos = 6 - pos; UPDATE t SET pos = pos + 1, v = v || '!'",
        "BEGIN; UPDATE t SET pos = 4 WHERE pos = 3; UPDATE t SET pos = 9 WHERE v = 'c!'; COMMIT",
    ] {
        lab.source.sql(sql);
        lab.run(&job).succeeded();
        assert_as_source(&targets, &TARGETS, &[("t", "pos v")], sql);
        assert_eq!(lab.target.sql("SELECT pos, v FROM dim WHERE is_current ORDER BY 1"), lab.source.sql("TABLE t ORDER BY 1"));
    }
    lab.source.sql("ALTER TABLE t DROP CONSTRAINT t_pos_key; INSERT INTO t VALUES (9, 'twin')");
    lab.run(&job).failed(1, &["have the same key (pos)", "unique at the source"]);
    assert_eq!(lab.target.sql("SELECT v FROM t WHERE pos = 9"), "c!");
}

#[test]
fn sqlite_matches_a_key_that_it_stores_in_another_spelling() {
    let targets = Targets::new();
    for (declared, stored, input) in [
        ("DATETIME", "'2024-01-01 10:00:00.000'", "2024-01-01T10:00:00"),
        ("TEXT", "'2024-01-01T10:00'", "2024-01-01 10:00:00"),
        ("TIMESTAMPTZ", "'2024-01-01T23:00:00.1234560-03'", "2024-01-02T02:00:00.123456Z"),
        ("DATETIME", "1704103200", "2024-01-01T10:00:00"),
        ("DATE", "'2024-01-01 00:00:00'", "2024-01-01"),
        ("DECIMAL_TEXT", "'1.50'", "1.5"),
    ] {
        targets.execute(
            Kind::Sqlite,
            &format!("DROP TABLE IF EXISTS t; CREATE TABLE t (n int, k {declared}, v text, PRIMARY KEY (n, k)); INSERT INTO t VALUES (1, {stored}, 'old')"),
        );
        targets
            .load_csv(Kind::Sqlite, &format!("n,k,v\n1,{input},new\n2,{input},other\n"), "type: upsert")
            .succeeded();
        assert_eq!(targets.rows(Kind::Sqlite, "t", "n v"), ["1|new", "2|other"], "{stored}");
    }
    targets.execute(Kind::Sqlite, "DROP TABLE t; CREATE TABLE t (k DATETIME PRIMARY KEY); INSERT INTO t VALUES ('2024-01-01T10:00:00.000001')");
    targets.load_csv(Kind::Sqlite, "k\n2024-01-01 10:00:00.000002\n", "type: upsert").succeeded();
    assert_eq!(targets.rows(Kind::Sqlite, "t", "k").len(), 2);

    targets.execute(
        Kind::Sqlite,
        "DROP TABLE t; CREATE TABLE t (k TEXT PRIMARY KEY); INSERT INTO t VALUES ('1.1')",
    );
    targets.load_csv(Kind::Sqlite, "k\n1.10\n", "type: upsert").succeeded();
    assert_eq!(targets.rows(Kind::Sqlite, "t", "k"), ["1.1", "1.10"]);
}

#[test]
fn a_value_for_a_generated_column_is_refused_or_noted() {
    let targets = Targets::new();
    for kind in DATABASES {
        targets.execute(kind, "CREATE TABLE t (id int, twice int GENERATED ALWAYS AS (id * 2) STORED)");
        targets
            .load_csv(kind, "id\n1\n", "type: insert, columns: { twice: id + 998 }")
            .failed(1, &["generates column `twice`"]);
        let ran = targets.load_csv(kind, "id,twice\n1,999\n", "type: insert").succeeded();
        assert!(notes(&ran, &kind.name()).contains("generates column `twice`"), "{kind:?}");
        assert_eq!(targets.rows(kind, "t", "id twice"), ["1|2"]);
    }
}
