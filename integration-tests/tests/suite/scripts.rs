//! Scripts on transfers and on loads.

mod exact;

use serde_json::{Value, json};

use crate::lab::{Lab, Ran, TARGETS, Targets, eventually};

/// The key `script`, in a flow mapping.
fn script(lua: &str) -> String {
    format!("script: {}", json!(lua))
}

impl Lab {
    /// Copies `t` through a script.
    fn scripted(&self, lua: &str, more: &str) -> Ran {
        self.run(&format!("- {{ transfer: read, from: source, table: t, {}, {more} }}\n- {{ load: t, to: target, type: replace }}", script(lua)))
    }
}

#[test]
fn each_operation_fills_the_buffers_on_the_source_and_on_the_target() {
    const SOURCE: &str = "local fresh = W.seen == nil
W.seen, V.n, X.n = true, (V.n or 0) + 1, (X.n or 0) + 1
lookup('regions', I.region)
O.at_source = table.concat({ S.op, I.price, B.price or '-', O.price, F.name or '-', tostring(fresh), V.n, X.n }, ' ')
O.facts = json.encode({ S.mode, S.job, S.run, S.agent, S.table, S.sequence, S.position, S.transaction or '-', tostring(S.commit_time) })";
    const TARGET: &str = "local fresh = W.seen == nil
W.seen, V.n, X.n = true, (V.n or 0) + 1, (X.n or 100) + 1
lookup('regions', O.region)
O.at_target = table.concat({ S.op, O.price, F.name or '-', tostring(fresh), V.n, X.n }, ' ')
assert(O.facts == json.encode({ S.mode, S.job, S.run, S.agent, S.table, S.sequence, S.position, S.transaction or '-', tostring(S.commit_time) }))";
    let lab = Lab::fleet(&["branch"]);
    lab.write("files/regions.csv", "id,name\n1,North\n");
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY, price int, region int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 10, 1)");
    let lookups = "lookups: { regions: { from: files, files: regions.csv, key: [id] } }";
    let job = format!(
        "- {{ transfer: read, agent: branch, from: source, table: t, mode: journal, {}, {lookups}, output: {{ add: {{ at_source: text, at_target: text, facts: text }} }} }}
- {{ load: trail, to: target, type: insert, {}, {lookups} }}",
        script(SOURCE),
        script(TARGET)
    );
    lab.run_on_fleet(&job).succeeded();
    lab.source.sql(
        "INSERT INTO t VALUES (2, 20, 9); UPDATE t SET price = 11 WHERE id = 1; DELETE FROM t WHERE id = 2",
    );
    let run = lab.run_on_fleet(&job).succeeded().json()["run"].clone();
    let expected = [
        "PT 10 - 10 North true 1 1|PT 10 North true 1 101",
        "PT 20 - 20 - true 1 2|PT 20 - true 1 102",
        "UB 10 - 10 North true 2 3|UB 10 North true 2 103",
        "UP 11 10 11 North true 3 4|UP 11 North true 3 104",
        "DL 20 - 20 - true 4 5|DL 20 - true 4 105",
    ];
    assert_eq!(lab.target.sql("SELECT at_source, at_target FROM trail ORDER BY _seq"), expected.join("\n"));
    let facts: Vec<Value> =
        serde_json::from_str(&lab.target.sql("SELECT facts FROM trail WHERE _op = 'DL'")).unwrap();
    assert_eq!(facts[..6], [json!("journal"), json!("job"), run, json!("branch"), json!("t"), json!(5)]);
    let same = "SELECT facts::json ->> 6 = _position, facts::json ->> 7 = _transaction, (facts::json ->> 8)::timestamptz = _time FROM trail WHERE _op = 'DL'";
    assert_eq!(lab.target.sql(same), "t|t|t");
    let positions = lab.cli(&["positions", "job", "--json"]).json();
    assert_eq!([&positions[0]["x"], &positions[1]["x"]], [&json!({ "n": 5 }), &json!({ "n": 105 })]);
}

#[test]
fn a_serial_in_x_has_no_gap_and_no_repeat_across_kills() {
    let mut lab = Lab::fleet(&["branch"]);
    lab.source.sql("CREATE TABLE t (id serial PRIMARY KEY, noise text); ALTER TABLE t REPLICA IDENTITY FULL");
    let serial = |column| script(&format!("X.serial = (X.serial or 0) + 1; O.{column} = X.serial"));
    let job = format!(
        "- {{ transfer: read, agent: branch, from: source, table: t, mode: journal, {}, output: {{ add: {{ a: bigint, b: bigint }} }} }}
- {{ load: t, to: target, type: apply, {} }}",
        serial("a"),
        serial("b")
    );
    lab.run_on_fleet(&job).succeeded();
    let add = "INSERT INTO t (noise) SELECT md5(n::text) FROM generate_series(1, 20000) n";

    // The load's script has run when its insert waits here.
    lab.target.sql("CREATE TABLE gate (); CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM FROM public.gate; RETURN NULL; END';
        CREATE TRIGGER wait AFTER INSERT ON t EXECUTE FUNCTION wait()");
    lab.source.sql(add);
    let (gate, run) = (lab.target.lock("gate"), lab.start(&job));
    lab.target.await_blocked(1);
    lab.kill("hub");
    drop(gate);
    lab.start_coordinator();
    lab.watch(&run).succeeded();

    // The transfer's has when its rows cannot be delivered.
    lab.source.sql(add);
    lab.kill("branch");
    let proxy = crate::lab::Proxy::to(lab.port, crate::lab::Trap::AfterBytes(100_000));
    lab.start_agent("branch", &["--coordinator", &format!("https://127.0.0.1:{}", proxy.port)]);
    let run = lab.start(&job);
    proxy.await_caught();
    lab.kill("branch");
    // So that the script has to run again.
    std::fs::remove_dir_all(lab.path("branch/spool")).unwrap();
    lab.start_agent("branch", &[]);
    assert_eq!(lab.watch(&run).succeeded().step("read")["attempts"], 2);
    eventually("all rows", || {
        (lab.target.sql("SELECT count(*), bool_and(a = id AND b = id) FROM t") == "40000|t").then_some(())
    });
}

#[test]
fn x_is_committed_in_every_ledger_and_can_be_set() {
    let targets = Targets::new();
    let (lab, lua) = (
        &targets.lab,
        script(
            "X.serial = (X.serial or 0) + 1; X.pad = string.rep('\"', X.serial * 100); O.serial = X.serial",
        ),
    );
    let loads = TARGETS.map(|kind| {
        format!(
            "\n- {{ load: {}, {}, type: insert, columns: {{ serial: 'cast(0 as bigint)' }}, {lua} }}",
            kind.name(),
            kind.to("t")
        )
    });
    let job = format!("- {{ transfer: read, from: source, table: t }}{}", loads.concat());
    lab.source.sql("CREATE TABLE t AS SELECT 1 AS id");
    lab.run(&job).succeeded();
    lab.run(&job).succeeded();
    for kind in TARGETS {
        lab.cli(&["set-x", "job.yaml", &kind.name(), r#"{"serial": 6}"#]).succeeded();
    }
    lab.run(&job).succeeded();
    lab.run(&job).succeeded();
    TARGETS
        .iter()
        .for_each(|kind| assert_eq!(targets.rows(*kind, "t", "serial"), ["1", "2", "7", "8"], "{kind:?}"));
    lab.cli(&["set-x", "job.yaml", "read", "{}"]).failed(1, &["no step `read` whose script uses X"]);
    lab.cli(&["set-x", "job.yaml", "avro", "7"]).failed(2, &["JSON object"]);
}

#[test]
fn values_are_exact_and_the_helpers_work() {
    let lab = Lab::new();
    lab.source.sql(
        "CREATE TABLE t AS SELECT 9007199254740993 AS big, 0.10::numeric(10,2) AS price, date '2024-01-31' AS day, timestamptz '2024-01-01 00:00:00.000001Z' AS at,
         '4111111111111111' AS card, '{\"a\": [1, 2]}' AS doc, ARRAY[1, 2] AS untouched",
    );
    let lua = "O.big = I.big + 2
O.price = I.price * 3 + decimal('0.20')
O.day = I.day:add_months(1) + 1
O.note = table.concat({ tostring(I.price < decimal('0.11')), date('03.02.2024', '%d.%m.%Y'):format('%Y/%m/%d'), sha256('abc'):sub(1, 8), json.decode(I.doc).a[2], tonumber(I.price) }, ' ')
O.card, O.at = mask(I.card, 4), I.at";
    lab.scripted(lua, "output: { add: { note: text }, drop: [doc] }").succeeded();
    let expected = "9007199254740995|0.50|2024-03-01|2024-01-01 00:00:00.000001+00|************1111|{1,2}|true 2024/02/03 ba7816bf 2 0.1";
    assert_eq!(lab.target.sql("SELECT * FROM t"), expected);
}

#[test]
fn verdicts_skip_rows_or_keep_them_aside() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE t AS SELECT generate_series(1, 5) AS id");
    let lua =
        "if I.id == 2 then return SKIP elseif I.id == 4 then return ERROR, 'unlucky' end\nO.id = I.id * 10";
    lab.scripted(lua, "").failed(1, &["row 4", "unlucky", "on_error"]);
    let ran = lab.scripted(lua, "on_error: { reject: 1 }").succeeded();
    assert_eq!(
        ["read", "written", "skipped", "rejected"].map(|count| ran.step("read")[count].clone()),
        [5, 3, 1, 1].map(|count| json!(count))
    );
    let trace = lab.cli(&["preview", "job.yaml", "read", "--trace", "--json"]).succeeded().json();
    let verdicts: Vec<_> =
        trace["records"].as_array().unwrap().iter().map(|record| record["verdict"].clone()).collect();
    assert_eq!(verdicts, ["SELECT", "SKIP", "SELECT", "ERROR", "SELECT"]);
    assert_eq!(
        [&trace["records"][0]["before"]["O"]["id"], &trace["records"][0]["after"]["O"]["id"]],
        [1, 10]
    );

    let ran = lab.run(&format!(
        "- {{ transfer: read, from: source, table: t }}\n- {{ load: odd, to: target, type: insert, {} }}",
        script("if O.id % 2 == 0 then return SKIP end")
    ));
    assert_eq!(ran.succeeded().step("odd")["skipped"], 2);
    assert_eq!(
        lab.cli(&["preview", "job.yaml", "odd", "--trace", "--json"]).succeeded().json()["records"][1]["verdict"],
        "SKIP"
    );
}

#[test]
fn mistakes_name_their_line_and_a_script_reaches_nothing() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE t AS SELECT 1 AS id, 1.5::numeric(4,1) AS price");
    for (lua, words) in [
        ("O.id = I.prise", "`price`"),
        ("O.nope = 1", "nope"),
        ("I.id = 2", "read-only"),
        ("B.id = 2", "read-only"),
        ("S.op = 'DL'", "read-only"),
        ("O.id = 'one'", "O.id"),
        ("O.price = I.price / 4", "O.price"),
        ("io.open('connections.yaml')", "has no `io`"),
        ("os.execute('true')", "has no `os`"),
        ("require('os')", "has no `require`"),
        ("load('return 1')()", "has no `load`"),
        ("while true do pcall(function() while true do end end) end", "instructions"),
        ("local n = 0 goto on ::on:: goto on", "instructions"),
        ("table.move({}, 1, 1 << 60, 1)", "20 million places"),
        ("O.id = string.rep('', 1 << 62)", "O.id"),
        ("string.rep({}, 2)", "string expected"),
        ("O.id = I.id + B.id", "nil value in `I.id + B.id`"),
        ("local s = string.rep('x', 1 << 30)", "MiB"),
    ] {
        let ran = lab.scripted(&format!("-- a comment\n{lua}"), "");
        let status = ran.status.filter(|status| *status != 0).expect(lua);
        ran.failed(status, &[words, if words == "MiB" { "script" } else { "line 2" }]);
    }
    assert!(!lab.target.has_table("t"));
    for (keys, words) in [
        (script("\nO.id = I.id"), "line 2"),
        (script("\nO.id = B.id"), "line 2"),
        (script("") + ", output: { drop: [id] }", "structure"),
    ] {
        lab.run(&format!("- {{ transfer: read, from: source, table: t }}\n- {{ load: t, to: target, type: insert, {keys} }}")).failed(2, &[words]);
    }
}

#[test]
fn written_unwritten_null_and_long_values_keep_their_rows() {
    let lab = Lab::new();
    lab.source.sql(
        "CREATE TABLE t AS SELECT id, nullif(id % 7, 0) AS n, nullif(repeat('é', id % 5 * 200), '') AS a FROM generate_series(1, 5000) id",
    );
    let lua = "if I.id % 3 == 0 then O.n = 1; O.n = I.n and -I.n elseif I.id % 3 == 1 then O.a = nil; O.a = I.a and I.a .. I.id end";
    lab.scripted(lua, "").succeeded();
    let expected =
        "SELECT id, CASE id % 3 WHEN 0 THEN -n ELSE n END, CASE id % 3 WHEN 1 THEN a || id ELSE a END FROM t";
    assert!(lab.target.dump("SELECT * FROM t") == lab.source.dump(expected));
}
