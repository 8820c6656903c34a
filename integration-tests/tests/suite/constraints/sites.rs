//! `allow_empty` holds for each agent of a pattern.

use crate::lab::{Kind, TARGETS, Targets};

#[test]
fn a_site_that_sends_no_rows_keeps_them_unless_that_is_allowed() {
    let mut targets = Targets::new();
    let lab = &mut targets.lab;
    lab.start_coordinator();
    for name in ["site-1", "site-2"] {
        lab.write(&format!("{name}/connections.yaml"), "shop: { url: 'sqlite://shop.db' }");
        let shop = "CREATE TABLE t (id INTEGER PRIMARY KEY); INSERT INTO t VALUES (1)";
        lab.sqlite(&format!("{name}/shop.db")).execute_batch(shop).unwrap();
        lab.spawn(name, &["agent", "--data", name, "--join", &lab.invite(name)]);
        lab.await_agent(name, true);
    }
    let lab = &targets.lab;
    let mut loads: Vec<String> = TARGETS
        .iter()
        .map(|kind| format!("load: {}, {}, type: replace", kind.name(), kind.to("t")))
        .collect();
    loads.push("load: dim, to: target, type: scd, scd: { close_missing: true }".into());
    let job = |loads: &[String], more: &str| {
        let loads: String = loads.iter().map(|load| format!("\n- {{ {load}{more} }}")).collect();
        format!("- {{ transfer: read, agent: site-*, from: shop, table: t }}{loads}")
    };
    let sites = |kind: Kind| targets.rows(kind, "t", "_agent").join(" ");
    let current =
        || lab.target.sql("SELECT string_agg(_agent, ' ' ORDER BY _agent) FROM dim WHERE is_current");
    lab.run_on_fleet(&job(&loads, "")).succeeded();

    lab.sqlite("site-2/shop.db").execute_batch("DELETE FROM t").unwrap();
    for load in loads.chunks(1) {
        lab.run_on_fleet(&job(load, "")).failed(1, &["no rows from agent `site-2`", "`allow_empty`"]);
    }
    assert!(TARGETS.iter().all(|kind| sites(*kind) == "site-1 site-2") && current() == "site-1 site-2");

    lab.run_on_fleet(&job(&loads, ", allow_empty: true")).succeeded();
    // A site that has no rows in the target has none to lose.
    lab.run_on_fleet(&job(&loads, "")).succeeded();
    assert!(TARGETS.iter().all(|kind| sites(*kind) == "site-1") && current() == "site-1");
}
