//! Values that a database's settings or types could change on the way.

mod money;
mod mysql;
mod nested;
mod sqlite;
mod zones;

use crate::lab::{Database, Lab, Ran};

/// Copies `table` of the lab's source into its target.
fn copy(lab: &Lab, table: &str, more: &[&str]) -> Ran {
    lab.cli(&[&["copy", &lab.source.url(), &lab.target.url(), "--table", table], more].concat())
}

#[test]
fn a_byte_that_is_not_utf8_is_named_by_column_and_row_or_travels_as_binary() {
    let lab = Lab::new();
    let raw = Database { name: format!("{}_raw", lab.source.name), port: lab.source.port };
    lab.source.sql(&format!("CREATE DATABASE {} ENCODING SQL_ASCII TEMPLATE template0", raw.name));
    raw.sql(r"CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'é'), (2, E'caf\xe9')");

    let url = raw.url();
    let copy = ["copy", &url, "t.csv", "--table", "t"];
    lab.cli(&copy).failed(1, &["column `v`", "row 2", "not UTF-8", "binary"]);
    lab.cli(&[&copy[..], &["--types", "v=binary"]].concat()).succeeded();
    assert_eq!(lab.read("t.csv"), "id,v\n1,\\xc3a9\n2,\\x636166e9\n");

    lab.declare(&format!("raw: {{ url: '{url}', journal: true }}"));
    let journal = "- { transfer: log, from: raw, table: t, mode: journal, types: { v: binary } }
- { load: t, to: target, type: apply }";
    lab.run(journal).succeeded();
    raw.sql(r"INSERT INTO t VALUES (3, E'\xe9')");
    lab.run(journal).succeeded();
    assert_eq!(lab.target.sql("SELECT encode(v, 'hex') FROM t ORDER BY id"), "c3a9\n636166e9\ne9");

    // In a denied column, such a byte stops neither a snapshot nor a change.
    lab.declare(&format!("raw: {{ url: '{url}', journal: true, deny_columns: [t.v] }}"));
    let journal = "- { transfer: denied, from: raw, table: t, mode: journal }
- { load: ids, to: target, table: ids, type: apply }";
    lab.write("denied.yaml", format!("name: denied\nsteps:\n{journal}\n"));
    lab.cli(&["run", "denied.yaml"]).succeeded();
    raw.sql(r"INSERT INTO t VALUES (4, E'\xe9')");
    lab.cli(&["run", "denied.yaml"]).succeeded();
    assert_eq!(lab.target.sql("SELECT * FROM ids ORDER BY id"), "1\n2\n3\n4");
}

#[test]
fn jsonb_takes_every_digit_and_refuses_a_repeated_key() {
    let lab = Lab::new();
    lab.source.sql(
        r#"CREATE TABLE t (id int, j json);
        INSERT INTO t VALUES (1, '{"amount": 12345678901234567.89}'), (2, '[{"a":1,"\u0061":2}]')"#,
    );
    lab.target.sql("CREATE TABLE t (id int, j jsonb)");
    copy(&lab, "t", &[]).failed(1, &["column `j`", "row 2", "a key twice"]);
    lab.source.sql("DELETE FROM t WHERE id = 2");
    copy(&lab, "t", &[]).succeeded();
    assert_eq!(lab.target.sql("SELECT j FROM t"), r#"{"amount": 12345678901234567.89}"#);
}
