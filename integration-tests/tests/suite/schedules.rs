//! Jobs that start by themselves, and `rowferry jobs`.

use crate::lab::{Lab, eventually};

fn runs(lab: &Lab) -> usize {
    lab.cli(&["runs", "list", "--json"]).json().as_array().unwrap().len()
}

#[test]
fn a_schedule_survives_a_restart_and_can_be_paused() {
    let mut lab = Lab::fleet(&[]);
    lab.source.sql("CREATE TABLE t AS SELECT 1 AS id");
    let steps = "- { transfer: t, from: source, table: t }\n- { load: copy, to: target, type: replace }\nowner: Sales\nschedule:";
    lab.write_job(&format!("{steps} {{ cron: '15 2 1 1 *', timezone: Europe/Berlin }}"));
    lab.cli(&["apply", "job.yaml"]).succeeded();
    let job = lab.cli(&["jobs", "show", "job", "--json"]).succeeded().json();
    let times = job["next_runs"].as_array().unwrap();
    assert!(
        times.len() == 5
            && times.iter().all(|time| time.as_str().unwrap().ends_with("-01-01T01:15:00Z"))
            && job["owner"] == "Sales",
        "{job}"
    );

    lab.write_job(&format!("{steps} {{ every: 1s }}"));
    lab.cli(&["apply", "job.yaml"]).succeeded();
    lab.kill("hub");
    lab.start_coordinator();
    eventually("two runs", || (runs(&lab) >= 2).then_some(()));
    lab.cli(&["jobs", "pause", "job"]).succeeded();
    let before = runs(&lab);
    lab.kill("hub");
    lab.start_coordinator();
    let listed = lab.cli(&["jobs", "list", "--json"]).json();
    assert!(listed[0]["paused"] == true && listed[0]["next_runs"] == serde_json::json!([]), "{listed}");
    assert_eq!(runs(&lab), before);
    lab.cli(&["jobs", "resume", "job"]).succeeded();
    eventually("another run", || (runs(&lab) > before).then_some(()));
}

#[test]
fn a_job_is_not_deleted_with_rows_in_its_backlog() {
    let lab = Lab::fleet(&[]);
    lab.source.sql("CREATE TABLE t AS SELECT 1 AS id");
    lab.target.sql("CREATE TABLE copy (other int)");
    let ran = lab.run_on_fleet("- { transfer: t, from: source, table: t, cursor: id }\n- { load: copy, to: target, type: insert }").failed(1, &["`id`"]);
    lab.cli(&["jobs", "delete", "job"]).failed(1, &["backlog holds 1 row;", "--force"]);
    lab.cli(&["jobs", "delete", "job", "--force"]).succeeded();
    lab.cli(&["jobs", "show", "job"]).failed(1, &["no job `job`"]);
    lab.cli(&["retry", &ran.run_id()]).failed(1, &["deleted"]);
}
