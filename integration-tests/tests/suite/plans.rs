//! `plan` and `preview`.

use serde_json::{Value, json};

use crate::lab::{Kind, Lab, TARGETS, Targets};

const STEPS: &str = "- { transfer: s, agent: ship, from: source, table: s, cursor: id }
- { map: m, set: { name: upper(name) } }
- { map: total, sql: 'select count(*) as n, max(name) as last from m', set_last: false }
- { load: t, agent: ship, to: target, type: upsert, columns: { code: id, twice: amount * 2, note: null } }
- { load: f, to: exports, file: new/out.csv, type: insert, options: { 'null': NA } }";

fn column(step: &Value, name: &str) -> Value {
    step["columns"].as_array().unwrap().iter().find(|column| column["name"] == name).unwrap().clone()
}

fn fleet() -> Lab {
    let mut lab = Lab::new();
    lab.declare("exports: { url: exports, writable: true, options: { delimiter: ';' } }");
    lab.start_coordinator();
    lab.join("ship", &[]);
    lab.source.sql("CREATE TABLE s (id bigint PRIMARY KEY, name text, amount int); INSERT INTO s SELECT n, 'n' || n, n FROM generate_series(1, 9000) n");
    lab.target.sql("CREATE TABLE t (code int PRIMARY KEY, name varchar(9), twice bigint, note text); INSERT INTO t VALUES (0, '', 0, NULL)");
    lab.write_job(STEPS);
    lab.cli(&["apply", "job.yaml"]).succeeded();
    lab
}

fn assert_untouched(lab: &Lab) {
    assert!(
        !lab.target.has_table("_rowferry_loads")
            && !lab.path("exports").exists()
            && !lab.path(".rowferry").exists()
    );
    assert_eq!(lab.cli(&["runs", "list", "--json"]).json(), json!([]));
    assert!(lab.cli(&["positions", "job", "--json"]).json()[0]["position"].is_null());
}

#[test]
fn a_plan_traces_each_column_through_remote_agents_and_writes_nothing() {
    let lab = fleet();
    let plan = lab.cli(&["plan", "job", "--json"]).succeeded();
    let (table, file) = (plan.step("t"), plan.step("f"));
    assert_eq!(
        json!([table["agent"], table["inputs"], table["contents"], plan.step("m")["work_table"]]),
        json!(["ship", ["m"], "delta", "m"])
    );
    let source = |name| {
        ["filling", "from_step", "from_column", "expression"]
            .map(|key| column(&table, name)[key].clone())
            .to_vec()
    };
    assert_eq!(
        json!(["code", "name", "twice", "note"].map(source)),
        json!([
            ["input", "s", "id", null],
            ["input", "m", "name", null],
            ["input", "t", "twice", "amount * 2"],
            ["unlinked", null, null, null]
        ])
    );
    assert_eq!(column(&table, "code")["risks"], json!(["the bigint value does not fit integer"]));
    assert_eq!(column(&table, "name")["risks"][0], "the text is longer than 9 characters");
    assert_eq!(column(&table, "twice")["risks"], json!([]));
    for (name, value, origin) in
        [("delimiter", ";", "connection"), ("null", "NA", "step"), ("header", "true", "default")]
    {
        assert!(
            file["options"]
                .as_array()
                .unwrap()
                .contains(&json!({ "name": name, "value": value, "origin": origin })),
            "{file}"
        );
    }
    let text = lab.cli(&["plan", "job.yaml"]).succeeded().stdout;
    assert!(
        text.contains("load `t` on `local`: `m` (new rows) into `t` in `target`")
            && text.contains("unlinked"),
        "{text}"
    );
    assert_untouched(&lab);

    // The server says what it was really sent.
    lab.target.sql(
        "CREATE TABLE heard (sql text); CREATE FUNCTION hear() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO heard VALUES (current_query()); RETURN NULL; END';
        CREATE TRIGGER hear AFTER INSERT OR UPDATE ON t EXECUTE FUNCTION hear()",
    );
    let planned = lab.cli(&["plan", "job", "--json"]).succeeded().step("t")["sql"].clone();
    lab.cli(&["start", "job", "--wait"]).succeeded();
    let heard = lab.target.sql("SELECT to_json(sql) FROM heard");
    let was_planned = |sql: &str| planned.as_array().unwrap().contains(&serde_json::from_str(sql).unwrap());
    assert!(heard.lines().count() == 2 && heard.lines().all(was_planned), "{heard}\n{planned}");
}

#[test]
fn a_preview_shows_a_step_or_a_target_and_moves_no_position() {
    let mut lab = fleet();
    let rows = |lab: &Lab, step| {
        lab.cli(&["preview", "job", step, "--rows", "2", "--json"]).succeeded().json()["rows"].clone()
    };
    assert_eq!(
        rows(&lab, "m"),
        json!([{ "id": "1", "name": "N1", "amount": "1" }, { "id": "2", "name": "N2", "amount": "2" }])
    );
    assert_eq!(rows(&lab, "total"), json!([{ "n": "9000", "last": "N999" }]));
    assert_eq!(rows(&lab, "t"), json!([{ "code": "0", "name": "", "twice": "0", "note": null }]));
    assert_eq!(lab.cli(&["preview", "job.yaml", "s"]).succeeded().stdout.lines().count(), 21);
    lab.cli(&["preview", "job", "totl"]).failed(2, &["did you mean `total`?"]);
    assert_untouched(&lab);

    lab.cli(&["start", "job", "--wait"]).succeeded();
    lab.source.sql("INSERT INTO s VALUES (9001, 'new', 1)");
    assert_eq!([rows(&lab, "s"), rows(&lab, "s")].map(|rows| rows[0]["name"].clone()), ["new", "new"]);
    lab.kill("ship");
    lab.cli(&["preview", "job", "m"]).failed(1, &["step `s`", "offline"]);
}

#[test]
fn every_kind_of_target_can_be_planned_before_it_exists() {
    let targets = Targets::new();
    targets.lab.write("files/in.csv", "id,v\n1,a\n");
    let loads: String = TARGETS
        .iter()
        .map(|kind| format!("\n- {{ load: {}, {}, type: scd, key: [id] }}", kind.name(), kind.to("t")))
        .collect();
    targets.lab.write_job(&format!(
        "- {{ transfer: s, from: files, files: in.csv }}{loads}\n- {{ load: bad, to: target, type: update }}"
    ));
    let plan = targets.lab.cli(&["plan", "job.yaml", "--json"]).failed(1, &["step `bad`", "does not exist"]);
    assert!(!targets.lab.path("out.db").exists());
    for kind in TARGETS {
        let step = plan.step(&kind.name());
        assert_eq!(
            json!([
                step["creates_target"],
                column(&step, "v")["from_step"],
                column(&step, "valid_to")["filling"]
            ]),
            json!([true, "s", "load"])
        );
        assert_eq!(
            step["sql"].to_string().contains("CREATE TABLE"),
            !matches!(kind, Kind::Avro | Kind::Parquet)
        );
        assert!(!targets.has(kind, "t"));
    }
}
