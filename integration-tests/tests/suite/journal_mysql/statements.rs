//! Statements that change a table's rows without row events, and statements that do not.

use super::{Replica, create_tables};
use crate::lab::{Lab, Mysql, eventually};

/// Each case is a table, the definition of its column `v`, its rows, and what happens to it, with `{t}` for its name.
struct Case {
    table: &'static str,
    column: &'static str,
    rows: &'static str,
    change: &'static str,
}

const fn case(table: &'static str, column: &'static str, rows: &'static str, change: &'static str) -> Case {
    Case { table, column, rows, change }
}

const NUMBERS: &str = "(1, 10), (2, 20)";
const LISTED: &str = "int) PARTITION BY LIST (id) (PARTITION a VALUES IN (1), PARTITION b VALUES IN (2, 3)";

/// Makes the tables, follows them, and changes them all. Returns those that were loaded anew.
#[track_caller]
fn reloaded(source: &Mysql, cases: &[Case]) -> String {
    let mut create = String::new();
    let mut changes = String::new();
    for Case { table, column, rows, change } in cases {
        create += &format!(
            "CREATE TABLE {table} (id int PRIMARY KEY, v {column}); INSERT INTO {table} VALUES {rows};\n"
        );
        changes += &format!("{};\n", change.replace("{t}", table));
    }
    source.sql(&create);
    let tables: Vec<&str> = cases.iter().map(|case| case.table).collect();
    Replica::started(source, &tables).reloaded_after(&changes)
}

#[test]
fn a_table_whose_rows_a_statement_changes_is_read_again() {
    let source = Mysql::new();
    let mut cases = vec![
        case(
            "swapped",
            "int",
            NUMBERS,
            "CREATE TABLE new LIKE {t}; INSERT INTO new VALUES (7, 70); ALTER TABLE {t} RENAME TO old; ALTER TABLE new RENAME TO {t}",
        ),
        case(
            "renamed",
            "int",
            NUMBERS,
            "RENAME TABLE {t} TO away; DELETE FROM away WHERE id = 1; RENAME TABLE away TO {t}",
        ),
        case(
            "remade",
            "int",
            NUMBERS,
            "DROP TABLE IF EXISTS absent, {t}; CREATE TABLE {t} (id int PRIMARY KEY, v int); INSERT INTO {t} VALUES (7, 70)",
        ),
        case("online", "int", NUMBERS, "TRUNCATE TABLE online"),
        case("commented", "int", NUMBERS, "/*!40000 TRUNCATE */ /*!99999 other */ TABLE {t}"),
        case(
            "rounded",
            "decimal(6,2)",
            "(1, 1.25)",
            "ALTER TABLE {t} MODIFY v decimal(6,0); ALTER TABLE {t} MODIFY v decimal(6,2)",
        ),
        case("cut", "varchar(9)", "(1, 'abcdef')", "ALTER TABLE {t} CHANGE v v varchar(3)"),
        case("filled", "int", "(1, NULL)", "ALTER TABLE {t} MODIFY v int NOT NULL"),
        case(
            "relabelled",
            "enum('new', 'done')",
            "(1, 'new')",
            "ALTER TABLE {t} MODIFY v enum('NEW', 'done')",
        ),
        case(
            "converted",
            "varchar(9)",
            "(1, 'ж')",
            "ALTER TABLE {t} CONVERT TO CHARACTER SET latin1; ALTER TABLE {t} CONVERT TO CHARACTER SET utf8mb4",
        ),
        case(
            "computed",
            "int AS (id * 2) STORED",
            "(1, DEFAULT)",
            "ALTER TABLE {t} MODIFY v int AS (id * 3) STORED",
        ),
        case("readded", "int", NUMBERS, "ALTER TABLE {t} DROP v, ADD v int DEFAULT 5"),
        case("emptied", "int", NUMBERS, "ALTER TABLE {t} ENGINE = MEMORY; ALTER TABLE {t} ENGINE = InnoDB"),
        case("dropped_part", LISTED, NUMBERS, "ALTER TABLE {t} DROP PARTITION a"),
        case("truncated_part", LISTED, NUMBERS, "ALTER TABLE {t} TRUNCATE PARTITION b"),
        case(
            "reorganized",
            LISTED,
            NUMBERS,
            "ALTER TABLE {t} REORGANIZE PARTITION b INTO (PARTITION c VALUES IN (3))",
        ),
        case("gives", "int", "(3, 30)", "DO 0"),
        case("takes", LISTED, NUMBERS, "ALTER TABLE {t} EXCHANGE PARTITION b WITH TABLE gives"),
        case(
            "unlogged",
            "enum('new', 'done')",
            "(1, 'new')",
            "SET sql_log_bin = 0; ALTER TABLE {t} MODIFY v enum('NEW', 'done'); SET sql_log_bin = 1",
        ),
    ];
    if source.is_mariadb() {
        cases.extend([
            case("marked", "int", NUMBERS, "/*M! TRUNCATE TABLE {t} */"),
            case("deduplicated", "int", "(1, 5), (2, 5)", "ALTER IGNORE TABLE {t} ADD UNIQUE (v)"),
            case(
                "replaced",
                "int",
                NUMBERS,
                "CREATE OR REPLACE TABLE {t} (id int PRIMARY KEY, v int); INSERT INTO {t} VALUES (7, 70)",
            ),
            case("split", LISTED, NUMBERS, "ALTER TABLE {t} CONVERT PARTITION a TO TABLE part"),
            case("limited", "int", NUMBERS, "SET STATEMENT max_statement_time = 60 FOR TRUNCATE {t} NOWAIT"),
        ]);
    }
    let all: Vec<&str> = cases.iter().map(|case| case.table).collect();
    assert_eq!(reloaded(&source, &cases), all.join(" "));
}

#[test]
fn routine_statements_make_no_table_be_read_again() {
    let source = Mysql::new();
    let cases = [
        case("maintained", "int", NUMBERS, "ANALYZE TABLE {t}; OPTIMIZE TABLE {t}; REPAIR TABLE {t}; ALTER TABLE {t} FORCE; FLUSH TABLES {t}"),
        case("rebuilt", "int", NUMBERS, "ALTER TABLE {t} ENGINE = InnoDB COMMENT 'drop v', ALGORITHM = COPY; UPDATE {t} SET v = 0"),
        case(
            "indexed",
            "int",
            NUMBERS,
            "CREATE INDEX i ON {t} (v); DROP INDEX i ON {t}; ALTER TABLE {t} ADD UNIQUE u (v, id), ADD CHECK (v > 0);
             ALTER TABLE {t} RENAME INDEX u TO w; ALTER TABLE {t} DROP INDEX w, ALTER v SET DEFAULT 1",
        ),
        case(
            "parted",
            LISTED,
            NUMBERS,
            "ALTER TABLE {t} ADD PARTITION (PARTITION c VALUES IN (4)); ALTER TABLE {t} REBUILD PARTITION a, b;
             ALTER TABLE {t} REPAIR PARTITION a; INSERT INTO {t} VALUES (4, 40)",
        ),
        case(
            "named",
            "int",
            NUMBERS,
            "CREATE TABLE IF NOT EXISTS {t} (id int); CREATE TABLE alike LIKE {t}; CREATE TABLE copied AS SELECT * FROM {t};
             ALTER TABLE alike ADD {t} int; RENAME TABLE alike TO unlike; TRUNCATE unlike; DROP TABLE unlike;
             CREATE VIEW seen AS SELECT * FROM {t}; CREATE TRIGGER fired BEFORE INSERT ON {t} FOR EACH ROW SET NEW.v = 1;
             CREATE PROCEDURE clears() TRUNCATE {t}; DROP PROCEDURE clears; GRANT SELECT ON {t} TO owner",
        ),
    ];
    assert_eq!(reloaded(&source, &cases), "");
}

#[test]
fn a_table_that_a_session_without_a_log_makes_anew_is_read_again() {
    let source = Mysql::new();
    create_tables(&source, &["restored", "optimized", "indexed"]);
    let replica = Replica::started(&source, &["restored", "optimized", "indexed"]);
    // A table's time of creation has whole seconds, and MariaDB takes it from a clock that may lag a little.
    let started = source.sql("SELECT unix_timestamp()");
    let has_passed = format!("SELECT unix_timestamp(now(1)) > {started} + 1");
    eventually("the next second", || (source.sql(&has_passed) == "1").then_some(()));
    let changes = "OPTIMIZE TABLE optimized; CREATE UNIQUE INDEX i ON indexed (n); SET sql_log_bin = 0;
        DROP TABLE restored; CREATE TABLE restored (id int PRIMARY KEY, n int); INSERT INTO restored VALUES (7, 70)";
    assert_eq!(replica.reloaded_after(changes), "restored");
    assert_eq!(replica.reloaded(), "");
}

#[test]
fn invalid_dates_that_a_rebuild_turns_into_zeros_arrive() {
    let source = Mysql::new();
    source.sql(
        "CREATE TABLE invalid (id int PRIMARY KEY, day date); INSERT INTO invalid VALUES (1, '2024-02-31');
         CREATE TABLE valid (id int PRIMARY KEY, day date); INSERT INTO valid VALUES (1, '2024-02-29')",
    );
    let target = Mysql::new();
    let lab = Lab::new();
    lab.declare(&format!(
        "my: {{ url: '{}', journal: true }}\ncopies: {{ url: '{}', writable: true }}",
        source.url(),
        target.url()
    ));
    let job = "- { transfer: read, from: my, tables: [invalid, valid], mode: journal }
- { load: copy, to: copies, type: apply }";
    lab.run(job).succeeded();
    source.sql("SET sql_mode = ''; ALTER TABLE invalid FORCE, ALGORITHM = COPY; ALTER TABLE valid FORCE, ALGORITHM = COPY");
    // MariaDB keeps such dates as they are.
    let (read, day) = if source.is_mariadb() { (0, "2024-02-31") } else { (1, "0000-00-00") };
    assert_eq!(lab.run(job).succeeded().step("read")["read"], read);
    assert_eq!(target.sql("SELECT day FROM invalid"), day);
}

#[test]
fn names_are_read_as_the_session_meant_them() {
    let source = Mysql::new();
    let tables = ["café", "表", "quoted", "kept"];
    create_tables(&source, &tables);
    let replica = Replica::started(&source, &tables);
    let in_charset = |charset: &str, sql: &str| {
        format!("SET NAMES utf8mb4; SET @sql = '{sql}'; SET NAMES {charset}; PREPARE s FROM @sql; EXECUTE s;")
    };
    // In Shift JIS, the second byte of 表 is a backslash.
    let statements = [
        in_charset("latin1", "TRUNCATE café"),
        in_charset("sjis", "ALTER TABLE 表 COMMENT ''表'', MODIFY n int DEFAULT 1"),
        r#"SET sql_mode = 'ANSI_QUOTES,NO_BACKSLASH_ESCAPES'; ALTER TABLE "quoted" COMMENT 'C:\', DROP n, ADD n int COMMENT '\';"#.into(),
    ];
    assert_eq!(replica.reloaded_after(&statements.concat()), "café 表 quoted");

    let name = &source.name;
    source.sql(&format!("DROP DATABASE {name}; CREATE DATABASE {name} CHARACTER SET utf8mb4"));
    source.sql(
        &replica.for_each_table(|table| {
            format!("CREATE TABLE IF NOT EXISTS `{table}` (id int PRIMARY KEY, n int); INSERT INTO `{table}` VALUES (7, 70)")
        }),
    );
    assert_eq!(replica.reloaded(), tables.join(" "));
}

#[test]
fn a_column_that_is_left_out_may_change_unless_a_generated_one_depends_on_it() {
    let source = Mysql::new();
    source.sql(
        "CREATE TABLE plain (id int PRIMARY KEY, v int, spare decimal(4,1)); INSERT INTO plain VALUES (1, 1, 1.4);
         CREATE TABLE derived (id int PRIMARY KEY, spare decimal(4,1), v int AS (spare * 10) STORED); INSERT INTO derived (id, spare) VALUES (1, 1.4)",
    );
    let mut replica = Replica::new(&source, &["plain", "derived"]);
    replica.job = replica.job.replace("mode: journal", "mode: journal, columns: [id, v]");
    replica.run().succeeded();
    source.sql("ALTER TABLE plain MODIFY spare int; ALTER TABLE plain CHANGE spare other int; ALTER TABLE derived MODIFY spare int");
    assert_eq!(replica.run().succeeded().step("read")["read"], 1);
    assert_eq!(replica.lab.target.sql("SELECT v FROM derived"), "10");
}

#[test]
fn a_table_that_no_snapshot_fits_is_refused() {
    let source = Mysql::new();
    let mut kinds = vec![("ENGINE = MyISAM", "ENGINE = InnoDB")];
    if source.is_mariadb() {
        kinds.extend([
            ("ENGINE = Aria", "ENGINE = InnoDB"),
            ("ADD SYSTEM VERSIONING", "DROP SYSTEM VERSIONING"),
        ]);
    }
    create_tables(&source, &["t"]);
    let replica = Replica::new(&source, &["t"]);
    for (kind, fix) in kinds {
        source.sql(&format!("ALTER TABLE t {kind}; UPDATE t SET n = n + 1"));
        let fix = format!("ALTER TABLE `{}`.`t` {fix}", source.name);
        replica.run().failed(1, &["not a plain InnoDB table", &fix]);
        source.sql(&fix);
        replica.catches_up();
    }
}
