//! Gives a load's backlog the form that the job needs now.
//!
//! A load that takes its sites' rows in *rounds* needs a batch for each site, so that one site's rows can wait while the
//! others' are loaded. Any other load needs numbered batches with all sites' rows. The form changes when `missing` does,
//! and for the backlogs of the first release, which were always numbered.

use std::collections::BTreeMap;

use rowferry_core::{AgentName, Result, fault};
use rowferry_job::StepKind;

use super::holds::superseded_run;
use super::setup::Setup;
use crate::run::{BacklogBatch, Batch, BatchKind, Role};
use crate::store::Store;

/// Regroups the backlog of each load that needs it. No run of the job may be active or in doubt.
pub(super) fn regroup(store: &mut Store, setup: &Setup) -> Result<()> {
    let job = &setup.job;
    for (step, role) in job.steps.iter().zip(&setup.roles.of_step) {
        if step.action.kind() != StepKind::Load || step.cursors.is_empty() || step.agent.is_pattern() {
            continue;
        }
        if matches!(role, Role::Gather { .. }) {
            let numbered = store.backlog_of_stream(&job.name, &step.name, u32::MAX)?;
            split(store, &job.name, &Vec::from_iter(numbered.into_iter().map(|(_, batch)| batch)))?;
        } else if store.has_batches_of_sites(&job.name, &step.name)? {
            let mut of_sites = store.backlog(&job.name)?;
            of_sites.retain(|batch| batch.load == step.name && batch.site.is_some());
            merge(store, &job.name, &of_sites)?;
        }
    }
    Ok(())
}

/// Splits numbered batches by their sites. If one cannot be split, they all stay, and are loaded before any round.
fn split(store: &mut Store, job: &str, numbered: &[BacklogBatch]) -> Result<()> {
    let Some(first) = numbered.first() else { return Ok(()) };
    let Some(of_sites) = numbered.iter().map(split_batch).collect::<Option<Vec<_>>>() else { return Ok(()) };
    let Some(superseded) = superseded_run(store, job)? else { return Ok(()) };
    // The numbers of the batches that have certainly not been committed are free again.
    let last_batch = first.batch.number - u64::from(!first.in_doubt);
    store.regroup_backlog(numbered, &of_sites.concat(), last_batch, &superseded)
}

/// Gives a batch for each site, unless some site lacks one of the transfers that the load reads.
fn split_batch(batch: &BacklogBatch) -> Option<Vec<BacklogBatch>> {
    let mut by_site = BTreeMap::<&AgentName, BacklogBatch>::new();
    for (transfer, parts) in &batch.parts {
        for part in parts {
            let site = part.agent.as_ref()?;
            let of_site = by_site.entry(site).or_insert_with(|| BacklogBatch {
                site: Some(site.clone()),
                batch: Batch::unnumbered(batch.batch.run.clone()),
                sent_as: batch.in_doubt.then(|| batch.batch.clone()),
                parts: BTreeMap::new(),
                load: batch.load.clone(),
                agent: None,
                params: batch.params.clone(),
                in_doubt: batch.in_doubt,
                kind: BatchKind::Any,
                appended: Vec::new(),
            });
            of_site.parts.insert(transfer.clone(), vec![part.clone()]);
        }
    }
    let is_complete = by_site.values().all(|of_site| of_site.parts.len() == batch.parts.len());
    is_complete.then(|| by_site.into_values().collect())
}

/// Makes one numbered batch of the sites' batches from each run. They are in the order of their runs.
fn merge(store: &mut Store, job: &str, of_sites: &[BacklogBatch]) -> Result<()> {
    let Some(first) = of_sites.first() else { return Ok(()) };
    let Some(superseded) = superseded_run(store, job)? else { return Ok(()) };
    if of_sites.iter().any(|batch| batch.in_doubt) {
        return Err(fault!(Refused, "load `{}` may have committed some sites' rows", first.load)
            .with_hint("run the job once more as it was, with `missing: skip`"));
    }
    let next = store.next_batch(job, &first.load, &first.batch.run)?;
    let mut numbered = Vec::new();
    for (of_run, number) in of_sites.chunk_by(|a, b| a.batch.run == b.batch.run).zip(next.number..) {
        let batch = Batch { run: of_run[0].batch.run.clone(), generation: next.generation.clone(), number };
        let mut merged = BacklogBatch {
            site: None,
            batch,
            kind: BatchKind::Any,
            parts: BTreeMap::new(),
            ..of_run[0].clone()
        };
        for (transfer, parts) in of_run.iter().flat_map(|of_site| of_site.parts.clone()) {
            merged.parts.entry(transfer).or_default().extend(parts);
        }
        numbered.push(merged);
    }
    store.regroup_backlog(of_sites, &numbered, next.number + numbered.len() as u64 - 1, &superseded)
}
