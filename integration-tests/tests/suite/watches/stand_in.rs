//! A stand-in for the coordinator, through which a test gives a real agent its assignments one by one.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use rowferry_identity::{Authority, server_config};
use rowferry_job::Job;
use rowferry_proto::v1::{self, LeasePhase, Purpose, session_request, session_response};
use tokio::sync::mpsc;
use tonic::body::Body;
use tonic::codegen::{Service, http};
use tonic::server::{Grpc, NamedService, StreamingService};
use tonic::{Request, Response, Status, Streaming};

use crate::lab::Lab;

/// A test gives up on an agent that says nothing for this long.
const SILENCE: Duration = Duration::from_secs(120);

struct Session {
    heard: Streaming<v1::SessionRequest>,
    orders: mpsc::Sender<v1::SessionResponse>,
}

/// Hands each session to the test. An agent that has joined and shares the work store makes no other call.
#[derive(Clone)]
struct Sessions(mpsc::Sender<Session>);

impl NamedService for Sessions {
    const NAME: &'static str = v1::agent_service_server::SERVICE_NAME;
}

impl StreamingService<v1::SessionRequest> for Sessions {
    type Response = v1::SessionResponse;
    type ResponseStream = BoxStream<'static, Result<v1::SessionResponse, Status>>;
    type Future = BoxFuture<'static, Result<Response<Self::ResponseStream>, Status>>;

    fn call(&mut self, request: Request<Streaming<v1::SessionRequest>>) -> Self::Future {
        let (orders, mut given) = mpsc::channel(16);
        let _ = self.0.try_send(Session { heard: request.into_inner(), orders });
        let responses = stream::poll_fn(move |context| given.poll_recv(context)).map(Ok).boxed();
        std::future::ready(Ok(Response::new(responses))).boxed()
    }
}

impl Service<http::Request<Body>> for Sessions {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<http::Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let sessions = self.clone();
        async move { Ok(Grpc::new(tonic_prost::ProstCodec::default()).streaming(sessions, request).await) }
            .boxed()
    }
}

impl Session {
    async fn accept(sessions: &mut mpsc::Receiver<Self>) -> (Self, v1::Hello) {
        let mut session = tokio::time::timeout(SILENCE, sessions.recv()).await.unwrap().unwrap();
        let session_request::Message::Hello(hello) = session.hear().await else { panic!("no hello") };
        session.orders.send(v1::SessionResponse::default()).await.unwrap();
        (session, hello)
    }

    async fn hear(&mut self) -> session_request::Message {
        tokio::time::timeout(SILENCE, self.heard.message()).await.unwrap().unwrap().unwrap().message.unwrap()
    }
}

/// A transfer of a continuous job, with its stored position.
pub(super) struct Step(pub v1::Assignment);

impl Step {
    /// `keys` are those of the transfer, whose rows go to an `upsert` or an `apply`.
    pub(super) fn new(name: &str, keys: &str) -> Self {
        let is_journal = keys.contains("mode: journal");
        let load_type = if is_journal { "apply" } else { "upsert, key: [id]" };
        let text = format!(
            "name: job\nsteps: [{{ transfer: {name}, {keys} }}, {{ load: t, to: target, type: {load_type} }}]"
        );
        let job = Job::parse(&text).unwrap();
        Self(v1::Assignment {
            job: job.name,
            project: job.project,
            step: name.into(),
            agent: "shop".into(),
            action: Some(job.steps[0].action.clone().into()),
            journal: if is_journal { format!("rowferry_watched_{name}") } else { String::new() },
            timeout: Duration::from_mins(20).try_into().ok(),
            ..Default::default()
        })
    }
}

pub(super) struct StandIn {
    sessions: mpsc::Receiver<Session>,
    session: Session,
    pub hello: v1::Hello,
    /// Every report on a lease that this session has brought.
    pub reports: Vec<v1::LeaseReport>,
    leases: usize,
}

impl StandIn {
    /// Has the agent `shop`, with one step slot, join a real coordinator, and then takes that coordinator's place.
    pub(super) async fn start(lab: &mut Lab) -> Self {
        lab.start_coordinator_with(&["--work", "shared"]);
        lab.join("shop", &["--work", "shared", "--max-steps", "1"]);
        lab.kill("hub");

        rowferry_identity::install_crypto();
        let authority = Arc::new(Authority::open(&lab.path("hub/authority.pem")).unwrap());
        let tls = server_config(authority, vec!["127.0.0.1".into()]).unwrap();
        let listener = tokio::net::TcpListener::bind(("127.0.0.1", lab.port)).await.unwrap();
        let (opened, mut sessions) = mpsc::channel(4);
        let router = rowferry_proto::server().add_service(Sessions(opened));
        tokio::spawn(router.serve_with_incoming(rowferry_proto::handshakes(listener, tls)));
        let (session, hello) = Session::accept(&mut sessions).await;
        Self { sessions, session, hello, reports: Vec::new(), leases: 0 }
    }

    /// Ends the session, and accepts the agent's next one.
    pub(super) async fn break_link(&mut self) {
        (self.session.orders, _) = mpsc::channel(1);
        (self.session, self.hello) = Session::accept(&mut self.sessions).await;
        self.reports.clear();
    }

    async fn order(&mut self, message: session_response::Message) {
        self.session.orders.send(v1::SessionResponse { message: Some(message) }).await.unwrap();
    }

    /// Starts an attempt, and returns its lease.
    pub(super) async fn assign(&mut self, step: &Step, purpose: Purpose, patience: Duration) -> String {
        self.leases += 1;
        let lease = format!("run{}.0.1", self.leases);
        let assignment = v1::Assignment {
            lease: lease.clone(),
            purpose: purpose.into(),
            patience: patience.try_into().ok(),
            ..step.0.clone()
        };
        self.order(session_response::Message::Assign(assignment)).await;
        lease
    }

    pub(super) async fn release(&mut self, lease: &str) {
        self.order(session_response::Message::Release(lease.into())).await;
    }

    /// The last report of an attempt, if that has come.
    pub(super) fn result(&self, lease: &str) -> Option<v1::LeaseReport> {
        let is_last = |report: &&v1::LeaseReport| {
            report.lease == lease && matches!(report.phase(), LeasePhase::Succeeded | LeasePhase::Failed)
        };
        self.reports.iter().find(is_last).cloned()
    }

    /// Waits for an attempt to end, and leaves its lease with the agent.
    pub(super) async fn await_result(&mut self, lease: &str) -> v1::LeaseReport {
        loop {
            if let Some(result) = self.result(lease) {
                return result;
            }
            let session_request::Message::Report(report) = self.session.hear().await else {
                panic!("no report")
            };
            self.reports.extend(report.leases);
        }
    }

    /// Waits for an attempt to succeed, stores any position that it reports, and releases its lease.
    pub(super) async fn finish(&mut self, step: &mut Step, lease: &str) -> v1::LeaseReport {
        let result = self.await_result(lease).await;
        assert_eq!(result.error, None);
        if result.position.is_some() {
            step.0.position.clone_from(&result.position);
        }
        self.release(lease).await;
        result
    }

    /// Runs the step without waiting for changes, and returns the kind of its batch and the number of rows.
    pub(super) async fn run(&mut self, step: &mut Step) -> (v1::BatchKind, u64) {
        let lease = self.assign(step, Purpose::Run, Duration::ZERO).await;
        let result = self.finish(step, &lease).await;
        (result.batch_kind(), result.counts.unwrap().written)
    }

    /// Watches the step for a moment.
    pub(super) async fn has_news(&mut self, step: &mut Step) -> bool {
        let lease = self.assign(step, Purpose::Watch, Duration::from_millis(50)).await;
        self.finish(step, &lease).await.batch_kind() != v1::BatchKind::Empty
    }

    /// Watches the step, and returns the message of the error with which that fails.
    pub(super) async fn failed_watch(&mut self, step: &Step) -> String {
        let lease = self.assign(step, Purpose::Watch, Duration::from_millis(50)).await;
        let error = self.await_result(&lease).await.error;
        self.release(&lease).await;
        format!("{:?}", error.unwrap())
    }
}
