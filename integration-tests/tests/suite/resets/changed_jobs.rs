//! Jobs whose loads would get a wrong result from only the new rows.

use serde_json::json;

use super::{TWO_TABLES, follow_advice, positions};
use crate::lab::Lab;

const READ: &str = "- { transfer: read, from: source, table: a, cursor: id }";

#[test]
fn a_load_that_would_miss_earlier_rows_is_refused_with_advice_that_works() {
    let lab = Lab::new();
    lab.source.sql(TWO_TABLES);
    lab.declare(&format!("twin: {{ url: '{}', writable: true }}", lab.target.url()));
    let run = |loads: &[&str]| {
        let loads: String =
            loads.iter().map(|load| format!("\n- {{ load: {load}, type: upsert }}")).collect();
        lab.write_job(&format!("{READ}{loads}"));
        lab.cli(&["run", "job.yaml", "--data", "my state"])
    };
    let ids =
        |table: &str| lab.target.sql(&format!("SELECT string_agg(id::text, ' ' ORDER BY id) FROM {table}"));
    // Until a load has committed, its backlog has all rows, so its target may still be corrected.
    run(&["first, to: target, table: nowhere.first"]).failed(1, &["nowhere"]);
    run(&["first, to: target"]).succeeded();
    lab.source.sql("INSERT INTO a VALUES (2, 'two')");
    run(&["first, to: target, table: other"]).failed(1, &["load `first` is new or has another target"]);
    run(&["first, to: twin"]).failed(1, &["load `first` is new or has another target"]);
    let both = ["first, to: target", "second, to: target"];
    let refused = run(&both).failed(1, &["load `second` is new"]);
    assert!(ids("first") == "1" && !lab.target.has_table("second"));

    assert_eq!(
        follow_advice(&lab, &refused, "to load all rows"),
        "rowferry reset job.yaml read --data 'my state'"
    );
    run(&both).succeeded();
    assert_eq!([ids("first"), ids("second")], ["1 2", "1 2"]);

    // A load that was away for a run has missed its rows too.
    lab.source.sql("INSERT INTO a VALUES (3, 'three')");
    run(&both[..1]).succeeded();
    lab.source.sql("INSERT INTO a VALUES (4, 'four')");
    let refused = run(&both).failed(1, &["load `second` has been left out of some runs"]);
    follow_advice(&lab, &refused, "only the rows from now on");
    run(&both).succeeded();
    assert_eq!([ids("first"), ids("second")], ["1 2 3 4", "1 2 4"]);
}

#[test]
fn a_target_that_is_named_by_a_parameter_may_change_with_each_run() {
    let lab = Lab::new();
    lab.source.sql(TWO_TABLES);
    lab.write_job(&format!(
        "{READ}\n- {{ load: day, to: target, table: 'day_${{param.day}}', type: insert }}"
    ));
    lab.cli(&["run", "job.yaml", "--param", "day=1"]).succeeded();
    lab.source.sql("INSERT INTO a VALUES (2, 'two')");
    lab.cli(&["run", "job.yaml", "--param", "day=2"]).succeeded();
    assert_eq!(lab.target.sql("SELECT id FROM day_1; SELECT id FROM day_2"), "1\n2");
}

#[test]
fn an_agent_that_joins_a_loads_pattern_gets_all_rows_after_the_advised_reset() {
    let mut lab = Lab::fleet(&[]);
    lab.source.sql(TWO_TABLES);
    let steps = "- { transfer: read, from: source, table: a, mode: journal }
- { load: a, agent: store-*, to: shop, type: apply }";
    lab.open_branch("store-1", "");
    lab.run_on_fleet(steps).succeeded();
    let before = positions(&lab, "job")[0]["position"].clone();
    lab.source.sql("INSERT INTO a VALUES (2, 'two')");
    lab.open_branch("store-2", "");
    let refused = lab.cli(&["start", "job"]).failed(1, &["load `a/store-2` is new"]);
    assert_eq!(positions(&lab, "job")[0]["position"], before);
    assert_eq!(lab.cli(&["start", "job", "--json"]).json()["error"]["command"], "rowferry reset job read");

    follow_advice(&lab, &refused, "to load all rows");
    lab.run_on_fleet(steps).succeeded();
    for store in ["store-1", "store-2"] {
        let database = lab.sqlite(&format!("{store}/shop.db"));
        assert_eq!(
            database.query_row("SELECT group_concat(id) FROM a", [], |row| row.get(0)),
            Ok("1,2".to_owned())
        );
    }
}

#[test]
fn a_reset_says_which_inserts_it_would_double() {
    let lab = Lab::new();
    lab.source.sql(TWO_TABLES);
    let steps = format!("{READ}\n- {{ load: log, to: target, type: insert }}");
    lab.run(&steps).succeeded();
    let warning = "load `log` would insert those rows twice";
    lab.run(&format!("{steps}\n- {{ load: more, to: target, type: upsert }}")).failed(1, &[warning]);
    assert!(lab.cli(&["reset", "job.yaml"]).succeeded().stderr.contains(warning));
}

#[test]
fn sql_that_takes_new_rows_for_all_rows_is_refused() {
    let lab = Lab::new();
    let check = |map: &str, load_type: &str| {
        lab.write_job(&format!(
            "- {{ transfer: whole, from: source, table: b }}\n{READ}\n- {{ map: m, {map} }}
- {{ map: later, where: 'true' }}\n- {{ load: l, to: target, type: {load_type} }}"
        ));
        lab.cli(&["check", "job.yaml"])
    };
    for (sql, construct) in [
        ("select v, count(*) as n from read group by v", "GROUP BY"),
        ("select 1 as id, SUM(id) as total from _last_", "aggregate function"),
        ("select distinct on (v) * from read", "DISTINCT"),
        ("select id, row_number() over (order by id) as n from read", "window function"),
        ("select * from read order by id limit 3", "LIMIT"),
        (
            "with r as (select * from read) select max(id) as id from (select * from r) s",
            "aggregate function",
        ),
        ("select id from whole except select id from read", "EXCEPT"),
        ("select whole.id, read.v from whole left join read using (id)", "outer join"),
        ("select * from whole where id not in (select id from read)", "subquery"),
        ("select count(*) as n from whole where id in (select id from read)", "aggregate function"),
    ] {
        check(&format!("sql: '{sql}'"), "upsert").failed(2, &["step `m`", construct, "`per_batch: true`"]);
    }
    for (sql, construct) in [
        ("select a.id from read a join read b on a.v = b.v", "its join"),
        ("select id from (select distinct id from read) a join read b using (id)", "its join"),
        ("select a.id from read a, whole, read b", "its join"),
        ("select id from read where v in (select v from read where id = 1)", "subquery"),
        ("select id from whole except select id from read", "EXCEPT"),
        ("select whole.id, read.v from whole left join read using (id)", "outer join"),
    ] {
        check(&format!("sql: '{sql}'"), "insert").failed(2, &["step `m`", construct, "`per_batch: true`"]);
    }
    check("set: { total: 'sum(id) over ()' }", "scd").failed(2, &["window function"]);
    for sql in [
        "select read.*, t.n from read left join (select v, count(*) as n from whole group by v) t using (v)",
        "select id, (select max(id) from whole) as top from read",
        "select * from whole where id > 0 and id in (select id from read)",
        "select id from read union all select max(id) from whole",
    ] {
        check(&format!("sql: '{sql}'"), "upsert").succeeded();
    }
    check("sql: 'select count(*) as n from read'", "insert").succeeded();
    check("sql: 'select count(*) as n from read', per_batch: true", "upsert").succeeded();
    check("sql: 'select count(*) as n from whole', per_batch: true", "upsert").failed(2, &["remove it"]);
}

#[test]
fn the_keys_for_staying_right_are_checked_offline_and_shown_by_plan() {
    let lab = Lab::new();
    lab.source.sql(TWO_TABLES);
    let check = |keys: &str, load_type: &str| {
        lab.write_job(&format!(
            "- {{ transfer: read, from: source, table: a, {keys} }}\n- {{ load: l, to: target, type: {load_type} }}"
        ));
        lab.cli(&["check", "job.yaml"])
    };
    check("cursor: id, on_gap: reload", "insert").failed(2, &["`insert` would double"]);
    check("cursor: id, on_gap: relaod", "upsert").failed(2, &["did you mean `reload`?"]);
    check("on_gap: reload", "upsert").failed(2, &["remove this key"]);
    check("mode: journal, on_gap: reload", "insert").succeeded();
    check("mode: journal, where: 'day > current_date - 7'", "apply")
        .failed(2, &["`where` of `read`", "time"]);
    check("mode: journal, where: 'day > current_date - 7'", "insert").succeeded();
    check("mode: journal, where: \"day >= 'today'\"", "apply").failed(2, &["time"]);
    check("mode: journal, where: 'now > 7'", "apply").succeeded();

    lab.declare(&format!("guarded: {{ url: '{}', row_security: true }}", lab.source.url()));
    lab.write_job(
        "- { transfer: read, from: guarded, table: a, cursor: id, on_gap: reload }
- { map: m, sql: 'select v, count(*) as n from read group by v', per_batch: true }
- { load: l, to: target, type: upsert, key: [v] }",
    );
    let plan = lab.cli(&["plan", "job.yaml", "--json"]).succeeded();
    let option = |name, value, origin| json!({ "name": name, "value": value, "origin": origin });
    assert_eq!(
        plan.step("read")["options"],
        json!([option("row_security", "true", "connection"), option("on_gap", "reload", "step")])
    );
    assert_eq!(plan.step("m")["options"], json!([option("per_batch", "true", "step")]));
}
