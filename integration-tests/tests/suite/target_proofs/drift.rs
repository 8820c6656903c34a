//! What a target does when a journal reads a table again, because its columns have changed.

use crate::lab::{DATABASES, Kind, Ran, Targets};

fn job(load: &str) -> String {
    format!(
        "- {{ transfer: log, from: source, table: t, mode: journal }}\n- {{ load: copy, {load}, type: apply }}"
    )
}

/// Runs the statement with which a line of the load's error ends.
fn follow_advice(targets: &Targets, kind: Kind, ran: &Ran) {
    let message = ran.step("copy")["error"]["message"].as_str().unwrap().to_owned();
    let statement = message.lines().find_map(|line| line.split_once("run ALTER")).expect(&message).1;
    targets.execute(kind, &format!("ALTER{statement}"));
}

#[test]
fn a_dropped_or_renamed_column_that_the_target_requires_never_blocks_the_load_for_good() {
    const TABLE: &str =
        "CREATE TABLE t (id int PRIMARY KEY, dropped int NOT NULL, renamed varchar(9) NOT NULL)";
    for kind in DATABASES {
        let targets = Targets::new();
        let lab = &targets.lab;
        lab.source.sql(&format!("{TABLE}; INSERT INTO t VALUES (1, 1, 'a')"));
        targets.execute(kind, TABLE);
        let strict = job(&kind.to("t"));
        lab.run(&strict).succeeded();

        lab.source.sql("ALTER TABLE t DROP COLUMN dropped; INSERT INTO t VALUES (2, 'b')");
        follow_advice(&targets, kind, &lab.run(&strict).failed(1, &["`dropped`"]));
        lab.run(&strict).succeeded();
        assert_eq!(targets.rows(kind, "t", "id dropped renamed"), ["1|1|a", "2|-|b"]);

        let lenient = job(&format!("{}, drift: add", kind.to("t")));
        lab.source.sql("ALTER TABLE t RENAME renamed TO name");
        lab.run(&strict).failed(1, &["no column for `name`", "`drift`"]);
        lab.run(&lenient).succeeded();
        assert_eq!(targets.rows(kind, "t", "id renamed name"), ["1|a|a", "2|b|b"]);

        lab.source.sql("ALTER TABLE t RENAME id TO number");
        lab.run(&lenient).failed(1, &["primary key", "`id`", "drop the target table"]);
        targets.execute(kind, "DROP TABLE t");
        lab.run(&lenient).succeeded();

        lab.source.sql("ALTER TABLE t ALTER number TYPE text USING 'no. ' || number");
        lab.run(&lenient).failed(1, &["column `number`", "drop the target table"]);
        targets.execute(kind, "DROP TABLE t");
        lab.run(&lenient).succeeded();
        assert_eq!(targets.rows(kind, "t", "number name"), ["no. 1|a", "no. 2|b"]);
    }
}

#[test]
fn a_value_that_has_outgrown_the_target_stops_the_load_with_the_statement_that_makes_room() {
    for kind in [Kind::Postgres, Kind::Mysql] {
        let targets = Targets::new();
        let lab = &targets.lab;
        targets.mysql.sql("CREATE TABLE s (id int PRIMARY KEY, v varchar(3) CHARACTER SET latin1 NOT NULL)");
        let job = format!(
            "- {{ transfer: read, from: my, table: s }}\n- {{ load: copy, {}, type: upsert }}",
            kind.to("t")
        );
        lab.run(&job).succeeded();
        for change in [
            "MODIFY id bigint; INSERT INTO s VALUES (5000000000, 'abc')",
            "MODIFY v varchar(3) CHARACTER SET latin1; INSERT INTO s VALUES (1, NULL)",
            "MODIFY v varchar(5) CHARACTER SET utf8mb4; INSERT INTO s VALUES (2, 'ж')",
            "MODIFY v varchar(9) CHARACTER SET utf8mb4; INSERT INTO s VALUES (3, 'longer')",
        ] {
            targets.mysql.sql(&format!("ALTER TABLE s {change}"));
            let ran = lab.run(&job);
            // PostgreSQL has one character set for all columns, and gets MySQL's text without its length.
            if kind == Kind::Mysql || !change.contains("utf8mb4") {
                follow_advice(&targets, kind, &ran.failed(1, &[]));
                lab.run(&job).succeeded();
            }
        }
        assert_eq!(targets.rows(kind, "t", "id v"), ["1|-", "2|ж", "3|longer", "5000000000|abc"], "{kind:?}");
    }
}

#[test]
fn a_required_column_that_the_source_lacks_after_a_reset_comes_with_its_statement() {
    for kind in DATABASES {
        let targets = Targets::new();
        let lab = &targets.lab;
        lab.source
            .sql("CREATE TABLE t (id int PRIMARY KEY, since int NOT NULL); INSERT INTO t VALUES (1, 1)");
        let job = format!(
            "- {{ transfer: read, from: source, table: t, cursor: id }}\n- {{ load: copy, {}, type: upsert }}",
            kind.to("t")
        );
        lab.run(&job).succeeded();
        lab.source.sql("DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)");
        lab.cli(&["reset", "job.yaml"]).succeeded();
        follow_advice(&targets, kind, &lab.run(&job).failed(1, &["`since` needs a value"]));
        lab.run(&job).succeeded();
        assert_eq!(targets.rows(kind, "t", "id since"), ["1|1", "2|-"], "{kind:?}");
    }
}
