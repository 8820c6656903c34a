//! Rows that a foreign key changes, for which the log has no events.

use super::{Replica, create_tables};
use crate::lab::Mysql;

/// Makes a table whose rows 1 to 4 refer by `n` to the same ids of `parent`.
fn create_child(source: &Mysql, table: &str, parent: &str, rules: &str) {
    source.sql(&format!(
        "CREATE TABLE {table} (id int PRIMARY KEY, n int, CONSTRAINT {table}_n FOREIGN KEY (n) REFERENCES {parent} (id) {rules});
         INSERT INTO {table} VALUES (1, 1), (2, 2), (3, 3), (4, 4)"
    ));
}

fn create_root(source: &Mysql, table: &str) {
    create_tables(source, &[table]);
    source.sql(&format!("INSERT INTO {table} VALUES (3, 30), (4, 40), (5, 50)"));
}

#[test]
fn a_cascade_makes_just_the_tables_that_it_can_reach_be_read_again() {
    let source = Mysql::new();
    create_root(&source, "p");
    create_child(&source, "deleted", "p", "ON DELETE CASCADE ON UPDATE CASCADE");
    create_child(&source, "nulled", "p", "ON DELETE SET NULL ON UPDATE SET NULL");
    create_child(&source, "grandchild", "deleted", "ON DELETE CASCADE ON UPDATE CASCADE");
    create_child(&source, "beyond_null", "nulled", "ON DELETE CASCADE");
    create_child(&source, "tree", "tree", "ON DELETE CASCADE");
    let replica = Replica::started(&source, &["p", "deleted", "nulled", "grandchild", "beyond_null", "tree"]);

    let harmless = "UPDATE p SET n = n + 1; INSERT INTO p VALUES (6, 60); ALTER TABLE p ADD INDEX (n); DELETE FROM grandchild WHERE id = 4;
        UPDATE tree SET n = 1 WHERE id < 4; SET foreign_key_checks = 0; DELETE FROM p WHERE id = 4";
    assert_eq!(replica.reloaded_after(harmless), "");
    assert_eq!(replica.reloaded_after("UPDATE p SET id = 9 WHERE id = 1"), "deleted nulled");
    assert_eq!(replica.reloaded_after("REPLACE INTO p VALUES (2, 0)"), "deleted nulled grandchild");
    assert_eq!(replica.reloaded_after("DELETE FROM tree WHERE id = 1"), "tree");
    source.sql("DELETE FROM p WHERE id = 3; ALTER TABLE deleted DROP FOREIGN KEY deleted_n");
    replica.catches_up();
}

#[test]
fn a_cascade_from_tables_that_the_user_cannot_see_arrives() {
    let source = Mysql::new();
    let elsewhere = Mysql::new();
    create_root(&elsewhere, "g");
    create_child(&source, "p", &format!("{}.g", elsewhere.name), "ON DELETE CASCADE");
    create_child(&source, "c", "p", "ON DELETE CASCADE");
    let replica = Replica::started(&source, &["c"]);

    source.sql("INSERT INTO c VALUES (5, NULL); DELETE FROM p WHERE id = 1");
    replica.catches_up();
    if source.is_mariadb() {
        // MySQL's log does not show which tables a statement can reach, and other tests share this server.
        assert_eq!(
            replica.reloaded_after("UPDATE c SET id = 6 WHERE id = 5; UPDATE p SET n = 5 WHERE id = 4"),
            ""
        );
    }
    elsewhere.sql("DELETE FROM g WHERE id = 2");
    let ran = replica.run().succeeded();
    assert!(ran.stdout.contains("GRANT REFERENCES"), "{ran:?}");
    replica.assert_equal();

    let user = &replica.user;
    source
        .sql(&format!("GRANT REFERENCES ON p TO {user}; GRANT REFERENCES ON {}.g TO {user}", elsewhere.name));
    elsewhere.sql("UPDATE g SET n = 0");
    assert_eq!(replica.reloaded_after("UPDATE p SET n = 4 WHERE id = 4"), "");
    elsewhere.sql("DELETE FROM g WHERE id = 3");
    assert_eq!(replica.reloaded(), "c");
    assert_eq!(replica.reloaded_after("DELETE FROM p WHERE id = 4; RENAME TABLE p TO q"), "c");
}

#[test]
fn a_user_with_grants_on_single_columns_is_told_and_misses_no_cascade() {
    let source = Mysql::new();
    create_child(&source, "tree", "tree", "ON DELETE CASCADE");
    let replica = Replica::new(&source, &["tree"]);
    let user = &replica.user;
    source.sql(&format!(
        "UPDATE tree SET n = 1 WHERE id = 2; REVOKE SELECT ON tree FROM {user}; GRANT SELECT (id) ON tree TO {user}"
    ));
    let ran = replica.run().succeeded();
    assert!(ran.stdout.contains("only some columns"), "{ran:?}");
    source.sql("DELETE FROM tree WHERE id = 1");
    replica.run().succeeded();
    assert_eq!(replica.lab.target.sql("SELECT * FROM tree ORDER BY id"), "3\n4");
}
