//! The services as an operator meets them: stopping, telling, measuring, backing up.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixDatagram;

use serde_json::Value;

use crate::lab::{Lab, eventually, free_port, send_signal};

const JOB: &str = "- { transfer: read, agent: ship, from: source, table: t, cursor: id }\n- { load: t, to: target, type: insert }";

/// Answers one request with `status`, and returns its body.
pub(crate) fn receive(hook: &TcpListener, status: u16) -> Value {
    let (mut socket, mut length) = (BufReader::new(hook.accept().unwrap().0), 0);
    for line in (&mut socket).lines().map(Result::unwrap).take_while(|line| !line.is_empty()) {
        length = line.strip_prefix("content-length: ").map_or(length, |number| number.parse().unwrap());
    }
    let mut body = vec![0; length];
    socket.read_exact(&mut body).unwrap();
    write!(socket.get_mut(), "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: 0\r\n\r\n")
        .unwrap();
    serde_json::from_slice(&body).unwrap()
}

pub(crate) fn get(address: &str, path: &str) -> String {
    let mut socket = TcpStream::connect(address).unwrap();
    write!(socket, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    std::io::read_to_string(socket).unwrap()
}

#[test]
fn the_webhook_and_the_metrics_tell_what_needs_a_person() {
    let (mut lab, hook, http) =
        (Lab::new(), TcpListener::bind("127.0.0.1:0").unwrap(), format!("127.0.0.1:{}", free_port()));
    let url = format!("http://{}/{}", hook.local_addr().unwrap(), crate::lab::PASSWORD);
    lab.start_coordinator_with(&["--webhook", &url, "--silence", "5s", "--http", &http]);
    lab.join("ship", &["--log-format", "json"]);
    lab.run_on_fleet(JOB).failed(1, &["`t`"]);
    let refused = receive(&hook, 500);
    assert_eq!(receive(&hook, 200), refused);
    assert_eq!([&refused["event"], &refused["errors"][0]["agent"]], ["run_failed", "ship"]);
    assert!(get(&http, "/metrics").contains("rowferry_job_failed{job_name=\"job\"} 1"));
    lab.source.sql("CREATE TABLE t AS SELECT 1 AS id");
    let runs = [(); 2].map(|()| lab.cli(&["start", "job", "--wait", "--idempotency-key", "monday", "--json"]).succeeded().json()["run"].clone());
    assert_eq!(runs[0], runs[1]);
    assert_eq!(receive(&hook, 200)["event"], "run_recovered");
    lab.kill("ship");
    assert_eq!(receive(&hook, 200)["event"], "agent_silent");
    let metrics = get(&http, "/metrics");
    assert!(
        metrics.contains("rowferry_agent_online{agent=\"ship\"} 0")
            && metrics.contains("rowferry_runs_total{job_name=\"job\",state=\"succeeded\"} 1"),
        "{metrics}"
    );
    assert!(get(&http, "/healthz").ends_with("ok\n"));
    assert!(
        lab.read("ship.log")
            .lines()
            .any(|line| serde_json::from_str::<Value>(line).unwrap()["span"]["step"] == "read")
    );
}

#[test]
fn a_service_tells_systemd_how_it_is_and_finishes_its_steps_after_sigterm() {
    let lab = Lab::fleet(&[]);
    lab.source.sql("CREATE TABLE t AS SELECT 1 AS id");
    lab.write("credentials/join", lab.invite("ship"));
    let systemd = UnixDatagram::bind(lab.path("notify")).unwrap();
    systemd.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    let hear = |word: &str| {
        let mut message = [0; 64];
        while !systemd.recv(&mut message).map(|_| message.starts_with(word.as_bytes())).unwrap() {}
    };
    let mut agent = lab.command(&["agent", "--data", "ship", "--connections", "connections.yaml"]);
    agent.env("NOTIFY_SOCKET", lab.path("notify")).env("CREDENTIALS_DIRECTORY", lab.path("credentials"));
    let agent = std::process::Command::new("sh")
        .args(["-c", "WATCHDOG_PID=$$ WATCHDOG_USEC=4000000 exec \"$@\"", "sh"])
        .arg(agent.get_program())
        .args(agent.get_args())
        .envs(agent.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .current_dir(lab.path(""))
        .stderr(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    ["READY=1", "WATCHDOG=1", "WATCHDOG=1"].into_iter().for_each(hear);
    let (lock, run) = (lab.source.lock("t"), lab.start(JOB));
    lab.source.await_blocked(1);
    send_signal(&agent, "TERM");
    hear("STOPPING=1");
    drop(lock);
    assert_eq!(lab.watch(&run).succeeded().step("read")["attempts"], 1);
    Lab::finish(agent).succeeded();
}

#[test]
fn a_backup_has_the_agents_the_positions_and_the_backlog() {
    let mut lab = Lab::fleet(&["ship"]);
    lab.source.sql("CREATE TABLE t AS SELECT 1 AS id");
    lab.target.sql("CREATE TABLE t (id int CONSTRAINT never CHECK (false))");
    lab.run_on_fleet(JOB).failed(1, &["never"]);
    lab.write("hub/connections.yaml", "lake: { url: lake }");
    lab.cli(&["backup", "--data", "hub", "saved"]).succeeded();
    assert_eq!(lab.read("saved/connections.yaml"), "lake: { url: lake }");
    lab.cli(&["agents", "list", "--profile", "early/admin.yaml"]).failed(1, &["when it has started"]);
    lab.kill("hub");
    std::fs::remove_dir_all(lab.path("hub")).unwrap();
    std::fs::rename(lab.path("saved"), lab.path("hub")).unwrap();
    lab.start_coordinator();
    lab.source.sql("UPDATE t SET id = 2");
    lab.target.sql("ALTER TABLE t DROP CONSTRAINT never");
    lab.run_on_fleet(JOB).succeeded();
    assert_eq!(lab.target.sql("SELECT id FROM t ORDER BY 1"), "1\n2");
}

#[test]
fn old_runs_leave_the_history_but_a_jobs_last_one_stays() {
    let mut lab = Lab::new();
    lab.start_coordinator_with(&["--history", "1s"]);
    let job = "- { transfer: read, from: source, query: select 1 }";
    let first = lab.run_on_fleet(job).succeeded().run_id();
    eventually("the first run to go", || {
        lab.run_on_fleet(job).succeeded();
        (lab.cli(&["runs", "show", &first]).status == Some(1)).then_some(())
    });
    assert_eq!(lab.cli(&["jobs", "show", "job", "--json"]).json()["last_run"]["state"], "succeeded");
}
