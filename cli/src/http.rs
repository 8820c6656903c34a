//! What the coordinator answers on `--http`. Nothing there needs credentials.

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use rowferry_coordinator::Coordinator;
use rowferry_types::Fault;

pub(crate) fn routes(coordinator: Coordinator) -> Router {
    Router::new().route("/healthz", get(health)).route("/metrics", get(metrics)).with_state(coordinator)
}

fn unavailable(fault: Fault) -> StatusCode {
    tracing::error!("{fault}");
    StatusCode::SERVICE_UNAVAILABLE
}

async fn health(State(coordinator): State<Coordinator>) -> impl IntoResponse {
    coordinator.check_health().await.map(|()| "ok\n").map_err(unavailable)
}

async fn metrics(State(coordinator): State<Coordinator>) -> impl IntoResponse {
    let kind = [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")];
    coordinator.metrics().await.map(|text| (kind, text)).map_err(unavailable)
}
