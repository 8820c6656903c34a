//! The gRPC service that clients call.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use rowferry_identity::{Authority, Invite, Peer};
use rowferry_proto::v1::coordinator_service_server::{CoordinatorService, CoordinatorServiceServer};
use rowferry_proto::{caller, to_status, v1};
use rowferry_types::{AgentName, Result, RunId, fault};
use tonic::service::interceptor::InterceptedService;
use tonic::{Request, Response, Status};

use crate::time::Timestamp;
use crate::{Coordinator, receipt};

const INVITE_LIFETIME: Duration = Duration::from_hours(24);
const PAGE: u32 = 50;
const LARGEST_PAGE: u32 = 1000;

type Answer<T> = Result<Response<T>, Status>;
type Guard = fn(Request<()>) -> Result<Request<()>, Status>;

pub struct ClientApi {
    coordinator: Coordinator,
    /// The authority, and what invites tell agents to dial. `None` where no agent can reach the coordinator.
    inviter: Option<(Arc<Authority>, String)>,
}

impl ClientApi {
    /// One guard stands before all the methods, so that a new one cannot forget it.
    pub fn service(
        coordinator: Coordinator,
        authority: Arc<Authority>,
        advertised: String,
    ) -> InterceptedService<CoordinatorServiceServer<Self>, Guard> {
        CoordinatorServiceServer::with_interceptor(
            Self { coordinator, inviter: Some((authority, advertised)) },
            |request| match caller(&request).map_err(to_status)? {
                Peer::Admin => Ok(request),
                Peer::Agent { .. } => Err(to_status(fault!(
                    Denied,
                    "an agent's certificate cannot use the client API; use the coordinator's admin.yaml"
                ))),
            },
        )
    }

    /// For a client in this process. It checks no certificate, and must never be given a port.
    pub fn in_process(coordinator: Coordinator) -> CoordinatorServiceServer<Self> {
        CoordinatorServiceServer::new(Self { coordinator, inviter: None })
    }

    async fn invite(&self, request: v1::InviteAgentRequest) -> Result<v1::InviteAgentResponse> {
        let name: AgentName = request.name.parse()?;
        if name.is_local() {
            return Err(fault!(BadUsage, "`local` is the coordinator's own agent; choose another name"));
        }
        let lifetime = request.lifetime.map_or(Ok(INVITE_LIFETIME), TryInto::try_into);
        let expires = Timestamp::now()
            + lifetime.map_err(|_| fault!(BadUsage, "an invite's lifetime cannot be negative"))?;
        let (authority, advertised) = self
            .inviter
            .as_ref()
            .ok_or_else(|| fault!(BadUsage, "only a coordinator service invites agents"))?;
        let invite = Invite::new(advertised, authority.fingerprint());
        let fingerprint = invite.fingerprint();
        self.coordinator
            .with(move |dispatcher| dispatcher.store.add_invite(&fingerprint, &name, expires))
            .await?;
        Ok(v1::InviteAgentResponse { token: invite.token()?, expires_at: Some(expires.into()) })
    }

    async fn runs(&self, request: v1::ListRunsRequest) -> Result<v1::ListRunsResponse> {
        let size = size_of_page(request.page_size);
        let before = match request.page_token.as_str() {
            "" => i64::MAX,
            token => token
                .parse()
                .map_err(|_| fault!(BadUsage, "not a page token; send the one from the page before"))?,
        };
        let job = Some(request.job).filter(|job| !job.is_empty());
        let mut runs = self
            .coordinator
            .with(move |dispatcher| dispatcher.store.runs(job.as_deref(), before, size + 1))
            .await?;
        let has_more = runs.len() > size as usize;
        runs.truncate(size as usize);
        Ok(v1::ListRunsResponse {
            next_page_token: runs
                .last()
                .filter(|_| has_more)
                .map(|(sequence, _)| sequence.to_string())
                .unwrap_or_default(),
            runs: runs.iter().map(|(_, run)| receipt::outline(run, Timestamp::now())).collect(),
        })
    }
}

fn size_of_page(asked: u32) -> u32 {
    if asked == 0 { PAGE } else { asked.min(LARGEST_PAGE) }
}

fn answer<T>(result: Result<T>) -> Answer<T> {
    result.map(Response::new).map_err(to_status)
}

fn run_id(text: &str) -> Result<RunId, Status> {
    text.parse().map_err(to_status)
}

#[tonic::async_trait]
impl CoordinatorService for ClientApi {
    async fn apply_job(&self, request: Request<v1::ApplyJobRequest>) -> Answer<v1::ApplyJobResponse> {
        answer(self.coordinator.apply(request.into_inner().file.unwrap_or_default().into()).await)
    }

    async fn plan_job(&self, request: Request<v1::PlanJobRequest>) -> Answer<v1::PlanJobResponse> {
        answer(self.coordinator.plan(request.into_inner()).await)
    }

    async fn preview_step(
        &self,
        request: Request<v1::PreviewStepRequest>,
    ) -> Answer<v1::PreviewStepResponse> {
        answer(self.coordinator.preview(request.into_inner()).await)
    }

    async fn list_positions(
        &self,
        request: Request<v1::ListPositionsRequest>,
    ) -> Answer<v1::ListPositionsResponse> {
        let positions = self.coordinator.positions(request.into_inner().job.unwrap_or_default()).await;
        answer(positions.map(|positions| v1::ListPositionsResponse { positions }))
    }

    async fn reset_job(&self, request: Request<v1::ResetJobRequest>) -> Answer<v1::ResetJobResponse> {
        answer(self.coordinator.reset(request.into_inner()).await)
    }

    async fn set_buffer(&self, request: Request<v1::SetBufferRequest>) -> Answer<v1::SetBufferResponse> {
        answer(
            self.coordinator
                .set_buffer(request.into_inner())
                .await
                .map(|positions| v1::SetBufferResponse { positions }),
        )
    }

    async fn list_jobs(&self, request: Request<v1::ListJobsRequest>) -> Answer<v1::ListJobsResponse> {
        let v1::ListJobsRequest { page_size, page_token } = request.into_inner();
        answer(
            self.coordinator
                .with(move |dispatcher| dispatcher.jobs(&page_token, size_of_page(page_size) as usize))
                .await,
        )
    }

    async fn get_job(&self, request: Request<v1::GetJobRequest>) -> Answer<v1::GetJobResponse> {
        answer(self.coordinator.with(move |dispatcher| dispatcher.job(&request.get_ref().job)).await)
    }

    async fn pause_job(&self, request: Request<v1::PauseJobRequest>) -> Answer<v1::PauseJobResponse> {
        let job =
            self.coordinator.with(move |dispatcher| dispatcher.pause(&request.get_ref().job, true)).await;
        answer(job.map(|job| v1::PauseJobResponse { job }))
    }

    async fn resume_job(&self, request: Request<v1::ResumeJobRequest>) -> Answer<v1::ResumeJobResponse> {
        let job =
            self.coordinator.with(move |dispatcher| dispatcher.pause(&request.get_ref().job, false)).await;
        answer(job.map(|job| v1::ResumeJobResponse { job }))
    }

    async fn delete_job(&self, request: Request<v1::DeleteJobRequest>) -> Answer<v1::DeleteJobResponse> {
        answer(
            self.coordinator.delete(request.into_inner()).await.map(|notes| v1::DeleteJobResponse { notes }),
        )
    }

    type GetRejectsStream = BoxStream<'static, Result<v1::GetRejectsResponse, Status>>;

    async fn get_rejects(&self, request: Request<v1::GetRejectsRequest>) -> Answer<Self::GetRejectsStream> {
        let v1::GetRejectsRequest { run, step } = request.into_inner();
        answer(
            self.coordinator
                .rejects(run_id(&run)?, step)
                .await
                .map(|chunks| chunks.map_err(to_status).boxed()),
        )
    }

    async fn start_run(&self, request: Request<v1::StartRunRequest>) -> Answer<v1::StartRunResponse> {
        let v1::StartRunRequest { job, params } = request.into_inner();
        answer(self.coordinator.start(job, params).await.map(|run| v1::StartRunResponse { run: Some(run) }))
    }

    async fn get_run(&self, request: Request<v1::GetRunRequest>) -> Answer<v1::GetRunResponse> {
        answer(
            self.coordinator
                .receipt(run_id(&request.get_ref().run)?)
                .await
                .map(|run| v1::GetRunResponse { run: Some(run) }),
        )
    }

    async fn list_runs(&self, request: Request<v1::ListRunsRequest>) -> Answer<v1::ListRunsResponse> {
        answer(self.runs(request.into_inner()).await)
    }

    type WatchRunStream = BoxStream<'static, Result<v1::WatchRunResponse, Status>>;

    async fn watch_run(&self, request: Request<v1::WatchRunRequest>) -> Answer<Self::WatchRunStream> {
        let updates = self.coordinator.watch(run_id(&request.get_ref().run)?);
        Ok(Response::new(
            updates.map_ok(|run| v1::WatchRunResponse { run: Some(run) }).map_err(to_status).boxed(),
        ))
    }

    async fn cancel_run(&self, request: Request<v1::CancelRunRequest>) -> Answer<v1::CancelRunResponse> {
        answer(
            self.coordinator
                .cancel(run_id(&request.get_ref().run)?)
                .await
                .map(|run| v1::CancelRunResponse { run: Some(run) }),
        )
    }

    async fn retry_run(&self, request: Request<v1::RetryRunRequest>) -> Answer<v1::RetryRunResponse> {
        let id = run_id(&request.get_ref().run)?;
        answer(
            self.coordinator
                .with(move |dispatcher| dispatcher.retry(&id))
                .await
                .map(|run| v1::RetryRunResponse { run: Some(run) }),
        )
    }

    async fn invite_agent(
        &self,
        request: Request<v1::InviteAgentRequest>,
    ) -> Answer<v1::InviteAgentResponse> {
        answer(self.invite(request.into_inner()).await)
    }

    async fn list_agents(&self, _: Request<v1::ListAgentsRequest>) -> Answer<v1::ListAgentsResponse> {
        answer(
            self.coordinator
                .with(|dispatcher| dispatcher.agents())
                .await
                .map(|agents| v1::ListAgentsResponse { agents }),
        )
    }
}
