//! Steps that differ from site to site: labels, `${agent...}`, `rename`, `overrides` and `route`.

use rowferry_proto::v1;
use serde_json::{Value, json};
use tonic::Code;

use crate::lab::{Lab, Ran};
use crate::protocol::Impostor;

impl Lab {
    /// Gives agents their labels, and waits until they are back.
    fn set_labels(&mut self, labels: &[(&str, Value)]) {
        self.kill("hub");
        for (agent, labels) in labels {
            let update = "UPDATE agents SET labels = ?1 WHERE name = ?2";
            assert_eq!(
                self.sqlite("hub/state.db").execute(update, [&labels.to_string(), *agent]).unwrap(),
                1
            );
        }
        self.start_coordinator();
        labels.iter().for_each(|(agent, _)| self.await_agent(agent, true));
    }

    /// The one text that a query gives in a branch's database, or an empty one for NULL.
    fn ask_branch(&self, name: &str, query: &str) -> String {
        let database = self.sqlite(&format!("{name}/shop.db"));
        database.query_row(query, [], |row| row.get::<_, Option<String>>(0)).unwrap().unwrap_or_default()
    }
}

/// The entry of a receipt or a plan for one step on one agent.
fn entry(ran: &Ran, step: &str, agent: &str) -> Value {
    let all = ran.json();
    let found =
        all["steps"].as_array().unwrap().iter().find(|one| one["name"] == step && one["agent"] == agent);
    found.unwrap_or_else(|| panic!("no `{step}` on `{agent}` in {all}")).clone()
}

#[test]
fn each_site_runs_the_step_with_its_own_labels_and_overrides() {
    let mut lab = Lab::fleet(&[]);
    let rows = "VALUES (1, 'Ulm', 'o''hara'), (2, 'Kiel', 'lee')";
    let table = |name: &str, city: &str| {
        format!(
            "CREATE TABLE {name} (id INTEGER PRIMARY KEY, {city} TEXT, boss TEXT); INSERT INTO {name} {rows}"
        )
    };
    lab.open_branch("north-1", &table("t_a", "city"));
    lab.open_branch("north-2", &table("old", "town"));
    lab.open_branch("007", &table("t_b", "ort"));
    lab.set_labels(&[
        ("north-1", json!({ "region": "north", "kind": "a", "boss": "o'hara" })),
        ("north-2", json!({ "region": "north", "boss": "lee" })),
        ("007", json!({ "region": "south", "kind": "b", "boss": "x' or 'a'='a" })),
    ]);
    let job = "- transfer: read
  agent: [{ labels: { region: north } }, 007]
  from: shop
  table: t_${agent.kind}
  where: boss = ${agent.boss}
  rename: { ort: city, bos: chief }
  overrides:
    north-*: { rename: { town: wrong } }
    north-2: { table: old, rename: { town: city } }
- { load: t, to: target, type: replace }";
    let ran = lab.run_on_fleet(job).succeeded();
    assert_eq!(lab.target.sql("SELECT _agent, id, city FROM t ORDER BY 1"), "north-1|1|Ulm\nnorth-2|2|Kiel");
    let notes = entry(&ran, "read", "north-2")["notes"].clone();
    assert_eq!(notes, json!(["`rename` finds no column `bos`; did you mean `boss`?"]));
    lab.cli(&["verify", "job"]).succeeded();

    let planned = entry(&lab.cli(&["plan", "job", "--json"]).succeeded(), "read", "north-2");
    assert_eq!((&planned["table"], &planned["columns"][1]["name"]), (&json!("old"), &json!("city")));
    let options = planned["options"].to_string();
    assert!(options.contains("'lee'") && options.contains("north-*, north-2"), "{options}");

    // A label that is missing, or that would lead to another schema, fails its own site.
    lab.set_labels(&[
        ("north-1", json!({ "region": "north", "kind": "a" })),
        ("007", json!({ "kind": "b.c", "boss": "" })),
    ]);
    lab.await_agent("north-2", true);
    let ran = lab.run_on_fleet(job);
    let error = |agent| entry(&ran, "read", agent)["error"].to_string();
    assert!(error("north-1").contains("rowferry agents label north-1 boss=VALUE"), "{ran:?}");
    assert!(error("007").contains("cannot be part of"), "{ran:?}");
    assert_eq!(error("north-2"), "null");
}

#[test]
fn an_override_frees_the_backlog_of_a_site_that_has_renamed_a_column() {
    let mut lab = Lab::fleet(&[]);
    lab.open_branch(
        "store-1",
        "CREATE TABLE t (id INTEGER PRIMARY KEY, town TEXT); INSERT INTO t VALUES (1, 'Ulm')",
    );
    lab.target.sql("CREATE TABLE t (_agent text, id bigint, city text)");
    let job = |keys: &str| {
        format!(
            "- {{ transfer: read, agent: [store-1], from: shop, table: t, cursor: id{keys} }}
- {{ load: t, to: target, type: insert }}"
        )
    };
    assert_ne!(lab.run_on_fleet(&job("")).status, Some(0));
    lab.at_branch("store-1", "INSERT INTO t VALUES (2, 'Kiel')");
    lab.run_on_fleet(&job(", overrides: { store-1: { rename: { town: city } } }")).succeeded();
    assert_eq!(lab.target.sql("SELECT * FROM t ORDER BY id"), "store-1|1|Ulm\nstore-1|2|Kiel");
}

#[test]
fn keys_omitted_values_and_masks_follow_a_rename() {
    let lab = Lab::new();
    lab.source.sql(
        "CREATE TABLE a (nr int PRIMARY KEY, n int, big text); ALTER TABLE a ALTER big SET STORAGE EXTERNAL;
         INSERT INTO a VALUES (1, 0, repeat('x', 9000)), (2, 0, 'y');
         CREATE TABLE b (nr int PRIMARY KEY, secret text); INSERT INTO b VALUES (1, 'hidden')",
    );
    let journal =
        "- { transfer: read, from: source, tables: [a, b], mode: journal, rename: { a.nr: id, big: body } }
- { load: copy, to: target, type: apply }";
    lab.run(journal).succeeded();
    lab.source.sql("UPDATE a SET n = 5 WHERE nr = 1; DELETE FROM a WHERE nr = 2");
    lab.run(journal).succeeded();
    assert_eq!(lab.target.sql("SELECT id, n, length(body) FROM a"), "1|5|9000");
    assert_eq!(lab.target.sql("SELECT nr FROM b"), "1");

    lab.write("files/in.csv", "id,mail\n1,a@example.org\nx,b@example.org\n");
    let read = |keys: &str| {
        lab.write(
            "plain.yaml",
            format!("name: plain\nsteps:\n- {{ transfer: t, from: files, files: in.csv, {keys} }}"),
        );
        lab.cli(&["run", "plain.yaml", "--json"])
    };
    read("rename: { mail: id }").failed(1, &["`id` and `mail` would both be named `id`"]);
    let ran = read(
        "rename: { mail: email }, script: 'O.email = nil', types: { id: bigint }, on_error: { reject: 1 }",
    );
    let rejects = json!(lab.rejects(&ran.succeeded())).to_string();
    assert!(rejects.contains("(withheld)") && !rejects.contains("example.org"), "{rejects}");
}

#[test]
fn routed_changes_follow_their_rows_from_site_to_site() {
    let mut lab = Lab::fleet(&[]);
    ["store-1", "store-2", "store-3"].iter().for_each(|name| lab.open_branch(name, ""));
    lab.set_labels(&[
        ("store-1", json!({ "id": "1" })),
        ("store-2", json!({ "id": "2" })),
        ("store-3", json!({ "id": "3" })),
    ]);
    lab.source.sql(
        "CREATE TABLE price (id int PRIMARY KEY, store int); ALTER TABLE price REPLICA IDENTITY FULL;
         INSERT INTO price VALUES (1, 1), (2, 2), (3, 1), (4, NULL), (5, 99);
         CREATE TABLE offer (id int, store char(3), PRIMARY KEY (id, store)); INSERT INTO offer VALUES (1, '1'), (2, '2')",
    );
    let job = "- { transfer: read, from: source, tables: [price, offer], mode: journal }
- { load: copy, agent: store-*, to: shop, type: apply, route: { column: store, label: id }, missing: skip, wait: 1s }";
    let ids = |lab: &Lab, table: &str| {
        let query = format!("SELECT group_concat(id) FROM (SELECT id FROM {table} ORDER BY id)");
        ["store-1", "store-2", "store-3"].map(|name| lab.ask_branch(name, &query))
    };
    let notes = lab.run_on_fleet(job).succeeded().step("copy.route")["notes"].to_string();
    assert!(notes.contains("1 row whose `store` is NULL") && notes.contains("such as `99`"), "{notes}");
    assert_eq!(ids(&lab, "price"), ["1,3", "2", ""]);
    assert_eq!(ids(&lab, "offer"), ["1", "2", ""]);

    lab.kill("store-2");
    lab.source.sql(
        "UPDATE price SET store = 2 WHERE id = 1; UPDATE price SET store = 3 WHERE id IN (2, 4);
         TRUNCATE offer; INSERT INTO offer VALUES (7, '3')",
    );
    assert_eq!(lab.run_on_fleet(job).status, Some(3));
    assert_eq!(ids(&lab, "price"), ["3", "2", "2,4"]);
    lab.spawn("store-2", &["agent", "--data", "store-2"]);
    lab.await_agent("store-2", true);
    lab.run_on_fleet(job).succeeded();
    assert_eq!(ids(&lab, "price"), ["3", "1", "2,4"]);
    assert_eq!(ids(&lab, "offer"), ["", "", "7"]);

    lab.cli(&["plan", "job"]).succeeded();
    lab.cli(&["verify", "job"]).succeeded();
    lab.at_branch("store-3", "DELETE FROM price WHERE id = 2; INSERT INTO price VALUES (3, 1)");
    lab.cli(&["verify", "job", "--repair"]);
    assert_eq!(ids(&lab, "price"), ["3", "1", "2,4"]);

    // A snapshot takes the place of the rows that a site got under its old label.
    lab.cli(&["agents", "label", "store-1", "id=3"]).succeeded();
    lab.cli(&["reset", "job", "read"]).succeeded();
    lab.run_on_fleet(job).succeeded();
    assert_eq!(ids(&lab, "price"), ["2,4", "1", "2,4"]);

    lab.write_job(&job.replace("{ column: store, label: id }", "store"));
    lab.cli(&["apply", "job.yaml"]).succeeded();
    let refused = lab.cli(&["start", "job"]);
    assert!(refused.status != Some(0) && refused.stderr.contains("would lack the rows"), "{refused:?}");
}

#[test]
fn a_routed_cursor_leaves_no_row_at_a_site_that_it_does_not_belong_to() {
    let mut lab = Lab::fleet(&[]);
    for (name, label) in [("store-1", "id=1"), ("store-2", "id=2")] {
        lab.open_branch(name, "");
        lab.cli(&["agents", "label", name, label]).succeeded();
    }
    lab.source.sql(
        "CREATE TABLE price (id int PRIMARY KEY, store int); INSERT INTO price VALUES (1, 1), (2, 2), (3, 3)",
    );
    let run = |keys: &str| {
        lab.run_on_fleet(&format!(
            "- {{ transfer: read, from: source, table: price, cursor: id }}
- {{ load: price, agent: store-*, to: shop, type: upsert, route: {{ column: store, label: id }}, missing: skip{keys} }}"
        ))
    };
    let ids = || {
        let query = "SELECT group_concat(id) FROM (SELECT id FROM price ORDER BY id)";
        ["store-1", "store-2"].map(|name| lab.ask_branch(name, query))
    };
    run("").failed(1, &["primary key lacks `store`", "add it to the load's `key`"]);
    let keyed = ", key: [store, id]";
    run(keyed).succeeded();
    assert_eq!(ids(), ["1", "2"]);

    // A site with another label stops alone, first for the rows that it lacks, and then for those that it must not keep.
    lab.cli(&["agents", "label", "store-1", "id=3"]).succeeded();
    lab.source.sql("INSERT INTO price VALUES (4, 2), (5, 3)");
    let assert_stops = |words: &str| {
        let ran = run(keyed);
        assert_eq!(ran.status, Some(3), "{ran:?}");
        let error = lab.site_status("store-1")["error"].to_string();
        assert!(error.contains(words), "{error}");
    };
    assert_stops("now gets the rows with `store = 3` in place of the rows with `store = 1`");
    assert_stops("rowferry reset job read`");
    assert_eq!(ids(), ["1", "2,4"]);
    lab.cli(&["reset", "job", "read"]).succeeded();
    assert_stops("delete its rows whose `store` has another value");
    lab.at_branch("store-1", "DELETE FROM price WHERE store <> 3");
    run(keyed).succeeded();
    assert_eq!(ids(), ["3,5", "2,4"]);
}

#[test]
fn routed_rows_keep_the_columns_of_their_own_site() {
    let mut lab = Lab::fleet(&[]);
    lab.open_branch(
        "depot-1",
        "CREATE TABLE t (id INTEGER, store TEXT, note TEXT, PRIMARY KEY (store, id)); INSERT INTO t VALUES (1, 'store-1', 'new')",
    );
    lab.open_branch(
        "depot-2",
        "CREATE TABLE t (id INTEGER, store TEXT, PRIMARY KEY (store, id)); INSERT INTO t VALUES (2, 'store-1')",
    );
    lab.open_branch(
        "store-1",
        "CREATE TABLE t (id INTEGER, store TEXT, note TEXT, _agent TEXT); INSERT INTO t VALUES (2, 'store-1', 'kept', 'depot-2')",
    );
    lab.run_on_fleet(
        "- { transfer: read, agent: depot-*, from: shop, table: t }
- { load: t, agent: store-*, to: shop, type: upsert, route: store }",
    )
    .succeeded();
    let notes = "SELECT group_concat(note) FROM (SELECT note FROM t WHERE store = 'store-1' ORDER BY id)";
    assert_eq!(lab.ask_branch("store-1", notes), "new,kept");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_site_is_shown_and_sent_only_its_own_routed_rows() {
    let mut lab = Lab::fleet(&["store-1"]);
    lab.open_branch("store-2", "");
    lab.write("files/in.csv", "store,n\nstore-1,1\nstore-2,2\nstore-2,3\n");
    let mut site = Impostor::new(&mut lab, "store-1", &["load.replace"]).await;
    lab.start(
        "- { transfer: read, from: files, files: in.csv }
- { load: t, agent: store-*, to: shop, type: replace, route: store }",
    );
    let assignment = site.assignment().await;
    let lease = assignment.lease;
    let work_table = assignment.inputs[0].parts[0].work_table.clone();
    let request = v1::GetManifestRequest { lease: lease.clone(), work_table: work_table.clone() };
    let manifest = site.segments.get_manifest(request).await.unwrap().into_inner().manifest.unwrap();
    let own = &manifest.tables[0];
    assert_eq!((own.rows, own.segments.len()), (1, 1));

    // The test reads the description of the other site's segment from the coordinator's disk.
    let (run, attempt) = work_table.split_once('.').unwrap();
    let slice: Value =
        serde_json::from_str(&lab.read(&format!("hub/work/{run}/{attempt}/slices/1.json"))).unwrap();
    let listed = &slice["content"][0]["segments"][0];
    let others = v1::SegmentInfo {
        index: 0,
        rows: 2,
        bytes: listed["bytes"].as_u64().unwrap(),
        decoded_bytes: listed["decoded_bytes"].as_u64().unwrap(),
        hash: blake3::Hash::from_hex(listed["blake3"].as_str().unwrap()).unwrap().as_bytes().to_vec().into(),
    };
    for (segment, expected) in [(own.segments[0].clone(), Code::Ok), (others, Code::PermissionDenied)] {
        let request = v1::GetSegmentRequest {
            lease: lease.clone(),
            work_table: work_table.clone(),
            segment: Some(segment),
        };
        let answer = site.segments.get_segment(request).await;
        assert_eq!(answer.map_or_else(|status| status.code(), |_| Code::Ok), expected);
    }
    let unrouted = v1::GetManifestRequest { lease, work_table: format!("{run}.0.1") };
    assert_eq!(site.segments.get_manifest(unrouted).await.unwrap_err().code(), Code::PermissionDenied);
}

#[test]
fn check_accepts_the_manuals_examples_and_refuses_what_cannot_work() {
    let lab = Lab::new();
    let check = |steps: &str| {
        lab.write_job(steps);
        lab.cli(&["check", "job.yaml"])
    };
    let page = include_str!("../../../docs/site-settings.md");
    let examples: Vec<_> = page.split("```").filter_map(|block| block.strip_prefix("yml\n")).collect();
    assert!(examples.len() >= 4);
    for example in examples {
        check(example).succeeded();
    }
    let read = "- { transfer: t, from: source, table: t";
    for (rest, words) in [
        (", agent: [] }", "the list is empty"),
        (", agent: { label: { a: b } } }", "did you mean `labels`?"),
        (", agent: s*, overrides: { t1: { table: u } } }", "does not run on agent `t1`"),
        (", agent: s*, overrides: { s1: { mode: journal } } }", "changes from some agents"),
        (", agent: s*, overrides: { s1: { columns: ['${agent.c}'] } } }", "is not filled in here"),
        (", where: '\"${agent.name}\" = 1' }", "in SQL a parameter is a value"),
        (", mode: journal, rename: { a: _op } }", "keep their names"),
        (" }\n- { load: l, to: target, type: insert, route: a }", "pattern of agents"),
        (" }\n- { load: l, agent: s*, to: target, type: upsert, key: [id], route: a }", "the key lacks `a`"),
        (" }\n- { load: l, to: target, type: insert, pool: s*, table: '${agent.name}' }", "of the pool"),
        (" }\nfresh_within: 0s", "always late"),
    ] {
        check(&format!("{read}{rest}")).failed(2, &[words]);
    }

    lab.source.sql("CREATE TABLE t (a text)");
    lab.write_job(&format!("{read}, where: 'a in (${{param.p}}, ${{agent.name}})' }}\nfresh_within: 15m"));
    let plan = |value: &str| lab.cli(&["plan", "job.yaml", "--json", "--param", value]);
    assert_eq!(plan("p=1").succeeded().json()["fresh_within_seconds"], 900.0);
    plan("p=${agent.name}").failed(2, &["a parameter's value holds"]);
}
