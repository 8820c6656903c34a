//! Starts a throwaway server for a test binary. It has a folder and a certificate of its own, and ends with the tests.
//!
//! A fixture keeps its [`Server`] in a `static LazyLock`, so that all cases share one.

use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

/// What each server finds in its file `password`.
pub const PASSWORD: &str = "c0rrect-h0rse";
/// The user that runs a server when the tests run as root, which most servers refuse.
pub const NOBODY: u32 = 65534;

/// Polls until `check` gives something. The limit is only there to end a test that has gone wrong.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        let started = Instant::now();
        if let Some(found) = check() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        // A costly check, such as one that starts a process, must leave the CPU to whatever it waits for.
        let pause = started.elapsed() * 2;
        std::thread::sleep(pause.clamp(Duration::from_millis(25), Duration::from_millis(250)));
    }
}

/// Returns a loopback port on which nothing listens at the moment.
pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// A running server, which is stopped when this is dropped or the process ends.
pub struct Server {
    pub port: u16,
    /// The authority that signed the server's certificate, which is for `localhost`.
    pub authority: String,
    _shell: Child,
}

impl Server {
    /// `script` starts the server in the background, on `$PORT`, in a folder with `password`, `server.crt`,
    /// `server.key` and `authority.crt`, and writes to `log`. The shell then waits for the end of its input,
    /// which comes when the test binary ends in any way.
    pub fn start(script: &str, stop_signal: &str, is_ready: impl Fn(u16) -> bool) -> Self {
        Self::start_as(Some(NOBODY), script, stop_signal, is_ready)
    }

    /// Does what [`Self::start`] does, but if the tests run as root, the server runs as `user`, or else as root too.
    pub fn start_as(
        user: Option<u32>,
        script: &str,
        stop_signal: &str,
        is_ready: impl Fn(u16) -> bool,
    ) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "test authority");
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let certificate =
            CertificateParams::new(["localhost".into()]).unwrap().signed_by(&key, &authority).unwrap();

        let folder = tempfile::tempdir().unwrap().keep();
        let port = free_port();
        let mut shell = Command::new("sh");
        let is_root = folder.metadata().unwrap().uid() == 0;
        let owner = if is_root { user } else { None };
        chown(&folder, owner, None).unwrap();
        for (name, content) in [
            ("password", PASSWORD.into()),
            ("authority.crt", authority.pem()),
            ("server.crt", certificate.pem()),
            ("server.key", key.serialize_pem()),
        ] {
            std::fs::write(folder.join(name), content).unwrap();
            std::fs::set_permissions(folder.join(name), PermissionsExt::from_mode(0o600)).unwrap();
            chown(folder.join(name), owner, None).unwrap();
        }
        if let Some(owner) = owner {
            shell.uid(owner).gid(owner);
        }
        let script = format!("{script}\nread -r _; kill -{stop_signal} $!; wait; rm -r \"$PWD\"");
        shell.args(["-c", &script]).env("PORT", port.to_string()).env("HOME", &folder).current_dir(&folder);
        let mut shell = shell
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .unwrap();
        eventually("a server to start", || {
            assert!(shell.try_wait().unwrap().is_none(), "{:?}", std::fs::read_to_string(folder.join("log")));
            is_ready(port).then_some(())
        });
        Self { port, authority: authority.pem(), _shell: shell }
    }
}
