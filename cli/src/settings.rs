//! The services' settings. Each comes from a flag, else the environment, else the `--config` file.
//!
//! The doc comments on the fields are the help texts that users see. The methods parse the values and add defaults.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use rowferry_agent::{Limits, LinkSettings, share_log_line};
use rowferry_connector::Connections;
use rowferry_connectors::REGISTRY;
use rowferry_coordinator::{Placement, Webhook};
use rowferry_core::{AgentName, Result, fault};
use rowferry_identity::Authority;
use rowferry_job::{parse_duration, parse_rate, read_settings};
use rowferry_proto::v1::LogLevel;
use rowferry_proto::{DEFAULT_KEEP_ALIVE, LONGEST_KEEP_ALIVE, Proxy, SHORTEST_KEEP_ALIVE};
use serde::Deserialize;

const DEFAULT_LISTEN: &str = "127.0.0.1:7420";
const DEFAULT_DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Args, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct CoordinatorSettings {
    /// Where to keep state, keys and work tables
    #[arg(long, value_name = "DIR", env = "ROWFERRY_DATA")]
    pub data: Option<PathBuf>,
    /// The address to listen on [default: 127.0.0.1:7420]
    #[arg(long, value_name = "ADDR", env = "ROWFERRY_LISTEN")]
    pub listen: Option<String>,
    /// The address that invites tell agents to dial; with standbys, all of them, with commas between
    /// [default: the one it listens on]
    #[arg(long, value_name = "HOST:PORT", env = "ROWFERRY_ADVERTISE")]
    pub advertise: Option<String>,
    /// The connections of the agent `local` [default: connections.yaml in --data]
    #[arg(long, value_name = "FILE", env = "ROWFERRY_CONNECTIONS")]
    pub connections: Option<PathBuf>,
    /// Keep the state in this database, postgres://USER@HOST/DATABASE, and stand by while another coordinator uses it
    #[arg(long, value_name = "URL", env = "ROWFERRY_STATE", hide_env_values = true)]
    pub state: Option<String>,
    /// Keep work tables in this store: s3://BUCKET/PREFIX, or a folder
    #[arg(long, value_name = "URL", env = "ROWFERRY_WORK", hide_env_values = true)]
    pub work: Option<String>,
    /// How long a failed run keeps its work tables for a retry [default: 7d]
    #[arg(long, value_name = "DURATION", env = "ROWFERRY_RETENTION")]
    pub retention: Option<String>,
    /// How long runs stay in the history [default: 90d]
    #[arg(long, value_name = "DURATION", env = "ROWFERRY_HISTORY")]
    pub history: Option<String>,
    /// Serve the console, /metrics and /healthz on this address, such as 127.0.0.1:7421
    #[arg(long, value_name = "ADDR", env = "ROWFERRY_HTTP")]
    pub http: Option<String>,
    /// Serve --http over TLS, with the certificate chain in this PEM file
    #[arg(long, value_name = "FILE", env = "ROWFERRY_HTTP_CERTIFICATE")]
    pub http_certificate: Option<PathBuf>,
    /// The key of that certificate, as a PEM file
    #[arg(long, value_name = "FILE", env = "ROWFERRY_HTTP_KEY")]
    pub http_key: Option<PathBuf>,
    /// A proxy in front of --http provides TLS
    #[arg(long, value_name = "BOOL", env = "ROWFERRY_HTTP_BEHIND_PROXY")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub http_behind_proxy: Option<bool>,
    /// Post to this URL when something needs a person
    #[arg(long, value_name = "URL", env = "ROWFERRY_WEBHOOK", hide_env_values = true)]
    pub webhook: Option<String>,
    /// How long an agent may be offline before the webhook is told [default: 10m]
    #[arg(long, value_name = "DURATION", env = "ROWFERRY_SILENCE")]
    pub silence: Option<String>,
    /// How long certificates last; they are renewed after a third of it [default: 30d]
    #[arg(long, value_name = "DURATION", env = "ROWFERRY_CERTIFICATE_LIFETIME")]
    pub certificate_lifetime: Option<String>,
    /// The most steps that `local` runs at once [default: 8]
    #[arg(long, value_name = "N", env = "ROWFERRY_MAX_STEPS")]
    pub max_steps: Option<u16>,
    /// The memory of each map's sorts, groups and joins [default: 512MiB]
    #[arg(long, value_name = "SIZE", env = "ROWFERRY_MAP_MEMORY")]
    pub map_memory: Option<String>,
    /// How long steps may go on after SIGTERM [default: 60s]
    #[arg(long, value_name = "DURATION", env = "ROWFERRY_DRAIN")]
    pub drain: Option<String>,
    /// How to write the log [default: text]
    #[arg(long, value_name = "FORMAT", env = "ROWFERRY_LOG_FORMAT")]
    pub log_format: Option<crate::logging::LogFormat>,
    /// A YAML file with these settings, named as the flags are, with `_` for `-`
    #[arg(long, value_name = "FILE", env = "ROWFERRY_CONFIG")]
    #[serde(skip)]
    pub config: Option<PathBuf>,
}

#[derive(Args, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct AgentSettings {
    /// Where to keep the agent's identity and spool
    #[arg(long, value_name = "DIR", env = "ROWFERRY_DATA")]
    pub data: Option<PathBuf>,
    /// An invite from `rowferry agents invite`; only the first start needs it
    #[arg(long, value_name = "INVITE", env = "ROWFERRY_JOIN", hide_env_values = true)]
    pub join: Option<String>,
    /// The agent's name, which an invite for many agents needs; any other invite or identity must have this name
    #[arg(long, value_name = "NAME", env = "ROWFERRY_NAME")]
    pub name: Option<String>,
    /// This host's connections [default: connections.yaml in --data]
    #[arg(long, value_name = "FILE", env = "ROWFERRY_CONNECTIONS")]
    pub connections: Option<PathBuf>,
    /// Reach the coordinator at https://HOST:PORT instead of the address in the invite; several have commas between
    #[arg(long, value_name = "URL", env = "ROWFERRY_COORDINATOR")]
    pub coordinator: Option<String>,
    /// Reach the coordinator through this proxy: http://USER:PASSWORD@HOST:PORT [default: HTTPS_PROXY]
    #[arg(long, value_name = "URL", env = "ROWFERRY_PROXY", hide_env_values = true)]
    pub proxy: Option<String>,
    /// How often an idle link shows that it is alive; longer saves traffic, and notices a dead link later [default: 10s]
    #[arg(long, value_name = "DURATION", env = "ROWFERRY_KEEP_ALIVE")]
    pub keep_alive: Option<String>,
    /// The most bytes a second for the rows of all steps together, such as 20kB/s [default: no limit]
    #[arg(long, value_name = "RATE", env = "ROWFERRY_RATE")]
    pub rate: Option<String>,
    /// Read and write the coordinator's work store directly: the same as its --work
    #[arg(long, value_name = "URL", env = "ROWFERRY_WORK", hide_env_values = true)]
    pub work: Option<String>,
    /// The most steps to run at once [default: 8]
    #[arg(long, value_name = "N", env = "ROWFERRY_MAX_STEPS")]
    pub max_steps: Option<u16>,
    /// The memory of each map's sorts, groups and joins [default: 512MiB]
    #[arg(long, value_name = "SIZE", env = "ROWFERRY_MAP_MEMORY")]
    pub map_memory: Option<String>,
    /// The disk space for rows that wait for the link; reading pauses there [default: 1GiB]
    #[arg(long, value_name = "SIZE", env = "ROWFERRY_SPOOL_LIMIT")]
    pub spool_limit: Option<String>,
    /// How long steps may go on after SIGTERM [default: 60s]
    #[arg(long, value_name = "DURATION", env = "ROWFERRY_DRAIN")]
    pub drain: Option<String>,
    /// How to write the log [default: text]
    #[arg(long, value_name = "FORMAT", env = "ROWFERRY_LOG_FORMAT")]
    pub log_format: Option<crate::logging::LogFormat>,
    /// A YAML file with these settings, named as the flags are, with `_` for `-`
    #[arg(long, value_name = "FILE", env = "ROWFERRY_CONFIG")]
    #[serde(skip)]
    pub config: Option<PathBuf>,
}

#[derive(Args, Default)]
pub(crate) struct LimitSettings {
    /// The most steps to run at once [default: 8]
    #[arg(long, value_name = "N", env = "ROWFERRY_MAX_STEPS")]
    pub max_steps: Option<u16>,
    /// The memory of each map's sorts, groups and joins [default: 512MiB]
    #[arg(long, value_name = "SIZE", env = "ROWFERRY_MAP_MEMORY")]
    pub map_memory: Option<String>,
}

/// Defines the methods that both services have. `paths` and `values` together list all that a config file can set.
macro_rules! service_methods {
    ($settings:ty, paths: [$($path:ident),+], values: [$($value:ident),+]) => {
        impl $settings {
            /// Takes what the flags and the environment left open from the config file. A relative path in that file
            /// starts at the file's folder.
            pub(crate) fn with_config(mut self) -> Result<Self> {
                if let Some(path) = &self.config {
                    let file = read_settings::<Option<Self>>(path)?.unwrap_or_default();
                    let beside = |relative: PathBuf| path.parent().unwrap_or(Path::new("")).join(relative);
                    $(self.$path = self.$path.or(file.$path.map(beside));)+
                    $(self.$value = self.$value.or(file.$value);)+
                }
                Ok(self)
            }

            /// Returns the data folder. Clap cannot require it, since the config file may give it.
            pub(crate) fn data(&self) -> Result<&Path> {
                self.data.as_deref().ok_or_else(|| {
                    fault!(BadUsage, "the service needs a folder of its own").with_hint("pass --data DIR")
                })
            }

            pub(crate) fn connections_file(&self) -> Result<ConnectionsFile> {
                let default = self.data()?.join("connections.yaml");
                Ok(match &self.connections {
                    Some(file) => ConnectionsFile::Required(file.clone()),
                    None => ConnectionsFile::Optional(default),
                })
            }

            pub(crate) fn drain_timeout(&self) -> Result<Duration> {
                duration_flag("--drain", self.drain.as_deref(), DEFAULT_DRAIN_TIMEOUT)
            }
        }
    };
}

service_methods!(
    CoordinatorSettings,
    paths: [data, connections, http_certificate, http_key],
    values: [
        listen, advertise, state, work, retention, history, http, http_behind_proxy, webhook, silence,
        certificate_lifetime, max_steps, map_memory, drain, log_format
    ]
);
service_methods!(
    AgentSettings,
    paths: [data, connections],
    values: [join, name, coordinator, proxy, keep_alive, rate, work, max_steps, map_memory, spool_limit, drain, log_format]
);

impl CoordinatorSettings {
    pub(crate) fn listen(&self) -> &str {
        self.listen.as_deref().unwrap_or(DEFAULT_LISTEN)
    }

    /// Returns the part of the settings that the coordinator crate takes.
    pub(crate) fn engine(&self) -> Result<rowferry_coordinator::Settings> {
        let defaults = rowferry_coordinator::Settings::default();
        Ok(rowferry_coordinator::Settings {
            registry: REGISTRY,
            job_file: None,
            placement: Placement::AsWritten,
            keeps_schedules: true,
            retention: duration_flag("--retention", self.retention.as_deref(), defaults.retention)?,
            history: duration_flag("--history", self.history.as_deref(), defaults.history)?,
            webhook: self.webhook.as_deref().map(Webhook::new).transpose()?,
            silence: duration_flag("--silence", self.silence.as_deref(), defaults.silence)?,
            ..defaults
        })
    }

    pub(crate) fn certificate_lifetime(&self) -> Result<Duration> {
        let text = self.certificate_lifetime.as_deref();
        let lifetime = duration_flag("--certificate-lifetime", text, Authority::LIFETIME)?;
        if lifetime < Duration::from_secs(5) {
            return Err(fault!(BadUsage, "--certificate-lifetime must be at least 5s"));
        }
        Ok(lifetime)
    }

    /// Returns the limits of the agent `local`.
    pub(crate) fn limits(&self) -> Result<Limits> {
        parse_limits(self.max_steps, self.map_memory.as_deref(), None)
    }
}

impl AgentSettings {
    pub(crate) fn name(&self) -> Result<Option<AgentName>> {
        self.name.as_deref().map(str::parse::<AgentName>).transpose().map_err(|fault| fault.within("--name"))
    }

    pub(crate) fn limits(&self) -> Result<Limits> {
        parse_limits(self.max_steps, self.map_memory.as_deref(), self.spool_limit.as_deref())
    }

    pub(crate) fn link(&self) -> Result<LinkSettings> {
        let keep_alive = duration_flag("--keep-alive", self.keep_alive.as_deref(), DEFAULT_KEEP_ALIVE)?;
        if !(SHORTEST_KEEP_ALIVE..=LONGEST_KEEP_ALIVE).contains(&keep_alive) {
            return Err(fault!(BadUsage, "--keep-alive must be between 1s and 1h"));
        }
        let bad_rate = || {
            fault!(BadUsage, "--rate is bytes a second, at least 1kB/s").with_hint("write it like `20kB/s`")
        };
        let rate = self.rate.as_deref().map(|text| parse_rate(text).ok_or_else(bad_rate)).transpose()?;
        Ok(LinkSettings { proxy: Proxy::choose(self.proxy.as_deref())?, keep_alive, rate })
    }
}

impl LimitSettings {
    pub(crate) fn limits(&self) -> Result<Limits> {
        parse_limits(self.max_steps, self.map_memory.as_deref(), None)
    }
}

/// The file that declares a service's connections. It is read at the start, and again at each reload.
pub(crate) enum ConnectionsFile {
    /// The user has named this file, so it must exist.
    Required(PathBuf),
    /// This is the default file. A host without it has no connections.
    Optional(PathBuf),
}

impl ConnectionsFile {
    /// Reads the file. A connection that is wrong is only logged, so that the others still work.
    pub(crate) fn read(&self) -> Result<Connections> {
        let connections = match self {
            Self::Required(file) => Connections::read(file, REGISTRY)?,
            Self::Optional(file) => Connections::read_if_present(file, REGISTRY)?,
        };
        for fault in connections.faults() {
            tracing::warn!("{fault}");
            share_log_line(LogLevel::Warn, "a connection is declared wrongly; the log on this host says how");
        }
        Ok(connections)
    }
}

fn parse_limits(
    max_steps: Option<u16>,
    map_memory: Option<&str>,
    spool_limit: Option<&str>,
) -> Result<Limits> {
    let map_memory = size_flag("--map-memory", map_memory.unwrap_or("512MiB"), ByteSize::mib(32))?;
    let spool = size_flag("--spool-limit", spool_limit.unwrap_or("1GiB"), ByteSize::mib(1))?;
    let steps = max_steps.unwrap_or(8);
    if steps == 0 {
        return Err(fault!(BadUsage, "--max-steps must be at least 1"));
    }
    Ok(Limits { steps: steps.into(), map_memory: map_memory.try_into().unwrap_or(usize::MAX), spool })
}

/// Parses the value of `flag` as a duration.
fn duration_flag(flag: &str, text: Option<&str>, default: Duration) -> Result<Duration> {
    match text {
        Some(text) => parse_duration(text).map_err(|fault| fault.within(flag)),
        None => Ok(default),
    }
}

/// Parses the value of `flag` as a number of bytes.
fn size_flag(flag: &str, text: &str, minimum: ByteSize) -> Result<u64> {
    match text.parse::<ByteSize>() {
        Ok(size) if size >= minimum => Ok(size.as_u64()),
        _ => Err(fault!(BadUsage, "{flag} must be a size of at least {minimum}, such as 512MiB")),
    }
}
