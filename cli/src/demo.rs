//! `rowferry demo`: a coordinator and two agent processes on loopback, over mutual TLS like any fleet.
//!
//! The demo writes sample data into a folder, runs one job over it, and then says how to do the same by hand.

use std::fs::File;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rowferry_core::{Code, Fault, OrFault, Result, fault};
use rowferry_identity::Profile;
use rowferry_platform::signals::stop_signal;
use rowferry_proto::{Client, v1};
use tokio::process::{Child, Command};

use crate::output::{Exit, Output, note};
use crate::settings::CoordinatorSettings;
use crate::stores::Stores;
use crate::{progress, receipt, server};

const JOB: &str = include_str!("../../examples/demo/job.yaml");
const SHOP: &str = include_str!("../../examples/demo/north/shop.sql");
const FILES: [(&str, &str); 4] = [
    ("job.yaml", JOB),
    ("hub/connections.yaml", include_str!("../../examples/demo/hub/connections.yaml")),
    ("north/connections.yaml", include_str!("../../examples/demo/north/connections.yaml")),
    ("south/connections.yaml", include_str!("../../examples/demo/south/connections.yaml")),
];
const AGENTS: [&str; 2] = ["north", "south"];
/// This file marks a folder as one that the demo may overwrite.
const MARKER: &str = ".rowferry-demo";

/// The demo's fleet after its job has run.
struct FinishedDemo {
    run: v1::Run,
    client: Client,
    /// The agents' processes, which are killed when they are dropped.
    agents: Vec<Child>,
}

/// Runs the demo in `dir`. With `serve`, the services and the console then stay up until the user stops them.
pub(crate) async fn run(dir: &Path, serve: bool, output: Output) -> Result<Exit> {
    let mut stop = std::pin::pin!(stop_signal()?);
    write_sample_files(dir)?;
    let settings = CoordinatorSettings {
        data: Some(dir.join("hub")),
        listen: Some("127.0.0.1:0".into()),
        http: serve.then(|| "127.0.0.1:0".into()),
        ..Default::default()
    };
    let mut server = server::start(&settings, Stores::in_folder(settings.data()?)?).await?;
    note(format_args!("coordinator `hub` listens on {}", server.address));
    let FinishedDemo { run, mut client, agents } = tokio::select! {
        finished = start_agents_and_run_job(dir, &server.admin) => finished?,
        served = &mut server.serving => return served.map(|()| Exit::Failure),
        () = &mut stop => return Err(fault!(Cancelled, "the demo was stopped")),
    };
    // This removes the intermediate tables that nothing needs any more.
    server.coordinator.sweep().await?;
    let exit = receipt::conclude(&run, output);

    if let Some((url, console)) = &server.console {
        let offer_console = async {
            let link = console.login_link(&new_admin_token(&mut client).await?);
            note(format_args!("\nOpen {url}{link} for the console. Ctrl-C ends the demo."));
            stop.await;
            Ok::<_, Fault>(())
        };
        tokio::select! {
            stopped = offer_console => stopped?,
            served = server.serving => return served.map(|()| Exit::Failure),
        }
    }
    for mut agent in agents {
        agent.kill().await.or_fault(Code::Internal, "stop an agent")?;
    }
    note(next_steps(dir, server.address));
    Ok(exit)
}

/// Writes the job, each host's connections, the SQLite shop of `north` and the CSV file of `south`.
fn write_sample_files(dir: &Path) -> Result<()> {
    if !dir.join(MARKER).exists() && dir.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(fault!(BadUsage, "{} holds other files", dir.display())
            .with_hint("name a new or empty folder for the demo"));
    }
    write_file(&dir.join(MARKER), "")?;
    write_file(&dir.join("south/exports/orders.csv"), &sample_orders())?;
    for (name, text) in FILES {
        write_file(&dir.join(name), text)?;
    }
    rusqlite::Connection::open(dir.join("north/shop.db"))
        .and_then(|shop| shop.execute_batch(SHOP))
        .or_fault(Code::Storage, "make the sample shop")
}

/// Writes a file, and makes its folder if that is missing.
fn write_file(path: &Path, text: &str) -> Result<()> {
    let failed = |error| Fault::io(format_args!("write {}", path.display()), &error);
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder).map_err(failed)?;
    }
    std::fs::write(path, text).map_err(failed)
}

/// Returns a CSV file of orders. The values look random, but are the same each time.
fn sample_orders() -> String {
    let mut csv = String::from("id,customer_id,day,amount,status\n");
    for id in 1..=20_000_u32 {
        let customer = id * 37 % 1000 + 1;
        let day = format!("2025-{:02}-{:02}", id % 12 + 1, id % 28 + 1);
        let cents = id * 7919 % 20_000 + 99;
        let status = if id.is_multiple_of(25) { "cancelled" } else { "paid" };
        csv += &format!("{id},{customer},{day},{}.{:02},{status}\n", cents / 100, cents % 100);
    }
    csv
}

/// Starts both agents, stores the job, and follows a run of it to its end.
async fn start_agents_and_run_job(dir: &Path, admin: &Profile) -> Result<FinishedDemo> {
    let mut client = Client::connect(admin, rowferry_proto::Proxy::None).await?;
    let mut agents = Vec::new();
    for name in AGENTS {
        agents.push(start_agent(&mut client, &dir.join(name), name).await?);
        note(format_args!("agent `{name}` has joined and is online"));
    }
    let job = client.apply(rowferry_job::Definition::new("job.yaml", JOB)).await?.job;
    let run = match client.runs(Some(&job), 1).await?.pop() {
        // An interrupted demo leaves its run active.
        Some(last) if last.state() == v1::RunState::Running => last,
        _ => client.start(&job, Default::default()).await?,
    };
    let run = progress::follow_remote(&mut client, &run.run).await?;
    Ok(FinishedDemo { run, client, agents })
}

/// Makes the token for the console, in place of the one from the demo's last start.
async fn new_admin_token(client: &mut Client) -> Result<String> {
    let name = String::from("demo");
    if client.tokens(usize::MAX).await?.iter().any(|token| token.name == name) {
        client.revoke_token(v1::RevokeTokenRequest { name: name.clone() }).await?;
    }
    let request = v1::CreateTokenRequest { name, role: v1::Role::Admin.into(), ..Default::default() };
    Ok(client.create_token(request).await?.token)
}

/// Invites an agent, starts its process, and waits until it is online.
async fn start_agent(client: &mut Client, data: &Path, name: &str) -> Result<Child> {
    let request = v1::InviteAgentRequest { name: name.into(), ..Default::default() };
    let invite = client.invite_agent(request).await?.token;
    let log = data.join("agent.log");
    let mut agent = spawn_agent(data, &invite, &log).map_err(|error| Fault::io("start an agent", &error))?;
    while !client.agents(usize::MAX).await?.iter().any(|agent| agent.name == name && agent.online) {
        let has_exited = tokio::time::timeout(Duration::from_millis(20), agent.wait()).await.is_ok();
        if has_exited {
            let fault = fault!(Internal, "agent `{name}` did not start");
            return Err(fault.with_hint(format!("see {}", log.display())));
        }
    }
    Ok(agent)
}

/// Starts this program as an agent that joins with `invite`, and writes its log to `log`.
fn spawn_agent(data: &Path, invite: &str, log: &Path) -> std::io::Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    // Settings meant for the user's real fleet must not reach the demo's agents.
    command.env_clear().env("ROWFERRY_JOIN", invite).arg("agent").arg("--data").arg(data);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(log)?).kill_on_drop(true).spawn()
}

fn quote_for_shell(path: &Path) -> String {
    let path = path.display().to_string();
    let is_plain = path.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if is_plain { path } else { format!("'{}'", path.replace('\'', r"'\''")) }
}

/// Returns the closing text, with commands that the user can paste into a shell.
fn next_steps(dir: &Path, address: SocketAddr) -> String {
    // The bare name works if the user called the program by it. A relative path would not work after the `cd`.
    let program = match std::env::args_os().next() {
        Some(name) if name == "rowferry" => name.into(),
        _ => std::env::current_exe().unwrap_or_default(),
    };
    let program = quote_for_shell(&program);
    let dir = quote_for_shell(dir);
    format!(
        "
The results are in {dir}/hub: warehouse.db and lake/revenue.avro. The services have stopped.
To run the job again by hand, and then with your changes to job.yaml:

  cd {dir}
  {program} coordinator --data hub --listen {address} &
  {program} agent --data north &
  {program} agent --data south &
  export ROWFERRY_PROFILE=hub/admin.yaml
  sleep 1
  {program} apply job.yaml
  {program} start revenue --wait"
    )
}
