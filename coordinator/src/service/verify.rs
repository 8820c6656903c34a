//! `verify`: agents compare sources with targets in an ad-hoc run, and their findings become one answer.

use prost::Message;
use rowferry_core::Result;
use rowferry_job::Step;
use rowferry_proto::v1::{self, Verdict};

use super::ad_hoc;
use crate::dispatcher::ad_hoc::{AdHocRequest, AdHocResult, check_repair};
use crate::dispatcher::comparisons::{is_asked_for, nothing_matches};
use crate::dispatcher::{DispatcherHandle, Reports, jobs};
use crate::run::{COMPARISON_TASKS, Task};

/// The differences that are listed take up to this many bytes, so that the answer fits into one message.
const MOST_LISTED_BYTES: usize = 32 << 20;

/// Compares the requested loads' targets with their sources, and repairs them if asked. A load that cannot be compared
/// gets an entry that says why.
pub(crate) async fn verify(
    handle: &DispatcherHandle,
    request: v1::VerifyJobRequest,
) -> Result<v1::VerifyJobResponse> {
    let AdHocResult { run, job, mut reports } = if request.repair {
        repair(handle, request.clone()).await?
    } else {
        ad_hoc::run(handle, AdHocRequest::Verify(request.clone())).await?
    };
    let mut comparisons = Vec::new();
    for (index, step) in job.steps.iter().enumerate() {
        if !is_asked_for(&job, index, &request) {
            continue;
        }
        if let Err(fault) = job.verify_chain(index) {
            comparisons.push(v1::Comparison { reason: fault.to_string(), ..unjudged(step) });
        }
        for (pair, tasks) in run.tasks.as_chunks::<COMPARISON_TASKS>().0.iter().enumerate() {
            let [.., judge] = tasks;
            if judge.step == index {
                comparisons.extend(comparisons_of_pair(step, tasks, pair * COMPARISON_TASKS, &mut reports));
            }
        }
    }
    if comparisons.is_empty() && !(request.table.is_empty() && request.agent.is_empty()) {
        return Err(nothing_matches(&request));
    }
    limit_differences(&mut comparisons);
    Ok(v1::VerifyJobResponse {
        wire_bytes: run.tasks.iter().map(|task| task.counts.wire_bytes).sum(),
        job: run.outline.job,
        comparisons,
    })
}

/// Compares and repairs while the job is held. A repair changes targets, so no run of the job may be active meanwhile.
async fn repair(handle: &DispatcherHandle, request: v1::VerifyJobRequest) -> Result<AdHocResult> {
    let to_check = request.clone();
    let job = handle
        .with(move |dispatcher| {
            check_repair(dispatcher.view(), &to_check)?;
            jobs::chosen(dispatcher.view(), to_check.job)
        })
        .await?;
    handle
        .while_holding(
            job.name,
            |handle| async move { ad_hoc::run(&handle, AdHocRequest::Verify(request)).await },
        )
        .await
}

/// The entry for a load about whose target nothing could be found out.
fn unjudged(load: &Step) -> v1::Comparison {
    v1::Comparison {
        step: load.name.clone(),
        table: load.action.table().unwrap_or_default(),
        target_agent: load.agent.to_string(),
        verdict: Verdict::Unjudged.into(),
        ..Default::default()
    }
}

/// What the tasks of one source and one target have reported, and their first fault. `first` is the index of the
/// first of those tasks in the run.
fn comparisons_of_pair(
    load: &Step,
    tasks: &[Task; COMPARISON_TASKS],
    first: usize,
    reports: &mut Reports,
) -> Vec<v1::Comparison> {
    let reported = (first..first + COMPARISON_TASKS).filter_map(|task| reports.remove(&task));
    let mut comparisons: Vec<v1::Comparison> = reported.flat_map(|report| report.comparisons).collect();
    if let Some(fault) = tasks.iter().find_map(|task| Some(task.locate(task.error.clone()?))) {
        comparisons.push(v1::Comparison { error: Some(fault.into()), ..unjudged(load) });
    }
    let [at_source, at_target, ..] = tasks;
    for comparison in &mut comparisons {
        comparison.step.clone_from(&load.name);
        comparison.source_agent = at_source.agent.to_string();
        comparison.target_agent = at_target.agent.to_string();
    }
    comparisons
}

/// Drops each difference for which the answer has no more room.
fn limit_differences(comparisons: &mut [v1::Comparison]) {
    let mut room = MOST_LISTED_BYTES;
    for comparison in comparisons {
        comparison.differences.retain(|difference| {
            let size = difference.encoded_len();
            let fits = size <= room;
            if fits {
                room -= size;
            }
            fits
        });
    }
}
