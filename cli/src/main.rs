//! The `rowferry` command: arguments, output, and the wiring of coordinator and agent.
//!
//! Results go to stdout; progress, logs and errors go to stderr.

mod addresses;
mod admin;
mod agents;
mod arguments;
mod backup;
mod copy;
mod demo;
mod fleet;
mod host;
mod http;
mod inspect;
mod job_file;
mod jobs;
mod local;
mod logging;
mod output;
mod passive_host;
mod plan;
mod positions;
mod preview;
mod progress;
mod receipt;
mod rejects;
mod relocation;
mod remote;
mod server;
mod services;
mod settings;
mod shared_log;
mod status;
mod step_summary;
mod stores;
mod supervision;
mod verify;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, Parser};
use rowferry_core::{Code, OrFault, Result, hide_passwords};
use rowferry_platform::{memory, open_files};

use crate::arguments::{Arguments, Command};
use crate::output::{Exit, Output};
use crate::remote::Remote;

/// How long rollbacks and clean-ups may hold up the exit.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);
/// Each thread's stack has room for the most deeply nested SQL that a job may have.
const STACK_BYTES: usize = 16 << 20;

fn main() -> ExitCode {
    rowferry_identity::install_crypto();
    open_files::raise_limit();
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) if error.use_stderr() => {
            // The message quotes the argument, which may be a URL.
            output::note(hide_passwords(error.to_string().trim_end()));
            return Exit::BadUsage.into();
        }
        Err(help) => help.exit(),
    };
    // These calls tune glibc's allocator. They come before the runtime, since threads must start after them.
    memory::keep_memory_between_batches();
    if matches!(arguments.command, Command::Agent(_)) {
        memory::use_one_heap();
    }
    let output = Output { json: arguments.json };
    match run_on_new_runtime(arguments, output) {
        Ok(exit) => exit.into(),
        Err(fault) => output.report_fault(&fault).into(),
    }
}

/// Runs the command on a new async runtime, and then gives leftover tasks a short time to end.
fn run_on_new_runtime(arguments: Arguments, output: Output) -> Result<Exit> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .thread_stack_size(STACK_BYTES)
        .build()
        .or_fault(Code::Internal, "start")?;
    let outcome = runtime.block_on(run_command(arguments, output));
    runtime.shutdown_timeout(SHUTDOWN_TIMEOUT);
    outcome
}

async fn run_command(arguments: Arguments, output: Output) -> Result<Exit> {
    let remote = Remote {
        profile: arguments.profile,
        token: arguments.token,
        address: arguments.coordinator,
        proxy: arguments.proxy,
    };
    // A service starts its log itself, once it has read its settings.
    if !matches!(arguments.command, Command::Coordinator(_) | Command::Agent(_)) {
        logging::start_for_command();
    }
    match arguments.command {
        Command::Inspect(command) => inspect::run(command, remote, output).await,
        Command::Demo(demo) => demo::run(&demo.dir, demo.serve, output).await,
        Command::Copy(copy) => copy::run(copy, output).await,
        Command::Run(run) => local::run(run, output).await,
        Command::Check(check) => local::check(&check, output),
        Command::Coordinator(settings) => services::run_coordinator(settings.with_config()?).await,
        Command::Agent(settings) => services::run_agent(settings.with_config()?).await,
        Command::Backup { data, to } => backup::run(&data, &to, output),
        Command::Move(request) => relocation::run(request, output).await,
        Command::Completions { shell } => {
            print_completions(shell);
            Ok(Exit::Success)
        }
        Command::Fleet(command) => fleet::run(command, remote, output).await,
    }
}

fn print_completions(shell: clap_complete::Shell) {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "rowferry", &mut script);
    // A reader that has gone away is not a failure of the command.
    let _ = std::io::stdout().write_all(&script);
}
