//! Every gRPC method, as the protocol's own descriptors list them, with every kind of caller.

use std::collections::BTreeSet;

use prost::Message;
use rowferry_identity::{Invite, Profile};
use rowferry_proto::{Line, Route};
use tonic::Code::{PermissionDenied, Unauthenticated};
use tonic::{Request, Status};

use crate::lab::{Lab, eventually};

/// Any request, by the numbers of its first fields.
#[derive(Clone, Message)]
struct Fields {
    #[prost(bytes = "vec", optional, tag = "1")]
    first: Option<Vec<u8>>,
    #[prost(string, tag = "2")]
    second: String,
    #[prost(string, tag = "3")]
    third: String,
}

fn first(value: impl Into<Vec<u8>>) -> Fields {
    Fields { first: Some(value.into()), ..Fields::default() }
}

fn nested(value: &str) -> Fields {
    first(first(value).encode_to_vec())
}

fn methods(service: &str) -> BTreeSet<String> {
    let files = prost_types::FileDescriptorSet::decode(rowferry_proto::DESCRIPTORS).unwrap().file;
    let services = files.into_iter().flat_map(|file| file.service).filter(|found| found.name() == service);
    services.flat_map(|found| found.method).map(|method| method.name().into()).collect()
}

#[derive(Clone)]
struct Caller(Line, Option<String>);

impl Caller {
    async fn with_token(token: &str) -> Self {
        let Invite { coordinator, authority, .. } = Invite::from_client_token(token).unwrap();
        Self(
            rowferry_proto::dial_to_join(&Route::direct(&coordinator), &authority).await.unwrap(),
            Some(token.into()),
        )
    }

    async fn with_certificate(profile: &Profile) -> Self {
        Self(
            rowferry_proto::dial(&Route::direct(&profile.coordinator), &profile.credentials).await.unwrap(),
            None,
        )
    }

    async fn call(&self, service: &str, method: &str, fields: Fields) -> Status {
        let (mut client, mut request) = (tonic::client::Grpc::new(self.0.clone()), Request::new(fields));
        if let Some(token) = &self.1 {
            request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        }
        let call = async {
            client.ready().await.map_err(|error| Status::from_error(error.into()))?;
            let path = format!("/rowferry.v1.{service}/{method}").parse().unwrap();
            let codec = tonic_prost::ProstCodec::<Fields, ()>::default();
            client.server_streaming(request, path, codec).await?.into_inner().message().await
        };
        call.await.err().unwrap_or(Status::ok(""))
    }
}

const JOB: &str = "- { transfer: read, from: source, query: select 1 as id }\nproject: sales";
const CLIENTS: &str = "CoordinatorService";

#[tokio::test(flavor = "multi_thread")]
async fn every_client_method_needs_its_role_and_its_project() {
    rowferry_identity::install_crypto();
    let lab = Lab::fleet(&[]);
    let run = lab.run_on_fleet(JOB).succeeded().run_id();
    let token = async |name, role, more: &[&str]| Caller::with_token(&lab.token(name, role, more)).await;
    let sales = ["--project", "sales"];
    let ranks = [
        token("v", "viewer", &sales).await,
        token("o", "operator", &sales).await,
        token("a", "admin", &sales).await,
        token("all", "admin", &[]).await,
    ];
    let (foreign, revoked) =
        (token("hr", "admin", &["--project", "hr"]).await, token("gone", "admin", &[]).await);
    lab.cli(&["tokens", "revoke", "gone"]).succeeded();

    let lists = "ListJobs ListRuns ListAgents ListInvites ListSites ListSchemas GetCaller";
    let browse = Fields { third: "sales".into(), ..Fields::default() };
    // Each with the least rank that may.
    let rules = [
        (0, lists, Fields::default()),
        (0, "GetJob", first("job")),
        (0, "GetRun WatchRun", first(run.clone())),
        (0, "PlanJob ListPositions", nested("job")),
        (1, "CancelRun RetryRun GetRejects", first(run)),
        (1, "PreviewStep VerifyJob ResetJob SetBuffer", nested("job")),
        (1, "PauseJob ResumeJob StartRun", first("job")),
        (1, "BrowseConnection", browse),
        (2, "ApplyJob", nested(&lab.read("job.yaml"))),
        (2, "PutSchema", nested("sales")),
        (2, "DeleteSchema", first("sales")),
        (2, "DeleteJob", first("job")),
        (3, "InviteAgent LabelAgent GetAgentLog RevokeAgent RetireAgent", Fields::default()),
        (3, "CreateToken ListTokens RevokeToken ListAuditEntries", Fields::default()),
    ];
    let mut untried = methods(CLIENTS);
    for (least, names, request) in rules {
        for method in names.split(' ') {
            assert!(untried.remove(method), "{method}");
            let code = async |caller: &Caller| caller.call(CLIENTS, method, request.clone()).await.code();
            assert_eq!(code(&revoked).await, Unauthenticated, "{method}");
            assert_eq!(code(&foreign).await == PermissionDenied, names != lists, "{method}");
            for (rank, caller) in ranks.iter().enumerate().take(least + 1) {
                assert_eq!(code(caller).await == PermissionDenied, rank < least, "{method} with rank {rank}");
            }
        }
    }
    assert_eq!(untried, BTreeSet::new());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_revoked_expired_or_foreign_certificate_opens_no_method() {
    rowferry_identity::install_crypto();
    let (lab, mut brief) = (Lab::fleet(&["ship", "gone"]), Lab::new());
    brief.start_coordinator_with(&["--certificate-lifetime", "5s"]);
    brief.join("dark", &[]);
    brief.kill("dark");
    lab.cli(&["agents", "revoke", "gone"]).succeeded();
    let profile = |lab: &Lab, file| Profile::read(&lab.path(file)).unwrap();
    let (own, expired) = (profile(&lab, "hub/admin.yaml"), profile(&brief, "dark/identity.yaml"));
    let mut foreign = Profile { coordinator: own.coordinator.clone(), ..profile(&brief, "hub/admin.yaml") };
    foreign.credentials.authority.clone_from(&own.credentials.authority);
    let (admin, viewer) =
        (Caller::with_certificate(&own).await, Caller::with_token(&lab.token("v", "viewer", &[])).await);
    let ship = Caller::with_certificate(&profile(&lab, "ship/identity.yaml")).await;
    let revoked = Caller::with_certificate(&profile(&lab, "gone/identity.yaml")).await;
    let anonymous = Caller(viewer.0.clone(), None);
    eventually("the certificate to expire", || expired.credentials.has_expired().then_some(()));
    // TLS counts whole seconds, and takes a certificate until its last one is over.
    std::thread::sleep(std::time::Duration::from_secs(1));

    for service in [CLIENTS, "SegmentService", "AgentService"] {
        for method in methods(service).into_iter().filter(|method| method != "Join") {
            let request = match method.as_str() {
                _ if service == CLIENTS => Fields::default(),
                "Session" => first([]),
                "GetManifest" | "GetSegment" => Fields { second: "r.0.1".into(), ..first("r.0.1") },
                // These two have that request inside their first field.
                "Download" => first(Fields { second: "r.0.1".into(), ..first("r.0.1") }.encode_to_vec()),
                "Upload" => nested("r.0.1"),
                _ => first("r.0.1"),
            };
            let answer = async |caller: &Caller| caller.call(service, &method, request.clone()).await;
            let refusal = answer(&revoked).await;
            assert_eq!(
                [refusal.code(), answer(&anonymous).await.code()],
                [PermissionDenied, Unauthenticated],
                "{method}"
            );
            if service == CLIENTS {
                assert_eq!(answer(&ship).await.code(), PermissionDenied, "{method}");
            } else {
                assert!(refusal.message().contains("has been revoked"), "{method}: {refusal}");
                assert_eq!(
                    [answer(&admin).await.code(), answer(&viewer).await.code()],
                    [PermissionDenied, Unauthenticated],
                    "{method}"
                );
            }
            // TLS turns these away, so the status is the transport's own.
            for profile in [&expired, &foreign] {
                if let Ok(channel) =
                    rowferry_proto::dial(&Route::direct(&profile.coordinator), &profile.credentials).await
                {
                    let refusal = answer(&Caller(channel, None)).await;
                    assert!(
                        refusal.code() != tonic::Code::Ok && refusal.metadata().is_empty(),
                        "{method}: {refusal}"
                    );
                }
            }
        }
    }
}
