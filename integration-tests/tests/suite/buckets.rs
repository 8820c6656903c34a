//! Object storage, against a real S3 server.

use serde_json::json;

use crate::lab::{Bucket, Lab, PASSWORD, Proxy, Trap, bucket_server, read_file};

fn with_bucket() -> (Lab, Bucket) {
    let (lab, bucket) = (Lab::new(), Bucket::new());
    lab.declare(&format!("lake: {}", bucket.connection(bucket_server().port, PASSWORD)));
    (lab, bucket)
}

#[test]
fn objects_are_read_once_by_glob_and_written_by_every_type_of_load() {
    let (lab, bucket) = with_bucket();
    bucket.put("lake/in/a.csv", "id,name\n1,one\n2,two\n");
    bucket.put("outside/in/z.csv", "id,name\n9,nine\n");
    let steps = "- { transfer: new, from: lake, files: in/*.csv, cursor: files }
- { load: one, to: lake, file: out/t.parquet, type: upsert, key: [id] }
- { load: many, to: lake, file: parts/, format: avro, type: insert }";
    lab.run(steps).succeeded();
    bucket.put("lake/in/b.csv", "id,name\n2,zwei\n3,drei\n");
    assert_eq!(lab.run(steps).succeeded().step("new")["read"], 2);
    assert_eq!(lab.run(steps).succeeded().step("new")["read"], 0);

    lab.write("t.parquet", bucket.get("lake/out/t.parquet"));
    assert_eq!(
        read_file(&lab.path("t.parquet"))["rows"],
        json!([{ "id": 1, "name": "one" }, { "id": 2, "name": "zwei" }, { "id": 3, "name": "drei" }])
    );
    lab.write("back.yaml", "name: back\nsteps:\n- { transfer: t, from: lake, files: parts/ }\n- { load: csv, to: files, file: t.csv, type: replace }");
    lab.cli(&["run", "back.yaml"]).succeeded();
    assert_eq!(lab.read("files/t.csv"), "id,name\n1,one\n2,two\n2,zwei\n3,drei\n");
    lab.write("back.yaml", lab.read("back.yaml").replace("parts/", "../outside/in/z.csv"));
    lab.cli(&["run", "back.yaml"]).failed(1, &["leads outside"]);
}

#[test]
fn a_large_object_goes_in_parts_and_a_failed_upload_leaves_nothing() {
    let (lab, bucket) = with_bucket();
    let text = format!("body\n{}", format!("{}\n", "x".repeat(1 << 20)).repeat(20));
    lab.write("files/large.csv", &text);
    let steps = "- { transfer: t, from: files, files: large.csv }\n- { load: up, to: lake, file: large.csv, type: replace, retries: 0 }";

    let proxy = Proxy::to(bucket_server().port, Trap::Refusing("partNumber=2"));
    lab.declare(&format!("lake: {}", bucket.connection(proxy.port, PASSWORD)));
    lab.run(steps).failed(1, &["storage service"]);
    proxy.await_caught();
    assert_eq!((bucket.keys(), bucket.uploads()), (vec![], vec![]));

    lab.declare(&format!("lake: {}", bucket.connection(bucket_server().port, PASSWORD)));
    for _ in ["creates", "replaces"] {
        lab.run(steps).succeeded();
        assert!(bucket.get("lake/large.csv") == text.as_bytes());
    }
}

#[test]
fn a_wrong_key_a_missing_bucket_and_no_credentials_are_told_apart() {
    let (lab, bucket) = with_bucket();
    let port = bucket_server().port;
    for (connection, words) in [
        (bucket.connection(port, "an0ther-secret"), "check the connection's keys"),
        (Bucket { name: "absent".into() }.connection(port, PASSWORD), "does not exist"),
        (
            format!("{{ url: 's3://b', storage: {{ endpoint: 'http://127.0.0.1:{port}' }} }}"),
            "no credentials",
        ),
    ] {
        lab.declare(&format!("lake: {connection}"));
        let ran = lab.run("- { transfer: t, from: lake, files: '*.csv' }").failed(1, &[words]);
        assert!(!ran.stderr.contains("an0ther"));
    }
}
