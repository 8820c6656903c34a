//! How sites join, get labels, show their logs and are retired.

use std::io::{BufRead, BufReader};

use futures::{StreamExt, stream};
use rowferry_identity::{Invite, Profile};
use rowferry_proto::v1::agent_service_client::AgentServiceClient;
use rowferry_proto::v1::{self, session_request, session_response};
use rowferry_proto::{Line, from_status};
use serde_json::{Value, json};

use crate::lab::{Lab, Ran};

/// Runs a command line whose arguments are separated by single spaces.
fn type_in(lab: &Lab, line: &str) -> Ran {
    lab.cli(&line.split(' ').collect::<Vec<_>>())
}

fn labels_of(lab: &Lab, name: &str) -> Value {
    let agents = type_in(lab, "agents list --json").json();
    agents.as_array().unwrap().iter().find(|agent| agent["name"] == name).unwrap()["labels"].clone()
}

#[test]
fn an_invite_for_many_admits_only_new_names_and_gives_them_its_labels() {
    let mut lab = Lab::fleet(&[]);
    for (mistake, words) in [
        ("store-*", "add --uses N"),
        ("store-1 --uses 2", "only one agent"),
        ("store-* --uses 2 --replace", "replaces no agent"),
        ("store-1 --label name=x", "cannot be called `name`"),
        ("store-1 --label id=../x", "no valid value"),
        ("store-1 --label id=o'b", "no valid value"),
    ] {
        type_in(&lab, &format!("agents invite {mistake}")).failed(2, &[words]);
    }
    let invite = |lab: &Lab, line: &str| {
        type_in(lab, &format!("agents invite {line}")).succeeded().stdout.trim().to_owned()
    };
    let many = invite(&lab, "* --uses 3 --label region=north");
    let list = type_in(&lab, "agents list").stdout;
    assert!(list.contains("INVITED") && list.contains("region=north") && !list.contains(&many), "{list}");
    assert_eq!(type_in(&lab, "agents list --json").json().as_array().unwrap().len(), 1);

    lab.start_agent("store-1", &["--join", &many, "--name", "store-1"]);
    let join = |lab: &Lab, invite: &str, more: &str| {
        type_in(lab, &format!("agent --data other --join {invite}{more}"))
    };
    join(&lab, &many, "").failed(2, &["has not said its name", "0.1.0"]);
    join(&lab, &many, " --name local").failed(2, &["coordinator's own agent"]);
    join(&lab, &many, " --name store-1").failed(1, &["replaces none"]);
    let for_depots = invite(&lab, "depot-* --uses 1");
    join(&lab, &for_depots, " --name store-2").failed(2, &["does not match"]);
    type_in(&lab, "agents revoke depot-*").succeeded();
    join(&lab, &for_depots, " --name depot-1").failed(1, &["does not know this invite"]);
    assert_eq!(type_in(&lab, "agents list --invites --json").json()[0]["uses_left"], 2);

    // A host that has joined ignores a later invite for many, and a copy of its folder cannot pass for another host.
    lab.kill("store-1");
    lab.await_agent("store-1", false);
    type_in(&lab, "agent --data store-1 --name store-2").failed(2, &["that of agent `store-1`"]);
    lab.start_agent("store-1", &["--join", &invite(&lab, "store-* --uses 1"), "--name", "store-1"]);

    type_in(&lab, "agents label store-1 id=17 size=small").succeeded();
    type_in(&lab, "agents label store-1 --remove size").succeeded();
    type_in(&lab, "agents revoke store-1").succeeded();
    lab.await_exit("store-1");
    join(&lab, &many, " --name store-1").failed(1, &["replaces none"]);
    let own = lab.invite("store-1");
    join(&lab, &own, " --name store-2").failed(2, &["is for agent `store-1`"]);
    lab.start_agent("store-1", &["--join", &own]);
    assert_eq!(labels_of(&lab, "store-1"), json!({ "id": "17", "region": "north" }));
    lab.kill("store-1");
    lab.await_agent("store-1", false);
    lab.start_agent("store-1", &["--join", &invite(&lab, "store-1 --label id=18")]);
    assert_eq!(labels_of(&lab, "store-1"), json!({ "id": "18" }));
    assert!(type_in(&lab, "audit").stdout.contains("label_agent"));
}

async fn join_as(line: &Line, secret: &str, name: &str, request: &str) -> Result<(), String> {
    let request =
        v1::JoinRequest { secret: secret.into(), certificate_request: request.into(), name: name.into() };
    let answer = AgentServiceClient::new(line.clone()).join(request).await;
    answer.map(drop).map_err(|status| from_status(status).to_string())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_sites_join_at_once_from_one_address_and_their_receipt_stays_short() {
    rowferry_identity::install_crypto();
    let lab = Lab::fleet(&[]);
    let token = type_in(&lab, "agents invite store-* --uses 1010").succeeded().stdout;
    let Invite { coordinator, authority, secret, .. } = Invite::from_token(&token).unwrap();
    let line =
        rowferry_proto::dial_to_join(&rowferry_proto::Route::direct(&coordinator), &authority).await.unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    let request = rcgen::CertificateParams::default().serialize_request(&key).unwrap().pem().unwrap();

    // One site with a stale invite locks nobody else out.
    for _ in 0..10 {
        join_as(&line, "stale", "store-0", &request).await.unwrap_err();
    }
    assert!(join_as(&line, "stale", "store-0", &request).await.unwrap_err().contains("wait a minute"));
    for _answer_is_lost in 0..2 {
        join_as(&line, &secret, "store-0", &request).await.unwrap();
    }
    let names: Vec<String> = (1..1020).map(|number| format!("store-{number}")).collect();
    let answers =
        futures::future::join_all(names.iter().map(|name| join_as(&line, &secret, name, &request))).await;
    let refusals: Vec<String> = answers.into_iter().filter_map(Result::err).collect();
    assert!(refusals.len() == 10 && refusals.iter().all(|why| why.contains("is used up")), "{refusals:?}");
    assert_eq!(type_in(&lab, "agents list --json").json().as_array().unwrap().len(), 1011);

    let run =
        lab.start("- { transfer: read, agent: store-*, from: source, table: t, missing: skip, wait: 1s }");
    let Ran { stdout, stderr, .. } = lab.cli(&["runs", "watch", &run]);
    assert!(
        stdout.contains("1,010 agents") && stdout.lines().count() + stderr.lines().count() < 12,
        "{stdout}{stderr}"
    );
    assert_eq!(lab.watch(&run).json()["steps"].as_array().unwrap().len(), 1010);
}

/// Opens a session in the name of an agent whose process has been stopped.
async fn open_session(
    client: &mut AgentServiceClient<Line>,
    features: &[&str],
) -> tonic::Streaming<v1::SessionResponse> {
    let hello =
        v1::Hello { features: features.iter().map(|name| (*name).into()).collect(), ..Default::default() };
    let first = v1::SessionRequest { message: Some(session_request::Message::Hello(hello)) };
    let mut orders =
        client.session(stream::iter([first]).chain(stream::pending())).await.unwrap().into_inner();
    orders.message().await.unwrap();
    orders
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agents_log_is_fetched_and_followed_without_rows() {
    rowferry_identity::install_crypto();
    let mut lab = Lab::fleet(&["ship"]);
    let mut follower = lab.command(&["agents", "logs", "ship", "--follow"]).spawn().unwrap();
    let mut followed = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(followed.next().unwrap().ends_with("joined as `ship`"));

    lab.source.sql("CREATE TABLE t AS SELECT 'ada@example.com' AS email");
    let job = "- { transfer: read, agent: ship, from: source, table: t }
- { transfer: bad, agent: ship, from: source, table: t, after: [read], script: 'error(I.email)' }
- { load: t, input: read, to: target, type: insert }";
    let run = lab.run_on_fleet(job).run_id();
    assert!(followed.any(|line| line.contains(&format!("step `bad` of job `job` in run {run} failed with"))));
    let log = type_in(&lab, "agents logs ship --json").succeeded();
    assert!(log.stdout.contains("succeeded") && !log.stdout.contains("ada@"), "{log:?}");
    assert_eq!(log.json()[0]["level"], "info");
    let own = type_in(&lab, "agents logs local").succeeded().stdout;
    assert!(own.contains("step `t`") && !own.contains("`bad`"), "{own}");

    lab.kill("ship");
    Lab::finish(follower).failed(1, &["has gone offline"]);
    lab.await_agent("ship", false);
    type_in(&lab, "agents logs ship").failed(1, &["is offline"]);
    type_in(&lab, "agents logs boat").failed(1, &["no agent `boat`"]);

    let profile = Profile::read(&lab.path("ship/identity.yaml")).unwrap();
    let line =
        rowferry_proto::dial(&rowferry_proto::Route::direct(&profile.coordinator), &profile.credentials)
            .await
            .unwrap();
    let mut client = AgentServiceClient::new(line);
    let _old = open_session(&mut client, &[]).await;
    type_in(&lab, "agents logs ship").failed(1, &["too old"]);

    let mut orders = open_session(&mut client, &["logs"]).await;
    let reader = lab.command(&["agents", "logs", "ship", "--json"]).spawn().unwrap();
    let Some(session_response::Message::SendLog(order)) = orders.message().await.unwrap().unwrap().message
    else {
        panic!("not an order for the log")
    };
    let text = format!("a\u{1b}[2J\nb{}", "c".repeat(600));
    let lines = vec![v1::LogLine { text, ..Default::default() }; 1500];
    client.send_log(stream::iter([v1::SendLogRequest { order: order.id, lines }])).await.unwrap();
    let shown = Lab::finish(reader).succeeded().json();
    assert_eq!(shown.as_array().unwrap().len(), 1000);
    assert_eq!(shown[0]["text"], format!("a [2J b{}", "c".repeat(493)));
}

#[test]
fn a_retired_site_leaves_only_its_loaded_rows_and_a_later_one_starts_from_nothing() {
    let mut lab = Lab::fleet(&["site-1", "site-2", "site-3"]);
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
    let job = "- { transfer: read, agent: site-*, from: source, table: t, mode: journal }
- { load: t, to: target, type: apply }";
    lab.run_on_fleet(job).succeeded();
    lab.write("own.yaml", "name: own\nsteps:\n- { transfer: read, agent: site-1, from: source, table: t }");
    type_in(&lab, "apply own.yaml").succeeded();
    let on_source = |lab: &Lab| {
        lab.source.sql(
            "SELECT count(*), (SELECT count(*) FROM pg_publication) FROM pg_replication_slots
             WHERE database = current_database()",
        )
    };
    assert_eq!(on_source(&lab), "3|3");

    // Each site has a row that waits in the backlog.
    lab.source.sql("INSERT INTO t VALUES (2)");
    lab.target.sql("ALTER TABLE t ADD CONSTRAINT closed CHECK (id < 2)");
    assert_eq!(lab.run_on_fleet(job).status, Some(1));
    type_in(&lab, "agents retire site-1").failed(1, &["job `job`", "would drop 1 row", "--force"]);
    assert_eq!(on_source(&lab), "3|3");
    let retired = type_in(&lab, "agents retire site-1 --force --json").succeeded().json();
    assert_eq!(
        retired["jobs"],
        json!([
            { "job": "job", "positions": 1, "dropped_rows": 1, "names_agent": false },
            { "job": "own", "positions": 0, "dropped_rows": 0, "names_agent": true },
        ])
    );
    assert_eq!((lab.await_exit("site-1"), on_source(&lab).as_str()), (Some(1), "2|2"));
    lab.target.sql("ALTER TABLE t DROP CONSTRAINT closed");
    lab.run_on_fleet(job).succeeded();
    let loaded =
        |lab: &Lab| lab.target.sql("SELECT string_agg(_agent || ':' || id, ' ' ORDER BY _agent, id) FROM t");
    assert_eq!(loaded(&lab), "site-1:1 site-2:1 site-2:2 site-3:1 site-3:2");

    // A site that is gone for good cannot drop its slot.
    lab.kill("site-3");
    type_in(&lab, "agents revoke site-3").succeeded();
    type_in(&lab, "agents retire site-3").failed(1, &["cannot clean up its source", "--force"]);
    let warning = type_in(&lab, "agents retire site-3 --force").succeeded().stderr;
    let slots =
        lab.source.sql("SELECT slot_name FROM pg_replication_slots WHERE database = current_database()");
    assert_eq!(slots.lines().filter(|slot| warning.contains(slot)).count(), 1, "{warning}");
    type_in(&lab, "agents retire site-3").failed(1, &["no agent `site-3`"]);

    lab.join("site-1", &[]);
    lab.run_on_fleet(job).succeeded();
    assert_eq!(loaded(&lab), "site-1:1 site-1:2 site-2:1 site-2:2 site-3:1 site-3:2");
}

#[test]
fn a_later_agent_of_a_retired_name_never_inserts_its_rows_again_unasked() {
    let mut lab = Lab::fleet(&[]);
    let shop = "CREATE TABLE t (id INTEGER PRIMARY KEY); INSERT INTO t VALUES (1)";
    for name in ["branch-1", "branch-2"] {
        lab.open_branch(name, shop);
    }
    lab.target.sql("CREATE TABLE t (id bigint, _agent text)");
    let job = "- { transfer: read, agent: branch-*, from: shop, table: t, cursor: id, missing: skip }
- { load: t, to: target, type: insert }";
    lab.run_on_fleet(job).succeeded();
    type_in(&lab, "agents retire branch-2").succeeded();
    lab.await_exit("branch-2");
    lab.run_on_fleet(job).succeeded();

    std::fs::remove_dir_all(lab.path("branch-2")).unwrap();
    lab.open_branch("branch-2", shop);
    assert_eq!(type_in(&lab, "start job --wait").status, Some(3));
    let error = lab.await_site("branch-2", "stopped")["error"]["message"].to_string();
    assert!(error.contains("has been retired") && error.contains("--agent branch-2"), "{error}");
    assert!(error.contains("earlier rows of `branch-2`") && !error.contains("empty"), "{error}");
    assert_eq!(lab.target.sql("SELECT count(*) FROM t"), "2");

    // The advice must not cost the other site its rows.
    let warning = type_in(&lab, "reset job read --agent branch-2").succeeded().stderr;
    assert!(warning.contains("earlier rows of `branch-2`") && !warning.contains("empty"), "{warning}");
    lab.target.sql("DELETE FROM t WHERE _agent = 'branch-2'");
    lab.run_on_fleet(job).succeeded();
    assert_eq!(lab.target.sql("SELECT _agent, id FROM t ORDER BY 1"), "branch-1|1\nbranch-2|1");
}

#[test]
fn a_retired_target_loses_its_backlog_and_a_later_one_lacks_the_earlier_rows() {
    let mut lab = Lab::fleet(&[]);
    for name in ["branch-1", "branch-2"] {
        lab.open_branch(name, "");
    }
    lab.source.sql("CREATE TABLE prices (id serial)");
    let job = "- { transfer: read, from: source, table: prices, cursor: id }
- { load: prices, agent: branch-*, to: shop, type: insert, missing: skip, wait: 1s }";
    let run = |lab: &Lab| {
        lab.source.sql("INSERT INTO prices DEFAULT VALUES");
        lab.run_on_fleet(job).status
    };
    assert_eq!(run(&lab), Some(0));
    lab.kill("branch-2");
    assert_eq!(run(&lab), Some(3));
    assert_eq!(type_in(&lab, "agents retire branch-2 --json").succeeded().json()["dropped_rows"], 1);
    let positions = type_in(&lab, "positions job --json").json();
    assert_eq!((&positions[0]["position"], &positions[0]["backlog"]), (&json!("2"), &json!([])));

    std::fs::remove_dir_all(lab.path("branch-2")).unwrap();
    lab.open_branch("branch-2", "");
    assert_eq!(type_in(&lab, "start job --wait").status, Some(3));
    let error = lab.await_site("branch-2", "stopped")["error"]["message"].to_string();
    assert!(error.contains("would lack the rows"), "{error}");
    type_in(&lab, "reset job --keep-position").succeeded();
    assert_eq!(run(&lab), Some(0));
    let ids = |name: &str| -> String {
        let shop = lab.sqlite(&format!("{name}/shop.db"));
        shop.query_row("SELECT group_concat(id) FROM prices", [], |row| row.get(0)).unwrap()
    };
    assert_eq!([ids("branch-1"), ids("branch-2")], ["1,2,3", "3"]);
}
