//! Objects in buckets: their properties, their names, and the settings of their connections.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use crate::lab::{Bucket, Lab, PASSWORD, bucket_server, python};

const REPLACE: &str =
    "- { transfer: read, from: files, files: in.csv }\n- { load: out, to: lake, file: t.csv, type: replace }";

fn with_bucket() -> (Lab, Bucket) {
    let (lab, bucket) = (Lab::new(), Bucket::new());
    lab.declare(&format!("lake: {}", bucket.connection(bucket_server().port, PASSWORD)));
    lab.write("files/in.csv", "id\n1\n");
    (lab, bucket)
}

#[test]
fn a_replaced_object_keeps_its_tags_and_metadata() {
    let (lab, bucket) = with_bucket();
    let kept = [
        "content-type: text/csv",
        "cache-control: max-age=60",
        "x-amz-meta-team: sales",
        "x-amz-storage-class: reduced_redundancy",
    ];
    let headers = kept.map(|header| header.replace("reduced_redundancy", "REDUCED_REDUNDANCY"));
    let mut headers: Vec<&str> = headers.iter().map(String::as_str).collect();
    headers.extend(["x-amz-tagging: readers=a%20b%2Fc", "x-amz-meta-md5chksum: old"]);
    bucket.put_with("lake/t.csv", "id\n7\n", &headers);
    let tags = bucket.get("lake/t.csv?tagging=");
    assert!(String::from_utf8_lossy(&tags).contains("a b/c"));

    // The larger one goes in parts.
    for rows in ["id\n1\n".to_owned(), format!("text\n{}", format!("{}\n", "x".repeat(1 << 16)).repeat(130))]
    {
        lab.write("files/in.csv", &rows);
        lab.run(REPLACE).succeeded();
        assert!(bucket.get("lake/t.csv") == rows.as_bytes());
        assert_eq!(bucket.get("lake/t.csv?tagging="), tags);
        let head = bucket.head("lake/t.csv").to_lowercase();
        assert!(kept.iter().all(|header| head.contains(header)) && !head.contains("md5chksum"), "{head}");
    }
}

/// Gives the process and its endpoint. It ends when its input is closed.
fn start_stand_in(lab: &Lab, arguments: &[&str]) -> (Child, String) {
    let mut stand_in = python();
    stand_in.args(arguments).current_dir(lab.path(""));
    let mut stand_in = stand_in.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut port = String::new();
    BufReader::new(stand_in.stdout.as_mut().unwrap()).read_line(&mut port).unwrap();
    (stand_in, format!("http://127.0.0.1:{}", port.trim()))
}

#[test]
fn a_replaced_google_object_keeps_its_readers_or_stays_as_it_was() {
    let lab = Lab::new();
    let (mut stand_in, endpoint) =
        start_stand_in(&lab, &[concat!(env!("CARGO_MANIFEST_DIR"), "/object_stores.py")]);
    let declare = |settings: &str| {
        lab.declare(&format!(
            "lake: {{ url: 'gs://lake', writable: true, storage: {{ base_url: '{endpoint}', bearer_token: key, allow_http: 'true'{settings} }} }}"
        ));
    };
    declare("");
    std::fs::create_dir(lab.path("acls")).unwrap();
    let replace = |grants: &str, rows: &str| {
        lab.write("objects/t.csv", "id\n7\n");
        lab.write("acls/t.csv", grants);
        lab.write("files/in.csv", rows);
        let ran = lab.run(REPLACE);
        assert_eq!(lab.read("acls/t.csv"), grants);
        assert_eq!(lab.files_in("objects"), ["t.csv"]);
        ran
    };
    let in_parts = format!("text\n{}", format!("{}\n", "x".repeat(1 << 16)).repeat(130));
    for (grants, rows) in [
        ("writer:FULL_CONTROL team:READ", "id\n1\n"),
        ("writer:FULL_CONTROL all:READ", "id\n2\n"),
        ("writer:FULL_CONTROL", "id\n3\n"),
        ("writer:FULL_CONTROL", &in_parts),
    ] {
        replace(grants, rows).succeeded();
        assert!(lab.read("objects/t.csv") == rows);
    }
    for (grants, advice) in [
        ("writer:FULL_CONTROL team:READ ann:READ", "an ACL of its own"),
        ("ann:FULL_CONTROL team:READ", "another owner"),
        ("", "storage.objects.getIamPolicy"),
    ] {
        replace(grants, "id\n4\n").failed(1, &[advice]);
        assert_eq!(lab.read("objects/t.csv"), "id\n7\n");
    }

    // A key that may read no ACL at all cannot tell whether the bucket has any.
    lab.write("no_acl_reads", "");
    replace("writer:FULL_CONTROL", "id\n5\n").failed(1, &["may not read", "`object_acls: false`"]);
    declare(", object_acls: false");
    replace("writer:FULL_CONTROL team:READ", "id\n5\n").succeeded();
    assert_eq!(lab.read("objects/t.csv"), "id\n5\n");
    assert!(stand_in.wait().unwrap().success());
}

/// MinIO has neither ACLs nor KMS keys, so a stand-in has one object with both, and writes down the request to store it.
/// It refuses the subresources that the file `denied` lists, and the file `ownership` has the bucket's setting.
const STAND_IN: &str = r#"
import http.server, os, sys, threading
GRANT = '<Grant><Grantee xmlns:xsi="x" xsi:type="y">%s</Grantee><Permission>%s</Permission></Grant>'
GRANTS = GRANT % ('<ID>me</ID>', 'FULL_CONTROL') + GRANT % ('<ID>ann</ID>', 'READ') + GRANT % ('<URI>urn:all</URI>', 'READ')
ACL = f'<AccessControlPolicy><Owner><ID>me</ID></Owner><AccessControlList>{GRANTS}</AccessControlList></AccessControlPolicy>'
class Handler(http.server.BaseHTTPRequestHandler):
    def serve(self):
        self.rfile.read(int(self.headers.get('content-length', 0)))
        if self.command == 'PUT':
            with open('put', 'w') as file: file.write(str(self.headers))
        ownership = f"<OwnershipControls><Rule><ObjectOwnership>{open('ownership').read()}</ObjectOwnership></Rule></OwnershipControls>"
        body = {'/b/t.csv?acl': ACL, '/b/t.csv?tagging': '<Tagging/>', '/b/?ownershipControls': ownership}.get(self.path, 'id\n7\n')
        self.send_response(403 if self.path.partition('?')[2] in open('denied').read().split() else 200)
        self.send_header('content-length', len(body))
        self.send_header('etag', '"1"')
        self.send_header('x-amz-server-side-encryption', 'aws:kms')
        self.send_header('x-amz-server-side-encryption-aws-kms-key-id', 'theirs')
        if os.path.exists('tagged'): self.send_header('x-amz-tagging-count', 1)
        self.end_headers()
        if self.command != 'HEAD': self.wfile.write(body.encode())
    do_GET = do_HEAD = do_PUT = serve
    def log_message(self, *_): pass
server = http.server.ThreadingHTTPServer(('127.0.0.1', 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.server_port, flush=True)
sys.stdin.read()
"#;

#[test]
fn a_replaced_object_keeps_its_acl_and_kms_key_unless_the_connection_names_another() {
    let lab = Lab::new();
    lab.write("files/in.csv", "id\n1\n");
    lab.write("denied", "");
    lab.write("ownership", "ObjectWriter");
    let (mut stand_in, endpoint) = start_stand_in(&lab, &["-c", STAND_IN]);
    lab.write_job(REPLACE);
    let run = |settings: &str| {
        lab.declare(&format!(
            "lake: {{ url: 's3://b', writable: true, storage: {{ endpoint: '{endpoint}'{settings} }} }}"
        ));
        let keys = [("AWS_ACCESS_KEY_ID", "owner"), ("AWS_SECRET_ACCESS_KEY", PASSWORD)];
        Lab::finish(lab.command(&["run", "job.yaml"]).envs(keys).spawn().unwrap())
    };
    for (settings, key) in [("", "theirs"), (", sse_kms_key_id: ours", "ours")] {
        run(settings).succeeded();
        let request = lab.read("put");
        for header in [
            r#"x-amz-grant-read: id="ann", uri="urn:all""#,
            r#"x-amz-grant-full-control: id="me""#,
            "x-amz-server-side-encryption: aws:kms",
            &format!("x-amz-server-side-encryption-aws-kms-key-id: {key}"),
        ] {
            let (name, _) = header.split_once(' ').unwrap();
            assert_eq!(request.lines().filter(|line| line.starts_with(name)).collect::<Vec<_>>(), [header]);
        }
    }

    // What the key may not read could decide who reads the object, so it must be known to be absent.
    let is_written = || std::fs::remove_file(lab.path("put")).is_ok();
    assert!(is_written());
    for (denied, permission, setting) in [
        ("acl", "s3:GetObjectAcl", "object_acls: false"),
        ("acl ownershipControls", "s3:GetObjectAcl", "object_acls: false"),
        ("tagging", "s3:GetObjectTagging", "object_tags: false"),
    ] {
        lab.write("denied", denied);
        run("").failed(1, &[permission, setting]);
        assert!(!is_written());
        run(&format!(", {setting}")).succeeded();
        assert!(is_written());
    }
    lab.write("denied", "acl");
    lab.write("ownership", "BucketOwnerEnforced");
    run("").succeeded();
    assert!(is_written());

    lab.write("denied", "tagging");
    lab.write("tagged", "");
    run(", object_tags: false").failed(1, &["has tags", "s3:GetObjectTagging"]);
    assert!(stand_in.wait().unwrap().success());
}

#[test]
fn a_glob_passes_over_keys_that_cannot_be_addressed_unless_it_matches_them() {
    let (lab, bucket) = with_bucket();
    for (key, id) in
        [("A%0D", 0), ("a.csv", 1), ("b%0Dx", 0), ("b%0Dy", 0), ("c.csv", 2), ("d.csv", 3), ("z%0D", 0)]
    {
        bucket.put(&format!("lake/in/{key}"), &format!("id\n{id}\n"));
    }
    let steps = "- { transfer: read, from: lake, files: in/*.csv }\n- { load: out, to: files, file: out.csv, type: replace }";
    lab.run(steps).succeeded();
    assert_eq!(lab.read("files/out.csv"), "id\n1\n2\n3\n");
    bucket.put("lake/in/e%0D.csv", "id\n4\n");
    lab.run(steps).failed(1, &[r"e\r.csv", "rename it"]);
}

#[test]
fn without_conditional_puts_a_load_is_refused_before_it_writes() {
    let (lab, bucket) = with_bucket();
    let connection = bucket.connection(bucket_server().port, PASSWORD);
    lab.declare(&format!(
        "lake: {}",
        connection.replace("endpoint:", "conditional_put: disabled, endpoint:")
    ));
    let load = lab.run(REPLACE).failed(1, &["conditional_put", "remove that setting"]).step("out");
    assert_eq!([&load["state"], &load["error"]["code"]], ["failed", "bad_config"]);
    assert!(bucket.keys().is_empty());
}

#[test]
fn a_bucket_has_tables_and_transient_objects_as_a_folder_has() {
    let (lab, bucket) = with_bucket();
    lab.run(&REPLACE.replace("t.csv, type: replace", "t.csv, type: insert, transient: true")).succeeded();
    lab.run(&REPLACE.replace("t.csv, type: replace", "t/, format: csv, type: insert, transient: true"))
        .succeeded();
    assert!(bucket.keys().is_empty());

    let read = |files: &str| {
        lab.run(&format!(
            "- {{ transfer: read, from: lake, files: '{files}' }}\n- {{ load: out, to: files, file: out.csv, type: replace }}"
        ))
    };
    bucket.put("lake/hive/day%3D1/a.csv", "id\n1\n");
    read("hive/").succeeded();
    assert_eq!(lab.read("files/out.csv"), "id,day\n1,1\n");
    bucket.put("lake/delta/day%3D1/a.parquet", "unread");
    bucket.put("lake/delta/_delta_log/0.json", "{}");
    for files in ["delta/", "**/*.parquet", "delta/day=1/*.parquet"] {
        read(files).failed(1, &["`delta` is a Delta Lake table"]);
    }
}

#[test]
fn a_cursor_knows_an_object_that_was_uploaded_again_or_extended_and_does_not_guess_at_a_rename() {
    let (lab, bucket) = with_bucket();
    let steps = "- { transfer: read, from: lake, files: '*.csv', cursor: files }\n- { load: t, to: target, type: insert }";
    let run = || {
        lab.run(steps).succeeded();
        lab.target.sql("SELECT string_agg(id::text, ' ' ORDER BY id) FROM t")
    };
    for (rows, loaded) in [("id\n1", "1"), ("id\n1\n", "1"), ("id\n1\n2\n", "1 2")] {
        bucket.put("lake/a.csv", rows);
        assert_eq!(run(), loaded);
    }
    bucket.put("lake/b.csv", "id\n1\n2\n");
    bucket.remove("lake/a.csv");
    lab.run(steps).failed(1, &["`b.csv` has most rows of `a.csv`", "move it away"]);
    bucket.remove("lake/b.csv");
    assert_eq!(run(), "1 2");
    bucket.put("lake/c.csv", "id\n1\n2\n");
    assert_eq!(run(), "1 1 2 2");
}
