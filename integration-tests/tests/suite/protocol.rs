//! The gRPC services, called with an agent's own credentials as a faulty agent would.

use futures::{StreamExt, stream};
use rowferry_identity::Profile;
use rowferry_proto::v1::agent_service_client::AgentServiceClient;
use rowferry_proto::v1::coordinator_service_client::CoordinatorServiceClient;
use rowferry_proto::v1::segment_service_client::SegmentServiceClient;
use rowferry_proto::v1::{self, session_request, session_response};
use tonic::Code::{self, DataLoss, PermissionDenied, Unavailable};
use tonic::transport::Channel;

use crate::lab::Lab;

async fn dial(lab: &Lab, file: &str) -> rowferry_proto::Line {
    rowferry_identity::install_crypto();
    let profile = Profile::read(&lab.path(file)).unwrap();
    rowferry_proto::dial(&rowferry_proto::Route::direct(&profile.coordinator), &profile.credentials)
        .await
        .unwrap()
}

fn code<T>(answer: Result<T, tonic::Status>) -> Code {
    answer.map_or_else(|status| status.code(), |_| Code::Ok)
}

/// A session under the name of an agent whose process has been stopped.
pub(crate) struct Impostor {
    say: tokio::sync::mpsc::Sender<session_request::Message>,
    orders: tonic::Streaming<v1::SessionResponse>,
    pub segments: SegmentServiceClient<rowferry_proto::Line>,
}

impl Impostor {
    pub(crate) async fn new(lab: &mut Lab, agent: &str, features: &[&str]) -> Self {
        lab.kill(agent);
        let (channel, (say, mut said)) =
            (dial(lab, &format!("{agent}/identity.yaml")).await, tokio::sync::mpsc::channel(8));
        let hello = v1::Hello {
            features: features.iter().map(|feature| (*feature).into()).collect(),
            ..Default::default()
        };
        say.send(session_request::Message::Hello(hello)).await.unwrap();
        let requests = stream::poll_fn(move |context| said.poll_recv(context))
            .map(|message| v1::SessionRequest { message: Some(message) });
        let mut orders =
            AgentServiceClient::new(channel.clone()).session(requests).await.unwrap().into_inner();
        orders.message().await.unwrap();
        Self { say, orders, segments: SegmentServiceClient::new(channel) }
    }

    pub(crate) async fn assignment(&mut self) -> v1::Assignment {
        match self.orders.message().await.unwrap().unwrap().message {
            Some(session_response::Message::Assign(assignment)) => assignment,
            other => panic!("{other:?}"),
        }
    }

    /// Announces [`BYTES`], and sends `bytes`.
    async fn put(&mut self, lease: &str, bytes: &'static [u8]) -> Code {
        let upload = v1::PutSegmentRequest {
            work_table: lease.into(),
            segment: Some(segment()),
            chunk: bytes.into(),
            checkpoint: None,
        };
        code(self.segments.put_segment(stream::iter([upload])).await)
    }

    async fn seal(&mut self, lease: &str) -> Code {
        let manifest = v1::Manifest {
            contents: v1::Contents::Full.into(),
            tables: vec![v1::ManifestTable { rows: 1, segments: vec![segment()], ..Default::default() }],
        };
        code(self.segments.seal(v1::SealRequest { work_table: lease.into(), manifest: Some(manifest) }).await)
    }

    async fn read(&mut self, lease: &str, table: &str) -> Code {
        let (lease, work_table) = (lease.to_owned(), table.to_owned());
        let manifest = self
            .segments
            .get_manifest(v1::GetManifestRequest { lease: lease.clone(), work_table: work_table.clone() })
            .await;
        let segment = manifest.as_ref().map_or(segment(), |found| {
            found.get_ref().manifest.as_ref().unwrap().tables[0].segments[0].clone()
        });
        assert_eq!(
            code(
                self.segments
                    .get_segment(v1::GetSegmentRequest { lease, work_table, segment: Some(segment) })
                    .await
            ),
            code(manifest.as_ref().map_err(Clone::clone))
        );
        code(manifest)
    }
}

const BYTES: &[u8] = b"0123456789";

fn segment() -> v1::SegmentInfo {
    v1::SegmentInfo {
        index: 0,
        rows: 1,
        bytes: 10,
        decoded_bytes: 10,
        hash: blake3::hash(BYTES).as_bytes().to_vec().into(),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_that_merely_ends_stores_nothing_and_an_unsealed_success_is_a_failure() {
    let mut lab = Lab::fleet(&["ship"]);
    let mut ship = Impostor::new(&mut lab, "ship", &["transfer"]).await;
    let run = lab.start(
        "- { transfer: read, agent: ship, from: source, table: t }\n- { load: t, to: target, type: insert }",
    );
    let lease = ship.assignment().await.lease;

    assert_eq!(ship.put(&lease, &BYTES[..4]).await, Unavailable);
    assert_eq!(ship.put(&lease, b"9876543210").await, DataLoss);
    assert_eq!(ship.seal(&lease).await, DataLoss);
    assert_eq!(lab.files_in("hub/work"), [""; 0]);

    assert_eq!(ship.put(&lease, BYTES).await, Code::Ok);
    let counts = Some(v1::Counts { read: 1, written: 1, ..Default::default() });
    let claim = v1::LeaseReport {
        lease: lease.clone(),
        phase: v1::LeasePhase::Succeeded.into(),
        counts,
        ..Default::default()
    };
    ship.say
        .send(session_request::Message::Report(v1::Report { leases: vec![claim], ..Default::default() }))
        .await
        .unwrap();
    lab.watch(&run).failed(1, &["not sealed"]);
    assert_eq!(ship.seal(&lease).await, PermissionDenied, "the lease is over");
    assert!(!lab.target.has_table("t"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_touches_only_the_segments_of_its_own_steps() {
    let mut lab = Lab::fleet(&["east", "west"]);
    let (mut east, mut west) = (
        Impostor::new(&mut lab, "east", &["load.insert"]).await,
        Impostor::new(&mut lab, "west", &["transfer"]).await,
    );
    let run = lab.start(
        "- { transfer: private, from: source, query: select 1 }
- { transfer: shared, from: source, query: select 2 }
- { load: out, agent: east, to: target, type: insert, after: [private] }
- { transfer: in, agent: west, from: source, table: t }",
    );
    let (load, transfer) = (east.assignment().await, west.assignment().await.lease);
    let (private, shared) = (format!("{run}.0.1"), &load.inputs[0].parts[0].work_table);

    assert_eq!(east.read(&load.lease, shared).await, Code::Ok);
    assert_eq!(east.read(&load.lease, &private).await, PermissionDenied);
    assert_eq!(west.read(&load.lease, shared).await, PermissionDenied);
    assert_eq!(west.read(&transfer, shared).await, PermissionDenied);
    assert_eq!(west.put(&transfer, BYTES).await, Code::Ok);
    for foreign in [&transfer, shared, &load.lease] {
        assert_eq!([east.put(foreign, BYTES).await, east.seal(foreign).await], [PermissionDenied; 2]);
    }

    let claim = v1::LeaseReport {
        lease: load.lease.clone(),
        phase: v1::LeasePhase::Succeeded.into(),
        ..Default::default()
    };
    west.say
        .send(session_request::Message::Report(v1::Report { leases: vec![claim], ..Default::default() }))
        .await
        .unwrap();
    assert_eq!(
        west.orders.message().await.unwrap().unwrap().message,
        Some(session_response::Message::Release(load.lease))
    );
    assert_eq!(lab.cli(&["runs", "show", &run, "--json"]).step("out")["state"], "running");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_is_never_given_a_step_that_it_lacks_a_feature_for() {
    let mut lab = Lab::fleet(&["old"]);
    let _old = Impostor::new(&mut lab, "old", &["map"]).await;
    lab.run_on_fleet("- { transfer: read, agent: old, from: source, table: t }")
        .failed(1, &["lacks the feature `transfer`", "upgrade"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_clients_certificate_opens_the_client_api() {
    let (lab, stranger) = (Lab::fleet(&["ship"]), Lab::fleet(&[]));

    lab.cli(&["agents", "list", "--profile", "ship/identity.yaml"]).failed(1, &["cannot use the client API"]);

    let invite = rowferry_identity::Invite::from_token(&lab.invite("new")).unwrap();

    // Another authority's client, which does trust this coordinator.
    let mut foreign = Profile::read(&stranger.path("hub/admin.yaml")).unwrap();
    foreign.credentials.authority = Profile::read(&lab.path("hub/admin.yaml")).unwrap().credentials.authority;
    foreign.write(&lab.path("foreign.yaml")).unwrap();
    assert_eq!(
        lab.cli(&["agents", "list", "--profile", "foreign.yaml", "--coordinator", &invite.coordinator])
            .status,
        Some(1)
    );
    lab.cli(&[
        "agent",
        "--data",
        "new",
        "--join",
        &stranger.invite("new"),
        "--coordinator",
        &invite.coordinator,
    ])
    .failed(1, &["is not the coordinator"]);

    let plain = invite.coordinator.replace("https", "http");
    lab.cli(&["agents", "list", "--coordinator", &plain]).failed(2, &["no plaintext mode"]);
    let mut plain = CoordinatorServiceClient::new(Channel::from_shared(plain).unwrap().connect_lazy());
    assert!(
        plain.list_agents(v1::ListAgentsRequest::default()).await.unwrap_err().metadata().is_empty(),
        "the service must not even answer"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_is_not_given_a_key_that_it_would_pass_over() {
    let mut lab = Lab::fleet(&["ship"]);
    let _ship = Impostor::new(&mut lab, "ship", &["transfer", "script", "verify"]).await;
    let steps = |keys: &str| {
        format!(
            "- {{ transfer: read, agent: ship, from: source, tables: '*', cursor: id, {keys} }}
- {{ load: copy, to: target, type: upsert }}"
        )
    };
    lab.run_on_fleet(&steps("on_gap: reload")).failed(1, &["lacks the feature `on_gap`"]);
    let diff = "- { transfer: read, agent: ship, from: source, table: t, mode: diff }";
    lab.run_on_fleet(diff).failed(1, &["lacks the feature `diff`"]);
    lab.write_job(&steps("script: 'O.email = nil'"));
    lab.cli(&["apply", "job.yaml"]).succeeded();
    lab.cli(&["verify", "job", "--table", "t"]).failed(1, &["lacks the feature `verify.table`"]);
    let operator = lab.token("olga", "operator", &[]);
    lab.cli(&["preview", "job", "read", "--trace", "--token", &operator])
        .failed(1, &["lacks the feature `trace.withhold`"]);
}

#[test]
fn a_new_invite_replaces_an_agents_key() {
    let mut lab = Lab::fleet(&["ship"]);
    let invite = lab.cli(&["agents", "invite", "ship", "--replace"]).succeeded().stdout;
    lab.spawn("rebuilt", &["agent", "--data", "rebuilt", "--join", invite.trim()]);
    assert_eq!(lab.await_exit("ship"), Some(1));
    lab.await_agent("ship", true);
    lab.cli(&["agent", "--data", "ship"]).failed(1, &["replaced by a later join"]);
}

#[test]
fn an_agent_listens_on_no_port() {
    let lab = Lab::fleet(&["ship"]);
    let listeners = |name: &str| {
        let sockets: Vec<_> = std::fs::read_dir(format!("/proc/{}/fd", lab.pid(name)))
            .unwrap()
            .flat_map(|fd| fd.ok()?.path().read_link().ok())
            .collect();
        let table = ["tcp", "tcp6"]
            .map(|file| std::fs::read_to_string(format!("/proc/net/{file}")).unwrap_or_default())
            .concat();
        let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        rows.filter(|row| row[3] == "0A" && sockets.contains(&format!("socket:[{}]", row[9]).into())).count()
    };
    assert_eq!((listeners("hub"), listeners("ship")), (1, 0));
}
