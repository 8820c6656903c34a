//! What a target does when a journal reads a table again, because its columns have changed.

use crate::lab::{DATABASES, Targets};

fn job(load: &str) -> String {
    format!(
        "- {{ transfer: log, from: source, table: t, mode: journal }}\n- {{ load: copy, {load}, type: apply }}"
    )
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
        let ran = lab.run(&strict).failed(1, &["`dropped`", "run `ALTER TABLE"]);
        let message = ran.step("copy")["error"]["message"].as_str().unwrap().to_owned();
        targets.execute(kind, message.split_once("run `").unwrap().1.rsplit_once('`').unwrap().0);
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
