//! The list of runs.

use axum::Extension;
use maud::{Markup, html};
use rowferry_proto::v1;

use crate::page::{Answer, Page, Section};
use crate::visitor::Visitor;
use crate::widgets::{badge, count, job_link, length, nothing, state, table, when};

pub(crate) fn rows(runs: &[v1::Run]) -> Markup {
    let rows = html! { @for run in runs { tr {
        td { (badge(&state(run))) }
        td { (job_link(&run.job)) }
        td { a.id href={ "/runs/" (run.run) } { (run.run) } }
        td { (when(run.started_at)) }
        td.figure { (length(run.seconds)) }
        td.figure { (count(run.written)) }
        td.figure { (count(run.rejected)) }
    } } };
    table("Runs", &["State", "Job", "Run", "Started", "#Time", "#Loaded", "#Rejected"], rows)
}

pub(crate) async fn list(Extension(visitor): Extension<Visitor>) -> Answer {
    let (job, page_token) = (visitor.field("job").trim(), visitor.field("page"));
    let request = v1::ListRunsRequest { job: job.into(), page_token: page_token.into(), page_size: 0 };
    let page = visitor.client().list_runs(request).await?;
    let body = html! {
        h1 { "Runs" }
        form.row role="search" { label { "Job" input type="search" name="job" value=(job); } button { "Search" } }
        #runs.live {
            @if page.runs.is_empty() { (nothing("There are no runs yet.")) } @else { (rows(&page.runs)) }
            nav.pager aria-label="Pages" {
                @if !page_token.is_empty() { a href=(visitor.here_with(&[("page", "")])) { "Newest" } }
                @if !page.next_page_token.is_empty() { a href=(visitor.here_with(&[("page", &page.next_page_token)])) { "Older" } }
            }
        }
    };
    Ok(Page::new("Runs", Section::Runs, body).live(5))
}
