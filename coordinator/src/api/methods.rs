//! The methods of the client API. Each states its rule, which is the role and the scope that its caller needs, and
//! then its work.

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use rowferry_core::{Result, blocking, fault};
use rowferry_job::{DEFAULT_PROJECT, GLOBAL};
use rowferry_proto::v1::Role::{Admin, Operator, Viewer};
use rowferry_proto::v1::coordinator_service_server::CoordinatorService;
use rowferry_proto::{to_status, v1};
use tonic::{Request, Status};

use super::gate::{Answer, ClientApi, Rule};
use super::{fleet, invites, labels, paging};
use crate::dispatcher::access::{Caller, Scope};
use crate::dispatcher::{jobs, runs};
use crate::service::{inspect, positions, rejects, retirement, verify};

type ResponseStream<T> = BoxStream<'static, Result<T, Status>>;

const LONGEST_IDEMPOTENCY_KEY: usize = 200;

fn job_rule(role: v1::Role, job: &str) -> Rule {
    Rule::new(role, Scope::Job(job.into()))
}

/// The rule for a method whose job may be a stored one or a file.
fn job_choice_rule(role: v1::Role, choice: &Option<v1::JobChoice>) -> Rule {
    Rule::new(role, choice.into())
}

fn run_rule(role: v1::Role, run: &str) -> Rule {
    Rule::new(role, Scope::Run(run.into()))
}

/// The rule for agents, tokens and the audit log, which belong to no project. `subject` is the name of the agent or
/// token for the audit log, and is empty for a list.
fn coordinator_rule(subject: &str) -> Rule {
    Rule::new(Admin, Scope::Coordinator(subject.into()))
}

/// The rule for changing a stored schema. A global schema needs an admin of all projects.
fn schema_rule(project: &str, name: &str) -> Rule {
    if project == GLOBAL {
        coordinator_rule(&format!("{GLOBAL}/{name}"))
    } else {
        Rule::new(Admin, Scope::Project { project: project.into(), name: name.into() })
    }
}

/// The rule for a method that anyone may call, and that leaves out by itself what the caller may not see.
fn listing_rule() -> Rule {
    Rule::new(Viewer, Scope::Visible)
}

#[tonic::async_trait]
impl CoordinatorService for ClientApi {
    /// Checks a job file and stores it as the job's newest version.
    async fn apply_job(&self, request: Request<v1::ApplyJobRequest>) -> Answer<v1::ApplyJobResponse> {
        let file = request.get_ref().file.clone().unwrap_or_default();
        let rule = Rule::new(Admin, Scope::File(file)).audited("apply");
        self.call_dispatcher(request, rule, |dispatcher, request, _| {
            jobs::apply(dispatcher, request.file.unwrap_or_default().into(), request.move_project)
        })
        .await
    }

    /// Lists the stored jobs, by name.
    async fn list_jobs(&self, request: Request<v1::ListJobsRequest>) -> Answer<v1::ListJobsResponse> {
        self.call_dispatcher(request, listing_rule(), |dispatcher, request, caller| {
            let names = jobs::visible_names(&dispatcher.store, caller)?;
            let (names, next_page_token) =
                paging::by_name(names, request.page_size, &request.page_token, String::clone)?;
            let jobs =
                names.iter().map(|name| jobs::describe(dispatcher.view(), &dispatcher.scheduler, name));
            Ok(v1::ListJobsResponse { jobs: jobs.collect::<Result<_>>()?, next_page_token })
        })
        .await
    }

    /// Describes a stored job, with its file.
    async fn get_job(&self, request: Request<v1::GetJobRequest>) -> Answer<v1::GetJobResponse> {
        let rule = job_rule(Viewer, &request.get_ref().job);
        self.call(request, rule, |coordinator, request, _| async move {
            let wants_checked_json = request.with_checked_json;
            let (response, loaded) = coordinator
                .dispatcher
                .with(move |dispatcher| {
                    jobs::describe_with_file(dispatcher.view(), &dispatcher.scheduler, &request)
                })
                .await?;
            if !wants_checked_json {
                return Ok(response);
            }
            blocking(move || jobs::add_checked_json(response, &loaded)).await
        })
        .await
    }

    /// Keeps a job's schedule from starting it. An active run continues.
    async fn pause_job(&self, request: Request<v1::PauseJobRequest>) -> Answer<v1::PauseJobResponse> {
        let rule = job_rule(Operator, &request.get_ref().job).audited("pause");
        self.call_dispatcher(request, rule, |dispatcher, request, _| {
            // `true` pauses the job's schedule.
            Ok(v1::PauseJobResponse { job: Some(jobs::set_paused(dispatcher, &request.job, true)?) })
        })
        .await
    }

    /// Lets a job's schedule start it again.
    async fn resume_job(&self, request: Request<v1::ResumeJobRequest>) -> Answer<v1::ResumeJobResponse> {
        let rule = job_rule(Operator, &request.get_ref().job).audited("resume");
        self.call_dispatcher(request, rule, |dispatcher, request, _| {
            // `false` resumes the job's schedule.
            Ok(v1::ResumeJobResponse { job: Some(jobs::set_paused(dispatcher, &request.job, false)?) })
        })
        .await
    }

    /// Deletes a job, its stored read positions, and the objects that it created on its sources to follow their change
    /// logs. Its runs stay.
    async fn delete_job(&self, request: Request<v1::DeleteJobRequest>) -> Answer<v1::DeleteJobResponse> {
        let rule = job_rule(Admin, &request.get_ref().job).audited("delete");
        self.call(request, rule, |coordinator, request, _| async move {
            Ok(v1::DeleteJobResponse {
                notes: positions::delete_job(&coordinator.dispatcher, request).await?,
            })
        })
        .await
    }

    /// Asks each step's agent what a run would do, without changing any target or read position.
    async fn plan_job(&self, request: Request<v1::PlanJobRequest>) -> Answer<v1::PlanJobResponse> {
        let rule = job_choice_rule(Viewer, &request.get_ref().job);
        self.call(request, rule, |coordinator, request, _| async move {
            inspect::plan(&coordinator.dispatcher, request).await
        })
        .await
    }

    /// Returns the first rows of a step, or of a load's target, without changing any target or read position.
    async fn preview_step(
        &self,
        request: Request<v1::PreviewStepRequest>,
    ) -> Answer<v1::PreviewStepResponse> {
        let rule = job_choice_rule(Operator, &request.get_ref().job).audited("preview");
        self.call(request, rule, |coordinator, request, caller| async move {
            // An admin could change the script to send anything, so only lesser roles are denied the values that a
            // script overwrites or drops.
            inspect::preview(&coordinator.dispatcher, request, caller.role < Admin).await
        })
        .await
    }

    /// Compares each load's target with its source, and repairs the differences if the request says so.
    async fn verify_job(&self, request: Request<v1::VerifyJobRequest>) -> Answer<v1::VerifyJobResponse> {
        let action = if request.get_ref().repair { "repair" } else { "verify" };
        let rule = job_choice_rule(Operator, &request.get_ref().job).audited(action);
        self.call(request, rule, |coordinator, request, _| async move {
            verify::verify(&coordinator.dispatcher, request).await
        })
        .await
    }

    /// Lists the job's positions, which say how far each incremental step has read, and what its loads have yet to
    /// take.
    async fn list_positions(
        &self,
        request: Request<v1::ListPositionsRequest>,
    ) -> Answer<v1::ListPositionsResponse> {
        let rule = job_choice_rule(Viewer, &request.get_ref().job);
        self.call(request, rule, |coordinator, request, caller| async move {
            let mut positions = positions::list(&coordinator.dispatcher, request.job).await?;
            // A script may keep rows in X, its buffer between runs, and a viewer may see no rows.
            if caller.role < Operator {
                for position in &mut positions {
                    position.x = None;
                }
            }
            Ok(v1::ListPositionsResponse { positions })
        })
        .await
    }

    /// Forgets how far the job's steps have read, so that they read again, or sets one such position.
    async fn reset_job(&self, request: Request<v1::ResetJobRequest>) -> Answer<v1::ResetJobResponse> {
        let rule = job_choice_rule(Operator, &request.get_ref().job).audited("reset");
        self.call(request, rule, |coordinator, request, _| async move {
            positions::reset(&coordinator.dispatcher, request).await
        })
        .await
    }

    /// Sets a script's `X`, the buffer that the script keeps from one run to the next.
    async fn set_buffer(&self, request: Request<v1::SetBufferRequest>) -> Answer<v1::SetBufferResponse> {
        let rule = job_choice_rule(Operator, &request.get_ref().job).audited("set_x");
        self.call(request, rule, |coordinator, request, _| async move {
            Ok(v1::SetBufferResponse {
                positions: positions::set_buffer(&coordinator.dispatcher, request).await?,
            })
        })
        .await
    }

    /// Starts a run of the job's newest version. A repeated request with the same idempotency key starts no second run.
    async fn start_run(&self, request: Request<v1::StartRunRequest>) -> Answer<v1::StartRunResponse> {
        let rule = job_rule(Operator, &request.get_ref().job).audited("start");
        self.call_dispatcher(request, rule, |dispatcher, request, _| {
            let key = request.idempotency_key.as_str();
            if key.len() > LONGEST_IDEMPOTENCY_KEY {
                return Err(fault!(BadUsage, "an idempotency key has up to {LONGEST_IDEMPOTENCY_KEY} bytes")
                    .with_hint("shorten it"));
            }
            let key = (!key.is_empty()).then_some(key);
            Ok(v1::StartRunResponse {
                run: Some(runs::start(dispatcher, &request.job, &request.params, key)?),
            })
        })
        .await
    }

    /// Returns a run's receipt, which is its state and its counts so far.
    async fn get_run(&self, request: Request<v1::GetRunRequest>) -> Answer<v1::GetRunResponse> {
        let rule = run_rule(Viewer, &request.get_ref().run);
        self.call_dispatcher(request, rule, |dispatcher, request, _| {
            Ok(v1::GetRunResponse { run: Some(dispatcher.view().receipt(&request.run.parse()?)?) })
        })
        .await
    }

    /// Lists runs, newest first.
    async fn list_runs(&self, request: Request<v1::ListRunsRequest>) -> Answer<v1::ListRunsResponse> {
        self.call_dispatcher(request, listing_rule(), |dispatcher, request, caller| {
            let store = &dispatcher.store;
            let job = (!request.job.is_empty()).then_some(request.job.as_str());
            // The runs of a deleted job stay, and can still be listed by its name.
            if let Some(job) = job
                && store.latest_run(job)?.is_none()
                && store.project(job)?.is_none()
            {
                return Err(fault!(NotFound, "there is no job `{job}`").with_hint("see `rowferry jobs list`"));
            }
            let fetch = |before, limit| store.runs(job, &caller.projects, before, limit);
            let (runs, next_page_token) =
                paging::newest_first(request.page_size, &request.page_token, fetch)?;
            let runs = runs.iter().map(|run| dispatcher.view().listed(run)).collect();
            Ok(v1::ListRunsResponse { runs, next_page_token })
        })
        .await
    }

    type WatchRunStream = ResponseStream<v1::WatchRunResponse>;

    /// Streams a run's receipt (its state and counts) now and as it changes, until the run ends.
    async fn watch_run(&self, request: Request<v1::WatchRunRequest>) -> Answer<Self::WatchRunStream> {
        let rule = run_rule(Viewer, &request.get_ref().run);
        self.call(request, rule, |coordinator, request, _| async move {
            let receipts = coordinator.watch(request.run.parse()?);
            Ok(receipts.map_ok(|run| v1::WatchRunResponse { run: Some(run) }).map_err(to_status).boxed())
        })
        .await
    }

    /// Stops a run. A load that already has permission to commit is waited for.
    async fn cancel_run(&self, request: Request<v1::CancelRunRequest>) -> Answer<v1::CancelRunResponse> {
        let rule = run_rule(Operator, &request.get_ref().run).audited("cancel");
        self.call_dispatcher(request, rule, |dispatcher, request, _| {
            Ok(v1::CancelRunResponse { run: Some(runs::cancel(dispatcher, &request.run.parse()?)?) })
        })
        .await
    }

    /// Runs again the steps that did not succeed, unless the job has a later run.
    async fn retry_run(&self, request: Request<v1::RetryRunRequest>) -> Answer<v1::RetryRunResponse> {
        let rule = run_rule(Operator, &request.get_ref().run).audited("retry");
        self.call_dispatcher(request, rule, |dispatcher, request, _| {
            Ok(v1::RetryRunResponse { run: Some(runs::retry(dispatcher, &request.run.parse()?)?) })
        })
        .await
    }

    type GetRejectsStream = ResponseStream<v1::GetRejectsResponse>;

    /// Streams a run's rejects, the bad rows that `on_error` kept aside, as Parquet files.
    async fn get_rejects(&self, request: Request<v1::GetRejectsRequest>) -> Answer<Self::GetRejectsStream> {
        let rule = run_rule(Operator, &request.get_ref().run).audited("rejects");
        self.call(request, rule, |coordinator, request, _| async move {
            let run = request.run.parse()?;
            let chunks =
                rejects::download(&coordinator.dispatcher, &coordinator.work, run, request.step).await?;
            Ok(chunks.map_err(to_status).boxed())
        })
        .await
    }

    /// Creates a token with which one agent can join, once, or with which several can join.
    async fn invite_agent(
        &self,
        request: Request<v1::InviteAgentRequest>,
    ) -> Answer<v1::InviteAgentResponse> {
        let rule = coordinator_rule(&request.get_ref().name).audited("invite_agent");
        let secret = self.new_secret();
        self.call_dispatcher(request, rule, |dispatcher, request, _| {
            let now = dispatcher.now();
            invites::invite_agent(&mut dispatcher.store, &dispatcher.sessions, request, secret?, now)
        })
        .await
    }

    /// Lists `local` and every agent that has joined, by name.
    async fn list_agents(&self, request: Request<v1::ListAgentsRequest>) -> Answer<v1::ListAgentsResponse> {
        self.call_dispatcher(request, listing_rule(), |dispatcher, request, _| {
            fleet::list_agents(dispatcher, &request)
        })
        .await
    }

    /// Lists the invites that can still be used, by name.
    async fn list_invites(
        &self,
        request: Request<v1::ListInvitesRequest>,
    ) -> Answer<v1::ListInvitesResponse> {
        self.call_dispatcher(request, listing_rule(), |dispatcher, request, _| {
            fleet::list_invites(dispatcher, &request)
        })
        .await
    }

    /// Says how each job that the caller may see is doing on each of its agents.
    async fn list_sites(&self, request: Request<v1::ListSitesRequest>) -> Answer<v1::ListSitesResponse> {
        self.call_dispatcher(request, listing_rule(), |dispatcher, request, caller| {
            fleet::list_sites(dispatcher, &request, &caller.projects)
        })
        .await
    }

    /// Sets or removes some of an agent's labels.
    async fn label_agent(&self, request: Request<v1::LabelAgentRequest>) -> Answer<v1::LabelAgentResponse> {
        let rule = coordinator_rule(&request.get_ref().name).audited("label_agent");
        self.call_dispatcher(request, rule, |dispatcher, request, _| {
            Ok(v1::LabelAgentResponse { labels: labels::change(dispatcher, request)? })
        })
        .await
    }

    type GetAgentLogStream = ResponseStream<v1::GetAgentLogResponse>;

    /// Streams an agent's recent log, which names the jobs of all projects.
    async fn get_agent_log(
        &self,
        request: Request<v1::GetAgentLogRequest>,
    ) -> Answer<Self::GetAgentLogStream> {
        let rule = coordinator_rule(&request.get_ref().name);
        self.call(request, rule, |coordinator, request, _| async move {
            let pieces = coordinator.log_readers.fetch(&coordinator.dispatcher, request).await?;
            Ok(pieces.map_err(to_status).boxed())
        })
        .await
    }

    /// Removes an agent's positions, slots and backlogs from all jobs, and then revokes it.
    async fn retire_agent(
        &self,
        request: Request<v1::RetireAgentRequest>,
    ) -> Answer<v1::RetireAgentResponse> {
        let rule = coordinator_rule(&request.get_ref().name).audited("retire_agent");
        self.call(request, rule, |coordinator, request, _| async move {
            retirement::retire(&coordinator.dispatcher, request).await
        })
        .await
    }

    /// Disconnects an agent, and invalidates its key and its invites. For a pattern, it invalidates only invites.
    async fn revoke_agent(
        &self,
        request: Request<v1::RevokeAgentRequest>,
    ) -> Answer<v1::RevokeAgentResponse> {
        let rule = coordinator_rule(&request.get_ref().name).audited("revoke_agent");
        self.call_dispatcher(request, rule, |dispatcher, request, _| {
            fleet::revoke(dispatcher, &request.name)?;
            Ok(v1::RevokeAgentResponse {})
        })
        .await
    }

    /// Has an agent connect, and list a connection's tables or files, or the columns of one.
    async fn browse_connection(
        &self,
        mut request: Request<v1::BrowseConnectionRequest>,
    ) -> Answer<v1::BrowseConnectionResponse> {
        let message = request.get_mut();
        if message.project.is_empty() {
            message.project = DEFAULT_PROJECT.into();
        }
        let scope = Scope::Project { project: message.project.clone(), name: message.connection.clone() };
        self.call(request, Rule::new(Operator, scope), |coordinator, request, _| async move {
            inspect::browse(&coordinator.dispatcher, request).await
        })
        .await
    }

    /// Stores a target schema under a name. A job copies its text when the job is applied.
    async fn put_schema(&self, request: Request<v1::PutSchemaRequest>) -> Answer<v1::PutSchemaResponse> {
        let request = request.map(|request| request.schema.unwrap_or_default());
        let rule = schema_rule(&request.get_ref().project, &request.get_ref().name).audited("put_schema");
        self.call_dispatcher(request, rule, |dispatcher, schema, _| {
            jobs::put_schema(&mut dispatcher.store, &schema)?;
            Ok(v1::PutSchemaResponse {})
        })
        .await
    }

    /// Lists stored schemas, by project and name.
    async fn list_schemas(
        &self,
        request: Request<v1::ListSchemasRequest>,
    ) -> Answer<v1::ListSchemasResponse> {
        self.call_dispatcher(request, listing_rule(), |dispatcher, request, caller| {
            let mut all = dispatcher.store.schemas()?;
            all.retain(|schema| schema.project == GLOBAL || caller.has_project(&schema.project));
            let full_name = |schema: &v1::Schema| format!("{}/{}", schema.project, schema.name);
            let (schemas, next_page_token) =
                paging::by_name(all, request.page_size, &request.page_token, full_name)?;
            Ok(v1::ListSchemasResponse { schemas, next_page_token })
        })
        .await
    }

    /// Removes a stored schema. Jobs keep their copies.
    async fn delete_schema(
        &self,
        request: Request<v1::DeleteSchemaRequest>,
    ) -> Answer<v1::DeleteSchemaResponse> {
        let rule = schema_rule(&request.get_ref().project, &request.get_ref().name).audited("delete_schema");
        self.call_dispatcher(request, rule, |dispatcher, request, _| {
            let v1::DeleteSchemaRequest { project, name } = request;
            if !dispatcher.store.delete_schema(&project, &name)? {
                return Err(fault!(NotFound, "project `{project}` has no schema `{name}`")
                    .with_hint("see `rowferry schemas list`"));
            }
            Ok(v1::DeleteSchemaResponse {})
        })
        .await
    }

    /// Returns the caller's name, role and projects.
    async fn get_caller(&self, request: Request<v1::GetCallerRequest>) -> Answer<v1::GetCallerResponse> {
        self.call(request, listing_rule(), |_, _, Caller { name, role, projects }| async move {
            Ok(v1::GetCallerResponse { name, role: role.into(), projects })
        })
        .await
    }

    /// Creates a token with which a client can call this API in a given role.
    async fn create_token(
        &self,
        request: Request<v1::CreateTokenRequest>,
    ) -> Answer<v1::CreateTokenResponse> {
        let rule = coordinator_rule(&request.get_ref().name).audited("create_token");
        let secret = self.new_secret();
        self.call_dispatcher(request, rule, |dispatcher, request, _| {
            let now = dispatcher.now();
            invites::create_token(&mut dispatcher.store, &request, &secret?, now)
        })
        .await
    }

    /// Lists client tokens, by name.
    async fn list_tokens(&self, request: Request<v1::ListTokensRequest>) -> Answer<v1::ListTokensResponse> {
        self.call_dispatcher(request, coordinator_rule(""), |dispatcher, request, _| {
            let all = dispatcher.store.tokens(None, dispatcher.now())?;
            let (tokens, next_page_token) =
                paging::by_name(all, request.page_size, &request.page_token, |token| token.name.clone())?;
            Ok(v1::ListTokensResponse { tokens, next_page_token })
        })
        .await
    }

    /// Invalidates a client token.
    async fn revoke_token(
        &self,
        request: Request<v1::RevokeTokenRequest>,
    ) -> Answer<v1::RevokeTokenResponse> {
        let rule = coordinator_rule(&request.get_ref().name).audited("revoke_token");
        self.call_dispatcher(request, rule, |dispatcher, request, _| {
            dispatcher.store.revoke_token(&request.name)?;
            Ok(v1::RevokeTokenResponse {})
        })
        .await
    }

    /// Lists the audit log, which says who did what, newest first.
    async fn list_audit_entries(
        &self,
        request: Request<v1::ListAuditEntriesRequest>,
    ) -> Answer<v1::ListAuditEntriesResponse> {
        self.call_dispatcher(request, coordinator_rule(""), |dispatcher, request, _| {
            let fetch = |before, limit| dispatcher.store.audit_entries(before, limit);
            let (entries, next_page_token) =
                paging::newest_first(request.page_size, &request.page_token, fetch)?;
            Ok(v1::ListAuditEntriesResponse { entries, next_page_token })
        })
        .await
    }
}
