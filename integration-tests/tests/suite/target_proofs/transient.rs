//! An attempt that outlives its run leaves the transient tables of later runs alone.

use crate::lab::Lab;

const JOB: &str = "- { transfer: read, from: source, table: t }
- { load: passing, agent: ship, to: target, type: insert, transient: true }
- { transfer: back, from: target, table: gate, after: [passing] }";

#[test]
fn a_late_removal_leaves_the_table_of_a_later_run() {
    let lab = Lab::fleet(&["ship"]);
    lab.source.sql("CREATE TABLE t AS SELECT 1 AS id");
    lab.target.sql("CREATE TABLE gate (id int)");
    let gate = lab.target.lock("gate");
    let run = lab.start(JOB);
    lab.await_step(&run, "passing", |step| step["state"] == "succeeded");

    // The table becomes what the next run would have made while this one's removal was on its way.
    let note = lab.target.sql("SELECT obj_description('passing'::regclass)");
    let mut words: Vec<&str> = note.split(' ').collect();
    assert_eq!(words[4], "1", "{note}");
    words[4] = "2";
    words[5] = "0";
    lab.target.sql(&format!("COMMENT ON TABLE passing IS '{}'", words.join(" ")));
    drop(gate);
    lab.watch(&run).succeeded();
    assert_eq!(lab.target.sql("SELECT id FROM passing"), "1");

    // Nor does a late attempt at the load itself replace it.
    words[4] = "3";
    lab.target.sql(&format!("COMMENT ON TABLE passing IS '{}'", words.join(" ")));
    lab.cli(&["start", "job", "--wait"]).failed(1, &["a later run or attempt"]);
    assert!(lab.target.has_table("passing"));

    lab.cli(&["start", "job", "--wait"]).succeeded();
    assert!(!lab.target.has_table("passing"));
}
