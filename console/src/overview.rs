//! What needs a person, what runs, and what runs next.

use axum::Extension;
use maud::{Markup, html};
use rowferry_proto::v1::{self, RunState, StepState};

use crate::lag::Lags;
use crate::page::{Answer, Page, Section};
use crate::visitor::Visitor;
use crate::widgets::{agent_link, badge, count, job_link, length, nothing, prose, run_link, table, when};

/// Of each kind.
const SHOWN: usize = 10;

fn last_run(job: &v1::Job, states: &[RunState]) -> Option<v1::Run> {
    job.last_run.clone().filter(|run| states.contains(&run.state()))
}

fn more(total: usize, path: &str, what: &str) -> Markup {
    html! { @if total > SHOWN { tr { td colspan="3" { a href=(path) { "and " (count((total - SHOWN) as u64)) " more " (what) } } } } }
}

/// The rows of the table of what needs attention.
async fn troubles(visitor: &Visitor, lags: &Lags, jobs: &[v1::Job], agents: &[v1::Agent]) -> Answer<Markup> {
    let mut ended: Vec<_> =
        jobs.iter().filter_map(|job| last_run(job, &[RunState::Failed, RunState::Partial])).collect();
    ended.sort_by_key(|run| {
        (run.state() != RunState::Failed, std::cmp::Reverse(run.started_at.map(|time| time.seconds)))
    });
    for run in ended.iter_mut().take(SHOWN) {
        *run = visitor.client().run(&run.run).await?;
    }
    let cause = |run: &v1::Run| {
        let step = run
            .steps
            .iter()
            .filter(|step| step.state() != StepState::Succeeded && step.error.is_some())
            .min_by_key(|step| step.state() == StepState::Skipped)?;
        Some(format!("step `{}` on `{}`: {}", step.name, step.agent, step.error.as_ref()?.message))
    };
    let lagging = |job: &v1::Job| {
        let waits = job.backlog_batches > 0 && last_run(job, &[RunState::Running]).is_none();
        let backlog =
            waits.then(|| format!("batches that its loads have yet to take: {}", count(job.backlog_batches)));
        job.has_journal.then(|| lags.warning(&job.name, visitor.client())).flatten().or(backlog)
    };
    let silent: Vec<_> = agents.iter().filter(|agent| !agent.online).collect();
    Ok(html! {
        @for run in ended.iter().take(SHOWN) {
            tr { td { (run_link(run)) } td { (job_link(&run.job)) } td.wide { (prose(&cause(run).unwrap_or_default())) } }
        }
        @for (state, path, what) in [(RunState::Failed, "/jobs?q=failed", "jobs that failed"), (RunState::Partial, "/jobs?q=partial", "jobs that ended partial")] {
            (more(SHOWN + ended.iter().skip(SHOWN).filter(|run| run.state() == state).count(), path, what))
        }
        @for job in jobs {
            @if let Some(error) = &job.error {
                tr { td { (badge("blocked")) } td { (job_link(&job.name)) } td.wide { (prose(&error.message)) } }
            }
            @if let Some(warning) = lagging(job) {
                tr { td { (badge("behind")) } td { (job_link(&job.name)) } td.wide { (prose(&warning)) } }
            }
        }
        @for agent in silent.iter().take(SHOWN) {
            tr { td { (badge("offline")) } td { (agent_link(&agent.name)) } td.wide { "last contact: " (when(agent.last_contact)) } }
        }
        (more(silent.len(), "/agents?q=offline", "agents"))
    })
}

pub(crate) async fn show(Extension(visitor): Extension<Visitor>, Extension(lags): Extension<Lags>) -> Answer {
    let (jobs, agents) =
        (visitor.client().jobs(usize::MAX).await?, visitor.client().agents(usize::MAX).await?);
    let troubles = troubles(&visitor, &lags, &jobs, &agents).await?;
    let running: Vec<_> = jobs.iter().filter_map(|job| last_run(job, &[RunState::Running])).collect();
    let mut next: Vec<_> = jobs
        .iter()
        .filter(|job| !job.paused)
        .filter_map(|job| Some((job, *job.next_runs.first()?)))
        .collect();
    next.sort_by_key(|(_, time)| time.seconds);
    let body = html! {
        h1 { "Overview" }
        #overview.live {
            p.quiet { "Jobs: " (count(jobs.len() as u64)) " · Agents online: " (agents.iter().filter(|agent| agent.online).count()) " of " (agents.len()) }
            @if jobs.is_empty() { (nothing("There are no jobs yet. Store one with `rowferry apply FILE`.")) }
            h2 { "Needs attention" }
            @if troubles.0.is_empty() { (nothing("Nothing needs attention.")) } @else { (table("Needs attention", &["State", "Job or agent", "Why"], troubles)) }
            .halves {
                section {
                    h2 { "Running" }
                    @if running.is_empty() { (nothing("No job is running.")) } @else {
                        (table("Running", &["Job", "Run", "#Time"], html! {
                            @for run in running.iter().take(SHOWN) { tr { td { (job_link(&run.job)) } td { (run_link(run)) } td.figure { (length(run.seconds)) } } }
                            (more(running.len(), "/jobs?q=running", "jobs"))
                        }))
                    }
                }
                section {
                    h2 { "Next" }
                    @if next.is_empty() { (nothing("No schedule is due.")) } @else {
                        (table("Next", &["Job", "Starts", "Schedule"], html! {
                            @for (job, time) in next.iter().take(SHOWN) { tr { td { (job_link(&job.name)) } td { (when(Some(*time))) } td { (job.schedule) } } }
                            (more(next.len(), "/jobs", "jobs"))
                        }))
                    }
                }
            }
        }
    };
    Ok(Page::new("Overview", Section::Overview, body).live(5))
}
