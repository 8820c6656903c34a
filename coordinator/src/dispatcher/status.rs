//! Says how each job is doing on each of its agents.

use rowferry_core::Result;
use rowferry_proto::v1;

use super::engine::Dispatcher;

/// Lists the sites of one job or of all, on one agent or on all, in any order. Empty `projects` mean all projects.
pub(crate) fn list(
    _dispatcher: &Dispatcher,
    _job: Option<&str>,
    _agent: Option<&str>,
    _projects: &[String],
) -> Result<Vec<v1::SiteStatus>> {
    Ok(Vec::new())
}
