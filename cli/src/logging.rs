//! Sets up the log. The coordinator and the agent always write a log, whereas other commands show their progress and
//! result instead.
//!
//! The variable `ROWFERRY_LOG` chooses what is logged, in either case.

use std::io::{IsTerminal, Stderr};
use std::sync::atomic::{AtomicBool, Ordering};

use rowferry_core::{Result, fault};
use rowferry_platform::systemd;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, Layer, Registry, fmt};

use crate::shared_log::SharedLog;

#[derive(Clone, Copy, Default, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
    Journald,
}

static IS_FOR_MACHINES: AtomicBool = AtomicBool::new(false);

/// Whether a program reads the log, so that a plain line on stderr would be out of place.
pub(crate) fn is_for_machines() -> bool {
    IS_FOR_MACHINES.load(Ordering::Relaxed)
}

/// Starts the log of a command that is not a service. It stays silent unless `ROWFERRY_LOG` is set.
pub(crate) fn start_for_command() {
    install(text_layer(), "off");
}

/// Starts the log of a service. `name` identifies it in journald.
pub(crate) fn start_for_service(name: &str, format: LogFormat) -> Result<()> {
    let layer = match format {
        LogFormat::Text => text_layer(),
        LogFormat::Json => stderr_layer().json().flatten_event(true).with_span_list(false).boxed(),
        LogFormat::Journald => {
            let journald = systemd::journald_layer(name).map_err(|error| {
                fault!(BadUsage, "cannot reach journald: {error}").with_hint("choose another --log-format")
            })?;
            journald.boxed()
        }
    };
    install(layer.and_then(SharedLog).boxed(), "warn,rowferry=info");
    IS_FOR_MACHINES.store(!matches!(format, LogFormat::Text), Ordering::Relaxed);
    Ok(())
}

type BoxedLayer = Box<dyn Layer<Registry> + Send + Sync>;
type StderrLayer = fmt::Layer<Registry, fmt::format::DefaultFields, fmt::format::Format, fn() -> Stderr>;

fn stderr_layer() -> StderrLayer {
    fmt::layer()
        // The layer's complaint about a full disk would go to that same disk, and panic.
        .log_internal_errors(false)
        .with_target(false)
        .with_writer(std::io::stderr as fn() -> Stderr)
}

fn text_layer() -> BoxedLayer {
    stderr_layer().with_ansi(std::io::stderr().is_terminal()).boxed()
}

/// Makes `layer` the process's log. `default_filter` says what is logged if `ROWFERRY_LOG` is missing or invalid.
fn install(layer: BoxedLayer, default_filter: &str) {
    let filter = EnvFilter::try_from_env("ROWFERRY_LOG").unwrap_or_else(|_| EnvFilter::new(default_filter));
    tracing_subscriber::registry().with(layer).with(filter).init();
}
