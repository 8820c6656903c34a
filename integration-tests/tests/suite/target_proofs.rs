//! A load proves that its target is the one that it wrote before.

mod drift;
mod earlier_rows;
mod pgbouncer;
mod sequences;
mod transient;

use std::process::Command;

use crate::lab::{DATABASES, Kind, Lab, Ran, Targets};

/// Runs a job of this name, whose cursor reads the source's table of that name into the table `t` of a target.
fn run(targets: &Targets, kind: Kind, job: &str) -> Ran {
    let file = format!("{job}.yaml");
    let steps = format!(
        "- {{ transfer: read, from: source, table: {job}, cursor: id }}\n- {{ load: t, {}, type: insert }}",
        kind.to("t")
    );
    targets.lab.write(&file, format!("name: {job}\nsteps:\n{steps}\n"));
    targets.lab.cli(&["run", &file, "--json"])
}

/// Adds the next row to the source's table `a`.
fn add_row(lab: &Lab) {
    lab.source.sql("INSERT INTO a SELECT coalesce(max(id), 0) + 1 FROM a");
}

fn with_sources() -> Targets {
    let targets = Targets::new();
    targets.lab.source.sql("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY); INSERT INTO a VALUES (1), (2)");
    targets
}

fn empty(targets: &Targets, kind: Kind) {
    targets.execute(kind, if kind == Kind::Sqlite { "DELETE FROM t" } else { "TRUNCATE t" });
}

#[track_caller]
fn assert_has_all_of_a(targets: &Targets, kind: Kind) {
    let ids = targets.lab.source.sql("SELECT id FROM a ORDER BY id::text");
    assert_eq!(targets.rows(kind, "t", "id").join("\n"), ids, "{kind:?}");
}

/// MySQL keeps the time at which a table was made in whole seconds.
fn await_later_second(targets: &Targets) {
    let is_later =
        "SELECT max(create_time) < now() FROM information_schema.tables WHERE table_schema = database()";
    crate::lab::eventually("the next second", || (targets.mysql.sql(is_later) == "1").then_some(()));
}

#[test]
fn a_target_that_was_replaced_or_emptied_stops_the_load_until_it_is_reset() {
    const NEW: &str = "CREATE TABLE fresh (id int PRIMARY KEY)";
    const SWAP: &str = "ALTER TABLE t RENAME TO former; ALTER TABLE fresh RENAME TO t; DROP TABLE former";
    for kind in DATABASES {
        let targets = with_sources();
        let lab = &targets.lab;
        run(&targets, kind, "a").succeeded();
        for mishap in [
            "DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY)".to_owned(),
            if kind == Kind::Sqlite { "DELETE FROM t" } else { "TRUNCATE t" }.to_owned(),
            format!("{NEW}; INSERT INTO fresh SELECT id + 100 FROM t; {SWAP}"),
            // An older backup of the table alone lacks the last batch.
            format!("{NEW}; INSERT INTO fresh SELECT id FROM t WHERE id < (SELECT max(id) FROM t); {SWAP}"),
        ] {
            if kind == Kind::Mysql {
                await_later_second(&targets);
            }
            targets.execute(kind, &mishap);
            add_row(lab);
            let ran = run(&targets, kind, "a")
                .failed(1, &["lacks earlier rows", "empty the target table", "reset"]);
            assert_eq!(ran.step("t")["error"]["code"], "ledger_mismatch", "{kind:?}: {mishap}");

            empty(&targets, kind);
            lab.cli(&["reset", "a.yaml"]).succeeded();
            run(&targets, kind, "a").succeeded();
            assert_has_all_of_a(&targets, kind);
        }
    }
}

#[test]
fn a_job_stops_when_another_has_filled_their_lost_table_again() {
    for kind in DATABASES {
        let targets = with_sources();
        let lab = &targets.lab;
        // The other job's rows are both the first and the last, and it comes back with more.
        lab.source.sql("INSERT INTO b VALUES (0), (100)");
        run(&targets, kind, "b").succeeded();
        run(&targets, kind, "a").succeeded();
        lab.source.sql("INSERT INTO b SELECT generate_series(50, 60)");

        targets.execute(kind, "DROP TABLE t");
        lab.cli(&["reset", "b.yaml"]).succeeded();
        run(&targets, kind, "b").succeeded();
        add_row(lab);
        run(&targets, kind, "a").failed(1, &["lacks earlier rows", "reset"]);

        lab.cli(&["reset", "a.yaml"]).succeeded();
        run(&targets, kind, "a").succeeded();
        run(&targets, kind, "b").succeeded();
        assert_eq!(targets.rows(kind, "t", "id").len(), 16, "{kind:?}");
    }
}

#[test]
fn maintenance_of_the_target_stops_no_load() {
    let postgres = [
        "VACUUM FULL",
        "CLUSTER t USING t_pkey",
        "ALTER TABLE t ADD COLUMN luck float8 DEFAULT random()",
        "DELETE FROM t WHERE id > 1; VACUUM FULL t",
    ];
    let mysql = [
        "OPTIMIZE TABLE t",
        "ALTER TABLE t ADD COLUMN note text",
        "DELETE FROM t WHERE id = 1; ALTER TABLE t FORCE",
    ];
    let sqlite = ["VACUUM", "ALTER TABLE t ADD COLUMN note text", "DELETE FROM t WHERE id = 1; VACUUM"];
    for (kind, chores) in [(Kind::Postgres, &postgres[..]), (Kind::Mysql, &mysql), (Kind::Sqlite, &sqlite)] {
        let targets = with_sources();
        run(&targets, kind, "a").succeeded();
        for chore in chores {
            if kind == Kind::Mysql {
                await_later_second(&targets);
            }
            targets.execute(kind, chore);
            add_row(&targets.lab);
            assert_eq!(run(&targets, kind, "a").succeeded().step("t")["inserted"], 1, "{chore}");
        }
    }
}

#[test]
fn rows_that_a_delete_load_removes_are_no_loss_and_hide_none() {
    for kind in DATABASES {
        let targets = with_sources();
        let lab = &targets.lab;
        let delete = |ids: &str| targets.load_csv(kind, &format!("id\n{ids}"), "type: delete").succeeded();
        run(&targets, kind, "a").succeeded();
        delete("1\n2\n");
        add_row(lab);
        add_row(lab);
        run(&targets, kind, "a").succeeded();
        assert_eq!(targets.rows(kind, "t", "id"), ["3", "4"], "{kind:?}");

        delete("3\n");
        empty(&targets, kind);
        delete("4\n");
        run(&targets, kind, "a").failed(1, &["lacks earlier rows"]);
    }
}

#[test]
fn a_target_that_must_be_empty_may_be_emptied_after_each_batch() {
    let targets = with_sources();
    let load = |kind: Kind| {
        format!("\n- {{ load: {}, {}, type: insert, require_empty: true }}", kind.name(), kind.to("t"))
    };
    let job =
        format!("- {{ transfer: read, from: source, table: a, cursor: id }}{}", DATABASES.map(load).concat());
    targets.lab.run(&job).succeeded();
    DATABASES.iter().for_each(|kind| empty(&targets, *kind));
    add_row(&targets.lab);
    targets.lab.run(&job).succeeded();
    DATABASES.iter().for_each(|kind| assert_eq!(targets.rows(*kind, "t", "id"), ["3"], "{kind:?}"));
}

#[test]
fn a_database_that_is_restored_with_its_ledger_goes_on_and_a_table_alone_does_not() {
    let targets = with_sources();
    let lab = &targets.lab;
    let dump = |more: &[&str]| {
        let program = format!("{}/pg_dump", std::env::var("ROWFERRY_PG_BIN").unwrap());
        let output =
            Command::new(program).args(["--clean", "-d", &lab.target.url()]).args(more).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    run(&targets, Kind::Postgres, "a").succeeded();
    lab.target.sql(&dump(&[]));
    let older = dump(&["--table", "t"]);
    add_row(lab);
    run(&targets, Kind::Postgres, "a").succeeded();
    assert_has_all_of_a(&targets, Kind::Postgres);

    lab.target.sql(&older);
    run(&targets, Kind::Postgres, "a").failed(1, &["restored by itself"]);
}

#[test]
fn an_unlogged_table_takes_all_rows_but_not_only_new_ones() {
    let targets = with_sources();
    let lab = &targets.lab;
    lab.target.sql(
        "CREATE TABLE t (id int) PARTITION BY RANGE (id); CREATE UNLOGGED TABLE part PARTITION OF t DEFAULT",
    );
    run(&targets, Kind::Postgres, "a").failed(1, &["unlogged", "SET LOGGED"]);
    lab.run("- { transfer: read, from: source, table: b }\n- { load: t, to: target, type: replace }")
        .succeeded();
    lab.target.sql("ALTER TABLE part SET LOGGED");
    run(&targets, Kind::Postgres, "a").succeeded();
    assert_has_all_of_a(&targets, Kind::Postgres);
}

#[test]
fn a_user_who_may_only_insert_loads_and_still_notices_a_truncate() {
    let targets = with_sources();
    let Targets { lab, mysql } = &targets;
    for kind in [Kind::Postgres, Kind::Mysql] {
        lab.run(&format!(
            "- {{ transfer: read, from: source, table: b }}\n- {{ load: t, {}, type: insert }}",
            kind.to("t")
        ))
        .succeeded();
    }
    let user = format!("inserter_{}", lab.target.name);
    let password = crate::lab::PASSWORD;
    let grants =
        format!("GRANT INSERT ON t TO {user}; GRANT SELECT, INSERT, UPDATE ON _rowferry_loads TO {user}");
    lab.target.sql(&format!("CREATE USER {user} PASSWORD '{password}'; {grants}"));
    mysql.sql(&format!("CREATE USER {user} IDENTIFIED BY '{password}'; {grants}"));
    let [pg, my] = [lab.target.url(), mysql.url()].map(|url| url.replace("owner", &user));
    lab.declare(&format!("pg: {{ url: '{pg}', writable: true }}\nmy: {{ url: '{my}', writable: true }}"));
    let job = "- { transfer: new, from: source, table: a, cursor: id }
- { load: pg, to: pg, table: t, type: insert }\n- { load: my, to: my, table: t, type: insert }";
    lab.run(job).succeeded();
    lab.target.sql("VACUUM FULL t");
    add_row(lab);
    lab.run(job).succeeded();
    assert_has_all_of_a(&targets, Kind::Postgres);
    assert_has_all_of_a(&targets, Kind::Mysql);

    lab.target.sql("TRUNCATE t");
    lab.run(job).failed(1, &["was emptied"]);
}

#[test]
fn the_ledger_is_found_when_schemas_come_and_go() {
    let lab = Lab::new();
    lab.target.sql("CREATE SCHEMA sales; CREATE SCHEMA billing");
    lab.source.sql("CREATE SCHEMA sales; CREATE SCHEMA billing; CREATE TABLE sales.t (id int PRIMARY KEY); INSERT INTO sales.t VALUES (1)");
    let job = "- { transfer: read, from: source, tables: ['*.t'], cursor: id }
- { load: copy, to: target, table: '{schema}.{table}', type: insert }";
    lab.run(job).succeeded();
    lab.source.sql("CREATE TABLE billing.t (id int PRIMARY KEY); INSERT INTO billing.t VALUES (1); INSERT INTO sales.t VALUES (2)");
    lab.run(job).succeeded();
    lab.source.sql("DROP TABLE sales.t; INSERT INTO billing.t VALUES (2)");
    lab.run(job).succeeded();
    assert_eq!(lab.target.sql("SELECT id FROM sales.t UNION ALL SELECT id FROM billing.t"), "1\n2\n1\n2");
    assert!(!lab.target.has_table("billing._rowferry_loads"));
}

#[test]
fn old_partitions_may_go_but_not_the_rows_of_the_newest() {
    let day = |id: i32| format!("'2024-01-0{id}'");
    for (key, bounds) in [("id", [2, 3, 4].map(|id| id.to_string())), ("day", [2, 3, 4].map(day))] {
        let targets = with_sources();
        let lab = &targets.lab;
        let [two, three, four] = bounds;
        lab.source.sql("ALTER TABLE a ADD day timestamptz GENERATED ALWAYS AS (to_timestamp(1704024000 + id * 86400)) STORED");
        lab.target.sql(&format!(
            "CREATE TABLE t (id int, day timestamptz) PARTITION BY RANGE ({key});
            CREATE TABLE future PARTITION OF t FOR VALUES FROM ({four}) TO (MAXVALUE);
            CREATE TABLE newest PARTITION OF t FOR VALUES FROM ({three}) TO ({four});
            CREATE TABLE old PARTITION OF t FOR VALUES FROM ({two}) TO ({three});
            CREATE TABLE oldest PARTITION OF t FOR VALUES FROM (MINVALUE) TO ({two});
            CREATE TABLE rest PARTITION OF t DEFAULT"
        ));
        add_row(lab);
        run(&targets, Kind::Postgres, "a").succeeded();
        for chore in ["TRUNCATE oldest", "DROP TABLE oldest", "VACUUM FULL t", "TRUNCATE future, rest"] {
            lab.target.sql(chore);
            run(&targets, Kind::Postgres, "a").succeeded();
        }
        lab.target.sql("TRUNCATE newest");
        add_row(lab);
        run(&targets, Kind::Postgres, "a").failed(1, &["newest partition", "reset"]);

        empty(&targets, Kind::Postgres);
        lab.cli(&["reset", "a.yaml"]).succeeded();
        run(&targets, Kind::Postgres, "a").succeeded();
        assert_has_all_of_a(&targets, Kind::Postgres);
    }
}
