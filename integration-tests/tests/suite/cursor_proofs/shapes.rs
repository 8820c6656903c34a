//! A change to a table's columns that gives the rows which a cursor has sent other values.

use super::{connect, loaded, mysql_reader, postgres_reader};
use crate::lab::{Lab, Mysql, Ran};

const ROWS: &str = "INSERT INTO t (id, a, b) VALUES (1, 10, 100), (2, 20, 200), (3, 30, 300)";
const SWAP: &str = "ALTER TABLE t RENAME COLUMN a TO x; ALTER TABLE t RENAME COLUMN b TO a; ALTER TABLE t RENAME COLUMN x TO b";

fn run(lab: &Lab, load_type: &str) -> Ran {
    lab.run(&format!(
        "- {{ transfer: s, from: site, table: t, cursor: id }}\n- {{ load: t, to: target, type: {load_type}, drift: add }}"
    ))
}

/// After each change, a run sends so many rows, and the target has these values in that column.
fn reshape(lab: &Lab, sql: impl Fn(&str), more: &[(&str, u64, &str, &str)]) {
    sql(ROWS);
    run(lab, "upsert").succeeded();
    let everywhere = [
        ("ALTER TABLE t ADD COLUMN c int; INSERT INTO t (id, a, b, c) VALUES (4, 40, 400, 4)", 1, "c", "4"),
        ("ALTER TABLE t ADD COLUMN d int DEFAULT 8", 4, "d", "8 8 8 8"),
        ("ALTER TABLE t RENAME COLUMN d TO e", 4, "e", "8 8 8 8"),
        (SWAP, 4, "a", "100 200 300 400"),
        ("ALTER TABLE t DROP COLUMN c", 0, "c", "4"),
        ("ALTER TABLE t ADD COLUMN c int", 4, "c", "NULL"),
        ("ALTER TABLE t DROP COLUMN c", 0, "c", "NULL"),
    ];
    for (change, count, column, values) in everywhere.iter().chain(more) {
        sql(change);
        assert_eq!(run(lab, "upsert").succeeded().step("s")["read"], *count, "{change}");
        assert_eq!(loaded(lab, "t", column), *values, "{change}");
    }
}

const ADDED_AGAIN: (&str, u64, &str, &str) =
    ("ALTER TABLE t DROP COLUMN e; ALTER TABLE t ADD COLUMN e int DEFAULT 9", 4, "e", "9 9 9 9");

#[test]
fn a_postgres_table_is_read_again_if_its_old_rows_have_changed_with_its_shape() {
    let lab = Lab::new();
    lab.source.sql(
        "CREATE TYPE state AS ENUM ('new'); CREATE TABLE t (id int PRIMARY KEY, a int, b int, s state DEFAULT 'new')",
    );
    lab.target.sql("CREATE TABLE t (id int PRIMARY KEY, a int, b int, s text)");
    connect(&lab, &postgres_reader(&lab.source));
    let more = [
        ADDED_AGAIN,
        ("ALTER TABLE t ALTER b TYPE int USING b * 2", 4, "b", "20 40 60 80"),
        ("ALTER TABLE t ALTER b TYPE numeric(9, 2)", 4, "b", "20 40 60 80"),
        ("ALTER TYPE state ADD VALUE 'draft' BEFORE 'new'", 0, "s", "new new new new"),
        ("ALTER TYPE state RENAME VALUE 'new' TO 'open'", 4, "s", "open open open open"),
    ];
    reshape(&lab, |sql| drop(lab.source.sql(sql)), &more);
}

#[test]
fn a_mysql_table_is_read_again_if_its_old_rows_have_changed_with_its_shape() {
    let lab = Lab::new();
    let source = Mysql::new();
    source.sql("CREATE TABLE t (id int PRIMARY KEY, a int, b int)");
    connect(&lab, &mysql_reader(&source));
    let added_again = "ALTER TABLE t DROP COLUMN e; ALTER TABLE t ADD COLUMN e int DEFAULT 9, FORCE";
    let more = [
        (added_again, 4, "e", "9 9 9 9"),
        ("ALTER TABLE t MODIFY b bigint", 0, "b", "10 20 30 40"),
        ("ALTER TABLE t MODIFY b smallint", 4, "b", "10 20 30 40"),
    ];
    reshape(&lab, |sql| drop(source.sql(sql)), &more);
}

#[test]
fn a_sqlite_table_is_read_again_if_its_old_rows_have_changed_with_its_shape() {
    let lab = Lab::new();
    connect(&lab, "sqlite://site.db");
    let sql = |sql: &str| lab.sqlite("site.db").execute_batch(sql).unwrap();
    sql("CREATE TABLE t (id integer PRIMARY KEY, a int, b int)");
    reshape(&lab, sql, &[ADDED_AGAIN]);
}

#[test]
fn an_insert_cannot_take_the_old_rows_again_and_may_go_on_without_them() {
    let lab = Lab::new();
    lab.source.sql(&format!("CREATE TABLE t (id int PRIMARY KEY, a int, b int); {ROWS}"));
    connect(&lab, &lab.source.url());
    run(&lab, "insert").succeeded();
    lab.source.sql("ALTER TABLE t ADD c int DEFAULT 8; INSERT INTO t VALUES (4)");
    for _ in 0..2 {
        run(&lab, "insert").failed(1, &["column `c`", "would double", "`--to '3'`"]);
    }
    lab.cli(&["reset", "job.yaml", "s", "--to", "3"]).succeeded();
    run(&lab, "insert").succeeded();
    assert_eq!([loaded(&lab, "t", "id"), loaded(&lab, "t", "c")], ["1 2 3 4", "8"]);

    lab.source.sql("ALTER TABLE t ADD d int DEFAULT 9; INSERT INTO t VALUES (5)");
    lab.run("- { transfer: s, from: site, table: t, cursor: id }\n- { load: t, to: target, type: insert, drift: ignore }")
        .succeeded();
    assert_eq!(loaded(&lab, "t", "id"), "1 2 3 4 5");
}

#[test]
fn a_conversion_that_changes_one_old_row_is_not_missed() {
    let lab = Lab::new();
    lab.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, a int);
         INSERT INTO t SELECT id, CASE WHEN id = 20 THEN 7 END FROM generate_series(1, 60) AS id",
    );
    connect(&lab, &lab.source.url());
    run(&lab, "upsert").succeeded();
    lab.source.sql("ALTER TABLE t ALTER a TYPE int USING a * 100");
    run(&lab, "upsert").succeeded();
    assert_eq!(lab.target.sql("SELECT a FROM t WHERE id = 20"), "700");
}

#[test]
fn an_insert_stops_at_a_conversion_that_spares_the_newest_rows_but_not_at_maintenance() {
    let lab = Lab::new();
    lab.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, a int);
         INSERT INTO t SELECT id, CASE WHEN id = 20 THEN 7 END FROM generate_series(1, 60) AS id",
    );
    connect(&lab, &lab.source.url());
    run(&lab, "insert").succeeded();
    lab.source.sql("ALTER TABLE t ALTER a SET STATISTICS 50");
    lab.source.sql("VACUUM FULL t");
    run(&lab, "insert").succeeded();
    lab.source.sql("ALTER TABLE t ALTER a TYPE int USING a * 100");
    lab.source.sql("ALTER TABLE t ALTER a SET STATISTICS 60");
    run(&lab, "insert").failed(1, &["column `a`", "would double"]);
}

#[test]
fn a_mode_that_pads_texts_does_not_make_old_rows_new() {
    let lab = Lab::new();
    let source = Mysql::new();
    source.sql("CREATE TABLE t (id int, a char(4)); INSERT INTO t VALUES (1, 'x'), (1, 'y')");
    connect(&lab, &source.url());
    run(&lab, "insert").succeeded();
    let padding = "on_connect: \"SET sql_mode = 'PAD_CHAR_TO_FULL_LENGTH'\"";
    lab.declare(&format!("site: {{ url: '{}', {padding} }}", source.url()));
    assert_eq!(run(&lab, "insert").succeeded().step("s")["read"], 0);
}
