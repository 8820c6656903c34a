//! The list of jobs, with its search.

use std::collections::BTreeSet;

use axum::Extension;
use maud::html;

use crate::page::{Answer, Page, Section};
use crate::visitor::Visitor;
use crate::widgets::{badge, job_link, matches, nothing, paged, run_link, state, table};

pub(crate) async fn list(Extension(visitor): Extension<Visitor>) -> Answer {
    let (all, search, project) =
        (visitor.client().jobs(usize::MAX).await?, visitor.field("q"), visitor.field("project"));
    let projects: BTreeSet<_> = all.iter().map(|job| &job.project).collect();
    let found = all.iter().filter(|job| project.is_empty() || job.project == project).filter(|job| {
        matches(
            search,
            &[
                &job.name,
                &job.project,
                &job.owner,
                &job.description,
                if job.paused { "paused" } else { "" },
                &job.last_run.as_ref().map(state).unwrap_or_default(),
            ],
        )
    });
    let found: Vec<_> = found.collect();
    let (shown, pager) = paged(&visitor, &found);
    let rows = html! { @for job in shown { tr {
        td { (job_link(&job.name)) @if !job.description.is_empty() { p.quiet { (job.description) } } }
        td { @if let Some(run) = &job.last_run { (run_link(run)) } @else { span.quiet { "never" } } }
        td { (job.project) }
        td { (job.owner) }
        td { (job.schedule) " " @if job.paused { (badge("paused")) } }
    } } };
    let body = html! {
        h1 { "Jobs" }
        form.row role="search" {
            label { "Job, project, owner or state" input type="search" name="q" value=(search); }
            label { "Project" select name="project" {
                option value="" { "All" }
                @for name in projects { option selected[name == project] { (name) } }
            } }
            button { "Search" }
        }
        #jobs.live {
            @if all.is_empty() { (nothing("There are no jobs yet. Store one with `rowferry apply FILE`.")) }
            @else if found.is_empty() { (nothing("No job matches.")) }
            @else { (table("Jobs", &["Job", "Last run", "Project", "Owner", "Schedule"], rows)) (pager) }
        }
    };
    Ok(Page::new("Jobs", Section::Jobs, body).live(10))
}
