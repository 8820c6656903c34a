//! Rows that a target's constraints refuse, under `on_error`.

use super::journal;
use crate::lab::{DATABASES, Kind, Lab, Targets};

#[test]
fn a_rejected_change_of_a_key_keeps_the_old_row() {
    let targets = Targets::new();
    let lab = &targets.lab;
    let checked = "id int, n smallint CHECK (n > 0 AND n < 9999)";
    DATABASES
        .iter()
        .for_each(|kind| targets.execute(*kind, &format!("CREATE TABLE t ({checked}, PRIMARY KEY (id))")));
    lab.target.sql(&format!(
        "CREATE TABLE dim_t ({checked}, valid_from timestamptz, valid_to timestamptz, is_current boolean)"
    ));
    lab.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT n, n FROM generate_series(1, 5) n",
    );
    let job = journal("source", &DATABASES, "type: apply, on_error: { reject: 9 }")
        + "\n- { load: dim, to: target, table: 'dim_{table}', type: scd, on_error: { reject: 9 } }";
    lab.run(&job).succeeded();
    lab.source.sql(
        "UPDATE t SET id = 11, n = -1 WHERE id = 1; UPDATE t SET id = 12, n = 99999 WHERE id = 2; UPDATE t SET id = 13 WHERE id = 3;
         UPDATE t SET id = 14, n = -1 WHERE id = 4; UPDATE t SET id = 24 WHERE id = 14;
         UPDATE t SET id = 15 WHERE id = 5; UPDATE t SET n = -1 WHERE id = 15",
    );
    lab.run(&job).succeeded();
    let expected = ["13|3", "15|5", "1|1", "2|2", "4|4"];
    DATABASES.iter().for_each(|kind| assert_eq!(targets.rows(*kind, "t", "id n"), expected, "{kind:?}"));
    assert_eq!(targets.rows(Kind::Postgres, "(SELECT * FROM dim_t WHERE is_current)", "id n"), expected);
}

const TABLES: &str = "CREATE TABLE parents (id int PRIMARY KEY); INSERT INTO parents VALUES (1);
    CREATE TABLE t (id int PRIMARY KEY, u int UNIQUE, n int NOT NULL CHECK (n > 0), parent int,
        valid_from date, valid_to date, is_current boolean, FOREIGN KEY (parent) REFERENCES parents (id))";

/// Every twentieth row breaks one of four constraints.
fn rows(count: u32) -> String {
    let line = |id: u32| match id % 80 {
        0 => format!("{id},{},1,1\n", id - 1),
        20 => format!("{id},{id},-1,1\n"),
        40 => format!("{id},{id},,1\n"),
        60 => format!("{id},{id},1,2\n"),
        _ => format!("{id},{id},1,1\n"),
    };
    format!("id,u,n,parent\n{}", (1..=count).map(line).collect::<String>())
}

#[test]
fn many_bad_rows_are_each_found_with_their_own_reason() {
    let targets = Targets::new();
    for kind in DATABASES {
        targets.execute(kind, TABLES);
        for keys in ["type: insert", "type: upsert", "type: scd"] {
            let ran = targets
                .load_csv(kind, &rows(2000), &format!("{keys}, on_error: {{ reject: 100 }}"))
                .succeeded();
            let rejects = targets.lab.rejects(&ran);
            let numbers: Vec<_> = rejects.iter().map(|reject| reject["row"].clone()).collect();
            assert_eq!(numbers, (1..=100).map(|n| n * 20).collect::<Vec<_>>(), "{kind:?} {keys}");
            for (reject, word) in rejects[1..].iter().zip(["null", "foreign key", "unique"]) {
                assert!(
                    reject["reason"].to_string().to_lowercase().contains(word),
                    "{kind:?} {keys}: {reject}"
                );
            }
            assert_eq!(ran.step(&kind.name())["inserted"], 1900);
            assert_eq!(targets.rows(kind, "t", "id").len(), 1900);
            targets.execute(kind, "DELETE FROM t");
        }
        targets
            .load_csv(kind, &rows(2000), "type: upsert, on_error: { reject: 99 }")
            .failed(1, &["more bad rows than 99"]);
        assert!(targets.rows(kind, "t", "id").is_empty());
    }
}

/// A sequence counts the rows that the table is offered, because no rollback undoes it.
#[test]
fn a_bad_row_does_not_make_the_database_write_good_ones_again_and_again() {
    let targets = Targets::new();
    let target = &targets.lab.target;
    target.sql(&format!(
        "{TABLES}; CREATE SEQUENCE statements;
         CREATE FUNCTION tally() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM nextval(''statements''); RETURN NULL; END';
         CREATE TRIGGER tally BEFORE INSERT ON t EXECUTE FUNCTION tally()"
    ));
    for keys in ["type: insert", "type: upsert"] {
        target.sql("DELETE FROM t; SELECT setval('statements', 1)");
        targets
            .load_csv(Kind::Postgres, &rows(4000), &format!("{keys}, on_error: {{ reject: 200 }}"))
            .succeeded();
        let statements: u32 = target.sql("SELECT last_value FROM statements").parse().unwrap();
        assert!(statements < 200, "{keys}: {statements}");
    }
}

#[test]
fn a_row_that_only_a_trigger_refuses_is_found_also_without_temporary_tables() {
    let lab = Lab::new();
    let user = format!("loader_{}", lab.target.name);
    lab.target.sql(&format!(
        "CREATE TABLE t (id int PRIMARY KEY);
         CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN IF NEW.id % 700 = 0 THEN RAISE ''secret''; END IF; RETURN NEW; END';
         CREATE TRIGGER refuse BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION refuse();
         CREATE USER {user} PASSWORD '{}'; GRANT INSERT ON t TO {user}; GRANT CREATE ON SCHEMA public TO {user}",
        crate::lab::PASSWORD
    ));
    lab.declare(&format!("few: {{ url: '{}', writable: true }}", lab.target.url().replace("owner", &user)));
    lab.write("files/in.csv", format!("id\n{}", (1..=1500).map(|id| format!("{id}\n")).collect::<String>()));
    for _ in 0..2 {
        let job = "- { transfer: read, from: files, files: in.csv }\n- { load: t, to: few, type: insert, on_error: { reject: 2 } }";
        let rejects = lab.rejects(&lab.run(job).succeeded());
        assert_eq!([&rejects[0]["row"], &rejects[1]["row"]], [700, 1400]);
        assert!(!rejects[0]["reason"].to_string().contains("secret"));
        assert_eq!(lab.target.sql("SELECT count(*) FROM t"), "1498");
        lab.target
            .sql(&format!("DELETE FROM t; REVOKE TEMPORARY ON DATABASE {} FROM PUBLIC", lab.target.name));
    }
}

#[test]
fn a_snapshot_rejects_no_row_for_referring_to_a_much_later_one() {
    let lab = Lab::new();
    let table = "CREATE TABLE t (id int PRIMARY KEY, up int REFERENCES t)";
    lab.target.sql(table);
    lab.source.sql(&format!(
        "{table}; INSERT INTO t SELECT n, CASE n WHEN 1 THEN 50000 END FROM generate_series(1, 50000) n"
    ));
    let ran =
        lab.run(&journal("source", &[Kind::Postgres], "type: apply, on_error: { reject: 1 }")).succeeded();
    assert_eq!(ran.step("postgres")["inserted"], 50000);
}
