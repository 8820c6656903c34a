//! Clients that share no code with rowferry: the Python example, grpcurl and a shell.

use std::process::{Command, Stdio};

use crate::lab::{Lab, Ran, free_port, python, read_file};

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/client/client.py");

fn run_in(lab: &Lab, command: &mut Command) -> Ran {
    command.current_dir(lab.path("")).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Lab::finish(command.spawn().unwrap())
}

#[test]
fn the_python_example_applies_starts_once_and_watches_a_job() {
    let lab = Lab::fleet(&[]);
    let example = |key| run_in(&lab, python().args([EXAMPLE, "hub/admin.yaml", "job.yaml", "--key", key]));
    lab.write("files/in.csv", "id\n1\n2\n3\n");
    lab.write_job(
        "- { transfer: read, from: files, files: in.csv }\n- { load: write, to: files, file: out.parquet, type: insert }",
    );
    let first = example("monday").succeeded().stdout;
    assert!(
        first.contains("RUN_STATE_SUCCEEDED") && first.contains("write on local: rows written: 3"),
        "{first}"
    );
    assert_eq!(example("monday").succeeded().stdout, first);
    // As with standbys, which do not listen.
    let (profile, leader) = (lab.read("hub/admin.yaml"), format!("https://127.0.0.1:{}", lab.port));
    let standby = format!("https://127.0.0.1:{}", free_port());
    for addresses in [format!("{standby},{leader}"), format!("{leader},{standby}")] {
        lab.write("hub/admin.yaml", profile.replace(&leader, &addresses));
        assert_eq!(example("monday").succeeded().stdout, first);
    }
    assert_eq!(read_file(&lab.path("files/out.parquet"))["rows"].as_array().unwrap().len(), 3);

    std::fs::remove_file(lab.path("files/in.csv")).unwrap();
    let failed = example("tuesday");
    assert!(failed.status == Some(1) && failed.stdout.contains("RUN_STATE_FAILED"), "{failed:?}");
    lab.write_job("- { transfer: read, form: files }");
    example("wednesday").failed(1, &["INVALID_ARGUMENT", "`form`"]);
}

#[test]
fn grpcurl_finds_the_service_and_its_health_and_needs_a_token_for_more() {
    let lab = Lab::fleet(&[]);
    let program = std::env::var("ROWFERRY_GRPCURL").expect("run the tests with scripts/test");
    let address = format!("127.0.0.1:{}", lab.port);
    let grpcurl = |flags: &[&str], verb: &str| {
        let mut command = Command::new(&program);
        run_in(&lab, command.args(["-cacert", "hub/authority.crt"]).args(flags).arg(&address).arg(verb))
    };
    let services = grpcurl(&[], "list").succeeded().stdout;
    assert!(services.lines().any(|name| name == "rowferry.v1.CoordinatorService"), "{services}");
    for request in ["{}", r#"{"service": "rowferry.v1.CoordinatorService"}"#] {
        let health = grpcurl(&["-d", request], "grpc.health.v1.Health/Check").succeeded().json();
        assert_eq!(health["status"], "SERVING");
    }

    let method = "rowferry.v1.CoordinatorService/ListAgents";
    // grpcurl's exit status is 64 plus the gRPC code.
    grpcurl(&[], method).failed(80, &["Unauthenticated"]);
    let token = lab.cli(&["tokens", "create", "look", "--role", "viewer"]).succeeded().stdout;
    let header = format!("authorization: Bearer {}", token.trim());
    assert_eq!(grpcurl(&["-H", &header], method).succeeded().json()["agents"][0]["name"], "local");
}

#[test]
fn completions_are_printed_and_bash_completes_a_command() {
    let lab = Lab::new();
    for shell in ["fish", "zsh", "bash"] {
        let script = lab.cli(&["completions", shell]).succeeded().stdout;
        assert!(script.contains("idempotency-key"), "{shell}");
        lab.write(shell, script);
    }
    let tab = "source ./bash; COMP_WORDS=(rowferry coor) COMP_CWORD=1; _rowferry rowferry coor rowferry; echo $COMPREPLY";
    assert_eq!(run_in(&lab, Command::new("bash").args(["-c", tab])).succeeded().stdout, "coordinator\n");
}
