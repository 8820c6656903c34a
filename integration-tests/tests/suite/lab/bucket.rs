//! One throwaway MinIO for the whole test binary. It is reached with `curl`.

use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use super::server::{PASSWORD, Server};

const SERVE: &str = r#"
MINIO_ROOT_USER=owner MINIO_ROOT_PASSWORD=$(cat password) MINIO_UPDATE=off MINIO_BROWSER=off \
    "$ROWFERRY_MINIO" server data --address "127.0.0.1:$PORT" >log 2>&1 &"#;

/// The body of a successful answer.
fn request(port: u16, path: &str, arguments: &[&str]) -> Option<Vec<u8>> {
    let mut curl = Command::new("curl");
    curl.args([
        "-sf",
        "--noproxy",
        "*",
        "--aws-sigv4",
        "aws:amz:us-east-1:s3",
        "-u",
        &format!("owner:{PASSWORD}"),
    ]);
    curl.args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]).args(arguments);
    let output = curl.arg(format!("http://127.0.0.1:{port}/{path}")).output().unwrap();
    output.status.success().then_some(output.stdout)
}

pub(crate) fn server() -> &'static Server {
    static SERVER: LazyLock<Server> =
        LazyLock::new(|| Server::start_as(None, SERVE, "KILL", |port| request(port, "", &[]).is_some()));
    &SERVER
}

pub(crate) struct Bucket {
    pub name: String,
}

impl Bucket {
    pub(crate) fn new() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("test-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        request(server().port, &name, &["-XPUT"]).unwrap();
        Self { name }
    }

    /// A writable connection to its folder `lake`.
    pub(crate) fn connection(&self, port: u16, secret: &str) -> String {
        let storage = format!(
            "endpoint: 'http://127.0.0.1:{port}', access_key_id: owner, secret_access_key: '{secret}'"
        );
        format!("{{ url: 's3://{}/lake', writable: true, storage: {{ {storage} }} }}", self.name)
    }

    /// Its folder `work`, for `--work`.
    pub(crate) fn work(&self) -> String {
        format!(
            "s3://{}/work?endpoint=http://127.0.0.1:{}&access_key_id=owner&secret_access_key={PASSWORD}",
            self.name,
            server().port
        )
    }

    pub(crate) fn put(&self, key: &str, text: &str) {
        self.put_with(key, text, &[]);
    }

    pub(crate) fn put_with(&self, key: &str, text: &str, headers: &[&str]) {
        let mut arguments = vec!["-XPUT", "--data-binary", text];
        arguments.extend(headers.iter().flat_map(|header| ["-H", header]));
        request(server().port, &format!("{}/{key}", self.name), &arguments).unwrap();
    }

    pub(crate) fn remove(&self, key: &str) {
        request(server().port, &format!("{}/{key}", self.name), &["-XDELETE"]).unwrap();
    }

    /// The headers of the answer to a HEAD request.
    pub(crate) fn head(&self, key: &str) -> String {
        String::from_utf8(request(server().port, &format!("{}/{key}", self.name), &["-I"]).unwrap()).unwrap()
    }

    pub(crate) fn get(&self, key: &str) -> Vec<u8> {
        request(server().port, &format!("{}/{key}", self.name), &[]).unwrap()
    }

    pub(crate) fn keys(&self) -> Vec<String> {
        self.listed("list-type=2")
    }

    /// Those that were begun, and neither completed nor aborted.
    pub(crate) fn uploads(&self) -> Vec<String> {
        self.listed("uploads=")
    }

    fn listed(&self, query: &str) -> Vec<String> {
        let answer =
            String::from_utf8(request(server().port, &format!("{}?{query}", self.name), &[]).unwrap())
                .unwrap();
        answer.split("<Key>").skip(1).map(|rest| rest.split('<').next().unwrap().into()).collect()
    }
}
