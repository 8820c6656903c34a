//! Chooses the lines of a service's log that `rowferry agents logs` may fetch.
//!
//! Those lines leave the host, so this is a list of what may go, and a new module's lines stay here by default. Lines
//! about steps may quote a row, lines about settings a secret, and libraries log whatever they like. Where such an event
//! matters, its module shares a safer line by itself.

use std::fmt::Debug;

use rowferry_agent::share_log_line;
use rowferry_proto::v1::LogLevel;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

/// These modules only log how the link to the coordinator is doing.
const LINK_MODULES: [&str; 4] =
    ["rowferry_agent::back_off", "rowferry_agent::join", "rowferry_agent::remote", "rowferry_agent::session"];
/// This module's routine lines say that the service reloads or stops. Its errors may quote a connections file.
const SUPERVISION: &str = "rowferry::supervision";

pub(crate) struct SharedLog;

impl<S: Subscriber> Layer<S> for SharedLog {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let module = event.metadata().target();
        let level = match *event.metadata().level() {
            Level::INFO => LogLevel::Info,
            Level::WARN => LogLevel::Warn,
            Level::ERROR => LogLevel::Error,
            _ => return,
        };
        if LINK_MODULES.contains(&module) || (module == SUPERVISION && level == LogLevel::Info) {
            event.record(&mut |field: &Field, value: &dyn Debug| {
                if field.name() == "message" {
                    share_log_line(level, &format!("{value:?}"));
                }
            });
        }
    }
}
