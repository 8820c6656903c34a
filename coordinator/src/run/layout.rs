//! Lays out the tasks of a job's run. It has a stage for each step, then those that drain the backlog, those with the
//! sites' shares, and those that remove transient targets and release logs.
//!
//! The *backlog* is the rows that earlier runs have read and not loaded. A *share* is one site's batch for a load that
//! takes its sites' rows in *rounds*. A *transient* target exists only during the run. To *release* a log is to let a
//! source drop the changes that have been read.

use std::collections::{BTreeMap, BTreeSet};

use rowferry_core::{AgentName, Fault, Result, RunId};
use rowferry_job::{Action, Job, StepKind};

use super::dependencies::backlog_is_full;
use super::drains::{DrainedBatches, add_drains, find_load};
use super::duty::Duty;
use super::phase::{Phase, Pipelining};
use super::records::BacklogBatch;
use super::roles::{Role, Roles};
use super::rounds::{HEALTHY, IN_DOUBT, SUSPECT};
use super::spread::{Members, copies_for_members, join_stages};
use super::task::{Gather, Share, ShareRows, Task, TaskInput};

/// Who takes part in a run, and with what.
#[derive(Default)]
pub(crate) struct Participants {
    pub members: Members,
    /// The members that are listed but do not run a step, by the step's index, each with the reason.
    pub left_out: BTreeMap<(usize, AgentName), Fault>,
    /// The members that fail a step without an attempt, because someone has to change something first.
    pub stopped: BTreeMap<(usize, AgentName), Fault>,
    /// The sites whose rows a load has refused before.
    pub suspects: BTreeSet<AgentName>,
    /// The batches that the run is to load, in the order of the runs that read them.
    pub backlog: Vec<BacklogBatch>,
}

/// For a step and a site, the tasks that the site has for it, in the order in which they run.
type SiteTasks = BTreeMap<(usize, AgentName), Vec<usize>>;

pub(crate) fn job_tasks(
    job: &Job,
    roles: &Roles,
    participants: &Participants,
    continuous: bool,
) -> Result<Vec<Task>> {
    let (of_sites, of_streams): (Vec<_>, Vec<_>) =
        participants.backlog.iter().partition(|batch| batch.site.is_some());
    let mut models: Vec<Task> = (0..job.steps.len()).map(|step| model_of_step(job, roles, step)).collect();
    let drained = add_drains(job, roles, &of_streams, &mut models)?;
    add_clean_ups(job, roles, continuous, &mut models);

    let mut stages = Vec::new();
    for (index, model) in models.iter().enumerate() {
        stages.push(tasks_of_stage(index, model, roles, participants, &drained));
    }
    let mut share_stages = Vec::new();
    for (load, role) in roles.of_step.iter().enumerate() {
        if let Role::Gather { transfers, .. } = role {
            share_stages.push((load, stages.len()));
            stages.push(shares_of_load(job, load, &stages[transfers[0]], &of_sites, participants)?);
        }
    }
    let (mut tasks, numbers) = join_stages(stages);
    for (load, shares) in share_stages {
        let Some(gathering) = numbers[load] else { continue };
        if let Some(gather) = &mut tasks[gathering].gather {
            gather.shares = numbers[shares];
        }
        let of_load = tasks.iter_mut().filter(|task| task.step == load);
        for share in of_load.filter_map(|task| task.share.as_mut()) {
            share.load = gathering;
        }
    }
    link_sites(job, roles, &mut tasks);
    Ok(tasks)
}

/// Makes the model for the stage of a step. What it needs only at its own site is added by [`link_sites`].
fn model_of_step(job: &Job, roles: &Roles, index: usize) -> Task {
    let steps = &job.steps;
    let mut model = Task::new(index, &steps[index]);
    model.needs = roles.needs(steps, index);
    model.needs.retain(|need| !roles.needs_only_own_site(steps, index, *need));
    model.needs_own_site = model.is_member && roles.is_after_optional_step(steps, index);
    match &roles.of_step[index] {
        Role::Site if model.kind == StepKind::Transfer => model.moves_with.clear(),
        Role::Central if model.kind == StepKind::Transfer => {
            model.must_not_fail =
                model.moves_with.iter().filter(|cursor| steps[**cursor].agent.is_pattern()).count() > 1;
        }
        Role::Gather { transfers, maps } => {
            let steps = maps.iter().chain([&index]).map(|step| step_of_round(job, *step, transfers, maps));
            let gather = Gather {
                steps: steps.collect(),
                shares: None,
                round: None,
                waits_for_all: false,
                has_made_trials: false,
                last_group: SUSPECT,
            };
            model = Task { duty: Duty::Gather, gather: Some(Box::new(gather)), ..without_rows(model) };
        }
        _ => {}
    }
    model
}

/// Makes a task of a load into one that no agent works on.
fn without_rows(task: Task) -> Task {
    Task {
        inputs: Vec::new(),
        cursors: Vec::new(),
        moves_with: Vec::new(),
        fingerprint: None,
        pipelining: Pipelining::Impossible,
        ..task
    }
}

/// Makes the model for a map or the load of a round. Its needs are the indexes of the round's earlier maps.
fn step_of_round(job: &Job, index: usize, transfers: &[usize], maps: &[usize]) -> Task {
    let step = &job.steps[index];
    let round_map = |step: usize| maps.iter().position(|map| *map == step);
    let mut inputs = Vec::new();
    for input in &step.inputs {
        inputs.push(if transfers.contains(&input.step) {
            TaskInput::Sites(job.steps[input.step].name.clone())
        } else {
            round_map(input.step).map_or(TaskInput::Stage(input.step), TaskInput::RoundMap)
        });
    }
    let task = Task::new(index, step);
    Task {
        needs: step.needs.iter().filter_map(|need| round_map(*need)).collect(),
        inputs,
        fingerprint: task.fingerprint.clone(),
        ..without_rows(task)
    }
}

/// Adds the stages that remove transient targets, and that release logs.
fn add_clean_ups(job: &Job, roles: &Roles, continuous: bool, models: &mut Vec<Task>) {
    for (index, step) in job.steps.iter().enumerate() {
        if matches!(&step.action, Action::Load(load) if load.transient) {
            let task = Task::new(index, step);
            models.push(Task { duty: Duty::Discard, needs: Vec::new(), inputs: Vec::new(), ..task });
        }
    }
    // A continuous journal (a transfer that reads a change log) keeps its connection open, and releases the log as it
    // goes. A diff releases its earlier copy of the rows, which in a continuous job its watch does.
    for (index, step) in
        job.steps.iter().enumerate().filter(|(_, step)| step.action.sends_changes() && !continuous)
    {
        let needs = if roles.of_step[index] == Role::Site { Vec::new() } else { step.moves_with.clone() };
        models.push(Task { duty: Duty::Release, needs, ..Task::new_best_effort(index, step) });
    }
}

/// Makes the tasks of the stage with this index.
fn tasks_of_stage(
    index: usize,
    model: &Task,
    roles: &Roles,
    participants: &Participants,
    drained: &DrainedBatches<'_>,
) -> Vec<Task> {
    let role = &roles.of_step[model.step];
    if *role == Role::InRounds && model.duty == Duty::Step {
        return Vec::new();
    }
    let model = Task { is_independent: *role == Role::Site && roles.are_sites_independent, ..model.clone() };
    if let Some(batches) = drained.get(&index) {
        let drain = |waiting: &&BacklogBatch| Task {
            agent: waiting.agent.clone().unwrap_or_else(|| model.agent.clone()),
            batch: Some(waiting.batch.clone()),
            appended: waiting.appended.clone(),
            in_doubt: waiting.in_doubt,
            ..model.clone()
        };
        return batches.iter().map(drain).collect();
    }
    let mut tasks = copies_for_members(&model, &participants.members);
    for task in tasks.iter_mut().filter(|task| task.duty != Duty::Discard) {
        let site = (task.step, task.agent.clone());
        if let Some(fault) = participants.stopped.get(&site) {
            // A load that lacks the earlier rows must not get this run's either.
            if task.kind == StepKind::Load {
                task.moves_with.clear();
            }
            task.error = Some(fault.clone());
            task.is_excluded = true;
        }
        if let Some(fault) = participants.left_out.get(&site) {
            task.end_as(Phase::Missing, Some(fault.clone()));
            task.is_excluded = true;
        }
    }
    tasks
}

/// Makes the shares of a load that takes rounds: those of each site's backlog, and one for each of `transfers` that is
/// going to run.
fn shares_of_load(
    job: &Job,
    load: usize,
    transfers: &[Task],
    backlog: &[&BacklogBatch],
    participants: &Participants,
) -> Result<Vec<Task>> {
    let mut by_site = BTreeMap::<&AgentName, Vec<ShareRows>>::new();
    for waiting in backlog {
        if let Some(site) = &waiting.site
            && find_load(&job.steps, waiting)? == load
        {
            by_site.entry(site).or_default().push(ShareRows::Waiting(Box::new((*waiting).clone())));
        }
    }
    for transfer in transfers.iter().filter(|transfer| !transfer.is_excluded) {
        by_site.entry(&transfer.agent).or_default().push(ShareRows::Read(Vec::new()));
    }
    let mut model = without_rows(Task::new(load, &job.steps[load]));
    model.duty = Duty::Share;
    model.is_member = true;
    model.policy.skips_missing = true;
    model.pool = None;
    model.needs.clear();

    let mut shares = Vec::new();
    for (site, batches) in by_site {
        for (index, rows) in batches.into_iter().enumerate() {
            let group = match &rows {
                ShareRows::Waiting(waiting) if waiting.in_doubt => IN_DOUBT,
                _ if index == 0 && participants.suspects.contains(site) => SUSPECT,
                _ => HEALTHY,
            };
            let share = Share { load, rows, is_first: index == 0, group };
            shares.push(Task { agent: site.clone(), share: Some(Box::new(share)), ..model.clone() });
        }
    }
    Ok(shares)
}

/// Lets each task follow those of its own site, or of its own load, that must succeed before it.
fn link_sites(job: &Job, roles: &Roles, tasks: &mut [Task]) {
    let mut of_site = SiteTasks::new();
    let mut in_order = Vec::from_iter(0..tasks.len());
    in_order.sort_by_key(|index| !tasks[*index].is_drain());
    for index in in_order {
        let task = &tasks[index];
        let has_rows = matches!(task.duty, Duty::Step | Duty::Gather | Duty::Share);
        if has_rows || (task.is_drain() && task.kind == StepKind::Load) {
            of_site.entry((task.step, task.agent.clone())).or_default().push(index);
        }
    }
    // A load takes its batches in order, and this run's own last. A central load's agent may be one of its sites.
    for chain in of_site.values() {
        for is_share in [false, true] {
            let chain = Vec::from_iter(
                chain.iter().copied().filter(|index| tasks[*index].share.is_some() == is_share),
            );
            for pair in chain.windows(2) {
                tasks[pair[1]].follows.push(pair[0]);
            }
        }
    }
    let mut held_sites = BTreeSet::new();
    for index in 0..tasks.len() {
        let links = links_of_task(job, roles, tasks, index, &of_site);
        let task = &mut tasks[index];
        task.follows.extend(links.follows);
        task.site_cursors = links.cursors;
        if !links.backlog.is_empty() && !task.is_excluded {
            held_sites.insert(task.agent.clone());
            // A step that waits for all sites may come before the load, and would then wait for itself.
            if roles.are_sites_independent {
                task.follows.extend(links.backlog);
            } else {
                task.end_as(Phase::Missing, Some(backlog_is_full(task)));
                task.is_excluded = true;
            }
        }
        if let Some(share) = &mut task.share {
            task.is_independent = roles.are_sites_independent;
            if let ShareRows::Read(transfers) = &mut share.rows {
                *transfers = links.transfers;
                // No load may wait for the rows of a site that waits for a load.
                share.is_first &= !held_sites.contains(&task.agent);
            }
        }
    }
}

/// The tasks at a task's own site on which it depends.
#[derive(Default)]
struct Links {
    follows: Vec<usize>,
    /// For a cursor, the shares that must be loaded before its backlog is below `max_backlog`.
    backlog: Vec<usize>,
    /// For a cursor, those that move together with it.
    cursors: Vec<usize>,
    /// For a share, those that read its rows.
    transfers: Vec<usize>,
}

fn links_of_task(job: &Job, roles: &Roles, tasks: &[Task], index: usize, of_site: &SiteTasks) -> Links {
    let steps = &job.steps;
    let task = &tasks[index];
    let step = &steps[task.step];
    let role = &roles.of_step[task.step];
    let own = |step: usize| {
        let all = of_site.get(&(step, task.agent.clone())).into_iter().flatten().copied();
        Vec::from_iter(all.filter(|other| tasks[*other].is_member))
    };
    let last_of = |steps: &[usize]| Vec::from_iter(steps.iter().filter_map(|step| own(*step).pop()));
    let mut needs = roles.needs(steps, task.step);
    needs.retain(|need| roles.needs_only_own_site(steps, task.step, *need));

    let mut links = Links::default();
    match (&task.duty, task.share.as_ref().map(|share| &share.rows)) {
        (Duty::Discard, _) => {
            links.follows.extend(of_site.get(&(task.step, task.agent.clone())).into_iter().flatten())
        }
        (Duty::Release, _) if *role == Role::Site => links.follows = last_of(&step.moves_with),
        (Duty::Step, _) if *role == Role::Site => {
            links.follows = last_of(&needs);
            if task.kind == StepKind::Transfer {
                links.cursors = last_of(&step.moves_with);
                // The site reads more only when its backlog has shrunk below `max_backlog`.
                let is_fed =
                    |load: &usize| !step.moves_with.is_empty() && steps[*load].moves_with == step.moves_with;
                for load in (0..steps.len()).filter(is_fed) {
                    let waiting =
                        Vec::from_iter(own(load).into_iter().filter(|share| is_waiting(&tasks[*share])));
                    if let Some(excess) = waiting.len().checked_sub(step.policy.max_backlog as usize) {
                        links.backlog.push(waiting[excess]);
                    }
                }
            }
        }
        (Duty::Share, Some(ShareRows::Read(_))) => {
            links.follows = last_of(&needs);
            if let Role::Gather { transfers, .. } = role {
                links.transfers = last_of(transfers);
            }
        }
        // Rows in doubt have waited before, and must all be ready for the first round.
        (Duty::Share, Some(ShareRows::Waiting(waiting))) if waiting.in_doubt => {}
        // Rows from the backlog wait for the same run's rows in the loads that theirs is `after`.
        (Duty::Share | Duty::Drain { .. }, _) if task.is_member => {
            let runs = earlier_runs(task);
            let has_same_rows =
                |other: &usize| earlier_runs(&tasks[*other]).iter().any(|run| runs.contains(run));
            for need in needs {
                if steps[need].cursors.is_empty() && task.is_drain() {
                    links.follows.extend(own(need).pop());
                } else {
                    links.follows.extend(own(need).into_iter().filter(has_same_rows));
                }
            }
        }
        _ => {}
    }
    links
}

/// The earlier runs whose rows a task loads from the backlog.
fn earlier_runs(task: &Task) -> Vec<&RunId> {
    if let Some(ShareRows::Waiting(waiting)) = task.share.as_ref().map(|share| &share.rows) {
        return vec![&waiting.batch.run];
    }
    task.batch.iter().map(|batch| &batch.run).chain(&task.appended).collect()
}

/// Whether the task is a share from the backlog.
fn is_waiting(task: &Task) -> bool {
    task.share.as_ref().is_some_and(|share| matches!(share.rows, ShareRows::Waiting(_)))
}
