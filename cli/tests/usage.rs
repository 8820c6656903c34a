//! What the binary does without a server. Having a test here also makes `cargo test` build the
//! binary that `integration-tests` runs.

use std::process::Command;

/// The exit status, stdout and stderr.
fn rowferry(arguments: &[&str]) -> std::io::Result<(Option<i32>, String, String)> {
    let output = Command::new(env!("CARGO_BIN_EXE_rowferry")).env_clear().args(arguments).output()?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ok((output.status.code(), text(&output.stdout), text(&output.stderr)))
}

#[test]
fn bad_usage_exits_with_2_and_never_echoes_a_password() {
    let url = "postgres://me:hunter2@127.0.0.1:1/db";
    for arguments in [
        &["copy", "a.csv", "b.csv", url][..],
        &[url],
        &["copy", url, "b.csv"],
        &["copy", "oracle://me:hunter2@127.0.0.1:1/db", "b.csv", "--table", "t"],
        &["copy", "a.csv", "b.csv", "--type", url],
        &["run", url],
        &["start", "job"],
        &["agent"],
    ] {
        let (status, stdout, stderr) = rowferry(arguments).unwrap();
        assert_eq!((status, stdout.as_str()), (Some(2), ""), "{arguments:?}");
        assert!(stderr.starts_with("error: ") && !stderr.contains("hunter2"), "{stderr}");
    }
}

#[test]
fn check_shows_the_line_of_a_mistake() {
    let folder = tempfile::tempdir().unwrap();
    let job = folder.path().join("job.yaml");
    let job_name = job.to_str().unwrap();
    std::fs::write(&job, "\u{feff}name: j # größe\r\nsteps:\r\n  - transfer: a\r\n    form: shop\r\n")
        .unwrap();

    let (status, stdout, stderr) = rowferry(&["check", job_name, "--json"]).unwrap();
    assert_eq!(status, Some(2));
    assert!(stderr.contains("job.yaml:4:5: unknown key `form`; did you mean `from`?"), "{stderr}");
    assert!(stderr.contains(" 4 |     form: shop\n   :     ^^^^"), "{stderr}");
    assert_eq!(serde_json::from_str::<serde_json::Value>(&stdout).unwrap()["error"]["code"], "bad_job");

    std::fs::write(&job, "name: j\nsteps:\n  - { transfer: a, from: shop, table: t }\n").unwrap();
    assert_eq!(
        rowferry(&["check", job_name]).unwrap(),
        (Some(0), "job `j` is valid (1 step)\n".into(), String::new())
    );

    let connections = folder.path().join("other.yaml");
    std::fs::write(&connections, "shops: { url: sqlite://shop.db }").unwrap();
    let (status, _, stderr) =
        rowferry(&["check", job_name, "--connections", connections.to_str().unwrap()]).unwrap();
    assert!(status == Some(2) && stderr.contains("did you mean `shops`?"), "{stderr}");
}
