//! The web console, in headless Chromium. What the browser does and expects is in `console.py`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use crate::lab::{Lab, python};

const JOB: &str = "- { transfer: read, agent: ship, from: files, files: '${param.file}' }
- { load: write, to: target, table: people, type: insert, on_error: { reject: 10 } }";

fn visit(lab: &Lab, story: &str, url: &str) -> Child {
    let mut command = python();
    command
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/console.py"))
        .args([story, url])
        .current_dir(lab.path(""));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn word_after(lab: &Lab, service: &str, words: &str) -> String {
    let log = lab.read(&format!("{service}.log"));
    log.split(words).nth(1).unwrap().split_whitespace().next().unwrap().into()
}

/// Starts a coordinator, writes a token of each role to `ROLE.token`, and gives the console's address.
pub(crate) fn serve(lab: &mut Lab, flags: &[&str]) -> String {
    lab.start_coordinator_with(&[&["--http", "127.0.0.1:0"], flags].concat());
    for (name, role) in [("ann", "admin"), ("olga", "operator"), ("vic", "viewer")] {
        let token = lab.cli(&["tokens", "create", name, "--role", role]).succeeded().stdout;
        lab.write(&format!("{role}.token"), token);
    }
    word_after(lab, "hub", "serving ")
}

fn certify(lab: &Lab, name: &str) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    lab.write(&format!("{name}.crt"), made.cert.pem());
    lab.write(&format!("{name}.key"), made.signing_key.serialize_pem());
}

#[test]
fn over_tls_an_operator_runs_a_job_by_keyboard_and_a_viewer_only_looks() {
    let mut lab = Lab::new();
    certify(&lab, "web");
    let url = serve(&mut lab, &["--http-certificate", "web.crt", "--http-key", "web.key"]);
    lab.join("ship", &[]);
    lab.target.sql(r#"CREATE TABLE people (id int, "<script>" text, "=1+1" int, note text)"#);
    lab.write("files/people.csv", "id,<script>,=1+1\n1,<b>Ada</b>,2\n2,<b>Bo</b>,x;=2+2\n");
    lab.write_job(JOB);
    lab.cli(&["apply", "job.yaml"]).succeeded();

    // The run cannot end before the browser has seen it running, which the script says with a line.
    let lock = lab.target.lock("people");
    let mut browser = visit(&lab, "fleet", &url);
    BufReader::new(browser.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    drop(lock);
    Lab::finish(browser).succeeded();

    assert_eq!(lab.target.sql(r#"SELECT "<script>" FROM people"#), "<b>Ada</b>");
    // None of the refused requests has started a run.
    assert_eq!(lab.cli(&["runs", "list", "--json"]).json().as_array().unwrap().len(), 1);
    lab.await_log("hub", "agent `ship` is revoked");
}

#[test]
fn the_demo_serves_the_console_behind_a_link_until_it_is_stopped() {
    let mut lab = Lab::new();
    lab.spawn("demo", &["demo", "--serve"]);
    lab.await_log("demo", "for the console");
    let visited = Lab::finish(visit(&lab, "demo", &word_after(&lab, "demo", "Open ")));
    // First, because a demo that is killed leaves its agents behind.
    lab.signal("demo", "INT");
    assert_eq!(lab.await_exit("demo"), Some(0));
    visited.succeeded();
}

#[test]
fn behind_a_proxy_the_cookie_is_secure_and_bad_certificates_are_refused() {
    let mut lab = Lab::new();
    ["web", "other"].iter().for_each(|name| certify(&lab, name));
    let start = |flags: &[&str]| {
        lab.cli(
            &[
                &["coordinator", "--data", "unused", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"],
                flags,
            ]
            .concat(),
        )
    };
    start(&["--http-certificate", "web.crt"]).failed(2, &["go together"]);
    start(&["--http-certificate", "web.crt", "--http-key", "web.crt"]).failed(2, &["cannot read a key"]);
    start(&["--http-certificate", "web.crt", "--http-key", "other.key"]).failed(2, &["own key"]);

    let url = serve(&mut lab, &["--http-behind-proxy"]);
    let cookie = lab.python(&format!(
        "import http.client, urllib.parse
server = http.client.HTTPConnection('{}')
form = urllib.parse.urlencode({{'token': open('viewer.token').read()}})
server.request('POST', '/login', form, {{'content-type': 'application/x-www-form-urlencoded'}})
print(server.getresponse().getheader('set-cookie'))",
        url.strip_prefix("http://").unwrap()
    ));
    assert!(cookie.starts_with("__Host-rowferry=") && cookie.contains("; Secure"), "{cookie}");
}

#[test]
fn a_run_links_only_to_what_is_left_of_its_job() {
    let mut lab = Lab::new();
    let url = serve(&mut lab, &[]);
    lab.write("files/a.csv", "id\n1\n");
    let run = lab.run_on_fleet("- { transfer: read, from: files, files: a.csv }").succeeded().run_id();
    let program = format!(
        "import http.client, re, urllib.parse
server = http.client.HTTPConnection('{}')
form = urllib.parse.urlencode({{'token': open('viewer.token').read()}})
server.request('POST', '/login', form, {{'content-type': 'application/x-www-form-urlencoded'}})
answer = server.getresponse()
answer.read()
cookie = answer.getheader('set-cookie').split(';')[0]
for path in ['/runs', '/runs/{run}']:
    server.request('GET', path, headers={{'cookie': cookie}})
    answer = server.getresponse()
    assert answer.status == 200
    print(*sorted(set(re.findall(r'/jobs/[\\w/]+|[(]deleted[)]', answer.read().decode()))))",
        url.strip_prefix("http://").unwrap()
    );
    assert_eq!(lab.python(&program), "/jobs/job\n/jobs/job /jobs/job/steps/read /jobs/job/versions/1");
    lab.cli(&["jobs", "delete", "job"]).succeeded();
    assert_eq!(lab.python(&program), "(deleted)\n(deleted)");
    lab.write_job("- { transfer: other, from: files, files: a.csv }");
    lab.cli(&["apply", "job.yaml"]).succeeded();
    assert_eq!(lab.python(&program), "/jobs/job\n/jobs/job");
}
