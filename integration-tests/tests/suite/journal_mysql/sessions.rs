//! Sessions that log their changes in other forms than plain rows.

use super::{Replica, create_tables};
use crate::lab::{Mysql, OwnMysql};

#[test]
fn changes_that_are_logged_as_statements_arrive() {
    let server = OwnMysql::new("");
    create_tables(&server, &["stock", "sale"]);
    server.sql(
        "CREATE TRIGGER sells AFTER INSERT ON sale FOR EACH ROW UPDATE stock SET n = n - NEW.n WHERE id = 1;
         CREATE VIEW shelf AS SELECT * FROM stock;
         DELIMITER //
         CREATE FUNCTION restock() RETURNS int DETERMINISTIC BEGIN UPDATE stock SET n = n + 100; RETURN 1; END//",
    );
    let replica = Replica::started(&server, &["stock"]);
    let mut statements = vec![
        "SET binlog_format = MIXED; INSERT INTO sale VALUES (3, 7)",
        "SET binlog_format = STATEMENT; UPDATE shelf SET n = n + 1",
        "SET binlog_format = STATEMENT; DO restock()",
        "SET binlog_format = STATEMENT; CREATE TEMPORARY TABLE stock (id int); TRUNCATE stock",
        "SET binlog_row_image = MINIMAL; UPDATE stock SET n = n + 1",
    ];
    if server.is_mariadb() {
        statements.push("SET binlog_format = STATEMENT; CREATE TABLE made SELECT restock()");
        statements.push("SET binlog_format = STATEMENT; ANALYZE UPDATE stock SET n = n + 1");
        statements.push("SET STATEMENT binlog_format = STATEMENT FOR DELETE FROM stock WHERE id = 2");
    }
    for sql in statements {
        assert_eq!(replica.reloaded_after(sql), "stock", "{sql}");
    }
}

#[test]
fn only_what_a_transaction_commits_arrives() {
    let server = OwnMysql::new("");
    create_tables(&server, &["t", "u", "other"]);
    let prepare = |id: &str, sql: &str| {
        server.sql(&format!("XA START {id}; {sql}; XA END {id}; XA PREPARE {id}"));
    };
    let replica = Replica::new(&server, &["t", "u"]);
    prepare("'early'", "INSERT INTO t VALUES (3, 30)");
    if server.is_mariadb() {
        replica.catches_up();
    } else {
        replica.run().failed(1, &["XA RECOVER"]);
    }
    server.sql("XA COMMIT 'early'");
    replica.catches_up();

    prepare("'Zz', 'branch', 7", "UPDATE t SET n = 11 WHERE id = 1");
    prepare("'undone'", "UPDATE t SET n = 21 WHERE id = 2");
    prepare("'late'", "DELETE FROM u WHERE id = 1");
    let endings = "XA COMMIT 'Zz', 'branch', 7; XA ROLLBACK 'undone';
        XA START 'one'; INSERT INTO t VALUES (4, 40); XA END 'one'; XA COMMIT 'one' ONE PHASE";
    assert_eq!(replica.reloaded_after(endings), "");
    assert_eq!(replica.reloaded_after("UPDATE t SET n = n + 1"), "");
    assert_eq!(replica.reloaded_after("XA COMMIT 'late'"), "");
    prepare("'in an older file'", "INSERT INTO u VALUES (3, 30)");
    assert_eq!(replica.reloaded_after("FLUSH BINARY LOGS"), "");
    assert_eq!(replica.reloaded_after("XA COMMIT 'in an older file'"), "t u");

    server.sql(
        "BEGIN; INSERT INTO t VALUES (5, 50); SAVEPOINT a; CREATE TEMPORARY TABLE x (i int); INSERT INTO t VALUES (6, 60);
         ROLLBACK TO a; INSERT INTO t VALUES (7, 70); COMMIT;
         CREATE TABLE plain (i int) ENGINE = MyISAM;
         BEGIN; SAVEPOINT a; UPDATE u SET n = 0; INSERT INTO plain VALUES (1); ROLLBACK TO a; COMMIT;
         BEGIN; DELETE FROM t; CREATE TEMPORARY TABLE y (i int); ROLLBACK",
    );
    replica.catches_up();
}

#[test]
fn compressed_events_are_read() {
    let server = OwnMysql::new("");
    create_tables(&server, &["u"]);
    server.sql("CREATE TABLE t (id int PRIMARY KEY, a text, doc json)");
    let compress = match server.is_mariadb() {
        true => "SET GLOBAL log_bin_compress = ON, GLOBAL log_bin_compress_min_len = 10",
        false => "SET GLOBAL binlog_transaction_compression = ON",
    };
    server.sql(compress);
    server.sql(r#"INSERT INTO t VALUES (1, repeat('a', 500), '{"a": "some long text", "b": 1}')"#);
    let replica = Replica::started(&server, &["t", "u"]);
    let changes =
        "INSERT INTO t (id, a) VALUES (2, repeat('b', 500)), (3, repeat('c', 500)); TRUNCATE TABLE u;
        DELETE FROM t WHERE id = 2; UPDATE t SET a = repeat('d', 500)";
    assert_eq!(replica.reloaded_after(changes), "u");
    assert_eq!(replica.reloaded_after("UPDATE t SET a = repeat('e', 500)"), "");
    if !server.is_mariadb() {
        let partial =
            "SET binlog_row_value_options = PARTIAL_JSON; UPDATE t SET doc = JSON_SET(doc, '$.b', 2)";
        assert_eq!(replica.reloaded_after(partial), "t");
    }
}

#[test]
fn verify_repairs_what_a_session_without_a_log_has_written() {
    let source = Mysql::new();
    create_tables(&source, &["t"]);
    let replica = Replica::started(&source, &["t"]);
    source.sql("SET sql_log_bin = 0; UPDATE t SET n = 11 WHERE id = 1");
    replica.run().succeeded();
    replica.lab.cli(&["verify", "job.yaml"]).failed(1, &[]);
    replica.lab.cli(&["verify", "job.yaml", "--repair"]).succeeded();
    replica.assert_equal();
}
