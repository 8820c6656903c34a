//! The commands around a run.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::lab::{Lab, binary, eventually, python, read_file, send_signal};

const JOB: &str =
    "- { transfer: read, agent: ship, from: source, table: t }\n- { load: t, to: target, type: insert }";

fn with_table(lab: Lab) -> Lab {
    lab.source.sql("CREATE TABLE t AS SELECT generate_series(1, 3) AS id");
    lab.target.sql("CREATE TABLE t (id int)");
    lab
}

#[test]
fn the_demo_runs_twice_and_its_result_is_right() {
    let lab = Lab::new();
    let first = lab.cli(&["demo"]).succeeded();
    assert!(first.stdout.contains("succeeded") && first.stderr.contains("start revenue --wait"), "{first:?}");
    assert_eq!(lab.cli(&["demo", "--json"]).succeeded().step("orders")["agent"], "south");

    let orders = lab.read("rowferry-demo/south/exports/orders.csv");
    let paid = orders.lines().filter(|line| line.ends_with(",paid"));
    let cents: i64 =
        paid.map(|line| line.split(',').nth(3).unwrap().replace('.', "").parse::<i64>().unwrap()).sum();
    let total = "SELECT count(*), sum(CAST(round(amount * 100) AS int)) FROM revenue";
    assert_eq!(
        lab.sqlite("rowferry-demo/hub/warehouse.db").query_row(total, [], |row| row.try_into()),
        Ok((60, cents))
    );
    assert_eq!(
        read_file(&lab.path("rowferry-demo/hub/lake/revenue.avro"))["rows"].as_array().unwrap().len(),
        60
    );
    lab.cli(&["demo", "."]).failed(2, &["holds other files"]);
}

#[test]
fn cancel_rolls_back_and_retry_goes_on_from_the_work_table() {
    let lab = with_table(Lab::fleet(&["ship"]));
    let lock = lab.target.lock("t");
    let run = lab.start(JOB);
    lab.target.await_blocked(1);
    lab.cli(&["start", "job"]).failed(1, &["running already", &run]);
    assert_eq!(lab.cli(&["cancel", &run, "--json"]).succeeded().json()["state"], "cancelled");
    lab.target.await_blocked(0);
    drop(lock);
    assert_eq!((lab.watch(&run).status, lab.target.sql("TABLE t")), (Some(1), String::new()));

    // Neither a change of the source nor one of the job reaches a run that has started.
    lab.source.sql("DROP TABLE t");
    lab.write_job(&JOB.replace("load: t", "load: other"));
    assert_eq!(
        lab.cli(&["apply", "job.yaml", "--json"]).json(),
        json!({ "job": "job", "version": 2, "changed": true })
    );
    lab.cli(&["retry", &run, "--wait"]).succeeded();
    assert_eq!(lab.target.sql("TABLE t"), "1\n2\n3");
    lab.cli(&["retry", &run]).failed(1, &["succeeded"]);

    let [failed, later] = [(); 2].map(|()| {
        lab.cli(&["start", "job", "--wait", "--json"]).failed(1, &["no table"]).json()["run"].clone()
    });
    lab.cli(&["retry", failed.as_str().unwrap()]).failed(1, &["superseded", later.as_str().unwrap()]);
    let listed = lab.cli(&["runs", "list", "--job", "job", "--json"]).json();
    let listed: Vec<_> =
        listed.as_array().unwrap().iter().map(|run| json!([run["run"], run["state"]])).collect();
    assert_eq!(listed, [json!([later, "failed"]), json!([failed, "failed"]), json!([run, "succeeded"])]);
    assert_eq!(lab.cli(&["runs", "list", "--limit", "1"]).stdout.lines().count(), 2);
    lab.cli(&["runs", "list", "--job", "other"]).failed(1, &["there is no job `other`"]);

    for log in ["hub.log", "ship.log"] {
        assert!(
            lab.read(log).contains(&format!("step{{job=\"job\" run=\"{run}\" step=")),
            "{}",
            lab.read(log)
        );
    }
}

#[test]
fn a_step_ends_when_its_time_is_up_or_the_command_is_interrupted() {
    let lab = with_table(Lab::new());
    let _lock = lab.target.lock("t");
    lab.run(&JOB.replace("type:", "timeout: 1s, type:")).failed(1, &["longer than 1s", "`timeout`"]);
    lab.target.await_blocked(0);

    lab.write_job(JOB);
    let running = lab.command(&["run", "job.yaml", "--json"]).spawn().unwrap();
    lab.target.await_blocked(1);
    send_signal(&running, "INT");
    let ran = Lab::finish(running);
    assert_eq!((ran.status, ran.json()["state"].as_str()), (Some(1), Some("cancelled")));
}

#[test]
fn a_terminal_shows_a_bar_with_rows_bytes_and_rate() {
    const IN_A_TERMINAL: &str = "
import os, pty, sys, termios
pid, terminal = pty.fork()
if pid == 0:
    termios.tcsetwinsize(2, (24, 120))
    os.execve(sys.argv[1], sys.argv[1:], {'TERM': 'xterm'})
shown = b''
while b'rows/s' not in shown.partition(b'[>')[2] + shown.partition(b'[=')[2]:
    shown += os.read(terminal, 4096)
os.kill(pid, 2)
os.waitpid(pid, 0)
sys.stdout.buffer.write(shown)";
    let lab = with_table(Lab::new());
    // Holds the load up after it has read its rows.
    lab.target.sql(
        "CREATE TABLE parent (id int PRIMARY KEY); ALTER TABLE t ADD FOREIGN KEY (id) REFERENCES parent",
    );
    let _lock = lab.target.lock("parent IN EXCLUSIVE MODE");
    lab.write_job(&JOB.replace("type:", "timeout: 60s, type:"));
    let output = python()
        .args(["-c", IN_A_TERMINAL])
        .arg(binary())
        .args(["run", "job.yaml"])
        .current_dir(lab.path(""))
        .output()
        .unwrap();
    let shown = String::from_utf8_lossy(&output.stdout);
    assert!(shown.contains("] 3 rows, 12 B, "), "{shown}{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn settings_come_from_flags_then_the_environment_then_the_config_file() {
    let mut lab = Lab::new();
    lab.write(
        "etc/hub.yaml",
        "data: ../hub\nlisten: 127.0.0.1:0\nadvertise: ignored.invalid:1\nmax_steps: 2\n",
    );
    lab.spawn("hub", &["coordinator", "--config", "etc/hub.yaml", "--advertise", "hub.invalid:7420"]);
    lab.await_agent("local", true);
    assert_eq!(
        rowferry_identity::Invite::from_token(&lab.invite("ship")).unwrap().coordinator,
        "https://hub.invalid:7420"
    );
    for secret in ["hub/admin.yaml", "hub/authority.pem"] {
        assert_eq!(lab.path(secret).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    lab.cli(&["coordinator", "--config", "etc/hub.yaml"]).failed(1, &["another rowferry process"]);

    let address = rowferry_identity::Profile::read(&lab.path("hub/admin.yaml")).unwrap().coordinator;
    lab.write("etc/ship.yaml", "data: ../ship\ncoordinator: https://127.0.0.1:1\n");
    let mut agent = lab
        .command(&["agent", "--config", "etc/ship.yaml"])
        .envs([("ROWFERRY_COORDINATOR", address), ("ROWFERRY_JOIN", lab.invite("ship"))])
        .spawn()
        .unwrap();
    let joined = eventually("the join", || {
        agent.try_wait().unwrap().map(|_| false).or(lab.path("ship/identity.yaml").exists().then_some(true))
    });
    agent.kill().and_then(|()| agent.wait()).unwrap();
    assert!(joined);

    lab.write("etc/ship.yaml", "dta: x\n");
    lab.cli(&["agent", "--config", "etc/ship.yaml"]).failed(2, &["ship.yaml:1:1", "did you mean `data`?"]);
}

#[test]
fn parameters_reach_sql_as_values_and_stay_with_their_run() {
    let lab = Lab::fleet(&["ship"]);
    lab.source.sql(r"CREATE TABLE t_2025 AS SELECT n AS id, 'o''b\' AS name FROM generate_series(8, 11) n");
    lab.write_job(
        "- transfer: a
  agent: ship
  from: source
  table: t_${param.year}
  where: name = ${param.name}
- transfer: b
  from: source
  query: select id from t_2025 where name = '${param.name}'
- map: m
  sql: select a.id, ${param.name} as name from a join b using (id) where a.id > ${param.least} order by 1
- load: out
  to: files
  file: ${param.year}/out.csv
  type: replace",
    );
    lab.cli(&["check", "job.yaml"]).succeeded();
    lab.cli(&["apply", "job.yaml"]).succeeded();
    let params = ["--param", "year=2025", "--param", "least=9", "--param"];
    lab.write("files/2025", "in the way");
    let failed = lab.cli(&[&["start", "job", "--wait", "--json"], &params[..], &[r"name=o'b\"]].concat());
    assert_eq!((failed.status, &failed.json()["params"]["least"]), (Some(1), &json!("9")));
    std::fs::remove_file(lab.path("files/2025")).unwrap();
    lab.cli(&["retry", &failed.run_id(), "--wait"]).succeeded();
    assert_eq!(lab.read("files/2025/out.csv"), "id,name\n10,o'b\\\n11,o'b\\\n");

    let ran = lab.cli(&[&["run", "job.yaml", "--json"], &params[..], &["name=' or 'a' = 'a"]].concat());
    assert_eq!([ran.step("a")["read"].as_u64(), ran.step("b")["read"].as_u64()], [Some(0); 2]);
    lab.cli(&[&["start", "job"], &params[..4]].concat()).failed(2, &["job:7:", "--param name=VALUE"]);
    lab.cli(&[&["start", "job"], &params[..], &["name=x", "--param", "yaer=1"]].concat())
        .failed(2, &["did you mean `year`?"]);
}
