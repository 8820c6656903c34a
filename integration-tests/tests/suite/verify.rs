//! `verify` finds what differs, and only that; `--repair` mends it or says why not.

use serde_json::{Value, json};

use crate::lab::{DATABASES, Kind, Lab, Ran, TARGETS, Targets};

fn verify(lab: &Lab, more: &[&str]) -> Ran {
    lab.cli(&[&["verify", "job.yaml", "--json"], more].concat())
}

/// The comparisons, after this exit status.
#[track_caller]
fn found(ran: &Ran, status: i32) -> Vec<Value> {
    assert_eq!(ran.status, Some(status), "{}\n{}", ran.stderr, ran.stdout);
    ran.json()["comparisons"].as_array().unwrap().clone()
}

fn figures(comparison: &Value) -> String {
    ["verdict", "missing", "extra", "changed"]
        .map(|key| comparison[key].to_string().replace('"', ""))
        .join(" ")
}

#[test]
fn every_target_is_compared_by_value_through_the_job_and_repaired() {
    let targets = Targets::new();
    let lab = &targets.lab;
    lab.source.sql(
        r#"CREATE TABLE t (id int PRIMARY KEY, name text, price numeric(8,2), loose numeric, ratio real, yes bool, day date,
            at timestamptz, token uuid, doc json, code char(4), bytes bytea);
        INSERT INTO t SELECT n, nullif('né ' || n, 'né 7'), n / 4.0, n * 1.50, n / 3.0, n % 2 = 0, date '2020-01-01' + n,
            timestamptz '2020-01-01 12:00:00.25+02' + n * interval '1h', md5(n::text)::uuid, '{"b": 1.0,  "a": [2]}', 'ab', int4send(n)
        FROM generate_series(1, 3000) n"#,
    );
    let loads = TARGETS.map(|kind| {
        format!(
            "- {{ load: {}, {}, type: upsert, columns: {{ title: name, seen: now() }} }}",
            kind.name(),
            kind.to("t")
        )
    });
    let job = format!(
        "- {{ transfer: read, from: source, table: t, where: id <> 5 }}\n- {{ map: m, set: {{ double: loose * 2 }}, where: id <> 6 }}\n{}",
        loads.join("\n")
    );
    lab.run(&job).succeeded();
    for comparison in found(&verify(lab, &[]), 0) {
        assert_eq!([&comparison["source_rows"], &comparison["target_rows"]], [2998, 2998]);
        assert!(comparison["notes"][0].as_str().unwrap().contains("`seen`"));
    }

    for kind in DATABASES {
        targets.execute(
            kind,
            "UPDATE t SET price = 2.51, title = NULL WHERE id = 10; UPDATE t SET id = 5 WHERE id = 20",
        );
    }
    for comparison in &found(&verify(lab, &[]), 1)[..3] {
        assert_eq!(
            (figures(comparison), &comparison["source_moved"]),
            ("different 1 1 1".into(), &json!(false))
        );
        assert_eq!(
            comparison["differences"],
            json!([
                { "kind": "extra", "key": { "id": "5" }, "columns": {} },
                { "kind": "changed", "key": { "id": "10" }, "columns": { "price": { "source": "2.50", "target": "2.51" }, "title": { "source": "né 10", "target": null } } },
                { "kind": "missing", "key": { "id": "20" }, "columns": {} },
            ])
        );
    }
    let text = lab.cli(&["verify", "job.yaml", "sqlite"]).stdout;
    assert!(
        text.contains("changed id = 10; price is 2.51 in the target, not 2.50") && !text.contains("mysql"),
        "{text}"
    );

    lab.source.sql(
        "DELETE FROM t WHERE id = 1; UPDATE t SET doc = '{}' WHERE id = 2; INSERT INTO t (id) VALUES (0)",
    );
    let repaired = found(&verify(lab, &["--repair"]), 0);
    assert_eq!(
        Vec::from_iter(repaired.iter().map(figures)),
        [["repaired 2 2 2"; 3].as_slice(), &["repaired 1 1 1"; 2]].concat()
    );
    assert_eq!(repaired[0]["source_moved"], true);
    found(&verify(lab, &[]), 0).iter().for_each(|comparison| assert_eq!(comparison["verdict"], "equal"));
    let expected =
        lab.source.sql("SELECT id || '|' || coalesce(name, '-') FROM t WHERE id NOT IN (5, 6) ORDER BY 1");
    for kind in TARGETS {
        assert_eq!(targets.rows(kind, "t", "id title").join("\n"), expected, "{kind:?}");
    }
    lab.run(&job).succeeded();
    assert_eq!(targets.rows(Kind::Parquet, "t", "id").len(), 2998);
}

#[test]
fn one_cent_is_found_across_hosts_with_few_bytes_and_each_agent_has_its_own_rows() {
    let lab = Lab::fleet(&["ship-1", "ship-2"]);
    lab.source.sql("CREATE TABLE t AS SELECT n AS id, (n / 7.0)::numeric(12,2) AS amount, md5(n::text) AS note FROM generate_series(1, 60000) n; ALTER TABLE t ADD PRIMARY KEY (id)");
    let sent = lab.run_on_fleet("- { transfer: read, agent: 'ship-*', from: source, table: t }\n- { load: t, to: target, type: replace }").succeeded().step("read")["wire_bytes"].as_u64().unwrap();
    lab.target.sql("UPDATE t SET amount = amount + 0.01 WHERE id = 777 AND _agent = 'ship-2'");

    let ran = lab.cli(&["verify", "job", "--json", "--repair"]);
    let comparisons = found(&ran, 0);
    assert_eq!(Vec::from_iter(comparisons.iter().map(figures)), ["equal 0 0 0", "repaired 0 0 1"]);
    assert_eq!(comparisons[1]["differences"][0]["key"], json!({ "_agent": "ship-2", "id": "777" }));
    assert!((1..sent / 40).contains(&ran.json()["wire_bytes"].as_u64().unwrap()), "{sent} {}", ran.stdout);
    assert_eq!(lab.target.sql("SELECT count(*), count(DISTINCT (id, amount)) FROM t"), "120000|60000");
    crate::lab::eventually("the work store to be empty", || {
        lab.files_in("hub/work").is_empty().then_some(())
    });
}

#[test]
fn tables_without_a_key_and_dimensions_are_compared_and_what_cannot_be_done_is_said() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE t AS SELECT * FROM (VALUES (1, 'a'), (1, 'a'), (2, NULL)) v (id, name); CREATE VIEW once AS SELECT DISTINCT * FROM t");
    let job = "- { transfer: t, from: source, table: t }
- { load: bag, to: target, type: replace }
- { load: text, to: files, file: t.csv, type: replace }
- { transfer: once, from: source, table: once }
- { load: dim, to: target, type: scd, key: [id] }
- { load: numbered, to: target, type: replace, script: 'V.n = (V.n or 0) + 1; O.id = V.n' }
- { map: sums, sql: select count(*) as n from t }
- { load: summed, to: target, type: replace }";
    lab.run(job).succeeded();
    lab.source.sql("UPDATE t SET name = 'b' WHERE id = 2");
    lab.run(job).succeeded();
    let all = found(&verify(&lab, &[]), 3);
    assert_eq!(
        Vec::from_iter(all.iter().map(|one| &one["verdict"])),
        ["equal", "equal", "equal", "unjudged", "unjudged"]
    );
    assert!(
        all[3]["reason"].as_str().unwrap().contains("uses `V`")
            && all[4]["reason"].as_str().unwrap().contains("`sql` of map `sums`")
    );

    lab.target.sql("DELETE FROM bag WHERE ctid = (SELECT min(ctid) FROM bag WHERE id = 1); UPDATE dim SET name = 'x' WHERE id = 2");
    lab.write("files/t.csv", "id,name\n1,a\n1,a\n2,\n");
    let all = found(&verify(&lab, &["--repair"]), 1);
    assert_eq!(
        Vec::from_iter(all[..3].iter().map(figures)),
        ["repaired 1 0 0", "different 1 1 0", "different 0 0 1"]
    );
    assert!(
        all[1]["reason"].as_str().unwrap().contains("text file")
            && all[2]["reason"].as_str().unwrap().contains("history")
    );
    assert_eq!(lab.target.dump("TABLE bag"), lab.source.dump("TABLE t"));

    lab.target.sql("INSERT INTO bag VALUES (1, 'a'); DROP TABLE dim");
    let all = found(&verify(&lab, &["--repair"]), 1);
    assert!(
        figures(&all[0]) == "different 0 1 0" && all[0]["reason"].as_str().unwrap().contains("without a key")
    );
    assert!(all[2]["reason"].as_str().unwrap().contains("does not exist"));
    verify(&lab, &["bga"]).failed(2, &["no load `bga`"]);
}

#[test]
fn a_repair_is_one_transaction_and_never_makes_a_later_run_load_twice() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE a (id int PRIMARY KEY, n int); CREATE TABLE b (LIKE a INCLUDING ALL); INSERT INTO a VALUES (1, 1); INSERT INTO b VALUES (1, 1)");
    let job = "- { transfer: changes, from: source, tables: ['public.*'], mode: journal }
- { load: copy, to: target, type: apply }
- { transfer: new, from: source, table: a, cursor: id }
- { load: added, to: target, type: insert }";
    lab.run(job).succeeded();
    lab.target.sql("UPDATE a SET n = 0; UPDATE b SET n = 0; UPDATE added SET n = 0; ALTER TABLE b ADD CONSTRAINT never CHECK (n = 0)");
    let all = found(&verify(&lab, &["--repair"]), 1);
    assert_eq!(
        Vec::from_iter(all.iter().map(figures)),
        ["different 0 0 1", "different 0 0 1", "repaired 0 0 1"]
    );
    assert!(
        all[0]["error"]["message"].as_str().unwrap().contains("never") && all[0]["source_moved"] == false
    );
    assert_eq!(lab.target.sql("SELECT a.n, added.n FROM a, added"), "0|1");

    lab.target.sql("ALTER TABLE b DROP CONSTRAINT never");
    lab.source.sql("INSERT INTO a VALUES (2, 2)");
    let all = found(&verify(&lab, &["--repair"]), 1);
    assert_eq!(
        Vec::from_iter(all.iter().map(figures)),
        ["repaired 1 0 1", "repaired 0 0 1", "different 1 0 0"]
    );
    assert!(
        all[0]["source_moved"] == true && all[2]["reason"].as_str().unwrap().contains("run the job first")
    );
    lab.run(job).succeeded();
    assert_eq!(found(&verify(&lab, &[]), 0).len(), 3);
}

#[test]
fn a_repair_waits_for_a_change_of_key_that_leaves_a_large_value_out() {
    let lab = Lab::new();
    lab.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, b text); ALTER TABLE t ALTER b SET STORAGE EXTERNAL;
         INSERT INTO t VALUES (1, repeat('x', 9000))",
    );
    let steps =
        "- { transfer: read, from: source, table: t, mode: journal }\n- { load: t, to: target, type: apply }";
    lab.run(steps).succeeded();
    lab.source.sql("UPDATE t SET id = 5; INSERT INTO t VALUES (1, 'new')");
    let refused = lab.cli(&["verify", "job.yaml", "--repair", "--json"]).json();
    assert!(refused["comparisons"][0]["reason"].as_str().unwrap().contains("run the job first"), "{refused}");
    lab.run(steps).succeeded();
    assert_eq!(lab.target.sql("SELECT id, length(b) FROM t ORDER BY id"), "1|3\n5|9000");
}
