//! A folder, two databases and as many rowferry processes as a test needs.

mod bucket;
mod file_reader;
mod gate;
mod mysql;
mod own;
mod postgres;
mod proxy;
mod psql;
mod server;
mod targets;

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

pub(crate) use bucket::{Bucket, server as bucket_server};
pub(crate) use file_reader::read_file;
pub(crate) use gate::Gate;
pub(crate) use mysql::{Mysql, server as mysql_server};
pub(crate) use own::{OwnMysql, OwnPostgres};
pub(crate) use postgres::{Database, Holding, server};
pub(crate) use proxy::{Proxy, Trap};
use serde_json::Value;
pub(crate) use server::{PASSWORD, eventually, free_port};
pub(crate) use targets::{DATABASES, Kind, TARGETS, Targets};

/// The exit status of a process that has ended at its failpoint.
pub(crate) const CRASHED: Option<i32> = Some(86);

pub(crate) fn send_signal(process: &Child, signal: &str) {
    let kill = format!("kill -{signal} {}", process.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

/// The binary of this build, unless `ROWFERRY_BINARY` names another, such as an earlier release's.
pub(crate) fn binary() -> PathBuf {
    if let Some(other) = std::env::var_os("ROWFERRY_BINARY") {
        return other.into();
    }
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("rowferry")
}

pub(crate) fn python() -> Command {
    let mut python = Command::new(std::env::var("ROWFERRY_PYTHON").expect("run the tests with scripts/test"));
    // Importing numpy would start threads that spin while they wait for work.
    python.env("OPENBLAS_NUM_THREADS", "1");
    python
}

/// A file of the public data sets.
pub(crate) fn corpus(path: &str) -> PathBuf {
    PathBuf::from(std::env::var("ROWFERRY_CORPUS").unwrap()).join(path)
}

/// A finished command.
#[derive(Debug)]
pub(crate) struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("not one JSON document: {self:?}"))
    }

    #[track_caller]
    pub(crate) fn succeeded(self) -> Self {
        assert_eq!(self.status, Some(0), "{}\n{}", self.stderr, self.stdout);
        self
    }

    /// It failed with this status, and its last words were one short message with all of `words`.
    #[track_caller]
    pub(crate) fn failed(self, status: i32, words: &[&str]) -> Self {
        assert_eq!(self.status, Some(status), "{}\n{}", self.stderr, self.stdout);
        let message = self.stderr.rsplit("\nerror: ").next().unwrap();
        assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {}", self.stderr);
        assert!(message.lines().next().unwrap().len() < 400, "too long: {message}");
        self
    }

    /// The id of a receipt's run.
    pub(crate) fn run_id(&self) -> String {
        self.json()["run"].as_str().unwrap().into()
    }

    /// One step of a receipt.
    pub(crate) fn step(&self, name: &str) -> Value {
        self.json()["steps"].as_array().unwrap().iter().find(|step| step["name"] == name).unwrap().clone()
    }
}

/// Every host of a lab has the connections `source`, `target` and `files`. No output or log of
/// any process may hold the databases' password.
pub(crate) struct Lab {
    folder: tempfile::TempDir,
    pub source: Database,
    pub target: Database,
    /// The coordinator's port, once it has been started.
    pub port: u16,
    services: HashMap<String, Child>,
    /// Where the next service that starts is to crash.
    pub failpoint: Option<String>,
}

impl Lab {
    pub(crate) fn new() -> Self {
        let (source, target) = (Database::new(), Database::new());
        let lab = Self {
            folder: tempfile::tempdir().unwrap(),
            source,
            target,
            port: 0,
            services: HashMap::new(),
            failpoint: None,
        };
        std::fs::create_dir(lab.path("files")).unwrap();
        lab.declare("");
        lab
    }

    /// With a coordinator and these agents.
    pub(crate) fn fleet(agents: &[&str]) -> Self {
        let mut lab = Self::new();
        lab.start_coordinator();
        agents.iter().for_each(|agent| lab.join(agent, &[]));
        lab
    }

    /// Adds connections, for the processes that start from now on.
    pub(crate) fn declare(&self, more: &str) {
        let (source, target) = (self.source.url(), self.target.url());
        let usual = format!(
            "source: {{ url: '{source}', allow_sql: true, journal: true }}\ntarget: {{ url: '{target}', writable: true }}\nfiles: {{ url: files, writable: true }}"
        );
        self.write("connections.yaml", format!("{usual}\n{more}"));
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// The names of all files below a folder.
    pub(crate) fn files_in(&self, name: &str) -> Vec<String> {
        let entries = self.path(name).read_dir().into_iter().flatten().flatten();
        let mut names: Vec<_> = entries
            .flat_map(|entry| match entry.file_name().into_string().unwrap() {
                folder if entry.path().is_dir() => self.files_in(&format!("{name}/{folder}")),
                file => vec![file],
            })
            .collect();
        names.sort();
        names
    }

    /// Runs a Python program in the lab's folder, and gives its output.
    #[track_caller]
    pub(crate) fn python(&self, program: &str) -> String {
        let output = python().args(["-c", program]).current_dir(self.path("")).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim_end().into()
    }

    pub(crate) fn sqlite(&self, name: &str) -> rusqlite::Connection {
        rusqlite::Connection::open(self.path(name)).unwrap()
    }

    pub(crate) fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(binary());
        command
            .env_clear()
            .env("ROWFERRY_PROFILE", "hub/admin.yaml")
            .current_dir(self.folder.path())
            .args(arguments);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub(crate) fn finish(child: Child) -> Ran {
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(
            !stdout.contains(PASSWORD) && !stderr.contains(PASSWORD),
            "a password was shown: {stdout}{stderr}"
        );
        Ran { status: output.status.code(), stdout, stderr }
    }

    pub(crate) fn cli(&self, arguments: &[&str]) -> Ran {
        Self::finish(self.command(arguments).spawn().unwrap())
    }

    /// Writes `job.yaml`: a job named `job` with these steps.
    pub(crate) fn write_job(&self, steps: &str) {
        self.write("job.yaml", format!("name: job\nsteps:\n{steps}\n"));
    }

    /// Runs steps with `rowferry run`.
    pub(crate) fn run(&self, steps: &str) -> Ran {
        self.write_job(steps);
        self.cli(&["run", "job.yaml", "--json"])
    }

    /// Starts steps on the coordinator, and returns the run's id.
    pub(crate) fn start(&self, steps: &str) -> String {
        self.write_job(steps);
        self.cli(&["apply", "job.yaml"]).succeeded();
        self.cli(&["start", "job"]).succeeded().stdout.trim().into()
    }

    pub(crate) fn watch(&self, run: &str) -> Ran {
        self.cli(&["runs", "watch", run, "--json"])
    }

    pub(crate) fn run_on_fleet(&self, steps: &str) -> Ran {
        self.watch(&self.start(steps))
    }

    /// The bad rows of a receipt's run.
    pub(crate) fn rejects(&self, ran: &Ran) -> Vec<Value> {
        self.cli(&["runs", "rejects", &ran.run_id(), "--json"]).succeeded().json().as_array().unwrap().clone()
    }

    pub(crate) fn await_step(&self, run: &str, step: &str, holds: impl Fn(&Value) -> bool) {
        eventually(step, || holds(&self.cli(&["runs", "show", run, "--json"]).step(step)).then_some(()));
    }

    pub(crate) fn spawn(&mut self, name: &str, arguments: &[&str]) {
        let log = File::options().create(true).append(true).open(self.path(&format!("{name}.log"))).unwrap();
        let failpoint = self.failpoint.take().map(|point| ("ROWFERRY_FAILPOINT", point));
        let child = self.command(arguments).envs(failpoint).stderr(log).spawn().unwrap();
        assert!(self.services.insert(name.into(), child).is_none());
    }

    /// On the same port as before, if there was one.
    pub(crate) fn start_coordinator(&mut self) {
        self.start_coordinator_with(&[]);
    }

    pub(crate) fn start_coordinator_with(&mut self, more: &[&str]) {
        let listen = format!("127.0.0.1:{}", self.port);
        let earlier_starts = self.coordinator_starts();
        self.spawn(
            "hub",
            &[
                &["coordinator", "--data", "hub", "--listen", &listen, "--connections", "connections.yaml"],
                more,
            ]
            .concat(),
        );
        // Reading the log is far cheaper than asking with a command.
        eventually("the coordinator to listen", || {
            (self.coordinator_starts() > earlier_starts).then_some(())
        });
        self.await_agent("local", true);
        self.port = self
            .read("hub.log")
            .split("listening on 127.0.0.1:")
            .nth(1)
            .unwrap()
            .split(';')
            .next()
            .unwrap()
            .parse()
            .unwrap();
    }

    fn coordinator_starts(&self) -> usize {
        let log = std::fs::read_to_string(self.path("hub.log")).unwrap_or_default();
        log.matches("listening on 127.0.0.1:").count()
    }

    pub(crate) fn invite(&self, name: &str) -> String {
        self.cli(&["agents", "invite", name]).succeeded().stdout.strip_suffix('\n').unwrap().into()
    }

    pub(crate) fn join(&mut self, name: &str, more: &[&str]) {
        self.start_agent(name, &[&["--join", &self.invite(name)], more].concat());
    }

    pub(crate) fn start_agent(&mut self, name: &str, more: &[&str]) {
        self.spawn(name, &[&["agent", "--data", name, "--connections", "connections.yaml"], more].concat());
        self.await_agent(name, true);
    }

    pub(crate) fn await_agent(&self, name: &str, online: bool) {
        eventually(name, || {
            let agents = self.cli(&["agents", "list", "--json"]).json();
            agents
                .as_array()?
                .iter()
                .any(|agent| agent["name"] == name && agent["online"] == online)
                .then_some(())
        });
    }

    pub(crate) fn await_log(&self, name: &str, words: &str) {
        eventually(words, || self.read(&format!("{name}.log")).contains(words).then_some(()));
    }

    pub(crate) fn pid(&self, name: &str) -> u32 {
        self.services[name].id()
    }

    pub(crate) fn signal(&self, name: &str, signal: &str) {
        send_signal(&self.services[name], signal);
    }

    /// As `kill -9` does.
    pub(crate) fn kill(&mut self, name: &str) {
        self.services.get_mut(name).unwrap().kill().unwrap();
        self.await_exit(name);
    }

    pub(crate) fn await_exit(&mut self, name: &str) -> Option<i32> {
        let status = eventually(name, || self.services.get_mut(name).unwrap().try_wait().unwrap());
        self.services.remove(name);
        status.code()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        for service in self.services.values_mut() {
            let _ = service.kill().and_then(|()| service.wait());
        }
        for entry in self
            .folder
            .path()
            .read_dir()
            .unwrap()
            .flatten()
            .filter(|entry| entry.path().extension() == Some("log".as_ref()))
        {
            let log = std::fs::read_to_string(entry.path()).unwrap();
            if std::thread::panicking() {
                eprintln!("--- {}\n{log}", entry.file_name().display());
            } else {
                assert!(
                    !log.contains(PASSWORD)
                        && !log.contains("rf1_")
                        && !log.contains("rfc1_")
                        && !log.contains("panicked"),
                    "{log}"
                );
            }
        }
    }
}
