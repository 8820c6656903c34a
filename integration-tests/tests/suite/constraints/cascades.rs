//! `apply` leaves the target as the source is, whatever its foreign keys and unique constraints would do.

use super::{assert_as_source, create_everywhere, journal, notes};
use crate::lab::{DATABASES, Kind, Lab, Mysql, PASSWORD, Targets};

const PARENT: &str = "CREATE TABLE p (id int PRIMARY KEY, pos int NOT NULL UNIQUE);";
const CHILD: &str = "CREATE TABLE c (id int PRIMARY KEY, p int, FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE ON UPDATE CASCADE);";
const ROWS: &str =
    "INSERT INTO p VALUES (1, 1), (2, 2), (3, 3); INSERT INTO c VALUES (10, 1), (20, 2), (30, 3);";
const BOTH: [(&str, &str); 2] = [("p", "id pos"), ("c", "id p")];
const SWAP: &str = "UPDATE p SET pos = 0 WHERE id = 2; UPDATE p SET pos = 2 WHERE id = 3; UPDATE p SET pos = 3 WHERE id = 2;";

#[test]
fn the_same_constraints_at_both_ends_take_every_change() {
    let targets = Targets::new();
    let job = journal("source", &DATABASES, "type: apply");
    create_everywhere(&targets, &format!("{PARENT} {CHILD}"));
    for sql in [
        ROWS,
        "UPDATE p SET id = 5 WHERE id = 1",
        SWAP,
        "DELETE FROM p WHERE id = 5; INSERT INTO p VALUES (6, 1); INSERT INTO c VALUES (60, 6)",
        "UPDATE p SET id = 0 WHERE id = 2; UPDATE p SET id = 2 WHERE id = 3; UPDATE p SET id = 3 WHERE id = 0",
        // The parent is read again by itself, with all its unique values exchanged.
        "ALTER TABLE p ALTER pos TYPE int USING 4 - pos",
        "TRUNCATE p CASCADE; INSERT INTO p VALUES (2, 7), (9, 1); INSERT INTO c VALUES (20, 9)",
        "DELETE FROM p; ALTER TABLE p ALTER pos TYPE int USING pos + 1",
    ] {
        targets.lab.source.sql(sql);
        targets.lab.run(&job).succeeded();
        assert_as_source(&targets, &DATABASES, &BOTH, sql);
    }
}

#[test]
fn cascades_that_mysql_does_not_log_end_as_at_the_source() {
    let targets = Targets::new();
    let source = Mysql::new();
    let lab = &targets.lab;
    let connections = lab.read("connections.yaml");
    lab.write(
        "connections.yaml",
        format!("{connections}\nshop: {{ url: '{}', journal: true }}", source.url()),
    );
    let job = journal("shop", &DATABASES, "type: apply");
    source.sql(&format!("{PARENT} {CHILD}"));
    DATABASES.iter().for_each(|kind| targets.execute(*kind, &format!("{PARENT} {CHILD}")));
    for (sql, parents, children) in [
        (ROWS, "1 2 3", "10|1 20|2 30|3"),
        ("UPDATE p SET id = 5 WHERE id = 1", "2 3 5", "10|5 20|2 30|3"),
        ("DELETE FROM p WHERE id = 2; INSERT INTO p VALUES (2, 2)", "2 3 5", "10|5 30|3"),
        ("SET foreign_key_checks = 0; TRUNCATE p; INSERT INTO p VALUES (3, 1), (5, 3)", "3 5", "10|5 30|3"),
    ] {
        source.sql(sql);
        lab.run(&job).succeeded();
        for kind in DATABASES {
            let rows = [("p", "id"), ("c", "id p")]
                .map(|(table, columns)| targets.rows(kind, table, columns).join(" "));
            assert_eq!(rows, [parents, children], "{kind:?} after {sql}");
        }
    }
}

#[test]
fn children_that_the_source_has_kept_stay_or_stop_the_load() {
    let targets = Targets::new();
    let lab = &targets.lab;
    let suspending = [Kind::Mysql, Kind::Sqlite];
    let job = journal("source", &DATABASES, "type: apply");
    DATABASES.iter().for_each(|kind| targets.execute(*kind, &format!("{PARENT} {CHILD}")));
    lab.source.sql(&format!("{PARENT} CREATE TABLE c (id int PRIMARY KEY, p int); {ROWS}"));
    for sql in [
        "SELECT 'snapshot'",
        "UPDATE p SET id = 5 WHERE id = 1; INSERT INTO p VALUES (1, 9)",
        "TRUNCATE p; INSERT INTO p VALUES (1, 3), (2, 1), (3, 2)",
    ] {
        lab.source.sql(sql);
        lab.run(&job).succeeded();
        assert_as_source(&targets, &DATABASES, &BOTH, sql);
    }

    // PostgreSQL cannot hold a child without its parent.
    lab.source.sql("DELETE FROM p WHERE id = 1");
    let ran = lab.run(&job).failed(1, &["the source has kept rows of public.c", "drop that foreign key"]);
    assert_eq!(targets.rows(Kind::Postgres, "c", "id"), ["10", "20", "30"]);
    targets.execute(Kind::Postgres, "ALTER TABLE c DROP CONSTRAINT c_p_fkey");
    let again = lab.run(&job).succeeded();
    assert!((notes(&ran, "sqlite") + &notes(&again, "sqlite")).contains("now refer to rows that p lacks"));
    for sql in ["TRUNCATE p", "INSERT INTO p VALUES (1, 1), (2, 2), (3, 3)"] {
        lab.source.sql(sql);
        lab.run(&job).succeeded();
        assert_as_source(&targets, &suspending, &BOTH, sql);
    }
}

#[test]
fn a_parent_that_joins_the_journal_later_leaves_its_children() {
    let targets = Targets::new();
    create_everywhere(&targets, &format!("{PARENT} {CHILD} {ROWS}"));
    targets.lab.source.sql("ALTER TABLE p RENAME TO later");
    let job = journal("source", &DATABASES, "type: apply").replace("'*'", "'?'");
    targets.lab.run(&job).succeeded();
    targets.lab.source.sql("ALTER TABLE later RENAME TO p; UPDATE p SET pos = pos + 10");
    targets.lab.run(&job).succeeded();
    assert_as_source(&targets, &DATABASES, &BOTH, "the parent's snapshot");
}

#[test]
fn children_outside_the_load_follow_their_parents_and_are_not_lost_to_a_snapshot() {
    let targets = Targets::new();
    let lab = &targets.lab;
    let job = journal("source", &DATABASES, "type: apply");
    lab.source.sql(&format!("{PARENT} INSERT INTO p VALUES (1, 1), (2, 2), (3, 3)"));
    DATABASES.iter().for_each(|kind| targets.execute(*kind, &format!("{PARENT} {CHILD} {ROWS}")));
    for (sql, children) in [
        ("SELECT 'snapshot'", "10|1 20|2 30|3"),
        (&format!("UPDATE p SET id = 5 WHERE id = 1; {SWAP}"), "10|5 20|2 30|3"),
        ("DELETE FROM p WHERE id = 2", "10|5 30|3"),
    ] {
        lab.source.sql(sql);
        lab.run(&job).succeeded();
        assert_as_source(&targets, &DATABASES, &BOTH[..1], sql);
        DATABASES
            .iter()
            .for_each(|kind| assert_eq!(targets.rows(*kind, "c", "id p").join(" "), children, "{kind:?}"));
    }
    lab.source.sql("TRUNCATE p; INSERT INTO p VALUES (3, 3)");
    lab.run(&job).failed(1, &["would also change rows of", "delete them"]);
    for kind in DATABASES {
        assert_eq!(targets.rows(kind, "c", "id"), ["10", "30"], "{kind:?}");
        targets.execute(kind, "DELETE FROM c WHERE id = 10");
    }
    lab.run(&job).succeeded();
    DATABASES.iter().for_each(|kind| assert_eq!(targets.rows(*kind, "c", "id p"), ["30|3"], "{kind:?}"));
}

#[test]
fn foreign_keys_in_a_circle_and_an_unlinked_column_survive_a_statement_that_only_the_source_could_defer() {
    let targets = Targets::new();
    let lab = &targets.lab;
    lab.source.sql(
        "CREATE TABLE e (id int PRIMARY KEY, boss int, team int, pos int UNIQUE DEFERRABLE); CREATE TABLE team (id int PRIMARY KEY, head int);
         INSERT INTO e VALUES (1, 2, 7, 1), (2, NULL, 7, 2); INSERT INTO team VALUES (7, 2)",
    );
    let staff = "CREATE TABLE e (id int PRIMARY KEY, boss int, team int, pos int UNIQUE, remark varchar(9), FOREIGN KEY (boss) REFERENCES e (id));
        CREATE TABLE team (id int PRIMARY KEY, head int, FOREIGN KEY (head) REFERENCES e (id))";
    DATABASES.iter().for_each(|kind| targets.execute(*kind, staff));
    for kind in [Kind::Postgres, Kind::Mysql] {
        targets.execute(kind, "ALTER TABLE e ADD FOREIGN KEY (team) REFERENCES team (id)");
    }
    let job = journal("source", &DATABASES, "type: apply");
    lab.run(&job).succeeded();
    DATABASES.iter().for_each(|kind| targets.execute(*kind, "UPDATE e SET remark = 'own'"));
    lab.source.sql("UPDATE e SET pos = 3 - pos");
    assert_eq!(lab.run(&job).succeeded().step("postgres")["updated"], 2);
    assert_as_source(&targets, &DATABASES, &[("e", "id boss team pos"), ("team", "id head")], "the swap");
    DATABASES.iter().for_each(|kind| assert_eq!(targets.rows(*kind, "e", "remark"), ["own", "own"]));
}

#[test]
fn reading_an_ancestor_again_leaves_the_rows_of_its_heir() {
    let lab = Lab::new();
    let tables =
        "CREATE TABLE a (id int PRIMARY KEY, n int); CREATE TABLE b (PRIMARY KEY (id)) INHERITS (a);";
    lab.target.sql(tables);
    lab.source
        .sql(&format!("{tables} INSERT INTO a VALUES (1, 1), (2, 2); INSERT INTO b VALUES (1, 10), (2, 20)"));
    let job = journal("source", &[Kind::Postgres], "type: apply");
    let rows = "SELECT tableoid::regclass::text, * FROM a ORDER BY 1, 2";
    for sql in
        ["SELECT 'snapshot'", "DELETE FROM ONLY a WHERE id = 1; UPDATE ONLY a SET n = 3", "TRUNCATE ONLY a"]
    {
        lab.source.sql(sql);
        lab.run(&job).succeeded();
        assert_eq!(lab.target.sql(rows), lab.source.sql(rows), "after {sql}");
    }
}

#[test]
fn a_bad_row_among_connected_tables_advises_a_reset_of_them_all() {
    let targets = Targets::new();
    let lab = &targets.lab;
    let job = journal("source", &[Kind::Postgres], "type: apply");
    create_everywhere(&targets, &format!("{PARENT} {CHILD}"));
    lab.target.sql("ALTER TABLE p ADD CHECK (pos < 100)");
    lab.run(&job).succeeded();
    lab.source.sql("INSERT INTO p VALUES (1, 100); INSERT INTO c VALUES (10, 1)");
    lab.run(&job).failed(1, &["`rowferry reset job.yaml read`"]);
    lab.source.sql("UPDATE p SET pos = 1");
    lab.cli(&["reset", "job.yaml", "read"]).succeeded();
    lab.run(&job).succeeded();
    assert_as_source(&targets, &[Kind::Postgres], &BOTH, "the reset");
}

#[test]
fn replace_is_refused_for_a_user_who_cannot_see_the_children() {
    let lab = Lab::new();
    let mysql = Mysql::new();
    let user = format!("loader_{}", mysql.name);
    mysql.sql(&format!(
        "{PARENT} {CHILD} {ROWS} CREATE TABLE q (id int PRIMARY KEY, pos int NOT NULL UNIQUE); INSERT INTO q SELECT * FROM p;
         CREATE USER {user} IDENTIFIED BY '{PASSWORD}'; GRANT CREATE, CREATE TEMPORARY TABLES ON {}.* TO {user}",
        mysql.name
    ));
    lab.declare(&format!("root: {{ url: '{0}', writable: true }}", mysql.url()));
    lab.write("files/in.csv", "id,pos\n1,5\n2,6\n");
    let replace = |to: &str, table: &str| {
        lab.run(&format!("- {{ transfer: read, from: files, files: in.csv }}\n- {{ load: {table}, to: {to}, type: replace }}"))
    };
    replace("root", "q").succeeded();
    // A privilege on the whole database would show its foreign keys.
    mysql.sql(&format!("REVOKE CREATE ON {}.* FROM {user}", mysql.name));
    for table in mysql.sql("SHOW TABLES").lines().filter(|table| *table != "c") {
        mysql.sql(&format!("GRANT SELECT, INSERT, UPDATE, DELETE, CREATE ON {table} TO {user}"));
    }
    lab.declare(&format!("my: {{ url: '{}', writable: true }}", mysql.url().replace("owner", &user)));
    replace("my", "p").failed(1, &["could also change rows of"]);
    assert_eq!(mysql.sql("SELECT count(*) FROM c"), "3");
    lab.write("files/in.csv", "id,pos\n7,7\n");
    replace("my", "q").succeeded();
    assert_eq!(mysql.sql("SELECT * FROM q"), "7|7");

    // A trigger that writes another table looks like a child, until the user may see all foreign keys.
    mysql.sql("CREATE TABLE gone (id int); CREATE TRIGGER going BEFORE DELETE ON q FOR EACH ROW INSERT INTO gone VALUES (old.id)");
    replace("my", "q").failed(1, &["`GRANT REFERENCES ON *.*`"]);
    mysql.sql(&format!("GRANT REFERENCES ON *.* TO {user}"));
    replace("my", "q").succeeded();
    replace("my", "p").failed(1, &["would also change rows of"]);
    assert_eq!(mysql.sql("SELECT count(*) FROM c JOIN p ON p.id = c.p"), "3");
}
