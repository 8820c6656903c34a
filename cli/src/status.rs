//! Prints the result of `rowferry status`, as JSON or as a table. A *site* is one job on one agent.

use std::time::Duration;

use indicatif::{HumanCount, HumanDuration};
use rowferry_proto::{v1, word};
use serde_json::{Value, json};

use crate::output::{self, Output, error_json, format_time};

/// Prints the sites, worst first. Of two in the same state, the one that lags more comes first.
pub(crate) fn show(mut sites: Vec<v1::SiteStatus>, output: Output) {
    let lag = |site: &v1::SiteStatus| site.lag_seconds.unwrap_or(f64::INFINITY);
    sites.sort_by(|one, other| other.state.cmp(&one.state).then(lag(other).total_cmp(&lag(one))));
    let header = ["JOB", "AGENT", "STATE", "LOADED", "LAG", "BACKLOG", "ERROR"];
    let table = output::table(&header, sites.iter().map(site_row));
    output.result(&sites.iter().map(site_json).collect::<Vec<_>>(), table);
}

/// Returns a site as `--json` shows it. The field names are public.
fn site_json(site: &v1::SiteStatus) -> Value {
    json!({
        "job": site.job,
        "agent": site.agent,
        "state": word(site.state().as_str_name()),
        "loaded_at": format_time(site.loaded_at),
        "lag_seconds": site.lag_seconds,
        "backlog": site.backlog,
        "error": site.error.as_ref().map(error_json),
    })
}

fn site_row(site: &v1::SiteStatus) -> Vec<String> {
    let lag = site.lag_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    vec![
        site.job.clone(),
        site.agent.clone(),
        word(site.state().as_str_name()),
        format_time(site.loaded_at).unwrap_or_else(|| "never".into()),
        lag.map_or("-".into(), |lag| format!("{:#}", HumanDuration(lag))),
        HumanCount(site.backlog).to_string(),
        site.error.as_ref().map_or("-".into(), |error| error.message.clone()),
    ]
}
