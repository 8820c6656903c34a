//! A table whose rows change without the log is read again by itself, and maintenance changes nothing.

use super::{JOB, follows, notes, version};
use crate::lab::{Lab, PASSWORD};

const PARTITIONED: &str = "CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10); CREATE TABLE high PARTITION OF t FOR VALUES FROM (10) TO (20);
    INSERT INTO t VALUES (1, 1), (2, 2), (11, 11)";

/// Beside `t`, the table `steady` gets one row for each run.
fn followed(tables: &str) -> Lab {
    let lab = Lab::new();
    lab.source.sql(&format!("CREATE TABLE steady (id serial PRIMARY KEY); {tables}"));
    lab.run(JOB).succeeded();
    lab
}

#[track_caller]
fn is_read_again(lab: &Lab, change: &str, query: &str) {
    lab.source
        .sql(&format!("INSERT INTO steady DEFAULT VALUES; {change}; INSERT INTO steady DEFAULT VALUES"));
    let ran = lab.run(JOB).succeeded();
    assert_eq!(lab.target.dump(query), lab.source.dump(query), "{change}");
    assert_eq!(lab.target.dump("TABLE steady"), lab.source.dump("TABLE steady"), "{change}");
    let notes = notes(&ran);
    assert!(notes.contains("`public.t` is read again") && !notes.contains("steady"), "{change}: {notes}");
}

#[track_caller]
fn goes_on(lab: &Lab, change: &str, query: &str) {
    lab.source.sql(change);
    let notes = follows(lab, &lab.source, JOB, query);
    assert!(!notes.contains("read again"), "{change}: {notes}");
}

#[test]
fn a_rewritten_table_is_read_again_while_the_others_go_on() {
    let lab = followed(
        "CREATE TYPE state AS ENUM ('new', 'done'); CREATE TYPE pair AS (a int);
         CREATE TABLE t (id int PRIMARY KEY, cents int, states state[], pair pair); INSERT INTO t VALUES (1, 5, '{new}', '(1)')",
    );
    for change in [
        "UPDATE t SET cents = 6; ALTER TABLE t ALTER cents TYPE int USING cents * 100",
        "ALTER TYPE state RENAME VALUE 'new' TO 'open'",
        "ALTER TYPE state ADD VALUE 'typo'; INSERT INTO t VALUES (2, 2, '{typo}'); ALTER TYPE state RENAME VALUE 'typo' TO 'late'",
        "ALTER TYPE pair ADD ATTRIBUTE b int",
        "ALTER TABLE t RENAME id TO spare; ALTER TABLE t RENAME cents TO id; ALTER TABLE t RENAME spare TO cents; INSERT INTO t VALUES (3, 30);
         ALTER TABLE t RENAME id TO spare; ALTER TABLE t RENAME cents TO id; ALTER TABLE t RENAME spare TO cents",
        "CREATE TABLE fresh (LIKE t INCLUDING ALL); INSERT INTO fresh VALUES (9, 9); DROP TABLE t; ALTER TABLE fresh RENAME TO t",
        "ALTER TABLE t REPLICA IDENTITY FULL, DROP CONSTRAINT fresh_pkey; INSERT INTO t VALUES (9, 1); DELETE FROM t WHERE cents = 1;
         ALTER TABLE t ADD PRIMARY KEY (id)",
    ] {
        is_read_again(&lab, change, "SELECT id, cents, states::text, pair::text FROM t");
    }
}

#[test]
fn a_dropped_renamed_or_retyped_column_has_its_table_read_again() {
    let lab = followed(
        "CREATE TABLE t (id int PRIMARY KEY, a text, b text, n smallint); INSERT INTO t VALUES (1, 'a', 'b', 1)",
    );
    is_read_again(
        &lab,
        "INSERT INTO t VALUES (2, 'a', 'b'); ALTER TABLE t RENAME b TO c; INSERT INTO t VALUES (3, 'a', 'c')",
        "SELECT id, c FROM t",
    );
    is_read_again(&lab, "ALTER TABLE t DROP a; UPDATE t SET c = 'd' WHERE id = 1", "SELECT id, c FROM t");
    is_read_again(&lab, "ALTER TABLE t ALTER n TYPE int USING n + 1", "SELECT id, n FROM t");
    is_read_again(
        &lab,
        "ALTER TABLE t ADD z int; UPDATE t SET z = 1; ALTER TABLE t DROP z; ALTER TABLE t ADD z int",
        "SELECT id, z FROM t",
    );
    goes_on(&lab, "INSERT INTO t (id, c) VALUES (4, 'logged')", "SELECT id, c, n FROM t");
}

#[test]
fn a_reset_to_a_place_takes_a_changed_table_as_it_is() {
    let lab = followed("CREATE TABLE t (id int PRIMARY KEY, a text); INSERT INTO t VALUES (1, 'a')");
    let end = lab
        .source
        .sql("INSERT INTO t VALUES (2, 'a'); ALTER TABLE t RENAME a TO b; SELECT pg_current_wal_flush_lsn()");
    lab.source.sql("INSERT INTO t VALUES (3, 'b')");
    lab.target.sql("ALTER TABLE t RENAME a TO b");
    lab.cli(&["reset", "job.yaml", "read", "--to", &end]).succeeded();
    lab.run(JOB).succeeded();
    assert_eq!(lab.target.sql("SELECT * FROM t ORDER BY id"), "1|a\n3|b");
}

#[test]
fn partitions_that_change_behind_the_log_have_their_table_read_again() {
    let lab = followed(PARTITIONED);
    for change in [
        "ALTER TABLE t DETACH PARTITION low; UPDATE low SET n = -n; ALTER TABLE t ATTACH PARTITION low FOR VALUES FROM (0) TO (10)",
        "TRUNCATE low; INSERT INTO t VALUES (3, 3)",
        "TRUNCATE t; INSERT INTO t VALUES (4, 4), (12, 12); TRUNCATE high",
        "CREATE TABLE brief PARTITION OF t FOR VALUES FROM (20) TO (30); INSERT INTO t VALUES (21, 21); DROP TABLE brief",
        "CREATE TABLE top PARTITION OF t FOR VALUES FROM (20) TO (30); INSERT INTO t VALUES (22, 22); TRUNCATE top",
        "ALTER TABLE low SET UNLOGGED; INSERT INTO t VALUES (5, 5); ALTER TABLE low SET LOGGED",
        "INSERT INTO t VALUES (13, 13); DROP TABLE low",
    ] {
        is_read_again(&lab, change, "TABLE t");
    }
    goes_on(&lab, "TRUNCATE t; INSERT INTO t VALUES (14, 14)", "TABLE t");
    goes_on(
        &lab,
        "CREATE TABLE next PARTITION OF t FOR VALUES FROM (30) TO (40); INSERT INTO t VALUES (31, 31)",
        "TABLE t",
    );
}

#[test]
fn maintenance_reads_nothing_again() {
    // It has a server of its own, since the open transactions of other tests would hide the age of its rows.
    let lab = Lab::new();
    let server = crate::lab::OwnPostgres::new("");
    lab.declare(&format!("site: {{ url: '{}', journal: true }}", server.url()));
    let job = JOB.replace("from: source", "from: site");
    server.sql(&format!(
        "{PARTITIONED}; CREATE TYPE state AS ENUM ('new'); CREATE TABLE u (id int PRIMARY KEY, state state); INSERT INTO u VALUES (1, 'new')"
    ));
    lab.run(&job).succeeded();
    for change in [
        "VACUUM FULL low",
        "ALTER TABLE u ADD n int DEFAULT 1; ALTER TABLE u ALTER n SET STATISTICS 5; CLUSTER u USING u_pkey",
        "VACUUM FULL; VACUUM FREEZE; ANALYZE; REINDEX TABLE CONCURRENTLY u; CHECKPOINT",
        "ALTER TYPE state ADD VALUE 'done'; UPDATE u SET state = 'done'; GRANT SELECT (id) ON u TO PUBLIC; CREATE INDEX ON t (n)",
    ] {
        server.sql(change);
        assert_eq!(follows(&lab, &server, &job, "SELECT t.*, state::text FROM t, u"), "", "{change}");
    }
}

#[test]
fn a_publication_that_left_changes_out_for_a_while_is_mended() {
    let lab = followed("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)");
    let name = lab.source.sql("SELECT pubname FROM pg_publication");
    for last in ["SET (publish = 'insert, update, delete, truncate')", "SET (publish = 'insert')"] {
        lab.source.sql(&format!(
            "ALTER PUBLICATION {name} SET (publish = 'insert'); UPDATE t SET id = id + 10; ALTER PUBLICATION {name} {last}"
        ));
        follows(&lab, &lab.source, JOB, "TABLE t");
    }
    goes_on(&lab, "DELETE FROM t WHERE id = 21", "TABLE t");
}

#[test]
fn a_table_that_loses_its_key_is_unpublished_so_that_it_can_be_updated() {
    let lab = followed("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1)");
    lab.source.sql("ALTER TABLE t DROP CONSTRAINT t_pkey");
    lab.run(JOB).failed(1, &["has no key"]);
    is_read_again(&lab, "UPDATE t SET n = 2; ALTER TABLE t ADD PRIMARY KEY (id)", "TABLE t");
    if version(&lab.source) >= 18 {
        lab.source
            .sql("ALTER TABLE t REPLICA IDENTITY FULL, ADD twice int GENERATED ALWAYS AS (n * 2) VIRTUAL");
        lab.run(JOB).failed(1, &["virtual generated column"]);
        is_read_again(&lab, "UPDATE t SET n = 3; ALTER TABLE t REPLICA IDENTITY DEFAULT", "TABLE t");
        goes_on(&lab, "UPDATE t SET n = 4", "TABLE t");
    }
}

#[test]
fn a_table_without_a_log_is_named() {
    let lab = followed("CREATE VIEW v AS SELECT 1");
    lab.source.sql("CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY)");
    let notes = follows(&lab, &lab.source, JOB, "TABLE steady");
    assert!(notes.contains("`public.scratch` is not followed") && !notes.contains("public.v"), "{notes}");
}

#[test]
fn row_security_is_refused_whatever_the_connection_says() {
    let lab = Lab::new();
    let user = format!("{}_limited", lab.source.name);
    lab.source.sql(&format!(
        "CREATE ROLE {user} LOGIN REPLICATION PASSWORD '{PASSWORD}'; GRANT CREATE ON DATABASE {} TO {user};
         CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2); CREATE POLICY one ON t USING (id = 1);
         ALTER TABLE t OWNER TO {user}, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
        lab.source.name
    ));
    let url = lab.source.url().replace("owner", &user);
    lab.declare(&format!("limited: {{ url: '{url}', journal: true, row_security: true }}"));
    let job = JOB.replace("from: source", "from: limited");
    let advice = format!("ALTER ROLE {user} BYPASSRLS");
    lab.run(&job).failed(1, &["row security", &advice]);
    lab.source.sql(&advice);
    follows(&lab, &lab.source, &job, "TABLE t");
}
