//! Many tables in one step.

use serde_json::Value;

use crate::lab::{DATABASES, Kind, Lab, Ran, Targets};

const SHOP: &str = "CREATE TABLE z_customer (id int PRIMARY KEY, name varchar(9));
    CREATE TABLE m_order (id int PRIMARY KEY, customer int, FOREIGN KEY (customer) REFERENCES z_customer (id));
    CREATE TABLE a_line (id int PRIMARY KEY, sale int, FOREIGN KEY (sale) REFERENCES m_order (id) ON DELETE CASCADE)";
const ROWS: &str = "INSERT INTO z_customer VALUES (1, 'one'); INSERT INTO m_order VALUES (10, 1); INSERT INTO a_line VALUES (100, 10)";

/// Each of a step's tables with one of its figures.
fn each(ran: &Ran, step: &str, figure: &str) -> String {
    let entry = |entry: &Value| format!("{} {}", entry["table"].as_str().unwrap(), entry[figure]);
    ran.json()["steps"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|entry| entry["name"] == step)
        .map(entry)
        .collect::<Vec<_>>()
        .join(", ")
}

#[test]
fn tables_load_in_the_order_of_their_foreign_keys_and_all_or_nothing() {
    for kind in DATABASES {
        let targets = Targets::new();
        let (lab, to) = (&targets.lab, kind.connection());
        lab.source.sql(&format!("{SHOP}; {ROWS}"));
        targets.execute(kind, SHOP);
        let load = |how: &str| {
            lab.run(&format!("- {{ transfer: shop, from: source, tables: ['*'] }}\n- {{ load: all, to: {to}, type: {how} }}"))
        };
        load("insert").succeeded();
        lab.source.sql("INSERT INTO z_customer VALUES (2, 'two'); INSERT INTO m_order VALUES (20, 2)");
        assert_eq!(each(&load("upsert").succeeded(), "all", "inserted"), "a_line 0, m_order 1, z_customer 1");
        assert_eq!(each(&load("replace").succeeded(), "all", "deleted"), "a_line 1, m_order 2, z_customer 2");

        lab.source.sql("UPDATE z_customer SET name = 'new'; ALTER TABLE a_line DROP CONSTRAINT a_line_sale_fkey; UPDATE a_line SET sale = 99");
        load("replace").failed(1, &[]);
        assert_eq!(targets.rows(kind, "z_customer", "name"), ["one", "two"], "{kind:?}");
        lab.source.sql("UPDATE a_line SET sale = 10");
        load("delete").succeeded();
        assert!(targets.rows(kind, "z_customer", "id").is_empty());
    }
}

#[test]
fn patterns_take_views_and_partitioned_tables_and_each_row_once() {
    let mut lab = Lab::new();
    lab.declare(&format!("some: {{ url: '{}', allow: ['public.*', other.kept] }}", lab.source.url()));
    lab.start_coordinator();
    lab.join("store", &[]);
    lab.source.sql(
        "CREATE TABLE sale (id int) PARTITION BY RANGE (id); CREATE TABLE sale_1 PARTITION OF sale DEFAULT; INSERT INTO sale VALUES (1), (2);
        CREATE VIEW big AS SELECT * FROM sale WHERE id > 1; CREATE TABLE log (id int);
        CREATE TABLE parent (id int); CREATE TABLE heir () INHERITS (parent); INSERT INTO heir VALUES (5);
        CREATE SCHEMA other; CREATE TABLE other.kept AS SELECT 7 AS id; CREATE TABLE other.secret (id int)",
    );
    let ran = lab.run_on_fleet(
        "- { transfer: all, agent: store, from: some, tables: ['*.*', '!log'] }
- { map: doubled, set: { twice: id * 2 } }
- { load: files, agent: store, to: files, file: '{schema}/{table}.csv', type: replace }
- { map: joined, sql: select count(*) as n from doubled.sale s join doubled.big b on s.id = b.id }
- { load: n, to: target, type: replace }",
    );
    let ran = ran.succeeded();
    assert_eq!(
        each(&ran, "all", "written"),
        "other.kept 1, public.big 1, public.heir 1, public.parent 0, public.sale 2"
    );
    assert_eq!(lab.read("files/public/sale.csv"), "id,twice\n1,2\n2,4\n");
    assert_eq!(lab.target.sql("TABLE n"), "1");
    assert_eq!(
        lab.cli(&["preview", "job", "doubled", "--table", "kept", "--json"]).succeeded().json()["rows"][0]["twice"],
        "14"
    );
    assert_eq!(
        each(&lab.cli(&["plan", "job", "--json"]).succeeded(), "files", "creates_target")
            .matches("false")
            .count(),
        5
    );
    lab.run_on_fleet("- { transfer: all, from: some, tables: [other.secret] }")
        .failed(1, &["does not permit"]);
    lab.run_on_fleet("- { transfer: all, from: some, tables: [sales] }").failed(1, &["matches `sales`"]);
}

#[test]
fn all_tables_come_from_one_moment() {
    let lab = Lab::new();
    lab.source.sql(
        "CREATE TABLE gate (id int); CREATE FUNCTION wait() RETURNS bigint LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT count(*) FROM gate); END';
        CREATE VIEW a1 AS SELECT wait(); CREATE VIEW a2 AS SELECT wait(); CREATE VIEW a3 AS SELECT wait(); CREATE TABLE z AS SELECT 1 AS id",
    );
    let holding = lab.source.lock("gate");
    let copy =
        lab.command(&["copy", &lab.source.url(), &lab.target.url(), "--tables", "a?,z"]).spawn().unwrap();
    // Three at a time, and the fourth waits for its turn.
    lab.source.await_blocked(3);
    lab.source.sql("INSERT INTO z VALUES (2)");
    drop(holding);
    Lab::finish(copy).succeeded();
    assert_eq!(lab.target.sql("TABLE z"), "1");
}

#[test]
fn names_that_would_meet_in_the_target_are_refused_before_any_write() {
    let targets = Targets::new();
    let (lab, long) = (&targets.lab, "x".repeat(59));
    lab.source.sql(&format!(
        "CREATE SCHEMA a; CREATE SCHEMA b; CREATE TABLE a.t (id int); CREATE TABLE b.t (id int);
        CREATE TABLE {long}1 (id int PRIMARY KEY); CREATE TABLE {long}2 (id int PRIMARY KEY); INSERT INTO {long}1 VALUES (1); INSERT INTO {long}2 VALUES (2)"
    ));
    let load = |tables: &str, keys: &str| {
        lab.run(&format!(
            "- {{ transfer: all, from: source, tables: [{tables}] }}\n- {{ load: out, {keys} }}"
        ))
    };
    for to in ["to: target", "to: my", "to: lite", "to: files, file: '{table}.csv'"] {
        load("a.t, b.t", &format!("{to}, type: insert")).failed(1, &["`a.t` and `b.t`", "{schema}"]);
    }
    assert!(DATABASES.iter().all(|kind| !targets.has(*kind, "t")) && lab.files_in("files").is_empty());
    load("'x*'", "to: target, table: 'copy_{table}', type: upsert").failed(1, &["63 bytes"]);
    load("'x*'", "to: target, type: upsert").succeeded();
    assert_eq!(
        [1, 2].map(|n| targets.rows(Kind::Postgres, &format!("{long}{n}"), "id").concat()),
        ["1", "2"]
    );
}

#[test]
fn each_table_has_its_own_cursor_and_its_own_bad_rows() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE a (id int, v text); CREATE TABLE b (LIKE a); INSERT INTO a VALUES (100, '1'); INSERT INTO b VALUES (1, '1'), (2, 'x')");
    lab.target.sql("CREATE TABLE b (id int, v int)");
    let steps = "- { transfer: all, from: source, tables: '*', cursor: id }\n- { load: out, to: target, type: insert, on_error: { reject: 1 } }";
    let ran = lab.run(steps).succeeded();
    assert_eq!(each(&ran, "out", "rejected"), "a 0, b 1");
    let rejects = lab.rejects(&ran);
    assert_eq!(
        format!("{} {} {}", rejects[0]["table"], rejects[0]["row"], rejects[0]["record"]["v"]),
        r#""b" 2 "x""#
    );

    lab.source.sql("INSERT INTO b VALUES (3, '3'); CREATE TABLE c AS SELECT 1 AS id");
    assert_eq!(each(&lab.run(steps).succeeded(), "out", "inserted"), "a 0, b 1, c 1");
    let positions = lab.cli(&["positions", "job.yaml", "--json"]).succeeded().json();
    assert_eq!([0, 1, 2].map(|table| positions[table]["position"].clone()), ["100", "3", "1"]);
}

#[test]
fn a_table_that_refers_to_itself_can_be_replaced() {
    for kind in DATABASES {
        let targets = Targets::new();
        let table = "CREATE TABLE e (id int PRIMARY KEY, boss int, FOREIGN KEY (boss) REFERENCES e (id)); INSERT INTO e VALUES (1, NULL), (2, 1)";
        targets.lab.source.sql(&format!("{table}, (3, 2)"));
        targets.execute(kind, table);
        targets
            .lab
            .run(&format!(
                "- {{ transfer: read, from: source, table: e }}\n- {{ load: out, {}, type: replace }}",
                kind.to("e")
            ))
            .succeeded();
        assert_eq!(targets.rows(kind, "e", "id boss"), ["1|-", "2|1", "3|2"]);
    }
}
