//! The suite that every target passes. `load_model.rs` adds random sequences of every load type.

use serde_json::{Value, json};

use crate::lab::{DATABASES, Kind, Ran, TARGETS, Targets, read_file};

impl Targets {
    /// Loads CSV text into `t`.
    pub(crate) fn load_csv(&self, kind: Kind, csv: &str, keys: &str) -> Ran {
        self.lab.write("files/in.csv", csv);
        self.lab.run(&format!(
            "- {{ transfer: read, from: files, files: in.csv }}\n- {{ load: {}, {}, {keys} }}",
            kind.name(),
            kind.to("t")
        ))
    }

    /// The row, column and record of each reject of a run.
    pub(crate) fn rejects(&self, ran: &Ran) -> Vec<Value> {
        self.lab
            .rejects(ran)
            .iter()
            .map(|reject| json!([reject["row"], reject["column"], reject["record"]]))
            .collect()
    }
}

#[test]
fn a_null_key_or_a_repeated_one_stops_a_keyed_load_and_nothing_is_lost() {
    let targets = Targets::new();
    for kind in TARGETS {
        targets.load_csv(kind, "id,v\n9,old\n", "type: insert").succeeded();
        let far_apart: String = (10..9000).map(|id| format!("{id},x,1\n")).collect();
        for (rows, keys, words) in [
            ("1,a,1\n,b,1\n".into(), "type: upsert, key: [id]", &["column `id`", "row 2", "NULL"][..]),
            (
                format!("9,first,1\n{far_apart}9,second,2\n"),
                "type: upsert, key: [id]",
                &["rows 1 and 8992", "same key (id)", "`latest_by`"],
            ),
            (
                "9,first,1\n9,second,1\n".into(),
                "type: update, key: [id], latest_by: seen",
                &["rows 1 and 2", "the same `seen`"],
            ),
            ("9,a,1\n".into(), "type: delete", &["primary key", "`key`"]),
            ("9,a,1\n".into(), "type: update, key: [idd]", &["did you mean `id`?"]),
            ("9,a,1\n".into(), "type: scd, key: [id]", &["no column `valid_from`"]),
            (String::new(), "type: replace", &["would empty the target", "allow_empty"]),
        ] {
            targets
                .load_csv(kind, &format!("id,v,seen\n{rows}"), &format!("drift: ignore, {keys}"))
                .failed(1, words);
        }
        assert_eq!(targets.rows(kind, "t", "id v"), ["9|old"], "{kind:?}");
    }
}

#[test]
fn drift_adds_a_column_and_an_unlinked_one_keeps_its_value() {
    let targets = Targets::new();
    for kind in TARGETS {
        targets.load_csv(kind, "id,v\n1,a\n", "type: upsert, key: [id]").succeeded();
        targets
            .load_csv(kind, "id,v,w\n2,b,x\n", "type: insert")
            .failed(1, &["no column for `w`", "`drift`"]);
        targets.load_csv(kind, "id,v,w\n2,b,x\n", "type: insert, drift: add").succeeded();
        targets
            .load_csv(
                kind,
                "ID,v,w\n1,new,y\n3,c,z\n",
                "type: upsert, key: [id], columns: { v: null, w: upper(w) }",
            )
            .succeeded();
        assert_eq!(targets.rows(kind, "t", "id v w"), ["1|a|Y", "2|b|x", "3|-|Z"], "{kind:?}");
    }
}

#[test]
fn an_undated_dimension_chains_its_versions_by_the_time_of_each_load() {
    let targets = Targets::new();
    for kind in TARGETS {
        for value in ["", "a", "b", "", ""] {
            targets
                .load_csv(kind, &format!("id,v\n1,{value}\n"), "type: scd, key: [id], scd: { version: n }")
                .succeeded();
        }
        assert_eq!(
            targets.rows(kind, "t", "n v is_current"),
            ["1|-|0", "2|a|0", "3|b|0", "4|-|1"],
            "{kind:?}"
        );
        let [starts, ends] =
            ["valid_from", "valid_to"].map(|column| targets.rows(kind, "t", &format!("n {column}")));
        assert!(
            (0..3).all(|n| ends[n][2..] == starts[n + 1][2..] && starts[n][2..] < ends[n][2..]),
            "{starts:?} {ends:?}"
        );
    }
}

#[test]
fn a_schema_gives_a_new_target_its_columns_in_order_with_their_defaults() {
    let targets = Targets::new();
    let avsc = json!({ "type": "record", "name": "Order", "namespace": "shop", "doc": "kept", "fields": [
        { "name": "at", "type": { "type": "long", "logicalType": "timestamp-millis" } },
        { "name": "id", "type": "int" },
        { "name": "price", "type": { "type": "fixed", "name": "Money", "size": 8, "logicalType": "decimal", "precision": 9, "scale": 2 } },
        { "name": "state", "type": { "type": "enum", "name": "State", "symbols": ["OPEN", "PAID"] }, "default": "PAID" },
        { "name": "token", "type": [{ "type": "string", "logicalType": "uuid" }, "null"] },
        { "name": "note", "type": "string", "default": "it's \\ none" },
        { "name": "due", "type": { "type": "int", "logicalType": "date" }, "default": 20000 },
        { "name": "seen", "type": "boolean", "default": true },
    ]});
    targets.lab.write("order.avsc", avsc.to_string());
    let (token, header) = ("0f8fad5b-d9cb-469f-a165-70867728950e", "id,price,at,token");
    for kind in TARGETS {
        let load = |row: &str, keys| {
            targets.load_csv(
                kind,
                &format!("{header}\n{row}\n"),
                &format!("schema: order.avsc, key: [id], {keys}"),
            )
        };
        load(&format!("1,2.55,2025-01-01T10:00:00.250Z,{token}"), "type: insert").succeeded();
        load("2,0.01,2025-01-01T10:00:00Z,", "type: upsert").succeeded();
        load("3,0.001,2025-01-01T10:00:00Z,", "type: insert").failed(1, &["column `price`", "row 1"]);
        let expected = [
            format!("1|2.55|PAID|{token}|it's \\ none|2024-10-04|1"),
            "2|0.01|PAID|-|it's \\ none|2024-10-04|1".into(),
        ];
        assert_eq!(targets.rows(kind, "t", "id price state token note due seen"), expected, "{kind:?}");
    }
    let file = read_file(&targets.lab.path("files/t.avro"));
    assert_eq!(
        (&file["columns"]["at"], &file["rows"][0]["at"]),
        (&avsc["fields"][0]["type"], &json!("2025-01-01 10:00:00.250000+00:00"))
    );
    assert_eq!((&file["name"], &file["order"][0]), (&json!("shop.Order"), &json!("at")));
    for (row, column) in
        [("3,1,2025-01-01T10:00:00.0001Z,OPEN", "`at`"), ("3,1,2025-01-01T10:00:00Z,paid", "`state`")]
    {
        targets
            .load_csv(Kind::Avro, &format!("id,price,at,state\n{row}\n"), "type: insert")
            .failed(1, &[column, "row 1"]);
    }

    targets.execute(Kind::Postgres, "DROP TABLE t");
    targets
        .load_csv(
            Kind::Postgres,
            "a,b\n1,2\n",
            "type: insert, schema: { b: 'numeric(5,1)', a: smallint not null, c: date }",
        )
        .succeeded();
    assert_eq!(targets.lab.target.definition("t"), "b numeric(5,1), a smallint not null, c date");
}

#[test]
fn a_transient_target_lasts_for_its_run_and_never_takes_a_table_that_is_not_its_own() {
    let targets = Targets::new();
    targets.lab.write("files/in.csv", "id\n1\n2\n");
    for kind in TARGETS {
        let back = kind.to("passing").replace("to:", "from:").replace("file:", "files:");
        let run = |filter: &str| {
            targets.lab.run(&format!(
                "- {{ transfer: read, from: files, files: in.csv }}\n- {{ load: stage, {}, type: insert, transient: true }}
- {{ transfer: back, {back}, where: {filter}, after: [stage] }}\n- {{ load: out, to: files, file: out.csv, type: replace }}",
                kind.to("passing")
            ))
        };
        assert_eq!(run("id > 1").succeeded().step("stage")["inserted"], 2);
        assert!(targets.lab.read("files/out.csv") == "id\n2\n" && !targets.has(kind, "passing"), "{kind:?}");
        run("typo > 1").failed(1, &["typo"]);
        assert!(!targets.has(kind, "passing"), "{kind:?}");

        targets
            .lab
            .run(&format!(
                "- {{ transfer: read, from: files, files: in.csv }}\n- {{ load: stage, {}, type: insert }}",
                kind.to("passing")
            ))
            .succeeded();
        run("id > 1").failed(1, &["not this step's own"]);
        assert_eq!(targets.rows(kind, "passing", "id"), ["1", "2"]);
    }
}

#[test]
fn bad_rows_are_kept_aside_up_to_the_limit_and_past_it_the_target_is_untouched() {
    let targets = Targets::new();
    let csv = "id,n,d\n1,5,1\n,6,1\n3,x,1\n4,8,0\n5,9,1\n";
    for kind in TARGETS {
        let keys = |limit| {
            format!(
                "type: upsert, key: [id], schema: {{ id: int, n: int, q: int }}, columns: {{ q: 10 / d }}, on_error: {{ reject: {limit} }}"
            )
        };
        targets.load_csv(kind, "id,n,d\n1,0,1\n", &keys(2)).succeeded();
        let past = targets
            .load_csv(kind, csv, &keys(2))
            .failed(1, &["more bad rows than 2", "`rowferry runs rejects`"]);
        assert_eq!(
            (targets.rejects(&past).len(), targets.rows(kind, "t", "id n")),
            (2, vec!["1|0".to_owned()])
        );

        let ran = targets.load_csv(kind, csv, &keys(3)).succeeded();
        assert_eq!(
            ["read", "written", "rejected", "inserted", "updated"]
                .map(|count| ran.step(&kind.name())[count].clone()),
            [5, 2, 3, 1, 1]
        );
        assert_eq!(targets.rows(kind, "t", "id n q"), ["1|5|10", "5|9|10"], "{kind:?}");
        let expected = [
            json!([2, "id", { "id": null, "n": "6", "d": "1" }]),
            json!([3, "n", { "id": "3", "n": "x", "d": "1" }]),
            json!([4, null, { "id": "4", "n": "8", "d": "0" }]),
        ];
        assert_eq!(targets.rejects(&ran), expected, "{kind:?}");
        let plain = targets
            .load_csv(kind, "id,n\n7,y\n8,1\n", "type: insert, on_error: { reject: 1 }")
            .succeeded()
            .step(&kind.name());
        assert_eq!((&plain["inserted"], &plain["rejected"]), (&json!(1), &json!(1)));
    }
}

#[test]
fn rows_that_a_constraint_refuses_are_found_among_thousands() {
    let targets = Targets::new();
    let refused = [(700, "700,-1,1"), (4096, "4096,1,1"), (9000, "9000,9000,77")];
    let line = |id| {
        refused.iter().find(|row| row.0 == id).map_or(format!("{id},{id},1\n"), |row| format!("{}\n", row.1))
    };
    let csv = format!("id,n,parent\n{}", (1..=9000).map(line).collect::<String>());
    for kind in DATABASES {
        targets.execute(
            kind,
            "CREATE TABLE parents (id int PRIMARY KEY); INSERT INTO parents VALUES (1);
            CREATE TABLE t (id int PRIMARY KEY, n int UNIQUE CHECK (n > 0), parent int, valid_from date, valid_to date, is_current boolean,
                FOREIGN KEY (parent) REFERENCES parents (id))",
        );
        for keys in ["type: insert", "type: upsert", "type: scd"] {
            let ran = targets.load_csv(kind, &csv, &format!("{keys}, on_error: {{ reject: 3 }}")).succeeded();
            assert_eq!(
                targets.rejects(&ran).iter().map(|reject| reject[0].clone()).collect::<Vec<_>>(),
                [700, 4096, 9000],
                "{kind:?} {keys}"
            );
            assert_eq!(
                (ran.step(&kind.name())["inserted"].clone(), targets.rows(kind, "t", "id").len()),
                (json!(8997), 8997)
            );
            targets.execute(kind, "DELETE FROM t");
        }
    }
}

#[test]
fn a_version_from_the_past_is_a_bad_row_and_no_rejected_row_is_closed_as_missing() {
    let targets = Targets::new();
    for kind in TARGETS {
        let load = |rows: &str, more| {
            targets.load_csv(
                kind,
                &format!("id,v,at\n{rows}"),
                &format!("type: scd, key: [id], scd: {{ effective: at{more} }}, on_error: {{ reject: 5 }}"),
            )
        };
        load("1,a,2025-02-01\n2,a,2025-02-01\n", "").succeeded();
        load("1,b,2025-01-01\n2,b,2025-03-01\n", ", close_missing: true")
            .failed(1, &["were rejected", "erase"]);
        let ran = load("1,b,2025-01-01\n2,b,2025-03-01\n", "").succeeded();
        assert_eq!(targets.rejects(&ran), [json!([1, "at", { "id": "1", "v": "b", "at": "2025-01-01" }])]);
        assert_eq!(
            targets.rows(kind, "t", "id v valid_to"),
            ["1|a|-", "2|a|2025-03-01", "2|b|-"],
            "{kind:?}"
        );
    }
}

#[test]
fn new_rows_never_go_into_a_target_that_has_lost_the_earlier_ones_or_has_them_from_lost_state() {
    let targets = Targets::new();
    for kind in TARGETS {
        let run = |rows: &str| {
            targets.lab.write("files/in.csv", format!("id\n{rows}"));
            let steps = format!(
                "- {{ transfer: read, from: files, files: in.csv, cursor: id }}\n- {{ load: {}, {}, type: upsert, key: [id] }}",
                kind.name(),
                kind.to("t")
            );
            targets.lab.run(&steps)
        };
        let forget = || std::fs::remove_dir_all(targets.lab.path(".rowferry")).unwrap();
        run("1\n").succeeded();
        match kind {
            Kind::Avro | Kind::Parquet => {
                std::fs::remove_file(targets.lab.path(&format!("files/t.{}", kind.name()))).unwrap()
            }
            _ => targets.execute(kind, "DROP TABLE t"),
        }
        run("1\n2\n").failed(1, &["lacks batch 1", "`rowferry reset`"]);
        let reset = targets.lab.cli(&["reset", "job.yaml", "--json"]).succeeded();
        assert_eq!(reset.json()["dropped_rows"], 1);
        assert!(reset.stderr.contains("dropped 1 row from"), "{reset:?}");
        run("1\n2\n").succeeded();

        forget();
        run("1\n2\n3\n").failed(1, &["position is not here"]);
        forget();
        targets.lab.cli(&["reset", "job.yaml", "--to", "2"]).succeeded();
        assert_eq!(run("1\n2\n3\n").succeeded().step("read")["read"], 1);
        assert_eq!(targets.rows(kind, "t", "id"), ["1", "2", "3"], "{kind:?}");
        forget();
    }
}
