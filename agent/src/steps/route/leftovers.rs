//! Stops a load whose target still has the rows that its site got under another `route`, or under another value of its
//! label. The load would otherwise keep them for ever, although they now belong to other sites.

use futures::TryStreamExt;
use rowferry_connector::sink::LoadInput;
use rowferry_core::{Code, Result, fault};
use rowferry_data::Rows;
use rowferry_job::Load;
use rowferry_proto::v1::NewRoute;

use super::router::RouteColumn;
use crate::steps::columns::read_side_table;
use crate::steps::context::Attempt;
use crate::steps::load_target::transfer_from_target;

/// Checks the target of each input, if this is the load's first batch since its route has changed.
pub(in crate::steps) async fn check_no_leftovers(attempt: &Attempt, inputs: &[LoadInput]) -> Result<()> {
    let Some(route) = &attempt.assignment.new_route else { return Ok(()) };
    for input in inputs {
        // An attempt that may have committed has passed this check, and its own rows could now fail it.
        if !input.context.erases() && !input.context.entry.in_doubt {
            check_target(attempt, &input.context.load, route).await?;
        }
    }
    Ok(())
}

async fn check_target(attempt: &Attempt, load: &Load, route: &NewRoute) -> Result<()> {
    let NewRoute { column, value } = route;
    let Rows { schema, mut batches, .. } = match read_side_table(attempt, &transfer_from_target(load)).await {
        Err(fault) if fault.code == Code::NotFound => return Ok(()),
        rows => rows?,
    };
    // Without the column, the target cannot tell whose its rows are.
    let in_target = RouteColumn::find(&schema, column).ok();
    while let Some(batch) = batches.try_next().await? {
        let has_leftovers = match &in_target {
            Some(in_target) => in_target.values(&batch)?.iter().flatten().any(|other| other != value),
            None => batch.num_rows() > 0,
        };
        if !has_leftovers {
            continue;
        }
        let fix = match in_target {
            Some(_) => format!("delete its rows whose `{column}` has another value, and run again"),
            None => "empty it, and run again".into(),
        };
        return Err(fault!(
            Refused,
            "this agent now gets the rows whose `{column}` is `{value}`, and `{}` still has rows of its earlier route",
            load.destination.name()
        )
        .with_hint(fix));
    }
    Ok(())
}
