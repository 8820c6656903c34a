//! Works out which steps of a job can go on for each site by itself, when the job has `missing: skip`.
//!
//! A *cursor* here is any transfer that reads only new rows, also from a database's log. Cursors that share a load
//! *move together*. A *round* is one commit of a load that takes its sites' rows as they arrive.

use std::collections::BTreeSet;

use rowferry_job::{Action, Agents, Destination, Job, Map, Step, StepKind, waits_for};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// The step runs once in each run, when all that it needs has ended.
    Central,
    /// The step is a transfer or a load on a pattern of agents, and each of them goes at its own pace.
    Site,
    /// The step is a load that takes the rows of these transfers in rounds, through these maps.
    Gather { transfers: Vec<usize>, maps: Vec<usize> },
    /// The step is a map that runs only in such rounds.
    InRounds,
}

/// The role of each step of a job.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Roles {
    pub of_step: Vec<Role>,
    /// The job has sites, and no step waits for them all. So a run may leave a site to another run.
    pub are_sites_independent: bool,
}

fn is_optional(step: &Step) -> bool {
    step.agent.is_pattern() && step.policy.skips_missing
}

impl Roles {
    pub(crate) fn new(job: &Job) -> Self {
        let steps = &job.steps;
        let mut of_step: Vec<Role> =
            (0..steps.len()).map(|index| role_of_load(steps, index).unwrap_or(Role::Central)).collect();
        // A site's position can move by itself only if every load of its rows takes them in rounds.
        for (index, step) in steps.iter().enumerate() {
            let is_whole = step.action.kind() == StepKind::Load && of_step[index] == Role::Central;
            if is_whole && !step.moves_with.is_empty() {
                for other in (0..steps.len()).filter(|other| steps[*other].moves_with == step.moves_with) {
                    of_step[other] = Role::Central;
                }
            }
        }
        for (index, step) in steps.iter().enumerate().filter(|(_, step)| is_optional(step)) {
            let is_independent = match &step.action {
                Action::Load(load) => !load.transient,
                _ if step.moves_with.is_empty() => true,
                _ => (0..steps.len()).any(|load| {
                    steps[load].moves_with == step.moves_with && matches!(of_step[load], Role::Gather { .. })
                }),
            };
            if is_independent {
                of_step[index] = Role::Site;
            }
        }
        let mut roles = Self { of_step, are_sites_independent: false };
        for map in (0..steps.len()).rev() {
            if roles.runs_only_in_rounds(steps, map) {
                roles.of_step[map] = Role::InRounds;
            }
        }
        let waits_for_all = (0..steps.len()).any(|index| roles.waits_for_all_sites(steps, index));
        roles.are_sites_independent = roles.of_step.contains(&Role::Site) && !waits_for_all;
        roles
    }

    /// Whether a map feeds loads in rounds, and nothing else needs it. The later steps must have their roles already.
    fn runs_only_in_rounds(&self, steps: &[Step], map: usize) -> bool {
        let has_in_rounds = |role: &Role| matches!(role, Role::Gather { maps, .. } if maps.contains(&map));
        let is_needed_in_rounds = |user: usize| match &self.of_step[user] {
            Role::InRounds => steps[user].inputs.iter().any(|input| input.step == map),
            role => has_in_rounds(role),
        };
        let mut users = (0..steps.len()).filter(|user| steps[*user].needs.contains(&map));
        self.of_step.iter().any(has_in_rounds) && users.all(is_needed_in_rounds)
    }

    fn waits_for_all_sites(&self, steps: &[Step], index: usize) -> bool {
        let step = &steps[index];
        let is_transient = matches!(&step.action, Action::Load(load) if load.transient);
        let needs_all = |need: &usize| {
            self.sites_of(steps, *need).is_some() && !self.needs_only_own_site(steps, index, *need)
        };
        is_transient
            || (is_optional(step) && self.of_step[index] != Role::Site)
            || self.needs(steps, index).iter().any(needs_all)
    }

    /// The steps that one needs. A load that takes rounds also needs what its maps do, and those maps need nothing.
    pub(super) fn needs(&self, steps: &[Step], index: usize) -> Vec<usize> {
        match &self.of_step[index] {
            Role::Central | Role::Site => steps[index].needs.clone(),
            Role::InRounds => Vec::new(),
            Role::Gather { maps, .. } => {
                let needs = maps.iter().chain([&index]).flat_map(|step| &steps[*step].needs);
                Vec::from_iter(needs.copied().filter(|need| !maps.contains(need)).collect::<BTreeSet<_>>())
            }
        }
    }

    /// The sites for each of which a step goes on by itself.
    fn sites_of<'a>(&self, steps: &'a [Step], index: usize) -> Option<&'a Agents> {
        match &self.of_step[index] {
            Role::Site => Some(&steps[index].agent),
            Role::Gather { transfers, .. } => Some(&steps[*transfers.first()?].agent),
            Role::Central | Role::InRounds => None,
        }
    }

    /// Whether a step need only wait, at each site, until that same site has finished the step `need`.
    pub(super) fn needs_only_own_site(&self, steps: &[Step], index: usize, need: usize) -> bool {
        let reads_all_sites =
            self.of_step[index] == Role::Site && steps[index].inputs.iter().any(|input| input.step == need);
        let sites = self.sites_of(steps, index);
        sites.is_some() && sites == self.sites_of(steps, need) && !reads_all_sites
    }

    /// Whether a step comes after one that may go on without some sites, and not only because it reads its rows.
    pub(super) fn is_after_optional_step(&self, steps: &[Step], index: usize) -> bool {
        let sources = sources_of(steps, index);
        let may_leave_out = |need: usize| is_optional(&steps[need]) || self.sites_of(steps, need).is_some();
        let waits_for_all = |need: &usize| !self.needs_only_own_site(steps, index, *need);
        let of_all_sites = self.needs(steps, index).into_iter().filter(waits_for_all);
        of_all_sites
            .flat_map(|need| waits_for(steps, need).into_iter().chain([need]))
            .any(|need| may_leave_out(need) && !sources.contains(&need))
    }
}

/// Every step whose rows reach this one.
fn sources_of(steps: &[Step], index: usize) -> BTreeSet<usize> {
    let mut sources = BTreeSet::new();
    let mut to_visit = vec![index];
    while let Some(step) = to_visit.pop() {
        to_visit
            .extend(steps[step].inputs.iter().map(|input| input.step).filter(|step| sources.insert(*step)));
    }
    sources
}

/// Gives the role `Gather` if the step is a load whose result does not depend on which sites share a commit.
fn role_of_load(steps: &[Step], index: usize) -> Option<Role> {
    let step = &steps[index];
    let Action::Load(load) = &step.action else { return None };
    if step.agent.is_pattern() || load.transient || load.require_empty {
        return None;
    }
    let sources = sources_of(steps, index);
    let transfers: Vec<usize> =
        sources.iter().copied().filter(|source| is_optional(&steps[*source])).collect();
    let sites = &steps[*transfers.first()?].agent;
    let has_sites_rows =
        |source: &usize| transfers.iter().any(|transfer| sources_of(steps, *source).contains(transfer));
    let maps: Vec<usize> = sources.iter().copied().filter(has_sites_rows).collect();

    let can_be_split = if step.cursors.is_empty() {
        // A query may compute over all sites, and a file would be written anew for each round.
        let is_row_by_row = |map: &usize| matches!(steps[*map].action, Action::Map(Map::Shape { .. }));
        maps.iter().all(is_row_by_row) && matches!(load.destination, Destination::Table(_))
    } else {
        let is_at_same_sites =
            |cursor: &usize| is_optional(&steps[*cursor]) && steps[*cursor].agent == *sites;
        transfers == step.cursors
            && step.moves_with.iter().all(is_at_same_sites)
            && !maps.iter().any(|map| steps[*map].per_batch)
    };
    can_be_split.then_some(Role::Gather { transfers, maps })
}
