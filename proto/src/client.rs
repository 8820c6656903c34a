//! The coordinator's client API as plain Rust calls, which return faults and read all pages of a list.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use rowferry_core::{Result, ResultStream, fault};
use rowferry_identity::{Invite, Profile};
use rowferry_job::{Definition, Params};
use tonic::body::Body;
use tonic::codegen::{StdError, http};
use tonic::{Response, Status};
use tower::util::BoxCloneSyncService;
use tower::{Service, ServiceExt};

use crate::v1::coordinator_service_client::CoordinatorServiceClient;
use crate::{LARGEST_MESSAGE, Proxy, Route, dial, from_status, v1};

/// A call fails after this time, unless it has to wait for a job's sources.
const DEADLINE: Duration = Duration::from_secs(60);

/// Any way to the coordinator: a link, or a service in this process.
type Transport = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Status>;

/// A client of the coordinator. Clones share one link.
#[derive(Clone)]
pub struct Client(CoordinatorServiceClient<Transport>);

impl Client {
    /// Connects with the client certificate of a profile, which is a file such as `admin.yaml`.
    pub async fn connect(profile: &Profile, proxy: Proxy) -> Result<Self> {
        let route = Route { addresses: profile.coordinator.clone(), proxy };
        dial(&route, &profile.credentials).await.map(Self::over)
    }

    /// Connects with a client token, which also names the coordinator. `address` overrides the one in the token.
    pub async fn with_token(token: &str, address: Option<&str>, proxy: Proxy) -> Result<Self> {
        let Invite { coordinator, authority, .. } = Invite::from_client_token(token)?;
        let route = Route { addresses: address.unwrap_or(&coordinator).into(), proxy };
        Self::bearing(token, crate::dial_to_join(&route, &authority).await?)
    }

    /// Makes a client that calls through `service`, and sends the token as a bearer token with every call.
    pub fn bearing<S>(token: &str, service: S) -> Result<Self>
    where
        S: Service<http::Request<Body>, Response = http::Response<Body>, Error: Into<StdError>, Future: Send>,
        S: Clone + Send + Sync + 'static,
    {
        let mut header = http::HeaderValue::try_from(format!("Bearer {}", token.trim()))
            .map_err(|_| fault!(AuthFailed, "not a client token"))?;
        header.set_sensitive(true);
        Ok(Self::over(service.map_request(move |mut request: http::Request<Body>| {
            request.headers_mut().insert(http::header::AUTHORIZATION, header.clone());
            request
        })))
    }

    /// Makes a client that calls through a link, or a service in this process.
    pub fn over<S>(service: S) -> Self
    where
        S: Service<http::Request<Body>, Response = http::Response<Body>, Error: Into<StdError>, Future: Send>,
        S: Clone + Send + Sync + 'static,
    {
        let transport = Transport::new(service.map_err(|error| Status::from_error(error.into())));
        Self(CoordinatorServiceClient::new(transport).max_decoding_message_size(LARGEST_MESSAGE))
    }

    /// Stores a job, or a new version of it.
    pub async fn apply(&mut self, job: Definition) -> Result<v1::ApplyJobResponse> {
        self.apply_job(v1::ApplyJobRequest { file: Some(job.into()), move_project: false }).await
    }

    /// Asks what a run would do. This has no deadline, since it takes as long as the job's sources do, within the
    /// steps' `timeout`.
    pub async fn plan(&mut self, request: v1::PlanJobRequest) -> Result<v1::PlanJobResponse> {
        self.0.plan_job(request).await.map(Response::into_inner).map_err(from_status)
    }

    /// Asks for the first rows of a step. Like [`Self::plan`], this has no deadline.
    pub async fn preview(&mut self, request: v1::PreviewStepRequest) -> Result<v1::PreviewStepResponse> {
        self.0.preview_step(request).await.map(Response::into_inner).map_err(from_status)
    }

    /// Compares a job's targets with its sources. Like [`Self::plan`], this has no deadline.
    pub async fn verify(&mut self, request: v1::VerifyJobRequest) -> Result<v1::VerifyJobResponse> {
        self.0.verify_job(request).await.map(Response::into_inner).map_err(from_status)
    }

    /// Returns how far each cursor of a job has read.
    pub async fn positions(&mut self, job: v1::JobChoice) -> Result<Vec<v1::CursorPosition>> {
        Ok(within_deadline(self.0.list_positions(v1::ListPositionsRequest { job: Some(job) }))
            .await?
            .positions)
    }

    /// Forgets how far a job has read, so that its sources are read again, or sets such a position.
    pub async fn reset(&mut self, request: v1::ResetJobRequest) -> Result<v1::ResetJobResponse> {
        within_deadline(self.0.reset_job(request)).await
    }

    /// Sets X, the buffer that a step's script keeps between runs.
    pub async fn set_buffer(&mut self, request: v1::SetBufferRequest) -> Result<Vec<v1::CursorPosition>> {
        Ok(within_deadline(self.0.set_buffer(request)).await?.positions)
    }

    /// Returns a stored job.
    pub async fn job(&mut self, job: &str) -> Result<v1::GetJobResponse> {
        self.get_job(v1::GetJobRequest { job: job.into(), ..Default::default() }).await
    }

    /// Returns a stored job with its checked steps, which [`v1::GetJobResponse::checked_job`] reads.
    pub async fn job_with_steps(&mut self, job: &str) -> Result<v1::GetJobResponse> {
        self.get_job(v1::GetJobRequest { job: job.into(), version: 0, with_checked_json: true }).await
    }

    pub async fn pause(&mut self, job: &str) -> Result<v1::Job> {
        Ok(within_deadline(self.0.pause_job(v1::PauseJobRequest { job: job.into() }))
            .await?
            .job
            .unwrap_or_default())
    }

    pub async fn resume(&mut self, job: &str) -> Result<v1::Job> {
        Ok(within_deadline(self.0.resume_job(v1::ResumeJobRequest { job: job.into() }))
            .await?
            .job
            .unwrap_or_default())
    }

    /// Deletes a stored job. With `force`, it does so even if rows wait to be loaded, or a source cannot be reached.
    pub async fn delete(&mut self, job: &str, force: bool) -> Result<v1::DeleteJobResponse> {
        within_deadline(self.0.delete_job(v1::DeleteJobRequest { job: job.into(), force })).await
    }

    /// Streams the rows that a run has kept aside, of one step or of all.
    pub async fn rejects(
        &mut self,
        run: &str,
        step: Option<&str>,
    ) -> Result<ResultStream<v1::GetRejectsResponse>> {
        let request = v1::GetRejectsRequest { run: run.into(), step: step.unwrap_or_default().into() };
        Ok(within_deadline(self.0.get_rejects(request)).await?.map_err(from_status).boxed())
    }

    /// Starts a run, and returns without waiting for its end.
    pub async fn start(&mut self, job: &str, params: Params) -> Result<v1::Run> {
        // An empty idempotency key always starts a new run.
        self.start_once(job, params, "").await
    }

    /// Returns the present state of a run.
    pub async fn run(&mut self, run: &str) -> Result<v1::Run> {
        require_run(within_deadline(self.0.get_run(v1::GetRunRequest { run: run.into() })).await?.run)
    }

    /// Returns the newest `limit` runs, of one job or of all.
    pub async fn runs(&mut self, job: Option<&str>, limit: usize) -> Result<Vec<v1::Run>> {
        let mut request = v1::ListRunsRequest { job: job.unwrap_or_default().into(), ..Default::default() };
        let mut runs = Vec::new();
        while runs.len() < limit {
            request.page_size = (limit - runs.len()).try_into().unwrap_or(u32::MAX);
            let page = within_deadline(self.0.list_runs(request.clone())).await?;
            runs.extend(page.runs);
            if page.next_page_token.is_empty() {
                break;
            }
            request.page_token = page.next_page_token;
        }
        Ok(runs)
    }

    /// Streams the states of a run as it progresses.
    pub async fn watch(&mut self, run: &str) -> Result<ResultStream<v1::Run>> {
        let updates = within_deadline(self.0.watch_run(v1::WatchRunRequest { run: run.into() })).await?;
        Ok(updates.map_err(from_status).map(|update| require_run(update?.run)).boxed())
    }

    pub async fn cancel(&mut self, run: &str) -> Result<v1::Run> {
        require_run(within_deadline(self.0.cancel_run(v1::CancelRunRequest { run: run.into() })).await?.run)
    }

    /// Runs the steps of a run again that did not succeed.
    pub async fn retry(&mut self, run: &str) -> Result<v1::Run> {
        require_run(within_deadline(self.0.retry_run(v1::RetryRunRequest { run: run.into() })).await?.run)
    }

    /// Streams an agent's recent log, and with `follow` also the lines that it writes from now on.
    pub async fn agent_log(&mut self, name: &str, follow: bool) -> Result<ResultStream<Vec<v1::LogLine>>> {
        let request = v1::GetAgentLogRequest { name: name.into(), follow };
        let pieces = within_deadline(self.0.get_agent_log(request)).await?;
        Ok(pieces.map_err(from_status).map_ok(|piece| piece.lines).boxed())
    }

    /// Closes a site in all jobs. Like [`Self::plan`], this has no deadline.
    pub async fn retire(&mut self, request: v1::RetireAgentRequest) -> Result<v1::RetireAgentResponse> {
        self.0.retire_agent(request).await.map(Response::into_inner).map_err(from_status)
    }

    /// Returns how each job is doing on each of its agents. A `job` or an `agent` that is not empty narrows the list.
    pub async fn sites(&mut self, job: &str, agent: &str) -> Result<Vec<v1::SiteStatus>> {
        let mut request = v1::ListSitesRequest {
            page_size: u32::MAX,
            page_token: String::new(),
            job: job.into(),
            agent: agent.into(),
        };
        let mut sites = Vec::new();
        loop {
            let page = within_deadline(self.0.list_sites(request.clone())).await?;
            sites.extend(page.sites);
            if page.next_page_token.is_empty() {
                return Ok(sites);
            }
            request.page_token = page.next_page_token;
        }
    }

    /// Starts a run and returns it. If a call with the same idempotency `key` has already started one, that run is
    /// returned instead. An empty key always starts a new run.
    pub async fn start_once(&mut self, job: &str, params: Params, key: &str) -> Result<v1::Run> {
        let request = v1::StartRunRequest { job: job.into(), params, idempotency_key: key.into() };
        require_run(within_deadline(self.0.start_run(request)).await?.run)
    }
}

/// Defines methods that pass a request on as it is, within the deadline.
macro_rules! plain_calls {
    ($($method:ident($request:ident) -> $response:ident;)+) => {
        impl Client {
            $(pub async fn $method(&mut self, request: v1::$request) -> Result<v1::$response> {
                within_deadline(self.0.$method(request)).await
            })+
        }
    };
}

plain_calls! {
    apply_job(ApplyJobRequest) -> ApplyJobResponse;
    get_caller(GetCallerRequest) -> GetCallerResponse;
    get_job(GetJobRequest) -> GetJobResponse;
    list_runs(ListRunsRequest) -> ListRunsResponse;
    invite_agent(InviteAgentRequest) -> InviteAgentResponse;
    label_agent(LabelAgentRequest) -> LabelAgentResponse;
    revoke_agent(RevokeAgentRequest) -> RevokeAgentResponse;
    browse_connection(BrowseConnectionRequest) -> BrowseConnectionResponse;
    put_schema(PutSchemaRequest) -> PutSchemaResponse;
    delete_schema(DeleteSchemaRequest) -> DeleteSchemaResponse;
    create_token(CreateTokenRequest) -> CreateTokenResponse;
    revoke_token(RevokeTokenRequest) -> RevokeTokenResponse;
}

/// Defines methods that read a list page by page. Each is named after the response's field that holds the items.
macro_rules! lists {
    ($($items:ident: $item:ident = $method:ident($request:ident);)+) => {
        impl Client {
            $(/// Lists the first `limit` items, from as many pages as that takes.
            pub async fn $items(&mut self, limit: usize) -> Result<Vec<v1::$item>> {
                let mut items = Vec::new();
                let mut page_token = String::new();
                loop {
                    let page_size = (limit - items.len()).try_into().unwrap_or(u32::MAX);
                    let page = within_deadline(self.0.$method(v1::$request { page_size, page_token })).await?;
                    items.extend(page.$items);
                    if page.next_page_token.is_empty() || items.len() >= limit {
                        items.truncate(limit);
                        return Ok(items);
                    }
                    page_token = page.next_page_token;
                }
            })+
        }
    };
}

lists! {
    agents: Agent = list_agents(ListAgentsRequest);
    invites: PendingInvite = list_invites(ListInvitesRequest);
    jobs: Job = list_jobs(ListJobsRequest);
    schemas: Schema = list_schemas(ListSchemasRequest);
    tokens: Token = list_tokens(ListTokensRequest);
    entries: AuditEntry = list_audit_entries(ListAuditEntriesRequest);
}

/// Waits for a call's answer for at most [`DEADLINE`], and converts its error.
async fn within_deadline<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
    let late =
        |_| fault!(Unreachable, "the coordinator did not answer within a minute").with_hint("check its log");
    tokio::time::timeout(DEADLINE, call).await.map_err(late)?.map(Response::into_inner).map_err(from_status)
}

/// Unwraps the run in a response. Protobuf makes the field optional, though the coordinator always sets it.
fn require_run(run: Option<v1::Run>) -> Result<v1::Run> {
    run.ok_or_else(|| fault!(Internal, "the coordinator's answer holds no run"))
}
