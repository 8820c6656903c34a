//! The commands and their arguments, as clap parses them. The doc comments here are the help texts that users see.
//!
//! The flags of the two services are in [`crate::settings`], because a config file can set them too.

pub(crate) mod admin;
pub(crate) mod agents;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use crate::settings::{AgentSettings, CoordinatorSettings, LimitSettings};

const LOAD_TYPES: [&str; 6] = ["insert", "replace", "update", "upsert", "delete", "scd"];

/// Moves tables from many remote hosts to one place and loads them, exactly once.
#[derive(Parser)]
#[command(name = "rowferry", version, max_term_width = 110)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as one JSON document
    #[arg(long, global = true, help_heading = "Common options")]
    pub json: bool,
    /// The coordinator's address and a client's credentials: admin.yaml in its data folder
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        env = "ROWFERRY_PROFILE",
        help_heading = "Common options"
    )]
    pub profile: Option<PathBuf>,
    /// Instead of a profile, a token from `rowferry tokens create`
    #[arg(
        long,
        global = true,
        value_name = "TOKEN",
        env = "ROWFERRY_TOKEN",
        hide_env_values = true,
        help_heading = "Common options"
    )]
    pub token: Option<String>,
    /// Reach the coordinator at https://HOST:PORT instead of the stored address
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "ROWFERRY_COORDINATOR",
        help_heading = "Common options"
    )]
    pub coordinator: Option<String>,
    /// Reach the coordinator through this proxy: http://USER:PASSWORD@HOST:PORT [default: HTTPS_PROXY]
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "ROWFERRY_PROXY",
        hide_env_values = true,
        help_heading = "Common options"
    )]
    pub proxy: Option<String>,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a job through a coordinator and two agents on this machine, with sample data
    Demo(Demo),
    /// Copy tables or files, without a job file
    Copy(Copy),
    /// Run a job file in this process, with every step on `local`
    Run(Run),
    /// Check a job file without connecting to anything
    Check(Check),
    #[command(flatten)]
    Inspect(Inspect),
    /// Serve as the coordinator, with the agent `local`
    Coordinator(CoordinatorSettings),
    /// Serve as an agent, which dials the coordinator and opens no port
    Agent(AgentSettings),
    #[command(flatten)]
    Fleet(Fleet),
    /// Copy a coordinator's state, keys and work tables into a new folder, also while it runs
    Backup {
        /// The coordinator's data folder
        #[arg(long, value_name = "DIR", env = "ROWFERRY_DATA")]
        data: PathBuf,
        /// The folder to make
        to: PathBuf,
    },
    /// Move a stopped coordinator's state into PostgreSQL, or its work tables into a shared store
    Move(Move),
    /// Print a script that completes commands in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub(crate) struct Demo {
    /// Where to put the sample data and the services' state
    #[arg(default_value = "rowferry-demo")]
    pub dir: PathBuf,
    /// Keep the services running, and print a link that opens the console
    #[arg(long)]
    pub serve: bool,
}

#[derive(Args, Default)]
pub(crate) struct Copy {
    /// postgres://USER@HOST/DATABASE, mysql://USER@HOST/DATABASE, sqlite://PATH, s3://BUCKET/KEY,
    /// a file, or a folder that ends in /; ${NAME} reads the environment
    pub source: String,
    /// As SOURCE
    pub target: String,
    /// The table to read
    #[arg(long, conflicts_with = "query")]
    pub table: Option<String>,
    /// Instead, all the tables that these patterns choose, such as 'public.*,!public.log'
    #[arg(long, value_name = "PATTERNS", conflicts_with_all = ["table", "query"])]
    pub tables: Vec<String>,
    /// The query to read, in the source's own SQL
    #[arg(long, value_name = "SQL")]
    pub query: Option<String>,
    /// The table to write [default: the name of the source's table or file]
    #[arg(long, value_name = "TABLE")]
    pub to_table: Option<String>,
    /// Without it, a target that has rows is refused
    #[arg(long = "type", value_name = "TYPE", value_parser = LOAD_TYPES)]
    pub load_type: Option<String>,
    /// The columns that match rows, and the key of a new table [default: the target's key, else the source's]
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    pub key: Vec<String>,
    /// Let --type replace empty the target
    #[arg(long)]
    pub allow_empty: bool,
    /// A source column's type, such as zip=text; may be repeated
    #[arg(long, value_name = "COLUMN=TYPE", value_parser = parse_name_and_value)]
    pub types: Vec<(String, String)>,
    /// An option of the source file, such as 'delimiter=;' or format=csv; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_name_and_value)]
    pub option: Vec<(String, String)>,
    /// An option of the target file; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_name_and_value)]
    pub to_option: Vec<(String, String)>,
}

#[derive(Args)]
pub(crate) struct Run {
    #[command(flatten)]
    pub files: Check,
    /// Where to keep the job's state and work tables [default: .rowferry beside the job]
    #[arg(long, value_name = "DIR")]
    pub data: Option<PathBuf>,
    /// A value for the job's ${param.NAME}; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_name_and_value)]
    pub param: Vec<(String, String)>,
    #[command(flatten)]
    pub limits: LimitSettings,
}

#[derive(Args)]
pub(crate) struct Check {
    #[arg(value_name = "JOB.yaml")]
    pub job: PathBuf,
    /// This host's connections [default: connections.yaml beside the job]
    #[arg(long, value_name = "FILE")]
    pub connections: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct Move {
    /// The coordinator's data folder
    #[arg(long, value_name = "DIR", env = "ROWFERRY_DATA")]
    pub data: PathBuf,
    /// The database for the state: postgres://USER@HOST/DATABASE
    #[arg(
        long,
        value_name = "URL",
        env = "ROWFERRY_STATE",
        hide_env_values = true,
        required_unless_present = "work"
    )]
    pub state: Option<String>,
    /// The store for the work tables: s3://BUCKET/PREFIX, or a folder
    #[arg(long, value_name = "URL", env = "ROWFERRY_WORK", hide_env_values = true)]
    pub work: Option<String>,
}

/// The commands that take either a job file or a stored job.
#[derive(Subcommand)]
pub(crate) enum Inspect {
    /// Show each step's host, columns, conversions, options and SQL; writes nothing
    Plan {
        #[command(flatten)]
        job: JobChoice,
        /// A value for the job's ${param.NAME}; may be repeated
        #[arg(long, value_name = "NAME=VALUE", value_parser = parse_name_and_value)]
        param: Vec<(String, String)>,
    },
    /// Show the first rows that a step would give, or that a load's target has; writes nothing
    Preview {
        #[command(flatten)]
        job: JobChoice,
        /// The step's name
        step: String,
        /// Which of the step's several tables [default: the first]
        #[arg(long)]
        table: Option<String>,
        /// The most rows to show
        #[arg(long, value_name = "N", default_value_t = 20)]
        rows: u32,
        /// Show each record's buffers before and after the step's script, and its verdict
        #[arg(long)]
        trace: bool,
        /// A value for the job's ${param.NAME}; may be repeated
        #[arg(long, value_name = "NAME=VALUE", value_parser = parse_name_and_value)]
        param: Vec<(String, String)>,
    },
    /// Compare each load's target with its source, by value
    Verify {
        #[command(flatten)]
        job: JobChoice,
        /// Only this load's target, or those that this transfer feeds
        step: Option<String>,
        /// Only what this agent reads or loads
        #[arg(long, value_name = "NAME")]
        agent: Option<String>,
        /// Only this table, by its name in the source or the target
        #[arg(long)]
        table: Option<String>,
        /// Mend the differences, in one transaction for each load
        #[arg(long)]
        repair: bool,
        /// A value for the job's ${param.NAME}; may be repeated
        #[arg(long, value_name = "NAME=VALUE", value_parser = parse_name_and_value)]
        param: Vec<(String, String)>,
    },
    /// Show where the job's cursors and journals stand, each script's X, and what its loads have yet to take
    Positions {
        #[command(flatten)]
        job: JobChoice,
    },
    /// Forget positions, so that the next run reads everything, or set one
    Reset {
        #[command(flatten)]
        job: JobChoice,
        /// Only this transfer's position
        step: Option<String>,
        /// Only this agent's position
        #[arg(long, value_name = "NAME")]
        agent: Option<String>,
        /// Only this source table's; the other tables go on, and a journal keeps its slot
        #[arg(long, conflicts_with = "to")]
        table: Option<String>,
        /// Forget nothing, and let a load that is new or has another target begin at the position
        #[arg(long, conflicts_with_all = ["to", "table"])]
        keep_position: bool,
        /// Take everything up to and including this value as read; the backlog stays
        #[arg(long, value_name = "POSITION", allow_hyphen_values = true)]
        to: Option<String>,
        /// Still load the rows that wait in the backlog
        #[arg(long)]
        keep_backlog: bool,
        /// Go on even if a journal's source cannot be reached to drop its slot
        #[arg(long)]
        force: bool,
    },
    /// Set the buffer X of a step's script
    SetX {
        #[command(flatten)]
        job: JobChoice,
        /// The step's name
        step: String,
        /// An object, such as '{"serial": 100}'
        #[arg(value_name = "JSON")]
        x: String,
        /// Which of the step's several tables
        #[arg(long)]
        table: Option<String>,
        /// Which of the step's agents
        #[arg(long, value_name = "NAME")]
        agent: Option<String>,
    },
}

#[derive(Args)]
pub(crate) struct JobChoice {
    /// A file that ends in .yaml or .yml, or else the name of a job on the coordinator
    pub job: String,
    /// For a file: this host's connections [default: connections.yaml beside it]
    #[arg(long, value_name = "FILE")]
    pub connections: Option<PathBuf>,
    /// For a file: where `rowferry run` keeps its state [default: .rowferry beside it]
    #[arg(long, value_name = "DIR")]
    pub data: Option<PathBuf>,
}

/// The commands that talk to a coordinator.
#[derive(Subcommand)]
pub(crate) enum Fleet {
    /// Invite, list, label, revoke and retire agents, and read their logs
    #[command(subcommand)]
    Agents(agents::Agents),
    /// Show how each job is doing on each of its agents, worst first
    Status {
        /// Only this job
        #[arg(long, value_name = "NAME")]
        job: Option<String>,
        /// Only this agent
        #[arg(long, value_name = "NAME")]
        agent: Option<String>,
    },
    /// Store a job file on the coordinator, as a new version if it has changed
    Apply {
        #[arg(value_name = "JOB.yaml")]
        job: PathBuf,
        /// Needed if the stored job of this name is in another project
        #[arg(long = "move")]
        move_project: bool,
    },
    /// List, show, pause and delete stored jobs
    #[command(subcommand)]
    Jobs(Jobs),
    /// Start a stored job
    Start {
        /// The job's name
        name: String,
        /// A value for the job's ${param.NAME}; may be repeated
        #[arg(long, value_name = "NAME=VALUE", value_parser = parse_name_and_value)]
        param: Vec<(String, String)>,
        /// Follow the run to its end, and print its receipt
        #[arg(long)]
        wait: bool,
        /// If the job has a run that was started with this key, take that one
        #[arg(long, value_name = "KEY")]
        idempotency_key: Option<String>,
    },
    /// List, show and follow runs
    #[command(subcommand)]
    Runs(Runs),
    /// Stop a run; a load that is not yet committing rolls back
    Cancel {
        /// The run's id
        run: String,
    },
    /// Run again the steps of a job's latest run that did not succeed
    Retry {
        /// The run's id
        run: String,
        /// Follow the run to its end, and print its receipt
        #[arg(long)]
        wait: bool,
    },
    #[command(flatten)]
    Admin(admin::Admin),
}

#[derive(Subcommand)]
pub(crate) enum Jobs {
    /// List the jobs, with their schedules and last runs
    List,
    /// Show a job, its next run times and its file
    Show {
        /// The job's name
        name: String,
    },
    /// Keep a job's schedule from starting it; an active run goes on
    Pause {
        /// The job's name
        name: String,
    },
    /// Let a job's schedule start it again
    Resume {
        /// The job's name
        name: String,
    },
    /// Remove a job, its positions, and what its journals have made on their sources; its runs stay
    Delete {
        /// The job's name
        name: String,
        /// Go on even if rows wait in its backlog, or a journal's source cannot be reached
        #[arg(long)]
        force: bool,
    },
}

#[derive(Subcommand)]
pub(crate) enum Runs {
    /// List runs, newest first
    List {
        /// Only this job's runs
        #[arg(long, value_name = "NAME")]
        job: Option<String>,
        /// The most runs to list
        #[arg(long, value_name = "N", default_value_t = 50)]
        limit: usize,
    },
    /// Print a run's receipt as it stands
    Show {
        /// The run's id
        run: String,
    },
    /// Follow a run to its end, and print its receipt
    Watch {
        /// The run's id
        run: String,
    },
    /// Show or export the bad rows that a run kept aside
    Rejects(Rejects),
}

#[derive(Args)]
pub(crate) struct Rejects {
    /// The run's id
    pub run: String,
    /// Only this step's
    #[arg(long, value_name = "NAME")]
    pub step: Option<String>,
    /// Write them to a new file, in the format of its extension
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Look among the runs of `rowferry run` in this folder [default: .rowferry, if it has the run]
    #[arg(long, value_name = "DIR")]
    pub data: Option<PathBuf>,
}

fn parse_name_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}
