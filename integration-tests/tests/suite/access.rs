//! Tokens, roles, projects, and the life of an agent's identity.

use crate::lab::{Lab, Ran, eventually};

const JOB: &str = "- { transfer: read, from: source, query: select 1 as id, script: 'X.n = 1' }\n- { load: t, to: target, type: replace, schema: ids }\nproject: sales";

impl Lab {
    pub(crate) fn token(&self, name: &str, role: &str, more: &[&str]) -> String {
        self.cli(&[&["tokens", "create", name, "--role", role], more].concat())
            .succeeded()
            .stdout
            .trim()
            .into()
    }

    fn call(&self, token: &str, command: &str) -> Ran {
        self.cli(&[&["--json", "--token", token], &command.split(' ').collect::<Vec<_>>()[..]].concat())
    }
}

#[test]
fn each_command_needs_its_role_and_its_project() {
    let lab = Lab::fleet(&[]);
    lab.write("ids.yaml", "id: bigint not null\nnote: text");
    lab.cli(&["schemas", "put", "ids", "ids.yaml", "--project", "global"]).succeeded();
    let run = lab.run_on_fleet(JOB).succeeded().run_id();
    assert_eq!(lab.target.definition("t"), "id bigint not null, note text");
    let own = ["viewer", "operator", "admin"]
        .map(|role| lab.token(role.trim_end_matches('n'), role, &["--project", "sales"]));
    let (foreign, revoked) =
        (lab.token("foreign", "admin", &["--project", "hr"]), lab.token("revoked", "admin", &[]));
    lab.cli(&["tokens", "revoke", "revoked"]).succeeded();
    // From the least role that may; 3 is an admin of all projects.
    let commands = [
        "jobs show job,plan job,positions job,runs show RUN,runs watch RUN",
        "preview job read,runs rejects RUN,cancel RUN,retry RUN,jobs pause job,jobs resume job,set-x job read {},reset job,start job --wait,connections test source --project sales",
        "apply job.yaml,schemas put x ids.yaml --project sales,schemas delete x --project sales,jobs delete job",
        "agents invite a,agents revoke a,tokens create a --role admin,tokens list,tokens revoke foreign,audit,schemas delete ids --project global",
    ];
    for (least, command) in commands
        .iter()
        .enumerate()
        .flat_map(|(least, list)| list.split(',').map(move |command| (least, command)))
    {
        let code =
            |token: &str| lab.call(token, &command.replace("RUN", &run)).json()["error"]["code"].clone();
        assert_eq!([code(&foreign), code(&revoked)], ["denied", "auth_failed"], "{command}");
        for (rank, token) in own.iter().enumerate().take(least + 1) {
            assert_eq!(code(token) == "denied", rank < least, "{command} with role {rank}");
        }
        if command == "runs watch RUN" {
            assert_eq!(["jobs list", "runs list"].map(|list| lab.call(&foreign, list).stdout), ["[]\n"; 2]);
        }
    }
    let audit = lab.cli(&["audit", "--limit", "500", "--json"]).json();
    let has = |words: [&str; 4]| {
        audit.as_array().unwrap().iter().any(|entry| {
            ["who", "action", "subject", "outcome"].map(|key| entry[key].as_str().unwrap()) == words
        })
    };
    assert!(
        has(["operator", "start", "job", "ok"])
            && has(["viewer", "reset", "job", "denied"])
            && has(["admin", "revoke_token", "revoked", "ok"]),
        "{audit}"
    );
}

#[test]
fn a_connection_keeps_to_its_projects_and_a_reload_changes_them() {
    let mut lab = Lab::new();
    let declare = |lab: &Lab, projects| {
        lab.declare(&format!("private: {{ url: '{}', projects: [{projects}] }}", lab.source.url()))
    };
    declare(&lab, "hr");
    lab.source.sql("CREATE TABLE t (id int)");
    lab.start_coordinator();
    lab.join("ship", &[]);
    let job = "- { transfer: read, agent: ship, from: private, table: t }\nproject: sales";
    lab.run_on_fleet(job).failed(1, &["does not permit project `sales`"]);
    assert_eq!(
        lab.cli(&["connections", "tables", "private", "--agent", "ship", "--project", "hr", "--json"]).json()
            [0]["name"],
        "public.t"
    );
    declare(&lab, "sales");
    lab.signal("ship", "HUP");
    eventually("the reload", || lab.read("ship.log").contains("reloaded").then_some(()));
    lab.run_on_fleet(job).succeeded();
    assert_eq!(
        lab.cli(&["connections", "columns", "source", "--table", "t", "--json"]).json()[0]["type"],
        "integer"
    );
    assert_eq!(lab.cli(&["agents", "list", "--json"]).json()[1]["connections"][3], "private");
}

#[test]
fn certificates_renew_and_an_expired_or_revoked_agent_must_join_again() {
    let mut lab = Lab::new();
    lab.start_coordinator_with(&["--certificate-lifetime", "9s"]);
    ["dark", "ship"].iter().for_each(|name| lab.join(name, &[]));
    lab.kill("dark");
    eventually("the first certificates to expire", || {
        (lab.read("ship.log").matches("renewed").count() >= 5).then_some(())
    });
    lab.run_on_fleet("- { transfer: read, agent: ship, from: source, query: select 1 }").succeeded();
    lab.kill("ship");
    lab.start_agent("ship", &[]);
    lab.cli(&["agent", "--data", "dark"]).failed(1, &["expired", "join again"]);
    lab.join("dark", &[]);

    lab.cli(&["agents", "revoke", "ship"]).succeeded();
    assert_eq!(lab.await_exit("ship"), Some(1));
    lab.cli(&["agent", "--data", "ship"]).failed(1, &["join again"]);
    let void = lab.invite("ship");
    lab.cli(&["agents", "revoke", "ship"]).succeeded();
    (0..10).for_each(|_| {
        drop(lab.cli(&["agent", "--data", "ship", "--join", &void]).failed(1, &["does not know this invite"]))
    });
    lab.cli(&["agent", "--data", "ship", "--join", &void]).failed(1, &["wait a minute"]);
}

#[test]
fn a_schema_is_shown_from_its_project_or_else_from_global() {
    let lab = Lab::fleet(&[]);
    lab.write("ids.yaml", "id: bigint");
    for project in ["global", "default"] {
        lab.cli(&["schemas", "put", "ids", "ids.yaml", "--project", project]).succeeded();
        assert_eq!(lab.cli(&["schemas", "show", "ids", "--json"]).succeeded().json()["project"], project);
    }
    lab.cli(&["schemas", "show", "other"]).failed(1, &["no schema `other`"]);
}
