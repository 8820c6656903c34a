//! Secrets and rows stay where they belong, and commands do no harm by accident.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::lab::{Lab, python};
use crate::services::receive;

const MASKING: &str = r#"- transfer: read
  from: files
  files: people.csv
  types: { age: int }
  on_error: { reject: 9 }
  output: { drop: [card] }
  script: |
    if I.id == 2 then return ERROR, "too young" end
    W.address = I.email
    O.email = sha256(W.address)
- { load: people, to: target, type: insert }"#;
const PEOPLE: &str = "id,email,card,age
1,ann@secret.example,secret-1,30\n2,bo@secret.example,secret-2,3\n3,cy@secret.example,secret-3,old\n";

#[test]
fn rejects_withhold_what_a_transfer_masks_drops_or_leaves_out() {
    let lab = Lab::new();
    // The last line lacks its first field, so the address stands in the place of the id.
    lab.write("files/people.csv", format!("{PEOPLE}di@secret.example,secret-4,40\n"));
    let records = |steps: &str| {
        let ran = lab.run(steps).succeeded();
        let rejects = lab.rejects(&ran);
        assert!(!json!(rejects).to_string().contains("secret"), "{rejects:?}");
        rejects.iter().map(|reject| reject["record"].clone()).collect::<Value>()
    };
    let hidden = "(withheld)";
    assert_eq!(
        records(MASKING),
        json!([
            { "id": "2", "email": hidden, "card": hidden, "age": "3" },
            { "id": "3", "email": hidden, "card": hidden, "age": "old" },
            { "id": hidden, "email": hidden, "card": hidden },
        ])
    );
    lab.write("files/people.csv", PEOPLE);
    let narrow = records(
        "- { transfer: read, from: files, files: people.csv, columns: [id, age], types: { age: int }, on_error: { reject: 1 } }",
    );
    assert_eq!([&narrow[0]["id"], &narrow[0]["age"]], ["3", "old"]);

    // The reject of a JSONL file is its whole line.
    lab.write(
        "files/people.jsonl",
        r#"{"id": 3, "email": "cy@secret.example", "card": "secret-3", "age": "old"}"#,
    );
    assert_eq!(records(&MASKING.replace("people.csv", "people.jsonl")).as_array().unwrap().len(), 1);

    // The line lacks its name, and so has just as many fields as the transfer reads.
    lab.write("files/short.csv", "id,name,email,card\n1,Ann,a@b.example,1\n2,bo@secret.example,secret-2\n");
    for keys in ["columns: [id, name]", "columns: [id, name, email], script: 'O.email = sha256(I.email)'"] {
        let steps = format!(
            "- {{ transfer: read, from: files, files: short.csv, on_error: {{ reject: 1 }}, {keys} }}"
        );
        assert_eq!(records(&steps), json!([{ "id": hidden, "name": hidden, "email": hidden }]));
    }
}

#[test]
fn a_trace_shows_old_values_only_to_someone_who_may_change_the_job() {
    let lab = Lab::fleet(&[]);
    lab.write("files/people.csv", PEOPLE);
    lab.write_job(MASKING);
    lab.cli(&["apply", "job.yaml"]).succeeded();
    let trace = |role: &str| {
        let token = lab.token(&format!("an-{role}"), role, &[]);
        lab.cli(&["preview", "job", "read", "--trace", "--json", "--token", &token]).succeeded()
    };
    assert_eq!(trace("admin").json()["records"][0]["before"]["I"]["email"], "ann@secret.example");
    let withheld = trace("operator");
    assert!(!withheld.stdout.contains("secret"), "{}", withheld.stdout);
    let record = &withheld.json()["records"][0];
    assert_eq!(record["before"]["I"]["age"], 30);
    assert_eq!(record["after"]["O"]["email"].as_str().unwrap().len(), 64);
}

#[test]
fn a_job_moves_and_a_working_agent_is_replaced_only_on_request() {
    let mut lab = Lab::fleet(&["ship"]);
    let apply = |project: &str, flags: &[&str]| {
        lab.write_job(&format!("- {{ transfer: read, from: source, table: t }}\nproject: {project}"));
        lab.cli(&[&["apply", "job.yaml"], flags].concat())
    };
    let project = || lab.cli(&["jobs", "list", "--json"]).json()[0]["project"].clone();
    apply("sales", &[]).succeeded();
    apply("hr", &[]).failed(1, &["in project `sales`", "--move"]);
    assert_eq!(project(), "sales");
    apply("hr", &["--move"]).succeeded();
    assert_eq!(project(), "hr");

    lab.cli(&["agents", "invite", "ship"]).failed(1, &["is online", "--replace"]);
    assert_eq!(
        lab.cli(&["agents", "invite", "ship", "--replace", "--json"]).succeeded().json()["replaces"],
        true
    );
    assert_eq!(lab.cli(&["agents", "invite", "boat"]).succeeded().stderr, "");
    lab.kill("ship");
    lab.await_agent("ship", false);
    assert!(lab.cli(&["agents", "invite", "ship"]).succeeded().stderr.contains("has joined before"));
}

#[test]
fn a_start_form_that_is_sent_twice_starts_one_run() {
    let mut lab = Lab::new();
    let url = crate::console::serve(&mut lab, &[]);
    lab.write("files/a.csv", "id\n1\n");
    lab.write_job("- { transfer: read, from: files, files: a.csv }\n- { load: t, to: target, type: insert }");
    lab.cli(&["apply", "job.yaml"]).succeeded();
    let call = format!(
        "import http.client, json, re, urllib.parse
def call(path, form=None, cookie=''):
    server = http.client.HTTPConnection('{}')
    headers = {{'content-type': 'application/x-www-form-urlencoded', 'cookie': cookie}}
    server.request('POST' if form else 'GET', path, form and urllib.parse.urlencode(form), headers)
    return server.getresponse()",
        url.strip_prefix("http://").unwrap()
    );
    let open_page = || {
        lab.python(&format!(
            r#"{call}
cookie = call('/login', {{'token': open('operator.token').read()}}).getheader('set-cookie').split(';')[0]
form = re.search(r'action="/jobs/job/start".*?</form>', call('/jobs/job', cookie=cookie).read().decode())[0]
json.dump([dict(re.findall(r'name="([^"]+)" value="([^"]*)"', form)), cookie], open('form.json', 'w'))"#
        ))
    };
    let click = || {
        let page = lab.python(&format!(
            "{call}\nprint(call('/jobs/job/start', *json.load(open('form.json'))).getheader('location'))"
        ));
        lab.watch(page.strip_prefix("/runs/").unwrap()).succeeded().run_id()
    };
    open_page();
    assert_eq!(click(), click());
    assert_eq!(lab.target.sql("SELECT count(*) FROM t"), "1");
    open_page();
    click();
    assert_eq!(lab.target.sql("SELECT count(*) FROM t"), "2");
}

#[test]
fn a_program_gets_no_secret_but_its_own() {
    let lab = Lab::new();
    lab.declare(
        "shop: { url: 'postgres://me:${SHOP_PASSWORD}@127.0.0.1:1/shop' }
legacy: { command: [/bin/sh, -c, 'echo name; /usr/bin/env | /usr/bin/cut -d= -f1'], format: csv, env: { LOGIN: '${LEGACY_PASSWORD}' } }",
    );
    lab.write_job(
        "- { transfer: read, from: legacy }\n- { load: names, to: files, file: names.csv, type: replace }",
    );
    let secrets = ["SHOP_PASSWORD", "AWS_SECRET_ACCESS_KEY", "ROWFERRY_WEBHOOK", "CREDENTIALS_DIRECTORY"];
    let mut run = lab.command(&["run", "job.yaml"]);
    run.envs(secrets.map(|name| (name, "x"))).env("LEGACY_PASSWORD", "x").env("ORACLE_HOME", "/opt/oracle");
    Lab::finish(run.spawn().unwrap()).succeeded();
    let names = lab.read("files/names.csv");
    let has = |name: &str| names.lines().any(|line| line == name);
    assert!(has("LOGIN") && has("ORACLE_HOME") && !secrets.into_iter().any(has), "{names}");
}

#[test]
fn a_refused_notice_holds_up_no_other_and_names_stay_plain_text() {
    let mut lab = Lab::new();
    let hook = TcpListener::bind("127.0.0.1:0").unwrap();
    lab.start_coordinator_with(&["--webhook", &format!("http://{}/", hook.local_addr().unwrap())]);
    let fail = |file: &str| {
        lab.run_on_fleet(&format!("- {{ transfer: read, from: files, files: '{file}.csv' }}"))
            .failed(1, &[])
            .run_id()
    };
    let refused = fail("a");
    let next = fail("<!channel> @all [a](b) &");
    assert_eq!(receive(&hook, 400)["run"], refused.as_str());
    let postponed = receive(&hook, 429);
    assert_eq!(postponed["run"], next.as_str());
    assert_eq!(receive(&hook, 200), postponed);
    let text = postponed["text"].as_str().unwrap();
    assert!(text.contains("&lt;!channel&gt; @\u{200b}all [a]\u{200b}(b) &amp;"), "{text}");
    assert!(postponed["errors"][0]["message"].as_str().unwrap().contains("<!channel> @all"));
}

/// The stand-in lets another writer store the object after rowferry's last look at it.
#[test]
fn a_large_azure_or_google_object_never_overwrites_another_writers() {
    let lab = Lab::new();
    let mut stand_in = python();
    stand_in.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/object_stores.py")).current_dir(lab.path(""));
    // It ends when its input is closed.
    let mut stand_in = stand_in.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut port = String::new();
    BufReader::new(stand_in.stdout.as_mut().unwrap()).read_line(&mut port).unwrap();
    let endpoint = format!("http://127.0.0.1:{}", port.trim());
    lab.declare(&format!(
        "azure: {{ url: 'az://lake', writable: true, storage: {{ endpoint: '{endpoint}', account_name: lab, account_key: a2V5 }} }}
google: {{ url: 'gs://lake', writable: true, storage: {{ base_url: '{endpoint}', bearer_token: key, allow_http: 'true' }} }}"
    ));
    lab.write("files/large.csv", format!("text\n{}", format!("{}\n", "x".repeat(1 << 16)).repeat(130)));
    for cloud in ["azure", "google"] {
        let object = format!("objects/{cloud}.csv");
        let steps = format!(
            "- {{ transfer: read, from: files, files: large.csv }}
- {{ load: write, to: {cloud}, file: {cloud}.csv, type: insert, retries: 0 }}"
        );
        lab.write("rival", "text\nrival\n");
        assert_eq!(lab.run(&steps).status, Some(1));
        assert_eq!(lab.read(&object).len(), "text\nrival\n".len(), "{cloud}");

        std::fs::remove_dir_all(lab.path(".rowferry")).unwrap();
        lab.run(&steps.replace("insert", "replace")).succeeded();
        assert!(lab.read(&object) == lab.read("files/large.csv"), "{cloud}");
    }
    assert_eq!(lab.files_in("objects"), ["azure.csv", "google.csv"]);
    assert!(stand_in.wait().unwrap().success());
}
