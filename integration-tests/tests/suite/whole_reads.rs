//! A read gives all the rows and columns of one committed state, or fails.

use crate::cursor_proofs::sessions::Session;
use crate::cursor_proofs::{connect, loaded, mysql_user, postgres_reader};
use crate::lab::{Lab, Mysql, Ran, eventually};

fn copy(lab: &Lab, keys: &str) -> Ran {
    lab.run(&steps(keys))
}

fn steps(keys: &str) -> String {
    format!("- {{ transfer: s, from: site, {keys} }}\n- {{ load: t, to: target, type: replace }}")
}

fn start_copy(lab: &Lab, keys: &str) -> std::process::Child {
    lab.write_job(&steps(keys));
    lab.command(&["run", "job.yaml", "--json"]).spawn().unwrap()
}

#[test]
fn a_row_security_policy_is_refused_unless_the_connection_means_it() {
    let lab = Lab::new();
    lab.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2), (3);
        CREATE VIEW shown WITH (security_invoker) AS TABLE t;
        CREATE FUNCTION ids() RETURNS SETOF int LANGUAGE plpgsql AS 'BEGIN RETURN QUERY TABLE t; END'",
    );
    let url = postgres_reader(&lab.source);
    connect(&lab, &url);
    copy(&lab, "table: t").succeeded();
    lab.source.sql("ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON t USING (id = 1)");
    let words = ["row-level security", "`row_security: true`"];
    lab.cli(&["verify", "job.yaml"]).failed(1, &words);
    for origin in ["table: t", "table: shown", "tables: ['*']", "query: table t", "query: select ids() as id"]
    {
        copy(&lab, origin).failed(1, &words);
    }
    lab.run("- { transfer: s, from: site, table: t, cursor: id }\n- { load: u, to: target, type: insert }")
        .failed(1, &words);
    assert_eq!(loaded(&lab, "t", "id"), "1 2 3");

    lab.declare(&format!("site: {{ url: '{url}', row_security: true }}"));
    copy(&lab, "table: t").succeeded();
    assert_eq!(loaded(&lab, "t", "id"), "1");
}

#[test]
fn a_view_or_query_never_sees_a_table_between_its_truncate_and_its_refill() {
    let lab = Lab::new();
    lab.source.sql(
        "CREATE TABLE c (id int); CREATE VIEW shown AS TABLE c; CREATE TABLE t AS SELECT 1 AS id;
        CREATE FUNCTION ids() RETURNS SETOF int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN QUERY TABLE c; END'",
    );
    connect(&lab, &postgres_reader(&lab.source));
    let mut writer = Session::postgres(&lab.source);
    let truncate = "TRUNCATE c; INSERT INTO c VALUES ($id)";
    let cases = [
        ("table: shown", "t", truncate),
        ("tables: [shown, t]", "shown", truncate),
        ("query: table c", "t", truncate),
        ("query: table shown", "t", "ALTER TABLE c ADD w float DEFAULT random(); UPDATE c SET id = $id"),
        (
            "query: select id from c",
            "t",
            "CREATE TABLE d AS SELECT $id AS id; ALTER TABLE c RENAME TO old; ALTER TABLE d RENAME TO c",
        ),
        ("query: select ids() as id", "t", truncate),
    ];
    for (id, (origin, target, rewrite)) in cases.into_iter().enumerate() {
        writer.sql(&format!("BEGIN; {}", rewrite.replace("$id", &id.to_string())));
        let run = start_copy(&lab, origin);
        lab.source.await_blocked(1);
        writer.sql("COMMIT");
        Lab::finish(run).succeeded();
        assert_eq!(loaded(&lab, target, "id"), id.to_string(), "{origin}");
    }
}

#[test]
fn a_not_null_that_has_not_been_validated_promises_nothing() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE t (id int, v text); INSERT INTO t VALUES (1, NULL)");
    let has_it = lab.source.sql("SELECT current_setting('server_version_num')::int >= 180000") == "t";
    let constraint = if has_it { "NOT NULL v" } else { "CHECK (v IS NOT NULL)" };
    lab.source.sql(&format!("ALTER TABLE t ADD CONSTRAINT filled {constraint} NOT VALID"));
    connect(&lab, &lab.source.url());
    copy(&lab, "table: t").succeeded();
    assert_eq!(lab.target.sql("TABLE t"), "1|NULL");
}

fn await_mysql_lock(source: &Mysql) {
    const WAITING: &str = "SELECT count(*) FROM information_schema.processlist WHERE db = database() AND state LIKE 'Waiting for table%'";
    eventually("a session to wait for a lock", || (source.sql(WAITING) != "0").then_some(()));
}

#[test]
fn a_mysql_view_never_sees_a_table_before_its_refill() {
    let lab = Lab::new();
    let source = Mysql::new();
    source.sql("CREATE TABLE c (id int); INSERT INTO c VALUES (1); CREATE VIEW shown AS SELECT id FROM c");
    connect(&lab, &source.url());
    let mut writer = Session::mysql(&source);
    for (id, origin) in [(2, "table: shown"), (3, "query: select id from c")] {
        writer.sql("LOCK TABLES c WRITE");
        let run = start_copy(&lab, origin);
        await_mysql_lock(&source);
        writer.sql(&format!("TRUNCATE c; INSERT INTO c VALUES ({id}); UNLOCK TABLES"));
        assert_eq!(Lab::finish(run).succeeded().step("s")["attempts"], 1);
        assert_eq!(loaded(&lab, "t", "id"), id.to_string());
    }
}

#[test]
fn tables_without_transactions_are_of_one_moment_or_are_refused() {
    let lab = Lab::new();
    let source = Mysql::new();
    let engine = if source.sql("SELECT version()").contains("MariaDB") { "Aria" } else { "MEMORY" };
    source.sql(&format!(
        "CREATE TABLE a (n int) ENGINE MyISAM; CREATE TABLE c (n int) ENGINE {engine}; INSERT INTO a VALUES (1); INSERT INTO c VALUES (1);
        CREATE VIEW b AS SELECT get_lock(database(), 100) AS n FROM a"
    ));
    connect(&lab, &source.url());
    // The view keeps the run between the two tables, while a writer changes first one and then the other.
    let mut gate = Session::mysql(&source);
    gate.sql("DO get_lock(database(), 100)");
    let run = start_copy(&lab, "tables: [a, b, c]");
    let is_at_gate =
        "SELECT count(*) FROM information_schema.processlist WHERE db = database() AND state = 'User lock'";
    eventually("the run to reach the view", || (source.sql(is_at_gate) == "1").then_some(()));
    let mut writer = Session::mysql(&source);
    writer.send("UPDATE c SET n = 2; UPDATE a SET n = 2");
    await_mysql_lock(&source);
    gate.sql("DO release_lock(database())");
    Lab::finish(run).succeeded();
    writer.wait();
    assert_eq!([loaded(&lab, "a", "n"), loaded(&lab, "c", "n")], ["1", "1"]);

    connect(&lab, &mysql_user(&source, &format!("SELECT ON {}.*", source.name)));
    copy(&lab, "tables: [a, c]").failed(1, &["without transactions", "grant LOCK TABLES"]);
    copy(&lab, "table: a").succeeded();
}

#[test]
fn a_column_that_a_grant_hides_is_refused_unless_the_job_names_the_others() {
    let lab = Lab::new();
    let source = Mysql::new();
    source.sql("CREATE TABLE t (id int PRIMARY KEY, a int, b int); INSERT INTO t VALUES (1, 2, 3)");
    connect(&lab, &mysql_user(&source, "SELECT (id, a) ON t"));
    for origin in ["table: t", "tables: ['*']"] {
        copy(&lab, origin).failed(1, &["may not read all the columns", "`columns`"]);
    }
    copy(&lab, "table: t, columns: [id, a]").succeeded();
    assert_eq!(lab.target.sql("TABLE t"), "1|2");
}

#[test]
fn a_warning_of_a_changed_value_fails_the_read() {
    let lab = Lab::new();
    let source = Mysql::new();
    source.sql("CREATE TABLE t (v text); INSERT INTO t VALUES ('secret'), ('12 secrets')");
    lab.declare(&format!(
        "site: {{ url: '{}', allow_sql: true, on_connect: SET group_concat_max_len = 8 }}",
        source.url()
    ));
    copy(&lab, "query: select group_concat(v) as v from t").failed(1, &["`group_concat_max_len`"]);
    let ran = copy(&lab, "query: select cast(v as signed) as v from t").failed(1, &["warning 1292"]);
    assert!(!ran.stderr.contains("secret"), "{}", ran.stderr);
    copy(&lab, "query: select binary v as v from t").succeeded();
    lab.target.sql("DROP TABLE t");
    copy(&lab, "query: select 12 div (length(v) - 6) as n from t").succeeded();
    assert_eq!(lab.target.sql("SELECT n FROM t ORDER BY n"), "3\nNULL");
}

#[test]
fn mysql_leaves_out_no_row_that_the_where_keeps() {
    let lab = Lab::new();
    let source = Mysql::new();
    source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, y year, b bit(8), e enum('2', '1'), at datetime(6), ts timestamp NULL, n decimal(9, 2),
            KEY (y), KEY (b), KEY (e), KEY (at), KEY (ts), KEY (n));
        INSERT INTO t VALUES (1, 1999, 49, '1', '2025-01-01 05:00:00', '2025-01-01 05:00:00', 1.5)",
    );
    connect(&lab, &source.url());
    let conditions = [
        "y >= 1",
        "y between 70 and 2000",
        "y > 99.5",
        "b in (49, 300)",
        "b > -1",
        "e = '1'",
        "at < '2025-01-01 05:00:00.000001'",
        "at >= date '2025-01-01'",
        "ts > '1960-01-01'",
        "ts < '2200-01-01'",
        "n > 1.499",
    ];
    let mut steps = String::new();
    for (place, condition) in conditions.iter().enumerate() {
        let origin = if place == 1 { "query: select * from t" } else { "table: t" };
        steps += &format!(
            "- {{ transfer: s{place}, from: site, {origin}, columns: [id], where: \"{condition}\" }}\n"
        );
        steps += &format!("- {{ load: t{place}, to: target, type: replace }}\n");
    }
    let ran = lab.run(&steps).succeeded();
    for (place, condition) in conditions.iter().enumerate() {
        assert_eq!(ran.step(&format!("s{place}"))["written"], 1, "{condition}");
    }
}
